"""`trim`: what goes from streams, sorted sets and lists, and its undo."""

import threading
import time

import pytest

import keysweep
from keysweep import Hooks, Pace, RefusedError, Selection
from quirks import Quirk
from rig import cli, cli_json, one_line

DAY = 86_400
NOW = int(time.time())
QUICK = {"max_load": 100, "max_latency": 0.02}


@pytest.fixture
def cluster(emptied_cluster):
    return emptied_cluster


def write_stream(app, key, old, new):
    """Returns the ids. The old ones are from ten days ago."""
    ids = [f"{(NOW - 10 * DAY) * 1000 + n // 3}-{n % 3}" for n in range(old)]
    ids += [f"{NOW * 1000}-{n}" for n in range(new)]
    with app.pipeline(transaction=False) as batch:
        for id in ids:
            batch.xadd(key, {"f": "v"}, id=id)
        batch.execute()
    return [id.encode() for id in ids]


def write_times(app, key, old, new, per_second=1):
    ages = [10 * DAY + n for n in range(old)] + list(range(new))
    app.zadd(key, {f"m{age}": (NOW - age - 0.25) * per_second for age in ages})


def ids_in(app, key):
    return [id for id, _ in app.xrange(key)]


def test_old_entries_go_from_every_selected_key(anywhere):
    app, ids = anywhere.app, write_stream(anywhere.app, "e:big", 6030, 250)
    for n in range(30):
        write_stream(app, f"e:stream:{n}", n, 2)
        write_times(app, f"e:zset:{n}", n, 2)
    write_times(app, "e:bigset", 5000, 10)
    write_times(app, "other", 5, 5)
    app.zadd("e:board", {"ann": 120, "bob": NOW - 20 * DAY})
    app.rpush("e:list", *range(5))
    app.set("e:text", "x")
    options, old = {"older_than": 7 * DAY, "score_unit": "seconds"}, 6030 + 5000 + 2 * 435
    previews = []
    hooks = Hooks(on_preview=previews.append)
    dry = keysweep.trim(anywhere.url, "e:*", dry_run=True, hooks=hooks, **options)
    assert (dry.would_change, dry.in_keys, app.xlen("e:big")) == (old, 60, 6280)
    assert previews[0].in_keys == 60
    assert previews[0].oldest_kept <= NOW
    result = keysweep.trim(anywhere.url, "e:*", **options)
    assert (result.status, result.changed, result.in_keys) == ("complete", old, 60)
    assert sorted(result.skipped.values()) == [1, 1]
    assert "no times in seconds): e:board" in " ".join(result.notes)
    assert ids_in(app, "e:big") == ids[6030:]
    assert {app.xlen(f"e:stream:{n}") for n in range(30)} == {2}
    assert {tuple(app.zrange(f"e:zset:{n}", 0, -1)) for n in range(30)} == {(b"m1", b"m0")}
    assert [app.zcard(key) for key in ("e:bigset", "e:board", "other")] == [10, 2, 10]
    assert app.llen("e:list") == 5


def test_scores_are_times_only_in_their_own_unit(server):
    scales = {"seconds": 1, "ms": 1000, "negative-seconds": -1}
    for unit, per_second in scales.items():
        write_times(server.redis, f"z:{unit}", 300, 2, per_second)
    for done, unit in enumerate(scales, 1):
        result = keysweep.trim(server.url, "z:*", older_than=DAY, score_unit=unit)
        assert result.changed == 300
        assert set(server.redis.zrange(f"z:{unit}", 0, -1)) == {b"m0", b"m1"}
        assert sum(server.redis.zcard(f"z:{each}") == 2 for each in scales) == done


def test_a_stream_whose_ids_are_no_times_is_not_trimmed_by_age(server):
    for key, start in (("s:offsets", 1), ("s:seconds", NOW)):
        for n in range(5):
            server.redis.xadd(key, {"f": "v"}, id=f"{start + n}-0")
    result = keysweep.trim(server.url, "s:*", older_than=DAY)
    assert (result.changed, result.skipped) == (0, {"streams with ids that are no times": 2})
    assert keysweep.trim(server.url, "s:*", max_length=1).changed == 8


def test_each_type_keeps_its_own_end(server):
    app, target = server.redis, ["-y", "-u", server.url]
    ids = write_stream(app, "k:stream", 0, 777)
    app.zadd("k:zset", {n: n for n in range(777)})
    app.rpush("k:list", *range(777))
    app.rpush("tail", *range(777))
    done = cli("trim", "k:*", "--max-length", 3, "--keep", "head", *target)
    assert "2,322 entries from 3 keys" in done.stderr
    assert "scores from 774 up" in done.stderr
    assert "Removed 2,322 entries from 3 keys." in done.stdout
    cli("trim", "tail", "--max-length", 3, "--keep", "tail", *target)
    assert ids_in(app, "k:stream") == ids[-3:]
    assert app.zrange("k:zset", 0, -1) == app.lrange("tail", 0, -1) == [b"774", b"775", b"776"]
    assert app.lrange("k:list", 0, -1) == [b"0", b"1", b"2"]


