import re
from dataclasses import replace
from typing import Annotated

import typer

import keysweep
from keysweep.cli import pasting
from keysweep.cli.changing import BackupOption, ConductOptions, Words, conduct_change, undo_with
from keysweep.cli.options import PaceOptions, SelectionOptions
from keysweep.cli.target_options import TargetOptions


def delete(
    context: typer.Context,
    selection: SelectionOptions,
    target: TargetOptions,
    pace: PaceOptions,
    conduct: ConductOptions,
    backup: BackupOption = None,
    until_clean: Annotated[
        bool, typer.Option("--until-clean", help="Repeat until a pass finds nothing.")
    ] = False,
) -> int:
    flush = pasting.join(["keysweep", "flush", *pasting.target_words(context, target)])

    def aimed(texts: tuple[str, ...]) -> tuple[str, ...]:
        """The library's hint names no server, and pasted so it would flush KEYSWEEP_URL's."""
        return tuple(re.sub(r"keysweep flush -n \d+", lambda _: flush, text) for text in texts)

    def change(hooks: keysweep.Hooks) -> keysweep.Result:
        def show(preview: keysweep.Preview) -> None:
            if hooks.on_preview:
                hooks.on_preview(replace(preview, hints=aimed(preview.hints)))

        result = keysweep.delete(
            target,
            selection,
            backup=backup,
            pace=pace,
            until_clean=until_clean,
            **conduct.mode,
            hooks=replace(hooks, on_preview=show),
        )
        return replace(result, notes=aimed(result.notes))

    undo = undo_with(context, target, backup, "deleted keys cannot be brought back")
    return conduct_change(change, conduct, Words("delete", "deleted", undo), selection)
