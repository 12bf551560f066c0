"""The shapes that a plan lists, and finding keys of any other."""

import hashlib
import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from keysweep import units
from keysweep.actions import Action, Outcome
from keysweep.actions.inspecting import Judge, inspecting
from keysweep.actions.members import UNPLANNED
from keysweep.client.link import Command, Reply
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Conditions, Fact
from keysweep.keys.folding import (
    ID,
    KINDS,
    MAX_SEGMENTS,
    PLACEHOLDER,
    fold,
    segment_regex,
    split_key,
)
from keysweep.keys.shapes import group_by_shape
from keysweep.preview.estimate import Preview
from keysweep.text import show, unshow

_KEPT_BYTES, _LEAST_KEY_BYTES = 4 << 20, 200
# A sample misses a shape of which it should hold this many keys once in 20,000 times.
_SURELY_SAMPLED = 10
_LARGEST_SAMPLE = 5000  # of the matches; a preview thins out more than that
# As in a preview: more words than this in one place are ids, and tokens differ this much in length.
_FEW_WORDS, _TOKEN_SPREAD = 12, 2
_MOST_FORMS, _KEPT_OF_FORM = 1000, 100

_Spelling = tuple[int, bool, bool]  # its length, and whether it has capitals, and digits
_Form = tuple[bytes, _Spelling]  # with the segment as it folds
_DIGIT = re.compile(rb"\d")
_PINNED = re.compile(r".*<word>.* #[0-9a-f]{8}")


class _IdPlace:
    """What the count has met at one `<id>`, in all the shapes that start alike."""

    def __init__(self) -> None:
        self.spellings: set[_Spelling] = set()  # of the segments that are ids on their own
        self.others: Counter[_Form] = Counter()
        self.kept: defaultdict[_Form, list[bytes]] = defaultdict(list)

    def add(self, form: _Form, key: bytes) -> None:
        if ID in form[0]:
            self.spellings.add(form[1])
        elif form in self.others or len(self.others) < _MOST_FORMS:
            self.others[form] += 1
            if self.others[form] <= _KEPT_OF_FORM:
                self.kept[form].append(key)

    @cached_property
    def _has_words(self) -> bool:
        words = {form[0] for form in self.others if not self._is_like_tokens(*form)}
        return len(words) > _FEW_WORDS or len(self.others) == _MOST_FORMS

    def _is_like_tokens(self, folded: bytes, spelling: _Spelling) -> bool:
        if spelling not in self.spellings:
            return False
        is_even = max(self.spellings)[0] - min(self.spellings)[0] <= _TOKEN_SPREAD
        return is_even or bool(PLACEHOLDER.search(folded))

    def takes(self, form: _Form) -> bool:
        """After the count."""
        is_word_among_words = self._has_words and form[0] not in KINDS
        return ID in form[0] or is_word_among_words or self._is_like_tokens(*form)


