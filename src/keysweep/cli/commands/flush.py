from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options.change import change_options, read_mode
from keysweep.cli.options.pace import PACE, read_pace
from keysweep.cli.options.target import TARGET, read_target
from keysweep.cli.runs import run_change
from keysweep.cli.views.wording import Wording


@command(
    examples={
        "Show a preview, ask, then empty database 3. Even 0 must be named": (
            "keysweep flush -n 3 -u redis://localhost"
        ),
        "Only report how many keys it holds": (
            "keysweep flush -n 3 --dry-run -u redis://localhost"
        ),
    },
    options=change_options("keys would be flushed"),
    groups=[TARGET, PACE],
    common="--url --db --dry-run --yes",
)
def flush(**given: Any) -> int:
    target, pace = read_target(given), read_pace(given)
    undo = "none: to keep a backup, use `delete --all --backup FILE` instead"
    return run_change(
        lambda hooks: keysweep.flush(target, pace=pace, **read_mode(given), hooks=hooks),
        given,
        Wording(label="Flush", action="flush", done="flushed", undo=undo),
    )
