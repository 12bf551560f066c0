"""The first contact with a target. Here an unreachable server is an error, not a wait."""

from dataclasses import replace

from keysweep.errors import FailedError
from keysweep.server.access import Access
from keysweep.server.cluster import Cluster
from keysweep.server.link import UnavailableError
from keysweep.server.node import Node
from keysweep.server.standalone import Standalone
from keysweep.server.topology import Survey, Topology


def discover(access: Access, wanted_slots: int) -> tuple[Topology, Survey]:
    problems = []
    for attempt in [replace(access, seeds=(seed,)) for seed in access.seeds] or [access]:
        standalone = Standalone(attempt)
        try:
            node = standalone.find()
        except BaseException as error:
            standalone.close()
            if not isinstance(error, UnavailableError):
                raise
            problems.append(f"cannot use {standalone.place}: {error}")
            continue
        if not node.myself:
            return standalone, Survey([node], [])
        standalone.close()
        return _cluster(access, node, wanted_slots)
    raise FailedError(problems[0])


def _cluster(access: Access, seed: Node, wanted_slots: int) -> tuple[Topology, Survey]:
    cluster = Cluster(access, seed, wanted_slots)
    try:
        survey = cluster.survey({})
        if not survey.nodes:
            gap = survey.gaps[0]
            raise FailedError(
                f"{seed.link.address} is in a cluster, and {gap.place} cannot be used: {gap.why}. "
                "Behind NAT or a port forward, use --map-address"
            )
    except BaseException:
        cluster.close()
        raise
    return cluster, survey
