"""Lesson 3: one huge hash, removed by DEL or by UNLINK."""

import time

from keysweep.client.node import Info
from keysweep.client.throwaway import Ask
from keysweep.lab.web.lesson import State, info_number, one_of
from keysweep.lab.web.timed import Recording, TimedLesson

_KEY = "huge"
_LAZY_DEL = "lazyfree-lazy-user-del"
_CHUNK = 100_000
_FILL = """
for i = tonumber(ARGV[1]), tonumber(ARGV[2]) do
  redis.call('HSET', KEYS[1], 'field:' .. i, 'a value of about the usual length')
end
"""


class Freeing(TimedLesson):
    title = "the large hash in lesson 3"
    actions = {"run": {"method": one_of("del", "unlink", "lazy-del")}, "stop": {}}

    def prepare(self) -> None:
        super().prepare()
        self._is_lazy_by_default = self.server.call("CONFIG", "GET", _LAZY_DEL)[1] == b"yes"

    def state(self) -> State:
        return super().state() | {"lazyByDefault": self._is_lazy_by_default}

    def run(self, method: str) -> None:
        command = "UNLINK" if method == "unlink" else "DEL"

        def experiment(recording: Recording) -> None:
            self.server.call("CONFIG", "SET", _LAZY_DEL, "yes" if method == "lazy-del" else "no")
            for first in range(0, self.keys, _CHUNK):
                recording.end_if_stopped()
                self.server.call("EVAL", _FILL, 1, _KEY, first, min(first + _CHUNK, self.keys) - 1)
            with self.server.talking() as ask:
                memory = info_number(ask, "memory", "used_memory")
                lazily = info_number(ask, "memory", "lazyfreed_objects")
                spent = _seconds_in(ask, command)
                with recording.measuring():
                    ask(command, _KEY)
                    answered_at = time.monotonic()
                    while info_number(ask, "memory", "lazyfree_pending_objects"):
                        recording.pause(0.002)
                    afterwards = time.monotonic() - answered_at
                was_lazy = info_number(ask, "memory", "lazyfreed_objects") > lazily
                recording.results |= {
                    "main": _seconds_in(ask, command) - spent,
                    "background": afterwards if was_lazy else 0,
                    "freed": memory - info_number(ask, "memory", "used_memory"),
                }

        self.begin(method, experiment)


def _seconds_in(ask: Ask, command: str) -> float:
    stats = Info([ask("INFO", "commandstats")]).record(f"cmdstat_{command.lower()}")
    return int(stats.get("usec", 0)) / 1e6
