"""Each key gets its new name once, and no key is overwritten."""

import asyncio
import signal

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, RefusedError, Selection, aio
from keysweep.keys.slots import slot_of
from rig import Midway, cli, cli_json, spawn

TAKEN = "the other name is taken"


def names(place):
    return set(map(bytes.decode, place.keys()))


def rename(place, old, new, selection="*", **options):
    return keysweep.rename(place.url, selection, from_prefix=old, to_prefix=new, **options)


def test_values_and_ttls_stay_and_nothing_is_overwritten(server, tmp_path):
    app, backup = server.redis, tmp_path / "undo"
    app.set(b"a*:\xff\n", "binary", ex=9000)
    app.hset("a*:hash", "field", "value")
    app.mset({"a*:taken": "old", "b:taken": "new", "ab:1": "other", "a*:": "bare"})
    before = server.expiry_times()
    words = ("rename", "--from", "a*:", "--to", "b:", "-u", server.url)

    dry = cli(*words, "--dry-run", code=3)
    assert "with the prefix b: in place of a*:" in dry.stderr
    assert "The * in a*: is no wildcard" in dry.stderr
    assert f"1 key: {TAKEN}" in dry.stderr
    assert server.expiry_times() == before

    result = cli_json(*words, "--yes", "--backup", backup, code=3)
    assert (result["changed"], result["failed"]) == (3, {TAKEN: 1})
    assert app.mget("a*:taken", "b:taken", "b:", "ab:1") == [b"old", b"new", b"bare", b"other"]
    assert app.hgetall("b:hash") == {b"field": b"value"}
    assert server.expiry_times()[b"b:\xff\n"] == before[b"a*:\xff\n"]
    assert rename(server, "a*:", "b:").failed == {TAKEN: 1}

    assert "the old names of 3 keys" in cli("restore", backup, "--list").stderr
    with pytest.raises(RefusedError, match="never overwrites"):
        keysweep.restore(server.url, backup, replace=True)
    app.set("a*:hash", "written since")
    assert keysweep.restore(server.url, backup, dry_run=True).would_change == 2
    undone = keysweep.restore(server.url, backup)
    assert (undone.status, undone.changed, undone.failed) == ("incomplete", 2, {TAKEN: 1})
    app.delete("a*:hash")
    assert keysweep.restore(server.url, backup).changed == 1
    assert server.expiry_times() == before
    assert app.get("b:taken") == b"new"


def test_a_key_that_could_be_renamed_twice_refuses_the_run_and_the_way_out_works(server):
    server.put("a", "ns:a", "ns:b")
    with pytest.raises(RefusedError, match=r"'ns:\*'.* first, .* only them, from ns: to ns:ns:"):
        rename(server, "", "ns:", Selection(all=True))
    assert names(server) == {"a", "ns:a", "ns:b"}
    assert rename(server, "ns:", "ns:ns:")
    assert rename(server, "", "ns:", Selection(exclude="ns:*", all=True)).matched == 1
    prefixed = {"ns:a", "ns:ns:a", "ns:ns:b"}
    assert names(server) == prefixed

    for old, new in [("", "ns:"), ("ns:", "ns:ns:"), ("ns:", "")]:
        for options in ({}, {"resume": True}, {"dry_run": True}):
            with pytest.raises(RefusedError, match="renamed twice"):
                rename(server, old, new, Selection(all=True), **options)
    with pytest.raises(RefusedError, match="renamed twice"):
        rename(server, "ns:", "", Selection(keys_from=sorted(prefixed)))
    assert names(server) == prefixed

    assert rename(server, "ns:", "", Selection(exclude="ns:ns:*"))
    assert rename(server, "ns:ns:", "ns:")
    assert names(server) == {"a", "ns:a", "ns:b"}
    # Here no new name is selected, and no key that could refuse the run is.
    assert rename(server, "", "ns:", "ns:[a]").changed == 1
    assert rename(server, "ns:", "", Selection(type="hash"))
    assert names(server) == {"a", "ns:ns:a", "ns:b"}


def test_one_such_key_among_many_is_found(server):
    server.fill(ns=60_000)
    server.put("ns:ns:a")
    refusal = cli("rename", "--from", "ns:", "--to", "", "-yu", server.url, code=2).stderr
    assert "--exclude 'ns:ns:*'" in " ".join(refusal.split())
    assert len(server.keys("ns:*")) == 60_001


def test_an_unfinished_run_must_be_resumed(server):
    server.fill(a=100)
    words = ("rename", "--all", "--from", "", "--to", "ns:", "-yu", server.url)
    cli(*words, "--max-keys", 10, code=3)
    assert "add --resume" in " ".join(cli(*words, code=2).stderr.split())
    assert cli_json(*words, "--resume")["matched"] == 90
    assert names(server) == {f"ns:a:{n}" for n in range(100)}
    assert 'rename * from "" to ns:' in cli("runs").stdout


def test_such_a_key_that_is_written_later_stays(server):
    server.fill(ns=100)
    assert rename(server, "ns:", "", pace=Pace(max_keys=10), resume=True).changed == 10
    server.put("ns:ns:a")
    result = rename(server, "ns:", "", resume=True)
    assert (result.status, result.changed) == ("incomplete", 90)
    assert server.keys("ns:*") == {b"ns:ns:a"}


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("", "k:k:"), ("k:", "")])
def test_once_through_kill_resume_and_a_restart(server, stack, tmp_path, old, new):
    server.fill(k=3000)
    before, backup = names(server), tmp_path / "undo"
    words = ("rename", "--all", "--from", old, "--to", new, "--backup", backup, "-yu", server.url)
    process = spawn(stack, *words, "--rate", 200)
    until(lambda: names(server) != before)
    process.send_signal(signal.SIGKILL)
    process.wait()
    server.call("SAVE")

    def restart():
        server.kill()
        server.start()

    midway = Midway(300, restart)
    options = {"backup": backup, "resume": True, "pace": Pace(rate=3000), "hooks": midway.hooks}
    result = rename(server, old, new, Selection(all=True), **options)
    assert (midway.has_happened, result.status, result.skipped) == (True, "complete", {})
    assert names(server) == {new + name.removeprefix(old) for name in before}
    assert keysweep.restore(server.url, backup).changed == 3000
    assert names(server) == before


