"""Put back what `backup` has saved, or undo a change that was run with --backup."""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.indexing import RestoreEntries
from keysweep.actions.inspecting import PROTECTED
from keysweep.actions.renaming import EMPTY_NAME, JudgeNames, RenameKeys, WouldRename, renaming_back
from keysweep.actions.restoring import (
    CompareCopies,
    DropExpired,
    FitToServer,
    ReplaceValues,
    RestoreTtls,
    RestoreValues,
    ServerClock,
    SetBigAside,
    WouldRestore,
    exists_again,
    incompatible,
    ttl_changed,
)
from keysweep.actions.restoring_entries import OpenSaved, PutEntries, PutMembers
from keysweep.actions.restoring_pieces import RestoreInPieces, Temporaries
from keysweep.actions.saving import COPY_S_PER_BYTE, DUMP_S_PER_BYTE
from keysweep.client.node import Node
from keysweep.client.probes import can_load, has_field_ttls, may_run, server_time_s, stop_touching
from keysweep.engine.control import Control, StoppedError
from keysweep.engine.events import LISTED, Result
from keysweep.engine.job import Job
from keysweep.errors import FailedError, IncompleteError, RefusedError
from keysweep.keys.hints import RecordingSelection
from keysweep.keys.renaming import Renaming
from keysweep.keys.selection import Selection, as_selection
from keysweep.preview.estimate import Preview
from keysweep.preview.sampling import try_checks
from keysweep.sources import Source
from keysweep.sources.backup import Backup, IndexEntries
from keysweep.sources.saved_entries import EntriesBackup
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, FilePath
from keysweep.storage.backup_format import Container, Kind
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.checkpoint import BegunLists
from keysweep.storage.dumps import stand_in_for
from keysweep.sweep.backups import SavedDatabases, elsewhere_note, open_backup
from keysweep.sweep.change import Change, Wording, require_memory_metrics, require_scripting
from keysweep.sweep.databases import Database
from keysweep.sweep.driver import sweep
from keysweep.sweep.spec import (
    ChangeOptions,
    Hooks,
    Spec,
    Targets,
    require_instance,
    require_selects,
)
from keysweep.sweep.verdict import Evidence, verdict
from keysweep.text import show

_UNITS = {"members": "member", "entries": "entry"}
_SAMPLE_S = 0.5
# MIGRATE sends a TTL and not an expiry time, so that shifts by however long the transfer takes,
# and by the difference between the two nodes' clocks.
_MIGRATION_MS = 1000
_ONLY_KEYS_TTLS = "Only the TTLs of the keys themselves were saved, and only those are restored."
_FIELD_TTLS = (
    "The backup holds hashes with TTLs on their fields. Each field gets its original expiry time "
    "back. A field whose time has passed does not come back, nor does a hash with no other field."
)

SAVED = File("backup", "FILE", "A file or folder that `backup` or --backup wrote.", flags="")


