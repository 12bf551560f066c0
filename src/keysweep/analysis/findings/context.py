"""The input that every check gets, and helpers for building a finding."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keysweep.analysis.commands import MAX_SHAPES, Commands
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import Finding
from keysweep.analysis.usage import Amount, Usage, total
from keysweep.keys import units
from keysweep.keys.shapes import Shape

Leaf = tuple[Shape[Usage], Usage]

_DISPOSABLE = re.compile(
    rb"(?<![a-z])(?:sess(?:ions?)?|cached?|caches|te?mp|locks?|rl|rate.?limit(?:er|s)?|throttle"
    rb"|otp|nonces?|csrf|captcha|idempotency|dedupe?|celery-task-meta)(?![a-z])"
)
_PERMANENT = re.compile(rb"(?<![a-z])(?:index(?:es)?|idx|version|config|settings)(?![a-z])")


@dataclass(frozen=True)
class AuditContext:
    stats: KeyStats
    top: Shape[Usage]
    servers: tuple[ServerMemory, ...]
    commands: Commands
    taken_at: float  # Unix time
    is_everything: bool  # no selection narrowed the audit
    is_exact: bool
    show_keys: bool

    @cached_property
    def leaves(self) -> list[Leaf]:
        return self.top.leaves()

    def count(self, keys: float) -> str:
        return f"{round(keys):,}" if self.is_exact else f"about {units.rounded(round(keys))}"


def words_of(shape: Shape[Usage]) -> bytes:
    return re.sub(rb"(?<=[a-z])(?=[A-Z])", b" ", shape.text).lower()


def looks_disposable(shape: Shape[Usage]) -> bool:
    words = words_of(shape)
    return bool(_DISPOSABLE.search(words)) and not _PERMANENT.search(words)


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
