"""The `keysweep` process: the one place where errors become exits."""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from io import TextIOWrapper
from itertools import takewhile
from typing import NoReturn, cast

import click

from keysweep.cli.exits import EXIT_CODES
from keysweep.cli.interrupts import Interrupted, interrupts
from keysweep.cli.program import program
from keysweep.cli.views import terminal
from keysweep.cli.views.outcome import outcome
from keysweep.client.urls import mask_passwords
from keysweep.errors import KeysweepError, RefusedError, unforeseen


def main() -> NoReturn:
    KeysweepError.names_flags = True
    interrupts.install(on_forced_exit=_not_stopped_in_time)
    gc.disable()  # imports make no garbage; runs.py turns it on again for a run
    terminal.open_streams()
    if not sys.stdout:
        sys.exit("keysweep: standard output is closed; send it to /dev/null instead")
    for stream in (sys.stdout, sys.stderr):  # keys are shown as UTF-8, whatever the locale
        cast(TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    outcome.wants_json = "--json" in takewhile("--".__ne__, sys.argv)
    sys.unraisablehook = lambda _: None  # Python's own prints a traceback, and the error's text
    code = _exit_code_of(_run)
    _flush_or_drop()
    sys.exit(code)


def _run() -> int:
    try:
        code: int = program.main(prog_name="keysweep", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        terminal.err.print(error.format_message())
        return EXIT_CODES["refused"]
    interrupts.hold()
    outcome.print_json()
    outcome.print_event()
    return code


def _exit_code_of(run: Callable[[], int]) -> int:
    try:
        try:
            return run()
        finally:
            interrupts.hold()
    except SystemExit:
        raise
    except Interrupted as interruption:
        _report_failure("incomplete", "interrupted", cancelled=True)
        return interruption.exit_code
    except BaseException as error:
        outcome.keep_error(error)
        status, reason = _status_and_reason(error)
    # Outside the except block the traceback is freed, with whatever has used up the memory.
    _report_failure(status, reason)
    return EXIT_CODES[status]


def _status_and_reason(error: BaseException) -> tuple[str, str]:
    if isinstance(error, click.NoSuchOption) and error.option_name in ("-f", "--force"):
        return "refused", f"there is no {error.option_name}; --yes goes ahead without a question"
    if isinstance(error, click.ClickException):
        return "refused", f"{error.format_message()} (see --help)"
    if isinstance(error, KeysweepError):
        is_refused = isinstance(error, RefusedError) and not any(outcome.changes)
        return "refused" if is_refused else "failed", str(error)
    if isinstance(error, terminal.OutputError):
        return "failed", f"cannot write the output: {error.strerror}"
    if isinstance(error, MemoryError):
        return "failed", "keysweep ran out of memory; give it more, or select fewer keys"
    return "failed", str(unforeseen(error))


def _not_stopped_in_time() -> None:
    reason = "interrupted, and ended without waiting for the last batch, which is not counted"
    _report_failure("incomplete", reason, cancelled=True)


def _report_failure(status: str, reason: str, *, cancelled: bool = False) -> None:
    reason = mask_passwords(reason)  # a usage error can quote a misplaced URL
    outcome.fail(status, reason, cancelled=cancelled)
    with suppress(Exception):  # each stream gets its chance, whatever is wrong with the other
        outcome.print_json()
    changed, unknown = outcome.changes
    if changed or unknown:
        reason += f". Changed so far: {changed:,}"
    if unknown:
        reason += f", and perhaps {unknown:,} more"
    with suppress(Exception):
        terminal.error(reason)
        outcome.print_event()


def _flush_or_drop() -> None:
    """Output that cannot be written must not make Python complain on its way out."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            terminal.discard(stream.fileno())
