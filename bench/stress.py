"""Where pacing is hardest: tens of millions of keys, and values of every size."""

import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median

from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    delete_command,
    expect_keys,
    filled_server,
    interleaved,
    measure_work,
    peak_mb,
    report_latency,
    report_target,
    run,
)
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import VALUE_BYTES

_FILL_HASHES = """
local fields = {}
for i = 1, 500 do fields[2 * i - 1], fields[2 * i] = 'field' .. i, 'value' .. i end
for i = 1, ARGV[2] do redis.call('HSET', ARGV[1] .. i, unpack(fields)) end
"""
_FILL_SET = """
local members = {}
for i = 1, 1000000 do
  members[#members + 1] = 'member' .. i
  if #members == 1000 then redis.call('SADD', KEYS[1], unpack(members)); members = {} end
end
"""


def huge(setup: Setup) -> None:
    large = int(setup.keys * 7.5)
    peaks: list[float] = []

    def measure(keys: int) -> Measurement:
        with Throwaway(setup.program, "enable-debug-command local") as server:
            matching = int(keys * 0.95)
            for prefix, count in (("session", matching), ("user", keys - matching)):
                populate = f"DEBUG POPULATE {count} {prefix} {VALUE_BYTES}"  # quicker than a script
                run(f"{setup.tool('cli')} -p {server.port} {populate}")
            expect_keys([server], keys)
            command = delete_command(server)
            figures = measure_work([server], lambda: peaks.append(peak_mb(command)), idle_s=5)
            expect_keys([server], keys - matching)
            return figures

    sizes = {f"{keys:,} keys": partial(measure, keys) for keys in (large, large // 10)}
    ours, small = interleaved(setup.runs, dict(sizes)).values()
    report_latency("other client", ours)
    worse = ours.worst_ms - ours.idle_worst_ms
    report_target("worst wait above idle's worst", f"{worse:.1f} ms", "at most 10 ms", worse <= 10)
    ratio = ours.seconds / small.seconds / 10
    report_target(
        "time for each key, against a tenth", f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5
    )
    peak = median(peaks[::2])
    report_target("peak memory", f"{peak:.0f} MB", "under 100 MB", peak < 100)


def _add_large_values(server: Throwaway, keys: int) -> None:
    for prefix in ("session:", "user:"):
        server.call("EVAL", _FILL_HASHES, 0, f"{prefix}hash:", keys // 200)
        for number in range(keys // 2000):
            server.call("SET", f"{prefix}blob:{number}", b"x" * 1_000_000)
        for number in range(2):
            server.call("EVAL", _FILL_SET, 1, f"{prefix}set:{number}")


def mixed(setup: Setup) -> None:
    keys = setup.keys // 8

    def measure(work: Callable[[Throwaway], object]) -> Measurement:
        with filled_server(setup, keys=keys) as server:
            _add_large_values(server, keys)
            return measure_work([server], lambda: work(server))

    def delete(server: Throwaway) -> None:
        before = server.call("DBSIZE")
        run(delete_command(server))
        expect_keys([server], before // 2)

    def delete_with_backup(server: Throwaway) -> None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            before = server.call("DBSIZE")
            run(delete_command(server, f"--backup {folder}/backup"))
            expect_keys([server], before // 2)

    works: dict[str, Callable[[Throwaway], object]] = {
        "delete": delete,
        "delete --backup": delete_with_backup,
        "audit --full": lambda server: run(f"{KEYSWEEP} audit --full -u {server.url}"),
    }
    methods = {name: partial(measure, work) for name, work in works.items()}
    for name, figures in interleaved(setup.runs, dict(methods)).items():
        report_latency(name, figures)
