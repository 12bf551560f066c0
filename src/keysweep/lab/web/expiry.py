"""Lesson 5, on the real server: expired keys that stay in memory, and an expiry storm."""

import time
from typing import ClassVar

from keysweep.errors import RefusedError
from keysweep.lab.web.lesson import Actions, Lesson, State, info_number, one_of, whole_number
from keysweep.lab.web.timed import Recording, TimedLesson
from keysweep.lab.workload import fill

# Active expiry stays on, but at 200 keys a second it rarely finds a report among this many.
_OTHER_KEYS = 100_000
_OTHER_TTL_MS = 365 * 86_400_000
_REPORTS = 8
_REPORT_BYTES = 1_000_000
_REPORT_TTL_MS = 3000

_STORM_SHARE = 0.03  # of the lab's size
_SPREAD_PER_SECOND = 2000  # at 10,000 a backlog builds up, and the cycle stalls all the same
_LEAD_MS = 1500
_SAMPLE_S = 0.05

# Gives the keys ARGV[1] + number expiry times from ARGV[3] ms ahead, evenly over ARGV[4] ms.
_SET_EXPIRY_TIMES = """
local time, count = redis.call('TIME'), tonumber(ARGV[2])
local first = time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3]
for i = 0, count - 1 do
  redis.call('PEXPIREAT', ARGV[1] .. i, first + math.floor(ARGV[4] * i / count))
end
"""


class ExpiredKeys(Lesson):
    actions: ClassVar[Actions] = {"write": {}, "read": {"number": whole_number(1, _REPORTS)}}

    def prepare(self) -> None:
        self._expires_at: float | None = None
        self._read: set[int] = set()
        self._log: list[State] = []

    def write(self) -> None:
        if self._expires_at is None:
            fill(self.server, "session:", _OTHER_KEYS)
            self.server.call(
                "EVAL", _SET_EXPIRY_TIMES, 0, "session:", _OTHER_KEYS, _OTHER_TTL_MS, 0
            )
        with self.server.talking() as ask:
            for number in range(1, _REPORTS + 1):
                ask("DEL", f"report:{number}")
                ask("SETRANGE", f"report:{number}", _REPORT_BYTES - 1, "x")
                ask("PEXPIRE", f"report:{number}", _REPORT_TTL_MS)
        self._expires_at = time.monotonic() + _REPORT_TTL_MS / 1000
        self._read, self._log, self._visible = set(), [], _REPORTS

    def read(self, number: int) -> None:
        if self._expires_at is None:
            raise RefusedError("there is nothing to read yet: write the reports first")
        with self.server.talking() as ask:
            held = ask("DBSIZE")
            value = ask("GET", f"report:{number}")
            was_held = ask("DBSIZE") < held
        if value is None:
            self._read.add(number)
            reply = "(nil)"
            note = "It was still in memory; this read freed it." if was_held else "Already freed."
        else:
            reply, note = f"({len(value):,} bytes)", "Not expired yet."
        entry = {"command": f"GET report:{number}", "reply": reply, "note": note}
        self._log = [*self._log[-_REPORTS:], entry]

    def state(self) -> State:
        state = {
            "otherKeys": _OTHER_KEYS,
            "reports": _REPORTS,
            "read": [*self._read],
            "log": self._log,
        }
        if self._expires_at is None:
            return state | {"left": None}
        with self.server.talking() as ask:
            # KEYS hides an expired key without freeing it. It is expensive, so stop at 0.
            self._visible = self._visible and len(ask("KEYS", "report:*"))
            return state | {
                "left": self._expires_at - time.monotonic(),
                "visible": self._visible,
                "held": ask("DBSIZE") - _OTHER_KEYS,
                "memory": info_number(ask, "memory", "used_memory"),
            }


class Storm(TimedLesson):
    actions: ClassVar[Actions] = {"run": {"method": one_of("storm", "spread")}}

    def prepare(self) -> None:
        super().prepare()
        self._count = round(self.keys * _STORM_SHARE)
        self._window_ms = max(1000, 1000 * self._count // _SPREAD_PER_SECOND)

    def state(self) -> State:
        return super().state() | {"keys": self._count, "window": self._window_ms / 1000}

    def run(self, method: str) -> None:
        window_ms = self._window_ms if method == "spread" else 0

        def experiment(recording: Recording) -> None:
            self.server.call("FLUSHALL")
            fill(self.server, "cache:", self._count)
            with self.server.talking() as ask:
                expired = info_number(ask, "stats", "expired_keys")
                capped = info_number(ask, "stats", "expired_time_cap_reached_count")
                ask("EVAL", _SET_EXPIRY_TIMES, 0, "cache:", self._count, _LEAD_MS, window_ms)
                with recording.measuring():
                    while left := ask("DBSIZE"):
                        recording.record_keys_left(left)
                        time.sleep(_SAMPLE_S)
                    recording.record_keys_left(0)
                recording.results |= {
                    "expired": info_number(ask, "stats", "expired_keys") - expired,
                    "capped": info_number(ask, "stats", "expired_time_cap_reached_count") - capped,
                }

        self.begin(method, experiment)
