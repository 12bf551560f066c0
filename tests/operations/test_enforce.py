"""`enforce`: every rule of a policy in one scan."""

import asyncio
import shlex
import time

import pytest

import keysweep
from keysweep import Hooks, Pace, RefusedError, aio
from quirks import HANG_UP, Quirk, changes_keys
from rig import cli, cli_json, one_line

HOUR_MS = 3_600_000
RULES = """\
[[rule]]
match = "session:*"
except = ["session:count"]
max_ttl = "1h"

[[rule]]
match = "tmp:*"
delete = true
"""


@pytest.fixture
def write(tmp_path):
    def policy(rules=RULES, top=""):
        path = tmp_path / "policy.toml"
        path.write_text(f"version = 1\n{top}\n{rules}")
        return path

    return policy


def untidy(server):
    server.fill(session=300, tmp=200, user=100)
    server.put("session:count")
    server.redis.set("session:long", 1, ex=7200)
    server.redis.set("session:fine", 1, ex=3590)
    return server


def rows(verdict):
    return {row.rule: (row.changed, row.entries, row.violations) for row in verdict.rules}


def state(server):
    """Expiry times are left out, since Redis 6.2 only tells them to about a millisecond."""
    redis = server.redis
    read = {
        b"string": redis.get,
        b"set": redis.smembers,
        b"hash": redis.hgetall,
        b"list": lambda key: redis.lrange(key, 0, -1),
        b"zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
        b"stream": redis.xlen,
    }
    return {
        k: (read[redis.type(k)](k), redis.ttl(k) > 0, redis.ttl(k) > 3600) for k in server.keys("*")
    }


@pytest.mark.promise(1)
def test_the_keys_obey_after_one_scan_and_check_passes(server, write):
    policy, previews = write(), []
    untidy(server)
    fine_ms = server.redis.pttl("session:fine")
    before = state(server)
    dry = keysweep.enforce(server.url, policy, dry_run=True)
    assert (dry.would_change, state(server)) == (501, before)
    assert rows(keysweep.check(server.url, policy)) == {
        "session:*": (0, 0, 301),
        "tmp:*": (0, 0, 200),
    }

    done = keysweep.enforce(server.url, policy, hooks=Hooks(on_preview=previews.append))
    assert previews[0].rules == {"session:* (line 3: max_ttl)": 301, "tmp:* (line 8: delete)": 200}
    assert (previews[0].matches, done.changed, done.passed) == (501, 501, True)
    assert rows(done) == rows(dry) == {"session:*": (301, 0, 0), "tmp:*": (200, 0, 0)}
    assert [node.walks for node in done.nodes] == [1]
    ttls = [server.redis.pttl(key) for key in server.keys("session:[0-9l]*")]
    assert 0.85 * HOUR_MS < min(ttls) < 0.91 * HOUR_MS < 0.97 * HOUR_MS < max(ttls) <= HOUR_MS
    assert fine_ms - 60_000 < server.redis.pttl("session:fine") <= fine_ms
    assert (server.redis.ttl("session:count"), len(server.keys("user:*"))) == (-1, 100)
    assert not server.keys("tmp:*")
    cli("check", "--policy", policy, "-u", server.url)
    assert asyncio.run(aio.enforce(server.url, policy)).changed == 0


def test_the_lowest_max_ttl_wins_and_a_rule_may_delete_a_part_of_anothers_keys(server, write):
    policy = write("""
[[rule]]
match = "c:*"
max_ttl = "1d"
[[rule]]
match = "c:short:*"
max_ttl = "1h"
require_ttl = false
[[rule]]
match = "c:old:*"
delete = true
[[rule]]
match = "free:*"
max_ttl = "1h"
require_ttl = false
""")
    server.put("c:1", "c:short:1", "c:old:1", "free:1")
    assert keysweep.enforce(server.url, policy).changed == 3
    ttls = [server.redis.ttl(key) for key in ("c:1", "c:short:1", "c:old:1", "free:1")]
    assert (ttls[0] > 3600, 3000 < ttls[1] <= 3600, ttls[2:]) == (True, True, [-2, -1])
    assert keysweep.check(server.url, policy)


