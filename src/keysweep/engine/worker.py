"""One shard's loop, on a thread of its own. It never asks which command is running.

A worker alone touches its connections, its cursor and its counts. It publishes frozen snapshots of
them, and is steered only through its control.

One write carries a batch of keys, or a request for the next page. Each time round, the loop
does the first of these that it can: send, prepare a batch, read the oldest replies, or wait. So our
own work is done while the server does its, and while earlier writes are on their way.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from keysweep.actions import Action, InPieces
from keysweep.actions.memory_goal import UntilMemory
from keysweep.client.cursors import UnorderedCursorsError
from keysweep.client.link import UnavailableError, pack
from keysweep.client.node import Node
from keysweep.engine.backlog import Backlog, Batch
from keysweep.engine.connection import PAGE, PacedConnection
from keysweep.engine.control import (
    NO_ORDERS,
    PAUSED,
    Control,
    SteeredError,
    StoppedError,
    StopReason,
)
from keysweep.engine.counting import CountedKeys, Tally
from keysweep.engine.cursor import Cursor
from keysweep.engine.job import Job
from keysweep.engine.routing import Router
from keysweep.engine.shard import WorkerSnapshot
from keysweep.engine.shard_connections import Connections, connect_shard, suit_to_size
from keysweep.errors import FailedError
from keysweep.keys.where import asking
from keysweep.pace.settings import Quota
from keysweep.sources import Reader
from keysweep.spec import options as opt

Publish = Callable[[WorkerSnapshot], None]

_LOCAL_PAGE_KEYS = 1000
_FOLLOW_UP_S = 0.7  # once told to stop
_PERISHES_S = 1.5  # longer than any rest between batches, so only a throttle reaches it
_FILLING_S = 0.02  # the longest that keys wait for others
_REVIEW_EVERY_S = 0.005
_PUBLISH_EVERY_S = 0.04
_LONGEST_NAP_S = 0.001  # while replies are due
_CONFIRM_TRIES = 8
_CONFIRM_MS = 250


@dataclass(frozen=True)
class Assignment:
    job: Job
    node: Node
    start: WorkerSnapshot
    quota: Quota
    counted: CountedKeys


def work(assignment: Assignment, control: Control, publish: Publish) -> None:
    """Go on from the shard's last snapshot until all of it is covered."""
    job, node, scan = assignment.job, assignment.node, assignment.start.scan
    actions = [*(job.prechecks.actions(node) if job.prechecks else ()), *job.actions(node)]
    connections = connect_shard(job, node, scan.replication_offset, actions, control)
    reader = job.source.reader(connections.source.node, scan.slots, job.selection)
    suit_to_size(job, connections, reader, actions)
    if job.retries:  # a sample ends by itself, and is not worth pausing
        control.obeyed = NO_ORDERS
    worker = _Worker(assignment, actions, connections, reader, control, publish)
    try:
        with asking(control):
            worker.run()
    except UnavailableError as error:
        replica = connections.source
        if replica.node is not node and not replica.link.is_open:
            raise UnavailableError(f"its replica {replica.node.address}: {error}") from None
        raise
    if worker.has_changed_keys:
        _wait_for_replicas(job, node, control)


def _wait_for_replicas(job: Job, node: Node, control: Control) -> None:
    """A failover would undo whatever no replica has received, so give them a moment."""
    replicas = node.info.number("connected_slaves")
    for _ in range(_CONFIRM_TRIES):
        if not replicas or control.stop_reason():
            return
        (confirmed,) = node.link.ask((b"WAIT", replicas, _CONFIRM_MS))
        if not isinstance(confirmed, int) or confirmed >= replicas:
            return
    job.target.note(
        f"A replica of {node.address} has not confirmed the last changes; "
        "a failover to it would undo them."
    )


