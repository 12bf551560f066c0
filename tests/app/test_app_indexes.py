"""No key outside its index, whatever is cut short and whatever runs beside it."""

import pytest
from app_workers import HITS, ORDER, ORDERS, start_workers, write_orders_until_killed

import keysweep
from bench.servers import until
from keysweep import Selection
from keysweep.app import Index, Store, Template
from keysweep.keys.slots import slot_of

BRIEF = Template("shop:brief:{id:int}", ttl=0.001, index=ORDERS)
ON_CLUSTER = pytest.mark.parametrize("place", ["cluster"], indirect=True)


def indexed(client, index="shop:orders"):
    return set(client.zrange(index, 0, -1)) - {b"keysweep.app"}


def make_overdue(client, names):
    client.zadd("shop:orders", dict.fromkeys(names, 1e12 + 0.5))


def test_deleting_by_index_scans_nothing(place, client):
    store = Store(client)
    for n in range(50):
        store.set(ORDER, "x", id=n)
    client.set("shop:order:other", "x")
    result = keysweep.delete(client, ORDERS.selection())
    assert (result.status, result.changed) == ("complete", 50)
    assert place.keys("shop:order:*") == {b"shop:order:other"}
    assert len(indexed(client)) == (50 if place.is_cluster else 0)
    assert not any("scan" in node.calls() for node in place.nodes)


def test_an_index_in_the_slot_of_its_keys_is_emptied_and_outlives_them(place, client):
    index = Index("user:{{{user}}}:keys")
    long, short = (
        Template(f"user:{{{{{{user}}}}}}:{ttl}", ttl=ttl, index=index) for ttl in (9000, 600)
    )
    store = Store(client)
    for template, user in ((short, "a}"), (long, "a}"), (short, "a}"), (short, "")):
        store.set(template, "x", user=user)
    assert 9000 < client.ttl(index.key(user="a}")) < 9200
    assert keysweep.delete(client, index.selection(user="a}")).changed == 2
    assert place.keys() == {b"user:{%}:600", b"user:{%}:keys"}


def test_killed_writers_and_concurrent_deletes_leave_no_key_outside(place, client, stack):
    workers, _ = start_workers(stack, place, write_orders_until_killed)
    writes = 0
    for _ in range(3):
        until(lambda at=writes: int(client.get(HITS.key(who="writers")) or 0) > at + 50)
        assert keysweep.delete(place.url, ORDERS.selection()).changed > 0
        assert place.keys("shop:order:*") <= indexed(client)
        writes = int(client.get(HITS.key(who="writers")))
    until(lambda: place.keys("shop:order:*"))
    for worker in workers:
        worker.kill()
        worker.join()
    assert place.keys("shop:order:*") <= indexed(client)


@ON_CLUSTER
def test_a_whole_delete_between_the_two_steps_of_a_write(place, client, stack):
    seen = []

    def delete_first(command, forward):
        if command[0] == b"SET":
            seen.append((place.keys("shop:order:*"), indexed(client)))  # what a crash would leave
            seen.append(keysweep.delete(place.url, ORDERS.selection()).gone)
        return forward(command)

    Store(stack.enter_context(place.client_through(stack, delete_first))).set(ORDER, "x", id=1)
    assert seen == [(set(), {b"shop:order:1"}), 1]
    assert place.keys("shop:order:*") == indexed(client) == {b"shop:order:1"}


@ON_CLUSTER
@pytest.mark.parametrize("dangling", [False, True])
def test_a_member_whose_key_is_on_its_way_stays_beside_live_ones(place, client, stack, dangling):
    def remove_first(command, forward):
        if command[0] == b"SET" and dangling:
            assert keysweep.delete_members(place.url, "shop:orders", dangling="{}").matched == 1
        elif command[0] == b"SET":
            assert keysweep.delete(place.url, ORDERS.selection()).matched == 4
        return forward(command)

    for n in range(3):
        Store(client).set(ORDER, "x", id=n)
    Store(stack.enter_context(place.client_through(stack, remove_first))).set(ORDER, "x", id=7)
    assert b"shop:order:7" in place.keys() & indexed(client)


