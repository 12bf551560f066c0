"""Restoring a value that was saved in pieces, so that no client sees a part of it.

It is built under a temporary key in the same slot, which expires unless pieces keep coming. One
script then checks it and renames it.
"""

import re
import secrets
from binascii import crc_hqx
from bisect import bisect_right
from dataclasses import KW_ONLY, dataclass, field
from itertools import accumulate, chain, count
from typing import Literal

from keysweep.actions import Held, InPieces, Outcome, held
from keysweep.actions.restoring import (
    COPIED,
    DENIED,
    ELEMENT_BYTES,
    EXPIRED,
    NO_FIELD_TTLS,
    NOT_COMPARED,
    exists_again,
    name_taken,
)
from keysweep.actions.saving_pieces import BYTES_PER_UNIT, LEAST_UNITS, MAX_PIECE_BYTES, PIECE_SHARE
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.scripts import script
from keysweep.keys.slots import SLOT_COUNT, hash_tag, slot_of
from keysweep.storage.backup_format import WIDTHS, BigValue, decode_piece
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.key_sets import SeenKeys

TEMPORARY_TTL_MS = 60_000
MAX_TRIES = 3
KEPT_VANISHING = f"their temporary keys expired or were evicted {MAX_TRIES} times"
COMMAND_DENIED = (
    "saved in pieces, and the ACL denies a command that restores them; allow +eval +time +exists "
    "+unlink +rename +pexpire +pexpireat +persist and the commands of their type"
)
KEY_DENIED = "denied by the ACL, which must also allow their temporary keys, KEY:keysweep-tmp:*"
_PLACEHOLDER_BYTES = 40  # in hex, too long for a listpack, which would turn a score of -0 into 0
_FIELD_TTL_UNITS = 3
_STRING_HEADER_BYTES = 32
_TABLE_BYTES = 20  # for each element, of the table that replaces a full one
_FULL_TABLES = (1, 7)  # times a power of two: Redis's, and Valkey's with its buckets of seven

# By key, the temporary keys that may exist. All shards of a run share it, since a temporary key
# moves with its slot or survives a failover, and the shard that begins again must remove it.
Temporaries = dict[bytes, list[bytes]]


def temporary_key(key: bytes) -> bytes:
    """In the key's slot. It starts with the key, so that an ACL's `~prefix*` covers it."""
    start = b"%b:keysweep-tmp:%b:" % (key, secrets.token_hex(8).encode())
    if hash_tag(key):
        return start
    # A hash tag of our own would not count after an odd brace in the key. So numbers are tried.
    crc, slot = crc_hqx(start, 0), slot_of(key)
    return start + b"%d" % next(n for n in count() if crc_hqx(b"%d" % n, crc) % SLOT_COUNT == slot)


@dataclass
class _Restoring:
    key: Held
    value: BigValue
    temporary: bytes
    placeholder: bytes
    step: Literal["begin", "write", "publish"] = "begin"
    compares: bool = False  # the key exists, so the steps after the first only read
    fields: int = 0  # that it has compared, each once
    pieces_read: int = 0
    # Of the piece in hand: its strings, and the units up to each of its elements.
    texts: list[bytes] = field(default_factory=list)
    units: list[int] = field(default_factory=lambda: [0])
    start: int = 0  # the elements of the next batch
    end: int = 0
    written_bytes: int = 0  # before the next batch
    written_elements: int = 0
    writes_out: int = 0  # batches on their way

    @property
    def has_more(self) -> bool:
        return self.end < len(self.units) - 1 or self.pieces_read < len(self.value.pieces)

    @property
    def batch(self) -> list[bytes]:
        width = WIDTHS[self.value.type]
        return self.texts[self.start * width : self.end * width]


