"""Deleting half the keys of one server."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

from bench.chart import speed_chart
from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    command_seconds,
    delete_command,
    expect_keys,
    filled_server,
    interleaved,
    measure_work,
    peak_mb,
    print_table,
    report_latency,
    report_speed,
    report_target,
    run,
)
from bench.revision import installed
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import set_expiry_times

_Command = Callable[[Throwaway], str]
_MODES = {"keysweep": "", "keysweep --max-load 100": "--max-load 100"}


def speed(setup: Setup) -> None:
    def measure(command: _Command) -> Measurement:
        with filled_server(setup) as server:
            figures = measure_work([server], lambda: run(command(server)))
            expect_keys([server], setup.keys - setup.keys // 2)
            return figures

    with ExitStack() as stack:
        old = stack.enter_context(installed(setup.against)) if setup.against else None
        commands: dict[str, _Command] = {}
        for name, options in _MODES.items():
            commands[name] = partial(delete_command, options=options)
            if old:
                at_revision = f"{name} at {setup.against}"
                commands[at_revision] = partial(delete_command, options=options, keysweep=old)
        if not setup.only_keysweep:
            commands |= _other_methods(setup)
        figures = interleaved(setup.runs, {n: partial(measure, c) for n, c in commands.items()})
    if setup.against:
        for name in _MODES:
            before = figures.pop(f"{name} at {setup.against}")
            report_speed(f"speed of {name} against {setup.against}", figures[name], before, 1)
    ours = figures["keysweep"]
    if not setup.only_keysweep:
        report_speed("speed against the one-liner", ours, figures["one-liner"], 3)
        report_speed("speed against the paced loop", ours, figures["paced loop"], 5)
    report_latency("other client", ours)
    share = ours.cpu_s / ours.server_s
    measure_name = f"keysweep's CPU against the server's {ours.server_s:.1f} s in SCAN and UNLINK"
    report_target(measure_name, f"{share:.2f}x", "at most 0.4x", share <= 0.4)
    _report_full_speed(figures["keysweep --max-load 100"], figures.get("tuned pipe"))
    if setup.charts:
        title = f"Deleting half of {setup.keys:,} keys: lower and further right is better"
        (setup.charts / "speed.svg").write_text(speed_chart(title, setup.keys // 2, figures))


def pipes(setup: Setup) -> dict[str, Callable[[int], str]]:
    """The usual shell recipes, for a port."""

    def pipe(port: int, scanning: str, keys: int) -> str:
        cli = f"{setup.tool('cli')} -p {port}"
        return f"{cli} --scan --pattern 'session:*' {scanning} | xargs -L {keys} {cli} UNLINK"

    commands: dict[str, Callable[[int], str]] = {"one-liner": lambda port: pipe(port, "", 500)}
    if "--count" in run(f"{setup.tool('cli')} --help 2>&1", codes=(0, 1)):  # from redis-cli 7.2
        commands["tuned pipe"] = lambda port: pipe(port, "--count 1000", 5000)
    return commands


def _other_methods(setup: Setup) -> dict[str, _Command]:
    def keys_and_del(port: int) -> str:
        cli = f"{setup.tool('cli')} -p {port}"
        return f"{cli} KEYS 'session:*' | xargs {cli} DEL"

    def on_server(command: Callable[[int], str]) -> _Command:
        return lambda server: command(server.port)

    commands = {
        "KEYS + DEL": keys_and_del,
        **pipes(setup),
        "paced loop": lambda port: f"{sys.executable} -m bench.paced_loop {port} unlink",
    }
    return {name: on_server(command) for name, command in commands.items()}


def _report_full_speed(ours: Measurement, pipe: Measurement | None) -> None:
    ratio = ours.seconds / ours.server_s
    measure = f"--max-load 100 against the server's own {ours.server_s:.1f} s in SCAN and UNLINK"
    report_target(measure, f"{ratio:.2f}x", "at most 1.3x", ratio <= 1.3)
    report_latency("--max-load 100", ours)
    if pipe:
        report_speed("its speed against the tuned pipe", ours, pipe, 1)
        share = ours.p99_ms / pipe.p99_ms
        report_target(
            "its p99 against the tuned pipe's", f"{share:.2f}x", "at most 0.2x", share <= 0.2
        )


def ttls(setup: Setup) -> None:
    """The matches are the only keys with a TTL, so the server's expiry cycle meets only them."""

    def measure() -> Measurement:
        with filled_server(setup) as server:
            set_expiry_times(server, "session:", setup.keys // 2, 3600, 3600)
            figures = measure_work([server], lambda: run(delete_command(server)))
            expect_keys([server], setup.keys - setup.keys // 2)
            return figures

    print_table(figures := interleaved(setup.runs, {"keysweep": measure}))
    report_latency("other client", figures["keysweep"])


def busy(setup: Setup) -> None:
    """Other clients saturate the server: how much do they lose, and does the delete advance?"""
    seconds = 10

    def cpu_s(server: Throwaway) -> float:
        cpu = server.info("cpu")
        return float(cpu["used_cpu_sys"]) + float(cpu["used_cpu_user"])

    def measure() -> tuple[float, float, float]:
        with filled_server(setup) as server:
            flags = ["-p", str(server.port), "-c", "20", "-P", "64", "-n", "2000000000", "-q"]
            load_command = ["-r", "1000000", "SET", "hot:__rand_int__", "x"]
            command = [setup.tool("benchmark"), *flags, *load_command]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as others:
                try:
                    time.sleep(3)
                    cpu_before, start = cpu_s(server), time.monotonic()
                    time.sleep(2)
                    load = (cpu_s(server) - cpu_before) / (time.monotonic() - start)
                    ours = ("scan", "unlink", "time", "info", "type", "memory|usage", "memory")
                    spent_before = command_seconds(server, *ours)
                    result = json.loads(
                        run(delete_command(server, f"--max-time {seconds}s --json"), codes=(0, 3))
                    )
                    share = (command_seconds(server, *ours) - spent_before) / result["seconds"]
                finally:
                    others.kill()
            return load, share, result["changed"] / result["seconds"]

    load, share, rate = map(median, zip(*(measure() for _ in range(setup.runs)), strict=True))
    report_target("the others' load before the delete", f"{load:.0%}", "over 90%", load > 0.9)
    report_target(
        "keysweep's share of the server's time", f"{share:.1%}", "at most 10%", share <= 0.1
    )
    report_target("keys deleted meanwhile", f"{rate:,.0f} a second", "still advances", rate > 0)


def memory(setup: Setup) -> None:
    peaks: dict[str, list[float]] = {"scan": [], "delete": []}
    for keys in (setup.keys // 10, setup.keys):
        with filled_server(setup, keys=keys) as server:
            peaks["scan"].append(peak_mb(f"{KEYSWEEP} scan 'session:*' -u {server.url}"))
            peaks["delete"].append(peak_mb(delete_command(server)))
    for name, (small, large) in peaks.items():
        report_target(
            f"peak memory of {name} at {setup.keys // 10:,} and {setup.keys:,} keys",
            f"{small:.0f} and {large:.0f} MB",
            "under 100 MB, and the same",
            large < 100 and large < 1.1 * small,
        )
