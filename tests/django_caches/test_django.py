"""Patterns mean what `cache.get` means, and never reach another cache's keys."""

import asyncio
import hashlib
import io
import os
import subprocess
import sys
from functools import partial

import pytest
from django.core.cache import cache, caches
from django.core.cache.backends.redis import RedisCache, RedisCacheClient
from django.core.management import CommandError, call_command
from django.test import override_settings

import keysweep
import keysweep.django
from keysweep import RefusedError, Target, Tls
from keysweep.client.access import access_to
from keysweep.client.as_url import as_url
from keysweep.django.management.commands.keysweep import Command
from scene import SentinelServer

pytestmark = pytest.mark.filterwarnings("ignore:Cache key")

OWN, DJANGO_REDIS = "django.core.cache.backends.redis.RedisCache", "django_redis.cache.RedisCache"
LOCMEM = "django.core.cache.backends.locmem.LocMemCache"
KEYS = ["page:1", "page:2", "page:home", "user:1", "page\\"]


@pytest.fixture(params=[OWN, DJANGO_REDIS], ids=["django", "django-redis"])
def backend(request):
    return request.param


@pytest.fixture
def configure(server, stack):
    """Caches in one database, each with all of KEYS in two versions, beside a key of no cache."""

    def configure(backend=OWN, **others):
        common = {"BACKEND": backend, "LOCATION": f"{server.url}/0"}
        given = {"default": {"KEY_PREFIX": "s*"}, "other": {"KEY_PREFIX": "shop"}} | others
        stack.enter_context(override_settings(CACHES={n: common | given[n] for n in given}))
        for name in given:
            for version in (None, 11):
                caches[name].set_many(dict.fromkeys(KEYS, 1), version=version)
        server.put("page:1")
        return server.keys()

    return configure


def left(name="default", version=None):
    return list(caches[name].get_many(KEYS, version=version))


def hashed(key, prefix, version):
    return f"{prefix}:{version}:{hashlib.sha1(key.encode()).hexdigest()}"


def test_a_pattern_takes_the_keys_of_one_version_of_one_cache(server, configure, backend):
    before = configure(backend)
    assert keysweep.django.delete_pattern("page:*", dry_run=True).would_change == 3
    assert keysweep.django.delete_pattern("page:?").changed == 2
    assert keysweep.django.delete_pattern("user:*", "other", version=11).changed == 1
    assert keysweep.django.delete_pattern("*home", cache=cache).changed == 1
    assert before - server.keys() == {
        *(b"s*:1:page:1", b"s*:1:page:2", b"s*:1:page:home", b"shop:11:user:1")
    }


def test_a_selection_for_any_other_call(server, configure):
    configure()
    selection = keysweep.django.selection("page:*", "user:*", exclude="page:?")
    found = keysweep.scan(keysweep.django.client(), selection)
    assert set(found) == {b"s*:1:page:home", b"s*:1:user:1"}


def test_a_whole_cache_from_asyncio(server, configure, backend):
    before = configure(backend)

    async def main():
        client, whole = keysweep.django.client(), keysweep.django.selection(all=True)
        assert (await keysweep.aio.scan(client, whole).count()).matched == len(KEYS)
        assert (await keysweep.aio.expire(client, whole, ttl=200, when="lt")).changed == len(KEYS)
        but_users = keysweep.django.selection(all=True, exclude="user:*")
        assert await keysweep.aio.delete(client, but_users)

    asyncio.run(main())
    assert (left(), len(before - server.keys())) == (["user:1"], len(KEYS) - 1)


@pytest.mark.parametrize("pattern", ["page:?", "page:[^1]*", "*e:[a-z]*", "page\\", "PAGE:*", None])
def test_locmem_matches_as_redis_does(configure, pattern):
    delete = partial(keysweep.django.delete_pattern, pattern) if pattern else keysweep.django.clear
    outcomes = []
    for backend in (OWN, LOCMEM):
        configure(backend, other={"KEY_PREFIX": "s*:1:x"})
        cache.set("page:0", 1, timeout=-1)
        counted, result = delete(cache, dry_run=True), delete(cache)
        counts = (counted.would_change, counted.changed, result.status, result.changed)
        outcomes.append((counts, left(), left(version=11), left("other")))
    assert outcomes[0] == outcomes[1]


def test_caches_in_memory_keep_the_guards(configure, tmp_path):
    elsewhere = {"BACKEND": OWN, "KEY_PREFIX": "s*:1:page", "KEY_FUNCTION": without_version}
    configure(LOCMEM, other=elsewhere)
    for options in ({"max_matches": 2}, {"backup": tmp_path / "backup"}):
        with pytest.raises(RefusedError, match=next(iter(options))):
            keysweep.django.delete_pattern("page:*", **options)
    with pytest.raises(TypeError):
        keysweep.django.clear(dryrun=True)
    assert keysweep.django.delete_pattern("page:*").changed == 3
    configure("django.core.cache.backends.dummy.DummyCache")
    result = keysweep.django.delete_pattern("page:*")
    assert (result.status, result.matched) == ("complete", 0)


