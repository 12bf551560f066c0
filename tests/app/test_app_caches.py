"""Dropping one entry, tenants, codecs, and one loader at a time."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio
import valkey.asyncio
from app_workers import HITS

import keysweep
from bench.servers import until
from keysweep import RefusedError
from keysweep.app import JSON, AsyncStore, Cache, Store, Template

PAGES = Cache("site", "page:{id:int}", ttl=600, load_timeout=600)
PRICES = Cache("tenants:{tenant}", "price:{id:int}", ttl=600, codec=JSON)


def never():
    raise AssertionError("it is cached")


def claims(place):
    return sum(calls.get("zcount", 0) for calls in (node.calls() for node in place.nodes))


def test_one_entry_is_dropped_and_a_load_from_before_is_not_stored(client):
    store = Store(client)
    for number in (1, 2):
        store.cached(PAGES, lambda: "old", id=number)
    Store(client).delete(PAGES, id=1)
    assert store.cached(PAGES, never, id=2) == b"old"

    def overtaken():
        assert not store.lookup(PAGES, id=1).found
        store.delete(PAGES, id=1)
        return "stale"

    assert store.cached(PAGES, overtaken, id=1) == b"stale"
    assert store.cached(PAGES, lambda: "new", id=1) == b"new"


def test_each_tenant_has_its_own_generation(place, client):
    store, tenants = Store(client), ["acme", "acme:v1", "*", ""]
    for tenant in tenants:
        store.cached(PRICES, lambda tenant=tenant: tenant, tenant=tenant, id=1)
    for bumped, tenant in enumerate(tenants, 1):
        Store(client).bump(PRICES, tenant=tenant)
        left = [each for each in tenants if store.lookup(PRICES, tenant=each, id=1).found]
        assert left == tenants[bumped:]
        assert keysweep.delete(client, store.old_generations(PRICES, tenant=tenant)).changed == 1
    assert all(client.ttl(key) > 600 for key in place.keys("tenants:*"))
    for fields in ({}, {"tenant": "acme", "id": 1}):
        with pytest.raises(RefusedError, match="tenant"):
            store.bump(PRICES, **fields)


def test_a_tenants_generation_outlives_its_entries(client):
    store = Store(client)
    store.lookup(PRICES, tenant="acme", id=1)
    client.expire("tenants:acme:version", 100)
    store.cached(PRICES, lambda: 1, tenant="acme", id=1)
    assert client.ttl("tenants:acme:version") > 600


@pytest.mark.slow
def test_a_store_remembers_only_so_many_tenants(server):
    """An entry takes one round trip if its tenant's generation is remembered, and else two."""
    store = Store(server.redis)

    def round_trips():
        before = server.redis.info("stats")["total_reads_processed"]
        assert store.cached(PRICES, never, tenant="a", id=1) == 1
        return server.redis.info("stats")["total_reads_processed"] - before - 1

    store.cached(PRICES, lambda: 1, tenant="a", id=1)
    assert round_trips() == 1
    for tenant in range(10_000):
        store.bump(PRICES, tenant=f"t{tenant}")
    assert round_trips() == 2


def test_codecs(client):
    store, fields = Store(client), {"tenant": "acme", "id": 1}
    assert store.cached(PRICES, lambda: {1: ("é", None)}, **fields) == {"1": ["é", None]}
    assert store.cached(PRICES, never, **fields) == {"1": ["é", None]}
    store.delete(PRICES, **fields)
    with pytest.raises(TypeError):
        store.cached(PRICES, object, **fields)
    assert store.cached(PRICES, lambda: None, **fields) is None
    assert store.cached(PRICES, never, **fields) is None
    store.fill(store.lookup(PRICES, **fields), [1])
    assert client.get(store.lookup(PRICES, **fields).key) == b"[1]"

    basket = Template("basket:{id:int}", ttl=60, codec=pickle)
    assert store.get(basket, id=1) is None
    store.set(basket, {1}, id=1)
    assert store.update(basket, {1, 2}, id=1)
    assert store.get(basket, id=1) == {1, 2}
    for mistake in (lambda: store.increment(basket, id=1), lambda: Template("t", ttl=1, codec=str)):
        with pytest.raises(RefusedError, match="codec"):
            mistake()


@pytest.mark.parametrize("failures", [0, 1])
def test_one_of_many_stores_loads_and_the_others_wait(place, client, failures):
    loads = []

    def load():
        loads.append(threading.get_ident())
        seen = claims(place)
        until(lambda: claims(place) > seen + 8)  # others have come, and are waiting
        if len(loads) <= failures:
            raise KeyError
        return "page"

    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(Store(client).cached, PAGES, load, id=1) for _ in range(6)]
    assert [call.result() for call in calls if not call.exception()] == [b"page"] * (6 - failures)
    assert len(loads) == 1 + failures


def test_callers_do_not_queue_behind_failing_loads_past_the_timeout(server):
    store, cache = Store(server.redis), Cache("site", "down:{id:int}", ttl=600, load_timeout=0.3)

    def load():
        threading.Event().wait(0.25)
        raise KeyError

    with ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(store.cached, cache, load, id=1) for _ in range(20)]
    assert {type(call.exception()) for call in calls} == {KeyError, keysweep.FailedError}
    assert store.cached(cache, lambda: "up", id=1) == b"up"


@pytest.mark.slow
def test_no_caller_begins_a_load_that_would_fail_after_the_timeout(server):
    store, cache = Store(server.redis), Cache("site", "down:{id:int}", ttl=600, load_timeout=2.5)
    loads = []

    def load():
        loads.append(threading.get_ident())
        threading.Event().wait(1)
        raise KeyError

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(store.cached, cache, load, id=1) for _ in range(3)]
    assert len(loads) <= 2
    assert all(call.exception() for call in calls)


def test_a_stuck_loader_is_waited_for_only_so_long_and_a_slow_one_still_stores(client):
    store, cache = Store(client), Cache("site", "slow:{id:int}", ttl=600, load_timeout=0.01)

    def stuck():
        assert 0 < client.ttl(store.lookup(cache, id=1).key) < 4000  # if it dies, its claim goes
        assert store.cached(cache, lambda: "second", id=1) == b"second"
        return "first"

    assert store.cached(cache, stuck, id=1) == b"first"
    assert store.cached(cache, never, id=1) == b"second"
    store.cached(cache, lambda: threading.Event().wait(0.05) or "slow", id=2)
    assert store.cached(cache, never, id=2) == b"slow"


@pytest.mark.parametrize("library", [redis.asyncio, valkey.asyncio], ids=["redis", "valkey"])
def test_a_cancelled_loader_hands_over(place, library):
    async def main():
        async with place.client(library) as client:
            store, has_begun, loads = AsyncStore(client), asyncio.Event(), []

            async def hang():
                has_begun.set()
                await asyncio.Event().wait()

            async def load():
                loads.append(await asyncio.sleep(0.01))
                return "page"

            first = asyncio.create_task(store.cached(PAGES, hang, id=1))
            await has_begun.wait()
            others = asyncio.gather(*(store.cached(PAGES, load, id=1) for _ in range(5)))
            first.cancel()
            assert (await others, len(loads)) == ([b"page"] * 5, 1)
            assert await store.increment(HITS, who="a") == 1

    asyncio.run(main())


def test_a_blocking_valkey_client(place):
    with place.client(valkey) as client:
        store = Store(client)
        assert store.increment(HITS, who="a") == 1
        assert store.cached(PAGES, lambda: "page", id=1) == b"page"
