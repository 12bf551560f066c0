import os
import re
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, Selection
from keysweep.lab.workload import fill
from quirks import Quirk
from rig import cli, cli_json, one_line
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

    result = keysweep.delete(target, pattern, hooks=Hooks(on_progress=watch, record=True))
    return result, "".join(reasons)


@pytest.mark.slow
def test_a_frozen_replica_is_never_dropped(start, stack):
    server = start("client-output-buffer-limit replica 4mb 0 0")
    fill(server, "session:" + "x" * 200, 100_000)  # 20 MB of UNLINKs
    server.fill(user=USERS)
    replica = server.replica(stack)
    Application(stack, [server])
    replica.process.send_signal(signal.SIGSTOP)
    stalled = keysweep.delete(server.url, PATTERN, pace=Pace(max_stall=1))
    assert stalled.status == "incomplete"
    assert "`max_stall`" in stalled.reason
    result, reason = sweep_until_paused(
        server.url, lambda: replica.process.send_signal(signal.SIGCONT)
    )
    assert "a replica is" in reason
    assert result.status == "complete"
    until(lambda: not replica.keys("session:x*"))
    assert len(replica.keys("user:*")) == USERS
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
@pytest.mark.slow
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


class Client:
    """Reads only when told to. A Unix socket, unlike TCP, holds little for it meanwhile."""

    def __init__(self, stack, server, *commands):
        self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.connect(str(server.folder / "socket"))
        self.id = self.ask("CLIENT ID").strip(b":\r\n").decode()
        for command in commands:
            assert not self.ask(command).startswith(b"-")

    def ask(self, command):
        self._socket.sendall(command.encode() + b"\r\n")
        return self._socket.recv(1 << 16)

    def keep_reading(self):
        def read():
            with suppress(OSError):
                while self._socket.recv(1 << 16):
                    pass

        threading.Thread(target=read, daemon=True).start()

    def is_connected(self, server):
        return bool(server.call("CLIENT", "LIST", "ID", self.id))


FAST = Pace(max_latency=0.1, max_load=100)
LONG = "session:" + "x" * 100
SMALL_BUFFERS = [f"client-output-buffer-limit {kind} 1mb 0 0" for kind in ("normal", "pubsub")]


def tracking_client(stack, server, way):
    """The client that is sent the invalidations."""
    if way == "RESP3":
        return Client(stack, server, "HELLO 3", "CLIENT TRACKING ON BCAST")
    first = "HELLO 3" if way == "redirected to RESP3" else "SUBSCRIBE __redis__:invalidate"
    listener = Client(stack, server, first)
    if way != "keys that it has read":
        Client(stack, server, f"CLIENT TRACKING ON BCAST REDIRECT {listener.id}")
        return listener
    reader = stack.enter_context(server.talking())
    reader("CLIENT", "TRACKING", "ON", "REDIRECT", listener.id)
    for first in range(0, 30_000, 1000):
        reader("EXISTS", *(f"{LONG}{n}" for n in range(first, first + 1000)))
    return listener


@pytest.mark.parametrize(
    "way", ["RESP3", "redirected", "redirected to RESP3", "keys that it has read"]
)
def test_a_slow_client_that_tracks_keys_is_never_dropped(start, stack, way):
    server = start("unixsocket socket", *SMALL_BUFFERS)
    fill(server, LONG, 30_000)  # over 3 MB of invalidations
    client = tracking_client(stack, server, way)
    result, reason = sweep_until_paused(server.url, client.keep_reading)
    assert client.is_connected(server)
    assert "tracks keys" in reason
    assert (result.status, result.changed) == ("complete", 30_000)


@pytest.mark.parametrize("limit", ["maxmemory-clients 2mb", "maxmemory-clients 2%"])
def test_a_slow_client_that_tracks_keys_is_never_evicted(start, stack, limit):
    server = start("unixsocket socket", "maxmemory 100mb")
    if server.version < (7,):
        pytest.skip("this server evicts no clients")
    fill(server, LONG, 30_000)
    server.call("CONFIG", "SET", *limit.split())
    client = tracking_client(stack, server, "RESP3")
    result, _ = sweep_until_paused(server.url, client.keep_reading)
    assert (result.status, client.is_connected(server)) == ("complete", True)


def test_among_many_clients_a_slow_one_is_protected_without_listing_them(start, stack):
    server = start("unixsocket socket", "client-output-buffer-limit pubsub 2mb 0 0")
    server.fill(session=100_000)  # 7 MB of invalidations
    listener = Client(stack, server, "SUBSCRIBE __redis__:invalidate")
    reader = stack.enter_context(server.talking())
    reader("CLIENT", "TRACKING", "ON", "REDIRECT", listener.id)
    for first in range(0, 100_000, 1000):
        reader("EXISTS", *(f"session:{n}" for n in range(first, first + 1000)))
    for _ in range(300):
        Client(stack, server)
    sent = set()

    def record(command, forward):
        sent.add(tuple(command[:2]))
        return forward(command)

    url = stack.enter_context(Quirk(server, record)).url
    result = keysweep.delete(url, PATTERN, pace=replace(FAST, max_latency=0.01, max_stall=3))
    assert listener.is_connected(server)
    assert (result.status, "tracks keys" in result.reason) == ("incomplete", True)
    assert (b"CLIENT", b"LIST") not in sent


