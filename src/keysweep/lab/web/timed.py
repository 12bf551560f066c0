"""Experiments that run in the background while another client's latency is charted."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keysweep.client.parallel import in_background
from keysweep.errors import RefusedError
from keysweep.lab.latency_probe import probe_latency
from keysweep.lab.web.lesson import Lesson, State

_SLICE_S = 0.05  # the chart has one point for each: the highest latency in it
_IDLE_S = 0.3  # shown before and after the work


class Recording:
    """Written by the experiment's threads, and read at any time for the page."""

    def __init__(self, port: int) -> None:
        self.phase = "loading"
        self.error: str | None = None
        self.results: State = {}
        self._port = port
        self._started_at = 0.0
        self._longest: dict[int, float] = {}
        self._keys_left: list[tuple[float, int]] = []

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._started_at = time.monotonic()
        with probe_latency(self._port, on_sample=self._record_latency) as latencies:
            self.phase = "running"
            time.sleep(_IDLE_S)
            start = time.monotonic()
            yield
            end = time.monotonic()
            time.sleep(_IDLE_S)
        waits = latencies.between(start, end + _SLICE_S)
        self.results |= {
            "seconds": end - start,
            "p99": waits.percentile(99),
            "worst": waits.percentile(100),
        }

    def record_keys_left(self, value: int) -> None:
        """A second curve on the same time axis."""
        self._keys_left.append((round(time.monotonic() - self._started_at, 3), value))

    def state(self) -> State:
        phase = self.phase  # first: once it says done, all the rest is there
        slices = sorted(self._longest.copy().items())
        return self.results | {
            "phase": phase,
            "error": self.error,
            "waits": [(round(at * _SLICE_S, 3), round(wait, 6)) for at, wait in slices],
            "keysLeft": self._keys_left.copy(),
        }

    def _record_latency(self, sent_at: float, wait: float) -> None:
        at = int((sent_at - self._started_at) / _SLICE_S)
        self._longest[at] = max(wait, self._longest.get(at, 0))


class TimedLesson(Lesson):
    def prepare(self) -> None:
        self._recordings: dict[str, Recording] = {}  # the latest of each kind

    def state(self) -> State:
        runs = {kind: recording.state() for kind, recording in self._recordings.items()}
        return {"keys": self.keys, "runs": runs, "busy": self.timing_lock.locked()}

    def begin(self, kind: str, experiment: Callable[[Recording], None]) -> None:
        # Two at once would share the CPU, and each would chart the other's work.
        if not self.timing_lock.acquire(blocking=False):
            raise RefusedError(
                "another experiment is being timed, perhaps in another lesson; "
                "try again in half a minute"
            )
        recording = self._recordings[kind] = Recording(self.server.port)

        def run() -> None:
            try:
                experiment(recording)
            except Exception as error:  # on a background thread, so only the page can show it
                recording.error = str(error) or type(error).__name__
            finally:
                self.timing_lock.release()
                recording.phase = "failed" if recording.error else "done"

        in_background(run)
