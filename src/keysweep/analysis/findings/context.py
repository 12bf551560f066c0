"""The input that every check gets, and helpers for building a finding."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from keysweep import units
from keysweep.analysis.commands import MAX_SHAPES, Commands
from keysweep.analysis.key_stats import Amount, KeyStats, Leaf, Usage, total
from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import Finding
from keysweep.keys.shapes import Shape

_DISPOSABLE = re.compile(
    rb"(?<![a-z])(?:sess(?:ions?)?|cached?|caches|te?mp|locks?|rl|rate.?limit(?:er|s)?|throttle"
    rb"|otp|nonces?|csrf|captcha|idempotency|dedupe?|celery-task-meta)(?![a-z])"
)
_PERMANENT = re.compile(rb"(?<![a-z])(?:index(?:es)?|idx|version|config|settings)(?![a-z])")

Part = tuple[Shape[Usage], Amount]  # some or all of the keys of a shape


@dataclass(frozen=True)
class AuditContext:
    stats: KeyStats
    top: Shape[Usage]
    leaves: list[Leaf]  # the shapes to advise on
    servers: tuple[ServerMemory, ...]
    commands: Commands
    origin: float  # the Unix time from which expiry times are counted
    is_everything: bool  # no selection narrowed the audit
    is_exact: bool
    show_keys: bool
    misses_field_ttls: bool  # some hashes have them, and the audit could not see which
    other_separator: bytes | None  # by which many of the keys seem to be split

    def count(self, keys: float) -> str:
        if self.stats.sample_weight > 1:
            return f"about {units.rounded(round(keys))}"
        return f"{round(keys):,}" if self.is_exact else f"at least {round(keys):,}"


def words_of(shape: Shape[Usage]) -> bytes:
    return re.sub(rb"(?<=[a-z])(?=[A-Z])", b" ", shape.text).lower()


def disposable_words(shape: Shape[Usage]) -> set[bytes]:
    """None for the keys of a Bull queue, even one that is called `cache-warmup`."""
    is_job = any({b"id", b"meta"} <= branch.children.keys() for branch in shape.branches[2:-1])
    return set() if is_job else set(_DISPOSABLE.findall(words_of(shape)))


def looks_disposable(shape: Shape[Usage]) -> bool:
    return bool(disposable_words(shape)) and not _PERMANENT.search(words_of(shape))


def largest_first(parts: Iterable[Part]) -> list[Part]:
    """The parts that have keys, with the most memory first."""
    return sorted((p for p in parts if p[1].keys), key=lambda p: (-p[1].memory, -p[1].keys))


def parts_of(
    leaves: Iterable[Leaf], *, type: str | None = None, has_ttl: bool | None = None
) -> list[Part]:
    return largest_first((shape, u.amount(type=type, has_ttl=has_ttl)) for shape, u in leaves)


def finding(parts: list[Part], **fields: Any) -> Finding:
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
