"""What all commands that change keys have in common on the terminal: consent, progress, summary."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Annotated, TypedDict

import typer

from keysweep import Hooks, Preview, Result, Selection, Target
from keysweep.cli import pasting, result_view
from keysweep.cli.consent import ask, require_keyboard
from keysweep.cli.groups import Group
from keysweep.cli.interrupts import interrupts
from keysweep.cli.options import Json, PolicyOption, only_one
from keysweep.cli.outcome import outcome
from keysweep.cli.preview_view import show_preview
from keysweep.cli.priority import give_way
from keysweep.cli.progress_view import ProgressView


class _Mode(TypedDict):
    dry_run: bool
    resume: bool
    policy: str | None


@dataclass(frozen=True)
class Conduct:
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Walk everything and count; change nothing.")
    ] = False
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Start where the same unfinished run stopped, then wrap round and scan the part "
            "before that. An expire that is not safe to repeat only finishes the rest.",
        ),
    ] = False
    show_keys: Annotated[
        bool, typer.Option("--show-keys", help="Show real names in the preview, not masked ones.")
    ] = False
    policy: PolicyOption = None
    json: Json = False

    @property
    def mode(self) -> _Mode:
        policy = only_one("--policy", self.policy)
        return {"dry_run": self.dry_run, "resume": self.resume, "policy": policy}


ConductOptions = Annotated[Conduct, Group(Conduct)]


@dataclass(frozen=True)
class Words:
    verb: str
    done: str
    undo: str | None
    unit: str = "key"
    question: str | None = None
    label: str | None = None  # for the preview, where the verb is too long


BackupOption = Annotated[
    Path | None,
    typer.Option(
        "--backup", help="Save what is changed in this new file, for `restore`.", metavar="FILE"
    ),
]


def undo_with(context: typer.Context, target: Target, backup: Path | None, otherwise: str) -> str:
    if backup is None:
        return f"none: {otherwise} (--backup FILE would allow it)"
    aim = pasting.target_words(context, target)
    command = pasting.join(["keysweep", "restore", str(backup.absolute()), *aim])
    if target.login.password and not {"--askpass", "--password-file"} & set(aim):
        return f"{command}\n(the password is left out: give it as you did now, or add --askpass)"
    return command


def conduct_change(
    change: Callable[[Hooks], Result],
    conduct: Conduct,
    words: Words,
    selection: Selection | None = None,
) -> int:
    must_ask = not conduct.yes and not conduct.dry_run
    if selection:
        selection.require_narrow()  # the graver of two refusals comes first
    reads_stdin = bool(selection and not isinstance(selection.keys_from, str | None))
    keyboard = require_keyboard("with --dry-run", stdin_is_taken=reads_stdin) if must_ask else None
    progress = ProgressView(
        "matched" if conduct.dry_run else words.done, counts_matches=conduct.dry_run
    )
    hooks = Hooks(
        on_preview=partial(
            show_preview,
            verb="Dry run" if conduct.dry_run else words.label or words.verb.capitalize(),
            undo=None if conduct.dry_run else words.undo,
            show_keys=conduct.show_keys,
        ),
        confirm=partial(_ask, keyboard, words) if keyboard else None,
        on_progress=progress.show,
        cancel=interrupts.cancel,
    )
    outcome.is_dry_run = conduct.dry_run
    give_way()
    with interrupts.gently():
        with progress:
            result = change(hooks)
            outcome.keep(result)
        if not conduct.json:
            result_view.show_summary(result, verb=words.verb, done_word=words.done, unit=words.unit)
        result_view.show_aftermath(result)
    return result_view.exit_code(result)


def _ask(keyboard: IO[bytes], words: Words, preview: Preview) -> bool:
    what = words.question or f"{words.verb[0].upper()}{words.verb[1:]} the matching {words.unit}s"
    place = "this cluster" if preview.is_cluster else preview.servers[0].address
    return ask(keyboard, f"{what} in db {preview.db} of {place}?")
