"""Experiments that run in the background while a bystander's waits are charted."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keysweep.client.parallel import in_background
from keysweep.errors import RefusedError
from keysweep.lab.bystander import Waits, live_bystander
from keysweep.lab.web.station import State, Station

_SLICE_S = 0.05  # the chart has one point for each: the longest wait in it
_CALM_S = 0.3  # shown before and after the work


class Recording:
    """Written by the experiment's threads, and read at any time for the page."""

    def __init__(self, port: int) -> None:
        self.phase = "loading"
        self.error: str | None = None
        self.facts: State = {}
        self._port = port
        self._origin = 0.0
        self._samples: list[tuple[float, float]] = []
        self._longest: dict[int, float] = {}
        self._gauge: list[tuple[float, int]] = []

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._origin = time.monotonic()
        with live_bystander(self._port, self._note_wait):
            self.phase = "running"
            time.sleep(_CALM_S)
            start = time.monotonic()
            yield
            end = time.monotonic()
            time.sleep(_CALM_S)
        waits = Waits(self._samples).between(start, end + _SLICE_S)
        self._samples = []
        self.facts |= {
            "seconds": end - start,
            "p99": waits.percentile(99),
            "worst": waits.percentile(100),
        }

    def note_gauge(self, value: int) -> None:
        """A second curve on the same time axis."""
        self._gauge.append((round(time.monotonic() - self._origin, 3), value))

    def state(self) -> State:
        phase = self.phase  # first: once it says done, all the rest is there
        slices = sorted(self._longest.copy().items())
        return self.facts | {
            "phase": phase,
            "error": self.error,
            "waits": [(round(at * _SLICE_S, 3), round(wait, 6)) for at, wait in slices],
            "gauge": self._gauge.copy(),
        }

    def _note_wait(self, sent_at: float, wait: float) -> None:
        self._samples.append((sent_at, wait))
        at = int((sent_at - self._origin) / _SLICE_S)
        self._longest[at] = max(wait, self._longest.get(at, 0))


class TimedStation(Station):
    def prepare(self) -> None:
        self._recordings: dict[str, Recording] = {}  # the latest of each kind

    def state(self) -> State:
        runs = {kind: recording.state() for kind, recording in self._recordings.items()}
        return {"keys": self.keys, "runs": runs, "busy": self.stopwatch.locked()}

    def begin(self, kind: str, experiment: Callable[[Recording], None]) -> None:
        # Two at once would share the CPU, and each would chart the other's work.
        if not self.stopwatch.acquire(blocking=False):
            raise RefusedError(
                "another experiment is being timed, perhaps in another lesson; "
                "it ends within half a minute"
            )
        recording = self._recordings[kind] = Recording(self.server.port)

        def run() -> None:
            try:
                experiment(recording)
            except Exception as error:  # nobody else would hear of it
                recording.error = str(error) or type(error).__name__
            finally:
                self.stopwatch.release()
                recording.phase = "failed" if recording.error else "done"

        in_background(run)
