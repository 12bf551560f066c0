"""What the user names must exist: the verdict on a list or an index, before a change."""

from contextlib import closing, suppress

from keysweep.client.link import UnavailableError
from keysweep.errors import FailedError, RefusedError
from keysweep.preview.sampling import other_databases
from keysweep.sources.backup import Backup
from keysweep.sources.ids import ById
from keysweep.sources.lists import IndexedKeys, Listed, UserList
from keysweep.spec import options as opt
from keysweep.spec.spelling import backup_listing, call
from keysweep.storage.fingerprint import Fingerprint, Likeness, recognize
from keysweep.storage.row_groups import CHANCE, Group
from keysweep.storage.run_records import Record, records_with
from keysweep.sweep.change import Change
from keysweep.sweep.databases import fingerprint_of
from keysweep.sweep.ids import ids_summary
from keysweep.sweep.lists import (
    WRAPPED,
    describe,
    is_wrapped,
    missing_groups,
    refuse_pattern_as_key,
)
from keysweep.sweep.templates import template_hint
from keysweep.text import show

_MAX_DATABASES = 16
_DATABASE_PROBES = 100
_DATABASE_PROBE_BYTES = 64 << 10


def require_named_keys(parts: list[Change]) -> None:
    """Once every database is open, and has been asked for the rows."""
    spec, journal, sources = parts[0].spec, parts[0].journal, [part.source for part in parts]
    first = sources[0]
    if spec.applied and (ids := ids_summary(parts)) != (planned := spec.applied.digests.get("ids")):
        raise RefusedError(
            f"the plan is for {planned or 'no ids'}, and there are now {ids or 'none'}; nothing "
            "was changed. Give the same ids, or make a new plan"
        )
    for source in sources:
        if isinstance(source, ById) and (flaw := source.ambiguity):
            raise RefusedError(
                f"{flaw}. Nothing was changed. Give an {opt.ID_PATTERN} with no wildcard for each "
                f"kind of key; or list the keys with {call('scan')}, take out those of other ids, "
                f"and give the rest to {opt.KEYS_FROM}"
            )
    if isinstance(first, UserList | ById) and first.rows.is_file and not spec.changes_nothing:
        # However short the call is: only its record can tell the next one why the keys are gone.
        is_filtered = spec.selection.conditions.has_filters or spec.selection.where
        if not is_filtered and spec[opt.UNTIL_MEMORY] is None:  # else it may leave any key
            places = list(map(_place, parts))
            journal.for_record["list"] = {"digest": first.digest, "places": places}
        journal.begin_record()
    if spec[opt.MISSING_OK] or any(part.is_resumed for part in parts):
        return
    refuse_pattern_as_key(sources, f"; or {waive(parts[0])} if that is its name, and it is gone")
    if isinstance(first, ById) and (flaw := first.misread):
        raise RefusedError(
            f"{flaw}, so its keys would be missed. Nothing was changed. Correct it, or "
            f"{waive(parts[0])} if it is right"
        )
    if isinstance(first, Backup):
        _require_saved([s.listed for s in sources if isinstance(s, Backup) and s.listed])
    if isinstance(first, IndexedKeys) and not (spec.hooks.record or spec.applied):
        return  # a program's own index
    for source, group in missing_groups([each for each in sources if isinstance(each, Listed)]):
        if isinstance(source, UserList) and _was_completed(source, parts):
            return
        raise RefusedError(_refusal(source, group, parts))
    if len(parts) == 1:
        _refuse_chance_keys(parts[0])


def require_member_keys(sample: IndexedKeys, part: Change, *, may_all_dangle: bool) -> None:
    """--dangling is for members with no key. So one key will do, or --all for plain ones."""
    for source, group in missing_groups([sample]):
        if group.selected and not (group.found or (may_all_dangle and not group.unusual)):
            raise RefusedError(_refusal(source, group, [part]))


def refuse_ids_with_no_key(parts: list[Change]) -> None:
    """Called when a whole pass has met no key, and so has changed nothing. That saves a scan."""
    spec, first = parts[0].spec, parts[0].source
    if not isinstance(first, ById) or spec[opt.MISSING_OK] or any(p.is_resumed for p in parts):
        return
    is_named = first.rows.is_file or (first.members and (spec.hooks.record or spec.applied))
    has_ids = any(part.selection.ids and part.selection.ids.lines for part in parts)
    if is_named and has_ids and not _was_completed(first, parts):
        elsewhere = "".join(f" {hint}" for hint in other_databases(parts[0].job))
        raise RefusedError(
            f"none of the ids has a key that matches. Nothing was changed.{elsewhere} Check the "
            f"ids and {opt.ID_PATTERN}; in a table, {opt.COLUMN} picks the ids. If they are right "
            f"and their keys are gone, {waive(parts[0])}"
        )


