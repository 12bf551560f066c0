"""What can happen to a run. Each fault starts on settled servers, and returns True if it landed
while keysweep had work left."""

import socket
import time
from contextlib import suppress

from chaos_app import TAGS
from chaos_servers import OneServer, RecordingSelection, Sharded, freeze, patiently, thaw

from keysweep import RefusedError
from keysweep.keys.slots import slot_of
from keysweep.storage.run_records import read_record, running_ids, send_request


def kill_keysweep(run, dice):
    with run.held() as is_at_work:
        if is_at_work:
            run.process.kill()
            run.wait()
    return is_at_work


def pause_and_go_on(run, dice):
    """Sometimes the server drops the idle connections meanwhile."""
    ids = [id for id in running_ids() if _pid_of(id) == run.process.pid]
    with suppress(RefusedError):  # it has just ended
        for id in ids:
            send_request(id, "pause", {})
            time.sleep(dice.uniform(0.3, 1))
            is_at_work = run.is_at_work()
            if dice.random() < 0.5:
                dice.choice(run.servers.primaries).call("CLIENT", "KILL", "TYPE", "normal")
            send_request(id, "set", {"max_latency": dice.choice([0.0005, 0.003])})
            send_request(id, "continue", {})
            return is_at_work
    return False


def _pid_of(id):
    with suppress(RefusedError):
        return read_record(id)["pid"]


def kill_connections(run, dice):
    """The kill queues up behind keysweep's commands, which are run and never answered."""
    primary = dice.choice(run.servers.primaries)
    with socket.create_connection(("127.0.0.1", primary.port)) as killer:
        with run.held() as is_at_work:
            freeze(primary.process)
        time.sleep(0.15)
        killer.sendall(b"CLIENT KILL TYPE normal\r\n")
        thaw(primary.process)
        killer.recv(64)
    for replica in run.servers.replicas:
        replica.call("CLIENT", "KILL", "TYPE", "normal")
    return is_at_work


def restart_from_a_snapshot(run, dice):
    primary = dice.choice(run.servers.primaries)
    patiently(lambda: primary.call("SAVE"))
    time.sleep(dice.uniform(0.2, 1))  # what changes meanwhile is undone
    with run.held() as is_at_work:
        if not is_at_work:
            return False
        primary.kill()
        if dice.random() < 0.25:  # only the next invocation can notice
            run.process.kill()
            run.wait()
    primary.start()
    return True


def fail_over(run, dice):
    run.servers.promote(run.servers.pick_shard(dice)[1])
    run.servers.settle()
    return run.is_at_work()


def crash_and_return(run, dice):
    primary, replica = run.servers.pick_shard(dice)
    if dice.random() < 0.6:  # the replica misses the last changes
        freeze(replica.process)
        primary.call("CLIENT", "KILL", "TYPE", "replica")
        time.sleep(0.4)
    with run.held() as is_at_work:
        if is_at_work:
            primary.kill()
    thaw(replica.process)
    if is_at_work:
        run.servers.replace_by(replica, dice)
        primary.start()
        run.servers.rejoin(primary, replica)
    return is_at_work


def freeze_a_primary(run, dice):
    """It is replaced, its keys move on without it, and then it answers what it had been asked."""
    primary, replica = run.servers.pick_shard(dice)
    with run.held() as is_at_work:
        if not is_at_work:
            return False
        freeze(primary.process)
    run.servers.replace_by(replica, dice)
    run.app.overwrite(dice, replica, share=1)
    run.app.set_ttls(dice, replica, share=0.2)
    time.sleep(dice.uniform(0.5, 3))
    thaw(primary.process)
    time.sleep(0.2)
    run.servers.rejoin(primary, replica)
    return True


def freeze_a_replica(run, dice):
    _, replica = run.servers.pick_shard(dice)
    with run.held() as is_at_work:
        freeze(replica.process)
    time.sleep(1)
    thaw(replica.process)
    return is_at_work


