"""How keys are measured, and that no estimate decides how much is lost."""

import os

import pytest

import keysweep
from bench.servers import until
from keysweep import Pace, Selection
from quirks import Quirk
from rig import cli, cli_json, one_line

MB = 1_000_000
LOPSIDED = """
    local big = string.rep('x', 50000)
    for n = 1, ARGV[1] do
      for field = 1, 14 do redis.call('HSET', 'doc:' .. n, 'field' .. field, 'short') end
      redis.call('HSET', 'doc:' .. n, 'body', big)
    end"""


def used(server):
    return int(server.info("memory")["used_memory"])


def leave_free(server, free_bytes):
    server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    server.call("CONFIG", "SET", "maxmemory", used(server) + int(free_bytes))


def evicted(server):
    return int(server.info("stats")["evicted_keys"])


def test_hashes_with_one_big_field_go_only_as_far_as_the_goal(server):
    empty = used(server)
    server.call("EVAL", LOPSIDED, 0, 1000)
    needed, goal = 10 * MB / (used(server) - empty) * 1000, f"{used(server) - 10 * MB}B"
    options = ("delete", "doc:*", "--until-memory", goal, "-u", server.url)
    assert cli_json(*options, "--dry-run")["would_change"] == pytest.approx(needed, rel=0.2)
    assert cli_json(*options, "-y")["changed"] == pytest.approx(needed, rel=0.1)


@pytest.mark.parametrize("claimed", [0, 600])
def test_the_goal_holds_however_far_out_the_sizes_are(server, stack, claimed):
    def answer(command, forward):
        reply = forward(command)
        return claimed if reply and command[:2] == [b"MEMORY", b"USAGE"] else reply

    server.call("EVAL", LOPSIDED, 0, 1000)
    goal = used(server) - 10 * MB
    url = stack.enter_context(Quirk(server, answer)).url
    assert keysweep.delete(url, "doc:*", until_memory=goal).status == "complete"
    assert goal - MB < used(server) <= goal


def test_every_command_measures_a_key_alike(server, tmp_path):
    server.call("EVAL", LOPSIDED, 0, 50)
    exact = sum(server.redis.memory_usage(key, samples=0) for key in server.keys("*"))
    assert keysweep.audit(server.url).tree.memory_bytes == exact
    for size, count in (("100kB", 0), ("10kB", 50)):
        options = ("doc:*", "--larger-than", size, "-u", server.url)
        assert len(cli("scan", *options).stdout.split()) == count
        assert cli_json("delete", *options, "--dry-run")["would_change"] == count
        assert cli_json("expire", *options, "--ttl", "1d", "-y")["changed"] == count
    selection = Selection("doc:*", larger_than=10_000)
    assert keysweep.delete(server.url, selection, backup=tmp_path / "undo").changed == 50


def test_a_string_that_fits_only_before_it_is_rounded_up_evicts_nothing(server, tmp_path):
    server.fill(other=20_000)
    server.redis.set("big", b"x" * 17 * MB)
    keysweep.delete(server.url, "big", backup=tmp_path / "undo")
    server.redis.close()
    leave_free(server, 18.5 * MB)
    assert "maxmemory" in cli("restore", tmp_path / "undo", "-y", "-u", server.url, code=3).stderr
    assert (evicted(server), server.keys("big*")) == (0, set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("add", "max_latency", "shares"),
    [("'SADD', KEYS[1], n", 1, [0.6, 0.8]), ("'ZADD', KEYS[1], n, n", 0.02, [0.85, 0.9, 0.95])],
    ids=["dumped whole", "in pieces"],
)
def test_a_table_that_does_not_fit_evicts_nothing(server, tmp_path, add, max_latency, shares):
    server.fill(other=20_000)
    empty, pace = used(server), Pace(max_latency=max_latency)
    server.call("EVAL", f"for n = 1, 133000 do redis.call({add}) end", 1, "big")
    size = used(server) - empty
    keysweep.delete(server.url, "big", backup=tmp_path / "undo", pace=pace)
    for share in shares:
        until(lambda: server.info("memory")["lazyfree_pending_objects"] == "0")
        leave_free(server, share * size)
        keysweep.restore(server.url, tmp_path / "undo", pace=pace)
        server.call("DEL", "big")
        assert evicted(server) == 0


@pytest.mark.parametrize(("length", "count"), [(600_000, 40), (1_500_000, 8), (2_500_000, 8)])
def test_strings_come_back_at_their_old_size(server, tmp_path, length, count):
    values = {b"blob:%d" % n: os.urandom(1000) * (length // 1000) for n in range(count)}
    for key, value in values.items():
        server.redis.set(key, value)
    sizes = {key: server.redis.memory_usage(key) for key in values}
    keysweep.delete(server.url, "blob:*", backup=tmp_path / "undo")
    leave_free(server, 1.25 * sum(sizes.values()))
    assert (keysweep.restore(server.url, tmp_path / "undo").changed, evicted(server)) == (count, 0)
    assert {key: server.redis.memory_usage(key) for key in values} == pytest.approx(sizes, rel=0.01)
    server.call("CONFIG", "SET", "maxmemory", 0)
    assert all(server.redis.get(key) == value for key, value in values.items())


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--until-memory", "2 billion"),
        ("--until-memory", "50pct"),
        ("--until-memory", "50 percent"),
        ("--until-memory", "2 Gbit"),
        ("--larger-than", "5 thousand"),
        ("--larger-than", "10 keys"),
        ("--larger-than", "1MB or so"),
        ("--larger-than", "0.5"),
        ("--ttl-over", "5mm"),
        ("--ttl-over", "1 5m"),
        ("--ttl-over", "1m s"),
        ("--ttl-over", "1m1h"),
    ],
)
def test_an_amount_that_is_not_in_a_known_unit_is_refused(server, option, text):
    server.fill(cache=5)
    assert option in one_line("delete", "cache:*", option, text, "-y", "-u", server.url, code=2)
    assert len(server.keys()) == 5
