import secrets

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, Selection
from rig import cli, preview_of


def unhurried(is_enough, *arguments):
    """What a preview finds in its time is for the benchmarks. A loaded machine gets more tries."""
    return until(lambda: is_enough(found := preview_of(*arguments)) and found, 240)


def sampled(*arguments):
    """Of a database of over 300,000 keys, which is too large to be scanned for a preview."""
    return unhurried(lambda found: found.examined >= 8000, *arguments)


def shown(server, *arguments):
    return cli("delete", *arguments, "-u", server.url, "--dry-run").stderr


def test_it_names_the_server_the_share_and_that_there_is_no_undo(server):
    server.fill(session=30, user=70)
    text = cli("delete", "session:*", "-u", server.url, "--yes").stderr
    for part in (
        server.address,
        "primary",
        "db 0, 100 keys",
        "30 keys, 30%",
        "Time",
        "Undo      none",
    ):
        assert part in text


def test_a_missing_colon_is_obvious(server):
    server.put("session:1", "sessions_index", "session_config")
    text = shown(server, "session*")
    for group in ("1  session:<int>", "1  sessions_index", "1  session_config"):
        assert group in text
    assert "'session:*' matches only 1 of these 3" in text


def test_two_strays_among_many_sessions_are_seen(server):
    server.fill(session=15_000)  # more than a preview keeps
    server.put("sessions_index", "session_config")
    found = unhurried(lambda found: found.exact, server.url, "session*")
    shapes = {shape.shape: shape.keys for shape in found.shapes}
    assert shapes == {"session:<int>": 15_000, "sessions_index": 1, "session_config": 1}
    assert "matches only 15,000 of these 15,002" in found.hints[0]


def test_a_sample_warns_of_strays_that_it_cannot_see(server):
    server.fill(session=310_000)
    found = sampled(server.url, "session*")
    assert not found.exact
    assert "'session:*' matches only the namespace" in found.hints[0]


def test_the_suggestion_for_javas_header_works(server):
    server.put(b"\xac\xed\x00\x05t\x00\x06user:1")
    pattern = r'"\xac\xed\x00\x05t??user:*"'
    text = shown(server, "user:*")
    assert f"--quoted-input '{pattern}'" in text
    assert "Java" in text
    assert cli("scan", "--count", "--quoted-input", pattern, "-u", server.url).stdout == "1\n"


def test_a_stored_prefix_is_suggested_and_never_applied(server):
    server.put("shop_database_test:1")
    done = cli("delete", "test:*", "-u", server.url, "--yes")
    assert "Did you mean 'shop_database_test:*'?" in done.stderr
    assert server.redis.dbsize() == 1


def test_keys_in_another_database_are_pointed_out(server):
    server.client(db=3).set("a:1", 1)
    assert "db 3 has 1" in shown(server, "a:*")
    assert "db 3 has 1" in cli("scan", "a:*", "-u", server.url).stderr
    assert cli("scan", "a:*", "-u", server.url, "-n", 3).stdout == "a:1\n"


def test_ids_are_masked_unless_asked_for(server):
    token = "5f" + secrets.token_hex(15)
    server.redis.set(f"session:{token}", "x" * 2_000_000)
    assert token[:6] not in shown(server, "session:*")
    assert token in shown(server, "session:*", "--show-keys")


def test_hostile_names_stay_text(server):
    server.put(b"a:\x1b]0;owned\x07", "a:[red]x[/red]")
    text = shown(server, "a:*", "--show-keys")
    assert "\x1b" not in text
    assert "a:[red]x[/red]" in text


def test_a_huge_hash_is_flagged_and_never_read(server):
    server.fill(big=2000)
    for first in range(0, 1_000_000, 250_000):
        server.redis.eval(
            f"for i = {first}, {first + 249_999} do redis.call('HSET', 'big:hash', i, i) end", 0
        )
    server.redis.config_resetstat()
    text = cli("delete", "big:*", "-u", server.url, "--yes").stderr
    assert "MB  hash  big:hash" in text
    assert server.redis.dbsize() == 0
    assert not server.calls().keys() & {"dump", "del", "hgetall", "hscan", "debug"}


def test_the_estimate_is_fair_after_a_half_finished_delete(server):
    server.fill(session=180_000, user=220_000)
    keysweep.delete(server.url, "session:*", pace=Pace(max_keys=90_000, max_load=100))
    found = sampled(server.url, "session:*")
    assert not found.exact
    assert found.matches == pytest.approx(90_000, rel=0.12)


def test_the_estimate_is_fair_in_a_cluster_with_one_crowded_slot(cluster):
    cluster.fill(user=200_000, **{"job:{q}": 310_000})
    assert sampled(cluster.url, "job:*").matches == pytest.approx(310_000, rel=0.15)
    assert sampled(cluster.url, "job:{q}:*").matches == pytest.approx(310_000, rel=0.15)


def test_the_estimate_honours_the_type(server):
    server.fill(a=240_000)
    server.redis.eval("for i = 1, 80000 do redis.call('SADD', 'a:set:' .. i, 1) end", 0)
    found = sampled(server.url, Selection("a:*", type="set"))
    assert found.matches == pytest.approx(80_000, rel=0.15)
    assert [shape.shape for shape in found.shapes] == ["a:set:<int>"]


def test_a_sample_without_a_hit_is_not_called_empty(server):
    server.fill(user=500_000)
    text = cli(
        "delete", "rare:*", "-u", server.url, "-y", "--max-time", "4s", "--max-load", 2, code=3
    ).stderr
    assert "the rest may hold some" in text
    assert "the whole of" not in text


def test_a_preview_that_is_declined_writes_nothing(server):
    server.fill(session=20_000)
    server.redis.config_resetstat()
    with pytest.raises(keysweep.RefusedError):
        keysweep.delete(server.url, "session:*", hooks=Hooks(confirm=lambda found: False))
    looks = {
        "info",
        "hello",
        "dbsize",
        "cluster",
        "config",
        "client",
        "time",
        "scan",
        "type",
        "memory",
    }
    assert server.calls().keys() <= looks


def test_parts_of_a_selection_that_apply_to_nothing_are_pointed_out(server):
    server.put("abc:1", "abc:keep", "abc:tmp", "def:1")
    text = shown(server, "abc:*", "dfe:*", "--exclude", "abc:kep", "--exclude", "*:tmp")
    assert "'dfe:*' matches nothing" in text
    assert "The exclusion abc:kep excludes nothing" in text
    assert text.count("hint:") == 2


def test_a_big_key_is_found_among_more_matches_than_are_kept(server):
    server.fill(s=12_000)
    server.redis.sadd("s:900001", *range(60_000))
    found = unhurried(lambda found: found.measured > 12_000, server.url, "s:*")
    assert ([(key.masked_name, key.type) for key in found.big_keys], found.measured) == (
        [("s:######", "set")],
        12_001,
    )
