"""Reading a server's vitals when they are due, and holding a step back while a brake is on."""

import time

from keysweep.pace.brakes import Brakes, Vitals, room_bytes, unseen_signals
from keysweep.pace.governor import Governor
from keysweep.server.link import Link, UnavailableError
from keysweep.server.node import Node
from keysweep.server.vitals import VitalsReader
from keysweep.sweep.stop import Stop

_READING_S = 0.1
_FIRST_READING_S = 0.015


class StalledError(Exception):
    """The node cannot take more changes, and waiting will not help."""


class Clearance:
    def __init__(self, link: Link, governor: Governor, max_stall_s: float) -> None:
        self.pause: str | None = None
        self._link = link
        self._governor = governor
        self._max_stall_s = max_stall_s
        self._reader = VitalsReader(link)
        first, _ = self._reader.parse(link.ask(*self._reader.commands(changing=True)))
        self.unseen_signals = unseen_signals(first)
        self._brakes = Brakes(self._reader.limits, first)
        self._interval_s = _FIRST_READING_S
        self._review_at = 0.0
        self._read_at_bytes = 0
        self._room_bytes = 0.0
        self._covers_changes = False

    def take(self, *, changing: bool, growth_bytes: int) -> bool:
        """Whether the last reading still stands for one more step. This sends nothing."""
        unread = self._link.bytes_sent - self._read_at_bytes
        is_clear = (
            time.monotonic() < self._review_at
            and (self._room_bytes >= growth_bytes or not growth_bytes)
            and (self._covers_changes or not changing)
            and not (self._reader.feeds_others and unread > self._brakes.bytes_between_readings)
        )
        self._room_bytes -= growth_bytes * is_clear
        return is_clear

    def renew(self, node: Node, stop: Stop, *, changing: bool, growth_bytes: int) -> None:
        """Read until a step may go. No other reply may be due on the connection."""
        paused_at = time.monotonic()
        while True:
            vitals = self._read(node, stop, changing=changing)
            self._room_bytes = room_bytes(vitals) - growth_bytes if changing else 0.0
            if growth_bytes and self._room_bytes < 0:
                raise StalledError(
                    "going on would fill maxmemory, and so evict keys or fail writes; "
                    "free some memory or raise maxmemory first"
                )
            now = time.monotonic()
            self.pause = self._brakes.judge(vitals, now) if changing else None
            self._covers_changes = changing and not self.pause
            if not self.pause:
                return
            if now - paused_at > self._max_stall_s:
                raise StalledError(f"paused for longer than --max-stall: {self.pause}")
            stop.sleep_until(now + _READING_S / 2)

    def _read(self, node: Node, stop: Stop, *, changing: bool) -> Vitals:
        if "server load" in self.unseen_signals and not node.info:
            vitals = Vitals()  # every refused command would be a line in the server's ACL log
        else:
            commands = self._reader.commands(changing=changing)
            vitals, info = self._reader.parse(self._link.ask_until(stop.reason, commands))
            if node.is_primary and info.get("role", "master") != "master":
                raise UnavailableError("it has become a replica")
        self._read_at_bytes = self._link.bytes_sent
        if (now := time.monotonic()) >= self._review_at:
            self._governor.review(now, vitals.cpu_s)
            self._review_at = now + self._interval_s
            self._interval_s = min(self._interval_s * 1.5, _READING_S)
        return vitals
