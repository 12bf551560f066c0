"""A key changes only while its index lists it, and by idle time only with an undo or consent."""

import hashlib
import itertools
import re
import threading
import time

import pytest
import redis

import keysweep
from bench.servers import until
from keysweep import Address, Hooks, Pace, Selection, Target
from quirks import Quirk, changes_keys
from rig import cli, cli_json, one_line

LEFT = "no longer in the index"
JOBS = Selection(index="failed", index_template="job:{}:data")
ON_CLUSTER = pytest.param("cluster", marks=pytest.mark.slow)
EVERYWHERE = pytest.mark.parametrize("anywhere", ["server", ON_CLUSTER], indirect=True)
ACROSS_SLOTS = pytest.mark.parametrize("anywhere", [ON_CLUSTER], indirect=True)


def job(n):
    return f"job:{n}:data"


def fail_jobs(app, kind="zset", count=10, **options):
    for n in range(count):
        app.set(job(n), "x", **options)
        app.zadd("failed", {n: 0}) if kind == "zset" else app.sadd("failed", n)


def through(stack, place, answer):
    nodes = getattr(place, "nodes", [place])
    ports = {node.address: stack.enter_context(Quirk(node, answer)).port for node in nodes}
    return Target(
        addresses=(Address("127.0.0.1", ports[nodes[0].address]),),
        address_map={real: f"127.0.0.1:{port}" for real, port in ports.items()},
    )


@EVERYWHERE
@pytest.mark.parametrize(("kind", "backs_up"), [("zset", False), ("zset", True), ("set", True)])
def test_a_key_that_leaves_its_index_during_the_question_stays(anywhere, tmp_path, kind, backs_up):
    app = anywhere.app
    for call, before, options in (
        (keysweep.expire, {}, {"ttl": 900}),
        (keysweep.persist, {"ex": 900}, {}),
        (keysweep.delete, {}, {}),
    ):
        fail_jobs(app, kind, **before)
        hooks = Hooks(confirm=lambda _: (app.zrem if kind == "zset" else app.srem)("failed", 3) > 0)
        backup = tmp_path / call.__name__ if backs_up else None
        result = call(anywhere.url, JOBS, hooks=hooks, backup=backup, **options)
        assert (result.status, result.changed, result.skipped) == ("complete", 9, {LEFT: 1})
        assert (app.ttl(job(3)) > 0) == bool(before)
    assert anywhere.keys() == {job(3).encode()}


@pytest.mark.parametrize("backs_up", [False, True])
@pytest.mark.parametrize("call", ["delete", "expire"])
def test_on_one_server_the_check_is_atomic(server, stack, tmp_path, call, backs_up):
    def requeue(command, forward):
        if changes_keys(command) or command[0] == b"UNLINK":
            server.redis.zrem("failed", 3)
        return forward(command)

    fail_jobs(server.redis)
    options = {"backup": tmp_path / "undo" if backs_up else None}
    options |= {"ttl": 900} if call == "expire" else {}
    result = getattr(keysweep, call)(through(stack, server, requeue), JOBS, **options)
    assert (result.changed, result.skipped, server.redis.ttl(job(3))) == (9, {LEFT: 1}, -1)


@EVERYWHERE
@pytest.mark.parametrize("size", [1, 600_000])
def test_a_key_that_leaves_while_it_is_saved_stays_and_is_not_restored(
    anywhere, stack, tmp_path, size
):
    app, undo = anywhere.app, tmp_path / "undo"

    def requeue(command, forward):
        reply = forward(command)
        is_read = command[0].startswith(b"EVAL") and job(3).encode() in command
        if is_read and b"yyy"[:size] in str(reply).encode():
            app.zrem("failed", 3)
        return reply

    fail_jobs(app)
    app.set(job(3), "y" * size)
    result = keysweep.delete(through(stack, anywhere, requeue), JOBS, backup=undo)
    assert (result.status, result.changed, result.skipped) == ("complete", 9, {LEFT: 1})
    assert app.delete(job(3)) == 1
    assert keysweep.restore(anywhere.url, undo).changed == 9


def before_each_change_of(key, then):
    """Only a script that changes keys has PERSIST or UNLINK in it."""
    changing = set()

    def answer(command, forward):
        if command[0] == b"EVAL" and re.search(rb"'(PERSIST|UNLINK)'", command[1]):
            changing.update({command[1], hashlib.sha1(command[1]).hexdigest().encode()})
        if key.encode() in command and (command[0] == b"UNLINK" or command[1] in changing):
            then()
        return forward(command)

    return answer


