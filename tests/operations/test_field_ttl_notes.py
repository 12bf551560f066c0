"""What expire, persist and restore say about TTLs on hash fields is what the server then does."""

import pytest

import keysweep
from bench.servers import until
from keysweep import Selection


@pytest.fixture
def server(start):
    server = start()
    if server.call("COMMAND", "INFO", "HEXPIRE") == [None]:
        pytest.skip("this server has no field TTLs")
    return server


def about_fields(result):
    return "".join(note for note in result.notes if "TTLs on their fields" in note)


def expiry_time(server, field):
    return server.call("HPEXPIRETIME", "cart:1", "FIELDS", 1, field)[0]


def test_changing_a_keys_ttl_leaves_those_of_its_fields(server, tmp_path):
    server.redis.hset("cart:1", mapping={"a": 1, "b": 2})
    assert not about_fields(keysweep.persist(server.url, "cart:*"))
    server.call("HEXPIRE", "cart:1", 3000, "FIELDS", 2, "a", "b")
    before, backup = expiry_time(server, "a"), tmp_path / "ttls"
    assert not about_fields(keysweep.persist(server.url, Selection("cart:*", type="string")))
    for change, words in (
        (lambda: keysweep.expire(server.url, "cart:*", ttl=9000), "stay as they are"),
        (lambda: keysweep.persist(server.url, "cart:*", backup=backup), "still expire"),
        (lambda: keysweep.restore(server.url, backup), "only those are restored"),
    ):
        result = change()
        assert (result.changed, expiry_time(server, "a")) == (1, before)
        assert words in about_fields(result)


@pytest.mark.parametrize("fields", [2, 600, 5000], ids=["listpack", "hashtable", "in pieces"])
def test_restore_brings_back_the_fields_that_have_not_expired(server, tmp_path, fields):
    server.redis.hset("cart:1", mapping={f"field{n}": "x" * (n // 20) for n in range(fields)})
    keysweep.delete(server.url, "cart:*", backup=tmp_path / "plain")
    assert not about_fields(keysweep.restore(server.url, tmp_path / "plain"))
    server.call("HEXPIRE", "cart:1", 3000, "FIELDS", 1, "field0")
    server.call("HPEXPIRE", "cart:1", 500, "FIELDS", 1, "field1")
    server.redis.set("clock", 1, px=501)
    before = expiry_time(server, "field0")
    keysweep.delete(server.url, "cart:*", backup=tmp_path / "values")
    until(lambda: not server.redis.exists("clock"))
    assert "original expiry time" in about_fields(keysweep.restore(server.url, tmp_path / "values"))
    assert (expiry_time(server, "field0"), server.redis.hexists("cart:1", "field1")) == (before, 0)
