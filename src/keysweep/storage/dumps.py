"""DUMP payloads: how much one holds, making one of a string, and rewriting one for another server.

The layouts are those of rdb.c, listpack.c and lzf_d.c.
"""

import re
from collections.abc import Iterator
from io import BytesIO

import anycrc

_MOST_GAIN = 88  # three bytes can stand for 264
_LENGTH = rb"([\x00-\x3f]|[\x40-\x7f].|\x80.{4}|\x81.{8})"  # as in rdb.c, rdbSaveLen
_COMPRESSED = re.compile(rb"\xc3(?=%s%s)" % (_LENGTH, _LENGTH), re.DOTALL)
_TABLE = re.compile(rb"[\x02-\x05]%s" % _LENGTH, re.DOTALL)  # a set, sorted set or hash

_CRC = anycrc.Model("CRC64-REDIS")
_FOOTER_BYTES = 10  # the version and the CRC
# RDB versions. Both products read Redis 7.2's, and have numbered any newer type in their own way.
_REDIS_6_2, _REDIS_7_2, _REDIS_7_4, _REDIS_8_8, _VALKEY_9 = 9, 11, 12, 14, 80
_LAST_SHARED_TYPE = 21
_HASH, _VALKEY_TTL_HASH, _REDIS_TTL_HASH, _REDIS_TTL_LISTPACK = 4, 22, 24, 25
_TTL_HASHES = {(_VALKEY_TTL_HASH, True), (_REDIS_TTL_HASH, False), (_REDIS_TTL_LISTPACK, False)}
_Field = tuple[bytes, bytes, int]  # with its value and its expiry time, which is 0 for none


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
    return _with_footer(b"\x00" + _string(value), _REDIS_6_2)


def _with_footer(body: bytes, version: int) -> bytes:
    data = body + version.to_bytes(2, "little")
    return data + int(_CRC.calc(data)).to_bytes(8, "little")


def _number(number: int) -> bytes:
    return b"\x80" + number.to_bytes(4) if number < 1 << 32 else b"\x81" + number.to_bytes(8)


def _string(text: bytes) -> bytes:
    return _number(len(text)) + text


def _version(payload: bytes) -> int:
    return int.from_bytes(payload[-_FOOTER_BYTES:-8], "little")


def stand_in_for(payload: bytes) -> bytes | None:
    """A server that reads this can read what `rewritten` makes. None for an unknown version."""
    is_known = _REDIS_7_2 <= _version(payload) <= _REDIS_8_8 or _version(payload) == _VALKEY_9
    return _with_footer(b"\x00\x00", _REDIS_7_2) if is_known else None


def is_ttl_hash(payload: bytes) -> bool:
    return (payload[0], _version(payload) == _VALKEY_9) in _TTL_HASHES


def rewritten(payload: bytes, *, for_valkey: bool) -> bytes | None:
    """In the oldest version that can hold it. None if only its own product has that type."""
    if payload[0] <= _LAST_SHARED_TYPE:
        return _with_footer(payload[:-_FOOTER_BYTES], _REDIS_7_2)
    if not is_ttl_hash(payload):
        return None
    fields = [(_string(name) + _string(value), at) for name, value, at in _Reader(payload).fields()]
    head, first = _number(len(fields)), min((at for _, at in fields if at), default=0)
    if not first:
        type, version, parts = _HASH, _REDIS_7_2, [pair for pair, _ in fields]
    elif for_valkey:
        type, version = _VALKEY_TTL_HASH, _VALKEY_9
        parts = [pair + (at or -1).to_bytes(8, "little", signed=True) for pair, at in fields]
    else:
        type, version, head = _REDIS_TTL_HASH, _REDIS_7_4, first.to_bytes(8, "little") + head
        parts = [_number(at and at - first + 1) + pair for pair, at in fields]
    return _with_footer(b"".join([bytes([type]), head, *parts]), version)


def is_same_value(one: bytes, other: bytes) -> bool:
    """A restored value may be dumped in another order, encoding or version. In doubt, False."""
    if is_ttl_hash(one) and is_ttl_hash(other):
        return set(_Reader(one).fields()) == set(_Reader(other).fields())
    is_alike = one[:-_FOOTER_BYTES] == other[:-_FOOTER_BYTES]
    return is_alike or _Reader(one).value() == _Reader(other).value()


class _Reader(BytesIO):
    def value(self) -> object:
        """For a comparison. A type or encoding that is not read here equals nothing."""
        if (type := self._int(1)) == 0:
            return self._string()
        if type in (2, _HASH):  # hash tables
            items = [self._string() for _ in range(self._number() * (1 + (type == _HASH)))]
        elif type in (16, 20):  # listpacks
            items = [*_Reader(self._string())._listpack()]
        elif type == 11:  # an intset
            data = _Reader(self._string())
            size, count = data._int(4), data._int(4)
            items = [b"%d" % data._int(size) for _ in range(count)]
        else:
            return object()
        is_hash = type in (_HASH, 16)
        return dict(zip(items[::2], items[1::2], strict=True)) if is_hash else set(items)

    def fields(self) -> list[_Field]:
        """Of a hash with field TTLs."""
        if (type := self._int(1)) == _VALKEY_TTL_HASH:
            count = self._number()
            return [(self._string(), self._string(), max(0, self._int(8))) for _ in range(count)]
        first = self._int(8)
        if type == _REDIS_TTL_LISTPACK:
            items = _Reader(self._string())._listpack()
            return list(zip(items, items, map(int, items), strict=True))
        rows = [(self._number(), self._string(), self._string()) for _ in range(self._number())]
        return [(name, value, ttl and first + ttl - 1) for ttl, name, value in rows]

    def _int(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little", signed=True)

    def _number(self, head: bytes = b"") -> int:
        head = head or self.read(1)
        return _length(head + self.read({0x80: 4, 0x81: 8}.get(head[0], head[0] >> 6)))

    def _string(self) -> bytes:
        head = self.read(1)
        if head[0] < 0xC0:
            return self.read(self._number(head))
        if head[0] < 0xC3:
            return b"%d" % self._int(1 << (head[0] - 0xC0))
        packed, _ = self._number(), self._number()
        return _Reader(self.read(packed))._decompressed()

    def _decompressed(self) -> bytes:
        out = bytearray()
        while head := self.read(1):
            length, low = divmod(head[0], 32)
            if not length:
                out += self.read(low + 1)
                continue
            length += 2 + (self.read(1)[0] if length == 7 else 0)
            earlier = out[-(low << 8 | self.read(1)[0]) - 1 :][:length]
            out += (earlier * -(-length // len(earlier)))[:length]  # a copy can overlap itself
        return bytes(out)

    def _listpack(self) -> Iterator[bytes]:
        start = self.seek(6)
        while (head := self.read(1)[0]) != 0xFF:
            if head < 0x80:
                yield b"%d" % head
            elif head < 0xC0:
                yield self.read(head & 0x3F)
            elif head < 0xE0:
                yield b"%d" % ((((head & 0x1F) << 8 | self.read(1)[0]) ^ 0x1000) - 0x1000)
            elif head <= 0xF0:
                yield self.read(
                    self._int(4) if head == 0xF0 else (head & 15) << 8 | self.read(1)[0]
                )
            else:
                yield b"%d" % self._int((2, 3, 4, 8)[head - 0xF1])
            size, said = self.tell() - start, 0
            while said < size:  # each item ends with its size, in bytes of seven bits
                said = said << 7 | self.read(1)[0] & 0x7F
            start = self.tell()
