"""The one way to steer a run from outside. Any thread may use it."""

import math
import threading
import time
from dataclasses import replace
from enum import Enum

from keysweep.engine.steering import Orders, Steering
from keysweep.keys.where import Asker
from keysweep.pace.settings import Pace

_NAP_S = 0.02


class StopReason(Enum):
    INTERRUPTED = "the run was interrupted"
    STOPPED = "the run was told to stop"
    MAX_MATCHES = "--max-matches was reached"
    MAX_TIME = "--max-time was reached"
    MAX_KEYS = "--max-keys was reached"
    FAILED = "the run failed"
    ABANDONED = "its caller went away"
    REPLACED = "another node has taken its place"


class StoppedError(Exception):
    """Unwinds a worker between two batches, or a command before its run."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason.value)
        self.reason = reason


class SteeredError(Exception):
    """Ends a worker's wait, so that it can pause or take a new pace."""


class Control(Asker):
    """Controls form a tree: command, run, shard worker. Stopping one stops all below it."""

    def __init__(
        self,
        cancel: threading.Event | None = None,
        seconds: float | None = None,
        parent: "Control | None" = None,
        steering: Steering | None = None,
    ) -> None:
        self.steering: Steering = parent.steering if parent else steering or Steering()
        self.obeyed: Orders | None = None  # if a worker sets it, newer orders end its waits
        # Else only Ctrl-C is likely to end it early, and that interrupts a blocked call anyway.
        self.expects_stop: bool = bool(cancel or seconds or steering) or bool(
            parent and parent.expects_stop
        )
        self._cancel = cancel
        self._parent = parent
        self._started_at = time.monotonic()
        self._seconds = math.inf if seconds is None else seconds
        self._reason: StopReason | None = None

    def child(self, seconds: float | None = None) -> "Control":
        return Control(None, seconds, self)

    def stop(self, reason: StopReason) -> None:
        self._reason = self._reason or reason

    def stop_reason(self) -> StopReason | None:
        if self._cancel and self._cancel.is_set():
            return StopReason.INTERRUPTED
        orders, seconds = self.steering.orders, self._seconds
        if orders.is_stopped:
            return StopReason.STOPPED
        if not self._parent:
            seconds = orders.limits.get("max_time", seconds) or math.inf
        if self._reason is None and time.monotonic() - self._started_at >= seconds:
            self._reason = StopReason.MAX_TIME
        return (self._parent and self._parent.stop_reason()) or self._reason

    def raise_if_stopped(self) -> None:
        if reason := self.stop_reason():
            raise StoppedError(reason)

    @property
    def is_steered(self) -> bool:
        return self.obeyed is not None and self.obeyed is not self.steering.orders

    def steered(self, pace: Pace) -> Pace:
        limits = self.steering.orders.limits
        return replace(pace, **limits) if limits else pace

    def unpaused_time(self) -> float:
        """A clock for --max-stall, which stands still during a pause."""
        return time.monotonic() - self.steering.paused_s

    def sleep_until(self, moment: float) -> None:
        """Raises StoppedError or SteeredError as soon as there is a reason to."""
        while True:
            self.raise_if_stopped()
            if self.is_steered:
                raise SteeredError
            if (left := moment - time.monotonic()) <= 0:
                return
            time.sleep(min(left, _NAP_S))

    @property
    def elapsed_s(self) -> float:
        """Since the command began."""
        return self._parent.elapsed_s if self._parent else time.monotonic() - self._started_at

    def leave_out(self, seconds: float) -> None:
        """Time spent waiting for a person counts neither as the run's nor against --max-time."""
        self._started_at += seconds
