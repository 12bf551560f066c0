"""The preview's warning that a delete will make a server shrink a large table."""

import json
import re
from contextlib import closing

import pytest

from keysweep import Pace
from keysweep.keys.conditions import Conditions
from keysweep.preview.shrinking import NodeTables, count_buckets, shrink_hint, table_kind
from quirks import Quirk
from rig import cli, preview_of

MILLION = 1_000_000


def kind_of(product, allocator="jemalloc-5.3.0", *, is_cluster=False):
    name, version = product.split()
    numbers = tuple(map(int, version.split(".")))
    return table_kind(numbers, allocator, is_valkey=name == "Valkey", is_cluster=is_cluster)


def valkey_version(server):
    return tuple(map(int, server.info("server").get("valkey_version", "0").split(".")))


def hint(keys, deleted, *, product="Redis 8.8.0", ttls=0, buckets=0, nodes=1, **options):
    tables = [NodeTables(f"db:{n}", kind_of(product), keys, ttls, buckets) for n in range(nodes)]
    limits = {"max_keys": options.pop("max_keys", None), "exact": options.pop("exact", True)}
    return shrink_hint(tables, deleted / keys, Conditions(**options), **limits) or ""


def test_the_hint_says_what_happens_for_how_long_and_what_to_do():
    assert hint(30 * MILLION, 28 * MILLION) == (
        "This delete will make db:0 shrink its table of keys (268 MB). Freeing the old table "
        "stalls all of its clients for about 54 ms, whatever the pace, during the run or some "
        "minutes after it. Choose a quiet hour, or stop short of that with `max_keys=25000000`."
    )


@pytest.mark.parametrize(
    ("product", "left"),
    [
        ("Redis 7.2.11", 838_860),
        ("Valkey 7.2.5", 838_860),
        ("Redis 7.4.0", 1_048_576),
        ("Valkey 8.0.1", 1_048_576),
        ("Valkey 8.1.0", 954_204),
        ("Valkey 9.0.2", 954_204),
    ],
)
def test_each_server_has_its_threshold(product, left):
    keys = 6 * MILLION
    assert "will make db:0 shrink its table of keys (67.1 MB)" in hint(
        keys, keys - left, product=product
    )
    assert hint(keys, keys - left - 1, product=product) == ""


def test_some_servers_do_not_stall():
    assert kind_of("Valkey 9.1.0") is None
    assert kind_of("Redis 6.2.6", "jemalloc-5.1.0") is None
    assert kind_of("Redis 7.4.0", is_cluster=True) is None
    assert kind_of("Redis 6.2.6", "libc")
    assert kind_of("Redis 7.2.11", is_cluster=True)


def test_a_small_table_is_not_worth_a_hint_unless_it_was_once_large():
    assert hint(2 * MILLION, 2 * MILLION) == ""
    assert "(67.1 MB)" in hint(2 * MILLION, MILLION, buckets=2**23)
    assert hint(MILLION, MILLION, buckets=2**23) == ""  # it shrinks with or without the delete
    assert kind_of("Redis 8.8.0").may_be_large(2**22 // 8)
    assert not kind_of("Redis 8.8.0").may_be_large(2**21 // 8)


@pytest.mark.parametrize(("ttls", "nodes"), [(0, 1), (5 * MILLION, 1), (9 * MILLION, 3)])
def test_the_advised_limit_avoids_every_stall(ttls, nodes):
    def advice(**limit):
        return hint(9 * MILLION, 9 * MILLION, ttls=ttls, nodes=nodes, **limit)

    limit = int(re.search(r"max_keys=(\d+)", advice())[1])
    assert advice(max_keys=limit) == ""
    assert advice(max_keys=int(limit * 1.1))


def test_the_table_of_ttls_shrinks_too():
    sizes = {"keys": 30 * MILLION, "deleted": 10 * MILLION, "ttls": 10 * MILLION}
    assert "may make db:0 shrink its table of TTLs (134 MB)" in hint(**sizes)
    assert "will make db:0 shrink its table of TTLs" in hint(**sizes, ttl_over=0)
    assert hint(**sizes, no_ttl=True) == ""
    assert "The same may happen to 1 other large table." in hint(
        8 * MILLION, 8 * MILLION, ttls=8 * MILLION
    )


def test_an_estimate_near_the_threshold_is_not_stated_as_sure():
    assert " may make " in hint(8 * MILLION, 6_900_000, exact=False)
    assert " will make " in hint(8 * MILLION, 7_500_000, exact=False)


def test_scan_shows_the_size_of_a_table_that_has_lost_keys(server):
    server.fill(session=1500, user=1500)
    server.redis.unlink(*server.keys("session:*"))
    with closing(server.connect()) as link:
        link.ask((b"EXISTS", *[b"a"] * 5000))  # lookups finish any rehashing
        assert count_buckets(link) == (512 if valkey_version(server) >= (8, 1) else 4096)


def test_the_hint_reaches_the_library_the_terminal_and_the_json(server, stack):
    server.fill(session=200)

    def inflated(command, forward):
        return 25 * MILLION if command[0] == b"DBSIZE" else forward(command)

    url = stack.enter_context(Quirk(server, inflated)).url
    is_gentle = server.info("memory")["mem_allocator"].startswith("jemalloc-5.1.")
    expected = int(not is_gentle and valkey_version(server) < (9, 1))
    shrinks = "shrink its table of keys (268 MB)"
    pace = Pace(max_latency=0.05)  # through the proxy, every batch looks expensive
    assert str(preview_of(url, "session:*", pace=pace).hints).count(shrinks) == expected
    assert preview_of(url, "session:*", pace=Pace(max_latency=0.05, max_keys=MILLION)).hints == ()
    assert preview_of(server.url, "session:*").hints == ()
    run = cli("delete", "session:*", "--yes", "--json", "--max-latency", "50ms", "-u", url)
    assert str(json.loads(run.stdout)["notes"]).count(shrinks) == expected
    assert " ".join(run.stderr.split()).count(shrinks) == expected
