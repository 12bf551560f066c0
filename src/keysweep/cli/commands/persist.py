from typing import Any

import keysweep
from keysweep.cli.commands import command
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
        "Show a preview, ask, then remove the TTLs": (
            "keysweep persist 'config:*' -u redis://localhost"
        ),
        "Save the old TTLs in a file first, so that it can be undone": (
            "keysweep persist 'config:*' --backup ttls.backup -u redis://localhost"
        ),
    },
    arguments=[PATTERNS],
    options=[BACKUP, *change_options("keys would lose their TTL"), MISSING_OK, TRUST_IDLE_TIME],
    groups=[SELECTION, TARGET, SEVERAL, PACE, MONITORING],
    common="--url --db --dry-run --backup --yes",
)
def persist(**given: Any) -> int:
    selection, target, mode = read_selection(given), read_targets(given), read_mode(given)
    return run_change(
        lambda hooks: keysweep.persist(
            target, selection, backup=given["backup"], all_dbs=given["all_dbs"], **mode(hooks)
        ),
        given,
        target,
        wording.PERSIST,
        selection,
    )
