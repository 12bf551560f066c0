"""Shapes. A shape is a key with its ids replaced by placeholders, such as `user:<int>:cart`.

Ids can be secrets, such as session tokens. Shapes are safe to show.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic

from keysweep.keys import folding
from keysweep.keys.folding import PLACEHOLDER, split_key
from keysweep.keys.shape_tree import Branch, ShapeTree, T
from keysweep.text import show

_MAX_MASKED_BYTES = 40


@dataclass(frozen=True)
class Shape(Generic[T]):
    """A node of a finished ShapeTree, with the path that leads to it."""

    separator: bytes
    segments: tuple[bytes, ...]
    branches: tuple[Branch[T], ...]  # the root, then one for each segment

    @classmethod
    def top(cls, tree: ShapeTree[T]) -> "Shape[T]":
        return cls(tree.separator, (), (tree.finish(),))

    @property
    def text(self) -> bytes:
        return self.separator.join(self.segments)

    def __str__(self) -> str:
        return show(self.text)

    @property
    def has_ids(self) -> bool:
        return any(branch.is_id for branch in self.branches)

    def children(self) -> "list[Shape[T]]":
        return [
            Shape(self.separator, (*self.segments, folded), (*self.branches, child))
            for folded, child in self.branches[-1].children.items()
        ]

    def descendants(self) -> "Iterator[Shape[T]]":
        yield self
        for child in self.children():
            yield from child.descendants()

    def leaves(self) -> "list[tuple[Shape[T], T]]":
        """The shapes at which keys end, here and below, each with its collected data."""
        return [(s, load) for s in self.descendants() if (load := s.branches[-1].load) is not None]

    def masked(self, key: bytes) -> str:
        """A key of this shape, with a # for each byte of its ids. Punctuation is kept."""
        pairs = zip(split_key(key, self.separator), self.segments, strict=False)
        return show(self.separator.join(_masked(segment, folded) for segment, folded in pairs))


@dataclass(frozen=True)
class Group:
    shape: Shape[list[bytes]]
    keys: list[bytes]
    hidden: Callable[[bytes], bytes] = bytes

    def __str__(self) -> str:
        return str(self.shape)

    def masked(self, key: bytes) -> str:
        return self.shape.masked(self.hidden(key))


def group_by_shape(
    keys: Iterable[bytes], typed: Iterable[bytes] = (), hidden: Callable[[bytes], bytes] = bytes
) -> list[Group]:
    """The keys in groups of one shape each, largest first. `typed` text is never masked.

    `hidden` rewrites a key whose ids are known, so that they are masked whatever they look like.
    """
    keys = list(keys)
    tree = ShapeTree[list[bytes]](list, words=typed_words(typed, b":"))
    for key, members in zip(keys, tree.place(list(map(hidden, keys))), strict=True):
        members.append(key)
    groups = [Group(shape, members, hidden) for shape, members in Shape.top(tree).leaves()]
    return sorted(groups, key=lambda group: (-len(group.keys), group.shape.segments))


def typed_words(starts: Iterable[bytes], separator: bytes) -> list[bytes]:
    """The whole segments in the literal starts of patterns."""
    return [segment for start in starts for segment in split_key(start, separator)[:-1]]


def shape_of(key: bytes) -> str:
    """The shape of a key on its own. An id that looks like a word is found only among others."""
    return str(group_by_shape([key])[0])


def around_ids(text: bytes) -> list[bytes]:
    """The pieces of a key, or of its start, that lie between its ids."""
    return PLACEHOLDER.split(b":".join(map(folding.fold, split_key(text))))


def _masked(segment: bytes, folded: bytes) -> bytes:
    head, *rest = PLACEHOLDER.split(folded)
    if not rest:
        return segment
    hidden = segment[len(head) : len(segment) - len(rest[-1])]
    marks = re.sub(rb"[^-.@]", b"#", hidden[:_MAX_MASKED_BYTES])  # stars would pass for a pattern
    if len(hidden) > _MAX_MASKED_BYTES:
        marks += b"..."
    return head + marks + rest[-1]
