"""Turning a URL, a Target or the caller's own redis-py client into a way to reach servers."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import redis
from redis.sentinel import SentinelConnectionPool, SentinelManagedConnection

from keysweep.errors import FailedError, RefusedError
from keysweep.server.address import Address
from keysweep.server.dial import Dialer
from keysweep.server.target import DEFAULT_PORT, Target

AnyTarget = str | Target | redis.Redis | redis.RedisCluster

_BORROWED = ("db", "username", "password", "credential_provider", "client_name", "encoding")


@dataclass(frozen=True)
class Access:
    dialer: Dialer
    seeds: tuple[Address, ...]  # empty under Sentinel
    reach: Callable[[Address], Address] = lambda announced: announced
    sentinel_name: str | None = None
    sentinels: tuple[tuple[Dialer, Address], ...] = ()
    is_db_named: bool = True

    @property
    def db(self) -> int:
        return int(self.dialer.settings.get("db") or 0)

    @property
    def writes_utf8(self) -> bool:
        return codecs.lookup(self.dialer.settings.get("encoding", "utf-8")).name == "utf-8"

    @property
    def identity(self) -> str:
        """What makes two runs aim at the same place. It holds no credentials."""
        addresses = [*self.seeds, *(address for _, address in self.sentinels)]
        return repr((sorted(map(str, addresses)), self.sentinel_name, self.db))


def access_to(target: AnyTarget) -> Access:
    if isinstance(target, str):
        target = Target.from_url(target)
    if isinstance(target, Target):
        return _from_target(target)
    if isinstance(target, redis.RedisCluster):
        return _from_cluster(target)
    if isinstance(target, redis.Redis):
        return _from_pool(target.connection_pool)
    raise RefusedError("the target must be a URL, a Target, or a blocking redis-py client")


def _from_target(target: Target) -> Access:
    if target.tls and target.addresses[0].port is None:
        raise RefusedError("a Unix socket has no TLS; drop the TLS options")
    dialer = Dialer.of(target.login, target.tls, target.db or 0)
    access = Access(dialer, target.addresses, target.reach, is_db_named=target.db is not None)
    if target.sentinel is None:
        return access
    watcher = Dialer.of(target.sentinel.login, target.tls, 0)
    sentinels = tuple((watcher, address) for address in target.addresses)
    return replace(access, seeds=(), sentinel_name=target.sentinel.name, sentinels=sentinels)


def _from_cluster(client: Any) -> Access:
    nodes = sorted(client.get_nodes(), key=lambda node: node.name)
    remap = client.nodes_manager.address_remap or (lambda address: address)
    return Access(
        _borrowed(client.get_redis_connection(nodes[0]).connection_pool),
        tuple(Address(node.host, int(node.port)) for node in nodes),
        lambda announced: Address(*remap((announced.host, announced.port))),
    )


def _from_pool(pool: Any) -> Access:
    if not isinstance(pool, SentinelConnectionPool):
        return Access(_borrowed(pool), (_address(pool),))
    if not pool.is_master:
        try:
            return Access(_borrowed(pool), (Address(*next(pool.rotate_slaves())),))  # type: ignore[no-untyped-call]
        except redis.RedisError:
            raise FailedError("the sentinels name no server for this client") from None
    pools = [client.connection_pool for client in pool.sentinel_manager.sentinels]
    return Access(
        _borrowed(pool),
        (),
        sentinel_name=pool.service_name,
        sentinels=tuple((_borrowed(each), _address(each)) for each in pools),
    )


def _address(pool: Any) -> Address:
    settings = pool.connection_kwargs
    if "path" in settings:
        return Address(settings["path"], None)
    return Address(settings.get("host", "localhost"), int(settings.get("port", DEFAULT_PORT)))


def _borrowed(pool: Any) -> Dialer:
    """The pool's login, database and TLS; not its decoding, retries or timeouts."""
    kind = pool.connection_class
    if issubclass(kind, SentinelManagedConnection | redis.UnixDomainSocketConnection):
        kind = redis.SSLConnection if issubclass(kind, redis.SSLConnection) else redis.Connection
    settings = pool.connection_kwargs.items()
    return Dialer(kind, {k: v for k, v in settings if k in _BORROWED or k.startswith("ssl_")})
