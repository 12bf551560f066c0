"""Throwaway replicas and clusters, as the benchmarks and the tests need them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

from keysweep.client.throwaway import Throwaway, free_port
from keysweep.errors import FailedError
from keysweep.keys.slots import SLOT_COUNT, slot_of
from keysweep.lab.workload import VALUE_BYTES

T = TypeVar("T")

FAST_SYNC = ("repl-diskless-sync yes", "repl-diskless-sync-delay 0")
_BUS_OFFSET = 10_000


def until(condition: Callable[[], T | None], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} stayed false for {seconds} s")
        time.sleep(0.02)
    return value


def is_in_sync(primary: Throwaway, replica: Throwaway) -> bool:
    written = primary.info("replication")
    applied = replica.info("replication")
    return (
        applied.get("master_link_status") == "up"
        and applied["master_replid"] == written["master_replid"]
        and int(applied["slave_repl_offset"]) >= int(written["master_repl_offset"])
        and primary.info("persistence")["rdb_bgsave_in_progress"] == "0"
    )


@contextmanager
def replica_of(primary: Throwaway, *settings: str) -> Iterator[Throwaway]:
    follow = f"replicaof 127.0.0.1 {primary.port}"
    with Throwaway(primary.program, follow, *FAST_SYNC, *settings) as replica:
        until(lambda: is_in_sync(primary, replica))
        yield replica


def cluster_node(
    stack: ExitStack, program: str, *settings: str, kind: type[Throwaway] = Throwaway
) -> Throwaway:
    """Its bus listens on a second port, which must exist and be free too."""
    always = ("cluster-enabled yes", *FAST_SYNC)
    for _ in range(20):
        port = free_port() - _BUS_OFFSET
        try:
            return stack.enter_context(kind(program, *always, *settings, port=port))
        except FailedError as error:
            failure = error
    raise failure


def form_cluster(
    primaries: Sequence[Throwaway], replicas: Sequence[Throwaway] = (), ports: Sequence[int] = ()
) -> None:
    """`ports` are those that the nodes announce, where that is not their plain one."""
    everyone = [*primaries, *replicas]
    ports = ports or [node.port for node in everyone]
    for at, node in enumerate(primaries):
        first, end = (SLOT_COUNT * n // len(primaries) for n in (at, at + 1))
        node.call("CLUSTER", "ADDSLOTS", *range(first, end))
    for epoch, node in enumerate(everyone, 1):
        node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
    for at, node in enumerate(everyone):
        for port in ports[:at]:
            node.call("CLUSTER", "MEET", "127.0.0.1", port)
    until(lambda: all(_sees_all(node, len(everyone)) for node in everyone))
    pairs = list(zip(primaries, replicas, strict=False))
    for primary, replica in pairs:
        replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
    until(lambda: all(is_in_sync(*pair) for pair in pairs))
    until(lambda: all(_sees_all(node, len(everyone), len(replicas)) for node in everyone))


def _sees_all(node: Throwaway, nodes: int, replicas: int = 0) -> bool:
    view = node.call("CLUSTER", "NODES")
    return (
        view.count(b"\n") == nodes
        and view.count(b"slave") == replicas
        and b"handshake" not in view
        and b"cluster_state:ok" in node.call("CLUSTER", "INFO")
    )


def fill_cluster(primaries: Sequence[Throwaway], names: Iterable[bytes]) -> None:
    by_slot: dict[int, list[bytes]] = defaultdict(list)
    for name in names:
        by_slot[slot_of(name)] += (name, b"x" * VALUE_BYTES)
    for first, last, owner, *_ in primaries[0].call("CLUSTER", "SLOTS"):
        with closing(next(p for p in primaries if p.port == owner[1]).connect()) as link:
            slots = [slot for slot in range(first, last + 1) if slot in by_slot]
            if set(link.ask(*((b"MSET", *by_slot[slot]) for slot in slots))) - {b"OK"}:
                raise RuntimeError("the cluster refused some keys")