@dataclass(eq=False)
class RestoreInPieces(InPieces):
    file: BackupFile
    temporaries: Temporaries
    _: KW_ONLY
    replace: bool
    compared: SeenKeys | None  # to make copies: a key that exists must hold the saved value
    _restoring: _Restoring | None = field(default=None, init=False)

    writes = True

    @property
    def kind(self) -> str:
        restoring = self._restoring
        if restoring and restoring.step == "write":
            return f"{'compare' if restoring.compares else 'restore'} {restoring.value.type}"
        return f"restore {restoring.step if restoring else 'begin'}"

    @property
    def can_plan_ahead(self) -> bool:
        return bool(
            self._restoring and self._restoring.step == "write" and self._restoring.has_more
        )

    @property
    def progress(self) -> str | None:
        if not (restoring := self._restoring) or restoring.step != "write":
            return None
        done = max(0, restoring.pieces_read - 1) / len(restoring.value.pieces)
        return f"restoring a big {restoring.value.type}: {done:.0%}"

    def plan(self, key: bytes, units: int) -> int:
        if not (self._restoring and self._restoring.key is key):
            value = BigValue.decode(held(key).payload)
            placeholder = secrets.token_hex(_PLACEHOLDER_BYTES).encode()
            self._restoring = _Restoring(held(key), value, temporary_key(key), placeholder)
            self.temporaries.setdefault(bytes(key), []).append(self._restoring.temporary)
        restoring = self._restoring
        if restoring.step != "write":
            return 1
        self._advance(restoring)
        units = max(int(units * PIECE_SHARE), LEAST_UNITS)
        if restoring.value.type == "string":
            units = min(units, MAX_PIECE_BYTES // BYTES_PER_UNIT)
        before = restoring.units[restoring.start]
        end = max(restoring.start + 1, bisect_right(restoring.units, before + units) - 1)
        restoring.end = min(end, len(restoring.units) - 1)  # a piece can be empty
        restoring.writes_out += 1
        return max(1, restoring.units[restoring.end] - before)

    def commands(self, keys: list[bytes]) -> list[Command]:
        restoring = self._restoring
        assert restoring
        key, value = restoring.key, restoring.value
        is_begin = restoring.step == "begin"
        declared = (key, restoring.temporary, *(self.temporaries.get(key, ()) if is_begin else ()))
        start = (len(declared), *declared, value.type.encode(), TEMPORARY_TTL_MS)
        if restoring.compares and self.compared:
            compared = _compared(restoring, self.compared)
            return [(b"EVAL", script("big_compare"), *start, key.expires_at_ms, *compared)]
        if restoring.step == "write":
            return [(b"EVAL", script("big_write"), *start, *_arguments(restoring))]
        if is_begin:
            source = script("big_begin")
            last = (value.length, int(value.has_field_ttls))
        else:
            source = script("big_publish")
            last = (value.length, key.expires_at_ms)
        return [(b"EVAL", source, *start, restoring.placeholder, int(self.replace), *last)]

    def growth_bytes(self, keys: list[bytes]) -> int:
        assert self._restoring
        return 0 if self._restoring.compares else _growth_bytes(self._restoring)

    def expects(self, error: ErrorReply) -> bool:
        return self._refusal(error) is not None

    def _refusal(self, error: ErrorReply) -> str | None:
        if error.denies_key:
            return KEY_DENIED
        if DENIED.search(str(error)):
            return COMMAND_DENIED
        has_field_ttls = self._restoring and self._restoring.value.has_field_ttls
        is_unknown = re.search(r"Unknown (\w+ )?command called", str(error))
        return NO_FIELD_TTLS if has_field_ttls and is_unknown else None

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if not keys:
            return Outcome()
        restoring, (reply,) = self._restoring, replies
        assert restoring
        if reply == b"s" and self.compared and restoring.step == "begin":
            restoring.compares, reply = True, b"c"
        if reply == b"c" and restoring.step != "publish":
            if restoring.step == "write":
                restoring.writes_out -= 1
            restoring.step = "write" if restoring.writes_out or restoring.has_more else "publish"
            return Outcome(in_pieces=keys)
        why = self._refusal(reply) if isinstance(reply, ErrorReply) else None
        self._restoring = None
        if reply in (b"c", b"s", b"l") or restoring.compares:
            self.temporaries.pop(restoring.key, None)
        if reply == b"c":
            return Outcome(skipped={COPIED: 1}) if restoring.compares else Outcome(changed=1)
        if restoring.compares or (reply == b"s" and self.compared):
            return Outcome(failed={NOT_COMPARED if why else name_taken(): 1})
        if reply in (b"s", b"l"):
            return Outcome(skipped={exists_again() if reply == b"s" else EXPIRED: 1})
        restoring.key.tries += 1
        if why or restoring.key.tries >= MAX_TRIES:
            return Outcome(failed={why or KEPT_VANISHING: 1})
        return Outcome(again=keys)

    def _advance(self, restoring: _Restoring) -> None:
        """Past the last batch that was planned."""
        value = restoring.value
        restoring.written_bytes += sum(map(len, restoring.batch))
        restoring.written_elements += restoring.end - restoring.start
        restoring.start = restoring.end
        if restoring.start == len(restoring.units) - 1:
            texts = self.file.piece(value.pieces[restoring.pieces_read])
            if value.type == "string":  # which can be cut anywhere
                whole, size = b"".join(texts), BYTES_PER_UNIT
                texts = [whole[at : at + size] for at in range(0, len(whole), size)]
            restoring.texts, restoring.units = texts, _units(value.type, texts)
            restoring.start = restoring.end = 0
            restoring.pieces_read += 1

    def clean_up(self) -> list[Command]:
        """A key that expires is freed on the main thread, so that is only the last resort."""
        return [(b"UNLINK", self._restoring.temporary)] if self._restoring else []

    def release(self, keys: list[bytes]) -> None:
        if self._restoring and any(key is self._restoring.key for key in keys):
            self._restoring = None


def _growth_bytes(restoring: _Restoring) -> int:
    """What the next step allocates at once. The server's memory is read between steps."""
    value, step = restoring.value, restoring.step
    if value.type == "string":
        return _allocated(value.length + _STRING_HEADER_BYTES) if step == "begin" else 0
    if step != "write":  # a value that cannot fit is not begun
        return value.memory_bytes if step == "begin" else 0
    before, count = restoring.written_elements, restoring.end - restoring.start
    after = before + count + 1  # with the placeholder
    is_outgrown = value.type not in ("list", "stream") and any(
        (before // full).bit_length() < (after // full).bit_length() for full in _FULL_TABLES
    )
    table_bytes = after * _TABLE_BYTES if is_outgrown else 0
    return _allocated(sum(map(len, restoring.batch))) + count * ELEMENT_BYTES + table_bytes


def _allocated(size: int) -> int:
    """jemalloc rounds up to one of four sizes for each doubling: 17 MB take 21 MB."""
    step = 1 << max(0, size.bit_length() - 3)
    return -(-size // step) * step


def _units(type: str, texts: list[bytes]) -> list[int]:
    if type == "string":
        return list(range(len(texts) + 1))
    if type == "hash":
        units = [
            1 + (len(name) + len(value)) // BYTES_PER_UNIT + (_FIELD_TTL_UNITS if time else 0)
            for name, value, time in zip(texts[::3], texts[1::3], texts[2::3], strict=False)
        ]
    else:
        units = [1 + len(text) // BYTES_PER_UNIT for text in texts[:: WIDTHS[type]]]
    return list(accumulate(units, initial=0))


def _compared(restoring: _Restoring, seen: SeenKeys) -> list[bytes | int]:
    """As lua/big_compare.lua takes them."""
    value, batch = restoring.value, restoring.batch
    if restoring.step == "publish":
        return [restoring.fields if value.length < 0 else value.length, 0]
    if value.type == "string":
        return [value.length, restoring.written_bytes, b"".join(batch)]
    if value.length < 0:  # a hash, whose pieces may repeat a field
        seen.expect_repeats()
        restoring.fields += len(seen.fresh([restoring.temporary + name for name in batch[::3]]))
    return [value.length, restoring.written_elements, *batch]


def _arguments(restoring: _Restoring) -> list[bytes | int]:
    """As lua/big_write.lua takes them."""
    texts, type = restoring.batch, restoring.value.type
    if type == "string":
        return [restoring.written_bytes, b"".join(texts)]
    if type == "stream":
        return [word for step in map(decode_piece, texts) for word in (b"%d" % len(step), *step)]
    expiring: list[tuple[bytes, bytes]] = []
    if type == "zset":  # ZADD takes the score first
        texts[::2], texts[1::2] = texts[1::2], texts[::2]
    elif type == "hash":
        expiring = [pair for pair in zip(texts[::3], texts[2::3], strict=True) if pair[1]]
        del texts[2::3]
    return [len(texts), *texts, *chain.from_iterable(expiring)]
