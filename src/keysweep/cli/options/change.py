"""The options of the commands that change keys."""

from collections.abc import Callable

from keysweep import Hooks
from keysweep.cli.options import FILE_PATH, JSON, Given, Option
from keysweep.cli.options.pace import read_pace
from keysweep.operations.steps.options import ChangeOptions

YES = Option("-y --yes", help="Go ahead without asking. Required when there is no terminal.")
BACKUP = Option(
    "--backup",
    "FILE",
    type=FILE_PATH,
    help="Save what is about to change in this new file, so that `keysweep restore` can undo it. "
    "With several databases, it is a new folder.",
)


RESUME = Option(
    "--resume",
    help="Continue an unfinished run of the same command. It starts where that run stopped, then "
    "scans the earlier part again (except for expire --ttl with --always, --gt or --xx).",
)
NOTE = Option("--note", "TEXT", help="Keep this ticket or reason in the run's record.")
MISSING_OK = Option(
    "--missing-ok",
    help="Go ahead although a whole group of the listed keys does not exist. By default that is "
    "refused, since the list may not hold what you think.",
)
TRUST_IDLE_TIME = Option(
    "--trust-idle-time",
    help="Change keys by --idle-over with no --backup, although the server does not record every "
    "use of a key.",
)


def change_options(would_be: str) -> list[Option]:
    """`would_be` completes the help of --dry-run, as in "keys would be deleted"."""
    return [
        Option("--dry-run", help=f"Count exactly how many {would_be}, and change nothing."),
        YES,
        Option(
            "--plan",
            "FILE",
            type=FILE_PATH,
            help="Show the preview, write a plan for `keysweep apply` to this file, and change "
            "nothing.",
        ),
        Option(
            "--max-matches",
            "N",
            type=int,
            help="Count the matches first, and change nothing if there are more than N.",
        ),
        NOTE,
        RESUME,
        Option(
            "--show-keys",
            help="Show real keys in the preview. By default their ids are masked, since they can "
            "be secrets.",
        ),
        Option(
            "--policy",
            "FILE",
            help="Never change the keys that this policy file protects. "
            "The file that KEYSWEEP_POLICY names applies as well.",
        ),
        JSON,
    ]


def read_mode(given: Given) -> Callable[[Hooks], ChangeOptions]:
    """Given the hooks, the arguments that every library call which changes keys takes."""
    pace = read_pace(given)
    return lambda hooks: {
        "pace": pace,
        "hooks": hooks,
        "metrics_file": given["metrics_file"],
        "dry_run": given["dry_run"],
        "resume": given["resume"],
        "policy": given["policy"],
        "plan": given["plan"],
        "max_matches": given["max_matches"],
        "note": given["note"],
        "missing_ok": given.get("missing_ok", False),
        "trust_idle_time": given.get("trust_idle_time", False),
    }
