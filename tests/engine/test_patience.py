"""A call in a web request ends when its caller said, and leaves nothing behind."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import redis.asyncio

import keysweep
import keysweep.aio
from keysweep import FailedError, Hooks, Pace

pytestmark = [pytest.mark.slow, pytest.mark.timeout(200)]


@pytest.fixture(autouse=True)
def no_other_limit(monkeypatch):
    """So a call that ignores its caller's limit runs into pytest's, and no test needs a clock."""
    for name in ("dial.CONNECT_TIMEOUT_S", "borrowed.CONNECT_TIMEOUT_S", "link.REPLY_TIMEOUT_S"):
        monkeypatch.setattr(f"keysweep.client.{name}", 600)


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)


def at_first_key(event):
    """A selection that does something once the scan is under way."""
    once = [event]
    return keysweep.Selection("page:*", where=lambda key: [once and once.pop()(), True][1])


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("fault", [freeze, lambda server: server.kill()])
@pytest.mark.parametrize(("timeout", "pace"), [(2, None), (600, Pace(max_stall=2))])
def test_a_server_that_goes_away_is_waited_for_as_told(server, state_dir, fault, timeout, pace):
    server.fill(page=10)
    client = server.client(socket_timeout=timeout)
    result = keysweep.delete(client, at_first_key(lambda: fault(server)), pace=pace)
    assert result.status == "incomplete"
    assert server.address in result.reason
    assert (files(state_dir), result.resumable, result.run) == ([], False, None)


def test_max_stall_wins_over_the_timeout_and_neither_limits_work(server):
    server.fill(page=100)

    def pause():
        freeze(server)
        threading.Timer(2.5, server.process.send_signal, [signal.SIGCONT]).start()

    client = server.client(socket_timeout=2)
    assert keysweep.delete(client, at_first_key(pause), pace=Pace(max_stall=300))
    server.fill(page=100)
    assert keysweep.delete(client, "page:*", pace=Pace(rate=40)).raise_for_status().changed == 100


def test_limits_hold_from_the_first_call_with_a_client(server):
    client = server.client(socket_timeout=None)
    client.ping()
    freeze(server)
    for _ in range(2):  # the first has closed the client's connection
        assert "max_time" in keysweep.delete(client, "a:*", pace=Pace(max_time=0.3)).reason
    with pytest.raises(FailedError, match="does not answer"):
        keysweep.delete(client, "a:*", pace=Pace(max_stall=0.5))


@pytest.mark.parametrize("library", [redis, redis.asyncio])
def test_limits_hold_through_a_wrapped_client(server, library):
    class Traced(library.Redis):
        def execute_command(self, *words, **options):
            return super().execute_command(*words, **options)

    freeze(server)
    client = Traced.from_url(server.url, socket_timeout=None)
    result = asyncio.run(keysweep.aio.delete(client, "a:*", pace=Pace(max_time=0.3)))
    assert "max_time" in result.reason


def test_max_time_gives_an_asyncio_caller_a_result(server):
    async def call():
        async with redis.asyncio.Redis.from_url(server.url, socket_timeout=None) as client:
            await client.ping()
            freeze(server)
            return await keysweep.aio.delete(client, "a:*", pace=Pace(max_time=0.3))

    assert "max_time" in asyncio.run(call()).reason


def test_a_frozen_replica_gives_a_note(server, stack):
    freeze(server.replica(stack))
    server.fill(page=10)
    result = keysweep.delete(server.url, "page:*", pace=Pace(max_time=100))
    assert (result.status, result.changed) == ("complete", 10)
    assert "has not confirmed" in result.notes[0]
    assert server.calls()["wait"] == 1


def test_a_checkpoint_is_left_only_on_request_and_goes_after_30_days(server, state_dir):
    server.fill(page=1000)
    pace, cancel = Pace(rate=20, max_time=1.3), threading.Event()
    assert not keysweep.delete(server.url, "page:*", pace=pace)
    assert keysweep.delete(
        server.url, at_first_key(cancel.set), hooks=Hooks(cancel=cancel)
    ).cancelled
    assert files(state_dir) == []

    def stop_early(pattern):
        before = set(state_dir.glob("*.json"))
        assert keysweep.delete(server.url, pattern, resume=True, pace=Pace(max_keys=1)).resumable
        (new,) = set(state_dir.glob("*.json")) - before
        return new

    old, recent = stop_early("page:2*"), stop_early("page:3*")
    for path, days in ((old, 31), (recent, 29)):
        os.utime(path, (time.time() - days * 86_400,) * 2)
    stop_early("page:4*")
    assert (old.exists(), recent.exists()) == (False, True)


PLACES = {
    "atexit": "import atexit, threading\natexit.register(call)",
    "time-machine": "import time_machine\nwith time_machine.travel(0, tick=False): call()",
    "freezegun": "import freezegun\nwith freezegun.freeze_time('2020-01-01'): call()",
    "gevent": """if True:
        from gevent import monkey
        monkey.patch_all()
        import gevent, signal
        gevent.joinall([gevent.spawn(call) for _ in range(5)], raise_error=True)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])""",
}


@pytest.mark.parametrize("place", PLACES)
def test_a_first_call_works_in_odd_places(server, place):
    server.fill(page=4000, few=5)
    script = f"""if True:
        import keysweep
        def call():
            for pattern in ("few:*", "page:*"):
                keysweep.delete({server.url!r}, pattern).raise_for_status()
            assert not list(keysweep.scan({server.url!r}, "few:*"))\n"""
    command = [sys.executable, "-c", script + PLACES[place]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stderr, server.keys()) == ("", set())
