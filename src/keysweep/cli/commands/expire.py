from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options import Given, Option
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
from keysweep.keys.units import parse_duration, parse_moment

_CONDITIONS = [
    Option("--nx", help="Change only keys that have no TTL. This is the default."),
    Option("--xx", help="Change only keys that already have a TTL."),
    Option("--gt", help="Change a key only if it would then expire later."),
    Option("--lt", help="Change a key only if it would then expire sooner, or has no TTL."),
    Option("--always", help="Change every selected key, whatever TTL it has."),
]


@command(
    examples={
        "Set a TTL of 8 hours on the sessions that have none": (
            "keysweep expire 'session:*' --ttl 8h -u redis://localhost"
        ),
        "Shorten longer TTLs to a day, spread over the hour after that": (
            "keysweep expire 'cache:*' --ttl 1d --lt --spread 1h -u redis://localhost"
        ),
        "Let keys expire at a fixed time": (
            "keysweep expire 'sale:*' --at 2040-01-31T23:00:00Z -u redis://localhost"
        ),
    },
    arguments=[PATTERNS],
    options=[
        Option(
            "--ttl",
            "DURATION",
            help="Set this TTL, such as 90s, 8h or 30d. It starts when each key is changed.",
        ),
        Option(
            "--at",
            "TIME",
            help="Let the keys expire at this time: ISO 8601 with a time zone, or Unix time.",
        ),
        Option(
            "--spread",
            "DURATION",
            help="Delay each key's expiry by up to this long, so that the keys do not expire "
            "together. Use auto to let keysweep choose, or 0 for no delay.",
        ),
        *_CONDITIONS,
        BACKUP,
        *change_options("keys would get a TTL"),
        MISSING_OK,
        TRUST_IDLE_TIME,
    ],
    groups=[SELECTION, TARGET, SEVERAL, PACE, MONITORING],
    common="--ttl --at --spread --url --db --dry-run --backup --yes",
)
def expire(**given: Any) -> int:
    selection, expiry = read_selection(given), _read_expiry(given)
    target, mode = read_targets(given), read_mode(given)
    arguments = {"backup": given["backup"], "all_dbs": given["all_dbs"], **expiry}
    return run_change(
        lambda hooks: keysweep.expire(target, selection, **arguments, **mode(hooks)),
        given,
        target,
        wording.expiring(given["ttl"], given["at"]),
        selection,
    )


def _read_expiry(given: Given) -> dict[str, Any]:
    ttl, at, spread = given["ttl"], given["at"], given["spread"]
    conditions = [name for name in ("nx", "xx", "gt", "lt", "always") if given[name]]
    return {
        "ttl": None if ttl is None else parse_duration("--ttl", ttl),
        "at": None if at is None else parse_moment("--at", at),
        "spread": spread if spread in (None, "auto") else parse_duration("--spread", spread),
        "when": " ".join(conditions) or "nx",
    }
