import json
import signal

import pytest

import keysweep
from bench.servers import is_in_sync, until
from keysweep import Pace
from rig import cli, cli_json, one_line, spawn
from scene import (
    PATTERN,
    SESSIONS,
    USERS,
    assert_swept,
    sessions_left,
    set_the_scene,
)


def saved_cursors(state_dir):
    return [
        int(scan["cursor"])
        for path in state_dir.glob("*.json")
        for scan in json.loads(path.read_text())["walks"].values()
    ]


def slow_run(stack, url, state_dir, *options):
    """A run that has saved some progress, and has far to go."""
    process = spawn(stack, "delete", PATTERN, "-u", url, "--yes", "--rate", 1500, *options)
    until(lambda: any(saved_cursors(state_dir)))
    return process


@pytest.mark.promise(4)
def test_kill_9_then_resume(server, stack, state_dir):
    set_the_scene(stack, server, [server])
    process = slow_run(stack, server.url, state_dir)
    process.kill()
    process.wait()
    (cursor,) = saved_cursors(state_dir)
    server.redis.config_set("slowlog-log-slower-than", 0)
    server.redis.config_set("slowlog-max-len", 100_000)
    result = cli_json("delete", PATTERN, "-u", server.url, "--yes", "--resume")
    assert (result["resumed"], result["nodes"][0]["walks"]) == (True, 1)
    assert [b"SCAN", b"%d" % cursor] in [
        entry[3][:2] for entry in server.call("SLOWLOG", "GET", 100_000)
    ]
    assert_swept(server)
    assert not list(state_dir.glob("*.*"))


@pytest.mark.promise(4)
def test_kill_9_then_resume_in_a_cluster_that_was_resharded_meanwhile(cluster, stack, state_dir):
    set_the_scene(stack, cluster, cluster.nodes)
    process = slow_run(stack, cluster.url, state_dir)
    process.kill()
    process.wait()
    first, _, last = cluster.primaries
    for slot in range(16_350, 16_384):
        cluster.move_slot(slot, last, first)
    assert cli_json("delete", PATTERN, "-u", cluster.url, "--yes", "--resume")["resumed"]
    assert_swept(cluster)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_it_and_says_how_to_go_on(start, stack, state_dir, number, code):
    server = start()
    server.fill(session=SESSIONS, user=USERS)
    url = server.user("~* +@all")
    process = slow_run(stack, url, state_dir, "--json")
    process.send_signal(number)
    out, err = process.communicate()
    assert process.returncode == code
    assert "--resume" in err
    assert json.loads(out)["changed"] == SESSIONS - sessions_left(server)
    (checkpoint,) = state_dir.glob("*.*")
    assert checkpoint.stat().st_mode & 0o777 == 0o600
    assert not any(word in checkpoint.read_text() + err for word in (":pw@", '"pw"', "narrow"))
    assert "session" not in checkpoint.read_text()
    cli("delete", PATTERN, "-u", url, "--yes", "--resume")
    assert_swept(server)


def test_a_second_copy_is_refused_and_other_runs_are_not(server, stack, state_dir):
    server.fill(session=10 * SESSIONS, other=5)
    slow_run(stack, server.url, state_dir)
    assert "another process" in one_line("delete", PATTERN, "-p", server.port, "--yes", code=2)
    assert keysweep.delete(server.url, "other:*").changed == 5
    assert keysweep.delete(server.url, PATTERN, dry_run=True).status == "complete"


def half_done(target):
    result = keysweep.delete(target, PATTERN, pace=Pace(rate=8000, max_keys=SESSIONS * 2 // 3))
    assert (result.status, result.resumable) == ("incomplete", True)


def test_a_dry_run_leaves_the_checkpoint_alone(server, state_dir):
    server.fill(session=SESSIONS, user=USERS)
    half_done(server.url)
    (checkpoint,) = state_dir.glob("*.*")
    before = checkpoint.read_bytes()
    assert keysweep.delete(server.url, PATTERN, dry_run=True, resume=True).matched == SESSIONS // 3
    assert checkpoint.read_bytes() == before


def test_resume_starts_a_run_if_there_is_none(server):
    server.fill(session=SESSIONS, user=USERS)
    result = keysweep.delete(server.url, PATTERN, resume=True)
    assert not result.resumed
    assert_swept(server, result)


def test_a_promoted_replica_at_the_same_address_starts_at_cursor_0(server, stack, state_dir):
    replica = server.replica(stack)
    server.fill(session=SESSIONS, user=USERS)
    half_done(server.url)
    assert any(saved_cursors(state_dir))
    until(lambda: is_in_sync(server, replica))
    server.kill()
    replica.call("REPLICAOF", "NO", "ONE")
    replica.call("SAVE")
    if replica.version >= (7,):
        replica.call("CONFIG", "SET", "port", server.port)
        replica.port = server.port
    else:  # it cannot change its port, so a new process takes over its data
        replica.kill()
        replica.port = server.port
        replica.start("--port", str(server.port), "--replicaof", "no", "one")
    assert_swept(replica, keysweep.delete(server.url, PATTERN, resume=True))


def test_keys_denied_before_the_stop_still_count_after_it(server):
    server.fill(session=SESSIONS)
    url = server.user("~session:*[1-9] +@all")
    half_done(url)
    result = keysweep.delete(url, PATTERN, resume=True)
    assert (result.status, sum(result.failed.values())) == ("incomplete", SESSIONS // 10)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [('{"version": 99}', "newer"), ("{", "cannot be read"), ("[]", "cannot be read")],
)
def test_a_bad_checkpoint_is_refused_with_a_way_out(server, state_dir, damage, cause):
    server.fill(session=SESSIONS, user=USERS)
    keysweep.delete(server.url, PATTERN, pace=Pace(max_keys=1))
    (checkpoint,) = state_dir.glob("*.*")
    checkpoint.write_text(damage)
    with pytest.raises(keysweep.RefusedError, match=cause):
        keysweep.delete(server.url, PATTERN, resume=True)
    assert_swept(server, keysweep.delete(server.url, PATTERN))


def test_an_unwritable_state_folder_stops_only_resume(server, state_dir):
    server.put("session:1")
    state_dir.write_text("a file, not a folder")
    arguments = ["delete", PATTERN, "-u", server.url, "--yes"]
    assert "KEYSWEEP_STATE_DIR" in one_line(*arguments, "--resume", code=2)
    assert "not be resumable" in cli(*arguments).stderr
    assert not server.keys()


def test_the_progress_of_a_resumed_run_starts_from_nothing(server):
    """It has to cover the whole keyspace itself, and the time left is worked out from that."""
    server.fill(k=6000)
    # With small pages, the saved cursor is close to the last key that was deleted.
    keysweep.delete(server.url, "k:*", pace=Pace(max_keys=3000, max_latency=0.0001))
    seen = []
    hooks = keysweep.Hooks(on_progress=seen.append)
    keysweep.delete(server.url, "k:*", pace=Pace(rate=3000), resume=True, hooks=hooks)
    midway = [each for each in seen if 300 < each.matched < 2700]
    assert midway
    assert all(abs(each.fraction - each.matched / 6000) < 0.1 for each in midway)


def test_a_run_that_stops_early_says_how_far_it_got(server):
    server.fill(k=1000)
    result = keysweep.delete(server.url, "k:*", pace=Pace(max_keys=300))
    assert result.nodes[0].fraction == pytest.approx(0.3, abs=0.1)
