"""What an RDB file says about itself in its first and last bytes. A real server reads the rest."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from keysweep.errors import RefusedError
from keysweep.text import show_path

_MAGIC = re.compile(rb"REDIS\d{4}|VALKEY\d{3}")
# The end mark and the checksum. `redis-cli --rdb -` leaves the 40 characters that end a transfer.
_END = re.compile(rb"\xff.{8}(?:[0-9a-f]{40})?\Z", re.DOTALL)
# After the sizes of db 0, a cluster node writes those of a slot, from Redis 7.4 and Valkey 8.
_SLOT = rb"(?s)\xfe\0\xfb(?:[\0-\x3f]|[\x40-\x7f].|\x80....){2}(?:\xf4|\xfa\x09slot-info)"
_EDGE_BYTES = 512
_NOT_RDB = {
    rb"\x1f\x8b|\(\xb5/\xfd|\xfd7zXZ|BZh|PK\x03\x04|\x04\"M\x18|.{257}ustar": (
        "it is compressed or an archive; unpack it first"
    ),
    rb"\*\d+\r\n|file \S+ seq ": (
        "it is part of an AOF; give the .base.rdb file beside it, or take an RDB file with "
        "`redis-cli --rdb dump.rdb`"
    ),
    rb"": "it is not an RDB file; take one with `redis-cli --rdb dump.rdb`",
}


@dataclass(frozen=True)
class RdbFile:
    path: Path
    product: str  # Redis or Valkey
    version: str  # of the server that saved it
    saved_at_s: int
    memory_bytes: int  # that server's, at the time
    size: int  # of the file
    is_shard: bool  # an older server does not say

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stat = path.stat()
            if not path.is_file():
                raise _refusal(path, "it is a folder or a pipe; name the RDB file itself")
            with path.open("rb") as file:
                head = file.read(_EDGE_BYTES)
                file.seek(max(0, stat.st_size - _EDGE_BYTES))
                tail = file.read()
        except OSError as error:
            raise _refusal(path, f"{error.strerror}; check the path") from None
        if not _MAGIC.match(head):
            kinds = (why for start, why in _NOT_RDB.items() if re.match(start, head, re.DOTALL))
            raise _refusal(path, next(kinds))
        if not _END.search(tail):
            raise _refusal(
                path,
                "it does not end as an RDB file does, so it is cut short, still being written, or "
                "an AOF; copy it again, or take a new one with `redis-cli --rdb dump.rdb`",
            )
        saver = re.search(rb"\xfa.(redis|valkey)-ver.([0-9.]+)", head, re.DOTALL)
        product, version = saver.groups() if saver else (b"redis", b"of an unknown version")
        saved_at_s = _number(head, b"ctime") or int(stat.st_mtime)
        memory_bytes = _number(head, b"used-mem") or stat.st_size
        name, is_shard = product.decode().title(), bool(re.search(_SLOT, head))
        return cls(path, name, version.decode(), saved_at_s, memory_bytes, stat.st_size, is_shard)

    def __str__(self) -> str:
        return show_path(self.path)

    def refusal(self, why: str) -> RefusedError:
        return _refusal(self.path, why)


def _refusal(path: Path, why: str) -> RefusedError:
    return RefusedError(f"cannot load {show_path(path)}: {why}")


def _number(head: bytes, name: bytes) -> int | None:
    """A field of the header. A number that does not fit in 32 bits is written as text."""
    found = re.search(rb"\xfa.%b(?:\xc2(....)|.(\d{10,19}))" % name, head, re.DOTALL)
    return found and (int.from_bytes(found[1], "little") if found[1] else int(found[2]))
