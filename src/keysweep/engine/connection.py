"""One connection with its pace: how large the next batch may be, and when it may go.

Batches leave on a clock, and not in answer to replies. So as many are on their way as fit in a
round trip: one or two on loopback, and about eighty at 30 ms.
"""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import NamedTuple, Self

from keysweep.client.info import Info, info_commands, is_following
from keysweep.client.link import Command, GiveUp, Reply, UnavailableError, pack
from keysweep.client.node import Node
from keysweep.engine.backlog import Batch
from keysweep.engine.control import Control
from keysweep.engine.throttle import Throttle
from keysweep.pace.batch_size import BatchSizer, Margin
from keysweep.pace.load import LoadLimit
from keysweep.pace.settings import Pace
from keysweep.pace.spacing import Spacing

PAGE = "page"  # the kind of a batch that fetches keys
# Of --max-latency. A server writes replies only after it has run all waiting commands, so when
# batches follow each other closely, a request can sit through two of them. The rest of the margin
# is for what TIME cannot see, and for batches that turn out more expensive than the ones before.
_BATCH_SHARE = 0.32
_LONE_PAGE_SHARE = 0.55  # a single cursor's pages reach a distant server well apart
_NEAR_SHARE = 0.5  # with a shorter round trip, two batches at a time keep the server busy
_BUNCH_SHARE = 0.8
_TOO_LONG_SHARE = 0.9
_UNTIMED_MIN_SIZE = 20  # without TIME, a jittery network must not shrink batches to nothing
_OVERDUE = 1.3  # in round trips. Nothing more is sent while a reply is that late
_SMALLEST_PAGE = 0.2  # of a batch's time, beside one. Smaller pages overlap too much
_SMALLEST_WRITE = 0.3  # of a batch's time, on the clock
# On their way at once. Replies that the network cannot take count towards the server's maxmemory.
_MOST_BYTES = 4 << 20
_LEAST_REPLY_BYTES = 256 << 10
_GAIN = 1 / 16  # for running means
_TIME: Command = (b"TIME",)
_PACKED_TIME = pack([_TIME])
# Goes with every write to a replica: one page read while it was empty would end its scan.
_PACKED_SYNC_CHECK = pack(info_commands("replication"))


class _Write(NamedTuple):
    batches: list[Batch]
    at: float
    is_queued: bool  # behind another
    expected_s: float  # of the server's time
    size: int  # in bytes
    replies: int
    metrics: int | None  # how many of the replies are for the throttle, if it has a reading here