def _refuse_chance_keys(part: Change) -> None:
    """A few rows that are keys here settle nothing, if the server has far more of them nearby."""
    source, access = part.source, part.database.access
    if isinstance(source, IndexedKeys) and source.hint and source.key_share <= 1 / CHANCE:
        raise RefusedError(
            f"so few members of {show(source.members.key)} have a key that it can be chance. "
            f"Nothing was changed.{source.hint} If the index is right, {waive(part)}"
        )
    if isinstance(source, UserList) and source.rows.is_file:
        if access.is_db_named or source.rows.names_database:
            return
        if (found := _other_database(part, source)) and not _was_completed(source, [part]):
            raise RefusedError(f"the list may be for another database. Nothing was changed.{found}")


def _require_saved(lists: list[UserList]) -> None:
    """A restore counts the plain rows that are not in its backup, and says so."""
    for source, group in missing_groups(lists):
        if group.unusual:
            raise RefusedError(
                f"{describe(source, group, 'in the backup')}. Nothing was changed. Write each key "
                f"as {backup_listing()} gives it, or remove such rows"
            )


def _place(part: Change) -> Record:
    return {**fingerprint_of(part.job.target).stored(), "db": part.job.target.db}


def _was_completed(source: UserList | ById, parts: list[Change]) -> bool:
    """Whether an earlier delete of this list left none of its keys, which is why they are gone."""
    for record in records_with(source.digest):
        with suppress(KeyError, TypeError, AttributeError):  # a damaged record shows nothing
            if (
                (record["operation"], record["status"]) == ("delete", "complete")
                and record["changed"]
                and {*record["skipped"], *record["failed"]} <= source.unselected.keys()
                and (parts[0].name == "delete" or not record["arguments"].get("missing_ok"))
                and all(any(_covers(at, part) for at in record["list"]["places"]) for part in parts)
            ):
                return True
    return False


def _covers(place: Record, part: Change) -> bool:
    then, access = Fingerprint.from_stored(place), part.database.access
    # On a server that the list has emptied, --all-dbs finds only db 0.
    is_same_db = access.db == place["db"] or (access.is_one_of_all and not part.database.keys)
    return is_same_db and recognize(then, fingerprint_of(part.job.target)) >= Likeness.UNCHECKED


def waive(part: Change) -> str:
    if part.spec.applied:
        return "put `missing_ok = true` under [options] in the plan (add that table if need be)"
    return f"add {opt.MISSING_OK}"


def _refusal(source: Listed, group: Group, parts: list[Change]) -> str:
    part = parts[0]
    if not group.checked:
        return (
            "some rows hold unusual characters, and keysweep could not ask whether they are keys. "
            "Nothing was changed. Allow this user TYPE (+type), and make sure that every primary "
            f"is up; or {waive(part)} to go ahead without the check"
        )
    found = f"{describe(source, group)}. Nothing was changed."
    if not isinstance(source, IndexedKeys):
        if len(parts) == 1 and not group.unusual:
            found += _other_database(part, source) or template_hint(part.job, part.control, source)
        return (
            f"{found} Each row must be one whole key, and is never read as a pattern; in a "
            f"table, {opt.COLUMN} picks the keys. If the rows are right and their keys are gone, "
            f"{waive(part)}"
        )
    if is_wrapped(group):
        return f"{found} {WRAPPED}"
    is_removing = source.holds_keys
    return (
        f"{found}{source.hint} Check that each member makes one whole key. If so, and those keys "
        f"are gone, {waive(part)}"
        + (f"; a delete then removes such members, so add {opt.BACKUP} too" if is_removing else "")
    )


def _other_database(part: Change, source: Listed) -> str:
    """A sentence, or nothing. On a connection of its own, so no change can follow a SELECT."""
    target, node = part.job.target, part.job.target.nodes[0]
    others = sorted(node.keys_by_database.keys() - {target.db})[:_MAX_DATABASES]
    if target.topology.is_cluster or not others:
        return ""
    some_keys = source.spool.sample(_DATABASE_PROBES, _DATABASE_PROBE_BYTES)
    asking = [(b"TYPE", key) for key in some_keys]
    with (
        suppress(FailedError, UnavailableError),
        closing(target.topology.inspect("other databases", node.address).link) as link,
    ):
        here = None
        for db in (target.db, *others):
            chosen, *types = link.ask((b"SELECT", db), *asking)
            keys = sum(isinstance(type, bytes) and type != b"none" for type in types)
            if here is None:
                here = keys
            elif chosen == b"OK" and keys > CHANCE * here:
                return (
                    f" Of {len(asking)} of its keys, {keys} are in db {db}, and {here} in "
                    f"db {target.db}. Choose one with {opt.DB}."
                )
    return ""
