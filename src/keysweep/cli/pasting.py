"""The options that aim a printed command at the same server, from any shell and folder."""

import os
import re
import shlex
from collections.abc import Iterable

import typer

from keysweep import Target
from keysweep.cli.target_options import PANEL, url_from_environment

_PASSWORD_IN_URL = re.compile(r"://(?!/)(?:(?P<user>[^:]*):)?.*@", re.DOTALL)
_PLACES = ("urls", "hosts", "ports", "sockets")
_PASSWORD_FILES = ("password_file", "sentinel_password_file")
_PATHS = ("sockets", "cacert", "cert", "key", *_PASSWORD_FILES)


def target_words(context: typer.Context, target: Target) -> list[str]:
    """They name the server and the database, and hold no password."""
    given = dict(context.params)
    if not any(given.get(name) for name in _PLACES):
        given["urls"] = [url_from_environment()]
    words = ["-n", "0"] if target.db is None else []
    for option in context.command.params:
        name = option.name or ""
        if getattr(option, "rich_help_panel", None) != PANEL or name == "password":
            continue
        value = given.get(name)
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is True:
                words.append(option.opts[0])
            elif each is not None and each is not False:
                text = _as_typed(name, str(each))
                words += [option.opts[0], text] if text else []
    return words


def _as_typed(name: str, value: str) -> str | None:
    if name in _PASSWORD_FILES and not _can_be_read_again(value):
        return None
    if name in _PATHS:
        return os.path.join(os.getcwd(), value)
    return _PASSWORD_IN_URL.sub(_user_only, value.strip())


def _can_be_read_again(path: str) -> bool:
    return os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))


def _user_only(found: re.Match[str]) -> str:
    return f"://{found['user']}:@" if found["user"] else "://"


def join(words: Iterable[str]) -> str:
    """On one line: a terminal would not give back a tab or a newline as it was."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    escaped = re.sub(rb"[^ -~]|['\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(word))
    return f"$'{escaped.decode()}'"
