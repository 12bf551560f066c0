"""Deleting from a cluster, with the scan on a replica, and with a resume halfway."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import (
    Measurement,
    Setup,
    command_seconds,
    delete_command,
    expect_keys,
    filled_server,
    interleaved,
    measure_work,
    report_latency,
    report_speed,
    report_target,
    run,
)
from bench.servers import cluster_node, fill_cluster, form_cluster, replica_of, until
from keysweep.client.cursors import Cursors
from keysweep.client.throwaway import Throwaway


def cluster(setup: Setup) -> None:
    half = setup.keys // 2

    def one_liner(nodes: list[Throwaway]) -> str:
        return " && ".join(
            f"{cli} --scan --pattern 'session:*' | sed 's/^/UNLINK /' | {cli} --pipe"
            for cli in (f"{setup.tool('cli')} -p {node.port}" for node in nodes)
        )

    def measure(command: Callable[[list[Throwaway]], str]) -> Measurement:
        with ExitStack() as stack:
            nodes = [cluster_node(stack, setup.program) for _ in range(3)]
            form_cluster(nodes)
            for prefix in (b"session:%d", b"user:%d"):
                fill_cluster(nodes, (prefix % number for number in range(half)))
            figures = measure_work(
                nodes, lambda: run(command(nodes)), key="{b}"
            )  # of the first node
            expect_keys(nodes, half)
            return figures

    figures = interleaved(
        setup.runs,
        {
            "keysweep": partial(measure, lambda nodes: delete_command(nodes[0])),
            "one-liner on each primary": partial(measure, one_liner),
        },
    )
    ours, theirs = figures.values()
    report_speed("speed on three primaries", ours, theirs, 2)
    report_latency("other client", ours)


def replica(setup: Setup) -> None:
    def measure(where: str) -> float:
        with filled_server(setup, matching=0.01) as primary, replica_of(primary):
            before = command_seconds(primary)
            run(delete_command(primary, f"--scan-on {where}"))
            expect_keys([primary], setup.keys - setup.keys // 100)
            return command_seconds(primary) - before

    pairs = [(measure("primary"), measure("replica")) for _ in range(setup.runs)]
    without, with_it = map(median, zip(*pairs, strict=True))
    report_target(
        "the primary's time in commands with --scan-on replica",
        f"{with_it:.2f} s against {without:.2f} s, {with_it / without:.1%}",
        "at most 10%",
        with_it <= without / 10,
    )


def resume(setup: Setup) -> None:
    """After a `kill -9` halfway, the seconds of work that the next run has to repeat."""

    def measure() -> float:
        with filled_server(setup) as server, tempfile.TemporaryDirectory() as state:
            command = f"KEYSWEEP_STATE_DIR={state} exec {delete_command(server, '--resume')}"
            with subprocess.Popen(command, shell=True, stderr=subprocess.DEVNULL) as first:
                until(lambda: server.call("DBSIZE") < setup.keys)
                began_at = time.monotonic()
                until(lambda: server.call("DBSIZE") <= setup.keys * 3 // 4, 600)
                first.kill()
            seconds = time.monotonic() - began_at
            reached = (setup.keys - server.call("DBSIZE")) / (setup.keys // 2)
            (checkpoint,) = Path(state).glob("*.json")
            (progress,) = json.loads(checkpoint.read_text())["walks"].values()
            saved = Cursors(by_slot=False).fraction(int(progress["cursor"]))
            if not json.loads(run(command + " --json"))["resumed"]:
                raise SystemExit("the second run did not resume")
            expect_keys([server], setup.keys - setup.keys // 2)
            return float(seconds * (reached - saved) / reached)

    worst = max(measure() for _ in range(setup.runs))
    report_target(
        "work repeated after kill -9, at worst", f"{worst:.2f} s", "at most 2 s", worst <= 2
    )
