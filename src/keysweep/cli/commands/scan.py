from keysweep.cli.command import COUNT
from keysweep.cli.runs import command_of, read_spec, run_listing
from keysweep.operations.scan import ListKeys

command = command_of(
    ListKeys, lambda given: run_listing(read_spec(ListKeys, given), given), [COUNT]
)
