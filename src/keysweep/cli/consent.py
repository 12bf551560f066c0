"""Asking a person for a yes."""

import os
import sys
from contextlib import suppress
from typing import IO

from keysweep.cli import terminal
from keysweep.cli.interrupts import interrupts
from keysweep.errors import RefusedError


def require_keyboard(way_to_look: str, *, stdin_is_taken: bool = False) -> IO[bytes]:
    if sys.stderr.isatty():  # else the question would go unseen
        if stdin_is_taken:
            with suppress(OSError):
                return open(os.ttyname(sys.stderr.fileno()), "rb")
        if sys.stdin and sys.stdin.isatty():
            return sys.stdin.buffer
    raise RefusedError(f"there is no terminal to ask on; add --yes, or look {way_to_look}")


def ask(keyboard: IO[bytes], question: str) -> bool:
    with interrupts.gently(False):
        terminal.err.print(f"\n{question} [y/N] ", end="", style="bold")
        return keyboard.readline().strip().lower() in (b"y", b"yes")
