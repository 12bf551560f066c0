"""`check`, the policy file, and protected keys. test_every_change.py has each command's part."""

import shlex

import pytest

import keysweep
from keysweep import Pace, RefusedError
from keysweep.storage.policy_file import read_policy
from rig import cli, cli_json, one_line

POLICY = """\
version = 1
namespaces = ["session", "shop:*", "celery-task-meta-<uuid>"]
protected = ["shop:order:*"]
max_size = "10KB"

[[rule]]
match = "session:<id>"
except = ["session:count"]
max_ttl = "1h"

[[rule]]
match = "shop:blob:*"
max_size = "50KB"
"""


@pytest.fixture
def policy(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text(POLICY)
    return path


@pytest.fixture
def tidy(server):
    server.fill(**{"shop:order": 200, "shop:user": 200})
    server.put("session:count", "shop", "celery-task-meta-123e4567-e89b-12d3-a456-426614174000")
    server.redis.set("session:abc", 1, ex=3600)
    server.redis.set("shop:blob:1", "x" * 30_000)
    return server


def test_violations_are_exit_4_and_their_commands_fix_them(tidy, policy):
    assert "Passed: 405 keys" in cli("check", "--policy", policy, "-u", tidy.url).stdout
    tidy.put("shopping:1", "session:1", "session:2")
    tidy.redis.set("session:3", 1, ex=7200)
    tidy.redis.mset({"shop:blob:2": "x" * 60_000, "shop:user:1": "x" * 20_000})
    verdict = cli_json("check", "--policy", policy, "-u", tidy.url, code=4)
    assert not verdict["passed"]
    assert sorted((v["kind"], v["keys"], *v["shapes"]) for v in verdict["violations"]) == [
        ("long-ttl", 1, "session:<int>"),
        ("missing-ttl", 2, "session:<int>"),
        ("namespace", 1, "shopping:<int>"),
        ("too-large", 1, "shop:blob:<int>"),
        ("too-large", 1, "shop:user:<int>"),
    ]
    for violation in verdict["violations"]:
        words = shlex.split(violation["command"])[1:]
        result = cli_json(*words) if words[0] == "scan" else cli_json(*words, "--yes")
        assert result["matched"] == violation["keys"]
        for name in result.get("keys", ()):
            tidy.redis.delete(name)
    cli("check", "--policy", policy, "-u", tidy.url)


def test_a_scan_that_is_cut_short_never_passes(tidy, policy):
    verdict = cli_json("check", "--policy", policy, "-u", tidy.url, "--max-keys", 100, code=3)
    assert (verdict["passed"], verdict["violations"]) == (False, [])
    assert not keysweep.check(tidy.user("~shop:* +@all"), policy).passed
    with pytest.raises(RefusedError, match="MEMORY USAGE"):
        keysweep.check(tidy.user("~* +@all -memory"), policy)


def test_a_pattern_that_matches_nothing_is_pointed_out(tidy, policy):
    policy.write_text(POLICY.replace("shop:order", "shop:ordre"))
    assert "shop:ordre:* matches no key" in cli("check", "--policy", policy, "-u", tidy.url).stderr


def test_the_suggested_policy_passes_and_then_catches_a_missing_ttl(tidy, policy):
    for a in "bdklmnpq":
        for name in (f"lock:{a}{b}ra" for b in "aeiou"):
            tidy.redis.set(name, 1, ex=500)
    tidy.put(b"\xff\x00:1", "it's [x]*:1", "<int>:1", ":", "a:", " b:c ", "")
    tidy.fill(lock=20)
    policy.write_text(cli("audit", "--suggest-policy", "-u", tidy.url).stdout)
    assert keysweep.check(tidy.url, policy).violations == ()
    tidy.put("lock:zora")
    assert [v.kind for v in keysweep.check(tidy.url, policy).violations] == ["missing-ttl"]


def test_protection_holds_whatever_is_said(tidy, policy, tmp_path, monkeypatch):
    monkeypatch.setenv("KEYSWEEP_POLICY", str(policy))
    assert "delete --all" in one_line("flush", "-n", 0, "-y", "-u", tidy.url, code=2)
    tidy.redis.sadd("shop:order:all", "shop:user:1")
    for words in (
        ["members", "shop:order:all", "--delete"],
        ["delete", "--index", "shop:order:all"],
    ):
        assert "protects" in one_line(*words, "--all", "-y", "-u", tidy.url, code=2)
    other = tmp_path / "other.toml"
    other.write_text('version = 1\nprotected = ["shop:user:<int>"]')
    cli("delete", "--all", "-y", "--policy", other, "-u", tidy.url)
    assert tidy.redis.dbsize() == 401
    monkeypatch.setenv("KEYSWEEP_POLICY", str(tmp_path / "missing.toml"))
    assert "cannot read" in one_line("delete", "--all", "-y", "-u", tidy.url, code=2)


def test_a_bare_word_protects_its_namespace(tidy, policy):
    policy.write_text('version = 1\nprotected = ["shop"]')
    tidy.put("shopping:1")
    done = cli("delete", "--all", "-y", "--policy", policy, "-u", tidy.url)
    assert ("protects shop." in done.stderr, "flush" in done.stderr) == (True, False)
    assert (tidy.redis.dbsize(), tidy.redis.exists("shopping:1")) == (402, 0)


def test_a_run_without_the_policy_does_not_resume_one_with_it(tidy, policy):
    keysweep.delete(tidy.url, "shop:*", policy=policy, pace=Pace(max_keys=150))
    assert keysweep.delete(tidy.url, "shop:*", resume=True).status == "complete"
    assert tidy.keys("shop:*") == set()


def test_as_windows_saves_it(policy):
    plain = read_policy(policy)
    policy.write_text(POLICY, "utf-8-sig", newline="\r\n")
    assert read_policy(policy) == plain


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("protected", "protect", "did you mean protected?"),
        (
            "max_ttl",
            "max-ttl",
            "line 9, max-ttl: there is no such setting here: did you mean max_ttl?",
        ),
        ("[[rule]]", "[[rules]]", "did you mean rule?"),
        ("match", "shape", "did you mean match?"),
        ('max_size = "50KB"', 'protected = ["a"]', "above the first [[rule]]"),
        ('max_size = "50KB"', "", "asks for nothing"),
        ("<id>", "<idd>", "did you mean <id>?"),
        ('"1h"', "3600", 'like this: max_ttl = "30d"'),
        ('"1h"', '"soon"', "not a duration"),
        ('["shop:order:*"]', '"shop:order:*"', "like this: protected = ["),
        ("shop:order:*", "shop:order:", "did you mean shop:order:*?"),
        ("shop:order:*", "shop:[", "never closed"),
        ("version = 1", "", "must start with: version = 1"),
        ("version = 1", "version = 2", "newer keysweep"),
        ('"1h"', "“1h”", "line 9"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_to_do(policy, old, new, complaint):
    policy.write_text(POLICY.replace(old, new, 1))
    with pytest.raises(RefusedError) as error:
        read_policy(policy)
    assert complaint in str(error.value)
