"""Reading a server's metrics when they are due, and holding batches back while they say so."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from keysweep.client.link import Command, GiveUp, Link, Reply, UnavailableError
from keysweep.client.metrics import MetricsReader
from keysweep.client.node import Node
from keysweep.engine import loop
from keysweep.engine.control import Control
from keysweep.pace.load import LoadLimit
from keysweep.pace.throttles import MemoryThrottle, Metrics, Throttles, room_bytes, unseen_signals
from keysweep.spec import options as opt

Note = Callable[[str], None]

_READING_S = 0.1
_FIRST_READING_S = 0.015
# Growth is an estimate. One reading allows this share of the free memory, and one more batch of
# that size may be packed before the next reading. Together they fit at eight times the estimate.
_ROOM_SHARE = 1 / 16
_BUFFERS_UNSEEN = (
    "clients are told of each change, and without a cheap CLIENT LIST their buffers show late"
)


class StalledError(Exception):
    """The node cannot take more changes, and waiting will not help."""


class _Asked(NamedTuple):
    """When a reading was asked for. It shows the effect of all that was sent before."""

    at: float
    bytes_sent: int
    growth_bytes: int
    changing: bool


class Throttle:
    """A reading travels with a batch, and stands for a limited time, traffic and growth. Once that
    is used up, or it calls for a pause, nothing more is sent until `wait` has read again.
    """

    @classmethod
    def open(cls, link: Link, load: LoadLimit, max_stall_s: float, note: Note) -> Self:
        reader = MetricsReader.open(link)
        first, _ = reader.parse(link.ask_in_turn(reader.commands(changing=True)))
        return cls(link, load, max_stall_s, note, reader, first)

    def __init__(
        self,
        link: Link,
        load: LoadLimit,
        max_stall_s: float,
        note: Note,
        reader: MetricsReader,
        first: Metrics,
    ) -> None:
        self.load = load
        self.pause: str | None = None
        self.is_scanned = False  # SCAN has been sent on this connection
        self._is_little = True  # only a few changes have been made
        self.unseen_signals = unseen_signals(first)
        self._link = link
        self.max_stall_s = max_stall_s
        self._note = note
        self._reader = reader
        self._rules = Throttles(reader.limits, first)
        self._memory = MemoryThrottle(first)
        self._last = first
        self._interval_s = _FIRST_READING_S
        self._review_at = 0.0
        self._valid_until = 0.0
        self._read = _Asked(0.0, 0, 0, changing=False)  # the last reading
        self._asked: _Asked | None = None  # the one that is on its way
        self._calls = link.turns.calls  # they divide what one reading allows
        self._growth_bytes = 0  # of all batches so far

    def hold_all_changes(self) -> None:
        if self._is_little:
            self._is_little, self._valid_until = False, 0.0

    def note_unseen_signals(self) -> None:
        if unseen := self.unseen_signals:
            self._note(
                f"INFO does not show this user: {', '.join(unseen)}. keysweep cannot "
                "throttle for these, and goes more slowly where the load is unknown."
            )

    @property
    def room_bytes(self) -> float:
        return room_bytes(self._last)

    @property
    def allowed_growth_bytes(self) -> float:
        """For one batch, and for all batches between two readings. Infinite with no maxmemory."""
        return max(0.0, self.room_bytes * _ROOM_SHARE / self._calls)

    def allows(self, *, changing: bool, growth_bytes: int) -> bool:
        """Whether the last reading still stands for one more batch. This sends nothing."""
        return (
            time.monotonic() < self._valid_until
            and not self.pause
            and (self._read.changing or not changing)
            and not self._is_used_up(1, growth_bytes)
        )

    def _is_used_up(self, share: float, growth_bytes: int) -> bool:
        grown = self._growth_bytes + growth_bytes - self._read.growth_bytes
        if growth_bytes and grown > share * self.allowed_growth_bytes:
            return True
        unread = self._link.bytes_sent - self._read.bytes_sent
        return unread > share * self._reader.bytes_between_readings / self._calls

    def sending(self, node: Node, *, changing: bool, growth_bytes: int) -> list[Command] | None:
        """A batch is leaving. If a reading should go with it, these are its commands."""
        now = time.monotonic()
        is_due = now >= self._review_at or self._is_used_up(1 / 4, growth_bytes)
        self._growth_bytes += growth_bytes
        # Where buffers show late, readings must be spaced out, which only `wait` does.
        if not is_due or self._asked or self._last.subscriber_delay_s:
            return None
        return self._ask(node, changing=changing)

    def accept(self, node: Node, replies: list[Reply]) -> None:
        """The replies to the commands from `sending`."""
        try:
            self._judge(node, replies)
        except UnavailableError:
            self._valid_until = 0.0  # `wait` raises it, once the batches on their way are counted

    async def wait(
        self, node: Node, control: Control, give_up: GiveUp, *, changing: bool, growth_bytes: int
    ) -> None:
        """Read until a batch may go. No other reply may be due on the connection."""
        if changing:
            self.note_unseen_signals()
        is_slowed = self._read.changing and await self._wait_for_buffers_to_show(control)
        paused_at = time.monotonic()
        while True:
            commands = self._ask(node, changing=changing)
            self._judge(node, await self._ask_in_turn(commands, give_up))
            if growth_bytes and self.room_bytes < growth_bytes:
                raise StalledError(
                    "going on would fill maxmemory, and so evict keys or fail writes; "
                    "free some memory or raise maxmemory first"
                )
            if not self.pause:
                if is_slowed:
                    self.load.reason = self.load.reason or _BUFFERS_UNSEEN
                return
            if (now := time.monotonic()) - paused_at > self.max_stall_s:
                raise StalledError(f"paused for longer than {opt.MAX_STALL}: {self.pause}")
            give_up()  # so that the worker publishes the pause
            await loop.rest(control, now + _READING_S / 2)

    async def _wait_for_buffers_to_show(self, control: Control) -> bool:
        """Says whether it had to wait."""
        unread = self._link.bytes_sent - self._read.bytes_sent
        due_at = self._read.at + self._rules.seconds_to_send(unread * self._calls, self._last)
        if due_at <= time.monotonic():
            return False
        await loop.rest(control, due_at)
        return True

    async def _ask_in_turn(self, commands: list[Command], give_up: GiveUp) -> list[Reply]:
        link = self._link
        if link.turns.must_wait():
            return await loop.in_thread(
                partial(link.ask_in_turn, commands, give_up, self.load.share)
            )
        return await loop.ask(link, commands, give_up)

    def _judge_scan(self, node: Node, metrics: Metrics, now: float) -> str | None:
        pause = self._memory.judge(metrics, now) if self.is_scanned and node.is_primary else None
        if pause:
            self._note(
                f"The scan paused because memory on {self._link.address} climbed towards "
                "maxmemory. A long scan can keep a primary from reclaiming expired keys, so "
                f"scan a replica instead ({opt.SCAN_ON.set_to('replica')})."
            )
        return pause

    def _ask(self, node: Node, *, changing: bool) -> list[Command]:
        sent = self._link.bytes_sent
        self._asked = _Asked(time.monotonic(), sent, self._growth_bytes, changing)
        if "server load" in self.unseen_signals and not node.info:
            return []  # every refused command would be a line in the server's ACL log
        return self._reader.commands(changing=changing)

    def _judge(self, node: Node, replies: list[Reply]) -> None:
        asked, self._asked, metrics = self._asked, None, Metrics()
        assert asked
        if replies:
            metrics, info = self._reader.parse(replies)
            self._link.first_metrics.setdefault(info.get("master_replid", ""), replies)
            if node.is_primary and info.get("role", "master") != "master":
                raise UnavailableError("it has become a replica")
        self._last, self._read, now = metrics, asked, time.monotonic()
        self._calls = self._link.turns.calls
        if asked.at >= self._review_at:
            self.load.review(asked.at, metrics.cpu_s, self._link.turns.spent_by_others_s)
            self._review_at = asked.at + self._interval_s
            self._interval_s = min(self._interval_s * 1.5, _READING_S)
        # Until the next one can be back.
        self._valid_until = max(now, self._review_at)
        if not metrics.subscriber_delay_s:
            self._valid_until += 2 * self.load.latency_s + _FIRST_READING_S
        if asked.changing:
            self.pause = self._rules.judge(metrics, now, is_little=self._is_little)
        else:
            self.pause = self._judge_scan(node, metrics, now)
