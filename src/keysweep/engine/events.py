"""What a run tells its caller: a preview, progress on the way, and a result at the end."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from keysweep.errors import RefusedError

Status = Literal["complete", "incomplete", "refused", "failed"]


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
    fraction: float  # of its walk that is done
    complete: bool
    holdup: str | None  # why it is slowed, paused or out of reach
    latency_seconds: float
    baseline_seconds: float
    worst_step_seconds: float
    walks: int  # more than one after a restart, failover or resharding, or with until_clean


@dataclass(frozen=True, kw_only=True)
class Progress(Counts):
    fraction: float
    seconds: float
    seconds_left: float | None
    keys_per_second: float
    pass_number: int
    nodes: tuple[NodeReport, ...]
    waiting_for: tuple[str, ...]  # parts of the topology that cannot be worked on


@dataclass(frozen=True, kw_only=True)
class Result(Counts):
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
    resumed: bool = False  # the counts leave out what earlier invocations did
    resumable: bool = False
    cancelled: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ServerSummary:
    address: str
    product: str
    role: str
    keys: int | None


@dataclass(frozen=True, kw_only=True)
class ShapeSummary:
    shape: str
    keys: int
    exact: bool
    masked_examples: tuple[str, ...]
    examples: tuple[bytes, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class BigKey:
    masked_name: str
    name: bytes = field(repr=False)
    type: str
    bytes_used: int


@dataclass(frozen=True, kw_only=True)
class Expiry:
    """When the keys will expire."""

    first_seconds: float  # from now
    window_seconds: float  # over which the deadlines are spread
    drift_seconds: float  # a TTL counts from each key's change, so the run's length adds to it
    peak_per_second: float  # on the busiest node


@dataclass(frozen=True, kw_only=True)
class Preview:
    servers: tuple[ServerSummary, ...]
    unreachable: tuple[str, ...]  # parts of the topology that the preview leaves out
    is_cluster: bool
    db: int
    selection: str
    keys: int | None  # in the database, on these servers
    unit: str  # what is counted: "key" or "member"
    whole: str  # what `total` counts, such as "the database" or "the list"
    total: int | None
    matches: int
    changes: int  # the matches that would change
    spared: Mapping[str, int]  # the others, by reason
    busiest_node_changes: int
    exact: bool  # else the counts are estimates
    examined: int  # keys that the estimate rests on
    shapes: tuple[ShapeSummary, ...]  # largest first
    big_keys: tuple[BigKey, ...]
    measured: int  # matches whose size was looked at
    expected_seconds: float | None
    hints: tuple[str, ...]  # about the selection
    notes: tuple[str, ...]  # about the servers
    max_keys: int | None  # the limits that may end the run early
    max_time: float | None
    expiry: Expiry | None = None
    overwrites: int = 0  # newer keys that a restore would replace


OnProgress = Callable[[Progress], None]


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """How a caller follows and steers a run. Callbacks are made on the caller's own thread."""

    on_preview: Callable[[Preview], None] | None = None
    confirm: Callable[[Preview], bool] | None = None  # anything but True refuses the run
    on_progress: OnProgress | None = None
    cancel: threading.Event | None = None  # set it, from any thread, to stop within a step


def require_consent(answer: object) -> None:
    """Only True is consent. A coroutine, or the text "no", is truthy too."""
    if answer is True:
        return
    if inspect.iscoroutine(answer):
        answer.close()
        raise RefusedError(
            "confirm is an async function, and keysweep cannot await it; nothing was changed. "
            "Pass an ordinary function that returns True or False"
        )
    if answer:
        raise RefusedError(
            f"confirm returned a value of type {type(answer).__name__}, and only True is consent; "
            "nothing was changed"
        )
    raise RefusedError("not confirmed; nothing was changed")


class CountFields(TypedDict):
    matched: int
    changed: int
    gone: int
    skipped: Mapping[str, int]
    failed: Mapping[str, int]
    unknown: int


def total(parts: Iterable[Counts]) -> CountFields:
    changed = gone = unknown = 0
    skipped: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    for part in parts:
        changed, gone, unknown = changed + part.changed, gone + part.gone, unknown + part.unknown
        skipped.update(dict(part.skipped))  # copied at one go: a lane may be adding to it
        failed.update(dict(part.failed))
    return CountFields(
        matched=changed + gone + unknown + skipped.total() + failed.total(),
        changed=changed,
        gone=gone,
        skipped=dict(+skipped),
        failed=dict(+failed),
        unknown=unknown,
    )
