import os
import tempfile

import click

from keysweep.cli.commands import command
from keysweep.cli.options import Option
from keysweep.cli.views.lab import show_comparison, show_stage
from keysweep.cli.views.progress import ProgressView
from keysweep.lab.demo import run_demo
from keysweep.lab.throwaway import find_server


@command(
    examples={
        "Run the comparison. It starts its own server, and touches none of yours": (
            "keysweep demo"
        ),
        "Run a shorter one, on Valkey": ("keysweep demo --keys 500000 --server valkey-server"),
    },
    options=[
        Option(
            "--keys",
            "N",
            type=click.IntRange(1000, 10_000_000),
            default=2_000_000,
            help="Load this many keys, from 1,000 to 10 million.",
        ),
        Option(
            "--server",
            "PROGRAM",
            help="Start this redis-server or valkey-server, instead of the one on the PATH.",
        ),
    ],
    common="--keys --server",
)
def demo(server: str | None, keys: int) -> int:
    program = find_server(server)
    with (
        tempfile.TemporaryDirectory(prefix="keysweep-") as state,
        ProgressView("deleted", counts_matches=False) as progress,
    ):
        os.environ["KEYSWEEP_STATE_DIR"] = state  # not even a checkpoint stays behind
        os.environ.pop("KEYSWEEP_POLICY", None)  # it is about the user's own servers
        idle, *trials = run_demo(program, keys, show_stage, progress.show)
    show_comparison(idle, trials)
    return 0
