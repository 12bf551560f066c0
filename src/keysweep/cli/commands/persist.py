from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options.change import BACKUP, change_options, read_mode
from keysweep.cli.options.pace import PACE, read_pace
from keysweep.cli.options.selection import PATTERNS, SELECTION, read_selection
from keysweep.cli.options.target import TARGET, read_target
from keysweep.cli.pasting import undo_command
from keysweep.cli.runs import run_change
from keysweep.cli.views.wording import Wording


@command(
    examples={
        "Show a preview, ask, then remove the TTLs": (
            "keysweep persist 'config:*' -u redis://localhost"
        ),
        "Save the old TTLs in a file first, so that it can be undone": (
            "keysweep persist 'config:*' --backup ttls.backup -u redis://localhost"
        ),
    },
    arguments=[PATTERNS],
    options=[BACKUP, *change_options("keys would lose their TTL")],
    groups=[SELECTION, TARGET, PACE],
    common="--url --db --dry-run --backup --yes",
)
def persist(**given: Any) -> int:
    selection, target, pace = read_selection(given), read_target(given), read_pace(given)
    undo = undo_command(given, target, "the old TTLs are not kept")
    return run_change(
        lambda hooks: keysweep.persist(
            target, selection, backup=given["backup"], pace=pace, **read_mode(given), hooks=hooks
        ),
        given,
        Wording(label="Persist", action="remove the TTL from", done="changed", undo=undo),
        selection,
    )
