"""Servers that answer as Redis does, but whose cursors may be laid out in another way."""

import pytest

import keysweep
from bench.delay_proxy import delayed
from keysweep import Pace
from quirks import Quirk

pytestmark = pytest.mark.slow

SHARD_BIT = 1 << 40


def two_shards(other, field):
    """A proxy that keeps the shard's number in a high bit of the cursor."""

    def answer(command, forward):
        if command[0] == b"SCAN":
            shard, inside = divmod(int(command[1]), SHARD_BIT)
            scan = [b"SCAN", inside, *command[2:]]
            cursor, keys = other.call(*scan) if shard else forward(scan)
            shard += cursor == b"0"
            return [b"%d" % (shard % 2 * SHARD_BIT + int(cursor)), keys]
        reply = forward(command)
        if command[0] == b"UNLINK":
            return reply + other.call(*command)
        # First, since a real server has each field once, and so the first counts.
        return field + b"\r\n" + reply if command == [b"INFO", b"server"] else reply

    return answer


@pytest.mark.parametrize(
    "field", [b"rlec_version:7.4.2", b"executable:/usr/bin/keydb-server", b"storage_provider:none"]
)
def test_a_resumed_run_leaves_no_key_behind_a_proxy(server, start, field, monkeypatch):
    monkeypatch.setattr("keysweep.pace.batch_size.MAX_SIZE", 100)  # or one page covers a shard
    other = start()
    server.fill(a=1000)
    other.fill(ab=3000)
    with Quirk(server, two_shards(other, field)) as proxy:
        pace = Pace(max_latency=0.02, max_keys=2500)
        first = keysweep.delete(proxy.url, "a*", resume=True, pace=pace)
        server.fill(a=1000)
        other.fill(ab=3000)
        second = keysweep.delete(proxy.url, "a*", resume=True, pace=Pace(max_latency=0.02))
    assert (first.status, second.status) == ("incomplete", "complete")
    assert len(server.keys() | other.keys()) == 0


@pytest.mark.parametrize("more", [[], [b"dragonfly_version", b"df-v1.30"]])
def test_without_info_no_cursor_is_made_up(server, more):
    server.fill(a=3000)
    given_out, sent = {b"0"}, set()

    def answer(command, forward):
        if command[0] == b"INFO":
            return Exception("NOPERM this user has no permissions to run the 'info' command")
        reply = forward(command)
        if command[0] == b"SCAN":
            sent.add(command[1])
            given_out.add(reply[0])
        return reply + more if command[0] == b"HELLO" else reply

    with Quirk(server, answer) as proxy, delayed([proxy.port], 0.02, 0.0005) as (port,):
        result = keysweep.scan(f"redis://127.0.0.1:{port}", pace=Pace(max_latency=0.01)).count()
    assert (result.matched, sent - given_out) == (3000, set())
    assert any("not known to be Redis" in note for note in result.notes) == bool(more)


def test_a_server_that_keeps_keys_on_flash_is_not_scanned(server):
    server.fill(a=10)

    def answer(command, forward):
        reply = forward(command)
        return reply + b"storage_provider:flash\r\n" if command[0] == b"INFO" else reply

    with Quirk(server, answer) as proxy:
        with pytest.raises(keysweep.RefusedError, match="FLASH"):
            keysweep.delete(proxy.url, "a:*")
        assert keysweep.delete(proxy.url, keysweep.Selection(keys_from=["a:1"])).changed == 1
