"""Copying the connection settings of a client that the caller has passed in.

keysweep opens its own connections, using the settings of the client's pool. That is only safe if
the caller's code does not change the server, the database or the keys, so each is checked, and the
client is refused if in doubt.
"""

import asyncio
import inspect
import re
import secrets
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any, Self

import redis
from redis.connection import CacheProxyConnection
from redis.utils import str_if_bytes

from keysweep.client.address import Address
from keysweep.client.dial import CONNECT_TIMEOUT_S, Dialer, explain
from keysweep.client.target import DEFAULT_PORT
from keysweep.client.tls import SUPPORTED_CLIENT_OPTIONS, ClientTls
from keysweep.client_libraries import (
    PACKAGES,
    classes,
    either,
    is_async,
    library_of,
    settled,
    take_connection,
)
from keysweep.errors import FailedError, KeysweepError, RefusedError

_at = lru_cache(256)(Address)  # which checks its text, and works out how to show it
_installing = threading.Lock()
_current: "ContextVar[Recording | None]" = ContextVar("keysweep_recording", default=None)

_COPIED_SETTINGS = (
    *("db", "username", "password", "credential_provider", "client_name", "socket_type"),
    *("encoding", "decode_responses"),
)
# Overriding these cannot lead to another server. What they do to keys is checked.
_SAFE_TO_OVERRIDE = {"send_command", "pack_command", "pack_commands", "read_response", "disconnect"}
_POOL_METHODS = ("get_connection", "make_connection")
_COMMAND_METHODS = ("execute_command", "_execute_command", "get", "exists")


class Tap:
    """Stands in for a method of one object, for as long as any recording needs it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.users = 0
        self._owner, self._name = owner, name
        self._method = getattr(owner, name)
        self._was_on_the_object = name in vars(owner)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        recording = _current.get()
        observer = recording.observers.get(self) if recording else None
        if observer:
            return observer(self._method, *arguments, **options)
        return self._method(*arguments, **options)

    def release(self) -> None:
        with _installing:
            self.users -= 1
            if self.users:
                return
            if self._was_on_the_object:
                setattr(self._owner, self._name, self._method)
            else:
                delattr(self._owner, self._name)


class Recording:
    """Collects the words that this thread or task sends inside the `with` block."""

    def __init__(self, before_connecting: Callable[[], None] | None) -> None:
        self._before_connecting = before_connecting
        self.words: list[bytes] = []
        self.observers: dict[Tap, Callable[..., Any]] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._undo.callback(_current.reset, _current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        self.observers.clear()
        self._undo.close()

    def watch_client(self, client: Any) -> None:
        pool = client.connection_pool
        self._tap(pool, "get_connection", partial(self._on_get_connection, pool))
        if client.connection:
            self._watch_connection(client.connection)

    def watch_async_cluster(self, client: Any) -> None:
        """Its nodes have no pool to watch. This method hands each command to one of them."""
        self._tap(client, "_execute_command", self._on_command)

    def _watch_connection(self, connection: Any) -> Any:
        self._tap(unwrapped(connection), "send_packed_command", self._on_send)
        return connection

    def _on_get_connection(self, pool: Any, method: Any, *arguments: Any, **options: Any) -> Any:
        async def watched() -> Any:
            return self._watch_connection(await returned)

        if self._before_connecting and not _is_connected(_idle_connection(pool)):
            self._before_connecting()
        returned = method(*arguments, **options)
        return watched() if inspect.isawaitable(returned) else self._watch_connection(returned)

    def _on_send(self, method: Any, packed: Any, *arguments: Any, **options: Any) -> Any:
        self.words += (packed if isinstance(packed, bytes) else b"".join(packed)).split(b"\r\n")
        return method(packed, *arguments, **options)

    def _on_command(self, method: Any, node: Any, *words: Any, **options: Any) -> Any:
        self.words += [word if isinstance(word, bytes) else str(word).encode() for word in words]
        return method(node, *words, **options)

    def _tap(self, owner: Any, name: str, observer: Callable[..., Any]) -> None:
        with _installing:
            tap = vars(owner).get(name)
            if not isinstance(tap, Tap):
                tap = Tap(owner, name)
                setattr(owner, name, tap)
            tap.users += 1
        self._undo.callback(tap.release)
        self.observers[tap] = observer


def unwrapped(connection: Any) -> Any:
    """redis-py's client-side caching puts a proxy around each connection."""
    is_proxy = isinstance(connection, CacheProxyConnection)
    return connection._conn if is_proxy else connection  # the proxy hides the user and the class


