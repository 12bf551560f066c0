"""The bytes of a backup file. docs/formats.md describes them; a change here needs a new VERSION."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from typing import Literal, NamedTuple, Self

from keysweep.keys.key_template import KeyTemplate
from keysweep.storage.fingerprint import Fingerprint

MAGIC = b"keysweep backup\n"
VERSION = 5
MAX_FRAME_BYTES = 1 << 30
BODY_START = b"\x78\x01"  # of every zlib stream at level 1

Kind = Literal["values", "ttls", "members", "names", "entries"]
_KINDS: tuple[Kind, ...] = ("values", "ttls", "members", "names", "entries")

_HEADER = struct.Struct("<16sHB?I24s128sQQ")  # magic and version, then as in Header
_SERVER_BYTES, _IDS_BYTES = 128, 32
_FRAME = struct.Struct("<II")  # the body's length and CRC-32
_PIECE_BIT = 1 << 31  # in the length: the frame holds a piece of a big value, and no records
_CRC = struct.Struct("<I")
HEADER_BYTES = _HEADER.size + _CRC.size
FRAME_HEAD_BYTES = _FRAME.size + _CRC.size

_TYPES = (b"hash", b"set", b"zset", b"list")
_CONTAINER_HEAD = struct.Struct(
    "<cBqI"
)  # the mark, the type, the key's expiry time and the key's length

# How many of a piece's strings make one element. The order of the types is part of the format.
WIDTHS = {"string": 1, "list": 1, "set": 1, "zset": 2, "hash": 3, "stream": 1}
_BIG_HEAD = struct.Struct("<cB?qQ")
_COUNT = struct.Struct("<I")


class DamageError(Exception):
    pass


class NewerFormatError(Exception):
    pass


class Record(NamedTuple):
    key: bytes
    # DUMP's output, or one of the marks below and what it says; or, for TTLs, the new expiry time
    # in decimal. Empty for a tombstone: the change that the record with the same id was saved for
    # did not happen.
    payload: bytes
    expires_at_ms: int  # as it was; -1 is none
    record_id: int


@dataclass(frozen=True)
class Frame:
    """Records by column, since an object for each would slow a restore."""

    keys: list[bytes]
    payloads: list[bytes]
    expiry_times: list[int]
    record_ids: list[int]

    def __iter__(self) -> Iterator[Record]:
        return map(Record, self.keys, self.payloads, self.expiry_times, self.record_ids)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, at: int) -> Record:
        return Record(self.keys[at], self.payloads[at], self.expiry_times[at], self.record_ids[at])

    @cached_property
    def marks(self) -> set[bytes]:
        """The first bytes of the payloads."""
        return {payload[:1] for payload in self.payloads}

    def only(self, places: list[int]) -> "Frame":
        return Frame(
            [self.keys[at] for at in places],
            [self.payloads[at] for at in places],
            [self.expiry_times[at] for at in places],
            [self.record_ids[at] for at in places],
        )

    def marked(self, mark: bytes) -> "Frame":
        places = enumerate(self.payloads if mark in self.marks else ())
        return self.only([at for at, payload in places if payload[:1] == mark])

    def without(self, *marks: bytes) -> "Frame":
        if self.marks.isdisjoint(marks):
            return self
        return self.only([at for at, each in enumerate(self.payloads) if each[:1] not in marks])


# No DUMP starts with one of these: to RDB they are opcodes, not types.
ENTRY_MARK = b"\xff"
BIG_MARK = b"\xfe"  # see backup_pieces.py
STRING_MARK = b"\xfd"  # a string's value follows
MEMBER_MARK = b"\xfc"  # see Container
TOMBSTONE = b""


def entry_payload(index: bytes, score: bytes, template: KeyTemplate) -> bytes:
    """For a record that says that its key had a member in that index. A set's has no score."""
    lengths = b",%d,%d" % tuple(map(len, template)) if any(template) else b""
    return b"%b%b%b %b" % (ENTRY_MARK, score, lengths, index)


def is_entry(record: Record) -> bool:
    return record.payload.startswith(ENTRY_MARK)


class Entry(NamedTuple):
    index_key: bytes
    score: bytes
    member: bytes


