"""Gathering a server's metrics. pace/throttles.py judges them."""

import math
import re
from typing import Self

from keysweep.client.link import Command, Link, Reply
from keysweep.client.node import Info, counted_memory, info_commands, text_of
from keysweep.client.probes import settings
from keysweep.pace.throttles import BufferLimits, Metrics

_FOR_READING = ("cpu", "replication", "memory", "keyspace")
_FOR_CHANGING = (*_FOR_READING, "persistence", "stats", "clients")
_SETTINGS = (
    "notify-keyspace-events",
    "client-output-buffer-limit",
    "maxmemory-clients",
    "maxmemory",
)
_FORKS = ("rdb_bgsave", "aof_rewrite", "module_fork")
# CLIENT LIST takes a few microseconds for each client that it prints.
_MAX_LISTED_CLIENTS = 100
_LIST_ALL: Command = (b"CLIENT", b"LIST")  # a client that tracks keys need not be a subscriber
_LIST_SUBSCRIBERS: Command = (*_LIST_ALL, b"TYPE", b"pubsub")
# INFO's buffer figures come from clientsCron. At the default hz it runs ten times a second, visits
# at least five clients each time, and gets round all of them in a second.
_CRON_S = 0.1
_CRON_CLIENTS = 5
_CRON_ROUND_S = 1.0
_UNREAD_SHARE = 1 / 32  # of the buffer of a replica or a client that hears of each change


class MetricsReader:
    @classmethod
    def open(cls, link: Link) -> Self:
        found = settings(link, *_SETTINGS)
        return cls(_limits(found), may_notify=found.get("notify-keyspace-events") != "")

    def __init__(self, limits: BufferLimits, *, may_notify: bool) -> None:
        self.limits = limits
        self._may_notify = may_notify
        self._may_list = True
        self._listing: Command | None = None
        self.bytes_between_readings = 0.0  # how much may be sent before they must be read again

    def commands(self, *, changing: bool) -> list[Command]:
        commands = info_commands(*(_FOR_CHANGING if changing else _FOR_READING))
        if changing and self._listing:
            commands.append(self._listing)
        return commands

    def parse(self, replies: list[Reply]) -> tuple[Metrics, Info]:
        info = Info(replies[: len(_FOR_CHANGING)])
        online = [r for r in info.numbered("slave").values() if r.get("state") == "online"]
        forks = [info.number(f"{job}_in_progress") for job in _FORKS]
        limit = info.number("maxmemory") or 0
        buffered, delay_s = self._subscriber_buffer(info, replies[len(_FOR_CHANGING) :])
        metrics = Metrics(
            free_bytes=limit - (counted_memory(info) or 0) if limit else None,
            maxmemory_bytes=limit,
            keys_with_ttl=sum(int(db.get("expires", 0)) for db in info.numbered("db").values()),
            cpu_s=_cpu_s(info),
            written_bytes=info.number("master_repl_offset"),
            # A replica shows 0 between its full sync and its first acknowledgement.
            acknowledged_bytes=min(
                filter(None, (int(r.get("offset", 0)) for r in online)), default=None
            ),
            replica_buffer_bytes=info.number("mem_clients_slaves"),
            lazyfree_objects=info.number("lazyfree_pending_objects"),
            slack_bytes=info.number("allocator_frag_bytes"),
            forking=None if set(forks) == {None} else any(forks),
            delayed_fsyncs=info.number("aof_delayed_fsync")
            or (0 if "aof_enabled" in info else None),
            subscriber_buffer_bytes=buffered,
            subscriber_delay_s=delay_s,
            has_tracking_clients=bool(info.number("tracking_clients")),
        )
        if "connected_clients" in info:
            self._listing = self._cheap_listing(info)
        buffer_bytes = min(
            self.limits.replica_bytes if info.number("connected_slaves") else math.inf,
            self.limits.subscriber_bytes if self._has_listeners(info) else math.inf,
        )
        self.bytes_between_readings = buffer_bytes * _UNREAD_SHARE
        return metrics, info

    def _has_listeners(self, info: Info) -> bool:
        """Whether clients are sent keyspace events or invalidations."""
        has_subscribers = any(map(info.number, ("pubsub_channels", "pubsub_patterns")))
        return bool(info.number("tracking_clients")) or (self._may_notify and has_subscribers)

    def _cheap_listing(self, info: Info) -> Command | None:
        command, clients = _LIST_ALL, info.number("connected_clients")
        if not info.number("tracking_clients"):
            command, clients = _LIST_SUBSCRIBERS, info.number("pubsub_clients") or clients
        is_cheap = 0 < (clients or 0) <= _MAX_LISTED_CLIENTS
        return command if is_cheap and self._may_list and self._has_listeners(info) else None

    def _subscriber_buffer(self, info: Info, listing: list[Reply]) -> tuple[int | None, float]:
        """The fullest buffer of a client that hears of changes, and how late that figure is."""
        if "pubsub_channels" in info and not self._has_listeners(info):
            return 0, 0.0
        if listing and isinstance(listing[0], bytes):
            return _fullest_listener(text_of(listing[0])), 0.0
        if listing:
            self._may_list = False
        # The peak of any client in the last few seconds: later and coarser, but always cheap.
        peak = info.number("client_recent_max_output_buffer")
        rounds = max(1.0, (info.number("connected_clients") or 0) / _CRON_CLIENTS)
        return peak, 0.0 if peak is None else min(rounds * _CRON_S, _CRON_ROUND_S)


