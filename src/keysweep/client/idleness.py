"""Whether one server's idle times mean what `--idle-over` takes them to mean.

A server stores a 24-bit LRU clock with each value, and updates it on each access. Each check here
detects one situation in which that update does not happen.
"""

import math
import re
import time
from dataclasses import dataclass, field
from functools import cache

from keysweep.client.link import Command, Link, Reply
from keysweep.client.node import Info, Node, info_commands, text_of
from keysweep.client.scripts import script, script_names
from keysweep.errors import RefusedError
from keysweep.keys.conditions import IDLE_OVER
from keysweep.lua import script_sha

CLOCK_RANGE_S = 1 << 24
_LFU_MINUTES = 1 << 16
_SECTIONS = ("server", "clients", "memory", "persistence", "stats", "replication", "commandstats")
# Redis-compatible servers and some managed services lack some of these.
_REQUIRED_FIELDS = (
    "maxmemory_policy",
    "uptime_in_seconds",
    "lru_clock",
    "server_time_usec",
    "tracking_clients",
    "connected_slaves",
    "rdb_bgsave_in_progress",
)
_FORKS = ("rdb_bgsave", "aof_rewrite", "module_fork")
_LONG_FORK_SHARE = 0.1  # of the --idle-over period
_AFTER_FORK_S = 2  # time for keys in constant use to be read again


def untrusted(link: Link, why: str) -> RefusedError:
    return RefusedError(f"{IDLE_OVER} cannot be trusted on {link.address}: {why}")


@dataclass(frozen=True)
class IdleClock:
    """What a server says, at one moment, about how it keeps idle times."""

    info: Info
    read_at: float = field(default_factory=time.monotonic)

    @classmethod
    def read(cls, link: Link) -> "IdleClock":
        return cls(Info(link.ask(*info_commands(*_SECTIONS))))

    def count(self, name: str) -> int:
        return self.info.number(name) or 0

    def calls(self, *commands: str) -> int:
        return sum(int(self.info.record(f"cmdstat_{c}").get("calls", 0)) for c in commands)

    @property
    def now_s(self) -> int:
        """The server's Unix time."""
        return int(self.count("server_time_usec") / 1e6 + time.monotonic() - self.read_at)

    @property
    def uptime_s(self) -> float:
        return self.count("uptime_in_seconds") + time.monotonic() - self.read_at

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.info.get("redis_version", ""))))

    @property
    def flaw(self) -> str | None:
        """Why this server's idle times cannot be used, whether it is a primary or a replica."""
        if missing := [name for name in _REQUIRED_FIELDS if name not in self.info]:
            return (
                f"INFO does not show {missing[0]}, so it is not known to record every read. "
                "Allow this user INFO (+info), or select the keys in another way"
            )
        policy = self.info["maxmemory_policy"]
        if "lfu" in policy:
            return f"under {policy} it counts accesses and keeps no idle time. Use an LRU policy"
        if "lrm" in policy:
            return f"under {policy} a read does not reset the idle time. Use an LRU policy"
        if clients := self.count("tracking_clients"):
            return (
                f"client-side caching is in use (tracking_clients is {clients:,}), and reads from "
                "a client's cache never reach the server. Turn it off for the whole period, or "
                "select the keys in another way"
            )
        return None

    @property
    def may_have_run_lfu(self) -> bool:
        """Redis 6.2 counts CONFIG SET together with CONFIG GET, so there it always may."""
        has_stats = any(name.startswith("cmdstat_") for name in self.info)
        return (
            self.version < (7,) or not has_stats or self.calls("config|set", "config|resetstat") > 0
        )

    def could_be_recent_lfu_counter(self, idle_s: int, period_s: float) -> bool:
        """Under LFU the upper 16 bits hold the minute of the last access.

        They stay after a switch to LRU. Read as a minute before the period, they are harmless.
        """
        now_s = self.now_s
        minute = (now_s - idle_s) % CLOCK_RANGE_S >> 8
        tolerance = 1  # either way, for the time between this reading and that of the key
        return (
            now_s // 60 - minute + tolerance
        ) % _LFU_MINUTES <= period_s / 60 + 1 + 2 * tolerance

    @property
    def is_forking(self) -> bool:
        return any(self.count(f"{job}_in_progress") for job in _FORKS)

    def fork_wait_s(self, period_s: float, last_sync_s: float) -> float:
        """How long until the last forks, during which no access was recorded, no longer matter.

        A key that is in use is read again soon after a fork. That cannot be counted on where the
        fork took a large part of the period: then a whole period must pass.
        """
        long_s = max(2, period_s * _LONG_FORK_SHARE)  # a time of 1 s may be a few milliseconds
        has_failed = self.info.get("rdb_last_bgsave_status") == "err"
        took_s = self.count("rdb_last_bgsave_time_sec")
        if self.count("aof_last_rewrite_time_sec") >= long_s or (has_failed and took_s >= long_s):
            return math.inf  # INFO does not say when these ended
        if took_s < 2:
            return 0
        # A snapshot that went straight to a replica is not counted as a save.
        ended_s = min(self.now_s - self.count("rdb_last_save_time"), last_sync_s)
        return max(0, (period_s + 1 if took_s >= long_s else _AFTER_FORK_S) - ended_s)

    @property
    def longest_fork_s(self) -> int:
        return max(map(self.count, ("rdb_last_bgsave_time_sec", "aof_last_rewrite_time_sec")))