def read_entry(key: bytes, payload: bytes) -> Entry:
    head, _, index = payload.removeprefix(ENTRY_MARK).partition(b" ")
    score, *lengths = head.split(b",")
    before, after = map(int, lengths) if lengths else (0, 0)
    return Entry(index, score, key[before : len(key) - after])


Fields = tuple[bytes, bytes, int, int]  # a Record's; plain tuples are much quicker to make


@dataclass(frozen=True)
class Header:
    kind: Kind
    db: int
    run_id: str
    server: str
    created_s: int  # Unix time
    durable_bytes: int = HEADER_BYTES  # damage past this is only a write that was cut short
    # From format 5 on. The name of a restore's checkpoint comes from the repr, and must not change.
    source: Fingerprint | None = field(default=None, repr=False)
    has_ids: bool = field(default=False, repr=False)  # its keys were selected by personal ids

    def encode(self) -> bytes:
        texts = self.run_id.encode(), _encode_server(self.server, self.source)
        kind = _KINDS.index(self.kind), self.has_ids
        numbers = self.created_s, self.durable_bytes
        return _with_crc(_HEADER.pack(MAGIC, VERSION, *kind, self.db, *texts, *numbers), 0)

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        if len(data) < HEADER_BYTES or not data.startswith(MAGIC):
            raise DamageError("it is not a keysweep backup")
        _, version, kind, has_ids, db, run_id, server, *numbers = _HEADER.unpack_from(data)
        if version > VERSION:
            raise NewerFormatError
        if data != _with_crc(data[: _HEADER.size], 0) or kind >= len(_KINDS):
            raise DamageError("its header is damaged")
        created_s, durable = numbers
        named, _, words = server.partition(b"\0")
        source = _decode_source(_text(named).partition(" at ")[2], _text(words).split())
        run_id, server = _text(run_id), _text(named)
        return cls(_KINDS[kind], db, run_id, server, created_s, durable, source, has_ids)


def _encode_server(server: str, source: Fingerprint | None) -> bytes:
    """With as many of the ids, and then of the replicas' addresses, as there is room for."""
    if not (source and source.ids):
        return server.encode()
    words = ["c", *source.ids] if source.cluster else ["s", *source.ids[:2], *source.nodes[1:]]
    text = server.encode()[: _SERVER_BYTES - _IDS_BYTES] + b"\0" + " ".join(words).encode()
    return text if len(text) <= _SERVER_BYTES else text[: _SERVER_BYTES + 1].rpartition(b" ")[0]


def _decode_source(address: str, words: list[str]) -> Fingerprint | None:
    if not words:
        return None
    ids = tuple(word for word in words[1:] if ":" not in word)
    nodes = (address, *(word for word in words[1:] if ":" in word))
    return Fingerprint(server=address, cluster=words[0] == "c", nodes=nodes, ids=ids)


def _text(padded: bytes) -> str:
    return "".join(filter(str.isprintable, padded.decode("ascii", "ignore")))


def _with_crc(data: bytes, offset: int) -> bytes:
    """The checksum starts from the offset, so bytes that were moved do not pass."""
    return data + _CRC.pack(zlib.crc32(data, offset & 0xFFFFFFFF))


def encode_records(frame: Frame) -> bytes:
    keys, payloads = frame.keys, frame.payloads
    lengths = (*map(len, keys), *map(len, payloads))
    numbers = _columns(len(keys)).pack(len(keys), *lengths, *frame.expiry_times, *frame.record_ids)
    return b"".join([numbers, *keys, *payloads])


def _columns(count: int) -> struct.Struct:
    return struct.Struct(f"<I{2 * count}I{count}q{count}Q")


def encode_frame(data: bytes, offset: int, *, is_piece: bool) -> bytes:
    body = zlib.compress(data, 1)
    length = len(body) | (_PIECE_BIT if is_piece else 0)
    return _with_crc(_FRAME.pack(length, zlib.crc32(body)), offset) + body


class FrameHead(NamedTuple):
    length: int  # of the body that follows
    checksum: int
    is_piece: bool


