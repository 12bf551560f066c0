"""Keys that lack a TTL."""

from collections import defaultdict
from collections.abc import Iterator

from keysweep import units
from keysweep.analysis.commands import patterns_for
from keysweep.analysis.findings.context import (
    AuditContext,
    Leaf,
    family_of,
    finding,
    largest_first,
    looks_disposable,
)
from keysweep.analysis.findings.indexes import index_types
from keysweep.analysis.key_stats import Usage
from keysweep.analysis.report import Finding
from keysweep.keys.conditions import Conditions
from keysweep.keys.shapes import Shape


def lost_ttls(context: AuditContext) -> Iterator[Finding]:
    for shape, usage in filter(_has_lost_ttls, context.leaves):
        wiped, kept = (usage.amount(type="string", has_ttl=has) for has in (False, True))
        only = Conditions(type="string" if len(usage.types) > 1 else None, no_ttl=True)
        advice, command = _backfill(context, [(shape, usage)], only)
        yield finding(
            [(shape, wiped)],
            kind="lost-ttl",
            severity="waste",
            title="Some keys may have lost their TTL",
            reason=f"{context.count(kept.keys).capitalize()} strings of this shape have a TTL and "
            "these have none. The usual cause is a plain SET, which removes the TTL. If so, make "
            f"the application write with SET ... EX, and update with KEEPTTL.{advice}",
            command=command,
        )


def _has_lost_ttls(leaf: Leaf) -> bool:
    wiped, kept = (leaf[1].amount(type="string", has_ttl=has).keys for has in (False, True))
    return 0 < wiped < kept


def missing_ttls(context: AuditContext) -> Iterator[Finding]:
    groups: dict[tuple[str | None, tuple[bytes, ...]], list[Leaf]] = defaultdict(list)
    for leaf in context.leaves:
        shape, usage = leaf
        is_bare_word = len(shape.segments) == 1 and not shape.has_ids
        if is_bare_word or not looks_disposable(shape) or _has_lost_ttls(leaf):
            continue
        exempt = _exempt_types(context, shape, usage)
        # None stands for every type. Otherwise each needs its own command, with --type.
        for type in sorted(usage.types - exempt) if exempt else [None]:
            if usage.amount(type=type, has_ttl=False).keys:
                groups[type, family_of(shape)].append(leaf)
    for (type, _), leaves in groups.items():
        # One or two keys such as `cache:hits` may well be counters.
        if len(leaves) > 2 or leaves[0][0].has_ids:
            advice, command = _backfill(context, leaves, Conditions(type=type, no_ttl=True))
            yield finding(
                largest_first((s, usage.amount(type=type, has_ttl=False)) for s, usage in leaves),
                kind="no-ttl",
                severity="waste",
                title="Keys that look temporary have no TTL",
                reason="Their name suggests that they are temporary, but nothing will ever remove "
                f"them. If so, make the application set a TTL with each value.{advice}",
                command=command,
            )


def _exempt_types(context: AuditContext, shape: Shape[Usage], usage: Usage) -> set[str]:
    """A TTL on the key would break an index, and could remove a hash's fields before their time."""
    may_have_field_ttls = usage.with_field_ttls.keys or context.misses_field_ttls
    return index_types(shape, usage) | (usage.types & {"hash"} if may_have_field_ttls else set())


def _backfill(
    context: AuditContext, leaves: list[Leaf], only: Conditions
) -> tuple[str, str | None]:
    """Advice, and a listing: an audit cannot tell a missing TTL from one left out on purpose."""
    longest_s = max(usage.longest_ttl_ms for _, usage in leaves) / 1000
    options = ("--ttl", units.round_ttl(longest_s) if longest_s else "DURATION", "--spread", "auto")
    keys = patterns_for([shape for shape, _ in leaves])
    doubt = "But having no TTL may be meant, as for a ban"
    return context.commands.advise("expire", keys, options, only, doubt=doubt)
