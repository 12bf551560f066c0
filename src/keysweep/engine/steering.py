"""Pausing, stopping and changing the pace of a call that is under way."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from keysweep.engine.events import Steered, utc_text
from keysweep.errors import RefusedError
from keysweep.keys.units import exact_duration
from keysweep.pace.settings import DURATIONS, LIMITS, Pace, flag_of

PAUSED = "paused on request"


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
            self.set(**{name: getattr(planned, name) for name in looser})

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
        if not limits or limits.keys() - set(LIMITS):
            raise RefusedError(f"give one or more of {', '.join(map(flag_of, LIMITS))}")
        pace = replace(self.loosest or Pace(), **limits)
        if self.loosest and (looser := pace.looser_than(self.loosest)):
            raise RefusedError(
                f"this run applies a plan, so {flag_of(looser[0])} cannot go above the plan's "
                f"{limit_text(looser[0], getattr(self.loosest, looser[0]))}; "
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


def limit_text(name: str, value: float | None) -> str:
    """As it would be typed."""
    if value is None:
        return "none"
    return exact_duration(value) if name in DURATIONS else f"{value:.12g}"
