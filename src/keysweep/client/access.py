"""Turning a URL, a Target or the caller's own client into a way to reach servers."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from keysweep.client import borrowed
from keysweep.client.address import Address
from keysweep.client.dial import Dialer
from keysweep.client.patience import LEAST_WAIT_S, Patience
from keysweep.client.sentinel import FAILOVER_POLL_S
from keysweep.client.target import Target
from keysweep.client_libraries import (
    BlockingClient,
    classes,
    either,
    is_a,
    is_async,
    is_blocking,
    library_of,
    run_blocking,
    settled,
)
from keysweep.errors import FailedError, RefusedError
from keysweep.pace.settings import Pace, with_default_stall
from keysweep.text import show, to_bytes

AnyTarget = str | Target | BlockingClient

_GLANCE_S = 0.1  # for each further node of a cluster, once one has taken all the time


_target_of = lru_cache(16)(Target.from_url)


def as_announced(address: Address) -> Address:
    return address


@dataclass(frozen=True)
class Access:
    dialer: Dialer
    seeds: tuple[Address, ...]  # empty under Sentinel
    reach: Callable[[Address], Address] = as_announced
    sentinel_name: str | None = None
    sentinels: tuple[tuple[Dialer, Address], ...] = ()
    is_db_named: bool = True
    is_one_of_all: bool = False  # the command covers the server's other databases too
    timeout_s: float | None = None  # the socket_timeout of the caller's client

    @property
    def name(self) -> str:
        """The server as the user has named it."""
        if self.sentinel_name is None:
            return str(self.seeds[0])
        sentinels = ",".join(sorted(str(address) for _, address in self.sentinels))
        return f"{show(to_bytes(self.sentinel_name))} at {sentinels}"

    def for_call(self, patience: Patience, *, keeps: bool) -> "Access":
        patience.silent_since.update(self.dialer.patience.silent_since)  # as its check found
        own = partial(replace, patience=patience, keeps=keeps)
        sentinels = tuple((own(dialer), address) for dialer, address in self.sentinels)
        return replace(self, dialer=own(self.dialer), sentinels=sentinels)

    def in_database(self, db: int) -> "Access":
        """For a command that covers every database."""
        if self.dialer.settings.get("redis_connect_func"):
            raise RefusedError(
                "this client's redis_connect_func may choose a database of its own, so keysweep "
                "cannot use it for the others; pass a URL or a Target"
            )
        dialer = replace(self.dialer, settings={**self.dialer.settings, "db": db})
        return replace(self, dialer=dialer, is_db_named=True, is_one_of_all=True)

    @property
    def db(self) -> int:
        return int(self.dialer.settings.get("db") or 0)

    @property
    def identity(self) -> str:
        """Equal for two runs with the same target. It holds no credentials."""
        addresses = [*self.seeds, *(address for _, address in self.sentinels)]
        return repr((sorted(map(str, addresses)), self.sentinel_name, self.db))


def access_to(target: AnyTarget | Access, pace: Pace | None = None) -> Access:
    """The `pace` limits how long a client's server is waited for."""
    if isinstance(target, Access):
        return target
    if isinstance(target, str):
        target = _target_of(target)
    if isinstance(target, Target):
        return _from_target(target)
    if is_async(target):
        _refuse_pipeline(target)
        raise RefusedError(
            "the target is an asyncio client, and this call blocks; "
            "await the call of the same name in keysweep.aio"
        )
    if not is_blocking(target):
        raise RefusedError(
            "the target must be a URL, a Target, or a client of redis-py or valkey-py"
        )
    return run_blocking(access_through(target, pace))


async def access_through(client: Any, pace: Pace | None = None) -> Access:
    """For an asyncio client, await this on the client's own event loop."""
    _refuse_pipeline(client)
    if not is_a(client, either("RedisCluster")):
        return await _from_client(client, pace)
    if not issubclass(type(getattr(client, "nodes_manager", None)), either("cluster.NodesManager")):
        raise borrowed.cannot_copy("it knows no nodes (is it a mock?)")
    borrowed.refuse_overrides(client, ("on_connect",))
    dialer, timeout_s = await (_of_async_cluster if is_async(client) else _of_cluster)(client, pace)
    nodes = sorted(client.get_nodes(), key=lambda node: node.name)
    remap = client.nodes_manager.address_remap
    return Access(
        dialer,
        tuple(Address(node.host, int(node.port)) for node in nodes),
        (lambda at: Address(*remap((at.host, at.port)))) if remap else as_announced,
        timeout_s=timeout_s,
    )


def _wait_s(pace: Pace | None, timeout_s: float | None) -> float:
    pace = with_default_stall(pace, timeout_s)
    return min(max(pace.max_stall, LEAST_WAIT_S), pace.max_time or math.inf)


def _refuse_pipeline(client: object) -> None:
    if is_a(client, either("client.Pipeline") + either("cluster.ClusterPipeline")):
        raise RefusedError(
            "the target is a pipeline, but keysweep runs its commands outside any transaction; "
            "pass the client that the pipeline was made from"
        )


def _from_target(target: Target) -> Access:
    if target.tls and target.addresses[0].port is None:
        raise RefusedError("a Unix socket does not use TLS; remove the TLS options")
    dialer = Dialer.of(target.login, target.tls, target.db or 0)
    access = Access(dialer, target.addresses, target.reach, is_db_named=target.db is not None)
    if target.sentinel is None:
        return access
    sentinel_dialer = Dialer.of(target.sentinel.login, target.tls, 0)
    sentinels = tuple((sentinel_dialer, address) for address in target.addresses)
    return replace(access, seeds=(), sentinel_name=target.sentinel.name, sentinels=sentinels)


