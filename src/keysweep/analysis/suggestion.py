"""`audit --suggest-policy`: a starting policy, which passes today, and gives `enforce` no work."""

import json
import math
import re

from keysweep import units
from keysweep.analysis.findings.context import looks_disposable
from keysweep.analysis.findings.ttls import index_types
from keysweep.analysis.key_stats import Leaf, Usage
from keysweep.keys.folding import ID, JAVA_FOLDED, MAX_SEGMENTS, PLACEHOLDER
from keysweep.keys.glob import escape
from keysweep.keys.policy import Pattern
from keysweep.keys.shapes import Shape
from keysweep.storage.policy_file import VERSION

_MAX_RULES = 50
_MAX_PROTECTED = 10
_MIN_LIMIT_BYTES = 1_000_000


def suggest_policy(top: Shape[Usage], *, has_sizes: bool) -> str:
    leaves = sorted(top.leaves(), key=lambda leaf: -leaf[1].amount().keys)
    lines = ["# Made by `keysweep audit --suggest-policy`. Review it, then keep it with your code."]
    lines += [f"version = {VERSION}"]
    if top.separator != b":":
        lines += [f"separator = {json.dumps(top.separator.decode('utf-8', 'replace'))}"]
    lines += ["", "# Every key must start with one of these.", "namespaces = ["]
    for text in sorted({_pattern(namespace) for namespace in _namespaces(top)}):
        lines += [f"    {_quoted(text)}," + ("  # allows any key" if text == ID.decode() else "")]
    lines += ["]", "", "# No keysweep command changes these. The ones below never expire."]
    lines += ["protected = [", *(f"    # {_quoted(text)}," for text in _permanent(top)), "]"]
    if has_sizes:
        largest = max((usage.largest.size for _, usage in leaves), default=0)
        limit = max(_MIN_LIMIT_BYTES, 10 ** math.ceil(math.log10(2 * largest or 1)))
        lines += ["", f'max_size = "{units.size(limit).replace(" ", "")}"']
    for leaf in [leaf for leaf in leaves if _should_expire(leaf)][:_MAX_RULES]:
        lines += ["", *_rule(leaf, leaves)]
    return "\n".join(lines) + "\n"


def _namespaces(top: Shape[Usage]) -> list[Shape[Usage]]:
    """Django's keys start with an empty segment, so the version after it is the namespace."""
    shapes = []
    for shape in top.children():
        is_unnamed = not shape.text and not shape.branches[-1].load
        shapes += shape.children() if is_unnamed else [shape]
    return shapes


def _permanent(top: Shape[Usage]) -> list[str]:
    return [
        _pattern(shape) + (f"{_glob(top.separator)}*" if shape.branches[-1].load is None else "")
        for shape in sorted(_namespaces(top), key=lambda shape: -shape.branches[-1].keys)
        if shape.text != ID
        and not any(usage.longest_ttl_ms or looks_disposable(s) for s, usage in shape.leaves())
    ][:_MAX_PROTECTED]


def _should_expire(leaf: Leaf) -> bool:
    """By what the application does. A name proves nothing."""
    shape, usage = leaf
    if usage.with_field_ttls.keys or index_types(shape, usage):
        return False  # `check` would ask for a TTL on the key itself, which these must not get
    return shape.has_ids and usage.amount(has_ttl=True).keys > usage.amount(has_ttl=False).keys


def _rule(leaf: Leaf, leaves: list[Leaf]) -> list[str]:
    shape, usage = leaf
    regex = re.compile(Pattern.parse(_pattern(shape).encode(), shape.separator).regex, re.DOTALL)
    others = [s for s, u in leaves if u is not usage and regex.fullmatch(u.largest.name)]
    lines = ["[[rule]]", f"match = {_quoted(_pattern(shape))}"]
    if others:
        lines += [f"except = [{', '.join(_quoted(_pattern(other)) for other in others)}]"]
    lines += ["require_ttl = true"]
    # Never in force: `enforce` would make keys expire that are meant to live longer, or for ever.
    longest = units.round_ttl(usage.longest_ttl_ms / 1000)
    lines += [f'# max_ttl = "{longest}"  # a guess from today\'s keys; `enforce` would impose it']
    if permanent := round(usage.amount(has_ttl=False).keys):
        why = f"# Without a TTL now: {units.keys(permanent)}. "
        why += "Unless that is meant, fix it, then uncomment this rule."
        return [why, *(f"# {line}" for line in lines)]
    return lines


def _pattern(shape: Shape[Usage]) -> str:
    pieces = [_glob(piece) for piece in PLACEHOLDER.split(shape.text)]
    kinds = [kind.decode() for kind in PLACEHOLDER.findall(shape.text)]
    if len(shape.segments) == MAX_SEGMENTS:
        kinds = [kind.replace("<id>", "*") for kind in kinds]  # the last segment holds the rest
    text = "".join(map(str.__add__, pieces, [*kinds, ""]))
    # The policy reader rejects a space or separator at either end as a typo, so escape it.
    separator = re.escape(shape.separator.decode("utf-8", "replace")[-1])
    return re.sub(rf"\A |[ {separator}]\Z", lambda found: f"[\\{found[0]}]", text)


def _glob(literal: bytes) -> str:
    """TOML is text, so other bytes become wildcards."""
    escaped = escape(literal).replace(escape(JAVA_FOLDED), JAVA_FOLDED).replace(b"<", b"[<]")
    chars = escaped.decode("utf-8", "surrogateescape")
    return "".join(
        char if char.isprintable() else "?" * len(char.encode("utf-8", "surrogateescape"))
        for char in chars
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
