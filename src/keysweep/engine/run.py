"""Keeping a lane on every primary until all of them are walked, through whatever happens to them.

A pass is complete when one snapshot, taken while no lane is running, finds every wanted slot on a
reachable primary whose finished walk still covers it. Restarts, failovers and resharding all come
down to that one test failing.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.client.parallel import in_background
from keysweep.client.topology import Gap
from keysweep.engine.clearance import StalledError
from keysweep.engine.session import Session
from keysweep.engine.shard import Job, Shard
from keysweep.engine.stop import ShardStop, Stop, StoppedError
from keysweep.engine.tally import Counted, Tally
from keysweep.errors import FailedError, RefusedError, unforeseen
from keysweep.keys.slots import show_slots
from keysweep.pace.quota import Quota
from keysweep.storage.checkpoint import Walk

MAX_RESTARTS = 30
_STARTED_OVER = "A restart, failover, resharding or new connection made a scan start over."
_PASSES_WITHOUT_GAIN = 2
_TICK_S = 0.1
_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 1.0
_LONGEST_CALM_S = 10.0
_GRACE_S = 1.0  # for a lane to finish its step once told to stop


class Run:
    def __init__(self, session: Session, job: Job, quota: Quota, stop: Stop) -> None:
        self.shards: dict[str, Shard] = {}
        self.slots = job.slots
        self.gaps: list[Gap] = []
        self.saved_walks: dict[str, Walk] = {}  # from a checkpoint, for nodes not yet met
        self.wraps = True  # else a saved scan is only continued to its end
        self.until_clean = False
        self.passes = 1
        self.failure: FailedError | None = None
        self.why_unfinished: str | None = None  # although every scan has ended
        self.is_complete = False
        self.workers_started = 0
        self.on_tick: Callable[[], None] = lambda: None
        self._session = session
        self._job = job
        self._quota = quota
        self.stop = stop
        self._counted = Counted(notes_all=job.meets_again)
        session.on_exit(self._counted.keys.close)
        self._gaps_since: float | None = None
        self._is_first_round = True
        self._found_before = 0  # by the passes before this one
        self._found_by_pass: list[int] = []

    def glance(self) -> None:
        """One try on the nodes of the last snapshot, with no recovery: for previews and checks."""
        self.gaps = [gap for gap in self._session.snapshot.gaps if gap.slots & self.slots]
        try:
            self._dispatch(self._session.snapshot.nodes)
            while self._running() and not self.stop.reason():
                self._wait(self._running(), _TICK_S)
        finally:
            self._wind_down()
        for shard in self.shards.values():
            shard.problem = shard.problem or shard.node.why_stale
        self.is_complete = not self._session.snapshot.gaps and not self.unfinished()

    def drive(self) -> None:
        """To the end, or until it must stop. Called again, it tests completeness anew."""
        self._pass()
        while self.is_complete and self._needs_another_pass():
            self.passes, self.is_complete, self._is_first_round = self.passes + 1, False, True
            self._expect_repeats()
            for shard in self.shards.values():
                shard.walk, shard.restarts = None, 0
            self._pass()

    def _pass(self) -> None:
        retry_s = _FIRST_RETRY_S
        # A limit that is reached after the work is done must not keep the last test from running.
        tests_until = time.monotonic() + (_GRACE_S if self.is_complete else 0.0)
        self.is_complete = False
        try:
            while True:
                was_idle = not self._running()
                if not self._survey(tests_until):
                    break
                tests_until = 0.0
                self._dispatch(self._session.snapshot.nodes)
                if was_idle and not self._running() and not self._has_hope():
                    self.is_complete = not self.gaps and not self.unfinished()
                    break
                if self._wait(self._running(), retry_s if self._has_hope() else _LONGEST_RETRY_S):
                    retry_s = _FIRST_RETRY_S
                else:
                    retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
        finally:
            self._wind_down()

    def _needs_another_pass(self) -> bool:
        """Where one pass proves nothing, passes go on until one finds nothing."""
        scanned = [s.node for s in self.shards.values() if s.lane and s.lane.source.scans]
        unknown = [node for node in scanned if not node.is_redis_or_valkey]
        tallies = [shard.tally for shard in self.shards.values()]
        handled = sum(tally.changed + tally.unknown + tally.listed for tally in tallies)
        found, self._found_before = handled - self._found_before, handled
        if not (found and (self.until_clean or unknown)):
            return False
        if unknown:
            self._session.note(
                f"{unknown[0].address} is not known to be Redis or Valkey, and its SCAN may "
                "miss keys. So keysweep scans it again until a pass finds nothing new."
            )
        history = self._found_by_pass
        history.append(found)
        earlier, latest = history[:-_PASSES_WITHOUT_GAIN], history[-_PASSES_WITHOUT_GAIN:]
        if earlier and min(latest) >= min(earlier):
            self.is_complete = False
            self.why_unfinished = (
                f"the passes have stopped shrinking (the last found {found:,} keys): "
                "the application is still creating them, so stop it first"
            )
        return self.is_complete

    def _expect_repeats(self) -> None:
        self._counted.keys.expect_repeats()
        self._job.before_repeats()

    def walks(self) -> dict[str, Walk]:
        """For the checkpoint."""
        current = {id: walk for id, shard in self.shards.items() if (walk := shard.checkpoint())}
        return self.saved_walks | current

    def unfinished(self) -> list[Shard]:
        """Of the nodes in the last snapshot or at work; others have been replaced or are gaps."""
        current = self.current_ids()
        return [
            s for id, s in self.shards.items() if (id in current or s.walk) and not s.is_finished
        ]

    def current_ids(self) -> set[str]:
        return {
            node.id for node in self._session.snapshot.nodes if node.held_slots & self._job.slots
        }

    def _running(self) -> list[Future[None]]:
        return [shard.running for shard in self.shards.values() if shard.running]

    def _survey(self, tests_until: float) -> bool:
        """False if the run was stopped first."""

        def must_stop() -> bool:
            return bool(self.stop.reason()) and time.monotonic() >= tests_until

        if must_stop():
            return False
        busy = {id: shard.node for id, shard in self.shards.items() if shard.running}
        surveying = self._session.start_survey(busy)
        while not surveying.done():
            if must_stop():
                return False
            wait([surveying], _TICK_S)
            self.on_tick()
        snapshot = self._session.snapshot = surveying.result()
        self._end_workers([self.shards[id] for id in snapshot.replaced])
        self.gaps = [gap for gap in snapshot.gaps if gap.slots & self._job.slots]
        if self.gaps:
            self._gaps_since = self._gaps_since or time.monotonic()
        else:
            self._gaps_since = None
            self._retire(self.shards.keys() - busy.keys() - self.current_ids())
        return True

    def _end_workers(self, replaced: list[Shard]) -> None:
        """Before their successors start, or a stale value could follow the true one in a backup."""
        for shard in replaced:
            assert shard.stop
            shard.stop.interrupt("another node has taken its place")
        while workers := [shard.running for shard in replaced if shard.running]:
            if self.stop.reason():
                return
            self._wait(workers, _TICK_S)

    def _retire(self, ids: Iterable[str]) -> None:
        """Other nodes have taken over from these. Their counts stay in the report."""
        for shard in map(self.shards.__getitem__, ids):
            shard.walk, shard.lane, shard.problem = None, None, "replaced by another node"
            shard.troubled_since, shard.is_given_up = None, False  # it may be promoted again

    def _has_hope(self) -> bool:
        """Whether anything that is neither done nor running is still worth waiting for."""
        if self._gaps_since and not self._is_stalled(self._gaps_since):
            return True
        current = map(self.shards.__getitem__, self.current_ids())
        return any(s.problem and not s.running and not s.is_given_up for s in current)

    def _is_stalled(self, since: float | None) -> bool:
        return since is not None and time.monotonic() - since > self._session.pace.max_stall

    def _dispatch(self, nodes: list[Node]) -> None:
        nodes = [node for node in nodes if node.held_slots & self._job.slots]
        if any(node.open_slots for node in nodes):
            self._expect_repeats()  # a half-moved slot is scanned on two nodes
        for node in nodes:
            shard = self.shards.get(node.id) or self._new_shard(node)
            shard.update(node)
            if not shard.is_given_up and self._is_ready(shard) and not self.stop.reason():
                if shard.lane:
                    self._expect_repeats()  # what came after the cursor comes again
                shard.stop = ShardStop(self.stop)
                work = partial(shard.work, self._session, self._quota, shard.stop)
                shard.running = in_background(work)
                self.workers_started += 1
        self._is_first_round = self._is_first_round and not nodes

    def _new_shard(self, node: Node) -> Shard:
        shard = self.shards[node.id] = Shard(node, self._job, Tally(self._counted))
        saved = self.saved_walks.pop(node.id, None)
        if saved and not self.wraps:
            shard.continue_with(saved)
        elif saved and self._is_first_round:
            shard.start_at(saved)
        return shard

    def _is_ready(self, shard: Shard) -> bool:
        """Whether a lane should start on this node now. Starts its walk over where it must."""
        now = time.monotonic()
        is_covered = shard.is_covered
        if is_covered and shard.walk and shard.walk.finished:
            if shard.unsettled_slots:
                shard.note_trouble(f"slots {show_slots(shard.unsettled_slots)} are half moved")
                shard.is_given_up = self._is_stalled(shard.troubled_since)
            elif why := shard.node.why_stale:
                shard.problem, shard.is_given_up = why, True
            else:
                shard.problem = shard.troubled_since = None
            return False
        if shard.restarts > MAX_RESTARTS:
            shard.problem = f"its walk had to start over {MAX_RESTARTS} times"
            shard.is_given_up = True
        elif shard.problem and self._is_stalled(shard.troubled_since):
            shard.is_given_up = True
        if shard.is_given_up or now < shard.retry_at:
            return False
        if is_covered:
            return True
        if not self._is_first_round:
            # A walk begun in the middle of a resharding would only have to be repeated.
            calm_s = min(0.1 * 2**shard.restarts, _LONGEST_CALM_S)
            is_same_process = shard.walk and shard.walk.run_id == shard.node.run_id
            if is_same_process and now - shard.changed_at < calm_s:
                shard.note_trouble("keys are still moving to it")
                return False
            self._expect_repeats()
            shard.restarts += 1
        if shard.walk or not self._is_first_round:
            self._session.note(_STARTED_OVER)
        shard.start_over()
        return True

    def _wait(self, lanes: list[Future[Any]], seconds: float) -> bool:
        """Wait that long, or until a lane ends, and say whether one did."""
        until = time.monotonic() + seconds
        while not self.stop.reason() and (left := until - time.monotonic()) > 0:
            if lanes:
                wait(lanes, min(left, _TICK_S), FIRST_COMPLETED)
            else:
                time.sleep(min(left, _TICK_S))
            self.on_tick()
            if self._collect():
                return True
        return False

    def _collect(self) -> bool:
        ended = [s for s in self.shards.values() if s.running and s.running.done()]
        for shard in ended:
            lane, shard.running = shard.running, None
            assert lane
            try:
                lane.result()
                shard.troubled_since = None
            except StoppedError:
                pass
            except UnavailableError as error:
                shard.note_trouble(error)
            except StalledError as error:
                shard.problem, shard.is_given_up = str(error), True
            except (FailedError, RefusedError) as error:  # a new primary may be unfit
                self.fail(FailedError(error))
            except Exception as error:
                self.fail(unforeseen(error))
        return bool(ended)

    def fail(self, error: FailedError) -> None:
        self.failure, self.is_complete = self.failure or error, False
        self.stop.request(str(error))

    def _wind_down(self) -> None:
        if self._running():
            self.stop.request("it was abandoned")  # stands only if an exception brought us here
            wait(self._running(), _GRACE_S)
        self._collect()
        for shard in self.shards.values():
            if shard.running:  # still dialling or probing; its connection must not be used again
                shard.node.link.close()
