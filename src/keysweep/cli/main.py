"""The `keysweep` command: its table of commands, and the one place where errors become exits."""

import os
import re
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from keysweep import KeysweepError, RefusedError, Result
from keysweep.cli import result_view, terminal
from keysweep.cli.delete import delete
from keysweep.cli.demo import demo
from keysweep.cli.expire import expire, persist
from keysweep.cli.flush import flush
from keysweep.cli.groups import with_groups
from keysweep.cli.interrupts import Interrupted, interrupts
from keysweep.cli.members import members
from keysweep.cli.restore import restore
from keysweep.cli.scan import scan
from keysweep.sweep.events import Status

app = typer.Typer(
    name="keysweep",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they can show local variables, and so passwords
    context_settings={"max_content_width": 100},
)
for command in (scan, delete, expire, persist, restore, members, flush, demo):
    app.command()(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.out.out(f"keysweep {version('keysweep')}")
        raise typer.Exit


@app.callback()
def _keysweep(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Bulk work on the keys of a live Redis or Valkey, while no other client notices."""


def main() -> NoReturn:
    interrupts.install()
    if not (sys.stdout and sys.stderr):
        sys.exit("keysweep: standard output is closed; send it to /dev/null instead")
    try:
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


def _give_up(status: Status, reason: str) -> int:
    reason = re.sub(r"://.*@", "://***@", reason)  # a usage error can quote a misplaced URL
    with suppress(OSError):
        terminal.error(reason)
        if "--json" in sys.argv:
            terminal.out.out(result_view.as_json(Result(status=status, reason=reason)))
    return result_view.EXIT_CODES[status]


def _flush_or_drop() -> None:
    """Output that cannot be written must not make Python complain on its way out."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
