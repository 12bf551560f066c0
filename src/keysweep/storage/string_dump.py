"""A string as DUMP would give it, for a user who may run RESTORE and not SET."""

from functools import cache

_POLYNOMIAL = 0x95AC9329AC4BC9B5  # Redis's CRC-64 (Jones), with its bits reversed
_RDB_VERSION = 9  # that of Redis 6.2, which every later server reads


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
