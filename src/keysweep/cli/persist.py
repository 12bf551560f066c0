import typer

import keysweep
from keysweep.cli.changing import BackupOption, ConductOptions, Words, conduct_change, undo_with
from keysweep.cli.expire import NO_UNDO
from keysweep.cli.options import PaceOptions, SelectionOptions
from keysweep.cli.target_options import TargetOptions


def persist(
    context: typer.Context,
    selection: SelectionOptions,
    target: TargetOptions,
    pace: PaceOptions,
    conduct: ConductOptions,
    backup: BackupOption = None,
) -> int:
    return conduct_change(
        lambda hooks: keysweep.persist(
            target, selection, backup=backup, pace=pace, **conduct.mode, hooks=hooks
        ),
        conduct,
        Words(
            "take the TTL from",
            "changed",
            undo_with(context, target, backup, NO_UNDO),
            label="Persist",
        ),
        selection,
    )
