"""Moving a walk's cursor, which must never pass a name that is not handled.

A few times a second the lane stops fetching and finishes what it holds, and the cursor moves up.
When it is told to stop, the cursor moves to the first page with work left, and the walk notes
which names after that are done. Else `--max-keys` with `--resume` could repeat one page for ever.
"""

import time
from collections.abc import Iterable

from keysweep.engine.recent import Recent
from keysweep.engine.tally import Tally
from keysweep.engine.wrapping import Wrap
from keysweep.storage.checkpoint import Walk, digest

_MARK_EVERY_S = 0.25
_MARK_EVERY_STEPS = 24  # on a slow network, time alone would make every other step a short one
_MARK_EVERY_BYTES = 8 << 20  # the pages are kept until the next mark


class Trail:
    def __init__(self, walk: Walk, tally: Tally, nodes: int, wrap: Wrap | None) -> None:
        self._wrap = wrap
        self._held_bytes = 0
        self._recent = Recent(nodes)
        self._walk = walk
        self._tally = tally
        self._pages: list[tuple[int, list[bytes]]] = []  # the cursor that led to each; its names
        self._steps = 0
        self._marked_at = time.monotonic()

    def add(self, cursor: int, names: list[bytes]) -> list[bytes]:
        """Note a page's selected names, and return those that have not been met before."""
        names = self._recent.fresh(names)
        self._pages.append((cursor, names))
        self._held_bytes += self._recent.page_bytes
        if self._wrap:
            names = self._wrap.due_now(names)
        handled = self._walk.handled
        return [name for name in names if digest(name) not in handled] if handled else names

    def count_step(self) -> None:
        self._steps += 1

    @property
    def is_mark_due(self) -> bool:
        is_time = time.monotonic() >= self._marked_at + _MARK_EVERY_S
        return (
            is_time and self._steps >= _MARK_EVERY_STEPS
        ) or self._held_bytes > _MARK_EVERY_BYTES

    def mark(self, cursor: int, handled: frozenset[str] = frozenset()) -> None:
        self._tally.commit(self._walk)
        self._walk.handled, self._walk.cursor = handled, cursor
        self._pages, self._steps, self._marked_at = [], 0, time.monotonic()
        self._held_bytes = 0

    def mark_stop(self, waiting: Iterable[bytes], next_cursor: int | None) -> None:
        """`next_cursor` follows the last page that was noted; None if that ended the walk."""
        left = set(waiting)
        for at, (cursor, names) in enumerate(self._pages):
            is_last = next_cursor is None and at == len(self._pages) - 1
            if is_last or not left.isdisjoint(names):
                done = (name for _, page in self._pages[at:] for name in page if name not in left)
                return self.mark(cursor, frozenset(map(digest, done)))
        if self._pages and next_cursor is not None:
            self.mark(next_cursor)
        return None
