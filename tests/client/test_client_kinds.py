"""redis-py and valkey-py, blocking and asyncio: each reaches its own keys, or is refused."""

import asyncio
import inspect

import pytest
import redis.asyncio
import valkey.asyncio

import keysweep
from keysweep import FailedError, RefusedError
from ports import free_port
from rig import Server
from scene import SentinelServer

HOST = "127.0.0.1"
KINDS = [redis, redis.asyncio, valkey, valkey.asyncio]


@pytest.fixture(params=KINDS, ids=lambda library: library.__name__)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def shared(program):
    with Server(program) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.call("FLUSHALL")
    for db in (0, 5):
        shared.client(db=db).set("a:1", 1)
    shared.call("CONFIG", "RESETSTAT")
    return shared


def databases_left(server):
    return [db for db in (0, 5) if server.client(db=db).exists("a:1")]


async def done(called):
    return await called if inspect.isawaitable(called) else called


def delete(client, *before):
    """The keys that were deleted, after the client has sent the commands `before`."""

    async def main():
        try:
            for command in before:
                await done(client.execute_command(*command))
            return (await keysweep.aio.delete(client, "a:*")).changed
        finally:
            await done(getattr(client, "aclose", client.close)())

    return asyncio.run(main())


def wrapped(client, prefix=""):
    """As tracing libraries wrap a client, or as code that adds a prefix does."""
    send = client.execute_command

    def execute_command(name, *words, **options):
        if name in ("GET", "EXISTS", "TTL"):
            words = (prefix + words[0],)
        return send(name, *words, **options)

    client.execute_command = execute_command
    return client


@pytest.mark.parametrize("options", [{}, {"single_connection_client": True}, {"protocol": 3}])
def test_a_client_reaches_its_database(server, library, options):
    assert delete(library.Redis(host=HOST, port=server.port, db=5, **options), ["PING"]) == 1
    assert "get" not in server.calls()  # only a wrapped client is tried out
    assert databases_left(server) == [0]


@pytest.mark.parametrize("options", [{}, {"single_connection_client": True}])
def test_a_select_or_a_prefix_is_refused_and_tracing_is_not(server, library, options):
    def client():
        return library.Redis(host=HOST, port=server.port, **options)

    with pytest.raises(RefusedError, match="another database"):
        delete(client(), ["SELECT", 5])
    with pytest.raises(RefusedError, match="prefix"):
        delete(wrapped(client(), "app:"), ["PING"])
    assert databases_left(server) == [0, 5]
    assert delete(wrapped(client()), ["PING"]) == 1


def test_one_traced_client_is_checked_by_many_calls_at_once(server, library):
    client = wrapped(library.Redis(host=HOST, port=server.port))
    attributes = set(vars(client.connection_pool))

    async def main():
        counts = [keysweep.aio.scan(client).count() for _ in range(8)]
        results = await asyncio.gather(*counts)
        await done(getattr(client, "aclose", client.close)())
        return [result.matched for result in results]

    assert asyncio.run(main()) == [1] * 8
    assert set(vars(client.connection_pool)) == attributes


def test_errors_are_explained(start, library):
    port = start("requirepass hush").port
    with pytest.raises(FailedError, match="rejected"):
        delete(wrapped(library.Redis.from_url(f"redis://:wrong@{HOST}:{port}")))
    with pytest.raises(FailedError, match="nothing listens"):
        delete(wrapped(library.Redis.from_url(f"redis://{HOST}:{free_port()}")))


def test_a_connect_function_is_run_or_refused(server, library):
    def on_connect(connection):
        connection.on_connect()
        connection.send_command("ECHO", "x")
        connection.read_response()

    name = f"{library.__name__.partition('.')[0]}_connect_func"
    pool = library.ConnectionPool(host=HOST, port=server.port, db=5, **{name: on_connect})
    if "asyncio" in library.__name__:
        with pytest.raises(RefusedError, match="async redis_connect_func"):
            delete(library.Redis(connection_pool=pool))
    else:
        assert delete(library.Redis(connection_pool=pool)) == 1
        assert server.calls()["echo"] > 1  # on the client's connection, and on keysweep's


def test_a_blocking_call_names_its_async_twin_and_pipelines_are_refused(server):
    for library in (redis.asyncio, valkey.asyncio):
        client = library.Redis(host=HOST, port=server.port)
        with pytest.raises(RefusedError, match=r"keysweep\.aio"):
            keysweep.delete(client, "a:*")
        with pytest.raises(RefusedError, match="pipeline"):
            asyncio.run(keysweep.aio.delete(client.pipeline(), "a:*"))


def test_cluster_clients(start_cluster):
    cluster = start_cluster(shards=2)
    for library in KINDS:
        cluster.fill(a=30)

        def client(library=library):
            return library.RedisCluster(host=HOST, port=cluster.nodes[0].port)

        with pytest.raises(RefusedError, match="prefix"):
            delete(wrapped(client(), "app:"))
        assert delete(wrapped(client())) == 30
        cluster.fill(a=30)
        assert delete(client()) == 30


def test_sentinel_clients(server, stack):
    settings = f"sentinel monitor main {HOST} {server.port} 1"
    sentinels = [(HOST, stack.enter_context(SentinelServer(server.program, settings)).port)]
    for library in KINDS:
        manager = library.Sentinel(sentinels)
        for client in (manager.master_for("main", db=5), manager.slave_for("main", db=5)):
            server.client(db=5).set("a:1", 1)
            manager.sentinels = library.Sentinel(sentinels).sentinels  # each has its own loop
            assert delete(client, ["PING"]) == 1
    assert databases_left(server) == [0]
