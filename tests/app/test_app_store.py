"""TTLs, counters and caches, on a server and on a cluster."""

import asyncio
import inspect
import re

import pytest
import redis
import redis.asyncio
from app_places import Place
from app_workers import HITS, ORDER, ORDERS, PRODUCTS, count_and_cache, start_workers

import keysweep
from bench.servers import until
from keysweep.app import FOREVER, AsyncStore, Cache, Store, Template
from keysweep.keys.slots import slot_of
from quirks import HANG_UP

CART = Template("shop:user:{user:int}:cart", ttl=600)
LIBRARIES = pytest.mark.parametrize("library", [redis, redis.asyncio], ids=["blocking", "asyncio"])


async def done(called):
    return await called if inspect.isawaitable(called) else called


def listed_orders(client):
    return [each for each in client.zrange("shop:orders", 0, -1) if each != b"keysweep.app"]


def drive(client, story):
    """Tell one story with either kind of store."""

    async def main():
        is_async = hasattr(client, "aclose")
        try:
            await story(AsyncStore(client) if is_async else Store(client))
        finally:
            await done(client.aclose() if is_async else client.close())

    asyncio.run(main())


@LIBRARIES
@pytest.mark.parametrize(("protocol", "decodes"), [(2, False), (2, True), (3, False), (3, True)])
def test_every_call_on_every_client(place, client, library, protocol, decodes):
    text = (lambda value: value) if decodes else str.encode
    brief = Template("shop:brief:{id:int}", ttl=0.001, index=ORDERS)

    def loader(value):
        return lambda: value if library is redis else asyncio.sleep(0, value)

    async def story(store):
        assert await done(store.increment(HITS, who="a")) == 1
        assert await done(store.increment(HITS, 2**60, who="a")) == 2**60 + 1
        assert await done(store.update(CART, "x", user=1)) is False
        assert await done(store.get(CART, user=1)) is None
        await done(store.set(CART, "é", user=1))
        assert await done(store.get(CART, user=1)) == text("é")
        assert await done(store.update(CART, "new", user=1)) is True
        await done(store.delete(CART, user=1))
        assert await done(store.get(CART, user=1)) is None

        assert await done(store.cached(PRODUCTS, loader(""), id=1)) == text("")
        assert await done(store.cached(PRODUCTS, loader("other"), id=1)) == text("")
        await done(store.bump(PRODUCTS))
        assert await done(store.cached(PRODUCTS, loader(7), id=1)) == text("7")
        assert len((await done(store.old_generations(PRODUCTS))).pick(place.keys())) == 1

        await done(store.set(brief, "x", id=1))
        until(lambda: not client.exists("shop:brief:1"))
        client.zadd("shop:orders", {"shop:brief:1": 1})
        assert await done(store.increment(ORDER, 5, id=1)) == 5
        await done(store.set(ORDER, "x", id=2))
        assert listed_orders(client) == [b"shop:order:1", b"shop:order:2"]

    drive(place.client(library, protocol=protocol, decode_responses=decodes), story)
    assert {name for name in place.keys("*") if client.pttl(name) == -1} == {
        b"cache:version",
        b"shop:orders",
    }


def test_a_write_is_one_command_and_an_update_keeps_the_expiry_time(place, client):
    store, key = Store(client), CART.key(user=1)
    store.set(CART, "a", user=1)
    writes = [node.calls() for node in place.nodes]
    assert sum(calls.get("set", 0) for calls in writes) == 1
    assert not any("expire" in name or "eval" in name for calls in writes for name in calls)
    assert 400 < client.ttl(key) <= 600
    client.expire(key, 300)
    assert store.update(CART, "b", user=1)
    assert 0 < client.ttl(key) <= 300
    client.pexpire(key, 1)
    until(lambda: not client.exists(key))
    assert not store.update(CART, "c", user=1)
    assert place.keys() == set()


@pytest.mark.parametrize(("counter", "fields"), [(HITS, {"who": "a"}), (ORDER, {"id": 1})])
def test_only_the_first_increment_sets_the_ttl(client, counter, fields):
    store, key = Store(client), counter.key(**fields)
    assert store.increment(counter, **fields) == 1
    assert 400 < client.ttl(key) <= 600
    client.expire(key, 300)
    assert [store.increment(counter, by, **fields) for by in (-1, 1)] == [0, 1]
    assert 0 < client.ttl(key) <= 300
    client.pexpire(key, 1)
    until(lambda: not client.exists(key))
    assert store.increment(counter, **fields) == 1
    assert client.ttl(key) > 400


def test_forever_must_be_asked_for(client):
    total = Template("total:{name}", ttl=FOREVER)
    Store(client).set(total, 1, name="a")
    Store(client).increment(total, name="b")
    assert (client.ttl("total:a"), client.ttl("total:b")) == (-1, -1)


@LIBRARIES
@pytest.mark.parametrize(("counter", "fields"), [(HITS, {"who": "a"}), (ORDER, {"id": 1})])
def test_a_lost_reply_never_counts_twice(place, stack, library, counter, fields):
    losses, key = [], counter.key(**fields).encode()

    def lose_a_reply(command, forward):
        reply = forward(command)
        is_counting = command[0] == b"EVALSHA" and key in command[3 : 3 + int(command[2])]
        return losses.pop() if losses and (is_counting or command[0] == b"SET") else reply

    async def story(store):
        assert await done(store.increment(counter, **fields)) == 1
        losses.append(HANG_UP)
        with pytest.raises(redis.ConnectionError):
            await done(store.increment(counter, **fields))
        assert await done(store.increment(counter, **fields)) == 3
        losses.append(HANG_UP)
        await done(store.set(CART, "safe to repeat", user=1))
        assert not losses

    drive(place.client_through(stack, lose_a_reply, library), story)


