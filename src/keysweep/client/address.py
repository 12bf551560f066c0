"""Where a server listens."""

from dataclasses import dataclass
from functools import cached_property

from keysweep.errors import RefusedError
from keysweep.text import show, to_bytes


@dataclass(frozen=True)
class Address:
    host: str  # the path, for a Unix socket
    port: int | None  # None for a Unix socket

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        """Read `host:port` or `[ipv6]:port`. The error does not quote it: it may be a password."""
        host, colon, port = text.rpartition(":")
        if not colon or text.endswith("]"):
            host, port = text, str(default_port or "")
        if not host or not port.isascii() or not port.isdigit() or len(port) > 5:
            raise RefusedError("an address must be HOST:PORT, with a number for the port")
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def __post_init__(self) -> None:
        if not self.host.strip() or not self.host.isprintable():
            raise RefusedError("the host or socket path is empty or holds control characters")
        if self.port is not None and not 0 < self.port < 65536:
            raise RefusedError("the port must be a number from 1 to 65535")

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        host = show(to_bytes(self.host))
        if self.port is None:
            return host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
