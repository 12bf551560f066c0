"""Each promise has a test on one server and on a cluster. Those with no other home are here."""

import shlex
import stat
import subprocess
import sys
from contextlib import suppress

import pytest
import redis

import keysweep
from keysweep import Hooks, Pace
from rig import KEYSWEEP, Midway, cli

PROMISES = {
    1: "Only selected keys change, and only while they are still selected",
    2: "Exit 0 means complete, through any restart, failover or resharding",
    3: "Other clients do not notice, and none of their keys is evicted",
    4: "It can be stopped anywhere, and continued",
    5: "With a backup, nothing goes before its last value is on disk",
    6: "Looking changes nothing",
    7: "No password or id leaks",
    8: "Memory stays flat as the keyspace grows",
    9: "Advice is safe to paste",
}


def test_every_promise_is_tested_on_one_server_and_on_a_cluster(request, promises_tested):
    if request.config.option.file_or_dir or request.config.option.lf:
        pytest.skip("only some of the tests were collected")
    assert promises_tested == {(n, place) for n in PROMISES for place in ("server", "cluster")}


@pytest.fixture(params=["server", "cluster"])
def place(program, request):
    place = request.getfixturevalue(request.param)
    if request.param == "server":
        place.nodes = [place]
    return place


def client_of(cluster, stack):
    return stack.enter_context(redis.RedisCluster.from_url(cluster.url))


def writes(cluster):
    return [node.info("persistence")["rdb_changes_since_last_save"] for node in cluster.nodes]


@pytest.mark.promise(3)
def test_ttls_that_would_fill_one_shard_evict_nothing(cluster):
    cluster.fill(p=90_000)
    full = cluster.nodes[1]
    for other in cluster.nodes[::2]:  # their TTLs would only take time
        other.call("FLUSHALL")
    cluster.fill(p=3000)
    keys = sum(node.redis.dbsize() for node in cluster.nodes)
    full.redis.config_set("maxmemory-policy", "allkeys-lru")
    full.redis.config_set("maxmemory", full.info("memory").number("used_memory") + 700_000)
    done = cli("expire", "p:*", "--ttl", "8h", "-u", cluster.url, "--yes", code=3)
    assert "maxmemory" in done.stderr
    assert full.info("stats").number("evicted_keys") == 0
    assert sum(node.redis.dbsize() for node in cluster.nodes) == keys


@pytest.mark.promise(5)
def test_values_that_are_rewritten_in_mid_run_come_back_to_a_cluster(cluster, stack, tmp_path):
    app, keys = client_of(cluster, stack), [f"k:{n}" for n in range(600)]
    cluster.put(*keys)
    values = dict.fromkeys(keys, app.get(keys[0]))

    def rewrite():
        values.update({key: b"new" for key in keys if app.set(key, "new", xx=True)})

    midway = Midway(1, rewrite)
    undo = tmp_path / "undo"
    assert keysweep.delete(cluster.url, "k:*", backup=undo, pace=Pace(rate=300), hooks=midway.hooks)
    assert (midway.has_happened, cluster.keys()) == (True, set())
    assert keysweep.restore(cluster.url, undo)
    assert {key: app.get(key) for key in keys} == values


@pytest.mark.promise(6)
def test_looking_at_a_cluster_writes_nothing_and_resets_no_idle_time(cluster):
    cluster.fill(user=300)
    dump = cluster.owner_of("user:0").redis.dump("user:0")
    owners = {key: cluster.owner_of(key) for key in (f"k:{n}" for n in range(30))}
    for key, owner in owners.items():
        owner.redis.restore(key, 0, dump, idletime=5000)

    before = writes(cluster)
    for command in ("scan", "audit", "delete --dry-run", "expire --ttl 1h --dry-run"):
        cli(*command.split(), "k:*", "--larger-than", "1", "-u", cluster.url)
    with suppress(keysweep.RefusedError):
        keysweep.delete(cluster.url, "k:*", hooks=Hooks(confirm=lambda preview: False))
    assert writes(cluster) == before
    assert all(owner.redis.object("idletime", key) >= 5000 for key, owner in owners.items())


@pytest.mark.promise(7)
def test_no_password_or_id_is_shown_and_files_are_private(place, state_dir, tmp_path):
    password, token = "correct-horse", "9f86d081884c7d659a2feaa0c55ad015"
    place.put(*(f"session:{token}{n:02x}" for n in range(30)))
    for node in place.nodes:
        node.call("ACL", "SETUSER", "ops", "on", f">{password}", "~*", "+@all")
    url, undo = f"redis://ops:{password}@{place.nodes[0].address}", tmp_path / "undo"
    runs = [
        cli("audit", "-u", url),
        cli("scan", "-u", url.replace(password, f"{password}-wrong"), code=1),
        cli("delete", "session:*", "-y", "--backup", undo, "--max-keys", 5, "-u", url, code=3),
        cli("runs", "--json"),
    ]
    shown = "".join(done.stdout + done.stderr for done in runs)
    assert ("session:" in shown, password in shown, token in shown) == (True, False, False)
    for file in (undo, *state_dir.rglob("*.json")):
        assert password.encode() not in file.read_bytes()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600


# In a small process of its own, since a child inherits the peak of the one that starts it.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.promise(8)
def test_memory_does_not_grow_with_the_keys_of_a_cluster(cluster):
    """Both runs fill every buffer and sample. The second deletes 140 MB more of names."""
    delete = [*KEYSWEEP, "delete", "k:*", "--yes", "-u", cluster.url]
    peaks_mb = []
    for count in (30_000, 100_000):
        cluster.put(*(f"k:{n}:{'x' * 2000}" for n in range(count)))
        peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, *delete]))
        peaks_mb.append(peak / (1e6 if sys.platform == "darwin" else 1e3))
        assert cluster.keys() == set()
    assert peaks_mb[1] < peaks_mb[0] + 70


@pytest.mark.promise(9)
def test_advice_that_rests_on_names_changes_nothing_in_a_cluster(cluster, stack):
    app = client_of(cluster, stack)
    app.rpush("bull:mail:wait", 1)
    for n in range(30):
        app.hset(f"bull:mail:session-{n}", "data", 1)
        app.set(f"cache:v1:{n}", 1, ex=600)
        app.set(f"cache:v2:{n}", 1, ex=600)
    before = writes(cluster)
    commands = [each.command for each in keysweep.audit(cluster.url).findings if each.command]
    listed = "".join(cli(*shlex.split(each)[1:], "-u", cluster.url).stdout for each in commands)
    assert {f"cache:v1:{n}" for n in range(30)} <= set(listed.split())
    assert writes(cluster) == before