@pytest.mark.parametrize(
    "default",
    [
        {},
        {"KEY_PREFIX": "shop", "VERSION": 3},
        {"KEY_FUNCTION": lambda key, prefix, version: f"[app]/{key}*/{version}"},
        {"KEY_FUNCTION": hashed, "KEY_PREFIX": "app"},
    ],
    ids=["no prefix", "version", "function", "hashed"],
)
def test_clear_takes_the_cache_and_no_more(server, configure, backend, default):
    before = configure(backend, default=default)
    assert keysweep.django.clear().status == "complete"
    assert left() == []
    assert len(before - server.keys()) == len(KEYS)


def test_a_pattern_cannot_spill_into_what_follows_the_key(configure):
    configure(default={"KEY_FUNCTION": lambda key, prefix, version: f"app:{key}*]{version}"})
    with pytest.raises(RefusedError, match="never closed"):
        keysweep.django.delete_pattern("page:[12")
    assert keysweep.django.delete_pattern("page\\").changed == 1
    assert (left(), left(version=11)) == (KEYS[:-1], KEYS)


def test_a_cache_whose_prefix_starts_with_ours_is_left_alone(configure):
    function = {"KEY_FUNCTION": lambda key, prefix, version: f"{prefix}:{key}"}
    configure(default={"KEY_PREFIX": "app", **function}, other={"KEY_PREFIX": "app:x", **function})
    keysweep.django.delete_pattern("*:1")
    keysweep.django.clear()
    assert (left(), left("other")) == ([], KEYS)


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (None, lambda: keysweep.django.delete_pattern("")),
        (None, lambda: keysweep.django.delete_pattern("*")),
        (None, keysweep.django.selection),
        (None, lambda: keysweep.django.selection("", all=True)),
        (None, lambda: keysweep.django.selection("page:*", exclude="")),
        (None, lambda: keysweep.django.delete_pattern(b"page:*")),
        (None, lambda: keysweep.django.delete_pattern("page:*", "missing")),
        (hashed, lambda: keysweep.django.delete_pattern("page:*")),
        (lambda key, p, v: f"app:{key[:200]}", lambda: keysweep.django.delete_pattern("page:*")),
        (
            lambda key, p, v: f"{'users' if key.startswith('user') else 'app'}:{key}",
            lambda: keysweep.django.delete_pattern("user:*"),
        ),
        (lambda key, p, v: key, keysweep.django.clear),
        (lambda key, p, v: f"app:v{v}{key}", keysweep.django.clear),
        (lambda key, p, v: hashed(f"{key}{v}", p, 0), keysweep.django.clear),
        (lambda key, p, v: hashed(f"{key}{p}", "all", v), keysweep.django.clear),
    ],
)
def test_what_could_miss_keys_or_take_others_is_refused(server, configure, function, call):
    before = configure(default={"KEY_PREFIX": "app", "KEY_FUNCTION": function})
    with pytest.raises(RefusedError):
        call()
    assert server.keys() == before


class _ByKey(RedisCacheClient):
    def get_client(self, key=None, *, write=False):
        return super().get_client(key, write=len(key or "") % 2 == 0)


class ShardedCache(RedisCache):
    def __init__(self, server, params):
        super().__init__(server, params)
        self._class = _ByKey


def test_other_backends_and_sharded_caches_are_refused(server):
    both = [f"{server.url}/0", f"{server.url}/1"]
    shards = {"CLIENT_CLASS": "django_redis.client.ShardClient"}
    for complaint, params in (
        ("DatabaseCache", {"BACKEND": "django.core.cache.backends.db.DatabaseCache"}),
        ("several", {"BACKEND": DJANGO_REDIS, "LOCATION": both, "OPTIONS": shards}),
        ("several", {"BACKEND": f"{__name__}.ShardedCache", "LOCATION": both}),
    ):
        with override_settings(CACHES={"default": params}):  # noqa: SIM117
            with pytest.raises(RefusedError, match=complaint):
                keysweep.django.clear()


def test_it_writes_to_the_primary(server, stack, configure, backend):
    replica = server.replica(stack)
    configure(backend, default={"LOCATION": [server.url, replica.url]})
    assert keysweep.django.delete_pattern("page:*").changed == 3


def manage(*words):
    output = io.StringIO()
    call_command(Command(), *words, stdout=output, stderr=io.StringIO())
    return output.getvalue()