@ACROSS_SLOTS
@pytest.mark.parametrize(("size", "at"), [(1, 1), (5000, 1), (600_000, 1), (600_000, 2)])
@pytest.mark.parametrize("call", ["delete", "expire"])
def test_across_slots_a_job_that_is_requeued_just_before_its_change_stays(
    anywhere, stack, call, size, at
):
    """A big value's change is sent a second time, in a transaction."""
    app, keys = anywhere.app, [f"job:{{{n}}}:{part}" for n in range(5) for part in ("data", "log")]
    for key in keys:
        app.hset(key, mapping={"status": "failed", "data": "x" * size})
    app.zadd("failed", dict.fromkeys(range(5), 0))

    def requeue():
        if next(changes) == at and app.zrem("failed", 3):
            app.hset("job:{3}:data", "status", "queued")

    changes = itertools.count(1)
    target = through(stack, anywhere, before_each_change_of("job:{3}:data", requeue))
    jobs = Selection(index="failed", index_template=["job:{{}}:data", "job:{{}}:log"])
    options = {"ttl": 900} if call == "expire" else {}
    result = getattr(keysweep, call)(target, jobs, **options)
    assert (result.status, result.changed, result.skipped) == ("complete", 8, {LEFT: 2})
    assert [key for key in keys if app.ttl(key) == -1] == ["job:{3}:data", "job:{3}:log"]


@ACROSS_SLOTS
@pytest.mark.parametrize(
    ("size", "at", "backs_up"), [(1, 1, False), (1, 1, True), (600_000, 2, False)]
)
@pytest.mark.parametrize("log", ["absent", "not selected"])
def test_across_slots_a_requeue_may_write_a_key_that_is_not_to_change(
    anywhere, stack, tmp_path, log, size, at, backs_up
):
    app, changes = anywhere.app, itertools.count(1)
    app.hset("job:{3}", "data", "x" * size)
    app.zadd("failed", {3: 0})
    if log == "not selected":
        app.rpush("job:{3}:log", "failed")

    def requeue():
        if next(changes) == at and app.zrem("failed", 3):
            app.rpush("job:{3}:log", "queued")

    target = through(stack, anywhere, before_each_change_of("job:{3}", requeue))
    only = {"has_field": "data"} if log == "not selected" else {}
    jobs = Selection(index="failed", index_template=["job:{{}}", "job:{{}}:log"], **only)
    backup = tmp_path / "undo" if backs_up else None
    result = keysweep.delete(target, jobs, backup=backup)
    assert (result.status, result.changed) == ("complete", 0)
    assert anywhere.keys() == {b"job:{3}", b"job:{3}:log"}


@ACROSS_SLOTS
def test_across_slots_a_saved_key_that_is_ruled_out_keeps_its_companion(anywhere, stack, tmp_path):
    app = anywhere.app
    app.mset({"job:{3}": "failed", "job:{3}:log": "failed"})
    app.zadd("failed", {3: 0})
    requeue = before_each_change_of(
        "job:{3}", lambda: app.zrem("failed", 3) and app.set("job:{3}", "queued")
    )
    templates = ["job:{{}}", "job:{{}}:log"]
    jobs = Selection(index="failed", index_template=templates, value_contains="failed")
    keysweep.delete(through(stack, anywhere, requeue), jobs, backup=tmp_path / "undo")
    assert anywhere.keys() == {b"job:{3}", b"job:{3}:log"}


@ACROSS_SLOTS
def test_across_slots_a_backup_leaves_an_id_whose_big_key_cannot_be_compared(anywhere, tmp_path):
    app = anywhere.app
    app.hset("job:{3}", "data", "x")
    app.set("job:{3}:log", "x" * 600_000)
    app.zadd("failed", {3: 0})
    jobs = Selection(index="failed", index_template=["job:{{}}", "job:{{}}:log"], has_field="data")
    result = keysweep.delete(anywhere.url, jobs, backup=tmp_path / "undo")
    assert (result.status, len(anywhere.keys())) == ("incomplete", 3)
    assert "too big to check for writes" in result.reason
    assert keysweep.delete(anywhere.url, jobs).changed == 1


