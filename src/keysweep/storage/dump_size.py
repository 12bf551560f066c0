"""How much a DUMP payload holds: its elements, and its bytes once its strings are decompressed.

A server compresses each string in a value with LZF, which can shrink it 88 times. In the payload,
such a string is the byte 0xC3, its compressed length, its real length, and then its data.
"""

import re

_MOST_GAIN = 88  # three bytes can stand for 264
_LENGTH = rb"([\x00-\x3f]|[\x40-\x7f].|\x80.{4}|\x81.{8})"  # as in rdb.c, rdbSaveLen
_COMPRESSED = re.compile(rb"\xc3(?=%s%s)" % (_LENGTH, _LENGTH), re.DOTALL)
_TABLE = re.compile(rb"[\x02-\x05]%s" % _LENGTH, re.DOTALL)  # a set, sorted set or hash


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
