"""A big value in a backup: its pieces, and the record that lists them once all are written.

A piece is a list of byte strings. For a string they are parts of it, for a set or list its
elements, for a sorted set each member and its score, and for a hash each field, its value and its
expiry time in decimal, which is empty if it has none.
"""

import struct
from dataclasses import dataclass

from keysweep.storage.backup_format import BIG_MARK, DamageError, split

# How many of a piece's strings make one element. The order of the types is part of the format.
WIDTHS = {"string": 1, "list": 1, "set": 1, "zset": 2, "hash": 3}
_HEAD = struct.Struct("<cB?qQ")
_COUNT = struct.Struct("<I")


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
        head = _HEAD.pack(BIG_MARK, type, self.has_field_ttls, self.length, self.memory_bytes)
        return head + struct.pack(f"<{len(self.pieces)}Q", *self.pieces)

    @classmethod
    def decode(cls, payload: bytes) -> "BigValue":
        try:
            _, type, has_field_ttls, length, memory_bytes = _HEAD.unpack_from(payload)
            pieces = tuple(offset for (offset,) in struct.iter_unpack("<Q", payload[_HEAD.size :]))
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
