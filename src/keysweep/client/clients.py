"""Copying the connections of the caller's own redis-py client, or refusing to.

keysweep opens connections of its own, from the settings of the client's pool. Those are right only
if no code of the caller's chooses another server, database or key, so each of these is checked.
"""

import inspect
import secrets
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

import redis
from redis.connection import AbstractConnection
from redis.sentinel import SentinelConnectionPool

from keysweep.client.address import Address
from keysweep.client.database import is_in_database
from keysweep.client.dial import Dialer, explain
from keysweep.client.target import DEFAULT_PORT
from keysweep.errors import FailedError, KeysweepError, RefusedError

_COPIED = (
    *("db", "username", "password", "credential_provider", "client_name", "socket_type"),
    *("encoding", "decode_responses", "redis_connect_func"),
)
# Overriding these cannot lead to another server. What they do to keys is checked.
_HARMLESS = {"send_command", "pack_command", "pack_commands", "read_response", "disconnect"}
_LENDING = ("get_connection", "make_connection")
_SENDING = ("execute_command", "_execute_command", "get", "exists")

_watching = threading.RLock()


def cannot_copy(why: str) -> RefusedError:
    return RefusedError(
        f"keysweep opens connections of its own, and cannot be sure that they would reach what "
        f"this client reaches: {why}. Pass a URL, a Target or a plain redis-py client of a real "
        "server, and give the keys as that server stores them"
    )


def pool_of(client: Any) -> Any:
    pool = getattr(client, "connection_pool", None)
    if not (issubclass(type(pool), redis.ConnectionPool) and hasattr(client, "connection")):
        raise cannot_copy("it has no redis-py connection pool (is it a mock?)")
    return pool


def address_of(pool: Any) -> Address:
    settings = pool.connection_kwargs
    if issubclass(pool.connection_class, redis.UnixDomainSocketConnection):
        return Address(str(settings.get("path", "")), None)
    return Address(settings.get("host", "localhost"), int(settings.get("port", DEFAULT_PORT)))


def dialer_of(pool: Any) -> Dialer:
    """The pool's login, database and TLS; not its retries or timeouts."""
    _require_known_connection(pool.connection_class)
    given = pool.connection_kwargs
    settings = {name: given[name] for name in _COPIED if name in given}
    if not issubclass(pool.connection_class, redis.SSLConnection):
        return Dialer(redis.Connection, settings)
    tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
    return Dialer(redis.SSLConnection, settings | tls)


def refuse_overrides(part: object, names: Collection[str]) -> None:
    if own := sorted((_overrides(type(part)) | vars(part).keys()) & set(names)):
        raise cannot_copy(f"its {type(part).__name__} has its own {own[0]}()")


def require_same_database(client: Any) -> None:
    """Ask the connection that the client's next command would use where it is."""
    pool = pool_of(client)
    if not (client.connection or _may_differ_from_its_settings(pool)):
        return
    db = int(pool.connection_kwargs.get("db") or 0)
    with _as_failure(), _next_connection(client) as connection:
        _require_as_configured(connection, pool)
        is_there = is_in_database(connection, db)
    if is_there is None:
        raise cannot_copy(
            "the server does not say which database its connection is in (allow it CLIENT INFO)"
        )
    if not is_there:
        raise RefusedError(
            f"the client was made for db {db}, but its connection is in another database, after "
            "a SELECT or through redis_connect_func. Make a client with db= set to the database "
            "that you mean, or pass a URL"
        )


def require_same_keys(client: Any, senders: list[Any]) -> None:
    """Code around a client may only measure it, or add a prefix to keys. Watch what it sends.

    `senders` are the clients that own its connections: itself, or one for each node of a cluster.
    """
    if _are_stock(client, _SENDING) and all(map(_sends_as_is, map(pool_of, senders))):
        return
    key = f"keysweep:{secrets.token_hex(8)}"  # no such key exists, so no idle time is reset
    for command in ("GET", "EXISTS"):
        with _as_failure(), _watched(senders) as sent, suppress(redis.ResponseError):
            try:
                getattr(client, command.lower())(key)
            except Exception:
                if not sent:  # else only the reply was not to its taste
                    raise
        words = b"".join(sent).split(b"\r\n")
        if b"SELECT" in map(bytes.upper, words):
            raise cannot_copy("it sends SELECT along with its commands")
        if command.encode() not in words:
            raise cannot_copy("its commands do not go through its connection pool (is it a mock?)")
        if key.encode() not in words:
            raise cannot_copy("it changes keys before it sends them, such as by adding a prefix")


