"""The course of every command that changes keys: lock, preview, consent, passes, a last look."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from keysweep.errors import RefusedError
from keysweep.journal.checkpoint import Checkpoint
from keysweep.keys.selection import Selection
from keysweep.pace.quota import Quota
from keysweep.pace.settings import Pace
from keysweep.server.access import AnyTarget, access_to
from keysweep.sweep import looking
from keysweep.sweep.actions import Action
from keysweep.sweep.events import Result
from keysweep.sweep.keeping import Keeper
from keysweep.sweep.listing import listing_job
from keysweep.sweep.loop import LIMIT_REACHED
from keysweep.sweep.preview import Preview, preview
from keysweep.sweep.reporting import OnProgress, Reporter
from keysweep.sweep.run import Run
from keysweep.sweep.session import Session
from keysweep.sweep.shard import Job
from keysweep.sweep.sources import walk_of

_PASSES_WITHOUT_GAIN = 2
_LAST_LOOK_S = (0.15, 2.0)
_LAST_LOOK_SHARE = 0.03  # of the time that the pass took


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """How a caller follows and steers a run. Callbacks are made on the caller's own thread."""

    on_preview: Callable[[Preview], None] | None = None
    confirm: Callable[[Preview], bool] | None = None  # False refuses the run
    on_progress: OnProgress | None = None
    cancel: threading.Event | None = None  # set it, from any thread, to stop within a step


@dataclass(frozen=True, kw_only=True)
class Change:
    name: str  # with the target and selection, what makes two runs the same run
    selection: Selection
    action: Action
    dry_run: bool
    resume: bool
    until_clean: bool


def carry_out(change: Change, target: AnyTarget, pace: Pace, hooks: Hooks) -> Result:
    selection = change.selection
    selection.require_narrow()
    access = access_to(target)
    checkpoint = Checkpoint(access.identity, selection.identity, change.name)
    keeper = Keeper(None if change.dry_run else checkpoint, resume=change.resume)
    with keeper, Session(access, selection.slots, pace, hooks.cancel) as session:
        _require_primaries(session)
        keeper.report_to(session.note)
        has_consent = _obtain_consent(change, session, hooks)
        quota = Quota(pace.rate, pace.max_keys if has_consent else 0, time.monotonic())
        if change.dry_run:
            with listing_job(selection, lambda names: None, "dry run") as job:
                run = Run(session, job, quota, session.stop)
                return replace(_sweep(run, session, keeper, hooks).result(), dry_run=True)
        used_before = _used_memory(session)
        job = Job(walk_of(selection), lambda node: change.action)
        run = Run(session, job, quota, session.stop)
        reporter = _sweep(run, session, keeper, hooks)
        gave_up = _repeat(run, reporter, keeper) if change.until_clean else None
        keeper.conclude(run.walks, is_finished=run.is_complete)
        result = reporter.result()
        if gave_up:
            result = replace(result, status="incomplete", reason=gave_up)
        elif not has_consent and session.stop.reason() == LIMIT_REACHED:
            result = replace(result, reason="matching keys have appeared since the preview")
        elif result.status == "complete" and result.matched and not change.until_clean:
            result = replace(result, created_meanwhile=_last_look(session, selection))
        return replace(
            result,
            freed_bytes=_freed(session, used_before) if result.changed else None,
            seconds=time.monotonic() - session.started_at,
            resumed=bool(keeper.saved_walks),
            resumable=keeper.is_kept,
        )


def _require_primaries(session: Session) -> None:
    for node in session.survey.nodes:
        if not node.is_primary:
            raise RefusedError(
                f"{node.link.address} is a replica; make changes on {node.primary_address}"
            )


def _obtain_consent(change: Change, session: Session, hooks: Hooks) -> bool:
    """False when nobody was asked since nothing matches: the run may then look, and no more."""
    if not change.dry_run:
        session.note_missing_brakes()
    confirm = None if change.dry_run else hooks.confirm
    if not hooks.on_preview and not confirm:
        return True
    found = preview(session, change.selection)
    if session.stop.reason():
        return False
    shown_at = time.monotonic()
    if hooks.on_preview:
        hooks.on_preview(found)
    if confirm and found.exact and not found.matches:
        return False
    if confirm and not confirm(found):
        raise RefusedError("not confirmed; nothing was changed")
    session.leave_out(time.monotonic() - shown_at)
    return True


def _sweep(run: Run, session: Session, keeper: Keeper, hooks: Hooks) -> Reporter:
    reporter = Reporter(session, run, hooks.on_progress)
    run.saved_walks = dict(keeper.saved_walks)

    def tick() -> None:
        keeper.keep(run.walks)
        reporter.tick()

    run.on_tick = tick
    run.drive()
    return reporter


def _repeat(run: Run, reporter: Reporter, keeper: Keeper) -> str | None:
    """More passes until one finds nothing. Returns the reason if it gives up."""
    fewest, without_gain, before = None, 0, 0
    while (result := reporter.result()).status == "complete":
        handled = result.changed + result.gone + result.unknown
        found, before = handled - before, handled
        # A resumed pass has not seen the whole keyspace, so it proves nothing.
        if reporter.pass_number > 1 or not keeper.saved_walks:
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


def _last_look(session: Session, selection: Selection) -> int:
    """The start of the keyspace was swept longest ago, so new keys show there first."""
    shortest, longest = _LAST_LOOK_S
    seconds = (time.monotonic() - session.started_at) * _LAST_LOOK_SHARE
    return looking.walk_briefly(session, selection, min(max(seconds, shortest), longest)).count


def _used_memory(session: Session) -> dict[str, int | None]:
    return {node.process: node.info.number("used_memory") for node in session.survey.nodes}


def _freed(session: Session, before: dict[str, int | None]) -> int | None:
    after = looking.settled_memory(session)
    if after.keys() != before.keys() or None in (*before.values(), *after.values()):
        return None
    return max(0, sum(filter(None, before.values())) - sum(filter(None, after.values())))
