"""The same work on one server and on many primaries, and how well the preview foresees its time."""

import json
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import keysweep
from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    expect_keys,
    measure_work,
    medians,
    print_table,
    report_latency,
    report_target,
    run,
)
from bench.servers import cluster_node, fill_cluster, form_cluster
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import fill

_PRIMARIES = 16
_PROBE_KEY = "{p68}"  # of the first node


@contextmanager
def _servers(setup: Setup, count: int) -> Iterator[list[Throwaway]]:
    with ExitStack() as stack:
        if count == 1:
            yield [stack.enter_context(Throwaway(setup.program))]
            return
        nodes = [cluster_node(stack, setup.program) for _ in range(count)]
        form_cluster(nodes)
        yield nodes


def _fill(nodes: list[Throwaway], keys: int) -> None:
    if len(nodes) == 1:
        fill(nodes[0], "session:", keys)
    else:
        fill_cluster(nodes, (b"session:%d" % number for number in range(keys)))


def wide(setup: Setup) -> None:
    """Each command finds the keys as the one before has left them."""
    keys = setup.keys // 10
    seen: dict[tuple[str, int], list[Measurement]] = defaultdict(list)
    for count in (1, _PRIMARIES) * setup.runs:
        with _servers(setup, count) as nodes, tempfile.TemporaryDirectory(dir=".") as folder:
            _fill(nodes, keys)
            for name, words, left in (
                ("audit --full", "audit --full", keys),
                ("delete --backup", f"delete 'session:*' --yes --backup {folder}/backup", 0),
                ("restore", f"restore {folder}/backup --yes", keys),
                ("expire", "expire 'session:*' --ttl 1d --yes", keys),
                ("delete", "delete 'session:*' --yes", 0),
            ):
                work = partial(run, f"{KEYSWEEP} {words} -u {nodes[0].url}")
                seen[name, count].append(measure_work(nodes, work, key=_PROBE_KEY, idle_s=1))
                expect_keys(nodes, left)
    figures = {place: medians(each) for place, each in sorted(seen.items())}
    print_table({f"{name} on {count}": each for (name, count), each in figures.items()})
    for name in sorted({name for name, _ in figures}):
        many = figures[name, _PRIMARIES]
        ratio = many.seconds / figures[name, 1].seconds
        measure = f"{name} on {_PRIMARIES} primaries"
        report_target(f"{measure}, against one server", f"{ratio:.2f}x", "at most 2x", ratio <= 2)
        report_latency(measure, many)


def hundred(setup: Setup) -> None:
    """It reads the process's figures from /proc, so it needs Linux."""
    for count in (25, 100):
        with _servers(setup, count) as nodes, tempfile.TemporaryDirectory() as state:
            _fill(nodes, setup.keys // 4)
            words = [KEYSWEEP, "delete", "session:*", "--yes", "--json", "-u", nodes[0].url]
            command = ["env", f"KEYSWEEP_STATE_DIR={state}", *words]
            threads = files = peak_mb = 0
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as it:
                folder = Path("/proc", str(it.pid))
                while it.poll() is None:
                    lines = (folder / "status").read_text().splitlines()
                    status = {name: values for name, *values in map(str.split, lines)}
                    if "VmHWM:" in status:  # until it has exited
                        threads = max(threads, int(status["Threads:"][0]))
                        files = max(files, int(status["FDSize:"][0]))
                        peak_mb = int(status["VmHWM:"][0]) // 1000
                    time.sleep(0.02)
                seconds = json.loads(it.communicate()[0])["seconds"]
            expect_keys(nodes, 0)
        figures = f"{seconds:.1f} s, {threads} threads, under {files} open files, {peak_mb} MB"
        report_target(f"delete on {count} primaries", figures, "under 100 MB", peak_mb < 100)


def expected(setup: Setup) -> None:
    """Through the library. The time counts from the preview to the result."""
    ratios: dict[str, list[float]] = defaultdict(list)

    def measure(name: str, call: Callable[..., keysweep.Result]) -> None:
        previews: list[tuple[float, float]] = []
        hooks = keysweep.Hooks(
            on_preview=lambda seen: previews.append((seen.expected_seconds or 0, time.monotonic()))
        )
        call(hooks=hooks).raise_for_status()
        expected_s, began_at = previews[0]
        ratios[name].append(expected_s / (time.monotonic() - began_at))

    for count in (1, _PRIMARIES) * setup.runs:
        with _servers(setup, count) as nodes, tempfile.TemporaryDirectory(dir=".") as folder:
            _fill(nodes, setup.keys // 7)
            url, file = nodes[0].url, Path(folder, "backup")
            for name, call in {
                "delete --backup": partial(keysweep.delete, url, "session:*", backup=file),
                "restore": partial(keysweep.restore, url, file),
                "expire": partial(keysweep.expire, url, "session:*", ttl=86_400),
                "delete": partial(keysweep.delete, url, "session:*"),
            }.items():
                measure(f"{name} on {count}", call)
    for name, each in ratios.items():
        ratio = median(each)
        is_met = 0.5 <= ratio <= 1.5
        report_target(f"{name}: expected against real", f"{ratio:.2f}x", "0.5x to 1.5x", is_met)
