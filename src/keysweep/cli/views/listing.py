"""The output of `scan` and `members`."""

import os
import select
import sys
from collections.abc import Iterable

from keysweep import Result
from keysweep.cli.views import terminal
from keysweep.cli.views.outcome import outcome
from keysweep.engine.events import LISTED
from keysweep.operations.scan import Page
from keysweep.sources.containers import Member
from keysweep.text import show, show_lines


def show_keys(pages: Iterable[Page], *, as_json: bool, with_places: bool) -> None:
    """`with_places` says where each key is. A list of such lines is no input for --keys-from."""
    for target, db, keys in pages:
        if keys and isinstance(keys[0], Member):
            key = show(keys[0].key)
            if as_json:
                outcome.print_keys({"key": key, "member": show(member)} for member in keys)
            else:
                _write_whole_lines("".join(f"{key}\t{show(each)}\n" for each in keys).encode())
        elif as_json and with_places:
            outcome.print_keys({"target": target, "db": db, "key": show(key)} for key in keys)
        elif as_json:
            outcome.print_keys(map(show, keys))
        elif with_places:
            _write_whole_lines("".join(f"{target}\t{db}\t{show(key)}\n" for key in keys).encode())
        else:
            _write_whole_lines(show_lines(keys))


def show_count(result: Result) -> None:
    if result.status != "failed":
        terminal.out.out(str(result.skipped.get(LISTED, 0)))  # other skips may not be matches


def _write_whole_lines(lines: bytes) -> None:
    """In pieces that a pipe takes atomically, so that its reader never gets half of a key."""
    at = 0
    while at < len(lines):
        end = lines.rfind(b"\n", at, at + select.PIPE_BUF) + 1 or lines.index(b"\n", at) + 1
        with terminal.writing():
            at += os.write(sys.stdout.fileno(), lines[at:end])
