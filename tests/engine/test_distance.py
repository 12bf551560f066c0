"""Real servers at the end of a long and uneven network, where many batches are on their way."""

import random
import threading
from collections import Counter

import pytest

import keysweep
from bench.delay_proxy import delayed
from bench.servers import until
from keysweep import Hooks, Pace, Selection
from keysweep.engine.connection import PacedConnection
from quirks import Quirk
from rig import cli

ROUND_TRIP_S = 0.02


@pytest.fixture
def far(stack):
    """The URL of a server behind that network."""

    def url_of(server):
        (port,) = stack.enter_context(delayed([server.port], ROUND_TRIP_S, 0.0005))
        return f"redis://127.0.0.1:{port}"

    return url_of


@pytest.fixture
def in_flight(monkeypatch):
    """By command, the most writes that were on their way on one connection as it was sent."""
    most, send = Counter(), PacedConnection.send

    async def counting(self, batches, give_up, **options):
        await send(self, batches, give_up, **options)
        for batch in batches:
            name = batch.packed.split(b"\r\n", 3)[2].decode()
            most[name] = max(most[name], len(self._in_flight))

    monkeypatch.setattr(PacedConnection, "send", counting)
    return most


def named(prefix, count):
    return [b"%b:%d" % (prefix, n) for n in range(count)]


def test_a_delete_takes_just_its_keys_and_counts_each_once(server, far, in_flight):
    server.fill(session=30_000, user=30_000)
    result = keysweep.delete(far(server), "session:*")
    assert (result.status, result.changed, result.matched) == ("complete", 30_000, 30_000)
    assert server.keys() == set(named(b"user", 30_000))
    assert min(in_flight["SCAN"], in_flight["UNLINK"]) > 4


def test_a_scan_lists_each_key_once_while_the_table_grows_and_shrinks(start, far, in_flight):
    server = start("hz 100")
    server.fill(stays=6000)
    is_done, rounds = threading.Event(), []

    def churn():
        while not is_done.is_set():
            server.fill(other=60_000)
            server.call("EVAL", "for i = 0, 59999 do redis.call('DEL', 'other:' .. i) end", 0)
            rounds.append(is_done.wait(0.1))

    url, churner = far(server), threading.Thread(target=churn)
    churner.start()
    try:
        while len(rounds) < 4:
            assert sorted(keysweep.scan(url, "stays:*")) == sorted(named(b"stays", 6000))
    finally:
        is_done.set()
        churner.join()
    assert in_flight["SCAN"] > 4


@pytest.mark.slow
def test_a_cluster_with_one_crowded_slot(cluster, stack):
    cluster.fill(**{"session": 9000, "session:{hot}": 6000, "user": 3000})
    ports = [node.port for node in cluster.nodes]
    proxies = stack.enter_context(delayed(ports, ROUND_TRIP_S, 0.0005))
    target = ["-p", proxies[0]]
    for real, proxy in zip(ports, proxies, strict=True):
        target += ["--map-address", f"127.0.0.1:{real}=127.0.0.1:{proxy}"]
    listed = cli("scan", "session:*", *target).stdout.split()
    assert sorted(listed) == sorted(key.decode() for key in cluster.keys("session:*"))
    assert "15,000" in cli("delete", "session:*", "--yes", *target).stdout
    assert cluster.keys() == set(named(b"user", 3000))


def test_the_members_of_one_key(server, far, in_flight):
    fields = named(b"old", 15_000), named(b"new", 15_000)
    server.redis.hset("big", mapping=dict.fromkeys(fields[0] + fields[1], "x"))
    result = keysweep.delete_members(far(server), "big", "old:*")
    assert (result.status, result.changed, result.matched) == ("complete", 15_000, 15_000)
    assert set(server.call("HKEYS", "big")) == set(fields[1])
    assert in_flight["HSCAN"] > 4


