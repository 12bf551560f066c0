"""Values that are too big to dump are saved and restored in pieces."""

import random
import threading
import time

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

import keysweep
from bench.servers import until
from keysweep import Pace, Selection
from keysweep.actions import restoring_pieces, saving_pieces
from keysweep.actions.restoring_pieces import temporary_key
from keysweep.keys.slots import slot_of
from keysweep.pace.batch_size import MAX_SIZE
from keysweep.storage.backup_format import BIG_MARK, FRAME_HEAD_BYTES, BigValue
from keysweep.storage.backup_reader import BackupFile
from quirks import HANG_UP, Quirk
from rig import cli_json, preview_of
from scene import keep_reading

COUNT = 4000
TYPES = ("string", "list", "set", "zset", "hash")
SCORES = ["-0", "5e-324", "0.30000000000000004", "1.7976931348623157e308", "inf", "-inf"]
FAR_MS = 4_000_000_000_123


@pytest.fixture
def undo(tmp_path):
    return tmp_path / "undo.ksb"


def put_big(client, key, kind):
    names = [b"\0\xff%d" % n + random.randbytes(30) for n in range(COUNT)] + [b""]
    if kind == "string":
        client.set(key, random.randbytes(700_001) + b"\0")
    elif kind == "list":
        client.rpush(key, *names, *names[:3])
    elif kind == "set":
        client.sadd(key, *names)
    elif kind == "zset":
        client.zadd(key, {name: random.random() for name in names})
        client.zadd(key, dict(zip(names, SCORES, strict=False)))
    else:
        client.hset(key, mapping={name: name[::-1] for name in names})


def value_of(client, key):
    reads = {
        b"none": lambda key: None,
        b"string": client.get,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"set": client.smembers,
        b"zset": lambda key: client.zrange(key, 0, -1, withscores=True, score_cast_func=bytes),
        b"hash": client.hgetall,
    }
    return reads[client.type(key)](key)


def contents(server):
    return {key: (value_of(server.redis, key), at) for key, at in server.expiry_times().items()}


def runs(command, call):
    return command[0] == b"EVAL" and call in command[1]


def meddling(stack, server, is_due, event, times=1):
    """The URL of a proxy that lets something happen just before a command."""
    left = [None] * times

    def answer(command, forward):
        if left and is_due(command):
            left.pop()
            if event() is HANG_UP:
                return HANG_UP
        return forward(command)

    return stack.enter_context(Quirk(server, answer)).url


def is_later_read(command):
    return runs(command, b"'LRANGE'") and command[6] != b"0"


def is_unlink(command):
    return runs(command, b"acl_check_cmd")


def is_write(command):
    return runs(command, b"unpack(ARGV")


def is_publish(command):
    return runs(command, b"local found")


def has_field_ttls(server):
    return server.call("COMMAND", "INFO", "HPEXPIREAT") != [None]


def test_every_type_comes_back_exactly(server, undo):
    for kind in TYPES:
        put_big(server.redis, f"k:{kind}", kind)
    server.fill(k=50)
    server.redis.pexpireat("k:list", FAR_MS)
    before = contents(server)
    server.redis.config_resetstat()
    assert preview_of(server.url, "k:*", backup=undo).changes == 55
    assert keysweep.delete(server.url, "k:*", backup=undo, dry_run=True).would_change == 55
    assert cli_json("delete", "k:*", "--backup", undo, "-u", server.url, "-y")["changed"] == 55
    assert (server.keys(), server.calls()["dump"]) == (set(), 2)  # the probes
    assert keysweep.restore(server.url, undo, dry_run=True).would_change == 55
    assert cli_json("restore", undo, "-u", server.url, "-y")["changed"] == 55
    assert contents(server) == before


def test_field_ttls_come_back_or_the_key_fails(server, stack, undo):
    if not has_field_ttls(server):
        pytest.skip("the server has no field TTLs")
    put_big(server.redis, "k", "hash")
    server.redis.hset("k", mapping={"far": 1, "brief": 2})
    before = server.redis.hgetall("k")
    server.call("HPEXPIREAT", "k", FAR_MS, "FIELDS", 1, "far")
    brief_ms = int(time.time() * 1000) + 1000
    server.call("HPEXPIREAT", "k", brief_ms, "FIELDS", 1, "brief")
    assert keysweep.delete(server.url, "k", backup=undo).changed == 1

    def older(command, forward):
        return forward([word.replace(b"'HPEXPIREAT'", b"'NOSUCH'") for word in command])

    result = keysweep.restore(stack.enter_context(Quirk(server, older)).url, undo)
    assert (result.failed, server.keys()) == ({restoring_pieces.NO_FIELD_TTLS: 1}, set())
    until(lambda: time.time() * 1000 > brief_ms)
    assert keysweep.restore(server.url, undo).changed == 1
    del before[b"brief"]
    assert server.redis.hgetall("k") == before
    assert server.call("HPEXPIRETIME", "k", "FIELDS", 2, "far", "") == [FAR_MS, -1]