def move_slots(run, dice):
    cluster, started = run.servers, time.monotonic()
    source, tags = dice.choice([item for item in cluster.by_primary(TAGS).items() if item[1]])
    target = dice.choice([node for node in cluster.primaries if node is not source])
    slots = [slot_of(tag) for tag in dice.sample(tags, min(len(tags), 4))]
    with run.held() as is_at_work:
        patiently(lambda: cluster.open_slot(slots[0], source, target, 5))
    for slot in slots[1:]:
        patiently(lambda slot=slot: cluster.open_slot(slot, source, target, 10))
    time.sleep(dice.uniform(0, 0.5))
    for slot in slots:
        patiently(lambda slot=slot: cluster.open_slot(slot, source, target, 1_000_000))
    others = [node for node in cluster.primaries if node not in (source, target)]
    target_id = target.call("CLUSTER", "MYID")
    for slot in slots:
        for node in (target, source, *others):
            patiently(lambda n=node, s=slot: n.call("CLUSTER", "SETSLOT", s, "NODE", target_id))
    cluster.settle()
    for node in (source, cluster.replicas[cluster.primaries.index(source)]):
        run.app.memory_after_moves[node].append(cluster.used_memory()[source])
    # MIGRATE sends a TTL, which starts anew when it arrives, and on Redis 6.2 at the replica too.
    for key in run.app.written:
        if slot_of(key) in slots:
            run.app.drift_ms[key] += (time.monotonic() - started) * 1000
    return is_at_work


def overwrite_values(run, dice):
    for _ in range(4):
        for primary in run.servers.primaries:
            run.app.overwrite(dice, primary, share=0.5)
        time.sleep(0.05)
    return run.is_at_work()


def set_own_ttls(run, dice):
    for primary in run.servers.primaries:
        run.app.set_ttls(dice, primary, share=0.15)
    return run.is_at_work()


def move_keys(run, dice):
    """To a database that may be done, or that was empty when the run began."""
    time.sleep(dice.uniform(0.5, 1.5))
    with run.held() as is_at_work:
        if is_at_work:
            run.let_commands_arrive()
            keys = sorted(run.left())
            db = dice.choice([run.app.dbs[0], *run.app.dbs])
            run.app.move(dice.sample(keys, len(keys) // 4), db)
    return is_at_work


def take_keys_out_of_the_index(run, dice):
    with run.held() as is_at_work:
        if is_at_work:
            run.let_commands_arrive()
            keys = sorted(run.left())
            if keys := dice.sample(keys, len(keys) // 4):
                run.app.take_out_of_index(dice, keys)
    return is_at_work


# Each of these holds keysweep still as it strikes, so the first fault of a run is sure to land.
_FAILOVERS = [crash_and_return, freeze_a_primary]
_FIRST = {
    OneServer: [kill_connections, restart_from_a_snapshot, restart_from_a_snapshot],
    RecordingSelection: [kill_connections, restart_from_a_snapshot, *_FAILOVERS],
    Sharded: [kill_connections, restart_from_a_snapshot, *_FAILOVERS, move_slots, move_slots],
}
_LATER = {
    OneServer: [],
    RecordingSelection: [freeze_a_replica],
    Sharded: [freeze_a_replica, fail_over],
}

UNDO_CHANGES = {restart_from_a_snapshot, *_FAILOVERS}
KEEP_THE_SCAN = {kill_connections, freeze_a_replica, overwrite_values, set_own_ttls}


def draw_faults(servers, dice, own=()):
    """`own` are those that the operation is drawn for. One of them comes first or second."""
    first = _FIRST[type(servers)]
    later = [
        *first,
        *_LATER[type(servers)],
        kill_keysweep,
        pause_and_go_on,
        overwrite_values,
        set_own_ttls,
    ]
    faults = [dice.choice(first), *dice.choices([*later, *own], k=dice.randint(2, 5))]
    if own:
        faults.insert(dice.randint(0, 1), dice.choice(own))
        if dice.random() < 0.3:  # with no restart or failover to make keysweep look again anyway
            faults = [fault for fault in faults if fault in {*own, *KEEP_THE_SCAN}]
    return faults
