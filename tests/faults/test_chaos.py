"""A seeded random mix of faults. CHAOS_SEEDS=20 makes it longer."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

import keysweep
from bench.topologies import is_in_sync, until
from rig import spawn
from scene import (
    PATTERN,
    assert_swept,
    sessions_left,
    set_the_scene,
)


def pairs(cluster):
    by_port = {node.port: node for node in cluster.nodes}
    roles = [(node, node.info("replication")) for node in cluster.nodes]
    return [(by_port[int(info["master_port"])], n) for n, info in roles if info["role"] == "slave"]


def is_healthy(cluster):
    with suppress(keysweep.FailedError):
        views = {
            str(sorted((a, b, owner[1]) for a, b, owner, *_ in n.call("CLUSTER", "SLOTS")))
            for n in cluster.nodes
        }
        is_up = all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in cluster.nodes)
        shards = pairs(cluster)
        return (
            is_up
            and len(views) == 1
            and len(shards) == 3
            and all(is_in_sync(*pair) for pair in shards)
        )
    return False


def kill_connections(cluster, dice):
    dice.choice(cluster.nodes).call("CLIENT", "KILL", "TYPE", "normal")


def fail_over(cluster, dice):
    cluster.promote(dice.choice(pairs(cluster))[1])


def crash_and_return(cluster, dice):
    primary, replica = dice.choice(pairs(cluster))
    primary.kill()
    until(lambda: replica.info("replication")["role"] == "master")
    primary.start()


def restart_from_a_snapshot(cluster, dice):
    primary, _ = dice.choice(pairs(cluster))
    primary.call("SAVE")
    time.sleep(0.3)  # what goes meanwhile comes back
    primary.kill()
    primary.start()


def move_slots(cluster, dice):
    for slot in dice.sample(range(16_384), 15):
        source = cluster.owner(slot)
        target = dice.choice([node for node in cluster.live_primaries() if node is not source])
        cluster.move_slot(slot, source, target)


def freeze_a_replica(cluster, dice):
    _, replica = dice.choice(pairs(cluster))
    replica.process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    replica.process.send_signal(signal.SIGCONT)


FAULTS = [
    kill_connections,
    fail_over,
    crash_and_return,
    restart_from_a_snapshot,
    move_slots,
    freeze_a_replica,
]


@pytest.mark.chaos
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", 8))))
def test_a_random_mix_of_faults(start_cluster, stack, seed):
    dice = random.Random(seed)
    cluster = start_cluster("cluster-allow-replica-migration no", replicas=True)
    set_the_scene(stack, cluster, cluster.nodes)
    arguments = ["delete", PATTERN, "-u", cluster.url, "--yes", "--resume"]
    arguments += ["--scan-on", dice.choice(["primary", "primary", "replica"])]

    def slow_run():
        left = sessions_left(cluster)
        process = spawn(stack, *arguments, "--rate", 250, stderr=subprocess.DEVNULL)
        until(lambda: sessions_left(cluster) < left)
        return process

    process = slow_run()
    for fault in dice.choices([*FAULTS, None], k=6):
        if process.poll() is not None or not sessions_left(cluster):
            break
        if fault:
            fault(cluster, dice)
            until(lambda: is_healthy(cluster))
        else:
            process.kill()
            process.wait()
            process = slow_run()
    assert process.wait() == 0, process.stdout.read()
    assert_swept(cluster)
