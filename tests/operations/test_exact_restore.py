"""A backup and its restore are exact, whatever the clock, the operator or the cluster does."""

import time

import pytest

import keysweep
from keysweep import Hooks, Pace, RefusedError, Selection, Steering
from keysweep.keys.slots import slot_of
from quirks import Quirk, unknown
from rig import Midway, cli

BIG_HASH = "for n = 1, ARGV[1] do redis.call('HSET', KEYS[1], n, string.rep('x', 100)) end"


@pytest.fixture
def undo(tmp_path):
    return tmp_path / "undo.ksb"


def put_expiring(server, value, ttl_ms):
    with server.redis.pipeline(transaction=False) as batch:
        for n in range(1000):
            batch.set(f"k:{n}", value, px=ttl_ms)
        batch.execute()


def stepping_clock(monkeypatch, seconds):
    real = time.time
    return Midway(1, lambda: monkeypatch.setattr(time, "time", lambda: real() + seconds))


def test_a_clock_that_steps_forward_loses_no_key(server, undo, monkeypatch):
    put_expiring(server, "old", 600_000)
    before = server.expiry_times()
    keysweep.delete(server.url, "k:*", backup=undo)
    step = stepping_clock(monkeypatch, 3600)
    result = keysweep.restore(server.url, undo, hooks=step.hooks, pace=Pace(rate=1500))
    assert (step.has_happened, result.changed, server.expiry_times()) == (True, 1000, before)


def test_a_clock_that_steps_back_deletes_no_live_key(server, undo, monkeypatch):
    server.fill(lasting=1000)
    put_expiring(server, "old", 900)
    keysweep.delete(server.url, Selection("k:*", "lasting:*"), backup=undo)
    time.sleep(0.9)
    put_expiring(server, "live", None)
    step = stepping_clock(monkeypatch, -60)
    keysweep.restore(server.url, undo, replace=True, hooks=step.hooks, pace=Pace(rate=1500))
    assert (step.has_happened, len(server.keys("k:*"))) == (True, 1000)


@pytest.mark.parametrize("write", [("SET", "k"), ("RPUSH", "k")])
def test_a_value_that_expires_on_its_way_replaces_nothing(server, stack, undo, write):
    def answer(command, forward):
        if command[0] in (b"SET", b"RESTORE", b"EVAL") and b"k" in command:
            time.sleep(max(0, expires_at - time.monotonic()))
        return forward(command)

    server.call(*write, "old")
    server.call("PEXPIRE", "k", 1000)
    expires_at = time.monotonic() + 1.01
    keysweep.delete(server.url, "k", backup=undo)
    server.redis.set("k", "live")
    result = keysweep.restore(stack.enter_context(Quirk(server, answer)).url, undo, replace=True)
    assert (result.changed, server.redis.get("k")) == (0, b"live")


@pytest.fixture
def foreign_backup(server, undo):
    """Its dump has a version that no server reads."""

    def answer(command, forward):
        reply = forward([dump if each == foreign else each for each in command])
        if command[0] == b"EVAL" and b"'MGET'" in command[1]:
            reply[0][0][1] = foreign
        return reply

    server.redis.rpush("k", "x")
    dump = server.redis.dump("k")
    foreign = dump[:-10] + b"\xff\x7f" + dump[-8:]
    with Quirk(server, answer) as proxy:
        assert keysweep.delete(proxy.url, "k", backup=undo).changed == 1
    return undo


def test_a_dry_run_and_a_plan_refuse_dumps_that_the_server_cannot_read(
    server, foreign_backup, tmp_path
):
    for mode in (["--yes"], ["--dry-run"], ["--plan", tmp_path / "plan.toml"]):
        done = cli("restore", foreign_backup, *mode, "-u", server.url, code=2)
        assert "cannot read values dumped by" in done.stderr
    assert (server.keys(), (tmp_path / "plan.toml").exists()) == (set(), False)


