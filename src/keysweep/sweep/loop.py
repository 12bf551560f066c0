"""The one loop: a source, an action and one node. It never asks which command is running.

What must hold wherever it is cut off: `walk.cursor` never passes a name that is not handled.
Whatever was fetched after it is simply fetched again.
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
_GATHER_S = 0.2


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
    _names: list[bytes] = field(default_factory=list)
    _alone: list[bytes] = field(default_factory=list)
    _gathering_until: float = 0.0

    def run(self) -> None:
        while self._names or self._alone or not self.source.is_done:
            acts = self._has_a_batch()
            channel = self.worker if acts else self.reader
            channel.wait_for_turn(self.stop, changing=self.action.writes and channel is self.worker)
            names, batch, change = self._take() if acts else ([], Batch(), None)
            fetch = self._fetch_beside(change, channel)
            try:
                if parts := [part for part in (change, fetch) if part and part.commands]:
                    channel.step(parts, self.stop)
            except UnavailableError:
                self._lose(names)
                raise
            if change:
                self._settle(names, batch, change)
            if not self._names and not self._alone and not self.source.is_done:
                self.walk.cursor = self.source.cursor
                self._gathering_until = time.monotonic() + _GATHER_S
            if fetch:
                self._names += self.source.accept(fetch.replies)
            self.steps += 1

    def _has_a_batch(self) -> bool:
        if self._alone or self.source.is_done or self.reader is self.worker:
            return bool(self._names or self._alone)
        # A primary that is spared the walk should not get a round trip for every few keys.
        is_full = len(self._names) >= self.worker.fitting(self._kind)
        return is_full or (bool(self._names) and time.monotonic() > self._gathering_until)

    @property
    def _kind(self) -> str:
        return type(self.action).__name__

    def _take(self) -> tuple[list[bytes], Batch, Work]:
        queue, units = (self._alone, _ALONE_UNITS) if self._alone else (self._names, 1)
        is_local = not self.action.commands(queue[:1])
        wanted = len(queue) if is_local else max(1, self.worker.fitting(self._kind) // units)
        wanted = min(wanted, len(queue))
        while not (granted := self.quota.take(wanted, time.monotonic())):
            if self.quota.is_spent:
                self.stop.request(LIMIT_REACHED)
            self.stop.sleep_until(time.monotonic() + self.quota.retry_s)
            self.worker.wait_for_turn(self.stop, changing=self.action.writes)
        self.is_held_by_rate = granted < wanted
        self._gathering_until = 0.0
        names = queue[:granted]
        del queue[:granted]
        batch = self.router.pack(self.action, names, one_by_one=queue is self._alone)
        return names, batch, Work(self._kind, granted * units, batch.commands)

    def _fetch_beside(self, change: Work | None, channel: Channel) -> Work | None:
        """What is left of the step's budget goes to the next page, once the last is used up."""
        if self.source.is_done or channel is not self.reader:
            return None
        if change and (self._names or self._alone):
            return None
        count = channel.fitting(FETCH, beside=change if change and change.commands else None)
        return Work(FETCH, count, self.source.request(count)) if count else None

    def _settle(self, names: list[bytes], batch: Batch, change: Work) -> None:
        answers = self.router.unpack(batch, change.replies)
        outcome = self.action.settle(answers.names, answers.replies)
        outcome.failed += answers.failed
        self.quota.settle(len(names), outcome.changed + outcome.listed)
        self.tally.meet(answers.names)
        self.tally.add(outcome, self.walk)
        self._alone += answers.one_by_one
        if answers.lost_slots:
            self.walk.slots &= ~answers.lost_slots  # should they come back, they are walked again
        if answers.trouble:
            raise answers.trouble

    def _lose(self, names: list[bytes]) -> None:
        self.quota.settle(len(names), len(names) if self.action.writes else 0)
        if self.action.writes:
            self.tally.lose(names)
