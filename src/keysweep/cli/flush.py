import keysweep
from keysweep.cli.changing import ConductOptions, Words, conduct_change
from keysweep.cli.options import PaceOptions
from keysweep.cli.target_options import TargetOptions


def flush(target: TargetOptions, pace: PaceOptions, conduct: ConductOptions) -> int:
    return conduct_change(
        lambda hooks: keysweep.flush(target, pace=pace, **conduct.mode, hooks=hooks),
        conduct,
        Words(
            "flush",
            "flushed",
            "none (`delete --all --backup FILE` would allow it)",
            question="Flush every key",
        ),
    )
