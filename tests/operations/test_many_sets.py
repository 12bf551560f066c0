"""`members --keys`, `--members-from` and `--older-than`."""

import time

import pytest

import keysweep
from keysweep import Hooks, RefusedError
from rig import cli, cli_json, one_line

LIVE, DEAD = [b"%d" % n for n in range(600)], [b"%d" % n for n in range(600, 1000)]


def write(servers):
    """Small keys of each type, a big one, and one that holds only dead members."""
    app = servers.app
    servers.put(*(f"job:{int(id)}" for id in LIVE))
    for n in range(20):
        ids = [*LIVE[n : n + 3], *DEAD[n : n + 2]]
        app.sadd(f"tag:set:{n}", *ids)
        app.hset(f"tag:hash:{n}", mapping={id: b"%b of %d" % (id, n) for id in ids})
        app.zadd(f"tag:zset:{n}", dict.fromkeys(ids, n / 7))
    app.sadd("tag:big", *LIVE, *DEAD)
    app.sadd("tag:dead", *DEAD[:5])
    app.expire("tag:dead", 5000)
    app.sadd("other", *DEAD)
    app.set("tag:text", "x")
    return 120 + 400 + 5


def held(servers):
    app = servers.app
    reading = {
        b"set": lambda key: dict.fromkeys(app.smembers(key)),
        b"hash": app.hgetall,
        b"zset": lambda key: dict(app.zrange(key, 0, -1, withscores=True)),
    }
    return {key: reading[app.type(key)](key) for key in servers.keys("tag:*") - {b"tag:text"}}


def test_dead_members_go_from_every_set_and_come_back_to_their_own(anywhere, tmp_path):
    url, options, dead = anywhere.url, {"keys": "tag:*", "dangling": "job:{}"}, write(anywhere)
    before, undo, previews = held(anywhere), tmp_path / "undo", []
    pruned = {key: {id: ids[id] for id in ids if id in LIVE} for key, ids in before.items()}
    del pruned[b"tag:dead"]
    listed = [(member.key, member) for member in keysweep.members(url, **options)]
    assert sorted(listed) == sorted((key, id) for key in before for id in before[key] if id in DEAD)
    hooks = Hooks(on_preview=previews.append)
    assert keysweep.delete_members(url, dry_run=True, hooks=hooks, **options).would_change == dead
    assert (previews[0].changes, previews[0].in_keys, held(anywhere)) == (dead, 62, before)
    for backup in (undo, None):
        result = keysweep.delete_members(url, backup=backup, **options)
        assert (result.status, result.changed, result.in_keys) == ("complete", dead, 62)
        assert held(anywhere) == pruned
        assert keysweep.restore(url, undo, "tag:dead").changed == 5
        assert keysweep.restore(url, undo).changed == dead - 5
        assert (held(anywhere), anywhere.app.ttl("tag:dead") > 4000) == (before, True)
    assert anywhere.app.scard("other") == len(DEAD)


def test_a_wrong_template_is_judged_over_all_the_sets(server):
    server.app = server.redis
    write(server)
    before, target = held(server), ["--delete", "-y", "-u", server.url]
    complaint = one_line("members", "--keys", "tag:*", "--dangling", "jobs:{}", *target, code=2)
    assert "--dangling 'job:{}'" in complaint
    wide = ["members", "--keys", "*", "--dangling", "jobs:{}", *target]
    assert "--all" in one_line(*wide, code=2)
    assert "--missing-ok" in one_line(*wide, "--all", code=2)
    server.redis.sadd("tag:big", *range(1000, 9000), *(f"meta:{n}" for n in range(5)))
    server.put(*(f"job:{n}" for n in range(1000, 9000)))
    assert "meta:" in one_line(
        "members", "--keys", "tag:*", "--dangling", "job:{}", *target, code=2
    )
    assert held(server).keys() == before.keys()


def test_patterns_a_policy_and_a_plan_on_the_command_line(server, tmp_path):
    for key in ("seen:1", "seen:2", "seen:vip"):
        server.redis.sadd(key, "a:1", "a:2", "b:1", "c:1")
    target, plan = ["--keys", "seen:*", "-u", server.url], tmp_path / "plan.toml"
    assert sorted(cli("members", "b:*", *target).stdout.splitlines())[0] == "seen:1\tb:1"
    assert {"key": "seen:2", "member": "c:1"} in cli_json("members", *target)["keys"]
    assert cli("members", "a:*", "b:*", "--count", *target).stdout == "9\n"
    assert "--all" in one_line("members", "--delete", "-y", *target, code=2)
    assert "--keys" in one_line("members", "-u", server.url, code=2)
    (policy := tmp_path / "policy").write_text('version = 1\nprotected = ["seen:vip"]')
    cli("members", "a:*", "--delete", "--policy", policy, "--plan", plan, *target)
    assert "Deleted 4 members from 2 keys." in cli("apply", plan, "-y", *target[2:]).stdout
    assert [server.redis.scard(key) for key in ("seen:1", "seen:2", "seen:vip")] == [2, 2, 4]
    assert "a:* in seen:*" in cli("runs").stdout


def test_only_listed_members_go(server, tmp_path):
    for key in ("room:1", "room:2"):
        server.redis.sadd(key, "ann", "bob", "cy")
    rows, plan = tmp_path / "banned.csv", tmp_path / "plan.toml"
    rows.write_text("name,why\nann,spam\ncy,abuse\nnobody,spam\n")
    deleting = ["members", "--keys", "room:*", "--members-from", rows, "--delete", "-u", server.url]
    assert "--column" in one_line(*deleting, "-y", code=2)
    cli(*deleting, "--column", "name", "--plan", plan)
    rows.write_text("name,why\nann,spam\nbob,abuse\n")
    assert "the list" in one_line("apply", plan, "-y", "-u", server.url, code=2)
    assert cli_json(*deleting, "--column", "name", "-y")["changed"] == 4
    assert keysweep.delete_members(server.url, "room:1", members_from=["cy", "x"]).changed == 1
    assert (server.keys(), server.redis.smembers("room:2")) == ({b"room:2"}, {b"cy"})


@pytest.mark.parametrize("saved", [False, True])
def test_only_old_members_go_and_only_where_scores_are_times(server, tmp_path, saved):
    app, now = server.redis, time.time() * 1000
    app.zadd("on:web", {"a:old": now - 9e6, "b:old": now - 9e6, "a:new": now})
    app.zadd("on:board", {"a:ann": 10})
    app.sadd("on:set", "a:1")
    options = {"older_than": 3600, "backup": tmp_path / "undo" if saved else None}
    with pytest.raises(RefusedError, match="score_unit"):
        keysweep.delete_members(server.url, keys="on:*", **options)
    with pytest.raises(RefusedError, match="has none"):
        keysweep.delete_members(server.url, "on:set", score_unit="ms", **options)
    result = keysweep.delete_members(
        server.url, None, "a:*", keys="on:*", score_unit="ms", **options
    )
    assert (result.changed, sorted(result.skipped.values())) == (1, [1, 1])
    assert (app.zrange("on:web", 0, -1), len(server.keys())) == ([b"b:old", b"a:new"], 3)


def test_a_delete_with_no_pattern_is_refused_for_every_member(server):
    words = ("members", "--keys", "tag:*", "--delete", "-y", "-u", server.url)
    assert "selects every member" in one_line(*words, code=2)
