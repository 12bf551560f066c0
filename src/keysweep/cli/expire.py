from typing import Annotated, Any

import typer

import keysweep
from keysweep.cli.changing import BackupOption, ConductOptions, Words, conduct_change, undo_with
from keysweep.cli.groups import Group, panel
from keysweep.cli.options import PaceOptions, SelectionOptions
from keysweep.cli.target_options import TargetOptions
from keysweep.keys.units import parse_duration, parse_moment

NO_UNDO = "the old TTLs are not kept"


_option = panel("Deadline")


def _deadline(
    ttl: Annotated[str | None, _option("--ttl", "From each key's change, like 8h.", "D")] = None,
    at: Annotated[
        str | None, _option("--at", "ISO 8601 with a zone, or Unix time.", "TIME")
    ] = None,
    spread: Annotated[
        str | None, _option("--spread", "Spread deadlines over this window, auto, or 0.", "D")
    ] = None,
    nx: Annotated[bool, _option("--nx", "Only keys with no TTL. The default.")] = False,
    xx: Annotated[bool, _option("--xx", "Only keys that have a TTL.")] = False,
    gt: Annotated[bool, _option("--gt", "Only if the key would live longer.")] = False,
    lt: Annotated[bool, _option("--lt", "Only if it would expire sooner, or has no TTL.")] = False,
    always: Annotated[bool, _option("--always", "Overwrite any TTL.")] = False,
) -> dict[str, Any]:
    flags = {"nx": nx, "xx": xx, "gt": gt, "lt": lt, "always": always}
    return {
        "ttl": None if ttl is None else parse_duration("--ttl", ttl),
        "at": None if at is None else parse_moment("--at", at),
        "spread": spread
        if spread is None or spread == "auto"
        else parse_duration("--spread", spread),
        "when": " ".join(flag for flag, is_given in flags.items() if is_given) or "nx",
    }


def expire(
    context: typer.Context,
    selection: SelectionOptions,
    deadline: Annotated[dict[str, Any], Group(_deadline)],
    target: TargetOptions,
    pace: PaceOptions,
    conduct: ConductOptions,
    backup: BackupOption = None,
) -> int:
    return conduct_change(
        lambda hooks: keysweep.expire(
            target, selection, **deadline, backup=backup, pace=pace, **conduct.mode, hooks=hooks
        ),
        conduct,
        Words(
            "set a TTL on",
            "changed",
            undo_with(context, target, backup, NO_UNDO),
            label="Expire",
        ),
        selection,
    )