def test_a_list_with_a_backup_and_its_restore(server, far, in_flight, tmp_path):
    server.fill(session=6000)
    url, backup, keys = far(server), tmp_path / "undo.ksb", named(b"session", 5000)
    assert keysweep.delete(url, Selection(keys_from=keys), backup=backup).changed == 5000
    assert in_flight["EVAL"] > 4
    in_flight.clear()
    assert keysweep.restore(url, backup).changed == 5000
    assert len(server.keys()) == 6000
    assert max(in_flight.values()) > 4


def test_max_keys_is_exact_and_a_resumed_run_does_the_rest(server, far):
    server.fill(session=20_000)
    url = far(server)
    first = keysweep.delete(url, "session:*", pace=Pace(max_keys=7777))
    assert (first.status, first.changed, len(server.keys())) == ("incomplete", 7777, 12_223)
    second = keysweep.delete(url, "session:*", resume=True)
    assert (second.status, second.changed, second.gone) == ("complete", 12_223, 0)


def test_a_run_is_never_ahead_of_its_rate(server, far):
    server.fill(session=3000)
    seen = []
    hooks = Hooks(on_progress=lambda progress: seen.append((progress.changed, progress.seconds)))
    assert keysweep.delete(far(server), "session:*", pace=Pace(rate=4000), hooks=hooks).changed
    assert all(changed <= 4000 * seconds for changed, seconds in seen)
    assert any(0 < changed < 3000 for changed, _ in seen)


def test_a_stop_counts_every_batch_that_was_on_its_way(server, far):
    server.fill(session=150_000)
    cancel = threading.Event()
    hooks = Hooks(cancel=cancel, on_progress=lambda now: now.changed > 3000 and cancel.set())
    result = keysweep.delete(far(server), "session:*", hooks=hooks)
    assert (result.cancelled, result.unknown) == (True, 0)
    assert 0 < server.call("DBSIZE") == 150_000 - result.changed


@pytest.mark.slow
def test_a_lost_connection_leaves_no_key_and_counts_none_twice(server, far, monkeypatch):
    monkeypatch.setattr("keysweep.engine.cursor._ADVANCE_EVERY_S", 0)  # as close as it ever gets
    server.fill(session=60_000)
    cuts = [0]

    def cut(progress):
        if progress.changed > cuts[-1] + 3000:
            cuts.append(progress.changed)
            server.call("CLIENT", "KILL", "TYPE", "normal")

    result = keysweep.delete(far(server), "session:*", hooks=Hooks(on_progress=cut))
    assert len(cuts) > 1
    assert (result.status, server.keys()) == ("complete", set())
    assert result.changed + result.unknown == result.matched == 60_000


def test_a_throttle_holds_back_the_clock(start, far):
    server = start("rdb-key-save-delay 100000")
    server.fill(session=150_000)
    left = []

    def on_progress(progress):
        if progress.changed > 3000 and not left:
            left.append(server.call("BGSAVE"))
        elif any("fork" in (node.holdup or "") for node in progress.nodes):
            left.append(server.call("DBSIZE"))
            if len(left) == 6:
                cancel.set()

    cancel = threading.Event()
    keysweep.delete(far(server), "session:*", hooks=Hooks(cancel=cancel, on_progress=on_progress))
    assert left[1] == left[5] > 0
    server.call("FLUSHALL")  # which ends the fork
    until(lambda: not server.info("persistence").number("rdb_bgsave_in_progress"))


def test_a_proxy_with_cursors_of_its_own_is_scanned_again_with_one(server, far):
    server.fill(session=1500, user=1500)
    real_cursors, refused = {b"0": b"0"}, []

    def answer(command, forward):
        if command[0] != b"SCAN":
            return forward(command)
        if command[1] not in real_cursors:
            refused.append(command)
            return Exception("ERR invalid cursor")
        cursor, keys = forward([b"SCAN", real_cursors[command[1]], *command[2:]])
        ours = b"0" if cursor == b"0" else b"%d" % (len(real_cursors) << 8)
        real_cursors[ours] = cursor
        return [ours, keys]

    with Quirk(server, answer) as proxy:
        url, pace = far(proxy), Pace(max_latency=0.01)  # the mock takes long for any command
        assert sorted(keysweep.scan(url, "session:*", pace=pace)) == sorted(named(b"session", 1500))
        result = keysweep.delete(url, "session:*", pace=pace)
    assert refused
    assert (result.status, result.changed, result.matched) == ("complete", 1500, 1500)
    assert server.keys("session:*") == set()