def decode_frame_head(data: bytes, offset: int) -> FrameHead:
    if len(data) < FRAME_HEAD_BYTES or data != _with_crc(data[: _FRAME.size], offset):
        raise DamageError
    length, checksum = _FRAME.unpack_from(data)
    if length & ~_PIECE_BIT > MAX_FRAME_BYTES:
        raise DamageError
    return FrameHead(length & ~_PIECE_BIT, checksum, bool(length & _PIECE_BIT))


def check_body(body: bytes, checksum: int) -> None:
    if zlib.crc32(body) != checksum:
        raise DamageError


def decompress(body: bytes, checksum: int) -> bytes:
    check_body(body, checksum)
    try:
        return zlib.decompressobj().decompress(body, MAX_FRAME_BYTES)
    except zlib.error:
        raise DamageError from None


def decode_frame(body: bytes, checksum: int) -> Frame:
    data = decompress(body, checksum)
    try:
        (count,) = _CRC.unpack_from(data)
        columns = _columns(count)
        numbers = list(columns.unpack_from(data)[1:])
    except struct.error:
        raise DamageError from None
    texts = split(data, columns.size, numbers[: 2 * count])
    return Frame(texts[:count], texts[count:], numbers[2 * count : 3 * count], numbers[3 * count :])


def split(data: bytes, start: int, lengths: Sequence[int]) -> list[bytes]:
    """The strings of those lengths, which must fill the data from `start` on."""
    if start + sum(lengths) != len(data):
        raise DamageError
    stream = BytesIO(data)
    stream.seek(start)
    return list(map(stream.read, lengths))


class Container(NamedTuple):
    """The key that members were taken out of.

    In a backup of entries the record is named after that key, and `key` here is the member.
    """

    key: bytes
    type: bytes
    expires_at_ms: int = -1

    @property
    def payload_start(self) -> bytes:
        """A field's value or a score follows it. Each record repeats it, which compresses well."""
        head = _CONTAINER_HEAD.pack(
            MEMBER_MARK, _TYPES.index(self.type), self.expires_at_ms, len(self.key)
        )
        return head + self.key

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        _, type, expires_at_ms, length = _CONTAINER_HEAD.unpack_from(payload)
        return cls(
            payload[_CONTAINER_HEAD.size : _CONTAINER_HEAD.size + length],
            _TYPES[type],
            expires_at_ms,
        )


def member_value(payload: bytes) -> bytes:
    *_, length = _CONTAINER_HEAD.unpack_from(payload)
    return payload[_CONTAINER_HEAD.size + length :]


@dataclass(frozen=True)
class BigValue:
    type: str
    has_field_ttls: bool
    length: int  # in elements, or a string's bytes; -1 for a hash whose fields could expire
    memory_bytes: int  # about what it will take on a server
    pieces: tuple[int, ...]  # their offsets in the file, in order

    def encode(self) -> bytes:
        """As the payload of its record."""
        type = list(WIDTHS).index(self.type)
        head = _BIG_HEAD.pack(BIG_MARK, type, self.has_field_ttls, self.length, self.memory_bytes)
        return head + struct.pack(f"<{len(self.pieces)}Q", *self.pieces)

    @classmethod
    def decode(cls, payload: bytes) -> "BigValue":
        try:
            _, type, has_field_ttls, length, memory_bytes = _BIG_HEAD.unpack_from(payload)
            pieces = tuple(
                offset for (offset,) in struct.iter_unpack("<Q", payload[_BIG_HEAD.size :])
            )
            return cls(list(WIDTHS)[type], has_field_ttls, length, memory_bytes, pieces)
        except (struct.error, IndexError):
            raise DamageError from None


def encode_piece(texts: list[bytes]) -> bytes:
    return struct.pack(f"<{1 + len(texts)}I", len(texts), *map(len, texts)) + b"".join(texts)


def decode_piece(data: bytes) -> list[bytes]:
    try:
        (count,) = _COUNT.unpack_from(data)
        lengths = struct.unpack_from(f"<{count}I", data, _COUNT.size)
    except struct.error:
        raise DamageError from None
    return split(data, _COUNT.size * (1 + count), lengths)
