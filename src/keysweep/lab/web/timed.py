"""Lessons whose experiments run in the background while another client's latency is charted."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

from keysweep.client.parallel import in_background
from keysweep.client.throwaway import Throwaway
from keysweep.errors import RefusedError
from keysweep.lab.latency_probe import Latencies, probe_latency
from keysweep.lab.web.lesson import Lesson, State

IDLE_S = 0.3  # charted before and after the work
_SLICE_S = 0.05  # the chart has one step for each: the highest latency in it

Phase = Literal["loading", "running", "done", "stopped", "failed"]


class _StoppedError(Exception):
    pass


class Recording:
    """One run. It is written by the experiment's threads, and read at any time for the page."""

    def __init__(self, title: str, server: Throwaway, events: tuple[bytes, ...]) -> None:
        """`events` are those of the server's latency monitor that time this kind of work."""
        self.title = title
        self.results: State = {}
        self.stop = threading.Event()
        self._server, self._events = server, events
        self._phase: Phase = "loading"
        self._error: str | None = None
        self._started_at = math.inf
        self._longest: dict[int, float] = {}
        self._first_slice = self._last_slice = math.inf  # of the work
        self._keys_left: list[tuple[float, int]] = []

    @property
    def is_done(self) -> bool:
        return self._phase == "done"

    @property
    def is_over(self) -> bool:
        return self._phase not in ("loading", "running")

    def run(self, experiment: Callable[["Recording"], None]) -> None:
        try:
            experiment(self)
        except _StoppedError:
            self._phase = "stopped"
        except Exception as error:  # on a background thread, so only the page can show it
            self._error = str(error) or type(error).__name__
            self._phase = "failed"
        else:
            self._phase = "done"

    def pause(self, seconds: float) -> None:
        """Wait, or end the experiment as soon as Stop is pressed."""
        if self.stop.wait(seconds):
            raise _StoppedError

    def end_if_stopped(self) -> None:
        if self.stop.is_set():
            raise _StoppedError

    @contextmanager
    def measuring(self, get_ready: Callable[[], None] = lambda: None) -> Iterator[None]:
        """The block is the work. It begins IDLE_S after `get_ready` has returned."""
        with probe_latency(self._server.port, on_sample=self._record_latency) as latencies:
            get_ready()
            self._server.call("LATENCY", "RESET")
            self._started_at, self._phase = time.monotonic(), "running"
            self.pause(IDLE_S)
            start = time.monotonic()
            self._first_slice = self._slice_of(start)
            yield
            end = time.monotonic()
            self._last_slice = self._slice_of(end + _SLICE_S / 2)  # the queue takes time to clear
            self.pause(IDLE_S)
        # Whole slices, so that the numbers count exactly what the chart marks as the work.
        waits = Latencies([s for s in latencies.samples if self._is_work(self._slice_of(s[0]))])
        worst_at, worst = max(waits.samples, key=lambda sample: sample[1], default=(start, 0.0))
        # A row is an event's name, its last time, its last duration and its longest, in ms.
        events = self._server.call("LATENCY", "LATEST")
        self.results |= {
            "seconds": end - start,
            "p99": waits.percentile(99),
            "worst": worst,
            "worstAt": (self._slice_of(worst_at) + 0.5) * _SLICE_S,
            "longest": max((row[3] for row in events if row[0] in self._events), default=0) / 1000,
        }

    def record_keys_left(self, value: int) -> None:
        """A second curve on the same time axis."""
        self._keys_left.append((round(time.monotonic() - self._started_at, 3), value))

    def state(self) -> State:
        phase = self._phase  # first: once it says done, all the rest is there
        slices = sorted(self._longest.copy().items())
        return self.results | {
            "phase": phase,
            "error": self._error,
            "waits": _steps(slices),
            "workWaits": _steps([(at, wait) for at, wait in slices if self._is_work(at)]),
            "keysLeft": self._keys_left.copy(),
        }

    def _is_work(self, at: int) -> bool:
        return self._first_slice <= at <= self._last_slice

    def _slice_of(self, moment: float) -> int:
        return int((moment - self._started_at) / _SLICE_S)

    def _record_latency(self, sent_at: float, wait: float) -> None:
        if sent_at >= self._started_at:
            at = self._slice_of(sent_at)
            self._longest[at] = max(wait, self._longest.get(at, 0))


def _steps(slices: list[tuple[int, float]]) -> list[tuple[float, float]]:
    """A line that is level for the length of each slice."""
    return [
        (round(edge * _SLICE_S, 3), round(wait, 6)) for at, wait in slices for edge in (at, at + 1)
    ]


class _OneAtATime:
    """Shared by all lessons. Two runs at once would share the CPU, and chart each other's work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: Recording | None = None

    @property
    def running(self) -> Recording | None:
        latest = self._latest
        return latest if latest and not latest.is_over else None

    def admit(self, recording: Recording) -> None:
        with self._lock:
            if other := self.running:
                raise RefusedError(
                    f"another experiment, {other.title}, is running; wait for it, or press Stop"
                )
            self._latest = recording


_timed_runs = _OneAtATime()


class TimedLesson(Lesson):
    settings = ("latency-monitor-threshold 1",)  # the server notes all work of 1 ms or more
    title: ClassVar[str]
    latency_events: ClassVar[tuple[bytes, ...]] = (b"command", b"fast-command")

    def prepare(self) -> None:
        self._recordings: dict[str, Recording] = {}  # the latest for each row of the results
        self._earlier: dict[str, Recording] = {}  # the last one before it that was completed

    def state(self) -> State:
        running = _timed_runs.running  # first, so that "not busy" comes with the results
        return {
            "keys": self.keys,
            "busy": running and {"title": running.title, "stopping": running.stop.is_set()},
            "runs": {row: self._state_of(row) for row in self._recordings},
        }

    def begin(self, row: str, experiment: Callable[[Recording], None], **known: object) -> None:
        """`row` is the method, and after a colon any setting that gets a row of its own."""
        recording = Recording(self.title, self.server, self.latency_events)
        recording.results |= known
        _timed_runs.admit(recording)
        if (before := self._recordings.get(row)) and before.is_done:
            self._earlier[row] = before
        self._recordings[row] = recording
        in_background(lambda: recording.run(experiment))

    def stop(self) -> None:
        """Whichever lesson started the run, since it holds up this one too."""
        if running := _timed_runs.running:
            running.stop.set()

    def _state_of(self, row: str) -> State:
        latest = self._recordings[row].state()
        if latest["phase"] in ("stopped", "failed") and row in self._earlier:
            unfinished = {"phase": latest["phase"], "error": latest["error"]}
            return self._earlier[row].state() | {"unfinished": unfinished}
        return latest
