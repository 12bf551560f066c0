"""The options that name a server: a URL, or redis-cli's flags."""

import getpass
import os
import re
import sys
from dataclasses import replace

from keysweep import Address, Login, RefusedError, Sentinel, Target, Tls
from keysweep.cli.options import FILE_PATH, Given, Option, OptionGroup
from keysweep.client.password_file import read_password_file
from keysweep.client.target import DEFAULT_PORT, DEFAULT_SENTINEL_PORT
from keysweep.client.urls import mask_passwords

TARGET = OptionGroup(
    "Target options",
    [
        Option(
            "-u --url",
            "URL",
            help="Connect to this server, such as redis://HOST:6379/0. The URL can also start "
            "with rediss://, valkey://, valkeys://, unix:// or redis+sentinel://, or be an Azure "
            "connection string. By default it is KEYSWEEP_URL.",
        ),
        Option("-h --host", "HOST", help="Connect to this host, instead of a URL."),
        Option(
            "-p --port",
            "N",
            help="Connect to this port, on 127.0.0.1 unless -h names a host.",
        ),
        Option("-s --socket", "PATH", help="Connect to this Unix socket."),
        Option("-n --db", "N", type=int, help="Use the database with this number."),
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


SERVER_OPTIONS = ("url", "host", "port", "socket")


def read_target(given: Given, login: Login | None = None) -> Target:
    """`login` is that of the options, if it has been read already."""
    server, login, db = _read_server(given), login or read_login(given), given["db"]
    if None not in (db, server.db) and db != server.db:
        raise RefusedError(f"the URL names database {server.db} but -n names {db}; keep one")
    target = replace(
        server,
        db=server.db if db is None else db,
        login=login.over(server.login).over(_password_in("REDISCLI_AUTH")),
        tls=_read_tls(given, server.tls),
        sentinel=_with_sentinel_login(given, server.sentinel),
        address_map=dict(pair.partition("=")[::2] for pair in given["map_address"]),
    )
    return _with_passwords_of_usual_url(target)


def _read_server(given: Given) -> Target:
    sentinel = Sentinel(given["sentinel"]) if given["sentinel"] else None
    url, socket, host, port = given["url"], given["socket"], given["host"], given["port"]
    by_host = host is not None or port is not None
    if sum((url is not None, by_host, socket is not None)) > 1:
        raise RefusedError("name the server in one way only: -u, or -h and -p, or -s")
    if socket is not None:
        if "://" in socket or mask_passwords(socket) != socket:
            raise RefusedError("-s takes a socket's path; give a URL with -u")
        return Target(addresses=(Address(socket, None),), sentinel=sentinel)
    if by_host:
        if host and (re.search("[/@,=]", host) or host.count(":") == 1):
            raise RefusedError("-h takes a bare host; give the port with -p, or a URL with -u")
        port = port or str(DEFAULT_SENTINEL_PORT if sentinel else DEFAULT_PORT)
        if not (port.isascii() and port.isdigit()):
            raise RefusedError("-p takes the port's number (a password goes with -a)")
        address = Address.parse(f"{host or '127.0.0.1'}:{port}")
        return Target(addresses=(address,), sentinel=sentinel)
    return Target.from_url(url or url_from_environment(), sentinel=sentinel)


def _with_sentinel_login(given: Given, sentinel: Sentinel | None) -> Sentinel | None:
    user, path = given["sentinel_user"], given["sentinel_password_file"]
    if not sentinel:
        if user or path:
            raise RefusedError(
                "a login for the sentinels was given, but not the primary that they watch; "
                "add --sentinel NAME"
            )
        return None
    login = Login(user, read_password_file(path) if path else None).over(sentinel.login)
    return replace(sentinel, login=login.over(_password_in("KEYSWEEP_SENTINEL_AUTH")))


def _password_in(variable: str) -> Login:
    return Login(password=os.environ.get(variable) or None)


def read_login(given: Given) -> Login:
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


def _read_tls(given: Given, in_url: Tls | None) -> Tls | None:
    names = ("cacert", "cert", "key", "sni", "insecure")
    flags = {name: given[name] for name in names if given[name]}
    if not (flags or given["tls"]):
        return in_url
    # Whoever gives a CA or a name wants it checked, whatever the URL says.
    if given["cacert"] or given["sni"]:
        flags.setdefault("insecure", False)
    if given["sni"]:
        flags["check_hostname"] = True
    return replace(in_url or Tls(), **flags)


def url_from_environment() -> str:
    url = os.environ.get("KEYSWEEP_URL")
    if url is None and os.environ.get("REDIS_URL", "").strip():
        raise RefusedError(
            "no server given. REDIS_URL is set, but keysweep never picks a server by itself; "
            'if that is the one that you mean, add -u "$REDIS_URL"'
        )
    if url is None:
        raise RefusedError(
            "no server given: use -u redis://HOST:PORT, -h HOST -p PORT, or set KEYSWEEP_URL"
        )
    if not url.strip():
        raise RefusedError(
            "KEYSWEEP_URL is set but empty (an unset shell variable?); set it to a URL, or use -u"
        )
    return url


def _with_passwords_of_usual_url(target: Target) -> Target:
    """A printed command holds KEYSWEEP_URL without its passwords, and must work in that shell."""
    sentinel = target.sentinel
    try:
        usual = Target.from_url(
            url_from_environment(), sentinel=sentinel and Sentinel(sentinel.name)
        )
    except RefusedError:
        return target
    is_same = usual.addresses == target.addresses and usual.login.user == target.login.user
    if not is_same or (usual.tls and not target.tls):
        return target
    if sentinel and usual.sentinel and usual.sentinel.login.user == sentinel.login.user:
        sentinel = replace(sentinel, login=sentinel.login.over(usual.sentinel.login))
    return replace(target, login=target.login.over(usual.login), sentinel=sentinel)