def test_a_counter_follows_its_slot(start_cluster, stack):
    cluster, slot = start_cluster("cluster-node-timeout 30000", shards=2), slot_of(b"hits:a")
    source = cluster.owner(slot)
    (target,) = set(cluster.nodes) - {source}
    place = Place(cluster, cluster.nodes)
    blocking = Store(stack.enter_context(place.client()))

    async def story(store):
        async def both():
            return blocking.increment(HITS, who="a"), await store.increment(HITS, who="a")

        assert await both() == (1, 2)
        cluster.open_slot(slot, source, target, 10)
        assert await both() == (3, 4)
        for node in (target, source):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target.call("CLUSTER", "MYID"))
        assert await both() == (5, 6)

    drive(place.client(redis.asyncio), story)


def test_processes_agree_on_counts_and_generations(place, client, stack):
    _, results = start_workers(stack, place, count_and_cache)
    firsts, counts, bumps = zip(*results(), strict=True)
    (first,) = set(firsts)
    assert sorted(n for each in counts for n in each) == list(range(1, 301))
    assert 0 < client.ttl("hits:all") <= 600
    generations = {n for each in bumps for n in each}
    assert len(generations) == 60
    assert min(generations) > int(re.fullmatch(r"cache:v(\d+):product:1", first)[1])
    assert Store(client).lookup(PRODUCTS, id=1).key == f"cache:v{max(generations)}:product:1"


def test_a_bump_drops_the_namespace_for_everyone_and_a_slow_load_stays_behind_it(client):
    store, other, prices = Store(client), Store(client), Cache("cache", "price:{id:int}", ttl=600)
    store.cached(prices, lambda: "old", id=1)

    def slow_load():
        other.bump(PRODUCTS)
        store.lookup(PRODUCTS, id=2)  # another thread of the same process learns of the bump
        return "stale"

    assert store.cached(PRODUCTS, slow_load, id=1) == b"stale"
    assert store.lookup(PRODUCTS, id=1).value is None
    assert store.lookup(prices, id=1).value is None


def test_a_lost_version_or_a_lost_bump_revives_nothing(client):
    store = Store(client)
    store.cached(PRODUCTS, lambda: "first", id=1)
    first = client.get("cache:version")
    second = store.bump(PRODUCTS)
    store.cached(PRODUCTS, lambda: "second", id=1)
    client.delete("cache:version")
    assert Store(client).lookup(PRODUCTS, id=1).value is None
    assert int(client.get("cache:version")) > second > int(first)
    client.set("cache:version", first)  # as a replica would have it that missed the bump
    assert store.lookup(PRODUCTS, id=1).value is None
    assert Store(client).lookup(PRODUCTS, id=1).value is None


def test_old_generations_and_templates_are_swept_exactly(place, client):
    store = Store(client)
    store.cached(PRODUCTS, lambda: "old", id=1)
    store.bump(PRODUCTS)
    store.cached(PRODUCTS, lambda: "current", id=1)
    old = store.old_generations(PRODUCTS)
    store.bump(PRODUCTS)
    store.cached(PRODUCTS, lambda: "later", id=1)
    assert keysweep.delete(client, old).changed == 1
    assert {client.get(name) for name in place.keys("cache:*:*")} == {b"current", b"later"}
    store.set(CART, "x", user=1)
    client.set("shop:user:1:saved:cart", "x")
    assert keysweep.delete(client, CART.selection()).changed == 1
    assert place.keys("shop:*") == {b"shop:user:1:saved:cart"}


def test_wrong_clients_and_arguments_change_nothing(place, client):
    client.set("cache:version", "1.4.2")
    with pytest.raises(redis.ResponseError, match="another namespace"):
        Store(client).bump(PRODUCTS)
    for mistake in (
        lambda: AsyncStore(client),
        lambda: Store(place.client(redis.asyncio)),
        lambda: Store(client.pipeline()),
        lambda: Store(client).set(PRODUCTS, "x", id=1),
        lambda: Store(client).lookup(CART, user=1),
        lambda: Store(client).increment(HITS, 1.5, who="a"),
    ):
        with pytest.raises(keysweep.RefusedError):
            mistake()
    assert (place.keys(), client.get("cache:version")) == ({b"cache:version"}, b"1.4.2")


def test_an_update_adopts_a_key_that_has_no_ttl(place, client):
    client.set("shop:order:9", "old")
    assert Store(client).update(ORDER, "new", id=9)
    assert (client.get("shop:order:9"), client.ttl("shop:order:9") > 0) == (b"new", True)
    assert listed_orders(client) == [b"shop:order:9"]


def test_what_cannot_be_cached_stores_nothing(server):
    store = Store(server.client(decode_responses=True))
    with pytest.raises(UnicodeDecodeError):
        store.cached(PRODUCTS, lambda: b"\xff", id=1)
    for load, complaint in ((lambda: None, "None"), (lambda: asyncio.sleep(0), "async")):
        with pytest.raises(keysweep.RefusedError, match=complaint):
            store.cached(PRODUCTS, load, id=1)
    assert store.cached(PRODUCTS, lambda: "fine", id=1) == "fine"
    with pytest.raises(keysweep.RefusedError, match="single_connection_client"):
        Store(server.client(single_connection_client=True))
