"""`backup` saves keys and changes nothing. `restore` can give them other names, on any server."""

import asyncio
import random
import subprocess
import threading
from pathlib import Path

import pytest

import keysweep
from keysweep import Hooks, Pace, Selection
from quirks import Quirk
from rig import Server, cli, cli_json, one_line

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


@pytest.mark.parametrize("changes", [1, 1000])
def test_a_big_value_is_of_one_moment_or_reported(server, stack, tmp_path, changes):
    server.redis.rpush("list", *["0" * 100] * 2000)
    numbers, path = list(range(1, 1 + changes)), tmp_path / "copy"

    def change_both_ends(sent, forward):
        if sent[0] == b"EVAL" and b"'LRANGE'" in sent[1] and sent[6] != b"0" and numbers:
            server.call("LSET", "list", 0, numbers[-1])
            server.call("LSET", "list", -1, numbers.pop())
        return forward(sent)

    result = back_up(stack.enter_context(Quirk(server, change_both_ends)).url, output=path)
    if changes > 1:
        assert (result.status, saved(path)) == ("incomplete", [])
        assert "changed during each" in result.reason
    else:
        assert keysweep.restore(server.url, path, from_prefix="", to_prefix="old:").changed == 1
        assert server.redis.lrange("old:list", 0, -1) == [b"1", *[b"0" * 100] * 1998, b"1"]


def test_a_tenant_is_copied_under_another_prefix(server, anywhere, tmp_path):
    source = server.client(db=1)
    count, path, policy = fill_with_each_type(source), tmp_path / "copy", tmp_path / "policy.toml"
    fill_with_each_type(source, "t:2:")
    back_up(f"{server.url}/1", output=path)
    url, names = f"{anywhere.url}/0", {"from_prefix": "t:1:", "to_prefix": "t:9:"}
    policy.write_text('version = 1\nprotected = ["t:1:*", "t:9:list"]')
    anywhere.app.set("t:9:set", "newer")

    previews = []
    hooks = Hooks(on_preview=previews.append)
    dry = keysweep.restore(url, path, **names, policy=policy, dry_run=True, hooks=hooks)
    assert dry.would_change == previews[0].changes == count - 2
    assert all(
        shape.shape.startswith("t:") and ":1:" not in shape.shape for shape in previews[0].shapes
    )
    result = keysweep.restore(url, path, **names, policy=policy)
    assert (result.status, result.changed, sum(result.failed.values())) == ("incomplete", 6, 1)
    assert "protected" in result.reason
    assert (anywhere.app.get("t:9:set"), anywhere.app.exists("t:9:list")) == (b"newer", 0)

    # Patterns and lists name the keys as they were saved, whatever the slots of the new names.
    assert keysweep.restore(url, path, "t:1:list", **names).changed == 1
    listed = Selection(keys_from=["t:1:set", "t:2:set"])
    assert keysweep.restore(url, path, listed, **names, replace=True).changed == 1
    assert contents(anywhere.app, "t:9:") == contents(source, "t:1:")
    assert len(anywhere.keys()) == count

    cli("restore", path, "t:2:*", "--from", "", "--to", "{old}", "--yes", "-u", url)
    assert contents(anywhere.app, "{old}t:2:") == contents(source, "t:2:")


def test_a_copy_is_complete_only_if_each_name_holds_the_saved_value(server, tmp_path):
    app, path, many = server.redis, tmp_path / "copy", [f"{n:0100}" for n in range(3000)]
    count = fill_with_each_type(app) + 5
    app.sadd("t:1:table", *(f"m{n}" for n in range(150)))
    app.sadd("t:1:big-set", *many)
    app.rpush("t:1:big-list", *many)
    app.zadd("t:1:big-zset", {name: n / 7 for n, name in enumerate(many)})
    app.set("t:1:big-string", random.randbytes(2_000_000))
    assert "saved in" in cli("backup", "--touch-ok", "--output", path, "-u", server.url).stdout

    def copy(**options):
        return keysweep.restore(server.url, path, from_prefix="t:1:", to_prefix="c:", **options)

    assert copy(dry_run=True).would_change == copy().changed == count
    again = copy()
    assert (again.status, again.skipped) == ("complete", {"already holds the saved value": count})

    app.expire("c:string", 60)
    app.hset("c:hash", "a", 2)
    app.sadd("c:table", "more")
    app.hset("c:big", "more", 1)
    app.smove("c:big-set", "c:set", many[-1])
    app.sadd("c:big-set", "other")
    app.lset("c:big-list", -1, "other")
    app.zincrby("c:big-zset", 1, many[-1])
    app.setrange("c:big-string", 1_999_990, "different!")
    before = contents(app, "c:")
    for result in (copy(dry_run=True), copy()):
        assert (result.status, sum(result.failed.values())) == ("incomplete", 9)
    assert contents(app, "c:") == before
    assert copy(replace=True).changed == count


def test_a_backup_cannot_be_piped(server):
    assert "standard output" in cli("backup", "--output", "-", "-u", server.url, code=2).stderr


def test_the_preview_says_what_becomes_of_the_names(server, tmp_path):
    server.put("a")
    back_up(server.url, output=tmp_path / "copy")
    words = ("restore", tmp_path / "copy", "--from", "", "--to", "b:*", "--dry-run")
    preview = cli(*words, "-u", server.url).stderr
    assert "with the prefix b:* added" in preview
    assert "The * in b:* is no wildcard" in preview