def cannot_copy(why: str) -> RefusedError:
    return RefusedError(
        f"keysweep opens connections of its own, and cannot be sure that they would reach what "
        f"this client reaches: {why}. Pass a URL, a Target or a plain redis-py client of a real "
        "server, and give the keys as that server stores them"
    )


def pool_of(client: Any) -> Any:
    pool = getattr(client, "connection_pool", None)
    if not (issubclass(type(pool), either("ConnectionPool")) and hasattr(client, "connection")):
        raise cannot_copy("it has no redis-py connection pool (is it a mock?)")
    return pool


def address_of(pool: Any) -> Address:
    settings = pool.connection_kwargs
    if issubclass(pool.connection_class, either("UnixDomainSocketConnection")):
        return Address(str(settings.get("path", "")), None)
    return _at(settings.get("host", "localhost"), int(settings.get("port", DEFAULT_PORT)))


def timeout_of(kind: Any, given: Mapping[str, Any]) -> float | None:
    """How long such connections wait for a reply."""
    timeout_s = given.get("socket_timeout", _default_timeout_s(kind))
    return timeout_s if isinstance(timeout_s, int | float) and timeout_s > 0 else None


@cache
def _default_timeout_s(kind: type) -> object:
    """From redis-py 8 there is one."""
    base: Any = next(each for each in kind.__mro__ if each.__name__ == "AbstractConnection")
    return inspect.signature(base.__init__).parameters["socket_timeout"].default


@dataclass(frozen=True)
class _AwaitedCredentials:
    """Asks an asyncio client's provider on its event loop, which is awaiting our thread."""

    provider: Any
    loop: asyncio.AbstractEventLoop

    def get_credentials(self) -> Any:
        asking = asyncio.run_coroutine_threadsafe(self.provider.get_credentials_async(), self.loop)
        try:
            return asking.result(CONNECT_TIMEOUT_S)
        finally:
            asking.cancel()


def dialer_of(kind: Any, given: Mapping[str, Any], owner: object) -> Dialer:
    """The login, database and TLS of such connections. Ours are kept no longer than `owner`."""
    _require_known_connection(kind)
    settings = {name: given[name] for name in _COPIED_SETTINGS if name in given}
    is_awaited = issubclass(kind, classes("asyncio.connection.AbstractConnection"))
    provider = settings.get("credential_provider")
    if is_awaited and provider and not _are_unpatched(provider, ["get_credentials_async"]):
        settings["credential_provider"] = _AwaitedCredentials(provider, asyncio.get_running_loop())
    if function := _connect_function(given):
        if is_awaited:
            raise cannot_copy("it has an async redis_connect_func, which keysweep cannot run")
        settings["redis_connect_func"] = function
    if not issubclass(kind, either("SSLConnection")):
        return Dialer(settings, is_wanted=weakref.ref(owner))
    tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
    if unsupported := sorted(n for n in tls.keys() - SUPPORTED_CLIENT_OPTIONS if tls[n]):
        raise RefusedError(
            f"the client sets {unsupported[0]}, which keysweep cannot apply to its own "
            "connections. Pass a URL, a Target or a client without that setting"
        )
    return Dialer(settings, ClientTls.of(tls, library_of(kind)), is_wanted=weakref.ref(owner))


def _connect_function(settings: Mapping[str, Any]) -> Any:
    return settings.get("redis_connect_func") or settings.get("valkey_connect_func")


def refuse_overrides(owner: object, names: Collection[str]) -> None:
    if own := sorted((_overrides(type(owner)) | vars(owner).keys()) & set(names)):
        raise cannot_copy(f"its {type(owner).__name__} has its own {own[0]}()")


