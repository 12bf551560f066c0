"""Noticing that keys are split by another separator than the audit's."""

import re
from collections import Counter
from dataclasses import dataclass

from keysweep.analysis.key_stats import Usage
from keysweep.keys.folding import ID, fold, split_key
from keysweep.keys.shapes import Shape

_SEPARATORS = (b":", b"|", b"/", b"#", b";", b"~", b"__")
# These also join words, as in `celery-task-meta-<uuid>`, which is a fine shape as it is.
_JOINERS = (b".", b"_", b"-")
_LEAST_SHARE = 0.2
_LEAST_KEYS = 10
_KEYS_PER_NAMESPACE = 3  # a random token can hold a separator too, but its start is not shared


@dataclass(frozen=True)
class OtherSeparator:
    text: bytes
    share: float  # of the keys


def other_separator(top: Shape[Usage], examples: list[bytes]) -> OtherSeparator | None:
    unsplit = [key for key in examples if len(split_key(key, top.separator)) == 1]
    least = max(_LEAST_KEYS, _LEAST_SHARE * len(examples))
    if len(unsplit) < least:
        return None
    for candidates in (_SEPARATORS, _JOINERS if _has_heap(top) else ()):
        counts = {text: _keys_split_by(text, unsplit) for text in candidates}
        if counts and counts[best := max(counts, key=counts.__getitem__)] >= least:
            return OtherSeparator(best, counts[best] / len(examples))
    return None


def _has_heap(top: Shape[Usage]) -> bool:
    """Whether many keys that read like words were given up on, and are one `<id>`."""
    branches = top.branches[0].children
    heaped = sum(b.keys for text, b in branches.items() if text.endswith(ID) and b.has_words)
    return heaped >= _LEAST_SHARE * sum(branch.keys for branch in branches.values())


def _keys_split_by(separator: bytes, keys: list[bytes]) -> int:
    starts = Counter(parts[0] for key in keys if len(parts := split_key(key, separator)) > 1)
    return sum(
        count
        for start, count in starts.items()
        if count >= _KEYS_PER_NAMESPACE and re.fullmatch(rb"[\w.{}-]*", start) and fold(start) != ID
    )