def test_new_names_stay_out_of_indexes_and_containers(server, tmp_path):
    server.put("job:1")
    server.redis.sadd("index", "job:1")
    keysweep.delete(server.url, Selection(index="index"), backup=tmp_path / "keys")
    names = ["--from", "job:", "--to", "old:", "--yes", "-u", server.url]
    assert "do not go back into the index" in cli("restore", tmp_path / "keys", *names).stderr
    assert server.keys() == {b"old:1"}

    server.redis.sadd("set", "job:1")
    keysweep.delete_members(server.url, "set", "job:*", backup=tmp_path / "members")
    assert "of members" in one_line("restore", tmp_path / "members", *names, code=2)
    assert "give both" in one_line("restore", tmp_path / "keys", *names[2:], code=2)
    assert "as they were saved" in one_line("restore", tmp_path / "keys", "--list", *names, code=2)


def other_product(server):
    if not server.is_valkey and server.version < (8,):
        pytest.skip("both products read this server's dumps as they are")
    wanted = "redis-server=8.8" if server.is_valkey else "valkey-server=9.1"
    script = Path(__file__).parents[2] / "scripts" / "get-server"
    found = subprocess.run([script, wanted], capture_output=True, text=True)
    if found.returncode:
        pytest.skip(found.stderr)
    return Server(found.stdout.strip())


def put_hashes_with_field_ttls(client):
    """Between them, they have each encoding of a listpack's items and of an RDB string."""
    numbers = [0, 127, 128, -1, 4095, -4096, 30_000, -30_000, 2**20, 2**30, -(2**40), 2**63 - 1]
    texts = ["", "short", "x" * 63, "ab" * 30, random.randbytes(60)]
    longer = [*("y" * n for n in (64, 126, 4095, 4096, 16_378, 16_379)), random.randbytes(300) * 3]
    times = {}
    for name, values in {"small": numbers + texts, "large": numbers + longer, "had": [1]}.items():
        fields = [f"{n}" if n % 2 else f"field:{n}" for n in range(len(values))]
        client.hset(f"t:1:{name}", mapping=dict(zip(fields, values, strict=True)))
        for n, field in enumerate(fields[::2]):
            client.execute_command(
                "HPEXPIREAT", f"t:1:{name}", 4 * 10**12 + n**10, "FIELDS", 1, field
            )
        times[f"t:1:{name}"] = fields
    client.execute_command("HPERSIST", "t:1:had", "FIELDS", 1, "field:0")
    return lambda server: [
        server.call("HPEXPIRETIME", key, "FIELDS", len(fields), *fields)
        for key, fields in times.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("longest_in_listpack", [64, 20_000])
def test_values_go_to_the_other_product_and_back(start, stack, tmp_path, longest_in_listpack):
    server = start()
    there = stack.enter_context(other_product(server))
    for each in (server, there):
        each.call("CONFIG", "SET", "hash-max-listpack-value", longest_in_listpack)
    fill_with_each_type(server.redis)
    server.redis.sadd("t:1:table", *(f"m{n}" for n in range(600)))
    server.redis.zadd("t:1:skiplist", {n: n / 7 for n in range(300)})
    field_times = put_hashes_with_field_ttls(server.redis)
    expected = contents(server.redis, ""), field_times(server), server.expiry_times()
    pace = Pace(max_latency=0.002)  # only one of the hashes is saved in pieces

    for source, target in ((server, there), (there, server)):
        path = tmp_path / str(source.port)
        source.redis.xadd("stream", {"a": 1})
        keysweep.delete(source.url, Selection(all=True), backup=path, pace=pace)
        dry = keysweep.restore(target.url, path, dry_run=True)
        result = keysweep.restore(target.url, path)
        # Redis 8's streams have a type of their own.
        assert sum(result.failed.values()) == int(target.is_valkey)
        assert (dry.would_change, dry.failed) == (result.changed, result.failed)
        target.redis.delete("stream")
        assert (contents(target.redis, ""), field_times(target), target.expiry_times()) == expected


@pytest.mark.slow
def test_a_long_row_of_strings_with_others_among_them(anywhere, tmp_path):
    """Strings are read without a script once thousands have come in a row."""
    names, pipe = [f"{{k}}:{n}" for n in range(12_000)], anywhere.app.pipeline()
    for n, name in enumerate(names):
        pipe.set(name, b"%d\r\n" % n * (n % 3), ex=5000 + n if n % 2 else None)
    pipe.execute()
    anywhere.app.set("{k}:long", "x" * 513)
    anywhere.app.set("{k}:far", "x", exat=10**10)
    anywhere.app.hset("{k}:hash", "a", 1)
    server = anywhere if anywhere.first is anywhere else anywhere.owner_of("{k}")
    keys = sorted(server.keys("*"))
    before = server.redis.mget(keys), server.expiry_times()
    server.call("CONFIG", "RESETSTAT")
    assert keysweep.delete(anywhere.url, "{k}:*", backup=tmp_path / "undo").changed == len(keys)
    assert (server.calls().get("pexpiretime", 0) > 10) == (server.version >= (7,))
    assert keysweep.restore(anywhere.url, tmp_path / "undo").changed == len(keys)
    assert (server.redis.mget(keys), server.expiry_times()) == before
    assert server.redis.hgetall("{k}:hash") == {b"a": b"1"}
