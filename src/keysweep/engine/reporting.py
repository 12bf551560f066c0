"""Turning the state of a run into progress, checkpoints and its result."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from keysweep.client.topology import Gap
from keysweep.engine.control import Control, StopReason
from keysweep.engine.events import Counts, NodeReport, OnProgress, Progress, total
from keysweep.engine.frozen import replace
from keysweep.engine.job import Job
from keysweep.engine.shard import Shard, State, covers
from keysweep.errors import FailedError, IncompleteError
from keysweep.storage.checkpoint import SavedScan, covered_since, with_invocation

OnCheckpoint = Callable[[Mapping[str, SavedScan]], None]

_PROGRESS_EVERY_S = 0.1
_CHECKPOINT_EVERY_S = 0.5
_WINDOW_S = 5.0  # the rate and the time left follow the recent past


@dataclass(frozen=True, kw_only=True)
class RunState:
    shards: Mapping[str, Shard]
    unmet: Mapping[str, SavedScan]  # from a checkpoint, for nodes that have not been reached
    gaps: tuple[Gap, ...]
    unknown: Mapping[str, int]  # by node, the keys whose reply was lost
    passes: int
    is_complete: bool
    stop_reason: StopReason | None
    error: FailedError | IncompleteError | None

    @property
    def in_use(self) -> dict[str, Shard]:
        return {id: shard for id, shard in self.shards.items() if shard.state is not State.REPLACED}

    @property
    def counts(self) -> Counts:
        unknown = Counts(unknown=sum(self.unknown.values()))
        return Counts(**total([unknown, *(shard.latest.counts for shard in self.shards.values())]))


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What a run has done. sweep/verdict.py says what status that is."""

    counts: Counts
    nodes: tuple[NodeReport, ...]
    passes: int
    is_covered: bool  # every key was reached, although some may have failed
    left: str | None  # if not, what was not
    has_trouble: bool  # a node was away, stale or stuck
    stop_reason: StopReason | None
    error: FailedError | IncompleteError | None
    scans: Mapping[str, SavedScan]  # for the checkpoint
    covered_since: int | None  # the Unix time since which runs have covered every part, together

    @property
    def failure(self) -> FailedError | None:
        return self.error if isinstance(self.error, FailedError) else None

    @property
    def problem(self) -> str | None:
        """For work that others depend on: why not all of it is done."""
        return str(self.error or self.left or ", ".join(self.counts.failed)) or None

    @property
    def is_complete(self) -> bool:
        return self.problem is None


