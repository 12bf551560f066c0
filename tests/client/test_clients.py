"""Given a redis-py client, keysweep reaches exactly what that client reaches, or refuses."""

import functools
import threading
from unittest import mock

import pytest
import redis
from django.core.cache.backends.redis import RedisCacheClient
from redis.backoff import NoBackoff
from redis.cache import CacheConfig
from redis.retry import Retry

import keysweep
from keysweep import FailedError, RefusedError
from keysweep.client_libraries import run_blocking, take_connection
from ports import free_port
from quirks import Quirk, unknown
from scene import SentinelServer

HOST = "127.0.0.1"


@pytest.fixture
def databases(server):
    """Fills db 0 and db 5, and gives a function that says which still hold their key."""
    for db in (0, 5):
        server.client(db=db).set("a:1", 1)
    return lambda: [db for db in (0, 5) if server.client(db=db).exists("a:1")]


def pooled(port, pool=redis.ConnectionPool, kind=redis.Redis, **settings):
    return kind(connection_pool=pool(host=HOST, port=port, **settings))


def select_5(connection):
    connection.on_connect()
    connection.send_command("SELECT", 5)
    connection.read_response()


def after_select(client):
    client.execute_command("SELECT", 5)
    return client


def prefixed(words):
    return (words[0], f"app:{words[1]}", *words[2:]) if words[0] in ("GET", "SET") else words


class InMemory(redis.Connection):
    """As in fakeredis: it has an address, and never goes there."""

    def _connect(self):
        return mock.Mock()


class Selecting(redis.Connection):
    def on_connect_check_health(self, check_health=True):
        self.db = 5
        super().on_connect_check_health(check_health)

    if redis.VERSION < (5, 3):

        def on_connect(self):
            self.db = 5
            super().on_connect()


class PrefixingConnection(redis.Connection):
    def send_command(self, *words, **options):
        super().send_command(*prefixed(words), **options)


class OtherDatabasePool(redis.ConnectionPool):
    def make_connection(self):
        return self.connection_class(**self.connection_kwargs | {"db": 5})


class Prefixing:
    def execute_command(self, *words, **options):
        return super().execute_command(*prefixed(words), **options)


class PrefixingClient(Prefixing, redis.Redis):
    pass


class PrefixingMethods(redis.Redis):
    def get(self, name):
        return super().get(f"app:{name}")


class SelectingClient(redis.Redis):
    def execute_command(self, *words, **options):
        super().execute_command("SELECT", 5)
        reply = super().execute_command(*words, **options)
        super().execute_command("SELECT", 0)
        return reply


def wrapped(client, change=lambda words: words):
    send = client.execute_command
    client.execute_command = lambda *words, **options: send(*change(words), **options)
    return client


def stubbed(client):
    client.execute_command = mock.Mock(return_value=None)
    return client


ELSEWHERE = {
    "in memory": lambda port: pooled(port, connection_class=InMemory),
    "a connection that selects": lambda port: pooled(port, connection_class=Selecting),
    "a connection that prefixes": lambda port: pooled(port, connection_class=PrefixingConnection),
    "a connection factory": lambda port: pooled(
        port, connection_class=functools.partial(redis.Connection, db=5)
    ),
    "a pool that selects": lambda port: pooled(port, OtherDatabasePool),
    "a connect function": lambda port: redis.Redis(HOST, port, redis_connect_func=select_5),
    "SELECT in a pool": lambda port: after_select(redis.Redis(HOST, port)),
    "SELECT in a blocking pool": lambda p: after_select(pooled(p, redis.BlockingConnectionPool)),
    "SELECT on one connection": lambda port: after_select(redis.Redis(HOST, port).client()),
    "SELECT with each command": lambda port: SelectingClient(HOST, port),
    "a prefix in a subclass": lambda port: PrefixingClient(HOST, port),
    "a prefix in methods": lambda port: PrefixingMethods(HOST, port),
    "a prefix on the object": lambda port: wrapped(redis.Redis(HOST, port), prefixed),
    "a pipeline": lambda port: redis.Redis(HOST, port).pipeline(),
    "a stubbed client": lambda port: stubbed(redis.Redis(HOST, port)),
    "a mock": lambda _: mock.MagicMock(spec=redis.Redis),
    "a mock of a cluster": lambda _: mock.MagicMock(spec=redis.RedisCluster),
}


@pytest.mark.parametrize("make", ELSEWHERE.values(), ids=list(ELSEWHERE))
def test_a_client_that_reaches_something_else_is_refused(server, databases, make):
    with pytest.raises(RefusedError, match=r"(?i)pass (a URL|the client)"):
        keysweep.delete(make(server.port), "a:*")
    assert databases() == [0, 5]


