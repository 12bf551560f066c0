"""What each server says about its memory, its evictions and its expiries."""

import re
from contextlib import suppress
from dataclasses import dataclass

from keysweep.client.info import Info, counted_memory, info_commands
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import setting
from keysweep.engine.deployment import Deployment
from keysweep.keys.conditions import BIG_KEY_BYTES

_LAZY_SETTINGS = ("lazyfree-lazy-expire", "lazyfree-lazy-eviction", "lazyfree-lazy-user-del")
_MANY_ITEMS = 1 << 16
_POWERS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}


@dataclass(frozen=True, kw_only=True)
class ServerMemory:
    """Of the whole server, whatever the selection and the database. None: it does not tell."""

    address: str
    product: str
    role: str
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


def read_counters(target: Deployment) -> dict[str, Info]:
    """By run_id."""
    readings = {}
    commands = info_commands("memory", "stats", "keyspace", "keysizes")
    for node in target.nodes:
        with suppress(UnavailableError):
            readings[node.run_id] = Info(node.link.ask(*commands) if node.info else [])
    return readings


def memory_of_servers(target: Deployment, before: dict[str, Info]) -> tuple[ServerMemory, ...]:
    after = read_counters(target)
    return tuple(
        _memory(node, target.db, before.get(node.run_id, now), now)
        for node in target.nodes
        if (now := after.get(node.run_id)) is not None
    )


def _memory(node: Node, db: int, before: Info, after: Info) -> ServerMemory:
    def rise(name: str) -> int:
        return max(0, (after.number(name) or 0) - (before.number(name) or 0))

    # SCAN reaps the expired keys that it meets. Steady expiry leaves the number of TTLs level.
    reaped = min(rise("expired_keys"), _count(before, "expires") - _count(after, "expires"))
    percent = re.match(r"[0-9]+", before.get("expired_stale_perc", ""))
    stale = _count(before, "expires") * int(percent[0]) // 100 if percent else 0
    eager: tuple[str, ...] = ()
    with suppress(UnavailableError):
        eager = tuple(name for name in _LAZY_SETTINGS if setting(node.link, name) == "no")
    return ServerMemory(
        address=str(node.address),
        product=node.product,
        role="primary" if node.is_primary else "replica",
        used_bytes=counted_memory(after),
        max_bytes=after.number("maxmemory"),
        policy=after.get("maxmemory_policy"),
        keys=_count(after, "keys"),
        keys_with_ttl=_count(after, "expires"),
        evicted_keys=after.number("evicted_keys") or 0,
        evicted_meanwhile=rise("evicted_keys"),
        expired_in_memory=max(reaped, stale),
        lazy_freeing_off=eager,
        big_keys=_big_keys(after, db),
    )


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
