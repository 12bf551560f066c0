"""Pausing, continuing, stopping and changing the pace, from Python."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, RefusedError, Steering


class Steered:
    """A call on another thread."""

    def __init__(self, stack, call, *arguments, **options):
        self.steering, self.progress = Steering(), None
        hooks = Hooks(steering=self.steering, on_progress=lambda p: setattr(self, "progress", p))
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(self.steering.stop)
        self.result = pool.submit(call, *arguments, hooks=hooks, **options).result

    def until(self, condition):
        until(lambda: self.progress and condition(self.progress), 60)

    def pause(self):
        self.steering.pause()
        self.until(lambda p: all(n.complete or n.holdup == "paused on request" for n in p.nodes))


@pytest.mark.parametrize("topology", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
def test_a_pause_outlasts_max_stall_and_a_dropped_connection(program, request, stack, topology):
    servers = request.getfixturevalue(topology)
    servers.fill(k=3000)
    run = Steered(stack, keysweep.delete, servers.url, "k:*", pace=Pace(rate=200, max_stall=1))
    run.until(lambda progress: progress.changed)
    run.pause()
    left = len(servers.keys())
    for node in getattr(servers, "nodes", [servers]):
        for client in node.redis.client_list():
            if client["name"] == "keysweep":
                node.call("CLIENT", "KILL", "ID", client["id"])
    time.sleep(1.2)
    assert len(servers.keys()) == left == 3000 - run.progress.changed
    run.steering.set(rate=None)
    run.steering.resume()
    result = run.result()
    assert (result.status, result.changed, servers.keys()) == ("complete", 3000, set())
    assert [(each.action, each.pace) for each in result.steering] == [
        ("pause", {}),
        ("set", {"rate": None}),
        ("continue", {}),
    ]


def test_a_pause_stops_the_clock_of_a_throttle(server, stack):
    server.fill(k=5000)  # a few changes would not wait
    server.call("CONFIG", "SET", "rdb-key-save-delay", 10_000_000)
    server.call("BGSAVE")
    run = Steered(stack, keysweep.delete, server.url, "k:*", pace=Pace(max_stall=4))
    run.until(lambda progress: progress.nodes and "fork" in (progress.nodes[0].holdup or ""))
    run.pause()
    time.sleep(4.1)
    server.call("CONFIG", "SET", "rdb-key-save-delay", 0)
    server.call("FLUSHALL")  # it ends the fork
    run.steering.resume()
    assert run.result().status == "complete"


@pytest.mark.slow
def test_a_paused_run_watches_no_key_and_leaves_no_half_restored_one(server, stack, tmp_path):
    fields = {f"field:{n}": "x" * 50 for n in range(30_000)}
    server.redis.hset("big", mapping=fields)
    slowly, backup = Pace(max_load=1), tmp_path / "undo"

    def hurry(run):
        run.steering.set(max_load=100)
        run.steering.resume()
        assert run.result().changed == 1

    deleting = Steered(stack, keysweep.delete, server.url, "big", backup=backup, pace=slowly)
    until(lambda: server.calls().get("hscan"), 60)
    deleting.pause()
    assert server.info("clients").get("watching_clients", "0") == "0"
    hurry(deleting)
    restoring = Steered(stack, keysweep.restore, server.url, backup, pace=slowly)
    until(server.keys, 60)
    restoring.pause()
    assert server.keys() == set()
    hurry(restoring)
    assert server.redis.hlen("big") == len(fields)


def test_new_limits_count_what_has_been_done(server, stack):
    server.fill(k=3000)
    run = Steered(stack, keysweep.delete, server.url, "k:*", pace=Pace(rate=100))
    run.until(lambda progress: progress.changed)
    run.steering.set(rate=None, max_keys=2000)
    assert (run.result().changed, len(server.keys())) == (2000, 1000)
    run = Steered(stack, keysweep.delete, server.url, "k:*", pace=Pace(rate=10))
    run.steering.set(max_time=0.001)
    assert "`max_time` was reached" in run.result().reason


def test_a_stop_ends_a_paused_scan(server, stack):
    server.fill(k=3000)

    def count(hooks):
        return keysweep.scan(server.url, pace=Pace(rate=100), hooks=hooks).count()

    run = Steered(stack, count)
    run.until(lambda progress: progress.matched)
    run.pause()
    run.steering.stop()
    assert (run.result().status, run.result().reason[:24]) == (
        "incomplete",
        "the run was told to stop",
    )


@pytest.mark.parametrize("limits", [{}, {"rate": 0}, {"scan_on": "replica"}, {"max_load": None}])
def test_a_bad_pace_is_refused_and_changes_nothing(limits):
    steering = Steering()
    with pytest.raises(RefusedError):
        steering.set(**limits)
    assert not steering.orders.history
