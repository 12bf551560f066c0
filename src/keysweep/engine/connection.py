"""One connection with its pace: how large the next batch may be, and when it may go.

Batches leave on a clock, and not in answer to replies. So as many are on their way as fit in a
round trip: one or two on loopback, and about fifty at 30 ms.

It starts with what the login has shown, and measures the server only once there is enough work.
"""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from keysweep.client.link import Command, GiveUp, Reply, UnavailableError, pack
from keysweep.client.node import Info, Node, info_commands, is_following
from keysweep.client.turns import COMMAND_S
from keysweep.engine.backlog import Batch
from keysweep.engine.control import Control
from keysweep.engine.throttle import Throttle
from keysweep.pace.allowance import Allowance
from keysweep.pace.batch_size import BatchSizer, Margin
from keysweep.pace.load import LoadLimit
from keysweep.pace.settings import MIN_LATENCY_S, Pace
from keysweep.pace.spacing import Spacing

PAGE = "page"  # the kind of a batch that fetches keys
# Of --max-latency. A server writes replies only after it has run all waiting commands, so when
# batches follow each other closely, a request can sit through two of them. The rest of the margin
# is for what TIME cannot see, and for batches that turn out more expensive than the ones before.
_BATCH_SHARE = 0.29
_FAR_BATCH_SHARE = 0.33  # the clock keeps most batches apart
_LONE_PAGE_SHARE = 0.55  # a single cursor's pages reach a distant server well apart
_NEAR_SHARE = 0.5  # with a shorter round trip, two batches at a time keep the server busy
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


