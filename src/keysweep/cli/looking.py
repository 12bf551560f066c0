"""What `audit` and `check` have in common on the terminal."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from keysweep import Finding, Hooks
from keysweep.cli import pasting
from keysweep.cli.interrupts import interrupts
from keysweep.cli.priority import give_way
from keysweep.cli.progress_view import ProgressView

T = TypeVar("T")


def with_progress(look: Callable[[Hooks], T]) -> T:
    give_way()
    with interrupts.gently(), ProgressView("measured", counts_matches=True) as progress:
        return look(Hooks(on_progress=progress.show, cancel=interrupts.cancel))


def aimed(
    findings: Iterable[Finding],
    server: list[str],
    *,
    primary: list[str] | None = None,
    policy: str | None = None,
) -> tuple[Finding, ...]:
    """Pasted as they are, the commands must reach the same server, under the same policy."""
    to_change = primary or server
    if policy:
        to_change = [*to_change, "--policy", os.path.join(os.getcwd(), policy)]

    def aim(command: str) -> str:
        return f"{command} {pasting.join(to_change if changes_keys(command) else server)}"

    return tuple(replace(f, command=f.command and aim(f.command)) for f in findings)


def changes_keys(command: str | None) -> bool:
    return command is not None and not command.startswith("keysweep scan")
