"""Asking before a change. The preview may have scrolled away, so the question stands alone."""

import os
import sys
import textwrap
from contextlib import suppress
from functools import partial
from typing import IO

import keysweep
from keysweep import Preview, RefusedError, units
from keysweep.cli.interrupts import interrupts
from keysweep.cli.views import terminal
from keysweep.cli.views.preview import counted
from keysweep.sweep.change import Wording
from keysweep.units import first_few

_MAX_SELECTION = 300  # characters; a thousand patterns would push the rest off the screen

_count = partial(counted, mark="about ")
_first_few = partial(first_few, most=3)


def require_keyboard(instead: str, *, stdin_is_taken: bool = False) -> IO[bytes]:
    if sys.stderr.isatty():  # else the question would go unseen
        if stdin_is_taken:
            with suppress(OSError):
                return open(os.ttyname(sys.stderr.fileno()), "rb")
        if sys.stdin and sys.stdin.isatty():
            return sys.stdin.buffer
    raise RefusedError(
        "there is no terminal to ask for confirmation on; "
        f"add --yes to go ahead, or {instead} to see what would change"
    )


def confirm_change(keyboard: IO[bytes], wording: Wording, preview: Preview) -> bool:
    action = wording.action[0].upper() + wording.action[1:]
    selection = terminal.cut(preview.selection, _MAX_SELECTION)
    question = f"{action} {_how_many(preview)} ({selection}) in {_where(preview)}"
    if preview.until_memory:
        question += f", until used memory is down to {preview.until_memory}"
    if preview.overwrites:
        question += f", overwriting {_count(preview, preview.overwrites)} written since the backup"
    return _ask(keyboard, f"{question}?")


def confirm_acl_changes(keyboard: IO[bytes], plan: "keysweep.GuardResult") -> bool:
    users = sorted({change.user for node in plan.nodes for change in node.changes})
    nodes = [node.address for node in plan.nodes if node.changes or node.needs_saving]
    if not users:
        return _ask(keyboard, f"Save the current ACL users of {_first_few(nodes)}?")
    return _ask(
        keyboard,
        f"Change the ACL rules of {units.keys(len(users), 'user')} ({_first_few(users)}) "
        f"on {_first_few(nodes)}, to block KEYS, FLUSHDB and FLUSHALL?",
    )


def _how_many(preview: Preview) -> str:
    if preview.max_keys and preview.changes > preview.max_keys:
        return f"up to {preview.max_keys:,} of {_count(preview, preview.changes)}"
    if not preview.changes and not preview.exact:  # the sample had none, but the rest may
        return f"an unknown number of {units.plural(preview.unit)}"
    return ("up to " if preview.until_memory else "") + _count(preview, preview.changes)


def _where(preview: Preview) -> str:
    if preview.parts:
        servers = _first_few(dict.fromkeys(part.target for part in preview.parts))
        missing = ", leaving out what could not be reached" if preview.unreachable else ""
        return f"{units.keys(len(preview.parts), 'database')} of {servers}{missing}"
    servers = _first_few([server.address for server in preview.servers])
    if not preview.is_cluster:
        return f"db {preview.db} of {servers}"
    uncounted = ", and any on the shards that could not be reached" if preview.unreachable else ""
    return f"db {preview.db} of the cluster at {servers}{uncounted}"


def _ask(keyboard: IO[bytes], question: str) -> bool:
    width = max(20, terminal.err.width - len(" yes"))
    text = textwrap.fill(f"{question} [y/N]", width, break_on_hyphens=False, break_long_words=False)
    answer = b""
    with interrupts.gently(False), terminal.writing():
        terminal.err.print(f"\n{text} ", end="", style="bold")
        if not (answer := keyboard.readline()):
            terminal.err.print()  # after Ctrl-D. A terminal that has hung up fails here
    return answer.strip().lower() in (b"y", b"yes")
