"""The same work through a proxy that adds a round trip. The other client connects directly."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from bench.chart import distance_chart
from bench.delay_proxy import delayed
from bench.deleting import pipes
from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    expect_keys,
    filled_server,
    interleaved,
    measure_work,
    peak_mb,
    report_latency,
    report_speed,
    report_target,
    run,
)
from keysweep.client.throwaway import Throwaway

_ROUND_TRIPS_MS = (0, 2, 5, 30)
_WATCHED_S = 8  # a pipe goes at an even speed, and can take hours


@contextmanager
def port_at(server: Throwaway, round_trip_ms: float, jitter_ms: float = 0) -> Iterator[int]:
    if not round_trip_ms:
        yield server.port
        return
    with delayed([server.port], round_trip_ms / 1000, jitter_ms / 1000) as (port,):
        yield port


def _at(round_trip_ms: int) -> str:
    return f"at {round_trip_ms} ms" if round_trip_ms else "on loopback"


def _delete(setup: Setup, peaks: list[float], *network: float) -> Measurement:
    with filled_server(setup) as server, port_at(server, *network) as port:
        command = f"{KEYSWEEP} delete 'session:*' -p {port} --yes"
        figures = measure_work([server], lambda: peaks.append(peak_mb(command)))
        expect_keys([server], setup.keys - setup.keys // 2)
        return figures


def _report_slowdown(measure: str, there: Measurement, here: Measurement) -> None:
    ratio = there.seconds / here.seconds
    report_target(f"{measure}, against loopback", f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5)
    report_latency(measure, there)


def far(setup: Setup) -> None:
    peaks: list[float] = []
    ours = {f"keysweep {_at(ms)}": partial(_delete, setup, peaks, ms) for ms in _ROUND_TRIPS_MS}
    figures = {"keysweep": list(interleaved(setup.runs, dict(ours)).values())}
    for name, command in {} if setup.only_keysweep else pipes(setup).items():
        theirs = {f"{name} {_at(ms)}": partial(_pipe, setup, command, ms) for ms in _ROUND_TRIPS_MS}
        figures[name] = list(interleaved(1, dict(theirs)).values())
    for at, ms in list(enumerate(_ROUND_TRIPS_MS))[1:]:
        there = figures["keysweep"][at]
        _report_slowdown(f"keysweep {_at(ms)}", there, figures["keysweep"][0])
        if tuned := figures.get("tuned pipe"):
            report_speed("its speed against the tuned pipe there", there, tuned[at], 1)
    report_target("peak memory", f"{max(peaks):.0f} MB", "at most 100 MB", max(peaks) <= 100)
    if setup.charts:
        title = f"Time to delete half of {setup.keys:,} keys, by the round trip to the server"
        (setup.charts / "distance.svg").write_text(distance_chart(title, _ROUND_TRIPS_MS, figures))


def _pipe(setup: Setup, command: Callable[[int], str], round_trip_ms: int) -> Measurement:
    """Its time is worked out from how many keys it deletes in its first seconds."""
    with filled_server(setup) as server, port_at(server, round_trip_ms) as port:
        marks: list[tuple[float, int]] = []  # when more keys were seen to have gone, and how many

        def watch() -> None:
            shell = ["timeout", "60", "sh", "-c", command(port)]  # it passes a signal to them all
            with subprocess.Popen(shell, stdout=subprocess.DEVNULL) as pipe:
                marks.append((time.monotonic(), 0))
                while pipe.poll() is None and marks[-1][0] < marks[0][0] + _WATCHED_S:
                    time.sleep(0.05)
                    if (gone := setup.keys - server.call("DBSIZE")) > marks[-1][1]:
                        marks.append((time.monotonic(), gone))
                pipe.terminate()

        figures = measure_work([server], watch)
        return replace(
            figures, seconds=(marks[-1][0] - marks[0][0]) * setup.keys / 2 / marks[-1][1]
        )


def others(setup: Setup) -> None:
    """Other commands, on a quarter as many keys."""
    keys = setup.keys // 4

    def measure(words: str, round_trip_ms: int) -> Measurement:
        with (
            filled_server(setup, keys=keys, matching=1) as server,
            port_at(server, round_trip_ms) as port,
        ):
            return measure_work([server], lambda: run(f"{KEYSWEEP} {words} -p {port}"))

    commands = {"audit --full": "audit --full", "expire": "expire 'session:*' --ttl 1d --yes"}
    methods: dict[str, Callable[[], Measurement]] = {
        f"{name} {_at(ms)}": partial(measure, words, ms)
        for name, words in commands.items()
        for ms in (0, 5)
    }
    figures = interleaved(setup.runs, methods)
    for name in commands:
        _report_slowdown(
            f"{name} {_at(5)}", figures[f"{name} {_at(5)}"], figures[f"{name} {_at(0)}"]
        )


def jitter(setup: Setup) -> None:
    """An uneven network delivers batches in bunches, so keysweep must slow down."""
    smaller = replace(setup, keys=setup.keys // 4)
    methods: dict[str, Callable[[], Measurement]] = {
        f"30 ms, and up to {ms} ms more each way": partial(_delete, smaller, [], 30, ms)
        for ms in (0, 1, 5)
    }
    for name, figures in interleaved(setup.runs, methods).items():
        report_latency(name, figures)
