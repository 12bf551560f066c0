"""Where a shard's scan stands. It sends nothing and reads no clock.

The saved cursor never passes a key that is not handled. Ten times a second it advances to the first
page with work left. Where that will not do, the worker stops fetching and finishes what it holds,
and then the cursor is *marked*. A worker that is told to stop marks the first page with work left,
and notes which keys after that are done.

`--resume` only chooses where the scan begins. It goes from there to the end, and then *wraps* round
from the start to there. So a complete run has covered every key itself.

Keys that are *deferred* until the end of the scan are the exception: the cursor passes them. Only a
job whose resumed runs wrap round may defer any.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import NamedTuple

from keysweep.client.link import Command, Reply
from keysweep.engine.frozen import replace
from keysweep.keys.slots import slot_of
from keysweep.pace.batch_size import MAX_SIZE
from keysweep.sources import Reader
from keysweep.storage.checkpoint import SavedScan, digest

_ADVANCE_EVERY_S = 0.1
_MARK_EVERY_S = 1.0  # unless the cursor has advanced
_MARK_EVERY_BATCHES = 24  # on a slow network, time alone would make every other batch a small one
_MARK_EVERY_BYTES = 8 << 20  # the pages are kept until the next mark
_OVERLAP_KEYS = 2 * MAX_SIZE  # the last page can reach one page's length past the starting point
_DEFERRED_BYTES = 512  # a longer key is not kept in memory
_RECENT_KEYS = 30_000  # shared out among the shards
_LEAST_RECENT_KEYS = 300
_OVERLAPPING_RECENT_KEYS = 4000  # where cursors are guessed
_RECENT_BYTES_PER_KEY = 128  # longer keys get a shorter window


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
    # It only grows, so the snapshots of one scan share it.
    deferred: dict[bytes, None] = field(default_factory=dict)


def _from_the_start(scan: ScanState) -> ScanState:
    scan = replace(scan, wrap=None, share=0.0, deferred={})
    return replace(scan, cursor=0, handled=frozenset(), failed={}, covered=())


class _Page(NamedTuple):
    cursor: int  # that led to it
    keys: list[bytes]
    size: int = 0  # in bytes


class Cursor:
    def __init__(
        self, scan: ScanState, reader: Reader, run_id: str, recent: "RecentKeys", now: float
    ) -> None:
        """`run_id` is the server process that the reader reads from."""
        is_foreign = scan.cursor_of not in ("", run_id)
        if is_foreign or (scan.wrap and reader.order(scan.cursor) is None):
            scan = _from_the_start(scan)
        self.scan = replace(scan, cursor_of=run_id)
        self.is_at_end = False  # of this part
        self.is_local = not reader.sends
        self.is_pipelined = reader.is_pipelined
        self.uses_scan = reader.scans
        self.defers_one_in = 0  # of the selected keys; none if 0
        self._since_deferred = 0
        self._takes_deferred = False  # all other keys have been taken
        self._reader = reader
        self._recent = recent
        self._is_ordered = True
        self._handled_ahead = set(scan.handled)  # digests that no page has brought again so far
        self._fetched: deque[_Page] = deque()
        self._pages: list[_Page] = []  # with the selected keys, from the saved cursor on
        self._failed: Counter[str] = Counter()  # since the last mark
        self._keys = self._bytes = self._batches = 0
        self._marked_at = self._advanced_at = now
        reader.seek(scan.cursor)

    @property
    def is_done(self) -> bool:
        """Whether there is nothing more to fetch."""
        wrap = self.scan.wrap
        return self.is_at_end and (wrap is None or wrap.is_in_second_part)

    @property
    def pages_waiting(self) -> int:
        return len(self._fetched)

    @property
    def can_request(self) -> bool:
        return not self.is_at_end and self._reader.can_request

    def request(self, count: int) -> list[Command]:
        return self._reader.request(count)

    def accept(self, replies: list[Reply]) -> None:
        """Quick, so that the next request can leave. `take` does the work for each key."""
        reader, wrap = self._reader, self.scan.wrap
        while not self.is_at_end:  # pages that were asked for ahead of the end are not needed
            before, keys = reader.cursor, reader.accept(replies)
            self.is_at_end = reader.is_done
            if wrap and wrap.is_in_second_part:
                self.is_at_end |= self._has_passed(wrap.start, before)
                if self.is_at_end:
                    first = set(wrap.first_keys)
                    keys = [*(key for key in keys if hash(key) not in first), *wrap.put_off]
            if keys or self.is_at_end or reader.cursor != before:
                self._fetched.append(_Page(before, keys))
            if not reader.has_page:
                return
            replies = []

    def start_over(self) -> None:
        """What has been fetched proves nothing. The next worker goes on from here."""
        self.scan = _from_the_start(self.scan)
        self._failed.clear()

    def _has_passed(self, start: int, before: int) -> bool:
        old, new, end = map(self._reader.order, (before, self._reader.cursor, start))
        if old is None or new is None or end is None or new < old:
            self._is_ordered = False  # its cursors are not what they seemed, so only 0 ends it
            return False
        return self._is_ordered and new >= end

    def take(self, select: Callable[[list[bytes]], list[bytes] | None], enough: int) -> list[bytes]:
        """The selected keys of the next pages, without those that were met before.

        A page for which `select` has no answer stays waiting.
        """
        taken: list[bytes] = []
        while self._fetched and len(taken) < enough:
            keys = self._fetched[0].keys
            if self._reader.is_exact:
                size = sum(map(len, keys))
            elif (selected := select(keys)) is None:
                break
            else:
                keys, size = self._recent.fresh(selected), self._recent.page_bytes
            keys, at = self._without_deferred(keys), self._fetched.popleft().cursor
            self._pages.append(_Page(at, keys, size))
            self._keys, self._bytes = self._keys + len(keys), self._bytes + size
            taken += self._due_now(keys)
            if self.scan.deferred and self.is_done and not (self._fetched or self._takes_deferred):
                self._takes_deferred = True
                self._recent.forget()
                self._fetched.append(_Page(at, list(self.scan.deferred)))
        return taken

    def _without_deferred(self, keys: list[bytes]) -> list[bytes]:
        deferred = self.scan.deferred
        if self._takes_deferred:
            return keys
        if deferred and not deferred.keys().isdisjoint(keys):
            keys = [key for key in keys if key not in deferred]
        self._since_deferred += len(keys)
        if (
            keys
            and 0 < self.defers_one_in <= self._since_deferred
            and len(keys[-1]) <= _DEFERRED_BYTES
        ):
            self._since_deferred, deferred[keys[-1]] = 0, None
            return keys[:-1]
        return keys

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
        if wrap:  # what the last run handled, this one has yet to cover
            handled -= wrap.handled_earlier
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
        return dict(self._failed + Counter(self.scan.failed) if self._failed else self.scan.failed)

    def drop_slots(self, slots: int) -> None:
        """They have moved away. Should they come back, the scan no longer covers its node."""
        deferred = {key: None for key in self.scan.deferred if not slots >> slot_of(key) & 1}
        self.scan = replace(self.scan, slots=self.scan.slots & ~slots, deferred=deferred)
        if (wrap := self.scan.wrap) and wrap.put_off:
            staying = tuple(key for key in wrap.put_off if not slots >> slot_of(key) & 1)
            self.scan = replace(self.scan, wrap=replace(wrap, put_off=staying))

    def is_advance_due(self, now: float) -> bool:
        """Failures are saved with the cursor, and it is not known on which page each was."""
        is_due = now >= self._advanced_at + _ADVANCE_EVERY_S or self._bytes > _MARK_EVERY_BYTES / 2
        return is_due and not self._failed

    def advance(self, unhandled: Iterable[bytes], now: float) -> None:
        """Every key that has been taken is handled, except these."""
        self._advanced_at = now
        at = self._first_page_with(set(unhandled))
        if at or not self._pages:
            self._batches, self._marked_at = 0, now
        if at:
            ahead = (key for page in self._pages[at:] for key in page.keys)
            handled = self.scan.handled
            self._move_to(at, handled and handled.intersection(map(digest, ahead)))

    def is_mark_due(self, now: float) -> bool:
        is_time = now >= self._marked_at + _MARK_EVERY_S and self._batches >= _MARK_EVERY_BATCHES
        return self.is_at_end or is_time or self._bytes > _MARK_EVERY_BYTES

    def mark(self, now: float) -> None:
        """Every key that has been fetched is handled, and no request is on its way."""
        wrap = self.scan.wrap
        if self.is_done:
            self.finish()
            return
        if self.is_at_end and wrap:
            self._reader.seek(0)
            self._recent.forget()
            self.scan = replace(self.scan, wrap=replace(wrap, is_in_second_part=True))
            self.is_at_end = False
        self._move_to(len(self._pages), frozenset())
        self._batches, self._marked_at = 0, now

    def finish(self) -> None:
        """Nothing more needs doing on this shard."""
        self.scan = replace(self.scan, failed=self.failed, finished=True, share=1.0)
        self._failed.clear()

    def mark_stop(self, waiting: Iterable[bytes]) -> None:
        """Every key that has been taken is handled, except these."""
        if self._pages:
            at = self._first_page_with(left := set(waiting))
            done = (key for page in self._pages[at:] for key in page.keys if key not in left)
            self._move_to(at, frozenset(map(digest, done)))

    def _first_page_with(self, keys: set[bytes]) -> int:
        """The cursor after the last page of all is no place to go on from."""
        pages = self._pages[:-1] if self.is_at_end and not self._fetched else self._pages
        at = len(self._pages)
        first = len(pages)
        while keys and at:  # from the end, where nearly all of them are
            at -= 1
            if not keys.isdisjoint(self._pages[at].keys):
                keys, first = keys.difference(self._pages[at].keys), min(first, at)
        return first

    def _move_to(self, page: int, handled: frozenset[str]) -> None:
        del self._pages[:page]
        ahead = self._pages or self._fetched
        cursor = ahead[0].cursor if ahead else self._reader.cursor
        self.scan = replace(
            self.scan,
            cursor=cursor,
            handled=handled | self._handled_ahead,
            failed=self.failed,
            share=self._share(self._reader.fraction_at(cursor)),
        )
        self._failed.clear()
        self._keys = sum([len(each.keys) for each in self._pages])
        self._bytes = sum([each.size for each in self._pages])

    def fraction(self, waiting: int) -> float:
        """Of the shard that this invocation has covered, while so many taken keys still wait."""
        if self.scan.finished:
            return 1.0
        marked = self._reader.fraction_at(self.scan.cursor)
        fetched = 1.0 if self._reader.is_done else self._reader.fraction_at(self._reader.cursor)
        taken = self._reader.fraction_at(self._fetched[0].cursor) if self._fetched else fetched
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

    def __init__(
        self, shard_count: int, *, removes_keys: bool = False, pages_overlap: bool = True
    ) -> None:
        """A key that has been removed cannot come again, and a short window is much cheaper."""
        self.page_bytes = 0  # of the keys that were last let through
        least = _OVERLAPPING_RECENT_KEYS if pages_overlap else _LEAST_RECENT_KEYS
        self._most = max(least, 0 if removes_keys else _RECENT_KEYS // shard_count)
        self.forget()

    def forget(self) -> None:
        self._newer: set[bytes] = set()
        self._older: set[bytes] = set()
        self._size = 0

    def fresh(self, keys: list[bytes]) -> list[bytes]:
        if len(self._newer) > self._most or self._size > self._most * _RECENT_BYTES_PER_KEY:
            self._older, self._newer, self._size = self._newer, set(), 0
        newer, older, known = self._newer, self._older, len(self._newer)
        if not older.isdisjoint(keys):
            keys = list(filterfalse(older.__contains__, keys))
        if not newer.isdisjoint(keys):
            keys = list(filterfalse(newer.__contains__, keys))
        newer.update(keys)
        if len(newer) - known < len(keys):
            keys = list(dict.fromkeys(keys))
        self.page_bytes = len(b"".join(keys))
        self._size += self.page_bytes
        return keys
