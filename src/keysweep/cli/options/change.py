"""The options of the commands that change keys."""

from typing import TypedDict

from keysweep.cli.options import FILE_PATH, JSON, Given, Option

YES = Option("-y --yes", help="Go ahead without asking. Required when there is no terminal.")
BACKUP = Option(
    "--backup",
    "FILE",
    type=FILE_PATH,
    help="Save what is about to change in this new file, so that `keysweep restore` can undo it.",
)


def change_options(would_be: str) -> list[Option]:
    """`would_be` completes the help of --dry-run, as in "keys would be deleted"."""
    return [
        Option("--dry-run", help=f"Count exactly how many {would_be}, and change nothing."),
        YES,
        Option(
            "--resume",
            help="Continue an unfinished run of the same command. It starts where that run "
            "stopped, then scans the earlier part again (except for expire --ttl with --always, "
            "--gt or --xx).",
        ),
        Option(
            "--show-keys",
            help="Show real keys in the preview. By default their ids are masked, since they can "
            "be secrets.",
        ),
        Option(
            "--policy",
            "FILE",
            once=True,
            help="Never change the keys that this policy file protects. "
            "The file that KEYSWEEP_POLICY names applies as well.",
        ),
        JSON,
    ]


class ModeArguments(TypedDict):
    """The arguments that every library call which changes keys takes."""

    dry_run: bool
    resume: bool
    policy: str | None


def read_mode(given: Given) -> ModeArguments:
    return {"dry_run": given["dry_run"], "resume": given["resume"], "policy": given["policy"]}
