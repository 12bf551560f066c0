"""What all suites share: fresh servers, timed commands, and the printed results."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import median

from keysweep.client.throwaway import Throwaway
from keysweep.lab.latency_probe import probe_latency
from keysweep.lab.workload import fill

KEYSWEEP = str(Path(sys.executable).with_name("keysweep"))
_IDLE_S = 2.0
_MOST_STOLEN = 0.05  # of a run's time


@dataclass(frozen=True)
class Setup:
    program: str
    keys: int
    runs: int
    charts: Path | None = None  # the folder in which suites draw their figures
    against: str | None = None  # a git revision that the speed suite also runs
    only_keysweep: bool = False  # the speed and far suites leave out the other methods

    def tool(self, name: str) -> str:
        """redis-cli or redis-benchmark, from beside the server."""
        server = Path(self.program)
        return str(server.with_name(server.name.replace("server", name)))


@dataclass(frozen=True)
class Measurement:
    seconds: float
    p99_ms: float
    worst_ms: float
    idle_p99_ms: float
    idle_worst_ms: float
    server_s: float  # in SCAN and UNLINK, by the servers' own count
    cpu_s: float  # of the method's own processes
    stolen_s: float  # CPU time that the machine's host has taken away meanwhile

    @property
    def added_ms(self) -> float:
        return self.p99_ms - self.idle_p99_ms


def medians(runs: Sequence[Measurement]) -> Measurement:
    return Measurement(*(median(getattr(run, f.name) for run in runs) for f in fields(Measurement)))


def interleaved(runs: int, methods: dict[str, Callable[[], Measurement]]) -> dict[str, Measurement]:
    """Each method in turn, several times over, so that a slow minute hits all of them alike."""
    seen: dict[str, list[Measurement]] = {name: [] for name in methods}
    for _ in range(runs):
        for name, method in methods.items():
            last = method()
            if last.stolen_s > _MOST_STOLEN * last.seconds:
                print(f"  {name}: again, since {last.stolen_s:.1f} s were stolen", file=sys.stderr)
                last = method()
            seen[name].append(last)
            waits = f"p99 {last.p99_ms:.2f} ms, worst {last.worst_ms:.1f} ms"
            print(f"  {name}: {last.seconds:.1f} s, {waits}", file=sys.stderr)
    figures = {name: medians(each) for name, each in seen.items()}
    print_table(figures)
    return figures


def print_table(figures: dict[str, Measurement]) -> None:
    print("| method | time | its CPU | other client's p99 | idle p99 | worst | steal time |")
    print("|---" * 7 + "|")
    for name, f in figures.items():
        waits = f"{f.p99_ms:,.2f} ms | {f.idle_p99_ms:.2f} ms | {f.worst_ms:,.1f} ms"
        print(f"| {name} | {f.seconds:.1f} s | {f.cpu_s:.1f} s | {waits} | {f.stolen_s:.2f} s |")
    print()


def report_target(measure: str, value: str, target: str, is_met: bool) -> None:
    print(f"- {measure}: **{value}** (target: {target}{'' if is_met else '; MISSED'})", flush=True)


def report_latency(measure: str, figures: Measurement) -> None:
    added = figures.added_ms
    report_target(f"{measure}, p99 above idle", f"{added:.2f} ms", "at most 1 ms", added <= 1)


def report_speed(measure: str, ours: Measurement, theirs: Measurement, at_least: float) -> None:
    ratio = theirs.seconds / ours.seconds
    report_target(measure, f"{ratio:.2f}x", f"at least {at_least:g}x", ratio >= at_least)


@contextmanager
def filled_server(
    setup: Setup, *, keys: int | None = None, matching: float = 0.5
) -> Iterator[Throwaway]:
    keys = keys or setup.keys
    with Throwaway(setup.program, "repl-diskless-sync-delay 0") as server:
        fill(server, "session:", int(keys * matching))
        fill(server, "user:", keys - int(keys * matching))
        yield server


def expect_keys(servers: Sequence[Throwaway], count: int) -> None:
    if (left := sum(server.call("DBSIZE") for server in servers)) != count:
        raise SystemExit(f"the method left {left:,} keys where {count:,} should be")


def command_seconds(server: Throwaway, *commands: str) -> float:
    """The server's time in these commands, or in all of them."""
    stats = server.info("commandstats")
    names = [f"cmdstat_{command}" for command in commands] or list(stats)
    return sum(int(stats.record(name).get("usec", 0)) for name in names) / 1e6


def run(command: str, *, codes: Sequence[int] = (0,)) -> str:
    """Run a shell command, and return what it printed."""
    with tempfile.TemporaryDirectory() as state:
        done = subprocess.run(
            command,
            shell=True,
            capture_output=True,
            text=True,
            env={"KEYSWEEP_STATE_DIR": state, **os.environ},
        )
    if done.returncode not in codes:
        raise SystemExit(f"{command} exited with {done.returncode}: {done.stderr}")
    return done.stdout


def peak_mb(command: str) -> float:
    """Started from a small process, since a child's peak starts at its parent's size."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(run(f"{sys.executable} -I -c '{script}' {command}"))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def delete_command(server: Throwaway, options: str = "", keysweep: str = KEYSWEEP) -> str:
    return f"{keysweep} delete 'session:*' -u {server.url} --yes {options}"


def measure_work(
    servers: Sequence[Throwaway],
    work: Callable[[], object],
    *,
    key: str = "probe",
    idle_s: float = _IDLE_S,
) -> Measurement:
    """Times the work, and another client's latency on the first server meanwhile."""
    with probe_latency(servers[0].port, key) as latencies:
        time.sleep(idle_s)
        spent_s = sum(command_seconds(server, "scan", "unlink") for server in servers)
        start, cpu_s, stolen_s = time.monotonic(), _children_cpu_s(), _stolen_s()
        work()
        end, cpu_s, stolen_s = time.monotonic(), _children_cpu_s() - cpu_s, _stolen_s() - stolen_s
    idle, during = latencies.between(0, start), latencies.between(start, end)
    return Measurement(
        seconds=end - start,
        p99_ms=during.percentile(99) * 1000,
        worst_ms=during.percentile(100) * 1000,
        idle_p99_ms=idle.percentile(99) * 1000,
        idle_worst_ms=idle.percentile(100) * 1000,
        server_s=sum(command_seconds(server, "scan", "unlink") for server in servers) - spent_s,
        cpu_s=cpu_s,
        stolen_s=stolen_s,
    )


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _stolen_s() -> float:
    """Only Linux tells."""
    if sys.platform != "linux":
        return 0.0
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