def test_what_cannot_be_mended_is_exit_4_and_in_the_metrics(server, write, tmp_path):
    top = 'namespaces = ["session", "tmp"]\nprotected = ["session:7", "tmp:7"]\nmax_size = "10KB"'
    where = ("--policy", write(top=top), "-u", untidy(server).url)
    server.redis.mset({"session:big": "x" * 20_000, "tmp:big": "x" * 20_000})
    done = cli_json("enforce", "-y", "--metrics-file", tmp_path / "m.prom", *where, code=4)
    left = sorted((each["kind"], each["keys"]) for each in done["violations"])
    assert left == [("missing-ttl", 1), ("namespace", 100), ("too-large", 1)]
    assert (done["skipped"], done["passed"]) == ({"protected by the policy": 2}, False)
    assert (server.redis.ttl("session:7"), set(server.keys("tmp:*"))) == (-1, {b"tmp:7"})
    checked = cli_json("check", *where, code=4)
    assert sorted((each["kind"], each["keys"]) for each in checked["violations"]) == left
    metrics = (tmp_path / "m.prom").read_text()
    assert 'keysweep_rule_changes{name="m",operation="enforce",rule="tmp:*"} 200.0' in metrics
    assert (
        'keysweep_rule_violations{name="m",operation="enforce",rule="namespaces"} 100.0' in metrics
    )


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ('match = "*:tmp"\ndelete = true', "line 5, delete: a rule that deletes keys or entries"),
        ('match = "<id>:log"\nmax_length = 5', "needs a literal prefix"),
        ('match = "a:*"\ndelete = true\nmax_ttl = "1h"', "delete contradicts max_ttl"),
        ('match = "a:*"\nmax_age = "1h"\nkeep = "head"', "keep goes with max_length"),
        (
            'match = "a:*"\nmax_length = 5\nmax_age = "1h"\nscore_unit = "negative-seconds"',
            "max_length keeps the highest scores",
        ),
        ('match = "a:*"\ndangling = "job"', "must have exactly one {}"),
        ('match = "safe:old:*"\ndelete = true', "which are protected"),
        (
            'match = "a:*"\ndelete = true\n[[rule]]\nmatch = "a:<int>:b"\nmax_ttl = "1d"',
            "the rules at lines 3 and 6 contradict each other",
        ),
        (
            'match = "q:*:log"\nmax_length = 5\nkeep = "head"\n'
            '[[rule]]\nmatch = "q:eu:*"\nmax_length = 9\nkeep = "tail"',
            "lines 3 and 7 contradict each other",
        ),
    ],
)
def test_a_wrong_rule_is_refused_before_any_server_is_asked(write, tmp_path, rules, complaint):
    policy = write(f"[[rule]]\n{rules}", 'protected = ["safe"]')
    for call in (keysweep.enforce, keysweep.check):
        with pytest.raises(RefusedError) as refusal:
            call(f"unix://{tmp_path}/none.sock", policy)
        assert complaint in str(refusal.value)


def test_a_refusal_names_the_setting_and_no_flag(server, write):
    policy = write('[[rule]]\nmatch = "a:*"\nmax_ttl = "0s"')
    refusal = cli("check", "--policy", policy, "-u", server.url, code=2).stderr
    assert "max_ttl must be" in " ".join(refusal.split())


@pytest.mark.promise(5)
def test_one_backup_undoes_it_after_a_resume(server, write, tmp_path):
    untidy(server).redis.sadd("tmp:big", *range(20_000))
    before = state(server)
    words = ("enforce", "--policy", write(), "-y", "--backup", tmp_path / "undo")
    words += ("-n", 0, "-u", server.url)
    first = cli_json(*words, "--max-keys", 120, code=3)
    assert first["changed"] == sum(row["changed"] for row in first["rules"]) == 120
    done = cli(*words, "--resume")
    assert "cannot bring back a key that has expired" in " ".join(done.stderr.split())
    assert keysweep.check(server.url, write())
    undo = done.stdout.partition("keysweep restore")[2].partition("record")[0]
    cli("restore", *shlex.split(undo), "-y")
    assert state(server) == before


