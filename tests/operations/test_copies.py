"""`backup` saves keys and changes nothing. `restore` can give them other names, on any server."""

import asyncio
import threading
import time

import pytest

import keysweep
from keysweep import Hooks, Pace, Selection
from rig import cli, cli_json, one_line

BIG = {f"field{n}": "x" * 100 for n in range(3000)}


def back_up(target, selection="*", **options):
    return keysweep.backup(target, selection, touch_ok=True, **options)


def saved(path):
    return sorted(keysweep.list_backup(path))


def fill_with_each_type(client, prefix="t:1:"):
    client.set(f"{prefix}string", "x", ex=3600)
    client.set(f"{prefix}long", "text " * 500)
    client.hset(f"{prefix}hash", mapping={"a": 1, "b": "two"})
    client.hset(f"{prefix}big", mapping=BIG)
    client.sadd(f"{prefix}set", "a", "b")
    client.sadd(f"{prefix}numbers", 1, 2)
    client.zadd(f"{prefix}zset", {"a": 1.5, "b": -2})
    client.rpush(f"{prefix}list", "a", 1, "a")
    return 8


def contents(client, prefix):
    read = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"zset": lambda key: client.zrange(key, 0, -1, withscores=True),
        b"list": lambda key: client.lrange(key, 0, -1),
    }
    return {
        key[len(prefix) :]: (read[client.type(key)](key), client.ttl(key) > 0)
        for key in client.scan_iter(f"{prefix}*", count=1000)
    }


@pytest.mark.promise(6)
def test_a_backup_changes_nothing_and_copies_to_another_database(server, tmp_path):
    count, path = fill_with_each_type(server.redis), tmp_path / "copy"
    server.put("other")
    for key in server.keys("*"):
        ttl, dump = max(0, server.redis.pttl(key)), server.redis.dump(key)
        server.redis.restore(key, ttl, dump, replace=True, idletime=5000)
    changes = server.info("persistence")["rdb_changes_since_last_save"]
    command = ["backup", "t:1:*", "--output", path, "-u", server.url]
    if server.version < (7, 2):
        assert "--touch-ok" in one_line(*command, code=2)
        assert not path.exists()
    else:
        assert cli_json(*command)["changed"] == count
    assert min(server.call("OBJECT", "IDLETIME", key) for key in server.keys("*")) >= 5000
    if server.version < (7, 2):
        assert f"Saved {count} keys." in cli(*command, "--touch-ok").stdout
    assert server.info("persistence")["rdb_changes_since_last_save"] == changes
    assert path.stat().st_mode & 0o777 == 0o600
    assert "never overwritten" in one_line(*command, code=2)
    assert "--output" in one_line("backup", "-u", server.url, code=2)

    assert keysweep.restore(f"{server.url}/3", path).changed == count
    assert contents(server.client(db=3), "") == {
        key: value for key, value in contents(server.redis, "").items() if key != b"other"
    }


def test_a_reader_on_a_replica_saves_protected_keys_too(server, stack, tmp_path):
    count, policy = fill_with_each_type(server.redis), tmp_path / "policy.toml"
    policy.write_text('version = 1\nprotected = ["t:*"]')
    url = server.replica(stack).user("~* +@all -@write")
    call = keysweep.aio.backup(url, output=tmp_path / "copy", policy=policy, touch_ok=True)
    result = asyncio.run(call)
    assert (result.status, result.changed, len(saved(result.backup))) == ("complete", count, count)


def test_filters_indexes_plans_and_several_databases(server, tmp_path):
    fill_with_each_type(server.redis)
    server.redis.sadd("index", "t:1:set", "t:1:big")
    server.client(db=2).hset("t:2:hash", "a", 1)
    back_up(server.url, Selection(index="index"), output=tmp_path / "listed")
    assert saved(tmp_path / "listed") == [b"t:1:big", b"t:1:set"]

    folder, plan, hashes = tmp_path / "all", tmp_path / "plan.toml", Selection("t:*", type="hash")
    assert back_up(server.url, hashes, all_dbs=True, dry_run=True).would_change == 3
    back_up(server.url, hashes, all_dbs=True, output=folder, plan=plan)
    assert not folder.exists()
    assert keysweep.apply(server.url, plan).changed == 3
    server.call("FLUSHALL")
    assert [part.changed for part in keysweep.restore(server.url, folder).parts] == [2, 1]


@pytest.mark.promise(4)
def test_limited_runs_add_up_to_a_backup_with_each_key_once(anywhere, tmp_path):
    anywhere.fill(k=3000)
    path, cancel = tmp_path / "copy", threading.Event()
    hooks = Hooks(cancel=cancel, on_progress=lambda progress: progress.changed and cancel.set())
    results = [back_up(anywhere.url, output=path, pace=Pace(rate=1000), hooks=hooks)]
    assert (results[0].cancelled, len(saved(path))) == (True, results[0].changed)
    anywhere.fill(new=100)  # also where the scan has been
    while results[-1].status != "complete" and len(results) < 6:
        results.append(back_up(anywhere.url, output=path, pace=Pace(max_keys=1100), resume=True))
    assert results[-1].status == "complete"
    assert sum(result.changed for result in results) == 3100
    assert saved(path) == sorted(anywhere.keys())

    anywhere.app.set("k:1", "newer")  # the run has finished, so what it saved is old
    back_up(anywhere.url, output=path, pace=Pace(max_keys=10), resume=True)
    assert back_up(anywhere.url, output=path, resume=True).changed == 3090
    anywhere.app.delete("k:1")
    keysweep.restore(anywhere.url, path, "k:1")
    assert anywhere.app.get("k:1") == b"newer"


class Meddling:
    """Runs a command of the application again and again."""

    def __init__(self, command):
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[command])

    def _run(self, command):
        while not self._done.is_set():
            command()
            time.sleep(0.0005)

    def __enter__(self):
        self._thread.start()

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


def test_a_big_value_is_of_one_moment_or_reported(server, tmp_path):
    server.redis.rpush("list", *[0] * 100_000)
    both_ends = """local n = redis.call('INCR', KEYS[2])
        redis.call('LSET', KEYS[1], 0, n) redis.call('LSET', KEYS[1], -1, n)"""
    with Meddling(lambda: server.redis.eval(both_ends, 2, "list", "n")):
        result = back_up(server.url, "list", output=tmp_path / "copy")
    assert (result.status, saved(tmp_path / "copy")) == ("incomplete", [])
    assert "changed during each" in result.reason
