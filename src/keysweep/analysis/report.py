"""The results of `audit` and `check`. An audit can be saved as JSON, so it has a version."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from keysweep.analysis.memory import Database, ServerMemory
from keysweep.engine.events import RULED_OUT, Result

FORMAT = 1
MEASURED = "measured"  # the reason under which a result's `skipped` has the keys that were counted


def unjudged_in(skipped: Mapping[str, int]) -> dict[str, int]:
    """By reason, the keys of which a filter could not tell whether they match."""
    return {why: keys for why, keys in skipped.items() if why not in (MEASURED, RULED_OUT)}


@dataclass(frozen=True, kw_only=True)
class LargestKey:
    name: str  # masked, unless the audit was asked to show keys
    type: str
    memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class ShapeReport:
    """One shape, or a group of shapes with a common prefix. Each error is half a 95% interval."""

    shape: str
    keys: int
    keys_error: int
    memory_bytes: int
    memory_error: int
    no_ttl: int  # keys that never expire. A hash expires if all of its fields do
    no_ttl_error: int
    no_ttl_bytes: int  # their memory
    no_ttl_bytes_error: int
    field_ttls: int  # hashes with no TTL of their own, but with one on some or all fields
    types: Mapping[str, int]
    ttls: Mapping[str, int]  # keys by the longest TTL of their bin: "1m" ... "30d", "more"
    largest: LargestKey | None
    children: tuple["ShapeReport", ...] = ()  # the most memory first

    def leaves(self) -> list["ShapeReport"]:
        """The shapes themselves, without the groups."""
        if self.children or not self.keys:
            return [leaf for child in self.children for leaf in child.leaves()]
        return [self]


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    severity: Literal["risk", "waste", "naming"]
    title: str
    reason: str
    shapes: tuple[str, ...] = ()
    keys: int = 0
    keys_error: int = 0
    cost_bytes: int = 0  # the memory that is wasted or at risk
    cost_error: int = 0
    command: str | None = None  # selects just these keys; it names no server
    at: str | None = None  # when a storm begins
    run_before: str | None = None  # from then on, the command selects none of these keys


@dataclass(frozen=True, kw_only=True)
class Expiries:
    span_seconds: int  # from the start of the audit
    keys: tuple[int, ...]  # that expire in each equal part of the span


@dataclass(frozen=True, kw_only=True)
class Growth:
    """Each error is half a 95% interval of the difference, and 0 if both audits are exact."""

    shape: str  # the coarser one, where the two audits grouped the keys differently
    state: Literal["new", "gone", "changed"]  # only a full count shows that there were no keys
    keys_before: int
    keys: int
    keys_error: int
    memory_bytes_before: int
    memory_bytes: int
    memory_error: int
    children: tuple["Growth", ...] = ()  # of a prefix, the largest change first


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit(Result):
    """`matched` counts the keys that were measured; the tree holds the estimated totals."""

    format: int = FORMAT
    taken_at: str = ""
    separator: str = ":"
    exact: bool = False
    unjudged: Mapping[str, int] = field(default_factory=dict)  # by a filter; in no other figure
    has_sizes: bool = False  # else the server denies MEMORY USAGE, and all memory is 0
    keys_per_measured: float = 1.0  # in a sample; a count n has the error 2 * sqrt(n * (this - 1))
    servers: tuple[ServerMemory, ...] = ()
    other_databases: tuple[Database, ...] = ()  # those with keys, the largest first
    tree: ShapeReport | None = None  # None if it was stopped before it reached the server
    timeline: tuple[Expiries, ...] = ()
    findings: tuple[Finding, ...] = ()  # storms by their time, then the highest cost first
    since: str | None = None  # when the audit that `growth` compares with was taken
    since_server: str | None = None  # its address, if it is of another server
    since_exact: bool = False  # whether it counted every key
    since_unjudged: int = 0  # the keys that its filters could not judge
    growth: tuple[Growth, ...] = ()  # what both audits can prove, the largest change first
    growth_tree: Growth | None = None  # the total, proved or not, and below it sums by prefix
    suggested_separator: str | None = None
    suggested_policy: str | None = None


@dataclass(frozen=True, kw_only=True)
class RuleReport:
    rule: str  # its `match`; or `namespaces` or `max_size`, whose line is 0
    line: int
    changed: int  # keys, or in a dry run those that would be
    entries: int  # removed from them
    violations: int  # keys that still break it, counted for each of its settings


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdict(Result):
    passed: bool = False  # the scan was complete, and found no violation
    violations: tuple[Finding, ...] = ()
    rules: tuple[RuleReport, ...] = ()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}; violations: {len(self.violations)}>"