class _Worker:
    def __init__(
        self,
        assignment: Assignment,
        actions: list[Action],
        connections: Connections,
        reader: Reader,
        control: Control,
        publish: Publish,
    ) -> None:
        job, start, counted = assignment.job, assignment.start, assignment.counted
        self._assignment = assignment
        self._actions = actions
        self._connections = connections
        self._reader = reader
        self._control = control
        self._publish_to = publish
        self._writes = any(action.writes for action in actions)
        self._is_perishable = any(action.is_perishable for action in actions)
        run_id, shard_count = connections.source.node.run_id, job.target.shard_count
        self._cursor = Cursor(start.scan, reader, run_id, shard_count, time.monotonic())
        self._backlog = Backlog(actions, assignment.quota, self._fitting, counted.keys.repeats)
        self._router = Router(assignment.node, start.scan.slots, job.source)
        self._tally = Tally(
            start.counts, counted, job.listed_as, accounts_for_rows=job.accounts_for_rows
        )
        self._next: Batch | None = None  # packed, and waiting for its turn
        self._in_flight: deque[tuple[PacedConnection, Batch]] = deque()
        self._first_sending = next((action for action in actions if action.sends), None)
        self._full_batch = 1  # how many keys it takes
        self._in_pieces = next((each for each in actions if isinstance(each, InPieces)), None)
        self._goal = next((each for each in actions if isinstance(each, UntilMemory)), None)
        self._answered: list[Batch] = []
        self._is_draining = False  # it fetches nothing until the cursor has been marked
        self._turn_at = math.inf  # of the write that is waiting, unless a reply must come first
        self._batch_s, self._worst_batch_s = start.batch_s, start.worst_batch_s
        self._fraction = self._publish_at = self._review_at = self._batch_at = 0.0

    @property
    def has_changed_keys(self) -> bool:
        return self._writes and self._tally.changed > 0

    def run(self) -> None:
        self._batch_at = time.monotonic()
        self._publish_at = self._batch_at + _PUBLISH_EVERY_S
        try:
            while not self._cursor.scan.finished:
                try:
                    self._step()
                except SteeredError:
                    self._obey()
            if self._goal and not self._goal.is_met:
                self._control.obeyed = None
                self._goal.review(self._control.sleep_until, self._is_stopped)
        except StoppedError:
            with suppress(UnavailableError):
                self._stop_cleanly()
            raise
        except UnorderedCursorsError:
            self._connections.source.link.has_odd_cursors = True
            self._count_the_rest()  # first, since their failures are to be forgotten too
            self._cursor.start_over()
            raise
        finally:
            try:
                self._count_the_rest()
                self._clean_up()
            finally:
                self._publish()
                self._backlog.abandon()

    def _step(self) -> None:
        if self._mark_if_due() or self._send_if_possible() or self._prepare():
            return
        if self._in_flight:
            self._receive_or_rest()
        elif self._backlog.sync() or self._is_empty:
            return
        elif self._goal and self._goal.is_due_for_review:
            if self._goal.review(self._control.sleep_until, self._is_stopped):
                self._cursor.finish()
        else:
            self._wait_for_quota()

    def _obey(self) -> None:
        """Take up a new pace, or pause. Nothing is in flight."""
        job, control = self._assignment.job, self._control
        earlier, orders = control.obeyed or NO_ORDERS, control.steering.orders
        control.obeyed = orders
        if orders.limits is not earlier.limits:
            pace = control.steered(job.pace)
            for connection in self._connections:
                connection.set_pace(pace)
            if job.quota:
                job.quota.set_limits(pace.rate, pace.max_keys)
        if orders.paused_at is not None:
            # What has been learnt of a key goes stale, and a half-restored one would expire.
            self._take_in()
            self._put_back_next()
            self._clean_up()
            self._backlog.start_again()
            self._publish()
            with suppress(SteeredError):
                control.sleep_until(math.inf)
            self._obey()

    def _mark_if_due(self) -> bool:
        now = time.monotonic()
        if now < self._review_at and not (self._is_draining or self._cursor.is_at_end):
            return False
        self._review_at = now + _REVIEW_EVERY_S
        if now >= self._publish_at:
            self._publish()
        if self._cursor.is_advance_due(now):
            self._cursor.advance(self._unhandled(), now)
        self._is_draining = self._cursor.is_mark_due(now)
        if not (self._is_draining and self._is_empty):
            return False
        self._cursor.mark(now)
        return True

    def _unhandled(self) -> Iterator[bytes]:
        batches = (self._next, *self._answered, *(batch for _, batch in self._in_flight))
        in_batches = (batch.keys for batch in batches if batch)
        return chain(self._backlog.waiting(with_follow_ups=True), *in_batches)

    @property
    def _is_empty(self) -> bool:
        is_holding = self._in_flight or self._next or self._answered or self._cursor.pages_waiting
        return not is_holding and self._backlog.is_empty

    def _send_if_possible(self) -> bool:
        batch, self._turn_at = self._next, math.inf
        if batch and batch.action and not self._is_turn_of_a_page():
            connection = self._connections.of(batch.action)
        elif batch or (self._reader.sends and self._wants_page()):
            connection, batch = self._connections.source, None
        else:
            return False
        asked_at = time.monotonic()
        if not self._take_turn(connection, batch, asked_at):
            return False
        if not connection.wait_for_other_calls(batch, self._has_orders):
            return True
        if self._is_perishable and time.monotonic() > asked_at + _PERISHES_S:
            connection.link.turns.end(0.0)
            self._take_in()
            self._put_back_next()
            self._backlog.start_again()
        else:
            self._send(connection, batch or self._page(connection))
        return True

    def _is_turn_of_a_page(self) -> bool:
        """Far away, pages and batches take turns. Otherwise a round trip of one would follow a
        round trip of the other, and all our own work would fall into half of the time.
        """
        if not (self._reader.is_pipelined and self._in_flight):
            return False
        has_room = self._cursor.pages_waiting < len(self._in_flight) and not self._is_draining
        return has_room and bool(self._in_flight[-1][1].action) and self._cursor.can_request

    def _wants_page(self) -> bool:
        """Only when keys are running out, so that little is ever held."""
        cursor = self._cursor
        if self._is_draining or cursor.pages_waiting > 1:
            return False
        return len(self._backlog.selected) < self._full_batch and cursor.can_request

    def _page(self, source: PacedConnection) -> Batch:
        count = source.fitting(PAGE) if self._reader.is_pipelined else source.fitting_lone_page()
        commands = self._cursor.request(count)
        return Batch(None, PAGE, count, commands=commands, packed=pack(commands))

    def _fitting(self, action: Action) -> int:
        return self._connections.of(action).fitting(action.kind)

    def _take_turn(self, connection: PacedConnection, batch: Batch | None, now: float) -> bool:
        """It waits, and can be stopped, only when nothing is in flight."""
        changing, growth_bytes = self._changes(connection), batch.growth_bytes if batch else 0
        if not self._in_flight:
            connection.wait_for_turn(
                self._control, self._is_stopped, changing=changing, growth_bytes=growth_bytes
            )
            return True
        if not self._has_orders():
            self._turn_at = connection.next_turn(now, changing=changing, growth_bytes=growth_bytes)
        return self._turn_at <= now

    def _has_orders(self) -> bool:
        return bool(self._control.stop_reason()) or self._control.is_steered

    def _changes(self, connection: PacedConnection) -> bool:
        is_only_scanned = connection is self._connections.source is not self._connections.primary
        return self._writes and not is_only_scanned

    def _is_stopped(self) -> bool:
        """Asked now and then during any long wait, which is when others want to know why."""
        self._publish()
        return bool(self._control.stop_reason())

    def _send(self, connection: PacedConnection, batch: Batch) -> None:
        self._in_flight.append((connection, batch))
        if batch.action:
            self._next = None
        self._cursor.count_batch()
        connection.send(batch, self._is_stopped, changing=self._changes(connection))
        # Without TIME the round trip is the only measure, and must hold nothing else.
        while self._in_flight and (connection.link.turns.is_held or not connection.is_timed):
            self._receive()

    def _receive_or_rest(self) -> None:
        """Read the oldest replies if they have come. Blocking could make the next write late."""
        turn_at = self._turn_at
        if self._backlog.is_held_by_rate and not self._control.stop_reason():
            turn_at = min(turn_at, time.monotonic() + self._assignment.quota.retry_s)
        connection = self._in_flight[0][0]
        if turn_at == math.inf or not connection.is_far or connection.has_replies(self._is_stopped):
            self._receive()
        elif (left_s := turn_at - time.monotonic()) > 0:
            time.sleep(min(left_s, _LONGEST_NAP_S))

    def _receive(self, *, takes_pages: bool = True) -> None:
        connection, batch = self._in_flight.popleft()
        try:
            cost_s = connection.receive(self._is_stopped)
        except UnavailableError:
            if not connection.link.is_open:
                self._lose(batch)
            raise
        self._batch_s, self._worst_batch_s = cost_s, max(self._worst_batch_s, cost_s)
        if batch.action:
            self._answered.append(batch)
        elif takes_pages:
            self._cursor.accept(batch.replies)

    def _lose(self, batch: Batch) -> None:
        """Its reply will never come, so it may or may not have been applied."""
        action = batch.action
        if not (action and action.writes) or action.is_follow_up:
            return
        if not self._backlog.drop_if_stale(batch):
            self._backlog.lose(batch)
            if not batch.is_repeat:
                self._assignment.counted.lose(batch.keys, self._assignment.node.id)

    def _take_in(self) -> bool:
        """Settle the batches that have been answered, and top up the keys. Says if it did any."""
        cursor, selected, has_moved = self._cursor, self._backlog.selected, bool(self._answered)
        while self._answered:
            self._settle(self._answered.pop(0))
        if cursor.pages_waiting:
            self._full_batch = self._fitting(self._first_sending) if self._first_sending else 1
            if (missing := self._full_batch - len(selected)) > 0:
                waiting = cursor.pages_waiting
                selected += cursor.take(self._select, missing)
                has_moved |= cursor.pages_waiting < waiting
        return has_moved

    def _select(self, keys: list[bytes]) -> list[bytes] | None:
        try:
            return self._assignment.job.selection.pick(keys)
        except StoppedError:  # the loop meets the stop again, once nothing is in flight
            return None

    def _prepare(self, *, is_stopping: bool = False) -> bool:
        """Take in the replies that have come, and pack the next batch. Says if it got anywhere."""
        has_moved = not (self._reader.sends or is_stopping) and self._read_locally()
        has_moved |= self._take_in()
        now = time.monotonic()
        while not self._next and (
            batch := self._backlog.next_batch(
                now, admits=self._is_worth_a_batch(now), is_stopping=is_stopping
            )
        ):
            self._batch_at = now
            assert batch.action
            has_moved = True
            self._router.pack(batch.action, batch)
            if batch.commands:
                self._next = batch
            else:
                self._settle(batch)
        return has_moved

    def _read_locally(self) -> bool:
        """The next page of a source that is on this machine, if it is needed."""
        if self._cursor.pages_waiting or not self._wants_page():
            return False
        if reason := self._control.stop_reason():
            if self._in_flight:
                return False
            raise StoppedError(reason)
        self._cursor.accept(self._cursor.request(_LOCAL_PAGE_KEYS))
        return True

    def _is_worth_a_batch(self, now: float) -> bool:
        """A write costs both sides as much as a hundred keys do, so keys wait for a full batch."""
        cursor, waiting = self._cursor, len(self._backlog.selected)
        # Nearby, half of one is better than a server that idles until the next page is asked for.
        enough = self._full_batch if self._connections.source.is_far else self._full_batch / 2
        if waiting >= enough or not waiting:
            return waiting > 0
        is_last = (self._is_draining or cursor.is_at_end) and not cursor.pages_waiting
        return is_last or now > self._batch_at + _FILLING_S

    def _settle(self, batch: Batch) -> None:
        action = batch.action
        assert action
        if self._backlog.drop_if_stale(batch):
            return
        keys, replies = self._router.unpack(action, batch)
        outcome = action.settle(keys, replies)
        self._backlog.pass_on(batch, outcome, time.monotonic())
        if batch.turned_away:
            action.release(batch.turned_away)
        if not action.is_follow_up:
            self._tally.add(keys, outcome, is_repeat=batch.is_repeat)
        for failed in (outcome.failed, batch.failed):
            if failed:
                self._cursor.count_failures(failed)
        if batch.moved_slots:
            self._cursor.drop_slots(batch.moved_slots)
        if batch.error:
            raise batch.error

    def _wait_for_quota(self) -> None:
        quota = self._assignment.quota
        self._control.sleep_until(time.monotonic() + quota.retry_s)  # the limits may be raised
        if quota.is_spent:
            raise StoppedError(StopReason.MAX_KEYS)
        if quota.has_all_matches:
            raise StoppedError(StopReason.MAX_MATCHES)
        self._take_turn(self._connections.primary, None, time.monotonic())

    def _put_back_next(self) -> None:
        if (batch := self._next) and batch.action and not batch.action.is_follow_up:
            self._backlog.put_back(batch)
            self._next = None

    def _stop_cleanly(self) -> None:
        """Finish the follow-ups of what has been changed, and only then note what is done."""
        self._take_in()
        self._put_back_next()
        self._control = Control(seconds=_FOLLOW_UP_S)
        while self._next or self._prepare(is_stopping=True):
            if self._control.stop_reason():
                return
            if (batch := self._next) and batch.action:
                self._send(self._connections.of(batch.action), batch)
                while self._in_flight:
                    self._receive()
        self._publish()  # while the cursor still knows how much of its last pages is done
        self._cursor.mark_stop(self._backlog.waiting())

    def _count_the_rest(self) -> None:
        """What the server has done counts, whatever has ended the worker."""
        while self._in_flight:
            with suppress(UnavailableError, FailedError):
                self._receive(takes_pages=False)
        while self._answered:
            with suppress(UnavailableError, FailedError):
                self._settle(self._answered.pop(0))
        self._put_back_next()

    def _clean_up(self) -> None:
        if self._in_pieces and (commands := self._in_pieces.clean_up()):
            with suppress(UnavailableError):
                give_up = Control(seconds=_FOLLOW_UP_S).stop_reason
                self._connections.primary.link.ask_until(give_up, commands)

    def _publish(self) -> None:
        cursor, primary, source = self._cursor, self._connections.primary, self._connections.source
        self._publish_at = time.monotonic() + _PUBLISH_EVERY_S
        self._fraction = max(self._fraction, cursor.fraction(self._backlog.count))
        if self._goal:
            self._fraction = max(self._fraction, self._goal.fraction)
        self._publish_to(
            WorkerSnapshot(
                scan=cursor.scan,
                counts=self._tally.counts(cursor.failed),
                fraction=self._fraction,
                fraction_later=cursor.fraction_later,
                seconds_later=cursor.fraction_later * source.seconds_to_scan(),
                holdup=None if cursor.scan.finished else self._holdup(),
                latency_s=primary.load.latency_s,
                baseline_s=primary.load.baseline_s,
                batch_s=self._batch_s,
                worst_batch_s=self._worst_batch_s,
                uses_scan=self._reader.scans,
            )
        )

    def _holdup(self) -> str | None:
        if self._control.obeyed and self._control.obeyed.paused_at is not None:
            return PAUSED
        holdups = [connection.holdup for connection in self._connections]
        if holdup := next(filter(None, holdups), None):
            return holdup
        if reason := self._connections.primary.load.reason or self._connections.source.load.reason:
            return f"slowed: {reason}"
        if self._in_pieces and (progress := self._in_pieces.progress):
            return progress
        return f"held to {opt.RATE}" if self._backlog.is_held_by_rate else None