@pytest.mark.parametrize("when", [is_later_read, is_unlink])
@pytest.mark.parametrize(
    "change", [("LSET", "k", 0, "new"), ("PEXPIREAT", "k", FAR_MS), ("SET", "k", "small")]
)
def test_a_key_that_changes_is_saved_again(server, stack, undo, when, change):
    put_big(server.redis, "k", "list")
    last = []
    url = meddling(
        stack, server, when, lambda: (server.call(*change), last.append(contents(server)))
    )
    result = keysweep.delete(url, "k", backup=undo)
    assert (result.status, result.matched, result.changed) == ("complete", 1, 1)
    assert keysweep.restore(server.url, undo).notes[1:] == ()
    assert [contents(server)] == last


@pytest.mark.parametrize("change", [("DEL", "k"), ("PEXPIRE", "k", 1), ("SWAPDB", 0, 1)])
def test_a_key_that_goes_after_it_was_saved_is_not_brought_back(server, stack, undo, change):
    put_big(server.redis, "k", "set")
    url = meddling(stack, server, is_unlink, lambda: (server.call(*change), time.sleep(0.005)))
    assert keysweep.delete(url, "k", backup=undo).changed == 0
    assert keysweep.restore(server.url, undo).matched == 0


def test_a_key_that_keeps_changing_stays(server, stack, undo):
    put_big(server.redis, "k", "list")
    url = meddling(stack, server, is_unlink, lambda: server.call("LSET", "k", 0, "new"), times=9)
    result = keysweep.delete(url, "k", backup=undo)
    assert (result.status, result.failed) == ("incomplete", {saving_pieces.KEPT_CHANGING: 1})
    assert server.redis.llen("k") == COUNT + 4
    assert keysweep.restore(server.url, undo).matched == 0


def test_a_filter_is_checked_again_at_the_delete(server, stack, undo):
    put_big(server.redis, "k", "string")
    server.redis.pexpire("k", 101_000)
    url = meddling(
        stack, server, is_unlink, lambda: until(lambda: server.redis.pttl("k") < 100_000)
    )
    assert keysweep.delete(url, Selection("k", ttl_over=100), backup=undo).changed == 0
    assert (server.keys(), keysweep.restore(server.url, undo).matched) == ({b"k"}, 0)


def test_the_value_is_on_disk_before_its_key_goes(server, stack, undo):
    put_big(server.redis, "k", "hash")
    seen = []

    def look():
        with BackupFile.open(undo) as file:
            frames = [frame for at, frame in file.frames() if at < file.header.durable_bytes]
        seen.extend(record.payload[:1] for frame in frames for record in frame)

    keysweep.delete(meddling(stack, server, is_unlink, look), "k", backup=undo)
    assert seen == [BIG_MARK]


def test_a_connection_lost_among_the_pieces(server, stack, undo):
    put_big(server.redis, "k", "zset")
    before = contents(server)
    url = meddling(stack, server, is_later_read, lambda: HANG_UP)
    result = keysweep.delete(url, "k", backup=undo)
    assert (result.status, result.matched, result.changed) == ("complete", 1, 1)
    assert keysweep.restore(meddling(stack, server, is_publish, lambda: HANG_UP), undo).changed == 1
    assert contents(server) == before


def test_a_stop_among_the_pieces_leaves_the_key_and_resumes(server, stack, undo):
    put_big(server.redis, "k", "list")
    before, cancel = contents(server), threading.Event()
    url = meddling(stack, server, is_later_read, lambda: (cancel.set(), time.sleep(0.2)))
    assert keysweep.delete(url, "k", backup=undo, hooks=keysweep.Hooks(cancel=cancel)).cancelled
    assert contents(server) == before
    assert keysweep.delete(url, "k", backup=undo, resume=True).changed == 1
    assert keysweep.restore(server.url, undo).changed == 1
    assert contents(server) == before


