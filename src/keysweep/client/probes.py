"""Probes for what a server allows and has. None of them can change a key."""

import re
import secrets
import time
from dataclasses import dataclass

from keysweep.client.link import Command, ErrorReply, Link, Reply
from keysweep.client.node import Info, Node, info_commands, text_of
from keysweep.client.snapshot import SnapshotAddress
from keysweep.keys.slots import slot_of

# What a server says of a command that it would have run, given proper arguments, memory and disk.
_WOULD_RUN = re.compile(r"payload|not an integer|^(OOM|MISCONF)")

READING_RULES = "+eval_ro +object|encoding +hscan +hpttl +client|no-touch"
_COUNTERS = ("subexpiry", "keys_with_volatile_items")  # in INFO keyspace: Redis's, Valkey's

_FIELD_TTLS = (b"HPEXPIRETIME KEY FIELDS 1 x", b"HPEXPIREAT KEY 1 FIELDS 1 x")
_TO_SAVE_PIECES = (
    *(b"TYPE KEY", b"OBJECT ENCODING KEY", b"STRLEN KEY", b"GETRANGE KEY 0 0"),
    *(b"HLEN KEY", b"HSCAN KEY 0", b"SCARD KEY", b"SSCAN KEY 0"),
    *(b"ZCARD KEY", b"ZRANGE KEY 0 0", b"LLEN KEY", b"LRANGE KEY 0 0", _FIELD_TTLS[0]),
)
_TO_RESTORE_PIECES = (
    *(b"EXISTS KEY", b"RENAME KEY KEY", b"PEXPIRE KEY 1", b"PEXPIREAT KEY 1", b"PERSIST KEY"),
    *(b"SETRANGE KEY 0 x", b"HSET KEY x x", b"HDEL KEY x", b"SADD KEY x", b"SREM KEY x"),
    *(b"ZADD KEY 0 x", b"ZREM KEY x", b"RPUSH KEY x", b"LPOP KEY", _FIELD_TTLS[1]),
)

_TO_SAVE_STREAMS = (
    *(b"XLEN KEY", b"XRANGE KEY - +", b"XPENDING KEY x", b"XINFO STREAM KEY", b"XINFO GROUPS KEY"),
)
_TO_RESTORE_STREAMS = (
    *(b"XADD KEY * x x", b"XSETID KEY 0", b"XDEL KEY 0", b"XTRIM KEY MAXLEN 0"),
    *(b"XGROUP CREATE KEY x 0", b"XGROUP CREATECONSUMER KEY x x", b"XGROUP SETID KEY x 0"),
    *(b"XGROUP DESTROY KEY x", b"XCLAIM KEY x x 0 0"),
)

# By default the server scales up a collection's first five elements, and so misjudges all keys of
# one shape alike. This is exact for small collections, and takes microseconds for large ones.
_SAMPLES = b"256"


def settings(link: Link, *names: str) -> dict[str, str]:
    """Those that the server shows, in one round trip."""
    replies = link.ask(*((b"CONFIG", b"GET", name.encode()) for name in names))
    pairs = zip(names, replies, strict=True)
    return {name: text_of(got[1]) for name, got in pairs if isinstance(got, list) and len(got) == 2}


def setting(link: Link, name: str) -> str | None:
    return settings(link, name).get(name)


def server_time_s(link: Link) -> float | None:
    if isinstance(link.address, SnapshotAddress):
        return link.address.saved_at_s
    (reply,) = link.ask((b"TIME",))
    return int(reply[0]) + int(reply[1]) / 1e6 if isinstance(reply, list) else None


def clock_offset_s(link: Link) -> float:
    """What to add to this machine's time to get the server's. 0 if TIME is not available."""
    now_s = server_time_s(link)
    return 0.0 if now_s is None else now_s - time.time()


def may_script(link: Link) -> bool:
    (reply,) = link.ask((b"EVAL", b"return 1", 0))
    # Some services want a declared key, which the real scripts have.
    return not isinstance(reply, ErrorReply) or not re.search("NOPERM|unknown command", str(reply))


def is_info_denied(link: Link) -> bool:
    """By the ACL, which the user can change, as opposed to a service that has no INFO."""
    (reply,) = link.ask((b"INFO", b"memory"))
    return isinstance(reply, ErrorReply) and reply.code == "NOPERM"


def may_run(link: Link, name: bytes, *bad_arguments: bytes | int) -> bool:
    """Tries the command on a key that cannot exist, with arguments that cannot work."""
    command: Command = (*name.split(), _unused_key(), *bad_arguments)
    (reply,) = link.ask(command)
    if not isinstance(reply, ErrorReply):
        return True
    return (
        reply.denies_key
        or reply.is_temporary
        or reply.is_redirect
        or bool(_WOULD_RUN.search(str(reply)))
    )


def has_field_ttls(link: Link) -> bool:
    """Whether the server has them, even if this user may not read them."""
    (reply,) = link.ask((b"HPEXPIRETIME", _unused_key(), b"FIELDS", 1, b"field"))
    return "unknown command" not in str(reply)


def can_load(link: Link, payload: bytes, slots: int) -> bool | None:
    """With an expiry time in the past, the server checks the dump's version and creates no key.

    It must be asked about one of its own `slots`, or it only answers MOVED.
    None if RESTORE is denied.
    """
    if not slots:
        return True
    key = next(key for key in iter(_unused_key, None) if slots >> slot_of(key) & 1)
    (reply,) = link.ask((b"RESTORE", key, 1, payload, b"ABSTTL"))
    if isinstance(reply, ErrorReply) and reply.code == "NOPERM" and not reply.denies_key:
        return None
    return "payload version" not in str(reply)


