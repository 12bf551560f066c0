"""The course of every command that changes keys: lock, preview, consent, passes, a last look."""

import time
from contextlib import closing
from dataclasses import dataclass, replace

from keysweep.errors import FailedError
from keysweep.journal.backup_writer import check_backup_path
from keysweep.journal.checkpoint import Checkpoint
from keysweep.journal.policy_file import FilePath, protection_in_force
from keysweep.pace.quota import Quota
from keysweep.pace.settings import Pace
from keysweep.server.access import AnyTarget, access_to
from keysweep.server.node import Node
from keysweep.sweep import looking
from keysweep.sweep.actions import Action
from keysweep.sweep.events import Hooks, Result, require_consent
from keysweep.sweep.idle import idle_checks
from keysweep.sweep.keeping import Keeper
from keysweep.sweep.listing import listing_job
from keysweep.sweep.opening import opened, stopped_early
from keysweep.sweep.preview import preview
from keysweep.sweep.reporting import Reporter
from keysweep.sweep.run import Run
from keysweep.sweep.session import Session
from keysweep.sweep.shard import Job
from keysweep.sweep.stop import StoppedError
from keysweep.sweep.verb import Verb

_DRY_RUN = "dry run"
_PASSES_WITHOUT_GAIN = 2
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
        verb.respect(protection_in_force(mode.policy))
        backup_name = str(backup and backup.resolve())
        # A run that has passed over protected keys is no start for one that may take them.
        protected = sorted(repr(pattern.text) for pattern in verb.protection.patterns)
        checkpoint = Checkpoint(
            access.identity, verb.scope.identity, verb.name, backup_name, *protected
        )
        with Keeper(None if mode.dry_run else checkpoint, resume=mode.resume) as keeper:
            if backup and not mode.dry_run:
                was_begun = bool(keeper.saved_walks)
                check_backup_path(
                    backup, checkpoint.run_id, resume=mode.resume, was_begun=was_begun
                )
            try:
                with opened(access, verb.scope, pace or Pace(), hooks, to_change=True) as session:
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
        verb.prepare(session)
        if verb.protection.patterns:
            session.note(f"The policy protects {verb.protection}.")
        if not self.mode.dry_run:
            for node in session.survey.nodes:
                verb.admit(node)
            session.note_missing_brakes()
        has_consent = self._obtain_consent()
        if self.mode.dry_run or not has_consent:
            return self._rehearse()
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
        if confirm and found.exact and not found.changes:
            return False
        if confirm is not None:
            require_consent(confirm(found))
        session.leave_out(time.monotonic() - shown_at)
        return True

    def _rehearse(self) -> Result:
        with listing_job(self.verb.scope, self._checks, lambda names: None, _DRY_RUN) as job:
            result = self._first_pass(job, keeps=False)[1].result()
        would_change = result.skipped.get(_DRY_RUN, 0)
        if self.mode.dry_run:
            return replace(result, dry_run=True, would_change=would_change)
        if would_change and not result.cancelled:
            reason = "matching keys have appeared since the preview; run it again"
            return replace(result, status="incomplete", reason=reason)
        return result

    def _change(self) -> Result:
        verb, session, keeper = self.verb, self.session, self.keeper
        used_before = {
            node.process: node.info.number("used_memory") for node in session.survey.nodes
        }
        run, reporter = self._first_pass(verb.scope.job(self._actions), keeps=True)
        gave_up = self._repeat(run, reporter) if self.mode.until_clean else None
        keeper.conclude(run.walks, is_finished=run.is_complete)
        result = reporter.result()
        if gave_up:
            result = replace(result, status="incomplete", reason=gave_up)
        elif result.status == "complete" and result.changed and not self.mode.until_clean:
            result = replace(result, created_meanwhile=self._last_look())
        return replace(
            result,
            freed_bytes=_freed(session, used_before) if result.changed and verb.removes else None,
            seconds=time.monotonic() - session.started_at,
            resumed=bool(keeper.saved_walks),
            resumable=keeper.is_kept,
        )

    def _checks(self, node: Node) -> list[Action]:
        idle = idle_checks(self.session, self.verb.scope, node)
        return self.verb.guarded([*idle, *self.verb.rehearsal(self.session, node)])

    def _actions(self, node: Node) -> list[Action]:
        """For each lane anew: its node may be another process than the one that was previewed."""
        idle = idle_checks(self.session, self.verb.scope, node)
        self.verb.admit(node)
        return self.verb.guarded([*idle, *self.verb.actions(self.session, node)])

    def _first_pass(self, job: Job, *, keeps: bool) -> tuple[Run, Reporter]:
        session, pace = self.session, self.session.pace
        run = Run(session, job, Quota(pace.rate, pace.max_keys, time.monotonic()), session.stop)
        reporter = Reporter(session, run, self.hooks.on_progress)

        def tick() -> None:
            if keeps:
                self.keeper.keep(run.walks)
            reporter.tick()

        run.saved_walks = dict(self.keeper.saved_walks) if keeps else {}
        run.on_tick = tick
        run.drive()
        return run, reporter

    def _repeat(self, run: Run, reporter: Reporter) -> str | None:
        """More passes until one finds nothing. Returns the reason if it gives up."""
        fewest, without_gain, before = None, 0, 0
        while (result := reporter.result()).status == "complete":
            handled = result.changed + result.unknown
            found, before = handled - before, handled
            # A resumed pass has not seen the whole keyspace, so it proves nothing.
            if reporter.pass_number > 1 or not self.keeper.saved_walks:
                if not found:
                    break
                without_gain = 0 if fewest is None or found < fewest else without_gain + 1
                fewest = min(found, fewest or found)
            if without_gain == _PASSES_WITHOUT_GAIN:
                return (
                    f"the passes have stopped shrinking (the last found {found:,} keys): "
                    "the application is still creating them, so stop it first"
                )
            reporter.pass_number += 1
            run.start_next_pass()
            run.drive()
        return None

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


def _freed(session: Session, before: dict[str, int | None]) -> int | None:
    after = looking.settled_memory(session)
    if after.keys() != before.keys() or None in (*before.values(), *after.values()):
        return None
    return max(0, sum(filter(None, before.values())) - sum(filter(None, after.values())))
