"""Printing a listing: names, their number, or JSON."""

import json
import os
import select
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Annotated

import typer

import keysweep
from keysweep.cli import result_view, terminal
from keysweep.cli.interrupts import interrupts
from keysweep.cli.priority import give_way
from keysweep.cli.progress_view import ProgressView
from keysweep.keys.quoting import show, show_lines

CLOSED_PIPE = 0  # the reader, such as `head`, has all that it wants

Count = Annotated[bool, typer.Option("--count", help="Print only how many there are.")]


def print_listing(
    start: Callable[[keysweep.Hooks], keysweep.Scan], *, count: bool, as_json: bool
) -> int:
    # A live bar would garble names that reach the same terminal, directly or through a pipe.
    is_apart = count or (sys.stdout.seekable() and not sys.stdout.isatty())
    progress = ProgressView("found", counts_matches=True, may_be_live=is_apart)
    on_progress = progress.show if is_apart or not sys.stderr.isatty() else None
    hooks = keysweep.Hooks(on_progress=on_progress, cancel=interrupts.cancel)
    listing = start(hooks)
    opening = "{"
    give_way()
    with interrupts.gently(), progress, closing(listing.pages()) as pages:
        try:
            if count:
                listing.count()
            elif as_json:
                opening = _write_json_names(pages)
            else:
                _write_names(pages)
        except BrokenPipeError:
            return CLOSED_PIPE
    result = listing.result
    assert result
    if as_json:
        terminal.out.out(opening + result_view.as_json(result).removeprefix("{"))
    elif count and result.status != "failed":
        terminal.out.out(str(result.matched))
    result_view.show_aftermath(result)
    return result_view.exit_code(result)


def _write_names(pages: Iterable[list[bytes]]) -> None:
    """In pieces that a pipe takes whole, so that its reader never gets the start of a name."""
    for page in pages:
        lines, at = show_lines(page), 0
        while at < len(lines):
            end = lines.rfind(b"\n", at, at + select.PIPE_BUF) + 1 or lines.index(b"\n", at) + 1
            at += os.write(sys.stdout.fileno(), lines[at:end])


def _write_json_names(pages: Iterable[list[bytes]]) -> str:
    """Stream the names as the object's first field, and return the text that must follow."""
    before = '{"keys": ['
    for page in pages:
        sys.stdout.write(before + json.dumps([show(name) for name in page])[1:-1])
        before = ", "
    return "], " if before == ", " else before + "], "
