"""The steps of a change in one database. change.py takes each database through them."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from keysweep.actions import Action
from keysweep.client.info import Info, info_commands
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.engine.control import Control, StopReason
from keysweep.engine.events import Counts, OnProgress, Result, total
from keysweep.engine.job import Job
from keysweep.engine.reporting import Ending
from keysweep.engine.run import run
from keysweep.errors import FailedError, IncompleteError
from keysweep.keys.policy import Protection
from keysweep.operations.steps.checkpoints import Checkpoints
from keysweep.operations.steps.combining import matches_in
from keysweep.operations.steps.identity import fingerprint_of
from keysweep.operations.steps.invocation import Invocation
from keysweep.operations.steps.opening import Chosen, open_job
from keysweep.operations.steps.operation import Operation
from keysweep.operations.steps.places import Place
from keysweep.pace.quota import Quota
from keysweep.preview.estimate import Effect, preview
from keysweep.preview.report import Preview
from keysweep.preview.sampling import first_keys
from keysweep.storage.backup_folder import BackupFolder, SavedDatabase
from keysweep.storage.backup_format import Header
from keysweep.storage.backup_writer import BackupWriter, check_backup_path
from keysweep.storage.checkpoint import Checkpoint, SavedScan, id_of

DRY_RUN = "dry run"
_WRAPS = "Resuming where the last run stopped. The part that it did is scanned again at the end."
_CONTINUES = (
    "Resuming where the last run stopped. Setting these TTLs twice would extend them, so what it "
    "had covered is scanned again only if the server has restarted or failed over since. Keys "
    "that were created there in the meantime are left as they are."
)
_NEW_KEYS_CHECK_SHARE = 0.015  # of the time that the pass took
_LONGEST_CHECK_S = 2.0
_SMALL_DATABASE_KEYS = 200_000
_SMALL_DATABASE_CHECK_S = 0.15  # which is enough for all of it
_FREEING_S = 1.0


class DatabaseChange:
    job: Job  # once it is open

    def __init__(
        self,
        place: Place,
        operation: Operation,
        chosen: Chosen,
        protection: Protection,
        invocation: Invocation,
        folder: BackupFolder | None,
    ) -> None:
        """`folder` is the one that its backup goes into."""
        if chosen.source.unit == "key":
            chosen = replace(chosen, protection=protection)
        self.place, self.operation, self.chosen = place, operation, chosen
        self.is_counted = self.is_covered = False
        self._invocation, self._folder = invocation, folder
        self.control: Control = invocation.control
        self._mode, self._policy_texts = invocation.mode, protection.texts
        # A run that has passed over protected keys is no start for one that may take them.
        protected = sorted(repr(pattern.text) for pattern in chosen.protection.patterns)
        work = (place.access.identity, chosen.source.identity(chosen.selection), operation.name)
        backup = operation.backup_path
        self._run_id = id_of(*work, str(backup and backup.resolve()), *protected)
        self.work_id = id_of(*work, *protected)
        self.job_id = id_of(place.access.name, *work[1:], *protected)  # in any database
        file = Checkpoint(self._run_id, self.work_id, self.job_id)
        self.checkpoints = Checkpoints(None if self._mode.changes_nothing else file)
        # A dry run loads no checkpoint, and must still know that there is one.
        self.is_resumed = self._mode.resume and (
            os.path.exists(file.path) or any(file.of_same_work())
        )
        self.on_counted: Callable[[list[bytes]], None] = lambda keys: None  # those to be changed
        self._has_waited = False
        self._connected = ExitStack()
        self._scans: Mapping[str, SavedScan] = {}  # as the run has left them
        self._created = 0  # new matches, seen after the pass
        self._memory_after: Mapping[str, Info] | None = None

    def lock(self) -> None:
        """All that can refuse the run before a server is asked."""
        mode, backup = self._mode, self.operation.backup_path
        if mode.resume or backup or self._invocation.hooks.record:
            self.checkpoints.lock(resume=mode.resume)
        if not backup or mode.changes_nothing:
            return
        is_unfinished = bool(self.checkpoints.saved_at)
        is_in_new_folder = self._folder and not os.path.exists(self._folder.path)
        if not is_in_new_folder or (mode.resume and is_unfinished):
            check_backup_path(backup, self._run_id, resume=mode.resume, is_unfinished=is_unfinished)

    def open(self) -> None:
        operation, checkpoints, invocation = self.operation, self.checkpoints, self._invocation
        opening = open_job(
            self.place.access,
            self.chosen,
            invocation.pace,
            self.control,
            to_change=True,
            every_node=operation.needs_every_node,
            may_touch=not self._mode.changes_nothing and self._mode.max_matches is None,
            policy_texts=self._policy_texts,
            plan=checkpoints.plan,
            quota=invocation.quota,
        )
        job = self.job = self._connected.enter_context(opening)
        if checkpoints.trouble:
            job.target.note(checkpoints.trouble)
        operation.prepare(job, self.control, checkpoints.plan)
        if job.prechecks and job.prechecks.protection.patterns:
            job.target.note(f"The policy protects {job.prechecks.protection}.")
        if not self._mode.changes_nothing:
            for node in job.target.nodes:
                operation.admit(job, node)
            if invocation.is_watched:
                job.target.note_missing_throttles()
        if checkpoints.scans:
            job.target.note(_WRAPS if operation.is_repeatable else _CONTINUES)

    def set_aside(self) -> None:
        """Until its turn comes, one of many databases holds no socket, file or keys."""
        self._has_waited = True
        self.checkpoints.close()
        self.chosen.source.set_aside()
        if hasattr(self, "job"):
            self.job.target.set_aside()
        gc.collect(1)  # its workers are cycles of few objects, which hold much memory

    def take_up(self) -> None:
        """A run connects again by itself."""
        if self._invocation.keeps_files:
            self.checkpoints.lock(resume=False)
        self.chosen.source.take_up(self.control.raise_if_stopped)

    def close(self) -> None:
        with closing(self.checkpoints):
            self._connected.close()

    def preview(self) -> Preview:
        operation, job, control = self.operation, self.job, self.control
        effect = Effect(operation.needs, operation.skips, operation.cost, operation.moves_values)
        found = preview(job, control, effect)
        control.raise_if_stopped()
        found = operation.complete_preview(job, control, found, self.checkpoints.plan)
        return replace(found, notes=job.target.notes, target=self.place.access.name)

    def _dry_run_actions(self, node: Node) -> list[Action]:
        return self.operation.dry_run_actions(self.job, node)

    def _dry_job(self) -> Job:
        """The same job, with the change swapped for a count."""
        job = replace(self.job, actions=self._dry_run_actions, listed_as=DRY_RUN)
        return replace(job.listing(self.on_counted), accounts_for_rows=job.selection.is_listed)

    def count(self, quota: Quota, on_progress: OnProgress) -> Result:
        ending = run(replace(self._dry_job(), quota=quota), self.control, on_progress=on_progress)
        self.is_counted = ending.is_covered
        return ending.result

    def dry_run(self, on_progress: OnProgress) -> Result:
        """Also in place of a run whose preview has found nothing to change, to confirm that."""
        ending = run(self._dry_job(), self.control, on_progress=on_progress)
        result = self._with_unselected(ending.result)
        would_change = result.skipped.get(DRY_RUN, 0)
        if self._mode.dry_run:
            result = replace(result, dry_run=True, would_change=would_change)
        elif would_change and not result.cancelled:
            reason = "matching keys have appeared since the preview; run it again"
            return replace(result, status="incomplete", reason=reason)
        self.is_covered, self._scans = ending.is_covered, ending.scans
        return result

    def run(self, on_progress: OnProgress) -> Result:
        with self._open_backup() as backup:
            return self._real_run(backup, on_progress)

    def _real_run(self, backup: BackupWriter | None, on_progress: OnProgress) -> Result:
        operation, checkpoints, target = self.operation, self.checkpoints, self.job.target

        def actions(node: Node) -> list[Action]:
            operation.admit(self.job, node)  # it may be another server than the preview saw
            return operation.actions(self.job, node, backup)

        def save(scans: Mapping[str, SavedScan]) -> None:
            if self._invocation.keeps_files or self._invocation.is_long:
                checkpoints.save(scans)

        job = replace(
            self.job,
            actions=actions,
            until_clean=operation.until_clean,
            is_repeatable=operation.is_repeatable,
            keeps_keys=not operation.removes,
            accounts_for_rows=self.job.selection.is_listed,
        )
        # Other databases of the same server may have been emptied since it was opened.
        nodes = target.topology.take_snapshot({}).nodes if self._has_waited else target.nodes
        memory_before = {node.run_id: node.info for node in nodes}
        ending = run(
            job,
            self.control,
            resume_from=checkpoints.scans,
            after_pass=lambda counts: self._after_pass(counts, backup),
            on_progress=on_progress,
            on_checkpoint=save,
            quiet_s=self._invocation.quiet_s,
        )
        if ending.stop_reason is StopReason.MAX_MATCHES:
            ending = self._at_max_matches(ending, backup)
        result = self._concluded(ending, backup)
        if operation.removes and result.changed and not ending.is_covered:
            self._memory_after = self._settled_memory()
        return replace(
            self._with_unselected(result),
            created_meanwhile=self._created if result.status == "complete" else 0,
            freed_bytes=_fall("used_memory", memory_before, self._memory_after or {}),
            rss_freed_bytes=_fall("used_memory_rss", memory_before, self._memory_after or {}),
            resumed=bool(checkpoints.scans),
            notes=target.notes,
        )

    def _at_max_matches(self, ending: Ending, backup: BackupWriter | None) -> Ending:
        """The keys that were in hand may yet fail a filter. So look on, for one more match."""
        one_more = Quota(None, None, time.monotonic(), max_matches=1)
        rest = run(
            replace(self._dry_job(), quota=one_more, is_repeatable=False),
            self.control,
            resume_from=ending.scans,
            after_pass=lambda counts: self._after_pass(ending.result, backup),
        )
        so_far, found = ending.result, rest.result
        if matches_in(replace(found, matched=found.matched - sum(found.failed.values()))):
            reason = (
                f"{so_far.reason}, and more keys match than were counted before the run. "
                "Check the selection before you raise it"
            )
            return replace(ending, result=replace(so_far, reason=reason))
        if not rest.is_covered:
            return replace(ending, result=replace(so_far, cancelled=found.cancelled))
        result = replace(
            so_far,
            **total([replace(so_far, failed={}), found]),
            status=found.status,
            reason=found.reason,
            seconds=found.seconds,
            nodes=tuple(replace(node, fraction=1.0, complete=True) for node in so_far.nodes),
        )
        return replace(rest, result=result)

    def _after_pass(self, counts: Counts, backup: BackupWriter | None) -> None:
        """All that asks a server anything after the pass. The test of completeness comes after."""
        target = self.job.target
        if counts.changed and target.has_done_little and not self._invocation.is_watched:
            # So little work is over before many keys could be created, or much memory freed late.
            last_seen = {node.run_id: node.info for node in target.nodes}
            self._memory_after = last_seen if self.operation.removes else None
        elif counts.changed:
            self._created = self._count_new_keys()
            self._memory_after = self._settled_memory() if self.operation.removes else None
        if job := self.operation.index_job(self.job, backup):
            result = run(job, self.control).result
            if result.status != "complete":
                kind = FailedError if result.status == "failed" else IncompleteError
                raise kind(f"the keys are done, but their index is not: {result.reason}")

    def _concluded(self, ending: Ending, backup: BackupWriter | None) -> Result:
        """With the backup synced."""
        result, self.is_covered, self._scans = ending.result, ending.is_covered, ending.scans
        try:
            if backup:
                backup.sync()
        except FailedError as error:
            result, self.is_covered = replace(result, status="failed", reason=error.args[0]), False
        has_wrapped = self.checkpoints.scans and self.operation.is_repeatable
        if has_wrapped and ending.stop_reason and result.status == "incomplete":
            return replace(result, reason=f"{result.reason}. {_coverage(ending.covered_since)}")
        return result

    def save_checkpoint(self) -> None:
        self.checkpoints.save(self._scans)

    def is_still_covered(self) -> bool:
        """For a database that was done before the others. Without INFO there is no telling."""
        before = self.job.target.nodes
        if not all(node.info for node in before):
            return True
        snapshot = self.job.target.topology.take_snapshot({})
        self.set_aside()
        now = {node.id: (node.run_id, node.history) for node in snapshot.nodes}
        return not snapshot.gaps and now == {n.id: (n.run_id, n.history) for n in before}

    def _with_unselected(self, result: Result) -> Result:
        return replace(result, **total([result, Counts(skipped=self.job.source.unselected)]))

    @contextmanager
    def _open_backup(self) -> Iterator[BackupWriter | None]:
        if not (path := self.operation.backup_path):
            yield None
            return
        node, db = self.job.target.nodes[0], self.job.target.db
        server = f"{node.product} at {node.address}"
        header = Header(self.operation.backup_kind, db, self._run_id, server, int(time.time()))
        header = replace(header, source=fingerprint_of(self.job.target))
        if self._folder:
            self._folder.make()
        with closing(BackupWriter.open(path, header, resume=self._mode.resume)) as backup:
            if self._folder:
                self._folder.add(SavedDatabase(path, db, self.place.fingerprint))
            yield backup

    def _count_new_keys(self) -> int:
        """The start of the keyspace was scanned longest ago, so new keys show there first."""
        job = self.job
        can_tell = (
            self.operation.converges and job.source.can_grow and not self.operation.until_clean
        )
        if not can_tell or job.selection.conditions.idle_over:  # keys that grow idle are not new
            return 0

        def checks(node: Node) -> list[Action]:
            return [
                *(job.prechecks.actions(node) if job.prechecks else ()),
                *self._dry_run_actions(node),
            ]

        seconds = min(self.control.elapsed_s * _NEW_KEYS_CHECK_SHARE, _LONGEST_CHECK_S)
        if sum(node.keys or 0 for node in job.target.nodes) <= _SMALL_DATABASE_KEYS:
            seconds = max(seconds, _SMALL_DATABASE_CHECK_S)
        try:
            return first_keys(job, self.control, seconds, checks=checks).seen
        except FailedError:
            return 0  # the user may lack a command that only this check needs

    def _settled_memory(self) -> dict[str, Info]:
        """INFO memory by run_id, once big values have had a moment to be freed."""
        readings: dict[str, Info] = {}
        until = time.monotonic() + _FREEING_S
        for node in (connection.node for connection in self.job.target.connections):
            while node.is_primary and node.info:
                try:
                    info = readings[node.run_id] = Info(node.link.ask(*info_commands("memory")))
                except UnavailableError:
                    break
                is_settled = not info.number("lazyfree_pending_objects")
                if is_settled or time.monotonic() > until or self.control.stop_reason():
                    break
                time.sleep(_FREEING_S / 20)
        return readings


def _coverage(since: int | None) -> str:
    if since is None:
        return "Some keys have not been reached by any run yet"
    moment = datetime.fromtimestamp(since, UTC)
    return f"Together, the runs since {moment:%Y-%m-%d %H:%M:%S} UTC have covered every part"


def _fall(field: str, before: Mapping[str, Info], after: Mapping[str, Info]) -> int | None:
    """Over all primaries, if they are the same processes and all of them report the field."""
    old, new = ([info.number(field) for info in each.values()] for each in (before, after))
    if after.keys() != before.keys() or None in (*old, *new):
        return None
    return max(0, sum(filter(None, old)) - sum(filter(None, new)))
