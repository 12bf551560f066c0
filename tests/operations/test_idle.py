"""`--idle-over` takes a key only if every server that could have served it left it idle."""

import json
import time

import pytest

import keysweep
from bench.servers import is_in_sync, until
from keysweep import Pace, Selection
from quirks import HANG_UP, Quirk, changes_keys
from rig import Midway, Server, cli, cli_json, one_line, preview_of
from scene import keep_reading, start_sentinels

IDLE = Selection("k:*", idle_over=2)
CLOCK_RANGE = 1 << 24


def put_idle(server, *keys):
    """Older than the server's uptime allows in real life, so that tests need not wait."""
    server.redis.set("{k}template", "x")
    payload = server.redis.dump("{k}template")
    pipeline = server.redis.pipeline(transaction=False).delete("{k}template")
    for key in keys:
        pipeline.restore(key, 0, payload, replace=True, idletime=5000)
    pipeline.execute()
    until(lambda: server.redis.info()["uptime_in_seconds"] >= 2)


def wait_until_idle(server, key):
    until(lambda: server.redis.object("idletime", key) > 2)


def refusal(url, *options):
    return one_line(
        "delete", "k:*", "-y", "--trust-idle-time", "--idle-over", "2s", "-u", url, *options, code=2
    )


def assert_all_commands_take(keys, *target):
    """Returns the keys that the delete has skipped, by reason."""
    arguments = ["k:*", "--idle-over", "2s", *target]
    assert set(cli("scan", *arguments).stdout.split()) == set(keys)
    assert json.loads(cli("audit", *arguments, "--json").stdout)["tree"]["keys"] == len(keys)
    dry_run = cli_json("delete", *arguments, "--dry-run")
    result = cli_json("delete", *arguments, "--trust-idle-time", "--yes")
    assert dry_run["would_change"] == result["changed"] == len(keys)
    assert {why: n for why, n in dry_run["skipped"].items() if why != "dry run"} == result[
        "skipped"
    ]
    return result["skipped"]


def only_reason(skipped, count=1):
    assert list(skipped.values()) == [count]
    return next(iter(skipped))


@pytest.mark.slow
def test_a_shared_integer_is_skipped_and_counted(server):
    server.put("k:cold")
    wait_until_idle(server, "k:cold")
    server.redis.set("k:hits", 4321)
    is_shared = server.redis.object("refcount", "k:hits") > 1
    if not is_shared:
        wait_until_idle(server, "k:hits")
        assert assert_all_commands_take(["k:cold", "k:hits"], "-u", server.url) == {}
        return
    assert "integer" in only_reason(assert_all_commands_take(["k:cold"], "-u", server.url))
    assert server.keys() == {b"k:hits"}
    assert not keysweep.delete(
        server.url, Selection("k:*", idle_over=2, ttl_over=1), trust_idle_time=True
    ).skipped


def test_a_key_set_to_a_shared_integer_just_before_the_change_stays(server, stack):
    server.put("k:1", "k:2")
    wait_until_idle(server, "k:1")

    def meddle(command, forward):
        if changes_keys(command):
            server.call("SET", "k:1", 4321)
        return forward(command)

    assert (
        keysweep.delete(
            stack.enter_context(Quirk(server, meddle)).url, IDLE, trust_idle_time=True
        ).changed
        == 1
    )
    assert server.keys() == {b"k:1"}


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
@pytest.mark.slow
def test_keys_read_on_replicas_that_were_attached_later_stay(start, stack, policy):
    server = start(f"maxmemory-policy {policy}")
    put_idle(server, "k:cold", "k:near", "k:far")
    near = server.replica(stack, f"maxmemory-policy {policy}")
    far = stack.enter_context(Server(server.program, f"replicaof 127.0.0.1 {near.port}"))
    until(lambda: is_in_sync(near, far))
    keep_reading(stack, near, "GETBIT", "k:near", 0)
    keep_reading(stack, far, "STRLEN", "k:far")
    assert assert_all_commands_take(["k:cold"], "-u", server.url) == {}
    assert server.keys() == {b"k:near", b"k:far"}


def test_a_replica_that_serves_many_reads_of_other_keys_is_no_obstacle(server, stack):
    replica = server.replica(stack)
    put_idle(server, "k:cold", "other")
    for _ in range(200):
        replica.redis.get("other")
    result = keysweep.expire(server.url, IDLE, trust_idle_time=True, ttl=1000)
    assert (result.status, result.changed) == ("complete", 1)


