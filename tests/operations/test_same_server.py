"""Plans, backups and saved audits know a server by its ids, wherever its address leads now."""

import json
import shutil
import time
from pathlib import Path

import pytest

import keysweep
from bench.servers import is_in_sync, until
from keysweep import Hooks, Pace, RefusedError
from quirks import Quirk
from rig import Midway, Server, cli

ELSEWHERE = "where the backup came from"


@pytest.fixture
def forward(stack):
    """A port forward. Set its `real` to make it lead elsewhere."""
    return lambda server: stack.enter_context(Quirk(server, lambda command, send: send(command)))


@pytest.fixture
def production_and_staging(start, stack):
    """Staging has started from production's RDB, so it has inherited a replication id."""
    production, staging = start(), start()
    production.replica(stack)
    production.fill(session=10)
    production.call("SAVE")
    source, copy = (Path(s.redis.config_get("dir")["dir"]) for s in (production, staging))
    staging.kill()
    shutil.copy(source / "dump.rdb", copy)
    staging.start()
    return production, staging


@pytest.mark.parametrize("step", [1, -1], ids=["made on production", "made on staging"])
def test_a_plan_tells_a_copy_from_its_source(production_and_staging, forward, tmp_path, step):
    first, second = production_and_staging[::step]
    port = forward(first)
    keysweep.delete(port.url, "session:*", plan=tmp_path / "plan")
    port.real = second
    assert "new plan" in cli("apply", tmp_path / "plan", "-y", "-u", port.url, code=2).stderr
    assert len(second.keys()) == 10
    port.real = first
    assert keysweep.apply(port.url, tmp_path / "plan").changed == 10


def test_one_address_may_follow_a_failover(server, stack, forward, tmp_path):
    server.fill(session=10, job=5)
    replica, port = server.replica(stack), forward(server)
    keysweep.delete(port.url, "session:*", plan=tmp_path / "plan")
    keysweep.delete([port.url], "job:*", backup=tmp_path / "folder")
    server.call("WAIT", 1, 1000)
    replica.call("REPLICAOF", "NO", "ONE")
    port.real = replica
    assert keysweep.apply(port.url, tmp_path / "plan").changed == 10
    assert ELSEWHERE not in "".join(keysweep.restore([port.url], tmp_path / "folder").notes)
    assert len(replica.keys()) == 5


def test_a_plan_with_ids_is_not_applied_by_address_alone(server, tmp_path):
    server.fill(session=10)
    keysweep.delete(server.url, "session:*", plan=tmp_path / "plan")
    with pytest.raises(RefusedError, match=r"\+info"):
        keysweep.apply(server.user("~* +@all -info"), tmp_path / "plan")


def test_a_plan_is_checked_again_after_the_question(start, forward, tmp_path):
    first, second = start(), start()
    for each in (first, second):
        each.fill(session=10)
    port = forward(first)
    keysweep.delete([port.url], "session:*", plan=tmp_path / "plan")
    hooks = Hooks(confirm=lambda preview: setattr(port, "real", second) or True)
    with pytest.raises(RefusedError, match="since the preview"):
        keysweep.apply([port.url], tmp_path / "plan", hooks=hooks)
    assert len(second.keys()) == 10


@pytest.fixture
def pair(start, forward):
    """Two forwards, to servers whose keys are in different databases."""
    a, b = start(), start()
    a.fill(a=5)
    b.client(db=1).mset({f"b:{n}": "x" for n in range(7)})
    return forward(a), forward(b)


def swap(pair):
    pair[0].real, pair[1].real = pair[1].real, pair[0].real


def sizes(server):
    return [server.client(db=db).dbsize() for db in (0, 1)]


def test_each_file_of_a_folder_goes_to_its_own_server(pair, tmp_path):
    urls, (a, b) = [port.url for port in pair], (port.real for port in pair)
    keysweep.delete(urls, "?:*", all_dbs=True, backup=tmp_path / "undo")
    swap(pair)
    assert ELSEWHERE not in "".join(keysweep.restore(urls, tmp_path / "undo").notes)
    assert (sizes(a), sizes(b)) == ([5, 0], [0, 7])


def test_a_folder_is_refused_if_a_forward_leads_to_a_third_server(pair, start, tmp_path):
    urls = [port.url for port in pair]
    keysweep.delete(urls, "?:*", all_dbs=True, backup=tmp_path / "undo")
    pair[0].real = start()
    with pytest.raises(RefusedError, match="one of its files"):
        keysweep.restore(urls, tmp_path / "undo")
    assert [sizes(port.real) for port in pair] == [[0, 0], [0, 0]]


def test_a_folder_is_restored_after_a_restart(server, tmp_path):
    server.fill(a=5)
    keysweep.delete(server.url, "a:*", all_dbs=True, backup=tmp_path / "undo")
    server.kill(), server.start()
    result = keysweep.restore(server.url, tmp_path / "undo")
    assert (result.changed, "has restarted" in "".join(result.notes)) == (5, True)


