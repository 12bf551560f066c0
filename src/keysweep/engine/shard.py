"""A shard's states, and when a run is complete. Values in, values out: no server and no clock.

SCAN returns every key that is on one server process for a whole scan. So a finished scan still
*covers* a node if the node is the same process, no keys have arrived there from elsewhere, and it
holds no slot that the scan left out. Restarts, failovers and resharding all make that test fail.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce

from keysweep.engine.cursor import ScanState, Wrap
from keysweep.engine.events import Counts
from keysweep.engine.frozen import replace
from keysweep.keys.slots import show_slots
from keysweep.storage.checkpoint import SavedScan

MAX_RESTARTS = 30
_LONGEST_BACKOFF_S = 1.0
_LONGEST_CALM_S = 10.0


@dataclass(frozen=True, kw_only=True)
class NodeState:
    """What one topology snapshot says of a primary, as far as completeness depends on it."""

    address: str
    run_id: str
    history: str  # changes whenever keys may have arrived, other than by new writes
    slots: int  # those of the job's that can be worked on here
    half_moved_slots: int = 0  # those that must wait until their migration has ended
    why_stale: str | None = None  # of a replica that the user named
    replication_offset: int = 0


@dataclass(frozen=True, kw_only=True)
class WorkerSnapshot:
    """What a shard worker publishes. The next worker on that shard goes on from the last one."""

    scan: ScanState
    counts: Counts = field(default_factory=Counts)
    fraction: float = 0.0  # of the shard, covered by this invocation
    fraction_later: float = 0.0  # what a resumed scan has yet to wrap round to
    seconds_later: float = 0.0  # about how long that will take
    holdup: str | None = None
    latency_s: float = 0.0
    baseline_s: float = 0.0
    batch_s: float = 0.0
    worst_batch_s: float = 0.0
    uses_scan: bool = False


class State(Enum):
    READY = auto()  # a worker should start
    RUNNING = auto()
    WAITING = auto()  # for trouble to pass, or for keys to stop moving
    DONE = auto()  # as of the last topology snapshot
    GIVEN_UP = auto()
    REPLACED = auto()  # other nodes hold its slots now; its counts stay in the report


@dataclass(frozen=True, kw_only=True)
class Shard:
    node: NodeState
    latest: WorkerSnapshot
    state: State = State.READY
    problem: str | None = None
    scans: int = 1  # how many have begun
    restarts: int = 0  # in this pass
    changed_at: float = 0.0  # when keys were last seen to have moved here
    troubled_since: float | None = None
    progress_then: tuple[int, ...] = ()  # how far it had got at that time
    retry_at: float = 0.0

    @property
    def scan(self) -> ScanState:
        return self.latest.scan


def covers(scan: SavedScan, node: NodeState) -> bool:
    """No keys may have arrived. Those that left have changed the history of their new node."""
    is_same = (scan.run_id, scan.history) == (node.run_id, node.history)
    return is_same and not node.slots & ~scan.slots


def is_complete(
    shards: Mapping[str, Shard], nodes: Mapping[str, NodeState], slots: int, gaps: int
) -> bool:
    """`nodes` and `gaps` are one topology snapshot, taken after every worker had ended.

    `slots` are the job's, and `gaps` are those that may be on a primary that did not answer.
    """
    in_use = {id: shard for id, shard in shards.items() if shard.state is not State.REPLACED}
    unclaimed = reduce(lambda left, node: left & ~node.slots, nodes.values(), slots)
    if gaps or unclaimed or in_use.keys() != nodes.keys():
        return False
    return all(
        shard.state is State.DONE
        and shard.scan.finished
        and covers(shard.scan, nodes[id])
        and not (nodes[id].half_moved_slots or nodes[id].why_stale)
        for id, shard in in_use.items()
    )


def new_shard(node: NodeState, now: float) -> Shard:
    return Shard(node=node, latest=WorkerSnapshot(scan=_new_scan(node)), changed_at=now)


def resumed(shard: Shard, saved: SavedScan, *, wraps: bool) -> Shard:
    """A scan that wraps round takes only its starting point from the checkpoint."""
    scan = shard.scan
    if not wraps:
        scan = replace(scan, **vars(replace(saved, covered=())))
    elif not saved.finished and (saved.cursor or saved.handled):
        wrap = Wrap(saved.cursor, saved.handled)
        scan = replace(scan, cursor=saved.cursor, cursor_of=saved.cursor_of, wrap=wrap)
    if wraps and covers(saved, shard.node):
        scan = replace(scan, covered=saved.covered)
    return replace(shard, latest=WorkerSnapshot(scan=scan, counts=Counts(failed=scan.failed)))


def reviewed(shard: Shard, node: NodeState, now: float, max_stall_s: float) -> Shard:
    """The state of a shard that has no worker, given a new snapshot of its node."""
    if (node.history, node.slots) != (shard.node.history, shard.node.slots):
        shard = replace(shard, changed_at=now)
    shard = replace(shard, node=node)
    if shard.state is State.GIVEN_UP:
        return shard
    is_covered = shard.state is not State.REPLACED and covers(shard.scan, node)
    if is_covered and shard.scan.finished:
        return _finished(shard, now, max_stall_s)
    if shard.restarts > MAX_RESTARTS:
        return given_up(shard, f"its scan had to start over {MAX_RESTARTS} times")
    if shard.problem and _is_stalled(shard, now, max_stall_s):
        return given_up(shard, shard.problem)
    if shard.state is State.WAITING and now < shard.retry_at:
        return shard
    if is_covered:
        return replace(shard, state=State.READY)
    # A scan that began in the middle of a resharding would only have to be repeated.
    calm_s = min(0.1 * 2**shard.restarts, _LONGEST_CALM_S)
    is_same_process = shard.state is not State.REPLACED and shard.scan.run_id == node.run_id
    if is_same_process and now - shard.changed_at < calm_s:
        return troubled(shard, "keys are still moving to it", now)
    return replace(started_over(shard), restarts=shard.restarts + 1)


def _finished(shard: Shard, now: float, max_stall_s: float) -> Shard:
    if slots := shard.node.half_moved_slots:
        why = f"slots {show_slots(slots)} are half moved"
        shard = troubled(shard, why, now)
        return given_up(shard, why) if _is_stalled(shard, now, max_stall_s) else shard
    if shard.node.why_stale:
        return given_up(shard, shard.node.why_stale)
    return done(shard)


def started_over(shard: Shard) -> Shard:
    latest = _without_scan(shard.latest, _new_scan(shard.node))
    return replace(shard, state=State.READY, latest=latest, scans=shard.scans + 1)


def done(shard: Shard) -> Shard:
    return replace(shard, state=State.DONE, problem=None, troubled_since=None)


def given_up(shard: Shard, why: str) -> Shard:
    return replace(shard, state=State.GIVEN_UP, problem=why)


def replaced(shard: Shard) -> Shard:
    """It may be promoted again later, and then starts afresh."""
    return replace(
        shard,
        state=State.REPLACED,
        latest=_without_scan(shard.latest, _new_scan(shard.node)),
        problem="replaced by another node",
        troubled_since=None,
    )


def troubled(shard: Shard, why: str, now: float) -> Shard:
    """It is tried again, with backoff, until it has got nowhere for --max-stall."""
    # Only work that lasts is progress: a node may answer every SCAN and refuse every change.
    counts = shard.latest.counts
    progress = (shard.scan.cursor, counts.changed, sum(counts.skipped.values()))
    since = shard.troubled_since
    if since is None or progress != shard.progress_then:
        since = now
    return replace(
        shard,
        state=State.WAITING,
        problem=why,
        troubled_since=since,
        progress_then=progress,
        retry_at=now + min((now - since) / 2, _LONGEST_BACKOFF_S),
    )


def _is_stalled(shard: Shard, now: float, max_stall_s: float) -> bool:
    return shard.troubled_since is not None and now - shard.troubled_since > max_stall_s


def _new_scan(node: NodeState) -> ScanState:
    return ScanState(
        run_id=node.run_id,
        history=node.history,
        slots=node.slots,
        replication_offset=node.replication_offset,
    )


def _without_scan(latest: WorkerSnapshot, scan: ScanState) -> WorkerSnapshot:
    """The keys that failed will be tried, and counted, again. The other counts stay."""
    counts = replace(latest.counts, failed={})
    return WorkerSnapshot(scan=scan, counts=counts, worst_batch_s=latest.worst_batch_s)
