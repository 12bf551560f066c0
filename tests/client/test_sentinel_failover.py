"""A library call that starts during a Sentinel failover waits for the new primary."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

import pytest
import redis
import redis.asyncio

import keysweep
import keysweep.aio
from bench.servers import until
from keysweep import Pace, Sentinel, Target
from rig import one_line
from scene import SentinelServer


class Traced(redis.Redis):
    def execute_command(self, *words, **options):
        return super().execute_command(*words, **options)


@pytest.fixture
def replica(server, stack):
    server.put("kept", *(f"k:{n}" for n in range(5)))
    return server.replica(stack)


@pytest.fixture
def sentinel(server, stack):
    """It has no quorum, so it fails over only when told to."""
    monitor = f"sentinel monitor main 127.0.0.1 {server.port} 2"
    return stack.enter_context(SentinelServer(server.program, monitor))


def target_of(sentinel):
    return Target.from_url(sentinel.url, sentinel=Sentinel("main"))


@pytest.mark.slow
def test_calls_wait_for_the_new_primary(server, replica, sentinel):
    addresses, patience = [("127.0.0.1", sentinel.port)], {"socket_timeout": 90, "protocol": 2}
    manager = redis.Sentinel(addresses, sentinel_kwargs=patience)
    new, used = (manager.master_for("main", **patience) for _ in range(2))
    traced = manager.master_for("main", Traced, **patience)
    targets = [target_of(sentinel), new, used, traced]
    used.ping()
    is_connected, is_killed = threading.Event(), threading.Event()

    async def awaited():
        manager = redis.asyncio.Sentinel(addresses, sentinel_kwargs=patience)
        async with manager.master_for("main", **patience) as client, manager.sentinels[0]:
            await client.ping()
            is_connected.set()
            is_killed.wait(60)
            return await keysweep.aio.delete(client, "k:4")

    def fails_over():
        with suppress(redis.ResponseError):  # it may not have heard from the replica lately
            return manager.sentinels[0].execute_command("SENTINEL", "FAILOVER", "main")

    until(lambda: any(b"ok" in each for each in sentinel.call("SENTINEL", "REPLICAS", "main")))
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(asyncio.run, awaited())]
        assert is_connected.wait(60)
        server.kill()
        is_killed.set()
        calls += [pool.submit(keysweep.delete, each, f"k:{n}") for n, each in enumerate(targets)]
        wait(calls, 1.5)
        until(fails_over)
        assert [call.exception() or call.result().changed for call in calls] == [1] * 5
    assert replica.redis.keys() == [b"kept"]


@pytest.mark.slow
def test_the_wait_ends_when_no_primary_comes(server, sentinel):
    server.kill()
    manager = redis.Sentinel([("127.0.0.1", sentinel.port)], socket_timeout=0.5, protocol=2)
    for client in manager.master_for("main"), manager.master_for("main", Traced):
        with pytest.raises(keysweep.FailedError):
            keysweep.delete(client, "k:*")
    with pytest.raises(keysweep.FailedError, match=str(server.port)):
        keysweep.delete(target_of(sentinel), "k:*", pace=Pace(max_stall=0.5))
    assert "`max_time`" in keysweep.delete(target_of(sentinel), "k:*", pace=Pace(max_time=1)).reason
    assert "cannot use" in one_line("scan", "-u", sentinel.url, "--sentinel", "main", code=1)


@pytest.mark.slow
def test_a_primary_that_only_the_sentinels_reach_is_not_waited_for(server, start, sentinel):
    (gone := start()).kill()
    target = replace(target_of(sentinel), address_map={server.address: gone.address})
    with pytest.raises(keysweep.FailedError, match=str(gone.port)):
        keysweep.delete(target, "k:*", pace=Pace(max_stall=3600, max_time=60))
