import time
from collections import Counter
from datetime import UTC, datetime

import pytest

import keysweep
from bench.servers import until
from keysweep import Pace, Selection
from rig import cli, cli_json, one_line

HOUR = 3600


def ttls(server):
    names = sorted(server.keys())
    pipeline = server.redis.pipeline(transaction=False)
    for name in names:
        pipeline.pttl(name)
    return dict(zip(map(bytes.decode, names), pipeline.execute(), strict=True))


def test_by_default_only_keys_without_a_ttl_change(server):
    server.put("p:1", "q:1")
    server.redis.set("p:2", "x", ex=60)
    arguments = ["expire", "p:*", "--ttl", "8h", "-u", server.url, "--yes"]
    assert (
        "2 = 1 changed + 0 already gone + 1 skipped (already has a TTL)" in cli(*arguments).stdout
    )
    after = ttls(server)
    assert after["p:1"] == pytest.approx(8 * HOUR * 1000, abs=60_000)
    assert (after["p:2"] <= 60_000, after["q:1"]) == (True, -1)
    assert cli_json(*arguments)["changed"] == 0


@pytest.mark.parametrize("backs_up", [False, True])
@pytest.mark.parametrize(
    ("when", "changed"),
    [
        ("nx", {"none"}),
        ("xx", {"short", "long"}),
        ("gt", {"short"}),
        ("lt", {"none", "long"}),
        ("xx gt", {"short"}),
        ("xx lt", {"long"}),
        ("always", {"none", "short", "long"}),
    ],
)
def test_the_flags_mean_what_they_mean_to_redis(server, tmp_path, when, changed, backs_up):
    def lay_out():
        server.put("none")
        server.redis.set("short", "x", ex=100)
        server.redis.set("long", "x", ex=100 * HOUR)

    def with_an_hour():
        return {name for name, ttl in ttls(server).items() if abs(ttl - HOUR * 1000) < 60_000}

    if server.version >= (7,):
        lay_out()
        for name in ("none", "short", "long"):
            server.call("EXPIRE", name, HOUR, *when.replace("always", "").split())
        assert with_an_hour() == changed
    lay_out()
    options = {"ttl": HOUR, "when": when, "backup": tmp_path / "undo" if backs_up else None}
    assert keysweep.expire(
        server.url, Selection(all=True), dry_run=True, **options
    ).would_change == len(changed)
    result = keysweep.expire(server.url, Selection(all=True), **options)
    assert (result.matched, result.changed, with_an_hour()) == (3, len(changed), changed)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ttl", "0"], "deleted at once"),
        (["--ttl", "-5s"], "deleted at once"),
        (["--ttl", "60"], "not a duration"),
        (["--at", "2001-01-01T00:00:00Z"], "in the past"),
        (["--at", "1000"], "in the past"),
        (["--at", "2090-01-01T00:00:00"], "time zone"),
        (["--at", "4000000000000"], "in seconds"),
        (["--at", "tomorrow"], "not a time"),
        ([], "--ttl or --at"),
        (["--ttl", "1h", "--at", "4000000000"], "--ttl or --at"),
        (["--ttl", "1h", "--nx", "--gt"], "choose one"),
        (["--ttl", "1h", "--ttl-over", "2h"], "--lt"),
        (["--ttl", "1h", "--spread", "-1s"], "--spread"),
    ],
)
def test_refusals(server, arguments, cause):
    server.put("p:1")
    assert cause in one_line("expire", "p:*", *arguments, "-u", server.url, "--yes", code=2)
    assert ttls(server) == {"p:1": -1}


def test_expiry_times_are_spread_after_the_one_asked_for(server):
    server.fill(p=20_000)
    at = int(time.time()) + HOUR
    arguments = [
        "expire",
        "p:*",
        "--at",
        datetime.fromtimestamp(at, UTC).isoformat(),
        "-u",
        server.url,
        "-y",
    ]
    assert "--spread auto" in one_line(*arguments, code=2)
    assert "▁▁▁▁███" in cli(*arguments, "--spread", "auto").stderr
    expiry_times = server.expiry_times().values()
    per_second = Counter(expiry_time // 1000 - at for expiry_time in expiry_times)
    assert sorted(per_second) == list(range(20))
    assert max(per_second.values()) < 1200
    before = server.expiry_times()
    cli(*arguments, "--spread", "20s", "--always")
    assert server.expiry_times() == before  # a repeated batch does no harm
    assert "will notice" in cli(*arguments, "--spread", "0", "--always").stderr
    assert set(server.expiry_times().values()) == {at * 1000}


def test_a_window_that_is_small_beside_the_ttl_needs_no_consent(server):
    server.fill(p=20_000)
    with pytest.raises(keysweep.RefusedError, match="20,000 keys"):
        keysweep.expire(server.url, "p:*", ttl=150)
    began_ms = time.time() * 1000
    assert keysweep.expire(server.url, "p:*", ttl=250).changed == 20_000
    expiry_times = server.expiry_times().values()
    assert began_ms + 250_000 <= min(expiry_times) < max(expiry_times) - 19_000


def test_a_resumed_run_keeps_its_window(server):
    server.fill(p=10_000)
    at = int(time.time()) + HOUR
    keysweep.expire(server.url, "p:*", at=at, spread="auto", pace=Pace(max_keys=9000))
    rest = {name for name, expiry_time in server.expiry_times().items() if expiry_time < 0}
    assert keysweep.expire(server.url, "p:*", at=at, spread="auto", resume=True).changed == 1000
    assert max(map(server.expiry_times().get, rest)) > at * 1000 + 4000


def test_the_window_is_for_all_that_is_left_whatever_was_done_before(server):
    server.fill(p=60_000)
    keysweep.expire(server.url, "p:*", ttl=HOUR, pace=Pace(max_keys=20_000))
    seen = []
    hooks, pace = keysweep.Hooks(on_preview=seen.append), Pace(max_keys=10)
    keysweep.expire(server.url, "p:*", ttl=HOUR, dry_run=True, hooks=hooks, pace=pace)
    assert seen[0].expiry.window_seconds == pytest.approx(40, rel=0.15)


@pytest.mark.parametrize("limit", [1, 40])
def test_runs_in_small_pieces_change_each_key_once(server, limit):
    server.fill(p=5 * limit + 3)
    options = {"ttl": HOUR, "when": "always", "resume": True, "pace": Pace(max_keys=limit)}
    results = [keysweep.expire(server.url, "p:*", **options)]
    while results[-1].status != "complete" and len(results) < 10:
        results.append(keysweep.expire(server.url, "p:*", **options))
    assert sum(result.changed for result in results) == 5 * limit + 3
    assert -1 not in ttls(server).values()


def test_the_window_is_sized_for_the_busiest_node(cluster):
    cluster.fill(**{"p:{one}": 4000, "p": 3000})
    seen = []
    keysweep.expire(cluster.url, "p:*", ttl=HOUR, hooks=keysweep.Hooks(on_preview=seen.append))
    assert seen[0].expiry.window_seconds == pytest.approx(5, rel=0.1)


def test_the_past_is_judged_by_the_servers_clock(server, monkeypatch):
    server.put("p:1")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 2 * HOUR)
    with pytest.raises(keysweep.RefusedError, match="past"):
        keysweep.expire(server.url, "p:*", at=now - HOUR)
    keysweep.expire(server.url, "p:*", ttl=HOUR)
    assert ttls(server)["p:1"] > HOUR * 900


