"""What an earlier run, a plan, a memory figure or a yes does not prove is refused."""

import base64
import hashlib

import pytest

import keysweep
from keysweep import Hooks, RefusedError, Selection
from quirks import Quirk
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


@pytest.mark.parametrize(
    "new", [["sess:config", "sess:signing_key"], ["sess:user_42"], ["sess:internationalizational"]]
)
def test_a_word_is_not_one_of_a_plans_tokens(server, plan, new):
    server.put(*new, *tokens(200, 5000))
    assert "does not list" in cli("apply", plan, "-y", "-u", server.url, code=2).stderr
    server.redis.delete(*new)
    assert keysweep.apply(server.url, plan).changed == 5000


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


def test_without_info_the_run_stays_on_the_previewed_connection(start):
    staging, production = start(), start()
    for each in (staging, production):
        each.put("old:1")
        each.call("ACL", "SETUSER", "default", "-info")
    with Quirk(staging, lambda command, forward: forward(command)) as forward:
        hooks = Hooks(confirm=lambda preview: setattr(forward, "real", production) or True)
        assert keysweep.delete([forward.url], "old:*", hooks=hooks).changed == 1
    assert (staging.keys(), production.keys()) == (set(), {b"old:1"})


def test_without_info_the_guard_changes_only_the_server_that_it_showed(start):
    staging, production = start(), start()
    for each in (staging, production):
        each.call("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all")
        each.call("ACL", "SETUSER", "default", "-info")
    before = production.call("ACL", "LIST")
    with Quirk(staging, lambda command, forward: forward(command)) as forward:
        redirect = lambda found: setattr(forward, "real", production) or True  # noqa: E731
        assert keysweep.guard(forward.url, users="app", apply=True, confirm=redirect).changed == 1
    assert production.call("ACL", "LIST") == before != staging.call("ACL", "LIST")


def test_a_key_that_a_plan_masks_stands_for_no_other(server, tmp_path):
    server.put("old:page:home", *(f"old:page:{n}" for n in range(20)))
    keysweep.delete(server.url, "old:*", plan=(plan := tmp_path / "plan"))
    assert "home" not in plan.read_text()
    server.redis.rename("old:page:home", "old:ledger:main")
    assert "old:<word>:<word>" in cli("apply", plan, "-y", "-u", server.url, code=2).stderr
    server.redis.rename("old:ledger:main", "old:page:home")
    assert keysweep.apply(server.url, plan).changed == 21


def test_many_masked_keys_leave_no_room_for_others(server, tmp_path):
    words = ["home", "cart", "help", "shop", "news", "team"]
    server.put(*(f"old:{a}:{b}:{c}" for a in words for b in words for c in words))
    keysweep.delete(server.url, "old:*", plan=(plan := tmp_path / "plan"))
    server.redis.rename("old:home:home:home", "old:home:home:ledger")
    assert "does not list" in cli("apply", plan, "-y", "-u", server.url, code=2).stderr
    server.redis.delete("old:home:home:ledger")
    assert keysweep.apply(server.url, plan).changed == 215


def test_a_goal_just_below_an_empty_server_is_refused(server):
    server.fill(cache=2000)
    keysweep.delete(server.url, "cache:*", until_memory="1GB")
    server.call("FLUSHALL", "SYNC")
    goal = int(server.info("memory")["used_memory"]) - 10_000
    server.fill(cache=2000)
    with pytest.raises(RefusedError, match="with no keys"):
        keysweep.delete(server.url, "cache:*", until_memory=goal)
