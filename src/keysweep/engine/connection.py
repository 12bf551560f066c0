"""One connection with its pace: how large the next batch may be, and when it may go."""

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

PAGE = "page"  # the kind of a batch that fetches keys
# Of --max-latency. A server writes replies only after it has run all waiting commands, so when
# batches follow each other closely, a request can sit through two of them. The rest of the margin
# is for what TIME cannot see, and for batches that turn out more expensive than the ones before.
_NEAR_SHARE = 0.32
_FAR_SHARE = 0.55
_FAR_SPACING = 1.5
_TOO_LONG_SHARE = 0.9
_UNTIMED_MIN_SIZE = 20  # without TIME, a jittery network must not shrink batches to nothing
_TIME: Command = (b"TIME",)
_PACKED_TIME = pack([_TIME])
# Goes with every write to a replica: one page read while it was empty would end its scan.
_PACKED_SYNC_CHECK = pack(info_commands("replication"))


class _Write(NamedTuple):
    batches: list[Batch]
    at: float
    is_queued: bool  # behind another, so its round trip says nothing of the server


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
        is_far = is_timed and min(probes_s) > pace.max_latency
        self.budget_s = pace.max_latency * (_FAR_SHARE if is_far else _NEAR_SHARE)
        self.sizers: dict[str, BatchSizer] = defaultdict(lambda: BatchSizer(self.budget_s))
        self._follows = follows
        self._round_trip_s = median(probes_s)
        # A distant server gets larger batches, so it must get them well apart.
        self._spacing_s = pace.max_latency * _FAR_SPACING if is_far else 0.0
        self._may_queue = is_timed and min(probes_s) > 2 * self._spacing_s
        self._margin = Margin(pace.max_latency * _TOO_LONG_SHARE)
        self._in_flight: deque[_Write] = deque()
        self._growth_per_unit: dict[str, float] = {}  # by kind

    def fitting(self, kind: str, *, beside: Batch | None = None) -> int:
        """How many units the next batch may have. Beside another batch, that may be none."""
        budget_s = self.budget_s * self._margin.scale
        if beside is None:
            least = 1 if self.is_timed else _UNTIMED_MIN_SIZE
            units = max(self.sizers[kind].fitting(budget_s), least)
        elif self.is_timed:
            taken_s = beside.units * self.sizers[beside.kind].unit_s
            units = self.sizers[kind].fitting(max(0.0, budget_s - taken_s))
        else:
            return 0  # one round trip cannot tell the costs of two kinds apart
        if per_unit := self._growth_per_unit.get(kind):
            return int(min(units, max(1, self.throttle.allowed_growth_bytes / per_unit)))
        return units

    def wait_for_turn(
        self, control: Control, give_up: GiveUp, *, changing: bool, growth_bytes: int
    ) -> None:
        """With nothing in flight: rest as the load asks, then for as long as it is throttled."""
        control.sleep_until(self.load.ready_at)
        if not self.throttle.allows(changing=changing, growth_bytes=growth_bytes):
            self.throttle.wait(
                self.node, control, give_up, changing=changing, growth_bytes=growth_bytes
            )

    def take_early_turn(self, *, changing: bool, growth_bytes: int) -> bool:
        """Whether a write may queue behind the one in flight, so that the server need not idle."""
        if not self._may_queue or len(self._in_flight) != 1:
            return False
        sent_at = self._in_flight[0].at
        if (early_s := sent_at + self._spacing_s - time.monotonic()) > 0:
            time.sleep(early_s)  # its replies cannot come so soon
        is_due = self.load.is_due_after(sent_at, self.budget_s, time.monotonic())
        return is_due and self.throttle.allows(changing=changing, growth_bytes=growth_bytes)

    def send(self, batches: list[Batch], give_up: GiveUp) -> None:
        """In one write, with TIME around each batch."""
        if (first := batches[0]).growth_bytes:
            self._growth_per_unit[first.kind] = first.growth_bytes / first.units
        self.throttle.is_scanned |= batches[-1].commands[0][0] == b"SCAN"
        marker = _PACKED_TIME if self.is_timed else b""
        packed = marker + b"".join([batch.packed + marker for batch in batches])
        if self._follows:
            packed += _PACKED_SYNC_CHECK
        is_queued = bool(self._in_flight)
        self._in_flight.append(_Write(batches, time.monotonic(), is_queued))
        self.link.send(packed, give_up)
        if is_queued:
            os.sched_yield()  # we may not block for long, and a client may be waiting for this CPU

    def receive(self, give_up: GiveUp) -> float:
        """Fill in the replies of the oldest write, and learn from its cost, which it returns."""
        batches, sent_at, is_queued = self._in_flight.popleft()
        away_s, markers = time.monotonic() - sent_at, int(self.is_timed)
        count = markers + sum([len(batch.commands) + markers for batch in batches])
        replies = self.link.receive(count + 1 if self._follows else count, give_up)
        if self._follows and not is_following(Info(replies[-1:]), self._follows):
            raise UnavailableError(f"its replica {self.node.address} is out of sync")
        round_trip_s = time.monotonic() - sent_at
        at, total_s = markers, 0.0
        for batch in batches:
            end = at + len(batch.commands)
            batch.replies = replies[at:end]
            cost_s = _between(replies[at - 1], replies[end]) if markers else None
            if cost_s is None or not 0 <= cost_s <= round_trip_s:  # a clock can be set
                cost_s = max(0.0, round_trip_s - self._round_trip_s)
            self.sizers[batch.kind].record(batch.units, cost_s)
            at, total_s = end + markers, total_s + cost_s
        self._margin.record(total_s)
        wait_s = max(0.0, round_trip_s - max(total_s, away_s)) if markers else round_trip_s
        self.load.record(sent_at, total_s, None if is_queued else wait_s)
        return total_s

    @property
    def holdup(self) -> str | None:
        if (silent_s := time.monotonic() - self.link.asked_at) > 1:
            return f"no answer from {self.node.address} for {silent_s:.0f} s"
        return self.throttle.pause and f"paused: {self.throttle.pause}"

    def seconds_to_scan(self) -> float:
        """All the keys of the node, if none of them needs a change."""
        return (self.node.keys or 0) * self.sizers[PAGE].mean_unit_s / self.load.share


def _between(before: Reply, after: Reply) -> float | None:
    if not (isinstance(before, list) and isinstance(after, list)):
        return None
    return int(after[0]) - int(before[0]) + (int(after[1]) - int(before[1])) / 1e6