def _fullest_listener(listing: str) -> int:
    """Of subscribers (P), tracking clients (t), and the clients that those redirect to."""
    rows = listing.splitlines()
    clients = [dict(re.findall(r"(?:^| )(id|flags|omem|redir)=(\S*)", row)) for row in rows]
    redirected_to = {client.get("redir") for client in clients} - {None}
    buffers = [
        int(client.get("omem", 0))
        for client in clients
        if {"P", "t"} & set(client.get("flags", "")) or client.get("id") in redirected_to
    ]
    return max(buffers, default=0)


def _limits(config: dict[str, str]) -> BufferLimits:
    text = config.get("client-output-buffer-limit", "")

    def hard_and_soft(kind: str) -> tuple[int, ...]:
        found = re.search(rf"(?:{kind}) (\d+) (\d+)", text)
        return tuple(map(int, found.groups())) if found else (0, 0)

    def lowest(usual: int, *limits: int) -> int:
        # A generous or absent limit is no reason to let a buffer grow past the usual one.
        return min([usual, *filter(None, limits)])

    usual = BufferLimits()
    # A tracking client that has subscribed to nothing is of the normal class.
    hard, soft = zip(hard_and_soft("pubsub"), hard_and_soft("normal"), strict=True)
    hard_bytes = lowest(usual.subscriber_hard_bytes, *hard, _client_eviction_bytes(config))
    return BufferLimits(
        replica_bytes=lowest(usual.replica_bytes, *hard_and_soft("slave|replica")),
        subscriber_bytes=lowest(usual.subscriber_bytes, hard_bytes, *soft),
        subscriber_hard_bytes=hard_bytes,
    )


def _client_eviction_bytes(config: dict[str, str]) -> int:
    """When all clients together hold this much, the server drops the largest. 0 is no limit."""
    found = re.fullmatch(r"(\d+)(%?)", config.get("maxmemory-clients", ""))
    if found and found[2]:
        return int(found[1]) * int(config.get("maxmemory", 0)) // 100
    return int(found[1]) if found else 0


def _cpu_s(info: Info) -> float | None:
    # With I/O threads Valkey's main thread spins while idle, so it counts its active time.
    for names in (
        ("used_active_time_main_thread",),
        ("used_cpu_sys_main_thread", "used_cpu_user_main_thread"),
        ("used_cpu_sys", "used_cpu_user"),
    ):
        if all(re.fullmatch(r"\d+\.?\d*", info.get(name, "")) for name in names):
            return sum(float(info[name]) for name in names)
    return None
