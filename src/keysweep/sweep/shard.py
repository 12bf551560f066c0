"""One primary's part in a run: its walk, its counts, and the lane that is working on it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from keysweep.journal.checkpoint import Walk
from keysweep.pace.quota import Quota
from keysweep.server.link import UnavailableError
from keysweep.server.node import Node
from keysweep.sweep.actions import Action
from keysweep.sweep.channel import Channel
from keysweep.sweep.events import Counts, NodeReport, total
from keysweep.sweep.loop import Lane
from keysweep.sweep.routing import Router
from keysweep.sweep.session import Session
from keysweep.sweep.sources import Source
from keysweep.sweep.stop import Stop
from keysweep.sweep.tally import Tally
from keysweep.sweep.trail import Trail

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


class Shard:
    def __init__(self, node: Node, job: Job, tally: Tally, walk: Walk | None) -> None:
        self.node = node
        self.walk = walk
        self.walks = int(walk is not None)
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
        node, walk = self.node, self.walk
        return (
            walk is not None
            and (walk.process, walk.history) == (node.process, node.history)
            and not self._workable_slots & ~walk.slots
        )

    def start_over(self) -> None:
        self.walk = Walk(self.node.process, self.node.history, self._workable_slots)
        self.walks += 1
        self.lane = self.start_offset = None

    def work(self, session: Session, quota: Quota, stop: Stop) -> None:
        """Walk on from the cursor to the end. This runs on a thread of its own."""
        walk = self.walk
        assert walk
        actions = self._job.actions(self.node)
        writes = any(action.writes for action in actions)
        reader = worker = self._reader(session, stop)
        if writes or any(action.needs_primary for action in actions):
            worker = session.channel(self.node)
        if walk.cursor_of != reader.node.process:
            self._rewind(walk)
            walk.cursor_of = reader.node.process
        if self.lane:
            self._job.before_repeats()  # what came after the cursor comes again
        self.tally.roll_back()
        job = self._job
        source = job.source(reader, walk)
        router = Router(
            self.node,
            walk.slots,
            needs_settled_slots=job.needs_settled_slots,
            names_are_keys=job.names_are_keys,
        )
        trail = Trail(walk, self.tally, session.shard_count)
        self.lane = Lane(
            source, actions, reader, worker, router, walk, trail, self.tally, quota, stop
        )
        self.problem = None
        worker.worst_step_s = reader.worst_step_s = 0.0
        try:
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

    def _reader(self, session: Session, stop: Stop) -> Channel:
        if session.pace.scan_on == "primary" or not self.node.is_primary:
            return session.channel(self.node)
        if self.start_offset is None:  # fixed once, or a lagging replica would never get there
            self.start_offset = self.node.info.number("master_repl_offset") or 0
        return session.replica_channel(self.node, self.start_offset, stop)

    def _rewind(self, walk: Walk) -> None:
        if walk.cursor_of:
            self._job.before_repeats()
            self.restarts += 1
        walk.cursor, walk.handled = 0, frozenset()
        walk.skipped.clear()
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
        counts = [
            Counts(changed=tally.changed, gone=tally.gone, unknown=tally.unknown),
            Counts(skipped=tally.skipped, failed=tally.failed) if self.lane else Counts(),
            Counts(skipped={self._job.listed_as: tally.listed}),
            Counts(skipped=walk.skipped, failed=walk.failed) if walk else Counts(),
        ]
        is_finished = bool(walk and walk.finished)
        lane = lane if self.is_covered else None
        walked = lane.source.fraction() if lane else 0.0
        channels = (lane.worker, lane.reader) if lane else ()
        return NodeReport(
            **total(counts),
            address=str(self.node.link.address),
            fraction=1.0 if is_finished and self.is_covered else walked,
            complete=is_finished and not self.problem,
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
    for channel in (action.channel or lane.worker for action in lane.actions):
        if pause := channel.clearance.pause:
            return f"paused: {pause}"
    if reason := lane.worker.governor.reason or lane.reader.governor.reason:
        return f"slowed: {reason}"
    return "held to --rate" if lane.backlog.is_held_by_rate else None