def test_a_big_reply_to_a_client_that_tracks_nothing_pauses_nothing(start, stack):
    server = start("unixsocket socket")
    server.fill(session=5000)
    server.redis.rpush("big", *[bytes(1000)] * 5000)
    tracking_client(stack, server, "RESP3").keep_reading()
    Client(stack, server, "LRANGE big 0 -1")
    until(lambda: server.info("clients").number("client_recent_max_output_buffer") > 4 << 20)
    assert keysweep.delete(server.url, PATTERN, pace=Pace(max_stall=3)).status == "complete"


def expiring_keys(server, count=5000):
    script = "for i = 1, ARGV[1] do redis.call('SET', 'session:' .. i, 'x', 'EX', 3600) end"
    server.call("EVAL", script, 0, count)


def with_climbing_memory(stack, server):
    """A URL through which the first SCAN of a pass takes memory to about 90% of maxmemory."""
    expiring_keys(server)
    server.redis.config_set("maxmemory", 20 << 20)
    grown = []

    def grow(command, forward):
        if command[0] == b"SCAN" and command[1] != b"0" and not grown:
            used = server.info("memory").number("used_memory")
            grown.extend(f"ballast:{n}" for n in range(((18 << 20) - used) >> 16))
            script = "for _, key in ipairs(KEYS) do redis.call('SETRANGE', key, 65000, 'x') end"
            server.call("EVAL", script, len(grown), *grown)  # quickly, or it counts as a stall
            time.sleep(0.15)  # the next reading is due by then
        return forward(command)

    return stack.enter_context(Quirk(server, grow)).url, lambda: server.call("DEL", *grown)


@pytest.mark.parametrize(
    "command", [["scan", "--count"], ["audit"], ["check"], ["delete", PATTERN, "--dry-run"]]
)
def test_a_read_only_scan_pauses_while_memory_climbs(server, stack, tmp_path, command):
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nmax_size = "1MB"\n')
    options = ["--policy", policy] if command == ["check"] else []
    url, _ = with_climbing_memory(stack, server)
    done = cli(*command, *options, "-u", url, "--max-stall", "2s", code=3)
    assert "--scan-on replica" in " ".join((done.stdout + done.stderr).split())


def test_a_paused_scan_goes_on_when_memory_falls(server, stack):
    url, free = with_climbing_memory(stack, server)

    def watch(progress):
        if any("maxmemory" in (node.holdup or "") for node in progress.nodes):
            free()

    result = keysweep.scan(url, PATTERN, pace=FAST, hooks=Hooks(on_progress=watch)).count()
    assert (result.status, result.matched, server.keys("ballast:*")) == ("complete", 5000, set())
    assert "scan a replica" in "".join(result.notes)


def test_a_delete_goes_on_while_memory_climbs(server, stack):
    url, _ = with_climbing_memory(stack, server)
    result = keysweep.delete(url, PATTERN, pace=replace(FAST, max_stall=2))
    assert (result.changed, server.keys(PATTERN)) == (5000, set())


def test_a_cache_that_is_always_full_is_scanned_and_audited(start, stack):
    server = start("maxmemory 8mb", "maxmemory-policy allkeys-lru")
    while not server.info("stats").number("evicted_keys"):
        for _ in range(1000):
            server.redis.set(os.urandom(8).hex(), bytes(1000), ex=3600)
    Application(stack, [server])
    pace = Pace(max_stall=0.01, rate=5000)
    assert keysweep.scan(server.url, pace=pace).count().status == "complete"
    assert keysweep.audit(server.url, Selection(all=True), pace=pace).status == "complete"


@pytest.mark.promise(3)
def test_values_that_take_more_memory_than_expected_evict_nothing(start, tmp_path):
    """With no compact encoding, a member that is dumped as two bytes takes 30 to 50."""
    server = start("set-max-intset-entries 0", "maxmemory-policy allkeys-lru")
    pipeline = server.redis.pipeline(transaction=False)
    for number in range(1500):
        pipeline.sadd(f"board:{number}", *range(-100, 100))
    pipeline.execute()
    keysweep.delete(server.url, "board:*", backup=tmp_path / "undo", pace=FAST)
    server.fill(user=USERS)
    server.redis.config_set("maxmemory", server.info("memory").number("used_memory") + (4 << 20))
    result = keysweep.restore(server.url, tmp_path / "undo", pace=FAST)
    assert server.info("stats").number("evicted_keys") == 0
    assert (result.status, "maxmemory" in result.reason) == ("incomplete", True)
    assert result.changed > 100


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
    assert (result.status, server.keys()) == ("complete", set())


ON_REPLICA = Pace(scan_on="replica", rate=8000, max_stall=60)


def test_scan_on_replica_leaves_the_primary_only_the_unlinks(server, stack):
    assert "no replica" in one_line("scan", "-u", server.url, "--scan-on", "replica", code=2)
    server.replica(stack)
    set_the_scene(stack, server, [])
    server.redis.config_resetstat()
    cli_json("delete", PATTERN, "-u", server.url, "--yes", "--scan-on", "replica")
    assert not server.calls().keys() & {"scan", "type", "memory"}
    assert_swept(server)


@pytest.mark.parametrize(
    "settings", [["replica-read-only no"], ["replica-ignore-maxmemory no", "maxmemory 1gb"]]
)
def test_a_replica_that_can_lose_keys_by_itself_is_not_scanned(server, stack, settings):
    server.replica(stack, *settings)
    command = ["delete", "k:*", "-y", "-u", server.url, "--scan-on", "replica"]
    assert settings[0] in one_line(*command, code=2)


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
