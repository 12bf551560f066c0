import signal
import threading
import time

import pytest
import redis

import keysweep
from bench.servers import is_in_sync, until
from keysweep import Address, Pace, Target
from keysweep.keys.slots import slot_of
from quirks import Quirk
from rig import Midway, cli, cli_json, one_line
from scene import (
    PATTERN,
    SESSIONS,
    STEADY,
    USERS,
    assert_swept,
    sessions_left,
    set_the_scene,
    sweep_through,
)


def test_found_from_a_replica_and_swept_side_by_side(start_cluster):
    cluster = start_cluster(replicas=True)
    cluster.fill(session=SESSIONS, user=USERS)
    url = cluster.replicas[1].url
    assert sorted(keysweep.scan(url, PATTERN)) == sorted(cluster.keys(PATTERN))
    assert cli_json("delete", PATTERN, "-u", url, "--dry-run")["matched"] == SESSIONS
    seen = []
    result = keysweep.delete(
        url, PATTERN, pace=STEADY, hooks=keysweep.Hooks(on_progress=seen.append)
    )
    assert_swept(cluster, result)
    assert [node.address for node in result.nodes] == [p.address for p in cluster.primaries]
    assert any(
        all(0 < node.fraction < 1 for node in progress.nodes) for progress in seen if progress.nodes
    )
    assert all("errorstat_CROSSSLOT" not in p.info("errorstats") for p in cluster.primaries)


def test_a_borrowed_cluster_client_and_a_type_filter(cluster):
    cluster.fill(session=500)
    client = redis.RedisCluster.from_url(cluster.url, decode_responses=True)
    for number in range(50):
        client.hset(f"session:h{number}", "f", 1)
    assert keysweep.delete(client, keysweep.Selection(PATTERN, type="hash")).changed == 50
    assert len(cluster.keys()) == 500
    assert client.eval("return 1", 1, "a") == 1  # Valkey 9.1.0's scripting is easy to break


def test_a_hash_tag_visits_only_its_shard(cluster):
    cluster.fill(**{"{t}": 300, "user": 300})
    owner = cluster.owner_of("t")
    seed = next(node for node in cluster.nodes if node is not owner)
    assert cli_json("delete", "{t}:*", "-u", seed.url, "--yes")["changed"] == 300
    assert ["scan" in node.calls() for node in cluster.nodes] == [n is owner for n in cluster.nodes]


def test_valkeys_cluster_databases(server, start_cluster):
    if not server.is_valkey:
        assert "database 1" in one_line("scan", "-u", start_cluster().url, "-n", 1, code=1)
        return
    cluster = start_cluster("cluster-databases 4")
    cluster.fill(session=30)
    for number in range(30):
        cluster.owner_of(f"session:{number}").client(db=1).set(f"session:{number}", 1)
    assert keysweep.delete(cluster.url + "/1", PATTERN).changed == 30
    assert [node.client(db=1).dbsize() for node in cluster.nodes] == [0, 0, 0]
    assert len(cluster.keys()) == 30


def test_an_address_map_leads_through_port_forwards(cluster, stack):
    cluster.fill(session=300)
    unlinks = []

    def forwarded(command, forward):
        unlinks.extend(command[1:] if command[0] == b"UNLINK" else ())
        return forward(command)

    forwards = [stack.enter_context(Quirk(node, forwarded)) for node in cluster.nodes]
    maps = [f"--map-address={f.real.address}=127.0.0.1:{f.port}" for f in forwards]
    cli("delete", PATTERN, "-u", forwards[0].url, *maps, "--yes")
    assert (len(unlinks), cluster.keys()) == (300, set())


def test_an_address_that_leads_to_another_cluster_stops_before_any_write(start_cluster):
    ours, theirs = start_cluster(shards=2), start_cluster(shards=1)
    ours.fill(session=100)
    theirs.fill(session=100)
    wrong = f"{ours.nodes[1].address}={theirs.nodes[0].address}"
    assert "another server" in one_line(
        "delete", PATTERN, "-y", "-u", ours.url, "--map-address", wrong, code=2
    )
    assert len(ours.keys()) == len(theirs.keys()) == 100


@pytest.mark.parametrize("rules", ["+scan +unlink", "+@all -cluster"])
def test_a_user_who_cannot_see_the_topology_never_gets_exit_0(cluster, rules):
    cluster.fill(session=100)
    url = cluster.nodes[0].user(f"~* {rules}")
    assert "CLUSTER NODES" in one_line("delete", PATTERN, "-y", "-u", url, code=2)
    assert "CLUSTER NODES" in one_line("scan", "-u", url, code=2)


@pytest.mark.parametrize("moved", [0, 40, 100])
def test_a_slot_that_is_stuck_half_moved(cluster, moved):
    cluster.fill(**{"session:{t}": 100, "user": 100})
    source = cluster.owner_of("t")
    target = next(node for node in cluster.nodes if node is not source)
    cluster.open_slot(slot_of(b"t"), source, target, moved)
    assert len(list(keysweep.scan(cluster.url, "session:{t}:*"))) == 100
    result = keysweep.delete(cluster.url, PATTERN)
    assert (result.status, result.matched, result.changed) == ("complete", 100, 100)
    assert len(cluster.keys()) == 100


