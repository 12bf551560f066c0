"""What one server says about itself in INFO and CLUSTER NODES. A missing field means that it does
not tell.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from keysweep.client.address import Address
from keysweep.client.link import (
    Command,
    ErrorReply,
    Link,
    NeedsPasswordError,
    Reply,
    UnavailableError,
)
from keysweep.client.turns import COMMAND_S
from keysweep.errors import RefusedError
from keysweep.keys.slots import ALL_SLOTS, slot_range
from keysweep.spec import options as opt

_FIELD = re.compile(r"\n([^#:\n]++):([ -~]*+)")
_VALUE = re.compile("[ -~]*")

_MARKER = re.compile(r"\[(\d+)-([<>])-(\w+)\]")


def info_commands(*sections: str) -> list[Command]:
    return [(b"INFO", section.encode()) for section in sections]  # 6.2 takes one at a time


def text_of(reply: Reply) -> str:
    return reply.decode("ascii", "replace") if isinstance(reply, bytes) else ""


class Info(Mapping[str, str]):
    """A field is looked up in the text: a call reads a dozen of some hundreds."""

    def __init__(self, replies: Iterable[Reply]) -> None:
        self._text = text_of(b"\n".join([b"", *[got for got in replies if isinstance(got, bytes)]]))
        self._found: dict[str, str | None] = {}

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._found:
            at = self._text.find(f"\n{name}:")
            found = _VALUE.match(self._text, at + len(name) + 2) if at >= 0 else None
            self._found[name] = found[0] if found else None
        value = self._found[name]
        return default if value is None else value

    def __getitem__(self, name: str) -> str:
        if name not in self:
            raise KeyError(name)
        return str(self.get(name))

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(dict(_FIELD.findall(self._text)))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __bool__(self) -> bool:
        return bool(_FIELD.search(self._text))

    def names_ending(self, end: str) -> list[str]:
        return [part.rpartition("\n")[2] + end for part in self._text.split(f"{end}:")[:-1]]

    def forget_other_databases(self, db: int) -> None:
        self._text = re.sub(rf"\ndb(?!{db}:)\d+:.*", "", self._text)
        self._found.clear()

    def number(self, name: str) -> int | None:
        value = self.get(name, "")
        return int(value) if value.isdigit() else None

    def record(self, name: str) -> dict[str, str]:
        """A field such as `db0:keys=1,expires=0`."""
        return _record(self.get(name, ""))

    def numbered(self, prefix: str) -> dict[int, dict[str, str]]:
        """The records `db0`, `db3`, ... or `slave0`, `slave1`, ... by their number."""
        rows = re.findall(rf"\n{prefix}([0-9]+):([ -~]*)", self._text)
        return {int(number): _record(value) for number, value in rows}


def _record(value: str) -> dict[str, str]:
    return dict(re.findall(r"([^=,]+)=([^,]*)", value)) if value else {}


def counted_memory(info: Info) -> int | None:
    """The memory that counts towards `maxmemory`, which excludes replica and AOF buffers."""
    used = info.number("used_memory")
    return used and used - (info.number("mem_not_counted_for_evict") or 0)


def is_following(replica: Info, replication_id: str | None) -> bool:
    state = replica.get("master_link_status"), replica.get("master_replid")
    return state == ("up", replication_id)


@dataclass(frozen=True)
class Member:
    id: str
    ip: str
    hostname: str
    port: int
    flags: frozenset[str]
    primary_id: str | None
    epoch: str
    slots: int
    # A node shows migrating and importing slots only on its own line.
    importing: int
    migrating: dict[str, int]  # by the id of the node that they go to


def parse_members(text: str) -> list[Member]:
    rows = (line.split() for line in text.splitlines())
    known = (row for row in rows if len(row) >= 8 and "handshake" not in row[2])
    return [_member((*row[:4], "", "", *row[6:])) for row in known]  # without the times of pings


@lru_cache(4096)  # every node lists all the others, and a set of slots takes 2 kB
def _member(row: tuple[str, ...]) -> Member:
    endpoint, _, extras = row[1].partition(",")
    ip, _, port = endpoint.partition("@")[0].rpartition(":")
    slots = importing = 0
    migrating: dict[str, int] = {}
    for field in row[8:]:
        if marker := _MARKER.fullmatch(field):
            slot = 1 << int(marker[1])
            if marker[2] == "<":
                importing |= slot
            else:
                migrating[marker[3]] = migrating.get(marker[3], 0) | slot
        else:
            first, _, last = field.partition("-")
            slots |= slot_range(int(first), int(last or first))
    return Member(
        id=row[0],
        ip=ip.strip("[]"),
        hostname=extras.partition(",")[0],
        port=int(port),
        flags=frozenset(row[2].split(",")),
        primary_id=None if row[3] == "-" else row[3],
        epoch=row[6],
        slots=slots,
        importing=importing,
        migrating=migrating,
    )


_SECTIONS = ("server", "replication", "memory", "keyspace", "commandstats")
INSPECTION = (*info_commands(*_SECTIONS), (b"HELLO",), (b"DBSIZE",), (b"CLUSTER", b"NODES"))
INSPECTION_S = 4 * COMMAND_S  # of the server's time; most of those commands take next to none
# These commands bring existing keys to a node: a slot migration, or a swapped database.
_KEY_MOVING_COMMANDS = ("cmdstat_restore-asking", "cmdstat_swapdb")
# Other products claim a redis_version too, and give their own beside it. rlec is Redis Software.
_KNOWN_VERSIONS = {"redis_version", "valkey_version", "gcc_version", "rlec_version"}
_KEYDB_FIELDS = {"storage_provider", "mvcc_depth"}  # it gives no version of its own
_NO_SUCH_DB = 2**31 - 2
_FRESH_S = 0.1

HIDDEN_CLUSTER = (
    "is one shard of a cluster, and this user may not see the others; "
    "allow it CLUSTER NODES (+cluster|nodes)"
)


@dataclass(frozen=True)
class Node:
    """One server, as it was when it was inspected."""

    link: Link
    info: Info
    hello_reply: Reply
    keys: int | None
    members: list[Member]  # empty outside a cluster
    myself: Member | None

    @cached_property
    def hello(self) -> dict[str, str]:
        return _pairs(self.hello_reply)

    @property
    def id(self) -> str:
        return self.myself.id if self.myself else str(self.link.address)

    @property
    def address(self) -> Address:
        return self.link.address

    @property
    def run_id(self) -> str:
        """A SCAN cursor is valid for one run_id. Without INFO, only for this connection."""
        return self.info.get("run_id") or self.link.token

    @property
    def history(self) -> str:
        """A text that changes when existing keys may have moved in behind a SCAN cursor."""
        marks = [self.info.record(name).get("calls", "0") for name in _KEY_MOVING_COMMANDS]
        marks.append(self.info.get("master_replid", ""))
        if self.why_stale:
            marks.append("stale")
        if self.myself:
            marks.append(self.myself.epoch)
            if self.myself.importing and not any(name.startswith("cmdstat_") for name in self.info):
                marks.append(secrets.token_hex(8))  # imports cannot be counted: assume some
        return " ".join(marks)

    @property
    def is_primary(self) -> bool:
        if self.myself:
            return "master" in self.myself.flags
        return (self.info.get("role") or self.hello.get("role", "master")) == "master"

    @property
    def why_stale(self) -> str | None:
        """Why this replica's keys may differ from its primary's, if they may."""
        link = self.info.get("master_link_status")
        if self.is_primary or link == "up":
            return None
        if link is None:
            return (
                "it is a replica, and without INFO keysweep cannot tell whether it is in sync; "
                "allow this user INFO (+info), or use the primary"
            )
        return (
            f"it is a replica that is not connected to its primary, {self.primary_address}, so "
            "its keys are missing or out of date; use the primary, or wait until it is in sync"
        )

    @property
    def is_redis_or_valkey(self) -> bool:
        """Whether it is known to keep SCAN's guarantees, unlike some compatible servers."""
        known, run_id = self.link.is_redis_or_valkey, self.run_id
        if run_id not in known:
            known[run_id] = self._looks_like_redis_or_valkey()
        return known[run_id]

    def _looks_like_redis_or_valkey(self) -> bool:
        info, in_hello = self.info, self.hello_reply if isinstance(self.hello_reply, list) else []
        names = {text_of(name) for name in in_hello[::2]}
        versions = [*info.names_ending("_version"), *(n for n in names if n.endswith("_version"))]
        if not _KNOWN_VERSIONS.issuperset(versions):
            return False
        if any(name in info or name in names for name in _KEYDB_FIELDS):
            return False
        if "keydb" in info.get("executable", "").rpartition("/")[2]:
            return False
        if "redis_version" in self.info:
            return "run_id" in self.info
        # HELLO came with Redis 6. Kvrocks answers it as Redis 4.
        return self.hello.get("server") in ("redis", "valkey") and self.version >= (6,)

    @property
    def has_known_cursors(self) -> bool:
        """Redis Software's proxy has shards behind it, and only INFO tells it from Redis."""
        is_direct = "redis_version" in self.info and "rlec_version" not in self.info
        return is_direct and self.is_redis_or_valkey and not self.link.has_odd_cursors

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,9}", self.product)))

    @property
    def mode(self) -> str | None:
        return self.info.get("redis_mode") or self.info.get("server_mode") or self.hello.get("mode")

    @property
    def product(self) -> str:
        for name in ("valkey", "redis"):  # Valkey reports a redis_version too
            if version := self.info.get(f"{name}_version"):
                return f"{name.title()} {version}"
        return (
            f"{self.hello.get('server', 'server').title()} {self.hello.get('version', '')}".strip()
        )

    @property
    def held_slots(self) -> int:
        """The slots of which this node may hold keys."""
        return self.myself.slots | self.myself.importing if self.myself else ALL_SLOTS

    @property
    def open_slots(self) -> int:
        """The slots that are being migrated to or from this node."""
        return self.myself.importing | sum(self.myself.migrating.values()) if self.myself else 0

    @property
    def primary_address(self) -> str:
        """The address of this replica's primary."""
        port = self.info.number("master_port")
        return str(Address(self.info["master_host"], port)) if port else "its primary"

    @property
    def keys_by_database(self) -> dict[int, int]:
        return {db: int(record.get("keys", 0)) for db, record in self.info.numbered("db").items()}


