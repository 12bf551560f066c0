"""Lesson 5: many keys that expire at one moment, and the same keys with spread expiry times."""

import time

from keysweep.client.node import Info
from keysweep.client.throwaway import Ask
from keysweep.lab.web.lesson import State, info_number, one_of
from keysweep.lab.web.timed import IDLE_S, Recording, TimedLesson
from keysweep.lab.workload import set_expiry_times

# The size does not follow --keys: less work would not fill a 25 ms cycle, and more would make no
# cycle longer. The keys are few and expensive, because among tens of thousands of strings a backlog
# builds up, and then the spread stalls too.
_KEYS = 5000
_FIELDS = 60  # over 64, Valkey would free them on a background thread
_WINDOW_S = 15
_LEAD_S = 1.0  # to set every expiry time before the first one comes
_SAMPLE_S = 0.05
# The second counts the 1 ms fast cycles that ran out of time as well as the 25 ms ones.
_COUNTERS = {"expired": "expired_keys", "capped": "expired_time_cap_reached_count"}
# Values of over 64 bytes keep a hash from being stored, and freed, as one block.
_FILL = """
local fields = {}
for i = 1, tonumber(ARGV[3]) do
  fields[2 * i - 1], fields[2 * i] = 'field:' .. i, string.rep('x', 80)
end
for i = 0, ARGV[2] - 1 do
  redis.call('HSET', ARGV[1] .. i, unpack(fields))
end
"""


class Storm(TimedLesson):
    title = "the expiry storm in lesson 5"
    latency_events = (b"expire-cycle",)
    actions = {"run": {"method": one_of("storm", "spread")}, "stop": {}}

    def state(self) -> State:
        return super().state() | {"keys": _KEYS, "fields": _FIELDS, "window": _WINDOW_S}

    def run(self, method: str) -> None:
        def experiment(recording: Recording) -> None:
            try:
                self._expire(recording, _WINDOW_S if method == "spread" else 0)
            finally:  # the keys of a stopped run must not expire during the next one
                self.server.call("FLUSHALL", "SYNC")

        self.begin(method, experiment)

    def _expire(self, recording: Recording, window_s: float) -> None:
        def count_down() -> None:
            first_at = time.monotonic() + _LEAD_S
            set_expiry_times(self.server, "cache:", _KEYS, _LEAD_S, window_s)
            recording.pause(first_at - IDLE_S - time.monotonic())

        self.server.call("FLUSHALL", "SYNC")
        self.server.call("EVAL", _FILL, 0, "cache:", _KEYS, _FIELDS)
        with self.server.talking() as ask:
            before = {name: info_number(ask, "stats", field) for name, field in _COUNTERS.items()}
            with recording.measuring(get_ready=count_down):
                while left := _keys_with_a_ttl(ask):
                    recording.record_keys_left(left)
                    recording.pause(_SAMPLE_S)
                recording.record_keys_left(0)
            for name, field in _COUNTERS.items():
                recording.results[name] = info_number(ask, "stats", field) - before[name]


def _keys_with_a_ttl(ask: Ask) -> int:
    """Not DBSIZE, which a key from another client would keep from reaching 0."""
    return int(Info([ask("INFO", "keyspace")]).record("db0").get("expires", 0))
