"""Deleting half the keys of one server."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from bench.chart import chart
from bench.measuring import (
    KEYSWEEP,
    Figures,
    Setup,
    command_seconds,
    expect_keys,
    interleaved,
    latency_verdict,
    loaded,
    peak_mb,
    run,
    speed_verdict,
    sweep_command,
    verdict,
    watched,
)
from keysweep.lab.throwaway import Throwaway


def speed(setup: Setup) -> None:
    def cli(server: Throwaway) -> str:
        return f"{setup.tool('cli')} -p {server.port}"

    def measure(command: Callable[[Throwaway], str]) -> Figures:
        with loaded(setup) as server:
            figures = watched([server], lambda: run(command(server)))
            expect_keys([server], setup.keys - setup.keys // 2)
            return figures

    scan = "--scan --pattern 'session:*'"
    commands: dict[str, Callable[[Throwaway], str]] = {
        "keysweep": sweep_command,
        "keysweep --max-load 100": partial(sweep_command, options="--max-load 100"),
        "KEYS + DEL": lambda s: f"{cli(s)} KEYS 'session:*' | xargs {cli(s)} DEL",
        "one-liner": lambda s: f"{cli(s)} {scan} | xargs -L 500 {cli(s)} UNLINK",
        "tuned pipe": lambda s: f"{cli(s)} {scan} --count 1000 | xargs -L 5000 {cli(s)} UNLINK",
        "paced loop": lambda s: f"{sys.executable} -m bench.paced_loop {s.port} unlink",
    }
    if "--count" not in run(f"{setup.tool('cli')} --help 2>&1", codes=(0, 1)):
        del commands["tuned pipe"]  # redis-cli learnt that option in 7.2
    figures = interleaved(setup.runs, {n: partial(measure, c) for n, c in commands.items()})
    ours = figures["keysweep"]
    speed_verdict("speed against the one-liner", ours, figures["one-liner"], 2.5)
    speed_verdict("speed against the paced loop", ours, figures["paced loop"], 5)
    latency_verdict("bystander", ours)
    _flat_out(figures["keysweep --max-load 100"], figures.get("tuned pipe"))
    if setup.chart:
        title = f"Deleting half of {setup.keys:,} keys: lower and further right is better"
        setup.chart.write_text(chart(title, setup.keys // 2, figures))


def _flat_out(ours: Figures, pipe: Figures | None) -> None:
    ratio = ours.seconds / ours.server_s
    measure = f"--max-load 100 against the floor, {ours.server_s:.1f} s in SCAN and UNLINK"
    verdict(measure, f"{ratio:.2f}x", "at most 1.4x", ratio <= 1.4)
    latency_verdict("--max-load 100", ours)
    if pipe:
        speed_verdict("its speed against the tuned pipe", ours, pipe, 1)
        share = ours.p99_ms / pipe.p99_ms
        verdict("its p99 against the tuned pipe's", f"{share:.2f}x", "at most 0.2x", share <= 0.2)


def busy(setup: Setup) -> None:
    """Other clients want all of the server: how much do they lose, and does the sweep move?"""
    seconds = 10

    def cpu_s(server: Throwaway) -> float:
        cpu = server.info("cpu")
        return float(cpu["used_cpu_sys"]) + float(cpu["used_cpu_user"])

    def measure() -> tuple[float, float, float]:
        with loaded(setup) as server:
            flags = ["-p", str(server.port), "-c", "20", "-P", "64", "-n", "2000000000", "-q"]
            command = [
                setup.tool("benchmark"),
                *flags,
                "-r",
                "1000000",
                "SET",
                "hot:__rand_int__",
                "x",
            ]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as others:
                try:
                    time.sleep(3)
                    cpu_before, start = cpu_s(server), time.monotonic()
                    time.sleep(2)
                    load = (cpu_s(server) - cpu_before) / (time.monotonic() - start)
                    ours = ("scan", "unlink", "time", "info", "type", "memory|usage", "memory")
                    spent_before = command_seconds(server, *ours)
                    result = json.loads(
                        run(sweep_command(server, f"--max-time {seconds}s --json"), codes=(0, 3))
                    )
                    share = (command_seconds(server, *ours) - spent_before) / result["seconds"]
                finally:
                    others.kill()
            return load, share, result["changed"] / result["seconds"]

    load, share, rate = map(median, zip(*(measure() for _ in range(setup.runs)), strict=True))
    verdict("the others' load before the sweep", f"{load:.0%}", "over 90%", load > 0.9)
    verdict("keysweep's share of the server's time", f"{share:.1%}", "at most 10%", share <= 0.1)
    verdict("keys deleted meanwhile", f"{rate:,.0f} a second", "still advances", rate > 0)


def memory(setup: Setup) -> None:
    peaks: dict[str, list[float]] = {"scan": [], "delete": []}
    for keys in (setup.keys // 10, setup.keys):
        with loaded(setup, keys=keys) as server:
            peaks["scan"].append(peak_mb(f"{KEYSWEEP} scan 'session:*' -u {server.url}"))
            peaks["delete"].append(peak_mb(sweep_command(server)))
    for name, (small, large) in peaks.items():
        verdict(
            f"peak memory of {name} at {setup.keys // 10:,} and {setup.keys:,} keys",
            f"{small:.0f} and {large:.0f} MB",
            "under 100 MB, and the same",
            large < 100 and large < 1.1 * small,
        )
