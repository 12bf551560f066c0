"""Which of the commands that a backup can do without a server allows. It changes no key."""

import re
import secrets
from dataclasses import dataclass

from keysweep.client.link import Command, ErrorReply, Link, Reply

_FIELD_TTLS = (b"HPEXPIRETIME KEY FIELDS 1 x", b"HPEXPIREAT KEY 1 FIELDS 1 x")
# What it takes to save a value in pieces, and to restore it.
_FOR_PIECES = (
    *(b"TYPE KEY", b"OBJECT ENCODING KEY", b"EXISTS KEY", b"RENAME KEY KEY"),
    *(b"PEXPIRE KEY 1", b"PEXPIREAT KEY 1", b"PERSIST KEY"),
    *(b"STRLEN KEY", b"GETRANGE KEY 0 0", b"SETRANGE KEY 0 x"),
    *(b"HLEN KEY", b"HSCAN KEY 0", b"HSET KEY x x", b"HDEL KEY x"),
    *(b"SCARD KEY", b"SSCAN KEY 0", b"SADD KEY x", b"SREM KEY x"),
    *(b"ZCARD KEY", b"ZRANGE KEY 0 0", b"ZADD KEY 0 x", b"ZREM KEY x"),
    *(b"LLEN KEY", b"LRANGE KEY 0 0", b"RPUSH KEY x", b"LPOP KEY"),
    *_FIELD_TTLS,
    b"DISCARD",
)


@dataclass(frozen=True)
class BackupSupport:
    reads_strings: bool  # with MGET and GETRANGE, which cost less than DUMP
    has_field_ttls: bool
    lacking: tuple[str, ...]  # ACL rules, without which no value is saved in pieces


def backup_support(link: Link) -> BackupSupport:
    """Commands that write are only queued in a transaction, which is when the ACL is checked."""
    key = b"keysweep-probe:" + secrets.token_hex(16).encode()

    def ask(*lines: bytes) -> dict[bytes, Reply]:
        commands: list[Command] = [tuple(line.replace(b"KEY", key).split()) for line in lines]
        return dict(zip(lines, link.ask(*commands), strict=True))

    reads = (b"MGET KEY", b"GETRANGE KEY 0 0")
    replies = ask(*reads, b"WATCH KEY", b"MULTI", b"EXEC", b"MULTI")
    reads_strings = not any(_is_denied(replies[line]) for line in reads)
    del replies[b"MGET KEY"]
    if replies[b"MULTI"] != b"OK":
        return BackupSupport(reads_strings, False, ("+multi",))
    replies |= ask(*_FOR_PIECES)
    if replies[b"DISCARD"] != b"OK":
        link.ask((b"EXEC",))  # after an error it only ends the transaction, even if it is denied
    unknown = [line for line in _FIELD_TTLS if "unknown command" in str(replies[line])]
    denied = [line for line, reply in replies.items() if _is_denied(reply) and line not in unknown]
    names = [line.partition(b" KEY")[0].replace(b" ", b"|").decode().lower() for line in denied]
    return BackupSupport(reads_strings, not unknown, tuple(f"+{name}" for name in names))


def _is_denied(reply: Reply) -> bool:
    if not isinstance(reply, ErrorReply) or reply.denies_key:
        return False
    return bool(re.search("NOPERM|unknown (sub)?command", str(reply), re.IGNORECASE))