@pytest.mark.slow
def test_a_cluster_that_cannot_read_the_dumps_is_refused_every_time(cluster, foreign_backup):
    for _ in range(20):
        with pytest.raises(RefusedError, match="cannot read values dumped by"):
            keysweep.restore(cluster.url, foreign_backup, dry_run=True)


def test_a_pause_is_no_try(server, stack, undo):
    steering, pauses = Steering(), []

    def answer(command, forward):
        if command[0] == b"WATCH" and command[1] == b"k" and len(pauses) < 4:
            pauses.append("due")
        elif command[0] == b"EVAL" and b"'HSCAN'" in command[1] and pauses[-1] == "due":
            pauses[-1] = "made"
            steering.pause()
        return forward(command)

    def go_on(progress):
        if steering.is_paused and any("paused" in (node.holdup or "") for node in progress.nodes):
            time.sleep(0.05)
            steering.resume()

    server.call("EVAL", BIG_HASH, 1, "k", 5000)
    url = stack.enter_context(Quirk(server, answer)).url
    hooks = Hooks(steering=steering, on_progress=go_on)
    result = keysweep.delete(url, "k", backup=undo, hooks=hooks)
    assert (result.failed, result.changed, pauses) == ({}, 1, ["made"] * 4)
    keysweep.restore(server.url, undo)
    assert server.redis.hlen("k") == 5000


@pytest.mark.slow
@pytest.mark.parametrize("is_recreated", [False, True])
def test_a_slot_that_moves_takes_no_temporary_key_along(cluster, undo, is_recreated):
    source, moved = cluster.owner_of("k"), []
    target = next(node for node in cluster.nodes if node is not source)
    source.call("EVAL", BIG_HASH, 1, "k", 100_000)
    keysweep.delete(cluster.url, "k", backup=undo, pace=Pace(max_latency=0.02))

    def move(progress):
        if not moved and source.keys("k:keysweep-tmp:*"):
            moved.append(True)
            if is_recreated:
                source.put("k")
            cluster.move_slot(slot_of(b"k"), source, target)

    result = keysweep.restore(cluster.url, undo, hooks=Hooks(on_progress=move))
    assert (moved, result.status, cluster.keys()) == ([True], "complete", {b"k"})
    assert is_recreated or target.redis.hlen("k") == 100_000


def test_a_dry_run_says_when_it_cannot_check_the_dumps(server, foreign_backup):
    reader = server.user("~* +@read +info +time")
    notes = keysweep.restore(reader, foreign_backup, dry_run=True).notes
    assert any("may not run RESTORE" in note for note in notes)


def test_a_dry_run_fails_the_field_ttls_that_the_server_lacks(server, stack, undo):
    def answer(command, forward):
        return unknown(command) if command[0] == b"HPEXPIRETIME" else forward(command)

    if server.version < (7, 4) and not server.is_valkey:
        pytest.skip("it needs field TTLs")
    server.call("EVAL", BIG_HASH, 1, "k", 5000)
    server.call("HEXPIRE", "k", 999, "FIELDS", 1, 1)
    keysweep.delete(server.url, "k", backup=undo)
    url = stack.enter_context(Quirk(server, answer)).url
    assert "field TTLs" in cli("restore", undo, "--dry-run", "-u", url, code=3).stderr


def test_a_temporary_key_has_a_ttl_in_case_the_run_is_killed(server, stack, undo):
    def answer(command, forward):
        reply = forward(command)
        ttls.extend(map(server.redis.ttl, server.redis.keys("k:keysweep-tmp:*")))
        return reply

    server.call("EVAL", BIG_HASH, 1, "k", 5000)
    keysweep.delete(server.url, "k", backup=undo)
    ttls = []
    keysweep.restore(stack.enter_context(Quirk(server, answer)).url, undo)
    assert 0 < min(ttls) <= max(ttls) <= 60
