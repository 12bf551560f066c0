"""A suggested command changes keys only on evidence, and only inside one literal namespace."""

import shlex
import time

import pytest

import keysweep
from bench.servers import until
from keysweep import Selection
from rig import cli_json

_WRITE = {
    "string": lambda key: ("SET", key, 1),
    "expiring": lambda key: ("SET", key, 1, "EX", 600),
    "hash": lambda key: ("HSET", key, "data", 1),
    "set": lambda key: ("SADD", key, 1),
    "list": lambda key: ("RPUSH", key, 1),
    "zset": lambda key: ("ZADD", key, 1, 1),
    "stream": lambda key: ("XADD", key, "*", "event", 1),
}


def write(server, layout):
    """A name with %d stands for 30 keys."""
    pipe = server.redis.pipeline(transaction=False)
    for kind, names in layout.items():
        for name in names.split():
            for key in [name % n for n in range(30)] if "%d" in name else [name]:
                pipe.execute_command(*_WRITE[kind](key))
    pipe.execute()


def changes(findings):
    return [f.command for f in findings if f.command and not f.command.startswith("keysweep scan")]


def paste(server, command, *more):
    return cli_json(*shlex.split(command)[1:], *more, "-u", server.url)


def policy_with(tmp_path, match, separator=":"):
    path = tmp_path / "policy.toml"
    path.write_text(
        f'version = 1\nseparator = "{separator}"\n[[rule]]\nmatch = "{match}"\nmax_ttl = "30d"\n'
    )
    return path


BULLMQ = {
    "hash": "bull:cache-warmup:%d bull:cache-warmup:meta",
    "string": "bull:cache-warmup:id",
    "list": "bull:cache-warmup:wait",
    "zset": "bull:cache-warmup:delayed",
    "stream": "bull:cache-warmup:events",
}
LAYOUTS = {
    "bullmq": BULLMQ,
    "records": {"hash": "therapy:session:%d cache-warmup:job:%d", "string": "sensor:%d:tmp"},
    "caches": {"string": "session:%d cache:%d", "expiring": "page:cache:v1:%d page:cache:v2:%d"},
    "limiters of two APIs": {"expiring": "api:v1:rl:%d api:v2:rl:%d"},
    "sessions of two sites": {
        "expiring": ":1:django.contrib.sessions.cache.%d :2:django.contrib.sessions.cache.%d"
    },
    "bans": {"string": "ratelimit:blocked:%d lock:account:%d revoked-session:%d cache:ban:%d"},
    "bans among hashes": {"hash": "rl:%d", "expiring": "rl:777"},
    "tenants": {"string": "%d:session"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_name_alone_changes_no_key(server, name):
    write(server, LAYOUTS[name])
    findings = keysweep.audit(server.url).findings
    assert bool(findings) == (name != "bullmq")  # jobs are not a cache, whatever their name
    assert changes(findings) == []
    assert not any("--delete" in finding.reason for finding in findings)


def test_a_suggested_policy_asks_for_no_ttl_on_jobs(server):
    write(server, BULLMQ)
    assert "require_ttl" not in keysweep.audit(server.url, suggest_policy=True).suggested_policy


def test_a_shape_that_starts_with_an_id_is_only_listed(server):
    pipe = server.redis.pipeline(transaction=False)
    for n in range(500):
        pipe.set(f"{n}x{n}:{n}", 1, ex=1800)
    pipe.execute()
    words = "log app job mail feed stat site team plan note task page".split()  # noqa: SIM905
    server.put(*(f"{word}:app" for word in words), "ledger:2026")
    server.put(*(f"invoice:{n}" for n in range(1001, 1004)))
    server.put(*(f"{a}{b}ra:7" for a in "bdklmnpstv" for b in "aeiou"))
    findings = keysweep.audit(server.url).findings
    (lost,) = [finding for finding in findings if finding.kind == "lost-ttl"]
    assert (changes(findings), "--ttl" in lost.reason) == ([], False)
    assert "invoice:1001" in paste(server, lost.command)["keys"]


def test_a_storm_in_two_namespaces_is_only_listed(server):
    pipe, moment = server.redis.pipeline(transaction=False), int(time.time()) + 3600
    for n in range(4000):
        pipe.set(f"{'page' if n % 2 else 'token'}:{n}", 1, exat=moment)
    pipe.execute()
    (storm,) = keysweep.audit(server.url).findings
    assert storm.command.startswith("keysweep scan")


@pytest.mark.parametrize(
    ("match", "separator", "is_changed"),
    [
        ("*", ":", False),
        ("*:<int>", ":", False),
        ("s*", ":", False),
        ("shop-<id>:*", ":", False),
        ("shop-a:*", ":", True),
        ("shop-*", "-", True),
        ("celery-task-meta-*", ":", True),
    ],
)
def test_a_violation_is_fixed_only_inside_a_namespace(
    server, tmp_path, match, separator, is_changed
):
    server.put("shop-a:1", "shop-b:1", "celery-task-meta-1")
    (violation,) = keysweep.check(server.url, policy_with(tmp_path, match, separator)).violations
    assert bool(changes([violation])) == is_changed


def test_a_wide_selection_does_not_widen_the_fix(server, tmp_path):
    server.put("cart:1", "cart:2", "invoice:1")
    (violation,) = keysweep.check(server.url, policy_with(tmp_path, "cart:*"), "*:1").violations
    assert violation.command.startswith("keysweep expire 'cart:*'")
    assert paste(server, violation.command, "--yes")["changed"] == 1
    assert server.redis.ttl("cart:1") > 0


def test_bans_among_counters_may_be_meant(server):
    for n in range(200):
        server.redis.set(f"rl:10.0.0.{n}", 1, ex=60 if n >= 20 else None)
    (finding,) = keysweep.audit(server.url).findings
    assert (changes([finding]), "may be meant" in finding.reason) == ([], True)
    assert len(paste(server, finding.command)["keys"]) == 20


def test_a_suggested_change_by_idle_time_has_a_backup(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.redis.set("cart:1", "a value")
    server.call("RESTORE", "cart:2", 0, server.redis.dump("cart:1"), "IDLETIME", 1000)
    until(lambda: server.info("server").number("uptime_in_seconds") >= 2)
    idle = Selection(idle_over=1)
    (violation,) = keysweep.check(server.url, policy_with(tmp_path, "cart:*"), idle).violations
    paste(server, violation.command, "--yes")
    assert len(list(tmp_path.glob("*.ksb"))) == 1
