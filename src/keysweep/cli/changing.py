"""What all commands that change keys have in common on the terminal: consent, progress, summary."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from keysweep import Hooks, Preview, RefusedError, Result
from keysweep.cli import result_view, terminal
from keysweep.cli.groups import Group
from keysweep.cli.interrupts import interrupts
from keysweep.cli.options import Json
from keysweep.cli.preview_view import show_preview
from keysweep.cli.progress_view import ProgressView


@dataclass(frozen=True)
class Conduct:
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Walk everything and count; change nothing.")
    ] = False
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the same unfinished run, if there is one.")
    ] = False
    show_keys: Annotated[
        bool, typer.Option("--show-keys", help="Show real names in the preview, not masked ones.")
    ] = False
    json: Json = False


ConductOptions = Annotated[Conduct, Group(Conduct)]


@dataclass(frozen=True)
class Words:
    verb: str
    done: str
    undo: str


def conduct_change(change: Callable[[Hooks], Result], conduct: Conduct, words: Words) -> int:
    must_ask = not conduct.yes and not conduct.dry_run
    if must_ask and not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise RefusedError("there is no terminal to ask on; add --yes, or look with --dry-run")
    progress = ProgressView(
        "matched" if conduct.dry_run else words.done, counts_matches=conduct.dry_run
    )
    hooks = Hooks(
        on_preview=partial(
            show_preview,
            verb="Dry run" if conduct.dry_run else words.verb.capitalize(),
            undo=None if conduct.dry_run else words.undo,
            show_keys=conduct.show_keys,
        ),
        confirm=partial(_ask, words.verb) if must_ask else None,
        on_progress=progress.show,
        cancel=interrupts.cancel,
    )
    with interrupts.gently():
        with progress:
            result = change(hooks)
        if conduct.json:
            terminal.out.out(result_view.as_json(result))
        else:
            result_view.show_summary(result, verb=words.verb, done_word=words.done)
        result_view.show_aftermath(result)
    return result_view.exit_code(result)


def _ask(verb: str, preview: Preview) -> bool:
    with interrupts.gently(False):
        terminal.err.print(f"\n{verb.capitalize()} the matching keys? [y/N] ", end="", style="bold")
        return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
