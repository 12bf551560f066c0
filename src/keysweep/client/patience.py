"""How long a call waits for a server that says nothing.

Its connections share one account, so trying again on a new one does not start the wait anew.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

LEAST_WAIT_S = 0.5  # a healthy server may be silent that long, as while it forks
_LAST_TRY_S = 0.25  # for a server that has had all its time


@dataclass(frozen=True)
class Patience:
    is_stopped: Callable[[], object] = lambda: False
    max_stall_s: Callable[[], float] = lambda: math.inf
    time_left_s: Callable[[], float] = lambda: math.inf  # of the call
    silent_since: dict[str, float] = field(default_factory=dict)  # by address

    def note_silence(self, address: str, seconds: float) -> None:
        self.silent_since.setdefault(address, time.monotonic() - seconds)

    def silent_s(self, address: str) -> float:
        now = time.monotonic()
        return now - self.silent_since.get(address, now)

    def left_s(self, address: str) -> float:
        return max(self.max_stall_s(), LEAST_WAIT_S) - self.silent_s(address)

    def timeout_s(self, address: str, most_s: float) -> float:
        """For a step that cannot be cut short."""
        return max(_LAST_TRY_S, min(most_s, self.left_s(address), self.time_left_s()))
