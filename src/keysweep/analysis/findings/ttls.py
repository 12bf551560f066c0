"""Keys that lack a TTL. One would break a set that lists other keys, so those get other advice."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from keysweep import units
from keysweep.analysis.commands import KeyPatterns, patterns_for
from keysweep.analysis.findings.context import (
    AuditContext,
    disposable_words,
    finding,
    looks_disposable,
    parts_of,
    words_of,
)
from keysweep.analysis.key_stats import Leaf, Usage
from keysweep.analysis.report import Finding
from keysweep.keys.conditions import Conditions
from keysweep.keys.folding import KINDS, PLACEHOLDER
from keysweep.keys.shapes import Shape
from keysweep.text import show

_INDEX_TYPES = {"set", "zset"}
# Caches and session stores keep their entries in strings and hashes, and lists of them in sets.
_INDEX_WORDS = re.compile(
    rb"(?<![a-z])(?:sess(?:ions?)?|cache[ds]?|tags?|index(?:es)?|idx|keys|refs?)(?![a-z])"
)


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


def _by_family(
    leaves: Iterable[Leaf], types_of: Callable[[Shape[Usage], Usage], Iterable[str | None]]
) -> list[tuple[str | None, list[Leaf]]]:
    """For each of those types, the shapes that have such keys with no TTL.

    Named keys side by side, such as `cache:home` and `cache:about`, make one finding.
    """
    families = defaultdict(list)
    for shape, usage in leaves:
        family = shape.segments if shape.has_ids else (*shape.segments[:-1], b"*")
        for type in types_of(shape, usage):
            if usage.amount(type=type, has_ttl=False).keys:
                families[type, family].append((shape, usage))
    return [(type, members) for (type, _), members in families.items()]


def missing_ttls(context: AuditContext) -> Iterator[Finding]:
    def temporary_types(shape: Shape[Usage], usage: Usage) -> Iterable[str | None]:
        is_bare_word = len(shape.segments) == 1 and not shape.has_ids
        if is_bare_word or not looks_disposable(shape) or _has_lost_ttls((shape, usage)):
            return []
        exempt = _exempt_types(context, shape, usage)
        # None stands for every type. Otherwise each needs its own command, with --type.
        return sorted(usage.types - exempt) if exempt else [None]

    for type, leaves in _by_family(context.leaves, temporary_types):
        # One or two keys such as `cache:hits` may well be counters.
        if len(leaves) > 2 or leaves[0][0].has_ids:
            advice, command = _backfill(context, leaves, Conditions(type=type, no_ttl=True))
            yield finding(
                parts_of(leaves, type=type, has_ttl=False),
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


def index_types(shape: Shape[Usage], usage: Usage) -> set[str]:
    """The types that look like an index under this name. No member is read to make sure."""
    is_likely = disposable_words(shape) and _INDEX_WORDS.search(words_of(shape))
    return usage.types & _INDEX_TYPES if is_likely else set()


def indexes(context: AuditContext) -> Iterator[Finding]:
    for type, leaves in _by_family(context.leaves, lambda *leaf: sorted(index_types(*leaf))):
        parts = parts_of(leaves, type=type, has_ttl=False)
        keys, only = patterns_for([s for s, _ in parts]), Conditions(type=type, no_ttl=True)
        template = shlex.quote(_template(context, parts[0][0]))
        yield finding(
            parts,
            kind="index-without-ttl",
            severity="waste",
            title="Sets that look like an index may hold dead members",
            reason="These sets seem to list other keys, as a cache's tags do. An index must "
            "outlive the keys in it, so do not make it expire. But it keeps a member after that "
            "key has gone. The command lists the sets. To list their members that name no key, "
            f"run `keysweep members {_as_option(keys)} --dangling {template}`, where {{}} stands "
            "for a member. That template is a guess: if it is wrong, live members are listed too. "
            "If the listing is right, add `--delete --backup FILE`.",
            cost_bytes=0,  # how much of it is dead is not known
            cost_error=0,
            command=context.commands.write("scan", keys, narrowed=only),
        )


def _as_option(keys: KeyPatterns | None) -> str:
    """Only for globs within one namespace, which can be typed as they are."""
    globs = [show(glob) for glob in keys.globs] if keys and keys.namespace is not None else []
    if not globs or any(glob.startswith(('"', "-")) for glob in globs):
        return "KEY"
    return " ".join(f"--keys {shlex.quote(glob)}" for glob in globs)


def _template(context: AuditContext, index: Shape[Usage]) -> str:
    """An index of sessions usually holds their ids, and that of a cache whole keys."""
    if b"sess" not in words_of(index):
        return "{}"
    sessions = parts_of(
        (shape, usage)
        for shape, usage in context.leaves
        if b"sess" in words_of(shape)
        and not usage.types & _INDEX_TYPES
        and _ends_in_its_only_id(shape)
    )
    return show(PLACEHOLDER.sub(b"{}", sessions[0][0].text)) if sessions else "{}"


def _ends_in_its_only_id(shape: Shape[Usage]) -> bool:
    return len(PLACEHOLDER.findall(shape.text)) == 1 and shape.text.endswith(tuple(KINDS))
