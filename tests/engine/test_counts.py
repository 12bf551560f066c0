"""Reports are true: every row and key counts once, and a failure still gives its counts."""

import pytest

import keysweep
from keysweep import Hooks, Pace, Selection
from keysweep.keys.slots import slot_of
from quirks import Quirk
from rig import Midway, cli_json

COUNT = 3000
NAMES = [f"k:{n}" for n in range(COUNT)]


@pytest.mark.parametrize("mode", ["--dry-run", "--yes"])
def test_every_row_of_a_list_is_accounted_for(server, mode):
    server.put("k:1", "k:keep")
    server.redis.set("k:with a ttl", "x", ex=100)
    rows = "k:1\nk:1\nk:keep\nk:with a ttl\nk:gone\n"
    selection = ["--keys-from", "-", "--exclude", "*keep", "--no-ttl"]
    result = cli_json("delete", *selection, mode, "-u", server.url, input=rows)
    result["skipped"].pop("dry run", None)
    assert (result["matched"], result["gone"]) == (5, 1)
    assert result["skipped"] == {
        "repeated in the list": 1,
        "not selected by the patterns": 1,
        "ruled out by a filter": 1,
    }


def drop_connections(server):
    server.call("CLIENT", "KILL", "TYPE", "normal")


def restart(server):
    server.kill()
    server.start()


@pytest.mark.parametrize("fault", [drop_connections, restart])
@pytest.mark.parametrize("operation", ["list", "dry list", "expire", "always", "restore"])
def test_a_key_that_is_met_again_counts_once(server, tmp_path, operation, fault):
    server.fill(k=COUNT)
    listed = Selection(keys_from=[*NAMES, *(f"gone:{n}" for n in range(COUNT))])
    if operation == "restore":
        keysweep.delete(server.url, "k:*", backup=tmp_path / "undo")
    server.call("SAVE")
    midway = Midway(COUNT // 3, lambda: fault(server))
    options = {"pace": Pace(rate=4000), "hooks": midway.hooks}
    result = {
        "list": lambda: keysweep.delete(server.url, listed, **options),
        "dry list": lambda: keysweep.delete(server.url, listed, dry_run=True, **options),
        "expire": lambda: keysweep.expire(server.url, "k:*", ttl=5000, **options),
        "always": lambda: keysweep.expire(server.url, "k:*", ttl=5000, when="always", **options),
        "restore": lambda: keysweep.restore(server.url, tmp_path / "undo", **options),
    }[operation]()
    assert (midway.has_happened, result.status) == (True, "complete")
    assert result.matched == COUNT * (2 if "list" in operation else 1)


def test_a_key_whose_slot_moves_counts_once(cluster):
    cluster.fill(**{"k:{t}": COUNT})
    source = cluster.owner_of("t")
    slot = source.call("CLUSTER", "KEYSLOT", "t")
    target = next(node for node in cluster.nodes if node is not source)
    midway = Midway(COUNT // 2, lambda: cluster.move_slot(slot, source, target))
    result = keysweep.expire(cluster.url, "k:*", ttl=5000, pace=Pace(rate=4000), hooks=midway.hooks)
    assert (result.status, result.matched) == ("complete", COUNT)


def test_a_reply_that_nobody_foresaw_gives_a_result_with_the_counts_so_far(server, stack):
    server.fill(k=COUNT)

    def nonsense(command, forward):
        is_late = command[0] == b"UNLINK" and server.call("DBSIZE") < COUNT - 100
        return b"hunter2" if is_late else forward(command)

    result = keysweep.delete(stack.enter_context(Quirk(server, nonsense)).url, "k:*")
    assert (result.status, result.changed) == ("failed", COUNT - server.redis.dbsize())
    assert "TypeError" in result.reason


def test_used_memory_and_rss_are_reported_apart(server):
    server.fill(k=50_000, other=200_000)
    result = keysweep.delete(server.url, "k:*")
    assert 0 <= result.rss_freed_bytes < result.freed_bytes


async def decline_later(preview):
    return False


@pytest.mark.parametrize("confirm", [decline_later, lambda preview: "no", lambda preview: 1])
def test_only_true_is_consent(server, confirm):
    server.put("k:1")
    with pytest.raises(keysweep.RefusedError, match="nothing was changed"):
        keysweep.delete(server.url, "k:*", hooks=Hooks(confirm=confirm))
    assert server.keys() == {b"k:1"}


@pytest.mark.parametrize("source", [0, 1])
def test_listed_keys_of_a_half_moved_slot_count_as_deleted(start_cluster, source):
    """The node that imports the slot lacks most of them, and must not call them already gone."""
    cluster = start_cluster(shards=2)
    old, new = cluster.nodes[source], cluster.nodes[1 - source]
    tag = next(tag for tag in "abcdef" if cluster.owner_of(tag) is old)
    keys = [f"{{{tag}}}:{n}" for n in range(200)]
    old.put(*keys)
    cluster.open_slot(slot_of(tag.encode()), old, new, 20)
    result = keysweep.delete(cluster.url, Selection(keys_from=keys))
    assert (result.status, result.changed, result.gone) == ("complete", 200, 0)
    assert cluster.keys() == set()
