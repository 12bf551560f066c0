"""Names from a file, and from an index."""

import pytest
import redis

import keysweep
from keysweep import Address, Pace, Selection, Target
from quirks import Quirk
from rig import cli, cli_json, one_line


def test_keys_in_a_list_are_literal(server, tmp_path):
    server.put("k1", "k2 ", "k2", "k*", "k9")
    listed = tmp_path / "keys.txt"
    listed.write_bytes(b"\xef\xbb\xbfk1\r\nk1\r\n\r\nk2 \r\nk*\r\ngone\r\n")
    arguments = ["--keys-from", listed, "-u", server.url]
    assert cli("scan", "--count", *arguments).stdout == "3\n"
    assert cli_json("delete", *arguments, "--dry-run")["would_change"] == 3
    result = cli_json("delete", *arguments, "--yes")
    assert (result["changed"], result["gone"], server.keys()) == (3, 1, {b"k2", b"k9"})
    assert "scan" not in server.calls()


def test_what_scan_printed_delete_applies_and_patterns_narrow(server):
    server.put(b"a:\x00\xff", "a:x\ny", 'a:"q"', "a:é ", "a:keep", "b:1", "x", "y")
    printed = cli("scan", "?:*", "-u", server.url).stdout
    server.put("a:newer")
    cli(
        "delete",
        "a:*",
        "--exclude",
        "*keep",
        "--keys-from",
        "-",
        "-y",
        "-u",
        server.url,
        input=printed,
    )
    assert server.keys() == {b"a:keep", b"a:newer", b"b:1", b"x", b"y"}


def test_a_bad_line_or_a_table_without_column_changes_nothing(server, tmp_path):
    server.put("a", "b")
    arguments = ["delete", "-y", "-u", server.url, "--keys-from"]
    assert "line 2" in one_line(*arguments, "-", input='a\n"b\n', code=2)
    assert "--column" in one_line(*arguments, "-", input="key;size\na;1\n", code=2)
    assert "--column" in one_line(*arguments, tmp_path / "keys.csv", code=2)
    assert "No such file" in one_line(*arguments, tmp_path / "keys", code=2)
    assert "is empty" in cli(*arguments, "-").stderr
    assert server.keys() == {b"a", b"b"}
    cli(*arguments, "-", "--column", "key", input="key;size\na;1\n")
    assert server.keys() == {b"b"}


def add(client, kind, names):
    return (
        client.sadd("index", *names)
        if kind == "set"
        else client.zadd("index", dict.fromkeys(names, 7))
    )


def indexed(client, kind):
    if kind == "set":
        return client.smembers("index")
    return {name for name, score in client.zrange("index", 0, -1, withscores=True) if score == 7}


@pytest.mark.parametrize("kind", ["set", "zset"])
@pytest.mark.parametrize("is_cluster", [False, True])
def test_deleted_keys_leave_the_index_and_a_recreated_one_stays(request, stack, kind, is_cluster):
    place = request.getfixturevalue("cluster" if is_cluster else "server")
    nodes = place.nodes if is_cluster else [place]
    client = redis.RedisCluster.from_url(place.url) if is_cluster else place.redis
    place.fill(k=1000, excluded=3, unlisted=3)
    add(client, kind, [*(f"k:{n}" for n in range(1000)), "k:stale", "excluded:1"])

    def recreate(command, forward):
        reply = forward(command)
        if b"k:7" in command and not client.exists("k:7"):
            client.set("k:7", "again")
            add(client, kind, ["k:7"])
        return reply

    ports = {node.address: stack.enter_context(Quirk(node, recreate)).port for node in nodes}
    target = Target(
        addresses=(Address("127.0.0.1", ports[nodes[0].address]),),
        address_map={address: f"127.0.0.1:{port}" for address, port in ports.items()},
    )
    result = keysweep.delete(target, Selection("k:*", index="index"), pace=Pace(max_latency=0.02))
    assert (result.status, result.changed, result.gone) == ("complete", 1000, 1)
    assert indexed(client, kind) == {b"k:7", b"excluded:1"}
    assert len(place.keys()) == 8
    assert not any("scan" in node.calls() for node in nodes)


def test_a_run_that_is_cut_short_leaves_the_index_true(server):
    server.fill(k=3000)
    add(server.redis, "set", server.keys())
    result = keysweep.delete(server.url, Selection(index="index"), pace=Pace(max_keys=1000))
    assert result.changed == 1000
    assert indexed(server.redis, "set") == server.keys("k:*")


def test_with_a_backup_stale_keys_leave_the_index_too(server, tmp_path):
    server.put("k:1")
    server.redis.sadd("index", "k:1", "k:stale")
    result = keysweep.delete(server.url, Selection(index="index"), backup=tmp_path / "undo")
    assert (result.changed, result.gone, server.keys()) == (1, 1, set())


def test_an_index_that_is_missing_or_of_another_type(server):
    server.put("index")
    assert "is a string" in one_line("delete", "--index", "index", "-y", "-u", server.url, code=2)
    assert "no key indx" in cli("delete", "--index", "indx", "-y", "-u", server.url).stderr


def test_the_progress_of_a_list_follows_its_keys_although_they_share_a_slot(server):
    """The time left is worked out from this fraction."""
    server.fill(**{"{k}": 3000})
    seen = []
    hooks, selection = keysweep.Hooks(on_progress=seen.append), Selection(keys_from=server.keys())
    keysweep.delete(server.url, selection, pace=Pace(rate=3000), hooks=hooks)
    midway = [each for each in seen if 300 < each.matched < 2700]
    assert midway
    assert all(abs(each.fraction - each.matched / 3000) < 0.1 for each in midway)
