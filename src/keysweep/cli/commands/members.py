from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.options import COUNT, Argument, Option
from keysweep.cli.options.change import BACKUP, MISSING_OK, change_options, read_mode
from keysweep.cli.options.monitoring import MONITORING
from keysweep.cli.options.pace import PACE, read_pace
from keysweep.cli.options.selection import BY_PATTERN, PATTERNS, read_key, read_patterns
from keysweep.cli.options.target import TARGET, read_target
from keysweep.cli.runs import run_change, run_listing
from keysweep.cli.views import wording
from keysweep.pace.settings import flag_of


@command(
    examples={
        "List the members of the set queue:seen that match a pattern": (
            "keysweep members queue:seen 'job:2024-*' -u redis://localhost"
        ),
        "Show a preview, ask, then delete those members": (
            "keysweep members queue:seen 'job:2024-*' --delete -u redis://localhost"
        ),
        "Remove the ids whose key no longer exists": (
            "keysweep members jobs --dangling 'job:{}' --delete -u redis://localhost"
        ),
    },
    arguments=[
        Argument(
            "big_key",
            "KEY",
            help="A hash, set or sorted set. The patterns and selection options apply to its "
            "members, or to a hash's fields.",
        ),
        PATTERNS,
    ],
    options=[
        COUNT,
        Option("--delete", help="Delete the selected members, instead of listing them."),
        Option(
            "--dangling",
            "TEMPLATE",
            help="Select only members whose key does not exist. The template makes a key of a "
            "member: 'job:{}', or '{}' if they are whole keys. If nearly all members dangle, "
            "--all is required.",
        ),
        BACKUP,
        *change_options("members --delete would remove"),
        MISSING_OK,
    ],
    groups=[BY_PATTERN, TARGET, PACE, MONITORING],
    common="--url --db --count --delete --dry-run --yes",
)
def members(big_key: str, delete: bool, **given: Any) -> int:
    target, pace = read_target(given), read_pace(given)
    key, selection = read_key(given, big_key), read_patterns(given)
    dangling = given["dangling"] and read_key(given, given["dangling"])
    if not delete:
        for name in ("backup", "plan", "max_matches"):
            if given[name] is not None:
                raise keysweep.RefusedError(
                    f"{flag_of(name)} is for a change; add --delete, or drop it"
                )
        return run_listing(
            lambda hooks: keysweep.members(
                target,
                key,
                selection,
                dangling=dangling,
                pace=pace,
                hooks=hooks,
                metrics_file=given["metrics_file"],
            ),
            given,
        )
    if given["count"]:
        raise keysweep.RefusedError(
            "--count does not go with --delete; to count what --delete would remove, use --dry-run"
        )
    mode = read_mode(given)
    return run_change(
        lambda hooks: keysweep.delete_members(
            target, key, selection, dangling=dangling, backup=given["backup"], **mode(hooks)
        ),
        given,
        target,
        wording.DELETE_MEMBERS,
        None if dangling else selection,  # dangling members need no pattern
    )