def test_a_expiry_time_that_passes_in_mid_run_deletes_nothing_at_once(server):
    server.fill(p=2000)
    result = keysweep.expire(server.url, "p:*", at=time.time() + 4, spread=0, pace=Pace(rate=300))
    assert result.status == "incomplete"
    assert server.redis.dbsize() >= sum(result.failed.values()) == 2000 - result.changed > 0


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru"])
def test_it_stops_before_the_ttls_cause_evictions(server, policy):
    server.fill(p=60_000)
    server.redis.config_set("maxmemory-policy", policy)
    server.redis.config_set("maxmemory", server.redis.info()["used_memory"] + 900_000)
    done = cli("expire", "p:*", "--ttl", "8h", "-u", server.url, "--yes", code=3)
    assert "would fill maxmemory" in done.stderr
    assert ("can be evicted" in done.stderr) == (policy == "volatile-lru")
    assert (server.redis.dbsize(), server.redis.info()["evicted_keys"]) == (60_000, 0)
    assert server.redis.info()["db0"]["expires"] > 1000


@pytest.mark.parametrize("lazy", ["no", "yes"])
def test_big_values_that_would_be_freed_inline_are_pointed_out(start, lazy):
    server = start(f"lazyfree-lazy-expire {lazy}")
    server.redis.sadd("p:big", *range(60_000))
    text = cli("expire", "p:*", "--ttl", "1h", "-u", server.url, "--dry-run").stderr
    assert ("main thread" in text) == (lazy == "no")


def test_persist(server):
    server.put("p:none")
    for name in ("p:1", "q:1"):
        server.redis.set(name, "x", ex=100)
    result = cli_json("persist", "p:*", "-u", server.url, "--yes")
    assert (result["changed"], result["skipped"]) == (1, {"has no TTL": 1})
    assert [ttl < 0 for ttl in ttls(server).values()] == [True, True, False]


def test_restore_puts_the_old_expiry_times_back(server, tmp_path):
    server.put("p:none", "p:new ttl", "p:deleted")
    server.redis.set("p:short", "x", ex=100)
    before = server.expiry_times()
    keysweep.expire(server.url, "p:*", ttl=HOUR, when="always", backup=tmp_path / "undo")
    # As a resumed run does: the batch is repeated on keys that it has changed already.
    keysweep.expire(
        server.url, "p:*", ttl=HOUR, when="always", backup=tmp_path / "undo", resume=True
    )
    server.redis.expire("p:new ttl", 5 * HOUR)
    server.redis.delete("p:deleted")
    assert keysweep.restore(server.url, tmp_path / "undo", dry_run=True).would_change == 2
    result = keysweep.restore(server.url, tmp_path / "undo")
    assert (result.matched, result.changed, result.gone) == (4, 2, 1)
    assert ttls(server)["p:new ttl"] > 4 * HOUR * 1000
    assert keysweep.restore(server.url, tmp_path / "undo", replace=True).changed == 1
    del before[b"p:deleted"]
    assert server.expiry_times() == before


def test_undoing_persist_deletes_no_key_whose_time_has_passed(server, tmp_path):
    server.redis.set("p:long", "x", ex=HOUR)
    server.redis.set("p:brief", "x", px=5000)
    before = server.expiry_times()
    assert keysweep.persist(server.url, "p:*", backup=tmp_path / "undo").changed == 2
    until(lambda: time.time() * 1000 > before[b"p:brief"])
    assert keysweep.restore(server.url, tmp_path / "undo").skipped == {"has expired since": 1}
    assert server.expiry_times() == before | {b"p:brief": -1}
