"""The one loop: a source, an action and one node. It never asks which command is running.

A step sends one batch of changes and asks for the next page. While the server is at it, the page
before is sifted and packed, so that the next step is ready when the replies come.

What must hold wherever it is cut off: `walk.cursor` never passes a name that is not handled.
So a few times a second the loop stops fetching, finishes what it holds, and only then moves it.
"""

import time
from dataclasses import dataclass, field

from keysweep.journal.checkpoint import Walk
from keysweep.pace.quota import Quota
from keysweep.server.link import UnavailableError
from keysweep.sweep.actions import Action
from keysweep.sweep.channel import Channel, Work
from keysweep.sweep.routing import Batch, Router
from keysweep.sweep.sources import Source
from keysweep.sweep.stop import Stop
from keysweep.sweep.tally import Tally

LIMIT_REACHED = "--max-keys was reached"
FETCH = "fetch"
_ALONE_UNITS = 4  # a command for each key costs about this many times more
_MARK_EVERY_S = 0.25
_MARK_EVERY_STEPS = 16  # on a slow network, time alone would make every other step a short one


@dataclass
class _Change:
    names: list[bytes]
    batch: Batch
    work: Work


@dataclass
class Lane:
    source: Source
    action: Action
    reader: Channel  # where names come from
    worker: Channel  # where the action runs; the same, unless a replica is walked
    router: Router
    walk: Walk
    tally: Tally
    quota: Quota
    stop: Stop
    steps: int = 0
    is_held_by_rate: bool = False
    _page: list[bytes] = field(default_factory=list)  # fetched
    _names: list[bytes] = field(default_factory=list)  # selected
    _alone: list[bytes] = field(default_factory=list)  # refused in a group, to be sent singly
    _packed: list[_Change] = field(default_factory=list)  # the one in flight, and the next
    _is_draining: bool = False
    _marked_at: tuple[float, int] = (0.0, 0)

    def run(self) -> None:
        try:
            self._mark()
            while not (self.source.is_done and self._is_empty):
                change = self._packed[0] if self._packed else None
                channel = self.worker if change else self.reader
                fetch = self._fetch_beside(change, channel)
                if change or fetch:
                    is_changing = self.action.writes and channel is self.worker
                    channel.wait_for_turn(self.stop, changing=is_changing)
                    self._step(channel, change, fetch)
                elif not self._prepare():
                    self._wait_for_quota()
                self._mark_if_due()
            self.tally.commit(self.walk)
        finally:
            for unsent in self._packed:
                self.quota.settle(len(unsent.names), 0)

    def _step(self, channel: Channel, change: _Change | None, fetch: Work | None) -> None:
        parts = [
            part for part in (change.work if change else None, fetch) if part and part.commands
        ]
        try:
            if parts:
                channel.step(parts, self.stop, meanwhile=self._prepare)
            else:
                self._prepare()  # the source needs no server
        except UnavailableError:
            if change and self.action.writes:
                self.quota.settle(len(change.names), len(self._packed.pop(0).names))
                self.tally.lose(change.names)
            raise
        self.steps += 1
        if change:
            self._settle(self._packed.pop(0))
        if fetch:
            self._page = self.source.accept(fetch.replies)

    def _fetch_beside(self, change: _Change | None, channel: Channel) -> Work | None:
        """What is left of the step's budget goes to the next page, if names are running out."""
        if self._is_draining or self.source.is_done or channel is not self.reader:
            return None
        if self._alone or len(self._names) >= self._worth_a_step:
            return None
        count = channel.fitting(FETCH, beside=change.work if change else None)
        return Work(FETCH, count, self.source.request(count)) if count else None

    @property
    def _worth_a_step(self) -> int:
        """A primary that is spared the walk should not get a round trip for every few keys."""
        return 1 if self.reader is self.worker else self.worker.fitting(self.action.kind)

    def _prepare(self) -> bool:
        """Sift the last page and pack the next change. False if the quota grants nothing."""
        if self._page:
            self._names += self.source.select(self._page)
            self._page = []
        queue, units = (self._alone, _ALONE_UNITS) if self._alone else (self._names, 1)
        is_urgent = self._alone or self._is_draining or self.source.is_done
        if len(queue) < (1 if is_urgent else self._worth_a_step):
            return True
        wanted = len(queue)
        if self.action.sends:
            wanted = min(wanted, max(1, self.worker.fitting(self.action.kind) // units))
        granted = self.quota.take(wanted, time.monotonic())
        self.is_held_by_rate = granted < wanted
        if granted:
            names = queue[:granted]
            del queue[:granted]
            batch = self.router.pack(self.action, names, one_by_one=queue is self._alone)
            change = _Change(names, batch, Work(self.action.kind, granted * units, batch.commands))
            if batch.commands:
                self._packed.append(change)
            else:
                self._settle(change)
        return granted > 0

    def _wait_for_quota(self) -> None:
        if self.quota.is_spent:
            self.stop.request(LIMIT_REACHED)
        self.stop.sleep_until(time.monotonic() + self.quota.retry_s)
        self.worker.wait_for_turn(self.stop, changing=self.action.writes)

    def _settle(self, change: _Change) -> None:
        answers = self.router.unpack(change.batch, change.work.replies)
        outcome = self.action.settle(answers.names, answers.replies)
        self.quota.settle(len(change.names), outcome.changed + outcome.listed)
        self.tally.meet(answers.names)
        self.tally.add(outcome, answers.failed)
        self._alone += answers.one_by_one
        if answers.lost_slots:
            self.walk.slots &= ~answers.lost_slots  # should they come back, they are walked again
        if answers.trouble:
            raise answers.trouble

    @property
    def _is_empty(self) -> bool:
        return not (self._page or self._names or self._alone or self._packed)

    def _mark_if_due(self) -> None:
        at, steps = self._marked_at
        if self.steps >= steps + _MARK_EVERY_STEPS and time.monotonic() >= at + _MARK_EVERY_S:
            self._is_draining = True
        if self._is_draining and self._is_empty and not self.source.is_done:
            self.tally.commit(self.walk)
            self.walk.cursor = self.source.cursor
            self._mark()

    def _mark(self) -> None:
        self._is_draining = False
        self._marked_at = (time.monotonic(), self.steps)
