"""Each ACL in the manual is enough for its job, on one server and in a cluster."""

import re
import shlex
from pathlib import Path

import pytest
import redis

from bench.servers import until
from rig import cli, cli_json
from scene import start_sentinels

DOCS = Path(__file__).parents[2] / "docs"
TABLE = (DOCS / "permissions.md").read_text().partition("## What is sent")[0]
RULES = {
    job: rules.replace("\\|", "|")
    for job, rules in re.findall(r"(?m)^\| (.*?) \| `(.*?)` \|$", TABLE)
}
KEYS = 300


def row(start):
    (job,) = [job for job in RULES if job == start] or [j for j in RULES if j.startswith(start)]
    return job


DELETE, TTLS, RESTORE = row("`delete`"), row("`expire`"), row("`restore`")
FILTERS, BACKUP, INDEX = row("for filters, "), row("for `delete --backup`"), row("for `--index`, ")
INDEX_BACKUP, IDLE = row("for `--index` with"), row("for `--idle-over`")
REPLICA, FULL, DB = row("on a replica"), row("for all"), row("in a database")
CLUSTER, CLUSTER_INDEX = row("in a cluster"), row("for `--index` in")
QUICK, BIG, FIELD_TTLS = row("for a quicker"), row("for [big values]"), row("on Redis 7.4")
RENAME, COMPARE = row("`rename`"), row("for `restore --from")
STREAMS = row("for big streams")
CONTENTS, MEMBERS = row("for filters on"), row("`members`")
SAVED_MEMBERS = [MEMBERS, row("for `members --dangling`"), FIELD_TTLS]
TRIM = row("`trim`")
SAVED_TRIM = [TRIM, row("for `trim --backup`")]
# Each job's commands in order: the rows that it needs, its arguments, and how many keys it matches.
JOBS = {
    "scan": [
        ([row("`scan`")], "scan session:*", KEYS),
        ([row("`scan`")], "delete session:* --dry-run", KEYS),
    ],
    "audit": [
        ([row("`audit`")], "audit --full session:*", KEYS),
        ([row("`audit`")], "check session:* --policy policy.toml", KEYS),
    ],
    "filters": [
        ([DELETE, FILTERS], "delete session:* --no-ttl --type string --larger-than 1 -y", KEYS)
    ],
    "contents": [
        ([DELETE, FILTERS, CONTENTS], "delete session* --has-field session:1 -y", 1),
        ([DELETE, FILTERS, CONTENTS], "delete session:* --value-lacks user -y", KEYS),
    ],
    "idle": [
        ([DELETE, FILTERS, IDLE], "delete session:* --idle-over 1s --trust-idle-time -y", KEYS)
    ],
    "list": [([DELETE, row("for `--keys-from`")], "delete --keys-from list -y", 2)],
    "ttls": [
        ([TTLS], "expire session:* --ttl 1h --backup a -y", KEYS),
        ([TTLS], "persist session:* --backup b -y", KEYS),
        ([TTLS], "restore b -y", KEYS),
    ],
    "rename": [
        ([RENAME], "rename --from session:1 --to session:{session:1} session:1 -y", 1),
        ([RENAME, FILTERS], "rename --from session:{ --to session-{ --no-ttl --backup b -y", 1),
        ([RENAME], "restore b -y", 1),
    ],
    "backup": [
        ([DELETE, BACKUP], "delete session:* --backup a -y", KEYS),
        ([RESTORE], "restore a -y", KEYS),
        ([RESTORE, row("for `restore --replace`")], "restore a --replace -y", KEYS),
    ],
    "quick backup": [
        ([DELETE, BACKUP, QUICK], "delete session:* --backup a -y", KEYS),
        ([RESTORE, QUICK], "restore a -y", KEYS),
    ],
    "big values": [
        ([DELETE, BACKUP, BIG, STREAMS, FIELD_TTLS], "delete session-big:* --backup a -y", 6),
        ([RESTORE, BIG, STREAMS, FIELD_TTLS], "restore a -y", 6),
    ],
    "copy": [
        ([row("`backup`")], "backup session* --output a --touch-ok", KEYS + 3),
        ([RESTORE], "restore a --from session --to session2 -y", KEYS + 3),
        ([RESTORE, COMPARE], "restore a --from session --to session2 -y", KEYS + 3),
    ],
    "index": [
        ([DELETE, INDEX], "delete --index session-set -y", 2),
        ([DELETE, INDEX], "delete --index session-zset -y", 2),
    ],
    "index backup": [
        ([DELETE, INDEX, BACKUP, INDEX_BACKUP], "delete --index session-set --backup a -y", 2),
        ([DELETE, INDEX, BACKUP, INDEX_BACKUP], "delete --index session-zset --backup b -y", 2),
        ([RESTORE, INDEX_BACKUP], "restore a -y", 2),
        ([RESTORE, INDEX_BACKUP], "restore b -y", 2),
    ],
    "members": [([row("`members`")], "members session-zset session:* --delete -y", 2)],
    "members backup": [
        step
        for kind in ("hash", "set", "zset")
        for step in (
            (SAVED_MEMBERS, f"members session-{kind} --all --delete --backup {kind} -y", 2),
            (SAVED_MEMBERS, f"restore {kind} -y", 2),
            (SAVED_MEMBERS, f"members session-{kind} --dangling {{}}0 --delete -y", 0),
            (SAVED_MEMBERS, f"members session-{kind} --dangling {{}}x --all --delete -y", 2),
        )
    ],
    "many sets": [
        (SAVED_MEMBERS, "members --keys session-* --dangling {}x --all --delete --backup a -y", 6),
        (SAVED_MEMBERS, "restore a -y", 6),
        (SAVED_MEMBERS, "members --keys session-z* --older-than 1d --score-unit ms --delete -y", 1),
    ],
    "trim": [
        (SAVED_TRIM, "trim session-big:[lz]* --max-length 1990 --keep head --backup a -y", 20),
        (SAVED_TRIM, "restore a -y", 20),
        ([TRIM], "trim session-big:* --max-length 30 --keep tail -y", 2 * 1970 + 5),
        ([TRIM], "trim session-big:z* --older-than 1d --score-unit ms -y", 1),
    ],
    "flush": [([row("`flush`")], "flush -n 0 -y", KEYS + 3)],
}


