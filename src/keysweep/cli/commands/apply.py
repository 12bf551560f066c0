from dataclasses import replace
from pathlib import Path
from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options import FILE_PATH, JSON, Argument, Option
from keysweep.cli.options.change import NOTE, RESUME, YES
from keysweep.cli.options.monitoring import MONITORING
from keysweep.cli.options.pace import changed_pace, read_changed_pace
from keysweep.cli.options.several import TARGETS, read_targets
from keysweep.cli.options.target import TARGET
from keysweep.cli.runs import run_change
from keysweep.cli.views import wording
from keysweep.keys.units import exact_duration
from keysweep.storage.plan_file import PlanFile, read_plan

_DRY_RUN = Option(
    "--dry-run", help="Check that the plan still holds, count its keys, and change nothing."
)


@command(
    examples={
        "Write a plan, to have it reviewed": (
            "keysweep delete 'session:*' --plan sessions.toml -u redis://localhost"
        ),
        "Check that it still holds, show a preview, ask, then run it": (
            "keysweep apply sessions.toml --note OPS-142 -u redis://localhost"
        ),
    },
    arguments=[Argument("file", "FILE", type=FILE_PATH, help="A file that --plan wrote.")],
    options=[_DRY_RUN, YES, NOTE, RESUME, TARGETS, JSON],
    groups=[TARGET, changed_pace("Options for a slower pace than the plan's"), MONITORING],
    common="--url --db --dry-run --yes --note --resume",
)
def apply(file: Path, **given: Any) -> int:
    plan = read_plan(file)
    given |= {name: plan.options.get(name) for name in ("backup", "all_dbs")}
    target, pace = read_targets(given), replace(plan.pace, **read_changed_pace(given))
    return run_change(
        lambda hooks: keysweep.apply(
            target,
            plan,
            pace=pace,
            dry_run=given["dry_run"],
            resume=given["resume"],
            note=given["note"],
            metrics_file=given["metrics_file"],
            hooks=hooks,
        ),
        {**given, "plan": None, "show_keys": False},
        target,
        _wording(plan),
    )


def _wording(plan: PlanFile) -> wording.Wording:
    options = plan.options
    if plan.operation == "expire":
        ttl, at = options.get("ttl"), options.get("at")
        return wording.expiring(ttl and exact_duration(ttl), at and at.isoformat())
    if plan.operation == "restore":
        return wording.restoring(options["backup"], overwrites=options.get("replace", False))
    return {
        "delete": wording.DELETE,
        "delete_members": wording.DELETE_MEMBERS,
        "persist": wording.PERSIST,
        "flush": wording.FLUSH,
    }[plan.operation]