def test_a_plan_holds_the_rules_and_max_matches_counts_only_changes(server, write, tmp_path):
    policy, plan, at = write(top='max_size = "10KB"'), tmp_path / "plan.toml", ("-u", server.url)
    untidy(server).redis.set("user:big", "x" * 20_000)
    refused = cli("enforce", "--policy", policy, "-y", "--max-matches", 500, *at, code=2)
    assert "more than 500 keys" in refused.stderr
    cli("enforce", "--policy", policy, "--plan", plan, "--max-matches", 501, *at)
    text = policy.read_text()
    policy.write_text(text.replace("tmp:*", "user:*"))
    assert "the policy has changed" in one_line("apply", plan, "-y", *at, code=2)
    policy.write_text(text)
    assert cli_json("apply", plan, "-y", *at, code=4)["changed"] == 501


def test_several_databases_add_up(server, write, tmp_path):
    untidy(server)
    other = server.client(db=2)
    other.mset({"tmp:1": 1, "session:1": 1})
    done = keysweep.enforce(server.url, write(), all_dbs=True, backup=tmp_path / "undo")
    assert rows(done) == {"session:*": (302, 0, 0), "tmp:*": (201, 0, 0)}
    assert [part.changed for part in done.parts] == [501, 2]
    assert keysweep.restore(server.url, tmp_path / "undo").changed == 503
    assert (other.get("tmp:1"), other.ttl("session:1")) == (b"1", -1)


@pytest.mark.promise(3)
def test_keys_that_would_expire_in_a_storm_are_changed_slowly(server, write):
    server.fill(session=30_000)
    policy = write('[[rule]]\nmatch = "session:*"\nmax_ttl = "10s"')
    done = keysweep.enforce(server.url, policy, pace=Pace(max_keys=600))
    assert any("at most 1,000 keys a second" in note for note in done.notes)
    assert (done.changed, done.seconds > 0.5) == (600, True)


@pytest.mark.promise(9)
def test_a_suggested_policy_gives_enforce_nothing_to_do(server, tmp_path):
    server.fill(cache=50)
    for n in range(50):
        server.redis.set(f"session:{n}", 1, ex=600)
    policy = tmp_path / "suggested.toml"
    policy.write_text(keysweep.audit(server.url, suggest_policy=True).suggested_policy)
    assert 'match = "cache' not in policy.read_text()
    server.put("session:100")  # meant to stay
    server.redis.set("session:101", 1, ex=86_400)  # "remember me"
    done = keysweep.enforce(server.url, policy)
    assert (done.changed, [each.kind for each in done.violations]) == (0, ["missing-ttl"])


ENTRY_RULES = """\
[[rule]]
match = "events:*"
max_age = "1d"
score_unit = "seconds"

[[rule]]
match = "log:*"
max_length = 10
keep = "head"
max_size = "5KB"
max_ttl = "1h"

[[rule]]
match = "index:*"
dangling = "job:{}"

[[rule]]
match = "job:1??"
delete = true
"""


def with_entries(put, redis_of):
    now = int(time.time())
    put(*(f"job:{n}" for n in range(200)))
    for n in range(20):
        redis_of(f"index:{n}").sadd(f"index:{n}", *range(n, 220, 20))
        redis_of(f"log:{n}").lpush(f"log:{n}", *(f"{at:0100}" for at in range(110)))
    scores = {"old": now - 200_000, "nearly": now - 86_000, "new": now}
    redis_of("events:z").zadd("events:z", scores)
    for at in scores.values():
        redis_of("events:s").xadd("events:s", {"at": at}, id=f"{at * 1000}-0")


ENTRY_ROWS = {
    "events:*": (2, 2, 0),
    "log:*": (20, 2000, 0),  # each is trimmed and gets a TTL, and counts once
    "index:*": (20, 120, 0),  # 100 of them only once their keys have been deleted
    "job:1??": (100, 0, 0),
}


