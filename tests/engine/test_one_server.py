import signal
import threading
from contextlib import suppress

import pytest
import redis

import keysweep
from bench.servers import until
from keysweep import Login, Pace, Sentinel, Target
from keysweep.lab.workload import fill
from quirks import HANG_UP, Quirk
from rig import cli_json, one_line
from scene import (
    PATTERN,
    SESSIONS,
    USERS,
    assert_swept,
    sessions_left,
    set_the_scene,
    start_sentinels,
    sweep_through,
)


def kill_connections(server):
    server.call("CLIENT", "KILL", "TYPE", "normal")


def test_killed_connections_continue_the_scan_in_the_same_database(server, stack):
    server.fill(session=100, user=100)
    server.call("SWAPDB", 0, 3)
    set_the_scene(stack, server, [])
    server.call("SWAPDB", 0, 3)
    result = sweep_through(server.url + "/3", lambda: kill_connections(server))
    assert (result.matched, result.nodes[0].walks) == (SESSIONS, 1)
    assert sessions_left(server) == 100
    server.call("SWAPDB", 0, 3)
    assert_swept(server, result)


@pytest.mark.parametrize("is_applied", [True, False])
def test_a_lost_reply_is_counted_once(server, stack, is_applied):
    server.fill(session=2000)
    lost = []

    def lose_one(command, forward):
        if command[0] == b"UNLINK" and not lost:
            lost.extend(command[1:])
            if is_applied:
                forward(command)
            return HANG_UP
        return forward(command)

    url = stack.enter_context(Quirk(server, lose_one)).url
    result = keysweep.delete(url, PATTERN, pace=Pace(max_latency=0.01))  # the proxy is slow
    assert (result.status, result.matched, server.keys()) == ("complete", 2000, set())
    assert result.unknown == len(lost) * is_applied


def restart_from_its_snapshot(server):
    server.kill()
    server.start()


@pytest.mark.promise(2)
def test_a_restart_brings_keys_back_and_they_go_again(server, stack):
    set_the_scene(stack, server, [server])
    server.call("SAVE")
    result = sweep_through(server.url, lambda: restart_from_its_snapshot(server))
    assert_swept(server, result)
    assert result.nodes[0].walks == 2


@pytest.mark.slow
def test_a_server_that_is_still_loading_is_waited_for(start, stack):
    server = start("key-load-delay 1", "rdbcompression no")
    set_the_scene(stack, server, [])
    fill(server, "padding:", 30_000)  # it answers clients after each 2 MB that it has loaded
    server.call("SAVE")
    restart = threading.Thread(target=restart_from_its_snapshot, args=[server])
    assert_swept(server, sweep_through(server.url, restart.start))
    restart.join()


def test_a_listing_through_a_restart_has_each_key_once(server):
    server.fill(session=150_000)
    server.call("SAVE")
    pages = keysweep.scan(server.url).pages()
    names = []
    while len(names) < 80_000:
        names += next(pages)
    restart_from_its_snapshot(server)
    names += [name for page in pages for name in page]
    assert sorted(names) == sorted(server.keys())


def test_a_swapped_database_is_scanned_again(server, stack):
    server.fill(session=SESSIONS, user=USERS)
    server.call("SWAPDB", 0, 1)
    server.fill(session=SESSIONS, user=USERS)
    assert_swept(server, sweep_through(server.url, lambda: server.call("SWAPDB", 0, 1)))


def test_without_info_a_new_connection_starts_over(server, stack):
    set_the_scene(stack, server, [server])
    result = sweep_through(server.user("~* +scan +unlink"), lambda: kill_connections(server))
    assert_swept(server, result)
    assert result.nodes[0].walks == 2


def test_a_server_that_stays_away_is_exit_3(server, stack):
    set_the_scene(stack, server, [server])
    result = sweep_through(server.url, server.kill, pace=Pace(rate=8000, max_stall=0.5))
    assert result.status == "incomplete"
    assert server.address in result.reason


