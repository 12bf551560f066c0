"""Where a shard's scan stands. It sends nothing and reads no clock.

The saved cursor never passes a key that is not handled. A few times a second the worker stops
fetching and finishes what it holds, and then the cursor is *marked*. A worker that is told to stop
marks the first page with work left, and notes which keys after that are done.

`--resume` only chooses where the scan begins. It goes from there to the end, and then *wraps* round
from the start to there. So a complete run has covered every key itself.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from keysweep.client.link import Command, Reply
from keysweep.keys.slots import slot_of
from keysweep.pace.batch_size import MAX_SIZE
from keysweep.sources import Reader
from keysweep.storage.checkpoint import SavedScan, digest

_MARK_EVERY_S = 0.25
_MARK_EVERY_BATCHES = 24  # on a slow network, time alone would make every other batch a small one
_MARK_EVERY_BYTES = 8 << 20  # the pages are kept until the next mark
_OVERLAP_KEYS = 2 * MAX_SIZE  # the last page can reach one page's length past the starting point
_RECENT_KEYS = 30_000  # shared out among the shards
_LEAST_RECENT_KEYS = 4000
_RECENT_BYTES_PER_KEY = 256  # longer keys get a shorter window


@dataclass(frozen=True)
class Wrap:
    """What the first part of a resumed scan must remember for the second."""

    start: int
    handled_earlier: frozenset[str]  # digests of keys after `start` that the last run handled
    is_in_second_part: bool = False
    first_keys: tuple[int, ...] = ()  # their hashes
    put_off: tuple[bytes, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ScanState(SavedScan):
    """What a checkpoint holds, and what matters only within this invocation."""

    replication_offset: int = 0  # that a replica must have reached before it is scanned
    wrap: Wrap | None = None
    share: float = 0.0  # of the shard that this invocation has covered, up to the cursor


class Cursor:
    def __init__(
        self, scan: ScanState, reader: Reader, run_id: str, shard_count: int, now: float
    ) -> None:
        """`run_id` is the server process that the reader reads from."""
        is_foreign = scan.cursor_of not in ("", run_id)
        if is_foreign or (scan.wrap and reader.order(scan.cursor) is None):
            scan = replace(scan, cursor=0, handled=frozenset(), failed={}, covered=(), wrap=None)
        self.scan = replace(scan, cursor_of=run_id)
        self.is_at_end = False  # of this part
        self._reader = reader
        self._recent = RecentKeys(shard_count)
        self._is_ordered = True
        self._handled_ahead = set(scan.handled)  # digests that no page has brought again so far
        self._fetched: list[tuple[int, list[bytes]]] = []  # each with the cursor that led to it
        self._pages: list[tuple[int, list[bytes]]] = []  # the selected keys, since the last mark
        self._failed: Counter[str] = Counter()  # since the last mark
        self._keys = self._bytes = self._batches = 0
        self._marked_at = now
        reader.cursor = scan.cursor

    @property
    def is_done(self) -> bool:
        """Whether there is nothing more to fetch."""
        wrap = self.scan.wrap
        return self.is_at_end and (wrap is None or wrap.is_in_second_part)

    @property
    def pages_waiting(self) -> int:
        return len(self._fetched)

    def request(self, count: int) -> list[Command]:
        return self._reader.request(count)

    def accept(self, replies: list[Reply]) -> None:
        """Quick, so that the next request can leave. `take` does the work for each key."""
        reader, wrap = self._reader, self.scan.wrap
        before, keys = reader.cursor, reader.accept(replies)
        self.is_at_end = reader.is_done
        if wrap and wrap.is_in_second_part:
            self.is_at_end |= self._has_passed(wrap.start, before)
            if self.is_at_end:
                first = set(wrap.first_keys)
                keys = [*(key for key in keys if hash(key) not in first), *wrap.put_off]
        self._fetched.append((before, keys))

    def _has_passed(self, start: int, before: int) -> bool:
        old, new, end = map(self._reader.order, (before, self._reader.cursor, start))
        if old is None or new is None or end is None or new < old:
            self._is_ordered = False  # its cursors are not what they seemed, so only 0 ends it
            return False
        return self._is_ordered and new >= end

    def take(self, select: Callable[[list[bytes]], list[bytes]]) -> list[bytes]:
        """The selected keys of the pages that have come, without those that were met before."""
        taken: list[bytes] = []
        while self._fetched:
            cursor, page = self._fetched[0]
            keys = self._recent.fresh(select(page))
            del self._fetched[0]
            self._pages.append((cursor, keys))
            self._keys, self._bytes = self._keys + len(keys), self._bytes + self._recent.page_bytes
            taken += self._due_now(keys)
        return taken

    def _due_now(self, keys: list[bytes]) -> list[bytes]:
        """Keys that the last run handled after its cursor wait until the end. Otherwise a run
        with a small --max-keys could repeat one page for ever.
        """
        wrap, handled = self.scan.wrap, self.scan.handled
        if wrap and keys and not wrap.is_in_second_part:
            earlier = wrap.handled_earlier
            if len(wrap.first_keys) < _OVERLAP_KEYS + len(earlier):
                later = {key: None for key in keys if earlier and digest(key) in earlier}
                first, put_off = (*wrap.first_keys, *map(hash, keys)), (*wrap.put_off, *later)
                wrap = replace(wrap, first_keys=first, put_off=put_off)
                self.scan = replace(self.scan, wrap=wrap)
                keys = [key for key in keys if key not in later]
        if not handled:
            return keys
        digests = list(map(digest, keys))
        self._handled_ahead.difference_update(digests)
        return [key for key, each in zip(keys, digests, strict=True) if each not in handled]

    def count_batch(self) -> None:
        self._batches += 1

    def count_failures(self, failed: Mapping[str, int]) -> None:
        self._failed.update(failed)

    @property
    def failed(self) -> dict[str, int]:
        """Those since the last mark would be tried, and counted, again by another worker."""
        return dict(self._failed + Counter(self.scan.failed))

    def drop_slots(self, slots: int) -> None:
        """They have moved away. Should they come back, the scan no longer covers its node."""
        self.scan = replace(self.scan, slots=self.scan.slots & ~slots)
        if (wrap := self.scan.wrap) and wrap.put_off:
            staying = tuple(key for key in wrap.put_off if not slots >> slot_of(key) & 1)
            self.scan = replace(self.scan, wrap=replace(wrap, put_off=staying))

    def is_mark_due(self, now: float) -> bool:
        is_time = now >= self._marked_at + _MARK_EVERY_S and self._batches >= _MARK_EVERY_BATCHES
        return self.is_at_end or is_time or self._bytes > _MARK_EVERY_BYTES

    def mark(self, now: float) -> None:
        """Every key that has been taken is handled."""
        wrap = self.scan.wrap
        if self.is_done:
            self.scan = replace(self.scan, failed=self.failed, finished=True, share=1.0)
            self._failed.clear()
            return
        if self.is_at_end and wrap:
            self._reader.cursor, self._reader.is_done, self.is_at_end = 0, False, False
            self._recent.forget()
            self.scan = replace(self.scan, wrap=replace(wrap, is_in_second_part=True))
        self._move_to(self._reader.cursor, frozenset())
        self._batches, self._marked_at = 0, now

    def mark_stop(self, waiting: Iterable[bytes]) -> None:
        """Every key that has been taken is handled, except these."""
        left = set(waiting)
        for at, (cursor, keys) in enumerate(self._pages):
            is_last = self.is_at_end and at == len(self._pages) - 1
            if is_last or not left.isdisjoint(keys):
                done = (key for _, page in self._pages[at:] for key in page if key not in left)
                self._move_to(cursor, frozenset(map(digest, done)))
                return
        if self._pages:
            self._move_to(self._reader.cursor, frozenset())

    def _move_to(self, cursor: int, handled: frozenset[str]) -> None:
        share, handled = (
            self._share(self._reader.fraction_at(cursor)),
            handled | self._handled_ahead,
        )
        self.scan = replace(
            self.scan, cursor=cursor, handled=handled, failed=self.failed, share=share
        )
        self._failed.clear()
        self._pages, self._keys, self._bytes = [], 0, 0

    def fraction(self, waiting: int) -> float:
        """Of the shard that this invocation has covered, while so many taken keys still wait."""
        if self.scan.finished:
            return 1.0
        marked = self._reader.fraction_at(self.scan.cursor)
        fetched = 1.0 if self._reader.is_done else self._reader.fraction_at(self._reader.cursor)
        taken = self._reader.fraction_at(self._fetched[0][0]) if self._fetched else fetched
        return self._share(taken - (taken - marked) * min(1.0, waiting / max(1, self._keys)))

    @property
    def fraction_later(self) -> float:
        """The second part of a resumed scan, while the first is under way."""
        wrap = self.scan.wrap
        return self._reader.fraction_at(wrap.start) if wrap and not wrap.is_in_second_part else 0.0

    def _share(self, fraction: float) -> float:
        if wrap := self.scan.wrap:
            fraction -= self._reader.fraction_at(wrap.start)
            if wrap.is_in_second_part:
                fraction += 1
        return min(1.0, max(0.0, fraction))


class RecentKeys:
    """Within one scan, SCAN repeats only keys just behind its cursor, so a window is enough."""

    def __init__(self, shard_count: int) -> None:
        self.page_bytes = 0  # of the keys that were last let through
        self._most = max(_LEAST_RECENT_KEYS, _RECENT_KEYS // shard_count)
        self.forget()

    def forget(self) -> None:
        self._newer: set[bytes] = set()
        self._older: set[bytes] = set()
        self._size = 0

    def fresh(self, keys: list[bytes]) -> list[bytes]:
        if len(self._newer) > self._most or self._size > self._most * _RECENT_BYTES_PER_KEY:
            self._older, self._newer, self._size = self._newer, set(), 0
        newer, older, page = self._newer, self._older, set(keys)
        if len(page) < len(keys) or not (newer.isdisjoint(page) and older.isdisjoint(page)):
            keys = [key for key in dict.fromkeys(keys) if key not in newer and key not in older]
        newer.update(page)
        self.page_bytes = len(b"".join(keys))
        self._size += self.page_bytes
        return keys