def test_what_cannot_be_known_or_undone_is_refused(server, tmp_path):
    app, target = server.redis, ["-y", "-u", server.url]
    write_stream(app, "k:stream", 5, 5)
    write_times(app, "k:zset", 5, 5)
    app.rpush("k:list", *range(10))
    for options, complaint in (
        ([], "--older-than or --max-length"),
        (["--max-length", 1], "need --keep"),
        (["--older-than", "1d"], "--score-unit"),
        (["--max-length", 1, "--keep", "head", "--backup", tmp_path / "undo"], "k:stream"),
        (["--max-length", 1, "--type", "hash"], "no other type"),
        (["--max-length", 1, "--older-than", "1d", "--score-unit", "negative-seconds"], "oldest"),
    ):
        assert complaint in one_line("trim", "k:*", *options, *target, code=2)
    with pytest.raises(RefusedError, match="`keep`"):
        keysweep.trim(server.url, "k:*", max_length=1)
    assert (app.xlen("k:stream"), app.zcard("k:zset"), app.llen("k:list")) == (10, 10, 10)
    assert not (tmp_path / "undo").exists()
    assert (
        cli_json("trim", "k:*", "--older-than", "1d", "--type", "stream", *target)["changed"] == 5
    )


@pytest.mark.parametrize("rule", [{"older_than": DAY}, {"max_length": 100}])
def test_a_stream_keeps_what_a_group_still_needs(server, rule):
    app, ids = server.redis, write_stream(server.redis, "events", 900, 100)
    for group, read in (("mail", 600), ("billing", 450), ("fast", 1000)):
        app.xgroup_create("events", group, 0)
        app.xreadgroup(group, "worker", {"events": ">"}, count=read)
        app.xack(
            "events", group, *(id for id in ids[:read] if group != "billing" or id != ids[333])
        )
    dry = keysweep.trim(server.url, "events", dry_run=True, **rule)
    result = keysweep.trim(server.url, "events", **rule)
    assert (dry.would_change, result.changed, result.status) == (333, 333, "complete")
    assert (ids_in(app, "events"), list(result.skipped.values())) == (ids[333:], [567])
    (note,) = [note for note in result.notes if "holds back" in note]
    assert (
        "billing of events holds back 567 entries; the group mail of events holds back 300" in note
    )
    assert "fast" not in note
    assert keysweep.trim(server.url, "events", include_unacked=True, **rule).changed == 567


def test_filters_lists_and_indexes_select_the_keys(anywhere):
    app, options = anywhere.app, {"max_length": 1, "keep": "tail"}
    for key in "abcd":
        app.rpush(key, *range(3000 if key == "d" else 3))
    app.sadd("index", "b")
    assert keysweep.trim(anywhere.url, Selection(keys_from=["a", "gone"]), **options).changed == 2
    assert keysweep.trim(anywhere.url, Selection(index="index"), **options).changed == 2
    big = Selection(all=True, larger_than=5000)  # it gets smaller than that on the way
    assert keysweep.trim(anywhere.url, big, **options).changed == 2999
    assert [app.llen(key) for key in "abcd"] == [1, 1, 3, 1]


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_a_list_loses_only_its_old_end_while_others_push_and_pop(server, tmp_path, saved):
    app, stop, popped = server.client(), threading.Event(), []
    app.rpush("q", *range(20_000))

    def work():
        for n in range(20_000, 10**9):
            if stop.is_set():
                return
            popped.append(app.pipeline().rpush("q", n).lpop("q").execute()[1])

    (worker := threading.Thread(target=work)).start()
    try:
        undo = tmp_path / "undo" if saved else None
        result = keysweep.trim(
            server.url, "q", max_length=500, keep="tail", backup=undo, pace=Pace(**QUICK)
        )
    finally:
        stop.set()
        worker.join()
    end = 20_000 + len(popped)
    assert (result.status, result.changed) == ("complete", 19_500)
    assert list(map(int, app.lrange("q", 0, -1))) == list(range(end - 500, end))
    if saved:
        assert keysweep.restore(server.url, undo).changed == 19_500
        left = sorted(set(range(end)) - set(map(int, popped)))
        assert list(map(int, app.lrange("q", 0, -1))) == left


