"""`keysweep.restore`."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.indexing import RestoreEntries
from keysweep.actions.members import PutMembers
from keysweep.actions.restoring import (
    EXISTS,
    TTL_CHANGED,
    DropExpired,
    ReplaceValues,
    RestoreTtls,
    RestoreValues,
    ServerClock,
    SetBigAside,
    WouldRestore,
    incompatible,
)
from keysweep.actions.restoring_pieces import FailFieldTtls, RestoreInPieces, Temporaries
from keysweep.actions.saving import COPY_S_PER_BYTE, DUMP_S_PER_BYTE
from keysweep.client.node import Node
from keysweep.client.probes import can_load, has_field_ttls, may_run, server_time_s
from keysweep.engine.control import Control
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.policy import Protection
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, as_selection
from keysweep.operations.steps import field_ttls
from keysweep.operations.steps.backups import choose_backup
from keysweep.operations.steps.change import Request, change
from keysweep.operations.steps.containers import member_work
from keysweep.operations.steps.opening import Chosen
from keysweep.operations.steps.operation import (
    Operation,
    Plan,
    refuse_if_protected,
    require_memory_metrics,
    require_scripting,
)
from keysweep.operations.steps.options import ChangeOptions, Mode
from keysweep.operations.steps.places import Targets, given_targets, is_several
from keysweep.operations.steps.saved_databases import SavedDatabases, elsewhere_note
from keysweep.preview.report import Preview
from keysweep.preview.sampling import try_checks
from keysweep.sources.backup import Backup, IndexEntries
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.files import FilePath

_SAMPLE_S = 0.5
# MIGRATE sends a TTL and not an expiry time, so that shifts by however long the transfer takes,
# and by the difference between the two nodes' clocks.
_MIGRATION_MS = 1000


def restore(
    target: Targets,
    backup: str | os.PathLike[str],
    selection: str | bytes | Selection = "*",
    *,
    replace: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Undo a run that was made with a backup. What has changed since stays, unless `replace`."""
    target = given_targets(target, targets)
    selection = as_selection(selection)
    if not isinstance(replace, bool):  # the text "no" is truthy
        raise RefusedError("replace must be True or False")
    path = Path(backup)
    folder = SavedDatabases(path) if path.is_dir() else None
    if not folder and is_several(target, all_dbs):
        raise RefusedError(
            f"{path} is the backup of one database, so give one target, and no --all-dbs. "
            "The backup of several is a folder"
        )

    def operation(chosen: Chosen, _: Path | None) -> Operation:
        source = chosen.source
        assert isinstance(source, Backup)
        return (_Restore if source.has_keys else _RestoreMembers)(source, replace)

    request = Request(
        name="restore",
        selection=selection,
        operation=operation,
        choose=lambda place: choose_backup(folder.file_of(place) if folder else path, selection)[0],
        arguments={"backup": backup, "replace": replace},
        needs_all_flag=False,
        narrow=folder.places if folder else None,
    )
    return change(request, target, Mode(**options))


