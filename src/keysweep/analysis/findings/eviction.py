"""Whether each server's `maxmemory` and eviction policy suit its data."""

from collections.abc import Iterator

from keysweep import units
from keysweep.analysis.findings.context import AuditContext, finding, looks_disposable, parts_of
from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import Finding
from keysweep.units import first_few

_NEAR_LIMIT = 0.8
_AT_LIMIT = 0.95
_FEW_TTLS = 0.25
_STALE_SHARE = 0.1  # what the server's own expiry cycle aims to stay under
_STALE_KEYS = 100


def of_servers(servers: tuple[ServerMemory, ...]) -> Iterator[Finding]:
    """Those that need no key to be measured."""
    yield from _few_ttls(_limited(servers, "volatile"))
    yield from _nearly_full(_limited(servers, "noeviction"))
    yield from _evicting(_limited(servers))
    yield from _stale(servers)


def _limited(servers: tuple[ServerMemory, ...], policy: str = "") -> list[ServerMemory]:
    """Those with a maxmemory, and a policy that starts so."""
    return [s for s in servers if s.max_bytes and (s.policy or "").startswith(policy)]


def _fullest(servers: list[ServerMemory]) -> str:
    return f"{max(server.fullness for server in servers):.0%}"


def _bytes_of(server: ServerMemory, keys: int) -> int:
    """An estimate that takes every key to be of average size."""
    return round((server.used_bytes or 0) * min(1, keys / (server.keys or 1)))


def _addresses(servers: list[ServerMemory]) -> str:
    return first_few((server.address for server in servers), most=3)


def _few_ttls(servers: list[ServerMemory]) -> Iterator[Finding]:
    if servers := [s for s in servers if s.keys_with_ttl < _FEW_TTLS * s.keys]:
        share = sum(s.keys_with_ttl for s in servers) / sum(s.keys for s in servers)
        yield Finding(
            kind="volatile-few-ttls",
            severity="risk",
            title=f"{servers[0].policy} has little to evict",
            reason=f"On {_addresses(servers)} this policy evicts only keys with a TTL, and "
            f"{share:.0%} of the keys have one. Memory is {_fullest(servers)} full; "
            "once those keys are gone, writes fail. Give temporary keys a TTL, or use an allkeys "
            "policy if every key can be rebuilt.",
            keys=sum(s.keys - s.keys_with_ttl for s in servers),
            cost_bytes=sum(_bytes_of(s, s.keys - s.keys_with_ttl) for s in servers),
        )


def _nearly_full(servers: list[ServerMemory]) -> Iterator[Finding]:
    if servers := [server for server in servers if server.fullness >= _NEAR_LIMIT]:
        yield Finding(
            kind="noeviction-near-limit",
            severity="risk",
            title=f"Memory is {_fullest(servers)} full, under noeviction",
            reason=f"At maxmemory, writes to {_addresses(servers)} fail with OOM. Delete what is "
            "not needed, raise maxmemory, or choose a policy that evicts.",
            cost_bytes=sum(server.used_bytes or 0 for server in servers),
        )


def evictable(context: AuditContext) -> Iterator[Finding]:
    servers = _limited(context.servers, "allkeys")
    permanent = parts_of(
        (shape, usage)
        for shape, usage in context.leaves
        if not (usage.longest_ttl_ms or usage.with_field_ttls.keys or looks_disposable(shape))
    )
    if servers and permanent:
        yield finding(
            permanent,
            kind="allkeys-permanent",
            severity="risk",
            title=f"{servers[0].policy} can evict keys that look permanent",
            reason="None of these keys has a TTL, and their names do not suggest a cache. At "
            "maxmemory they can be evicted like any other key, and memory is "
            f"{_fullest(servers)} full. If they cannot be rebuilt, use a volatile "
            "policy or move them to another server.",
        )


def _evicting(servers: list[ServerMemory]) -> Iterator[Finding]:
    servers = [
        s for s in servers if s.evicted_meanwhile or (s.evicted_keys and s.fullness >= _AT_LIMIT)
    ]
    if servers:
        evicted = sum(server.evicted_keys for server in servers)
        during_audit = sum(server.evicted_meanwhile for server in servers)
        yield Finding(
            kind="evicting",
            severity="risk",
            title="Keys are being evicted",
            reason=f"{_addresses(servers)} reached maxmemory and evicted {units.keys(evicted)} "
            f"since starting, {during_audit:,} of them during this audit. Evicted keys are lost "
            "before they expire. Free memory by fixing the other findings, or raise maxmemory.",
            keys=evicted,
            cost_bytes=sum(_bytes_of(server, server.evicted_keys) for server in servers),
        )


def _stale(every: tuple[ServerMemory, ...]) -> Iterator[Finding]:
    servers = [
        s for s in every if s.expired_in_memory >= max(_STALE_KEYS, _STALE_SHARE * s.keys_with_ttl)
    ]
    if servers:
        yield Finding(
            kind="expired-in-memory",
            severity="waste",
            title="Expired keys still hold memory",
            reason=f"On {_addresses(servers)} about this many keys had expired, or expired during "
            "the audit. The server frees such a key only when a command touches it or the active "
            "expiry cycle finds it. To free them now, scan the primary with `keysweep scan "
            "--count`. To keep up in future, raise active-expire-effort.",
            keys=sum(server.expired_in_memory for server in servers),
            cost_bytes=sum(_bytes_of(server, server.expired_in_memory) for server in servers),
        )
