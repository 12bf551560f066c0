"""What an earlier run, a plan, a memory figure or a yes does not prove is refused."""

import base64
import hashlib

import pytest

import keysweep
from keysweep import Hooks, RefusedError, Selection
from rig import cli, cli_json, one_line

USERS = [f"user:{n}" for n in range(30)]


@pytest.fixture
def listed(server, tmp_path):
    (path := tmp_path / "keys.txt").write_text("\n".join([*USERS, USERS[0], ""]))
    return ("delete", "--keys-from", path, "-y", "-u", server.url)


@pytest.mark.parametrize("spared_by", ["--no-ttl", "--policy"])
def test_a_delete_that_left_keys_does_not_exempt_its_list(server, listed, tmp_path, spared_by):
    server.put("x")
    server.client(db=3).mset(dict.fromkeys(USERS, 1))
    server.client(db=3).expire("user:7", 900)
    (policy := tmp_path / "policy.toml").write_text('version = 1\nprotected = ["user:7"]\n')
    sparing = [spared_by, policy] if spared_by == "--policy" else [spared_by]
    assert cli_json(*listed, "--all-dbs", *sparing)["changed"] == 29
    assert "db 3" in one_line(*listed, code=2)
    assert [cli_json(*listed, "--all-dbs")["changed"] for _ in range(2)] == [1, 0]


def test_a_delete_with_a_goal_does_not_exempt_its_list(server, listed):
    for key in USERS:
        server.redis.set(key, "x" * 200_000)
    goal = int(server.info("memory")["used_memory"]) - 1_000_000
    assert 0 < cli_json(*listed, "--missing-ok", "--until-memory", f"{goal}B")["changed"] < 30
    server.call("SWAPDB", 0, 3)
    assert "db 3" in one_line(*listed, code=2)


def tokens(start, stop):
    digests = (hashlib.md5(b"%d" % n).digest() for n in range(start, stop))
    return [b"sess:" + base64.urlsafe_b64encode(digest)[:22] for digest in digests]


@pytest.fixture
def plan(server, tmp_path):
    server.put(*tokens(0, 200))
    cli("delete", "sess:*", "--plan", tmp_path / "plan", "--max-matches", 9000, "-u", server.url)
    return tmp_path / "plan"


@pytest.mark.parametrize("new", [["sess:config", "sess:signing_key"], ["sess:user_42"]])
def test_a_word_is_not_one_of_a_plans_tokens(server, plan, new):
    server.put(*new, *tokens(200, 5000), "sess:internationalizational")
    assert "does not list" in cli("apply", plan, "-y", "-u", server.url, code=2).stderr
    server.redis.delete(*new)
    assert keysweep.apply(server.url, plan).changed == 5001


def test_a_word_that_appears_among_tokens_after_the_count_stays(server, plan):
    hooks = Hooks(confirm=lambda preview: server.put("sess:config", *tokens(200, 900)) or True)
    result = keysweep.apply(server.url, plan, hooks=hooks)
    assert (result.status, server.keys()) == ("incomplete", {b"sess:config"})


def test_ids_that_are_words_admit_new_words(server, tmp_path):
    server.put(*(f"user:{start}{end}" for start in "bdhjlmrst" for end in ("an", "ilo", "ona")))
    keysweep.delete(server.url, "user:*", plan=tmp_path / "plan")
    server.put("user:margaret")
    assert keysweep.apply(server.url, tmp_path / "plan").changed == 28


def test_latency_histograms_are_not_memory_that_keys_hold(server):
    if not server.redis.config_get("latency-tracking"):
        pytest.skip("it keeps no histograms")
    for command in ("GET", "TTL", "PTTL", "TYPE", "LLEN", "HLEN", "SCARD", "ZCARD", "XLEN"):
        server.call(command, "none")
    goal = int(server.info("memory")["used_memory_startup"]) + 250_000
    server.fill(cache=2000)
    with pytest.raises(RefusedError, match="latency histograms"):
        keysweep.delete(server.url, "cache:*", until_memory=goal)
    server.call("FLUSHALL")
    goal = int(server.info("memory")["used_memory"]) + 400_000
    server.redis.mset({f"cache:{n}": "x" * 5000 for n in range(500)})
    assert keysweep.delete(server.url, "cache:*", until_memory=goal).status == "complete"


@pytest.mark.parametrize("is_several", [False, True])
def test_without_info_a_yes_lasts_as_long_as_the_connection(server, is_several):
    def fill():
        server.client().set("old:1", "x")
        server.client().execute_command("ACL", "SETUSER", "default", "-info")

    def replace_server(preview):
        server.kill(), server.start(), fill()
        return True

    fill()
    target, old = [server.url] if is_several else server.url, Selection("old:*")
    with pytest.raises(RefusedError, match=r"\+info"):
        keysweep.delete(target, old, hooks=Hooks(confirm=replace_server))
    assert keysweep.delete(target, old, hooks=Hooks(confirm=lambda preview: True)).changed == 1
