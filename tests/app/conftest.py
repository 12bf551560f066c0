from contextlib import ExitStack

import pytest
from app_places import Place

from rig import Cluster, Server


@pytest.fixture(scope="session")
def places(program):
    with ExitStack() as stack:
        server = stack.enter_context(Server(program))
        cluster = Cluster(stack, program, "cluster-node-timeout 30000", shards=2)
        yield {"server": Place(server, [server]), "cluster": Place(cluster, cluster.nodes)}


@pytest.fixture(params=["server", "cluster"])
def place(request, places):
    """An empty server or cluster that knows no script."""
    place = places[request.param]
    for node in place.nodes:
        node.call("FLUSHALL")
        node.call("SCRIPT", "FLUSH")
        node.call("CONFIG", "RESETSTAT")
    return place


@pytest.fixture
def client(place):
    with place.client() as client:
        yield client
