"""The output of `demo` and `lab`."""

import itertools
import math

from rich.table import Table
from rich.text import Text

from keysweep import units
from keysweep.cli.views import terminal
from keysweep.lab.demo import Trial
from keysweep.lab.latency_probe import GETS_PER_SECOND

_AXIS = ("10 s", "1 s", "100 ms", "10 ms", "1 ms")  # two rows for each power of ten
_FLOOR_S = 0.0001
_ROWS = 2 * len(_AXIS)


def show_lab_open(url: str) -> None:
    terminal.err.print("The lab is open at this address. Ctrl-C closes it.")
    terminal.out.print(url)


def show_lab_closed() -> None:
    terminal.err.print("\nThe lab is closed. Its servers and their files are gone.")


def show_stage(text: str) -> None:
    terminal.err.print(text)


def show_comparison(idle: Trial, trials: list[Trial]) -> None:
    width = max(16, min(44, (terminal.out.width - 14) // 2))
    seconds = max(trial.seconds for trial in trials)
    picture = Table.grid(padding=(0, 2))
    picture.add_column(justify="right", style="dim")
    picture.add_row("", *(Text(trial.name, "bold") for trial in trials))
    picture.add_row("\n\n".join(_AXIS), *(_chart(trial, seconds, width) for trial in trials))
    end = units.duration(seconds)
    picture.add_row("", *[Text(f"0{end:>{width - 1}}", "dim")] * 2)
    picture.add_row()
    picture.add_row("removed", *(f"{t.removed:,} in {units.duration(t.seconds)}" for t in trials))
    for label, percent in (("p99", 99), ("worst", 100)):
        waits = [trial.waits.percentile(percent) for trial in trials]
        picture.add_row(label, *(Text(units.duration(w), f"bold {_colour(w)}") for w in waits))
    terminal.out.print(
        f"\nHow long another client waited (p99 of its {GETS_PER_SECOND:,} GETs a second)\n",
        style="bold",
    )
    terminal.out.print(picture, soft_wrap=False)
    terminal.out.print(
        f"\nWith the server idle its p99 was {units.duration(idle.waits.percentile(99))}. "
        "The server and its files are gone."
    )


def _chart(trial: Trial, seconds: float, width: int) -> Text:
    """One bar for each slice of time, on a logarithmic scale."""
    edges = [trial.started_at + seconds * at / width for at in range(width + 1)]
    waits = [trial.waits.between(a, b).percentile(99) for a, b in itertools.pairwise(edges)]
    heights = [max(1, round(16 * math.log10(wait / _FLOOR_S))) if wait else 0 for wait in waits]
    rows = [
        Text.assemble(
            *(
                (terminal.BLOCKS[min(8, max(0, height - 8 * row))], _colour(wait))
                for wait, height in zip(waits, heights, strict=True)
            )
        )
        for row in reversed(range(_ROWS))
    ]
    return Text("\n").join(rows)


def _colour(wait_s: float) -> str:
    return "green" if wait_s < 0.003 else "yellow" if wait_s < 0.03 else "red"
