"""The demo's experiment: delete the same keys in two ways, and measure another client's latency."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from keysweep.client.throwaway import Throwaway
from keysweep.engine.events import OnProgress
from keysweep.errors import FailedError
from keysweep.lab.latency_probe import Latencies, probe_latency
from keysweep.lab.workload import fill, keys_and_del
from keysweep.operations.delete import delete
from keysweep.sweep.spec import Hooks

PATTERN = "session:*"
_IDLE_S = 1.0


@dataclass(frozen=True)
class Trial:
    name: str
    started_at: float
    seconds: float
    removed: int
    waits: Latencies


def run_demo(
    program: str, keys: int, announce: Callable[[str], None], on_progress: OnProgress
) -> list[Trial]:
    """Three trials: doing nothing, KEYS with DEL, and keysweep."""
    with Throwaway(program) as server:

        def trial(name: str, work: Callable[[], object]) -> Trial:
            before = server.call("DBSIZE")
            with probe_latency(server.port) as latencies:
                start = time.monotonic()
                work()
                end = time.monotonic()
            removed = before - server.call("DBSIZE")
            return Trial(name, start, end - start, removed, latencies.between(start, end))

        def sweep() -> None:
            result = delete(server.url, PATTERN, hooks=Hooks(on_progress=on_progress))
            if result.status != "complete":
                raise FailedError(result.reason)

        sessions = keys // 2
        announce(
            f"Loading {keys:,} keys, half of them sessions, into a server on port {server.port}"
        )
        fill(server, "user:", keys - sessions)
        fill(server, "session:", sessions)
        idle = trial("idle", lambda: time.sleep(_IDLE_S))
        announce(f"Deleting {PATTERN} with KEYS and DEL")
        blocking = trial("KEYS + DEL", lambda: keys_and_del(server, PATTERN))
        announce("Loading the sessions again")
        fill(server, "session:", sessions)
        announce(f"Deleting {PATTERN} with keysweep")
        return [idle, blocking, trial("keysweep", sweep)]