@pytest.mark.promise(2)
def test_entries_are_trimmed_and_pruned_and_all_but_a_streams_come_back(server, write, tmp_path):
    with_entries(server.put, lambda key: server.redis)
    policy, before = write(ENTRY_RULES), state(server)
    checked = keysweep.check(server.url, policy)
    assert sorted((each.kind, each.keys) for each in checked.violations) == [
        ("dangling", 20),
        ("missing-ttl", 20),
        ("to-delete", 100),
        ("too-large", 20),
        ("untrimmed", 2),
        ("untrimmed", 20),
    ]
    assert checked.matched == len(before)
    assert keysweep.enforce(server.url, policy, dry_run=True).would_change == 2142
    assert state(server) == before

    done = keysweep.enforce(server.url, policy, backup=tmp_path / "undo")
    assert (rows(done), done.changed, done.passed) == (ENTRY_ROWS, 2242, True)
    assert any("stream cannot be brought back" in note for note in done.notes)
    assert server.redis.lrange("log:0", 0, 0) == [b"%0100d" % 109]
    assert keysweep.check(server.url, policy)
    summary = cli("restore", tmp_path / "undo", "-y", "-u", server.url).stdout
    assert "2,241 items" in summary
    assert "entries" in summary
    assert state(server) == before | {b"events:s": (2, False, False)}


@pytest.mark.promise(2)
def test_every_kind_of_rule_in_a_cluster(cluster, write, tmp_path):
    with_entries(cluster.put, lambda key: cluster.owner_of(key).redis)
    url, policy = cluster.primaries[0].url, write(ENTRY_RULES)
    assert keysweep.enforce(url, policy, "index:3", dry_run=True).would_change == 1
    done = keysweep.enforce(url, policy, backup=tmp_path / "undo")
    assert (rows(done), done.passed) == (ENTRY_ROWS, True)
    assert keysweep.check(url, policy)
    assert keysweep.restore(url, tmp_path / "undo").changed == 2241


def test_check_allows_for_entries_that_have_only_just_grown_too_old(server, write):
    server.redis.zadd("events:z", {"just": time.time() - 86_500})
    policy = write(ENTRY_RULES)
    assert keysweep.check(server.url, policy)
    assert keysweep.enforce(server.url, policy).changed == 1


def test_entries_that_must_stay_are_violations(server, write):
    policy = write('[[rule]]\nmatch = "q:*"\nmax_length = 1\n' + ENTRY_RULES)
    server.redis.rpush("q:list", 1, 2)
    server.redis.zadd("events:leaders", {"ann": 5})
    for _ in range(3):
        server.redis.xadd("q:stream", {"a": 1})
    server.redis.xgroup_create("q:stream", "mailers", 0)
    before = state(server)
    for call in (keysweep.enforce, keysweep.check):
        verdict = call(server.url, policy)
        assert (verdict.status, verdict.passed, state(server)) == ("complete", False, before)
        assert (rows(verdict)["q:*"], rows(verdict)["events:*"]) == ((0, 0, 2), (0, 0, 1))
        assert any("mailers" in each.reason for each in verdict.violations)


def test_a_wrong_template_refuses_every_rule_and_a_plan_counts_entries(server, write, tmp_path):
    with_entries(server.put, lambda key: server.redis)
    before, plan = state(server), tmp_path / "plan.toml"
    words = ("enforce", "-y", "-u", server.url, "--policy")
    refused = cli(*words, write(ENTRY_RULES.replace("job:{}", "jbo:{}")), "--all", code=2)
    assert "the rule for index:*, at line 15" in refused.stderr
    cli(*words, write(ENTRY_RULES), "--plan", plan)
    assert state(server) == before
    first = cli_json("apply", plan, "-y", "--max-keys", 500, "-u", server.url, code=3)
    rest = cli_json("apply", plan, "-y", "--resume", "-u", server.url)
    assert (first["changed"], rest["changed"]) == (500, 1742)


