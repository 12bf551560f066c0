"""The three ways in which a command runs a library call: to change, to list, or to inspect keys."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from keysweep import Hooks, RefusedError, Result, Scan, Selection
from keysweep.cli.exits import exit_code
from keysweep.cli.interrupts import interrupts
from keysweep.cli.options import Given
from keysweep.cli.views import listing, question
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.preview import show_preview
from keysweep.cli.views.progress import ProgressView
from keysweep.cli.views.result import show_notes, show_summary
from keysweep.cli.views.wording import Wording
from keysweep.keys.quoting import show

T = TypeVar("T")

_NICENESS = 5
_CLOSED_PIPE = 0  # the exit code when the reader, such as `head`, has all that it wants


def run_change(
    change: Callable[[Hooks], Result],
    given: Given,
    wording: Wording,
    selection: Selection | None = None,
) -> int:
    """Preview, question, progress and summary. Returns the exit code."""
    dry_run, confirm = given["dry_run"], None
    if selection:
        selection.require_narrow()  # the graver of two refusals comes first
    if not given["yes"] and not dry_run:
        reads_stdin = bool(selection and not isinstance(selection.keys_from, str | None))
        keyboard = question.require_keyboard("use --dry-run", stdin_is_taken=reads_stdin)
        confirm = partial(question.confirm_change, keyboard, wording)
    progress = ProgressView("matched" if dry_run else wording.done, counts_matches=dry_run)
    hooks = Hooks(
        on_preview=partial(
            show_preview,
            label="Dry run" if dry_run else wording.label,
            undo=None if dry_run else wording.undo,
            show_keys=given["show_keys"],
        ),
        confirm=confirm,
        on_progress=progress.show,
        cancel=interrupts.cancel,
    )
    outcome.is_dry_run = dry_run
    _prepare_process()
    with interrupts.gently():
        with progress:
            result = change(hooks)
            outcome.keep(result)
        if selection and result.status == "complete" and not result.matched:
            _refuse_file_names(selection)
        if not given["as_json"]:
            show_summary(result, wording)
        show_notes(result)
    return exit_code(result)


def _refuse_file_names(selection: Selection) -> None:
    """The shell turns an unquoted session:* into session:notes.txt if there is such a file."""
    if selection.patterns and all(
        b"/" not in each and os.path.lexists(each) for each in selection.patterns
    ):
        raise RefusedError(
            f"no key matches, and {show(selection.patterns[0])} is a file here, so the shell has "
            "probably expanded the pattern. Put it in quotes, as in 'session:*'"
        )


def run_listing(start: Callable[[Hooks], Scan], given: Given) -> int:
    """Print the keys, their number, or JSON. Returns the exit code."""
    count, as_json = given["count"], given["as_json"]
    # A live bar would garble keys that reach the same terminal, directly or through a pipe.
    is_apart = count or (sys.stdout.seekable() and not sys.stdout.isatty())
    progress = ProgressView("found", counts_matches=True, may_be_live=is_apart)
    on_progress = progress.show if is_apart or not sys.stderr.isatty() else outcome.keep_progress
    scan = start(Hooks(on_progress=on_progress, cancel=interrupts.cancel))
    _prepare_process()
    with interrupts.gently(), progress, closing(scan.pages()) as pages:
        try:
            if count:
                scan.count()
            else:
                listing.show_keys(pages, as_json=as_json)
        except BrokenPipeError:
            return _CLOSED_PIPE
    result = scan.result
    assert result
    outcome.keep(result, **({} if count else {"keys": []}))
    if as_json:
        outcome.print_json()  # before any note, which would land in the middle of its line
    elif count:
        listing.show_count(result)
    show_notes(result)
    return exit_code(result)


def run_inspection(inspect: Callable[[Hooks], T]) -> T:
    _prepare_process()
    with interrupts.gently(), ProgressView("measured", counts_matches=True) as progress:
        return inspect(Hooks(on_progress=progress.show, cancel=interrupts.cancel))


def _prepare_process() -> None:
    os.nice(_NICENESS)  # on a machine shared with the server or its clients, they go first
    gc.freeze()  # a collection that went through all the modules would take tens of milliseconds
    gc.set_threshold(50_000)  # the keys that a backup or restore holds are objects, but no garbage
    gc.enable()
