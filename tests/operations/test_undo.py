"""Undo is exact through slot moves and failovers, and costs no other key its place."""

import os
import re
import threading
from pathlib import Path

import pytest

import keysweep
from bench.servers import until
from keysweep import Address, Pace, Target
from keysweep.keys.slots import slot_of
from quirks import Quirk, changes_keys
from rig import Midway, cli, cli_json, one_line

HOUR = 3600
SLOT = slot_of(b"t")


@pytest.fixture
def undo(tmp_path):
    return tmp_path / "undo.ksb"


def move_tagged_slot(cluster):
    source = cluster.owner(SLOT)
    cluster.move_slot(SLOT, source, next(node for node in cluster.nodes if node is not source))


def through(cluster, *proxies):
    seed = next(node for node in cluster.primaries if node is not proxies[0].real)
    return Target(
        addresses=(Address("127.0.0.1", seed.port),),
        address_map={proxy.real.address: f"127.0.0.1:{proxy.port}" for proxy in proxies},
    )


@pytest.mark.parametrize("moves", ["after the run", "during the run"])
def test_ttls_are_undone_although_their_slot_has_moved(cluster, undo, moves):
    cluster.fill(**{"k:{t}": 3000})
    midway = Midway(1500, lambda: moves == "during the run" and move_tagged_slot(cluster))
    options = {"ttl": HOUR, "when": "always", "backup": undo, "pace": Pace(rate=4000)}
    assert keysweep.expire(cluster.url, "k:*", **options, hooks=midway.hooks).matched == 3000
    if moves == "after the run":
        move_tagged_slot(cluster)
    cluster.owner(SLOT).redis.expire("k:{t}:7", HOUR + 600)
    assert keysweep.restore(cluster.url, undo).changed == 2999
    kept = [name for name, at in cluster.owner(SLOT).expiry_times().items() if at >= 0]
    assert kept == [b"k:{t}:7"]


@pytest.mark.promise(5)
def test_a_replaced_primary_that_answers_late_cannot_spoil_the_backup(start_cluster, stack, undo):
    cluster = start_cluster(replicas=True)
    cluster.fill(**{"k:{t}": 5})
    names, old = cluster.keys(), cluster.owner(SLOT)
    new = cluster.replicas[cluster.primaries.index(old)]
    is_first, written = [True], threading.Event()

    def freeze(command, forward):
        reply = forward(command)
        if command[0] == b"EVAL" and b"'DUMP'" in command[1] and is_first:
            is_first.pop()
            cluster.promote(new)
            new.redis.mset(dict.fromkeys(names, "newer"))
            written.set()
            until(lambda: not new.keys())
        return reply

    def hold(command, forward):
        if command[0] == b"SCAN":
            written.wait(60)
        return forward(command)

    proxies = [stack.enter_context(Quirk(*each)) for each in ((old, freeze), (new, hold))]
    assert keysweep.delete(through(cluster, *proxies), "k:*", backup=undo).status == "complete"
    assert keysweep.restore(cluster.url, undo).changed == 5
    assert new.redis.mget(names) == [b"newer"] * 5


def test_a_key_that_moved_away_after_it_was_saved_is_not_brought_back(cluster, stack, undo):
    cluster.put("k:{t}:logged out")
    moves = [1]

    def move_and_log_out(command, forward):
        if changes_keys(command) and moves:
            moves.pop()
            cluster.owner(SLOT).redis.delete("k:{t}:logged out")
            move_tagged_slot(cluster)
        return forward(command)

    proxy = stack.enter_context(Quirk(cluster.owner(SLOT), move_and_log_out))
    keysweep.delete(through(cluster, proxy), "k:*", backup=undo)
    keysweep.restore(cluster.url, undo)
    assert (moves, cluster.keys()) == ([], set())


def test_a_stopped_run_brings_back_only_what_it_deleted(server, undo):
    server.fill(k=20_000)
    cancel = threading.Event()
    hooks = keysweep.Hooks(cancel=cancel, on_progress=lambda now: now.changed and cancel.set())
    deleted = keysweep.delete(server.url, "k:*", backup=undo, hooks=hooks, pace=Pace(rate=5000))
    server.redis.flushall()
    assert keysweep.restore(server.url, undo).changed == deleted.changed


def delete_through(mishap, server, undo):
    server.fill(k=5000)
    hooks = Midway(100, lambda: mishap(undo)).hooks
    result = keysweep.delete(server.url, "k:*", backup=undo, pace=Pace(rate=500), hooks=hooks)
    assert result.status == "failed"
    assert server.redis.dbsize() == 5000 - result.changed > 2500
    return result


def replace_it(path):
    other = path.with_name("other")
    other.write_text("something else")
    other.replace(path)


@pytest.mark.parametrize("mishap", [Path.unlink, replace_it])
def test_a_backup_that_is_removed_stops_the_run_and_is_rescued(server, undo, mishap):
    result = delete_through(mishap, server, undo)
    rescued = Path(re.search(r"new copy, (.*)", result.reason)[1])
    assert rescued.stat().st_mode & 0o777 == 0o600
    assert keysweep.restore(server.url, rescued).changed == result.changed
    assert server.redis.dbsize() == 5000


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda path: path.write_text("x"), "was overwritten"),
        (lambda path: path.rename(path.with_name("elsewhere")), "was moved"),
    ],
)
def test_a_backup_that_is_overwritten_or_moved_stops_the_run(server, undo, mishap, cause):
    assert cause in delete_through(mishap, server, undo).reason