def _is_redis_py(module: str) -> bool:
    return module.partition(".")[0] == "redis"


def _overrides(kind: type) -> set[str]:
    """The attributes of redis-py's classes that a subclass replaces."""
    own = {name for c in kind.__mro__[:-1] if not _is_redis_py(c.__module__) for name in vars(c)}
    stock = [c for c in kind.__mro__ if _is_redis_py(c.__module__)]
    methods = {name for c in stock for name, value in vars(c).items() if hasattr(value, "__get__")}
    return own & methods - {"__dict__", "__weakref__", "__repr__", "__del__"}


def _are_stock(part: object, names: Collection[str]) -> bool:
    """Whether nothing has replaced or wrapped these methods, on the object or on any class."""
    methods = [inspect.getattr_static(part, name, None) for name in names]
    return all(type(m) is FunctionType and _is_redis_py(m.__globals__["__name__"]) for m in methods)


def _require_known_connection(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, AbstractConnection)):
        raise cannot_copy("its connection class is not one of redis-py's")
    if own := sorted(_overrides(kind) - _HARMLESS):
        raise cannot_copy(f"its connection class {kind.__name__} has its own {own[0]}()")


def _sends_as_is(pool: Any) -> bool:
    return (
        _are_stock(pool, ["make_connection"])
        and not _overrides(type(pool))
        and _are_stock(pool.connection_class, _HARMLESS)
        and not pool.connection_kwargs.get("command_packer")
    )


def _may_differ_from_its_settings(pool: Any) -> bool:
    """A plain pool's new connections cannot, so one that is unused or used up is left alone."""
    if _overrides(type(pool)) or not _are_stock(pool, _LENDING):
        return True
    if pool.connection_kwargs.get("redis_connect_func"):
        return True
    if isinstance(pool, redis.BlockingConnectionPool):
        return any(list(pool.pool.queue))
    return bool(pool._available_connections)


def _require_as_configured(connection: Any, pool: Any) -> None:
    _require_known_connection(type(connection))
    if (connection.username or None) != (pool.connection_kwargs.get("username") or None):
        raise cannot_copy("its connection logs in as another user than its pool's settings name")
    if isinstance(pool, SentinelConnectionPool):
        return
    if isinstance(connection, redis.UnixDomainSocketConnection):
        address = Address(str(connection.path), None)
    else:
        address = Address(connection.host, int(connection.port))
    if address != address_of(pool):
        raise cannot_copy(f"it is connected to {address}, but its pool names {address_of(pool)}")


def _unwrapped(connection: Any) -> Any:
    """Client-side caching puts a proxy around each connection."""
    is_proxy = isinstance(connection, redis.connection.CacheProxyConnection)
    return connection._conn if is_proxy else connection


@contextmanager
def _next_connection(client: Any) -> Iterator[Any]:
    if client.connection:
        with client.single_connection_lock:
            yield _unwrapped(client.connection)
        return
    connection = client.connection_pool.get_connection()
    try:
        yield _unwrapped(connection)
    finally:
        client.connection_pool.release(connection)


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except KeysweepError:
        raise
    except Exception as error:  # the caller's code runs here, and may raise anything
        raise FailedError(f"cannot use the client's server: {explain(error)}") from None


@contextmanager
def _watched(senders: list[Any]) -> Iterator[list[bytes]]:
    """What this thread sends meanwhile. Other threads go on using the client undisturbed."""
    sent: list[bytes] = []
    thread = threading.get_ident()

    def tap(part: Any, name: str, see: Callable[[Any, Any], object]) -> None:
        method = getattr(part, name)

        def tapped(*arguments: Any, **options: Any) -> Any:
            answer = method(*arguments, **options)
            if threading.get_ident() == thread:
                see(arguments, answer)
            return answer

        if name in vars(part):
            taps.callback(setattr, part, name, method)
        else:
            taps.callback(delattr, part, name)
        setattr(part, name, tapped)

    def watch(connection: Any) -> None:
        tap(_unwrapped(connection), "send_packed_command", lambda given, _: sent.extend(given[0]))

    with _watching, ExitStack() as taps:
        for sender in senders:
            tap(sender.connection_pool, "get_connection", lambda _, connection: watch(connection))
            if sender.connection:
                watch(sender.connection)
        yield sent