@pytest.mark.parametrize("all_dbs", [True, False], ids=["folder", "file"])
def test_a_resumed_backup_takes_no_keys_of_another_server(start, forward, tmp_path, all_dbs):
    first, second = start(), start()
    for each in (first, second):
        each.fill(k=10)
    port, options = forward(first), {"backup": tmp_path / "undo", "all_dbs": all_dbs}
    keysweep.delete(port.url, "k:*", pace=Pace(max_keys=3), **options)
    port.real = second
    with pytest.raises(RefusedError, match="another server"):
        keysweep.delete(port.url, "k:*", resume=True, **options)
    assert len(second.keys()) == 10


def test_the_note_of_a_restore_goes_by_ids(start, forward, tmp_path):
    source, other = start(), start()
    source.put("k:1")
    port = forward(source)
    keysweep.delete(port.url, "k:*", backup=tmp_path / "undo")
    port.real = other
    assert ELSEWHERE in "".join(keysweep.restore(port.url, tmp_path / "undo").notes)
    assert ELSEWHERE not in "".join(keysweep.restore(source.url, tmp_path / "undo").notes)


@pytest.mark.slow
def test_a_cluster_is_the_home_of_its_backup_through_any_node(cluster, tmp_path):
    cluster.fill(k=30)
    keysweep.delete(cluster.url, "k:*", backup=tmp_path / "undo")
    last = cluster.live_primaries()[-1]
    result = keysweep.restore(f"redis://localhost:{last.port}", tmp_path / "undo")
    assert (result.changed, ELSEWHERE in "".join(result.notes)) == (30, False)


def test_each_server_is_compared_with_its_own_saved_audit(pair, tmp_path):
    urls, saved = [port.url for port in pair], tmp_path / "audit.json"
    saved.write_text(json.dumps(keysweep.audit(urls, all_dbs=True).to_dict()))
    swap(pair)
    audit = keysweep.audit(urls, all_dbs=True, since=saved)
    assert [(bool(part.since), part.growth) for part in audit.parts] == [(True, ())] * 2
    assert "--since" not in "".join(audit.notes)


@pytest.mark.parametrize("all_dbs", [True, False], ids=["folder", "file"])
def test_a_restart_behind_a_port_mapping_needs_map_address(server, forward, tmp_path, all_dbs):
    server.fill(k=10)
    port, undo = forward(server), tmp_path / "undo"
    delete = ("delete", "k:*", "--backup", undo, "-y", "-u", port.url, *["--all-dbs"] * all_dbs)
    cli(*delete, "--max-keys", 3, code=3)
    server.call("SAVE"), server.kill(), server.start()
    mapped = ("--map-address", f"{server.address}=127.0.0.1:{port.port}")
    commands = [(*delete, "--resume"), ("restore", undo, "-y", "-u", port.url)]
    for command in commands[1:] if all_dbs else commands[:1]:
        assert "--map-address" in cli(*command, code=2).stderr
        cli(*command, *mapped)


def redirected_delete(port, elsewhere, max_stall, before=lambda: None):
    def redirect():
        before()
        old, port.real = port.real, elsewhere
        old.redis.client_kill_filter(_type="normal", skipme=True)

    midway = Midway(20, redirect, then_hurry=True)
    pace = Pace(rate=50, max_stall=max_stall)
    return keysweep.delete(port.url, "k:*", pace=pace, hooks=midway.hooks)


def wait_until_old(server, seconds=4):
    while server.info("server").number("uptime_in_seconds") < seconds:
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1], ids=["from production", "from staging"])
def test_a_run_does_not_follow_its_address_to_another_server(production_and_staging, forward, step):
    first, second = production_and_staging[::step]
    for each in (first, second):
        each.fill(k=2000)
        each.call("WAIT", 1, 1000)
    wait_until_old(second)
    result = redirected_delete(forward(first), second, 3)
    assert (result.status, len(second.keys("k:*"))) == ("incomplete", 2000)
    assert "another server" in result.reason


@pytest.mark.slow
def test_a_server_that_ran_beside_the_first_is_not_its_restart(start, forward):
    first, second = start(), start()
    first.fill(k=3000)

    def start_second():
        second.kill()
        second.start()
        second.fill(k=100)
        wait_until_old(second, 6)

    result = redirected_delete(forward(first), second, 3, start_second)
    assert (result.status, len(second.keys())) == ("incomplete", 100)


@pytest.mark.slow
def test_a_run_follows_its_address_to_a_promoted_replica(server, stack, forward):
    server.fill(k=2000)
    wait_until_old(replica := server.replica(stack))
    result = redirected_delete(
        forward(server), replica, 30, lambda: replica.call("REPLICAOF", "NO", "ONE")
    )
    assert (result.status, replica.keys()) == ("complete", set())


@pytest.mark.slow
def test_a_run_follows_its_address_to_a_replica_that_was_added_since(stack, server, forward):
    old, new = (stack.enter_context(Server(server.program)) for _ in range(2))
    old.fill(k=5000)
    wait_until_old(new)

    def let_it_look():
        keys = old.redis.dbsize()
        until(lambda: old.redis.dbsize() < keys - 30)

    def hand_over():
        new.call("REPLICAOF", "127.0.0.1", old.port)
        until(lambda: is_in_sync(old, new))
        let_it_look()
        new.call("REPLICAOF", "NO", "ONE")
        let_it_look()

    result = redirected_delete(forward(old), new, 30, hand_over)
    assert (result.status, new.keys()) == ("complete", set())
