"""What `audit` and `check` have in common on the terminal."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import typer

from keysweep import Finding, Hooks
from keysweep.cli.interrupts import interrupts
from keysweep.cli.priority import give_way
from keysweep.cli.progress_view import ProgressView
from keysweep.cli.target_options import target_as_given

T = TypeVar("T")


def with_progress(look: Callable[[Hooks], T]) -> T:
    give_way()
    with interrupts.gently(), ProgressView("measured", counts_matches=True) as progress:
        return look(Hooks(on_progress=progress.show, cancel=interrupts.cancel))


def aimed(
    findings: Iterable[Finding], context: typer.Context, policy: str | None = None
) -> tuple[Finding, ...]:
    """Pasted as they are, the commands must reach the same server, under the same policy."""

    def aim(command: str) -> str:
        words = target_as_given(context)
        if policy and not command.startswith("keysweep scan"):
            words += ["--policy", policy]
        return f"{command} {shlex.join(words)}".rstrip()

    return tuple(replace(f, command=f.command and aim(f.command)) for f in findings)