async def require_same_database(client: Any, wait_s: float) -> list[float]:
    """Check the connection that the client would use next. It returns `Dialer.client_since`."""
    pool = pool_of(client)
    if not (client.connection or _may_differ_from_its_settings(pool)):
        return []
    db = int(pool.connection_kwargs.get("db") or 0)
    with errors_as_failure():
        async with _next_connection(client) as connection:
            _require_as_configured(connection, pool)
            (info,) = await _ask(connection, wait_s, ("CLIENT", "INFO"))
            is_in_db = await _is_in_database(connection, info, db, wait_s)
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
    return [_first_seen(each) for each in re.findall(r"\bid=\d+ addr=\S+", info)]


@lru_cache(maxsize=1024)
def _first_seen(_connection: str) -> float:
    return time.monotonic()


async def require_same_keys(
    client: Any,
    node_clients: list[Any],
    wait_s: float,
    before_connecting: Callable[[], None] | None = None,
) -> None:
    """A wrapper may just collect metrics, or it may add a key prefix. Check what it sends.

    `node_clients` own the connections: the client itself, or one for each node of a cluster.
    An async cluster has none. `wait_s` can only cut an asyncio client short.
    """
    if not node_clients:
        _require_plain_nodes(client)
    if _are_unpatched(client, _COMMAND_METHODS) and all(
        map(_sends_unchanged, map(pool_of, node_clients))
    ):
        return
    key = f"keysweep:{secrets.token_hex(8)}"  # no such key exists, so no idle time is reset
    # An async cluster sends EXISTS in a pipeline, which cannot be recorded.
    for command in ("GET", "EXISTS" if node_clients else "TTL"):
        recording = Recording(before_connecting)
        with errors_as_failure(), recording, suppress(*classes("ResponseError")):
            words = recording.words
            for node_client in node_clients:
                recording.watch_client(node_client)
            if not node_clients:
                recording.watch_async_cluster(client)
            try:
                reply = getattr(client, command.lower())(key)
                await (_within(wait_s, reply) if is_async(client) else settled(reply))
            except Exception:
                if not words:  # otherwise it only failed to handle the reply
                    raise
        if b"SELECT" in map(bytes.upper, words):
            raise cannot_copy("it sends SELECT along with its commands")
        if command.encode() not in words:
            raise cannot_copy("its commands do not go through its connection pool (is it a mock?)")
        if key.encode() not in words:
            raise cannot_copy("it changes keys before it sends them, such as by adding a prefix")


async def _within(seconds: float, reply: Any) -> None:
    try:
        await asyncio.wait_for(settled(reply), seconds)
    except TimeoutError:
        raise redis.TimeoutError("Timeout reading from socket") from None


def _require_plain_nodes(client: Any) -> None:
    """What happens below an async cluster's `_execute_command` cannot be recorded."""
    is_recorded = isinstance(vars(client).get("_execute_command"), Tap)
    if not (
        _are_unpatched(type(client) if is_recorded else client, ["_execute_command"])
        and all(_are_unpatched(node, ["execute_command"]) for node in client.get_nodes())
        and _are_unpatched(client.connection_kwargs["connection_class"], _SAFE_TO_OVERRIDE)
    ):
        raise cannot_copy("other code has changed how its nodes send commands")


def is_plain(client: Any) -> bool:
    """Whether any thread may check it, at any moment."""
    return not (is_async(client) or client.connection) and _sends_unchanged(pool_of(client))


@cache
def _is_redis_py(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def _overrides(kind: type) -> set[str]:
    """The attributes of redis-py's classes that a subclass replaces."""
    if _is_redis_py(kind.__module__):
        return set()
    own = {name for c in kind.__mro__[:-1] if not _is_redis_py(c.__module__) for name in vars(c)}
    original = [c for c in kind.__mro__ if _is_redis_py(c.__module__)]
    methods = {
        name for c in original for name in own & vars(c).keys() if hasattr(vars(c)[name], "__get__")
    }
    return methods - {"__dict__", "__weakref__", "__repr__", "__del__"}


def _are_unpatched(owner: object, names: Collection[str]) -> bool:
    """Whether nothing has replaced or wrapped these methods, on the object or on any class."""
    places = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    unseen = set(names)  # not every client has each of them
    for place in places:  # `inspect.getattr_static` takes a tenth of a small delete's time
        stored = getattr(place, "__dict__", {})
        for name in stored.keys() & unseen:
            unseen.remove(name)
            method = stored[name]
            if not (type(method) is FunctionType and _is_redis_py(method.__globals__["__name__"])):
                return False
        if not unseen:
            break
    return True


def _require_known_connection(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, either("connection.AbstractConnection"))):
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
    if _connect_function(pool.connection_kwargs):
        return True
    if not (connection := _idle_connection(pool)):
        return False
    if _is_connected(connection):
        return True
    # Connecting it could block for as long as the client's own timeouts and retries allow.
    _require_as_configured(connection, pool)
    return int(connection.db or 0) != int(pool.connection_kwargs.get("db") or 0)


