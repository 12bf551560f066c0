from contextlib import ExitStack
from typing import Annotated

import typer

from keysweep.acl.report import GuardResult
from keysweep.cli import guard_view
from keysweep.cli.consent import ask, require_keyboard
from keysweep.cli.exits import EXIT_CODES, VIOLATIONS
from keysweep.cli.interrupts import interrupts
from keysweep.cli.options import Json
from keysweep.cli.outcome import outcome
from keysweep.cli.target_options import TargetOptions
from keysweep.operations.guard import guard as run_guard


def guard(
    target: TargetOptions,
    apply: Annotated[
        bool, typer.Option("--apply", help="Make the changes, verify them and save them.")
    ] = False,
    users: Annotated[
        list[str] | None,
        typer.Option("--for", help="Judge and change only this user. Repeatable.", metavar="USER"),
    ] = None,
    admins: Annotated[
        list[str] | None,
        typer.Option(
            "--admin",
            help="This user keeps the power to grant, as yours does. Repeatable.",
            metavar="USER",
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> int:
    keyboard = require_keyboard("without --apply") if apply and not yes else None

    with ExitStack() as once_changing:

        def confirm(plan: GuardResult) -> bool:
            guard_view.show_plan(plan)
            if keyboard and not ask(keyboard, "Make these changes?"):
                return False
            once_changing.enter_context(interrupts.gently())
            return True

        result = run_guard(
            target,
            apply=apply,
            users=users or None,
            admins=admins or (),
            confirm=confirm,
            cancel=interrupts.cancel,
        )
        if as_json:
            outcome.keep(result, closed=result.closed)
        elif apply and (result.matched or any(node.saved is not None for node in result.nodes)):
            guard_view.show_outcome(result)
        else:
            guard_view.show_report(result)
        guard_view.show_aftermath(result)
    if result.cancelled:
        return interrupts.exit_code
    return VIOLATIONS if result.open and result.status != "failed" else EXIT_CODES[result.status]