@pytest.mark.slow
def test_a_key_read_on_a_cluster_replica_stays(start_cluster, stack):
    cluster = start_cluster(replicas=True)
    keys = [f"k:{n}" for n in range(20)]
    cluster.put(*keys)
    replica = cluster.replicas[cluster.primaries.index(cluster.owner_of("k:0"))]
    keep_reading(stack, replica, "GETBIT", "k:0", 0, readonly=True)
    written_at = time.monotonic()
    until(lambda: time.monotonic() > written_at + 3.5)
    assert assert_all_commands_take(keys[1:], "-u", cluster.url) == {}
    assert cluster.keys() == {b"k:0"}
    replica.kill()
    until(lambda: b"slave,fail " in cluster.owner_of("k:0").call("CLUSTER", "NODES"))
    assert "CLUSTER FORGET" in refusal(cluster.url)


def test_the_replicas_that_sentinels_know_are_asked(server, stack, monkeypatch):
    replica = server.replica(stack)
    sentinels, _ = start_sentinels(stack, server, "secret")
    monkeypatch.setenv("KEYSWEEP_SENTINEL_AUTH", "secret")
    url = f"redis://127.0.0.1:{sentinels[0].port}"
    put_idle(server, "k:cold", "k:hot")
    until(lambda: replica.redis.exists("k:hot"))
    keep_reading(stack, replica, "GETBIT", "k:hot", 0)
    assert assert_all_commands_take(["k:cold"], "-u", url, "--sentinel", "main") == {}
    replica.redis.config_set("masterauth", "wrong")
    replica.redis.config_set("masteruser", "nobody")
    server.call("CLIENT", "KILL", "TYPE", "replica")
    assert "SENTINEL RESET" in refusal(url, "--sentinel", "main")
    assert "lost a replica" in refusal(server.url)
    assert server.keys() == {b"k:hot"}


def test_a_replica_that_cannot_be_asked_is_refused(server, start, stack):
    put_idle(server, "k:1")
    stranger = start()
    hidden = server.replica(stack, f"replica-announce-port {stranger.port}")
    assert "--map-address" in refusal(server.url)
    mapping = ("--map-address", f"{stranger.address}={hidden.address}")
    assert cli("scan", "--idle-over", "2s", "-u", server.url, *mapping).stdout == "k:1\n"
    server.replica(stack, f"replica-announce-port {stranger.port}")
    assert "no address of its own" in refusal(server.url, *mapping)
    assert server.keys() == {b"k:1"}


def test_a_replica_under_lfu_is_refused(server, stack):
    put_idle(server, "k:1")
    replica = server.replica(stack, "maxmemory-policy allkeys-lfu")
    complaint = refusal(server.url)
    assert replica.address in complaint
    assert "allkeys-lfu" in complaint


@pytest.mark.slow
def test_a_replica_that_has_lost_its_reads_in_a_restart_is_refused(server, stack):
    put_idle(server, "k:1")
    replica = server.replica(stack)
    until(lambda: server.redis.info()["uptime_in_seconds"] >= 5)
    replica.call("GETBIT", "k:1", 0)
    replica.kill()
    replica.start()
    until(lambda: is_in_sync(server, replica))
    with pytest.raises(keysweep.RefusedError, match="loaded its data"):
        keysweep.delete(server.url, Selection("k:*", idle_over=5), trust_idle_time=True)


def test_a_replica_that_is_attached_in_mid_run_is_asked(server, start, stack):
    keys = [f"k:{n}" for n in range(300)]
    put_idle(server, *keys)
    replica, left = start(), set()

    def attach():
        replica.call("REPLICAOF", "127.0.0.1", server.port)
        until(lambda: is_in_sync(server, replica))
        keep_reading(stack, replica, "TOUCH", *keys)
        left.update(server.keys())

    result = keysweep.delete(
        server.url, IDLE, trust_idle_time=True, pace=Pace(rate=50), hooks=Midway(5, attach).hooks
    )
    assert result.status == "complete"
    assert len(server.keys()) > len(left) - 30 > 0


@pytest.mark.slow
def test_no_key_passes_unchecked_while_a_replica_is_lost(server, stack):
    keys = [f"k:{n}" for n in range(300)]
    put_idle(server, *keys)
    replica, asked = server.replica(stack), set()

    def fail_after_a_while(command, forward):
        if len(asked) >= 50:
            return HANG_UP
        if command[:2] == [b"OBJECT", b"IDLETIME"]:
            asked.add(command[2])
        return forward(command)

    proxy = stack.enter_context(Quirk(replica, fail_after_a_while))
    mapping = f"{replica.address}=127.0.0.1:{proxy.port}"
    until(lambda: replica.redis.object("idletime", "k:0") > 2)
    options = ["--map-address", mapping, "--max-stall", "1s", "--rate", 200, "--yes"]
    result = cli_json(
        "delete",
        "k:*",
        "--trust-idle-time",
        "--idle-over",
        "2s",
        "-u",
        server.url,
        *options,
        code=3,
    )
    assert "cannot be asked" in result["reason"]
    assert {key.encode() for key in keys} - server.keys() <= asked


