from functools import partial

from keysweep.cli.commands.check import conclude, with_policy
from keysweep.cli.runs import command_of, read_spec, run_change
from keysweep.operations.enforce import Enforce
from keysweep.spec.kinds import Given


def _run(given: Given) -> int:
    spec = read_spec(Enforce, with_policy(given))
    return run_change(spec, given, partial(conclude, spec, given))


command = command_of(Enforce, _run)
