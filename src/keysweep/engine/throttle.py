"""Reading a server's metrics when they are due, and holding batches back while they say so."""

import time
from collections.abc import Callable
from typing import Self

from keysweep.client.link import GiveUp, Link, UnavailableError
from keysweep.client.metrics import MetricsReader
from keysweep.client.node import Node
from keysweep.engine.control import Control
from keysweep.pace.load import LoadLimit
from keysweep.pace.throttles import MemoryThrottle, Metrics, Throttles, room_bytes, unseen_signals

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


class Throttle:
    @classmethod
    def open(cls, link: Link, load: LoadLimit, max_stall_s: float, note: Note) -> Self:
        reader = MetricsReader.open(link)
        first, _ = reader.parse(link.ask(*reader.commands(changing=True)))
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
        self.unseen_signals = unseen_signals(first)
        self._link = link
        self._max_stall_s = max_stall_s
        self._note = note
        self._reader = reader
        self._rules = Throttles(reader.limits, first)
        self._memory = MemoryThrottle(first)
        self._last = first
        self._interval_s = _FIRST_READING_S
        self._review_at = 0.0
        self._read_at = 0.0
        self._read_at_bytes = 0
        self._room_bytes = 0.0
        self._covers_changes = False

    @property
    def allowed_growth_bytes(self) -> float:
        """For one batch, and for all batches between two readings. Infinite with no maxmemory."""
        return max(0.0, room_bytes(self._last) * _ROOM_SHARE)

    def allows(self, *, changing: bool, growth_bytes: int) -> bool:
        """Whether the last reading still stands for one more batch. This sends nothing."""
        unread = self._link.bytes_sent - self._read_at_bytes
        is_clear = (
            time.monotonic() < self._review_at
            and not self.pause
            and (self._room_bytes >= growth_bytes or not growth_bytes)
            and (self._covers_changes or not changing)
            and not (self._reader.feeds_others and unread > self._rules.bytes_between_readings)
        )
        if is_clear:
            self._room_bytes -= growth_bytes
        return is_clear

    def wait(
        self, node: Node, control: Control, give_up: GiveUp, *, changing: bool, growth_bytes: int
    ) -> None:
        """Read until a batch may go. No other reply may be due on the connection."""
        is_slowed = self._covers_changes and self._wait_for_buffers_to_show(control)
        paused_at = time.monotonic()
        while True:
            metrics = self._read(node, give_up, changing=changing)
            self._room_bytes = self.allowed_growth_bytes - growth_bytes if changing else 0.0
            if growth_bytes and room_bytes(metrics) < growth_bytes:
                raise StalledError(
                    "going on would fill maxmemory, and so evict keys or fail writes; "
                    "free some memory or raise maxmemory first"
                )
            now = time.monotonic()
            self.pause = (
                self._rules.judge(metrics, now)
                if changing
                else self._judge_scan(node, metrics, now)
            )
            self._covers_changes = changing and not self.pause
            if not self.pause:
                if is_slowed:
                    self.load.reason = self.load.reason or _BUFFERS_UNSEEN
                return
            if now - paused_at > self._max_stall_s:
                raise StalledError(f"paused for longer than --max-stall: {self.pause}")
            give_up()  # so that the worker publishes the pause
            control.sleep_until(now + _READING_S / 2)

    def _wait_for_buffers_to_show(self, control: Control) -> bool:
        """Says whether it had to wait."""
        unread = self._link.bytes_sent - self._read_at_bytes
        due_at = self._read_at + self._rules.seconds_to_send(unread, self._last)
        if due_at <= time.monotonic():
            return False
        control.sleep_until(due_at)
        return True

    def _judge_scan(self, node: Node, metrics: Metrics, now: float) -> str | None:
        pause = self._memory.judge(metrics, now) if self.is_scanned and node.is_primary else None
        if pause:
            self._note(
                f"The scan paused because memory on {self._link.address} climbed towards "
                "maxmemory. A long scan can keep a primary from reclaiming expired keys, so "
                "scan a replica instead (--scan-on replica)."
            )
        return pause

    def _read(self, node: Node, give_up: GiveUp, *, changing: bool) -> Metrics:
        if "server load" in self.unseen_signals and not node.info:
            metrics = Metrics()  # every refused command would be a line in the server's ACL log
        else:
            commands = self._reader.commands(changing=changing)
            metrics, info = self._reader.parse(self._link.ask_until(give_up, commands))
            if node.is_primary and info.get("role", "master") != "master":
                raise UnavailableError("it has become a replica")
        now = time.monotonic()
        self._last, self._read_at, self._read_at_bytes = metrics, now, self._link.bytes_sent
        if now >= self._review_at:
            self.load.review(now, metrics.cpu_s)
            self._review_at = now + self._interval_s
            self._interval_s = min(self._interval_s * 1.5, _READING_S)
        return metrics