def test_a_pool_that_goes_to_another_server_is_refused(server, start, databases):
    other = start()

    class Moved(redis.ConnectionPool):
        def make_connection(self):
            return self.connection_class(host=HOST, port=other.port)

    with pytest.raises(RefusedError, match=other.address):
        keysweep.delete(pooled(server.port, Moved), "a:*")
    assert databases() == [0, 5]


class Measuring:
    def execute_command(self, *words, **options):
        self.last = words[0]
        return super().execute_command(*words, **options)


class MeasuredClient(Measuring, redis.Redis):
    pass


class MeasuredPool(redis.BlockingConnectionPool):
    def get_connection(self, *arguments, **options):
        self.was_asked = True
        return super().get_connection(*arguments, **options)


class MeasuredConnection(redis.Connection):
    def send_command(self, *words, **options):
        self.last = words[0]
        super().send_command(*words, **options)


ORDINARY = {
    "plain": lambda port: redis.Redis(HOST, port, 5),
    "RESP3": lambda port: redis.Redis(HOST, port, 5, protocol=3, decode_responses=True),
    "from a URL": lambda port: redis.from_url(f"redis://{HOST}:{port}/5"),
    "one connection": lambda port: redis.Redis(HOST, port, 5, single_connection_client=True),
    "a blocking pool": lambda port: pooled(port, redis.BlockingConnectionPool, db="5"),
    "Django": lambda port: RedisCacheClient([f"redis://{HOST}:{port}/5"]).get_client(write=True),
    "a measured client": lambda port: MeasuredClient(HOST, port, 5),
    "measured, on one connection": lambda port: MeasuredClient(HOST, port, 5).client(),
    "a measured object": lambda port: wrapped(redis.Redis(HOST, port, 5)),
    "a measured pool": lambda port: pooled(port, MeasuredPool, db=5, max_connections=1),
    "a measured connection": lambda p: pooled(p, connection_class=MeasuredConnection, db=5),
    "a connect function": lambda port: redis.Redis(HOST, port, 5, redis_connect_func=select_5),
}


@pytest.mark.parametrize("make", ORDINARY.values(), ids=list(ORDINARY))
def test_ordinary_and_instrumented_clients_work_and_are_left_as_they_were(server, databases, make):
    client = make(server.port)
    client.ping()
    attributes = set(vars(client.connection_pool))
    assert keysweep.delete(client, "a:*").changed == 1
    assert databases() == [0]
    assert set(vars(client.connection_pool)) == attributes
    assert client.dbsize() == 0


def test_a_client_with_a_cache_works(server, databases):
    if server.version < (7, 4) or server.is_valkey or redis.VERSION < (7,):
        pytest.skip("caching needs Redis 7.4 or later, and early redis-py 6 lacks it with hiredis")
    client = MeasuredClient(HOST, server.port, 5, protocol=3, cache_config=CacheConfig())
    client.get("a:1")
    assert keysweep.delete(client, "a:*").changed == 1
    assert databases() == [0]


@pytest.mark.parametrize(("change", "left"), [(lambda words: words, [5]), (prefixed, [0, 5])])
def test_a_patch_of_redis_py_itself_is_judged_by_what_it_sends(server, databases, change, left):
    send = redis.Redis.execute_command

    @functools.wraps(send)
    def patched(self, *words, **options):
        return send(self, *change(words), **options)

    with mock.patch.object(redis.Redis, "execute_command", patched):
        try:
            keysweep.delete(server.client(), "a:*")
        except RefusedError:
            assert change is prefixed
    assert databases() == left


def test_a_pool_with_no_connection_to_lend_works(server, databases):
    client = pooled(server.port, redis.BlockingConnectionPool, max_connections=1, timeout=0.1)
    run_blocking(take_connection(client.connection_pool))
    assert keysweep.delete(client, "a:*").changed == 1


def test_a_connect_function_logs_in_and_cannot_move_the_run(start):
    server = start("requirepass hush")
    for db in (0, 5):
        server.client(db=db, password="hush").set("a:1", 1)

    def log_in(connection):
        connection.password = "hush"
        connection.db = 0 if threading.current_thread() is threading.main_thread() else 5
        connection.on_connect()

    assert keysweep.delete(server.client(redis_connect_func=log_in), "a:*").changed == 1
    assert [server.client(db=db, password="hush").dbsize() for db in (0, 5)] == [0, 1]