@pytest.mark.parametrize("rule", ["max_length = 1", 'dangling = "job:{}"'])
def test_a_plan_takes_no_entries_from_a_shape_that_appears_late(server, write, tmp_path, rule):
    server.put("job:3", "job:4")
    for n in range(20):
        server.redis.zadd(f"log:{n}", {1: 1, 3: 3})
    server.redis.zadd("log:tidy:today", {4: 4})
    policy, plan = write(f'[[rule]]\nmatch = "log:*"\n{rule}'), tmp_path / "plan.toml"
    keysweep.enforce(server.url, policy, plan=plan)

    def confirm(preview):
        server.redis.zadd("log:audit:trail", {1: 1, 3: 3})
        return True

    done = keysweep.apply(server.url, plan, hooks=Hooks(confirm=confirm))
    assert (done.changed, server.redis.zcard("log:audit:trail")) == (20, 2)
    assert done.status == "incomplete"
    assert done.failed == {"their shape is not in the plan; make a new one": 1}


@pytest.mark.promise(1)
@pytest.mark.parametrize(
    ("type", "first", "second"),
    [
        ("list", 'max_length = 2\nkeep = "head"', 'max_length = 1\nkeep = "tail"'),
        ("zset", 'dangling = "a:{}"', 'dangling = "b:{}"'),
        ("zset", 'max_age = "1d"\nscore_unit = "negative-seconds"', "max_length = 1"),
    ],
)
def test_a_key_under_two_rules_that_contradict_each_other_keeps_its_entries(
    server, write, type, first, second
):
    now = time.time()
    server.put("a:1", "a:2", "b:2", "b:3")
    for key in ("q:eu:log", "q:us:log"):
        if type == "list":
            server.redis.rpush(key, 1, 2, 3)
        else:
            server.redis.zadd(key, {n: n - now for n in (1, 2, 3)})
    before = state(server)
    policy = write(
        f'[[rule]]\nmatch = "q:eu:<id>"\n{first}\n[[rule]]\nmatch = "q:<id>:log"\n{second}'
    )
    for call in (keysweep.enforce, keysweep.check):
        verdict = call(server.url, policy)
        assert [row.violations for row in verdict.rules] == [1, 1]
        assert all("rules at lines 3 and" in each.reason for each in verdict.violations)
    assert [key for key, now in state(server).items() if now != before[key]] == [b"q:us:log"]


@pytest.mark.promise(5)
def test_a_list_under_two_lengths_comes_back_whole(server, write, tmp_path):
    server.redis.rpush("log:big", *range(5000))
    before = state(server)
    rule = '[[rule]]\nmatch = "{}"\nmax_length = {}\nkeep = "tail"\n'
    policy = write(rule.format("log:*", 20) + rule.format("log:b*", 5))
    dry = keysweep.enforce(server.url, policy, dry_run=True)
    done = keysweep.enforce(server.url, policy, backup=tmp_path / "undo")
    assert keysweep.check(server.url, policy)
    assert keysweep.restore(server.url, tmp_path / "undo")
    assert state(server) == before
    assert rows(dry) == rows(done) == {"log:*": (0, 0, 0), "log:b*": (1, 4995, 0)}


def test_the_notes_hold_for_a_selection_and_for_a_policy_that_is_named_twice(
    server, write, monkeypatch
):
    policy = write(top='protected = ["user"]')
    monkeypatch.setenv("KEYSWEEP_POLICY", str(policy))
    done = keysweep.enforce(untidy(server).url, policy, "tmp:*")
    assert (done.changed, done.notes) == (200, ("The policy protects user.",))


def test_keys_whose_change_had_no_reply_are_still_counted(server, write):
    server.fill(session=50)
    lost = []

    def losing(command, forward):
        reply = forward(command)
        if changes_keys(command) and not lost:
            lost.append(command)
            return HANG_UP
        return reply

    with Quirk(server, losing) as proxy:
        verdict = keysweep.enforce(proxy.url, write())
    assert (len(lost), verdict.passed, verdict.matched) == (1, True, 50)
