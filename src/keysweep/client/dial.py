"""Opening a connection and logging in, and explaining why that has failed."""

import re
import socket
import ssl
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import redis

from keysweep.client.address import Address
from keysweep.client.kept import kept_links
from keysweep.client.link import (
    NOT_REDIS,
    Command,
    DroppedError,
    ErrorReply,
    GiveUp,
    Link,
    NeedsPasswordError,
    NoReplyError,
    Reply,
    UnavailableError,
    pack,
)
from keysweep.client.patience import Patience
from keysweep.client.target import Login, Tls
from keysweep.client.tls import StartTls, tls_for_target
from keysweep.client.turns import NEAR_S, Call
from keysweep.client_libraries import classes
from keysweep.spec import options as opt

CONNECT_TIMEOUT_S = 5.0  # to connect, and for each reply during the login
_KEPT_TIMEOUT_S = 1.0  # the machine at the other end of a kept connection may have gone
_NAME = re.compile(r"(?!localhost$)[^:]*[^\d.:][^:]*")  # a host that takes DNS to find

_PROXY = (
    "it answers PING but closes the connection on other commands, as proxies such as twemproxy "
    "do. They do not support SCAN, so run keysweep on each server behind the proxy"
)


def log_in(link: Link, settings: Mapping[str, Any], *, keeps: bool = False) -> None:
    """`settings` use the names of redis-py's connection arguments."""
    connect_function = settings.get("redis_connect_func")
    if not connect_function:
        _handshake(link, settings, keeps=keeps)
        return
    settings = {**settings, "password": _password(settings)}
    connect_function(_ConnectionOverLink(link, settings))
    # The function may pick a database by thread or by time of day, but a run must stay in one.
    db = int(settings.get("db") or 0)
    reply = _ask(link, (b"SELECT", db))
    if isinstance(reply, ErrorReply) and db:  # where SELECT is denied, every connection is in db 0
        raise login_error(reply, db)


def login_error(reply: ErrorReply, db: int | None) -> UnavailableError:
    text = str(reply)
    if reply.code == "NOAUTH":
        return NeedsPasswordError()
    if "without any password" in text or "no password is set" in text:
        return UnavailableError("it has no password, but one was given (is REDISCLI_AUTH set?)")
    if reply.code == "WRONGPASS" or "invalid password" in text:
        return UnavailableError("it rejected the user name or password")
    if _refuses_connection(reply):
        return UnavailableError(f"it refused the connection: {text}")
    database = "database" if db is None else f"database {db}"
    return UnavailableError(f"it refused the login or {database}: {text}")


def _handshake(link: Link, settings: Mapping[str, Any], *, keeps: bool = False) -> None:
    db = int(settings.get("db") or 0)
    if credentials := _credentials(settings):
        reply = _ask(link, (b"AUTH", *credentials))
        if isinstance(reply, ErrorReply) and "wrong number of arguments" in str(reply):
            reply = _ask(link, (b"AUTH", credentials[-1]))  # some proxies have no user names
        if isinstance(reply, ErrorReply):
            raise login_error(reply, db)
    # Even an error in reply to this shows that a Redis server is there, and that it answers.
    commands: list[Command] = [(b"CLIENT", b"SETINFO", b"LIB-NAME", b"hiredis")]
    if keeps:
        commands.append((b"CLIENT", b"INFO"))
    if client_name := settings.get("client_name"):
        commands.append((b"CLIENT", b"SETNAME", _encoded(client_name, settings)))
    if db:
        commands.append((b"SELECT", db))
    give_up, asked_at = _after_timeout(link), time.monotonic()
    link.send(pack(commands), give_up)
    (reply,) = link.receive(1, give_up)  # alone, since a refusal is followed by no other reply
    link.round_trip_s = min(link.round_trip_s, time.monotonic() - asked_at)
    if isinstance(reply, ErrorReply) and (reply.code == "NOAUTH" or _refuses_connection(reply)):
        raise login_error(reply, db)
    others = link.receive(len(commands) - 1, give_up)
    link.is_direct = keeps and link.has_ends_as_in(others[0])
    if db and isinstance(others[-1], ErrorReply):
        raise login_error(others[-1], db)


