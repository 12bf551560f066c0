import pytest

import keysweep
from rig import cli, cli_json, one_line

NAMES = [b"%b:%d" % (prefix, n) for prefix in (b"a", b"b") for n in range(1500)] + [b"a:\xff\n"]
WRITERS = {
    "hash": lambda client: client.hset("big", mapping=dict.fromkeys(NAMES, "a:value")),
    "set": lambda client: client.sadd("big", *NAMES),
    "zset": lambda client: client.zadd("big", dict.fromkeys(NAMES, 1)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_members_are_listed_and_removed(server, kind):
    WRITERS[kind](server.redis)
    server.put("a:1")
    assert sorted(keysweep.members(server.url, "big")) == sorted(NAMES)
    assert cli("members", "big", "a:*", "--count", "-u", server.url).stdout == "1501\n"
    assert "--all" in one_line("members", "big", "--delete", "-y", "-u", server.url, code=2)
    done = cli("members", "big", "a:*", "--delete", "-y", "-u", server.url)
    assert "1,501 members, 50% of the key's 3,001" in done.stderr
    assert "Deleted 1,501 members" in done.stdout
    assert sorted(keysweep.members(server.url, "big")) == sorted(NAMES[1500:-1])
    assert server.keys() == {b"big", b"a:1"}


def test_listing_members_leaves_the_key_idle(server):
    if server.version < (7, 2):
        pytest.skip("this server has no CLIENT NO-TOUCH")
    WRITERS["hash"](server.redis)
    server.redis.restore("big", 0, server.redis.dump("big"), replace=True, idletime=5000)
    keysweep.delete_members(server.url, "big", "a:*", dry_run=True)
    assert server.redis.object("idletime", "big") >= 5000


def test_members_of_a_string_or_of_nothing(server):
    server.put("plain")
    assert "is a string" in one_line("members", "plain", "-u", server.url, code=2)
    assert "no key nothing" in cli("members", "nothing", "-u", server.url).stderr


def test_flush_empties_only_the_named_database(server):
    server.fill(session=30, user=70)
    server.client(db=2).mset({"cache:1": 1, "cache:2": 1})
    assert "-n" in one_line("flush", "-u", server.url, "--yes", code=2)
    assert "--rate" in one_line("flush", "-u", server.url, "-n", 2, "-y", "--rate", 5, code=2)
    assert cli_json("flush", "-u", server.url, "-n", 2, "--dry-run")["would_change"] == 2
    server.redis.config_set("slowlog-log-slower-than", 0)
    done = cli("flush", "-u", server.url + "/2", "--yes")
    assert "2  cache:<int>" in done.stderr
    assert "Flushed 2 keys" in done.stdout
    assert [b"FLUSHDB", b"ASYNC"] in [entry[3] for entry in server.call("SLOWLOG", "GET", 128)]
    assert (server.redis.dbsize(), server.client(db=2).dbsize()) == (100, 0)


def test_flush_reaches_every_primary(cluster):
    cluster.fill(session=300)
    assert (keysweep.flush(cluster.url + "/0").changed, cluster.keys()) == (300, set())


def test_delete_points_to_flush_for_a_whole_database(server):
    server.put("a")
    assert "keysweep flush -n 0" in cli("delete", "--all", "--dry-run", "-u", server.url).stderr
    assert "flush" not in cli("delete", "--all", "--no-ttl", "--dry-run", "-u", server.url).stderr


def test_with_flushdb_renamed_the_advice_does_not_go_in_a_circle(start):
    server = start('rename-command FLUSHDB ""')
    server.put("a")
    assert "delete --all" in cli("flush", "-n", 0, "-y", "-u", server.url, code=2).stderr
    done = cli("delete", "--all", "-y", "-u", server.url)
    assert "flush" not in done.stdout + done.stderr
    assert server.keys() == set()
