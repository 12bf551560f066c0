"""Work inside keys. At the default size a big key has 5,000,000 entries. Each method runs once."""

import sys
import time
from collections.abc import Callable
from functools import partial

from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    interleaved,
    measure_work,
    peak_mb,
    report_latency,
    report_speed,
    report_target,
    run,
)
from keysweep.client.throwaway import Throwaway

_AT_ONCE = 100_000
_SMALL_SET = 10
# The first ARGV[3] entries are from long before the time ARGV[4], and the rest just after it.
_TIME = "(ARGV[4] + i - (i < tonumber(ARGV[3]) and 1e10 or 0))"
_ADD = {
    "zset": f"redis.call('ZADD', 'big', {_TIME}, 'member:' .. i)",
    "stream": f"redis.call('XADD', 'big', string.format('%d-0', {_TIME}), 'id', i)",
    # ARGV[3] is the size of a set. Three members in five have their key.
    "set": """redis.call('SADD', 'tag:' .. math.floor(i / ARGV[3]), 'id' .. i)
        if i % 5 < 3 then redis.call('SET', 'job:id' .. i, 1) end""",
}


def _fill(server: Throwaway, type: str, count: int, *settings: int) -> None:
    script = f"for i = tonumber(ARGV[1]), ARGV[2] - 1 do {_ADD[type]} end"
    for first in range(0, count, _AT_ONCE):
        server.call("EVAL", script, 0, first, min(first + _AT_ONCE, count), *settings)


def _keysweep(server: Throwaway, words: str) -> None:
    print(f"  peak memory: {peak_mb(f'{KEYSWEEP} {words} -u {server.url} --yes'):.0f} MB")


def trim(setup: Setup) -> None:
    size, now_ms = setup.keys * 5 // 4, int(time.time() * 1000)
    old = size * 9 // 10

    def measure(type: str, work: Callable[[Throwaway], object]) -> Measurement:
        with Throwaway(setup.program) as server:
            _fill(server, type, size, old, now_ms)
            figures = measure_work([server], partial(work, server))
            if server.call("ZCARD" if type == "zset" else "XLEN", "big") != size - old:
                raise SystemExit("the wrong number of entries is left")
            return figures

    ours = partial(_keysweep, words="trim big --older-than 1d --score-unit ms")
    of_set, blocking, of_stream = interleaved(
        1,
        {
            "keysweep trim, sorted set": partial(measure, "zset", ours),
            "one ZREMRANGEBYSCORE": partial(
                measure, "zset", lambda s: s.call("ZREMRANGEBYSCORE", "big", 0, now_ms - 1)
            ),
            "keysweep trim, stream": partial(measure, "stream", ours),
        },
    ).values()
    ratio = of_set.seconds / blocking.seconds
    report_target("sorted set, time against one command", f"{ratio:.1f}x", "at most 4x", ratio <= 4)
    for name, figures in (("sorted set", of_set), ("stream", of_stream)):
        worst = figures.worst_ms
        report_target(f"{name}, worst wait", f"{worst:.1f} ms", "under 10 ms", worst < 10)
        report_latency(name, figures)


def _prune(setup: Setup, sets: int, size: int, at_least: float) -> None:
    def measure(work: Callable[[Throwaway], object]) -> Measurement:
        with Throwaway(setup.program) as server:
            _fill(server, "set", sets * size, size)
            figures = measure_work([server], partial(work, server))
            if {server.call("SCARD", f"tag:{n}") for n in (0, sets - 1)} != {size * 3 // 5}:
                raise SystemExit("the wrong number of members is left")
            return figures

    which = "--keys 'tag:*'" if sets > 1 else "tag:0"
    words = f"members {which} --dangling 'job:{{}}' --delete"
    ours, theirs = interleaved(
        1,
        {
            "keysweep members --dangling": partial(measure, partial(_keysweep, words=words)),
            "redis-py loop": partial(
                measure, lambda s: run(f"{sys.executable} -m bench.prune_loop {s.port}")
            ),
        },
    ).values()
    report_speed("speed against the loop", ours, theirs, at_least)
    report_latency("members --dangling", ours)


def prune_many(setup: Setup) -> None:
    _prune(setup, setup.keys // 40, _SMALL_SET, 5)


def prune_big(setup: Setup) -> None:
    _prune(setup, 1, setup.keys // 4 * 5, 3)
