"""What `keysweep.app` adds to a write, and what an index saves when keys are deleted."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median

import redis

import keysweep
from bench.harness import Setup, expect_keys, filled_server, report_target
from bench.servers import cluster_node, form_cluster
from keysweep.app import Cache, Index, Store, Template
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import VALUE_BYTES

_VALUE = b"x" * VALUE_BYTES
_WRITES = 200  # in a turn: short, so that a slow moment hits all methods alike
_ROUNDS_PER_RUN = 10
_INDEXED_KEYS = 10_000
_BARE = "bare SET"

_INDEX = Index("shop:orders")
_PLAIN = Template("shop:user:{user:int}:cart", ttl=3600)
_COUNTER = Template("shop:user:{user:int}:hits", ttl=3600)
_INDEXED = Template("shop:order:{order:int}", ttl=3600, index=_INDEX)
_BRIEF = Template("shop:offer:{offer:int}", ttl=0.05, index=Index("shop:offers"))
_CACHE = Cache("cache", "product:{product:int}", ttl=3600)

_Write = Callable[[int], object]


def helpers(setup: Setup) -> None:
    print("| write | where | time | against a bare SET |\n|---|---|---|---|")
    with Throwaway(setup.program) as server, redis.Redis("127.0.0.1", server.port) as client:
        store = Store(client)
        entries = [store.lookup(_CACHE, product=n) for n in range(_WRITES)]
        unindexed: dict[str, _Write] = {
            "set": lambda n: store.set(_PLAIN, _VALUE, user=n),
            "increment": lambda n: store.increment(_COUNTER, user=n),
            "cache fill": lambda n: store.fill(entries[n % _WRITES], _VALUE),
        }
        alone = _ratios(setup, "one server", client, unindexed | _indexed_writes(store))
    with ExitStack() as stack:
        nodes = [cluster_node(stack, setup.program) for _ in range(3)]
        form_cluster(nodes)
        cluster = stack.enter_context(redis.RedisCluster("127.0.0.1", nodes[0].port))
        spread = _ratios(setup, "a cluster", cluster, _indexed_writes(Store(cluster)))
    print()
    for where, ratios in (("one server", alone), ("a cluster", spread)):
        for name, ratio in ratios.items():
            most = 1.5 if name in unindexed else 2.5
            report_target(f"{name}, on {where}", f"{ratio:.2f}x", f"at most {most}x", ratio <= most)
    _deleting(setup)


def _indexed_writes(store: Store) -> dict[str, _Write]:
    return {
        "indexed set": lambda n: store.set(_INDEXED, _VALUE, order=n),
        "indexed set that also prunes one entry": lambda n: store.set(_BRIEF, _VALUE, offer=n),
    }


def _ratios(
    setup: Setup, where: str, client: redis.Redis | redis.RedisCluster, writes: dict[str, _Write]
) -> dict[str, float]:
    writes = {_BARE: lambda n: client.set(f"shop:user:{n}:bare", _VALUE), **writes}
    seconds: dict[str, list[float]] = {name: [] for name in writes}
    for turn in range(setup.runs * _ROUNDS_PER_RUN):
        for name, write in writes.items():
            start = time.perf_counter()
            for n in range(turn * _WRITES, (turn + 1) * _WRITES):
                write(n)
            seconds[name].append((time.perf_counter() - start) / _WRITES)
    ratios = {}
    for name, each in seconds.items():
        ratios[name] = median(ours / bare for ours, bare in zip(each, seconds[_BARE], strict=True))
        print(f"| {name} | {where} | {median(each) * 1e6:.0f} µs | {ratios[name]:.2f}x |")
    del ratios[_BARE]
    return ratios


def _deleting(setup: Setup) -> None:
    few = max(1, setup.keys // 40)
    with filled_server(setup, keys=few) as small, filled_server(setup) as large:
        runs = [(_delete(small, few), _delete(large, setup.keys)) for _ in range(setup.runs)]
    small_s, large_s = map(median, zip(*runs, strict=True))
    report_target(
        f"Deleting {_INDEXED_KEYS:,} indexed keys among {setup.keys:,} others ({large_s:.2f} s), "
        f"against among {few:,} ({small_s:.2f} s)",
        f"{large_s / small_s:.2f}x",
        "at most 1.5x",
        large_s / small_s <= 1.5,
    )


def _delete(server: Throwaway, others: int) -> float:
    with redis.Redis("127.0.0.1", server.port) as client:
        store = Store(client)
        for n in range(_INDEXED_KEYS):
            store.set(_INDEXED, _VALUE, order=n)
    delete = keysweep.delete  # imported on first use, which is not to be timed
    start = time.perf_counter()
    delete(server.url, _INDEX.selection())
    seconds = time.perf_counter() - start
    expect_keys([server], others)
    return seconds
