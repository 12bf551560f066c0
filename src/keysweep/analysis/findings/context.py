"""The input that every check gets, and helpers for building a finding."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keysweep import units
from keysweep.analysis.commands import MAX_SHAPES, Commands
from keysweep.analysis.key_stats import Amount, KeyStats, Usage, total
from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import Finding
from keysweep.keys.folding import PLACEHOLDER
from keysweep.keys.shapes import Shape

Leaf = tuple[Shape[Usage], Usage]

_DISPOSABLE = re.compile(
    rb"(?<![a-z])(?:sess(?:ions?)?|cached?|caches|te?mp|locks?|rl|rate.?limit(?:er|s)?|throttle"
    rb"|otp|nonces?|csrf|captcha|idempotency|dedupe?|celery-task-meta)(?![a-z])"
)
_WORD = re.compile(rb"[a-z\x80-\xff]+")
_PERMANENT = re.compile(rb"(?<![a-z])(?:index(?:es)?|idx|version|config|settings)(?![a-z])")


@dataclass(frozen=True)
class AuditContext:
    stats: KeyStats
    top: Shape[Usage]
    servers: tuple[ServerMemory, ...]
    commands: Commands
    origin: float  # the Unix time from which expiry times are counted
    is_everything: bool  # no selection narrowed the audit
    is_exact: bool
    show_keys: bool
    misses_field_ttls: bool  # some hashes have them, and the audit could not see which
    other_separator: bytes | None  # by which many of the keys seem to be split

    @cached_property
    def leaves(self) -> list[Leaf]:
        return self.top.leaves()

    def count(self, keys: float) -> str:
        if self.stats.sample_weight > 1:
            return f"about {units.rounded(round(keys))}"
        return f"{round(keys):,}" if self.is_exact else f"at least {round(keys):,}"


def words_of(shape: Shape[Usage]) -> bytes:
    return re.sub(rb"(?<=[a-z])(?=[A-Z])", b" ", shape.text).lower()


def disposable_words(shape: Shape[Usage]) -> set[bytes]:
    return set(_DISPOSABLE.findall(words_of(shape)))


def literal_words(shape: Shape[Usage]) -> list[bytes]:
    return _WORD.findall(PLACEHOLDER.sub(b" ", words_of(shape)))


def queue_words(leaves: list[Leaf]) -> set[bytes]:
    """The words in the names of lists, streams and sorted sets, which job queues are made of."""
    queues = (leaf for leaf in leaves if leaf[1].types & {"list", "stream", "zset"})
    # A queue's own name may have been grouped under `<id>`.
    return {word for s, u in queues for word in (*literal_words(s), *_WORD.findall(u.largest.name))}


def is_beside_queue(shape: Shape[Usage], words: set[bytes]) -> bool:
    """As `bull:cache:7` is beside `bull:cache:wait`, and `cache:7` beside `queue:cache`."""
    return not words.isdisjoint(literal_words(shape)[:1])


def looks_disposable(shape: Shape[Usage]) -> bool:
    return bool(disposable_words(shape)) and not _PERMANENT.search(words_of(shape))


def family_of(shape: Shape[Usage]) -> tuple[bytes, ...]:
    """Named keys side by side, such as `cache:home` and `cache:about`, make one finding."""
    return shape.segments if shape.has_ids else (*shape.segments[:-1], b"*")


def largest_first(
    parts: Iterable[tuple[Shape[Usage], Amount]],
) -> list[tuple[Shape[Usage], Amount]]:
    """The parts that have keys, with the most memory first."""
    return sorted((p for p in parts if p[1].keys), key=lambda p: (-p[1].memory, -p[1].keys))


def finding(parts: list[tuple[Shape[Usage], Amount]], **fields: Any) -> Finding:
    """A finding about these keys. One about naming has no cost, as it wastes no memory."""
    amount = total(*(amount for _, amount in parts))
    measures: dict[str, Any] = {
        "shapes": tuple(str(shape) for shape, _ in parts[:MAX_SHAPES]),
        "keys": round(amount.keys),
        "keys_error": amount.keys_error,
    }
    if fields["severity"] != "naming":
        measures |= {"cost_bytes": round(amount.memory), "cost_error": amount.memory_error}
    return Finding(**measures | fields)
