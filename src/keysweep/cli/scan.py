import keysweep
from keysweep.cli.listing import Count, print_listing
from keysweep.cli.options import Json, PaceOptions, SelectionOptions
from keysweep.cli.target_options import TargetOptions


def scan(
    selection: SelectionOptions,
    target: TargetOptions,
    pace: PaceOptions,
    count: Count = False,
    as_json: Json = False,
) -> int:
    return print_listing(
        lambda hooks: keysweep.scan(target, selection, pace=pace, hooks=hooks),
        count=count,
        as_json=as_json,
    )