def test_keys_that_leave_between_scan_and_unlink(cluster, stack):
    cluster.fill(**{"session:{t}": 100})
    source = cluster.owner_of("t")
    target = next(node for node in cluster.nodes if node is not source)
    moves = [lambda: cluster.open_slot(slot_of(b"t"), source, target, 95)]

    def move_first(command, forward):
        if command[0] == b"UNLINK" and moves:
            moves.pop()()
        return forward(command)

    proxy = stack.enter_context(Quirk(source, move_first))
    to = Target(
        addresses=(Address("127.0.0.1", target.port),),
        address_map={source.address: f"127.0.0.1:{proxy.port}"},
    )
    result = keysweep.delete(to, PATTERN)
    assert (result.status, result.changed, cluster.keys()) == ("complete", 100, set())
    assert {"errorstat_ASK", "errorstat_TRYAGAIN"} & source.info("errorstats").keys()


def reshard_both_ways(cluster):
    first, _, last = cluster.primaries
    for slot in range(40):
        cluster.move_slot(16_383 - slot, last, first)
    for slot in range(40):
        cluster.move_slot(5460 - slot, first, last)


@pytest.mark.promise(1, 2)
def test_slots_that_move_both_ways(cluster, stack):
    set_the_scene(stack, cluster, cluster.nodes)
    mover = threading.Thread(target=reshard_both_ways, args=[cluster])
    result = sweep_through(cluster.url, mover.start, after=SESSIONS // 4)
    mover.join()
    assert_swept(cluster, result)


def test_a_listing_through_a_resharding_has_each_key_once(cluster):
    cluster.fill(session=SESSIONS, user=USERS)
    midway = Midway(SESSIONS // 3, lambda: reshard_both_ways(cluster))
    names = list(keysweep.scan(cluster.url, PATTERN, pace=Pace(rate=4000), hooks=midway.hooks))
    assert midway.has_happened
    assert sorted(names) == sorted(cluster.keys(PATTERN))


def test_a_slot_that_leaves_and_returns_unseen(cluster, stack):
    """Its keys are away just while their node is scanned, and no snapshot is made in between."""
    cluster.fill(**{"session:{t}": 100})
    slot, home = slot_of(b"t"), cluster.owner_of("t")
    away = next(node for node in cluster.nodes if node is not home)
    trips = [1]

    def hide(command, forward):
        if command[0] != b"SCAN" or b"MATCH" not in command or not trips:
            return forward(command)
        trips.pop()
        until(lambda: "scan" in away.calls())
        cluster.move_slot(slot, home, away)
        page = forward(command)
        cluster.move_slot(slot, away, home)
        return page

    proxy = stack.enter_context(Quirk(home, hide))
    to = Target(
        addresses=(Address("127.0.0.1", away.port),),
        address_map={home.address: f"127.0.0.1:{proxy.port}"},
    )
    assert (keysweep.delete(to, PATTERN).status, cluster.keys()) == ("complete", set())


@pytest.mark.slow
def test_an_atomic_migration(cluster, stack):
    first, _, last = cluster.primaries
    if first.is_valkey:
        command = (
            last,
            "MIGRATESLOTS",
            "SLOTSRANGE",
            15_000,
            16_383,
            "NODE",
            first.call("CLUSTER", "MYID"),
        )
    elif first.version >= (8, 4):
        command = (first, "MIGRATION", "IMPORT", 15_000, 16_383)
    else:
        pytest.skip("this server has no atomic migration")
    set_the_scene(stack, cluster, cluster.nodes)

    def migrate():
        command[0].call("CLUSTER", *command[1:])
        until(lambda: cluster.owner(16_000) is first)

    result = sweep_through(cluster.url, migrate, pace=Pace(rate=3000), after=SESSIONS // 10)
    assert_swept(cluster, result)


@pytest.mark.parametrize("how", ["planned", "crash"])
def test_failover(start_cluster, stack, how):
    cluster = start_cluster(replicas=True)
    set_the_scene(stack, cluster, cluster.nodes)
    faults = {
        "planned": lambda: cluster.promote(cluster.replicas[0]),
        "crash": cluster.primaries[0].kill,
    }
    result = sweep_through(cluster.url, faults[how], after=SESSIONS // 10)
    assert cluster.replicas[0] in cluster.live_primaries()
    assert_swept(cluster, result)


@pytest.mark.promise(2)
def test_a_failover_brings_back_keys_on_a_shard_that_was_finished(start_cluster, stack):
    cluster = start_cluster(replicas=True)
    cluster.fill(session=SESSIONS, user=USERS)
    cluster.fill(**{"session:9{a}": 2 * SESSIONS})  # keeps the last shard busy
    primary, replica = cluster.primaries[0], cluster.replicas[0]
    primary.call("ACL", "SETUSER", "default", "-psync", "-sync")
    primary.call("CLIENT", "KILL", "TYPE", "replica")

    def fail_over(progress):
        if progress.nodes and progress.nodes[0].complete and primary.process.poll() is None:
            primary.kill()
            replica.call("CLUSTER", "FAILOVER", "TAKEOVER")

    result = keysweep.delete(
        cluster.url, PATTERN, pace=Pace(rate=15_000), hooks=keysweep.Hooks(on_progress=fail_over)
    )
    assert primary.process.poll() is not None
    assert_swept(cluster, result)


def test_a_primary_gone_for_good_is_named_after_the_others_are_done(start_cluster, stack):
    cluster = start_cluster("cluster-require-full-coverage no")
    set_the_scene(stack, cluster, cluster.nodes)
    lost = cluster.primaries[1]
    result = sweep_through(cluster.url, lost.kill, pace=Pace(rate=8000, max_stall=2), after=1000)
    assert result.status == "incomplete"
    assert f"{lost.address} (slots 5461-10921)" in result.reason
    assert sessions_left(cluster) == 0
    result = cli_json(
        "delete", PATTERN, "-u", cluster.url, "-y", "--resume", "--max-stall", "2s", code=3
    )
    assert "5461-10921" in result["reason"]


@pytest.mark.slow
def test_a_cluster_that_is_down_for_a_while(start_cluster, stack):
    cluster = start_cluster()
    set_the_scene(stack, cluster, cluster.nodes)
    lost = cluster.primaries[1]
    lost.call("SAVE")

    def outage():
        lost.kill()
        until(lambda: "errorstat_CLUSTERDOWN" in cluster.primaries[0].info("errorstats"))
        lost.start()

    assert_swept(cluster, sweep_through(cluster.url, outage, pace=Pace(rate=2000), after=200))


def test_a_cluster_that_stays_down_ends_the_run(start_cluster, stack):
    """Its other nodes go on answering SCAN, and refuse every UNLINK."""
    cluster = start_cluster()
    set_the_scene(stack, cluster, cluster.nodes)
    lost = cluster.primaries[1]
    result = sweep_through(cluster.url, lost.kill, pace=Pace(rate=1000, max_stall=1), after=100)
    assert result.status == "incomplete"
    assert f"{lost.address} (slots 5461-10921)" in result.reason
    assert "CLUSTERDOWN" in result.reason


@pytest.mark.parametrize("pattern", [PATTERN, "session:{t}:*"])
def test_keys_on_a_node_that_alone_knows_that_it_imports_them(cluster, pattern):
    """So it is after the source of a migration has failed over."""
    cluster.fill(**{"session:{t}": 100})
    source = cluster.owner_of("t")
    target = next(node for node in cluster.nodes if node is not source)
    cluster.open_slot(slot_of(b"t"), source, target, 40)
    source.call("CLUSTER", "SETSLOT", slot_of(b"t"), "STABLE")
    assert (keysweep.delete(source.url, pattern).changed, cluster.keys()) == (100, set())


def test_keys_that_a_broken_migration_stranded_are_not_passed_over(cluster):
    cluster.fill(**{"session:{t}": 100})
    source = cluster.owner_of("t")
    target = next(node for node in cluster.nodes if node is not source)
    cluster.open_slot(slot_of(b"t"), source, target, 40)
    for node in (source, target):
        node.call("CLUSTER", "SETSLOT", slot_of(b"t"), "STABLE")
    result = keysweep.delete(cluster.url, PATTERN)
    assert (result.changed, sum(result.failed.values())) == (60, len(target.keys()))


@pytest.mark.slow
def test_a_primary_that_is_promoted_back_after_a_long_time(start_cluster, stack):
    cluster = start_cluster(replicas=True)
    set_the_scene(stack, cluster, cluster.nodes)
    primary, replica = cluster.primaries[0], cluster.replicas[0]

    def there_and_back():
        cluster.promote(replica)
        until(lambda: is_in_sync(replica, primary))
        time.sleep(12.5)  # longer than the run waits for a node
        cluster.promote(primary)

    failovers = threading.Thread(target=there_and_back)
    result = sweep_through(
        cluster.url, failovers.start, pace=Pace(rate=600, max_stall=12), after=100
    )
    failovers.join()
    assert_swept(cluster, result)


@pytest.mark.slow
def test_a_frozen_primary_is_in_the_preview_and_holds_up_no_other(start_cluster, hurried):
    cluster = start_cluster("cluster-require-full-coverage no")
    cluster.fill(session=3000)
    frozen = cluster.primaries[2]
    frozen.process.send_signal(signal.SIGSTOP)
    done = cli("delete", PATTERN, "-y", "-u", cluster.url, "--max-stall", "2s", code=3)
    assert f"Missing   {frozen.address} (slots 10922-16383): it does not answer" in done.stderr
    assert not any(node.keys() for node in cluster.primaries[:2])