def test_a_backup_that_is_emptied_just_before_a_write_stops_the_run(server, undo, monkeypatch):
    server.fill(k=100)
    pwrite = os.pwrite

    def emptying(fd, data, offset):
        if offset:
            undo.write_text("x")
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", emptying)
    result = keysweep.delete(server.url, "k:*", backup=undo)
    assert "was overwritten" in result.reason
    assert server.redis.dbsize() == 100


@pytest.mark.parametrize("torn_tail", [b"", b"half a frame"])
def test_two_backups_in_one_file_are_refused(server, undo, tmp_path, torn_tail):
    server.put("a:1", "b:1")
    for prefix in "ab":
        keysweep.delete(server.url, f"{prefix}:*", backup=tmp_path / prefix)
    first = (tmp_path / "a").read_bytes() + torn_tail
    undo.write_bytes(first + (tmp_path / "b").read_bytes())
    assert f"head -c {len(first)}" in one_line("restore", undo, "-y", "-u", server.url, code=2)
    assert server.keys() == set()


@pytest.mark.parametrize("kind", ["string", "hash", "list"])
def test_values_that_compress_well_evict_nothing(server, undo, kind):
    pipeline = server.redis.pipeline(transaction=False)
    for number in range(600):
        if kind == "string":
            pipeline.set(f"k:{number}", "x" * 40_000)
        elif kind == "hash":
            pipeline.hset(f"k:{number}", mapping=dict.fromkeys(range(10), "x" * 4000))
        else:
            pipeline.rpush(f"k:{number}", *["x" * 400] * 100)
    pipeline.execute()
    assert keysweep.delete(server.url, "k:*", backup=undo).changed == 600
    server.fill(other=20_000)
    until(lambda: not server.redis.info()["lazyfree_pending_objects"])
    server.redis.config_set("maxmemory-policy", "allkeys-lru")
    server.redis.config_set("maxmemory", server.redis.info()["used_memory"] + 4_000_000)
    result = cli_json("restore", undo, "-y", "-u", server.url, "--max-latency", "10ms", code=3)
    assert ("maxmemory" in result["reason"], result["changed"] > 0) == (True, True)
    assert server.redis.info()["evicted_keys"] == 0


def test_nothing_that_takes_memory_runs_for_a_user_who_cannot_see_how_much_is_free(server, undo):
    server.put("k:1", "k:2")
    keysweep.delete(server.url, "k:1", backup=undo)
    url = server.user("~* +@all -info")
    assert "+info" in one_line("restore", undo, "-y", "-u", url, code=2)
    assert "+info" in one_line("expire", "k:*", "--ttl", "1h", "-y", "-u", url, code=2)
    assert server.expiry_times() == {b"k:2": -1}


def test_a_restore_to_another_server_says_so_before_it_asks(start, undo):
    source, other = start(), start()
    source.put("k:1")
    keysweep.delete(source.url, "k:*", backup=undo)
    previews = []
    hooks = keysweep.Hooks(confirm=lambda preview: previews.append(preview) or True)
    for server in (source, other):
        keysweep.restore(server.url, undo, hooks=hooks)
    at_home, away = (" ".join(preview.notes) for preview in previews)
    assert "not where the backup came from" not in at_home
    assert f"made from db 0 of {source.address}" in away


def test_a_restore_says_when_a_key_was_deleted_twice(server, undo):
    for value in ("first", "second"):
        server.redis.set("k:1", value)
        keysweep.delete(server.url, "k:*", backup=undo, resume=True)
    result = keysweep.restore(server.url, undo)
    assert server.redis.get("k:1") == b"second"
    assert any("more than one value for 1 of its keys" in note for note in result.notes)


def test_a_run_that_is_resumed_with_a_new_backup_file_extends_no_ttl_twice(server, tmp_path):
    server.fill(k=1000)
    options = {"ttl": HOUR, "when": "always", "spread": 0, "resume": True}
    keysweep.expire(server.url, "k:*", backup=tmp_path / "a", pace=Pace(max_keys=600), **options)
    result = keysweep.expire(server.url, "k:*", backup=tmp_path / "b", **options)
    assert (result.status, result.resumed, result.changed) == ("complete", True, 400)
    for name in "ab":
        keysweep.restore(server.url, tmp_path / name)
    assert set(server.expiry_times().values()) == {-1}


def test_the_preview_of_a_restore_leaves_out_keys_that_were_saved_and_not_deleted(server, undo):
    server.fill(k=300)

    def rewrite_after_dump(command, forward):
        if changes_keys(command):
            cancel.set()
            server.redis.mset(dict.fromkeys(server.keys("k:*7"), "new"))
        return forward(command)

    cancel, previews = threading.Event(), []
    with Quirk(server, rewrite_after_dump) as proxy:
        keysweep.delete(proxy.url, "k:*", backup=undo, hooks=keysweep.Hooks(cancel=cancel))
    deleted = 300 - len(server.keys())
    keysweep.restore(server.url, undo, hooks=keysweep.Hooks(on_preview=previews.append))
    assert (previews[0].changes, previews[0].spared) == (deleted, {})


def test_resume_is_advised_only_for_the_backup_of_an_unfinished_run(server, undo):
    server.fill(k=10)
    command = ["delete", "k:*", "--backup", undo, "-y", "-u", server.url]
    cli(*command, "--max-keys", 5, code=3)
    assert "--resume" in one_line(*command, code=2)
    assert f"keysweep restore {undo}" in cli(*command, "--resume").stdout
    assert "--resume" not in one_line(*command, code=2)