def _idle_connection(pool: Any) -> Any:
    """The one that it would give out next, if any."""
    if isinstance(pool, classes("BlockingConnectionPool")):
        idle = pool.pool.queue[-1:] if isinstance(pool.pool.queue, list) else [*pool.pool.queue][:1]
    else:
        idle = pool._available_connections[-1:]  # no public name tells this without connecting
    return unwrapped(idle[0]) if idle else None


def _is_connected(connection: Any) -> bool:
    return bool(getattr(connection, "_sock", None) or getattr(connection, "is_connected", False))


def _require_as_configured(connection: Any, pool: Any) -> None:
    _require_known_connection(type(connection))
    if (connection.username or None) != (pool.connection_kwargs.get("username") or None):
        raise cannot_copy("its connection logs in as another user than its pool's settings name")
    if isinstance(pool, either("SentinelConnectionPool")):
        return
    if (address := _address(connection)) != address_of(pool):
        raise cannot_copy(f"it is connected to {address}, but its pool names {address_of(pool)}")


def _address(connection: Any) -> Address:
    if isinstance(connection, either("UnixDomainSocketConnection")):
        return Address(str(connection.path), None)
    return _at(connection.host, int(connection.port))


@asynccontextmanager
async def _next_connection(client: Any) -> AsyncIterator[Any]:
    if not client.connection:
        connection = await take_connection(client.connection_pool)
        try:
            yield unwrapped(connection)
        finally:
            await settled(client.connection_pool.release(connection))
    elif is_async(client):
        async with client._single_conn_lock:  # it has no public name
            yield client.connection
    else:
        # In redis-py 5.2 and valkey-py, such a client has no lock, and belongs to one thread.
        with getattr(client, "single_connection_lock", nullcontext()):
            yield unwrapped(client.connection)


@contextmanager
def errors_as_failure() -> Iterator[None]:
    try:
        yield
    except KeysweepError:
        raise
    except Exception as error:  # the caller's code runs here, and may raise anything
        if isinstance(error.__cause__, classes("RedisError")):  # why a cluster reached no node
            error = error.__cause__
        raise FailedError(f"cannot use the client's server: {explain(error)}") from None


async def _is_in_database(connection: Any, info: str, db: int, wait_s: float) -> bool | None:
    """Ask the server, because redis-py does not track SELECT. None if the server cannot tell."""
    if found := re.search(r" db=(\d+)", info):
        return int(found[1]) == db
    # An ACL or a proxy hides CLIENT INFO. No database is -1, so this SELECT changes nothing.
    selected, size, keyspace = await _ask(
        connection, wait_s, ("SELECT", -1), ("DBSIZE",), ("INFO", "keyspace")
    )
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


async def _ask(connection: Any, wait_s: float, *commands: tuple[str | int, ...]) -> list[str]:
    """Each reply or error as text. Sent in one write, so that no other client comes between."""
    replies = []
    try:
        packed = b"".join(connection.pack_commands(commands))
        await settled(connection.send_packed_command([packed], check_health=False))
        async with _reply_timeout(connection, min(wait_s, CONNECT_TIMEOUT_S)):
            for _ in commands:
                try:
                    replies.append(str(str_if_bytes(await settled(connection.read_response()))))
                except classes("ResponseError") as error:
                    replies.append(str(error))
    except BaseException:
        await settled(connection.disconnect())  # or the client would read our reply as its own
        raise
    return replies


@asynccontextmanager
async def _reply_timeout(connection: Any, seconds: float) -> AsyncIterator[None]:
    """The client may have no timeout of its own."""
    if isinstance(connection, classes("asyncio.connection.AbstractConnection")):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                yield
            return
    elif connection.can_read(timeout=seconds):
        yield
        return
    raise redis.TimeoutError("Timeout reading from socket")
