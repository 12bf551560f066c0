"""One connection with its pace: how large the next batch may be, and when it may go.

Nearby, a write usually leaves once the last has been answered, so no other client sits through two.
Far away, writes leave on a clock, and as many are on their way as fit in a round trip.

It starts with what the login has shown, and measures the server only once there is enough work.
"""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from keysweep.client.link import Command, GiveUp, Reply, UnavailableError, pack
from keysweep.client.node import INSPECTION, INSPECTION_S, Info, Node, info_commands, is_following
from keysweep.client.turns import COMMAND_S
from keysweep.engine import loop
from keysweep.engine.backlog import PAGE, Batch
from keysweep.engine.control import Control
from keysweep.engine.throttle import Throttle
from keysweep.pace.allowance import Allowance
from keysweep.pace.batch_size import BatchSizer, Margin
from keysweep.pace.load import LoadLimit
from keysweep.pace.settings import MIN_LATENCY_S, Pace
from keysweep.pace.spacing import Spacing

# Of --max-latency. The rest is for what TIME cannot see, and for batches that turn out more
# expensive than the ones before.
_BATCH_SHARE = 0.5
# A server writes replies only after it has run all waiting commands, so when two writes arrive
# together, a request can sit through both.
_OVERLAPPING_SHARE = 0.33
_LONE_PAGE_SHARE = 0.55  # a single cursor's pages reach a distant server well apart
_NEAR_SHARE = 0.5  # with a longer round trip, one write at a time leaves the server mostly idle
_QUEUEING_LOAD = 80  # percent. For more, a second write must wait at the server behind the first
_SMALLEST_PAGE = 0.15  # of a write's budget. With less left, the page goes with the next one
_BUNCH_SHARE = 0.8
_TOO_LONG_SHARE = 0.9
_UNTIMED_MIN_SIZE = 20  # without TIME, a jittery network must not shrink batches to nothing
_OVERDUE = 1.3  # in round trips. Nothing more is sent while a reply is that late
_SMALLEST_BATCH = 0.3  # of the time for a full one: what any batch counts as on the clock
# On their way at once. Replies that the network cannot take count towards the server's maxmemory.
_MOST_BYTES = 3 << 20
_LEAST_REPLY_BYTES = 256 << 10
_FIRST_BATCH_S = 0.0003  # what it counts as to other calls, before any has been measured
_GAIN = 1 / 16  # for running means
_TIME: Command = (b"TIME",)
_PACKED_TIME = pack([_TIME])
# Goes with every write to a replica: one page read while it was empty would end its scan.
_PACKED_SYNC_CHECK = pack(info_commands("replication"))
_PACKED_INSPECTION = pack(INSPECTION)


class _Write(NamedTuple):
    batches: list[Batch]
    at: float
    size: int  # in bytes
    expected_s: float  # of the server's time
    reply_bytes: int  # expected
    replies: int
    metrics: int | None  # how many of the replies are for the throttle, if it has a reading here
    inspected_at: int | None  # if an inspection comes last, all that had been sent by its end


