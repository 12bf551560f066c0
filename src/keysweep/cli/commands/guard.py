from contextlib import ExitStack

import keysweep
from keysweep.cli.command import JSON, YES, Command
from keysweep.cli.interrupts import interrupts
from keysweep.cli.runs import VIOLATIONS
from keysweep.cli.target import read_target
from keysweep.cli.views import guard as guard_view
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.question import confirm_acl_changes, require_keyboard
from keysweep.operations.guard import ADMINS, USERS
from keysweep.spec import options as opt
from keysweep.spec.kinds import Given
from keysweep.sweep.verdict import EXIT_CODES


def _run(given: Given) -> int:
    apply, users, admins, as_json = (given[name] for name in ("apply", "users", "admins", "json"))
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


command = Command(
    "guard",
    _run,
    examples={
        "Show who can run these commands, and exit 4 if anyone can": (
            "keysweep guard -u redis://localhost"
        ),
        "Show the ACL changes that would block one user, ask, then make them": (
            "keysweep guard --apply --for app -u redis://localhost"
        ),
    },
    common="--url --apply --for --admin --yes --json",
    options=[opt.APPLY, USERS, ADMINS, YES, JSON],
    groups={"Target options": opt.TARGET},
)
