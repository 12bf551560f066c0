"""A run that is stopped while the caller's `where` is at work."""

import threading
import time

import pytest

import keysweep
from keysweep import Hooks, Pace, Selection


class Slow:
    """Selects every key, and cancels the run during one of its calls."""

    def __init__(self, cancels_at, seconds=0.005):
        self.cancel, self.begun, self.ended = threading.Event(), 0, 0
        self._cancels_at, self._seconds = cancels_at, seconds

    def __call__(self, key):
        self.begun += 1
        if self.begun == self._cancels_at:
            self.cancel.set()
        if self.cancel.is_set():
            time.sleep(self._seconds)
        self.ended += 1
        return True


@pytest.mark.slow
def test_max_time_leaves_true_counts_and_nothing_running(server):
    server.fill(a=20_000)
    calls = []

    def where(key):
        calls.append(key)
        time.sleep(0.005 if len(calls) > 3000 else 0)
        return True

    pace = Pace(max_time=0.5, max_latency=0.01)
    result = keysweep.delete(server.url, Selection("a:*", where=where), pace=pace)
    at_return = len(calls)
    time.sleep(0.2)
    assert (result.status, result.unknown) == ("incomplete", 0)
    assert (result.changed, len(calls)) == (20_000 - server.call("DBSIZE"), at_return)


@pytest.mark.parametrize("seconds", [0.005, pytest.param(1.5, marks=pytest.mark.slow)])
def test_the_call_under_way_is_the_last_and_is_waited_for(server, seconds):
    server.fill(a=5000)
    where = Slow(2000, seconds)
    selection = Selection("a:*", where=where)
    result = keysweep.delete(server.url, selection, resume=True, hooks=Hooks(cancel=where.cancel))
    assert (where.begun, where.ended) == (2000, 2000)
    assert (result.changed, result.unknown) == (5000 - server.call("DBSIZE"), 0)
    where.cancel.clear()
    assert keysweep.delete(server.url, selection, resume=True).status == "complete"
    assert server.keys() == set()


def test_a_stop_ends_it_in_the_preview_too(server):
    server.fill(a=20_000)
    where = Slow(10, 0)
    selection = Selection("a:*", where=where)
    hooks = Hooks(cancel=where.cancel, on_preview=lambda preview: None)
    result = keysweep.delete(server.url, selection, hooks=hooks)
    assert (result.status, result.changed, where.begun) == ("incomplete", 0, 10)
