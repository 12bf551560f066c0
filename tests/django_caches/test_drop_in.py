"""With keysweep's CLIENT_CLASS, a django-redis cache answers and raises as it did without."""

import hashlib
import socket
import subprocess
import sys

import fakeredis
import pytest
import redis
from django.core.cache import cache
from django.test import override_settings
from django_redis.client import HerdClient, SentinelClient, ShardClient
from django_redis.pool import ConnectionFactory

import keysweep.django
from keysweep import FailedError, IncompleteError, Pace, RefusedError
from keysweep.django import ClientMixin
from scene import SentinelServer

pytestmark = pytest.mark.filterwarnings("ignore:set on sharded client")

KEYS = ["page:1", "page:2", "page:é", "user:1"]


class Herd(ClientMixin, HerdClient):
    pass


class Sentinel(ClientMixin, SentinelClient):
    pass


class Sharded(ClientMixin, ShardClient):
    pass


@pytest.fixture
def configure(server, stack, monkeypatch):
    def configure(location=server.url, params=(), **options):
        monkeypatch.setattr(ConnectionFactory, "_pools", {})  # it keeps them by URL alone
        default = {
            "BACKEND": "django_redis.cache.RedisCache",
            "LOCATION": location,
            "KEY_PREFIX": "s[*",
            "OPTIONS": {"CLIENT_CLASS": "keysweep.django.Client", **options},
            **dict(params),
        }
        stack.enter_context(override_settings(CACHES={"default": default}))

    return configure


@pytest.fixture
def closed_url():
    with socket.socket() as ours:  # bound, so that nobody else listens there
        ours.bind(("127.0.0.1", 0))
        yield f"redis://127.0.0.1:{ours.getsockname()[1]}"


def use_each_method():
    for version in (1, 2):
        cache.set_many(dict.fromkeys(KEYS, 1), version=version)
    cache.client.set(cache.client.make_key("page:1", prefix="other"), 1)
    assert sorted(cache.keys("page:*")) == sorted(cache.iter_keys("page:*", 2)) == KEYS[:3]
    assert cache.delete_pattern("page:?", itersize=5) == 2
    assert cache.delete_pattern("page:?") == cache.delete_pattern("") == 0
    assert cache.delete_pattern("*", prefix="other") == 1
    assert cache.delete_pattern("*", 2) == len(KEYS)
    assert (sorted(cache.keys("*")), cache.keys("*", version=2)) == (KEYS[2:], [])


@pytest.mark.parametrize("kind", ["default", "herd", "sharded", "sentinel"])
def test_each_client_deletes_and_lists_through_keysweep(server, configure, stack, kind):
    if kind == "sentinel":
        monitor = f"sentinel monitor main 127.0.0.1 {server.port} 1"
        sentinel = stack.enter_context(SentinelServer(server.program, monitor))
        configure(
            "redis://main/0",
            CLIENT_CLASS=f"{__name__}.Sentinel",
            CONNECTION_FACTORY="django_redis.pool.SentinelConnectionFactory",
            SENTINELS=[("127.0.0.1", sentinel.port)],
        )
    elif kind == "sharded":
        configure([f"{server.url}/{db}" for db in range(3)], CLIENT_CLASS=f"{__name__}.Sharded")
    else:
        configure(**({"CLIENT_CLASS": f"{__name__}.Herd"} if kind == "herd" else {}))
    server.put("page:1")
    server.call("CONFIG", "RESETSTAT")
    use_each_method()
    assert not {"keys", "del"} & server.calls().keys()
    assert server.redis.exists("page:1")


def test_fakeredis_in_the_process_still_works(server, configure):
    configure(CONNECTION_POOL_KWARGS={"connection_class": fakeredis.FakeRedisConnection})
    use_each_method()
    assert server.keys() == set()


def test_a_given_client_is_the_one_that_is_used(server, configure):
    configure()
    cache.set("page:1", 1)
    cache.set("page:2", 1, client=(other := server.client(db=3)))
    assert cache.keys("*", client=other) == list(cache.iter_keys("*", client=other)) == ["page:2"]
    assert (cache.delete_pattern("*", client=other), cache.keys("*")) == (1, ["page:1"])


def test_with_no_prefix_only_a_star_takes_everything(server, configure):
    configure(params={"KEY_FUNCTION": lambda key, prefix, version: key})
    server.put("a", "b")
    assert (cache.delete_pattern(""), cache.delete_pattern("*")) == (0, 2)


def test_a_pattern_that_gets_hashed_is_logged(configure, caplog):
    configure(params={"KEY_FUNCTION": lambda key, *_: hashlib.sha1(key.encode()).hexdigest()})
    cache.set("page:1", 1)
    assert (cache.delete_pattern("page:*"), "hashed" in caplog.text) == (0, True)
    assert cache.delete_pattern("page:1") == 1


