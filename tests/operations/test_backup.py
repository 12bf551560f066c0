import os
import secrets
import threading
import time

import pytest

import keysweep
from bench.servers import until
from keysweep import Pace
from keysweep.storage.backup_reader import BackupFile
from quirks import HANG_UP, Quirk, changes_keys
from rig import cli, cli_json, one_line, spawn


@pytest.fixture
def undo(tmp_path):
    return tmp_path / "undo.ksb"


def contents(server):
    reads = {
        b"string": lambda name: server.call("GET", name),
        b"list": lambda name: server.call("LRANGE", name, 0, -1),
        b"set": lambda name: set(server.call("SMEMBERS", name)),
        b"zset": lambda name: server.call("ZRANGE", name, 0, -1, "WITHSCORES"),
        b"hash": server.redis.hgetall,
        b"stream": lambda name: server.call("DUMP", name),  # with its groups and pending entries
    }
    return {
        name: (reads[server.call("TYPE", name)](name), at)
        for name, at in server.expiry_times().items()
    }


def test_every_type_comes_back_with_its_expiry_time(server, undo):
    client = server.redis
    client.mset({b"k:\x00\xff\n": os.urandom(5000), "k:empty": "", "k:int": 7, "other": 1})
    client.rpush("k:list", *range(600))
    client.sadd("k:set", *(f"m{n}" for n in range(300)))
    client.zadd("k:zset", {f"m{n}": n / 3 for n in range(200)})
    client.hset("k:hash", mapping={f"f{n}": n for n in range(600)})
    client.xadd("k:stream", {"a": 1})
    client.xgroup_create("k:stream", "workers", 0)
    client.xreadgroup("workers", "one", {"k:stream": ">"})
    has_field_ttls = server.call("COMMAND", "INFO", "HPEXPIREAT") != [None]
    if has_field_ttls:
        server.call("HPEXPIREAT", "k:hash", 4_000_000_000_123, "FIELDS", 1, "f1")
    for number, name in enumerate(("k:int", "k:list", "k:stream")):
        client.pexpire(name, 1_000_000 + number)
    before = contents(server)
    done = cli("delete", "k:*", "--backup", undo, "-u", server.url, "--yes")
    assert f"keysweep restore {undo}" in done.stderr
    assert (server.keys(), undo.stat().st_mode & 0o777) == ({b"other"}, 0o600)
    assert cli_json("restore", undo, "-u", server.url, "--dry-run")["would_change"] == 8
    assert cli_json("restore", undo, "-u", server.url, "--yes")["changed"] == 8
    assert contents(server) == before
    if has_field_ttls:
        assert server.call("HPEXPIRETIME", "k:hash", "FIELDS", 1, "f1") == [4_000_000_000_123]


def test_restore_selects_counts_the_expired_and_skips_newer_keys(server, undo):
    server.put("k:a1", "k:a2", "k:b")
    server.redis.set("k:a brief", "old", px=5000)
    expiry_time = server.expiry_times()[b"k:a brief"]
    keysweep.delete(server.url, "k:*", backup=undo)
    until(lambda: time.time() * 1000 > expiry_time)
    server.redis.mset({"k:a2": "newer", "k:a brief": "newer"})
    result = cli_json("restore", undo, "k:a*", "-u", server.url, "--yes")
    assert (result["changed"], sorted(result["skipped"].values())) == (1, [1, 1])
    assert server.redis.mget("k:a1", "k:a2", "k:b") == [b"x", b"newer", None]
    shown = cli("restore", undo, "--replace", "-u", server.url, "--yes").stderr
    for part in ("from the values saved on", "Skips     1 key: has expired", "Replaces  2 keys"):
        assert part in shown
    assert server.redis.mget("k:a2", "k:b", "k:a brief") == [b"x", b"x", b"newer"]