def test_filters_lists_plans_databases_and_aio(server, tmp_path):
    server.put("a:1", "a:2", "b:2")
    server.redis.expire("a:2", 9000)
    result = rename(server, "a:", "b:", Selection(no_ttl=True), backup=tmp_path / "undo")
    assert (result.status, result.matched, names(server)) == ("complete", 1, {"b:1", "a:2", "b:2"})
    assert rename(server, "b:", "c:", Selection(keys_from=["b:1", "a:2"])).changed == 1

    server.client(db=3).set("c:3", 1)
    plan, folder = tmp_path / "plan.toml", tmp_path / "folder"
    assert rename(server, "c:", "", plan=plan, all_dbs=True, backup=folder)
    assert keysweep.apply(server.url, plan).changed == 2
    assert (names(server), server.client(db=3).keys()) == ({"1", "a:2", "b:2"}, [b"3"])
    assert keysweep.restore(server.url, folder).changed == 2
    assert asyncio.run(aio.rename(server.url, from_prefix="c:", to_prefix="d:")).changed == 1
    assert names(server) == {"d:1", "a:2", "b:2"}


def test_the_policy_protects_both_names(server, tmp_path):
    server.put("a:1", "a:2", "a:3")
    policy, backup, previews = tmp_path / "policy.toml", tmp_path / "undo", []
    policy.write_text('version = 1\nprotected = ["a:1", "b:2"]\n')
    hooks = Hooks(on_preview=previews.append)
    result = rename(server, "a:", "b:", policy=policy, backup=backup, hooks=hooks)
    assert (result.status, names(server)) == ("complete", {"a:1", "a:2", "b:3"})
    assert (previews[0].changes, previews[0].spared) == (1, result.skipped)
    policy.write_text('version = 1\nprotected = ["b:*"]\n')
    assert keysweep.restore(server.url, backup, policy=policy).changed == 0


def test_a_rename_is_undone_only_where_it_was_done(server, start, tmp_path):
    server.put("a:1")
    rename(server, "a:", "b:", backup=tmp_path / "undo")
    other = start()
    for url, app in ((f"{server.url}/1", server.client(db=1)), (other.url, other.redis)):
        app.set("b:1", "never renamed")
        with pytest.raises(RefusedError, match="never touched"):
            keysweep.restore(url, tmp_path / "undo")
        assert app.keys() == [b"b:1"]


def test_no_key_gets_the_empty_name(server, tmp_path):
    server.put("v1", "v1a")
    keysweep.backup(server.url, output=tmp_path / "copy", touch_ok=True)
    copied = keysweep.restore(f"{server.url}/1", tmp_path / "copy", from_prefix="v1", to_prefix="")
    for result in (copied, rename(server, "v1", "")):
        assert (result.status, result.failed) == ("incomplete", {"the new name would be empty": 1})
    assert (names(server), server.client(db=1).keys()) == ({"v1", "a"}, [b"a"])


def test_arguments_that_cannot_be_meant(server):
    for words, why in [
        (["a:*"], "give --from and --to"),
        (["--from", "a:"], "give both"),
        (["--from", "a:", "--to", "a:"], "no name would change"),
        (["--from", "", "--to", "a:"], "--all"),
        (["", "--from", "a:", "--to", "b:"], "empty"),
        (["1*", "--from", "a:", "--to", "b:"], "whole of the old name"),
    ]:
        assert why in " ".join(cli("rename", *words, "-yu", server.url, code=2).stderr.split())


def test_in_a_cluster_no_key_may_change_its_slot(cluster, tmp_path):
    tagged = {f"a:{{{n % 20}}}:{n}" for n in range(400)}
    cluster.put(*tagged, "a:untagged")
    with pytest.raises(
        RefusedError, match=r"another slot.*backup.*restore.*only if both are complete"
    ):
        rename(cluster, "a:", "b:")
    with pytest.raises(RefusedError, match=r"another slot.*spare the copies.*'a:b:\*'"):
        rename(cluster, "a:", "a:b:")
    assert names(cluster) == {*tagged, "a:untagged"}

    slot, backup = slot_of(b"{1}"), tmp_path / "undo"
    source = cluster.owner(slot)
    target = next(node for node in cluster.nodes if node is not source)
    cluster.open_slot(slot, source, target, 0)  # Redis 6.2 then says ASK, as if the key had left
    settling = Midway(0, lambda: cluster.move_slot(slot, source, target))
    selection = Selection("a:{1}:*", no_ttl=True)
    assert not rename(cluster, "a:{1}", "b:{1}", selection, pace=Pace(max_time=0.5))
    assert rename(cluster, "a:{1}", "b:{1}", selection, hooks=settling.hooks).changed == 20

    assert rename(cluster, "a:", "b:", "a:{*", backup=backup).changed == 380
    assert names(cluster) == {"a:untagged"} | {"b" + name[1:] for name in tagged}
    assert keysweep.restore(cluster.url, backup).changed == 380
