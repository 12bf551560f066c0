from typing import Annotated

import typer

import keysweep
from keysweep.cli.changing import ConductOptions, Words, conduct_change
from keysweep.cli.listing import Count, print_listing
from keysweep.cli.options import NameOptions, PaceOptions, Patterns
from keysweep.cli.target_options import TargetOptions


def members(
    big_key: Annotated[str, typer.Argument(metavar="KEY", help="A hash, set or sorted set.")],
    patterns: Patterns = None,
    *,
    names: NameOptions,
    target: TargetOptions,
    pace: PaceOptions,
    conduct: ConductOptions,
    count: Count = False,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the selected members.")] = False,
) -> int:
    name, selection = names.read(big_key), names.selection(patterns)
    if not delete:
        return print_listing(
            lambda hooks: keysweep.members(target, name, selection, pace=pace, hooks=hooks),
            count=count,
            as_json=conduct.json,
        )
    if count:
        raise keysweep.RefusedError("to count what --delete would remove, use --dry-run")
    return conduct_change(
        lambda hooks: keysweep.delete_members(
            target, name, selection, pace=pace, **conduct.mode, hooks=hooks
        ),
        conduct,
        Words("delete", "deleted", "none: deleted members cannot be brought back", "member"),
        selection,
    )
