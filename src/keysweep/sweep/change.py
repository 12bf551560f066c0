"""An operation that changes keys: its preview, count, run and checkpoint in one database."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from keysweep.actions import Action
from keysweep.actions.inspecting import Notice, Skip, inspecting
from keysweep.client.link import UnavailableError
from keysweep.client.node import Info, Node, info_commands
from keysweep.client.probes import hashes_with_field_ttls, is_info_denied, may_script
from keysweep.engine.control import StopReason
from keysweep.engine.deployment import connect
from keysweep.engine.events import DRY_RUN, Counts, matches_in, total
from keysweep.engine.job import Actions, Job
from keysweep.engine.reporting import Ending
from keysweep.engine.run import Run, run
from keysweep.errors import FailedError, IncompleteError, RefusedError
from keysweep.keys.conditions import Fact, Facts
from keysweep.pace.settings import Pace, Quota
from keysweep.preview.estimate import Effect, Preview, preview
from keysweep.preview.sampling import first_keys
from keysweep.spec import options as opt
from keysweep.storage.backup_folder import BackupFolder, SavedDatabase
from keysweep.storage.backup_format import Header, Kind
from keysweep.storage.backup_writer import BackupWriter, check_backup_path
from keysweep.storage.checkpoint import Checkpoint, SavedScan, id_of
from keysweep.storage.fingerprint import is_still
from keysweep.storage.policy_file import protection_in_force
from keysweep.sweep.databases import Database, fingerprint_of
from keysweep.sweep.journal import Journal
from keysweep.sweep.operation import Operation
from keysweep.sweep.planned_shapes import HoldUnplanned
from keysweep.sweep.spec import Spec
from keysweep.text import show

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


@dataclass(frozen=True, kw_only=True)
class Wording:
    """How the command line names a change in the preview, the question and the summary."""

    label: str  # before the selection: "Expire"
    action: str  # before a number of keys: "set a TTL of 8h on"
    done: str  # in the progress line and the summary: "changed"
    without_backup: str = ""  # what cannot be undone then
    undo: str | None = None  # the preview's line on how to undo it
    unit: str = "key"


class Change(Operation):
    """A new one needs a `name`, a `wording` and `actions`. The defaults of the rest are safe."""

    shared_options = (*opt.CHANGE, *opt.METRICS)
    selects = opt.BY_NAME  # filters must be checked in the same script as the change
    writes = counts_ids = True
    common = "--url --db --dry-run --yes"

    wording: Wording
    removes = False  # keys or members, and so frees memory
    ends_ttls = False  # its keys have none afterwards, or are gone
    converges = False  # a second pass finds only keys that are new
    is_repeatable = True  # a key that is handled twice ends up as if it were handled once
    needs_preview = False  # even if nobody looks at it
    changes_index = False  # there is work to do on an index, even if no key changes
    needs: frozenset[Fact] = frozenset()  # the facts to fetch for each key, for `skips`
    cost = 1.5  # of changing a key, in units of scanning one; only for the expected time
    backup_kind: Kind = "values"
    backup_option = opt.BACKUP  # which names the file
    backup: BackupWriter | None = None  # during the run
    admits: Callable[[bytes], bool] | None = None  # the keys that its plan allows

    # What an operation may say for itself, in the order of the calls.

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        """Whether a selection of everything must say so."""
        return True

    @classmethod
    def check(cls, spec: Spec) -> None:
        """Refuse arguments that do not go together. A plan's are checked as it is read."""

    @property
    def identity(self) -> str:
        """With the target and the selection, what makes two runs the same run."""
        return " ".join([self.name, *self.own_arguments])

    def prepare(self) -> None:
        """Called once the servers are known. It may refuse."""

    def admit(self, node: Node) -> None:
        """Refuse a primary on which the change cannot be made safely. Not for dry runs."""

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        """Why the change would leave a selected key alone; for previews and dry runs."""
        return None

    def complete_preview(self, found: Preview) -> Preview:
        """Settle what depends on the preview, and add to it."""
        return found

    def dry_run_actions(self, node: Node) -> list[Action]:
        """Read-only actions that pass on just the keys that `actions` would change."""
        needs = self.needs | self.source.unchecked(self.selection)
        return inspecting(self.selection.conditions, needs, self.skips)

    @abstractmethod
    def actions(self, node: Node) -> list[Action]: ...

    def index_jobs(self) -> list[Job]:
        """The work on an index, where that must wait until every key is done."""
        return []

    def conclude(self) -> None:
        """Add any evidence of its own, once every key has been covered."""

    # What it may call.

    def refuse_if_protected(self, container: bytes | None) -> None:
        """Selected keys that are protected are skipped. This is for any other that would change."""
        if container is not None and self.protection.covers(container):
            raise RefusedError(
                f"the policy protects {show(container)}, which this would change; "
                "take it out of the policy if you mean that"
            )

    def note_field_ttls(self, consequence: str) -> None:
        target, may_be_hashes = self.job.target, self.selection.conditions.type in (None, "hash")
        if may_be_hashes and hashes_with_field_ttls(target.nodes, target.db):
            self.note(f"Some hashes in db {target.db} have TTLs on their fields. {consequence}")

    # What the driver calls.

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec[opt.PLAN] and spec[opt.RESUME]:
            raise RefusedError(f"{opt.RESUME} does not go into a plan; give it when you apply one")
        if spec[opt.PLAN] and spec[opt.DRY_RUN]:
            raise RefusedError(f"{opt.PLAN} changes nothing either, so leave out {opt.DRY_RUN}")
        self.check(spec)
        if self.needs_all_flag(spec):
            spec.selection.require_narrow()
        self.may_touch = (
            not (spec.changes_nothing or spec[opt.COUNTS]) and spec[opt.MAX_MATCHES] is None
        )
        path = self.backup_path = spec[self.backup_option]
        self.folder = BackupFolder(path) if path and self.is_several else None
        self.on_counted: Callable[[list[bytes]], None] = lambda keys: None  # those to be changed

    def read_policy(self) -> None:
        self.protection = protection_in_force(self.spec[opt.POLICY])
        self.texts = self.protection.texts

    def in_database(self, database: Database, journal: Journal, earlier: Self | None) -> Self:
        part = super().in_database(database, journal, earlier)
        if part.is_usable:
            part._name_files()
        return part

    def _name_files(self) -> None:
        """Stored checkpoints and backups are found by these ids, so their parts cannot change."""
        access = self.database.access
        if self.folder:
            self.backup_path = self.folder.file_for(access.name, access.db)
        # A run that has passed over protected keys is no start for one that may take them.
        patterns = self.protection.patterns if self.source.unit == "key" else []
        protected = sorted(repr(pattern.text) for pattern in patterns)
        work = (self.source.identity(self.selection), self.identity)
        backup = str(self.backup_path and self.backup_path.resolve())
        self.checkpoint = Checkpoint(
            id_of(access.identity, *work, backup, *protected),
            work_id=id_of(access.identity, *work, *protected),
            job_id=id_of(access.name, *work, *protected),
            is_in_use=not self.spec.changes_nothing,
        )
        self._opened.callback(self.checkpoint.unlock)
        # A dry run loads no checkpoint, and must still know that there is one.
        self.is_resumed = self.spec[opt.RESUME] and self.checkpoint.has_earlier
        self._scans: Mapping[str, SavedScan] = {}  # as the run has left them

    def lock(self) -> None:
        """All that can refuse the run before a server is asked."""
        resume, path, checkpoint = self.spec[opt.RESUME], self.backup_path, self.checkpoint
        if resume or path or self.spec.hooks.record:
            checkpoint.lock(resume=resume)
        self.settled = checkpoint.settled
        if not path or self.spec.changes_nothing:
            return
        is_unfinished = bool(checkpoint.saved_at)
        is_in_new_folder = self.folder and not os.path.exists(self.folder.path)
        if not is_in_new_folder or (resume and is_unfinished):
            check_backup_path(path, checkpoint.run_id, resume=resume, is_unfinished=is_unfinished)

    def open(self) -> None:
        super().open()
        if self.spec.hooks.confirm:
            self._previewed = fingerprint_of(self.job.target)
        if self.checkpoint.trouble:
            self.note(self.checkpoint.trouble)
        self.prepare()
        if self.prechecks.protection.patterns:
            self.note(f"The policy protects {self.protection}.")
        if not self.spec.changes_nothing:
            for node in self.job.target.nodes:
                self.admit(node)
            if self.journal.is_watched:
                self.job.target.note_missing_throttles(holds_all_changes=self.journal.keeps_files)
        if self.checkpoint.scans:
            self.note(_WRAPS if self.is_repeatable else _CONTINUES)

    def take_up(self) -> None:
        if self.journal.keeps_files:
            self.checkpoint.lock(resume=False)
        super().take_up()

    def set_aside(self) -> None:
        self.checkpoint.unlock()
        super().set_aside()

    def preview(self) -> Preview:
        saves_values = bool(self.backup_path) and self.backup_kind == "values"
        effect = Effect(self.needs, self.skips, self.cost, saves_values)
        found = preview(self.job, self.control, effect)
        self.control.raise_if_stopped()
        found = self.complete_preview(found)
        return replace(found, notes=self.job.target.notes, target=self.database.access.name)

    def require_previewed_server(self) -> None:
        """Another may have taken its address while the question was open."""
        access = self.database.access
        if not self._previewed.ids:  # then the run keeps to the connection of the preview
            try:
                self.job.target.nodes[0].link.ask((b"PING",))  # any reply will do
                return
            except UnavailableError:
                self.control.raise_if_stopped()
                raise RefusedError(
                    f"the connection to {access.name} has been lost since the preview, and with no "
                    "run_id keysweep cannot tell whether it is still the same server, so nothing "
                    "was changed; run the command again, or allow this user INFO (+info)"
                ) from None
        with connect(access, self.job.target.slots, Pace(), self.control) as target:
            if not is_still(self._previewed, fingerprint_of(target)):
                raise RefusedError(
                    f"the server at {access.name} has restarted since the preview, or that address "
                    "now leads to another server, so nothing was changed; run the command again "
                    "for a new preview"
                )

    def _dry_job(self) -> Job:
        """The same job, with the change swapped for a count."""
        job = replace(self.job, actions=self._noticing(self.dry_run_actions), listed_as=DRY_RUN)
        return replace(job.listing(self.on_counted), accounts_for_rows=self.selection.is_listed)

    def _finding(self) -> list[Action]:
        return inspecting(self.selection.conditions, self.source.unchecked(self.selection))

    def _noticing(self, actions: Actions) -> Actions:
        if not (ids := self.selection.ids):
            return actions
        return lambda node: [*self._finding(), Notice(ids.count), *actions(node)]

    def count_ids(self) -> None:
        """In a pass of its own, so that the counts are whole however the run ends."""
        assert self.selection.ids
        checks = self.prechecks.filter_checks
        job = self.job.side_job(
            self.source, self.selection, lambda node: [*checks(node), *self._finding()]
        )
        ending = run(
            job.listing(self.selection.ids.count), self.control, on_progress=self.on_progress
        )
        if not ending.is_covered:
            self.control.raise_if_stopped()
            raise FailedError(
                f"cannot count the keys of the ids, so nothing was changed: {ending.problem}"
            )

    def count(self, quota: Quota | None) -> Ending:
        job = replace(self._dry_job(), quota=quota)
        return run(job, self.control, on_progress=self.on_progress)

    def dry_run(self) -> None:
        """Also in place of a run whose preview has found nothing to change, to confirm that."""
        self.ended(self.count(self.job.quota))
        would_change = self.counts.skipped.get(DRY_RUN, 0)
        if self.spec[opt.DRY_RUN]:
            self.fields |= {"dry_run": True, "would_change": would_change}
        else:
            self.add_evidence(appeared=would_change)

    def ended(self, ending: Ending) -> None:
        counts = Counts(**total([ending.counts, Counts(skipped=self.source.unselected)]))
        super().ended(replace(ending, counts=counts))
        self._scans = ending.scans

    def run(self) -> None:
        target, checkpoint = self.job.target, self.checkpoint
        # Other databases of the same server may have been emptied since it was opened.
        nodes = target.topology.take_snapshot({}).nodes if self.is_several else target.nodes
        self._memory_before = {node.run_id: node.info for node in nodes}
        # Such runs must cover every part between them.
        is_one_of_many = self.spec[opt.RESUME] and (
            self.job.pace.max_keys or self.job.pace.max_time
        )
        job = replace(
            self.job,
            actions=self._noticing(self.admitted_actions),
            until_clean=self.spec[opt.UNTIL_CLEAN],
            is_repeatable=self.is_repeatable,
            keeps_keys=not self.removes,
            may_defer=self.ends_ttls and not is_one_of_many,
            accounts_for_rows=self.selection.is_listed,
        )
        with self.open_backup():
            changing = Run(
                job,
                self.control,
                resume_from=checkpoint.scans,
                on_progress=self.on_progress,
                on_checkpoint=self._save_if_long,
                quiet_s=self.journal.quiet_s,
            )
            ending = self._cover(changing)
            if ending.stop_reason is StopReason.MAX_MATCHES:
                ending = self._at_max_matches(ending)
            if ending.stop_reason and checkpoint.scans and self.is_repeatable:
                ending = replace(ending, left=f"{ending.left}. {_coverage(ending.covered_since)}")
            self.ended(ending)
            try:
                if self.backup:
                    self.backup.sync()
            except FailedError as error:
                self.add_evidence(error=error)
        if self.removes and self.counts.changed and not ending.is_covered:
            self._note_freed(self._settled_memory())
        if not ending.is_complete:
            self.fields.pop("created_meanwhile", None)
        self.fields["resumed"] = bool(checkpoint.scans)

    def admitted_actions(self, node: Node) -> list[Action]:
        """`actions`, held to the plan. A change that has this one as a step calls it too."""
        self.admit(node)  # it may be another server than the preview saw
        if not self.admits:
            return self.actions(node)
        needs = self.needs | self.source.unchecked(self.selection)
        hold = HoldUnplanned(self.admits, self.selection.conditions, needs, self.skips)
        return [hold, *self.actions(node)]

    def _save_if_long(self, scans: Mapping[str, SavedScan]) -> None:
        if self.journal.keeps_files or self.journal.is_long:
            self.checkpoint.save(scans)

    def _cover(self, scanning: Run, changed_before: int = 0) -> Ending:
        """Whatever asks a server anything is followed by another test of completeness."""
        with scanning:
            while scanning.cover():
                if changed_before or scanning.counts.changed:
                    self._look_back()
                for job in self.index_jobs():
                    if not (index := run(job, self.control)).is_complete:
                        kind = FailedError if index.failure else IncompleteError
                        error = kind(f"the keys are done, but their index is not: {index.problem}")
                        return replace(scanning.ending(), is_covered=False, error=error)
        return scanning.ending()

    def _at_max_matches(self, ending: Ending) -> Ending:
        """The keys that were in hand may yet fail a filter. So look on, for one more match."""
        one_more = Quota(None, None, time.monotonic(), max_matches=1)
        job = replace(self._dry_job(), quota=one_more, is_repeatable=False)
        rest = self._cover(Run(job, self.control, resume_from=ending.scans), ending.counts.changed)
        if matches_in(rest.counts) > sum(rest.counts.failed.values()):
            more = "more keys match than were counted before the run"
            if ending.counts.unknown:
                more = "keys whose reply was lost may have counted twice"
            left = f"{ending.left}, and {more}. Check the selection before you raise it"
            return replace(ending, left=left)
        if not rest.is_covered:
            return replace(ending, stop_reason=rest.stop_reason or ending.stop_reason)
        return replace(
            rest,
            counts=Counts(**total([replace(ending.counts, failed={}), rest.counts])),
            nodes=tuple(replace(node, fraction=1.0, complete=True) for node in ending.nodes),
        )

    def _look_back(self) -> None:
        """After a pass: how many matches have been created since, and how much memory is free."""
        target = self.job.target
        # So little work is over before many keys could be created, or much memory freed late.
        is_little = target.has_done_little and not self.journal.is_watched
        if not is_little:
            self.fields["created_meanwhile"] = self._count_new_keys()
        if self.removes:
            last_seen = {node.run_id: node.info for node in target.nodes}
            self._note_freed(last_seen if is_little else self._settled_memory())

    @property
    def is_done(self) -> bool:
        """Whether no checkpoint is needed, although some keys may have failed."""
        known = self.evidence
        return known.is_covered and not (known.error or known.moved or known.appeared)

    def save_checkpoint(self) -> None:
        self.checkpoint.save(self._scans)

    @contextmanager
    def open_backup(self) -> Iterator[None]:
        """`backup` is set within it. A change that has this one as a step calls it too."""
        if not (path := self.backup_path):
            yield
            return
        target, node = self.job.target, self.job.target.nodes[0]
        server, run_id = f"{node.product} at {node.address}", self.checkpoint.run_id
        at_s = getattr(node.address, "saved_at_s", int(time.time()))  # a snapshot has its own
        header = Header(self.backup_kind, target.db, run_id, server, at_s)
        header = replace(header, source=fingerprint_of(target), has_ids=bool(self.selection.ids))
        if self.folder:
            self.folder.make()
        with closing(BackupWriter.open(path, header, resume=self.spec[opt.RESUME])) as self.backup:
            if self.folder:
                self.folder.add(SavedDatabase(path, target.db, self.database.fingerprint))
            yield
        self.backup = None

    def _count_new_keys(self) -> int:
        """The start of the keyspace was scanned longest ago, so new keys show there first."""
        can_tell = self.converges and self.source.can_grow and not self.spec[opt.UNTIL_CLEAN]
        if not can_tell or self.selection.conditions.idle_over:  # keys that grow idle are not new
            return 0

        def checks(node: Node) -> list[Action]:
            return [*self.prechecks.actions(node), *self.dry_run_actions(node)]

        seconds = min(self.control.elapsed_s * _NEW_KEYS_CHECK_SHARE, _LONGEST_CHECK_S)
        if sum(node.keys or 0 for node in self.job.target.nodes) <= _SMALL_DATABASE_KEYS:
            seconds = max(seconds, _SMALL_DATABASE_CHECK_S)
        try:
            return first_keys(self.job, self.control, seconds, checks=checks).seen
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

    def _note_freed(self, after: Mapping[str, Info]) -> None:
        """Over all primaries, if they are the same processes and all of them report it."""
        before = self._memory_before
        for name, field in (("freed_bytes", "used_memory"), ("rss_freed_bytes", "used_memory_rss")):
            old, new = ([info.number(field) for info in each.values()] for each in (before, after))
            is_known = after.keys() == before.keys() and None not in (*old, *new)
            fall = max(0, sum(filter(None, old)) - sum(filter(None, new)))
            self.fields[name] = fall if is_known else None


def _coverage(since: int | None) -> str:
    if since is None:
        return "Some keys have not been reached by any run yet"
    moment = datetime.fromtimestamp(since, UTC)
    return f"Together, the runs since {moment:%Y-%m-%d %H:%M:%S} UTC have covered every part"


def require_scripting(node: Node, what: object) -> None:
    if not may_script(node.link):
        raise RefusedError(
            f"{what} needs a script, to check and change a key atomically, and {node.address} "
            "allows this user none; allow it (+eval +evalsha)"
        )


def require_memory_metrics(node: Node, what: str) -> None:
    if not node.info and is_info_denied(node.link):
        raise RefusedError(
            f"{what} takes memory, and without INFO keysweep cannot tell whether that would make "
            f"{node.address} evict other keys; allow this user INFO (+info)"
        )