class Reporter:
    def __init__(
        self,
        job: Job,
        control: Control,
        on_progress: OnProgress | None,
        on_checkpoint: OnCheckpoint | None,
        quiet_s: float,
    ) -> None:
        self._job = job
        self._control = control
        self._on_progress = on_progress
        self._on_checkpoint = on_checkpoint
        self._started_at = int(time.time())
        self._recent: deque[tuple[float, float, int]] = deque()  # time, fraction, matched
        self._progress_at = self._checkpoint_at = time.monotonic() + quiet_s

    def tick(self, state: Callable[[], RunState]) -> None:
        now = time.monotonic()
        if self._on_checkpoint and now >= self._checkpoint_at:
            self._on_checkpoint(self._scans(state()))
            self._checkpoint_at = time.monotonic() + _CHECKPOINT_EVERY_S
        if self._on_progress and now >= self._progress_at:
            self._progress_at = now + _PROGRESS_EVERY_S
            self._on_progress(self._progress(state(), now))

    def last_progress(self, state: RunState) -> None:
        if self._on_progress:
            with suppress(Exception):  # the hook itself may be what has failed
                self._on_progress(self._progress(state, time.monotonic()))

    def _progress(self, state: RunState, now: float) -> Progress:
        nodes, recent = _nodes(state), self._recent
        counts, fraction = total(nodes), self._mean(state, _fraction)
        while recent and (now - recent[0][0] > _WINDOW_S or recent[0][1] > fraction):
            recent.popleft()
        recent.append((now, fraction, counts["matched"]))
        then, fraction_then, matched_then = recent[0]
        seconds_left = None
        if (gained := fraction - fraction_then) > 0:
            # What a resumed scan wraps round to has been done before, so it goes at another speed.
            later = self._mean(state, lambda shard: shard.latest.fraction_later)
            seconds_left = max(0.0, 1 - fraction - later) * (now - then) / gained
            seconds_left += max(shard.latest.seconds_later for shard in state.shards.values())
        return Progress(
            **counts,
            fraction=fraction,
            seconds=self._control.elapsed_s,
            seconds_left=seconds_left,
            keys_per_second=max(0, counts["matched"] - matched_then) / (now - then or 1),
            pass_number=state.passes,
            nodes=nodes,
            waiting_for=tuple(map(self._job.target.describe, state.gaps)),
        )

    def _mean(self, state: RunState, of: Callable[[Shard], float]) -> float:
        """Over the job's slots."""
        weighted = sum(shard.scan.slots.bit_count() * of(shard) for shard in state.in_use.values())
        return min(1.0, weighted / max(1, self._job.slots.bit_count()))

    def _scans(self, state: RunState) -> dict[str, SavedScan]:
        scans = dict(state.unmet)
        for id, shard in state.in_use.items():
            covered = with_invocation(shard.scan.covered, self._started_at, shard.scan.share)
            if shard.scan.deferred and not shard.scan.finished:
                covered = ()  # shares add up only while no gap lies between them
            scans[id] = replace(shard.scan, covered=covered)
        return scans

    def ending(self, state: RunState) -> Ending:
        nodes, scans = _nodes(state), self._scans(state)
        times = [covered_since(scans[id].covered) for id in state.in_use]
        has_times = times and None not in times and not state.gaps
        return Ending(
            counts=Counts(**total(nodes)),
            nodes=nodes,
            passes=state.passes,
            is_covered=state.is_complete,
            left=None if state.is_complete else self._what_is_left(state),
            has_trouble=bool(state.gaps) or any(s.problem for s in state.in_use.values()),
            stop_reason=state.stop_reason,
            error=state.error,
            scans=scans,
            covered_since=min(at or 0 for at in times) if has_times else None,
        )

    def _what_is_left(self, state: RunState) -> str:
        away = {gap.place for gap in state.gaps}
        stuck = [
            Gap(node.address, node.slots | node.half_moved_slots, shard.problem)
            for shard in state.in_use.values()
            if shard.problem and (node := shard.node).address not in away
        ]
        describe = self._job.target.describe
        is_scan = self._job.source.can_grow
        left, done = ("keys may be left", "scanned") if is_scan else ("work is left", "done")
        parts = [f"{left} on {describe(gap)}" for gap in (*state.gaps, *stuck)]
        if stopped := state.stop_reason:
            fraction = min(self._mean(state, _fraction), 0.99)
            parts.insert(0, f"{stopped} with about {fraction:.0%} {done}")
        return "; ".join(parts) or "the servers changed during the run; run it again"


def _fraction(shard: Shard) -> float:
    if shard.state is State.REPLACED or not covers(shard.scan, shard.node):
        return 0.0
    return 1.0 if shard.scan.finished else shard.latest.fraction


def _nodes(state: RunState) -> tuple[NodeReport, ...]:
    return tuple(
        NodeReport(
            **total([shard.latest.counts, Counts(unknown=state.unknown.get(id, 0))]),
            address=shard.node.address,
            fraction=_fraction(shard),
            complete=_fraction(shard) == 1 and shard.scan.finished and not shard.problem,
            holdup=shard.problem or shard.latest.holdup,
            latency_seconds=shard.latest.latency_s,
            baseline_seconds=shard.latest.baseline_s,
            batch_seconds=shard.latest.batch_s,
            worst_step_seconds=shard.latest.worst_batch_s,
            walks=shard.scans,
        )
        for id, shard in state.shards.items()
    )