def stock(place, app, folder):
    place.fill(session=KEYS)
    app.sadd("session-set", "session:1", "session:2")
    app.zadd("session-zset", {"session:3": 1, "session:4": 2})
    app.hset("session-hash", mapping={"session:1": 1, "session:2": 2})
    app.expire("session-zset", 5000)
    (folder / "list").write_text("session:1\nsession:2\n")
    (folder / "policy.toml").write_text('version = 1\nmax_size = "1MB"')


def stock_big_values(app):
    names = {f"{n:0100}": n for n in range(2000)}
    app.set("session-big:string", "x" * 200_000, ex=5000)
    app.rpush("session-big:list", *names)
    app.sadd("session-big:set", *names)
    app.zadd("session-big:zset", names)
    app.hset("session-big:hash", mapping=names)
    for _ in range(40):
        app.xadd("session-big:stream", {"f": "x" * 5000})
    app.xgroup_create("session-big:stream", "group", 0)
    app.xreadgroup("group", "one", {"session-big:stream": ">"})
    app.xtrim("session-big:stream", 35, approximate=False)


def allow(nodes, rows):
    if FIELD_TTLS in rows and nodes[0].call("COMMAND", "INFO", "HPEXPIREAT") == [None]:
        rows = [each for each in rows if each != FIELD_TTLS]
    rules = " ".join(RULES[each] for each in rows).replace("~session:*", "~session*")
    urls = [node.user(rules) for node in nodes]
    return urls[0]