def test_a_frozen_server_does_not_outlast_max_time(server, stack):
    server.fill(session=SESSIONS)
    freeze = lambda: server.process.send_signal(signal.SIGSTOP)  # noqa: E731
    result = sweep_through(server.url, freeze, pace=Pace(rate=1000, max_time=4), after=1)
    assert "`max_time`" in result.reason


def test_a_primary_that_becomes_a_writable_replica_is_left_alone(start, stack):
    server, other = start("replica-read-only no"), start()
    server.fill(session=SESSIONS, user=USERS)
    other.fill(session=SESSIONS, user=USERS)
    demote = lambda: server.call("REPLICAOF", "127.0.0.1", other.port)  # noqa: E731
    result = sweep_through(server.url, demote, pace=Pace(rate=8000, max_stall=0.5))
    assert result.status == "incomplete"
    assert f"replica of {other.address}" in result.reason


@pytest.fixture
def watched(server, stack):
    replica = server.replica(stack)
    set_the_scene(stack, server, [server, replica])
    sentinels, clients = start_sentinels(stack, server, "watch")
    addresses = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in sentinels)
    return replica, sentinels, clients, f"redis://{addresses}"


def test_sentinel_failover_after_a_crash(server, watched):
    replica, sentinels, _, url = watched
    sentinels[0].kill()
    target = Target.from_url(url, sentinel=Sentinel("main", Login(password="watch")))
    assert_swept(replica, sweep_through(target, server.kill))


def test_sentinel_failover_while_the_old_primary_still_takes_writes(server, watched):
    replica, sentinels, clients, _ = watched
    # The application's client knows one sentinel, and another leads the failover.
    manager = redis.Sentinel(
        [("127.0.0.1", sentinels[0].port)], sentinel_kwargs={"password": "watch"}
    )

    def is_promoted():
        with suppress(keysweep.FailedError):  # Sentinel drops every client as it promotes
            return replica.info("replication")["role"] == "master"

    def fail_over():
        clients[1].sentinel_failover("main")
        until(is_promoted)

    result = sweep_through(manager.master_for("main"), fail_over, after=SESSIONS // 10)
    assert_swept(replica, result)


def test_sentinel_on_the_command_line(server, watched, monkeypatch):
    _, sentinels, _, url = watched
    assert "KEYSWEEP_SENTINEL_AUTH" in one_line("scan", "-u", url, "--sentinel", "main", code=1)
    monkeypatch.setenv("KEYSWEEP_SENTINEL_AUTH", "watch")
    assert "it monitors: main" in one_line("scan", "-u", url, "--sentinel", "mian", code=2)
    assert "--sentinel" in one_line("scan", "-p", sentinels[0].port, "-a", "watch", code=2)
    cli_json("delete", PATTERN, "-y", "-u", url, "--sentinel", "main")
    assert_swept(server)


def test_a_server_that_refuses_every_change_ends_the_run(server):
    server.fill(session=100, user=100_000)
    server.redis.config_set("min-replicas-to-write", 1)
    result = keysweep.delete(server.url, PATTERN, pace=Pace(max_stall=0.5))
    assert (result.status, "NOREPLICAS" in result.reason) == ("incomplete", True)


def test_a_stop_while_connecting_to_a_frozen_server(server):
    server.process.send_signal(signal.SIGSTOP)
    assert "`max_time`" in keysweep.delete(server.url, PATTERN, pace=Pace(max_time=0.2)).reason
    assert "`max_time`" in keysweep.scan(server.url, pace=Pace(max_time=0.2)).count().reason


@pytest.mark.parametrize("saves", [False, True])
def test_states_that_pass_are_waited_out_in_scripts_and_probes_too(server, tmp_path, saves):
    server.fill(session=300)
    server.redis.config_set("min-replicas-to-write", 1)
    selection, backup = keysweep.Selection(PATTERN, no_ttl=True), tmp_path / "undo"
    result = keysweep.delete(
        server.url, selection, backup=backup if saves else None, pace=Pace(max_stall=0.3)
    )
    if server.version < (7,):  # it does not hold scripts to that setting
        assert (result.status, server.keys()) == ("complete", set())
    else:
        assert (result.status, "NOREPLICAS" in result.reason) == ("incomplete", True)
