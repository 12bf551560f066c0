"""The `keysweep` process: the one place where errors become exits."""

import gc
import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import typer

from keysweep.cli import terminal
from keysweep.cli.commands import SUMMARIES, program
from keysweep.cli.exits import EXIT_CODES
from keysweep.cli.interrupts import Interrupted, interrupts
from keysweep.errors import KeysweepError, RefusedError


def main() -> NoReturn:
    interrupts.install()
    gc.disable()  # imports make no garbage; priority.py turns it on again for a run
    if not (sys.stdout and sys.stderr):
        sys.exit("keysweep: standard output is closed; send it to /dev/null instead")
    try:
        named = [word for word in sys.argv[1:] if not word.startswith("-")][:1]
        app = program(SUMMARIES if "_KEYSWEEP_COMPLETE" in os.environ else named)
        code = app(prog_name="keysweep", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message().strip()
        code = _give_up("refused", f"{message} (see --help)") if message else 2
    except KeysweepError as error:
        code = _give_up("refused" if isinstance(error, RefusedError) else "failed", str(error))
    except Interrupted as interruption:
        _give_up("incomplete", "interrupted")
        code = interruption.exit_code
    except OSError as error:
        code = _give_up("failed", f"cannot write the output: {error.strerror or error}")
    _flush_or_drop()
    sys.exit(code)


def _give_up(status: str, reason: str) -> int:
    reason = re.sub(r"://.*@", "://***@", reason)  # a usage error can quote a misplaced URL
    with suppress(OSError):
        terminal.error(reason)
        if "--json" in sys.argv:
            import_module("keysweep.cli.result_view").print_bare_json(status, reason)
    return EXIT_CODES[status]


def _flush_or_drop() -> None:
    """Output that cannot be written must not make Python complain on its way out."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
