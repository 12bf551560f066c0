"""Printing a listing: names, their number, or JSON."""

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
from keysweep.cli.outcome import outcome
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
    on_progress = progress.show if is_apart or not sys.stderr.isatty() else _remember
    hooks = keysweep.Hooks(on_progress=on_progress, cancel=interrupts.cancel)
    listing = start(hooks)
    give_way()
    with interrupts.gently(), progress, closing(listing.pages()) as pages:
        try:
            if count:
                listing.count()
            elif as_json:
                for page in pages:
                    outcome.print_keys(map(show, page))
            else:
                _write_names(pages)
        except BrokenPipeError:
            return CLOSED_PIPE
    result = listing.result
    assert result
    outcome.keep(result, **({} if count else {"keys": []}))
    if as_json:
        outcome.print_json()  # before any note, which would land in the middle of its line
    elif count and result.status != "failed":
        terminal.out.out(str(result.matched))
    result_view.show_aftermath(result)
    return result_view.exit_code(result)


def _remember(progress: keysweep.Progress) -> None:
    outcome.progress = progress


def _write_names(pages: Iterable[list[bytes]]) -> None:
    """In pieces that a pipe takes whole, so that its reader never gets the start of a name."""
    for page in pages:
        lines, at = show_lines(page), 0
        while at < len(lines):
            end = lines.rfind(b"\n", at, at + select.PIPE_BUF) + 1 or lines.index(b"\n", at) + 1
            with terminal.writing():
                at += os.write(sys.stdout.fileno(), lines[at:end])