def test_a_call_that_its_pace_cuts_short_raises(configure):
    configure(KEYSWEEP_PACE=Pace(max_keys=1))
    cache.set_many(dict.fromkeys(KEYS, 1))
    for call in (cache.keys, cache.delete_pattern):
        with pytest.raises(IncompleteError, match="max_keys"):
            call("page:*")


def test_a_server_that_is_down_raises_redis_pys_error(configure, closed_url):
    configure(closed_url, SOCKET_TIMEOUT=0.2)
    for call in (cache.delete_pattern, cache.keys, lambda text: [*cache.iter_keys(text)]):
        with pytest.raises(redis.ConnectionError):
            call("page:*")
    with pytest.raises(FailedError):
        keysweep.django.clear()


def test_ignored_exceptions_are_logged(configure, closed_url, caplog):
    configure(closed_url, SOCKET_TIMEOUT=0.2, IGNORE_EXCEPTIONS=True)
    with override_settings(DJANGO_REDIS_LOG_IGNORED_EXCEPTIONS=True):
        assert cache.delete_pattern("page:*") is cache.keys("page:*") is None
        assert keysweep.django.delete_pattern("page:*").status == "failed"
    assert [each.name for each in caplog.records] == ["keysweep", "django_redis.cache"] * 3


def test_a_mistake_is_not_ignored(configure):
    class Own(redis.Connection):
        def _connect(self):
            return super()._connect()

    configure(IGNORE_EXCEPTIONS=True)
    with pytest.raises(RefusedError, match="never closed"):
        cache.delete_pattern("page:[1")
    configure(IGNORE_EXCEPTIONS=True, CONNECTION_POOL_KWARGS={"connection_class": Own})
    for call in (cache.delete_pattern, cache.keys, keysweep.django.delete_pattern):
        with pytest.raises(RefusedError, match="connection class"):
            call("page:*")


@pytest.mark.parametrize("rules", ["~*:page:1 +@all", "~* +@all -unlink -del", "~* +@all -scan"])
def test_keys_that_the_server_will_not_delete_raise(server, configure, rules):
    configure()
    cache.set_many(dict.fromkeys(KEYS, 1))
    configure(server.user(rules))
    with pytest.raises(redis.ResponseError) as raised:
        cache.delete_pattern("page:*")
    assert not raised.value.result
    configure(server.user(rules), IGNORE_EXCEPTIONS=True)
    assert cache.delete_pattern("page:*") is None
    assert not keysweep.django.delete_pattern("page:*")


def test_an_error_from_the_server_is_no_connection_error(server, configure, stack):
    configure(f"{server.url}/99")
    with pytest.raises(redis.ResponseError, match="DB index"):
        cache.delete_pattern("page:*")
    configure(KEYSWEEP_PACE=keysweep.Pace(max_stall=1.5))
    cache.set("page:1", 1)
    server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    stack.callback(server.call, "CONFIG", "SET", "min-replicas-to-write", 0)
    with pytest.raises(redis.ResponseError, match="NOREPLICAS"):
        cache.delete_pattern("page:*")


def test_a_replica_lists_keys_and_deletes_none(server, configure, stack):
    configure()
    cache.set("page:1", 1)
    configure(server.replica(stack).url)
    assert cache.keys("*") == ["page:1"]
    with pytest.raises(redis.ResponseError):
        cache.delete_pattern("*")


@pytest.mark.slow
def test_a_shard_that_is_down_raises(server, configure, closed_url):
    configure([server.url, closed_url], CLIENT_CLASS=f"{__name__}.Sharded", SOCKET_TIMEOUT=0.5)
    with pytest.raises(redis.ConnectionError):
        cache.delete_pattern("*")


@pytest.mark.slow
@pytest.mark.timeout(120)  # the default of other calls is 300 s
def test_with_no_timeout_a_paused_server_is_not_waited_for(start, configure):
    server = start()
    configure(server.url, CONNECTION_POOL_KWARGS={"socket_timeout": None})
    cache.set("page:1", 1)
    server.call("CLIENT", "PAUSE", 600_000, "WRITE")
    with pytest.raises(redis.TimeoutError) as raised:
        cache.delete_pattern("page:*")
    assert isinstance(raised.value, IncompleteError)
    assert not keysweep.django.delete_pattern("page:*", pace=Pace(rate=1000))
    server.call("CLIENT", "UNPAUSE")


def test_the_rest_needs_no_django_redis():
    code = "import sys; sys.modules['django_redis'] = None; from keysweep.django import *"
    subprocess.run([sys.executable, "-c", code], check=True)
