"""DUMP payloads: how much one holds once decompressed, and making one of a string."""

import re
from functools import cache

_MOST_GAIN = 88  # three bytes can stand for 264
_LENGTH = rb"([\x00-\x3f]|[\x40-\x7f].|\x80.{4}|\x81.{8})"  # as in rdb.c, rdbSaveLen
_COMPRESSED = re.compile(rb"\xc3(?=%s%s)" % (_LENGTH, _LENGTH), re.DOTALL)
_TABLE = re.compile(rb"[\x02-\x05]%s" % _LENGTH, re.DOTALL)  # a set, sorted set or hash

_POLYNOMIAL = 0x95AC9329AC4BC9B5  # Redis's CRC-64 (Jones), with its bits reversed
_RDB_VERSION = 9  # that of Redis 6.2, which every later server reads


def table_elements(payload: bytes) -> int:
    """How many elements the server will put into a hash table. 0 for other kinds of value."""
    found = _TABLE.match(payload)
    return _length(found[1]) if found else 0


def uncompressed_bytes(payload: bytes) -> int:
    """Never too few. Data that only looks like such a string adds to it, which is harmless."""
    size = len(payload)
    if b"\xc3" not in payload:
        return size
    for found in _COMPRESSED.finditer(payload):
        packed, whole = _length(found[1]), _length(found[2])
        if packed < whole <= packed * _MOST_GAIN and found.end(2) + packed <= len(payload):
            size += whole - packed
    return min(size, len(payload) * _MOST_GAIN)


def _length(encoded: bytes) -> int:
    return int.from_bytes(encoded[1:]) if len(encoded) > 2 else int.from_bytes(encoded) & 0x3FFF


def dump_of(value: bytes) -> bytes:
    # The type, and the mark of a 32-bit length.
    data = b"\x00\x80" + len(value).to_bytes(4) + value + _RDB_VERSION.to_bytes(2, "little")
    table, crc = _table(), 0
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return data + crc.to_bytes(8, "little")


@cache
def _table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (_POLYNOMIAL if crc & 1 else 0) for crc in table]
    return table
