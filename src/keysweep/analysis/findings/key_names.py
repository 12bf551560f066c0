"""Key names that make a keyspace hard to work with."""

from collections import defaultdict
from collections.abc import Iterator

from keysweep.analysis import naming
from keysweep.analysis.commands import KeyPatterns, patterns_for
from keysweep.analysis.findings.context import AuditContext, Part, finding, largest_first, parts_of
from keysweep.analysis.key_stats import Leaf, Usage, WorstFlaw
from keysweep.analysis.report import Finding
from keysweep.keys.shapes import Shape

_QUEUE_TYPES = {"list", "set", "zset", "stream"}


def flawed_names(context: AuditContext) -> Iterator[Finding]:
    for flaw in naming.TEXT_FLAWS:
        if any(WorstFlaw(flaw) in usage.marked for _, usage in context.leaves):
            flawed = [(shape, usage) for shape, usage in context.leaves if flaw in usage.marked]
            parts = largest_first((shape, usage.marked[flaw]) for shape, usage in flawed)
            is_whole = context.is_exact and all(u.marked[flaw] == u.amount() for _, u in flawed)
            by_shape = patterns_for([shape for shape, _ in parts]) if is_whole else None
            yield _flawed(context, flaw, parts, KeyPatterns((b"*",), flaw.regex), by_shape)
    for flaw, shapes in (
        (naming.NO_NAMESPACE, _without_namespace(context)),
        (naming.MIXED_CASE, _in_mixed_case(context)),
    ):
        if parts := parts_of(shapes):
            yield _flawed(context, flaw, parts, patterns_for([shape for shape, _ in parts]))


def _flawed(
    context: AuditContext, flaw: naming.Flaw, parts: list[Part], *ways: KeyPatterns | None
) -> Finding:
    commands = filter(None, (context.commands.write("scan", keys) for keys in ways))
    command = min(commands, key=len, default=None)
    fields = {"kind": flaw.kind, "title": flaw.title, "reason": flaw.reason}
    return finding(parts, severity="naming", command=command, **fields)


def _without_namespace(context: AuditContext) -> Iterator[Leaf]:
    for shape, usage in context.leaves:
        # A bare word is normal for a task queue, and for `shop` when `shop:1` exists too.
        is_usual = shape.text[:1].isalpha() and (usage.types <= _QUEUE_TYPES or shape.children())
        has_worse_flaw = not shape.has_ids and any(isinstance(m, WorstFlaw) for m in usage.marked)
        is_unsplit = context.other_separator and context.other_separator in usage.largest.name
        is_excused = is_usual or has_worse_flaw or is_unsplit
        if naming.lacks_namespace(shape.segments) and not is_excused:
            yield shape, usage


def _in_mixed_case(context: AuditContext) -> list[Leaf]:
    """The rarer spellings of a word, and mixed-case namespaces unless most are like that."""
    odd: list[Shape[Usage]] = []
    for parent in context.top.descendants():
        spellings = defaultdict(list)
        for shape in parent.children():
            spellings[shape.segments[-1].lower()].append(shape)
        for shapes in spellings.values():
            odd += sorted(shapes, key=_preference)[:-1]
    namespaces = context.top.children()
    mixed = [shape for shape in namespaces if naming.has_mixed_case(shape.segments[0])]
    if 2 * len(mixed) <= len(namespaces):
        odd += mixed
    return list({leaf[0].segments: leaf for shape in odd for leaf in shape.leaves()}.values())


def _preference(shape: Shape[Usage]) -> tuple[bool, int]:
    return shape.segments[-1].islower(), shape.branches[-1].keys
