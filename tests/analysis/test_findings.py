"""Each finding appears when it should, and its command selects just its keys."""

import json
import re
import shlex
import subprocess
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import keysweep
from bench.servers import until
from keysweep import Selection
from keysweep.analysis.timeline import Timeline
from rig import KEYSWEEP, cli, cli_json


def findings(server, selection="*"):
    found = keysweep.audit(server.url, selection, full=True).findings
    assert [f.cost_bytes for f in found] == sorted((f.cost_bytes for f in found), reverse=True)
    return {finding.kind: finding for finding in found}


@pytest.fixture(autouse=True)
def _backups_go_to_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decided(finding):
    """With the change that its text describes, in place of the listing."""
    operation, more = re.search(
        r"`(\w+)` in place of `scan`, and add `(.*?)`", finding.reason
    ).groups()
    more = more.replace("DURATION", "7d")
    return replace(finding, command=f"{finding.command.replace('scan', operation, 1)} {more}")


def run(server, finding):
    """Through a real shell, as it would be pasted."""
    command = finding.command.replace("keysweep", shlex.join(KEYSWEEP), 1)
    more = f" --json -u {server.url}" + ("" if "keysweep scan" in finding.command else " --yes")
    done = subprocess.run(["sh", "-c", command + more], capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert result["matched"] == finding.keys
    return result


def write(server, names, **options):
    pipe = server.redis.pipeline(transaction=False)
    for name in names:
        pipe.set(name, "x", **options)
    pipe.execute()


def permanent(server):
    return {name for name, expiry in server.expiry_times().items() if expiry == -1}


@pytest.mark.parametrize("stem", [b"cart", b"-it's $(x) [a]*", b"\xff\n\x1b"])
def test_a_wiped_ttl(server, stem):
    names = [stem + b":%d" % n for n in range(50)]
    unrelated = {stem[:-1] + b"?x:count", b"other:" + stem + b":1"}
    write(server, names[5:], ex=3000)
    server.put(*names[:5], *unrelated)
    found = decided(findings(server)["lost-ttl"])
    assert ("KEEPTTL" in found.reason, "--ttl 1h" in found.command) == (True, True)
    assert run(server, found)["changed"] == 5
    assert permanent(server) == unrelated


def test_disposable_keys_and_no_others(server):
    server.fill(session=20, user=20)
    server.put("session:count", "session:1:index", "cache:version", "sessions", "block:1")
    found = keysweep.audit(server.url).findings
    (disposable,) = [finding for finding in found if finding.kind == "no-ttl"]
    run(server, decided(disposable))
    assert len(permanent(server)) == 25


def test_commands_stay_inside_what_was_audited(server):
    server.fill(session=30)
    narrow = Selection("*:1*", exclude="*:11", regex="(?i)SESSION:1[0-5]$")
    assert run(server, decided(findings(server, narrow)["no-ttl"]))["changed"] == 5
    assert server.keys("session:1[02-5]").isdisjoint(permanent(server))


def test_commands_name_the_server_but_no_password(server):
    server.fill(session=5)
    url = server.user("~* +@all").replace(":pw@", ":p%77@")
    (finding,) = cli_json("audit", "-u", url, "-n", 0)["findings"]
    assert finding["command"].endswith(f"-u redis://narrow:@{server.address} -n 0")
    (finding,) = cli_json("audit", "-p", server.port, "--user", "narrow", "-a", "pw")["findings"]
    assert finding["command"].endswith(f"-p {server.port} --user narrow")
    assert cli_json(*shlex.split(finding["command"])[1:], "-a", "pw")["matched"] == 5


def test_old_generations(server):
    write(server, [f"cache:v{v}:product:{n}" for v in (1, 9, 10) for n in range(10)], ex=99)
    server.put("cache:v1", *(f"account:v{v}:{n}" for v in (1, 2) for n in range(10)))
    found = findings(server)["old-generation"]
    assert found.shapes == ("cache:v1:*", "cache:v9:*")
    assert run(server, decided(found))["changed"] == 20
    assert len(server.keys("cache:v10:*")) == 10
    assert cli_json("restore", "FILE", "-yu", server.url)["changed"] == 20


def test_live_or_permanent_keys_are_no_old_generation(server):
    write(server, [f":1:session:{n}" for n in range(100)] + [":2:foo", "app:v2:lock:1"], ex=99)
    write(server, [f"cache:v1:a:{n}" for n in range(100)] + ["cache:v2:a:1"], ex=99)
    server.fill(**{"app:v1:order": 20})
    assert "old-generation" not in findings(server)
    write(server, [f":{version}:page:{n}" for version in (1, 2) for n in range(10)], ex=99)
    assert run(server, decided(findings(server)["old-generation"]))["changed"] == 10
    assert server.keys(":1:page:*") == set()


def test_named_keys_among_words_are_only_listed(server):
    write(server, [f"code:{a}{b}ra{c}" for a in "bdklm" for b in "aeiou" for c in "nmst"], ex=99)
    server.put("code:counter")
    assert run(server, findings(server)["lost-ttl"])["keys"] == ["code:counter"]


def test_named_entries_make_one_finding(server):
    server.put("cache:home", "cache:about", "cache:prices")
    (found,) = keysweep.audit(server.url).findings
    assert run(server, decided(found))["changed"] == 3


@pytest.mark.parametrize("lazy", ["no", "yes"])
def test_big_keys_and_lazy_freeing(start, lazy):
    server = start(*(f"lazyfree-lazy-{job} {lazy}" for job in ("expire", "eviction", "user-del")))
    server.fill(blob=20)
    assert findings(server) == {}
    server.redis.set("blob:4242", "x" * 2_000_000)
    server.redis.sadd("board:1", *(f"member{n}" for n in range(10_000)))
    found = findings(server)
    assert ("lazy-freeing-off" in found) == (lazy == "no")
    assert "blob:####, a string of 2" in found["big-keys"].reason
    assert run(server, found["big-keys"])["keys"] == ["blob:4242"]


def test_an_expiry_storm(server):
    write(server, [f"page:{n}" for n in range(8000)], exat=int(time.time()) + 3600)
    write(server, [f"cart:{n}" for n in range(500)], ex=100)
    before = server.expiry_times()
    storm = findings(server)["expiry-storm"]
    server.redis.set("page:9000", "written after the audit", ex=60)
    run(server, storm)
    assert server.redis.ttl("page:9000") <= 60
    server.redis.delete("page:9000")
    assert all(expiry >= before[name] for name, expiry in server.expiry_times().items())
    assert findings(server) == {}


def test_a_storm_across_two_seconds_is_found_with_its_time(server):
    start = int(time.time()) + 3600
    write(server, [f"page:{n}" for n in range(1700)], exat=start)
    write(server, [f"page:{n}" for n in range(1700, 3400)], exat=start + 1)
    storm = findings(server)["expiry-storm"]
    said = datetime.strptime(storm.title[-23:], "%Y-%m-%d %H:%M:%S UTC").replace(tzinfo=UTC)
    assert (storm.keys, said.timestamp()) == (3400, pytest.approx(start, abs=1))


@pytest.mark.parametrize("steady", [0, 1000, 2500])
def test_a_storm_is_found_wherever_the_second_begins(steady):
    for early in range(0, 3001, 100):
        timeline = Timeline()
        timeline.by_second.update(dict.fromkeys(range(80, 120), steady))
        assert timeline.storms(3000, 1) == []
        timeline.by_second[100] += early
        timeline.by_second[101] += 3000 - early
        (storm,) = timeline.storms(3000, 1)
        assert 100 <= storm.first_s <= storm.last_s <= 101


@pytest.mark.parametrize(
    ("index", "template"), [("cache:tags:{}", "'{}'"), ("user:{}:sessions", "'session:{}'")]
)
def test_an_index_gets_no_ttl_advice(server, index, template):
    write(server, [f"session:{n}" for n in range(20)], ex=3000)
    for n in range(5):
        server.redis.sadd(index.format(n), "session:1")
    (found,) = findings(server).values()
    server.redis.sadd(index.format(0), "gone")
    advised = re.search(r"`keysweep (members --keys .*?)`", found.reason)[1]
    assert advised.endswith(f"--dangling {template}")
    server.put("session:session:1")
    assert cli(*shlex.split(advised), "-u", server.url).stdout == f"{index.format(0)}\tgone\n"
    assert len(run(server, found)["keys"]) == 5
    assert (
        index.format("<int>")
        not in keysweep.audit(server.url, suggest_policy=True).suggested_policy
    )


def test_a_big_list_leads_to_a_dry_run_of_trim(server):
    server.redis.rpush("log:1", *["x" * 1000] * 3000)
    found = findings(server)["big-keys"]
    _, _, *selection = shlex.split(found.command)
    options = re.search(r"`(--type .*?)`", found.reason)[1].split()
    assert (
        "would remove 2,000 entries" in cli("trim", *selection, *options, "-u", server.url).stdout
    )


def test_ttl_advice_leaves_out_the_indexes_of_a_shape(server):
    server.fill(cache=10)
    server.redis.sadd("cache:77", "cache:1")
    server.redis.zadd("rl:77", {"request": 1})
    for found in keysweep.audit(server.url).findings:
        run(server, decided(found) if found.kind == "no-ttl" else found)
    assert permanent(server) == {b"cache:77"}


FLAWED = {
    "serialiser-header": b"\xac\xed\x00\x05t\x00\x06user:1",
    "json-name": b'query:{"a": 1}',
    "url-name": b"page:https://shop.example/a",
    "raw-input": b"search:<b>",
    "spaces": b"city:New York",
    "long-name": b"blob:" + b"z" * 300,
    "no-namespace": str(uuid.UUID(int=1 << 127)).encode(),
    "mixed-case": b"User:1",
}


@pytest.mark.parametrize("kind", FLAWED)
def test_a_flawed_name(server, kind):
    server.fill(user=20)
    server.put(FLAWED[kind])
    found = findings(server)
    assert (list(found), found[kind].keys) == ([kind], 1)
    listed = cli(*shlex.split(found[kind].command)[1:], "-u", server.url).stdout
    cli("delete", "--keys-from", "-", "-y", "-u", server.url, input=listed)
    assert server.keys() == server.keys("user:*")


@pytest.mark.parametrize(
    ("policy", "room", "kinds"),
    [
        ("noeviction", 5, set()),
        ("noeviction", 1.1, {"noeviction-near-limit"}),
        ("volatile-lru", 5, {"volatile-few-ttls"}),
        ("allkeys-lfu", 5, {"allkeys-permanent"}),
        ("allkeys-lru", 0.9, {"allkeys-permanent", "evicting"}),
    ],
)
def test_maxmemory_against_the_data(server, policy, room, kinds):
    server.fill(account=20_000)
    limit = int(server.info("memory").number("used_memory") * room)
    server.call("CONFIG", "SET", "maxmemory-policy", policy)
    server.call("CONFIG", "SET", "maxmemory", limit)
    if room < 1:
        server.fill(account=20_000)
    assert findings(server).keys() == kinds


def test_expired_keys_that_hold_memory(program, start):
    is_old = start().version < (7,)
    server = start() if is_old else start("enable-debug-command yes")
    server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
    write(server, [f"code:{n}" for n in range(1000)], px=1)
    server.redis.set("clock:1", 1, px=5)
    until(lambda: not server.redis.exists("clock:1"))
    assert findings(server)["expired-in-memory"].keys == 1000