def test_the_command_applies_the_prefix_to_patterns_prefixes_and_exclusions(server, configure):
    before = configure()
    manage("delete", "page:?", "--prefix", "user", "--exclude=*:2", "-y")
    assert before - server.keys() == {b"s*:1:page:1", b"s*:1:user:1"}
    manage("--cache", "other", "delete", "--all", "--cache-version", "11", "--yes")
    assert (left("other", 11), len(before - server.keys())) == ([], 2 + len(KEYS))
    assert manage("scan", "--raw-keys", "--", "page:*") == "page:1\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["delete", "*"], "--all"),
        (["flush"], "delete --all"),
        (["delete", "p*", "--regex", "^(?!page:home)"], "--raw-keys"),
        (["delete", "p*", "-n", "0"], "CACHES"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (["delete", ""], "empty"),
                (["rename", "page:*", "--from", "", "--to", "old:"], "--raw-keys"),
                (["delete", "--no-ttl"], "--all"),
                (["delete", "page:*", "--exclude", "page:1", "page:2"], "repeat --exclude"),
                (["members", "page:1", "x*", "--delete"], "--raw-keys"),
                (["--", "flush"], "delete --all"),
            ]
        ),
    ],
)
def test_the_command_refuses_what_could_reach_further(server, configure, words, complaint):
    before = configure()
    with pytest.raises(CommandError, match=complaint) as refusal:
        manage(*words, "--yes")
    assert (refusal.value.returncode, server.keys()) == (2, before)


@pytest.mark.slow
def test_the_command_on_a_hashed_cache_and_with_a_backup(server, configure, tmp_path):
    before = configure(DJANGO_REDIS, default={"KEY_FUNCTION": hashed, "KEY_PREFIX": "app"})
    with pytest.raises(CommandError, match="hashes"):
        manage("delete", "page:*", "-y")
    manage("delete", "--all", "-y", "--cache-version", "11", "--backup", tmp_path / "backup")
    assert (left(version=11), len(before - server.keys())) == ([], len(KEYS))
    manage("restore", tmp_path / "backup", "-y")
    assert server.keys() == before