class Strays:
    """Collects the keys that fit none of the listed shapes. Any thread may add to it."""

    def __init__(self, listed: Mapping[str, int], typed: Iterable[bytes]) -> None:
        self._listed, self._typed = listed, list(typed)
        shapes = [_segments(shape) for shape in listed if not is_one_key(shape)]
        shapes.sort(key=lambda shape: b"".join(shape).count(ID))
        self._shapes = re.compile(b"|".join(map(_regex, shapes)) or b"(?!)", re.DOTALL)
        by_start: defaultdict[tuple[bytes, ...], _IdPlace] = defaultdict(_IdPlace)
        self._places = [
            {at: by_start[*shape[: at + 1]] for at, folded in enumerate(shape) if ID in folded}
            for shape in shapes
        ]
        self._kept: list[bytes] = []
        self._count, self._room = 0, _KEPT_BYTES
        self._lock = threading.Lock()

    def add(self, keys: list[bytes]) -> None:
        with self._lock:
            for key in keys:
                if (ids := self._ids_in(key)) is None:
                    self._keep(key)
                for place, form in ids or ():
                    place.add(form, key)

    def _ids_in(self, key: bytes) -> list[tuple[_IdPlace, _Form]] | None:
        """What it has for each `<id>` of its shape, or None if it has no listed shape."""
        if not (found := self._shapes.fullmatch(key)):
            return None
        if not (places := self._places[(found.lastindex or 0) - 1]):
            return []
        segments = enumerate(split_key(key))
        return [(places[at], _form(each)) for at, each in segments if at in places]

    def _fits(self, key: bytes) -> bool:
        ids = self._ids_in(key)
        return ids is not None and all(place.takes(form) for place, form in ids)

    def _keep(self, key: bytes) -> None:
        self._count += 1
        if self._room > 0:
            self._room -= max(len(key), _LEAST_KEY_BYTES)
            self._kept.append(key)

    def _keep_false_ids(self) -> None:
        """Such as `sess:config` among the tokens of `sess:<id>`. Only the whole count can tell."""
        false: set[bytes] = set()
        for place in (place for places in self._places for place in places.values()):
            while place.kept:
                form, keys = place.kept.popitem()
                if not place.takes(form):
                    false.update(keys)
                    self._count += place.others[form] - len(keys)
        for key in sorted(false):
            self._keep(key)

    @property
    def _weight(self) -> float:
        return self._count / max(1, len(self._kept))

    @property
    def may_miss(self) -> int:
        """The most keys that a shape which `shapes` leaves out can have."""
        return math.ceil(_SURELY_SAMPLED * self._weight) if self._weight > 1 else 0

    def shapes(self) -> Counter[str]:
        self._keep_false_ids()
        shapes: Counter[str] = Counter()
        for group in group_by_shape(self._kept, self._typed):
            shape = _masked(str(group), group.keys[0])
            if shape != str(group) or shape not in self._listed:
                shapes[shape] += round(len(group.keys) * self._weight)
        return shapes

    def allowance(self, limit: int, place: str) -> "Allowance":
        """After the count."""
        beyond = Counter({s: keys for s, keys in self.shapes().items() if s not in self._listed})
        for shape, keys in beyond.most_common(1):
            if keys > limit:
                raise RefusedError(
                    f"the plan does not list the shape {shape}, and {place} now has "
                    f"{units.keys(keys)} of that shape. Nothing was changed. Make a new plan, or "
                    "have a reviewer exclude those keys or add the shape to the plan"
                )
        room = limit - max(beyond.values(), default=0) + self._count - len(self._kept)
        return Allowance(self._fits, set(self._kept), room)


class Allowance:
    """The keys that a run may change. Strays that the count did not meet all share one `room`."""

    def __init__(self, fits: Callable[[bytes], bool], counted: set[bytes], room: int) -> None:
        self._fits, self._admitted, self._most = fits, counted, len(counted) + room
        self._lock = threading.Lock()

    def admits(self, key: bytes) -> bool:
        if self._fits(key):
            return True
        with self._lock:
            if len(self._admitted) < self._most:
                self._admitted.add(key)
            return key in self._admitted


class HoldUnplanned(Action):
    """Holds back the keys that would change and are not admitted. Later actions count the rest."""

    def __init__(
        self,
        admits: Callable[[bytes], bool],
        conditions: Conditions,
        needs: frozenset[Fact],
        skips: Judge,
    ) -> None:
        self._admits, self._check = admits, next(iter(inspecting(conditions, needs, skips)), None)
        self.sends = self._check is not None

    def commands(self, keys: list[bytes]) -> list[Command]:
        return self._check.commands(keys) if self._check else []

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        changing = self._check.settle(keys, replies).onward if self._check else keys
        held = {key for key in changing if not self._admits(key)}
        onward = [key for key in keys if key not in held]
        return Outcome(failed={UNPLANNED: len(keys) - len(onward)} if held else {}, onward=onward)


def _form(segment: bytes) -> _Form:
    return fold(segment), (len(segment), segment != segment.lower(), bool(_DIGIT.search(segment)))


def _segments(shape: str) -> list[bytes]:
    return unshow(shape).split(b":", MAX_SEGMENTS - 1)


def _regex(segments: list[bytes]) -> bytes:
    return b"(%s)" % b":".join(
        segment_regex(folded, b".*" if at == MAX_SEGMENTS - 1 else b"[^:]*")
        for at, folded in enumerate(segments)
    )


def _masked(shape: str, key: bytes) -> str:
    """A shape with no placeholder is a whole key, and a plan is passed round. A digest pins it."""
    if shape != show(key):
        return shape
    first, *rest = split_key(key)
    masked = show(first + b":<word>" * len(rest)) if rest else "<word>"
    return f"{masked} #{hashlib.sha256(key).hexdigest()[:8]}"


def is_one_key(shape: str) -> bool:
    return bool(_PINNED.fullmatch(shape))


def shapes_in(found: Preview) -> Counter[str]:
    shapes: Counter[str] = Counter()
    for each in found.shapes:
        shapes[_masked(each.shape, each.examples[0]) if each.examples else each.shape] += each.keys
    return shapes


def sampled_matches(found: Preview) -> float:
    return found.matches * found.examined / (found.total or math.inf)


def missed_by_sample(found: Preview) -> int:
    """The most keys that a shape which the preview has not met can have."""
    if not (sampled := sampled_matches(found)):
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