@pytest.mark.slow
def test_a_promotion_is_noticed_after_the_old_replication_id_is_dropped(server, stack):
    replica = server.replica(stack, "repl-backlog-ttl 1")
    put_idle(server, "k:1")
    until(lambda: replica.redis.exists("k:1"))
    replica.call("REPLICAOF", "NO", "ONE")
    until(lambda: not replica.info("replication")["master_replid2"].strip("0"))
    until(lambda: replica.redis.info()["uptime_in_seconds"] >= 2)
    assert "promoted" in refusal(replica.url)
    replica.replica(stack)
    until(lambda: int(replica.redis.client_list("replica")[0]["age"]) > 2)
    assert keysweep.delete(replica.url, IDLE, trust_idle_time=True).changed == 1


def test_a_restart_from_a_snapshot_is_not_taken_for_a_promotion(server, stack):
    replica = server.replica(stack)
    server.put("k:1")
    server.call("SAVE")
    replica.kill()
    server.kill()
    server.start()
    until(lambda: server.call("OBJECT", "IDLETIME", "k:1") > 2)
    assert keysweep.delete(server.url, IDLE, trust_idle_time=True).changed == 1


def track(stack, server):
    ask = stack.enter_context(server.talking())
    assert ask("CLIENT", "TRACKING", "ON", "REDIRECT", ask("CLIENT", "ID")) == b"OK"


@pytest.mark.parametrize("is_on_replica", [False, True])
def test_client_side_caching_is_refused(server, stack, is_on_replica):
    put_idle(server, "k:1")
    track(stack, server.replica(stack) if is_on_replica else server)
    assert "client-side caching" in refusal(server.url)


def test_client_side_caching_that_starts_in_mid_run_stops_it(server, stack):
    put_idle(server, *(f"k:{n}" for n in range(300)))
    hooks = Midway(5, lambda: track(stack, server)).hooks
    result = keysweep.delete(
        server.url, IDLE, trust_idle_time=True, pace=Pace(rate=50), hooks=hooks
    )
    assert result.status == "failed"
    assert "client-side caching" in result.reason
    assert server.keys()


def test_counters_left_by_lfu_are_not_read_as_idle_times(start):
    server = start("maxmemory-policy allkeys-lfu")
    server.put("k:hot")
    server.redis.config_set("maxmemory-policy", "allkeys-lru")
    put_idle(server, "k:cold")
    assert "LFU" in only_reason(assert_all_commands_take(["k:cold"], "-u", server.url))
    assert server.keys() == {b"k:hot"}


def test_an_access_in_the_future_is_not_read_as_an_old_one(server, stack):
    def set_back_by_ten_minutes(command, forward):
        return (
            CLOCK_RANGE - 600 if command == [b"OBJECT", b"IDLETIME", b"k:1"] else forward(command)
        )

    put_idle(server, "k:1")
    url = stack.enter_context(Quirk(server, set_back_by_ten_minutes)).url
    assert "unknown" in only_reason(assert_all_commands_take([], "-u", url))


def test_a_string_that_a_script_has_just_written_stays(server, stack):
    server.redis.hset("k:hash", "f", "v")
    server.redis.set("k:long", "x" * 500)
    server.redis.eval("redis.call('HGET', 'none', string.rep('x', 64))", 0)
    server.put("clock")
    wait_until_idle(server, "clock")
    server.redis.eval("redis.call('SET', 'k:new', string.rep('x', 64))", 0)
    if server.version >= (7, 2):
        keep_reading(stack, server, "GET", "k:new")  # or it would grow idle during the test
    skipped = assert_all_commands_take(["k:hash", "k:long"], "-u", server.url)
    assert server.keys("k:*") == {b"k:new"}
    assert "script" in only_reason(skipped) if server.version < (7, 2) else not skipped