def test_into_another_topology_and_back(server, cluster, undo, tmp_path):
    server.fill(k=3000)
    keysweep.delete(server.url, "k:*", backup=undo)
    assert keysweep.restore(cluster.url, undo).changed == len(cluster.keys()) == 3000
    assert keysweep.delete(cluster.url, "k:*", backup=tmp_path / "second").changed == 3000
    assert (
        keysweep.restore(server.url, tmp_path / "second").changed == server.redis.dbsize() == 3000
    )


def test_restore_waits_for_a_half_moved_slot(server, cluster, undo):
    server.fill(**{"k:{t}": 10, "k": 100})
    keysweep.delete(server.url, "k:*", backup=undo)
    source = cluster.owner_of("t")
    target = next(node for node in cluster.nodes if node is not source)
    slot = source.call("CLUSTER", "KEYSLOT", "t")
    cluster.open_slot(slot, source, target, 1)
    result = keysweep.restore(cluster.url, undo, pace=Pace(max_stall=2))
    assert (result.status, result.changed) == ("incomplete", 100)
    assert f"slots {slot} are half moved" in result.reason
    cluster.move_slot(slot, source, target)
    assert keysweep.restore(cluster.url, undo, resume=True).status == "complete"
    assert len(cluster.keys()) == 110


def test_a_backup_of_another_database_is_not_restored_into_0_unasked(server, undo):
    server.client(db=3).set("k:1", 1)
    keysweep.delete(server.url + "/3", "k:*", backup=undo)
    assert "db 3" in one_line("restore", undo, "-u", server.url, "--yes", code=2)
    assert keysweep.restore(server.url + "/0", undo).changed == 1


def test_an_incompatible_server_gets_a_clear_message(server, stack, undo):
    server.redis.sadd("k:1", "a")
    keysweep.delete(server.url, "k:*", backup=undo)

    def from_the_future(command, forward):
        if command[0] == b"RESTORE":
            command[3] = command[3][:-10] + b"\xff\x7f" + command[3][-8:]
        return forward(command)

    with pytest.raises(keysweep.RefusedError, match="cannot read values dumped by"):
        keysweep.restore(stack.enter_context(Quirk(server, from_the_future)).url, undo)


def test_a_file_is_never_overwritten(server, undo, tmp_path):
    server.put("k:1", "j:1")
    keysweep.delete(server.url, "k:*", backup=undo)
    saved, notes = undo.read_bytes(), tmp_path / "notes"
    notes.write_text("not a backup")
    arguments = ["delete", "j:*", "-u", server.url, "--yes", "--backup"]
    assert "never overwritten" in one_line(*arguments, undo, code=2)
    assert "different run" in one_line(*arguments, undo, "--resume", code=2)
    assert "not a keysweep backup" in one_line(*arguments, notes, "--resume", code=2)
    assert "folder" in one_line(*arguments, tmp_path / "no" / "such", code=2)
    assert "not a keysweep backup" in one_line("restore", notes, "-u", server.url, "-y", code=2)
    assert (undo.read_bytes(), notes.read_text(), server.keys()) == (
        saved,
        "not a backup",
        {b"j:1"},
    )


def test_a_user_who_could_not_restore_deletes_nothing(server, undo):
    server.put("k:1")
    url = server.user("~k:* +@all -@dangerous")
    assert "+restore" in one_line("delete", "k:*", "--backup", undo, "-u", url, "-y", code=2)
    assert (server.keys(), undo.exists()) == ({b"k:1"}, False)


def test_no_big_value_is_dumped(server, undo):
    for number in range(100):
        server.redis.sadd(f"k:{number}", "a")
    # One huge field among many, which MEMORY USAGE's five samples are likely to miss.
    fields = {b"huge": b"x" * 500_000} | {b"f%d" % n: b"%d" % n for n in range(600)}
    server.redis.hset("k:skewed", mapping=fields)
    server.redis.config_resetstat()
    assert keysweep.delete(server.url, "k:*", backup=undo).changed == 101
    assert server.calls()["dump"] == 2 * 100 + 2  # saved and compared; and two probes
    assert keysweep.restore(server.url, undo).changed == 101
    assert server.redis.hgetall("k:skewed") == fields


