"""What has changed since a saved audit. Only what both audits can prove is reported."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist

from keysweep import units
from keysweep.analysis.key_stats import Z_95
from keysweep.analysis.matching import Match, match_shapes
from keysweep.analysis.report import Audit, Growth
from keysweep.analysis.saved import SavedAudit
from keysweep.keys.folding import MAX_SEGMENTS
from keysweep.storage.fingerprint import Likeness
from keysweep.text import show, unshow

# The chance that sampling alone makes any shape at all look changed. A 95% interval for each
# would report one unchanged shape in twenty.
_FALSE_ALARM = 0.0001
_KEYS_PER_PAGE = 150  # of a sample
_HASH_TAG = re.compile(r"\{.+\}")


@dataclass(frozen=True)
class _Count:
    """What one audit knows of the keys that are being compared."""

    keys: int
    keys_error: float
    memory: int
    memory_error: float
    largest: int
    weight: float  # how many keys a measured one stands for
    is_exact: bool
    unjudged: float  # at most this many keys were skipped, and they may all be of this shape


def compared(audit: Audit, old: SavedAudit) -> Audit:
    """The audit, with what has changed since the old one."""
    if audit.status != "complete":
        note = "This audit is incomplete, so it was not compared with the earlier one."
        return replace(audit, notes=(*audit.notes, note))
    new = SavedAudit.of(asdict(audit))
    likeness = old.likeness(new.nodes)
    notes, other = [], None
    if old.addresses and likeness is Likeness.OTHER:
        other = _addresses(old)
        notes.append(
            f"The earlier audit is of another server: {other}, and not {_addresses(new)}. What "
            "is shown as a change is the difference between the two servers."
        )
    elif likeness is Likeness.RESTARTED:
        notes.append(
            f"Since the earlier audit, {_addresses(new)} has restarted, or another server has "
            "taken its address."
        )
    if new.has_sizes and not old.has_sizes:
        notes.append("The earlier audit could not measure memory, so only keys are compared.")
    tree = _growth(old, new, audit.separator)
    return replace(
        audit,
        since=old.taken_at,
        since_server=other,
        since_exact=old.exact,
        since_unjudged=old.unjudged,
        growth=tuple(sorted(_shapes_below(tree), key=_largest_first)),
        growth_tree=tree,
        notes=(*audit.notes, *notes),
    )


def _addresses(audit: SavedAudit) -> str:
    more = len(audit.addresses) - 1
    return "".join(audit.addresses[:1]) + (
        f" and {units.keys(more, 'more node')}" if more > 0 else ""
    )


def _growth(old: SavedAudit, new: SavedAudit, separator: str) -> Growth:
    """A prefix is judged as a whole, so it shows growth that is spread too thin to show below."""
    matches = list(match_shapes(old.shapes, new.shapes, separator))
    # Two tests for each shape, keys and memory, and each in two directions.
    z = -NormalDist().inv_cdf(_FALSE_ALARM / 4 / max(1, len(matches)))
    has_sizes = old.has_sizes and new.has_sizes
    bunching, between = _bunching(old, new), unshow(separator)

    def judge(shape: str, group: list[Match], below: list[Growth]) -> tuple[Growth, bool]:
        olds, news = [s for m in group for s in m.old], [s for m in group for s in m.new]
        before, now = _count(old, olds, has_sizes, z), _count(new, news, has_sizes, z)
        is_new, is_gone = now.keys and _had_none(before), before.keys and _had_none(now)
        widening = math.sqrt(max(map(bunching, olds + news), default=1))
        keys_error = widening * math.hypot(before.keys_error, now.keys_error)
        growth = Growth(
            shape=shape,
            state="new" if is_new else "gone" if is_gone else "changed",
            keys_before=before.keys,
            keys=now.keys,
            keys_error=before.keys + now.keys if math.isinf(keys_error) else math.ceil(keys_error),
            memory_bytes_before=before.memory,
            memory_bytes=now.memory,
            memory_error=math.ceil(widening * math.hypot(before.memory_error, now.memory_error)),
            children=tuple(sorted(below, key=_largest_first)),
        )
        is_real = (before.keys or now.keys) and _is_beyond_chance(before, now, z * widening)
        return growth, bool(is_new or is_gone or is_real)

    def changes(group: list[Match], depth: int) -> Iterator[Growth]:
        by_start = defaultdict(list)
        for match in group:
            segments = unshow(match.shape).split(between, MAX_SEGMENTS - 1)
            is_last = len(segments) == depth
            by_start[between.join(segments[:depth] + [b"*"] * (not is_last)), is_last].append(match)
        for (start, is_last), part in by_start.items():
            below = [] if is_last else list(changes(part, depth + 1))
            growth, is_proved = judge(show(start), part, below)
            if len(below) == 1 and _largest_first(below[0])[:2] == _largest_first(growth)[:2]:
                yield below[0]  # the prefix would say the same
            elif is_proved or len(below) > 1:
                yield growth
            else:
                yield from below

    return judge("*", matches, list(changes(matches, 1)))[0]


def _shapes_below(prefix: Growth) -> Iterator[Growth]:
    """And the prefixes under which no shape has changed enough by itself."""
    for child in prefix.children:
        yield from _shapes_below(child) if child.children else [child]


def _bunching(old: SavedAudit, new: SavedAudit) -> Callable[[str], float]:
    """For a shape: by how much a sample's variance is greater than if keys were drawn one by one.

    In a cluster, keys with the same hash tag come by the page, and take the place of the others.
    """
    if max(len(old.addresses), len(new.addresses)) == 1:
        return lambda shape: 1
    shapes = [*old.shapes.items(), *new.shapes.items()]
    tagged = sum(totals.keys for shape, totals in shapes if _HASH_TAG.search(shape))
    share = tagged / (sum(totals.keys for _, totals in shapes) or 1)
    return lambda shape: _KEYS_PER_PAGE if _HASH_TAG.search(shape) else 1 + _KEYS_PER_PAGE * share


def _count(audit: SavedAudit, shapes: list[str], has_sizes: bool, z: float) -> _Count:
    parts = [audit.shapes[shape] for shape in shapes]
    sized = parts if has_sizes else []
    keys = sum(part.keys for part in parts)
    keys_error = math.hypot(*(part.keys_error for part in parts))
    memory_error = math.hypot(*(part.memory_error for part in sized))
    weight = max(audit.keys_per_measured, 1 + (keys_error / Z_95) ** 2 / (keys or 1))
    if not (audit.exact or keys):  # a sample that met none shows only that there are few
        if weight == 1 and not audit.shapes:
            weight = math.inf  # and one that does not say how large it was shows nothing
        keys_error = 3 * weight
    unjudged = audit.unjudged * audit.keys_per_measured
    return _Count(
        keys=keys,
        keys_error=keys_error,
        memory=sum(part.memory_bytes for part in sized),
        memory_error=memory_error,
        largest=max((part.largest_bytes for part in sized), default=0),
        weight=weight,
        is_exact=audit.exact,
        unjudged=unjudged + z * math.sqrt(unjudged * (audit.keys_per_measured - 1)),
    )


def _had_none(count: _Count) -> bool:
    return count.is_exact and not (count.keys or count.unjudged)


def _is_beyond_chance(before: _Count, now: _Count, z: float) -> bool:
    """Judged by how far samples of the same keys can differ, and not by their own intervals.

    A sample that has missed a rare shape or a big key does not know it, but the other audit may.
    """
    spread = z * math.sqrt(before.weight - 1 + now.weight - 1)
    keys_margin = spread * math.sqrt(max(before.keys, now.keys))
    # The sum of the squares of the keys' sizes is at most this.
    squares = max(before.largest, now.largest) * max(before.memory, now.memory)
    memory_margin = spread * math.sqrt(squares)
    # A skipped key can be of any size, so an audit that has one sets no upper limit on memory.
    return any(
        more.keys - less.keys - less.unjudged > keys_margin
        or (more.memory - less.memory > memory_margin and not less.unjudged)
        for more, less in ((now, before), (before, now))
    )


def _largest_first(growth: Growth) -> tuple[int, int, str]:
    memory = abs(growth.memory_bytes - growth.memory_bytes_before)
    return -memory, -abs(growth.keys - growth.keys_before), growth.shape
