from dataclasses import replace
from functools import partial

from keysweep.cli.command import JSON, LIMITS, MONITORING, YES, Command, changed_limits, values
from keysweep.cli.commands.check import conclude
from keysweep.cli.runs import run_change
from keysweep.cli.target import read_targets
from keysweep.operations.apply import applying, load_plan
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, Given

_FILE = File("file", "FILE", "A file that --plan wrote.", flags="")
_DRY_RUN = replace(
    opt.DRY_RUN, help="Check that the plan still holds, count its keys, and change nothing."
)


def _run(given: Given) -> int:
    plan = load_plan(given["file"])
    given = {**given, "all_dbs": plan.spec[opt.ALL_DBS]}
    target, pace = read_targets(given), replace(plan.spec.pace, **changed_limits(given))
    left_open = values((opt.DRY_RUN, opt.RESUME, opt.NOTE, *opt.METRICS), given)
    spec = applying(plan, target, pace, left_open)
    is_enforce = spec.operation.name == "enforce"
    return run_change(spec, given, partial(conclude, spec, given) if is_enforce else None)


command = Command(
    "apply",
    _run,
    examples={
        "Write a plan, to have it reviewed": (
            "keysweep delete 'session:*' --plan sessions.toml -u redis://localhost"
        ),
        "Check that it still holds, show a preview, ask, then run it": (
            "keysweep apply sessions.toml --note OPS-142 -u redis://localhost"
        ),
    },
    common="--url --db --dry-run --yes --note --resume",
    options=[_FILE, _DRY_RUN, YES, opt.NOTE, opt.RESUME, opt.TARGETS, JSON],
    groups={
        "Target options": opt.TARGET,
        "Options for a slower pace than the plan's": LIMITS,
        "Monitoring options": MONITORING,
    },
)