@ON_CLUSTER
def test_a_write_that_arrives_after_its_expiry_time_makes_no_key(place, client, stack):
    def hold_up(command, forward):
        if command[0] == b"SET":
            until(lambda: place.nodes[0].redis.time()[0] * 1000 > int(command[-1]))
        return forward(command)

    late = Template("shop:late:{id:int}", ttl=0.3, index=ORDERS)
    Store(stack.enter_context(place.client_through(stack, hold_up))).set(late, "x", id=1)
    assert client.get("shop:late:1") is None


def test_the_index_shrinks_in_bounded_batches_and_keeps_live_keys(client):
    store = Store(client)
    client.set("extended", "x", ex=9000)
    client.set("persisted", "x")
    make_overdue(client, ["extended", "persisted", *(f"gone:{n}" for n in range(298))])
    sizes = []
    for _ in range(3):
        store.set(ORDER, "x", id=1)
        sizes.append(len(indexed(client)))
    assert sizes == [202, 102, 3]
    assert indexed(client) == {b"extended", b"persisted", b"shop:order:1"}


def test_the_index_stays_small_as_its_keys_expire(client):
    store = Store(client)
    for n in range(400):
        store.set(BRIEF, "x", id=n)
    assert client.zcard("shop:orders") < 150


def test_an_entry_that_is_written_during_its_pruning_stays(place, client, stack):
    def write_meanwhile(command, forward):
        reply = forward(command)
        if command == [b"PTTL", b"shop:order:1"]:
            Store(client).set(ORDER, "again", id=1)
        return reply

    make_overdue(client, ["shop:order:1"])
    Store(stack.enter_context(place.client_through(stack, write_meanwhile))).set(ORDER, "x", id=2)
    assert place.keys("shop:order:*") == indexed(client) == {b"shop:order:1", b"shop:order:2"}


@ON_CLUSTER
def test_keysweep_never_has_a_rescored_key_out_of_the_index(place, client, stack):
    present = []

    def recreate(command, forward):
        reply = forward(command)
        if command == [b"EXISTS", b"k"] and not present:
            client.set("k", "again")
            client.zadd("index", {"k": 2})
        if present or command == [b"EXISTS", b"k"]:
            present.append(client.zscore("index", "k"))  # what a kill -9 would leave
        return reply

    client.set("live:1", 1)  # an index with no live key is left untouched
    client.zadd("index", {"k": 1, "live:1": 1})
    keysweep.delete(place.target_through(stack, recreate), Selection(index="index"))
    assert len(present) > 2
    assert set(present) == {2}


@ON_CLUSTER
@pytest.mark.parametrize("last_answer", [None, "MOVED", "ASK"])
def test_an_entry_returns_to_a_plain_set_if_its_key_may_exist(place, client, stack, last_answer):
    looks = []

    def recreate(command, forward):
        reply = forward(command)
        if command == [b"EXISTS", b"k"]:
            looks.append(client.set("k", "again"))
            if len(looks) == 2 and last_answer:
                return Exception(f"{last_answer} {slot_of(b'k')} {place.nodes[0].address}")
        return reply

    client.set("live:1", 1)  # an index with no live key is left untouched
    client.sadd("index", "k", "stale", "live:1")
    keysweep.delete(place.target_through(stack, recreate), Selection(index="index"))
    assert (len(looks), client.smembers("index")) == (2, {b"k"})


@ON_CLUSTER
def test_an_entry_stays_while_its_slot_is_migrating(place, client, stack):
    """Neither node can tell that its key is not on the other."""
    slot, source = slot_of(b"k"), place.whole.owner_of("k")
    (target,) = set(place.nodes) - {source}
    client.set("k", "x")
    client.sadd("index", "k", "stale")
    for node in place.nodes:
        stack.callback(node.call, "CLUSTER", "SETSLOT", slot, "STABLE")
    place.whole.open_slot(slot, source, target, 0)
    assert keysweep.delete(place.url, Selection(index="index")).changed == 1
    assert client.smembers("index") == {b"k"}
