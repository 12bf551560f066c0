"""Starting TLS on a socket, with a Target's settings or those of a redis-py client."""

import os
import socket
import ssl
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from keysweep.client.address import Address
from keysweep.client.link import UnavailableError
from keysweep.client.target import Tls
from keysweep.errors import RefusedError
from keysweep.spec import options as opt

StartTls = Callable[[socket.socket, Address], ssl.SSLSocket]

_CONTEXTS = 32
_CONTEXT_LIFE_S = 600  # the system's own CAs may change too

# A client that sets any other ssl_* option is refused: ignoring one could skip a check.
SUPPORTED_CLIENT_OPTIONS = frozenset(
    {
        *("ssl_certfile", "ssl_keyfile", "ssl_password"),
        *("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data"),
        *("ssl_cert_reqs", "ssl_check_hostname", "ssl_validate_ocsp"),
        *("ssl_include_verify_flags", "ssl_exclude_verify_flags"),
        *("ssl_min_version", "ssl_ciphers"),
    }
)


def _version_of(paths: Iterable[Any]) -> Hashable:
    """Loading CAs takes 30 ms, so a context lasts until this changes: certificates get rotated."""
    version: list[Hashable] = [time.monotonic() // _CONTEXT_LIFE_S]
    for path in filter(None, (*paths, *map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))):
        with suppress(OSError):
            file = os.stat(path)
            version.append((file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns))
    return tuple(version)


def tls_for_target(tls: Tls) -> StartTls:
    """Reads the certificate files now, so that a bad one is refused before any connection."""
    return _tls_for_target(tls, _version_of((tls.cacert, tls.cert, tls.key)))


@lru_cache(_CONTEXTS)
def _tls_for_target(tls: Tls, version: Hashable) -> StartTls:
    if tls.key and not tls.cert:
        raise RefusedError(
            f"{opt.CERT_KEY} needs {opt.CERT}: also give the certificate that the key belongs to"
        )
    option = str(opt.CACERT)
    try:
        context = ssl.create_default_context(cafile=tls.cacert)
        if tls.cert:
            option = f"{opt.CERT} or {opt.CERT_KEY}"
            context.load_cert_chain(tls.cert, tls.key, password="")  # never let OpenSSL prompt
    except OSError as error:
        why = "not an unencrypted PEM file" if isinstance(error, ssl.SSLError) else error.strerror
        raise RefusedError(f"cannot use the file given with {option}: {why}") from None
    context.check_hostname = tls.check_hostname and not tls.insecure
    if tls.insecure:
        context.verify_mode = ssl.CERT_NONE
    return lambda plain, at: context.wrap_socket(plain, server_hostname=tls.sni or at.host)


@dataclass(frozen=True)
class ClientTls:
    """A StartTls with the settings of a caller's client."""

    arguments: tuple[tuple[str, Any], ...] = field(repr=False)  # its ssl_* ones
    library: Any  # redis-py or valkey-py
    version: Hashable

    @classmethod
    def of(cls, options: Mapping[str, Any], library: Any) -> "ClientTls":
        frozen: dict[type, Any] = {list: tuple, set: frozenset, bytearray: bytes}
        arguments = tuple(
            (name, frozen[type(value)](value) if type(value) in frozen else value)
            for name, value in options.items()
        )
        files = map(options.get, ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_ca_path"))
        return cls(arguments, library, _version_of(files))

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.arguments)

    def parsed(self) -> Any:
        """A connection that never connects. It has the options, with the library's defaults."""
        return self.library.SSLConnection(**self.options)

    def __call__(self, plain: socket.socket, address: Address) -> ssl.SSLSocket:
        secured = _client_context(self).wrap_socket(plain, server_hostname=address.host)
        if self.options.get("ssl_validate_ocsp"):
            try:
                _check_ocsp(secured, address, self.options.get("ssl_ca_certs"))
            except BaseException:
                secured.close()
                raise
        return secured


@lru_cache(_CONTEXTS)
def _client_context(tls: ClientTls) -> ssl.SSLContext:
    options, parsed = tls.options, tls.parsed()
    context = ssl.create_default_context()
    context.check_hostname = parsed.check_hostname
    context.verify_mode = parsed.cert_reqs
    for flag in options.get("ssl_include_verify_flags") or ():
        context.verify_flags |= flag
    for flag in options.get("ssl_exclude_verify_flags") or ():
        context.verify_flags &= ~flag
    if parsed.certfile or parsed.keyfile:
        context.load_cert_chain(parsed.certfile, parsed.keyfile, parsed.certificate_password)
    authorities = (parsed.ca_certs, parsed.ca_path, parsed.ca_data)
    if authorities != (None, None, None):
        context.load_verify_locations(*authorities)
    if parsed.ssl_min_version is not None:
        context.minimum_version = parsed.ssl_min_version
    if parsed.ssl_ciphers:
        context.set_ciphers(parsed.ssl_ciphers)
    return context


def _check_ocsp(secured: ssl.SSLSocket, address: Address, ca_certs: str | None) -> None:
    from redis import ocsp  # it needs redis-py's optional "ocsp" dependencies

    verifier: Any = ocsp.OCSPVerifier
    if not verifier(secured, address.host, address.port, ca_certs).is_valid():
        raise UnavailableError("its TLS certificate failed the client's OCSP check; replace it")