@pytest.mark.parametrize("rule", ["-multi", "-exec", "-discard", "-watch", "-lrange", "-rpush"])
def test_a_user_who_lacks_a_command_gets_the_small_keys_only(server, undo, rule):
    put_big(server.redis, "k:big", "list")
    server.put("k:small")
    url = server.user(f"~k:* +@all {rule}")
    dry = keysweep.delete(url, "k:*", backup=undo, dry_run=True)
    result = keysweep.delete(url, "k:*", backup=undo)
    ((why, count),) = result.failed.items()
    assert (count, dry.failed, server.keys()) == (1, result.failed, {b"k:big"})
    assert why.startswith("too big to back up; `max_latency`")
    assert why.endswith(rule.replace("-", "+"))


def test_nothing_is_deleted_if_multi_is_denied_midway(server, stack, undo):
    if server.version < (7,):
        pytest.skip("a script cannot ask the ACL")
    put_big(server.redis, "k", "list")
    server.user("~* +@all")

    def change_and_deny():
        server.call("LSET", "k", 0, "new")
        server.call("ACL", "SETUSER", "narrow", "-multi")

    url = meddling(stack, server, is_later_read, change_and_deny).replace("//", "//narrow:pw@")
    assert (keysweep.delete(url, "k", backup=undo).status, server.keys()) == ("failed", {b"k"})


def test_what_cannot_be_read_in_pieces_stays(start, undo):
    server = start("hash-max-ziplist-entries 100000", "hash-max-ziplist-value 100")
    for _ in range(30):
        server.redis.xadd("k:stream", {"f": "x" * 5000})
    server.redis.xgroup_create("k:stream", "group")
    for number in range(300):
        server.redis.xgroup_createconsumer("k:stream", "group", number)
    put_big(server.redis, "k:listpack", "hash")
    server.redis.rpush("k:one huge element", *range(9000), "x" * 1_100_000)
    server.redis.rpush("k:only a huge element", "x" * 3_000_000)
    before = server.keys()
    result = keysweep.delete(server.url, "k:*", backup=undo)
    assert (sum(result.failed.values()), server.keys()) == (4, before)
    longest_ms = max(float(why.split()[-4].removesuffix("ms")) for why in result.failed)
    pace = Pace(max_latency=longest_ms / 1000)
    assert keysweep.delete(server.url, "k:*", backup=undo, resume=True, pace=pace).changed == 4


def test_a_run_of_large_elements_ends_a_piece(server, stack, undo):
    server.redis.rpush("k", *range(20_000), *["x" * 50_000] * 400)
    sizes = []

    def measure(command, forward):
        reply = forward(command)
        if runs(command, b"'LRANGE'"):
            sizes.append(sum(map(len, reply[1])))
        return reply

    url = stack.enter_context(Quirk(server, measure)).url
    assert keysweep.delete(url, "k", backup=undo, pace=Pace(max_latency=0.02)).changed == 1
    assert max(sizes) < MAX_SIZE * saving_pieces.BYTES_PER_UNIT + 16 * 50_000


def test_past_maxmemory(server, undo):
    put_big(server.redis, "k", "set")
    server.redis.config_set("maxmemory", 1)
    result = keysweep.delete(server.url, "k", backup=undo)
    if result.changed:
        assert "maxmemory" in keysweep.restore(server.url, undo).reason
    else:  # Redis 7.2 and older queue nothing in a transaction
        ((why, count),) = result.failed.items()
        assert ("over maxmemory" in why, count, server.keys()) == (True, 1, {b"k"})
        assert keysweep.restore(server.url, undo).matched == 0


def test_with_an_index_and_an_idle_time(server, undo):
    if server.version < (7, 2):
        pytest.skip("it needs CLIENT NO-TOUCH")
    put_big(server.redis, "k", "hash")
    server.redis.sadd("index", "k")
    before = contents(server)
    until(lambda: server.redis.object("idletime", "k") > 1)
    selection = Selection(index="index", idle_over=1)
    assert (keysweep.delete(server.url, selection, backup=undo).changed, server.keys()) == (
        1,
        set(),
    )
    keysweep.restore(server.url, undo)
    assert contents(server) == before


@pytest.mark.slow
def test_a_key_that_is_read_on_a_replica_while_it_waits_its_turn_stays(server, stack, undo):
    if server.version < (7, 2):
        pytest.skip("it needs CLIENT NO-TOUCH")
    replica = server.replica(stack)
    for key in ("k:1", "k:2"):
        put_big(server.redis, key, "list")
    until(lambda: (replica.redis.object("idletime", "k:2") or 0) > 3)

    def read_both():
        keep_reading(stack, replica, "TOUCH", "k:1", "k:2")  # or they could grow idle again
        time.sleep(1.1)

    url = meddling(stack, server, is_unlink, read_both)
    assert keysweep.delete(url, Selection("k:*", idle_over=2), backup=undo).changed == 1


