"""The shapes that a plan lists, and finding keys of any other."""

import math
import re
import threading
from collections import Counter
from collections.abc import Iterable, Mapping

from keysweep.errors import RefusedError
from keysweep.keys.folding import MAX_SEGMENTS, segment_regex, split_key
from keysweep.keys.shapes import group_by_shape
from keysweep.preview.estimate import Preview
from keysweep.text import show, to_bytes, unquote

_KEPT_BYTES, _LEAST_KEY_BYTES = 4 << 20, 200
# A sample misses a shape of which it should hold this many keys once in 20,000 times.
_SURELY_SAMPLED = 10
_LARGEST_SAMPLE = 5000  # of the matches; a preview thins out more than that


class Strays:
    """Collects the keys that fit none of the listed shapes. Any thread may add to it."""

    def __init__(self, listed: Iterable[str], typed: Iterable[bytes]) -> None:
        self._listed, self._typed = dict.fromkeys(listed), list(typed)
        self._fits = re.compile(b"|".join(map(_regex, self._listed)) or b"(?!)", re.DOTALL)
        self._kept: list[bytes] = []
        self._count, self._room = 0, _KEPT_BYTES
        self._lock = threading.Lock()

    def add(self, keys: list[bytes]) -> None:
        strays = [key for key in keys if not self._fits.fullmatch(key)]
        with self._lock:
            self._count += len(strays)
            for key in strays:
                if self._room > 0:
                    self._room -= max(len(key), _LEAST_KEY_BYTES)
                    self._kept.append(key)

    @property
    def _weight(self) -> float:
        return self._count / max(1, len(self._kept))

    @property
    def may_miss(self) -> int:
        """The most keys that a shape which `shapes` leaves out can have."""
        return math.ceil(_SURELY_SAMPLED * self._weight) if self._weight > 1 else 0

    def shapes(self) -> Counter[str]:
        shapes: Counter[str] = Counter()
        for group in group_by_shape(self._kept, self._typed):
            if (shape := _masked(str(group), group.keys[0])) not in self._listed:
                shapes[shape] += round(len(group.keys) * self._weight)
        return shapes


def _regex(shape: str) -> bytes:
    text = unquote(to_bytes(shape)) if shape.startswith('"') else to_bytes(shape)
    return b":".join(
        segment_regex(folded, b".*" if at == MAX_SEGMENTS - 1 else b"[^:]*")
        for at, folded in enumerate(text.split(b":", MAX_SEGMENTS - 1))
    )


def _masked(shape: str, key: bytes) -> str:
    """A shape with no placeholder is a whole key, and a plan is passed round."""
    if shape != show(key):
        return shape
    first, *rest = split_key(key)
    return show(first + b":<word>" * len(rest)) if rest else "<word>"


def shapes_in(found: Preview) -> Counter[str]:
    shapes: Counter[str] = Counter()
    for each in found.shapes:
        shapes[_masked(each.shape, each.examples[0]) if each.examples else each.shape] += each.keys
    return shapes


def missed_by_sample(found: Preview) -> int:
    """The most keys that a shape which the preview has not met can have."""
    sampled = found.matches * found.examined / (found.total or math.inf)
    if not sampled:
        return math.ceil(_SURELY_SAMPLED * (found.total or 0) / max(1, found.examined))
    return math.ceil(_SURELY_SAMPLED * found.matches / min(sampled, _LARGEST_SAMPLE))


def assumed_limit(listed: Mapping[str, int], matches: int, *, estimated: bool) -> int:
    """For a plan that states no `max_unlisted`. Version 0.2.0 listed ten shapes at most, from a
    sample of 400 keys or more, and wrote a whole key of any length as `namespace:<id>`.
    """
    whole_keys = (keys for shape, keys in listed.items() if re.fullmatch("([^:]*:)?<id>", shape))
    is_sampled = estimated or matches > _LARGEST_SAMPLE
    missed = _SURELY_SAMPLED * matches // 400 if is_sampled else 0
    return max(missed, matches - sum(listed.values()), *whole_keys)


def require_listed(strays: Strays, limit: int, place: str) -> None:
    for shape, keys in strays.shapes().most_common(1):
        if keys > limit:
            raise RefusedError(
                f"the plan does not list the shape {shape}, which {keys:,} of the matches in "
                f"{place} have now, so nothing was changed; make a new plan, or have a reviewer "
                "exclude them or add that shape"
            )
