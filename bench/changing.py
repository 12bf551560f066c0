"""TTLs, renames, backups and members, on a quarter as many keys as the delete benchmarks."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import random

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
from bench.servers import until
from keysweep.client.throwaway import Throwaway

_BIG_STRING_BYTES = 8 << 20
_BIG_ELEMENTS = 200_000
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


def rename(setup: Setup) -> None:
    keys = setup.keys // 4

    def measure(command: Callable[[Throwaway], str]) -> Measurement:
        with filled_server(setup, keys=keys, matching=1) as server:
            figures = measure_work([server], lambda: run(command(server)))
            if server.call("KEYS", "session:*"):
                raise SystemExit("the method left keys under their old names")
            expect_keys([server], keys)
            return figures

    def renaming(to: str) -> Callable[[], Measurement]:
        command = f"{KEYSWEEP} rename --from session: --to '{to}' --yes -u"
        return partial(measure, lambda server: f"{command} {server.url}")

    ours, _, theirs = interleaved(
        setup.runs,
        {
            "keysweep rename": renaming("login:"),
            "keysweep rename, stripping the prefix, which scans twice": renaming(""),
            "paced loop with RENAMENX": partial(
                measure, lambda s: f"{sys.executable} -m bench.paced_loop {s.port} rename"
            ),
        },
    ).values()
    report_speed("speed against the loop", ours, theirs, 3)
    report_latency("rename", ours)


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
        most = 2.5 if name == "restore" else 4
        measure = f"time of {name} against delete"
        report_target(measure, f"{ratio:.1f}x", f"at most {most}x", ratio <= most)
        report_latency(name, each)


def _fill_big(server: Throwaway) -> None:
    server.call("SET", "session:string", os.urandom(_BIG_STRING_BYTES))
    for first in range(0, _BIG_ELEMENTS, 1000):
        names = [f"element:{n}" for n in range(first, first + 1000)]
        server.call("RPUSH", "session:list", *names)
        server.call("SADD", "session:set", *names)
        server.call("HSET", "session:hash", *(each for name in names for each in (name, "x" * 32)))
        server.call("ZADD", "session:zset", *(e for name in names for e in (f"{random()}", name)))


def _big_values(server: Throwaway) -> list[object]:
    pairs = server.call("HGETALL", "session:hash")
    return [
        server.call("GET", "session:string"),
        server.call("LRANGE", "session:list", 0, -1),
        set(server.call("SMEMBERS", "session:set")),
        dict(zip(pairs[::2], pairs[1::2], strict=True)),
        server.call("ZRANGE", "session:zset", 0, -1, "WITHSCORES"),
    ]


def big(setup: Setup) -> None:
    """An 8 MB string, and a list, set, hash and sorted set of 200,000 elements each."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        file, saved = Path(folder, "backup"), list[object]()

        def delete() -> Measurement:
            with Throwaway(setup.program) as server:
                _fill_big(server)
                saved[:] = _big_values(server)
                command = delete_command(server, f"--backup {file}")
                figures = measure_work([server], lambda: run(command))
                expect_keys([server], 0)
                return figures

        def restore() -> Measurement:
            with Throwaway(setup.program) as server:
                command = f"{KEYSWEEP} restore {file} -u {server.url} --yes"
                figures = measure_work([server], lambda: run(command))
                expect_keys([server], len(saved))
                if _big_values(server) != saved:
                    raise SystemExit("a value has not come back as it was")
            file.unlink()
            return figures

        methods = {"delete --backup of big values": delete, "restore of big values": restore}
        figures = interleaved(setup.runs, methods)
    for name, each in figures.items():
        worst = each.worst_ms
        report_target(f"{name}, worst wait", f"{worst:.1f} ms", "under 10 ms", worst < 10)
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
