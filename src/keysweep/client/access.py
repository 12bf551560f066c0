"""Turning a URL, a Target or the caller's own redis-py client into a way to reach servers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import redis
from redis.client import Pipeline
from redis.cluster import ClusterPipeline, NodesManager
from redis.sentinel import SentinelConnectionPool

from keysweep.client import clients
from keysweep.client.address import Address
from keysweep.client.dial import Dialer
from keysweep.client.target import Target
from keysweep.errors import FailedError, RefusedError

AnyTarget = str | Target | redis.Redis | redis.RedisCluster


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
    def identity(self) -> str:
        """What makes two runs aim at the same place. It holds no credentials."""
        addresses = [*self.seeds, *(address for _, address in self.sentinels)]
        return repr((sorted(map(str, addresses)), self.sentinel_name, self.db))


def access_to(target: AnyTarget) -> Access:
    if isinstance(target, str):
        target = Target.from_url(target)
    if isinstance(target, Target):
        return _from_target(target)
    if isinstance(target, Pipeline | ClusterPipeline):
        raise RefusedError(
            "the target is a pipeline, but keysweep works at once and outside any transaction; "
            "pass the client that the pipeline was made from"
        )
    if isinstance(target, redis.RedisCluster):
        return _from_cluster(target)
    if isinstance(target, redis.Redis):
        return _from_client(target)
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


def _from_client(client: Any) -> Access:
    pool = clients.pool_of(client)
    dialer = clients.dialer_of(pool)
    if isinstance(pool, SentinelConnectionPool):
        access = _from_sentinels(pool, dialer)
    else:
        access = Access(dialer, (clients.address_of(pool),))
    clients.require_same_database(client)
    clients.require_same_keys(client, [client])
    return access


def _from_sentinels(pool: Any, dialer: Dialer) -> Access:
    manager = pool.sentinel_manager
    clients.refuse_overrides(manager, ("discover_master", "discover_slaves"))
    clients.refuse_overrides(pool, ("get_master_address", "rotate_slaves", "make_connection"))
    if not pool.is_master:
        try:
            return Access(dialer, (Address(*next(pool.rotate_slaves())),))
        except redis.RedisError:
            raise FailedError("the sentinels name no server for this client") from None
    pools = map(clients.pool_of, manager.sentinels)
    forced_host = manager._force_master_ip
    return Access(
        dialer,
        (),
        lambda announced: Address(forced_host or announced.host, announced.port),
        sentinel_name=pool.service_name,
        sentinels=tuple((clients.dialer_of(each), clients.address_of(each)) for each in pools),
    )


def _from_cluster(client: Any) -> Access:
    if not issubclass(type(getattr(client, "nodes_manager", None)), NodesManager):
        raise clients.cannot_copy("it knows no nodes (is it a mock?)")
    clients.refuse_overrides(client, ("on_connect",))
    nodes = sorted(client.get_nodes(), key=lambda node: node.name)
    senders = [client.get_redis_connection(node) for node in nodes]
    dialer = clients.dialer_of(clients.pool_of(senders[0]))
    failures = []
    for sender in senders:
        try:
            clients.require_same_database(sender)
        except FailedError as failure:  # the run knows how to wait for a node
            failures.append(failure)
    if len(failures) == len(senders):
        raise failures[0]
    clients.require_same_keys(client, senders)
    # The client's own function may also send READONLY, with which a demoted primary would answer.
    theirs = client.user_on_connect_func
    on_connect = {"redis_connect_func": theirs and partial(_log_in_and, theirs)}
    remap = client.nodes_manager.address_remap or (lambda address: address)
    return Access(
        replace(dialer, settings={**dialer.settings, **on_connect}),
        tuple(Address(node.host, int(node.port)) for node in nodes),
        lambda announced: Address(*remap((announced.host, announced.port))),
    )


def _log_in_and(then: Callable[[Any], None], connection: Any) -> None:
    connection.on_connect()
    then(connection)
