"""No client can see every use of a key, so a change by `--idle-over` needs an undo or consent."""

from keysweep.errors import RefusedError
from keysweep.keys.conditions import Conditions
from keysweep.operations.steps.options import Mode

_UNSEEN = (
    "does not record every use of a key: EXISTS, TYPE and TTL leave its idle time as it is, and "
    "so does any read or write during a BGSAVE or an AOF rewrite"
)
NOTE = f"Keys that are in use can look idle. The server {_UNSEEN}."


def require_undo_or_trust(conditions: Conditions, mode: Mode, *, has_backup: bool) -> None:
    if conditions.idle_over is None:
        if mode.trust_idle_time:
            raise RefusedError(
                "--trust-idle-time is for --idle-over, which was not given, so keys in use would "
                "be selected too. Add --idle-over, or leave out --trust-idle-time"
            )
    elif not (has_backup or mode.trust_idle_time or mode.dry_run):
        start = "Make a new plan with" if mode.applied else "Add"
        raise RefusedError(
            f"--idle-over can select keys that are in use, because the server {_UNSEEN}. Nothing "
            f"was changed. {start} --backup, so that the change can be undone, or "
            "--trust-idle-time if such keys may be changed for good"
        )
