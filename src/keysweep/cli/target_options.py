"""The options that name a server: a URL, or redis-cli's flags."""

import getpass
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from keysweep import Address, Login, RefusedError, Sentinel, Target, Tls
from keysweep.cli.groups import Group, panel
from keysweep.cli.options import only_one
from keysweep.client.password_file import PasswordFile
from keysweep.client.target import DEFAULT_PORT, DEFAULT_SENTINEL_PORT

PANEL = "Target"

_option = panel(PANEL)


def _login(
    user: Annotated[str | None, _option("--user", "ACL user.", "NAME")] = None,
    password: Annotated[
        str | None,
        _option(
            "-a --pass", "Password. Visible in ps: prefer the next two, or REDISCLI_AUTH.", "TEXT"
        ),
    ] = None,
    password_file: Annotated[
        Path | None,
        _option("--password-file", "Read the password from a file, for each login.", "FILE"),
    ] = None,
    askpass: Annotated[bool, _option("--askpass", "Ask for the password.")] = False,
) -> Login:
    if sum((password is not None, password_file is not None, askpass)) > 1:
        raise RefusedError("give only one of -a, --password-file and --askpass")
    if askpass:
        if not (sys.stdin and sys.stdin.isatty()):
            raise RefusedError("--askpass needs a terminal; use --password-file or REDISCLI_AUTH")
        try:
            password = getpass.getpass()
        except (EOFError, UnicodeDecodeError):
            raise RefusedError("no password was typed, or it is not valid text") from None
    return Login(user, PasswordFile(password_file) if password_file else password)


def _tls(
    tls: Annotated[bool, _option("--tls", "Use TLS. Each of the next five implies it.")] = False,
    cacert: Annotated[str | None, _option("--cacert", "CA to trust.", "FILE")] = None,
    cert: Annotated[str | None, _option("--cert", "Client certificate.", "FILE")] = None,
    key: Annotated[str | None, _option("--key", "Its private key.", "FILE")] = None,
    sni: Annotated[
        str | None, _option("--sni", "The name that certificates must carry.", "HOST")
    ] = None,
    insecure: Annotated[bool, _option("--insecure", "Do not verify certificates.")] = False,
) -> Tls | None:
    settings = Tls(cacert=cacert, cert=cert, key=key, sni=sni, insecure=insecure)
    return settings if tls or settings != Tls() else None


def _sentinel(
    sentinel: Annotated[
        str | None,
        _option(
            "--sentinel",
            "Follow this primary. The target then names sentinels: redis://a:26379,b:26379.",
            "NAME",
        ),
    ] = None,
    sentinel_user: Annotated[
        str | None, _option("--sentinel-user", "The sentinels' ACL user.", "NAME")
    ] = None,
    sentinel_password_file: Annotated[
        Path | None,
        _option(
            "--sentinel-password-file",
            "Their password; or set KEYSWEEP_SENTINEL_AUTH.",
            "FILE",
        ),
    ] = None,
) -> Sentinel | None:
    if not sentinel:
        if sentinel is not None or sentinel_user or sentinel_password_file:
            raise RefusedError("say which primary the sentinels watch with --sentinel NAME")
        return None
    from_file = PasswordFile(sentinel_password_file) if sentinel_password_file else None
    password = from_file or os.environ.get("KEYSWEEP_SENTINEL_AUTH") or None
    return Sentinel(sentinel, Login(sentinel_user, password))


def _place(
    urls: Annotated[
        list[str] | None,
        _option(
            "-u --url",
            "redis://, rediss://, valkey://, valkeys:// or unix://; or set KEYSWEEP_URL.",
            "URL",
        ),
    ] = None,
    hosts: Annotated[list[str] | None, _option("-h --host", "Host.", "HOST")] = None,
    ports: Annotated[
        list[str] | None,
        _option("-p --port", "Port; alone, it means 127.0.0.1.", "N"),
    ] = None,
    sockets: Annotated[list[str] | None, _option("-s --socket", "Unix socket.", "PATH")] = None,
    *,
    watch: Annotated[Sentinel | None, Group(_sentinel)],
) -> Target:
    url, socket = only_one("-u", urls), only_one("-s", sockets)
    host, port = only_one("-h", hosts), only_one("-p", ports)
    by_host = host is not None or port is not None
    if sum((url is not None, by_host, socket is not None)) > 1:
        raise RefusedError("name the server in one way only: -u, or -h and -p, or -s")
    if socket is not None:
        if "://" in socket:
            raise RefusedError("-s takes a socket's path; give a URL with -u")
        return Target(addresses=(Address(socket, None),), sentinel=watch)
    if by_host:
        if host and ("/" in host or "@" in host or host.count(":") == 1):
            raise RefusedError("-h takes a bare host; give the port with -p, or a URL with -u")
        port = str(DEFAULT_SENTINEL_PORT if watch else DEFAULT_PORT) if port is None else port
        if not (port.isascii() and port.isdigit()):
            raise RefusedError("-p takes the port's number (a password goes with -a)")
        address = Address.parse(f"{'127.0.0.1' if host is None else host}:{port}")
        return Target(addresses=(address,), sentinel=watch)
    return Target.from_url(url_from_environment() if url is None else url, sentinel=watch)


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


def _target(
    place: Annotated[Target, Group(_place)],
    *,
    dbs: Annotated[list[int] | None, _option("-n --db", "Database number.", "N")] = None,
    login: Annotated[Login, Group(_login)],
    secure: Annotated[Tls | None, Group(_tls)],
    map_address: Annotated[
        list[str] | None,
        _option(
            "--map-address",
            "Reach a node that announces FROM at TO (HOST:PORT or HOST). Repeatable.",
            "FROM=TO",
        ),
    ] = None,
) -> Target:
    db = only_one("-n", dbs)
    if None not in (db, place.db) and db != place.db:
        raise RefusedError(f"the URL names database {place.db} but -n names {db}; keep one")
    user, tls = login.user or place.login.user, secure or place.tls
    password = login.password or place.login.password or os.environ.get("REDISCLI_AUTH")
    if not password and (usual := _same_login_in_environment(place, user, tls)):
        password = usual.password
    return replace(
        place,
        db=place.db if db is None else db,
        login=Login(user, password or None),
        tls=tls,
        address_map=dict(pair.partition("=")[::2] for pair in map_address or ()),
    )


def _same_login_in_environment(place: Target, user: str | None, tls: Tls | None) -> Login | None:
    """A printed command holds KEYSWEEP_URL without its password, and must work in that shell."""
    try:
        usual = Target.from_url(url_from_environment(), sentinel=place.sentinel)
    except RefusedError:
        return None
    is_same = usual.addresses == place.addresses and usual.login.user == user
    return usual.login if is_same and (tls or not usual.tls) else None


TargetOptions = Annotated[Target, Group(_target)]
