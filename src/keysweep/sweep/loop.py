"""The one loop: a source, its actions and one node. It never asks which command is running.

A step sends one batch of changes and asks for the next page. While the server is at it, the replies
before are read and the next batch is packed, so that the next step is ready when the replies come.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from keysweep.errors import FailedError
from keysweep.journal.checkpoint import Walk
from keysweep.pace.quota import Quota
from keysweep.server.link import UnavailableError
from keysweep.sweep.actions import Action
from keysweep.sweep.backlog import Backlog, Portion
from keysweep.sweep.channel import Channel, Work
from keysweep.sweep.routing import Batch, Router
from keysweep.sweep.sources import Source
from keysweep.sweep.stop import Stop, StoppedError
from keysweep.sweep.tally import Tally
from keysweep.sweep.trail import Trail

LIMIT_REACHED = "--max-keys was reached"
FETCH = "fetch"
_LOCAL_PAGE = 1000
_AFTERCARE_S = 0.7


@dataclass
class _Packed:
    portion: Portion
    batch: Batch
    work: Work
    growth_bytes: int

    @property
    def action(self) -> Action:
        return self.portion.stage.action


@dataclass
class Lane:
    source: Source
    actions: list[Action]
    reader: Channel  # where names come from
    worker: Channel  # where actions run; the same, unless a replica is walked
    router: Router
    walk: Walk
    trail: Trail
    tally: Tally
    quota: Quota
    stop: Stop
    interruption: str | None = None  # set from outside when the node is not worth going on with
    _page: tuple[int, list[bytes]] | None = None  # with the cursor that led to it
    _packed: list[_Packed] = field(default_factory=list)  # the one in flight, and the next
    _answered: list[_Packed] = field(default_factory=list)
    _is_draining: bool = False
    _is_stopping: bool = False

    def __post_init__(self) -> None:
        self.backlog = Backlog(self.actions, self.quota, self._fitting)
        self._writes = any(action.writes for action in self.actions)

    def run(self) -> None:
        try:
            while not (self.source.is_done and self._is_empty):
                change = self._packed[0] if self._packed else None
                channel = (change.action.channel or self.worker) if change else self.reader
                fetch = self._fetch_beside(change, channel)
                if change or fetch:
                    self._wait_for_turn(channel, change)
                    self._step(channel, change, fetch)
                elif not (self._prepare() or self.backlog.open_gates() or self._is_empty):
                    self._wait_for_quota()
                self._mark_if_due()
            self.tally.commit(self.walk)
        except StoppedError:
            with suppress(UnavailableError):
                self._stop_cleanly()
            raise
        finally:
            for change in self._answered:  # what the server has done counts, whatever came next
                with suppress(UnavailableError, FailedError):
                    self._settle(change)
            self.backlog.abandon()

    def _wait_for_turn(self, channel: Channel, change: _Packed | None) -> None:
        if self.interruption:
            raise UnavailableError(self.interruption)
        is_changing = self._writes and (channel is self.worker or channel is not self.reader)
        growth_bytes = change.growth_bytes if change else 0
        channel.wait_for_turn(self.stop, changing=is_changing, growth_bytes=growth_bytes)

    def _step(self, channel: Channel, change: _Packed | None, fetch: Work | None) -> None:
        parts = [change.work] if change else []
        if fetch and fetch.commands:
            parts.append(fetch)
        try:
            if parts:
                channel.step(parts, self.stop, meanwhile=self._prepare)
            else:
                self._prepare()  # the source needs no server
        except UnavailableError:
            is_lost = change and not change.work.replies and not channel.link.is_open
            if change and is_lost and change.action.writes and not change.action.is_aftercare:
                self.backlog.discharge(len(change.portion.names), len(change.portion.names))
                self.tally.lose(change.portion.names)
            raise
        finally:
            self.trail.count_step()
            if change and change.work.replies:  # also when packing the next one has failed
                self._answered.append(self._packed.pop(0))
        if fetch:
            cursor = self.source.cursor
            self._page = cursor, self.source.accept(fetch.replies)

    def _fetch_beside(self, change: _Packed | None, channel: Channel) -> Work | None:
        """What is left of the step's budget goes to the next page, if names are running out."""
        if self._is_draining or self.source.is_done or channel is not self.reader:
            return None
        if len(self.backlog.selected) >= self._worth_a_step:
            return None
        count = _LOCAL_PAGE
        if self.source.sends:
            count = channel.fitting(FETCH, beside=change.work if change else None)
        return Work(FETCH, count, self.source.request(count)) if count else None

    def _fitting(self, action: Action) -> int:
        return (action.channel or self.worker).fitting(action.kind)

    @property
    def _worth_a_step(self) -> int:
        """A primary that is spared the walk should not get a round trip for every few keys."""
        return 1 if self.reader is self.worker else self._fitting(self.actions[0])

    def _take_in(self) -> None:
        while self._answered:
            self._settle(self._answered.pop(0))
        if self._page:
            (cursor, names), self._page = self._page, None
            self.backlog.selected += self.trail.add(cursor, self.source.select(names))

    def _prepare(self) -> bool:
        """Take in the last step's replies and pack the next change. Says if it got anywhere."""
        has_moved = bool(self._page or self._answered)
        self._take_in()
        enough = 1 if self._is_draining or self.source.is_done else self._worth_a_step
        while portion := self.backlog.next_portion(
            admits=len(self.backlog.selected) >= enough, only_aftercare=self._is_stopping
        ):
            has_moved, action = True, portion.stage.action
            batch = self.router.pack(action, portion.names, one_by_one=portion.is_alone)
            work = Work(action.kind, portion.units, batch.commands)
            change = _Packed(portion, batch, work, action.growth_bytes(portion.names))
            if batch.commands:
                self._packed.append(change)
                break
            self._settle(change)
        return has_moved

    def _wait_for_quota(self) -> None:
        if self.quota.is_spent:
            self.stop.request(LIMIT_REACHED)
        self.stop.sleep_until(time.monotonic() + self.quota.retry_s)
        self._wait_for_turn(self.worker, None)

    def _settle(self, change: _Packed) -> None:
        answers = self.router.unpack(change.action, change.batch, change.work.replies)
        outcome = change.action.settle(answers.names, answers.replies)
        self.backlog.pass_on(change.portion, outcome, answers.one_by_one)
        if not change.action.is_aftercare:
            self.tally.meet(answers.names)
        self.tally.add(outcome, answers.failed)
        if answers.lost_slots:
            self.walk.slots &= ~answers.lost_slots  # should they come back, they are walked again
        if answers.trouble:
            raise answers.trouble

    def _stop_cleanly(self) -> None:
        """Note exactly what is done, and finish the aftercare of what has been changed."""
        self._take_in()
        unsent = [change for change in self._packed if not change.action.is_aftercare]
        waiting = chain(self.backlog.waiting(), *(change.portion.names for change in unsent))
        self.trail.mark_stop(waiting, None if self.source.is_done else self.source.cursor)
        self._is_stopping = True
        self._packed = [change for change in self._packed if change.action.is_aftercare]
        self.stop = Stop(None, _AFTERCARE_S)
        while (self._packed or self._prepare()) and not self.stop.reason():
            if self._packed:
                change = self._packed[0]
                self._step(change.action.channel or self.worker, change, None)

    @property
    def _is_empty(self) -> bool:
        return not (self._page or self._packed or self._answered) and self.backlog.is_empty

    def _mark_if_due(self) -> None:
        self._is_draining = self.trail.is_mark_due
        if self._is_draining and self._is_empty and not self.source.is_done:
            self.trail.mark(self.source.cursor)
            self._is_draining = False