@ACROSS_SLOTS
def test_across_slots_a_requeue_may_only_extend_the_ttl(anywhere, stack):
    app = anywhere.app
    fail_jobs(app, ex=900)
    requeue = before_each_change_of(
        job(3), lambda: app.zrem("failed", 3) and app.expire(job(3), 999)
    )
    result = keysweep.delete(through(stack, anywhere, requeue), JOBS)
    assert (result.changed, result.skipped, app.exists(job(3))) == (9, {LEFT: 1}, 1)


@ACROSS_SLOTS
@pytest.mark.parametrize(("writes", "status"), [(3, "complete"), (1000, "incomplete")])
def test_across_slots_a_listed_key_that_is_written_is_tried_again(anywhere, stack, writes, status):
    fail_jobs(anywhere.app)
    values = iter(range(writes))
    write = before_each_change_of(
        job(3), lambda: [anywhere.app.set(job(3), value) for value in itertools.islice(values, 1)]
    )
    result = keysweep.delete(through(stack, anywhere, write), JOBS)
    left = int(status == "incomplete")
    assert (result.status, result.changed) == (status, 10 - left)
    assert (len(anywhere.keys("job:*")), anywhere.app.zcard("failed")) == (left, left)


@pytest.mark.parametrize(
    ("anywhere", "backs_up"),
    [("server", True), pytest.param("cluster", False, marks=pytest.mark.slow)],
    indirect=["anywhere"],
)
def test_a_hash_that_is_only_read_is_not_taken_for_written(anywhere, tmp_path, backs_up):
    """Its table has just begun to grow, so each look at a field alters its DUMP."""
    app, fields = anywhere.app, {b"%d" % n: b"x" for n in range(1030)}
    app.hset(job(1), mapping=dict(list(fields.items())[:1020]))
    for field in list(fields)[1020:]:
        app.hset(job(1), field, "x")
    app.sadd("failed", 1)
    jobs = Selection(index="failed", index_template="job:{}:data", has_field="7")
    result = keysweep.delete(anywhere.url, jobs, backup=tmp_path / "undo" if backs_up else None)
    assert (result.status, result.changed, anywhere.keys()) == ("complete", 1, set())
    if backs_up:
        keysweep.restore(anywhere.url, tmp_path / "undo")
        assert app.hgetall(job(1)) == fields


@ACROSS_SLOTS
def test_across_slots_a_key_stays_if_the_user_cannot_see_whether_it_is_written(anywhere):
    def delete_without(command):
        for node in anywhere.nodes:
            node.call("ACL", "SETUSER", "ops", "on", ">secret", "~*", "+@all", f"-{command}")
        return keysweep.delete(f"redis://ops:secret@{anywhere.nodes[0].address}", JOBS)

    fail_jobs(anywhere.app)
    anywhere.app.set(job(3), "x" * 600_000)
    with pytest.raises(keysweep.RefusedError, match=r"\+dump"):
        delete_without("dump")
    assert len(anywhere.keys("job:*")) == 10
    for command in ("watch", "multi", "exec"):
        result = delete_without(command)
        assert (result.status, anywhere.keys("job:*")) == ("incomplete", {job(3).encode()})
        assert "+watch +multi +exec" in result.reason


@pytest.mark.parametrize("anywhere", ["server"], indirect=True)
def test_a_user_who_may_only_read_the_index_is_refused_before_any_change(anywhere):
    server = anywhere.first
    if server.info("server")["redis_version"] < "7":
        pytest.skip("an ACL cannot make a key read-only")
    fail_jobs(anywhere.app)
    server.call("ACL", "SETUSER", "ops", "on", ">secret", "~job:*", "%R~failed", "+@all", "-dump")
    url = f"redis://ops:secret@{server.address}"
    with pytest.raises(keysweep.RefusedError, match=r"\+dump"):
        keysweep.expire(url, JOBS, ttl=900)
    server.call("ACL", "SETUSER", "ops", "+dump")
    with pytest.raises(keysweep.RefusedError, match="write to failed"):
        keysweep.delete(url, JOBS)
    assert keysweep.expire(url, JOBS, ttl=900).changed == 10
    assert keysweep.delete(url, Selection(index="failed", id_pattern="job:{}:data")).changed == 10
    assert anywhere.app.zcard("failed") == 10


