"""A command over several databases is complete only if they all are, however many there are."""

import resource
import shutil
import subprocess
import threading
import tracemalloc

import pytest

import keysweep
from keysweep import Hooks, IncompleteError, Pace, RefusedError
from rig import KEYSWEEP, Midway


def fill(server, **counts):
    for name, count in counts.items():
        with server.client(db=(db := int(name.removeprefix("db")))) as client:
            client.mset({f"k:{db}:{n}": "x" for n in range(count)})


def test_a_listing_raises_when_swapdb_has_hidden_keys(server):
    fill(server, db0=50, db3=300)
    midway = Midway(51, lambda: server.call("SWAPDB", 0, 3), then_hurry=True)
    with pytest.raises(IncompleteError, match="SWAPDB"):
        list(keysweep.scan(server.url, all_dbs=True, pace=Pace(rate=60), hooks=midway.hooks))


def test_a_listing_that_its_caller_has_stopped_does_not_raise(server):
    fill(server, db0=50, db3=300)
    assert len(list(keysweep.scan(server.url, all_dbs=True, pace=Pace(max_keys=70)))) == 70
    (cancel := threading.Event()).set()
    assert list(keysweep.scan(server.url, all_dbs=True, hooks=Hooks(cancel=cancel))) == []


@pytest.mark.parametrize("call", ["delete", "scan"])
@pytest.mark.parametrize("to", ["a finished database", "an empty one", "a listed one", "a server"])
def test_keys_that_move_between_databases_are_not_complete(start, call, to):
    server = start()
    fill(server, db0=10, db3=200, db9=20)
    target, last = server.url, server.client(db=9)
    if to == "a listed one":
        target = [f"{server.url}/{db}" for db in (0, 3, 9)]
    elif to == "a server":
        other = start()
        target = [other.url, server.url]

    def move():
        if to == "a server":
            last.migrate("127.0.0.1", other.port, "k:9:0", 0, 5000)
        else:
            assert last.move("k:9:0", 5 if to == "an empty one" else 0)

    options = {"all_dbs": to != "a listed one", "hooks": Midway(11, move, then_hurry=True).hooks}
    result = getattr(keysweep, call)(target, "k:*", pace=Pace(rate=40), **options)
    result = result.count() if call == "scan" else result
    assert result.status == "incomplete"
    assert ("MIGRATE" if to == "a server" else "MOVE") in result.reason
    assert keysweep.delete(target, "k:*", all_dbs=options["all_dbs"])  # old moves do not count


def test_a_complete_run_leaves_no_checkpoint_of_a_database_that_was_empty(server, state_dir):
    fill(server, db0=20, db3=20)
    options = {"ttl": 5000, "when": "always", "all_dbs": True, "resume": True}
    assert not keysweep.expire(server.url, "k:*", pace=Pace(max_keys=30), **options)
    server.call("FLUSHDB")
    assert keysweep.expire(server.url, "k:*", **options)
    assert list(state_dir.glob("*.json")) == []
    fill(server, db0=20)
    assert keysweep.expire(server.url, "k:*", **options).changed == 40


def test_a_backup_folder_can_be_used_again_after_a_complete_run(server, tmp_path):
    fill(server, db0=20, db3=20)
    options = {"backup": tmp_path / "undo", "all_dbs": True, "resume": True}
    assert not keysweep.delete(server.url, "k:*", pace=Pace(max_keys=30), **options)
    assert keysweep.delete(server.url, "k:*", **options)
    shutil.move(tmp_path / "undo", tmp_path / "kept")
    fill(server, db0=20)
    assert keysweep.delete(server.url, "k:*", **options).changed == 20


def test_a_short_call_removes_the_checkpoints_of_its_own_work_only(server, state_dir, tmp_path):
    fill(server, db0=20, db3=20)
    for db in (0, 3):
        backup = tmp_path / f"{db}.ksb"
        assert not keysweep.delete(
            f"{server.url}/{db}", "k:*", backup=backup, pace=Pace(max_keys=5)
        )
    assert keysweep.delete(f"{server.url}/0", "k:*")
    assert keysweep.delete(server.url, "other:*", all_dbs=True)
    assert len(list(state_dir.glob("*.json"))) == 1


def test_a_second_copy_of_a_run_is_refused_between_its_databases(server):
    fill(server, db0=20, db3=20)

    def confirm(preview):
        with pytest.raises(RefusedError, match="another process"):
            keysweep.delete(server.url, "k:*", all_dbs=True, resume=True)
        return True

    hooks = Hooks(confirm=confirm)
    assert keysweep.delete(server.url, "k:*", all_dbs=True, resume=True, hooks=hooks).changed == 40


@pytest.mark.slow
def test_more_databases_than_open_files(start, tmp_path):
    server = start("databases 40")
    fill(server, **{f"db{db}": 3 for db in range(40)})

    def run(*arguments):
        done = subprocess.run(
            [*KEYSWEEP, *arguments, "-u", server.url],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("delete", "k:*", "-y", "--all-dbs", "--backup", tmp_path / "undo")
    assert len(run("restore", tmp_path / "undo", "--list").splitlines()) == 120
    run("restore", tmp_path / "undo", "-y")
    assert keysweep.scan(server.url, all_dbs=True).count().matched == 120


@pytest.mark.slow
def test_a_database_that_waits_holds_none_of_its_keys(start, tmp_path):
    peaks = []
    for count in (2, 8):
        server, undo = start(), tmp_path / f"undo-{count}"
        fill(server, **{f"db{db}": 3000 for db in range(count)})
        keysweep.delete(server.url, "k:*", all_dbs=True, backup=undo)
        held = []
        hooks = Hooks(on_preview=lambda _, to=held: to.append(tracemalloc.get_traced_memory()[0]))
        tracemalloc.start()
        try:
            assert keysweep.restore(server.url, undo, hooks=hooks).changed == 3000 * count
        finally:
            tracemalloc.stop()
        peaks += held
    assert (peaks[1] - peaks[0]) / 6 < 150_000


def test_a_key_that_was_saved_twice_comes_back_with_its_last_value(server, tmp_path):
    fill(server, db0=20, db3=20)
    options = {"backup": tmp_path / "undo", "all_dbs": True, "resume": True}
    assert not keysweep.delete(server.url, "k:*", pace=Pace(max_keys=30), **options)
    server.redis.set("k:0:1", "newer")
    assert keysweep.delete(server.url, "k:*", **options)
    assert keysweep.restore(server.url, tmp_path / "undo").changed == 40
    assert server.redis.get("k:0:1") == b"newer"
