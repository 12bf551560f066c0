"""A call costs what its work costs, and is as safe as a long one."""

import subprocess
import sys

import pytest

import keysweep
from keysweep import RefusedError
from keysweep.client.link import Link
from quirks import Quirk


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """On a loaded machine, time alone would make a small call look like a long one."""
    monkeypatch.setattr("keysweep.pace.allowance._SECONDS", 600)
    monkeypatch.setattr("keysweep.pace.allowance._SERVER_S", 600)
    monkeypatch.setattr("keysweep.engine.coordinator._FRESH_S", 600)
    monkeypatch.setattr("keysweep.client.node._FRESH_S", 600)
    monkeypatch.setattr("keysweep.engine.pipeline._FILLING_S", 600)


ROOMY = keysweep.Pace(max_latency=10)  # so that no batch is ever too slow


@pytest.fixture
def writes(monkeypatch):
    sent, write = [], Link.write
    monkeypatch.setattr(Link, "write", lambda *given: (sent.append(given[1]), write(*given))[1])
    return sent


@pytest.mark.parametrize(("matches", "most_writes"), [(10, 8), (100, 11), (500, 13)])
def test_a_small_delete_takes_few_round_trips(server, writes, matches, most_writes):
    server.fill(page=matches, user=1000 - matches)
    server.call("CONFIG", "RESETSTAT")
    writes.clear()
    result = keysweep.delete(server.url, "page:*", pace=ROOMY)
    assert len(writes) <= most_writes
    assert (result.status, result.changed) == ("complete", matches)
    assert result.freed_bytes is not None
    calls = server.calls()
    assert (calls["dbsize"], calls["config"]) == (2, 1)  # a snapshot at each end; our RESETSTAT
    assert len(server.keys()) == len(server.keys("user:*")) == 1000 - matches


def test_another_database_costs_no_more_round_trips(server, writes):
    counts = []
    for db in (0, 3):
        server.client(db=db).set("page:1", "x")
        writes.clear()
        assert keysweep.delete(f"{server.url}/{db}", "page:*", pace=ROOMY).changed == 1
        counts.append(len(writes))
    assert counts[0] == counts[1]


def test_a_short_call_opens_no_file(server, state_dir):
    script = f"""if True:
        import sys, keysweep, keysweep.sweep.journal, redis
        keysweep.sweep.journal._LONG_S = 600  # as in `unhurried`
        client = redis.Redis.from_url({server.url!r})
        def calls():
            for target in (client, {server.url!r}):
                client.mset({{f"page:{{n}}": "x" for n in range(100)}})
                assert len(list(keysweep.scan(target, "page:*"))) == 100
                assert keysweep.expire(target, "page:*", ttl=3600).changed == 100
                assert keysweep.persist(target, "page:*").changed == 100
                assert keysweep.delete(target, "page:*").changed == 100
        calls()  # Python opens its modules
        touching = ("open", "os.", "tempfile.", "sqlite3.", "fcntl.", "shutil.")
        sys.addaudithook(lambda event, given: event.startswith(touching) and print(event, given))
        calls()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "")
    assert not state_dir.exists()


def test_keys_that_are_swapped_in_behind_a_short_scan_are_found(server):
    server.fill(page=5)
    server.client(db=1).mset({"page:a": "x", "page:b": "x"})
    swaps = []

    def answer(command, forward):
        reply = forward(command)
        if command[0] == b"UNLINK" and not swaps:
            swaps.append(server.call("SWAPDB", 0, 1))
        return reply

    with Quirk(server, answer) as proxy:
        result = keysweep.delete(proxy.url, "page:*", pace=ROOMY)
    assert (result.status, result.changed, result.nodes[0].walks) == ("complete", 7, 2)
    assert server.keys() == set()


def test_a_short_call_is_refused_by_a_replica(server, stack):
    server.fill(page=5)
    with pytest.raises(RefusedError, match="is a replica"):
        keysweep.delete(server.replica(stack, "replica-read-only no").url, "page:*")


@pytest.fixture
def forking(server):
    """What keysweep is told about a fork, with no fork to wait for."""

    def answer(command, forward):
        reply = forward(command)
        if command == [b"INFO", b"persistence"]:
            return reply.replace(b"rdb_bgsave_in_progress:0", b"rdb_bgsave_in_progress:1")
        return reply

    with Quirk(server, answer) as proxy:
        yield proxy.url


def test_a_little_work_does_not_wait_for_a_fork_and_more_does(server, forking):
    pace = keysweep.Pace(max_latency=10, max_stall=1.5)
    server.fill(few=100, many=2300)
    assert keysweep.delete(forking, "few:*", pace=pace).status == "complete"
    result = keysweep.delete(forking, "many:*", pace=pace)
    assert "a fork is saving" in result.reason
    assert 0 < result.changed < 2300


@pytest.mark.parametrize("work", ["recorded", "flush"])
def test_other_work_is_throttled_from_its_first_change(server, forking, work):
    pace = keysweep.Pace(max_stall=1.5)
    server.fill(page=10)
    if work == "flush":
        result = keysweep.flush(f"{forking}/0", pace=pace)
    else:
        hooks = keysweep.Hooks(record=True)
        result = keysweep.delete(forking, "page:*", pace=pace, hooks=hooks)
    assert (result.status, result.changed) == ("incomplete", 0)
    assert "a fork is saving" in result.reason


@pytest.mark.slow
def test_a_few_changes_among_many_keys_do_not_wait_for_a_fork(server, forking):
    pace = keysweep.Pace(max_latency=0.05, max_stall=1.5)
    server.fill(page=1, user=12_000)
    assert keysweep.expire(forking, "page:*", ttl=3600, pace=pace).changed == 1
    assert keysweep.delete(forking, "page:*", pace=pace).raise_for_status().changed == 1
    result = keysweep.delete(forking, "user:*", pace=pace)
    assert "a fork is saving" in result.reason
    assert result.changed < 12_000


@pytest.mark.parametrize("hook", ["on_progress", "on_preview", "confirm"])
def test_a_few_changes_with_a_callback_do_not_wait_for_a_fork(server, forking, hook):
    server.fill(page=1, user=3000)
    hooks, pace = keysweep.Hooks(**{hook: lambda _: True}), keysweep.Pace(max_stall=1.5)
    assert keysweep.delete(forking, "page:*", pace=pace, hooks=hooks).changed == 1


def test_a_later_call_takes_three_round_trips(server, writes):
    for _ in range(2):
        server.fill(page=10, user=990)
        writes.clear()
        assert keysweep.delete(server.url, "page:*", pace=ROOMY).raise_for_status().changed == 10
    assert len(writes) == 3
