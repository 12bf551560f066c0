"""Sets that seem to list other keys. A TTL would break them, so they get other advice."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator

from keysweep.analysis.commands import KeyPatterns, patterns_for
from keysweep.analysis.findings.context import (
    AuditContext,
    Leaf,
    disposable_words,
    family_of,
    finding,
    largest_first,
    words_of,
)
from keysweep.analysis.key_stats import Usage
from keysweep.analysis.report import Finding
from keysweep.keys.conditions import Conditions
from keysweep.keys.folding import KINDS, PLACEHOLDER
from keysweep.keys.shapes import Shape
from keysweep.text import show

_TYPES = {"set", "zset"}
# Caches and session stores keep their entries in strings and hashes, and lists of them in sets.
_WORDS = re.compile(
    rb"(?<![a-z])(?:sess(?:ions?)?|cache[ds]?|tags?|index(?:es)?|idx|keys|refs?)(?![a-z])"
)


def index_types(shape: Shape[Usage], usage: Usage) -> set[str]:
    """The types that look like an index under this name. No member is read to make sure."""
    is_likely = disposable_words(shape) and _WORDS.search(words_of(shape))
    return usage.types & _TYPES if is_likely else set()


def indexes(context: AuditContext) -> Iterator[Finding]:
    groups: dict[tuple[str, tuple[bytes, ...]], list[Leaf]] = defaultdict(list)
    for shape, usage in context.leaves:
        for type in sorted(index_types(shape, usage)):
            if usage.amount(type=type, has_ttl=False).keys:
                groups[type, family_of(shape)].append((shape, usage))
    for (type, _), leaves in groups.items():
        parts = largest_first((s, usage.amount(type=type, has_ttl=False)) for s, usage in leaves)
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
    sessions = largest_first(
        (shape, usage.amount())
        for shape, usage in context.leaves
        if b"sess" in words_of(shape) and not usage.types & _TYPES and _ends_in_its_only_id(shape)
    )
    return show(PLACEHOLDER.sub(b"{}", sessions[0][0].text)) if sessions else "{}"


def _ends_in_its_only_id(shape: Shape[Usage]) -> bool:
    return len(PLACEHOLDER.findall(shape.text)) == 1 and shape.text.endswith(tuple(KINDS))