def _credentials(settings: Mapping[str, Any]) -> list[bytes]:
    """The arguments of AUTH, or none if there is no login."""
    if provider := settings.get("credential_provider"):
        words = provider.get_credentials() or ()
    else:
        user, password = settings.get("username"), _password(settings)
        words = (user, password or "") if user else filter(None, [password])
    return [_encoded(word, settings) for word in words]


def _password(settings: Mapping[str, Any]) -> Any:
    password = settings.get("password")
    return password() if callable(password) else password


def _encoded(value: object, settings: Mapping[str, Any]) -> bytes:
    if isinstance(value, bytes):
        return value
    return str(value).encode(settings.get("encoding", "utf-8"), "surrogateescape")


def _refuses_connection(reply: ErrorReply) -> bool:
    """Protected mode or maxclients. The server closes the connection after either reply."""
    return reply.code == "DENIED" or "max number of clients" in str(reply)


def _ask(link: Link, command: Command) -> Reply:
    return link.ask_until(_after_timeout(link), [command])[0]


def _after_timeout(link: Link) -> GiveUp:
    give_up_at = time.monotonic() + CONNECT_TIMEOUT_S
    return lambda: time.monotonic() >= give_up_at or link.patience.is_stopped()


class _ConnectionOverLink(redis.Connection):
    """The connection that a redis_connect_func is given. Its commands go through our link."""

    def __init__(self, link: Link, settings: Mapping[str, Any]) -> None:
        super().__init__(  # type: ignore[no-untyped-call]
            host=link.address.host,
            port=link.address.port or 0,
            protocol=2,
            encoding_errors="surrogateescape",
            **settings,
        )
        self._link = link

    def connect(self) -> None:
        """The link is already open."""

    def disconnect(self, *_: Any, **__: Any) -> None:
        """redis-py calls this when the object is collected, and the link must outlive it."""

    def on_connect(self) -> None:
        # Read from the attributes, because the function may have changed them.
        names = ("db", "username", "password", "credential_provider", "client_name")
        settings = {name: getattr(self, name) for name in names}
        _handshake(self._link, settings | {"encoding": self.encoder.encoding})

    def on_connect_check_health(self, check_health: bool = True) -> None:
        self.on_connect()

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        self._link.send(b"".join(command), _after_timeout(self._link))

    def read_response(self, disable_decoding: bool = False, **_: Any) -> Any:
        (reply,) = self._link.receive(1, _after_timeout(self._link))
        if not isinstance(reply, ErrorReply):
            return reply if disable_decoding else self._decoded(reply)
        if reply.code in ("NOAUTH", "WRONGPASS"):
            raise redis.AuthenticationError(str(reply))
        raise redis.ResponseError(str(reply))

    def _decoded(self, reply: Reply) -> Any:
        if isinstance(reply, list):
            return [self._decoded(item) for item in reply]
        return self.encoder.decode(reply)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Dialer:
    """Everything that is needed to open a connection, except the address."""

    settings: Mapping[str, Any] = field(repr=False)  # named like redis-py's connection arguments
    start_tls: StartTls | None = None
    patience: Patience = field(default_factory=Patience)
    keeps: bool = False  # its connections may come from earlier calls, and serve later ones
    is_wanted: Callable[[], object] = lambda: True  # until the caller's client has gone
    # The check of a distant client, until it has passed. It shares our first round trip.
    checks: list[Callable[[], None]] = field(default_factory=list)
    # Once that check has passed: since when the client is known to have had its connection.
    client_since: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, login: Login, tls: Tls | None, db: int) -> "Dialer":
        settings = {"db": db, "username": login.user, "password": login.password}
        return cls(settings, tls_for_target(tls) if tls else None)

    def dial(self, address: Address) -> Link:
        """Connect and log in. It tries once, and raises UnavailableError if that fails."""
        self._check()
        link, is_tls = self._open(address), bool(self.start_tls and address.port is not None)
        try:
            log_in(link, self.settings, keeps=self.keeps)
        except Exception as error:  # a credential provider may raise anything, and recover later
            link.close()
            if _needs_password(error):
                raise NeedsPasswordError from None
            if isinstance(error, DroppedError) and self._is_proxy(address):
                raise UnavailableError(_PROXY) from None
            db = int(self.settings.get("db") or 0)
            raise UnavailableError(explain(error, db=db, is_tls=is_tls)) from None
        return link

    def _check(self) -> None:
        for check in self.checks[:]:
            check()
        self.checks.clear()

    def is_far(self, address: Address) -> bool:
        """As far as a kept connection knows."""
        link = kept_links.peek(self._key(address))
        return bool(link and link.round_trip_s > NEAR_S)

    def _key(self, address: Address) -> Hashable | None:
        """Equal for connections that can stand in for each other, once they have had AUTH."""
        get = self.settings.get
        if get("redis_connect_func"):  # which may have done anything
            return None
        return address, get("db"), get("socket_type"), self.start_tls, self._has_login

    @property
    def _has_login(self) -> bool:
        return any(map(self.settings.get, ("username", "password", "credential_provider")))

    @property
    def _family(self) -> int:
        return self.settings.get("socket_type") or socket.AF_UNSPEC

    def is_ready(self, address: Address) -> bool:
        """Whether a connection can probably be had with no step that cannot be cut short."""
        get = self.settings.get
        asks_caller = get("credential_provider") or callable(get("password"))
        if asks_caller or (address.port is not None and _NAME.fullmatch(address.host)):
            return False
        link = kept_links.peek(self._key(address))
        return bool(self.keeps and link and self._may_trust(link))

    def reuse(
        self, address: Address, call: Call, commands: Sequence[Command], cost_s: float = 0.0
    ) -> tuple[Link, list[Reply]] | None:
        """A kept connection, with its replies. It logs in again, as the password may have changed.

        Whatever goes wrong, a new connection will overcome it or explain it.
        """
        key = self._key(address)
        if not (self.keeps and key) or not (link := kept_links.take(key, self._may_trust)):
            return None
        if not link.is_at_its_address(self._family):
            link.close()
            return None
        link.patience = self.patience
        try:
            login: list[Command] = (
                [(b"AUTH", *_credentials(self.settings))] if self._has_login else []
            )
        except Exception:
            return None
        with suppress(UnavailableError):
            link.share_server(call)
            replies = link.ask_in_turn(
                [*login, *commands],
                lambda: self._has_waited_for(link) or self.patience.is_stopped(),
                cost_s=cost_s,
                meanwhile=self._check,
            )
            if (not login or replies.pop(0) == b"OK") and self._trusts(link):
                return link, replies
        self.discard(link)
        return None

    def _trusts(self, link: Link) -> bool:
        """A proxy may send new connections to another server, and leave the old ones open.

        So one through a proxy serves only while the caller's client uses one that is no newer.
        """
        return link.is_direct or any(since <= link.opened_at for since in self.client_since)

    def _may_trust(self, link: Link) -> bool:
        return bool(self.checks) or self._trusts(link)

    def _has_waited_for(self, link: Link) -> bool:
        return time.monotonic() - link.asked_at >= _KEPT_TIMEOUT_S

    def discard(self, link: Link) -> None:
        """A kept connection that was of no use, and the others like it."""
        link.close()
        kept_links.drop(self._key(link.address))

    def release(self, link: Link) -> None:
        """Keep it for a later call if it is fit for that, or else close it."""
        key = self._key(link.address)
        if self.keeps and key and self._trusts(link) and (kept := link.hand_on()):
            kept_links.put(key, kept, self.is_wanted)
        link.close()

    def _open(self, address: Address) -> Link:
        start_tls = None if address.port is None else self.start_tls
        is_tls = start_tls is not None
        timeout_s = self.patience.timeout_s(str(address), CONNECT_TIMEOUT_S)
        try:
            sock = _open_socket(address, self._family, timeout_s)
            if start_tls:
                with sock:  # TLS takes over its file descriptor, so this closes it only on failure
                    sock = start_tls(sock, address)
        except (OSError, UnicodeError) as error:
            if isinstance(error, TimeoutError):
                self.patience.note_silence(str(address), timeout_s)
            raise UnavailableError(_explain_socket_error(error, is_tls)) from None
        except Exception as error:  # a client's TLS settings may be invalid, or run its code
            raise UnavailableError(explain(error, is_tls=is_tls)) from None
        sock.setblocking(False)
        return Link(sock, address, self.patience)

    def _is_proxy(self, address: Address) -> bool:
        """twemproxy answers PING, and closes the connection on any command that it lacks."""
        with suppress(UnavailableError), closing(self._open(address)) as link:
            (reply,) = link.ask_until(_after_timeout(link), [(b"PING",)])
            try:
                link.ask_until(_after_timeout(link), [(b"CLIENT", b"ID")])
            except DroppedError:
                return reply == b"PONG" or str(reply).startswith("NOAUTH")
        return False


