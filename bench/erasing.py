"""Selecting and deleting by a long list of ids."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.harness import (
    KEYSWEEP,
    Measurement,
    Setup,
    expect_keys,
    interleaved,
    measure_work,
    peak_mb,
    report_latency,
    report_target,
    run,
)
from keysweep.client.throwaway import Throwaway

_KEYS = ("user:%d:profile", "user:%d:orders", "cart:%d", "session:%d:web")  # of each customer
_PATTERNS = "--id-pattern 'user:{}:*' --id-pattern 'cart:{}' --id-pattern 'session:{}:*'"
_CUSTOMERS_PER_CALL = 2000


def ids(setup: Setup) -> None:
    """One customer in ten is listed: 100,000 ids among 4,000,000 keys."""
    customers = setup.keys // len(_KEYS)
    listed = range(0, customers, 10)
    with Throwaway(setup.program) as server, tempfile.TemporaryDirectory() as folder:
        for first in range(0, customers, _CUSTOMERS_PER_CALL):
            some = range(first, min(customers, first + _CUSTOMERS_PER_CALL))
            server.call("MSET", *(each for id in some for key in _KEYS for each in (key % id, "x")))

        def by_id(ids: range) -> str:
            path = Path(folder, f"{len(ids)}.csv")
            path.write_text("".join(f"{id}\n" for id in ("id", *ids)))
            return f"--keys-from {path} --column id {_PATTERNS} -u {server.url}"

        def scan(selection: str, expected: int) -> None:
            if int(run(f"{KEYSWEEP} scan --count {selection}")) != expected * len(_KEYS):
                raise SystemExit("the scan has miscounted")

        many = by_id(listed)
        works: dict[str, Callable[[], object]] = {
            "plain scan": partial(scan, f"-u {server.url}", customers),
            "scan for 10 ids": partial(scan, by_id(listed[:10]), len(listed[:10])),
            f"scan for {len(listed):,} ids": partial(scan, many, len(listed)),
        }
        methods: dict[str, Callable[[], Measurement]] = {
            name: partial(measure_work, [server], work) for name, work in works.items()
        }
        plain, _, ours = interleaved(setup.runs, methods).values()
        print(f"- peak memory: {peak_mb(f'{KEYSWEEP} scan --count {many}'):.0f} MB")
        erasure = measure_work([server], lambda: run(f"{KEYSWEEP} delete --yes {many}"))
        expect_keys([server], (customers - len(listed)) * len(_KEYS))
    ratio = ours.seconds / plain.seconds
    report_target("time against a plain scan", f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5)
    report_latency("scan", ours)
    report_latency(f"delete, in {erasure.seconds:.1f} s", erasure)
