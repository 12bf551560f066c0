"""Copying the connection settings of a redis-py client that the caller has passed in.

keysweep opens its own connections, using the settings of the client's pool. That is only safe if
the caller's code does not change the server, the database or the keys, so each is checked, and the
client is refused if in doubt.
"""

import inspect
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

import redis
from redis.connection import AbstractConnection
from redis.sentinel import SentinelConnectionPool
from redis.utils import str_if_bytes

from keysweep.client.address import Address
from keysweep.client.dial import Dialer, explain
from keysweep.client.login import CONNECT_TIMEOUT_S
from keysweep.client.target import DEFAULT_PORT
from keysweep.client.tls import SUPPORTED_CLIENT_OPTIONS, tls_for_client
from keysweep.errors import FailedError, KeysweepError, RefusedError

_COPIED_SETTINGS = (
    *("db", "username", "password", "credential_provider", "client_name", "socket_type"),
    *("encoding", "decode_responses", "redis_connect_func"),
)
# Overriding these cannot lead to another server. What they do to keys is checked.
_SAFE_TO_OVERRIDE = {"send_command", "pack_command", "pack_commands", "read_response", "disconnect"}
_POOL_METHODS = ("get_connection", "make_connection")
_COMMAND_METHODS = ("execute_command", "_execute_command", "get", "exists")

_recording_lock = threading.RLock()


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
    settings = {name: given[name] for name in _COPIED_SETTINGS if name in given}
    if not issubclass(pool.connection_class, redis.SSLConnection):
        return Dialer(settings)
    tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
    if unsupported := sorted(n for n in tls.keys() - SUPPORTED_CLIENT_OPTIONS if tls[n]):
        raise RefusedError(
            f"the client sets {unsupported[0]}, which keysweep cannot apply to its own "
            "connections. Pass a URL, a Target or a client without that setting"
        )
    return Dialer(settings, tls_for_client(tls))


def refuse_overrides(owner: object, names: Collection[str]) -> None:
    if own := sorted((_overrides(type(owner)) | vars(owner).keys()) & set(names)):
        raise cannot_copy(f"its {type(owner).__name__} has its own {own[0]}()")


def require_same_database(client: Any) -> None:
    """Check the database of the connection that the client's next command would use."""
    pool = pool_of(client)
    if not (client.connection or _may_differ_from_its_settings(pool)):
        return
    db = int(pool.connection_kwargs.get("db") or 0)
    with _errors_as_failure(), _next_connection(client) as connection:
        _require_as_configured(connection, pool)
        is_in_db = _is_in_database(connection, db)
    if is_in_db is None:
        raise cannot_copy(
            "the server does not say which database its connection is in (allow it CLIENT INFO)"
        )
    if not is_in_db:
        raise RefusedError(
            f"the client was made for db {db}, but its connection is in another database, after "
            "a SELECT or through redis_connect_func. Make a client with db= set to the database "
            "that you mean, or pass a URL"
        )


def require_same_keys(client: Any, node_clients: list[Any]) -> None:
    """A wrapper may just collect metrics, or it may add a key prefix. Check what it sends.

    `node_clients` own the connections: the client itself, or one for each node of a cluster.
    """
    if _are_unpatched(client, _COMMAND_METHODS) and all(
        map(_sends_unchanged, map(pool_of, node_clients))
    ):
        return
    key = f"keysweep:{secrets.token_hex(8)}"  # no such key exists, so no idle time is reset
    for command in ("GET", "EXISTS"):
        with (
            _errors_as_failure(),
            _record_sent_bytes(node_clients) as sent,
            suppress(redis.ResponseError),
        ):
            try:
                getattr(client, command.lower())(key)
            except Exception:
                if not sent:  # otherwise it only failed to handle the reply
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
    original = [c for c in kind.__mro__ if _is_redis_py(c.__module__)]
    methods = {
        name for c in original for name, value in vars(c).items() if hasattr(value, "__get__")
    }
    return own & methods - {"__dict__", "__weakref__", "__repr__", "__del__"}


def _are_unpatched(owner: object, names: Collection[str]) -> bool:
    """Whether nothing has replaced or wrapped these methods, on the object or on any class."""
    methods = [inspect.getattr_static(owner, name, None) for name in names]
    return all(type(m) is FunctionType and _is_redis_py(m.__globals__["__name__"]) for m in methods)


