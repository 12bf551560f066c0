"""The audit: its speed, the accuracy of its sample, and its memory. And `enforce`."""

import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    filled_server,
    interleaved,
    measure_work,
    peak_mb,
    report_latency,
    report_speed,
    report_target,
    run,
)
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import VALUE_BYTES, fill, set_expiry_times

_SHARES = {"session:": 0.5, "shop:user:": 0.25, "cache:v2:page:": 0.15, "job:": 0.05, "rl:": 0.05}
_SYLLABLES = [a + b for a in "bcdfghklmnprstvz" for b in "aeiou"]


def audit(setup: Setup) -> None:
    keys = setup.keys // 4
    with filled_server(setup, keys=keys) as server:
        works: dict[str, Callable[[], object]] = {
            "audit --full": partial(_full, server, keys),
            "redis-cli --memkeys": lambda: run(f"{setup.tool('cli')} -p {server.port} --memkeys"),
        }
        methods = {name: partial(measure_work, [server], work) for name, work in works.items()}
        ours, theirs = interleaved(setup.runs, dict(methods)).values()
    report_speed("speed against --memkeys", ours, theirs, 5)
    report_latency("audit --full", ours)


def _full(server: Throwaway, keys: int) -> None:
    report = json.loads(run(f"{KEYSWEEP} audit --full --json -u {server.url}"))
    if report["tree"]["keys"] != keys:
        raise SystemExit("the audit has miscounted")


def enforce(setup: Setup) -> None:
    """Ten rules, of every kind. Before each run, one key in a thousand breaks one."""
    each, timed = setup.keys // 12, [f"app{number}:" for number in range(6)]
    month_ago_ms = int(time.time() - 30 * 86_400) * 1000
    rules = {f"{prefix}*": 'max_ttl = "1d"' for prefix in timed} | {
        "tmp:*": "delete = true",
        "events:*": 'max_age = "7d"',
        "recent:*": 'max_length = 100\nkeep = "head"',
        "index:*": 'dangling = "app0:{}"',
    }
    with Throwaway(setup.program) as server, tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "policy.toml")
        tables = (f'[[rule]]\nmatch = "{match}"\n{rule}\n' for match, rule in rules.items())
        policy.write_text("version = 1\n" + "".join(tables))
        for prefix in timed:
            fill(server, prefix, each)
            set_expiry_times(server, prefix, each, 3600, 3600)

        def measure(command: str, code: int) -> Measurement:
            for prefix in (*timed, "tmp:"):
                fill(server, prefix, each // 1200 + 1)
            for number in range(100):
                server.call("DEL", f"events:{number}")
                server.call("XADD", f"events:{number}", f"{month_ago_ms}-1", "field", "value")
                server.call("LPUSH", f"recent:{number}", *range(101))
                server.call("SADD", f"index:{number}", each + number, *range(20))
            line = f"{KEYSWEEP} {command} --policy {policy} -u {server.url}"
            return measure_work([server], partial(run, line, codes=[code]))

        methods: dict[str, Callable[[], Measurement]] = {
            "check": partial(measure, "check", 4),
            "enforce, ten rules": partial(measure, "enforce --yes", 0),
        }
        checking, ours = interleaved(setup.runs, methods).values()
        run(f"{KEYSWEEP} check --policy {policy} -u {server.url}")
    ratio = ours.seconds / checking.seconds
    report_target("time against check", f"{ratio:.2f}x", "at most 1.3x", ratio <= 1.3)
    report_latency("enforce", ours)


def sample(setup: Setup) -> None:
    errors: list[float] = []

    def sampled() -> None:
        counts = _counts(json.loads(run(f"{KEYSWEEP} audit --json -u {server.url}"))["tree"])
        for prefix, share in _SHARES.items():
            errors.append(abs(counts.get(f"{prefix}<int>", 0) / int(setup.keys * share) - 1))

    with Throwaway(setup.program) as server:
        for prefix, share in _SHARES.items():
            fill(server, prefix, int(setup.keys * share))
        method: Callable[[], Measurement] = partial(measure_work, [server], sampled)
        (figures,) = interleaved(setup.runs, {"audit": method}).values()
    report_target("time", f"{figures.seconds:.1f} s", "at most 10 s", figures.seconds <= 10)
    report_target(
        "worst error of a shape's count", f"{max(errors):.1%}", "at most 10%", max(errors) <= 0.1
    )
    report_latency("audit", figures)


def _counts(node: dict[str, Any]) -> dict[str, int]:
    counts = {node["shape"]: node["keys"]}
    for child in node["children"]:
        counts |= _counts(child)
    return counts


def shapeless(setup: Setup) -> None:
    """Keys of one to six made-up words, which no rule can tell from a schema."""
    keys, rng = setup.keys // 4, random.Random(0)

    def name() -> str:
        lengths = rng.choices((2, 3, 4, 5), k=rng.randint(1, 6))
        return ":".join(["".join(rng.choices(_SYLLABLES, k=length)) for length in lengths])

    with filled_server(setup, keys=keys) as ordinary, Throwaway(setup.program) as words:
        while (missing := keys - words.call("DBSIZE")) > 0:
            pairs = ((name(), "x" * VALUE_BYTES) for _ in range(min(missing, 20_000)))
            words.call("MSET", *chain.from_iterable(pairs))
        methods: dict[str, Callable[[], Measurement]] = {
            f"audit --full, {label}": partial(measure_work, [server], partial(_full, server, keys))
            for label, server in (("ordinary keys", ordinary), ("made-up words", words))
        }
        usual, odd = interleaved(setup.runs, methods).values()
        ratio = odd.seconds / usual.seconds
        report_target("time against ordinary keys", f"{ratio:.2f}x", "at most 2x", ratio <= 2)
        report_latency("made-up words", odd)
        for command in ("audit", "audit --full"):
            peak = peak_mb(f"{KEYSWEEP} {command} -u {words.url}")
            report_target(
                f"peak memory of {command}", f"{peak:.0f} MB", "at most 100 MB", peak <= 100
            )
