"""What each exit code means."""

import keysweep  # its names load when first used, which keeps --help quick
from keysweep.cli.interrupts import interrupts

EXIT_CODES = {"complete": 0, "failed": 1, "refused": 2, "incomplete": 3}
VIOLATIONS = 4  # found by `check` or `guard`


def exit_code(result: "keysweep.Result") -> int:
    return interrupts.exit_code if result.cancelled else EXIT_CODES[result.status]
