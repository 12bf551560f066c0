"""The first contact with a target. An unreachable server is an error, unless it fails over."""

from dataclasses import replace

from keysweep.client.access import Access
from keysweep.client.cluster import Cluster
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.client.topology import Snapshot, Standalone, Topology
from keysweep.client.turns import Call
from keysweep.errors import FailedError
from keysweep.spec import options as opt


def discover(
    access: Access, wanted_slots: int, call: Call | None = None, *, awaits_failover: bool = False
) -> tuple[Topology, Snapshot]:
    problems, call = [], call or Call()
    for seed in access.seeds or [None]:
        attempt = replace(access, seeds=(seed,)) if seed and access.seeds[1:] else access
        standalone = Standalone(attempt, call)
        try:
            node = standalone.find_after_failover() if awaits_failover else standalone.find()
        except BaseException as error:
            standalone.close()
            if not isinstance(error, UnavailableError):
                raise
            problems.append(f"cannot use {standalone.place}: {error}")
            continue
        if not node.myself:
            return standalone, Snapshot([node], [])
        standalone.release()
        standalone.close()
        return _cluster(access, call, node, wanted_slots)
    raise FailedError(problems[0])


def _cluster(
    access: Access, call: Call, seed: Node, wanted_slots: int
) -> tuple[Topology, Snapshot]:
    cluster = Cluster(access, call, seed, wanted_slots)
    try:
        snapshot = cluster.take_snapshot({})
        if not snapshot.nodes:
            gap = snapshot.gaps[0]
            raise FailedError(
                f"{seed.address} is in a cluster, and {gap.place} cannot be used: {gap.why}. "
                f"Behind NAT or a port forward, use {opt.MAP_ADDRESS}"
            )
    except BaseException:
        cluster.close()
        raise
    return cluster, snapshot
