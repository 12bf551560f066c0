"""Names that make a keyspace hard to work on. A conventional one gets no finding here."""

from collections import defaultdict
from collections.abc import Iterator

from keysweep.analysis import naming
from keysweep.analysis.census import Gravest
from keysweep.analysis.commands import Keys, keys_of
from keysweep.analysis.findings.evidence import Evidence, dearest, finding
from keysweep.analysis.report import Finding
from keysweep.analysis.usage import Amount, Usage
from keysweep.keys.shapes import Shape

_QUEUE_TYPES = {"list", "set", "zset", "stream"}


def flawed_names(evidence: Evidence) -> Iterator[Finding]:
    for flaw in naming.IN_THE_TEXT:
        if any(Gravest(flaw) in usage.marked for _, usage in evidence.leaves):
            parts = dearest((s, u.marked[flaw]) for s, u in evidence.leaves if flaw in u.marked)
            yield _flawed(evidence, flaw, parts, Keys((b"*",), flaw.regex))
    for flaw, shapes in (
        (naming.NO_NAMESPACE, _without_namespace(evidence)),
        (naming.MIXED_CASE, _in_mixed_case(evidence)),
    ):
        if parts := dearest((shape, usage.amount()) for shape, usage in shapes):
            yield _flawed(evidence, flaw, parts, keys_of([shape for shape, _ in parts]))


def _flawed(
    evidence: Evidence,
    flaw: naming.Flaw,
    parts: list[tuple[Shape[Usage], Amount]],
    keys: Keys | None,
) -> Finding:
    command = evidence.commands.write("scan", keys)
    fields = {"kind": flaw.kind, "title": flaw.title, "reason": flaw.reason}
    return finding(parts, severity="naming", command=command, **fields)


def _without_namespace(evidence: Evidence) -> Iterator[tuple[Shape[Usage], Usage]]:
    for shape, usage in evidence.leaves:
        # Task queues go by a bare word; and `shop` beside `shop:1` is the head of a namespace.
        is_usual = shape.text[:1].isalpha() and (usage.types <= _QUEUE_TYPES or shape.children())
        has_graver = any(isinstance(mark, Gravest) for mark in usage.marked) and not shape.has_ids
        if naming.lacks_namespace(shape.segments) and not (is_usual or has_graver):
            yield shape, usage


def _in_mixed_case(evidence: Evidence) -> list[tuple[Shape[Usage], Usage]]:
    """Second spellings of one word; and capitals in a namespace, where lower case is the rule."""
    odd: list[Shape[Usage]] = []
    for parent in evidence.top.walk():
        spellings = defaultdict(list)
        for shape in parent.children():
            spellings[shape.segments[-1].lower()].append(shape)
        for shapes in spellings.values():
            odd += sorted(shapes, key=_usualness)[:-1]
    namespaces = evidence.top.children()
    mixed = [shape for shape in namespaces if naming.has_mixed_case(shape.segments[0])]
    if 2 * len(mixed) <= len(namespaces):
        odd += mixed
    return list({leaf[0].segments: leaf for shape in odd for leaf in shape.leaves()}.values())


def _usualness(shape: Shape[Usage]) -> tuple[bool, int]:
    return shape.segments[-1].islower(), shape.branches[-1].keys
