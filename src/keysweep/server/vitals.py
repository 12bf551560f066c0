"""Gathering a server's vital signs. pace/brakes.py judges them."""

import re

from keysweep.pace.brakes import BufferLimits, Vitals
from keysweep.server.info import Info, counted_memory, info_commands, text_of
from keysweep.server.link import Command, Link, Reply
from keysweep.server.probes import setting

_FOR_READING = ("cpu", "replication")
_FOR_CHANGING = (*_FOR_READING, "memory", "persistence", "stats", "clients", "keyspace")
_FORKS = ("rdb_bgsave", "aof_rewrite", "module_fork")
# CLIENT LIST takes a few microseconds for each client that it prints.
_MAX_LISTED_CLIENTS = 100


class VitalsReader:
    def __init__(self, link: Link) -> None:
        self.limits = _limits(setting(link, "client-output-buffer-limit") or "")
        self._may_notify = setting(link, "notify-keyspace-events") != ""
        self._may_list = True
        self._lists_subscribers = False
        self.feeds_others = True  # replicas or subscribers hear of each change

    def commands(self, *, changing: bool) -> list[Command]:
        commands = info_commands(*(_FOR_CHANGING if changing else _FOR_READING))
        if changing and self._lists_subscribers:
            commands.append((b"CLIENT", b"LIST", b"TYPE", b"pubsub"))
        return commands

    def parse(self, replies: list[Reply]) -> tuple[Vitals, Info]:
        info = Info(replies[: len(_FOR_CHANGING)])
        online = [r for r in info.numbered("slave").values() if r.get("state") == "online"]
        forks = [info.number(f"{job}_in_progress") for job in _FORKS]
        limit = info.number("maxmemory") or 0
        vitals = Vitals(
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
            subscriber_buffer_bytes=self._subscriber_bytes(info, replies[len(_FOR_CHANGING) :]),
        )
        self.feeds_others = bool(info.number("connected_slaves")) or self._has_subscribers(info)
        return vitals, info

    def _has_subscribers(self, info: Info) -> bool:
        return self._may_notify and any(map(info.number, ("pubsub_channels", "pubsub_patterns")))

    def _subscriber_bytes(self, info: Info, listing: list[Reply]) -> int | None:
        if "pubsub_channels" in info and not self._has_subscribers(info):
            self._lists_subscribers = False
            return 0
        if listing and not isinstance(listing[0], bytes):
            self._may_list = False
        clients = info.number("pubsub_clients") or info.number("connected_clients")
        self._lists_subscribers = self._may_list and 0 < (clients or 0) <= _MAX_LISTED_CLIENTS
        if listing and self._may_list:
            return max(map(int, re.findall(r" omem=(\d+)", text_of(listing[0]))), default=0)
        # The peak of any client in the last few seconds: later and coarser, but always cheap.
        return info.number("client_recent_max_output_buffer")


def _limits(text: str) -> BufferLimits:
    def lowest(kind: str, default: int) -> int:
        found = re.search(rf"(?:{kind}) (\d+) (\d+)", text)
        # A generous or absent limit is no reason to let a buffer grow past the usual one.
        return min([default, *filter(None, map(int, found.groups() if found else ()))])

    usual = BufferLimits()
    return BufferLimits(
        lowest("slave|replica", usual.replica_bytes), lowest("pubsub", usual.subscriber_bytes)
    )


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
