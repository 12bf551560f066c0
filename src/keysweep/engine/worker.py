"""One shard's work: it carries a pipeline's batches over paced connections, on the shared loop.

A worker alone touches its connections and its pipeline. It publishes frozen snapshots of them, and
is steered only through its control.

Each time round it sends a write, prepares the next while the server works, and reads the replies.
A write carries a batch of keys, and asks for the next page with what is left of its budget.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from keysweep.client.cursors import UnorderedCursorsError
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.engine import loop
from keysweep.engine.backlog import Batch
from keysweep.engine.connection import PacedConnection
from keysweep.engine.control import (
    NO_ORDERS,
    PAUSED,
    Control,
    SteeredError,
    StoppedError,
    StopReason,
)
from keysweep.engine.counting import CountedKeys
from keysweep.engine.cursor import Cursor, RecentKeys
from keysweep.engine.job import Job
from keysweep.engine.pipeline import Pipeline
from keysweep.engine.shard import WorkerSnapshot
from keysweep.engine.shard_connections import (
    connect_shard,
    defers_one_in,
    remember_costs,
    suit_to_size,
)
from keysweep.errors import FailedError, is_interruption
from keysweep.keys.where import asking
from keysweep.pace.settings import Quota
from keysweep.spec import options as opt

T = TypeVar("T")

_FOLLOW_UP_S = 0.7  # once told to stop
_PERISHES_S = 1.5  # longer than any rest between batches, so only a throttle reaches it
_REVIEW_EVERY_S = 0.005
_PUBLISH_EVERY_S = 0.04
_CONFIRM_S = 2.0
_CONFIRM_MS = 100  # the server may take a tenth of a second more
_LAST_TEST_S = 0.5  # what --max-time must leave for one more WAIT and the test of completeness


class Worker:
    def __init__(self, job: Job, node: Node, quota: Quota, control: Control) -> None:
        self.node = node
        self.control = control
        self.latest: WorkerSnapshot | None = None  # any thread may read it
        self._job = job
        self._waits_under = control  # another one, once this has been stopped
        self._quota = quota
        self._in_flight: deque[tuple[PacedConnection, list[Batch]]] = deque()
        self._review_at = self._publish_at = 0.0

    async def work(self, start: WorkerSnapshot, counted: CountedKeys) -> None:
        """Go on from the shard's last snapshot until all of it is covered."""
        await loop.in_thread(partial(self._connect, start, counted))
        try:
            await self._run()
        except UnavailableError as error:
            replica = self._connections.source
            if replica.node is not self.node and not replica.link.is_open:
                raise UnavailableError(f"its replica {replica.node.address}: {error}") from None
            raise
        remember_costs(self._job, self._connections.primary)
        if self._connections.primary.changes and self._pipeline.tally.changed:
            await self._wait_for_replicas()

    def _connect(self, start: WorkerSnapshot, counted: CountedKeys) -> None:
        job, node, scan = self._job, self.node, start.scan
        self.control.raise_if_stopped()  # it may have waited for this thread
        self._actions = [
            *(job.prechecks.actions(node) if job.prechecks else ()),
            *job.actions(node),
        ]
        connections = connect_shard(job, node, scan.replication_offset, self._actions, self.control)
        source = connections.source.node
        reader = job.source.reader(source, scan.slots, job.selection)
        suit_to_size(job, connections, reader, self._actions)
        removes_keys = connections.primary.changes and not job.keeps_keys
        recent = RecentKeys(
            job.target.shard_count, removes_keys=removes_keys, pages_overlap=reader.is_pipelined
        )
        cursor = Cursor(scan, reader, source.run_id, recent, time.monotonic())
        cursor.defers_one_in = defers_one_in(job, node)
        self._connections, self._start = connections, start
        self._pipeline = Pipeline(
            job,
            node,
            start,
            self._quota,
            counted,
            cursor=cursor,
            actions=self._actions,
            fitting=connections.fitting,
        )
        if job.retries:  # a sample ends by itself, and is not worth pausing
            self.control.obeyed = NO_ORDERS

    async def _run(self) -> None:
        pipeline = self._pipeline
        self._publish_at = time.monotonic() + _PUBLISH_EVERY_S
        try:
            while not pipeline.cursor.scan.finished:
                try:
                    await self._step()
                except SteeredError:
                    await self._obey()
            self.control.obeyed = None
            for action in self._actions:
                if action.awaits_review(is_at_end=True):
                    await loop.in_thread(partial(action.review, *self._waiting))
        except StoppedError:
            with suppress(UnavailableError):
                await self._stop_cleanly()
            raise
        except UnorderedCursorsError:
            self._connections.source.link.has_odd_cursors = True
            await self._count_the_rest()  # first, since their failures are to be forgotten too
            pipeline.cursor.start_over()
            raise
        except BaseException as error:
            if is_interruption(error):  # at any point, so what is on its way is not known
                self.node.link.close()
                self._in_flight.clear()
            raise
        finally:
            try:
                await self._count_the_rest()
                await self._clean_up()
            finally:
                self._publish()
                pipeline.backlog.abandon()

    async def _step(self) -> None:
        pipeline, in_flight = self._pipeline, self._in_flight
        turn_at = await self._send_if_possible()
        has_moved = await self._unblocked(pipeline.prepare)
        now = time.monotonic()
        if now >= self._review_at or not in_flight:
            self._review(now)
        if not in_flight:
            if not (pipeline.next or pipeline.cursor.scan.finished):
                await self._go_on_without_sending(has_moved=has_moved)
        elif in_flight[0][0].is_far:
            await self._receive(until=self._next_chance(turn_at, now, has_moved=has_moved))
        elif turn_at is None or turn_at > now or not (pipeline.next or pipeline.wants_page):
            await self._receive()

    def _next_chance(self, turn_at: float | None, now: float, *, has_moved: bool) -> float:
        """To send another write behind those that are on their way."""
        if turn_at is not None:
            return turn_at
        if has_moved or self._pipeline.wants_page:
            return now
        is_held = self._pipeline.backlog.is_held_by_rate and not self._has_orders()
        return now + self._quota.retry_s if is_held else math.inf

    def _review(self, now: float) -> None:
        self._review_at = now + _REVIEW_EVERY_S
        if now >= self._publish_at:
            self._publish()
        in_flight = [batch for _, write in self._in_flight for batch in write]
        self._pipeline.move_cursor(in_flight, now)

    async def _unblocked(self, work: Callable[[float], T], *, syncs: bool = False) -> T:
        """Call a method of the pipeline, on another thread if that could hold up the loop."""
        now = time.monotonic()
        if not self._pipeline.may_block(math.inf if syncs else now):
            return work(now)

        def on_thread() -> T:
            with asking(self.control):
                return work(now)

        return await loop.in_thread(on_thread)

    async def _send_if_possible(self) -> float | None:
        """Says when to try again, unless replies come first. None if there is nothing to send."""
        pipeline, source = self._pipeline, self._connections.source
        batch = pipeline.next
        wants_page = not pipeline.cursor.is_local and pipeline.wants_page
        if wants_page and source.is_far and not pipeline.cursor.is_pipelined:
            batch = None  # one page for each round trip is the limit, so it does not wait
        if not (batch or wants_page):
            return None
        connection = self._connections.of(batch.action) if batch and batch.action else source
        asked_at, growth_bytes = time.monotonic(), batch.growth_bytes if batch else 0
        if not self._in_flight:
            await connection.wait_for_turn(self.control, self._is_stopped, growth_bytes)
        elif self._has_orders():
            return math.inf
        elif (turn_at := connection.next_turn(asked_at, growth_bytes)) > asked_at + loop.EARLY_S:
            return turn_at
        if not await connection.wait_for_other_calls(batch, self._has_orders):
            return math.inf if self._in_flight else None
        if time.monotonic() > asked_at + _PERISHES_S and any(
            action.is_perishable for action in self._actions
        ):
            connection.link.turns.end(0.0)
            await self._unblocked(pipeline.hold)
            pipeline.backlog.start_again()
            return None
        write = [batch] if batch else []
        if wants_page and connection is source:
            count = source.fitting_page(batch, is_pipelined=pipeline.cursor.is_pipelined)
            write += [pipeline.page(count)] if count else []
        await self._send(connection, write)
        return connection.next_turn(time.monotonic(), 0) if connection.overlaps else math.inf

    def _has_orders(self) -> bool:
        return bool(self.control.stop_reason()) or self.control.is_steered

    def _is_stopped(self) -> bool:
        """Asked now and then during any long wait, which is when others want to know why."""
        self._publish()
        return bool(self._waits_under.stop_reason())

    async def _send(self, connection: PacedConnection, write: list[Batch]) -> None:
        self._in_flight.append((connection, write))
        if write[0].action:
            self._pipeline.next = None
        self._pipeline.cursor.count_batch()
        await connection.send(write, self._is_stopped, inspects=self._may_be_last(write[-1]))
        # Without TIME the round trip is the only measure, and must hold nothing else.
        while self._in_flight and (connection.link.turns.is_held or not connection.is_timed):
            await self._receive()

    def _may_be_last(self, batch: Batch) -> bool:
        """If so, the test of completeness can go in the same write, and save a round trip."""
        primary, pipeline, node = self._connections.primary, self._pipeline, self.node
        if primary.has_throttle or node.myself or not self._connections.is_one:
            return False
        if not self._job.retries or (primary.changes and node.info.number("connected_slaves")):
            return False
        sending = [action for action in self._actions if action.sends]
        if batch.action:
            return batch.action is sending[-1] and pipeline.cursor.is_done and pipeline.is_empty
        # If the page has no match, which is worth a guess where a round trip costs more.
        is_only_page = batch.units > (node.keys or 0) and pipeline.cursor.uses_scan
        return is_only_page and (primary.is_far or not sending)

    async def _receive(self, until: float = math.inf, *, takes_pages: bool = True) -> None:
        """The replies to the oldest write, if they come by then."""
        connection, write = self._in_flight[0]
        try:
            if not await connection.receive(self._is_stopped, until):
                return
        except UnavailableError:
            self._in_flight.popleft()
            if not connection.link.is_open:
                self._pipeline.lose(write, self.node.id)
            raise
        self._in_flight.popleft()
        self._pipeline.accept(write, takes_pages=takes_pages)

    async def _go_on_without_sending(self, *, has_moved: bool) -> None:
        """Nothing is on its way, and no batch is ready."""
        pipeline = self._pipeline
        if has_moved or pipeline.wants_page or pipeline.is_empty:
            if pipeline.cursor.is_local:
                self.control.raise_if_ordered()
                await loop.give_way()
            return
        if await self._unblocked(lambda _: pipeline.backlog.sync(), syncs=True):
            return
        for action in self._actions:
            if action.awaits_review(is_at_end=False):
                if await loop.in_thread(partial(action.review, *self._waiting)):
                    pipeline.cursor.finish()
                return
        await loop.rest(self.control, time.monotonic() + self._quota.retry_s)  # limits may rise
        if self._quota.is_spent:
            raise StoppedError(StopReason.MAX_KEYS)
        if self._quota.has_all_matches:
            raise StoppedError(StopReason.MAX_MATCHES)
        await self._connections.primary.wait_for_turn(self.control, self._is_stopped, 0)

    @property
    def _waiting(self) -> tuple[Callable[[float], None], Callable[[], bool]]:
        return self.control.sleep_until, self._is_stopped

    async def _obey(self) -> None:
        """Take up a new pace, or pause. Nothing is in flight."""
        job, control = self._job, self.control
        while True:
            earlier, orders = control.obeyed or NO_ORDERS, control.steering.orders
            control.obeyed = orders
            if orders.limits is not earlier.limits:
                pace = control.steered(job.pace)
                for connection in self._connections:
                    connection.set_pace(pace)
                if job.quota:
                    job.quota.set_limits(pace.rate, pace.max_keys)
            if orders.paused_at is None:
                return
            # What has been learnt of a key goes stale, and a half-restored one would expire.
            await self._unblocked(self._pipeline.hold)
            await self._clean_up()
            self._pipeline.backlog.start_again()
            self._publish()
            with suppress(SteeredError):
                await loop.rest(control, math.inf)

    async def _stop_cleanly(self) -> None:
        """Finish the follow-ups of what has been changed, and only then note what is done."""
        pipeline = self._pipeline
        await self._unblocked(pipeline.hold)
        self._waits_under = Control(seconds=_FOLLOW_UP_S)
        prepare = partial(pipeline.prepare, is_stopping=True)
        while pipeline.next is not None or await self._unblocked(prepare, syncs=True):
            if self._waits_under.stop_reason():
                return
            if (batch := pipeline.next) and batch.action:
                await self._send(self._connections.of(batch.action), [batch])
                while self._in_flight:
                    await self._receive()
        self._publish()  # while the cursor still knows how much of its last pages is done
        pipeline.cursor.mark_stop(pipeline.backlog.waiting())

    async def _count_the_rest(self) -> None:
        while self._in_flight:
            with suppress(UnavailableError, FailedError):
                await self._receive(takes_pages=False)
        await self._unblocked(self._pipeline.count_the_rest)

    async def _clean_up(self) -> None:
        if commands := [command for action in self._actions for command in action.clean_up()]:
            with suppress(UnavailableError):
                give_up = Control(seconds=_FOLLOW_UP_S).stop_reason
                await loop.ask(self._connections.primary.link, commands, give_up)

    async def _wait_for_replicas(self) -> None:
        """A failover would undo whatever no replica has received, so give them a moment."""
        node, control = self.node, self.control
        if not (replicas := node.info.number("connected_slaves")):
            return
        wait_s = min(_CONFIRM_S, control.steered(self._job.pace).max_stall)
        wait_s = min(wait_s, control.time_left_s() - _LAST_TEST_S)
        until = time.monotonic() + (0 if self._connections.primary.has_changed_little else wait_s)
        while not control.stop_reason():
            if control.time_left_s() < _LAST_TEST_S / 2:
                break
            command = (b"WAIT", replicas, _CONFIRM_MS)
            (confirmed,) = await loop.ask(node.link, [command], control.stop_reason)
            if not isinstance(confirmed, int) or confirmed >= replicas:
                return
            if time.monotonic() >= until:
                break
        self._job.target.note(
            f"A replica of {node.address} has not confirmed the last changes; "
            "a failover to it would undo them."
        )

    def _publish(self) -> None:
        pipeline, connections = self._pipeline, self._connections
        cursor, primary = pipeline.cursor, connections.primary
        self._publish_at = time.monotonic() + _PUBLISH_EVERY_S
        self.latest = WorkerSnapshot(
            scan=cursor.scan,
            counts=pipeline.tally.counts(cursor.failed),
            fraction=max(
                self.latest.fraction if self.latest else 0.0,
                cursor.fraction(pipeline.backlog.count),
                *(action.fraction for action in self._actions),
            ),
            fraction_later=cursor.fraction_later,
            seconds_later=cursor.fraction_later * connections.source.seconds_to_scan(),
            holdup=None if cursor.scan.finished else self._holdup(),
            latency_s=primary.load.latency_s,
            baseline_s=primary.load.baseline_s,
            batch_s=max(each.batch_s for each in connections),
            worst_batch_s=max(self._start.worst_batch_s, *(c.worst_batch_s for c in connections)),
            uses_scan=cursor.uses_scan,
        )

    def _holdup(self) -> str | None:
        if self.control.obeyed and self.control.obeyed.paused_at is not None:
            return PAUSED
        connections = self._connections
        if holdup := next(filter(None, (each.holdup for each in connections)), None):
            return holdup
        if reason := connections.primary.load.reason or connections.source.load.reason:
            return f"slowed: {reason}"
        if progress := next(filter(None, (action.progress for action in self._actions)), None):
            return progress
        return f"held to {opt.RATE}" if self._pipeline.backlog.is_held_by_rate else None
