"""One thread serves all shards, so nothing that one of them waits for may hold up another."""

import os
import signal
import threading

import pytest

import keysweep
from bench.servers import until
from keysweep import Pace
from keysweep.client.link import pack, pack_unordered
from keysweep.client.parallel import THREADS, ParallelQuery, Pool
from keysweep.engine import loop
from keysweep.engine.control import Control, StoppedError, StopReason
from keysweep.keys.slots import slot_of, slots_of
from rig import Midway


def start(shared, coroutine):
    ending = shared.add(coroutine)
    shared.run(here_until=0)
    return ending


def test_blocking_work_of_one_shard_holds_up_no_other():
    released, shared = threading.Event(), loop.Loop(2)

    async def blocked():
        assert await loop.in_thread(lambda: released.wait(60))

    async def releasing():
        await loop.give_way()
        released.set()

    for ending in [start(shared, blocked()), start(shared, releasing())]:
        assert ending.result(60) is None


@pytest.mark.parametrize("shards", [1, 2])
def test_an_error_on_another_thread_reaches_its_worker(shards):
    async def dividing():
        await loop.in_thread(lambda: 1 / 0)

    assert isinstance(start(loop.Loop(shards), dividing()).exception(60), ZeroDivisionError)


def test_a_hundred_resting_workers_need_one_thread_and_leave_nothing():
    files, threads = set(os.listdir("/dev/fd")), set(threading.enumerate())
    control, shared = Control(), loop.Loop(100)
    endings = [start(shared, loop.rest(control, float("inf"))) for _ in range(100)]
    (thread,) = set(threading.enumerate()) - threads
    control.stop(StopReason.STOPPED)
    assert all(isinstance(each.exception(60), StoppedError) for each in endings)
    thread.join(60)
    assert len(os.listdir("/dev/fd")) <= len(files)


def test_a_pool_has_a_bounded_number_of_threads():
    pool, released, running = Pool(), threading.Event(), []
    calls = [pool.start(lambda: running.append(1) or released.wait(60)) for _ in range(THREADS * 3)]
    until(lambda: len(running) >= THREADS)
    assert sum(call.running() for call in calls) == THREADS
    released.set()
    assert all(call.result(60) for call in calls)


def test_more_silent_servers_than_threads_keep_no_other_from_being_asked(stack):
    released = threading.Event()
    stack.callback(released.set)
    query = ParallelQuery(lambda number: released.wait(60) if 0 < number <= THREADS else "here")
    items = list(range(THREADS + 2))
    query.answers(items)
    answers = query.answers(items)
    assert [at for at, answer in enumerate(answers) if answer == "here"] == [0, THREADS + 1]


def test_a_primary_that_freezes_during_the_run_holds_up_no_other(cluster):
    cluster.fill(session=6000)
    frozen, *others = cluster.primaries

    def freeze():
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: not any(node.call("DBSIZE") for node in others), 8)
        finally:
            frozen.process.send_signal(signal.SIGCONT)

    hooks = Midway(300, freeze).hooks
    result = keysweep.delete(cluster.url, "session:*", pace=Pace(rate=4000), hooks=hooks)
    assert result.status == "complete"
    assert not cluster.keys()


@pytest.mark.parametrize("keys", [[b""], [b"a", b"\r\n$1", b"", b"b", b"{a}b" * 300, b"{}"]])
def test_the_quick_ways_agree_with_the_plain_ones(keys):
    assert pack_unordered(b"UNLINK", keys) == pack([(b"UNLINK", *sorted(keys, key=len))])
    assert slots_of(keys) == list(map(slot_of, keys))
    assert slots_of(keys[:4]) == list(map(slot_of, keys[:4]))