async def _from_client(client: Any, pace: Pace | None) -> Access:
    pool = borrowed.pool_of(client)
    dialer, timeout_s = _dialer_of(pool), _timeout_of(pool)
    if isinstance(pool, either("SentinelConnectionPool")):
        access = replace(await _from_sentinels(pool, dialer), timeout_s=timeout_s)
    else:
        access = Access(dialer, (borrowed.address_of(pool),), timeout_s=timeout_s)
    wait_s = _wait_s(pace, timeout_s)
    until = time.monotonic() + wait_s
    while True:
        tried_at = time.monotonic()
        try:
            await _check(client, access, pace, wait_s)
            return access
        except FailedError as error:
            is_away = isinstance(error.__context__, classes("ConnectionError", "TimeoutError"))
            is_rejected = isinstance(error.__context__, classes("AuthenticationError"))
            wait_s = until - time.monotonic() - FAILOVER_POLL_S
            if not (access.sentinels and is_away and wait_s > 0) or is_rejected:
                raise
        dialer.patience.note_silence(access.name, time.monotonic() - tried_at)
        await settled((asyncio.sleep if is_async(client) else time.sleep)(FAILOVER_POLL_S))


async def _check(client: Any, access: Access, pace: Pace | None, wait_s: float) -> None:
    dialer = access.dialer

    async def check() -> None:
        dialer.client_since[:] = await borrowed.require_same_database(client, wait_s)

    if pace and access.seeds and dialer.is_far(access.seeds[0]) and borrowed.is_plain(client):
        dialer.checks.append(lambda: run_blocking(check()))
    else:
        await check()
    try_first = partial(_require_answer, access, wait_s) if is_blocking(client) else None
    await borrowed.require_same_keys(client, [client], wait_s, try_first)


def _require_answer(access: Access, wait_s: float) -> None:
    """A blocking client that connects to a silent server cannot be cut short, and we can."""
    patience = Patience(max_stall_s=lambda: wait_s)
    for address in access.seeds:
        replace(access.dialer, patience=patience).dial(address).close()


def _dialer_of(pool: Any) -> Dialer:
    return borrowed.dialer_of(pool.connection_class, pool.connection_kwargs, pool)


def _timeout_of(pool: Any) -> float | None:
    return borrowed.timeout_of(pool.connection_class, pool.connection_kwargs)


async def _from_sentinels(pool: Any, dialer: Dialer) -> Access:
    manager = pool.sentinel_manager
    borrowed.refuse_overrides(manager, ("discover_master", "discover_slaves"))
    borrowed.refuse_overrides(pool, ("get_master_address", "rotate_slaves", "make_connection"))
    if not pool.is_master:
        return Access(dialer, (await _next_replica(pool),))
    pools = map(borrowed.pool_of, manager.sentinels)
    # redis-py has no public name for this setting, and valkey-py lacks it.
    forced_host = getattr(manager, "_force_master_ip", None)
    return Access(
        dialer,
        (),
        (lambda at: Address(forced_host, at.port)) if forced_host else as_announced,
        sentinel_name=pool.service_name,
        sentinels=tuple((_dialer_of(each), borrowed.address_of(each)) for each in pools),
    )


async def _next_replica(pool: Any) -> Address:
    replicas: Any = pool.rotate_slaves()
    try:
        is_blocking_pool = isinstance(pool, classes("SentinelConnectionPool"))
        return Address(*(next(replicas) if is_blocking_pool else await anext(replicas)))
    except classes("RedisError"):
        raise FailedError(
            "the sentinels know no server for this client; check its service name"
        ) from None


async def _of_cluster(client: Any, pace: Pace | None) -> tuple[Dialer, float | None]:
    is_valkey = library_of(type(client)).__name__ == "valkey"
    client_of = client.get_valkey_connection if is_valkey else client.get_redis_connection
    node_clients = [client_of(node) for node in client.get_nodes()]
    pool = borrowed.pool_of(node_clients[0])
    dialer, timeout_s, failures = _dialer_of(pool), _timeout_of(pool), []
    until = time.monotonic() + _wait_s(pace, timeout_s)
    for node_client in node_clients:
        began_at = time.monotonic()
        try:
            await borrowed.require_same_database(
                node_client, max(_GLANCE_S, until - time.monotonic())
            )
        except FailedError as failure:  # a run can wait for one node to come back
            failures.append(failure)
            address = borrowed.address_of(borrowed.pool_of(node_client))
            dialer.patience.note_silence(str(address), time.monotonic() - began_at)
    if len(failures) == len(node_clients):
        raise failures[0]
    await borrowed.require_same_keys(client, node_clients, math.inf)
    # The cluster's on_connect is left out: it may send READONLY, which would hide a failover.
    user_function = client.user_on_connect_func
    on_connect = {"redis_connect_func": user_function and partial(_log_in_then_call, user_function)}
    return replace(dialer, settings={**dialer.settings, **on_connect}), timeout_s


async def _of_async_cluster(client: Any, pace: Pace | None) -> tuple[Dialer, float | None]:
    """Such a client takes no database and no connect function; its own only sends READONLY."""
    given = client.connection_kwargs
    settings = {name: given[name] for name in given if not name.endswith("_connect_func")}
    dialer = borrowed.dialer_of(given["connection_class"], settings, client)
    timeout_s = borrowed.timeout_of(given["connection_class"], given)
    with borrowed.errors_as_failure():
        async with asyncio.timeout(_wait_s(pace, timeout_s)):
            await client.initialize()
    await borrowed.require_same_keys(client, [], _wait_s(pace, timeout_s))
    return dialer, timeout_s


def _log_in_then_call(function: Callable[[Any], None], connection: Any) -> None:
    connection.on_connect()
    function(connection)