class _Write(NamedTuple):
    batch: Batch
    at: float
    is_queued: bool  # behind another
    expected_s: float  # of the server's time
    reply_bytes: int  # expected
    replies: int
    metrics: int | None  # how many of the replies are for the throttle, if it has a reading here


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

    def calibrate(self) -> Throttle:
        """Measure the round trip and start the throttles, unless that has been done."""
        if self._throttle is None:
            moments = [time.monotonic()]
            for _ in range(3):
                self.link.ask(_TIME)
                moments.append(time.monotonic())
            self._round_trip_s = median(end - start for start, end in pairwise(moments))
            self.load.baseline_s = self.load.latency_s = self._round_trip_s
            self._throttle = Throttle.open(self.link, self.load, self._pace.max_stall, self._note)
            self._throttle.is_scanned = self._is_scanned
            self.set_pace(self._pace)
        return self._throttle

    @property
    def has_throttle(self) -> bool:
        return self._throttle is not None

    @property
    def has_done_little(self) -> bool:
        return self._allowance.is_left(time.monotonic())

    def set_pace(self, pace: Pace) -> None:
        self._pace = pace
        self._max_latency_s = latency_s = max(MIN_LATENCY_S, pace.max_latency / self._sharers)
        self.is_far = self._is_far()
        self.budget_s = latency_s * (_FAR_BATCH_SHARE if self.is_far else _BATCH_SHARE)
        self.load.set_limits(pace.max_load / 100, latency_s)
        if self._throttle:
            self._throttle.max_stall_s = pace.max_stall
        self._margin = Margin(latency_s * _TOO_LONG_SHARE)
        self._spacing = Spacing(latency_s * _BUNCH_SHARE)

    def _is_far(self) -> bool:
        return self.is_timed and self.load.baseline_s > self._max_latency_s * _NEAR_SHARE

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

    def fitting_lone_page(self) -> int:
        """For a source that has one page for each round trip."""
        is_apart = self.is_timed and self.load.baseline_s > self._max_latency_s
        return int(self.fitting(PAGE) * (_LONE_PAGE_SHARE / _FAR_BATCH_SHARE if is_apart else 1))

    def wait_for_turn(
        self, control: Control, give_up: GiveUp, *, changing: bool, growth_bytes: int
    ) -> None:
        """With nothing in flight: rest as the load asks, then for as long as it is throttled."""
        control.sleep_until(self.load.ready_at)
        if not self._allows(changing=changing, growth_bytes=growth_bytes):
            self.calibrate().wait(
                self.node, control, give_up, changing=changing, growth_bytes=growth_bytes
            )

    def _allows(self, *, changing: bool, growth_bytes: int) -> bool:
        if self._throttle:
            return self._throttle.allows(changing=changing, growth_bytes=growth_bytes)
        return self.has_done_little and not growth_bytes

    def wait_for_other_calls(self, batch: Batch | None, give_up: GiveUp) -> bool:
        """Before a batch, or else a page. False if it has given up. `receive` ends the turn."""
        kind, units = (batch.kind, batch.units) if batch else (PAGE, self.fitting(PAGE))
        # Not the cautious estimate: with a generous --max-latency, others would rest for seconds.
        expected_s = units * self.sizers[kind].mean_unit_s or _FIRST_BATCH_S
        return self.link.turns.take(give_up, expected_s, self.load.share)

    def next_turn(self, now: float, *, changing: bool, growth_bytes: int) -> float:
        """When a write may follow those that are on their way. Infinite: after the next reply."""
        if not self._allows(changing=changing, growth_bytes=growth_bytes):
            return math.inf
        if not self._in_flight:
            return self.load.ready_at
        oldest = self._in_flight[0]
        due_at = self.load.due_after(oldest.at, self._in_flight_s)
        if not self.is_far:
            # It queues behind the first, so that the server need not idle. There is no third.
            is_due = len(self._in_flight) == 1 and due_at <= now + oldest.expected_s
            return now if is_due and self.is_timed else math.inf
        round_trip_s = min(self.load.latency_s, 2 * self.load.baseline_s)
        due_at = max(due_at, self._spacing.next_at)
        is_overdue = max(now, due_at) > oldest.at + oldest.expected_s + round_trip_s * _OVERDUE
        return math.inf if is_overdue or self._is_full else due_at

    @property
    def _is_full(self) -> bool:
        room_bytes = self._throttle.room_bytes if self._throttle else 0
        most = min(_MOST_BYTES, max(_LEAST_REPLY_BYTES, room_bytes / 4))
        return self._in_flight_bytes > _MOST_BYTES or self._in_flight_reply_bytes > most

    def send(self, batch: Batch, give_up: GiveUp, *, changing: bool) -> None:
        """In one write, with TIME before and after it."""
        if batch.growth_bytes:
            self._growth_per_unit[batch.kind] = batch.growth_bytes / batch.units
        units = batch.units
        if batch.commands[0][0] == b"SCAN":
            self._is_scanned, units = True, min(units, self.node.keys or units)
        self._allowance.send(units, len(batch.packed), is_page=batch.action is None)
        packed, replies, metrics = batch.packed, len(batch.commands), None
        if self.is_timed:
            packed, replies = _PACKED_TIME + packed + _PACKED_TIME, replies + 2
        if self._follows:
            packed, replies = packed + _PACKED_SYNC_CHECK, replies + 1
        if (reading := self._reading_with(batch, changing=changing)) is not None:
            packed, replies, metrics = packed + pack(reading), replies + len(reading), len(reading)
        now, is_queued = time.monotonic(), bool(self._in_flight)
        expected_s = batch.units * self.sizers[batch.kind].unit_s
        reply_bytes = int(batch.units * self._reply_bytes[batch.kind])
        write = _Write(batch, now, is_queued, expected_s, reply_bytes, replies, metrics)
        self._in_flight.append(write)
        self._in_flight_reply_bytes += reply_bytes
        self._in_flight_s += expected_s
        self._in_flight_bytes += len(batch.packed)
        if self.is_far:
            cost_s = max(expected_s, self.budget_s * _SMALLEST_BATCH)
            self._spacing.sent(now, cost_s, self.load.share)
        if not is_queued:
            self._received = self.link.bytes_received
        self.link.send(packed, give_up)
        if is_queued:
            os.sched_yield()  # we may not block for long, and a client may be waiting for this CPU

    def _reading_with(self, batch: Batch, *, changing: bool) -> list[Command] | None:
        if self._throttle is None:
            return None
        self._throttle.is_scanned = self._is_scanned
        return self._throttle.sending(self.node, changing=changing, growth_bytes=batch.growth_bytes)

    def has_replies(self, give_up: GiveUp) -> bool:
        """Whether `receive` would return at once."""
        if self.link.has_replies(self._in_flight[0].replies, give_up):
            return True
        self._missed_at = time.monotonic()
        return False

    def receive(self, give_up: GiveUp) -> float:
        """Fill in the replies of the oldest write, and learn from its cost, which it returns."""
        batch, sent_at, is_queued, expected_s, reply_bytes, count, metrics = (
            self._in_flight.popleft()
        )
        self._in_flight_reply_bytes -= reply_bytes
        self._in_flight_s -= expected_s
        self._in_flight_bytes -= len(batch.packed)
        is_awaited = self.is_far and not self.link.has_replies(count, give_up)
        away_s = time.monotonic() - sent_at
        try:
            replies = self.link.receive(count, give_up)
        except UnavailableError:
            self.link.turns.end(expected_s)
            raise
        round_trip_s = time.monotonic() - sent_at
        reading = [replies.pop() for _ in range(metrics)][::-1] if metrics else []
        is_in_sync = not self._follows or is_following(Info([replies.pop()]), self._follows)
        cost_s = self._cost_s(replies, round_trip_s)
        self.link.turns.end(cost_s + len(reading) * COMMAND_S)
        self._allowance.spend(cost_s)
        batch.replies = replies[1:-1] if self.is_timed else replies
        self.sizers[batch.kind].record(batch.units, cost_s)
        self._margin.record(cost_s)
        wait_s: float | None = None
        if not self.is_timed:
            wait_s = round_trip_s
        elif self.is_far:
            self._count_reply_bytes(batch)
            # Replies that have waited for us say nothing of the server.
            wait_s = (round_trip_s if is_awaited else self._missed_at - sent_at) - cost_s
            if is_queued or not is_awaited:
                wait_s = max(wait_s, self.load.baseline_s)
        elif not is_queued:
            wait_s = max(0.0, round_trip_s - max(cost_s, away_s))
        self.load.record(sent_at, cost_s, wait_s)
        if self._throttle and metrics is not None:
            self._throttle.accept(self.node, reading)
            self.is_far = self._is_far()  # a slow start is no distance
        if not is_in_sync:
            raise UnavailableError(f"its replica {self.node.address} is out of sync")
        return cost_s

    def _cost_s(self, replies: list[Reply], round_trip_s: float) -> float:
        before, after = replies[0], replies[-1]
        if self.is_timed and isinstance(before, list) and isinstance(after, list):
            began_at, ended_at = _seconds(before), _seconds(after)
            self.link.server_time_s = ended_at
            if 0 <= ended_at - began_at <= round_trip_s:  # a clock can be set
                if self.is_far:
                    self._spacing.record(began_at, ended_at)
                return ended_at - began_at
        return max(0.0, round_trip_s - self._round_trip_s)

    def _count_reply_bytes(self, batch: Batch) -> None:
        """One read can bring the replies to several writes, so only the mean is right."""
        for_each = (self.link.bytes_received - self._received) / batch.units
        mean = self._reply_bytes[batch.kind] or for_each
        self._reply_bytes[batch.kind] = mean + _GAIN * (for_each - mean)
        self._received = self.link.bytes_received

    @property
    def holdup(self) -> str | None:
        if (silent_s := time.monotonic() - self.link.asked_at) > 1:
            return f"no answer from {self.node.address} for {silent_s:.0f} s"
        pause = self._throttle.pause if self._throttle else None
        return pause and f"paused: {pause}"

    def seconds_to_scan(self) -> float:
        """All the keys of the node, if none of them needs a change."""
        return (self.node.keys or 0) * self.sizers[PAGE].mean_unit_s / self.share


def _seconds(time_reply: list[bytes]) -> float:
    """A float keeps a Unix time to a quarter of a microsecond."""
    return int(time_reply[0]) + int(time_reply[1]) / 1e6
