"""The clients that callers bring: those of redis-py and of its fork valkey-py, blocking or asyncio.

Code that serves both kinds is written once, as a coroutine that awaits `settled(...)`. With a
blocking client it never suspends, so `run_blocking` runs it without an event loop.
"""

import sys
from collections.abc import Coroutine
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import redis

T = TypeVar("T")

PACKAGES = ("redis", "valkey")


# Protocols, so that a caller's type checker does not need valkey-py.
class BlockingClient(Protocol):
    """A `Redis`, `RedisCluster`, `Valkey` or `ValkeyCluster`."""

    def execute_command(self, *args: Any, **options: Any) -> Any: ...
    def __enter__(self) -> Any: ...


class AsyncClient(Protocol):
    """The same, from `redis.asyncio` or `valkey.asyncio`."""

    def execute_command(self, *args: Any, **options: Any) -> Any: ...
    def __aenter__(self) -> Any: ...


def classes(*paths: str) -> tuple[Any, ...]:
    """What each library has at these paths, such as "exceptions.TimeoutError".

    In valkey-py, `Redis` in a name is `Valkey`. It counts only once the caller has imported it.
    """
    return _classes(paths, PACKAGES if sys.modules.get("valkey") else PACKAGES[:1])


@cache
def _classes(paths: tuple[str, ...], packages: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(
        attrgetter(path.replace("Redis", package.title()))(import_module(package))
        for package in packages
        for path in paths
    )


def either(path: str) -> tuple[Any, ...]:
    """The blocking and the asyncio classes at this path."""
    return classes(path, f"asyncio.{path}")


def is_a(client: object, kinds: tuple[type, ...]) -> bool:
    """`isinstance` is slow with redis-py's clients, which derive from protocols."""
    return not set(client.__class__.__mro__).isdisjoint(kinds)


def is_blocking(client: object) -> bool:
    return is_a(client, classes("Redis", "RedisCluster"))


def is_async(client: object) -> bool:
    return is_a(client, classes("asyncio.Redis", "asyncio.RedisCluster"))


def library_of(kind: type) -> Any:
    """The package that a class comes from, or that it derives from."""
    packages = (each.__module__.partition(".")[0] for each in kind.__mro__)
    return sys.modules[next(name for name in packages if name in PACKAGES)]


async def take_connection(pool: Any) -> Any:
    """Give it back with `pool.release`."""
    # redis-py 5.2 and valkey-py require a command's name. Later redis-py warns if it gets one.
    needs_name = library_of(type(pool)) is not redis or redis.VERSION < (5, 3)
    return await settled(pool.get_connection("PING") if needs_name else pool.get_connection())


async def settled(returned: Any) -> Any:
    """What a call on a client has returned, awaited if the client is async."""
    return await returned if hasattr(type(returned), "__await__") else returned


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking client has suspended")
