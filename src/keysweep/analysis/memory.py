"""What each server says about its memory, its evictions and its expiries."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from keysweep.client.link import UnavailableError
from keysweep.client.node import Info, Node, counted_memory, info_commands
from keysweep.client.probes import settings
from keysweep.client.snapshot import SnapshotAddress
from keysweep.engine.deployment import Deployment
from keysweep.keys.conditions import BIG_KEY_BYTES

_LAZY_SETTINGS = ("lazyfree-lazy-expire", "lazyfree-lazy-eviction", "lazyfree-lazy-user-del")
_MANY_ITEMS = 1 << 16
# The ids and settings of a throwaway server say nothing of the one that saved the file.
_OF_SNAPSHOT: dict[str, Any] = dict.fromkeys(("run_id", "replication_id", "max_bytes", "policy"))
_OF_SNAPSHOT |= {"role": "snapshot", "lazy_freeing_off": ()}
_POWERS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}


@dataclass(frozen=True, kw_only=True)
class ServerMemory:
    """Of the whole server, whatever the selection and the database. None: it does not tell."""

    address: str
    product: str
    role: str
    run_id: str | None  # these two tell a later audit whether it has the same server
    replication_id: str | None
    used_bytes: int | None
    max_bytes: int | None  # 0: no limit
    policy: str | None
    keys: int
    keys_with_ttl: int
    evicted_keys: int  # since it started
    evicted_meanwhile: int  # during the audit
    expired_in_memory: int  # keys past their expiry time: the server's estimate, or those we met
    lazy_freeing_off: tuple[str, ...]
    big_keys: int | None  # in the audited database, by the histograms of Redis 8

    @property
    def fullness(self) -> float:
        """The share of maxmemory that is used; 0 if there is no limit."""
        return (self.used_bytes or 0) / self.max_bytes if self.max_bytes else 0.0


@dataclass(frozen=True, kw_only=True)
class Database:
    db: int
    keys: int


@dataclass(frozen=True)
class Reading:
    """What a node said at one moment."""

    node: Node
    info: Info
    lazy_freeing_off: tuple[str, ...] = ()


def read_servers(nodes: list[Node]) -> list[Reading]:
    return [_read(node) or Reading(node, node.info) for node in nodes]


def memory_of_servers(target: Deployment, before: list[Reading]) -> tuple[ServerMemory, ...]:
    """A node that does not answer now is shown as it was before the audit."""
    earlier = {reading.node.run_id: reading for reading in before}
    nodes = {node.id: node for node in target.nodes}
    # A run that is stopped ends on a topology snapshot without the nodes that were still busy.
    if len(nodes) < len(before):
        nodes = {reading.node.id: reading.node for reading in before} | nodes
    readings = (_read(node) or earlier.get(node.run_id) for node in nodes.values())
    return tuple(
        _memory(now, earlier.get(now.node.run_id, now).info, target.db) for now in readings if now
    )


def memory_on_connecting(target: Deployment) -> tuple[ServerMemory, ...]:
    """From what the nodes said then. It asks them nothing more."""
    return tuple(_memory(Reading(node, node.info), node.info, target.db) for node in target.nodes)


def other_databases(readings: list[Reading], db: int) -> tuple[Database, ...]:
    counts: Counter[int] = Counter()
    for reading in readings:
        counts.update(reading.node.keys_by_database)
    return tuple(Database(db=n, keys=keys) for n, keys in counts.most_common() if keys and n != db)


def _read(node: Node) -> Reading | None:
    commands = info_commands("memory", "stats", "keyspace", "keysizes")
    try:
        info = Info(node.link.ask(*commands) if node.info else [])
        lazy = settings(node.link, *_LAZY_SETTINGS)
    except UnavailableError:
        return None
    return Reading(node, info, tuple(name for name, value in lazy.items() if value == "no"))


def _memory(now: Reading, before: Info, db: int) -> ServerMemory:
    node, after = now.node, now.info

    def rise(name: str) -> int:
        return (
            max(0, (after.number(name) or 0) - (before.number(name) or 0)) if name in before else 0
        )

    # SCAN reaps the expired keys that it meets. Steady expiry leaves the number of TTLs level.
    reaped = min(rise("expired_keys"), _count(before, "expires") - _count(after, "expires"))
    percent = re.match(r"[0-9]+", before.get("expired_stale_perc", ""))
    stale = _count(before, "expires") * int(percent[0]) // 100 if percent else 0
    memory = ServerMemory(
        address=str(node.address),
        product=node.product,
        role="primary" if node.is_primary else "replica",
        run_id=node.info.get("run_id"),
        replication_id=node.info.get("master_replid"),
        used_bytes=counted_memory(after),
        max_bytes=after.number("maxmemory"),
        policy=after.get("maxmemory_policy"),
        keys=_count(after, "keys"),
        keys_with_ttl=_count(after, "expires"),
        evicted_keys=after.number("evicted_keys") or 0,
        evicted_meanwhile=rise("evicted_keys"),
        expired_in_memory=max(reaped, stale),
        lazy_freeing_off=now.lazy_freeing_off,
        big_keys=_big_keys(after, db),
    )
    return replace(memory, **_OF_SNAPSHOT) if isinstance(node.address, SnapshotAddress) else memory


def _count(info: Info, name: str) -> int:
    return sum(int(db.get(name, 0)) for db in info.numbered("db").values())


def _big_keys(info: Info, db: int) -> int | None:
    """From fields like `db0_distrib_sets_items:8=19,1M=2`, whose bins start at those sizes."""
    histograms = list(filter(re.compile(rf"db{db}_distrib_(strings_sizes|\w+_items)$").match, info))
    big = 0
    for name in histograms:
        least = _MANY_ITEMS if name.endswith("_items") else BIG_KEY_BYTES
        for digits, unit, keys in re.findall(r"(\d+)([KMGT]?)=(\d+)", info[name]):
            if int(digits) << _POWERS[unit] >= least:
                big += int(keys)
    return big if histograms else None
