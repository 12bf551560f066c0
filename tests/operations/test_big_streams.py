"""A stream that is too big to dump is saved in pieces, with its groups and pending entries."""

import pytest

import keysweep
from quirks import Quirk

LAST_ID = f"{2**64 - 1}-{2**64 - 1}"


@pytest.fixture
def undo(tmp_path):
    return tmp_path / "undo"


def put_stream(client, name, entries=3000):
    pipe = client.pipeline(transaction=False)
    for n in range(1, entries + 1):
        pipe.execute_command("XADD", name, f"{n // 3}-{n % 3}", "n", n, "n", b"\xff\0" * 30)
    pipe.execute()
    for group in ("workers", "seen-time", "unused"):
        client.xgroup_create(name, group, 0)
    for consumer in ("ann", "seen-time"):
        client.xreadgroup("workers", consumer, {name: ">"}, count=entries // 3)
    client.xreadgroup("seen-time", "bob", {name: ">"}, count=entries // 2)
    client.xgroup_createconsumer(name, "workers", "idle")
    client.xack(name, "workers", "5-0", "400-1")
    client.xclaim(name, "workers", "ann", 0, ["500-0"], time=1234, retrycount=9)
    client.xtrim(name, entries - 100, approximate=False)  # these are still pending


def state(server, name):
    """All that XINFO tells, except for how it is stored and when its consumers were there."""

    def plain(reply):
        if not isinstance(reply, list):
            return reply
        if reply[:1] not in ([b"length"], [b"name"]):
            return list(map(plain, reply))
        fields = dict(zip(reply[::2], map(plain, reply[1::2]), strict=True))
        if server.version < (7,):  # the clock runs on inside a script
            fields[b"pending"] = [(*row[:-2], row[-1]) for row in fields.get(b"pending", ())]
        return {k: v for k, v in fields.items() if not k.endswith((b"-time", b"-keys", b"-nodes"))}

    return plain(server.call("XINFO", "STREAM", name, "FULL", "COUNT", 0))


@pytest.mark.promise(5)
def test_streams_come_back_as_they_were(anywhere, undo):
    app, names = anywhere.app, [f"{{s}}:{kind}" for kind in ("trimmed", "gaps", "empty", "full")]
    server = anywhere.owner_of("{s}") if anywhere.first is not anywhere else anywhere
    trimmed, gaps, empty, full = names
    for name in names:
        put_stream(server.redis, name)
    app.expire(trimmed, 5000)
    app.xdel(gaps, "200-0", "200-1", "900-0", "1000-0")
    app.xtrim(empty, 0, approximate=False)
    app.xadd(full, {"last": 1}, id=LAST_ID)
    if server.call("COMMAND", "INFO", "XNACK") != [None]:
        server.call("XNACK", gaps, "workers", "FAIL", "IDS", 1, "300-0")
    before, times = [state(server, name) for name in names], server.expiry_times()

    result = keysweep.delete(anywhere.url, "{s}:*", backup=undo)
    assert (result.status, result.changed) == ("complete", 4)
    assert keysweep.restore(anywhere.url, undo).changed == 4
    assert (server.expiry_times(), server.calls()["xsetid"]) == (times, 4)  # none was dumped
    for name, was in zip(names, before, strict=True):
        assert state(server, name) == was
    (row,) = app.xpending_range(gaps, "workers", "500-0", "500-0", 1)
    assert row["time_since_delivered"] > 10**12


CHANGES = {
    "ack": ("XACK", "s", "workers", "40-0"),
    "claim": ("XCLAIM", "s", "workers", "idle", 0, "40-0"),
    "read": ("XREADGROUP", "GROUP", "unused", "new", "COUNT", 5, "STREAMS", "s", ">"),
    "destroy": ("XGROUP", "DESTROY", "s", "workers"),
}


@pytest.mark.slow
def test_a_group_that_changes_meanwhile_has_the_stream_read_again(server, stack, tmp_path):
    def answer(sent, forward):
        if sent[0] == b"EVAL" and b"'XPENDING'" in sent[1] and sent[6] != b"0-0":
            server.call("XREADGROUP", "GROUP", "seen-time", "bob", "STREAMS", "s", LAST_ID[:19])
            if due:
                server.call(*due.pop())
                expected.append(state(server, "s"))
        return forward(sent)

    url = stack.enter_context(Quirk(server, answer)).url
    for (name, change), command in zip(CHANGES.items(), ["delete", "backup"] * 2, strict=True):
        put_stream(server.redis, "s", 1200)
        due, expected, path = [change], [], tmp_path / name
        options = {"backup": path} if command == "delete" else {"output": path, "touch_ok": True}
        assert getattr(keysweep, command)(url, "s", **options).changed == 1
        assert keysweep.restore(server.url, path, replace=True).changed == 1
        assert [state(server, "s")] == expected
        server.call("DEL", "s")


def test_a_stream_that_could_not_be_restored_stays(server, undo):
    for name in ("s:denied", "s:wide"):
        put_stream(server.redis, name)
    server.redis.rpush("s:list", *["x" * 100] * 3000)
    url = server.user("~* +@all -xclaim")
    assert sum(keysweep.delete(url, "s:*", backup=undo, dry_run=True).failed.values()) == 2
    result = keysweep.delete(url, "s:*", backup=undo)
    assert (result.changed, "+xclaim" in result.reason) == (1, True)

    server.redis.xadd("s:wide", dict.fromkeys(range(3998), ""))
    result = keysweep.delete(server.url, "s:*", backup=undo, resume=True)
    assert (server.keys(), "3,500 fields" in result.reason) == ({b"s:wide"}, True)
