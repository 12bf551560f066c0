"""The limits that a user sets on a run, and the quota of keys that all its nodes share."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal

from keysweep.spec import options as opt
from keysweep.spec.kinds import Arguments, Option

MIN_LATENCY_S = 0.0001

_BURST_S = 0.02


class Default(float):
    """A value that the user has not chosen."""


@dataclass(frozen=True, init=False)
class Pace:
    """How much load a run may put on the server, and when it must end. Times become seconds."""

    max_latency: float = opt.MAX_LATENCY.default  # what it may add to other clients' p99
    max_load: float = opt.MAX_LOAD.default  # percent of the main thread, counting all clients
    rate: float | None = None  # keys a second, over all nodes
    max_keys: int | None = None
    max_time: float | None = None
    max_stall: float = Default(opt.MAX_STALL.default)  # how long a node may be paused or away
    scan_on: Literal["primary", "replica"] = opt.SCAN_ON.default

    def __init__(
        self,
        *,
        max_latency: float | timedelta = max_latency,
        max_load: float = max_load,
        rate: float | None = None,
        max_keys: int | None = None,
        max_time: float | timedelta | None = None,
        max_stall: float | timedelta = max_stall,
        scan_on: Literal["primary", "replica"] = scan_on,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        arguments = Arguments(opt.PACE, given, "Pace()")
        vars(self).update({option.name: arguments[option] for option in opt.PACE})
        if isinstance(max_stall, Default):
            vars(self)["max_stall"] = max_stall

    def looser_than(self, other: "Pace") -> list[Option[Any]]:
        """The limits that allow more than the other's do. None allows most."""
        return [
            limit
            for limit in opt.LIMITS
            if (getattr(self, limit.name) or math.inf) > (getattr(other, limit.name) or math.inf)
        ]


USUAL_PACE = Pace()


def with_default_stall(pace: Pace | None, seconds: float | None) -> Pace:
    """A `max_stall` that the user has given stays."""
    pace = pace or USUAL_PACE
    return _with_stall(pace, seconds) if seconds and isinstance(pace.max_stall, Default) else pace


@lru_cache(64)
def _with_stall(pace: Pace, seconds: float) -> Pace:
    return replace(pace, max_stall=Default(seconds))


class Quota:
    def __init__(
        self, rate: float | None, max_keys: int | None, now: float, max_matches: int | None = None
    ) -> None:
        self._tokens = 0.0  # empty at first: a run is never ahead of its rate
        self._filled_at = now
        self._max_matches = math.inf if max_matches is None else max_matches
        self._used = self._matched = self._reserved = 0
        self._lock = threading.Lock()
        self.set_limits(rate, max_keys)

    def set_limits(self, rate: float | None, max_keys: int | None) -> None:
        """The keys that have been handled so far count against the new `max_keys`."""
        with self._lock:
            self._rate = rate
            self._burst = max(2.0, (rate or 0) * _BURST_S)
            self._max_keys = math.inf if max_keys is None else max_keys
            self._is_short = False  # of room for the next keys that cannot be parted

    def take(self, wanted: int, now: float, round_up: Callable[[int], int] = int) -> int:
        """Reserve up to `wanted` keys. Each call must be followed by `settle`.

        `round_up` adds the few that cannot be parted from those. They wait together if they would
        pass `max_keys`, unless they are the first. They may pass `max_matches`, which can be an
        exact count that leaves no room for listed keys that do not exist.
        """
        with self._lock:
            left = min(self._max_keys - self._used, self._max_matches - self._matched)
            granted = int(max(0, min(wanted, left - self._reserved)))
            if self._rate:
                earned = max(0.0, now - self._filled_at) * self._rate
                self._tokens = min(self._burst, self._tokens + earned)
                self._filled_at = max(now, self._filled_at)
                granted = min(granted, max(0, int(self._tokens)))
            room = self._max_keys - self._used - self._reserved
            while granted and round_up(granted) > room:
                if granted == 1 and not self._reserved:
                    if not self._used:
                        break
                    self._is_short = True
                granted -= 1
            granted = round_up(granted)
            self._tokens -= granted
            self._reserved += granted
            return granted

    def settle(self, granted: int, used: int, skipped: int = 0) -> None:
        """Keys that needed no change count only as matches, and only if they were `skipped`."""
        with self._lock:
            self._reserved -= granted
            self._used += used
            self._matched += used + skipped
            self._tokens += granted - used

    @property
    def is_spent(self) -> bool:
        return self._is_short or self._used >= self._max_keys

    @property
    def has_all_matches(self) -> bool:
        return self._matched >= self._max_matches

    @property
    def retry_s(self) -> float:
        """How long to wait after `take` has returned 0."""
        rate = self._rate
        return min(0.05, self._burst / 2 / rate) if rate else 0.001
