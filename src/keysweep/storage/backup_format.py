"""The bytes of a backup file. docs/design.md describes them; a change here needs a new VERSION."""

import struct
import zlib
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

MAGIC = b"keysweep backup\n"
VERSION = 2
MAX_FRAME_BYTES = 1 << 30
BODY_START = b"\x78\x01"  # of every zlib stream at level 1

Kind = Literal["values", "ttls"]
_KINDS: tuple[Kind, ...] = ("values", "ttls")

_HEADER = struct.Struct("<16sHHI24s128sQQ")  # magic and version, then as in Header
_FRAME = struct.Struct("<II")  # the body's length and CRC-32
_CRC = struct.Struct("<I")
HEADER_BYTES = _HEADER.size + _CRC.size
FRAME_HEAD_BYTES = _FRAME.size + _CRC.size


class DamageError(Exception):
    pass


class NewerFormatError(Exception):
    pass


class Record(NamedTuple):
    key: bytes
    # DUMP's output; or, for TTLs, the new expiry time in decimal. Empty for a tombstone: the
    # change that the record with the same id was saved for did not happen.
    payload: bytes
    expires_at_ms: int  # as it was; -1 is none
    record_id: int


_ENTRY_MARK = b"\xff"  # no DUMP starts with it: to RDB it means the end of the file


def entry_payload(index: bytes, score: bytes) -> bytes:
    """For a record that says that its key was a member of that index. A set's has no score."""
    return b"%b%b %b" % (_ENTRY_MARK, score, index)


def is_entry(record: Record) -> bool:
    return record.payload.startswith(_ENTRY_MARK)


def read_entry(payload: bytes) -> tuple[bytes, bytes]:
    """The index and the score."""
    score, _, index = payload.removeprefix(_ENTRY_MARK).partition(b" ")
    return index, score


Fields = tuple[bytes, bytes, int, int]  # a Record's; plain tuples are much quicker to make


@dataclass(frozen=True)
class Header:
    kind: Kind
    db: int
    run_id: str
    server: str
    created_s: int  # Unix time
    durable_bytes: int = HEADER_BYTES  # damage past this is only a write that was cut short

    def encode(self) -> bytes:
        texts = self.run_id.encode(), self.server.encode()
        kind = _KINDS.index(self.kind)
        numbers = self.created_s, self.durable_bytes
        return _with_crc(_HEADER.pack(MAGIC, VERSION, kind, self.db, *texts, *numbers), 0)

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        if len(data) < HEADER_BYTES or not data.startswith(MAGIC):
            raise DamageError("it is not a keysweep backup")
        _, version, kind, db, run_id, server, *numbers = _HEADER.unpack_from(data)
        if version > VERSION:
            raise NewerFormatError
        if data != _with_crc(data[: _HEADER.size], 0) or kind >= len(_KINDS):
            raise DamageError("its header is damaged")
        return cls(_KINDS[kind], db, _text(run_id), _text(server), *numbers)


def _text(padded: bytes) -> str:
    return "".join(filter(str.isprintable, padded.decode("ascii", "ignore")))


def _with_crc(data: bytes, offset: int) -> bytes:
    """The checksum starts from the offset, so bytes that were moved do not pass."""
    return data + _CRC.pack(zlib.crc32(data, offset & 0xFFFFFFFF))


def encode_frame(records: list[Fields], offset: int) -> bytes:
    keys, payloads, expiry_times, record_ids = zip(*records, strict=True)
    numbers = (len(records), *map(len, keys), *map(len, payloads), *expiry_times, *record_ids)
    columns = [_columns(len(records)).pack(*numbers), *keys, *payloads]
    body = zlib.compress(b"".join(columns), 1)
    return _with_crc(_FRAME.pack(len(body), zlib.crc32(body)), offset) + body


def _columns(count: int) -> struct.Struct:
    return struct.Struct(f"<I{2 * count}I{count}q{count}Q")


def decode_frame_head(data: bytes, offset: int) -> tuple[int, int]:
    """The length and checksum of the body that follows."""
    if len(data) < FRAME_HEAD_BYTES or data != _with_crc(data[: _FRAME.size], offset):
        raise DamageError
    length, checksum = _FRAME.unpack_from(data)
    if length > MAX_FRAME_BYTES:
        raise DamageError
    return length, checksum


def decode_frame(body: bytes, checksum: int) -> list[Record]:
    if zlib.crc32(body) != checksum:
        raise DamageError
    try:
        data = zlib.decompressobj().decompress(body, MAX_FRAME_BYTES)
        (count,) = _CRC.unpack_from(data)
        columns = _columns(count)
        numbers = columns.unpack_from(data)[1:]
    except (zlib.error, struct.error):
        raise DamageError from None
    edges = list(accumulate(numbers[: 2 * count], initial=columns.size))
    if edges[-1] != len(data):
        raise DamageError
    texts = [data[start:end] for start, end in pairwise(edges)]
    expiry_times, record_ids = numbers[2 * count : 3 * count], numbers[3 * count :]
    return list(map(Record, texts[:count], texts[count:], expiry_times, record_ids))