@given(st.lists(st.sampled_from([b"{", b"}", b"a", b"\0"]), max_size=6).map(b"".join))
def test_a_temporary_key_is_in_the_slot_of_its_key(key):
    temporary = temporary_key(key)
    assert (slot_of(temporary), temporary.startswith(key + b":")) == (slot_of(key), True)


def test_in_a_cluster_with_a_half_moved_slot(cluster, undo):
    app = redis.RedisCluster.from_url(cluster.url)
    keys = dict(zip(["k:{t}moved", "k:{", "k:{}x}", "k:}", "k:plain"], TYPES, strict=True))
    for key, kind in keys.items():
        put_big(app, key, kind)
    before = {key: value_of(cluster.owner_of(key).redis, key) for key in keys}
    source = cluster.owner_of("t")
    target = next(node for node in cluster.nodes if node is not source)
    cluster.open_slot(slot_of(b"t"), source, target, 1)
    result = keysweep.delete(cluster.url, "k:*", backup=undo)
    assert (result.status, result.changed, cluster.keys()) == ("complete", 5, set())
    cluster.move_slot(slot_of(b"t"), source, target)
    assert keysweep.restore(cluster.url, undo).changed == len(cluster.keys()) == 5
    assert {key: value_of(cluster.owner_of(key).redis, key) for key in keys} == before


@pytest.fixture
def saved(server, undo):
    """What the server held before its one big key was deleted."""
    put_big(server.redis, "k", "hash")
    before = contents(server)
    assert keysweep.delete(server.url, "k", backup=undo).changed == 1
    return before


def test_no_client_sees_a_part_of_the_value(server, stack, undo, saved):
    seen = set()
    url = meddling(stack, server, is_write, lambda: seen.add(server.redis.exists("k")), times=999)
    keysweep.restore(url, undo)
    assert (seen, contents(server)) == ({0}, saved)


def test_a_stopped_restore_leaves_no_temporary_key(server, stack, undo, saved):
    cancel, seen = threading.Event(), []

    def stop():
        seen.extend(server.keys())
        cancel.set()

    url = meddling(stack, server, is_write, stop)
    assert keysweep.restore(url, undo, hooks=keysweep.Hooks(cancel=cancel)).cancelled
    assert (len(seen), server.keys()) == (1, set())


@pytest.mark.parametrize("when", [is_write, is_publish])
def test_a_temporary_key_that_is_evicted_is_built_again(server, stack, undo, saved, when):
    result = keysweep.restore(meddling(stack, server, when, server.redis.flushall, times=9), undo)
    assert (result.failed, server.keys()) == ({restoring_pieces.KEPT_VANISHING: 1}, set())
    assert keysweep.restore(meddling(stack, server, when, server.redis.flushall), undo).changed == 1
    assert contents(server) == saved


def test_a_newer_key_stays_unless_it_is_to_be_replaced(server, stack, undo, saved):
    url = meddling(stack, server, is_publish, lambda: server.redis.set("k", "newer", ex=999))
    for _ in ("made meanwhile", "there from the start"):
        server.redis.config_resetstat()
        assert list(keysweep.restore(url, undo).skipped.values()) == [1]
        assert (server.keys(), server.redis.get("k")) == ({b"k"}, b"newer")
    assert "hset" not in server.calls()
    assert keysweep.restore(url, undo, replace=True).changed == 1
    assert contents(server) == saved


@pytest.mark.parametrize(
    ("rules", "why"),
    [
        ("~k* +info +restore", restoring_pieces.COMMAND_DENIED),
        ("~k* +@all -persist", restoring_pieces.COMMAND_DENIED),
        ("~k +@all", restoring_pieces.KEY_DENIED),
    ],
)
def test_a_user_who_may_not_restore_in_pieces_is_told(server, undo, saved, rules, why):
    assert (keysweep.restore(server.user(rules), undo).failed, server.keys()) == ({why: 1}, set())


def test_a_value_with_a_damaged_piece_is_not_restored(server, undo, saved):
    with BackupFile.open(undo) as file:
        ((_, frame),) = file.frames()
    data = bytearray(undo.read_bytes())
    data[BigValue.decode(frame.payloads[0]).pieces[1] + FRAME_HEAD_BYTES + 9] ^= 1
    undo.write_bytes(data)
    result = keysweep.restore(server.url, undo)
    assert (result.status, "damaged" in result.reason, server.keys()) == ("incomplete", True, set())
