"""Reading a server's metrics when they are due, and holding a step back while a brake is on."""

import time
from collections.abc import Callable

from keysweep.client.link import Link, UnavailableError
from keysweep.client.metrics import MetricsReader
from keysweep.client.node import Node
from keysweep.engine.stop import Stop
from keysweep.pace.load import LoadLimit
from keysweep.pace.throttles import MemoryThrottle, Metrics, Throttles, room_bytes, unseen_signals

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


class Clearance:
    def __init__(
        self,
        link: Link,
        governor: LoadLimit,
        max_stall_s: float,
        note: Callable[[str], None] | None = None,
    ) -> None:
        self.pause: str | None = None
        self.is_scanned = False  # SCAN has been sent on this connection
        self._note = note
        self._link = link
        self._governor = governor
        self._max_stall_s = max_stall_s
        self._reader = MetricsReader(link)
        first, _ = self._reader.parse(link.ask(*self._reader.commands(changing=True)))
        self.unseen_signals = unseen_signals(first)
        self._brakes = Throttles(self._reader.limits, first)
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

    def take(self, *, changing: bool, growth_bytes: int) -> bool:
        """Whether the last reading still stands for one more step. This sends nothing."""
        unread = self._link.bytes_sent - self._read_at_bytes
        is_clear = (
            time.monotonic() < self._review_at
            and not self.pause
            and (self._room_bytes >= growth_bytes or not growth_bytes)
            and (self._covers_changes or not changing)
            and not (self._reader.feeds_others and unread > self._brakes.bytes_between_readings)
        )
        self._room_bytes -= growth_bytes * is_clear
        return is_clear

    def renew(self, node: Node, stop: Stop, *, changing: bool, growth_bytes: int) -> None:
        """Read until a step may go. No other reply may be due on the connection."""
        is_slowed = self._covers_changes and self._wait_for_buffers_to_show(stop)
        paused_at = time.monotonic()
        while True:
            metrics = self._read(node, stop, changing=changing)
            self._room_bytes = self.allowed_growth_bytes - growth_bytes if changing else 0.0
            if growth_bytes and room_bytes(metrics) < growth_bytes:
                raise StalledError(
                    "going on would fill maxmemory, and so evict keys or fail writes; "
                    "free some memory or raise maxmemory first"
                )
            now = time.monotonic()
            self.pause = (
                self._brakes.judge(metrics, now)
                if changing
                else self._judge_scan(node, metrics, now)
            )
            self._covers_changes = changing and not self.pause
            if not self.pause:
                if is_slowed:
                    self._governor.reason = self._governor.reason or _BUFFERS_UNSEEN
                return
            if now - paused_at > self._max_stall_s:
                raise StalledError(f"paused for longer than --max-stall: {self.pause}")
            stop.sleep_until(now + _READING_S / 2)

    def _wait_for_buffers_to_show(self, stop: Stop) -> bool:
        """Says whether it had to wait."""
        unread = self._link.bytes_sent - self._read_at_bytes
        due_at = self._read_at + self._brakes.seconds_to_send(unread, self._last)
        if due_at <= time.monotonic():
            return False
        stop.sleep_until(due_at)
        return True

    def _judge_scan(self, node: Node, metrics: Metrics, now: float) -> str | None:
        pause = self._memory.judge(metrics, now) if self.is_scanned and node.is_primary else None
        if pause and self._note:
            self._note(
                f"The scan paused because memory on {self._link.address} climbed towards "
                "maxmemory. A long scan can keep a primary from reclaiming expired keys, so "
                "scan a replica instead (--scan-on replica)."
            )
        return pause

    def _read(self, node: Node, stop: Stop, *, changing: bool) -> Metrics:
        if "server load" in self.unseen_signals and not node.info:
            metrics = Metrics()  # every refused command would be a line in the server's ACL log
        else:
            commands = self._reader.commands(changing=changing)
            metrics, info = self._reader.parse(self._link.ask_until(stop.reason, commands))
            if node.is_primary and info.get("role", "master") != "master":
                raise UnavailableError("it has become a replica")
        now = time.monotonic()
        self._last, self._read_at, self._read_at_bytes = metrics, now, self._link.bytes_sent
        if now >= self._review_at:
            self._governor.review(now, metrics.cpu_s)
            self._review_at = now + self._interval_s
            self._interval_s = min(self._interval_s * 1.5, _READING_S)
        return metrics
