"""Sets of ids: `--index-template`, `members --dangling`, and the backup of members."""

import pytest

import keysweep
from keysweep import Address, Pace, RefusedError, Selection, Target
from keysweep.keys.slots import slot_of
from quirks import Quirk
from rig import Midway, cli, cli_json, one_line

# The last is in the slot of the key `ids`.
IDS = [*(b"%d" % n for n in range(200)), b"\xff {}\n", b"", b"{ids}"]
KINDS = ["hash", "set", "zset"]


def write(app, kind, ids=IDS):
    if kind == "hash":
        app.hset("ids", mapping={id: id * 300 for id in ids})
    elif kind == "set":
        app.sadd("ids", *ids)
    else:
        app.zadd("ids", {id: n / 3 if n else float("inf") for n, id in enumerate(ids)})
    app.expire("ids", 5000)


def read(app, kind):
    if kind == "set":
        return dict.fromkeys(app.smembers("ids"))
    return app.hgetall("ids") if kind == "hash" else dict(app.zrange("ids", 0, -1, withscores=True))


def put_jobs(app, ids):
    with app.pipeline(transaction=False) as batch:
        for id in ids:
            batch.set(b"job:%b:data" % id, "x")
        batch.execute()


def is_removal(command):
    return command[0] == b"EVAL" and b"REMOVE" in command[1]


def test_a_template_makes_keys_of_an_indexs_ids(anywhere, tmp_path):
    app, url = anywhere.app, anywhere.url
    for kind in ("set", "zset"):
        write(app, kind)
        put_jobs(app, [*IDS[5:], b"other"])
        before, members, undo = anywhere.keys(), read(app, kind), tmp_path / kind
        selection = Selection(index="ids", index_template="job:{}:data", exclude="job:7:*")
        result = keysweep.delete(url, selection, backup=undo)
        assert (result.status, result.changed, result.gone) == ("complete", len(IDS) - 6, 5)
        assert anywhere.keys() == {b"ids", b"job:7:data", b"job:other:data"}
        assert read(app, kind).keys() == {b"7"}
        keysweep.restore(url, undo, Selection(keys_from=["job:8:data"]))
        assert read(app, kind).keys() == {b"7", b"8"}
        keysweep.restore(url, undo)
        assert (anywhere.keys(), read(app, kind)) == (before, members)
        keysweep.delete(url, Selection(index="ids", index_template="job:{}:data"))
        assert anywhere.keys() == {b"job:other:data"}


def test_the_template_that_fits_is_suggested(server):
    write(server.redis, "set", IDS[:200])
    put_jobs(server.redis, IDS[:150])
    server.fill(user=200)  # these fit more of the ids
    server.redis.sunionstore("jobs", "ids")
    before, target = server.keys(), ["-y", "-u", server.url]
    for wrong in ([], ["--index-template", "jobs:{}"]):
        complaint = one_line("delete", "--index", "jobs", *wrong, *target, code=2)
        assert "--index-template 'job:{}:data' (the members also fit 'user:{}')" in complaint
    for mode in ([], ["--delete"]):
        complaint = one_line("members", "jobs", "--dangling", "job:{}", *mode, *target, code=2)
        assert "--dangling 'job:{}:data'" in complaint
    cli("delete", "--index", "ids", "--index-template", "jobs:{}", "--missing-ok", *target)
    assert (server.keys(), server.redis.scard("ids")) == (before, 200)
    result = cli_json("members", "ids", "--dangling", "job:{}", "--delete", "--all", *target)
    assert (result["changed"], server.keys()) == (200, before - {b"ids"})


@pytest.mark.parametrize("template", ["job:", "{}:{}", ""])
def test_a_template_needs_one_place_for_the_id(template):
    with pytest.raises(RefusedError, match=r"exactly one|is empty"):
        Selection(index="ids", index_template=template)


