"""Saving a value that is too big to dump in pieces, and deleting it if it has not changed.

1. WATCH the key, and read its type, length and expiry time.
2. Read a piece in each batch, many at a time, and append them to the backup in their order.
3. Append the record that lists them, and sync. Without that record they count for nothing.
4. MULTI, check the filters again, UNLINK, EXEC. The server aborts this if the key has changed.

If the key is to stay, nothing is left to fall back on after a crash. So the check comes before the
record, with an empty transaction.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from keysweep.actions import Held, InPieces, Outcome, held
from keysweep.actions.saving import SizeLimit, cancel_saved
from keysweep.actions.stream_steps import MOST_FIELDS, StreamSteps, id_text
from keysweep.client.cursors import Cursors, Layout, ManyCursors, Offsets, OneCursor
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.scripts import script
from keysweep.errors import FailedError
from keysweep.keys.conditions import LEFT_INDEX, Conditions
from keysweep.spec import options as opt
from keysweep.storage.backup_format import WIDTHS, BigValue
from keysweep.storage.backup_writer import BackupWriter

BYTES_PER_UNIT = 512  # cost about as much as one more element
MAX_PIECE_BYTES = 128 << 10  # a longer buffer may be fresh memory, which is slow to touch
# Of a batch's size. Lua's garbage collector and fresh memory make the cost of pieces uneven.
PIECE_SHARE = 0.6
MAX_READINGS = 3
KEPT_CHANGING = f"changed during each of {MAX_READINGS} tries to back up a big value"
TOO_MANY_FIELDS = f"big streams with an entry of over {MOST_FIELDS:,} fields"
LEAST_UNITS = 64  # starting a script, or finding a place deep in a list, costs any piece the same
_MOST_AT_A_TIME = 16  # elements, whose size is not known until they have been read
_STORED_PIECE_BYTES = 256 << 10
_ELEMENT_BYTES = 64  # of memory, besides its text
_CONSUMER_BYTES = 400  # take as long to dump as XINFO takes for a consumer
_IDLE_CHECK_LASTS_S = 1.0


@dataclass
class _Saving:
    key: Held
    # To recheck: it has waited for so long that --idle-over must ask the replicas again.
    step: Literal["recheck", "describe", "read", "check", "unlink"]
    type: str = ""
    length: int = 0
    size: int = 0
    stream: StreamSteps | None = None
    state: bytes = b""  # of a stream's groups
    layout: Layout | None = None
    pages: OneCursor = field(default_factory=OneCursor)
    next_pieces: list[tuple[int, int]] = field(default_factory=list)  # cursors, with their units
    total_units: int = 1
    reads_out: int = 0  # batches on their way
    element_units: int = 1  # the mean, in the last piece
    elements: int = 0
    text_bytes: int = 0
    has_field_ttls: bool = False
    unwritten: list[bytes] = field(default_factory=list)
    unwritten_bytes: int = 0
    pieces: list[int] = field(default_factory=list)


class SaveInPieces(InPieces):
    needs_primary = True
    may_block = True

    def __init__(
        self,
        conditions: Conditions,
        limit: SizeLimit,
        backup: BackupWriter,
        cursors: Cursors,
        is_listed: Callable[[bytes], bool] = lambda key: True,
        *,
        unlinks: bool = True,
    ) -> None:
        """`cursors` are those of the server's hashes and sets. `is_listed` asks an index that no
        script can reach.
        """
        self.writes = unlinks
        self._is_listed = is_listed
        self._cursors = cursors
        self._conditions = conditions
        self._limit = limit
        self._backup = backup
        self._saving: _Saving | None = None

    @property
    def kind(self) -> str:
        saving = self._saving
        return f"save {saving.step} {saving.type}" if saving else "save describe "

    @property
    def can_plan_ahead(self) -> bool:
        return bool(self._saving and self._saving.step == "read" and self._saving.pages.can_ask)

    @property
    def progress(self) -> str | None:
        if not ((saving := self._saving) and saving.step == "read"):
            return None
        done = min(1.0, saving.elements / max(1, saving.length))
        if saving.layout:
            done = saving.layout.fraction(saving.pages.cursor)
        return f"backing up a big {saving.type}: {done:.0%}"

    def plan(self, key: bytes, units: int) -> int:
        if not (self._saving and self._saving.key is key):
            is_old = time.monotonic() > held(key).checked_at + _IDLE_CHECK_LASTS_S
            is_stale = is_old and self._conditions.idle_over is not None
            self._saving = _Saving(held(key), "recheck" if is_stale else "describe")
        saving = self._saving
        if saving.step != "read":
            return 1
        units = max(min(int(units * PIECE_SHARE), saving.total_units), LEAST_UNITS)
        if saving.type == "string":
            units = min(units, MAX_PIECE_BYTES // BYTES_PER_UNIT)
        saving.next_pieces, saving.reads_out = saving.pages.ask(units), saving.reads_out + 1
        return units

    def commands(self, keys: list[bytes]) -> list[Command]:
        saving = self._saving
        assert saving
        checked = self._conditions.keys_and_filters([saving.key], saving.key.longest_search)
        key, value = saving.key, (saving.type.encode(), saving.length)
        if saving.step == "recheck":
            return []  # with a round trip for each, the first back would be stale again
        if saving.step == "describe":
            may_read = not self._limit.support.lacking_for_streams
            consumers = self._limit.largest // _CONSUMER_BYTES if may_read else -1
            describing = (b"EVAL", script("big_describe"), *checked, consumers)
            # The empty transaction ends any earlier WATCH, and shows that one is still allowed.
            return [(b"MULTI",), (b"EXEC",), (b"WATCH", *{key, *key.digests}), describing]
        if saving.step in ("check", "unlink"):
            rest = (key.expires_at_ms, int(self.writes), saving.state)
            last: Command = (b"EVAL", script("big_finish"), *checked, *value, *rest)
            # Over maxmemory, Redis 7.2 and older queue no command in a transaction.
            return (
                [(b"MULTI",), last, (b"EXEC",)] if self.writes else [last, (b"MULTI",), (b"EXEC",)]
            )
        start = (b"EVAL", script("big_read"), 1, key, *value)
        settings = (self._limit.longest_element, int(self._limit.support.has_field_ttls))
        commands: list[Command] = []
        for cursor, units in saving.next_pieces:
            at_a_time = min(max(1, units // saving.element_units), _MOST_AT_A_TIME)
            piece = (units * BYTES_PER_UNIT, BYTES_PER_UNIT, at_a_time, *settings)
            if saving.stream:
                commands.append((*start, id_text(cursor), *piece, *saving.stream.pending_groups))
            else:
                commands.append((*start, cursor, *piece))
        return commands

    def expects(self, error: ErrorReply) -> bool:
        return error.code in ("OOM", "EXECABORT")

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if not keys:
            return Outcome()
        saving = self._saving
        assert saving
        if saving.step == "recheck":
            outcome = Outcome(again=keys)
        elif saving.step == "unlink":
            outcome = self._after_unlink(saving, replies)
        elif errors := [reply for reply in replies if isinstance(reply, ErrorReply)]:
            outcome = transaction_refused(errors[0])
        elif saving.step == "describe":
            outcome = self._after_describe(saving, replies[-1])
        elif saving.step == "check":
            outcome = _outcome_of(saving.key, b"x" if replies[-1] is None else replies[0])
            if outcome.changed:
                self._record(saving)
        else:
            outcome = self._after_read(saving, replies)
        if outcome.again and saving.step in ("read", "check", "unlink"):
            saving.key.spoilt_readings += 1
        if not outcome.in_pieces:
            self._saving = None
        return outcome

    def _after_describe(self, saving: _Saving, reply: Reply) -> Outcome:
        key, limit = saving.key, self._limit
        if isinstance(reply, bytes):
            return _outcome_of(key, reply)
        if isinstance(reply, int):
            return Outcome(failed={limit.refusal(reply * _CONSUMER_BYTES): 1})
        type, size, key.expires_at_ms, saving.length, saving.state, info = reply
        saving.type, saving.size = type.decode("ascii", "replace"), size
        if why := limit.refusal_in_pieces(saving.type, size):
            return Outcome(failed={why: 1})
        stream = saving.stream = StreamSteps(info) if info else None
        if saving.length < 0 or (stream and stream.has_idempotent_ids):
            return Outcome(failed={limit.refusal(size): 1})
        count = saving.length + (stream.pending if stream else 0)
        mean_bytes = size // max(1, count)
        if saving.type != "string" and mean_bytes > 2 * limit.longest_element:  # allocators round
            return Outcome(failed={limit.element_refusal(mean_bytes): 1})
        if key.spoilt_readings >= MAX_READINGS:
            return Outcome(failed={KEPT_CHANGING: 1})
        if not (count or stream):  # it has become an empty string
            return Outcome(again=[key])
        saving.step, saving.element_units = "read", 1 + mean_bytes // BYTES_PER_UNIT
        saving.total_units = count * saving.element_units
        if stream:  # its ids cannot be guessed, so it keeps one cursor
            return Outcome(in_pieces=[key])
        if saving.type == "string":
            saving.total_units = saving.length // BYTES_PER_UNIT + 1
        is_scanned = saving.type in ("hash", "set")
        saving.layout = self._cursors if is_scanned else Offsets(saving.length)
        if self._cursors.may_be_guessed or not is_scanned:
            saving.pages = ManyCursors(saving.layout, total_count=saving.total_units)
        return Outcome(in_pieces=[key])

    def _after_read(self, saving: _Saving, replies: list[Reply]) -> Outcome:
        pages, saving.reads_out = saving.pages, saving.reads_out - 1
        for reply in replies:
            if isinstance(reply, bytes):
                return _outcome_of(saving.key, reply)
            if isinstance(reply, int):
                return Outcome(failed={self._limit.element_refusal(reply): 1})
            if not saving.stream:
                pages.add(int(reply[0]), reply[1])
            elif any(len(fields) > 2 * MOST_FIELDS for _, fields in reply[1]):
                return Outcome(failed={TOO_MANY_FIELDS: 1})
            else:
                pages.add(*saving.stream.of_page(pages.cursor, reply))
        while pages.has_page and not pages.is_done:
            before, texts = pages.cursor, pages.next_page()
            if texts and isinstance(saving.layout, Offsets):
                # Pieces overlap, and a string or list must have each part once.
                new = ((pages.cursor or saving.length) - before) * WIDTHS[saving.type]
                texts = [texts[0][-new:]] if saving.type == "string" else texts[-new:]
            self._keep(saving, texts)
        if pages.is_done and not saving.reads_out:
            return self._close(saving)
        return Outcome(in_pieces=[saving.key])

    def _keep(self, saving: _Saving, texts: list[bytes]) -> None:
        size, count = sum(map(len, texts)), len(texts) // WIDTHS[saving.type]
        saving.element_units = 1 + size // max(1, count) // BYTES_PER_UNIT
        saving.elements += count
        saving.text_bytes += size
        saving.has_field_ttls |= saving.type == "hash" and any(texts[2::3])
        saving.unwritten += texts
        saving.unwritten_bytes += size + count * _ELEMENT_BYTES
        if saving.pages.is_done or saving.unwritten_bytes >= _STORED_PIECE_BYTES:
            saving.pieces.append(self._backup.add_piece(saving.unwritten))
            saving.unwritten, saving.unwritten_bytes = [], 0

    def _close(self, saving: _Saving) -> Outcome:
        key, read = saving.key, saving.text_bytes if saving.type == "string" else saving.elements
        if read < self._sure_length(saving):
            return Outcome(again=[key])
        saving.step = "unlink" if self.writes else "check"
        if self.writes:
            self._record(saving)
            if not self._is_listed(key):
                self.release([key])
                return _outcome_of(key, b"i")
        return Outcome(in_pieces=[key])

    def _sure_length(self, saving: _Saving) -> int:
        """HLEN counts fields that have expired, and HSCAN leaves them out."""
        return -1 if saving.type == "hash" and self._limit.support.has_field_ttls else saving.length

    def _record(self, saving: _Saving) -> None:
        key, length = saving.key, self._sure_length(saving)
        memory_bytes = saving.text_bytes + saving.elements * _ELEMENT_BYTES
        if saving.stream:  # whose entries share their fields' names
            memory_bytes = saving.size
        value = BigValue(
            saving.type, saving.has_field_ttls, length, memory_bytes, tuple(saving.pieces)
        )
        key.record_id = secrets.randbits(63)
        self._backup.add([(key, value.encode(), key.expires_at_ms, key.record_id)])
        self._backup.sync()

    def _after_unlink(self, saving: _Saving, replies: list[Reply]) -> Outcome:
        answer = transaction_answer(replies) or b"x"
        if answer != b"c":
            self.release([saving.key])
        if isinstance(answer, ErrorReply):
            return transaction_refused(answer)
        return _outcome_of(saving.key, answer)

    def clean_up(self) -> list[Command]:
        return [(b"MULTI",), (b"EXEC",)] if self._saving else []  # it ends the WATCH

    def release(self, keys: list[bytes]) -> None:
        saving = self._saving
        if not (saving and any(key is saving.key for key in keys)):
            return
        self._saving = None
        if saving.step == "unlink":
            cancel_saved(self._backup, [saving.key])


def _outcome_of(key: bytes, letter: bytes) -> Outcome:
    if letter == b"x":
        return Outcome(again=[key])
    if letter == b"i":
        return Outcome(skipped={LEFT_INDEX: 1})
    if letter == b"f":
        return Outcome(ruled_out=1)
    return Outcome(changed=int(letter == b"c"), gone=int(letter == b"g"), absent=[key])


def transaction_answer(replies: list[Reply]) -> Reply:
    """That of the one command between MULTI and EXEC, or None if a watched key was written."""
    _, queued, executed = replies
    if isinstance(executed, list):  # with an OK for each ASKING, in a slot that is imported
        (executed,) = [reply for reply in executed if reply != b"OK"]
    return queued if isinstance(queued, ErrorReply) else executed


def transaction_refused(error: ErrorReply, keys: int = 1) -> Outcome:
    cause = ErrorReply(str(error).removeprefix("EXECABORT Transaction discarded because of: "))
    if cause.code == "OOM":
        why = (
            "the server refuses the MULTI that guards their change while it is over maxmemory; "
            f"free some memory, or raise {opt.MAX_LATENCY} so that big values need none"
        )
        return Outcome(failed={why: keys})
    if cause.is_temporary or cause.is_redirect:
        raise UnavailableError(f"it says {cause}")
    raise FailedError(f"the server refuses the transaction that guards a change: {cause}")
