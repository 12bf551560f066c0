"""The statistics of an audit: keys and memory by shape, and when the keys will expire."""

import math
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from keysweep.actions.inspecting import SOME_FIELDS, FieldTtls
from keysweep.analysis import naming
from keysweep.analysis.timeline import Timeline
from keysweep.keys.conditions import BIG_KEY_BYTES, Columns
from keysweep.keys.ids import Ids
from keysweep.keys.shape_tree import ShapeTree
from keysweep.keys.shapes import Shape

TTL_EDGES_S = {
    "1m": 60,
    "10m": 600,
    "1h": 3600,
    "6h": 21_600,
    "1d": 86_400,
    "7d": 604_800,
    "30d": 2_592_000,
}
Z_95 = 1.96

BIG = "big"
_EDGES_MS = [seconds * 1000 for seconds in TTL_EDGES_S.values()]
_MAX_NAME_BYTES = 1024  # kept of each shape's largest key
_EXAMPLES = 1000


@dataclass(slots=True)
class Amount:
    """A number of keys and their memory. A sampled key stands for `weight` keys."""

    keys: float = 0
    memory: float = 0
    keys_variance: float = 0
    memory_variance: float = 0

    def add(self, weight: float, size: int) -> None:
        self.keys += weight
        self.memory += weight * size
        if weight > 1:
            self.keys_variance += weight * (weight - 1)
            self.memory_variance += weight * (weight - 1) * size * size

    def extend(self, other: "Amount") -> None:
        self.keys += other.keys
        self.memory += other.memory
        self.keys_variance += other.keys_variance
        self.memory_variance += other.memory_variance

    @property
    def keys_error(self) -> int:
        return math.ceil(Z_95 * math.sqrt(self.keys_variance))

    @property
    def memory_error(self) -> int:
        return math.ceil(Z_95 * math.sqrt(self.memory_variance))


def total(*amounts: Amount) -> Amount:
    result = Amount()
    for amount in amounts:
        result.extend(amount)
    return result


class Largest(NamedTuple):
    size: int = -1
    type: str = ""
    name: bytes = b""


# Marks for hashes that have no TTL of their own. The first kind is counted as expiring.
ALL_FIELDS_EXPIRE, SOME_FIELDS_EXPIRE = "all fields expire", "some fields expire"

NO_TTL = -1
Bin = tuple[str, int]  # a type, and an index into TTL_EDGES_S or NO_TTL


@dataclass(slots=True)
class Usage:
    by_type_and_ttl: defaultdict[Bin, Amount] = field(default_factory=lambda: defaultdict(Amount))
    # The keys with something to report: a flawed name, a large size, a broken policy rule.
    marked: defaultdict[Hashable, Amount] = field(default_factory=lambda: defaultdict(Amount))
    largest: Largest = field(default_factory=Largest)
    # The earliest and the latest expiry time, counted from the start of the audit.
    first_ms: float = math.inf
    last_ms: float = -math.inf
    longest_ttl_ms: int = 0

    def extend(self, other: "Usage") -> None:
        for type_and_ttl, amount in other.by_type_and_ttl.items():
            self.by_type_and_ttl[type_and_ttl].extend(amount)
        for mark, amount in other.marked.items():
            self.marked[mark].extend(amount)
        self.largest = max(self.largest, other.largest)
        self.first_ms = min(self.first_ms, other.first_ms)
        self.last_ms = max(self.last_ms, other.last_ms)
        self.longest_ttl_ms = max(self.longest_ttl_ms, other.longest_ttl_ms)

    def count_as_one(self) -> None:
        """A shape with no id is one key, whatever a sampled key stands for elsewhere."""
        for amount in (*self.by_type_and_ttl.values(), *self.marked.values()):
            amount.keys, amount.memory = 1, self.largest.size
            amount.keys_variance = amount.memory_variance = 0

    @property
    def types(self) -> set[str]:
        return {type for type, _ in self.by_type_and_ttl}

    @property
    def with_field_ttls(self) -> Amount:
        marks = (ALL_FIELDS_EXPIRE, SOME_FIELDS_EXPIRE)
        return total(*(self.marked[mark] for mark in marks if mark in self.marked))

    def amount(self, *, type: str | None = None, has_ttl: bool | None = None) -> Amount:
        return total(
            *(
                amount
                for (its_type, ttl), amount in self.by_type_and_ttl.items()
                if type in (None, its_type) and has_ttl in (None, ttl != NO_TTL)
            )
        )


Leaf = tuple[Shape[Usage], Usage]


@dataclass(frozen=True)
class WorstFlaw:
    """Marks the keys whose most serious flaw is this one."""

    flaw: naming.Flaw


class KeyStats:
    """Thread-safe: every shard worker adds its own batches."""

    def __init__(self, separator: bytes, words: list[bytes], ids: Ids | None = None) -> None:
        """The `ids` are masked in every name."""
        self._ids = ids
        self.tree = ShapeTree(Usage, separator, words)
        self.timeline = Timeline()
        self.sample_weight = 1.0  # how many keys one sampled key stands for
        self.examples: list[bytes] = []  # the first keys, which come in no order of name
        self._lock = threading.Lock()

    def add(
        self, found: Columns, field_ttls: FieldTtls, at_ms: int, weights: Sequence[float] = ()
    ) -> None:
        """`at_ms` is when the keys were measured, counted from the start of the audit."""
        if ids := self._ids:
            found = found._replace(keys=list(map(ids.hidden, found.keys)))
            field_ttls = {ids.hidden(key): ttl for key, ttl in field_ttls.items()}
        keys = found.keys
        may_be_flawed = naming.may_be_flawed(keys)
        with self._lock:
            self.examples += (k[:_MAX_NAME_BYTES] for k in keys[: _EXAMPLES - len(self.examples)])
            by_second = self.timeline.by_second
            rows = zip(*found, self.tree.place(keys), weights or repeat(1), strict=False)
            for name, type, ttl_ms, _, size, usage, weight in rows:
                if field_ttls and ttl_ms < 0 and name in field_ttls:
                    if field_ttls[name] == SOME_FIELDS:
                        usage.marked[SOME_FIELDS_EXPIRE].add(weight, size)
                    else:
                        usage.marked[ALL_FIELDS_EXPIRE].add(weight, size)
                        ttl_ms = field_ttls[name]
                ttl_bin = NO_TTL if ttl_ms < 0 else bisect_left(_EDGES_MS, ttl_ms)
                amount = usage.by_type_and_ttl[type, ttl_bin]
                if weights:
                    amount.add(weight, size)
                else:  # the same without a call, which is a tenth of a full audit's time
                    amount.keys += 1
                    amount.memory += size
                if ttl_ms >= 0:
                    expires_at_ms = at_ms + ttl_ms
                    by_second[expires_at_ms // 1000] += weight
                    if not usage.first_ms <= expires_at_ms <= usage.last_ms:
                        usage.first_ms = min(usage.first_ms, expires_at_ms)
                        usage.last_ms = max(usage.last_ms, expires_at_ms)
                    if ttl_ms > usage.longest_ttl_ms:
                        usage.longest_ttl_ms = ttl_ms
                if size > usage.largest[0]:
                    usage.largest = Largest(size, type, name[:_MAX_NAME_BYTES])
                if size > BIG_KEY_BYTES:
                    usage.marked[BIG].add(weight, size)
                if may_be_flawed and (flaws := naming.flaws_in_text(name)):
                    for mark in (*flaws, WorstFlaw(flaws[0])):
                        usage.marked[mark].add(weight, size)
            self.timeline.compact()