def test_dangling_members_are_listed_removed_and_restored(anywhere, tmp_path):
    app, url, options = anywhere.app, anywhere.url, {"dangling": "job:{}:data"}
    put_jobs(app, IDS[:100])
    (policy := tmp_path / "policy").write_text('version = 1\nprotected = ["job:*"]')
    for kind in KINDS:
        write(app, kind)
        before, undo = read(app, kind), tmp_path / kind
        assert sorted(keysweep.members(url, "ids", **options)) == sorted(IDS[100:])
        dry_run = keysweep.delete_members(url, "ids", "1*", dry_run=True, **options)
        assert (dry_run.matched, dry_run.would_change) == (100, 100)
        result = keysweep.delete_members(url, "ids", backup=undo, policy=policy, **options)
        assert (result.status, result.matched, result.changed) == ("complete", 103, 103)
        assert read(app, kind).keys() == set(IDS[:100])
        assert keysweep.restore(url, undo).changed == 103
        assert read(app, kind) == before
        keysweep.delete_members(url, "ids", **options)
        assert read(app, kind).keys() == set(IDS[:100])
        app.delete("ids")


def test_a_key_that_is_recreated_meanwhile_keeps_its_member(server, stack, tmp_path):
    write(server.redis, "set", IDS[:10])
    put_jobs(server.redis, IDS[:7])

    def meddle(command, forward):
        if is_removal(command):
            put_jobs(server.redis, [b"7"])
            server.redis.srem("ids", "8")
        return forward(command)

    url, undo = stack.enter_context(Quirk(server, meddle)).url, tmp_path / "undo"
    result = keysweep.delete_members(url, "ids", dangling="job:{}:data", backup=undo)
    assert (result.changed, result.gone, read(server.redis, "set").keys()) == (1, 1, set(IDS[:8]))
    assert list(keysweep.list_backup(undo)) == [b"9"]


def test_across_slots_the_member_of_a_recreated_key_is_put_back(anywhere, stack):
    """The key comes after its last check, while the removal is on its way."""
    app = anywhere.app
    owner = anywhere.owner_of("ids") if hasattr(anywhere, "nodes") else anywhere

    def recreating(command, forward):
        if is_removal(command):
            ids = [id for id in (b"150", b"{ids}") if {id, b"job:%b:data" % id} & {*command[3:]}]
            put_jobs(app, ids)
        return forward(command)

    port = stack.enter_context(Quirk(owner, recreating)).port
    target = Target(
        addresses=(Address("127.0.0.1", port),), address_map={owner.address: f"127.0.0.1:{port}"}
    )
    pace = Pace(max_load=100, max_latency=0.05)  # through the proxy, every batch looks expensive
    put_jobs(app, IDS[:100])
    for kind in KINDS:
        write(app, kind)
        before = read(app, kind)
        assert keysweep.delete_members(target, "ids", dangling="job:{}:data", pace=pace)
        assert read(app, kind) == {id: before[id] for id in [*IDS[:100], b"150", b"{ids}"]}
        app.delete("ids", "job:150:data", "job:{ids}:data")


def test_a_key_of_a_half_moved_slot_is_not_taken_for_gone(cluster):
    ids = [f"{{a}}{n}" for n in range(100)]
    cluster.put(*ids[:60])
    holder, slot = cluster.owner_of("ids"), slot_of(b"a")
    holder.call("SADD", "ids", *ids)
    source = cluster.owner(slot)
    target = next(node for node in cluster.nodes if node is not source)
    cluster.open_slot(slot, source, target, 30)
    selection, pace = Selection(all=True), Pace(max_stall=0.3)
    result = keysweep.delete_members(cluster.url, "ids", selection, dangling="{}", pace=pace)
    assert (result.status, holder.call("SCARD", "ids")) == ("incomplete", 100)
    midway = Midway(0, lambda: cluster.move_slot(slot, source, target))
    result = keysweep.delete_members(cluster.url, "ids", dangling="{}", hooks=midway.hooks)
    assert (result.status, holder.call("SCARD", "ids")) == ("complete", 60)


def test_a_backup_of_members_brings_back_the_whole_key(anywhere, tmp_path):
    app, target = anywhere.app, ["-y", "-u", anywhere.url]
    for kind in KINDS:
        write(app, kind)
        before, undo = read(app, kind), tmp_path / kind
        done = cli("members", "ids", "--all", "--delete", "--backup", undo, *target)
        assert (anywhere.keys(), f"keysweep restore {undo}" in done.stdout) == (set(), True)
        assert keysweep.restore(anywhere.url, undo, dry_run=True).would_change == len(IDS)
        assert anywhere.keys() == set()
        assert f"Restored {len(IDS)} members" in cli("restore", undo, *target).stdout
        assert (read(app, kind), 4000 < app.ttl("ids") <= 5000) == (before, True)
        app.delete("ids")


