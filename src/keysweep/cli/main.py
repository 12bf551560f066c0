"""The `keysweep` process: the way to its commands, and the one place where errors become exits."""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from io import TextIOWrapper
from itertools import takewhile
from typing import NoReturn, cast

import click

import keysweep
from keysweep.cli import completion
from keysweep.cli.command import Command, help_page, summaries
from keysweep.cli.interrupts import Interrupted, interrupts
from keysweep.cli.views import terminal
from keysweep.cli.views.outcome import outcome
from keysweep.client.urls import mask_passwords
from keysweep.errors import FailedError, KeysweepError, RefusedError, unforeseen
from keysweep.spec import options as opt
from keysweep.spec.spelling import reader
from keysweep.sweep.verdict import EXIT_CODES, Evidence, verdict

_SUMMARY = "Bulk work on the keys of a live Redis or Valkey, while no other client notices."
_EXAMPLES = {
    "See what is in a server, and what uses its memory": "keysweep audit -u redis://localhost:6379",
    "Delete the keys that match, after a preview and a question": (
        "keysweep delete 'session:*' -u redis://localhost:6379"
    ),
    "Show a command's examples and options": "keysweep delete --help",
}


@cache
def load_command(name: str) -> Command:
    """Only the one that runs is imported, so that start-up is quick."""
    if find_spec(f"keysweep.cli.commands.{name}"):
        command: Command = import_module(f"keysweep.cli.commands.{name}").command
        return command
    import_module(f"keysweep.operations.{name}")
    operation = import_module("keysweep.sweep.operation").OPERATIONS[name]
    return cast(Command, import_module("keysweep.cli.runs").command_of(operation))


def _printing(flag: str, answer: Callable[[], str], help: str) -> click.Option:
    """An option that prints its answer and exits."""

    def callback(context: click.Context, _: click.Parameter, is_given: bool) -> None:
        if is_given and not context.resilient_parsing:
            terminal.out.out(answer())
            context.exit()

    return click.Option(
        [flag], is_flag=True, help=help, callback=callback, is_eager=True, expose_value=False
    )


_OPTIONS = [
    _printing("--version", lambda: f"keysweep {keysweep.__version__}", "Show the version."),
    _printing(
        "--install-completion",
        lambda: completion.install(program),
        "Set up Tab completion for your shell: bash, zsh or fish.",
    ),
    _printing(
        "--show-completion",
        lambda: completion.script(program),
        "Print the completion script, to install it yourself.",
    ),
]


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(summaries())

    def get_command(self, ctx: click.Context, cmd_name: str) -> Command | None:
        if cmd_name in summaries():
            return load_command(cmd_name)
        if not ctx.resilient_parsing and (close := get_close_matches(cmd_name, summaries())):
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
        return None

    def get_help(self, ctx: click.Context) -> str:
        sections = {
            "Commands": list(summaries().items()),
            "Options": [(option.opts[0], option.help or "") for option in _OPTIONS],
        }
        return help_page(_SUMMARY, _EXAMPLES, "keysweep COMMAND [OPTIONS]", sections)


program: click.Group = _Program("keysweep", params=[*_OPTIONS])


def main() -> NoReturn:
    reader.is_at_shell = True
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
        _report_failure(Evidence(left="interrupted", is_interrupted=True))
        return interruption.exit_code
    except BaseException as error:
        outcome.keep_error(error)
        evidence = Evidence(error=_explained(error), has_changed_keys=any(outcome.changes))
    # Outside the except block the traceback is freed, with whatever has used up the memory.
    _report_failure(evidence)
    return EXIT_CODES[verdict(evidence).status]


def _explained(error: BaseException) -> KeysweepError:
    if isinstance(error, click.NoSuchOption) and error.option_name in ("-f", "--force"):
        return RefusedError(f"there is no {error.option_name}; --yes goes ahead without a question")
    if isinstance(error, click.NoSuchOption) and error.option_name == opt.SNAPSHOT.flag:
        return opt.SNAPSHOT.refusal(opt.ONLY_FOR_READING)
    if isinstance(error, click.ClickException):
        return RefusedError(f"{error.format_message()} (see --help)")
    if isinstance(error, KeysweepError):
        return (RefusedError if isinstance(error, RefusedError) else FailedError)(str(error))
    if isinstance(error, terminal.OutputError):
        return FailedError(f"cannot write the output: {error.strerror}")
    if isinstance(error, MemoryError):
        return FailedError("keysweep ran out of memory; give it more, or select fewer keys")
    return unforeseen(error)


def _not_stopped_in_time() -> None:
    left = "interrupted, and ended without waiting for the last batch, which is not counted"
    _report_failure(Evidence(left=left, is_interrupted=True))


def _report_failure(evidence: Evidence) -> None:
    judgement = verdict(evidence)
    reason = mask_passwords(str(judgement.reason))  # a usage error can quote a misplaced URL
    outcome.fail(judgement._replace(reason=reason).fields)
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
