"""The server and database that the user named, and how to log in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from keysweep.client.address import Address
from keysweep.client.urls import TLS_OPTIONS, Url
from keysweep.errors import RefusedError
from keysweep.spec import options as opt

DEFAULT_PORT = 6379
DEFAULT_SENTINEL_PORT = 26379


@dataclass(frozen=True)
class Login:
    user: str | None = None
    # A function is called for each login, from any thread.
    password: str | Callable[[], str] | None = field(default=None, repr=False)

    def over(self, other: "Login") -> "Login":
        """This login, with the other's user or password where it has none."""
        return Login(self.user or other.user, self.password or other.password)


@dataclass(frozen=True, kw_only=True)
class Tls:
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    sni: str | None = None  # the name that the certificate must carry
    insecure: bool = False
    check_hostname: bool = True  # False: the certificate must be trusted, but may carry any name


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
                f"several are for sentinels, with {opt.SENTINEL}"
            )
        if self.db is not None and self.db < 0:
            raise RefusedError("the database number cannot be negative")
        for announced, reached in self.address_map.items():
            try:
                Address.parse(announced, DEFAULT_PORT), Address.parse(reached, DEFAULT_PORT)
            except RefusedError:
                raise RefusedError(
                    f"{opt.MAP_ADDRESS} takes HOST:PORT=HOST:PORT or HOST=HOST"
                ) from None

    def reach(self, announced: Address) -> Address:
        """Where to connect for an address that a server or sentinel announced."""
        whole = str(announced)
        mapped = self.address_map.get(whole) or self.address_map.get(whole.rpartition(":")[0])
        return Address.parse(mapped, announced.port) if mapped else announced

    @classmethod
    def from_url(cls, url: str, *, sentinel: Sentinel | None = None) -> "Target":
        """Read a URL, or a connection string such as `host:6380,password=...,ssl=True`.

        It is strict: what redis-py would guess at, such as `/1/2`, is refused. No error quotes it.
        """
        parts = Url.parse(url)
        sentinel, path = _sentinel(parts, sentinel)
        if parts.scheme == "unix":
            addresses: tuple[Address, ...] = (Address(unquote("/" + path), None),)
            path = ""
        else:
            port = DEFAULT_SENTINEL_PORT if sentinel else DEFAULT_PORT
            addresses = tuple(Address.parse(host, port) for host in parts.hosts)
        return cls(
            addresses=addresses,
            db=_database(path, parts.options.get("db")),
            login=_login(parts, ""),
            tls=_tls(parts),
            sentinel=sentinel,
        )


def _login(url: Url, whose: str) -> Login:
    return Login(*(url.options.get(whose + name) or None for name in ("username", "password")))


def _sentinel(url: Url, given: Sentinel | None) -> tuple[Sentinel | None, str]:
    """The Sentinel that the URL or the caller names, and what is left of the URL's path."""
    names, path = {url.options.get("service_name"), given and given.name}, url.path
    is_sentinel_url = url.scheme.endswith("+sentinel")
    if is_sentinel_url and not path.isdigit():
        name, _, path = path.partition("/")
        names.add(unquote(name))
    named, login = [name for name in names if name], _login(url, "sentinel_")
    if len(named) > 1:
        raise RefusedError("two different names are given for Sentinel's primary; keep one")
    if not named:
        if is_sentinel_url or login != Login():
            raise RefusedError(
                "the URL does not name Sentinel's primary; write redis+sentinel://HOST,HOST/NAME/DB"
            )
        return None, path
    return Sentinel(named[0], given.login.over(login) if given else login), path


def _database(path: str, option: str | None) -> int | None:
    named = [number for number in (path or None, option) if number is not None]
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in named):
        raise RefusedError("the URL's database must be one number, as in redis://host:6379/3")
    if len(set(map(int, named))) > 1:
        raise RefusedError("the URL names two different databases; keep one")
    return int(named[0]) if named else None


def _tls(url: Url) -> Tls | None:
    options, has_tls_scheme = url.options, url.scheme.startswith(("rediss", "valkeys"))
    if not url.is_on("ssl", has_tls_scheme):
        if has_tls_scheme:
            raise RefusedError("the URL's scheme turns TLS on and ssl=false turns it off; keep one")
        if any(map(options.get, TLS_OPTIONS)):
            raise RefusedError(
                "the target has TLS options but does not turn TLS on; "
                "start a URL with rediss://, or add ssl=True to a connection string"
            )
        return None
    # Celery writes CERT_NONE. For a client, "optional" is the same as "required".
    required = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if required not in ("none", "optional", "required"):
        raise RefusedError("the URL's ssl_cert_reqs must be none, optional or required")
    return Tls(
        cacert=options.get("ssl_ca_certs") or None,
        cert=options.get("ssl_certfile") or None,
        key=options.get("ssl_keyfile") or None,
        sni=options.get("sni") or None,
        insecure=required == "none",
        check_hostname=url.is_on("ssl_check_hostname", True),
    )


def map_advice() -> str:
    return f"give its real address with {opt.MAP_ADDRESS}"
