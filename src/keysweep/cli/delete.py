from typing import Annotated

import typer

import keysweep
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
    undo = undo_with(context, target, backup, "deleted keys cannot be brought back")
    return conduct_change(
        lambda hooks: keysweep.delete(
            target,
            selection,
            backup=backup,
            pace=pace,
            until_clean=until_clean,
            **conduct.mode,
            hooks=hooks,
        ),
        conduct,
        Words("delete", "deleted", undo),
        selection,
    )