class PacedConnection:
    def __init__(
        self, node: Node, pace: Pace, note: Callable[[str], None], follows: str | None, sharers: int
    ) -> None:
        """`follows` is the replication id that a replica must keep. If several workers each have
        a connection to the node, a request can sit through a batch from each of these `sharers`.
        """
        self.node, self.link = node, node.link
        self.is_timed = node.link.has_time
        self._round_trip_s = node.link.round_trip_s
        self.load = LoadLimit(pace.max_load / 100, pace.max_latency, self._round_trip_s)
        self.changes = False  # the worker that has it changes keys through it
        self.batch_s = self.worst_batch_s = 0.0  # of the server's time, for that worker's writes
        self._throttle: Throttle | None = None  # until the allowance is used up
        self._allowance = Allowance(time.monotonic())
        self._is_scanned = False  # SCAN has been sent on this connection
        self._note = note
        self._sharers = sharers
        self.set_pace(pace)
        self.sizers: dict[str, BatchSizer] = defaultdict(lambda: BatchSizer(self.budget_s))
        self._follows = follows
        self._growth_per_unit: dict[str, float] = {}  # by kind
        self._in_flight: deque[_Write] = deque()
        self._in_flight_s = 0.0
        self._in_flight_bytes = self._in_flight_reply_bytes = 0
        self._missed_at = 0.0  # when the oldest write's replies were last seen not to have come
        self._reply_bytes: dict[str, float] = defaultdict(float)  # for each unit, by kind
        self._received = self.link.bytes_received

    def begin(self, *, changes: bool) -> None:
        """For a new worker."""
        self.changes, self.batch_s, self.worst_batch_s = changes, 0.0, 0.0

    def calibrate(self) -> Throttle:
        """Measure the round trip and start the throttles, unless that has been done."""
        if self._throttle is None:
            moments = [time.monotonic()]
            for _ in range(3):
                self.link.ask(_TIME)
                moments.append(time.monotonic())
            usual_s = median(end - start for start, end in pairwise(moments))
            # Among many threads, a round trip can be mostly a wait for the interpreter.
            self._round_trip_s = min(usual_s, 2 * self.link.round_trip_s)
            self.load.baseline_s = self.load.latency_s = self._round_trip_s
            self._throttle = Throttle.open(self.link, self.load, self._pace.max_stall, self._note)
            self._throttle.is_scanned = self._is_scanned
            self.set_pace(self._pace)
            if not self.has_changed_little:
                self._throttle.hold_all_changes()
        return self._throttle

    def hold_all_changes(self) -> Throttle:
        """Even the first waits for a fork or a replica."""
        self._allowance.forgo_changes()
        self.calibrate().hold_all_changes()
        return self.calibrate()

    @property
    def has_changed_little(self) -> bool:
        return self._allowance.has_changes_left

    @property
    def has_throttle(self) -> bool:
        return self._throttle is not None

    @property
    def has_done_little(self) -> bool:
        return self._allowance.is_left(time.monotonic())

    def set_pace(self, pace: Pace) -> None:
        self._pace = pace
        self._max_latency_s = latency_s = max(MIN_LATENCY_S, pace.max_latency / self._sharers)
        self._judge_distance()
        self.load.set_limits(pace.max_load / 100, latency_s)
        if self._throttle:
            self._throttle.max_stall_s = pace.max_stall
        self._margin = Margin(latency_s * _TOO_LONG_SHARE)
        self._spacing = Spacing(latency_s * _BUNCH_SHARE)

    def _judge_distance(self) -> None:
        self.is_far = self.is_timed and self.load.baseline_s > self._max_latency_s * _NEAR_SHARE
        self.overlaps = self.is_far or (self.is_timed and self._pace.max_load > _QUEUEING_LOAD)
        self.budget_s = self._max_latency_s * (
            _OVERLAPPING_SHARE if self.overlaps else _BATCH_SHARE
        )

    @property
    def share(self) -> float:
        """Of the server's time that a long run can expect."""
        return min(self.load.allowed, self._spacing.share if self.is_far else 1.0)

    def fitting(self, kind: str) -> int:
        """How many units the next batch may have."""
        least = 1 if self.is_timed else _UNTIMED_MIN_SIZE
        units = max(self.sizers[kind].fitting(self.budget_s * self._margin.scale), least)
        if self._throttle and (per_unit := self._growth_per_unit.get(kind)):
            return int(min(units, max(1, self._throttle.allowed_growth_bytes / per_unit)))
        return units

    def fitting_page(self, beside: Batch | None, *, is_pipelined: bool) -> int:
        """The count of a page that shares its write with that batch. 0 if there is no room."""
        if beside is None:
            is_apart = self.is_far and self.load.baseline_s > self._max_latency_s
            scale = _LONE_PAGE_SHARE / _OVERLAPPING_SHARE if is_apart and not is_pipelined else 1
            return max(1, int(self.fitting(PAGE) * scale))
        budget_s = self.budget_s * self._margin.scale
        left_s = budget_s - beside.units * self.sizers[beside.kind].unit_s
        has_room = self.is_timed and left_s > budget_s * _SMALLEST_PAGE
        return self.sizers[PAGE].fitting(left_s) if has_room else 0

    async def wait_for_turn(self, control: Control, give_up: GiveUp, growth_bytes: int) -> None:
        """With nothing in flight: rest as the load asks, then for as long as it is throttled."""
        await loop.rest(control, self.load.ready_at)
        if not self._allows(growth_bytes):
            throttle = self._throttle or await loop.in_thread(self.calibrate)
            await throttle.wait(
                self.node, control, give_up, changing=self.changes, growth_bytes=growth_bytes
            )

    def _allows(self, growth_bytes: int) -> bool:
        if self._throttle:
            return self._throttle.allows(changing=self.changes, growth_bytes=growth_bytes)
        return self.has_done_little and not growth_bytes

    async def wait_for_other_calls(self, batch: Batch | None, give_up: GiveUp) -> bool:
        """Before a batch, or else a page. False if it has given up. `receive` ends the turn."""
        if not self.link.turns.must_wait():
            return True
        kind, units = (batch.kind, batch.units) if batch else (PAGE, self.fitting(PAGE))
        # Not the cautious estimate: with a generous --max-latency, others would rest for seconds.
        expected_s = units * self.sizers[kind].mean_unit_s or _FIRST_BATCH_S
        take = partial(self.link.turns.take, give_up, expected_s, self.load.share)
        began_at = time.monotonic()
        has_turn = await loop.in_thread(take)
        # Or a queue would make small calls do more, and so make itself longer.
        self._allowance.leave_out(time.monotonic() - began_at)
        return has_turn

    def next_turn(self, now: float, growth_bytes: int) -> float:
        """When a write may follow those that are on their way. Infinite: after the next reply."""
        if not self._allows(growth_bytes):
            return math.inf
        if not self._in_flight:
            return self.load.ready_at
        oldest = self._in_flight[0]
        if not self.is_far:
            due_at = self.load.due_after(oldest.at, self._in_flight_s)
            is_due = len(self._in_flight) == 1 and due_at <= now + oldest.expected_s
            return now if is_due and self.overlaps else math.inf
        round_trip_s = min(self.load.latency_s, 2 * self.load.baseline_s)
        due_at = max(self.load.due_after(oldest.at, self._in_flight_s), self._spacing.next_at)
        is_overdue = max(now, due_at) > oldest.at + oldest.expected_s + round_trip_s * _OVERDUE
        return math.inf if is_overdue or self._is_full else due_at

    @property
    def _is_full(self) -> bool:
        room_bytes = self._throttle.room_bytes if self._throttle else 0
        most = min(_MOST_BYTES, max(_LEAST_REPLY_BYTES, room_bytes / 4))
        return self._in_flight_bytes > _MOST_BYTES or self._in_flight_reply_bytes > most

    async def send(self, batches: list[Batch], give_up: GiveUp, *, inspects: bool) -> None:
        """In one write, with TIME before and after each. `read_node` gets the inspection."""
        expected_s, reply_bytes, replies, growth_bytes = 0.0, 0.0, 0, 0
        for batch in batches:
            expected_s += batch.units * self.sizers[batch.kind].unit_s
            reply_bytes += batch.units * self._reply_bytes[batch.kind]
            replies += batch.replies_due
            if batch.growth_bytes:
                growth_bytes += batch.growth_bytes
                self._growth_per_unit[batch.kind] = batch.growth_bytes / batch.units
            self._spend_allowance(batch)
        packed = batches[0].packed
        if self.is_timed:
            packed = _PACKED_TIME.join([b"", *[batch.packed for batch in batches], b""])
            replies += len(batches) + 1
        if self._follows:
            packed, replies = packed + _PACKED_SYNC_CHECK, replies + 1
        now, metrics = time.monotonic(), None
        if throttle := self._throttle:
            throttle.is_scanned = self._is_scanned
            reading = throttle.sending(self.node, changing=self.changes, growth_bytes=growth_bytes)
            if reading is not None:
                packed, metrics = packed + pack(reading), len(reading)
                replies += metrics
        if inspects:
            packed, replies = packed + _PACKED_INSPECTION, replies + len(INSPECTION)
        if not self._in_flight:
            self._received = self.link.bytes_received
        size, inspected_at = len(packed), self.link.bytes_sent + len(packed) if inspects else None
        write = _Write(
            batches, now, size, expected_s, int(reply_bytes), replies, metrics, inspected_at
        )
        self._in_flight.append(write)
        self._count_in_flight(write, 1)
        if self.is_far:
            cost_s = max(expected_s, self.budget_s * _SMALLEST_BATCH)
            self._spacing.sent(now, cost_s, self.load.share)
        await loop.send(self.link, packed, give_up)
        if self._throttle:
            os.sched_yield()  # we go on working, and a client may be waiting for this CPU

    def _spend_allowance(self, batch: Batch) -> None:
        units = batch.units
        if not batch.action and batch.commands[0][0] == b"SCAN":
            self._is_scanned, units = True, min(units, self.node.keys or units)
        self._allowance.send(units, len(batch.packed), is_page=batch.action is None)
        if batch.action and batch.action.writes:
            self._allowance.change(units, len(batch.packed))
            if self._throttle and not self.has_changed_little:
                self._throttle.hold_all_changes()

    def _count_in_flight(self, write: _Write, sign: int) -> None:
        self._in_flight_s += sign * write.expected_s
        self._in_flight_bytes += sign * write.size
        self._in_flight_reply_bytes += sign * write.reply_bytes

    async def receive(self, give_up: GiveUp, until: float) -> bool:
        """Fill in the replies of the oldest write, and learn from its cost.

        False if they have not come by that moment.
        """
        write, link = self._in_flight[0], self.link
        try:
            missed_at = await loop.replies_came(link, write.replies, give_up, until)
            self._missed_at = max(self._missed_at, missed_at)
            if until < math.inf and not link.has_replies(write.replies):
                return False
        except UnavailableError:
            self._count_in_flight(self._in_flight.popleft(), -1)
            link.turns.end(write.expected_s)
            raise
        self._count_in_flight(self._in_flight.popleft(), -1)
        replies, round_trip_s = link.take_replies(), time.monotonic() - write.at
        if write.inspected_at:
            replies, inspection = replies[: -len(INSPECTION)], replies[-len(INSPECTION) :]
            link.inspection = inspection, time.monotonic(), write.inspected_at
        reading = [replies.pop() for _ in range(write.metrics)][::-1] if write.metrics else []
        is_in_sync = not self._follows or is_following(Info([replies.pop()]), self._follows)
        self.batch_s = cost_s = self._hand_out(write.batches, replies, round_trip_s)
        self.worst_batch_s = max(self.worst_batch_s, cost_s)
        link.turns.end(cost_s + len(reading) * COMMAND_S + INSPECTION_S * bool(write.inspected_at))
        self._allowance.spend(cost_s)
        self._margin.record(cost_s)
        # Replies that have waited for us say nothing of the server, unless they were quick anyway.
        wait_s, own_s = max(self.load.baseline_s, self._missed_at - write.at), 0.0
        if self.is_timed:
            wait_s, own_s = max(self.load.baseline_s, self._missed_at - write.at - cost_s), cost_s
        self.load.record(write.at, cost_s, min(wait_s, round_trip_s - own_s))
        if self.is_far:
            self._count_reply_bytes(write.batches)
        if self._throttle and write.metrics is not None:
            self._throttle.accept(self.node, reading)
            self._judge_distance()  # a slow start is no distance
        if not is_in_sync:
            raise UnavailableError(f"its replica {self.node.address} is out of sync")
        return True

    def _hand_out(self, batches: list[Batch], replies: list[Reply], round_trip_s: float) -> float:
        """Give each batch its replies, and return what they cost the server together."""
        at, moments = 0, []
        if self.is_timed:
            at, moments = 1, [replies[0]]
        for batch in batches:
            end = at + batch.replies_due
            batch.replies, at = replies[at:end], end + 1
            moments += replies[end:at]
        times = [int(now[0]) + int(now[1]) / 1e6 for now in moments if type(now) is list]
        if len(times) > len(batches):
            self.link.server_time_s = times[-1]
            # A clock can be set.
            if times == sorted(times) and (cost_s := times[-1] - times[0]) <= round_trip_s:
                for batch, began_at, ended_at in zip(batches, times, times[1:], strict=False):
                    self.sizers[batch.kind].record(batch.units, ended_at - began_at)
                if self.is_far:
                    self._spacing.record(times[0], times[-1])
                return cost_s
        cost_s = max(0.0, round_trip_s - self._round_trip_s)
        for batch in batches:
            self.sizers[batch.kind].record(batch.units, cost_s)
        return cost_s

    def _count_reply_bytes(self, batches: list[Batch]) -> None:
        """One read can bring the replies to several writes, so only the mean is right."""
        received, self._received = (
            self.link.bytes_received - self._received,
            self.link.bytes_received,
        )
        for batch in batches:  # each is charged with all of them, which errs on the safe side
            mean = self._reply_bytes[batch.kind] or received / batch.units
            self._reply_bytes[batch.kind] = mean + _GAIN * (received / batch.units - mean)

    @property
    def holdup(self) -> str | None:
        if (silent_s := time.monotonic() - self.link.asked_at) > 1:
            return f"no answer from {self.node.address} for {silent_s:.0f} s"
        pause = self._throttle.pause if self._throttle else None
        return pause and f"paused: {pause}"

    def seconds_to_scan(self) -> float:
        """All the keys of the node, if none of them needs a change."""
        return (self.node.keys or 0) * self.sizers[PAGE].mean_unit_s / self.share
