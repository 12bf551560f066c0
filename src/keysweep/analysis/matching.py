"""Matching the shapes of two audits, which may have grouped the same keys differently.

One audit may have `user:ann` and `user:bob` where the other has `user:<id>`. A segment that only
one of them has is therefore counted under the placeholder that would have taken it in the other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from keysweep.keys import folding
from keysweep.text import show, unshow


@dataclass(frozen=True)
class Match:
    """Shapes of the old and of the new audit that stand for the same keys."""

    shape: str
    old: list[str]
    new: list[str]


@dataclass(frozen=True)
class _Shape:
    text: str
    segments: list[bytes]
    is_new: bool


def match_shapes(old: Iterable[str], new: Iterable[str], separator: str) -> Iterator[Match]:
    """The shapes and the separator are text, as an audit shows them."""
    at = unshow(separator)
    shapes = [
        _Shape(text, unshow(text).split(at, folding.MAX_SEGMENTS - 1), is_new)
        for is_new, texts in ((False, old), (True, new))
        for text in texts
    ]
    for segments, group in _groups(shapes, ()):
        is_alike = len({shape.text for shape in group}) == 1
        yield Match(
            group[0].text if is_alike else show(at.join(segments)),
            [shape.text for shape in group if not shape.is_new],
            [shape.text for shape in group if shape.is_new],
        )


def _groups(
    shapes: list[_Shape], start: tuple[bytes, ...]
) -> Iterator[tuple[tuple[bytes, ...], list[_Shape]]]:
    """These shapes are known to match in their first segments, which are `start`."""
    depth = len(start)
    if ending := [shape for shape in shapes if len(shape.segments) == depth]:
        yield start, ending
    longer = [shape for shape in shapes if len(shape.segments) > depth]
    coarser = _coarser(
        *({s.segments[depth] for s in longer if s.is_new == is_new} for is_new in (False, True))
    )
    by_segment = defaultdict(list)
    for shape in longer:
        segment = shape.segments[depth]
        while segment in coarser:
            segment = coarser[segment]
        by_segment[segment].append(shape)
    for segment, group in by_segment.items():
        yield from _groups(group, (*start, segment))


def _coarser(old: set[bytes], new: set[bytes]) -> dict[bytes, bytes]:
    """For each segment that one audit lacks, the narrowest one in which it may be hidden there."""
    coarser = {}
    for ours, theirs in ((old, new), (new, old)):
        ids = sorted(filter(folding.PLACEHOLDER.search, theirs), key=_narrowest_first)
        for segment in ours - theirs:
            if wider := next((each for each in ids if _covers(each, segment)), None):
                coarser[segment] = wider
    return coarser


def _narrowest_first(segment: bytes) -> tuple[tuple[int, ...], bytes]:
    return folding.specificity(segment), segment


def _covers(wide: bytes, narrow: bytes) -> bool:
    is_wider = _narrowest_first(wide) > _narrowest_first(narrow)  # so no chain leads in a circle
    return is_wider and folding.fits(wide, folding.example_of(narrow))
