from contextlib import ExitStack
from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.exits import EXIT_CODES, VIOLATIONS
from keysweep.cli.interrupts import interrupts
from keysweep.cli.options import JSON, Option
from keysweep.cli.options.change import YES
from keysweep.cli.options.target import TARGET, read_target
from keysweep.cli.views import guard as guard_view
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.question import confirm_acl_changes, require_keyboard


@command(
    examples={
        "Show who can run these commands, and exit 4 if anyone can": (
            "keysweep guard -u redis://localhost"
        ),
        "Show the ACL changes that would block one user, ask, then make them": (
            "keysweep guard --apply --for app -u redis://localhost"
        ),
    },
    options=[
        Option(
            "--apply",
            help="Change the ACL rules to block these commands, then verify and save the rules.",
        ),
        Option(
            "--for users",
            "USER",
            multiple=True,
            help="Check and change only this user. Can be repeated.",
        ),
        Option(
            "--admin admins",
            "USER",
            multiple=True,
            help="Let this user keep the right to change ACLs, as the user that you log in as "
            "does. Can be repeated.",
        ),
        YES,
        JSON,
    ],
    groups=[TARGET],
    common="--url --apply --for --admin --yes --json",
)
def guard(
    apply: bool, users: tuple[str, ...], admins: tuple[str, ...], as_json: bool, **given: Any
) -> int:
    target = read_target(given)
    keyboard = require_keyboard("drop --apply") if apply and not given["yes"] else None

    with ExitStack() as once_changing:

        def confirm(plan: keysweep.GuardResult) -> bool:
            guard_view.show_plan(plan)
            if keyboard and not confirm_acl_changes(keyboard, plan):
                return False
            once_changing.enter_context(interrupts.gently())
            return True

        result = keysweep.guard(
            target,
            apply=apply,
            users=users or None,
            admins=admins,
            confirm=confirm,
            cancel=interrupts.cancel,
        )
        if as_json:
            outcome.keep(result, closed=result.closed)
        elif apply and (result.matched or any(node.saved is not None for node in result.nodes)):
            guard_view.show_outcome(result)
        else:
            guard_view.show_report(result)
        guard_view.show_notes(result)
    if result.cancelled:
        return interrupts.exit_code
    return VIOLATIONS if result.open and result.status != "failed" else EXIT_CODES[result.status]
