"""Patterns with a place for an id, and finding which of many ids a key belongs to.

A key is cut where an id could begin and end, and that piece is looked up in a set. So the cost of
a key does not depend on the number of ids.
"""

import hashlib
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from keysweep import units
from keysweep.keys.folding import ID, KINDS
from keysweep.keys.glob import Glob, any_of
from keysweep.keys.key_template import KeyTemplate
from keysweep.spec import options as opt
from keysweep.text import show, show_lines

_EDGE = re.compile(rb"[^0-9a-zA-Z\x80-\xff]")


def summary(items: Iterable[bytes], unit: str) -> str:
    """What is shown and kept in their place. `LC_ALL=C sort -u | sha256sum` gives the digest."""
    distinct = sorted(set(items))
    digest = hashlib.sha256(show_lines(distinct)).hexdigest()
    return f"{units.keys(len(distinct), unit)} (SHA-256 {digest[:16]})"


class IdPattern:
    def __init__(self, text: bytes) -> None:
        before, after = KeyTemplate.parse(opt.ID_PATTERN, text)
        self.text = text
        self.before, self.after = Glob.parse(before), Glob.parse(after)
        # The literal text on each side of the id.
        self.around = KeyTemplate(self.before.suffix, self.after.prefix)
        is_open = (before and not self.around.before) or (after and not self.around.after)
        if is_open or before.replace(b"\\\\", b"").endswith(b"\\"):
            raise opt.ID_PATTERN.refusal(
                f"{show(text)} has {{}} next to a wildcard or after a backslash, so the id 42 "
                "could take the keys of 420. Put the separator between them, as in 'user:{}:*'"
            )
        self.is_literal = self.before.is_literal and self.after.is_literal
        self.any_id = Glob.parse(before + b"*" + after)
        self._fits_before = any_of([self.before]).fullmatch
        self._fits_after = any_of([self.after]).fullmatch

    def places(self, key: bytes, longest: int) -> Iterator[slice]:
        """Each part of the key that would make it match, if it were an id."""
        left, right = self.around
        last = len(left) if self.before.is_literal else len(key)
        at = key.find(left, 0, last)
        while at >= 0:
            start = at + len(left)
            if self._fits_before(key, 0, start):
                end = key.find(right, start) if right else len(key)
                while 0 <= end <= start + longest:
                    if self._fits_after(key, end):
                        yield slice(start, end)
                    end = key.find(right, end + 1)
            at = key.find(left, at + 1, last)


class Ids:
    """Those of one list or index. It is filled before the run."""

    def __init__(self, patterns: Sequence[IdPattern]) -> None:
        self.patterns = patterns
        self.lines: dict[bytes, int] = {}  # each id, with its first line in a list
        self.found: Counter[bytes] = Counter()  # keys, by id
        self.summary = ""
        self._longest = 0
        # An id's head is all of it up to the first byte that follows {} in any pattern.
        self._head = b"[^%b\n]*+" % re.escape(b"".join({p.around.after[:1] for p in patterns}))
        self._heads: set[bytes] = set()
        self._are_heads_whole = False
        self._fits_any_id = any_of([pattern.any_id for pattern in patterns]).fullmatch
        with_head = (p.before.regex + self._head + p.after.regex for p in patterns)
        self._fits_head = re.compile(b"|".join(with_head), re.DOTALL).fullmatch
        self._find_heads = None
        starts = {pattern.before.prefix for pattern in patterns}
        is_nested = any(a != b and a.startswith(b) for a in starts for b in starts)
        if all(p.before.is_literal and b"\n" not in p.text for p in patterns) and not is_nested:
            any_start = b"|".join(map(re.escape, starts))
            self._find_heads = re.compile(b"\n(?:(?:%b)(%b)|)" % (any_start, self._head)).findall

    def finish(self) -> None:
        self.summary = summary(self.lines, "id")
        self._longest = max(map(len, self.lines), default=0)
        self._heads = set(re.findall(b"\n(%b)" % self._head, b"\n".join([b"", *self.lines])))
        self._are_heads_whole = self._heads == self.lines.keys()

    def _heads_in(self, keys: list[bytes]) -> list[bytes] | None:
        """One for each key, from one search. None unless a key has one place where ids begin."""
        joined = b"\n".join([b"", *keys])
        is_split_right = joined.count(b"\n") == len(keys)
        return self._find_heads(joined) if self._find_heads and is_split_right else None

    def pick(self, keys: list[bytes]) -> list[bytes]:
        if (heads := self._heads_in(keys)) is None:
            likely: Iterator[bytes] = filter(self._fits_any_id, keys)
        else:
            likely = compress(keys, map(self._heads.__contains__, heads))
            if self._are_heads_whole:
                return list(filter(self._fits_head, likely))
        return [key for key in likely if next(self._places(key), None)]

    def _places(self, key: bytes) -> Iterator[slice]:
        for pattern in self.patterns:
            if key.startswith(pattern.before.prefix):
                for place in pattern.places(key, self._longest):
                    if key[place] in self.lines:
                        yield place

    def ids_of(self, keys: list[bytes]) -> list[bytes]:
        """Of keys that it picks."""
        return [key[next(self._places(key))] for key in keys]

    def template_of(self, key: bytes) -> KeyTemplate:
        place = next(self._places(key))
        return KeyTemplate(key[: place.start], key[place.stop :])

    def count(self, keys: list[bytes]) -> None:
        """A key can belong to several: `user:a:b:cart` to both `a` and `a:b`."""
        ids = self._heads_in(keys) if self._are_heads_whole else None
        self.found.update(
            ids or [id for key in keys for id in {key[at] for at in self._places(key)}]
        )

    def hidden(self, key: bytes) -> bytes:
        """With text in place of its ids that any shape masks. An id can look like a word."""
        places = [*self._places(key)]
        # A key can name further ids, as `user:ann:follows:bob` does. Numbers are masked anyway.
        edges = [-1, *(found.start() for found in _EDGE.finditer(key)), len(key)]
        for at, edge in enumerate(edges):
            for end in edges[at + 1 : bisect_right(edges, edge + 1 + self._longest)]:
                if (id := key[edge + 1 : end]) in self.lines and not id.isdigit():
                    places.append(slice(edge + 1, end))
        kept, start = [], 0
        for place in sorted(places, key=lambda each: (each.start, -each.stop)):
            if place.start >= start:
                kept.append(key[start : place.start])
            start = max(start, place.stop)
        return KINDS[ID][1].join([*kept, key[start:]])
