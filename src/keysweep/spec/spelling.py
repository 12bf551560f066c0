"""Messages name flags on the command line, and arguments in the library.

The choice is made as a message is written, so no text may be built from these at import time.
"""

from dataclasses import dataclass


@dataclass
class Reader:
    """Who reads this process's messages. Only the command line changes it."""

    is_at_shell: bool = False
    target_flags: str = ""  # for a command that must reach the same server


reader = Reader()


def spelt(at_shell: str, in_python: str) -> str:
    return at_shell if reader.is_at_shell else in_python


def call(name: str) -> str:
    """Another of keysweep's commands."""
    return spelt(f"`keysweep {name}`", f"`keysweep.{name}`")


def delete_all() -> str:
    return spelt("`keysweep delete --all`", "`keysweep.delete(target, Selection(all=True))`")


def backup_listing() -> str:
    return spelt("`keysweep restore FILE --list`", "`keysweep.list_backup`")