def test_behind_a_proxy_for_shards_the_index_is_asked_first(server, stack):
    def shards(command, forward):
        if command[0].startswith(b"EVAL") and int(command[2]) > 1:
            return Exception("CROSSSLOT Keys in request don't hash to the same slot")
        return forward(command)

    fail_jobs(server.redis)
    hooks = Hooks(confirm=lambda _: server.redis.zrem("failed", 3) > 0)
    result = keysweep.expire(through(stack, server, shards), JOBS, ttl=900, hooks=hooks)
    assert (result.status, result.changed, result.skipped) == ("complete", 9, {LEFT: 1})


@pytest.mark.slow
def test_keys_that_a_restart_brings_back_after_their_members_went_go_too(cluster, stack):
    app = redis.RedisCluster.from_url(cluster.url)
    fail_jobs(app, "set", 30)
    holder, restarts = cluster.owner_of("failed"), []
    shard = next(node for node in cluster.nodes if node is not holder)
    shard.call("SAVE")
    once = threading.Lock()  # each connection has its own thread in the proxy

    def restart(command, forward):
        reply = forward(command)
        if command[0] == b"SREM" and not holder.call("EXISTS", "failed") and once.acquire(False):
            restarts.append(shard.kill())
            shard.start()
            until(lambda: b"cluster_state:ok" in shard.call("CLUSTER", "INFO"))
        return reply

    result = keysweep.delete(through(stack, cluster, restart), JOBS, pace=Pace(max_stall=30))
    assert (len(restarts), result.status, cluster.keys("job:*")) == (1, "complete", set())


def test_an_index_that_lists_itself_is_refused(server):
    server.fill(k=100)
    server.redis.sadd("tag", "tag", *server.keys())
    arguments = ["delete", "--index", "tag", "-y", "-u", server.url]
    assert "--exclude" in one_line(*arguments, code=2)
    assert cli_json(*arguments, "--exclude", "tag")["changed"] == 100


def test_a_user_who_may_not_look_into_the_index_is_refused(server):
    fail_jobs(server.redis)
    with pytest.raises(keysweep.RefusedError, match=r"\+zmscore"):
        keysweep.delete(server.user("~* +@all -zmscore"), JOBS)


@pytest.mark.slow
@pytest.mark.parametrize("dangling", [False, True])
def test_a_score_does_not_make_a_member_one_of_keysweep_app(cluster, dangling):
    app, now_ms = redis.RedisCluster.from_url(cluster.url), int(time.time() * 1000)
    app.zadd("failed", {n: now_ms + (n - 10) * 86_400_000 + 0.5 for n in range(20)})
    cluster.put(*map(job, range(0, 20, 2)))
    if dangling:
        keysweep.delete_members(cluster.url, "failed", dangling=job("{}"))
    else:
        keysweep.delete(cluster.url, JOBS)
    assert app.zcard("failed") == (10 if dangling else 0)


@pytest.mark.parametrize("command", ["delete", "expire --ttl 1h", "persist"])
def test_a_change_by_idle_time_needs_a_backup_or_trust(server, tmp_path, command):
    server.put("k:1")
    start = [*command.split(), "k:*", "-u", server.url]
    for ending in (["-y"], ["--plan", tmp_path / "plan.toml"]):
        complaint = one_line(*start, "--idle-over", "0s", *ending, code=2)
    assert all(word in complaint for word in ("EXISTS", "BGSAVE", "--trust-idle"))
    assert ("--backup" in complaint) == ("expire" not in command)
    assert "--idle-over" in one_line(*start, "--trust-idle-time", "-y", code=2)
    assert server.redis.ttl("k:1") == -1


def test_the_preview_says_what_idle_times_miss_and_a_plan_keeps_the_trust(server, tmp_path):
    server.put("k:1")
    until(lambda: server.redis.object("idletime", "k:1") > 1)
    start, plan = ["delete", "k:*", "--idle-over", "1s", "-u", server.url], tmp_path / "plan.toml"
    assert "EXISTS" in cli(*start, "--dry-run").stderr
    cli(*start, "--trust-idle-time", "--plan", plan)
    trusting = plan.read_text()
    plan.write_text(trusting.replace("trust_idle_time = true", ""))
    assert "new plan" in one_line("apply", plan, "-y", "-u", server.url, code=2)
    plan.write_text(trusting)
    assert cli_json("apply", plan, "-y", "-u", server.url)["changed"] == 1


def test_trust_is_refused_by_a_call_that_has_no_idle_filter(server):
    with pytest.raises(TypeError, match="trust_idle_time"):
        keysweep.delete_members(server.url, "key", "a*", trust_idle_time=True)
