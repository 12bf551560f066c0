"""Keeping a worker on every primary until all are scanned, whatever happens to them.

It runs on the caller's thread, and alone changes the shards. It learns about workers from the
snapshots that they publish, and stops them through their controls.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import reduce
from operator import or_

from keysweep.client.link import NoReplyError, UnavailableError
from keysweep.client.node import Node
from keysweep.client.topology import Gap, Snapshot
from keysweep.engine import shard as shards
from keysweep.engine.control import Control, StoppedError, StopReason
from keysweep.engine.counting import CountedKeys
from keysweep.engine.frozen import replace
from keysweep.engine.job import Job
from keysweep.engine.loop import Loop
from keysweep.engine.reporting import RunState
from keysweep.engine.shard import NodeState, Shard, State
from keysweep.engine.throttle import StalledError
from keysweep.engine.worker import Worker
from keysweep.errors import FailedError, IncompleteError, RefusedError, unforeseen
from keysweep.pace.settings import Quota
from keysweep.storage.checkpoint import SavedScan

_STARTED_OVER = "A restart, failover, resharding, SWAPDB or new connection made a scan start over."
_PASSES_WITHOUT_GAIN = 2
_TICK_S = 0.1
_QUICK_S = 0.5
_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 1.0
_WATCHED_PER_S = 25  # nodes. Each lists all the others, so a snapshot's cost grows with the square
_FRESH_S = 0.05  # a snapshot of this age will do to start from
_GRACE_S = 1.0  # for a worker to finish its batch, or for the last test, once told to stop


class Coordinator:
    def __init__(
        self,
        job: Job,
        control: Control,
        saved: Mapping[str, SavedScan],
        on_tick: Callable[[Callable[[], RunState]], None],
        quiet_s: float,
    ) -> None:
        """It need not tick in the first `quiet_s`."""
        # The caller's `where` may take any time, and would keep it from ticking after that.
        self._quiet_until = 0.0 if job.selection.where else time.monotonic() + quiet_s
        self.workers_started = 0
        self._job, self._slots = job, job.slots
        self._control = control
        self._saved = dict(saved)  # for the nodes that have not been met yet
        self._on_tick = on_tick
        self._quota = job.quota or Quota(job.pace.rate, job.pace.max_keys, time.monotonic())
        notes_all = job.keeps_keys or not job.source.can_grow
        self._counted = CountedKeys(job.target.new_seen_keys(), notes_all=notes_all)
        self._shards: dict[str, Shard] = {}
        self._loop = Loop(job.target.shard_count)
        self._workers: dict[str, Worker] = {}
        self._endings: dict[str, Future[None]] = {}  # of the same workers
        self._nodes: dict[str, Node] = {}  # of the last snapshot; those with a worker are left out
        self._gaps: list[Gap] = []
        self._gaps_since: float | None = None
        self._found_by_pass: list[int] = []
        self._has_begun = self._is_complete = False
        self._error: FailedError | IncompleteError | None = None

    def state(self) -> RunState:
        return RunState(
            shards={id: self._with_latest(id) for id in self._shards},
            unmet=dict(self._saved),
            gaps=tuple(self._gaps),
            unknown=self._counted.unknown_by_node(),
            passes=len(self._found_by_pass) + 1,
            is_complete=self._is_complete,
            stop_reason=self._control.stop_reason(),
            error=self._error,
        )

    def scan_until_complete(self) -> bool:
        """False if it was stopped first, or if what is left is no longer worth waiting for."""
        # A limit that is reached after the work is done must not keep the last test from running.
        grace_until = time.monotonic() + _GRACE_S if self._is_complete else 0.0
        self._is_complete, retry_s = False, _FIRST_RETRY_S
        try:
            while not self._error:
                was_idle = not self._workers
                if not self._take_snapshot(grace_until):
                    break
                nodes, grace_until = self._start_workers(), 0.0
                is_waiting = self._is_waiting()
                if was_idle and not self._workers and not is_waiting:
                    self._is_complete = self._test_completeness(nodes)
                    break
                watch_s = _LONGEST_RETRY_S * max(1.0, len(self._shards) / _WATCHED_PER_S)
                has_ended = self._wait(min(retry_s, self._patience_s()) if is_waiting else watch_s)
                retry_s = _FIRST_RETRY_S if has_ended else min(2 * retry_s, _LONGEST_RETRY_S)
        finally:
            self._end_all_workers()
        return self._is_complete

    def try_once(self) -> None:
        """On the nodes of the last snapshot, with no recovery."""
        self._use_snapshot()
        try:
            nodes = self._start_workers()
            while self._workers and not self._control.stop_reason():
                self._wait(_TICK_S)
        finally:
            self._end_all_workers()
        for id, node in nodes.items():
            if node.why_stale:
                self._shards[id] = shards.given_up(self._shards[id], node.why_stale)
        self._is_complete = self._test_completeness(nodes)

    def needs_another_pass(self) -> bool:
        """Where one pass proves nothing, passes go on until one finds nothing."""
        scanned = [node for id, node in self._nodes.items() if self._shards[id].latest.uses_scan]
        unknown = [node for node in scanned if not node.is_redis_or_valkey]
        if not ((self._job.until_clean or unknown) and self._found_in_this_pass()):
            return False
        if unknown:
            self._job.target.note(
                f"{unknown[0].address} is not known to be Redis or Valkey, and its SCAN may miss "
                "keys. So keysweep scans it again until a pass finds nothing new."
            )
        return True

    def start_next_pass(self) -> None:
        found = [*self._found_by_pass, self._found_in_this_pass()]
        earlier, latest = found[:-_PASSES_WITHOUT_GAIN], found[-_PASSES_WITHOUT_GAIN:]
        if earlier and min(latest) >= min(earlier):
            self._error = IncompleteError(
                f"the passes have stopped shrinking (the last found {found[-1]:,} keys): "
                "the application is still creating them, so stop it first"
            )
            return
        self._found_by_pass, self._is_complete = found, False
        self._expect_repeats()
        for id in self._nodes:
            self._shards[id] = replace(shards.started_over(self._shards[id]), restarts=0)

    def _found_in_this_pass(self) -> int:
        counts = self.state().counts
        listed = counts.skipped.get(self._job.listed_as, 0)
        return counts.changed + counts.unknown + listed - sum(self._found_by_pass)

    def _take_snapshot(self, grace_until: float) -> bool:
        """False if the run was stopped first."""

        def must_stop() -> bool:
            return bool(self._control.stop_reason()) and time.monotonic() >= grace_until

        if must_stop():
            return False
        target, busy = self._job.target, {id: each.node for id, each in self._workers.items()}
        is_first, self._has_begun = not self._has_begun, True
        if self._is_ending_quickly():
            target.snapshot = target.topology.take_snapshot(busy)
        elif not (is_first and self._may_start_from(target.snapshot)):
            taking = target.start_snapshot(busy)
            while not wait([taking], _TICK_S).done:
                self._on_tick(self.state)
                if must_stop():
                    return False
            target.snapshot = taking.result()
        self._use_snapshot()
        # Before their successors start, or a stale value could follow the true one in a backup.
        for id in target.snapshot.replaced:
            self._workers[id].control.stop(StopReason.REPLACED)
        while self._workers.keys() & set(target.snapshot.replaced) and not must_stop():
            self._wait(_TICK_S)
        if not self._gaps:
            for id in self._shards.keys() - busy.keys() - self._nodes.keys():
                self._shards[id] = shards.replaced(self._shards[id])
        return True

    def _may_start_from(self, snapshot: Snapshot) -> bool:
        """Every shard then gets a worker, so the test of completeness never sees this snapshot."""
        is_fresh = time.monotonic() < snapshot.taken_at + _FRESH_S
        is_open = all(node.link.is_open for node in snapshot.nodes)
        has_work = any(node.held_slots & self._slots for node in snapshot.nodes)
        is_unsure = self._saved or snapshot.gaps or self._job.target.is_taking_snapshot
        return is_fresh and is_open and has_work and not is_unsure

    def _is_ending_quickly(self) -> bool:
        """The servers have only just answered, so their last snapshot is not worth a thread."""
        states = {shard.state for shard in self._shards.values()}
        # Over open connections a stop is noticed anyway, but connecting cannot be cut short.
        is_open = all(node.link.is_open for node in self._nodes.values())
        is_short = self._control.elapsed_s < _QUICK_S and (
            is_open or not self._control.expects_stop
        )
        return is_short and states == {State.DONE} and not self._job.target.is_taking_snapshot

    def _use_snapshot(self) -> None:
        snapshot, slots = self._job.target.snapshot, self._slots
        self._nodes = {node.id: node for node in snapshot.nodes if node.held_slots & slots}
        self._gaps = [gap for gap in snapshot.gaps if gap.slots & slots]
        if not self._gaps:
            self._gaps_since = None
        elif self._gaps_since is None:
            patience = self._job.target.topology.access.dialer.patience
            silent_s = max(patience.silent_s(gap.place) for gap in self._gaps)
            self._gaps_since = self._control.unpaused_time() - silent_s

    def _test_completeness(self, nodes: dict[str, NodeState]) -> bool:
        gaps = reduce(or_, (gap.slots for gap in self._gaps), 0)
        return shards.is_complete(self._shards, nodes, self._slots, gaps)

    def _is_waiting(self) -> bool:
        """Whether anything that is neither done nor running is still worth waiting for."""
        since = self._gaps_since
        if since and self._control.unpaused_time() - since <= self._max_stall_s:
            return True
        return any(self._shards[id].state is State.WAITING for id in self._nodes)

    def _patience_s(self) -> float:
        """Until the next wait runs out."""
        since = [self._gaps_since, *(self._shards[id].troubled_since for id in self._nodes)]
        overdue_at = self._control.unpaused_time() - self._max_stall_s
        left = (at - overdue_at for at in since if at and at >= overdue_at)
        return min(left, default=_LONGEST_RETRY_S) + _FIRST_RETRY_S

    @property
    def _max_stall_s(self) -> float:
        return self._control.steered(self._job.pace).max_stall

    def _start_workers(self) -> dict[str, NodeState]:
        """Review each shard by the last snapshot, which it returns, and start those that can."""
        job, now, is_first_round = self._job, self._control.unpaused_time(), not self._shards
        nodes = {
            id: _state_of(node, self._slots, job.source.needs_settled_slots)
            for id, node in self._nodes.items()
        }
        if any(node.open_slots for node in self._nodes.values()):
            self._expect_repeats()  # a half-moved slot is scanned on two nodes
        for id, node in sorted(nodes.items(), key=lambda each: bool(self._importing(each[0]))):
            is_latecomer = id not in self._shards and not is_first_round
            before = self._shards.get(id) or self._new_shard(id, node, now)
            shard = self._shards[id] = shards.reviewed(before, node, now, self._max_stall_s)
            starts_over = is_latecomer or shard.scans > before.scans
            if starts_over:
                job.target.note(_STARTED_OVER)
            is_retry = shard.state is State.READY and not is_first_round
            if starts_over or is_retry:  # what came after the cursor comes again
                self._expect_repeats()
            if shard.state is State.READY and not self._must_wait(id):
                self._start_worker(id)
        self._loop.run(self._quiet_until)
        return nodes

    def _importing(self, id: str) -> int:
        myself = self._nodes[id].myself
        return myself.importing if myself else 0

    def _must_wait(self, id: str) -> bool:
        """A node that imports a slot goes after the one that it takes the slot from. Otherwise it
        would count the listed keys that have not moved yet as already gone.
        """
        if self._control.stop_reason():
            return True
        is_shared = any(self._importing(id) & w.node.open_slots for w in self._workers.values())
        return is_shared and self._job.retries and not self._job.source.can_grow

    def _new_shard(self, id: str, node: NodeState, now: float) -> Shard:
        shard, saved = shards.new_shard(node, now), self._saved.pop(id, None)
        return shards.resumed(shard, saved, wraps=self._job.is_repeatable) if saved else shard

    def _expect_repeats(self) -> None:
        self._counted.keys.expect_repeats()
        if self._job.listed:
            self._job.listed.expect_repeats()

    def _start_worker(self, id: str) -> None:
        shard = self._shards[id]
        worker = Worker(self._job, self._nodes[id], self._quota, self._control.child())
        self._endings[id] = self._loop.add(worker.work(shard.latest, self._counted))
        self._workers[id] = worker
        self._shards[id] = replace(shard, state=State.RUNNING)
        self.workers_started += 1

    def _with_latest(self, id: str) -> Shard:
        shard, worker = self._shards[id], self._workers.get(id)
        if worker and worker.latest:
            return replace(shard, latest=worker.latest, problem=None)
        return shard

    def _wait(self, seconds: float) -> bool:
        """Wait that long, or until workers end, and say whether any did.

        One that has finished its scan calls for no new snapshot while others are still at work.
        """
        until = time.monotonic() + seconds
        while not self._control.stop_reason() and (left := until - time.monotonic()) > 0:
            if not self._workers:
                time.sleep(min(left, _TICK_S))
            elif not any(map(Future.done, self._endings.values())):
                wait(self._endings.values(), min(left, _TICK_S), FIRST_COMPLETED)
            ended = self._collect_workers()
            self._on_tick(self.state)
            is_troubled = any(self._shards[id].state is not State.DONE for id in ended)
            if is_troubled or (ended and not self._workers):
                return True
        return False

    def _collect_workers(self) -> list[str]:
        ended = [id for id, ending in self._endings.items() if ending.done()]
        for id in ended:
            before, shard = self._shards[id].scan, self._with_latest(id)
            if before.cursor_of and shard.scan.cursor_of != before.cursor_of:
                shard = replace(shard, restarts=shard.restarts + 1)  # on another replica
            del self._workers[id]
            self._shards[id] = self._after_worker(shard, self._endings.pop(id).exception())
        return ended

    def _after_worker(self, shard: Shard, error: BaseException | None) -> Shard:
        match error:
            case None:
                return shards.done(shard)
            case UnavailableError():
                silent_s = error.silent_s if isinstance(error, NoReplyError) else 0.0
                return shards.troubled(shard, str(error), self._control.unpaused_time() - silent_s)
            case StalledError():
                return shards.given_up(shard, str(error))
            case StoppedError(reason=StopReason.MAX_KEYS | StopReason.MAX_MATCHES):
                self._control.stop(error.reason)
            case StoppedError():
                pass
            case _:  # a refusal too: a new primary may be unfit
                is_foreseen = isinstance(error, FailedError | RefusedError)
                failure = FailedError(str(error)) if is_foreseen else unforeseen(error)
                self._error = self._error or failure
                self._control.stop(StopReason.FAILED)
        return replace(shard, state=State.READY)

    def _end_all_workers(self) -> None:
        if self._workers:
            self._control.stop(StopReason.ABANDONED)  # stands only if an exception led here
            futures = list(self._endings.values())
            # The caller's `where` cannot be cut off, and must not outlive the run.
            while any(worker.control.is_in_where for worker in self._workers.values()):
                wait(futures, _TICK_S)
            wait(futures, _GRACE_S)
        self._collect_workers()
        for worker in self._workers.values():
            worker.node.link.close()  # it is still connecting or probing, and must go no further


def _state_of(node: Node, slots: int, must_be_settled: bool) -> NodeState:
    half_moved = node.open_slots & slots if must_be_settled else 0
    return NodeState(
        address=str(node.address),
        run_id=node.run_id,
        history=node.history,
        slots=node.held_slots & slots & ~half_moved,
        half_moved_slots=half_moved,
        why_stale=node.why_stale,
        replication_offset=node.info.number("master_repl_offset") or 0,
    )
