"""Loading a list or an index, and asking one database which groups of its rows have a key.

A row that is misread counts as already gone, so the run would exit 0 with its key still there.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from zlib import crc32

from keysweep.actions.inspecting import Deliver, Inspect
from keysweep.actions.membership import WithinScores
from keysweep.engine.control import Control
from keysweep.engine.job import Job
from keysweep.engine.run import run
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import Conditions, Facts, Listing
from keysweep.keys.selection import Selection
from keysweep.keys.unusual import BINARY, JAVA_HEADER, QUOTES, masked_row
from keysweep.preview.sampling import facts_of, first_keys, run_briefly
from keysweep.sources import Source
from keysweep.sources.ids import ById
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import IndexedKeys, Listed, UserList
from keysweep.sources.members import Members
from keysweep.spec import options as opt
from keysweep.spec.spelling import call, spelt
from keysweep.storage.row_groups import MANY_ROWS, Group, RowGroups
from keysweep.sweep.templates import LONGEST_S, template_hint
from keysweep.text import show

WRAPPED = (
    "The application seems to serialise its ids, and no template can undo that, so their keys may "
    "well exist. Decode the members with the application's own code, and list the keys in a file"
)
_ENOUGH_KEYS = 50
_MOST = 0.5


def members_of(source: Source) -> Members | None:
    """The one key that it is read from."""
    members = source.members if isinstance(source, IndexedKeys | ById) else source
    return members if isinstance(members, Members) else None


def listing_of(source: Source) -> Listing | None:
    """Its index, if it has one and that exists."""
    if not (isinstance(source, IndexedKeys | ById) and source.members):
        return None
    members, naming = source.members, source.ids if isinstance(source, ById) else source.templates
    if not members.collection:
        return None
    return Listing(members.key, members.collection.type == b"zset", naming, members.scores)


def load(job: Job, control: Control, settled: dict[str, int]) -> None:
    source = job.source
    if (members := members_of(source)) and not members.find(job.target.nodes, job.selection):
        job.target.note(f"There is no key {show(members.key)} in db {job.target.db}.")
    if isinstance(source, UserList | ById):
        source.rows.require_database(job.target.db)
    if isinstance(source, IndexedKeys):
        _read_index(job, control, source, settled)
    elif isinstance(source, ById) and members:
        _read_members(job, control, source, members)
        source.finish_ids(job.selection)
    elif isinstance(source, UserList):
        with source.checking:
            _check_list(job, control, source)


def _check_list(job: Job, control: Control, source: UserList) -> None:
    if (server := source.rows.server) not in (None, here := job.target.topology.access.name):
        job.target.note(f"The list was made by a scan of {server}, and the target is {here}.")
    # `scan` prints a key such as `["a"]` as it is, and the list then seems to name `a`.
    line = source.rows.json_line
    if line and line.startswith(b"[") and _exist(job, control, [line]).get(line):
        raise RefusedError(
            "the list is a JSON array, but its one line is also a key; write that key in the "
            "quoted form if you mean it, or else put the array's keys on lines of their own"
        )
    look_for_rows(job, control, source.grouped)


def look_for_rows(job: Job, control: Control, grouped: RowGroups) -> None:
    answered = set()
    for batch in grouped.unsettled():
        for key, exists in _exist(job, control, list(batch)).items():
            answered.add(batch[key])
            batch[key].checked += 1
            batch[key].found += exists
    unchecked = [group for group in grouped.groups if not (group.has_keys or group in answered)]
    if any(group.unusual for group in unchecked):  # a user may have only +scan and +unlink
        seeing = job.side_job(Keyspace(), Selection(), lambda node: [Deliver(grouped.see)])
        with suppress(FailedError):
            if run_briefly(seeing, control, math.inf).is_covered:
                job.target.note(
                    "TYPE is denied, so checking the list took a scan; allow it (+type)."
                )
                for group in unchecked:
                    group.checked = group.sampled
        control.raise_if_stopped()
    elif unchecked:
        job.target.note(
            "keysweep could not check that the listed keys exist. "
            "That needs TYPE (+type), and an answer from their primaries."
        )


def _exist(job: Job, control: Control, keys: list[bytes]) -> dict[bytes, bool]:
    """Keys that the server would not answer for are left out."""
    try:
        facts = facts_of(job, control, keys, frozenset(), LONGEST_S)
    except FailedError:
        facts = {}
    control.raise_if_stopped()
    return {key: known is not None for key, known in facts.items()}


def missing_groups(sources: Sequence[Listed]) -> list[tuple[Listed, Group]]:
    """Those that refuse a change, the unusual ones first. A key in any one database will do."""
    every = [(source, group) for source in sources for group in source.grouped.groups]
    settled = {(group.unusual, group.shape) for _, group in every if group.has_keys}
    lacking = [(s, group) for s, group in every if (group.unusual, group.shape) not in settled]
    missing = [
        (source, group)
        for source, group in lacking
        if group.unusual or (group.checked and (group.selected >= MANY_ROWS or not settled))
    ]
    for source in dict.fromkeys(sources):
        # Rows that hold names, as `users:ann:profile` does, may each have a shape of their own.
        own = dict.fromkeys(group for each, group in lacking if each is source)
        small = [group for group in own if group.checked and 0 < group.selected < MANY_ROWS]
        if (rows := sum(group.selected for group in small)) >= MANY_ROWS:
            missing.append((source, replace(small[0], shape=b"", rows=rows, checked=rows)))
    return sorted(missing, key=lambda each: not each[1].unusual)


def is_wrapped(group: Group) -> bool:
    """Such members never have a key, so advice to go ahead would remove the live ones."""
    return not group.found and not {JAVA_HEADER, BINARY, QUOTES}.isdisjoint(group.unusual)


def describe(source: Listed, group: Group, key: str = "a key") -> str:
    line, row = group.first
    named, lacks = f"line {line:,} of the list, {masked_row(row)},", f"is not {key}"
    if isinstance(source, IndexedKeys):
        named = f"the member {masked_row(row)} of {show(source.members.key)}"
        if any(source.template):
            key = f"a key {source.template.shown('<member>')}"
            lacks = f"does not have {key}"
    if group.unusual:
        named += f" holds {' and '.join(group.unusual)}, and"
    if group.found:
        return (
            f"{named} may be an id: of {group.checked:,} like it that were checked, the "
            f"{group.found:,} with {key} can be chance"
        )
    others = min(group.rows, group.checked or group.sampled) - 1
    if not others:
        return f"{named} {lacks}"
    return f"{named} {lacks}; the same goes for {others:,} more{' like it' if group.shape else ''}"


def note_missing(job: Job) -> None:
    """A command that only looks is not refused: it may be the check that the keys have gone."""
    if isinstance(job.source, ById):
        for flaw in filter(None, (job.source.misread, job.source.ambiguity)):
            job.target.note(f"Check that the ids are as you meant them: {flaw}.")
    if isinstance(job.source, Listed):
        for source, group in missing_groups([job.source])[:1]:
            job.target.note(
                f"Check that the keys are as you meant them: {describe(source, group)}."
            )


def refuse_pattern_as_key(sources: Sequence[Source], advice: str = "") -> None:
    absent = [each.key for each in map(members_of, sources) if each and not each.collection]
    if len(absent) == len(sources) and re.search(rb"[*?\[]", absent[0]):
        raise RefusedError(
            f"there is no key {show(absent[0])}, and this takes the name of one key, not a "
            f"pattern. Find the keys with {call('scan')}, and name each in turn; "
            f"{call('members')} also takes a pattern, with {spelt('--keys', '`keys`')}{advice}"
        )


def _read_members(job: Job, control: Control, into: IndexedKeys | ById, members: Members) -> None:
    listing = listing_of(into)
    checks = [WithinScores(listing)] if listing and listing.scores else []
    reading = job.side_job(members, Selection(), lambda node: [*checks])
    ending = run(reading.listing(partial(into.add_members, selection=job.selection)), control)
    if not ending.is_complete:
        if not ending.failure:
            control.raise_if_stopped()
        raise FailedError(f"cannot read the index {show(members.key)}: {ending.problem}")


def _read_index(job: Job, control: Control, index: IndexedKeys, settled: dict[str, int]) -> None:
    index.is_cluster = job.target.topology.is_cluster
    _read_members(job, control, index, index.members)
    index.finish()
    look_for_rows(job, control, index.grouped)
    if index.spool.count:
        index.holds_keys = _holds_keys(job, control, index, settled)


def _holds_keys(job: Job, control: Control, index: IndexedKeys, settled: dict[str, int]) -> bool:
    """Members that have no key are removed only from a set that has proved to be an index."""
    # A run that was stopped may have deleted all the keys, and not yet their members.
    if settled.get("index_prefix") in _prefixes(index.spool.sample(_ENOUGH_KEYS)):
        return True
    keys, index.key_share = _members_that_are_keys(job, control, index)
    if index.key_share < _MOST and not any(map(is_wrapped, index.grouped.groups)):
        index.hint = template_hint(job, control, index, opt.INDEX_TEMPLATE)
        if index.hint:
            job.target.note(f"Most members of the index have no key.{index.hint}")
    if prefixes := _prefixes(keys):
        settled["index_prefix"] = prefixes.most_common(1)[0][0]
    return bool(prefixes) or any(group.has_keys for group in index.grouped.groups)


def _prefixes(keys: list[bytes]) -> Counter[int]:
    """As checksums, since a checkpoint holds no part of a key. A bare id has no prefix."""
    return Counter(crc32(key.partition(b":")[0]) for key in keys if b":" in key)


def _members_that_are_keys(
    job: Job, control: Control, index: IndexedKeys
) -> tuple[list[bytes], float]:
    """Some of them, and their share. It reads on until it has enough, which is mostly at once."""
    is_key: Counter[bool] = Counter()

    def note(key: bytes, facts: Facts | None = None) -> None:
        is_key[facts is not None] += index.templates.template_of(key) == index.template

    inspect = Inspect(frozenset(), Conditions(), note, gone=note)
    found = first_keys(job, control, math.inf, at_most=_ENOUGH_KEYS, checks=lambda node: [inspect])
    return list(found.weights), is_key[True] / max(1, is_key.total())
