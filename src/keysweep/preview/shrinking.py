"""Whether a delete will make a server shrink a large hash table, and how long that stalls it.

A database has a table of its keys, and one of those that have a TTL. When few enough keys are left
in one, the server moves them to a smaller table, bit by bit. It then frees the old table in one
piece, on the main thread. Nothing here talks to a server.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keysweep import units
from keysweep.client.link import Link, UnavailableError
from keysweep.client.node import Node
from keysweep.client.parallel import for_each
from keysweep.engine.job import Job
from keysweep.keys.conditions import Conditions
from keysweep.preview.estimate import Preview
from keysweep.spec import options as opt

# Measured on Redis 7.2 and 8.8, for tables of 34 to 268 MB: 0.14 to 0.22 ms.
_STALL_S_PER_BYTE = 0.0002 / 1e6
_NOTICEABLE_S = 0.005
_ESTIMATE_ERROR = 0.03  # of a count from the preview's sample
_HEADROOM = 1.02  # the advised --max-keys leaves room for keys that expire meanwhile
# Before 5.2, jemalloc leaves even a huge block to its background thread. Redis 6.2 has 5.1.
_GENTLE_ALLOCATORS = ("jemalloc-5.0.", "jemalloc-5.1.")

_PROBES = 20  # each shows the table's size with a chance of one half


@dataclass(frozen=True)
class TableKind:
    bucket_bytes: int
    bucket_keys: int  # a table grows when it has this many keys for each bucket
    min_fill: float  # and shrinks when it has this share of them

    def buckets_for(self, keys: int) -> int:
        """Of a table that has only ever grown."""
        return 1 << (max(0, keys - 1) // self.bucket_keys).bit_length()

    def shrinks_at(self, buckets: int) -> int:
        return int(buckets * self.bucket_keys * self.min_fill)

    def may_be_large(self, keys: int) -> bool:
        """Whether the emptiest table that holds so many keys takes noticeable time to free."""
        most_buckets = keys / self.min_fill / self.bucket_keys
        return most_buckets * self.bucket_bytes * _STALL_S_PER_BYTE >= _NOTICEABLE_S


@dataclass(frozen=True)
class NodeTables:
    address: str
    kind: TableKind
    keys: int
    keys_with_ttl: int
    buckets: int  # of the table of keys, which may once have held more; 0 if not known


@dataclass(frozen=True)
class _Shrink:
    address: str
    table: str
    table_bytes: int
    room: int  # keys that can go before it shrinks
    is_sure: bool

    @property
    def stall_s(self) -> float:
        return self.table_bytes * _STALL_S_PER_BYTE


def table_kind(
    version: tuple[int, ...], allocator: str, *, is_valkey: bool, is_cluster: bool
) -> TableKind | None:
    """None for a server that frees no large table on its main thread."""
    if allocator.startswith(_GENTLE_ALLOCATORS):
        return None
    if version < (7, 4):
        return TableKind(8, 1, 0.1)
    if is_cluster:
        return None  # each slot has a table of its own
    if not is_valkey or version < (8, 1):
        return TableKind(8, 1, 1 / 8)
    # Valkey 9.1 gives the old table's pages back as it empties them.
    return TableKind(64, 7, 0.13) if version < (9, 1) else None


def shrink_hint(
    nodes: Sequence[NodeTables],
    share: float,
    conditions: Conditions,
    *,
    max_keys: int | None,
    exact: bool,
) -> str | None:
    """`share` is the share of each node's keys that would be deleted, but for `max_keys`."""
    # With --max-keys in a cluster, any one node may get most of the allowance.
    shrinks = [
        shrink
        for node in nodes
        for shrink in _shrinks(node, share, conditions, 0 if exact else _ESTIMATE_ERROR)
        if shrink.stall_s >= _NOTICEABLE_S and (max_keys is None or max_keys > shrink.room)
    ]
    if not shrinks:
        return None
    worst = max(shrinks, key=lambda shrink: (shrink.table_bytes, shrink.is_sure))
    verb = "will" if worst.is_sure and (max_keys is None or len(nodes) == 1) else "may"
    text = (
        f"This delete {verb} make {worst.address} shrink its table of {worst.table} "
        f"({units.size(worst.table_bytes)}). Freeing the old table stalls all of its clients for "
        f"about {units.rounded(round(worst.stall_s * 1000))} ms, whatever the pace, during the "
        "run or some minutes after it. "
    )
    if others := len(shrinks) - 1:
        text += f"The same may happen to {units.keys(others, 'other large table')}. "
    room = min(shrink.room for shrink in shrinks)
    if limit := _round_down(int(room / _HEADROOM)):
        option = opt.MAX_KEYS.set_to(str(limit))
        return f"{text}Choose a quiet hour, or stop short of that with {option}."
    return f"{text}Choose a quiet hour."


def _shrinks(
    node: NodeTables, share: float, conditions: Conditions, error: float
) -> Iterator[_Shrink]:
    kind = node.kind
    least, most = (round(node.keys * share * (1 + sign * error)) for sign in (-1, 1))
    # The preview does not know how many of the matches have a TTL.
    without_ttl = 0 if conditions.ttl_over is not None else node.keys - node.keys_with_ttl
    tables = [("keys", node.keys, node.buckets, least)]
    if not conditions.no_ttl:
        tables.append(("TTLs", node.keys_with_ttl, 0, least - without_ttl))
    for table, keys, seen_buckets, surely_deleted in tables:
        buckets = max(seen_buckets, kind.buckets_for(keys))
        room = keys - kind.shrinks_at(buckets) - 1
        if 0 <= room < most:
            size = buckets * kind.bucket_bytes
            yield _Shrink(node.address, table, size, room, is_sure=surely_deleted > room)


def _round_down(count: int) -> int:
    """To two significant digits."""
    step: int = 10 ** max(0, len(str(count)) - 2)
    return count - count % step


def shrink_hints(job: Job, preview: Preview) -> list[str]:
    if not (preview.changes and preview.keys):
        return []
    tables = for_each(lambda node: _tables(node, preview.db), job.target.nodes)
    hint = shrink_hint(
        list(filter(None, tables)),
        preview.changes / preview.keys,
        job.selection.conditions,
        max_keys=preview.max_keys,
        exact=preview.exact,
    )
    return [hint] if hint else []


def _tables(node: Node, db: int) -> NodeTables | None:
    kind = table_kind(
        node.version,
        node.info.get("mem_allocator", ""),
        is_valkey=node.product.startswith("Valkey"),
        is_cluster=node.myself is not None,
    )
    if not (kind and node.is_redis_or_valkey and node.keys and kind.may_be_large(node.keys)):
        return None
    expires = node.info.record(f"db{db}").get("expires", "")
    with_ttl = int(expires) if expires.isdigit() else 0
    return NodeTables(str(node.address), kind, node.keys, with_ttl, count_buckets(node.link))


def count_buckets(link: Link) -> int:
    """SCAN takes any cursor, and replies with the number of a bucket. 0 if it does not reply."""
    cursors = [random.getrandbits(48) for _ in range(_PROBES)]
    try:
        # The empty pattern keeps the keys, which may be long, out of the replies.
        pages = link.ask(*((b"SCAN", cursor, b"MATCH", b"", b"COUNT", 1) for cursor in cursors))
    except UnavailableError:
        return 0  # the run itself reconnects, or says what is wrong
    highest = max((int(page[0]) for page in pages if isinstance(page, list)), default=0)
    return 1 << highest.bit_length() if highest else 0
