"""The course of every command that changes keys: lock, preview, consent, passes, a last look."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from keysweep.actions import Action
from keysweep.client.access import AnyTarget, access_to
from keysweep.client.info import Info
from keysweep.client.node import Node
from keysweep.engine import looking
from keysweep.engine.events import Counts, Hooks, Result, require_consent, total
from keysweep.engine.idle import idle_checks
from keysweep.engine.keeping import Keeper
from keysweep.engine.listing import listing_job
from keysweep.engine.opening import opened, stopped_early
from keysweep.engine.preview import preview
from keysweep.engine.reporting import Reporter
from keysweep.engine.run import Run
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.engine.stop import StoppedError
from keysweep.engine.verb import Verb
from keysweep.engine.wrapping import covered_since
from keysweep.errors import FailedError
from keysweep.pace.quota import Quota
from keysweep.pace.settings import Pace
from keysweep.storage.backup_writer import check_backup_path
from keysweep.storage.checkpoint import Checkpoint, Walk, id_of
from keysweep.storage.policy_file import FilePath, protection_in_force

_DRY_RUN = "dry run"
_WRAPS = "Resuming where the last run stopped. What it had covered is scanned again at the end."
_CONTINUES = (
    "Resuming where the last run stopped. Setting these TTLs twice would extend them, so what it "
    "had covered is not scanned again, and keys created there since then are left as they are."
)
_LAST_LOOK_S = (0.15, 2.0)
_LAST_LOOK_SHARE = 0.015  # of the time that the pass took


@dataclass(frozen=True, kw_only=True)
class Mode:
    dry_run: bool = False
    resume: bool = False
    until_clean: bool = False
    policy: FilePath | None = None


def carry_out(
    verb: Verb, target: AnyTarget, mode: Mode, pace: Pace | None, hooks: Hooks | None
) -> Result:
    hooks, backup = hooks or Hooks(), verb.backup_path
    with closing(verb.scope):
        access = access_to(target)
        protection = protection_in_force(mode.policy)
        verb.respect(protection)
        backup_name = str(backup and backup.resolve())
        # A run that has passed over protected keys is no start for one that may take them.
        protected = sorted(repr(pattern.text) for pattern in verb.protection.patterns)
        work = (access.identity, verb.scope.identity, verb.name)
        checkpoint = Checkpoint(id_of(*work, backup_name, *protected), id_of(*work, *protected))
        with Keeper(None if mode.dry_run else checkpoint, resume=mode.resume) as keeper:
            if backup and not mode.dry_run:
                was_begun = bool(keeper.saved_walks)
                check_backup_path(
                    backup, checkpoint.run_id, resume=mode.resume, was_begun=was_begun
                )
            try:
                with opened(
                    access,
                    verb.scope,
                    pace or Pace(),
                    hooks,
                    to_change=True,
                    policy_texts=protection.texts,
                ) as session:
                    keeper.report_to(session.note)
                    return _Course(verb, mode, session, keeper, hooks).follow(checkpoint.run_id)
            except StoppedError as error:
                return replace(stopped_early(error), dry_run=mode.dry_run)


@dataclass(frozen=True)
class _Course:
    verb: Verb
    mode: Mode
    session: Session
    keeper: Keeper
    hooks: Hooks

    def follow(self, run_id: str) -> Result:
        verb, session = self.verb, self.session
        verb.prepare(session, self.keeper.plan)
        if verb.protection.patterns:
            session.note(f"The policy protects {verb.protection}.")
        if not self.mode.dry_run:
            for node in session.snapshot.nodes:
                verb.admit(node)
            session.note_missing_brakes()
        has_consent = self._obtain_consent()
        if self.mode.dry_run or not has_consent:
            return self._rehearse()
        verb.scope.before_change()
        with verb.saving(session, run_id, resume=self.mode.resume):
            return self._change()

    def _obtain_consent(self) -> bool:
        """False when nobody was asked, since nothing would change."""
        hooks, session = self.hooks, self.session
        confirm = None if self.mode.dry_run else hooks.confirm
        if not (hooks.on_preview or confirm is not None or self.verb.needs_preview):
            return True
        found = preview(session, self.verb)
        session.stop.sleep_until(0)
        found = self.verb.plan(session, found, self.keeper.plan)
        found, shown_at = replace(found, notes=tuple(session.notes)), time.monotonic()
        if hooks.on_preview:
            hooks.on_preview(found)
        for hint in found.hints:
            session.note(hint)
        if confirm and found.exact and not found.changes and not self.verb.changes_index:
            return False
        if confirm is not None:
            require_consent(confirm(found))
        session.leave_out(time.monotonic() - shown_at)
        return True

    def _rehearse(self) -> Result:
        with listing_job(self.verb.scope, self._checks, lambda names: None, _DRY_RUN) as job:
            run, reporter = self._run(job, keeps=False)
            run.drive()
        result = self._with_unselected(reporter.result())
        would_change = result.skipped.get(_DRY_RUN, 0)
        if self.mode.dry_run:
            return replace(result, dry_run=True, would_change=would_change)
        if would_change and not result.cancelled:
            reason = "matching keys have appeared since the preview; run it again"
            return replace(result, status="incomplete", reason=reason)
        if run.is_complete:
            self.keeper.conclude({}, is_finished=True)
        return result

    def _change(self) -> Result:
        verb, session, keeper = self.verb, self.session, self.keeper
        job = verb.scope.job(self._actions)
        job = replace(job, meets_again=job.meets_again or not verb.removes)
        run, reporter = self._run(job, keeps=True)
        before = {node.run_id: node.info for node in session.snapshot.nodes}
        created, after = 0, {}
        try:
            run.drive()
            if reporter.result().changed:
                created = self._last_look() if run.is_complete and not run.until_clean else 0
                after = looking.settled_memory(session) if verb.removes else {}
            self._finish(run)
        except BaseException:
            with suppress(Exception):
                reporter.tick(is_last=True)  # there will be no result to give the counts
            raise
        walks = run.walks()
        keeper.conclude(walks, is_finished=run.is_complete)
        result = self._with_unselected(reporter.result())
        if keeper.saved_walks and run.wraps and run.stop.reason() and result.status == "incomplete":
            result = replace(result, reason=f"{result.reason}. {_coverage(run, walks)}")
        return replace(
            result,
            created_meanwhile=created if result.status == "complete" else 0,
            freed_bytes=_fall("used_memory", before, after),
            rss_freed_bytes=_fall("used_memory_rss", before, after),
            resumed=bool(keeper.saved_walks),
            resumable=keeper.is_kept,
        )

    def _finish(self, run: Run) -> None:
        """The index, then the test of completeness once more: no server is asked anything later."""
        started = None
        while run.is_complete and started != run.workers_started:
            started = run.workers_started
            if job := self.verb.index_job(self.session):
                self._update_index(job, run)
            if run.is_complete:
                run.drive()
        try:
            if self.verb.backup:
                self.verb.backup.sync()
        except FailedError as error:
            run.fail(error)

    def _update_index(self, job: Job, run: Run) -> None:
        update = Run(self.session, job, Quota(None, None, time.monotonic()), self.session.stop)
        update.on_tick = run.on_tick
        update.drive()
        result = Reporter(self.session, update, None).result()
        if result.status != "complete":
            run.is_complete = False
            run.why_unfinished = f"the keys are done, but their index is not: {result.reason}"
            if update.failure:
                run.fail(FailedError(run.why_unfinished))

    def _with_unselected(self, result: Result) -> Result:
        unselected = Counts(skipped=self.verb.scope.unselected)
        return replace(result, **total([result, unselected]))

    def _checks(self, node: Node) -> list[Action]:
        idle = idle_checks(self.session, self.verb.scope, node)
        return self.verb.guarded([*idle, *self.verb.rehearsal(self.session, node)])

    def _actions(self, node: Node) -> list[Action]:
        """For each lane anew: its node may be another process than the one that was previewed."""
        idle = idle_checks(self.session, self.verb.scope, node)
        self.verb.admit(node)
        return self.verb.guarded([*idle, *self.verb.actions(self.session, node)])

    def _run(self, job: Job, *, keeps: bool) -> tuple[Run, Reporter]:
        session, pace = self.session, self.session.pace
        job = replace(job, counts_ruled_out=self.verb.scope.selection.is_listed)
        run = Run(session, job, Quota(pace.rate, pace.max_keys, time.monotonic()), session.stop)
        reporter = Reporter(session, run, self.hooks.on_progress)

        def tick() -> None:
            if keeps:
                self.keeper.keep(run.walks)
            reporter.tick()

        run.on_tick = tick
        if keeps:
            run.until_clean, run.wraps = self.mode.until_clean, self.verb.is_repeatable
            run.saved_walks = dict(self.keeper.saved_walks)
        if run.saved_walks:
            session.note(_WRAPS if run.wraps else _CONTINUES)
        return run, reporter

    def _last_look(self) -> int:
        """The start of the keyspace was swept longest ago, so new keys show there first."""
        scope, session = self.verb.scope, self.session
        # Keys that merely grow idle are not new.
        if not (self.verb.converges and scope.can_grow) or scope.selection.conditions.idle_over:
            return 0
        shortest, longest = _LAST_LOOK_S
        seconds = (time.monotonic() - session.started_at) * _LAST_LOOK_SHARE
        seconds = min(max(seconds, shortest), longest)
        try:
            return looking.walk_briefly(session, scope, seconds, checks=self._checks).seen
        except FailedError:
            return 0  # the user may lack a command that only this look needs


def _coverage(run: Run, walks: Mapping[str, Walk]) -> str:
    times = [covered_since(walks[id].covered) if id in walks else None for id in run.current_ids()]
    if run.gaps or None in times or not times:
        return "Some keys have not been reached by any run yet"
    since = datetime.fromtimestamp(min(filter(None, times)), UTC)
    return f"Together, the runs since {since:%Y-%m-%d %H:%M:%S} UTC have covered every part"


def _fall(field: str, before: Mapping[str, Info], after: Mapping[str, Info]) -> int | None:
    """Over all primaries, if they are the same processes and all of them report the field."""
    old, new = ([info.number(field) for info in each.values()] for each in (before, after))
    if after.keys() != before.keys() or None in (*old, *new):
        return None
    return max(0, sum(filter(None, old)) - sum(filter(None, new)))
