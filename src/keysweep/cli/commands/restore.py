from pathlib import Path
from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options import FILE_PATH, Argument, Option
from keysweep.cli.options.change import change_options, read_mode
from keysweep.cli.options.pace import PACE, read_pace
from keysweep.cli.options.selection import BY_PATTERN, PATTERNS, read_patterns
from keysweep.cli.options.target import TARGET, read_target
from keysweep.cli.runs import run_change
from keysweep.cli.views.wording import Wording


@command(
    examples={
        "Put back everything in a backup, except what has been written since": (
            "keysweep restore carts.backup -u redis://localhost"
        ),
        "Put back only some keys, even if they have been written since": (
            "keysweep restore carts.backup 'cart:42:*' --replace -u redis://localhost"
        ),
    },
    arguments=[
        Argument("file", "FILE", type=FILE_PATH, help="A file that --backup wrote."),
        PATTERNS,
    ],
    options=[
        Option(
            "--replace",
            help="Also overwrite keys and TTLs that have been written since the backup.",
        ),
        *change_options("keys would be restored"),
    ],
    groups=[BY_PATTERN, TARGET, PACE],
    common="--url --db --dry-run --replace --yes",
)
def restore(file: Path, replace: bool, **given: Any) -> int:
    target, pace, selection = read_target(given), read_pace(given), read_patterns(given)
    undo = "none for what --replace overwrites" if replace else None
    return run_change(
        lambda hooks: keysweep.restore(
            target, file, selection, replace=replace, pace=pace, **read_mode(given), hooks=hooks
        ),
        given,
        Wording(label="Restore", action="restore", done="restored", undo=undo),
    )
