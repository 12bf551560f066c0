import pytest

import keysweep
from bench.servers import until
from keysweep import Pace, Selection
from quirks import Quirk, changes_keys
from rig import cli, cli_json, one_line
from scene import keep_reading


def make_idle(server, *names):
    """Older than the server's uptime allows in real life, so that tests need not wait."""
    for name in names:
        server.redis.restore(name, 0, server.redis.dump(name), replace=True, idletime=5000)
    until(lambda: server.redis.info()["uptime_in_seconds"] >= 2)


@pytest.fixture
def mixed(server):
    server.put("k:plain", "k:idle")
    server.redis.set("k:short", "x", ex=100)
    server.redis.set("k:long", "x", ex=10_000)
    server.redis.set("k:large", "x" * 50_000)
    server.redis.hset("k:hash", "f", "v")
    return server


@pytest.mark.parametrize(
    ("options", "selected"),
    [
        (["--no-ttl"], "plain idle large hash"),
        (["--ttl-over", "1h"], "long"),
        (["--larger-than", "10KB"], "large"),
        (["--type", "string", "--no-ttl", "--larger-than", "1"], "plain idle large"),
    ],
)
def test_scan_dry_run_and_delete_agree(mixed, options, selected):
    names, before = {f"k:{name}".encode() for name in selected.split()}, mixed.keys()
    arguments = ["k:*", *options, "-u", mixed.url]
    assert set(cli("scan", *arguments).stdout.encode().split()) == names
    assert cli_json("delete", *arguments, "--dry-run")["would_change"] == len(names)
    assert "eval" not in mixed.calls()
    assert cli_json("delete", *arguments, "--yes")["changed"] == len(names)
    assert mixed.keys() == before - names


@pytest.mark.parametrize("backs_up", [False, True])
@pytest.mark.parametrize(
    ("condition", "meddling"),
    [
        ({"no_ttl": True}, ["EXPIRE", "k:1", 100]),
        ({"idle_over": 2}, ["GET", "k:1"]),
        ({"larger_than": 500}, ["SET", "k:1", "small"]),
    ],
)
@pytest.mark.promise(1)
def test_a_filter_holds_at_the_moment_of_the_change(
    server, stack, tmp_path, condition, meddling, backs_up
):
    server.redis.mset({"k:1": "x" * 1000, "k:2": "x" * 1000})
    if "idle_over" in condition:
        make_idle(server, "k:1", "k:2")

    def meddle(command, forward):
        if changes_keys(command):
            server.call(*meddling)
        return forward(command)

    url = stack.enter_context(Quirk(server, meddle)).url
    backup = tmp_path / "undo" if backs_up else None
    if backs_up and "idle_over" in condition and server.version < (7, 2):
        with pytest.raises(keysweep.RefusedError, match="NO-TOUCH"):
            keysweep.delete(url, Selection("k:*", **condition), backup=backup)
        return
    options = {"backup": backup, "trust_idle_time": "idle_over" in condition}
    assert keysweep.delete(url, Selection("k:*", **condition), **options).changed == 1
    assert server.keys() == {b"k:1"}


def test_looking_at_idle_keys_leaves_them_idle(mixed, stack):
    replica = mixed.replica(stack)
    make_idle(mixed, "k:idle")
    keep_reading(stack, mixed, "TOUCH", *mixed.keys() - {b"k:idle"})
    idle = Selection("k:*", idle_over=2)
    assert list(keysweep.scan(mixed.url, idle, pace=Pace(scan_on="replica"))) == [b"k:idle"]
    cli("expire", "k:*", "--ttl", "1h", "--larger-than", 1, "-u", mixed.url, "--dry-run")
    cli("delete", "k:*", "--backup", "unused", "-u", mixed.url, "--dry-run")
    assert mixed.redis.object("idletime", "k:idle") >= 5000
    assert replica.redis.object("idletime", "k:idle") >= 5000
    assert "replica" in one_line("scan", "--idle-over", "1s", "-u", replica.url, code=2)


def test_idle_times_that_cannot_be_trusted_are_refused(server, stack):
    def refusal(node, period="1s", url=None):
        return one_line(
            "delete",
            "k:*",
            "-y",
            "--trust-idle-time",
            "--idle-over",
            period,
            "-u",
            url or node.url,
            code=2,
        )

    replica = server.replica(stack)
    server.put("k:1")
    assert "up for only" in refusal(server, "1h")
    until(lambda: replica.redis.info()["uptime_in_seconds"] >= 1)
    assert "INFO" in refusal(server, url=server.user("~* +@all -info"))
    replica.call("REPLICAOF", "NO", "ONE")
    assert "promoted" in refusal(replica)
    server.redis.config_set("maxmemory-policy", "allkeys-lfu")
    assert "allkeys-lfu" in refusal(server)
    assert server.keys() == {b"k:1"}


def test_without_scripts_a_filter_can_list_but_not_change(mixed):
    url = mixed.user("~* +@all -@scripting")
    assert cli("scan", "--count", "--no-ttl", "-u", url).stdout == "4\n"
    assert "+eval" in one_line("delete", "k:*", "--no-ttl", "-y", "-u", url, code=2)


def test_filters_work_past_maxmemory(server):
    server.fill(session=5000)
    server.redis.config_set("maxmemory", 1)
    assert (
        keysweep.delete(server.url, Selection("session:*", no_ttl=True, larger_than=1)).changed
        == 5000
    )


def test_a_denied_key_under_a_filter(server):
    server.put("a:1", "b:1")
    result = keysweep.delete(server.user("~a:* +@all"), Selection("?:1", no_ttl=True))
    assert (result.changed, dict(result.failed)) == (1, {"denied by the ACL": 1})
