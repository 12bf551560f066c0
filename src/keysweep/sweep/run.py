"""Keeping a lane on every primary until all of them are walked, through whatever happens to them.

A pass is complete when one survey, taken while no lane is running, finds every wanted slot on a
reachable primary whose finished walk still covers it. Restarts, failovers and resharding all come
down to that one test failing, and so does whatever happened before a `--resume`.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from keysweep.errors import FailedError, RefusedError
from keysweep.journal.checkpoint import Walk
from keysweep.keys.slots import show_slots
from keysweep.pace.quota import Quota
from keysweep.server.link import UnavailableError
from keysweep.server.node import Node
from keysweep.server.parallel import in_background
from keysweep.server.topology import Gap
from keysweep.sweep.clearance import StalledError
from keysweep.sweep.session import Session
from keysweep.sweep.shard import Job, Shard
from keysweep.sweep.stop import Stop, StoppedError
from keysweep.sweep.tally import Tally

MAX_RESTARTS = 30
_STARTED_OVER = (
    "A restart, failover, resharding or new connection made a walk start over. "
    "A key that came back is counted again."
)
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
        self.failure: FailedError | None = None
        self.is_complete = False
        self.on_tick: Callable[[], None] = lambda: None
        self._session = session
        self._job = job
        self._quota = quota
        self.stop = stop
        self._in_doubt: dict[bytes, Tally] = {}
        self._gaps_since: float | None = None
        self._is_first_round = True

    def glance(self) -> None:
        """One try on the nodes of the last survey, with no recovery: for previews and checks."""
        self.gaps = [gap for gap in self._session.survey.gaps if gap.slots & self.slots]
        try:
            self._dispatch(self._session.survey.nodes)
            while self._running() and not self.stop.reason():
                self._wait(self._running(), _TICK_S)
        finally:
            self._wind_down()
        self.is_complete = not self._session.survey.gaps and not self.unfinished()

    def drive(self) -> None:
        """One pass, to its end or until it must stop."""
        retry_s = _FIRST_RETRY_S
        try:
            while not self.stop.reason():
                was_idle = not self._running()
                if not self._survey():
                    break
                self._dispatch(self._session.survey.nodes)
                if was_idle and not self._running() and not self._has_hope():
                    self.is_complete = not self.gaps and not self.unfinished()
                    break
                if self._wait(self._running(), retry_s if self._has_hope() else _LONGEST_RETRY_S):
                    retry_s = _FIRST_RETRY_S
                else:
                    retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
        finally:
            self._wind_down()

    def start_next_pass(self) -> None:
        self.is_complete, self._is_first_round = False, True
        for shard in self.shards.values():
            shard.walk, shard.restarts = None, 0

    @property
    def walks(self) -> dict[str, Walk]:
        return self.saved_walks | {id: s.walk for id, s in self.shards.items() if s.walk}

    def unfinished(self) -> list[Shard]:
        """Of the nodes in the last survey or at work; others have been replaced or are gaps."""
        current = self._current_ids()
        shards = [s for id, s in self.shards.items() if id in current or s.walk]
        return [s for s in shards if not (s.walk and s.walk.finished) or s.problem]

    def _current_ids(self) -> set[str]:
        return {node.id for node in self._session.survey.nodes if node.held_slots & self._job.slots}

    def _running(self) -> list[Future[None]]:
        return [shard.running for shard in self.shards.values() if shard.running]

    def _survey(self) -> bool:
        busy = {id: shard.node for id, shard in self.shards.items() if shard.running}
        surveying = self._session.start_survey(busy)
        while not surveying.done():
            if self.stop.reason():
                return False
            wait([surveying], _TICK_S)
            self.on_tick()
        survey = self._session.survey = surveying.result()
        for shard in map(self.shards.__getitem__, survey.deposed):
            if shard.lane:
                shard.lane.interruption = "another node has taken its place"
        self.gaps = [gap for gap in survey.gaps if gap.slots & self._job.slots]
        if self.gaps:
            self._gaps_since = self._gaps_since or time.monotonic()
        else:
            self._gaps_since = None
            self._retire(self.shards.keys() - busy.keys() - self._current_ids())
        return True

    def _retire(self, ids: Iterable[str]) -> None:
        """Other nodes have taken over from these. Their counts stay in the report."""
        for shard in map(self.shards.__getitem__, ids):
            shard.walk, shard.lane, shard.problem = None, None, "replaced by another node"
            shard.troubled_since, shard.is_given_up = None, False  # it may be promoted again

    def _has_hope(self) -> bool:
        """Whether anything that is neither done nor running is still worth waiting for."""
        if self._gaps_since and not self._is_stalled(self._gaps_since):
            return True
        current = map(self.shards.__getitem__, self._current_ids())
        return any(s.problem and not s.running and not s.is_given_up for s in current)

    def _is_stalled(self, since: float | None) -> bool:
        return since is not None and time.monotonic() - since > self._session.pace.max_stall

    def _dispatch(self, nodes: list[Node]) -> None:
        nodes = [node for node in nodes if node.held_slots & self._job.slots]
        if any(node.open_slots for node in nodes):
            self._job.before_repeats()  # a half-moved slot is walked on two nodes
        for node in nodes:
            if node.id not in self.shards:
                saved = self.saved_walks.pop(node.id, None)
                self.shards[node.id] = Shard(node, self._job, Tally(self._in_doubt), saved)
            shard = self.shards[node.id]
            shard.update(node)
            if not shard.is_given_up and self._is_ready(shard):
                work = partial(shard.work, self._session, self._quota, self.stop)
                shard.running = in_background(work)
        self._is_first_round = self._is_first_round and not nodes

    def _is_ready(self, shard: Shard) -> bool:
        """Whether a lane should start on this node now. Starts its walk over where it must."""
        now = time.monotonic()
        is_covered = shard.is_covered
        if is_covered and shard.walk and shard.walk.finished:
            if shard.unsettled_slots:
                shard.note_trouble(f"slots {show_slots(shard.unsettled_slots)} are half moved")
                shard.is_given_up = self._is_stalled(shard.troubled_since)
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
            is_same_process = shard.walk and shard.walk.process == shard.node.process
            if is_same_process and now - shard.changed_at < calm_s:
                shard.note_trouble("keys are still moving to it")
                return False
            self._job.before_repeats()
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
                self.failure = self.failure or FailedError(error)
                self.stop.request(str(error))
        return bool(ended)

    def _wind_down(self) -> None:
        if self._running():
            self.stop.request("it was abandoned")  # stands only if an exception brought us here
            wait(self._running(), _GRACE_S)
        self._collect()
        for shard in self.shards.values():
            if shard.running:  # still dialling or probing; its connection must not be used again
                shard.node.link.close()
