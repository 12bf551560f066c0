"""`keysweep.apply`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keysweep.engine.events import Result
from keysweep.engine.steering import limit_text
from keysweep.errors import RefusedError
from keysweep.operations.delete import delete
from keysweep.operations.expire import expire, persist
from keysweep.operations.flush import flush
from keysweep.operations.hooks import Hooks, require_instance
from keysweep.operations.members import delete_members
from keysweep.operations.restore import restore
from keysweep.operations.steps.places import Targets, given_targets
from keysweep.pace.settings import LIMITS, Pace, flag_of
from keysweep.storage.files import FilePath
from keysweep.storage.plan_file import PlanFile, read_plan

_CALLS: dict[str, Callable[..., Result]] = {
    call.__name__: call for call in (delete, expire, persist, restore, delete_members, flush)
}


def apply(
    target: Targets,
    plan: FilePath | PlanFile,
    *,
    targets: FilePath | None = None,
    pace: Pace | None = None,
    dry_run: bool = False,
    resume: bool = False,
    note: str | None = None,
    metrics_file: FilePath | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """Run exactly what a plan says, or raise RefusedError.

    `pace` can only slow it down: of each limit, the lower of its and the plan's applies.
    `dry_run` checks that the plan still holds, and counts what it would change.
    """
    require_instance("pace", pace, Pace)
    target = given_targets(target, targets)
    plan = plan if isinstance(plan, PlanFile) else read_plan(plan)
    arguments: dict[str, Any] = dict(plan.options)
    if plan.operation != "flush":
        arguments["selection"] = plan.selection
    return _CALLS[plan.operation](
        target,
        **arguments,
        pace=_slower(plan.pace, pace),
        max_matches=plan.max_matches,
        dry_run=dry_run,
        resume=resume,
        note=" / ".join(dict.fromkeys(filter(None, (plan.note, note)))) or None,
        metrics_file=metrics_file,
        hooks=hooks,
        applied=plan,
    )


def _slower(planned: Pace, given: Pace | None) -> Pace:
    if given is None:
        return planned
    if given.scan_on not in (Pace.scan_on, planned.scan_on):
        raise RefusedError("--scan-on is part of the plan; make a new one to change it")
    looser = given.looser_than(planned)
    if asked := [name for name in looser if getattr(given, name) != getattr(Pace, name)]:
        limit = limit_text(asked[0], getattr(planned, asked[0]))
        raise RefusedError(
            f"{flag_of(asked[0])} is above the plan's {limit}, and a plan can only be applied "
            "more slowly; lower it, or make a new plan"
        )
    return replace(planned, **{name: getattr(given, name) for name in LIMITS if name not in looser})