def restore(
    target: Targets,
    backup: str | os.PathLike[str],
    selection: str | bytes | Selection = "*",
    *,
    replace: bool = False,
    from_prefix: str | bytes | None = None,
    to_prefix: str | bytes | None = None,
    missing_ok: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Undo a run that was made with a backup. What has changed since stays, unless `replace`.

    With `from_prefix` and `to_prefix`, the selected keys that start with the first come back with
    the second in its place.
    """
    return sweep(Spec.of(Restore, locals()))


class Restore(Change):
    name = "restore"
    would = "keys would be restored"
    options = (SAVED, opt.REPLACE, opt.FROM_PREFIX, opt.TO_PREFIX, opt.MISSING_OK, opt.ALL_DBS)
    selects = (*opt.BY_NAME, *opt.BY_LIST)
    examples = {
        "Put back everything in a backup, except what has been written since": (
            "keysweep restore carts.backup -u redis://localhost"
        ),
        "Put back only some keys, even if they have been written since": (
            "keysweep restore carts.backup 'cart:42:*' --replace -u redis://localhost"
        ),
        "Show where and when a backup was made, and list its keys": (
            "keysweep restore carts.backup --list"
        ),
    }
    common = "--url --db --list --dry-run --replace --yes"
    cost = 6.5

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        return False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.selection.require_filled()
        if (path := spec[SAVED]) is None:
            raise SAVED.refusal("takes a path")
        self._path, self._replace = path, spec[opt.REPLACE]
        self._renaming = Renaming.of(spec[opt.FROM_PREFIX], spec[opt.TO_PREFIX])
        self._saved_databases = SavedDatabases(path) if path.is_dir() else None
        unit = "key"
        if self._saved_databases:
            self.is_several = True
            unit = "item" if any(path.glob("*.entries.ksb")) else unit  # as `enforce` counts
        elif self.is_several:
            raise RefusedError(
                f"{path} is the backup of one database, so give one target, and no {opt.ALL_DBS}. "
                "The backup of several is a folder"
            )
        else:
            with BackupFile.open(path) as file:
                unit = _UNITS.get(file.header.kind, unit)
        undo = f"none for what {opt.REPLACE} overwrites" if self._replace else None
        self.wording = Wording(
            label="Restore", action="restore", done="restored", undo=undo, unit=unit
        )

    @property
    def identity(self) -> str:
        names = f" {self._renaming.old!r} {self._renaming.new!r}" if self._renaming else ""
        return f"restore {self._replace}{names}"

    def databases(self, found: list[Database]) -> list[Database]:
        return self._saved_databases.databases(found) if self._saved_databases else found

    def choose_source(self) -> Source:
        folder = self._saved_databases
        self.saved = open_backup(
            folder.file_of(self.database) if folder else self._path, self.selection, self._renaming
        )
        self._of_values = self.saved.file.header.kind != "ttls"
        self._of_names = self.saved.file.header.kind == "names"
        self._of_entries = self.saved.file.header.kind in _UNITS
        self._is_copy = bool(self._renaming and self._of_values and not self._replace)
        self._temporaries: Temporaries = {}
        if folder:
            self.fields["backup"] = str(self.saved.file.path)
        return self.saved

    def prepare(self) -> None:
        access, backup = self.job.target.topology.access, self.saved
        if self.saved.file.header.db != access.db and not access.is_db_named:
            raise RefusedError(
                f"the backup is from db {self.saved.file.header.db}; "
                f"say which database to restore into, with {opt.DB}"
            )
        if self._of_names and self._replace:
            raise RefusedError(
                f"this backup undoes a rename, which never overwrites; leave out {opt.REPLACE}, "
                "and delete any key that is in the way"
            )
        if self._renaming and backup.file.header.kind not in ("values", "ttls"):
            raise RefusedError(
                f"{opt.FROM_PREFIX} and {opt.TO_PREFIX} are for a backup of whole keys or of TTLs, "
                f"and this is one of {backup.file.header.kind}; restore it without them"
            )
        backup.read(self.selection, self._slack_ms(), self.control.raise_if_stopped)
        if isinstance(backup, EntriesBackup):
            made = backup.file.header.run_id, str(backup.created.timestamp())
            backup.entries.recall(BegunLists(access.identity, *made), is_resumed=self.is_resumed)
        for node in self.job.target.nodes:  # here, so that a dry run and a plan are refused too
            self._must_rewrite(node)
        self.refuse_if_protected(backup.container.key if backup.container else None)
        for note in self._renaming.notes if self._renaming else ():
            self.note(note)
        if backup.index is not None and self._renaming:
            self.note(f"Keys with new names do not go back into the index {show(backup.index)}.")
            backup.index = None
        if backup.index is not None:
            self.refuse_if_protected(backup.index)
            self.changes_index = True
            self.note(f"The keys also go back into their index, {show(backup.index)}.")
        if elsewhere := elsewhere_note(self.job, self.saved.file.header):
            self.note(elsewhere)
        if backup.has_field_ttls:
            self.note(_FIELD_TTLS)
        elif not self._of_values:
            self.note_field_ttls(_ONLY_KEYS_TTLS)
        if backup.file.damaged_at:
            self.note(_damage(backup))
        if (twice := backup.contents.deleted_twice) and not self._of_names:
            self.note(
                f"The backup holds more than one value for {twice:,} of its keys, which can happen "
                "when a key is saved again by the same run. The last value is restored."
            )
        # The server allocates and clears the whole of a string, before its first piece.
        allocating_s = backup.longest_string * COPY_S_PER_BYTE
        if (
            stall_s := max(backup.largest_bytes * DUMP_S_PER_BYTE, allocating_s)
        ) > self.job.pace.max_latency:
            self.note(
                f"Its largest value may hold up the server for {stall_s * 1000:,.0f} ms or more."
            )

    def _slack_ms(self) -> int:
        """How far an expiry time may have shifted since the run set it."""
        if self._of_values or not self.job.target.topology.is_cluster:
            return 0
        offsets_s = [(server_time_s(n.link) or 0) - time.monotonic() for n in self.job.target.nodes]
        return _MIGRATION_MS + round((max(offsets_s) - min(offsets_s)) * 1000)

    def _must_rewrite(self, node: Node) -> bool:
        """Whether the server reads the dumps only in another version. It may refuse."""
        dump = self.saved.smallest_dump if self.saved.file.header.kind == "values" else b""
        verdict = not dump or can_load(node.link, dump, node.held_slots)
        if verdict is None:
            self.note(
                "This user may not run RESTORE, so keysweep cannot tell whether the server can "
                "read the backup's dumps. To restore them, allow it (+restore)."
            )
        elif not verdict:
            stand_in = stand_in_for(dump)
            if not (stand_in and can_load(node.link, stand_in, node.held_slots)):
                raise RefusedError(incompatible(node.product, self.saved.file.header.server))
        return verdict is False

    def _fitting(self, node: Node) -> list[Action]:
        rewrites, made_by = self._must_rewrite(node), self.saved.file.header.server
        is_needed = rewrites or self.saved.has_field_ttls
        fitting: list[Action] = [FitToServer(node, made_by, rewrites=rewrites)] if is_needed else []
        if self._renaming and not self._renaming.new:
            fitting.append(JudgeNames(lambda key: None if key else EMPTY_NAME))
        return fitting

    def admit(self, node: Node) -> None:
        self._must_rewrite(node)
        if self._of_entries:
            require_scripting(node, f"restoring {self.saved.file.header.kind}")
        elif not self._of_values:
            require_scripting(node, "restoring TTLs")
        elif self._replace:
            require_scripting(node, str(opt.REPLACE))
            if server_time_s(node.link) is None:
                raise RefusedError(
                    f"{opt.REPLACE} needs TIME, so that a saved value that has expired cannot "
                    f"delete a live key, and {node.address} denies it; allow it (+time)"
                )
        if self.changes_index:
            require_scripting(node, "restoring an index")
        require_memory_metrics(node, "a restore")

    def complete_preview(self, preview: Preview) -> Preview:
        """Try the sample against the server, to say how much would really come back."""

        def checks(node: Node) -> list[Action]:
            return [*self.prechecks.protecting(), *self._would_restore(node, overwrites=False)]

        preview = replace(preview, unit=_UNITS.get(self.saved.file.header.kind, preview.unit))
        sample = list({bytes(key): key for key in self.saved.sampled}.values())
        try:
            counts = try_checks(self.job, self.control, sample, checks, _SAMPLE_S).counts
        except FailedError:
            return preview
        scale = preview.matches / max(1, counts.matched)
        reasons = {**counts.skipped, **counts.failed, "no longer exists": counts.gone}
        skipped = {why: round(n * scale) for why, n in reasons.items() if n and why != LISTED}
        newer = (
            skipped.pop(exists_again() if self._of_values else ttl_changed(), 0)
            if self._replace
            else 0
        )
        return replace(
            preview,
            changes=preview.matches - sum(skipped.values()),
            spared=skipped,
            overwrites=newer,
            exact=preview.exact and (counts.matched >= preview.matches or not (skipped or newer)),
        )

    def dry_run_actions(self, node: Node) -> list[Action]:
        if self._is_copy:
            comparing = CompareCopies(node, is_dry=True)
            return [DropExpired(ServerClock(node)), *self._fitting(node), comparing]
        return [*self._fitting(node), *self._would_restore(node, overwrites=self._replace)]

    def _would_restore(self, node: Node, *, overwrites: bool) -> list[Action]:
        if self._of_names:
            return renaming_back(self.protection, WouldRename)
        if self._of_entries:
            return self._putting(node, replace=overwrites, is_dry=True)
        clock = ServerClock(node)
        would_restore = WouldRestore(
            clock,
            of_values=self._of_values,
            replace=overwrites,
            slack_ms=self.saved.contents.slack_ms,
        )
        return [DropExpired(clock), would_restore]

    def actions(self, node: Node) -> list[Action]:
        if self._of_names:
            return renaming_back(self.protection, RenameKeys)
        if self._of_entries:
            return self._putting(node, replace=self._replace, is_dry=False)
        clock = ServerClock(node)
        drop_expired = DropExpired(clock, clean_up=self._temporaries)
        if not self._of_values:
            slack_ms = self.saved.contents.slack_ms
            return [drop_expired, RestoreTtls(replace=self._replace, slack_ms=slack_ms)]
        whole = (ReplaceValues if self._replace else RestoreValues)(
            clock,
            may_set=may_run(node.link, b"SET", b"", b"PX", b"not a number"),
            is_copy=self._is_copy,
            made_by=self.saved.file.header.server,
            server=node.product,
        )
        putting = [whole, CompareCopies(node, is_dry=False)] if self._is_copy else [whole]
        if not self.saved.big_values:
            return [drop_expired, *self._fitting(node), *putting]
        compared = self.job.target.new_seen_keys() if self._is_copy else None
        in_pieces = RestoreInPieces(
            self.saved.file, self._temporaries, replace=self._replace, compared=compared
        )
        return [drop_expired, *self._fitting(node), SetBigAside(), *putting, in_pieces]

    def index_jobs(self) -> list[Job]:
        if (index := self.saved.index) is None:
            return []
        entries = IndexEntries(self.saved, index)
        return [self.job.side_job(entries, self.selection, lambda node: [RestoreEntries(index)])]

    def _putting(self, node: Node, *, replace: bool, is_dry: bool) -> list[Action]:
        stop_touching(node.link)
        put = PutEntries(has_field_ttls=has_field_ttls(node.link), replace=replace, is_dry=is_dry)
        if isinstance(self.saved, EntriesBackup):
            return [OpenSaved(self.saved.entries, put, replace=replace), put]
        return [PutMembers(self.saved.container or Container(b"", b"set"), put)]

    def conclude(self) -> None:
        self.add_evidence(damage=self.saved.damage)
        if self._renaming and self._of_values and (left := self.counts.skipped.get(PROTECTED)):
            self.add_evidence(failed={**self.evidence.failed, PROTECTED: left})  # no whole copy


def _damage(backup: Backup) -> str:
    return (
        f"The backup is damaged or cut short at byte {backup.file.damaged_at:,}: "
        "only the keys in its intact parts can be restored."
    )


@dataclass(frozen=True, kw_only=True)
class BackupSummary:
    kind: (
        Kind  # "values" from delete, "ttls" from expire or persist, "members", "names" or "entries"
    )
    server: str  # its product, version and address
    db: int
    created: datetime
    saved: int  # keys or members, selected or not
    selected: int
    members_of: bytes | None  # the key that members were taken out of, or the keys' index


def list_backup(
    backup: str | os.PathLike[str],
    selection: str | bytes | Selection = "*",
    *,
    hooks: Hooks | None = None,
) -> "BackupListing":
    """The selected keys or members that a backup holds, each once. It needs no server."""
    require_instance("hooks", hooks, Hooks)
    if hooks:
        hooks.require_only("cancel")
    selection = as_selection(selection)
    require_selects(Restore, selection)
    return BackupListing(backup, selection, hooks or Hooks())


class BackupListing:
    """Nothing is opened until it is read, and each reading checks the whole file anew."""

    def __init__(self, path: str | os.PathLike[str], selection: Selection, hooks: Hooks) -> None:
        self.summary: BackupSummary | None = None  # from the first page on
        self.result: Result | None = None  # of the last reading that ran to its end
        self._path = path
        self._selection = selection
        self._hooks = hooks

    def __iter__(self) -> Iterator[bytes]:
        """After the last key that is intact, it raises IncompleteError if the file is damaged."""
        for page in self.pages():
            yield from page
        assert self.result is not None
        if self.result.status != "complete" and not self.result.cancelled:
            raise IncompleteError(self.result.reason)

    def pages(self) -> Generator[list[bytes], None, None]:
        """The keys in lists. The first is empty, and comes when `summary` is known."""
        self.summary = self.result = None
        if os.path.isdir(self._path):
            raise RefusedError(
                f"{self._path} holds a backup for each database; give one of its files"
            )
        control, listed = Control(self._hooks.cancel), 0
        selection = RecordingSelection(self._selection)
        selection.require_filled()
        with closing(open_backup(Path(self._path), selection)) as backup:
            try:
                backup.read(selection, 0, control.raise_if_stopped)
                self.summary = _summary(backup)
                yield []
                for page in backup.selected_keys(selection):
                    control.raise_if_stopped()
                    listed += len(page)
                    yield page
                evidence = Evidence(is_covered=True, damage=backup.damage)
            except StoppedError as error:
                evidence = Evidence(left=str(error), is_stopped=True, is_interrupted=True)
        self.result = Result(
            **verdict(evidence).fields,
            matched=listed,
            skipped={LISTED: listed} if listed else {},
            seconds=control.elapsed_s,
        )


def _summary(backup: Backup) -> BackupSummary:
    header = backup.file.header
    return BackupSummary(
        kind=header.kind,
        server=header.server,
        db=header.db,
        created=backup.created,
        saved=backup.saved,
        selected=backup.selected,
        members_of=backup.container.key if backup.container else backup.index,
    )