def _needs_password(error: Exception) -> bool:
    if isinstance(error, classes("AuthenticationError")):  # from a redis_connect_func
        return "required" in str(error).lower()
    return isinstance(error, NeedsPasswordError)


def _open_socket(address: Address, family: int, timeout_s: float) -> socket.socket:
    if address.port is None:
        return _connect(socket.AF_UNIX, address.host, timeout_s)
    *others, last = socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
    for candidate in others:
        with suppress(OSError):
            return _connect(candidate[0], candidate[4], timeout_s)
    return _connect(last[0], last[4], timeout_s)


def _connect(family: int, endpoint: Any, timeout_s: float) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        if family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.settimeout(timeout_s)
        sock.connect(endpoint)
    except BaseException:
        sock.close()
        raise
    return sock


def explain(error: Exception, *, db: int | None = None, is_tls: bool = False) -> str:
    """Why connecting or logging in failed, on our own connection or on a redis-py client's."""
    if isinstance(error, NoReplyError) or (
        isinstance(error, classes("TimeoutError")) and "reading" in str(error)
    ):
        cause = "it may be frozen" if is_tls else f"it may be frozen, or need {opt.TLS}"
        return f"it does not answer; {cause}"
    if isinstance(error, DroppedError):
        return _with_tls_advice(str(error), is_tls)
    if isinstance(error, UnavailableError):
        return str(error)
    if not isinstance(error, classes("RedisError")):
        # It comes from the caller's own code, so its text may hold a password.
        return f"connecting or logging in raised {type(error).__name__}"
    reply = ErrorReply(str(error))
    is_rejection = isinstance(error, classes("AuthenticationError"))
    if is_rejection and "without any password" not in str(reply):
        return "it rejected the user name or password"
    if is_rejection or isinstance(error, classes("ResponseError")):
        return str(login_error(reply, db))
    if isinstance(error, classes("InvalidResponse")):
        return NOT_REDIS
    if isinstance(error.__context__, OSError):
        return _explain_socket_error(error.__context__, is_tls)
    return _with_tls_advice(str(reply), is_tls)


def _explain_socket_error(error: OSError | UnicodeError, is_tls: bool) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        is_wrong_name = "mismatch" in error.verify_message
        fix = (
            f"give the name on it with {opt.SNI}"
            if is_wrong_name
            else f"give its CA with {opt.CACERT}"
        )
        return f"its TLS certificate is not trusted ({error.verify_message}); {fix}"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "no such host; check the name"
    if isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return "nothing listens there; check the address"
    if isinstance(error, TimeoutError):
        return _with_tls_advice("connecting timed out", is_tls)
    return _with_tls_advice(f"connecting failed ({error.strerror or error})", is_tls)


def _with_tls_advice(problem: str, is_tls: bool) -> str:
    if is_tls:
        return f"{problem.rstrip('.')}; check that it speaks TLS, and whether it needs {opt.CERT}"
    return f"{problem.rstrip('.')}; check the address, and whether it needs {opt.TLS}"
