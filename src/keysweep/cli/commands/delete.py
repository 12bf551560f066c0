from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options import Option
from keysweep.cli.options.change import (
    BACKUP,
    MISSING_OK,
    TRUST_IDLE_TIME,
    change_options,
    read_mode,
)
from keysweep.cli.options.monitoring import MONITORING
from keysweep.cli.options.pace import PACE
from keysweep.cli.options.selection import PATTERNS, SELECTION, read_selection
from keysweep.cli.options.several import SEVERAL, read_targets
from keysweep.cli.options.target import TARGET
from keysweep.cli.runs import run_change
from keysweep.cli.views import wording


@command(
    examples={
        "Show a preview, ask, then delete the keys that match": (
            "keysweep delete 'session:*' -u redis://localhost"
        ),
        "Save the keys in a file first, so that the delete can be undone": (
            "keysweep delete 'cart:*' --backup carts.backup -u redis://localhost"
        ),
        "Count the keys that have not been used for 30 days, and delete nothing": (
            "keysweep delete 'cache:*' --idle-over 30d --dry-run -u redis://localhost"
        ),
    },
    arguments=[PATTERNS],
    options=[
        BACKUP,
        Option(
            "--until-clean", help="Scan again and again, until a whole pass finds no key to delete."
        ),
        Option(
            "--until-memory",
            "SIZE|PERCENT",
            help="Delete only until each primary's used memory is down to this size, such as 2GB, "
            "or to this share of its maxmemory, such as 80%.",
        ),
        *change_options("keys would be deleted"),
        MISSING_OK,
        TRUST_IDLE_TIME,
    ],
    groups=[SELECTION, TARGET, SEVERAL, PACE, MONITORING],
    common="--url --db --dry-run --backup --exclude --yes",
)
def delete(**given: Any) -> int:
    selection, target, mode = read_selection(given), read_targets(given), read_mode(given)
    arguments = {name: given[name] for name in ("backup", "until_clean", "until_memory", "all_dbs")}
    return run_change(
        lambda hooks: keysweep.delete(target, selection, **arguments, **mode(hooks)),
        given,
        target,
        wording.DELETE,
        selection,
    )
