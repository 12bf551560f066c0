"""Reads one node's ACL users and command categories. It changes nothing."""

import re
from dataclasses import dataclass

from keysweep.acl.restarts import Aof, SaveState, read_aof, read_save_state, replays_as_default
from keysweep.acl.rules import GUARDED, SLOT_FLUSHES, Categories, Selector, User
from keysweep.client.link import ErrorReply, Link, Reply, UnavailableError
from keysweep.client.node import Info, Node, info_commands
from keysweep.text import to_bytes

# CLIENT LIST blocks the server for a few microseconds for each client that it prints.
_MAX_LISTED_CLIENTS = 200


@dataclass(frozen=True)
class Acl:
    users: list[User]
    categories: Categories
    connected: set[str] | None  # the users with open connections, if that was found out
    slot_flushes: tuple[str, ...]  # those that this server has
    save_state: SaveState
    aof: Aof | None  # only if it is replayed with the rights of `default`

    def is_active(self, user: User) -> bool:
        """Disabling a user stops new logins, and leaves its connections working."""
        return user.is_enabled or self.connected is None or user.name in self.connected


def read_acl(node: Node) -> Acl:
    link = node.link
    names = _list(link, b"ACL", b"USERS")
    users = [user for name in names if (user := read_user(link, _text(name)))]
    if not users:
        raise UnavailableError("ACL USERS returned no users")
    info = Info(link.ask(*info_commands("server", "clients", "persistence")))
    categories = _categories(link)
    known = set[str]().union(*categories.values()) - set(missing_commands(link, SLOT_FLUSHES))
    return Acl(
        users,
        categories,
        None if all(user.is_enabled for user in users) else _connected(link, info),
        tuple(command for command in SLOT_FLUSHES if command in known),
        read_save_state(node, users),
        read_aof(link) if replays_as_default(info) else None,
    )


def read_user(link: Link, name: str) -> User | None:
    """ACL LIST would be shorter, but its brackets cannot be told from those in a key pattern."""
    (reply,) = link.ask((b"ACL", b"GETUSER", to_bytes(name)))
    if reply is None:
        return None
    fields = _fields(reply)
    flags = fields.get("flags", [])
    return User(
        name,
        Selector(_commands(fields)),
        tuple(_selector(_fields(each)) for each in fields.get("selectors", [])),
        is_enabled=b"off" not in flags,
        needs_password=b"nopass" not in flags,
    )


def who_am_i(link: Link) -> str | None:
    (reply,) = link.ask((b"ACL", b"WHOAMI"))
    return _text(reply) if isinstance(reply, bytes) else None


def missing_commands(link: Link, commands: tuple[str, ...]) -> tuple[str, ...]:
    """Renamed or removed. If COMMAND INFO fails, assume that the node has them all."""
    (reply,) = link.ask((b"COMMAND", b"INFO", *map(to_bytes, commands)))
    if not isinstance(reply, list) or len(reply) != len(commands):
        return ()
    return tuple(command for command, found in zip(commands, reply, strict=True) if found is None)


def command_counts(node: Node, field: str) -> dict[str, int] | None:
    if not any(name.startswith("cmdstat_") for name in node.info):
        return None
    commands = [*GUARDED, *(name for name in SLOT_FLUSHES if f"cmdstat_{name}" in node.info)]
    return {name: int(node.info.record(f"cmdstat_{name}").get(field, 0)) for name in commands}


def _categories(link: Link) -> Categories:
    return {  # one at a time: each reads the whole command table
        _text(name).lower(): {_text(member).lower() for member in _list(link, b"ACL", b"CAT", name)}
        for name in _list(link, b"ACL", b"CAT")
    }


def _connected(link: Link, info: Info) -> set[str] | None:
    if not 0 < (info.number("connected_clients") or 0) <= _MAX_LISTED_CLIENTS:
        return None
    (reply,) = link.ask((b"CLIENT", b"LIST"))
    return set(map(_text, re.findall(rb" user=(\S*)", reply))) if isinstance(reply, bytes) else None


def _list(link: Link, *command: bytes) -> list[Reply]:
    (reply,) = link.ask(command)
    if not isinstance(reply, list):
        raise _denied(reply)
    return reply


def _denied(reply: Reply) -> UnavailableError:
    why = reply if isinstance(reply, ErrorReply) else "its answer has an unknown form"
    return UnavailableError(f"its ACL cannot be read: {why}")


def _fields(reply: Reply) -> dict[str, Reply]:
    if not isinstance(reply, list):
        raise _denied(reply)
    return dict(zip(map(_text, reply[::2]), reply[1::2], strict=False))


def _commands(fields: dict[str, Reply]) -> tuple[str, ...]:
    if not isinstance(fields.get("commands"), bytes):
        raise _denied(None)
    rules = _words(fields["commands"])
    return rules if rules[:1] in (("+@all",), ("-@all",)) else ("-@all", *rules)


def _selector(fields: dict[str, Reply]) -> Selector:
    # A new selector may start with every channel and every database.
    patterns = [
        *_words(fields.get("keys", b"")),
        "resetchannels",
        *_words(fields.get("channels", b"")),
    ]
    if "databases" in fields:
        patterns += _words(fields["databases"]) or ["resetdbs"]
    return Selector(_commands(fields), tuple(patterns))


def _words(rules: bytes) -> tuple[str, ...]:
    return tuple(map(_text, rules.split()))


def _text(word: bytes) -> str:
    return word.decode("utf-8", "surrogateescape")
