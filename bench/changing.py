"""TTLs, backups and members, on a quarter as many keys as the delete benchmarks."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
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
from keysweep.lab.throwaway import Throwaway
from keysweep.lab.topologies import until

_FILL_HASH = """
for i = tonumber(ARGV[1]), tonumber(ARGV[2]) - 1 do
  redis.call('HSET', KEYS[1], (i % 2 == 0 and 'session:' or 'user:') .. i, string.rep('x', 64))
end
"""


def _expire_command(server: Throwaway, options: str) -> str:
    return f"{KEYSWEEP} expire 'session:*' -u {server.url} --yes {options}"


def expire(setup: Setup) -> None:
    keys = setup.keys // 4

    def measure(command: Callable[[Throwaway], str]) -> Measurement:
        with filled_server(setup, keys=keys, matching=1) as server:
            figures = measure_work([server], lambda: run(command(server)))
            if int(server.info("keyspace").record("db0")["expires"]) != keys:
                raise SystemExit("the method left keys without a TTL")
            return figures

    ours, theirs = interleaved(
        setup.runs,
        {
            "keysweep expire": partial(measure, lambda s: _expire_command(s, "--ttl 1d")),
            "paced loop with EXPIRE NX": partial(
                measure, lambda s: f"{sys.executable} -m bench.paced_loop {s.port} expire"
            ),
        },
    ).values()
    report_speed("speed against the loop", ours, theirs, 2)
    report_latency("expire", ours)


def backup(setup: Setup) -> None:
    keys = setup.keys // 4
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be memory, with free fsyncs
        file = Path(folder, "backup")

        def delete(options: str) -> Measurement:
            with filled_server(setup, keys=keys, matching=1) as server:
                figures = measure_work([server], lambda: run(delete_command(server, options)))
                expect_keys([server], 0)
                return figures

        def restore() -> Measurement:
            with Throwaway(setup.program) as server:
                command = f"{KEYSWEEP} restore {file} -u {server.url} --yes"
                figures = measure_work([server], lambda: run(command))
                expect_keys([server], keys)
            file.unlink()
            return figures

        methods: dict[str, Callable[[], Measurement]] = {
            "delete": partial(delete, ""),
            "delete --backup": partial(delete, f"--backup {file}"),
            "restore": restore,
        }
        figures = interleaved(setup.runs, methods)
    plain = figures.pop("delete")
    for name, each in figures.items():
        ratio = each.seconds / plain.seconds
        report_target(f"time of {name} against delete", f"{ratio:.1f}x", "at most 6x", ratio <= 6)
        report_latency(name, each)


def storm(setup: Setup) -> None:
    """The spread window is 1,000 s long for a million keys, so only its start is measured."""
    keys, watch_s = setup.keys // 4, 20

    def measure(spread: str) -> Measurement:
        with filled_server(setup, keys=keys, matching=1) as server:
            at = time.time() + 10 + keys / 50_000
            run(_expire_command(server, f"--at {at:.0f} --spread {spread}"))
            time.sleep(max(0.0, at - 3 - time.time()))  # idle latency is measured first

            def wait_out() -> None:
                until(lambda: server.call("DBSIZE") == 0 or time.time() > at + watch_s)

            figures = measure_work([server], wait_out)
            if server.call("DBSIZE") == keys:
                raise SystemExit("nothing expired")
            return figures

    spreads = {f"expiry after --spread {s}": partial(measure, s) for s in ("auto", "0")}
    report_latency("spread expiry", next(iter(interleaved(setup.runs, dict(spreads)).values())))


def members(setup: Setup) -> None:
    fields = setup.keys // 4

    def measure() -> Measurement:
        with Throwaway(setup.program) as server:
            for first in range(0, fields, 100_000):
                server.call("EVAL", _FILL_HASH, 1, "big", first, min(first + 100_000, fields))
            command = f"{KEYSWEEP} members big 'session:*' --delete -u {server.url} --yes"
            figures = measure_work([server], lambda: run(command))
            if server.call("HLEN", "big") != fields // 2:
                raise SystemExit("the wrong number of fields is left")
            return figures

    (figures,) = interleaved(setup.runs, {"members --delete": measure}).values()
    report_latency("members --delete", figures)