class _Restore(Operation):
    cost = 8

    def __init__(self, source: Backup, replace: bool) -> None:
        self.name = f"restore {replace}"
        self._backup = source
        self._header = source.file.header
        self._of_values = self._header.kind != "ttls"
        self.moves_values = self._of_values
        self._replace = replace
        self._temporaries: Temporaries = {}

    def prepare(self, job: Job, control: Control, plan: Plan) -> None:
        access, backup = job.target.topology.access, self._backup
        if self._header.db != access.db and not access.is_db_named:
            raise RefusedError(
                f"the backup is from db {self._header.db}; "
                "say which database to restore into, with -n"
            )
        backup.read(job.selection, self._slack_ms(job), control.raise_if_stopped)
        for node in job.target.nodes:  # here, so that a dry run and a plan are refused too
            self._require_readable_dumps(job, node)
        if backup.index is not None:
            assert job.prechecks
            refuse_if_protected(job.prechecks.protection, backup.index)
            self.changes_index = True
            job.target.note(f"The keys also go back into their index, {show(backup.index)}.")
        if elsewhere := elsewhere_note(job, self._header):
            job.target.note(elsewhere)
        if backup.has_field_ttls:
            job.target.note(field_ttls.RESTORE_VALUES)
        elif not self._of_values:
            field_ttls.note_field_ttls(job, field_ttls.RESTORE_TTLS)
        if backup.file.damaged_at:
            job.target.note(_damage(backup))
        if twice := backup.contents.deleted_twice:
            job.target.note(
                f"The backup holds more than one value for {twice:,} of its keys, which can happen "
                "when a deleted key is created and deleted again. The last value is restored."
            )
        # The server allocates and clears the whole of a string, before its first piece.
        allocating_s = backup.longest_string * COPY_S_PER_BYTE
        if (
            stall_s := max(backup.largest_bytes * DUMP_S_PER_BYTE, allocating_s)
        ) > job.pace.max_latency:
            job.target.note(
                f"Its largest value may hold up the server for {stall_s * 1000:,.0f} ms or more."
            )

    def _slack_ms(self, job: Job) -> int:
        """How far an expiry time may have shifted since the run set it."""
        if self._of_values or not job.target.topology.is_cluster:
            return 0
        offsets_s = [(server_time_s(n.link) or 0) - time.monotonic() for n in job.target.nodes]
        return _MIGRATION_MS + round((max(offsets_s) - min(offsets_s)) * 1000)

    def _require_readable_dumps(self, job: Job, node: Node) -> None:
        dump = self._backup.smallest_dump if self._header.kind == "values" else b""
        verdict = not dump or can_load(node.link, dump, node.held_slots)
        if verdict is None:
            job.target.note(
                "This user may not run RESTORE, so keysweep cannot tell whether the server can "
                "read the backup's dumps. To restore them, allow it (+restore)."
            )
        elif not verdict:
            raise RefusedError(incompatible(node.product, self._header.server))

    def admit(self, job: Job, node: Node) -> None:
        self._require_readable_dumps(job, node)
        if not self._of_values:
            require_scripting(node, "restoring TTLs")
        elif self._replace:
            require_scripting(node, "--replace")
            if server_time_s(node.link) is None:
                raise RefusedError(
                    "--replace needs TIME, so that a saved value that has expired cannot delete a "
                    f"live key, and {node.address} denies it; allow it (+time)"
                )
        if self.changes_index:
            require_scripting(node, "restoring an index")
        require_memory_metrics(node, "a restore")

    def complete_preview(self, job: Job, control: Control, preview: Preview, plan: Plan) -> Preview:
        """Try the sample against the server, to say how much would really come back."""

        def checks(node: Node) -> list[Action]:
            assert job.prechecks
            return [*job.prechecks.protecting(), *self._would_restore(job, node, replace=False)]

        sample = list({bytes(key): key for key in self._backup.sample}.values())
        try:
            counts = try_checks(job, control, sample, checks, _SAMPLE_S).result
        except FailedError:
            return preview
        scale = preview.matches / max(1, counts.matched)
        reasons = {**counts.skipped, "no longer exists": counts.gone}
        skipped = {why: round(n * scale) for why, n in reasons.items() if n and why != "listed"}
        newer = skipped.pop(EXISTS if self._of_values else TTL_CHANGED, 0) if self._replace else 0
        return dataclasses.replace(
            preview,
            changes=preview.matches - sum(skipped.values()),
            spared=skipped,
            overwrites=newer,
            exact=preview.exact and (counts.matched >= preview.matches or not (skipped or newer)),
        )

    def dry_run_actions(self, job: Job, node: Node) -> list[Action]:
        actions = self._would_restore(job, node, replace=self._replace)
        if self._backup.has_field_ttls and not has_field_ttls(node.link):
            actions.append(FailFieldTtls())
        return actions

    def _would_restore(self, job: Job, node: Node, *, replace: bool) -> list[Action]:
        clock = ServerClock(node)
        would_restore = WouldRestore(
            clock,
            of_values=self._of_values,
            replace=replace,
            slack_ms=self._backup.contents.slack_ms,
        )
        return [DropExpired(clock), would_restore]

    def actions(self, job: Job, node: Node, backup: BackupWriter | None) -> list[Action]:
        backed_up, replace = self._backup, self._replace
        clock = ServerClock(node)
        drop_expired = DropExpired(clock, clean_up=self._temporaries)
        if not self._of_values:
            slack_ms = backed_up.contents.slack_ms
            return [drop_expired, RestoreTtls(replace=replace, slack_ms=slack_ms)]
        whole = (ReplaceValues if replace else RestoreValues)(
            clock,
            may_set=may_run(node.link, b"SET", b"", b"PX", b"not a number"),
            made_by=self._header.server,
            server=node.product,
        )
        if not backed_up.big_values:
            return [drop_expired, whole]
        in_pieces = RestoreInPieces(backed_up.file, self._temporaries, replace=replace)
        return [drop_expired, SetBigAside(), whole, in_pieces]

    def index_job(self, job: Job, backup: BackupWriter | None) -> Job | None:
        if (index := self._backup.index) is None:
            return None
        entries = IndexEntries(self._backup, index)
        return job.side_job(entries, job.selection, lambda node: [RestoreEntries(index)])

    def conclude(self, job: Job, result: Result) -> Result:
        if self._backup.damage and result.status == "complete":
            return dataclasses.replace(result, status="incomplete", reason=self._backup.damage)
        return result


class _RestoreMembers(_Restore):
    """From a backup that `delete_members` made."""

    def respect(self, protection: Protection) -> None:
        self._protection = protection  # the key is not known until the file has been read

    def prepare(self, job: Job, control: Control, plan: Plan) -> None:
        super().prepare(job, control, plan)
        if container := self._backup.container:
            refuse_if_protected(self._protection, container.key)

    def admit(self, job: Job, node: Node) -> None:
        require_scripting(node, "restoring members")
        require_memory_metrics(node, "a restore")

    def _would_restore(self, job: Job, node: Node, *, replace: bool) -> list[Action]:
        work = member_work(job, node, self._backup.container)
        return [PutMembers(work, replace=replace, dry_run=True)]

    def actions(self, job: Job, node: Node, backup: BackupWriter | None) -> list[Action]:
        return [PutMembers(member_work(job, node, self._backup.container), replace=self._replace)]


def _damage(backup: Backup) -> str:
    return (
        f"The backup is damaged or cut short at byte {backup.file.damaged_at:,}: "
        "only the keys in its intact parts can be restored."
    )
