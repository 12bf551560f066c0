"""The options that name a server: a URL, or redis-cli's flags."""

import getpass
import os
import sys
from dataclasses import replace

from keysweep import Address, Login, RefusedError, Sentinel, Target, Tls
from keysweep.cli.options import FILE_PATH, Given, Option, OptionGroup
from keysweep.client.password_file import read_password_file
from keysweep.client.target import DEFAULT_PORT, DEFAULT_SENTINEL_PORT

TARGET = OptionGroup(
    "Target options",
    [
        Option(
            "-u --url",
            "URL",
            once=True,
            help="Connect to this server, such as redis://HOST:6379/0. The URL can also start "
            "with rediss://, valkey://, valkeys:// or unix://. By default it is KEYSWEEP_URL.",
        ),
        Option("-h --host", "HOST", once=True, help="Connect to this host, instead of a URL."),
        Option(
            "-p --port",
            "N",
            once=True,
            help="Connect to this port, on 127.0.0.1 unless -h names a host.",
        ),
        Option("-s --socket", "PATH", once=True, help="Connect to this Unix socket."),
        Option("-n --db", "N", type=int, once=True, help="Use the database with this number."),
        Option("--user", "NAME", help="Log in as this ACL user."),
        Option(
            "-a --pass password",
            "TEXT",
            may_be_empty=True,  # an empty password is no password
            help="Log in with this password. Other users can see it in ps, so prefer "
            "--password-file, --askpass or REDISCLI_AUTH.",
        ),
        Option(
            "--password-file",
            "FILE",
            type=FILE_PATH,
            help="Read the password from this file. It is read again for each login, "
            "so a token can be renewed during a run.",
        ),
        Option("--askpass", help="Ask for the password on the terminal."),
        Option("--tls", help="Connect with TLS. Each of the next five options turns it on too."),
        Option("--cacert", "FILE", help="Trust the certificate authority in this file."),
        Option("--cert", "FILE", help="Present the client certificate in this file."),
        Option("--key", "FILE", help="Read the client certificate's private key from this file."),
        Option("--sni", "HOST", help="Expect this host name on the servers' certificates."),
        Option("--insecure", help="Do not verify the servers' certificates."),
        Option(
            "--sentinel",
            "NAME",
            help="Ask Sentinel for the primary with this name, and follow its failovers. "
            "The URL then lists the sentinels: redis://a:26379,b:26379.",
        ),
        Option("--sentinel-user", "NAME", help="Log in to the sentinels as this ACL user."),
        Option(
            "--sentinel-password-file",
            "FILE",
            type=FILE_PATH,
            help="Read the sentinels' password from this file, instead of KEYSWEEP_SENTINEL_AUTH.",
        ),
        Option(
            "--map-address",
            "FROM=TO",
            multiple=True,
            help="Connect to TO when a node announces itself as FROM, as it may behind NAT or a "
            "port forward. Each is HOST:PORT or HOST. Can be repeated.",
        ),
    ],
)


def read_target(given: Given) -> Target:
    server, login, db = _read_server(given), _read_login(given), given["db"]
    if None not in (db, server.db) and db != server.db:
        raise RefusedError(f"the URL names database {server.db} but -n names {db}; keep one")
    user, tls = login.user or server.login.user, _read_tls(given) or server.tls
    password = login.password or server.login.password or os.environ.get("REDISCLI_AUTH")
    if not password and (usual := _same_login_in_environment(server, user, tls)):
        password = usual.password
    return replace(
        server,
        db=server.db if db is None else db,
        login=Login(user, password or None),
        tls=tls,
        address_map=dict(pair.partition("=")[::2] for pair in given["map_address"]),
    )


def _read_server(given: Given) -> Target:
    sentinel = _read_sentinel(given)
    url, socket, host, port = given["url"], given["socket"], given["host"], given["port"]
    by_host = host is not None or port is not None
    if sum((url is not None, by_host, socket is not None)) > 1:
        raise RefusedError("name the server in one way only: -u, or -h and -p, or -s")
    if socket is not None:
        if "://" in socket:
            raise RefusedError("-s takes a socket's path; give a URL with -u")
        return Target(addresses=(Address(socket, None),), sentinel=sentinel)
    if by_host:
        if host and ("/" in host or "@" in host or host.count(":") == 1):
            raise RefusedError("-h takes a bare host; give the port with -p, or a URL with -u")
        port = port or str(DEFAULT_SENTINEL_PORT if sentinel else DEFAULT_PORT)
        if not (port.isascii() and port.isdigit()):
            raise RefusedError("-p takes the port's number (a password goes with -a)")
        address = Address.parse(f"{host or '127.0.0.1'}:{port}")
        return Target(addresses=(address,), sentinel=sentinel)
    return Target.from_url(url or url_from_environment(), sentinel=sentinel)


def _read_sentinel(given: Given) -> Sentinel | None:
    name, user, path = given["sentinel"], given["sentinel_user"], given["sentinel_password_file"]
    if not name:
        if user or path:
            raise RefusedError(
                "a login for the sentinels was given, but not the primary that they watch; "
                "add --sentinel NAME"
            )
        return None
    password = (
        read_password_file(path) if path else os.environ.get("KEYSWEEP_SENTINEL_AUTH") or None
    )
    return Sentinel(name, Login(user, password))


def _read_login(given: Given) -> Login:
    password, path = given["password"], given["password_file"]
    if sum((password is not None, path is not None, given["askpass"])) > 1:
        raise RefusedError("give only one of -a, --password-file and --askpass")
    if given["askpass"]:
        if not (sys.stdin and sys.stdin.isatty()):
            raise RefusedError("--askpass needs a terminal; use --password-file or REDISCLI_AUTH")
        try:
            password = getpass.getpass()
        except (EOFError, UnicodeDecodeError):
            raise RefusedError(
                "no password was typed, or it is not valid text; try again, or use --password-file"
            ) from None
    return Login(given["user"], read_password_file(path) if path else password)


def _read_tls(given: Given) -> Tls | None:
    tls = Tls(**{name: given[name] for name in ("cacert", "cert", "key", "sni", "insecure")})
    return tls if given["tls"] or tls != Tls() else None


def url_from_environment() -> str:
    url = os.environ.get("KEYSWEEP_URL")
    if url is None:
        raise RefusedError(
            "no server given: use -u redis://HOST:PORT, -h HOST -p PORT, or set KEYSWEEP_URL"
        )
    if not url.strip():
        raise RefusedError(
            "KEYSWEEP_URL is set but empty (an unset shell variable?); set it to a URL, or use -u"
        )
    return url


def _same_login_in_environment(server: Target, user: str | None, tls: Tls | None) -> Login | None:
    """A printed command holds KEYSWEEP_URL without its password, and must work in that shell."""
    try:
        usual = Target.from_url(url_from_environment(), sentinel=server.sentinel)
    except RefusedError:
        return None
    is_same = usual.addresses == server.addresses and usual.login.user == user
    return usual.login if is_same and (tls or not usual.tls) else None