@pytest.mark.slow
def test_from_a_shell_through_sentinel_and_with_no_password_shown(start, stack, tmp_path):
    server = start("requirepass s3cr3t")
    server.client(password="s3cr3t", db=2).mset({":1:page:1": 1, "page:1": 1})
    lines = [f"sentinel monitor main 127.0.0.1 {server.port} 1", "sentinel auth-pass main s3cr3t"]
    sentinel = stack.enter_context(SentinelServer(server.program, *lines))
    options = {
        "CLIENT_CLASS": "django_redis.client.SentinelClient",
        "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
        "SENTINELS": [("127.0.0.1", sentinel.port)],
        "PASSWORD": "s3cr3t",
    }
    default = {"BACKEND": DJANGO_REDIS, "LOCATION": "redis://main/2", "OPTIONS": options}
    (tmp_path / "own.py").write_text(
        f"INSTALLED_APPS = ['keysweep.django']\nCACHES = {{'default': {default}}}"
    )
    words = ["delete", "page:*", "-y", "--backup", "backup", "--settings", "own"]
    done = subprocess.run(
        [sys.executable, "-m", "django", "keysweep", *words],
        cwd=tmp_path,
        env=os.environ | {"KEYSWEEP_URL": "unix:///nowhere", "KEYSWEEP_SENTINEL_AUTH": "other"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "redis+sentinel://" in done.stderr
    assert "s3cr3t" not in done.stdout + done.stderr
    assert server.client(password="s3cr3t", db=2).keys() == [b"page:1"]


def test_a_clients_settings_reach_the_command_line_or_are_refused():
    def target(location, **options):
        client = RedisCacheClient([location], **options).get_client(write=True)
        return Target.from_url(as_url(access_to(client)))

    heroku = target("rediss://ann:p%40ss@h:6380/2", ssl_cert_reqs=None)
    assert heroku == Target.from_url("rediss://ann:p%40ss@h:6380/2?ssl_cert_reqs=none")
    verified = target("rediss://h", ssl_ca_certs="/ca.pem", ssl_check_hostname=True)
    assert verified.tls == Tls(cacert="/ca.pem")
    assert target("unix:///r%20s.sock?db=3") == Target.from_url("unix:///r s.sock?db=3")
    for options in ({"ssl_ca_data": "PEM"}, {"encoding": "latin-1"}):
        with pytest.raises(RefusedError, match="no option for"):
            target("rediss://h", **options)


def without_version(key, prefix, version):
    return f"{prefix}:{key}"


def test_a_longer_prefix_counts_only_in_the_same_database(server, configure, backend):
    plain = {"KEY_FUNCTION": without_version}
    inner = plain | {"KEY_PREFIX": "app:page"}
    configure(backend, default=plain | {"KEY_PREFIX": "app"}, other=inner)
    with pytest.raises(RefusedError, match="another cache in this database"):
        keysweep.django.delete_pattern("page:*")
    elsewhere = inner | {"LOCATION": f"{server.url}/1"}
    configure(backend, default=plain | {"KEY_PREFIX": "app"}, other=elsewhere)
    assert keysweep.django.delete_pattern("page:*")
    assert (left(), left("other")) == (["user:1", "page\\"], KEYS)


def test_every_version_of_a_cache_with_a_longer_prefix_stays(configure):
    configure(default={"KEY_PREFIX": "shop"}, other={"KEY_PREFIX": "shop:1:x"})
    assert keysweep.django.clear()
    assert (left(), left("other"), left("other", 11)) == ([], KEYS, KEYS)


def test_two_names_of_one_host_are_one_server(server, configure):
    other = {"KEY_PREFIX": "shop:1:x", "LOCATION": f"redis://127.1:{server.port}/0"}
    configure(default={"KEY_PREFIX": "shop"}, other=other)
    assert keysweep.django.clear()
    assert (left(), left("other")) == ([], KEYS)


def test_a_function_that_rewrites_only_djangos_own_keys_is_noticed(configure):
    def function(key, prefix, version):
        return hashed(key, prefix, version) if key.startswith("views.") else f"{prefix}:{key}"

    configure(default={"KEY_PREFIX": "app", "KEY_FUNCTION": function})
    with pytest.raises(RefusedError, match="hashes or rewrites"):
        keysweep.django.delete_pattern("*cache_page*")


class Subclassed(RedisCache):
    pass


class OwnKeys(RedisCache):
    def make_key(self, key, version=None):
        return f"site:1:own:{version}:{key}"


def hashed_without_version(key, prefix, version):
    return f"{prefix}:{hashlib.sha1(key.encode()).hexdigest()}"


@pytest.fixture(params=["library", pytest.param("command", marks=pytest.mark.slow)])
def delete(request):
    """Deletes what matches the pattern, or with none the whole cache."""

    def delete(pattern=None):
        if request.param == "command":
            manage("delete", pattern or "--all", "--yes")
        else:
            assert keysweep.django.delete_pattern(pattern) if pattern else keysweep.django.clear()

    return delete


@pytest.mark.parametrize(
    "other",
    [
        {"BACKEND": f"{__name__}.Subclassed"},
        {"BACKEND": f"{__name__}.OwnKeys", "KEY_PREFIX": "x"},
        {"KEY_FUNCTION": hashed},
        {"KEY_FUNCTION": hashed, "BACKEND": DJANGO_REDIS, "VERSION": "blue"},
    ],
    ids=["subclass", "make_key", "hashed", "named version"],
)
def test_another_cache_is_known_by_the_keys_that_it_makes(configure, delete, other):
    configure(default={"KEY_PREFIX": "site"}, other={"KEY_PREFIX": "site:1"} | other)
    delete()
    assert (left(), left("other"), left("other", 11)) == ([], KEYS, KEYS)


def test_a_cache_that_cannot_be_told_from_ours_refuses_a_clear(server, configure, delete):
    other = {"KEY_PREFIX": "site:1", "KEY_FUNCTION": hashed_without_version}
    before = configure(default={"KEY_PREFIX": "site"}, other=other)
    with pytest.raises((RefusedError, CommandError), match="another cache"):
        delete()
    assert server.keys() == before
    delete("page:*")
    assert (left(), left("other")) == (["user:1", "page\\"], KEYS)


def test_a_cache_whose_keys_are_unknown_refuses_the_call(server, configure, delete):
    tenant = ["site:1"]
    other = {"KEY_FUNCTION": lambda key, prefix, version: f"{tenant[0]}:x:{key}"}
    before = configure(default={"KEY_PREFIX": "site"}, other=other)
    tenant.clear()
    with pytest.raises((RefusedError, CommandError), match="IndexError"):
        delete()
    assert server.keys() == before


@pytest.mark.parametrize("function", [None, hashed, hashed_without_version])
def test_only_what_another_cache_can_write_is_left_out(configure, delete, function):
    default = {"KEY_PREFIX": "app", "KEY_FUNCTION": without_version}
    configure(default=default, other={"KEY_PREFIX": "app:user", "KEY_FUNCTION": function})
    ours = ["user:profile:42", "user:7up:42", "user:42", "user:profile:7"]
    cache.set_many(dict.fromkeys(ours, 1))
    caches["other"].set("profile:42", 1, version=3)
    delete("*:42")
    assert list(cache.get_many(ours)) == ["user:profile:7"]
    delete("user:profile:*")
    assert (cache.get_many(ours), caches["other"].get("profile:42", version=3)) == ({}, 1)
    with pytest.raises((RefusedError, CommandError), match="another cache"):
        delete("user:*")
