import os
import re
import signal
import threading
import time
from dataclasses import replace

import pytest

import keysweep
from bench.topologies import until
from keysweep import Hooks, Pace
from keysweep.lab.workload import fill
from quirks import Quirk
from rig import cli_json, one_line
from scene import (
    PATTERN,
    SESSIONS,
    USERS,
    Application,
    assert_swept,
    sessions_left,
    set_the_scene,
    sweep_through,
)


def sweep_until_paused(target, release, pattern=PATTERN):
    """Calls `release` at the first pause, and returns the result with that pause's reason."""
    reasons = []

    def watch(progress):
        holdup = progress.nodes[0].holdup if progress.nodes else None
        if holdup and holdup.startswith("paused") and not reasons:
            reasons.append(holdup)
            release()

    result = keysweep.delete(target, pattern, hooks=Hooks(on_progress=watch))
    return result, "".join(reasons)


def test_a_frozen_replica_is_never_dropped(start, stack):
    server = start("client-output-buffer-limit replica 4mb 0 0")
    fill(server, "session:" + "x" * 200, 100_000)  # 20 MB of UNLINKs
    server.fill(user=USERS)
    replica = server.replica(stack)
    Application(stack, [server])
    replica.process.send_signal(signal.SIGSTOP)
    stalled = keysweep.delete(server.url, PATTERN, pace=Pace(max_stall=1))
    assert stalled.status == "incomplete"
    assert "--max-stall" in stalled.reason
    result, reason = sweep_until_paused(
        server.url, lambda: replica.process.send_signal(signal.SIGCONT)
    )
    assert "a replica is" in reason
    assert result.status == "complete"
    until(lambda: not replica.names("session:x*"))
    assert len(replica.names("user:*")) == USERS
    stats = server.info("stats")
    assert (stats["sync_full"], stats["sync_partial_ok"]) == ("1", "0")


def test_a_replica_that_has_not_confirmed_is_mentioned(server, stack):
    replica = server.replica(stack)
    server.fill(session=10)
    replica.process.send_signal(signal.SIGSTOP)
    assert "has not confirmed" in "".join(keysweep.delete(server.url, PATTERN).notes)


def test_a_running_fork(start):
    server = start("rdb-key-save-delay 100000")
    server.fill(session=SESSIONS, user=USERS)
    server.call("BGSAVE")
    assert keysweep.scan(server.url, PATTERN).count().matched == SESSIONS

    def end_the_fork():
        assert sessions_left(server) == SESSIONS
        child = int(re.findall(r"started by pid (\d+)", (server.folder / "log").read_text())[-1])
        os.kill(child, signal.SIGUSR1)  # the one signal that the server does not take for a failure

    result, reason = sweep_until_paused(server.url, end_the_fork)
    assert "fork" in reason
    assert_swept(server, result)


@pytest.mark.parametrize("rules", ["+@all", "+@all -config -client"])
def test_a_slow_keyspace_event_subscriber_is_never_dropped(start, rules):
    server = start("notify-keyspace-events KEA")
    fill(server, "session:" + "x" * 200, 100_000)  # 70 MB of events
    subscriber = server.connect()
    subscriber.ask((b"PSUBSCRIBE", b"__key*"))
    heard = threading.Thread(target=subscriber.receive, args=(200_000, lambda: False))
    result, reason = sweep_until_paused(server.user(f"~* {rules}"), heard.start)
    assert "subscriber" in reason
    assert result.changed == 100_000
    heard.join()
    subscriber.close()


@pytest.mark.parametrize(
    ("field", "reason"),
    [(b"lazyfree_pending_objects:", "waiting to be freed"), (None, "stopped reporting")],
)
def test_what_info_says_in_mid_run(server, stack, field, reason):
    """No real server can be made to free slowly, or to lose INFO, at a chosen moment."""
    server.fill(session=500)
    state = ["well"]

    def tamper(command, forward):
        if command[0] == b"UNLINK" and state == ["well"]:
            state[:] = ["ill"]
            time.sleep(0.15)  # the next reading is due by then
        if command[0] == b"INFO" and state == ["ill"]:
            return (
                forward(command).replace(field, field + b"9000") if field else Exception("ERR no")
            )
        return forward(command)

    result, paused = sweep_until_paused(stack.enter_context(Quirk(server, tamper)).url, state.clear)
    assert reason in paused
    assert (result.status, server.names()) == ("complete", set())


ON_REPLICA = Pace(scan_on="replica", rate=8000, max_stall=60)


def test_scan_on_replica_leaves_the_primary_only_the_unlinks(server, stack):
    assert "no replica" in one_line("scan", "-u", server.url, "--scan-on", "replica", code=2)
    server.replica(stack)
    set_the_scene(stack, server, [])
    server.redis.config_resetstat()
    cli_json("delete", PATTERN, "-u", server.url, "--yes", "--scan-on", "replica")
    assert not server.calls().keys() & {"scan", "type", "memory"}
    assert_swept(server)


def test_scan_on_replica_in_a_cluster(start_cluster):
    cluster = start_cluster(replicas=True)
    cluster.fill(session=SESSIONS, user=USERS)
    cli_json("delete", PATTERN, "-u", cluster.url, "--yes", "--scan-on", "replica")
    assert not any("scan" in primary.calls() for primary in cluster.primaries)
    assert_swept(cluster)


def test_a_lagging_replica_is_waited_for(server, stack):
    replica = server.replica(stack)
    replica.call("CLIENT", "PAUSE", 60_000, "WRITE")  # it stops applying its primary's stream
    server.fill(session=SESSIONS, user=USERS)

    def release(progress):
        if any("caught up" in (node.holdup or "") for node in progress.nodes):
            replica.call("CLIENT", "UNPAUSE")

    result = keysweep.delete(server.url, PATTERN, pace=ON_REPLICA, hooks=Hooks(on_progress=release))
    assert_swept(server, result)


@pytest.mark.parametrize("returns", [True, False])
def test_a_replica_that_falls_out_of_sync_never_gives_exit_0_with_keys_left(server, stack, returns):
    replica = server.replica(stack)
    set_the_scene(stack, server, [server])

    def desert():
        pipeline = replica.redis.pipeline(transaction=False).replicaof("NO", "ONE").flushall()
        pipeline.execute()
        if returns:
            replica.call("REPLICAOF", "127.0.0.1", server.port)

    pace = ON_REPLICA if returns else replace(ON_REPLICA, max_stall=0.5)
    result = sweep_through(server.url, desert, pace=pace, after=1000)
    if returns:
        assert_swept(server, result)
    else:
        assert (result.status, sessions_left(server) > 0) == ("incomplete", True)