def test_a_field_is_saved_with_its_last_value_and_a_newer_one_stays(server, stack, tmp_path):
    app, undo, writes = server.redis, tmp_path / "undo", ["last"]
    app.hset("ids", mapping={"a": "first", "b": "old", "huge": "x" * 600_000})

    def meddle(command, forward):
        if is_removal(command) and writes:
            app.hset("ids", "a", writes.pop())
        return forward(command)

    url = stack.enter_context(Quirk(server, meddle)).url
    result = keysweep.delete_members(url, "ids", Selection(all=True), backup=undo)
    assert (result.status, app.hkeys("ids")) == ("incomplete", [b"huge"])
    assert "`max_latency` 2ms" in result.reason
    app.hset("ids", "b", "new")
    assert keysweep.restore(server.url, undo).changed == 1
    assert app.hmget("ids", "a", "b") == [b"last", b"new"]
    keysweep.restore(server.url, undo, "b", replace=True)
    assert app.hget("ids", "b") == b"old"
    (policy := tmp_path / "policy").write_text('version = 1\nprotected = ["ids"]')
    with pytest.raises(RefusedError, match="protects ids"):
        keysweep.restore(server.url, undo, policy=policy)
    app.set("ids", "a string")
    assert "another type" in keysweep.restore(server.url, undo).reason


def test_field_ttls_come_back(server, tmp_path):
    if server.call("COMMAND", "INFO", "HPEXPIREAT") == [None]:
        pytest.skip("this server has no field TTLs")
    server.redis.hset("ids", mapping={"a": 1, "b": 2})
    server.call("HPEXPIREAT", "ids", 4_102_444_800_123, "FIELDS", 1, "a")
    keysweep.delete_members(server.url, "ids", Selection(all=True), backup=tmp_path / "undo")
    keysweep.restore(server.url, tmp_path / "undo")
    assert server.call("HPEXPIRETIME", "ids", "FIELDS", 2, "a", "b") == [4_102_444_800_123, -1]


def test_a_stopped_run_goes_on_in_the_same_backup(server, tmp_path):
    write(server.redis, "zset")
    put_jobs(server.redis, IDS[:100])
    before, options = read(server.redis, "zset"), {"dangling": "job:{}:data"}
    options |= {"backup": tmp_path / "undo", "resume": True}
    first = keysweep.delete_members(server.url, "ids", pace=Pace(max_keys=40), **options)
    second = keysweep.delete_members(server.url, "ids", **options)
    assert (first.changed, second.changed, second.status) == (40, 63, "complete")
    keysweep.restore(server.url, tmp_path / "undo")
    assert read(server.redis, "zset") == before


def test_a_wrong_template_that_fits_a_few_does_not_empty_the_index(server):
    server.fill(session=100, user=8)
    server.call("SADD", "tags", *range(100))
    deleting = ("delete", "--index", "tags", "--index-template", "user:{}", "-y", "-u", server.url)
    assert "--index-template 'session:{}'" in cli(*deleting, code=2).stderr
    listing = cli("members", "tags", "--dangling", "user:{}", "--count", "-u", server.url)
    assert (listing.stdout, "--dangling 'session:{}'" in listing.stderr) == ("92\n", True)
    assert (
        "About 92% of the members that were checked have no"
        in cli(*deleting, "--missing-ok").stderr
    )


@pytest.mark.parametrize("template", ["rq:job:{}", "rq:task:{}:data"])
def test_a_template_is_found_for_a_few_keys_among_many(server, template):
    ids = [f"{n:08x}-aaaa-4bbb-8ccc-0123456789ab" for n in range(5)]
    server.put(*map(template.format, ids))
    server.call("SADD", "rq:failed:default", *ids)
    server.fill(other=60_000)
    deleting = ("delete", "--index", "rq:failed:default", "-y", "-u", server.url)
    assert template in one_line(*deleting, code=2)


def test_the_record_says_that_only_dangling_members_went(server):
    server.fill(job=5)
    server.call("SADD", "ids", *range(6))
    cli("members", "ids", "--dangling", "job:{}", "--delete", "-y", "-u", server.url)
    assert "members --delete those with no key job:{} among * in ids" in cli("runs").stdout
    assert "**Members:**" in cli("runs", "show").stdout
