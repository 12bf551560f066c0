"""Opening connections with redis-py, its retries off, and saying plainly why one failed."""

import socket
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.retry import Retry

from keysweep.client.address import Address
from keysweep.client.link import ErrorReply, GiveUp, Link, NeedsPasswordError, UnavailableError
from keysweep.client.target import Login, Tls
from keysweep.errors import RefusedError

CONNECT_TIMEOUT_S = 5.0


class _TlsConnection(redis.Connection):
    """redis-py's own TLS connection cannot check another name than the one it dials."""

    def __init__(self, context: ssl.SSLContext, sni: str | None, **settings: Any) -> None:
        super().__init__(**settings)  # type: ignore[no-untyped-call]
        self._context = context
        self._sni = sni

    def _connect(self) -> socket.socket:
        plain = super()._connect()  # type: ignore[no-untyped-call]
        return self._context.wrap_socket(plain, server_hostname=self._sni or self.host)


@dataclass(frozen=True)
class Dialer:
    """Everything about a connection but the address."""

    connection_class: type[AbstractConnection]
    settings: Mapping[str, Any] = field(repr=False)
    give_up: GiveUp = lambda: False

    @classmethod
    def of(cls, login: Login, tls: Tls | None, db: int) -> "Dialer":
        settings = {"db": db, "username": login.user, "password": login.password}
        if tls is None:
            return cls(redis.Connection, settings)
        return cls(_TlsConnection, settings | {"context": _context(tls), "sni": tls.sni})

    def dial(self, address: Address) -> Link:
        settings: dict[str, Any] = dict(self.settings) | {
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": CONNECT_TIMEOUT_S,
            "socket_connect_timeout": CONNECT_TIMEOUT_S,
            "encoding_errors": "surrogateescape",
        }
        if address.port is None:
            kind: Callable[..., AbstractConnection] = redis.UnixDomainSocketConnection
            settings["path"] = address.host
        else:
            kind = self.connection_class
            settings |= {"host": address.host, "port": address.port, "socket_keepalive": True}
        db = int(settings.get("db") or 0)
        try:
            if callable(settings.get("password")):
                settings["password"] = settings["password"]()
            connection = kind(**settings)
            connection.connect()  # type: ignore[no-untyped-call]
            if settings.get("redis_connect_func"):
                _select(connection, db)
        except Exception as error:  # a credential provider may raise anything, and recover
            if isinstance(error, redis.AuthenticationError) and "required" in str(error).lower():
                raise NeedsPasswordError from None
            is_tls = kind in (_TlsConnection, redis.SSLConnection)
            raise UnavailableError(explain(error, db=db, is_tls=is_tls)) from None
        return Link(connection, address, self.give_up)


def _select(connection: Any, db: int) -> None:
    """A redis_connect_func may choose by thread or by the hour. A run stays in one database."""
    connection.send_command("SELECT", db)
    try:
        connection.read_response()
    except redis.ResponseError:
        if db:  # where SELECT is denied, every connection is in db 0
            raise


def explain(error: Exception, *, db: int | None = None, is_tls: bool = False) -> str:
    if not isinstance(error, redis.RedisError | UnicodeError):
        # It comes from the caller's own code, so its text may hold a password.
        return f"connecting or logging in raised {type(error).__name__}"
    cause = error.__context__
    text = str(ErrorReply(str(error)))
    if isinstance(cause, ssl.SSLCertVerificationError):
        is_name = "mismatch" in cause.verify_message
        way_out = "give the name on it with --sni" if is_name else "give its CA with --cacert"
        return f"its TLS certificate is not trusted ({cause.verify_message}); {way_out}"
    if isinstance(error, redis.AuthenticationError):
        if "without any password" in text:
            return "it has no password, but one was given (is REDISCLI_AUTH set?)"
        return "it rejected the user name or password"
    if isinstance(error, redis.ResponseError):
        return f"it refused the login or database{'' if db is None else f' {db}'}: {text}"
    if isinstance(error, redis.InvalidResponse):
        return "it does not speak the Redis protocol; check the port"
    if isinstance(cause, socket.gaierror) or isinstance(error, UnicodeError):
        return "no such host; check the name"
    if isinstance(cause, ConnectionRefusedError | FileNotFoundError):
        return "nothing listens there; check the address"
    if isinstance(error, redis.TimeoutError) and "reading" in text:
        return "it does not answer" + "; it may be frozen, or need --tls" * (not is_tls)
    if is_tls:
        return f"{text.rstrip('.')}; check that it speaks TLS, and whether it needs --cert"
    return f"{text.rstrip('.')}; check the address, and whether it needs --tls"


def _context(tls: Tls) -> ssl.SSLContext:
    if tls.key and not tls.cert:
        raise RefusedError("--key needs --cert")
    option = "--cacert"
    try:
        context = ssl.create_default_context(cafile=tls.cacert)
        if tls.cert:
            option = "--cert or --key"
            context.load_cert_chain(tls.cert, tls.key, password="")  # never let OpenSSL prompt
    except OSError as error:
        why = "not an unencrypted PEM file" if isinstance(error, ssl.SSLError) else error.strerror
        raise RefusedError(f"cannot use the file given with {option}: {why}") from None
    if tls.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