def test_a_connect_function_can_send_its_own_auth_and_read_errors(start):
    server = start("requirepass hush")
    server.client(password="hush").set("a:1", 1)

    def log_in(connection):
        connection.on_connect()
        connection.send_command("NO-SUCH-COMMAND")
        with pytest.raises(redis.ResponseError):
            connection.read_response()
        connection.send_command("AUTH", "hush")
        assert connection.read_response() == "OK"

    client = server.client(password="hush", redis_connect_func=log_in, decode_responses=True)
    assert keysweep.delete(client, "a:*").changed == 1


def test_a_tls_setting_that_cannot_be_applied_is_refused():
    client = redis.Redis(HOST, free_port(), ssl=True, ssl_validate_ocsp_stapled=True)
    with pytest.raises(RefusedError, match="ssl_validate_ocsp_stapled"):
        keysweep.delete(client, "a:*")


def test_select_is_noticed_without_client_info(server, stack, databases):
    server.client(db=5).set("b", 1)
    proxy = Quirk(server, lambda c, forward: unknown(c) if c[0] == b"CLIENT" else forward(c))
    client = redis.Redis(HOST, stack.enter_context(proxy).port, protocol=2)
    client.response_callbacks.pop("SELECT")
    with pytest.raises(RefusedError, match="another database"):
        keysweep.delete(after_select(client), "a:*")
    client.execute_command("SELECT", 0)
    assert keysweep.delete(client, "a:*").changed == 1
    assert databases() == [5]


@pytest.mark.parametrize("rules", ["+@all -client", "+@read +@write +@scripting +ping"])
def test_a_narrow_user_works(server, rules):
    server.put("a:1")
    client = MeasuredClient.from_url(server.user(f"~a:* {rules}"), protocol=2)
    client.ping()
    assert keysweep.delete(client, "a:*").changed == 1


def test_a_credential_provider_is_asked_and_its_errors_leak_nothing(start):
    server = start("requirepass hush")
    server.client(password="hush").set("a:1", 1)
    provider = mock.Mock(spec=redis.CredentialProvider)
    provider.get_credentials.side_effect = ValueError("cannot renew hush")
    with pytest.raises(FailedError, match="ValueError") as failure:
        keysweep.delete(server.client(credential_provider=provider), "a:*")
    assert "hush" not in str(failure.value)
    provider.get_credentials.side_effect = lambda: ("hush",)
    assert keysweep.delete(server.client(credential_provider=provider), "a:*").changed == 1


def test_a_client_whose_server_is_gone_fails_plainly():
    client = MeasuredClient(HOST, free_port(), retry=Retry(NoBackoff(), 0))
    with pytest.raises(FailedError, match="nothing listens"):
        keysweep.delete(client, "a:*")


def test_a_client_on_a_unix_socket(start):
    server = start("unixsocket redis.sock")
    client = MeasuredClient(unix_socket_path=str(server.folder / "redis.sock"), db=2)
    client.set("a:1", 1)
    assert keysweep.delete(client, "a:*").changed == 1


def test_cluster_clients(cluster):
    class PrefixingCluster(Prefixing, redis.RedisCluster):
        pass

    class MeasuredCluster(Measuring, redis.RedisCluster):
        pass

    cluster.fill(a=30)
    port = cluster.nodes[0].port
    for client in (PrefixingCluster(HOST, port), redis.RedisCluster(HOST, port).pipeline()):
        with pytest.raises(RefusedError):
            keysweep.delete(client, "a:*")
    client = MeasuredCluster(HOST, port, redis_connect_func=lambda connection: None)
    assert keysweep.delete(client, "a:*").changed == 30


def test_sentinel_clients(server, start, stack):
    server.client(db=5).set("a:1", 1)
    settings = f"sentinel monitor main {HOST} {server.port} 1"
    sentinels = [(HOST, stack.enter_context(SentinelServer(server.program, settings)).port)]

    class Remapping(redis.Sentinel):
        def discover_master(self, service_name):
            return HOST, start().port

    for client in (
        Remapping(sentinels).master_for("main", db=5),
        redis.Sentinel(sentinels).master_for("main", PrefixingClient, db=5),
        after_select(redis.Sentinel(sentinels).master_for("main")),
    ):
        with pytest.raises(RefusedError):
            keysweep.delete(client, "a:*")
    manager = redis.Sentinel(sentinels, force_master_ip="localhost")
    result = keysweep.delete(manager.master_for("main", MeasuredClient, db=5), "a:*")
    assert (result.changed, result.nodes[0].address) == (1, f"localhost:{server.port}")
