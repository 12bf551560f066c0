"""Lesson 5, on the real server: keys that outstay their deadline, and a storm of deadlines."""

import time
from typing import ClassVar

from keysweep.errors import RefusedError
from keysweep.lab.web.station import Actions, State, Station, figure, one_of, whole_number
from keysweep.lab.web.timed import Recording, TimedStation
from keysweep.lab.workload import fill

# Nothing is switched off: among this many, the cycle's 200 looks a second seldom meet a report.
_CROWD = 100_000
_CROWD_TTL_MS = 365 * 86_400_000
_REPORTS = 8
_REPORT_BYTES = 1_000_000
_REPORT_TTL_MS = 3000

_STORM_SHARE = 0.03  # of the lab's size
_SPREAD_PER_SECOND = 2000  # at 10,000 a backlog builds up, and the cycle stalls all the same
_LEAD_MS = 1500
_SAMPLE_S = 0.05

# Gives the keys ARGV[1] + number deadlines from ARGV[3] ms ahead, evenly over ARGV[4] ms.
_DEADLINES = """
local time, count = redis.call('TIME'), tonumber(ARGV[2])
local first = time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3]
for i = 0, count - 1 do
  redis.call('PEXPIREAT', ARGV[1] .. i, first + math.floor(ARGV[4] * i / count))
end
"""


class Lingering(Station):
    actions: ClassVar[Actions] = {"plant": {}, "read": {"number": whole_number(1, _REPORTS)}}

    def prepare(self) -> None:
        self._deadline: float | None = None
        self._read: set[int] = set()
        self._log: list[State] = []

    def plant(self) -> None:
        if self._deadline is None:
            fill(self.server, "session:", _CROWD)
            self.server.call("EVAL", _DEADLINES, 0, "session:", _CROWD, _CROWD_TTL_MS, 0)
        with self.server.talking() as ask:
            for number in range(1, _REPORTS + 1):
                ask("DEL", f"report:{number}")
                ask("SETRANGE", f"report:{number}", _REPORT_BYTES - 1, "x")
                ask("PEXPIRE", f"report:{number}", _REPORT_TTL_MS)
        self._deadline = time.monotonic() + _REPORT_TTL_MS / 1000
        self._read, self._log, self._visible = set(), [], _REPORTS

    def read(self, number: int) -> None:
        if self._deadline is None:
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
        state = {"crowd": _CROWD, "reports": _REPORTS, "read": [*self._read], "log": self._log}
        if self._deadline is None:
            return state | {"left": None}
        with self.server.talking() as ask:
            # KEYS hides an expired key without freeing it. It is dear, so stop once it finds none.
            self._visible = self._visible and len(ask("KEYS", "report:*"))
            return state | {
                "left": self._deadline - time.monotonic(),
                "visible": self._visible,
                "held": ask("DBSIZE") - _CROWD,
                "memory": figure(ask, "memory", "used_memory"),
            }


class Storm(TimedStation):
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
                expired = figure(ask, "stats", "expired_keys")
                capped = figure(ask, "stats", "expired_time_cap_reached_count")
                ask("EVAL", _DEADLINES, 0, "cache:", self._count, _LEAD_MS, window_ms)
                with recording.watched():
                    while left := ask("DBSIZE"):
                        recording.note_gauge(left)
                        time.sleep(_SAMPLE_S)
                    recording.note_gauge(0)
                recording.facts |= {
                    "expired": figure(ask, "stats", "expired_keys") - expired,
                    "capped": figure(ask, "stats", "expired_time_cap_reached_count") - capped,
                }

        self.begin(method, experiment)