@pytest.mark.parametrize("rules", ["", "-mget", "-getrange", "-set"])
def test_small_strings_come_back_whatever_they_are_read_and_written_with(server, undo, rules):
    server.redis.mset({"k:empty": "", "k:int": 7, "k:marks": b"\xfe\xff\0", "k:ttl": "x" * 300})
    server.redis.pexpire("k:ttl", 1_000_000)
    before, url = contents(server), server.user(f"~k:* +@all {rules}")
    assert keysweep.delete(url, "k:*", backup=undo).changed == 4
    assert keysweep.restore(url, undo).changed == 4
    assert contents(server) == before


def test_a_batch_of_more_keys_than_one_call_takes(server, undo):
    server.fill(k=30_000)
    server.call("EVAL", "for i = 0, 29999, 2 do redis.call('PEXPIRE', 'k:' .. i, 1e6 + i) end", 0)
    before, pace = server.expiry_times(), Pace(max_latency=1)
    assert keysweep.delete(server.url, "k:*", backup=undo, pace=pace).changed == 30_000
    assert server.calls()["dump"] == 2  # the probes
    assert (server.keys(), keysweep.restore(server.url, undo, pace=pace).changed) == (set(), 30_000)
    assert server.expiry_times() == before


def test_a_expiry_time_beyond_luas_numbers(server, undo):
    server.put("k:1")
    server.redis.pexpireat("k:1", 2**62)
    assert keysweep.delete(server.url, "k:*", backup=undo).changed == 1
    assert keysweep.restore(server.url, undo).changed == 1
    assert server.redis.ttl("k:1") > 10**12


def test_it_works_past_maxmemory(server, undo):
    server.fill(k=2000)
    server.redis.config_set("maxmemory", 1)
    assert keysweep.delete(server.url, "k:*", backup=undo).changed == 2000
    assert "maxmemory" in keysweep.restore(server.url, undo).reason


def test_what_changes_between_dump_and_delete(server, stack, undo):
    server.put("k:rewritten", "k:new ttl", "k:logged out", "k:restless", "k:calm")
    once = [("SET", "k:rewritten", "new"), ("EXPIRE", "k:new ttl", 5000), ("DEL", "k:logged out")]

    def meddle(command, forward):
        if changes_keys(command):
            server.call("APPEND", "k:restless", "x")
            while once:
                server.call(*once.pop())
        return forward(command)

    result = keysweep.delete(stack.enter_context(Quirk(server, meddle)).url, "k:*", backup=undo)
    assert (result.status, result.matched, result.changed, result.gone) == ("incomplete", 5, 3, 1)
    assert server.keys() == {b"k:restless"}
    server.redis.flushall()
    assert keysweep.restore(server.url, undo).matched == 3
    assert server.keys() == {b"k:rewritten", b"k:new ttl", b"k:calm"}
    assert (server.redis.get("k:rewritten"), server.redis.ttl("k:new ttl") > 0) == (b"new", True)


def test_no_key_goes_before_its_value_is_synced(server, stack, undo, monkeypatch):
    server.fill(k=3000)
    on_disk, unsaved, checked = set(), [], []

    def fsync(fd, real=os.fsync):
        real(fd)
        if undo.exists() and os.path.samestat(os.fstat(fd), undo.stat()):
            with BackupFile.open(undo) as file:
                on_disk.update(record.key for _, records in file.frames() for record in records)

    def check(command, forward):
        if changes_keys(command):
            checked.extend(names := command[3 : 3 + int(command[2])])
            unsaved.extend(set(names) - on_disk)
        return forward(command)

    monkeypatch.setattr(os, "fsync", fsync)
    url = stack.enter_context(Quirk(server, check)).url
    keysweep.delete(url, "k:*", backup=undo, pace=Pace(max_latency=0.01))
    assert (len(checked), unsaved) == (3000, [])


