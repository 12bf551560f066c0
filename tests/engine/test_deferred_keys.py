"""Among many TTLs, a few keys stay until the end, so that the server's expiry cycle stops early."""

import threading
from dataclasses import replace
from functools import partial

import pytest

import keysweep
from keysweep import Pace
from keysweep.lab.workload import set_expiry_times
from rig import Midway

KEYS = 12_000
SLOW = Pace(rate=6000)


@pytest.fixture
def sessions(server):
    server.fill(s=KEYS)
    set_expiry_times(server, "s:", KEYS, 3600)
    return list(server.redis.scan_iter(count=1000))


def test_a_stopped_delete_has_left_keys_behind_its_cursor_and_resumes(server, sessions):
    cancel = threading.Event()
    hooks = replace(Midway(4000, cancel.set).hooks, cancel=cancel)
    first = keysweep.delete(server.url, "s:*", resume=True, pace=Pace(rate=3000), hooks=hooks)
    assert 1 <= server.redis.exists(*sessions[:3000]) <= 3
    second = keysweep.delete(server.url, "s:*", resume=True)
    assert (first.status, second.status) == ("incomplete", "complete")
    assert (first.changed + second.changed, server.redis.dbsize()) == (KEYS, 0)


@pytest.mark.parametrize("call", [keysweep.delete, keysweep.persist])
@pytest.mark.parametrize("options", [{}, {"max_matches": KEYS}, {"pace": Pace(max_keys=KEYS)}])
def test_every_key_is_changed_and_counted_once(server, sessions, call, options):
    result = call(server.url, "s:*", **options)
    assert (result.status, result.matched, result.changed) == ("complete", KEYS, KEYS)
    assert server.redis.info("keyspace").get("db0", {}).get("expires", 0) == 0


@pytest.mark.slow
def test_a_new_connection_does_not_forget_them(server, sessions):
    midway = Midway(3000, lambda: server.redis.client_kill_filter(skipme=True), then_hurry=True)
    result = keysweep.delete(server.url, "s:*", pace=SLOW, hooks=midway.hooks)
    assert (result.status, midway.has_happened, server.redis.dbsize()) == ("complete", True, 0)


def test_runs_with_a_limit_leave_none_behind(server, sessions):
    keysweep.delete(server.url, "s:*", resume=True, pace=Pace(max_keys=5000))
    assert server.redis.exists(*sessions[:4000]) == 0


@pytest.mark.slow
def test_runs_do_not_claim_together_a_part_where_one_has_deferred_keys(server, sessions):
    server.fill(other=KEYS)
    set_expiry_times(server, "other:", KEYS, 3600)
    delete, cancel = partial(keysweep.delete, server.url, "s:*", resume=True), threading.Event()
    delete(pace=Pace(max_keys=KEYS // 2))
    delete(pace=Pace(rate=1000), hooks=replace(Midway(1500, cancel.set).hooks, cancel=cancel))
    ahead = server.redis.exists(*sessions)
    server.fill(**{"s:new": KEYS})
    last = delete(pace=Pace(max_keys=2 * ahead + KEYS * 45 // 100))  # round to 45%
    assert server.redis.exists(*sessions)
    assert "covered every part" not in last.reason
