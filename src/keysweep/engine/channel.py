"""One server's connection with its pace: when the next step may go, and what the last one cost."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from keysweep.client.cursors import Cursors, cursors_of
from keysweep.client.info import Info, info_commands, is_following
from keysweep.client.link import Command, Reply, UnavailableError, pack
from keysweep.client.node import Node
from keysweep.engine.clearance import Clearance
from keysweep.engine.stop import Stop
from keysweep.pace.batch_size import BatchSizer, Margin
from keysweep.pace.load import LoadLimit
from keysweep.pace.settings import Pace

# Of --max-latency. A server writes replies only after it has run all waiting commands, so when
# steps follow each other closely, a request can sit through two of them. The rest of the margin
# is for what TIME cannot see, and for steps that turn out dearer than the ones before.
_NEAR_STEP_SHARE = 0.32
_FAR_STEP_SHARE = 0.55
_FAR_SPACING = 1.5
_TOO_LONG_SHARE = 0.9
_BLIND_MIN_SIZE = 20  # without TIME, a jittery network must not shrink steps to nothing
_TIME: Command = (b"TIME",)
_PACKED_TIME = pack([_TIME])
# Goes with every step on a replica: one page read while it was empty would end its walk.
_PACKED_SYNC_CHECK = pack(info_commands("replication"))


@dataclass
class Work:
    """Commands of one kind, and how many keys they stand for."""

    kind: str
    units: int
    commands: list[Command]
    packed: bytes
    replies: list[Reply] = field(default_factory=list)


class _Sent(NamedTuple):
    parts: list[Work]
    at: float
    is_queued: bool  # behind another step, so its round trip says nothing of the server


class Channel:
    def __init__(
        self,
        node: Node,
        pace: Pace,
        *,
        follows: str | None = None,
        note: Callable[[str], None] | None = None,
    ) -> None:
        self.node = node
        self.link = node.link
        self.worst_step_s = 0.0
        self._follows = follows  # the replication id that a replica must keep
        moments = [time.monotonic()]
        for _ in range(3):
            self.is_timed = isinstance(self.link.ask(_TIME)[0], list)
            moments.append(time.monotonic())
        probes_s = [end - start for start, end in pairwise(moments)]
        self._round_trip_s = median(probes_s)
        is_far = self.is_timed and min(probes_s) > pace.max_latency
        self.budget_s = pace.max_latency * (_FAR_STEP_SHARE if is_far else _NEAR_STEP_SHARE)
        # A distant server gets larger steps, so it must get them well apart.
        self._spacing_s = pace.max_latency * _FAR_SPACING * is_far
        self._may_queue = self.is_timed and min(probes_s) > 2 * self._spacing_s
        self._sent: deque[_Sent] = deque()
        self.sizers: dict[str, BatchSizer] = defaultdict(lambda: BatchSizer(self.budget_s))
        self._margin = Margin(pace.max_latency * _TOO_LONG_SHARE)
        self.governor = LoadLimit(pace.max_load / 100, pace.max_latency, self._round_trip_s)
        self.clearance = Clearance(self.link, self.governor, pace.max_stall, note)
        self._turn_growth_bytes = 0  # of the batch that has its turn, and is sent next
        self._growth_per_unit: dict[str, float] = {}  # by kind

    @cached_property
    def cursors(self) -> Cursors:
        return cursors_of(self.node)

    def fitting(self, kind: str, *, beside: Work | None = None) -> int:
        """How many keys the next step may take. Beside other work, that may be none."""
        units = self._fitting_in_time(kind, beside)
        if per_unit := self._growth_per_unit.get(kind):
            return int(min(units, max(1, self.clearance.allowed_growth_bytes / per_unit)))
        return units

    def _fitting_in_time(self, kind: str, beside: Work | None) -> int:
        budget_s = self.budget_s * self._margin.scale
        if beside is None:
            return max(self.sizers[kind].fitting(budget_s), 1 if self.is_timed else _BLIND_MIN_SIZE)
        if not self.is_timed:
            return 0  # one round trip cannot tell the costs of two kinds apart
        taken_s = beside.units * self.sizers[beside.kind].unit_s
        return self.sizers[kind].fitting(max(0.0, budget_s - taken_s))

    def wait_for_turn(self, stop: Stop, *, changing: bool, growth_bytes: int) -> None:
        """With no step under way: rest as the load asks, then for as long as a brake is on."""
        self._turn_growth_bytes = growth_bytes
        stop.sleep_until(self.governor.ready_at)
        if not self.clearance.take(changing=changing, growth_bytes=growth_bytes):
            self.clearance.renew(self.node, stop, changing=changing, growth_bytes=growth_bytes)

    def take_early_turn(self, *, changing: bool, growth_bytes: int) -> bool:
        """Whether a step may queue behind the one under way, so that the server need not idle."""
        if not self._may_queue or len(self._sent) != 1:
            return False
        if (early_s := self._sent[0].at + self._spacing_s - time.monotonic()) > 0:
            time.sleep(early_s)  # its replies cannot come so soon
        self._turn_growth_bytes = growth_bytes
        is_due = self.governor.is_due_after(self._sent[0].at, self.budget_s, time.monotonic())
        return is_due and self.clearance.take(changing=changing, growth_bytes=growth_bytes)

    def send(self, parts: list[Work], stop: Stop) -> None:
        """A step: the parts in one write, with TIME around each."""
        growth_bytes, self._turn_growth_bytes = self._turn_growth_bytes, 0
        if growth_bytes:  # a change comes before the page that is fetched with it
            self._growth_per_unit[parts[0].kind] = growth_bytes / parts[0].units
        self.clearance.is_scanned |= parts[-1].commands[0][0] == b"SCAN"
        marker = _PACKED_TIME if self.is_timed else b""
        packed = marker + b"".join([part.packed + marker for part in parts])
        if self._follows:
            packed += _PACKED_SYNC_CHECK
        self._sent.append(_Sent(parts, time.monotonic(), bool(self._sent)))
        self.link.send(packed, stop.reason)
        if self._sent[-1].is_queued:
            os.sched_yield()  # we may not block for long, and a client may be waiting for this CPU

    def receive(self, stop: Stop) -> None:
        """Fill in the replies of the oldest step that has none yet, and learn from its cost."""
        parts, started_at, is_queued = self._sent.popleft()
        away_s, markers = time.monotonic() - started_at, int(self.is_timed)
        count = markers + sum([len(part.commands) + markers for part in parts])
        replies = self.link.receive(count + bool(self._follows), stop.reason)
        if self._follows and not is_following(Info(replies[-1:]), self._follows):
            raise UnavailableError(f"its replica {self.link.address} is out of sync")
        round_trip_s = time.monotonic() - started_at
        at, total_s = markers, 0.0
        for part in parts:
            end = at + len(part.commands)
            part.replies = replies[at:end]
            cost_s = _between(replies[at - 1], replies[end]) if markers else None
            if cost_s is None or not 0 <= cost_s <= round_trip_s:  # a clock can be set
                cost_s = max(0.0, round_trip_s - self._round_trip_s)
            self.sizers[part.kind].record(part.units, cost_s)
            at, total_s = end + markers, total_s + cost_s
        self._margin.record(total_s)
        self.worst_step_s = max(self.worst_step_s, total_s)
        wait_s = max(0.0, round_trip_s - max(total_s, away_s)) if markers else round_trip_s
        self.governor.record(started_at, total_s, None if is_queued else wait_s)


def _between(before: Reply, after: Reply) -> float | None:
    if not (isinstance(before, list) and isinstance(after, list)):
        return None
    return int(after[0]) - int(before[0]) + (int(after[1]) - int(before[1])) / 1e6
