"""More time for previews and other samples, so that what they find does not depend on the load.

They stop after 0.15 s to 2 s, and keysweep gives way on a busy machine. The switch is a variable,
since it must reach the forked command lines.
"""

import os

from keysweep.engine.run import run
from keysweep.preview import sampling
from keysweep.sources.keyspace import Keyspace

SWITCH = "KEYSWEEP_TEST_UNHURRIED"
_MORE_S = 8
_MOST_KEYS = 100_000  # a scan of more is meant to be cut short


def _run(job, control):
    keys = sum(node.keys or 0 for node in job.target.nodes)
    is_long = isinstance(job.source, Keyspace) and keys > _MOST_KEYS
    if SWITCH in os.environ and not (is_long or job.pace.max_time):
        control.leave_out(_MORE_S)
    return run(job, control)


def install():
    assert sampling.run in (run, _run)
    sampling.run = _run
