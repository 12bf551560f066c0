"""Exit 0 rests on this invocation alone, and on a test that comes last of all."""

import json

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, Selection
from quirks import HANG_UP, Quirk
from rig import Midway, cli, cli_json

COUNT = 4000


@pytest.mark.parametrize("topology", ["server", "cluster"])
@pytest.mark.parametrize("operation", [["delete"], ["expire", "--ttl", "8h"]])
def test_resume_takes_keys_that_arrived_behind_its_cursor(program, request, topology, operation):
    place = request.getfixturevalue(topology)
    place.fill(k=COUNT, other=COUNT)
    arguments = [*operation, "k:*", "-y", "-u", place.url, "--resume"]
    cli(*arguments, "--max-keys", COUNT * 3 // 4, code=3)
    place.fill(**{"k:new": COUNT})
    result = cli_json(*arguments)
    assert (result["resumed"], result["changed"]) == (True, COUNT + COUNT // 4)
    assert result["matched"] == (result["changed"] if operation == ["delete"] else 2 * COUNT)
    assert len(place.keys("other:*")) == COUNT


def test_resume_covers_a_list_and_a_big_key_again(server):
    names = [f"k:{n}" for n in range(COUNT)]
    for run, fill, left in (
        (
            lambda **more: keysweep.delete(server.url, Selection(keys_from=names), **more),
            lambda: server.put(*names),
            server.redis.dbsize,
        ),
        (
            lambda **more: keysweep.delete_members(server.url, "big", "k:*", **more),
            lambda: server.redis.sadd("big", *names),
            lambda: server.redis.scard("big"),
        ),
    ):
        fill()
        run(pace=Pace(max_keys=COUNT - 100))
        fill()
        result = run(resume=True)
        assert (result.status, result.matched, left()) == ("complete", COUNT, 0)


def test_a_checkpoint_whose_scans_had_all_finished_proves_nothing(server, state_dir):
    server.fill(k=COUNT)
    keysweep.delete(server.url, "k:*", pace=Pace(max_keys=10))
    (checkpoint,) = state_dir.glob("*.*")
    saved = json.loads(checkpoint.read_text())
    for scan in saved["walks"].values():
        scan["finished"] = True
    checkpoint.write_text(json.dumps(saved))
    assert keysweep.delete(server.url, "k:*", resume=True).changed == COUNT - 10


def test_runs_that_a_limit_ends_say_when_everything_was_last_covered(server):
    reasons = []
    for _ in range(5):
        server.fill(k=5 * COUNT)
        pace = Pace(max_keys=2 * COUNT)
        reasons.append(keysweep.delete(server.url, "k:*", pace=pace, resume=True).reason)
    assert "not been reached by any run yet" in reasons[1]
    assert "UTC have covered every part" in reasons[4]


@pytest.mark.parametrize("options", [{"ttl": 5000}, {"at": 4e9, "when": "always"}])
def test_small_resumed_runs_come_to_an_end(server, options):
    server.fill(k=43)
    results = [
        keysweep.expire(server.url, "k:*", resume=True, pace=Pace(max_keys=10), **options)
        for _ in range(5)
    ]
    assert [result.changed for result in results] == [10, 10, 10, 10, 3]
    assert (results[-1].status, results[-1].matched) == ("complete", 43)


@pytest.mark.parametrize("later", ["with another backup", "finds nothing"])
def test_a_run_that_completes_removes_the_checkpoint_of_an_earlier_one(
    server, state_dir, tmp_path, later
):
    server.fill(k=100)
    if later == "finds nothing":
        keysweep.delete(server.url, "k:*", pace=Pace(max_keys=10))
        server.redis.flushall()
        result = keysweep.delete(server.url, "k:*", hooks=Hooks(confirm=lambda _: True))
    else:
        keysweep.delete(server.url, "k:*", backup=tmp_path / "a", pace=Pace(max_keys=10))
        result = keysweep.delete(server.url, "k:*", backup=tmp_path / "b")
    assert (result.status, list(state_dir.glob("*.*"))) == ("complete", [])


def test_a_restart_during_the_check_after_the_pass(server, stack):
    server.fill(k=COUNT)
    server.call("SAVE")
    restarts = [1]

    def restart(command, forward):
        if command[:2] == [b"SCAN", b"0"] and restarts and server.call("DBSIZE") == 0:
            restarts.pop()
            server.kill()
            server.start()
            return HANG_UP
        return forward(command)

    proxy = stack.enter_context(Quirk(server, restart))
    result = keysweep.delete(proxy.url, "k:*", pace=Pace(max_latency=0.01))
    assert (restarts, result.status, server.keys()) == ([], "complete", set())


@pytest.mark.parametrize("state", ["never synced", "lost its primary", "cannot tell"])
def test_a_replica_that_is_out_of_sync_passes_nothing(server, stack, tmp_path, state):
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nnamespaces = ["k"]')
    server.put("k:1")
    replica = server.replica(stack)
    url = replica.url
    cli("check", "--policy", policy, "-u", url)
    if state == "cannot tell":
        url = replica.user("~* +@all -info")
    else:
        server.call("ACL", "SETUSER", "default", "-psync", "-sync")
        server.call("CLIENT", "KILL", "TYPE", "replica")
        until(lambda: replica.info("replication")["master_link_status"] == "down")
    if state == "never synced":
        replica.kill()
        (replica.folder / "dump.rdb").unlink(missing_ok=True)
        replica.start()
    for command in (["check", "--policy", policy], ["scan"], ["audit"], ["audit", "--full"]):
        assert "it is a replica" in cli_json(*command, "-u", url, code=3)["reason"]


@pytest.mark.slow
def test_a_node_that_joins_another_cluster_is_left_alone(start_cluster):
    ours, theirs = start_cluster(shards=2), start_cluster(shards=1)
    ours.fill(k=COUNT)
    theirs.fill(**{"k": 200, "k:{a}": 200})
    leaver, foreign = ours.add_node(), theirs.nodes[0]

    def defect():
        ours.nodes.remove(leaver)
        for node in ours.nodes:
            node.call("CLUSTER", "FORGET", leaver.call("CLUSTER", "MYID"))
        leaver.call("CLUSTER", "RESET", "SOFT")
        theirs.add_node(leaver)
        theirs.move_slot(foreign.call("CLUSTER", "KEYSLOT", "a"), foreign, leaver)

    midway = Midway(1, defect)
    result = keysweep.delete(ours.url, "k:*", pace=Pace(rate=COUNT / 4), hooks=midway.hooks)
    assert (midway.has_happened, result.status, ours.keys()) == (True, "complete", set())
    assert len(theirs.keys()) == 400