class Rewriter:
    """Keeps changing those of the keys that still exist, and notes each acknowledged value."""

    def __init__(self, server, count):
        self.values = {f"k:{n}".encode(): b"first" for n in range(count)}
        self._client, self._done = server.client(), threading.Event()
        self._client.mset(self.values)
        self._thread = threading.Thread(target=self._write)
        self._thread.start()

    def _write(self):
        while not self._done.wait(0.02):
            for name in self.values:
                if self._client.set(name, value := secrets.token_bytes(8), xx=True):
                    self.values[name] = value

    def stop(self):
        self._done.set()
        self._thread.join()


@pytest.mark.parametrize("point", ["before dump", "after dump", "before delete", "after delete"])
def test_kill_9_at_each_point_loses_no_acknowledged_value(server, stack, undo, point):
    writer = Rewriter(server, 600)
    stack.callback(writer.stop)
    victims, when, what = [], *point.split()

    def kill(command, forward):
        is_dump = command[0] == b"EVAL" and b"'DUMP'" in command[1] and not changes_keys(command)
        is_due = changes_keys(command) if what == "delete" else is_dump
        if not (is_due and victims and server.call("DBSIZE") < 550):
            return forward(command)
        if when == "after":
            forward(command)
        victims.pop().kill()
        return HANG_UP

    url = stack.enter_context(Quirk(server, kill)).url
    arguments = ["delete", "k:*", "--backup", undo, "-u", url, "--yes", "--resume"]
    arguments += ["--max-latency", "10ms"]  # through the proxy, every batch looks expensive
    process = spawn(stack, *arguments, "--rate", 600)
    victims.append(process)
    assert process.wait() == -9
    with BackupFile.open(undo) as file:
        saved = {record.key for _, records in file.frames() for record in records}
    assert saved | server.keys() == writer.values.keys()
    cli(*arguments)
    writer.stop()
    assert keysweep.restore(server.url, undo).changed == 600
    assert server.redis.mget(writer.values) == list(writer.values.values())


def test_a_full_disk_stops_the_run_with_nothing_lost(server, undo):
    values = {f"k:{n}".encode(): os.urandom(500) for n in range(3000)}
    server.redis.mset(values)
    arguments = ["delete", "k:*", "--backup", undo, "-u", server.url, "--yes", "--resume"]
    result = cli_json(*arguments, "--rate", 3000, code=1, max_file_bytes=900_000)
    assert "--resume" in result["reason"]
    assert 0 < result["changed"] == 3000 - server.redis.dbsize() < 3000
    cli(*arguments)
    assert keysweep.restore(server.url, undo).changed == 3000
    assert server.redis.mget(values) == list(values.values())


def test_a_torn_tail_is_harmless_and_a_cut_file_is_not_complete(server, undo):
    server.fill(k=3000)
    keysweep.delete(server.url, "k:*", backup=undo, pace=Pace(rate=10_000))
    whole = undo.read_bytes()
    undo.write_bytes(whole[:-5])
    result = cli_json("restore", undo, "-u", server.url, "--yes", code=3)
    assert 0 < result["changed"] < 3000
    assert "damaged" in result["reason"]
    undo.write_bytes(whole + whole[-30:])
    assert keysweep.restore(server.url, undo).status == "complete"
    assert server.redis.dbsize() == 3000


def test_resume_without_the_backup_that_it_began(server, undo):
    server.fill(k=100)
    keysweep.delete(server.url, "k:*", backup=undo, pace=Pace(max_keys=10))
    undo.unlink()
    with pytest.raises(keysweep.RefusedError, match="missing"):
        keysweep.delete(server.url, "k:*", backup=undo, resume=True)