def _unused_key() -> bytes:
    return b"keysweep-probe:" + secrets.token_hex(16).encode()


def stop_touching(link: Link) -> bool:
    """Keep this connection's reads from resetting idle times, where the server can."""
    return bool(link.ask((b"CLIENT", b"NO-TOUCH", b"ON")) == [b"OK"])


def is_removed(link: Link, command: bytes) -> bool:
    """Whether the server is known not to have it, as after rename-command."""
    return bool(link.ask((b"COMMAND", b"INFO", command)) == [[None]])


def hashes_with_field_ttls(nodes: list[Node], db: int) -> int:
    """At most this many: Redis still counts a hash for a while after HPERSIST."""
    records = [node.info.record(f"db{db}") for node in nodes]
    return sum(int(record.get(name, 0)) for record in records for name in _COUNTERS)


def may_read_field_ttls(link: Link) -> bool:
    """Without resetting any idle time."""
    return (
        stop_touching(link)
        and link.ask((b"EVAL_RO", b"return 1", 0)) == [1]
        and may_run(link, b"OBJECT ENCODING")
        and may_run(link, b"HSCAN", 0, b"NOVALUES")
        and may_run(link, b"HPTTL", b"FIELDS", 1, b"field")
    )


def fields_of(reply: Reply) -> dict[bytes, Reply]:
    """A map, as RESP2 sends it."""
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else {}


def has_module(link: Link, name: str) -> bool | None:
    """None if the server does not tell. No ACL can deny HELLO, but a proxy may not have it."""
    hello, info = link.ask((b"HELLO",), *info_commands("modules"))
    modules = fields_of(hello).get(b"modules")
    if modules is None and not isinstance(info, bytes):
        return None
    names = [text_of(fields_of(module).get(b"name")) for module in modules or ()]

    return name in names or f"module:name={name}," in text_of(info)


def count_search_indexes(link: Link) -> int | None:
    """How many FLUSHDB would drop on this connection. None if there may be some.

    Valkey Search lists and drops those of the selected database. RediSearch has them only in
    database 0, but lists and drops them whichever database is selected.
    """
    (indexes,) = link.ask((b"FT._LIST",))
    if isinstance(indexes, list):
        return len(indexes)
    has_search = has_module(link, "search")
    if has_search is False or (has_search is None and "unknown command" in str(indexes)):
        return 0
    # This counts the indexes of all databases, so only 0 settles the question.
    in_all = Info(link.ask(*info_commands("modules"))).number("search_number_of_indexes")
    return 0 if in_all == 0 else None


@dataclass(frozen=True)
class BackupSupport:
    reads_strings: bool  # with MGET and GETRANGE, which cost less than DUMP
    has_field_ttls: bool
    lacking: tuple[str, ...]  # ACL rules, without which no value is saved in pieces
    lacking_for_streams: tuple[str, ...] = ()
    has_expiry_times: bool = False  # PEXPIRETIME, from Redis 7


def backup_support(link: Link, *, restores: bool) -> BackupSupport:
    """Commands that write are only queued in a transaction, which is when the ACL is checked."""
    key = _unused_key()

    def ask(*lines: bytes) -> dict[bytes, Reply]:
        commands: list[Command] = [tuple(line.replace(b"KEY", key).split()) for line in lines]
        return dict(zip(lines, link.ask(*commands), strict=True))

    reads = (b"MGET KEY", b"GETRANGE KEY 0 0")
    replies = ask(*reads, b"PEXPIRETIME KEY", b"WATCH KEY", b"MULTI", b"EXEC", b"MULTI")
    reads_strings = not any(_is_denied(replies[line]) for line in reads)
    has_times = not _is_denied(replies[b"PEXPIRETIME KEY"])
    del replies[b"MGET KEY"], replies[b"PEXPIRETIME KEY"]
    if replies[b"MULTI"] != b"OK":
        return BackupSupport(reads_strings, False, ("+multi",))
    streams = (*_TO_SAVE_STREAMS, *(_TO_RESTORE_STREAMS if restores else ()))
    replies |= ask(
        *_TO_SAVE_PIECES, *(_TO_RESTORE_PIECES if restores else ()), *streams, b"DISCARD"
    )
    if replies[b"DISCARD"] != b"OK":
        link.ask((b"EXEC",))  # after an error it only ends the transaction, even if it is denied
    unknown = [line for line in _FIELD_TTLS if "unknown command" in str(replies.get(line))]
    denied = [line for line, reply in replies.items() if _is_denied(reply) and line not in unknown]
    rules = {
        line: "+" + line.partition(b" KEY")[0].replace(b" ", b"|").decode().lower()
        for line in denied
    }
    for_streams = tuple(rules.pop(line) for line in streams if line in rules)
    return BackupSupport(reads_strings, not unknown, tuple(rules.values()), for_streams, has_times)


def _is_denied(reply: Reply) -> bool:
    if not isinstance(reply, ErrorReply) or reply.denies_key:
        return False
    return bool(re.search("NOPERM|unknown (sub)?command", str(reply), re.IGNORECASE))


def size_command(key: bytes) -> Command:
    return (b"MEMORY", b"USAGE", key, b"SAMPLES", _SAMPLES)
