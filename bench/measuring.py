"""Running one method against fresh servers, and what is noted about it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import median

from keysweep.lab.bystander import Bystander
from keysweep.lab.throwaway import Throwaway
from keysweep.lab.workload import fill

KEYSWEEP = str(Path(sys.executable).with_name("keysweep"))
_IDLE_S = 2.0


@dataclass(frozen=True)
class Setup:
    program: str
    keys: int
    runs: int

    def tool(self, name: str) -> str:
        """redis-cli or redis-benchmark, from beside the server."""
        server = Path(self.program)
        return str(server.with_name(server.name.replace("server", name)))


@dataclass(frozen=True)
class Figures:
    seconds: float
    p99_ms: float
    worst_ms: float
    idle_p99_ms: float
    peak_mb: float
    server_s: float  # in SCAN and UNLINK, by the servers' own count

    @property
    def added_ms(self) -> float:
        return self.p99_ms - self.idle_p99_ms


def medians(runs: Sequence[Figures]) -> Figures:
    return Figures(*(median(getattr(run, f.name) for run in runs) for f in fields(Figures)))


def interleaved(runs: int, methods: dict[str, Callable[[], Figures]]) -> dict[str, Figures]:
    """Each method in turn, several times over, so that a slow minute hits all of them alike."""
    seen: dict[str, list[Figures]] = {name: [] for name in methods}
    for _ in range(runs):
        for name, method in methods.items():
            seen[name].append(method())
            print(f"  {name}: {seen[name][-1].seconds:.1f} s", file=sys.stderr)
    figures = {name: medians(each) for name, each in seen.items()}
    print("| method | time | bystander p99 | idle p99 | worst |\n|---|---|---|---|---|")
    for name, f in figures.items():
        waits = f"{f.p99_ms:,.2f} ms | {f.idle_p99_ms:.2f} ms | {f.worst_ms:,.1f} ms"
        print(f"| {name} | {f.seconds:.1f} s | {waits} |")
    print()
    return figures


def verdict(measure: str, value: str, target: str, is_met: bool) -> None:
    print(f"- {measure}: **{value}** (target: {target}{'' if is_met else '; MISSED'})", flush=True)


@contextmanager
def loaded(setup: Setup, *, keys: int | None = None, matching: float = 0.5) -> Iterator[Throwaway]:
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


def run(command: str, *, codes: Sequence[int] = (0,)) -> float:
    """Run a shell command, and return the peak memory of its largest process in MB."""
    with tempfile.TemporaryDirectory() as state, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command,
            shell=True,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env={"KEYSWEEP_STATE_DIR": state, **os.environ},
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in codes:
            errors.seek(0)
            raise SystemExit(f"{command} exited with {process.returncode}: {errors.read()!r}")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def watched(
    servers: Sequence[Throwaway], work: Callable[[], float], *, key: str = "bystander"
) -> Figures:
    """Do the work while a bystander uses the first server."""
    with ExitStack() as stack:
        bystander = stack.enter_context(Bystander(servers[0].port, key))
        time.sleep(_IDLE_S)
        spent_s = sum(command_seconds(server, "scan", "unlink") for server in servers)
        start = time.monotonic()
        peak_mb = work()
        end = time.monotonic()
    during = bystander.waits.between(start, end)
    return Figures(
        seconds=end - start,
        p99_ms=during.percentile(99) * 1000,
        worst_ms=during.percentile(100) * 1000,
        idle_p99_ms=bystander.waits.between(0, start).percentile(99) * 1000,
        peak_mb=peak_mb,
        server_s=sum(command_seconds(server, "scan", "unlink") for server in servers) - spent_s,
    )
