"""How long the command line takes to say anything."""

import sys
import time
from statistics import median

from bench.harness import KEYSWEEP, Setup, report_target, run

_ROUNDS_PER_RUN = 10


def startup(setup: Setup) -> None:
    commands = (f"{KEYSWEEP} --help", f"{sys.executable} -c 'import click, rich.console'")
    turns = [list(map(_seconds, commands)) for _ in range(setup.runs * _ROUNDS_PER_RUN)]
    ours, theirs = map(median, zip(*turns, strict=True))
    value = f"{ours / theirs:.2f}x ({ours * 1000:.0f} and {theirs * 1000:.0f} ms)"
    report_target(
        "--help against importing Click and Rich", value, "at most 2x", ours <= 2 * theirs
    )


def _seconds(command: str) -> float:
    start = time.monotonic()
    run(command)
    return time.monotonic() - start
