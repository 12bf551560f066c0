"""Run exactly what a plan says. --plan writes one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keysweep.engine.events import Result
from keysweep.operations import all_operations
from keysweep.pace.settings import Pace
from keysweep.spec import options as opt
from keysweep.spec.kinds import Arguments, FilePath
from keysweep.sweep.change import Change
from keysweep.sweep.driver import sweep
from keysweep.sweep.plan_file import Plan, read_plan
from keysweep.sweep.spec import Hooks, Spec, Targets, given_targets, require_instance


def apply(
    target: Targets,
    plan: FilePath,
    *,
    targets: FilePath | None = None,
    pace: Pace | None = None,
    dry_run: bool = False,
    resume: bool = False,
    note: str | None = None,
    metrics_file: FilePath | None = None,
    pushgateway: str | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """Run exactly what a plan says, or raise RefusedError.

    `pace` can only slow it down: of each limit, the lower of its and the plan's applies.
    `dry_run` checks that the plan still holds, and counts what it would change.
    """
    require_instance("pace", pace, Pace)
    require_instance("hooks", hooks, Hooks)
    target = given_targets(target, targets)
    given: dict[str, object] = {"dry_run": dry_run, "resume": resume, "note": note}
    given |= {"metrics_file": metrics_file, "pushgateway": pushgateway}
    return sweep(replace(applying(load_plan(plan), target, pace, given), hooks=hooks or Hooks()))


def load_plan(path: FilePath) -> Plan:
    changes = {name: each for name, each in all_operations().items() if issubclass(each, Change)}
    return read_plan(path, changes)


def applying(plan: Plan, target: Targets, pace: Pace | None, given: Mapping[str, Any]) -> Spec:
    """`given` has the arguments that a plan leaves open."""
    spec, operation = plan.spec, plan.spec.operation
    options = (*operation.options, *operation.shared_options)
    own = Arguments(options, given, "apply()")
    note = " / ".join(dict.fromkeys(filter(None, (plan.note, own[opt.NOTE])))) or None
    every = {**spec.arguments.by_name(), **given, "note": note, "max_matches": plan.max_matches}
    arguments = Arguments(options, every, "apply()")
    pace = _slower(spec.pace, pace)
    return replace(spec, target=target, arguments=arguments, pace=pace, applied=plan)


def _slower(planned: Pace, given: Pace | None) -> Pace:
    if given is None:
        return planned
    if given.scan_on not in (Pace.scan_on, planned.scan_on):
        raise opt.SCAN_ON.refusal("is part of the plan; make a new one to change it")
    looser = given.looser_than(planned)
    for limit in looser:
        if getattr(given, limit.name) != limit.default:
            raise limit.refusal(
                f"is above the plan's {limit.as_text(getattr(planned, limit.name))}, and a plan "
                "can only be applied more slowly; lower it, or make a new plan"
            )
    lower = [limit.name for limit in opt.LIMITS if limit not in looser]
    return replace(planned, **{name: getattr(given, name) for name in lower})
