"""One shard's keys, from its pages through its actions to its counts. It has no socket or clock.

It says what to send next, and is told what came back. It never asks which command is running.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import cast

from keysweep.actions import Action, Part
from keysweep.client.link import UnavailableError, pack
from keysweep.client.node import Node
from keysweep.engine.backlog import PAGE, Backlog, Batch
from keysweep.engine.control import StoppedError
from keysweep.engine.counting import CountedKeys, Tally
from keysweep.engine.cursor import Cursor
from keysweep.engine.job import Job
from keysweep.engine.routing import Router
from keysweep.engine.shard import WorkerSnapshot
from keysweep.errors import FailedError
from keysweep.pace.settings import Quota

_LOCAL_PAGE_KEYS = 1000
_FILLING_S = 0.02  # the longest that keys wait for others


class Pipeline:
    def __init__(
        self,
        job: Job,
        node: Node,
        start: WorkerSnapshot,
        quota: Quota,
        counted: CountedKeys,
        *,
        cursor: Cursor,
        actions: list[Action],
        fitting: Callable[[Action], int],
    ) -> None:
        """`fitting` says how many units the action's next batch may have."""
        self.cursor = cursor
        self.backlog = Backlog(actions, quota, fitting, counted.keys.repeats, job.source.id_of)
        self.tally = Tally(
            start.counts, counted, job.listed_as, accounts_for_rows=job.accounts_for_rows
        )
        self.next: Batch | None = None  # packed, and waiting for its turn
        self._router = Router(node, start.scan.slots, job.source)
        self._selection = job.selection
        self._always_blocks = bool(job.selection.where) or any(
            action.may_block and not action.sends for action in actions
        )
        self._answered: list[Batch] = []
        self._full_batch = 1  # how many keys the first action takes
        self._is_draining = False  # it fetches nothing until the cursor has been marked
        self._batch_at = math.inf

    @property
    def is_empty(self) -> bool:
        is_holding = self.next or self._answered or self.cursor.pages_waiting
        return not is_holding and self.backlog.is_empty

    @property
    def wants_page(self) -> bool:
        """Only when keys are running out, so that little is ever held."""
        cursor = self.cursor
        if self._is_draining or cursor.pages_waiting > 1:
            return False
        return len(self.backlog.selected) < self._full_batch and cursor.can_request

    def page(self, count: int) -> Batch:
        commands = self.cursor.request(count)
        return Batch(
            None, PAGE, count, commands=commands, packed=pack(commands), replies_due=len(commands)
        )

    def may_block(self, now: float) -> bool:
        """Whether taking in the replies, or preparing a batch, may have to wait for something."""
        if self._always_blocks or self.backlog.is_sync_due(now):
            return True
        return any(batch.action and batch.action.may_block for batch in self._answered)

    def move_cursor(self, in_flight: list[Batch], now: float) -> None:
        """As far as every key has been handled."""
        cursor = self.cursor
        if cursor.is_advance_due(now):
            cursor.advance(self._unhandled(in_flight), now)
        self._is_draining = cursor.is_mark_due(now)
        if self._is_draining and not in_flight and self.is_empty:
            cursor.mark(now)
            self._is_draining = False

    def _unhandled(self, in_flight: list[Batch]) -> Iterator[bytes]:
        in_batches = (batch.keys for batch in (self.next, *self._answered, *in_flight) if batch)
        return chain(self.backlog.waiting(with_follow_ups=True), *in_batches)

    def accept(self, batches: Iterable[Batch], *, takes_pages: bool = True) -> None:
        """Quick, so that the next write can leave. `prepare` does the work for each key."""
        for batch in batches:
            if batch.action:
                self._answered.append(batch)
            elif takes_pages:
                self.cursor.accept(batch.replies)

    def lose(self, batches: Iterable[Batch], node_id: str) -> None:
        """Their replies will never come, so they may or may not have been applied."""
        for batch in batches:
            is_change = batch.action and batch.action.writes and not batch.action.is_follow_up
            if is_change and not self.backlog.drop_if_stale(batch):
                self.backlog.lose(batch)
                if batch.granted:
                    entries = sum(part.allowed for part in cast(list[Part], batch.keys))
                    self.tally.counted.lost_entries[node_id] += entries
                elif not batch.is_repeat:
                    self.tally.counted.lose(batch.keys, node_id)

    def prepare(self, now: float, *, is_stopping: bool = False) -> bool:
        """Take in the replies that have come, and pack the next batch. Says if it got anywhere."""
        cursor = self.cursor
        if cursor.is_local and not (is_stopping or cursor.pages_waiting) and self.wants_page:
            cursor.accept(cursor.request(_LOCAL_PAGE_KEYS))
        has_moved = self._take_in(now)
        while not self.next and (
            batch := self.backlog.next_batch(
                now, admits=self._is_worth_a_batch(now), is_stopping=is_stopping
            )
        ):
            assert batch.action
            has_moved, self._batch_at = True, now
            self._router.pack(batch.action, batch)
            if batch.replies_due:
                self.next = batch
            else:
                self._settle(batch, now)
        return has_moved

    def _take_in(self, now: float) -> bool:
        """Settle the batches that have been answered, and top up the keys. Says if it did any."""
        cursor, selected, has_moved = self.cursor, self.backlog.selected, bool(self._answered)
        while self._answered:
            self._settle(self._answered.pop(0), now)
        if waiting := cursor.pages_waiting:
            self._full_batch = self.backlog.full_batch()
            if (missing := self._full_batch - len(selected)) > 0:
                selected += cursor.take(self._select, missing)
                has_moved |= cursor.pages_waiting < waiting
        return has_moved

    def _select(self, keys: list[bytes]) -> list[bytes] | None:
        try:
            return self._selection.pick(keys)
        except StoppedError:  # the worker meets the stop again, once nothing is in flight
            return None

    def _is_worth_a_batch(self, now: float) -> bool:
        """A batch costs both sides as much as dozens of keys do, so keys wait for others."""
        cursor, waiting = self.cursor, len(self.backlog.selected)
        if 2 * waiting >= self._full_batch or not waiting:
            return waiting > 0
        self._batch_at = min(self._batch_at, now)
        is_last = (self._is_draining or cursor.is_at_end) and not cursor.pages_waiting
        return is_last or now > self._batch_at + _FILLING_S

    def _settle(self, batch: Batch, now: float) -> None:
        action = batch.action
        assert action
        if self.backlog.drop_if_stale(batch):
            return
        keys, replies = self._router.unpack(action, batch)
        outcome = action.settle(keys, replies)
        if action.branch:
            outcome = action.branch.settled(action, keys, outcome)
        self.backlog.pass_on(batch, outcome, now)
        if batch.turned_away:
            action.release(batch.turned_away)
        if not action.is_follow_up:
            self.tally.add(keys, outcome, is_repeat=batch.is_repeat)
        for failed in (outcome.failed, batch.failed):
            if failed:
                self.cursor.count_failures(failed)
        if batch.moved_slots:
            self.cursor.drop_slots(batch.moved_slots)
        if batch.error:
            raise batch.error

    def hold(self, now: float) -> None:
        """Take in what has come, and take back the batch that was about to leave."""
        self._take_in(now)
        self._put_back_next()

    def count_the_rest(self, now: float) -> None:
        """What the server has done counts, whatever has ended the worker."""
        while self._answered:
            with suppress(UnavailableError, FailedError):
                self._settle(self._answered.pop(0), now)
        self._put_back_next()

    def _put_back_next(self) -> None:
        if (batch := self.next) and batch.action and not batch.action.is_follow_up:
            self.backlog.put_back(batch)
            self.next = None
