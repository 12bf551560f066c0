"""What a run tells its caller: progress on the way, and a result at the end."""

import json
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, TypedDict

from keysweep.errors import FailedError, IncompleteError

Status = Literal["complete", "incomplete", "refused", "failed"]

LISTED, DRY_RUN = "listed", "dry run"  # the reasons under which such keys count as skipped
RULED_OUT = "ruled out by a filter"


@dataclass(frozen=True, kw_only=True)
class Counts:
    """Every matched key is in exactly one of the other five."""

    matched: int = 0
    changed: int = 0
    gone: int = 0  # had vanished by the time of the change
    skipped: Mapping[str, int] = field(default_factory=dict)  # by reason
    failed: Mapping[str, int] = field(default_factory=dict)  # by reason
    unknown: int = 0  # the reply was lost


@dataclass(frozen=True, kw_only=True)
class NodeReport(Counts):
    address: str
    fraction: float  # of its scan that is done
    complete: bool
    holdup: str | None  # why it is slowed, paused or out of reach
    latency_seconds: float
    baseline_seconds: float
    batch_seconds: float  # the server's time for a recent batch
    worst_step_seconds: float
    # Its scans: more than one after a restart, failover or resharding, or with until_clean.
    walks: int


@dataclass(frozen=True, kw_only=True)
class Progress(Counts):
    fraction: float
    seconds: float
    seconds_left: float | None
    keys_per_second: float
    pass_number: int
    nodes: tuple[NodeReport, ...]
    waiting_for: tuple[str, ...]  # parts of the topology that cannot be worked on
    dry_run: bool = False  # it is only counting, as for --max-matches


@dataclass(frozen=True, kw_only=True)
class Steered:
    at: str  # UTC
    action: str  # pause, continue, stop or set
    pace: Mapping[str, float | None]  # the limits that `set` has changed


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Counts):
    """It is false unless its status is `complete`."""

    status: Status
    reason: str | None = None  # why it is not complete, and what is left
    nodes: tuple[NodeReport, ...] = ()
    seconds: float = 0.0
    worst_step_seconds: float = 0.0
    freed_bytes: int | None = None  # the fall in the servers' used memory
    rss_freed_bytes: int | None = None  # the fall in their processes' resident memory
    passes: int = 0
    created_meanwhile: int = 0  # new matches that a short check found after the pass
    dry_run: bool = False
    would_change: int = 0  # by a dry run's count
    in_keys: int | None = None  # where entries or members are counted: the keys that lose any
    resumed: bool = False  # the counts leave out what earlier invocations did
    resumable: bool = False
    cancelled: bool = False
    notes: tuple[str, ...] = ()
    # What was done, where and by whom. The run's record holds the same.
    run: str | None = None  # the id of that record, if there is one
    operation: str = ""
    selection: str = ""
    arguments: Mapping[str, object] = field(default_factory=dict)  # such as `ttl`
    target: str = ""  # the server as it was named, with no login
    db: int | None = None  # None if there are several
    user: str = ""  # of this machine
    host: str = ""
    started_at: str = ""  # UTC
    ended_at: str | None = None
    version: str = ""
    note: str | None = None
    plan: str | None = None
    backup: str | None = None
    steering: tuple[Steered, ...] = ()
    parts: tuple[Self, ...] = ()  # one for each database, with all_dbs or several targets
    ids_without_keys: int | None = None  # with id_pattern, if one complete run has met every key

    def __bool__(self) -> bool:
        return self.status == "complete"

    def __repr__(self) -> str:
        counts = {"changed": self.changed, "would change": self.would_change, "gone": self.gone}
        counts |= {"failed": sum(self.failed.values()), "unknown": self.unknown}
        words = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
        why = f": {textwrap.shorten(self.reason, 100, placeholder=' ...')}" if self.reason else ""
        counted = f"{self.matched:,} matched{words} in {self.seconds:.3f} s"
        return f"<{type(self).__name__}: {self.status}, {counted}{why}>"

    def raise_for_status(self) -> Self:
        """Raises FailedError or IncompleteError unless it is complete. The error has `result`."""
        if self.status != "complete":
            error = (IncompleteError if self.status == "incomplete" else FailedError)(self.reason)
            error.result = self
            raise error
        return self

    def to_dict(self) -> dict[str, Any]:
        """The object that --json prints."""
        return dict(json.loads(json.dumps(asdict(self))))


OnProgress = Callable[[Progress], None]


class CountFields(TypedDict):
    matched: int
    changed: int
    gone: int
    skipped: Mapping[str, int]
    failed: Mapping[str, int]
    unknown: int


def total(parts: Iterable[Counts]) -> CountFields:
    changed = gone = unknown = 0
    skipped: dict[str, int] = {}
    failed: dict[str, int] = {}
    for part in parts:
        changed, gone, unknown = changed + part.changed, gone + part.gone, unknown + part.unknown
        for sums, more in ((skipped, part.skipped), (failed, part.failed)):
            for why, count in more.items():
                if count > 0:
                    sums[why] = sums.get(why, 0) + count
    return CountFields(
        matched=changed + gone + unknown + sum(skipped.values()) + sum(failed.values()),
        changed=changed,
        gone=gone,
        skipped=skipped,
        failed=failed,
        unknown=unknown,
    )


def matches_in(counts: Counts) -> int:
    """The keys that exist and pass every filter."""
    return counts.matched - counts.gone - counts.skipped.get(RULED_OUT, 0)
