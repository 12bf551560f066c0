from typing import Annotated

import typer

import keysweep
from keysweep.cli.changing import ConductOptions, Words, conduct_change
from keysweep.cli.options import PaceOptions, SelectionOptions
from keysweep.cli.target_options import TargetOptions


def delete(
    selection: SelectionOptions,
    target: TargetOptions,
    pace: PaceOptions,
    conduct: ConductOptions,
    until_clean: Annotated[
        bool, typer.Option("--until-clean", help="Repeat until a pass finds nothing.")
    ] = False,
) -> int:
    """Remove the selected keys, at a pace that other clients do not notice."""
    selection.require_narrow()  # the graver of two refusals comes first
    return conduct_change(
        lambda hooks: keysweep.delete(
            target,
            selection,
            pace=pace,
            dry_run=conduct.dry_run,
            until_clean=until_clean,
            resume=conduct.resume,
            hooks=hooks,
        ),
        conduct,
        Words("delete", "deleted", "none: deleted keys cannot be brought back"),
    )