def primary_flaw(node: Node, clock: IdleClock, period_s: float) -> str | None:
    """Why this primary has not seen all reads of the period."""
    if (uptime_s := clock.count("uptime_in_seconds")) < period_s:
        return (
            f"it has been up for only {uptime_s:,} s, and knows no reads from before that. "
            "Wait, or use a shorter period"
        )
    if not _was_replica(node, clock):
        return None
    # A promotion drops the node's own replicas, so it is older than any of their connections.
    (listing,) = node.link.ask(client_list_command(b"replica"))
    if max(ages_s(listing), default=-1) < period_s:
        return (
            "it was promoted from a replica, which does not see its primary's reads, and no "
            "replica of its own has been connected long enough to show that this was before the "
            "period. Keep a replica attached to it for that long (and allow +client|list)"
        )
    return None


def _was_replica(node: Node, clock: IdleClock) -> bool:
    """Since the process started. The old replication id is dropped after repl-backlog-ttl."""
    has_old_id = bool(clock.info.get("master_replid2", "0").strip("0"))
    if clock.count("total_net_repl_input_bytes"):
        return True
    if "total_net_repl_input_bytes" not in clock.info:  # before Redis 7
        if has_old_id or clock.calls("replicaof", "slaveof"):
            return True
        if not node.myself:
            return False
        (reply,) = node.link.ask((b"CLUSTER", b"INFO"))  # it counts the votes that it asked for
        return not isinstance(reply, bytes) or b"auth-req_sent" in reply
    # A restart from a snapshot leaves an old id too, so it counts only if the bytes were reset.
    has_replicated = clock.count("master_repl_offset") and not (
        clock.count("repl_backlog_active") or clock.count("aof_enabled")
    )
    return bool(clock.calls("config|resetstat") and (has_old_id or has_replicated))


def client_list_command(kind: bytes) -> Command:
    return (b"CLIENT", b"LIST", b"TYPE", kind)


def ages_s(listing: Reply) -> list[int]:
    """The age of each connection in a CLIENT LIST reply. Empty if the command was refused."""
    return list(map(int, re.findall(r" age=(\d+)", text_of(listing))))


def scripts_may_backdate(link: Link, clock: IdleClock) -> bool:
    """Whether a short string here may have been written later than its idle time says.

    Up to 6.2, and from 7.0.6 until 7.2, Redis reuses the objects that hold a script's short
    arguments. One that is stored as a value keeps the clock value from when it was first made.
    keysweep's own scripts store none.
    """
    if clock.version >= (7, 2):
        return False
    if clock.calls("fcall", "script|flush"):
        return True
    if not (cached := clock.count("number_of_cached_scripts")):
        return clock.calls("eval", "evalsha") > 0  # they have been flushed
    (own,) = link.ask((b"SCRIPT", b"EXISTS", *_own_script_shas()))
    return not isinstance(own, list) or sum(own) < cached


@cache
def _own_script_shas() -> frozenset[bytes]:
    """But for that of `restore --replace`, which does store its arguments."""
    sources = [b"return 1", *(script(name) for name in script_names() if name != "replace")]
    return frozenset(map(script_sha, sources))