@pytest.mark.slow
@pytest.mark.parametrize(
    ("anywhere", "keep"), [("server", "head"), ("cluster", "tail")], indirect=["anywhere"]
)
def test_a_backup_puts_entries_back_in_order_and_once(anywhere, tmp_path, keep):
    app, url, undo = anywhere.app, anywhere.url, tmp_path / "undo"
    lists = {"k:long": range(3000), "k:same": ["x"] * 50, "k:\xff": [b"", b"\xff", b"", 1] * 9}
    for key, entries in lists.items():
        app.rpush(key, *entries)
    app.zadd("k:zset", {n: n / 3 if n else float("-inf") for n in range(2000)})

    def held():
        return [app.lrange(key, 0, -1) for key in lists], app.zrange(
            "k:zset", 0, -1, withscores=True
        )

    before, options = held(), {"max_length": 10, "keep": keep, "backup": undo, "resume": True}
    first = keysweep.trim(url, "k:*", pace=Pace(max_keys=1234, **QUICK), **options)
    removed = first.changed + keysweep.trim(url, "k:*", pace=Pace(**QUICK), **options).changed
    assert (first.changed, removed) == (1234, 2990 + 40 + 26 + 1990)
    assert len(list(keysweep.list_backup(undo))) == 4
    assert keysweep.restore(url, undo, dry_run=True).would_change == removed
    assert keysweep.restore(url, undo, "k:same").changed == 40
    assert keysweep.restore(url, undo, resume=True, pace=Pace(max_keys=2500)).changed == 2500
    (app.lpush if keep == "head" else app.rpush)("k:long", "new")
    assert keysweep.restore(url, undo, resume=True).changed == removed - 2540
    app.lrem("k:long", 1, "new")
    assert keysweep.restore(url, undo).changed == 0
    assert held() == before


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_lost_reply_neither_doubles_nor_loses_a_lists_entries(
    server, stack, tmp_path, is_applied
):
    app, undo, cuts = server.redis, tmp_path / "undo", []
    app.rpush("q", *range(2000))
    app.expire("q", 5000)

    def dropping(command, forward):
        if command[0] == b"EVAL" and b"cut" in command[2:]:
            cuts.append(command)
            if len(cuts) == 3:
                if is_applied:
                    forward(command)
                raise ConnectionError
        return forward(command)

    url = stack.enter_context(Quirk(server, dropping)).url
    assert keysweep.trim(url, "q", max_length=0, keep="head", backup=undo, pace=Pace(**QUICK))
    assert (len(cuts) > 3, server.keys()) == (True, set())
    assert "Restored 2,000 entries" in cli("restore", undo, "-y", "-u", server.url).stdout
    assert (list(map(int, app.lrange("q", 0, -1))), app.ttl("q") > 4000) == (
        list(range(2000)),
        True,
    )


def test_several_databases_are_trimmed_and_restored(server, tmp_path):
    clients, options = [server.client(db=db) for db in (0, 2)], {"all_dbs": True}
    for client in clients:
        client.rpush("log", *range(10))
    result = keysweep.trim(
        server.url, "log", max_length=4, keep="tail", backup=tmp_path / "undo", **options
    )
    assert (result.changed, result.in_keys, [each.llen("log") for each in clients]) == (
        12,
        2,
        [4, 4],
    )
    assert keysweep.restore(server.url, tmp_path / "undo").changed == 12
    assert [list(map(int, each.lrange("log", 0, -1))) for each in clients] == [list(range(10))] * 2


def test_a_plan_and_a_policy_hold(server, tmp_path):
    app, plan, target = server.redis, tmp_path / "plan.toml", ["-u", server.url]
    for key in ("log:1", "log:2", "log:audit"):
        app.rpush(key, *range(100))
    (policy := tmp_path / "policy").write_text('version = 1\nprotected = ["log:audit"]')
    trimming = ["trim", "log:*", "--max-length", 10, "--keep", "tail", "--policy", policy, *target]
    assert "more than 179" in cli(*trimming, "--max-matches", 179, "-y", code=2).stderr
    cli(*trimming, "--plan", plan)
    app.rpush("log:1", *range(500))
    assert "max_matches" in cli("apply", plan, "-y", *target, code=2).stderr
    app.ltrim("log:1", 0, 99)
    assert cli_json("apply", plan, "-y", *target)["changed"] == 180
    assert [app.llen(key) for key in ("log:1", "log:2", "log:audit")] == [10, 10, 100]


def test_with_nothing_due_the_preview_lists_no_key(server):
    server.redis.rpush("log:web", 1, 2)
    said = cli("trim", "log:*", "--max-length", 5, "--keep", "tail", "-y", "-u", server.url).stderr
    assert ("none in the selected keys" in said, "log:web" in said) == (True, False)