@pytest.mark.slow
def test_what_was_scanned_with_cursors_that_prove_wrong_is_scanned_again(server, far, monkeypatch):
    monkeypatch.setattr("keysweep.engine.cursor._ADVANCE_EVERY_S", 0)
    server.fill(session=6000)
    given_out, lost = {b"0"}, []

    def answer(command, forward):
        """For a made-up cursor it loses the keys, and only much later does it say so."""
        if command[0] != b"SCAN":
            return forward(command)
        if command[1] not in given_out and len(lost) > 1000 and forward([b"DBSIZE"]) < 5900:
            return Exception("ERR invalid cursor")
        cursor, keys = forward(command)
        if command[1] not in given_out:
            lost.extend(keys)
            keys = []
        given_out.add(cursor)
        return [cursor, keys]

    monkeypatch.setattr("keysweep.pace.batch_size.MAX_SIZE", 30)
    with Quirk(server, answer) as proxy:
        pace = Pace(max_latency=0.03, max_load=100)  # or it gives way to the mock for minutes
        result = keysweep.delete(far(proxy), "session:*", pace=pace)
    assert (result.status, result.changed, server.keys()) == ("complete", 6000, set())
    assert len(lost) > 1000


@pytest.mark.parametrize("field", [b"rlec_version:7.4.2", b"dragonfly_version:df-v1.30"])
def test_another_product_is_sent_only_its_own_cursors(server, far, field):
    server.fill(session=3000)
    given_out, sent = {b"0"}, set()

    def answer(command, forward):
        reply = forward(command)
        if command[0] == b"SCAN":
            sent.add(command[1])
            given_out.add(reply[0])
        return reply + field + b"\r\n" if command == [b"INFO", b"server"] else reply

    with Quirk(server, answer) as proxy:
        keys = list(keysweep.scan(far(proxy), "session:*", pace=Pace(max_latency=0.01)))
    assert len(keys) == 3000
    assert len(sent) > 3
    assert sent <= given_out


@pytest.mark.parametrize("type", ["string", "list", "set", "zset", "hash"])
def test_a_big_value_travels_many_pieces_at_a_time(server, far, in_flight, tmp_path, type):
    """Its elements differ in size, so that pieces overlap and leave gaps."""
    dice, client, backup = random.Random(0), server.redis, tmp_path / "undo.ksb"
    texts = [b"%d:%b" % (n, dice.randbytes(3000 if n % 4000 < 40 else 9)) for n in range(12_000)]
    write, read = {
        "string": (lambda: client.set("k", b"".join(texts) * 4), lambda: client.get("k")),
        "list": (lambda: client.rpush("k", *texts), lambda: client.lrange("k", 0, -1)),
        "set": (lambda: client.sadd("k", *texts), lambda: client.smembers("k")),
        "zset": (
            lambda: client.zadd("k", {text: dice.random() for text in texts}),
            lambda: client.zrange("k", 0, -1, withscores=True),
        ),
        "hash": (
            lambda: client.hset("k", mapping=dict(enumerate(texts))),
            lambda: client.hgetall("k"),
        ),
    }[type]
    write()
    before, url = read(), far(server)
    assert keysweep.delete(url, "k", backup=backup).changed == 1
    assert (server.keys(), in_flight.pop("EVAL") > 4) == (set(), True)
    assert keysweep.restore(url, backup).changed == 1
    assert (server.keys(), read() == before, in_flight["EVAL"] > 4) == ({b"k"}, True, True)
