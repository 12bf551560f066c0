"""The audit: its speed, the accuracy of its sample, and its memory."""

import json
import random
import time
from collections.abc import Callable
from functools import partial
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
from keysweep.lab.throwaway import Throwaway
from keysweep.lab.workload import fill

_SHARES = {"session:": 0.5, "shop:user:": 0.25, "cache:v2:page:": 0.15, "job:": 0.05, "rl:": 0.05}
_SYLLABLES = [a + b for a in "bcdfghklmnprstvz" for b in "aeiou"]


def audit(setup: Setup) -> None:
    keys = setup.keys // 4
    with filled_server(setup, keys=keys) as server:

        def full() -> None:
            report = json.loads(run(f"{KEYSWEEP} audit --full --json -u {server.url}"))
            if report["tree"]["keys"] != keys:
                raise SystemExit("the audit has miscounted")

        works: dict[str, Callable[[], object]] = {
            "audit --full": full,
            "redis-cli --memkeys": lambda: run(f"{setup.tool('cli')} -p {server.port} --memkeys"),
        }
        methods = {name: partial(measure_work, [server], work) for name, work in works.items()}
        ours, theirs = interleaved(setup.runs, dict(methods)).values()
    report_speed("speed against --memkeys", ours, theirs, 3)
    report_latency("audit --full", ours)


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
    """Names of one to six made-up words, which no rule can tell from a schema. One run."""
    rng = random.Random(0)

    def name() -> str:
        lengths = rng.choices((2, 3, 4, 5), k=rng.randint(1, 6))
        return ":".join(["".join(rng.choices(_SYLLABLES, k=length)) for length in lengths])

    with Throwaway(setup.program) as server:
        while (missing := setup.keys - server.call("DBSIZE")) > 0:
            server.call("MSET", *(w for _ in range(min(missing, 20_000)) for w in (name(), "x")))
        for command in ("audit", "audit --full"):
            start = time.monotonic()
            peak = peak_mb(f"{KEYSWEEP} {command} -u {server.url}")
            measure = f"peak memory of {command}, which took {time.monotonic() - start:.0f} s"
            report_target(measure, f"{peak:.0f} MB", "under 200 MB", peak < 200)
