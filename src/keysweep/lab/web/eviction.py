"""Lesson 6: a small maxmemory, filled under each policy."""

import itertools
from dataclasses import dataclass

from keysweep.errors import RefusedError
from keysweep.lab.web.lesson import Lesson, State, format_reply, info_number, one_of
from keysweep.text import show

_POLICIES = ("allkeys-lru", "allkeys-lfu", "volatile-lru", "volatile-ttl", "noeviction")
_VALUE_BYTES = 250_000  # large, so that a connection's buffers hardly count
_GROUP_SIZE = 8
_FREE_BYTES = 680_000  # for two and a half keys, so that no count depends on a few bytes
_MAX_WRITES = 24
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class _KeyGroup:
    prefix: str
    ttl_days: int
    idle_s: int
    frequency: int  # the server's logarithmic counter; a new key starts at 5


# Each is the first choice of one policy.
_GROUPS = (
    _KeyGroup("product", ttl_days=0, idle_s=3600, frequency=200),
    _KeyGroup("search", ttl_days=0, idle_s=10, frequency=1),
    _KeyGroup("page", ttl_days=30, idle_s=600, frequency=50),
    _KeyGroup("session", ttl_days=1, idle_s=60, frequency=20),
)


class Eviction(Lesson):
    # The server looks at every key before it chooses, and the given counts do not fade.
    settings = ("maxmemory-samples 64", "lfu-decay-time 0")
    actions = {"restart": {"policy": one_of(*_POLICIES)}, "write": {}}

    def prepare(self) -> None:
        self.restart(_POLICIES[0])

    def restart(self, policy: str) -> None:
        call = self.server.call
        call("CONFIG", "SET", "maxmemory", 0)
        call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
        call("FLUSHALL", "SYNC")
        call("SETRANGE", "pattern", _VALUE_BYTES - 1, "x")
        payload = call("DUMP", "pattern")
        # Even after FLUSHALL the server remembers, by name, the candidates that the last policy
        # scored. To evict the only key, which is new and so scores lowest, it drops them all.
        call("CONFIG", "SET", "maxmemory", 1)
        call("CONFIG", "SET", "maxmemory", 0)
        call("CONFIG", "SET", "maxmemory-policy", policy)
        call("CONFIG", "RESETSTAT")
        self._policy = policy
        self._statuses: dict[str, str] = {}
        self._writes = 0
        self.log.clear()
        for group, number in itertools.product(_GROUPS, range(1, _GROUP_SIZE + 1)):
            name = f"{group.prefix}:{number}"
            history = ("FREQ", group.frequency) if "lfu" in policy else ("IDLETIME", group.idle_s)
            call("RESTORE", name, group.ttl_days * _DAY_MS, payload, *history)
            self._statuses[name] = "kept"
        self.state()  # a command's first use takes memory for its statistics
        used = info_number(call, "memory", "used_memory")
        call("CONFIG", "SET", "maxmemory", used + _FREE_BYTES)

    def write(self) -> None:
        if self._writes == _MAX_WRITES:
            raise RefusedError(f"{_MAX_WRITES} new keys fill the picture; press Start again")
        self._writes += 1
        name = f"new:{self._writes}"
        with self.server.talking() as ask:
            before = {*ask("KEYS", "*")}
            reply = ask("SETRANGE", name, _VALUE_BYTES - 1, "x")
            evicted = ", ".join(map(show, before - {*ask("KEYS", "*")}))
        self._statuses[name] = "refused" if isinstance(reply, Exception) else "kept"
        note = f"Evicted {evicted}." if evicted else ""
        self.add_to_log(f"SETRANGE {name} {_VALUE_BYTES - 1} x", format_reply(reply), note)

    def state(self) -> State:
        with self.server.talking() as ask:
            present = set(map(show, ask("KEYS", "*")))  # this counts as no use
            statuses, evicted = self._statuses, info_number(ask, "stats", "evicted_keys")
            gone = [name for name in statuses if statuses[name] == "kept" and name not in present]
            is_eviction = evicted >= len(gone) + [*statuses.values()].count("evicted")
            statuses |= dict.fromkeys(gone, "evicted" if is_eviction else "deleted")
            return {
                "policy": self._policy,
                "table": [{"name": name, "status": status} for name, status in statuses.items()],
                "writesLeft": _MAX_WRITES - self._writes,
                "used": info_number(ask, "memory", "used_memory"),
                "limit": info_number(ask, "memory", "maxmemory"),
                "evicted": evicted,
                "expired": info_number(ask, "stats", "expired_keys"),
            }
