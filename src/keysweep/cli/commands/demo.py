"""Compare how KEYS + DEL and keysweep delay other clients, on a throwaway server."""

import os
import tempfile

from keysweep.cli.command import Command, value
from keysweep.cli.views.lab import show_comparison, show_stage
from keysweep.cli.views.progress import ProgressView
from keysweep.client.throwaway import find_server
from keysweep.lab.demo import run_demo
from keysweep.spec.kinds import Count, Given, Text

SERVER = Text(
    "server", "PROGRAM", "Start this redis-server or valkey-server, instead of the one on the PATH."
)
_KEYS = Count[int](
    "keys",
    "N",
    "Load this many keys, from 1,000 to 10 million.",
    default=2_000_000,
    within=(1000, 10_000_000),
)


def _run(given: Given) -> int:
    keys, program = value(_KEYS, given), find_server(given["server"])
    with (
        tempfile.TemporaryDirectory(prefix="keysweep-") as state,
        ProgressView("deleted") as progress,
    ):
        os.environ["KEYSWEEP_STATE_DIR"] = state  # not even a checkpoint stays behind
        os.environ.pop("KEYSWEEP_POLICY", None)  # it is about the user's own servers
        idle, *trials = run_demo(program, keys, show_stage, progress.show)
    show_comparison(idle, trials)
    return 0


command = Command(
    "demo",
    _run,
    examples={
        "Run the comparison. It starts its own server, and touches none of yours": (
            "keysweep demo"
        ),
        "Run a shorter one, on Valkey": ("keysweep demo --keys 500000 --server valkey-server"),
    },
    common="--keys --server",
    options=[_KEYS, SERVER],
)
