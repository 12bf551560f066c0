"""`--resume` only chooses where a scan begins: from there to the end, then from the start to there.

So a complete run has covered every key itself, and a stale checkpoint costs nothing but time.
"""

from keysweep.client.link import Command, Reply
from keysweep.engine.sources import Source
from keysweep.pace.batch_size import MAX_SIZE
from keysweep.storage.checkpoint import digest

_OVERLAP_KEYS = 2 * MAX_SIZE  # the last page can reach one page's length past the starting point


class Wrap:
    """What the first part of a resumed scan must remember for the second."""

    def __init__(self, start: int, handled_earlier: frozenset[str]) -> None:
        self.start = start
        self.is_in_second_part = False
        self._handled_earlier = handled_earlier
        self._first: set[int] = set()
        self._put_off: dict[bytes, None] = {}

    def due_now(self, names: list[bytes]) -> list[bytes]:
        """Keys that the last run handled after its cursor wait until the end. Otherwise a run
        with a small --max-keys could repeat one page for ever.
        """
        earlier = self._handled_earlier
        if self.is_in_second_part or len(self._first) >= _OVERLAP_KEYS + len(earlier):
            return names
        self._first.update(map(hash, names))
        self._put_off |= {name: None for name in names if earlier and digest(name) in earlier}
        return [name for name in names if name not in self._put_off]

    def last_page(self, names: list[bytes]) -> list[bytes]:
        return [*(name for name in names if hash(name) not in self._first), *self._put_off]

    def share_covered(self, source: Source, fraction: float) -> float:
        share = fraction - source.fraction_at(self.start) + self.is_in_second_part
        return min(1.0, max(0.0, share))


class UpToStart(Source):
    """The second part: it ends once it has passed the cursor at which the first began."""

    def __init__(self, source: Source, wrap: Wrap) -> None:
        self.cursor, self.sends = source.cursor, source.sends
        self._source = source
        self._wrap = wrap
        self._end = source.order(wrap.start)

    def request(self, count: int) -> list[Command]:
        return self._source.request(count)

    def accept(self, replies: list[Reply]) -> list[bytes]:
        source = self._source
        before = source.order(source.cursor)
        names = source.accept(replies)
        self.cursor, reached = source.cursor, source.order(source.cursor)
        if before is None or reached is None or reached < before:
            self._end = None  # its cursors are not what they seemed, so only 0 ends the scan
        elif self._end is not None:
            self.is_done = reached >= self._end
        self.is_done |= source.is_done
        return self._wrap.last_page(names) if self.is_done else names

    def select(self, names: list[bytes]) -> list[bytes]:
        return self._source.select(names)

    def fraction_at(self, cursor: int) -> float:
        return self._source.fraction_at(cursor)


def covered_since(covered: tuple[tuple[int, float], ...]) -> int | None:
    """The time since which invocations have covered all of a node between them, if they have."""
    total = 0.0
    for started_at, share in reversed(covered):
        total += share
        if total >= 1 - 1e-9:
            return started_at
    return None


def with_invocation(
    covered: tuple[tuple[int, float], ...], started_at: int, share: float
) -> tuple[tuple[int, float], ...]:
    """One more invocation, and only those before it whose parts have not been covered again."""
    covered = (*covered, (started_at, share)) if share else covered
    since = covered_since(covered) or 0
    return tuple(each for each in covered if each[0] >= since)
