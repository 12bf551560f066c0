"""One primary's part in a run: its walk, its counts, and the lane that is working on it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace

from keysweep.actions import Action
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.engine.channel import Channel
from keysweep.engine.events import Counts, NodeReport, total
from keysweep.engine.loop import Lane
from keysweep.engine.routing import Router
from keysweep.engine.session import Session
from keysweep.engine.sources import Source
from keysweep.engine.stop import ShardStop, Stop
from keysweep.engine.tally import Tally
from keysweep.engine.trail import Trail
from keysweep.engine.wrapping import UpToStart, Wrap, with_invocation
from keysweep.pace.quota import Quota
from keysweep.storage.checkpoint import Walk

RULED_OUT = "ruled out by a filter"
_LONGEST_BACKOFF_S = 1.0
_CONFIRM_TRIES = 8
_CONFIRM_MS = 250


@dataclass(frozen=True)
class Job:
    """What a command does on each node."""

    source: Callable[[Channel, Walk], Source]
    actions: Callable[[Node], list[Action]]  # made anew for each lane
    slots: int
    listed_as: str = "listed"  # the reason given for keys that were only looked at
    before_repeats: Callable[[], None] = lambda: None  # names are about to come a second time
    # A walk finds a half-moved slot's keys on both its nodes. Work on a given key must wait.
    needs_settled_slots: bool = False
    names_are_keys: bool = True  # else their slots mean nothing
    meets_again: bool = False  # a new scan would count the keys that it has handled again
    counts_ruled_out: bool = False  # the keys were named one by one, so each must be accounted for


class Shard:
    def __init__(self, node: Node, job: Job, tally: Tally) -> None:
        self.node = node
        self.walk: Walk | None = None
        self.walks = 0
        self.stop: ShardStop | None = None
        self.tally = tally
        self.running: Future[None] | None = None
        self.lane: Lane | None = None
        self.problem: str | None = None
        self.troubled_since: float | None = None
        self.retry_at = 0.0
        self.is_given_up = False
        self.restarts = 0
        self.changed_at = time.monotonic()  # when keys were last seen to have moved here
        self.start_offset: int | None = None  # what a replica must reach before it is walked
        self._job = job
        self._wrap: Wrap | None = None
        self._started_at = int(time.time())
        self._worst_step_s = 0.0
        self._reached = (0, 0, 0)

    def update(self, node: Node) -> None:
        if (node.history, node.held_slots) != (self.node.history, self.node.held_slots):
            self.changed_at = time.monotonic()
        self.node = node

    @property
    def unsettled_slots(self) -> int:
        return self.node.open_slots & self._job.slots if self._job.needs_settled_slots else 0

    @property
    def _workable_slots(self) -> int:
        return self.node.held_slots & self._job.slots & ~self.unsettled_slots

    @property
    def is_covered(self) -> bool:
        """Whether the walk still stands for all that the node holds. Keys may leave, not come."""
        return self.walk is not None and self._is_covered_by(self.walk)

    def _is_covered_by(self, walk: Walk) -> bool:
        is_same = (walk.run_id, walk.history) == (self.node.run_id, self.node.history)
        return is_same and not self._workable_slots & ~walk.slots

    @property
    def is_finished(self) -> bool:
        return bool(self.walk and self.walk.finished and self.is_covered and not self.problem)

    def start_over(self) -> None:
        self.walk = Walk(self.node.run_id, self.node.history, self._workable_slots)
        self.walks += 1
        self.lane = self.start_offset = self._wrap = None

    def start_at(self, saved: Walk) -> None:
        """Begin where an earlier invocation stopped, and trust nothing else that it says."""
        self.start_over()
        assert self.walk
        if self._is_covered_by(saved):
            self.walk.covered = saved.covered
        if not saved.finished and (saved.cursor or saved.handled):
            self._wrap = Wrap(saved.cursor, saved.handled)
            self.walk.cursor, self.walk.cursor_of = saved.cursor, saved.cursor_of

    def continue_with(self, saved: Walk) -> None:
        """Take over an earlier invocation's scan, for a change that must not be repeated."""
        self.walk, self.walks = replace(saved, covered=()), 1

    def checkpoint(self) -> Walk | None:
        if not (walk := self.walk):
            return None
        share = 1.0 if walk.finished else self._share_covered(walk.cursor)
        return replace(walk, covered=with_invocation(walk.covered, self._started_at, share))

    def _share_covered(self, cursor: int | None = None) -> float:
        """By this invocation: up to that cursor, or as far as the source has been read."""
        lane, wrap = self.lane, self._wrap
        if not lane:
            return 0.0
        source = lane.source
        fraction = source.fraction() if cursor is None else source.fraction_at(cursor)
        return wrap.share_covered(source, fraction) if wrap else fraction

    def work(self, session: Session, quota: Quota, stop: Stop) -> None:
        """Scan from the cursor until all is covered. This runs on a thread of its own."""
        walk = self.walk
        assert walk
        actions = self._job.actions(self.node)
        writes = any(action.writes for action in actions)
        reader = worker = self._reader(session, stop)
        if writes or any(action.needs_primary for action in actions):
            worker = session.channel(self.node)
        job = self._job
        router = Router(
            self.node,
            walk.slots,
            needs_settled_slots=job.needs_settled_slots,
            names_are_keys=job.names_are_keys,
        )
        self.tally.roll_back()
        worker.worst_step_s = reader.worst_step_s = 0.0
        try:
            for source in self._parts(reader, walk):
                trail = Trail(walk, self.tally, session.shard_count, self._wrap)
                self.lane = Lane(
                    source, actions, reader, worker, router, walk, trail, self.tally, quota, stop
                )
                self.problem = None
                self.lane.run()
        except UnavailableError as error:
            if reader.node is not self.node and not reader.link.is_open:
                raise UnavailableError(f"its replica {reader.link.address}: {error}") from None
            raise
        finally:
            self._worst_step_s = max(self._worst_step_s, worker.worst_step_s, reader.worst_step_s)
        walk.finished = True
        if writes and self.tally.changed:
            self._confirm(session, worker, stop)

    def _parts(self, reader: Channel, walk: Walk) -> Iterator[Source]:
        """From the cursor to the end; then, if it did not begin there, from the start."""
        source = self._job.source(reader, walk)
        cannot_wrap = self._wrap and source.order(walk.cursor) is None
        if walk.cursor_of != reader.node.run_id or cannot_wrap:
            self._rewind(walk)
            walk.cursor_of, source.cursor = reader.node.run_id, 0
        wrap = self._wrap
        if not (wrap and wrap.is_in_second_part):
            yield source
        if wrap:
            if not wrap.is_in_second_part:
                walk.cursor, walk.handled = 0, frozenset()
                source.cursor, source.is_done, wrap.is_in_second_part = 0, False, True
            yield UpToStart(source, wrap)

    def _reader(self, session: Session, stop: Stop) -> Channel:
        if session.pace.scan_on == "primary" or not self.node.is_primary:
            return session.channel(self.node)
        if self.start_offset is None:  # fixed once, or a lagging replica would never get there
            self.start_offset = self.node.info.number("master_repl_offset") or 0
        return session.replica_channel(self.node, self.start_offset, stop)

    def _rewind(self, walk: Walk) -> None:
        if self.lane:
            self.restarts += 1
        walk.cursor, walk.handled, walk.covered, self._wrap = 0, frozenset(), (), None
        walk.failed.clear()

    def _confirm(self, session: Session, worker: Channel, stop: Stop) -> None:
        """A failover would undo whatever no replica has received, so give them a moment."""
        replicas = self.node.info.number("connected_slaves")
        for _ in range(_CONFIRM_TRIES):
            if not replicas or stop.reason():
                return
            (confirmed,) = worker.link.ask((b"WAIT", replicas, _CONFIRM_MS))
            if not isinstance(confirmed, int) or confirmed >= replicas:
                return
        session.note(
            f"A replica of {worker.link.address} has not confirmed the last changes; "
            "a failover to it would undo them."
        )

    def note_trouble(self, error: UnavailableError | str) -> None:
        self.problem, now = str(error), time.monotonic()
        # Only work that lasts is progress: a node may take every SCAN and refuse every change.
        reached = (self.walk.cursor if self.walk else 0, self.tally.changed, self.tally.listed)
        if self.troubled_since is None or reached != self._reached:
            self.troubled_since, self._reached = now, reached
        self.retry_at = now + min((now - self.troubled_since) / 2, _LONGEST_BACKOFF_S)

    def report(self) -> NodeReport:
        walk, lane, tally = self.walk, self.lane, self.tally
        skipped = {**tally.skipped, self._job.listed_as: tally.listed}
        if self._job.counts_ruled_out:
            skipped[RULED_OUT] = tally.ruled_out
        counts = [
            Counts(changed=tally.changed, gone=tally.gone, unknown=tally.unknown, skipped=skipped),
            Counts(failed=tally.failed if lane else {}),
            Counts(failed=walk.failed if walk else {}),
        ]
        is_finished = bool(walk and walk.finished)
        lane = lane if self.is_covered else None
        walked = self._share_covered() if lane else 0.0
        channels = (lane.worker, lane.reader) if lane else ()
        return NodeReport(
            **total(counts),
            address=str(self.node.address),
            fraction=1.0 if is_finished and self.is_covered else walked,
            complete=self.is_finished,
            holdup=self.problem or (_holdup(lane) if lane and not is_finished else None),
            latency_seconds=lane.worker.governor.latency_s if lane else 0.0,
            baseline_seconds=lane.worker.governor.baseline_s if lane else 0.0,
            worst_step_seconds=max([self._worst_step_s, *(c.worst_step_s for c in channels)]),
            walks=self.walks,
        )


def _holdup(lane: Lane) -> str | None:
    for channel in (lane.worker, lane.reader):
        if (silent_s := time.monotonic() - channel.link.asked_at) > 1:
            return f"no answer from {channel.link.address} for {silent_s:.0f} s"
    for channel in (*(action.channel or lane.worker for action in lane.actions), lane.reader):
        if pause := channel.clearance.pause:
            return f"paused: {pause}"
    if reason := lane.worker.governor.reason or lane.reader.governor.reason:
        return f"slowed: {reason}"
    return "held to --rate" if lane.backlog.is_held_by_rate else None
