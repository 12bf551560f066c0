"""The hard limits on keys, `--rate` and `--max-keys`, shared by all the nodes of a run."""

import math
import threading

_BURST_S = 0.02


class Quota:
    def __init__(self, rate: float | None, max_keys: int | None, now: float) -> None:
        self._rate = rate
        self._burst = max(2.0, (rate or 0) * _BURST_S)
        self._tokens = 0.0  # empty at first: a run is never ahead of its rate
        self._filled_at = now
        self._unused = math.inf if max_keys is None else max_keys
        self._reserved = 0
        self._lock = threading.Lock()

    def take(self, wanted: int, now: float) -> int:
        """Reserve up to `wanted` keys. Each call must be followed by `settle`."""
        with self._lock:
            granted = int(min(wanted, self._unused - self._reserved))
            if self._rate:
                earned = max(0.0, now - self._filled_at) * self._rate
                self._tokens = min(self._burst, self._tokens + earned)
                self._filled_at = max(now, self._filled_at)
                granted = min(granted, int(self._tokens))
                self._tokens -= granted
            self._reserved += granted
            return granted

    def settle(self, granted: int, used: int) -> None:
        """Keys that turned out to need no change do not count against the limits."""
        with self._lock:
            self._reserved -= granted
            self._unused -= used
            self._tokens += granted - used

    @property
    def is_spent(self) -> bool:
        return self._unused <= 0

    @property
    def retry_s(self) -> float:
        """How long to wait after `take` has returned 0."""
        return min(0.05, self._burst / 2 / self._rate) if self._rate else 0.001
