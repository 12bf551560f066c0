"""Old generations of a versioned cache."""

import re
from collections import defaultdict
from collections.abc import Iterator

from keysweep.analysis.commands import patterns_for
from keysweep.analysis.findings.context import AuditContext, finding, parts_of, words_of
from keysweep.analysis.key_stats import Leaf, Usage
from keysweep.analysis.report import Finding
from keysweep.keys.shapes import Shape
from keysweep.text import show

_GENERATION = re.compile(rb"((?:.*[^a-zA-Z0-9])?v)(\d+)|()(\d)", re.DOTALL)  # or Django's `:1:`
_IN_USE_SHARE = 0.02  # of the old one's keys; fewer can be a trial, or Django's incr_version


def old_generations(context: AuditContext) -> Iterator[tuple[Finding, list[Leaf]]]:
    """Each with the shapes that it is about."""
    for parent in context.top.descendants():
        families: dict[bytes, list[tuple[int, Shape[Usage]]]] = defaultdict(list)
        for shape in parent.children():
            found = _GENERATION.fullmatch(shape.segments[-1])
            if found and (found[1] or parent.segments == (b"",)) and shape.branches[-1].children:
                families[found[1] or b""].append((int(found[2] or found[4]), shape))
        for family in families.values():
            *older, newest = (shape for _, shape in sorted(family, key=lambda pair: pair[0]))
            if replaced := [leaf for old in older for leaf in _replaced(old, newest)]:
                yield _finding(context, older, newest, replaced), replaced


def _under(generation: Shape[Usage]) -> dict[tuple[bytes, ...], Leaf]:
    """By the part of the shape that follows the version."""
    leaves = (leaf for child in generation.children() for leaf in child.leaves())
    return {leaf[0].segments[len(generation.segments) :]: leaf for leaf in leaves}


def _replaced(old: Shape[Usage], newest: Shape[Usage]) -> list[Leaf]:
    olds, news = _under(old), _under(newest)
    if b"cache" in words_of(old):
        is_in_use = newest.branches[-1].keys >= _IN_USE_SHARE * old.branches[-1].keys
        return list(olds.values()) if is_in_use else []
    return [olds[tail] for tail in olds if tail in news and _supersedes(news[tail], olds[tail])]


def _supersedes(new: Leaf, old: Leaf) -> bool:
    """Two versions of permanent data may both be in use."""
    expiring, permanent = (old[1].amount(has_ttl=has).keys for has in (True, False))
    is_temporary = expiring > permanent or b"cache" in words_of(old[0])
    return is_temporary and new[1].amount().keys >= _IN_USE_SHARE * (expiring + permanent)


def _finding(
    context: AuditContext, older: list[Shape[Usage]], newest: Shape[Usage], replaced: list[Leaf]
) -> Finding:
    def text(shape: Shape[Usage]) -> str:
        return show(shape.text + shape.separator + b"*")

    shapes = [shape for shape, _ in replaced]
    keys, texts = patterns_for(shapes), tuple(map(str, shapes))
    is_whole = len(replaced) == sum(len(_under(old)) for old in older)
    if is_whole and (context.is_exact or b"cache" in words_of(newest)):
        keys, texts = patterns_for(older, below=True), tuple(map(text, older))
    doubt = "But they may be more than a cache, and both versions may be in use"
    advice, command = context.commands.advise("delete", keys, doubt=doubt)
    return finding(
        parts_of(replaced),
        shapes=texts,
        kind="old-generation",
        severity="waste",
        title="An old generation of a cache is still here",
        reason=f"{text(newest)} is newer. If no running release reads the old keys any more, "
        f"they only hold memory.{advice}",
        command=command,
    )