class PacedConnection:
    @classmethod
    def open(
        cls, node: Node, pace: Pace, note: Callable[[str], None], follows: str | None = None
    ) -> Self:
        """`follows` is the replication id that a replica must keep."""
        moments = [time.monotonic()]
        for _ in range(3):
            is_timed = isinstance(node.link.ask(_TIME)[0], list)
            moments.append(time.monotonic())
        probes_s = [end - start for start, end in pairwise(moments)]
        load = LoadLimit(pace.max_load / 100, pace.max_latency, median(probes_s))
        throttle = Throttle.open(node.link, load, pace.max_stall, note)
        return cls(node, pace, throttle, probes_s, follows, is_timed=is_timed)

    def __init__(
        self,
        node: Node,
        pace: Pace,
        throttle: Throttle,
        probes_s: list[float],
        follows: str | None,
        *,
        is_timed: bool,
    ) -> None:
        self.node, self.link = node, node.link
        self.throttle, self.load = throttle, throttle.load
        self.is_timed = is_timed
        self.budget_s = pace.max_latency * _BATCH_SHARE
        self.sizers: dict[str, BatchSizer] = defaultdict(lambda: BatchSizer(self.budget_s))
        self._follows = follows
        self._max_latency_s = pace.max_latency
        self._round_trip_s = median(probes_s)
        self._margin = Margin(pace.max_latency * _TOO_LONG_SHARE)
        self._spacing = Spacing(pace.max_latency * _BUNCH_SHARE)
        self._growth_per_unit: dict[str, float] = {}  # by kind
        self._in_flight: deque[_Write] = deque()
        self._in_flight_s = 0.0
        self._in_flight_bytes = 0
        self._missed_at = 0.0  # when the oldest write's replies were last seen not to have come
        self._accuracy = 1.0  # real costs against the sizers' estimates, which err on the high side
        self._reply_bytes = 0.0  # for each write, lately
        self._received = self.link.bytes_received

    @property
    def is_far(self) -> bool:
        return self.is_timed and self.load.baseline_s > self._max_latency_s * _NEAR_SHARE

    def fitting(self, kind: str, *, beside: Batch | None = None) -> int:
        """How many units the next batch may have. Beside another batch, that may be none."""
        budget_s = self.budget_s * self._margin.scale
        if beside is None:
            least = 1 if self.is_timed else _UNTIMED_MIN_SIZE
            units = max(self.sizers[kind].fitting(budget_s), least)
        elif self.is_timed:
            left_s = budget_s - beside.units * self.sizers[beside.kind].unit_s
            units = self.sizers[kind].fitting(left_s) if left_s > budget_s * _SMALLEST_PAGE else 0
        else:
            return 0  # one round trip cannot tell the costs of two kinds apart
        if per_unit := self._growth_per_unit.get(kind):
            return int(min(units, max(1, self.throttle.allowed_growth_bytes / per_unit)))
        return units

    def fitting_lone_page(self, beside: Batch | None) -> int:
        """For a source that has one page for each round trip."""
        if not self.is_timed or self.load.baseline_s < self._max_latency_s:
            return self.fitting(PAGE, beside=beside)
        return 0 if beside else int(self.fitting(PAGE) * _LONE_PAGE_SHARE / _BATCH_SHARE)

    def wait_for_turn(
        self, control: Control, give_up: GiveUp, *, changing: bool, growth_bytes: int
    ) -> None:
        """With nothing in flight: rest as the load asks, then for as long as it is throttled."""
        control.sleep_until(self.load.ready_at)
        if not self.throttle.allows(changing=changing, growth_bytes=growth_bytes):
            self.throttle.wait(
                self.node, control, give_up, changing=changing, growth_bytes=growth_bytes
            )

    def next_turn(self, now: float, *, changing: bool, growth_bytes: int) -> float:
        """When a write may follow those that are on their way. Infinite: after the next reply."""
        if not self.throttle.allows(changing=changing, growth_bytes=growth_bytes):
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
        most = min(_MOST_BYTES, max(_LEAST_REPLY_BYTES, self.throttle.room_bytes / 4))
        return (
            self._in_flight_bytes > _MOST_BYTES or self._reply_bytes * len(self._in_flight) > most
        )

    def send(self, batches: list[Batch], give_up: GiveUp, *, changing: bool) -> None:
        """In one write, with TIME around each batch."""
        if (first := batches[0]).growth_bytes:
            self._growth_per_unit[first.kind] = first.growth_bytes / first.units
        self.throttle.is_scanned |= batches[-1].commands[0][0] == b"SCAN"
        marker, markers = (_PACKED_TIME, 1) if self.is_timed else (b"", 0)
        packed, replies, expected_s = marker, markers, 0.0
        for batch in batches:
            packed += batch.packed + marker
            replies += len(batch.commands) + markers
            expected_s += batch.units * self.sizers[batch.kind].unit_s * self._accuracy
        if self._follows:
            packed, replies = packed + _PACKED_SYNC_CHECK, replies + 1
        metrics = None
        reading = self.throttle.sending(
            self.node, changing=changing, growth_bytes=first.growth_bytes
        )
        if reading is not None:
            packed, replies, metrics = packed + pack(reading), replies + len(reading), len(reading)
        now, is_queued = time.monotonic(), bool(self._in_flight)
        if not is_queued:
            self._received = self.link.bytes_received
        write = _Write(batches, now, is_queued, expected_s, len(packed), replies, metrics)
        self._in_flight.append(write)
        self._in_flight_s += expected_s
        self._in_flight_bytes += write.size
        self._spacing.sent(now, max(expected_s, self.budget_s * _SMALLEST_WRITE), self.load.share)
        self.link.send(packed, give_up)
        if is_queued:
            os.sched_yield()  # we may not block for long, and a client may be waiting for this CPU

    def has_replies(self, give_up: GiveUp) -> bool:
        """Whether `receive` would return at once."""
        if self.link.has_replies(self._in_flight[0].replies, give_up):
            return True
        self._missed_at = time.monotonic()
        return False

    def receive(self, give_up: GiveUp) -> float:
        """Fill in the replies of the oldest write, and learn from its cost, which it returns."""
        write = self._in_flight.popleft()
        self._in_flight_s -= write.expected_s
        self._in_flight_bytes -= write.size
        is_awaited = self.is_far and not self.link.has_replies(write.replies, give_up)
        away_s = time.monotonic() - write.at
        replies = self.link.receive(write.replies, give_up)
        round_trip_s = time.monotonic() - write.at
        self._reply_bytes += _GAIN * (self.link.bytes_received - self._received - self._reply_bytes)
        self._received = self.link.bytes_received
        end = write.replies - (write.metrics or 0)
        if self._follows and not is_following(Info([replies[end - 1]]), self._follows):
            if write.metrics is not None:
                self.throttle.accept(self.node, replies[end:])
            raise UnavailableError(f"its replica {self.node.address} is out of sync")
        cost_s = self._hand_out(write, replies, round_trip_s)
        wait_s: float | None = round_trip_s
        if self.is_timed and not write.is_queued:
            wait_s = max(0.0, round_trip_s - (cost_s if self.is_far else max(cost_s, away_s)))
        elif self.is_far:  # its replies may have waited for us, and that says nothing of the server
            at_least_s = round_trip_s if is_awaited else self._missed_at - write.at
            wait_s = max(self.load.baseline_s, at_least_s - cost_s)
        elif write.is_queued:
            wait_s = None
        self.load.record(write.at, cost_s, wait_s)
        if write.metrics is not None:
            self.throttle.accept(self.node, replies[end:])
        return cost_s

    def _hand_out(self, write: _Write, replies: list[Reply], round_trip_s: float) -> float:
        """Give each batch its replies, and return the server's time for them all."""
        at, total_s = int(self.is_timed), 0.0
        began_at = ended_at = _seconds(replies[0]) if self.is_timed else None
        for batch in write.batches:
            end = at + len(batch.commands)
            batch.replies, cost_s = replies[at:end], -1.0
            if ended_at is not None:
                before, ended_at = ended_at, _seconds(replies[end])
                cost_s = -1.0 if ended_at is None else ended_at - before
            if not 0 <= cost_s <= round_trip_s:  # a clock can be set
                cost_s, ended_at = max(0.0, round_trip_s - self._round_trip_s), None
            self.sizers[batch.kind].record(batch.units, cost_s)
            at, total_s = end + int(self.is_timed), total_s + cost_s
        self._margin.record(total_s)
        if began_at is not None and ended_at is not None:
            self._spacing.record(began_at, ended_at)
            estimate_s = write.expected_s / self._accuracy
            self._accuracy += _GAIN * (min(1.0, total_s / estimate_s) - self._accuracy)
        return total_s

    @property
    def holdup(self) -> str | None:
        if (silent_s := time.monotonic() - self.link.asked_at) > 1:
            return f"no answer from {self.node.address} for {silent_s:.0f} s"
        return self.throttle.pause and f"paused: {self.throttle.pause}"

    def seconds_to_scan(self) -> float:
        """All the keys of the node, if none of them needs a change."""
        return (self.node.keys or 0) * self.sizers[PAGE].mean_unit_s / self.load.share


def _seconds(reply: Reply) -> float | None:
    """Of a reply to TIME. A float keeps a Unix time to a quarter of a microsecond."""
    return int(reply[0]) + int(reply[1]) / 1e6 if isinstance(reply, list) else None