def test_its_own_scripts_cast_no_doubt_on_short_strings(server, tmp_path):
    server.put("k:1", "a:1", "a:2", "a:3", "a:4")
    server.redis.sadd("index", "a:4")
    keysweep.expire(server.url, "a:1", ttl=1000)
    keysweep.expire(server.url, "a:2", ttl=1000, backup=tmp_path / "ttls")
    keysweep.restore(server.url, tmp_path / "ttls")
    server.redis.set("a:big", "x" * 300_000)
    keysweep.delete(server.url, Selection("a:3", "a:big"), backup=tmp_path / "values")
    assert keysweep.restore(server.url, tmp_path / "values").changed == 2
    keysweep.delete(server.url, Selection(index="index"))
    server.redis.hset("fields", mapping={"x": 1, "y": 1})
    keysweep.delete_members(server.url, "fields", "x", backup=tmp_path / "members")
    keysweep.restore(server.url, tmp_path / "members")
    keysweep.delete_members(server.url, "fields", Selection(all=True), dangling="{}")
    keysweep.delete(server.url, Selection("a:1", value_lacks="y"))
    keysweep.delete(server.url, Selection("a:*", no_ttl=True))
    wait_until_idle(server, "k:1")
    assert assert_all_commands_take(["k:1"], "-u", server.url) == {}


@pytest.mark.slow
def test_a_key_read_all_through_a_long_snapshot_stays(start, stack):
    server = start("rdb-key-save-delay 1500000")
    put_idle(server, "k:hot", "k:cold")
    server.call("BGSAVE")
    keep_reading(stack, server, "GET", "k:hot")
    assert list(keysweep.scan(server.url, IDLE)) == [b"k:cold"]


def test_a_long_aof_rewrite_needs_a_longer_period(start):
    server = start("rdb-key-save-delay 2200000")
    put_idle(server, "k:1")
    server.call("BGREWRITEAOF")
    until(lambda: server.redis.info()["aof_last_rewrite_time_sec"] > 0)
    assert "Use a period of more than" in refusal(server.url)


def test_a_server_that_does_not_show_how_it_keeps_idle_times_is_refused(server, stack):
    def hide(command, forward):
        reply = forward(command)
        return reply.replace(b"lru_clock", b"other") if command[0] == b"INFO" else reply

    put_idle(server, "k:1")
    assert "lru_clock" in refusal(stack.enter_context(Quirk(server, hide)).url)


def test_the_smallest_acl_works_and_what_it_lacks_is_named(server, stack):
    needed = ["+object|idletime", "+object|refcount", "+info", "+time", "+client|list"]
    rest = "~k:* +scan +unlink +eval +pttl +type +memory|usage +script|exists"
    server.put("k:1")
    replica = server.replica(stack)
    url = server.user(" ".join([rest, *needed]))
    wait_until_idle(server, "k:1")
    for rule in set(needed) - {"+info"}:
        replica.user(" ".join([rest, *(each for each in needed if each != rule)]))
        assert rule in refusal(url)
    replica.user(" ".join([rest, *needed]))
    assert assert_all_commands_take(["k:1"], "-u", url) == {}


def test_the_preview_counts_what_the_replicas_say(server, stack):
    replica = server.replica(stack)
    put_idle(server, "k:cold", "k:hot")
    keep_reading(stack, replica, "GETBIT", "k:hot", 0)
    until(lambda: int(replica.redis.client_list("master")[0]["age"]) > 2)
    preview = until(lambda: (found := preview_of(server.url, IDLE)).exact and found)
    assert (preview.matches, preview.changes) == (1, 1)


@pytest.mark.slow
def test_a_key_that_is_read_on_a_replica_while_the_run_is_throttled_stays(server, stack):
    replica = server.replica(stack)
    put_idle(server, "k:read", "k:idle")
    until(lambda: is_in_sync(server, replica))
    keysweep.scan(server.url, IDLE).count()  # waits until the sync is long enough ago
    throttled_until, readings = [], []

    def throttle(command, forward):
        reply = forward(command)
        if command[:2] == [b"OBJECT", b"REFCOUNT"] and command[2][:2] == b"k:":
            time.sleep(0.15)  # so that INFO is due before the delete
            throttled_until[:] = throttled_until or [time.monotonic() + 2.5]
        is_throttled = throttled_until and (
            time.monotonic() < throttled_until[0] or len(readings) < 6
        )
        if command == [b"INFO", b"memory"] and is_throttled:
            readings.append(reply)
            if len(readings) == 5:
                keep_reading(stack, replica, "GET", "k:read")
            return reply.replace(b"lazyfree_pending_objects:0", b"lazyfree_pending_objects:9999")
        return reply

    url = stack.enter_context(Quirk(server, throttle)).url
    keysweep.delete(url, IDLE, trust_idle_time=True, pace=Pace(max_latency=1))
    assert (len(readings) > 5, server.keys()) == (True, {b"k:read"})