def _require_known_connection(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, AbstractConnection)):
        raise cannot_copy("its connection class is not one of redis-py's")
    if own := sorted(_overrides(kind) - _SAFE_TO_OVERRIDE):
        raise cannot_copy(f"its connection class {kind.__name__} has its own {own[0]}()")


def _sends_unchanged(pool: Any) -> bool:
    return (
        _are_unpatched(pool, ["make_connection"])
        and not _overrides(type(pool))
        and _are_unpatched(pool.connection_class, _SAFE_TO_OVERRIDE)
        and not pool.connection_kwargs.get("command_packer")
    )


def _may_differ_from_its_settings(pool: Any) -> bool:
    """A plain pool's new connections match its settings, so only idle ones need a check."""
    if _overrides(type(pool)) or not _are_unpatched(pool, _POOL_METHODS):
        return True
    if pool.connection_kwargs.get("redis_connect_func"):
        return True
    if isinstance(pool, redis.BlockingConnectionPool):
        return any(list(pool.pool.queue))
    return bool(pool._available_connections)  # no public name tells this without connecting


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
    return connection._conn if is_proxy else connection  # the proxy hides the user and the class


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
def _errors_as_failure() -> Iterator[None]:
    try:
        yield
    except KeysweepError:
        raise
    except Exception as error:  # the caller's code runs here, and may raise anything
        raise FailedError(f"cannot use the client's server: {explain(error)}") from None


@contextmanager
def _record_sent_bytes(node_clients: list[Any]) -> Iterator[list[bytes]]:
    """Collect what this thread sends inside the block. Other threads are not affected."""
    sent: list[bytes] = []
    thread = threading.get_ident()

    def hook(owner: Any, name: str, observe: Callable[[Any, Any], object]) -> None:
        method = getattr(owner, name)

        def hooked(*arguments: Any, **options: Any) -> Any:
            returned = method(*arguments, **options)
            if threading.get_ident() == thread:
                observe(arguments, returned)
            return returned

        if name in vars(owner):
            undo.callback(setattr, owner, name, method)
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, hooked)

    def watch(connection: Any) -> None:
        hook(_unwrapped(connection), "send_packed_command", lambda args, _: sent.extend(args[0]))

    with _recording_lock, ExitStack() as undo:
        for node_client in node_clients:
            hook(
                node_client.connection_pool,
                "get_connection",
                lambda _, connection: watch(connection),
            )
            if node_client.connection:
                watch(node_client.connection)
        yield sent


def _is_in_database(connection: Any, db: int) -> bool | None:
    """Ask the server, because redis-py does not track SELECT. None if the server cannot tell."""
    (client,) = _ask(connection, ("CLIENT", "INFO"))
    if found := re.search(r" db=(\d+)", client):
        return int(found[1]) == db
    # An ACL or a proxy hides CLIENT INFO. No database is -1, so this SELECT changes nothing.
    selected, size, keyspace = _ask(connection, ("SELECT", -1), ("DBSIZE",), ("INFO", "keyspace"))
    if re.search("no permissions|unknown command|not allowed", selected):
        return db == 0
    if not size.isdigit() or "# Keyspace" not in keyspace:
        return None
    sizes = {int(number): keys for number, keys in re.findall(r"db(\d+):keys=(\d+)", keyspace)}
    others_of_same_size = [
        number for number, keys in sizes.items() if keys == size and number != db
    ]
    if sizes.get(db, "0") != size:
        return False if others_of_same_size or size == "0" else None
    return None if others_of_same_size else True


def _ask(connection: Any, *commands: tuple[str | int, ...]) -> list[str]:
    """Each reply or error as text. Sent in one write, so that no other client comes between."""
    replies = []
    try:
        connection.send_packed_command([b"".join(connection.pack_commands(commands))])
        if not connection.can_read(timeout=CONNECT_TIMEOUT_S):  # the client may have no timeout
            raise redis.TimeoutError("Timeout reading from socket")
        for _ in commands:
            try:
                replies.append(str(str_if_bytes(connection.read_response())))
            except redis.ResponseError as error:
                replies.append(str(error))
    except BaseException:
        connection.disconnect()  # otherwise the client would read our reply as its own
        raise
    return replies
