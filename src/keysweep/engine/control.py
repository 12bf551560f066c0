"""Stopping, pausing and slowing a call that is under way. Any thread may do that."""

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import Enum
from typing import Any

from keysweep.engine.events import Steered
from keysweep.errors import RefusedError
from keysweep.keys.where import Asker
from keysweep.pace.settings import Pace
from keysweep.spec import options as opt
from keysweep.units import utc_text

PAUSED = "paused on request"

_NAP_S = 0.02


@dataclass(frozen=True)
class Orders:
    """What has been asked so far. Each request makes a new one, so readers need no lock."""

    is_stopped: bool = False
    paused_at: float | None = None  # by the monotonic clock
    paused_s: float = 0.0  # in the pauses that have ended
    limits: Mapping[str, Any] = field(default_factory=dict)  # fields of Pace
    history: tuple[Steered, ...] = ()


NO_ORDERS = Orders()


class Steering:
    """Give it to a call in `Hooks(steering=...)`. Any thread may use it."""

    def __init__(self) -> None:
        self.orders = NO_ORDERS
        self._loosest: Pace | None = None
        self._lock = threading.Lock()

    @property
    def loosest(self) -> Pace | None:
        """The pace of a plan, which has been reviewed. It also caps what was set before."""
        return self._loosest

    @loosest.setter
    def loosest(self, planned: Pace | None) -> None:
        self._loosest = planned
        if planned and (looser := replace(planned, **self.orders.limits).looser_than(planned)):
            self.set(**{limit.name: getattr(planned, limit.name) for limit in looser})

    @property
    def is_paused(self) -> bool:
        return self.orders.paused_at is not None

    def pause(self) -> None:
        """The batches that are on their way finish, and no more are sent."""
        with self._lock:
            self._order("pause", paused_at=self.orders.paused_at or time.monotonic())

    def resume(self) -> None:
        """Continue after `pause`."""
        with self._lock:
            self._order("continue", paused_at=None, paused_s=self.paused_s)

    def stop(self) -> None:
        """The call returns an incomplete result."""
        with self._lock:
            self._order("stop", is_stopped=True)

    def set(self, **limits: Any) -> None:
        """Takes the arguments of `Pace`, except `scan_on`. None lifts a limit, such as `rate`."""
        if not limits or limits.keys() - {limit.name for limit in opt.LIMITS}:
            raise RefusedError(f"give one or more of {', '.join(map(str, opt.LIMITS))}")
        pace = replace(self.loosest or Pace(), **limits)
        if self.loosest and (looser := pace.looser_than(self.loosest)):
            raise RefusedError(
                f"this run applies a plan, so {looser[0]} cannot go above the plan's "
                f"{looser[0].as_text(getattr(self.loosest, looser[0].name))}; "
                "stop the run and make a new plan"
            )
        checked = {name: getattr(pace, name) for name in limits}
        with self._lock:
            self._order("set", checked, limits={**self.orders.limits, **checked})

    @property
    def paused_s(self) -> float:
        orders = self.orders
        return orders.paused_s + (time.monotonic() - orders.paused_at if orders.paused_at else 0)

    def _order(self, action: str, pace: Mapping[str, Any] | None = None, **changes: Any) -> None:
        event = Steered(at=utc_text(datetime.now(UTC)), action=action, pace=pace or {})
        self.orders = replace(self.orders, **changes, history=(*self.orders.history, event))


class StopReason(Enum):
    INTERRUPTED = "the run was interrupted"
    STOPPED = "the run was told to stop"
    MAX_MATCHES = opt.MAX_MATCHES
    MAX_TIME = opt.MAX_TIME
    MAX_KEYS = opt.MAX_KEYS
    FAILED = "the run failed"
    ABANDONED = "its caller went away"
    REPLACED = "another node has taken its place"

    def __str__(self) -> str:
        return self.value if isinstance(self.value, str) else f"{self.value} was reached"


class StoppedError(Exception):
    """Unwinds a worker between two batches, or a command before its run."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(str(reason))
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
        self._seconds = seconds
        self._reason: StopReason | None = None

    def child(self, seconds: float | None = None) -> "Control":
        return Control(None, seconds, self)

    def stop(self, reason: StopReason) -> None:
        self._reason = self._reason or reason

    def stop_reason(self) -> StopReason | None:
        if self._cancel and self._cancel.is_set():
            return StopReason.INTERRUPTED
        if self.steering.orders.is_stopped:
            return StopReason.STOPPED
        has_limit = self._seconds is not None or self.steering.orders.limits
        if has_limit and not self._reason and time.monotonic() >= self._ends_at():
            self._reason = StopReason.MAX_TIME
        return (self._parent and self._parent.stop_reason()) or self._reason

    def _ends_at(self) -> float:
        seconds = self._seconds
        if not self._parent:
            seconds = self.steering.orders.limits.get("max_time", seconds) or None
        return math.inf if seconds is None else self._started_at + seconds

    def time_left_s(self) -> float:
        own_s = self._ends_at() - time.monotonic()
        return min(own_s, self._parent.time_left_s()) if self._parent else own_s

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

    def raise_if_ordered(self) -> None:
        """To stop, to pause or to take a new pace."""
        if reason := self.stop_reason():
            raise StoppedError(reason)
        if self.obeyed is not None and self.obeyed is not self.steering.orders:
            raise SteeredError

    def sleep_until(self, moment: float) -> None:
        """Raises StoppedError or SteeredError as soon as there is a reason to."""
        while True:
            self.raise_if_ordered()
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
