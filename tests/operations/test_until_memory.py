"""--until-memory deletes no more than it must."""

import pytest

import keysweep
from keysweep import RefusedError, Selection
from rig import cli

MB = 1_000_000


def used(server):
    return int(server.info("memory")["used_memory"])


def fill(client, prefix, count, size=10_000):
    for start in range(0, count, 100):
        with client.pipeline(transaction=False) as batch:
            for n in range(start, min(start + 100, count)):
                batch.set(f"{prefix}:{n}", "x" * size)
            batch.execute()


def test_a_full_server_comes_down_to_a_share_of_maxmemory(server):
    fill(server.redis, "cache", 2000)
    limit = used(server) - MB
    server.call("CONFIG", "SET", "maxmemory", limit)
    options = ("delete", "cache:*", "--until-memory", "75%", "-u", server.url)
    expected = keysweep.delete(server.url, "cache:*", until_memory="75%", dry_run=True).would_change
    done = cli(*options, "-y")
    assert limit * 0.75 - 0.4 * MB < used(server) <= limit * 0.75
    assert expected == pytest.approx(2000 - len(server.keys()), rel=0.1)
    assert ("RSS" in done.stdout, "to free" in done.stderr) == (True, True)


def test_big_values_that_are_freed_lazily_are_waited_for(server):
    script = "for n = 1, 10000 do redis.call('HSET', KEYS[1], n, string.rep('x', 100)) end"
    empty = used(server)
    for n in range(12):
        server.call("EVAL", script, 1, f"big:{n}")
    each = (used(server) - empty) / 12
    result = keysweep.delete(server.url, "big:*", until_memory=int(used(server) - 2.5 * each))
    assert (result.status, result.changed) == ("complete", 3)


def test_matches_that_run_out_are_exit_3(server, tmp_path):
    fill(server.redis, "cache", 100)
    fill(server.redis, "keep", 500)
    goal = f"{used(server) - 3 * MB}B"
    options = ("--until-memory", goal, "--backup", tmp_path / "undo", "-y", "-u", server.url)
    assert "keys ran out" in cli("delete", "cache:*", *options, code=3).stderr
    assert len(server.keys()) == 500
    assert keysweep.delete(server.url, "keep:*", until_memory="1GB").changed == 0


def test_each_shard_has_its_own_goal(cluster):
    full, *others = cluster.primaries
    tag = next(f"{{{n}}}" for n in range(99) if cluster.owner_of(f"{{{n}}}") is full)
    cluster.fill(cache=300)
    fill(full.redis, f"cache:{tag}", 1000)
    before, goal = [node.keys() for node in others], used(full) - 3 * MB
    result = keysweep.delete(cluster.url, Selection("cache:*", no_ttl=True), until_memory=goal)
    assert (result.status, [node.keys() for node in others]) == ("complete", before)
    assert goal - 0.5 * MB < used(full) <= goal + 0.1 * MB  # the cluster bus's buffers vary
    for node in cluster.primaries:
        other = next(f"{{{n}}}" for n in range(99) if cluster.owner_of(f"{{{n}}}") is node)
        fill(node.redis, f"keep:{other}", 600)
    tagged = keysweep.delete(cluster.url, f"cache:{tag}:*", until_memory="6MB")
    assert all(node.address in tagged.reason for node in cluster.primaries)


def test_the_goal_is_the_servers_and_not_one_databases(server):
    fill(server.redis, "cache", 50)
    fill(server.client(db=4), "cache", 500)
    result = keysweep.delete(
        server.url, "cache:*", until_memory=used(server) - 2 * MB, all_dbs=True
    )
    assert (result.status, result.parts[0].changed) == ("complete", 50)
    assert 100 < result.parts[1].changed < 200


@pytest.mark.parametrize(
    ("goal", "why"),
    [
        ("80", "needs a unit"),
        (0.8, "number of bytes"),
        ("120%", "up to 100%"),
        ("80%", "no maxmemory"),
    ],
)
def test_a_goal_that_is_unclear_is_refused(server, goal, why):
    server.fill(cache=5)
    with pytest.raises(RefusedError, match=why):
        keysweep.delete(server.url, "cache:*", until_memory=goal)
    assert len(server.keys()) == 5
