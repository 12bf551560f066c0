"""The options that name a server: reading them, and printing them in a command to paste.

Such a command must reach the same server from any shell and folder.
"""

import getpass
import os
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keysweep
from keysweep.cli.command import value
from keysweep.client.access import access_to
from keysweep.client.address import Address
from keysweep.client.password_file import read_password_file
from keysweep.client.target import DEFAULT_PORT, DEFAULT_SENTINEL_PORT, Login, Sentinel, Target, Tls
from keysweep.client.throwaway import find_server
from keysweep.client.urls import Url, mask_passwords
from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, Given, Option
from keysweep.storage.targets_file import read_targets_file
from keysweep.sweep.spec import Targets

_urls: list[tuple[Target, str]] = []  # of --targets, for the commands that are printed for one


def read_targets(given: Given) -> Target | list[Target] | None:
    if given.get("all_dbs") and given["db"] is not None:
        raise RefusedError("-n names one database and --all-dbs every one; keep one of the two")
    if given.get("snapshot"):
        for option in (*opt.TARGET, opt.TARGETS):
            if option is not opt.DB and given.get(option.name):
                raise option.refusal("is for a server, and --snapshot reads a file; keep one")
        return None
    if given.get("targets") is None:
        return read_target(given)
    if _names_server(given):
        raise RefusedError("--targets names the servers, so leave out -u, -h, -p and -s")
    login = read_login(given)

    def read_url(url: str) -> Target:
        _urls.append((read_target({**given, "url": url}, login), url))
        return _urls[-1][0]

    return read_targets_file(given["targets"], read_url)


def _names_server(given: Given) -> bool:
    return any(given[option.name] for option in opt.SERVER)


def read_target(given: Given, login: Login | None = None) -> Target:
    """`login` is that of the options, if it has been read already."""
    server, login, db = _read_server(given), login or read_login(given), value(opt.DB, given)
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
    login = Login(user, read_password_file(Path(path)) if path else None).over(sentinel.login)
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
    return Login(given["user"], read_password_file(Path(path)) if path else password)


def _read_tls(given: Given, in_url: Tls | None) -> Tls | None:
    flags = {name: given[name] for name in ("cacert", "cert", "sni", "insecure") if given[name]}
    flags |= {"key": given["cert_key"]} if given["cert_key"] else {}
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


def on_target(words: list[str], given: Given, target: Targets) -> str:
    """The command with its server, and a word on the password if that has been left out."""
    server = target_words(given, target)
    command = join([*words, *server])
    if _leaves_out_password(given, target):
        return f"{command}\n(the password is left out: give it as you did now, or add --askpass)"
    return command


def what_commands_lack(given: Given, target: Targets) -> str:
    """A note for the commands of findings, or nothing."""
    if given.get("snapshot"):
        return (
            "To change keys, name their server: put -u and its URL in place of --snapshot and its "
            "file, or the URL in place of SERVER_URL."
        )
    if _leaves_out_password(given, target):
        return "Commands leave out the password: add --askpass, or set REDISCLI_AUTH."
    return ""


def _leaves_out_password(given: Given, target: Targets) -> bool:
    targets = target if isinstance(target, list) else [target]
    has_password = any(isinstance(each, Target) and each.login.password for each in targets)
    is_asked_for = {"--askpass", "--password-file"} & set(_words(given))
    return bool(has_password or given["password"]) and not is_asked_for


def with_server(
    findings: "Iterable[keysweep.Finding]",  # in quotes, so that a delete does not load the audit
    server: list[str],
    *,
    primary: list[str] | None = None,
    policy: str | None = None,
) -> "tuple[keysweep.Finding, ...]":
    """Add the server to each finding's command. One that changes keys also gets the policy."""
    to_change = primary or server
    if "--snapshot" in server:  # a file does not say which server has saved it
        to_change = ["-u", "SERVER_URL", *server[-2:]]
    if policy:
        to_change = [*to_change, "--policy", os.path.join(os.getcwd(), policy)]

    def complete(command: str) -> str:
        return f"{command} {join(to_change if changes_keys(command) else server)}"

    return tuple(replace(f, command=f.command and complete(f.command)) for f in findings)


def changes_keys(command: str | None) -> bool:
    return command is not None and not command.startswith("keysweep scan")


def part_words(given: Given, part: "keysweep.Result") -> list[str]:
    """The same as `target_words`, for one of several databases."""
    if given.get("snapshot"):
        return target_words({**given, "db": part.db}, None)
    url = next((url for each, url in _urls if access_to(each).name == part.target), None)
    if not any(given[option.name] for option in opt.SERVER[1:]):
        url = _without_database(url or given["url"] or url_from_environment())
    return _words({**given, "url": url, "db": part.db})


def _without_database(text: str) -> str:
    url = Url.parse(text)
    if url.scheme != "unix":
        is_name_first = url.scheme.endswith("+sentinel") and "service_name" not in url.options
        url = replace(url, path=url.path.partition("/")[0] if is_name_first else "")
    options = {name: value for name, value in url.options.items() if name != "db"}
    return replace(url, options=options).text(with_passwords=False)


def target_words(given: Given, target: Targets) -> list[str]:
    """The options that name the server and the database. They hold no password."""
    if given.get("snapshot"):  # as typed: a page is shared, and a full path may name its user
        files = [w for path in given["snapshot"] for w in ("--snapshot", str(path))]
        program = ["--server", find_server(given["server"])] if given["server"] else []
        return [*files, *program, "-n", str(given["db"] or 0)]
    if isinstance(target, list):
        return ["--targets", str(Path(given["targets"]).absolute()), *_words(given)]
    if not _names_server(given):
        given = {**given, "url": url_from_environment()}
    is_unnamed = isinstance(target, Target) and target.db is None and not given.get("all_dbs")
    return [*(["-n", "0"] if is_unnamed else []), *_words(given)]


def _words(given: Given) -> list[str]:
    words = []
    for option in opt.TARGET:
        typed = None if option is opt.PASSWORD else given[option.name]
        for each in typed if isinstance(typed, tuple) else [typed]:
            if each is True:
                words.append(option.flag)
            elif each is not None and each is not False:
                text = _as_typed(option, str(each))
                words += [option.flag, text] if text else []
    return words


def _as_typed(option: Option[Any], text: str) -> str | None:
    if option in (opt.PASSWORD_FILE, opt.SENTINEL_PASSWORD_FILE) and not _can_be_read_again(text):
        return None
    if isinstance(option, File):
        return os.path.join(os.getcwd(), text)
    return Url.parse(text).text(with_passwords=False) if option is opt.URL else text


def _can_be_read_again(path: str) -> bool:
    return os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))


def join(words: Iterable[str]) -> str:
    """On one line: a terminal would not give back a tab or a newline as it was."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    escaped = re.sub(rb"[^ -~]|['\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(word))
    return f"$'{escaped.decode()}'"
