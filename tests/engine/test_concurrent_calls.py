"""Calls in one process take turns on a server."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import keysweep
from bench.servers import until
from keysweep.client import turns
from keysweep.client.turns import Call, Turns
from quirks import Quirk


def never():
    return False


@pytest.fixture
def near(monkeypatch):
    """However loaded this machine is, the server is nearby and no call is idle or hung."""
    for name in ("NEAR_S", "_LONGEST_TURN_S", "_IDLE_S"):
        monkeypatch.setattr(turns, name, 600)


def join(round_trip_s=0.0001):
    joined = Turns.on("server", Call())
    joined.shortest_round_trip_s(round_trip_s)
    return joined


@pytest.fixture(autouse=True)
def no_other_calls():
    turns._servers.forget()


def test_forty_calls_with_one_pattern_all_succeed(server):
    server.fill(page=500, user=500)
    client = server.client()
    with ThreadPoolExecutor(40) as pool:
        results = list(pool.map(lambda _: keysweep.delete(client, "page:*"), range(40)))
    assert {result.status for result in results} == {"complete"}
    assert sum(result.changed for result in results) == 500
    assert len(server.keys()) == len(server.keys("user:*")) == 500


def test_the_server_has_the_work_of_one_call_at_a_time(server, near):
    server.fill(**{f"tenant{n}": 10 for n in range(40)})
    at_work, most = [], [0]

    def answer(command, forward):
        if command[0] not in (b"SCAN", b"UNLINK", b"DBSIZE"):
            return forward(command)
        at_work.append(command)
        most.append(len(at_work))
        reply = forward(command)
        at_work.pop()
        return reply

    with Quirk(server, answer) as proxy, ThreadPoolExecutor(40) as pool:
        proxy.socket.listen(100)
        bystander = Turns.on(("127.0.0.1", proxy.port), Call())  # so that none begins alone
        urls = [proxy.url, proxy.url.replace("127.0.0.1", "localhost")] * 20
        delete = partial(keysweep.delete, pace=keysweep.Pace(max_latency=10))  # the mock is slow
        results = list(pool.map(delete, urls, [f"tenant{n}:*" for n in range(40)]))
        bystander.leave()
    assert {(result.status, result.changed) for result in results} == {("complete", 10)}
    assert max(most) == 1


class Clock:
    """Each look at `give_up` moves it on."""

    now = 1000.0

    def monotonic(self):
        return self.now

    def tick(self):
        self.now += 0.001


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(turns, "time", clock := Clock())
    monkeypatch.setattr(turns, "_POLL_S", 0)
    return clock


@pytest.mark.parametrize("round_trip_s", [0.0001, 0.03])
@pytest.mark.parametrize(("shares", "load"), [([0.25] * 40, 0.25), ([0.3, 0.1], 0.15)])
def test_together_they_keep_to_their_share(clock, round_trip_s, shares, load):
    calls, began_at = [join(round_trip_s) for _ in shares], clock.now
    for turn in range(400):
        call, share = calls[turn % len(calls)], shares[turn % len(calls)]
        assert call.take(clock.tick, 0.003, share)
        call.end(0.003)
    assert 400 * 0.003 / (clock.now - began_at) == pytest.approx(load, rel=0.08)


def test_a_call_alone_never_waits_nor_does_one_beside_an_idle_call(clock):
    idle, busy = join(), join()
    clock.now += 2
    for _ in range(10):
        assert busy.take(pytest.fail, 1.0, 0.01)
        busy.end(1.0)
    assert (busy.calls, idle.calls) == (1, 2)


def test_a_connection_that_hangs_holds_up_the_others_only_briefly(clock):
    hung, other, began_at = join(), join(), clock.now
    assert hung.take(never, 0.001)
    assert other.take(clock.tick, 0.001)
    assert clock.now - began_at == pytest.approx(0.1, abs=0.002)
    hung.end(0.001)
    assert other.is_held


def test_calls_do_not_wait_for_a_frozen_server_one_after_another(clock):
    calls, began_at = [join() for _ in range(30)], clock.now
    assert all(call.take(clock.tick, 0.001) for call in calls)
    assert clock.now - began_at < 0.3
    calls[0].end(0.001)
    began_at = clock.now
    assert calls[1].take(clock.tick, 0.001)
    assert clock.now - began_at == pytest.approx(0.1, abs=0.002)


def test_a_call_that_waits_for_its_turn_can_be_cancelled(server, near):
    server.fill(page=10)
    holder, cancel = Turns.on(("127.0.0.1", server.port), Call()), threading.Event()
    other = Turns.on(("127.0.0.1", server.port), Call())
    holder.shortest_round_trip_s(0.0001)
    assert holder.take(never, 0.001)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            keysweep.delete, server.url, "page:*", hooks=keysweep.Hooks(cancel=cancel)
        )
        until(lambda: holder._server.waiting)
        cancel.set()
        assert call.result().cancelled
    assert len(server.keys()) == 10
    holder.end(0.001)
    assert other.take(never, 0.001)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_turn(near):
    holder, _other = join(), join()
    assert holder.take(never, 0.001)
    if not (pid := os.fork()):
        os._exit(0 if join().take(lambda: True, 0.001) else 1)
    assert os.waitpid(pid, 0)[1] == 0
