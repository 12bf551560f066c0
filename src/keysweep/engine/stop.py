"""The reasons to end a run early, seen by all of its threads."""

import math
import threading
import time

CANCELLED = "the run was interrupted"
_NAP_S = 0.02


class StoppedError(Exception):
    """Unwinds a lane between two steps. Its text is the reason."""


class Stop:
    def __init__(self, cancel: threading.Event | None, max_time: float | None) -> None:
        self._cancel = cancel or threading.Event()
        self.deadline = time.monotonic() + (math.inf if max_time is None else max_time)
        self._requested: str | None = None

    def within(self, seconds: float) -> "Stop":
        """A stop for a part of the work, which also ends when the whole does."""
        part = Stop(self._cancel, seconds)
        part.deadline = min(part.deadline, self.deadline)
        return part

    def request(self, reason: str) -> None:
        self._requested = self._requested or reason

    def reason(self) -> str | None:
        if self._cancel.is_set():
            return CANCELLED
        if self._requested is None and time.monotonic() >= self.deadline:
            self._requested = "--max-time was reached"
        return self._requested

    def sleep_until(self, moment: float) -> None:
        """Raises StoppedError as soon as there is a reason to, even if `moment` has passed."""
        while not (reason := self.reason()):
            left = moment - time.monotonic()
            if left <= 0:
                return
            time.sleep(min(left, _NAP_S))
        raise StoppedError(reason)


class ShardStop(Stop):
    """A run's stop as one shard's worker sees it. That worker alone can be interrupted too."""

    def __init__(self, whole: Stop) -> None:
        super().__init__(None, None)
        self._whole = whole

    def interrupt(self, reason: str) -> None:
        super().request(reason)

    def request(self, reason: str) -> None:
        self._whole.request(reason)

    def reason(self) -> str | None:
        return self._whole.reason() or self._requested