def read_node(link: Link) -> Node:
    """An inspection that went with the last batch is as good as a new one."""
    if link.inspection:
        (replies, at, bytes_sent), link.inspection = link.inspection, None
        if bytes_sent == link.bytes_sent and time.monotonic() < at + _FRESH_S:
            return node_from(link, replies)
    return node_from(link, link.ask_in_turn(INSPECTION, cost_s=INSPECTION_S))


def read_new_node(link: Link, db: int) -> Node:
    """What a new connection needs first goes in the same round trip."""
    first: list[Command] = [(b"CLIENT", b"SETNAME", b"keysweep"), (b"TIME",)]
    if db:
        first += [(b"SELECT", _NO_SUCH_DB), (b"SELECT", db)]
    replies = link.ask_in_turn([*first, *INSPECTION], cost_s=INSPECTION_S)
    link.has_time = isinstance(replies[1], list)
    if db:
        _require_database(link, db, *replies[2:4])
    return node_from(link, replies[len(first) :])


def node_from(link: Link, replies: list[Reply]) -> Node:
    *sections, hello, keys, nodes = replies
    for reply in (*sections, keys, nodes):
        if isinstance(reply, ErrorReply):
            if reply.code == "NOAUTH":
                raise NeedsPasswordError
            if reply.is_temporary or reply.code == "DENIED":
                raise UnavailableError(f"it says {reply}")
    members = parse_members(text_of(nodes)) if isinstance(nodes, bytes) else []
    myself = next((member for member in members if "myself" in member.flags), None)
    node = Node(
        link,
        Info(sections),
        hello,
        keys if isinstance(keys, int) else None,
        members,
        myself,
    )
    if node.mode == "sentinel":
        raise RefusedError(f"{link.address} is a sentinel; add {opt.SENTINEL} to find its primary")
    if not myself and (node.mode == "cluster" or (node.mode is None and _is_sharded(link))):
        raise RefusedError(f"{link.address} {HIDDEN_CLUSTER}")
    return node


def _require_database(link: Link, db: int, beyond: Reply, back: Reply) -> None:
    """A server that accepts any number for SELECT has not really left database 0."""
    if beyond == b"OK":
        link.close()
        raise RefusedError(
            f"{link.address} ignores SELECT, so a command for database {db} would run in "
            "database 0; choose database 0 if that is the one you mean"
        )
    if back != b"OK":
        link.close()
        raise UnavailableError(f"it refused database {db}: {back}")


def _is_sharded(link: Link) -> bool:
    (reply,) = link.ask((b"EXISTS", b"a", b"b"))  # two slots; it touches no idle time
    return isinstance(reply, ErrorReply) and reply.code in ("CROSSSLOT", "MOVED", "CLUSTERDOWN")


def _pairs(reply: Reply) -> dict[str, str]:
    words = [text_of(word) for word in reply] if isinstance(reply, list) else []
    pairs = zip(words[::2], words[1::2], strict=False)
    return {name: value for name, value in pairs if value.isprintable()}
