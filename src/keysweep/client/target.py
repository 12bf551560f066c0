"""The server and database that the user named, and how to log in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from keysweep.client.address import Address
from keysweep.errors import RefusedError

DEFAULT_PORT = 6379
DEFAULT_SENTINEL_PORT = 26379

_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "unix")
_ESCAPE_ADVICE = "percent-encode it (# is %23, / is %2F, ? is %3F, @ is %40) or use --password-file"


@dataclass(frozen=True)
class Login:
    user: str | None = None
    # A function is called for each login, from any thread.
    password: str | Callable[[], str] | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Tls:
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    sni: str | None = None  # the name that the certificate must carry
    insecure: bool = False


@dataclass(frozen=True)
class Sentinel:
    """Marks a target's addresses as those of sentinels that monitor the primary `name`."""

    name: str
    login: Login = field(default_factory=Login)


@dataclass(frozen=True, kw_only=True)
class Target:
    addresses: tuple[Address, ...]
    db: int | None = None  # None: the user named none, which means 0
    login: Login = field(default_factory=Login)
    tls: Tls | None = None
    sentinel: Sentinel | None = None
    # Maps a "host:port" or "host" that servers announce to the one that works from this machine.
    address_map: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.addresses or (len(self.addresses) > 1 and not self.sentinel):
            raise RefusedError(
                "give one address (any one node finds a whole cluster); "
                "several are for sentinels, with --sentinel NAME"
            )
        if self.db is not None and self.db < 0:
            raise RefusedError("the database number cannot be negative")
        for announced, reached in self.address_map.items():
            try:
                Address.parse(announced, DEFAULT_PORT), Address.parse(reached, DEFAULT_PORT)
            except RefusedError:
                raise RefusedError("--map-address takes HOST:PORT=HOST:PORT or HOST=HOST") from None

    def reach(self, announced: Address) -> Address:
        """Where to connect for an address that a server or sentinel announced."""
        whole = str(announced)
        mapped = self.address_map.get(whole) or self.address_map.get(whole.rpartition(":")[0])
        return Address.parse(mapped, announced.port) if mapped else announced

    @classmethod
    def from_url(cls, url: str, *, sentinel: Sentinel | None = None) -> "Target":
        """Read a URL strictly: what redis-py would guess at, such as `/1/2`, is refused.

        No error quotes the URL, since a stray character can put the password in any part of it.
        """
        scheme, separator, rest = url.strip().partition("://")
        scheme = scheme.lower()
        if not separator or scheme not in _SCHEMES:
            raise RefusedError(
                "the URL must start with redis://, rediss://, valkey://, valkeys:// or unix://, "
                "as in redis://127.0.0.1:6379"
            )
        if "#" in rest:
            raise RefusedError(f"the URL holds a '#'; if that is in the password, {_ESCAPE_ADVICE}")
        userinfo, _, rest = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
        if stray := re.search("[/?]", userinfo):
            raise RefusedError(f"the URL has a '{stray[0]}' before its '@'; {_ESCAPE_ADVICE}")
        location, _, query = rest.partition("?")
        hosts, _, path = location.partition("/")
        if scheme == "unix":
            if hosts or not path:
                raise RefusedError("a socket's URL has three slashes: unix:///run/redis.sock")
            addresses: tuple[Address, ...] = (Address(unquote("/" + path), None),)
            path = ""
        else:
            port = DEFAULT_SENTINEL_PORT if sentinel else DEFAULT_PORT
            addresses = tuple(Address.parse(host, port) for host in hosts.split(","))
        return cls(
            addresses=addresses,
            db=_database(path, query),
            login=_login(userinfo),
            tls=Tls() if scheme in ("rediss", "valkeys") else None,
            sentinel=sentinel,
        )


def _login(userinfo: str) -> Login:
    user, colon, password = userinfo.partition(":")
    if not colon:
        user, password = "", user  # as redis-cli reads it
    return Login(*(unquote(part, errors="surrogateescape") or None for part in (user, password)))


def _database(path: str, query: str) -> int | None:
    options = parse_qsl(query, keep_blank_values=True)
    if any(name != "db" for name, _ in options):
        raise RefusedError(
            "the only option that a URL may carry is ?db=N; TLS and logins have flags of their own"
        )
    named = [value for _, value in options] + ([path] if path else [])
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in named):
        raise RefusedError("the URL's database must be one number, as in redis://host:6379/3")
    if len(set(map(int, named))) > 1:
        raise RefusedError("the URL names two different databases; keep one")
    return int(named[0]) if named else None
