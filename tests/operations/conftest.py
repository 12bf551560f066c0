from contextlib import ExitStack

import pytest
import redis

from rig import PATIENT_NODES, Cluster


@pytest.fixture(params=["server", "cluster"])
def anywhere(program, request):
    """One server, and then a cluster, with an application's client as `app`."""
    place = request.getfixturevalue(request.param)
    kind = redis.RedisCluster if request.param == "cluster" else redis.Redis
    place.app = kind.from_url(place.url)
    place.first = place.nodes[0] if request.param == "cluster" else place
    return place


@pytest.fixture(scope="module")
def module_cluster(program):
    with ExitStack() as stack:
        yield Cluster(stack, program, PATIENT_NODES)


@pytest.fixture
def emptied_cluster(module_cluster):
    """For tests that leave its nodes and slots as they are."""
    for node in module_cluster.nodes:
        node.call("FLUSHALL")
    return module_cluster
