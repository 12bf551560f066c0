from pathlib import Path
from typing import Annotated

import typer

import keysweep
from keysweep.cli.changing import ConductOptions, Words, conduct_change
from keysweep.cli.options import NameOptions, PaceOptions, Patterns
from keysweep.cli.target_options import TargetOptions


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file made with --backup.")],
    patterns: Patterns = None,
    *,
    names: NameOptions,
    target: TargetOptions,
    pace: PaceOptions,
    conduct: ConductOptions,
    replace: Annotated[
        bool, typer.Option("--replace", help="Also overwrite what has been written since.")
    ] = False,
) -> int:
    selection = names.selection(patterns)
    return conduct_change(
        lambda hooks: keysweep.restore(
            target, file, selection, replace=replace, pace=pace, **conduct.mode, hooks=hooks
        ),
        conduct,
        Words("restore", "restored", "none for what --replace overwrites" if replace else None),
    )
