"""The one loop: a source, its actions and one node. It never asks which command is running.

A step sends a batch of changes, asks for the next page, or both. Each time round, the loop does the
first of these that it can: send a step, prepare one, or wait for the oldest step's replies. So our
own work is done while the server does its, and a second step can queue behind the first.
"""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from keysweep.actions import Action
from keysweep.client.link import Reply, UnavailableError, pack
from keysweep.engine.backlog import Backlog, Portion
from keysweep.engine.channel import Channel, Work
from keysweep.engine.routing import Batch, Router
from keysweep.engine.sources import Source
from keysweep.engine.stop import Stop, StoppedError
from keysweep.engine.tally import Tally
from keysweep.engine.trail import Trail
from keysweep.errors import FailedError
from keysweep.pace.quota import Quota
from keysweep.storage.checkpoint import Walk

LIMIT_REACHED = "--max-keys was reached"
FETCH = "fetch"
_LOCAL_PAGE = 1000
_AFTERCARE_S = 0.7
_PERISHES_S = 1.5  # longer than any rest between batches, so only a throttle reaches it


@dataclass
class _Packed:
    portion: Portion
    batch: Batch
    work: Work
    growth_bytes: int

    @property
    def action(self) -> Action:
        return self.portion.stage.action


class _Step(NamedTuple):
    channel: Channel
    change: _Packed | None
    fetch: Work | None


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
    _pages: list[tuple[int, list[bytes]]] = field(default_factory=list)  # each with its cursor
    _packed: _Packed | None = None  # the next change
    _under_way: deque[_Step] = field(default_factory=deque)
    _answered: list[_Packed] = field(default_factory=list)
    _is_draining: bool = False
    _is_stopping: bool = False

    def __post_init__(self) -> None:
        self.backlog = Backlog(self.actions, self.quota, self._fitting, self.tally.repeats)
        self._writes = any(action.writes for action in self.actions)
        self._is_perishable = any(action.is_perishable for action in self.actions)

    def run(self) -> None:
        try:
            while not (self.source.is_done and self._is_empty):
                self._mark_if_due()
                if self._send_if_possible() or self._prepare():
                    continue
                if self._under_way:
                    self._receive()
                elif not (self.backlog.open_gates() or self._is_empty):
                    self._wait_for_quota()
            self.tally.commit(self.walk)
        except StoppedError:
            with suppress(UnavailableError):
                self._stop_cleanly()
            raise
        finally:
            self._account_for_the_rest()

    def _send_if_possible(self) -> bool:
        change = self._packed
        channel = (change.action.channel or self.worker) if change else self.reader
        count = self._page_size(change, channel)
        asked_at = time.monotonic()
        if not (change or count) or not self._take_turn(channel, change):
            return False
        if self._is_perishable and time.monotonic() > asked_at + _PERISHES_S:
            self._check_again()
            return True
        fetch = None
        if count and (commands := self.source.request(count)):
            fetch = Work(FETCH, count, commands, pack(commands))
        elif count:
            self._accept([])  # the source needs no server
        if change or fetch:
            self._send(_Step(channel, change, fetch))
        return True

    def _check_again(self) -> None:
        if (change := self._packed) and not change.action.is_aftercare:
            change.portion.stage.names += change.portion.names
            self._packed = None
        self._take_in()
        self.backlog.send_back()

    def _page_size(self, change: _Packed | None, channel: Channel) -> int:
        """What is left of the step's budget goes to the next page, if names are running out."""
        if self._is_draining or self.source.is_done or any(step.fetch for step in self._under_way):
            return 0
        has_names = len(self.backlog.selected) >= self._worth_a_step or len(self._pages) > 1
        if has_names or channel is not self.reader:
            return 0
        if not self.source.sends:
            return 0 if self._pages else _LOCAL_PAGE
        return channel.fitting(FETCH, beside=change.work if change else None)

    def _take_turn(self, channel: Channel, change: _Packed | None) -> bool:
        """It waits, and can be stopped, only when no step is under way."""
        is_only_walked = channel is self.reader is not self.worker
        changing = self._writes and not is_only_walked
        growth_bytes = change.growth_bytes if change else 0
        if self._under_way:
            return not self.stop.reason() and channel.take_early_turn(
                changing=changing, growth_bytes=growth_bytes
            )
        channel.wait_for_turn(self.stop, changing=changing, growth_bytes=growth_bytes)
        return True

    def _send(self, step: _Step) -> None:
        channel, change, fetch = step
        self._under_way.append(step)
        self._packed = None
        self.trail.count_step()
        channel.send([work for work in (change and change.work, fetch) if work], self.stop)
        if not channel.is_timed:
            self._receive()  # the round trip is the only measure, and must hold nothing of ours

    def _receive(self) -> None:
        channel, change, fetch = self._under_way.popleft()
        try:
            channel.receive(self.stop)
        except UnavailableError:
            is_lost = not channel.link.is_open
            if change and is_lost and change.action.writes and not change.action.is_aftercare:
                self.backlog.discharge(len(change.portion.names), len(change.portion.names))
                if not change.portion.is_repeat:
                    self.tally.lose(change.portion.names)
            raise
        if change:
            self._answered.append(change)
        if fetch:
            self._accept(fetch.replies)

    def _accept(self, replies: list[Reply]) -> None:
        cursor = self.source.cursor
        self._pages.append((cursor, self.source.accept(replies)))

    def _account_for_the_rest(self) -> None:
        """What the server has done counts, whatever has ended the lane."""
        while self._under_way:
            with suppress(UnavailableError, FailedError):
                self._receive()
        for change in self._answered:
            with suppress(UnavailableError, FailedError):
                self._settle(change)
        if self._packed:
            self._packed.action.release(self._packed.portion.names)
        self.backlog.abandon()

    def _fitting(self, action: Action) -> int:
        return (action.channel or self.worker).fitting(action.kind)

    @property
    def _worth_a_step(self) -> int:
        """A primary that is spared the walk should not get a round trip for every few keys."""
        return 1 if self.reader is self.worker else self._fitting(self.actions[0])

    def _take_in(self) -> None:
        while self._answered:
            self._settle(self._answered.pop(0))
        while self._pages:
            cursor, names = self._pages.pop(0)
            self.backlog.selected += self.trail.add(cursor, self.source.select(names))

    def _prepare(self) -> bool:
        """Take in the replies that have come, and pack the next change. Says if it got anywhere."""
        has_moved = bool(self._pages or self._answered)
        self._take_in()
        enough = 1 if self._is_draining or self.source.is_done else self._worth_a_step
        while not self._packed and (
            portion := self.backlog.next_portion(
                admits=len(self.backlog.selected) >= enough, only_aftercare=self._is_stopping
            )
        ):
            has_moved, action = True, portion.stage.action
            batch = self.router.pack(action, portion.names, one_by_one=portion.is_alone)
            work = Work(action.kind, portion.units, batch.commands, batch.packed)
            change = _Packed(portion, batch, work, action.growth_bytes(portion.names))
            if batch.commands:
                self._packed = change
            else:
                self._settle(change)
        return has_moved

    def _wait_for_quota(self) -> None:
        if self.quota.is_spent:
            self.stop.request(LIMIT_REACHED)
        self.stop.sleep_until(time.monotonic() + self.quota.retry_s)
        self._take_turn(self.worker, None)

    def _settle(self, change: _Packed) -> None:
        answers = self.router.unpack(change.action, change.batch, change.work.replies)
        outcome = change.action.settle(answers.names, answers.replies)
        self.backlog.pass_on(change.portion, outcome, answers.one_by_one)
        if answers.untouched:
            change.action.release(answers.untouched)
        counted = [] if change.action.is_aftercare else answers.names
        self.tally.add(counted, outcome, answers.failed, is_repeat=change.portion.is_repeat)
        if answers.lost_slots:
            self.walk.slots &= ~answers.lost_slots  # should they come back, they are walked again
        if answers.trouble:
            raise answers.trouble

    def _stop_cleanly(self) -> None:
        """Finish the aftercare of what has been changed, and only then note what is done."""
        self._take_in()
        unsent: list[bytes] = []
        if self._packed and not self._packed.action.is_aftercare:
            unsent = self._packed.portion.names
            self._packed.action.release(unsent)
            self._packed = None
        self._is_stopping = True
        self.stop = Stop(None, _AFTERCARE_S)
        while self._packed or self._prepare():
            if self.stop.reason():
                return
            if change := self._packed:
                self._send(_Step(change.action.channel or self.worker, change, None))
                while self._under_way:
                    self._receive()
        waiting = chain(self.backlog.waiting(), unsent)
        self.trail.mark_stop(waiting, None if self.source.is_done else self.source.cursor)

    @property
    def _is_empty(self) -> bool:
        is_holding = self._under_way or self._pages or self._packed or self._answered
        return not is_holding and self.backlog.is_empty

    def _mark_if_due(self) -> None:
        self._is_draining = self.trail.is_mark_due
        if self._is_draining and self._is_empty and not self.source.is_done:
            self.trail.mark(self.source.cursor)
            self._is_draining = False