@pytest.mark.parametrize("topology", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
@pytest.mark.parametrize("job", JOBS)
def test_each_job(program, request, tmp_path, monkeypatch, job, topology):
    place, is_cluster = request.getfixturevalue(topology), topology == "cluster"
    nodes = place.nodes if is_cluster else [place]
    app = (redis.RedisCluster if is_cluster else redis.Redis).from_url(place.url)
    stock(place, app, tmp_path)
    monkeypatch.chdir(tmp_path)
    if job in ("big values", "trim"):
        stock_big_values(app)
    if job == "idle":
        until(lambda: app.object("idletime", "session-zset") > 2)  # the last to be written
    for rows, command, matched in JOBS[job]:
        more = [CLUSTER, *[CLUSTER_INDEX] * (INDEX in rows)] * is_cluster
        result = cli_json(*command.split(), "-u", allow(nodes, [*rows, *more]))
        assert result["matched"] == matched


def test_every_row_is_tested():
    tested = {each for steps in JOBS.values() for rows, *_ in steps for each in rows}
    below = {CLUSTER, CLUSTER_INDEX, REPLICA, FULL, DB, row("on the sentinels")}
    assert tested | below == RULES.keys()


@pytest.mark.parametrize(
    ("job", "command"),
    [("`scan`", ["scan"]), ("`scan`", ["delete", "--dry-run"]), ("`delete`", ["delete", "--yes"])],
)
def test_no_smaller_acl_is_enough(server, job, command):
    server.fill(session=KEYS)
    rules = RULES[row(job)].split()
    for rule in (rule for rule in rules if rule.startswith("+")):
        smaller = server.user(" ".join(other for other in rules if other != rule))
        assert cli_json(*command, "session:*", "-u", smaller, code=1)["status"] == "failed"


def test_another_database(server):
    server.client(db=3).set("session:1", 1)
    url = allow([server], [DELETE, DB])
    assert cli_json("delete", "session:*", "-y", "-u", url, "-n", 3)["changed"] == 1


def test_a_filter_that_is_tried_key_by_key(server):
    """A denied key makes its batch go as many scripts, and all but the first as EVALSHA."""
    server.put("session:1", "session:2", "sessile")
    url = allow([server], [DELETE, FILTERS])
    assert cli_json("delete", "sess*", "--no-ttl", "-y", "-u", url, code=3)["changed"] == 2


def test_replicas_and_sentinels(server, stack, monkeypatch):
    replica = server.replica(stack)
    server.fill(session=KEYS)
    sentinels, clients = start_sentinels(stack, server, "watch")
    url = allow([replica, server], [DELETE, REPLICA])
    until(lambda: replica.redis.dbsize() == KEYS)
    assert cli_json("scan", "--count", "-u", url)["matched"] == KEYS
    rules = RULES[row("on the sentinels")].split()
    clients[0].execute_command("ACL", "SETUSER", "watcher", "on", ">word", *rules)
    monkeypatch.setenv("KEYSWEEP_SENTINEL_AUTH", "word")
    target = ["-u", f"redis://narrow:pw@127.0.0.1:{sentinels[0].port}", "--sentinel", "main"]
    options = ["--sentinel-user", "watcher", "--scan-on", "replica", "-y"]
    assert cli_json("delete", "session:*", *target, *options)["changed"] == KEYS


def test_with_the_full_acl_nothing_is_denied(server, stack):
    server.replica(stack)
    server.fill(session=30_000)
    done = cli("delete", "session:*", "-y", "-u", allow([server], [DELETE, FULL, CLUSTER]))
    assert "note:" not in done.stderr
    assert {entry["object"] for entry in server.redis.acl_log()} <= {"client|setinfo", "client"}


@pytest.mark.parametrize("page", ["policy.md", "permissions.md"])
def test_the_example_users_run_the_examples(server, tmp_path, monkeypatch, page):
    text = (DOCS / page).read_text()
    words = shlex.split(re.search(r"(?m)^ACL SETUSER .*", text)[0])
    server.call(*words)
    server.fill(tmp=KEYS, session=KEYS)
    (tmp_path / "password").write_text("PASSWORD\n")
    rules = '[[rule]]\nmatch = "tmp:*"\ndelete = true\n[[rule]]\nmatch = "s*"\nmax_ttl = "1d"'
    (tmp_path / "policy.toml").write_text(f'version = 1\nmax_size = "1MB"\n{rules}')
    monkeypatch.setenv("KEYSWEEP_URL", f"redis://sweeper:@{server.address}")
    lines = re.findall(r"(?m)^\d+ 3 \* \* \* keysweep (.*)", text)
    for line in lines or ["delete session:* -y --password-file ~/.sweeper"]:
        line = line.replace("~/.sweeper", f"{tmp_path}/password")
        cli(*shlex.split(line.replace("/etc/keysweep", str(tmp_path))))
    assert server.redis.dbsize() == KEYS
