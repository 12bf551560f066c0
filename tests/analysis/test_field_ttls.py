"""Hashes whose fields have TTLs, on Redis 7.4, Valkey 9 and later."""

import pytest
import redis

import keysweep
from bench.servers import until
from keysweep import Pace
from keysweep.client.probes import READING_RULES
from rig import cli

AUDITOR = "~* +scan +type +pttl +memory|usage +info"


def stock(place, node, client):
    """Of each size: a small hash is a listpack, and a large one a hash table."""
    if node.call("COMMAND", "INFO", "HEXPIRE") == [None]:
        pytest.skip("this server has no field TTLs")
    for n, size in enumerate((1, 40, 600)):
        fields = [f"field{each}" for each in range(size)]
        for prefix in ("session", "cache:mixed", "cache:plain"):
            client.hset(f"{prefix}:{n}", mapping=dict.fromkeys([*fields, "last"], "x"))
        client.execute_command("HEXPIRE", f"session:{n}", 30, "FIELDS", size, *fields)
        client.execute_command("HEXPIRE", f"session:{n}", 3000, "FIELDS", 1, "last")
        half = fields[: size // 2 + 1]
        client.execute_command("HEXPIRE", f"cache:mixed:{n}", 3000, "FIELDS", len(half), *half)
    place.fill(user=20)
    return place


@pytest.fixture
def hashes(server):
    return stock(server, server, server.redis)


def never_expiring(audit):
    return {leaf.shape: (leaf.no_ttl, leaf.field_ttls) for leaf in audit.tree.leaves()}


EXPECTED = {
    "session:<int>": (0, 3),
    "cache:mixed:<int>": (3, 3),
    "cache:plain:<int>": (3, 0),
    "user:<int>": (20, 0),
}


@pytest.mark.parametrize("full", [False, True])
def test_they_count_as_expiring_and_get_no_ttl_advice(hashes, full):
    audit = keysweep.audit(hashes.url, full=full)
    assert never_expiring(audit) == EXPECTED
    assert [(f.kind, f.shapes) for f in audit.findings] == [("no-ttl", ("cache:plain:<int>",))]


@pytest.mark.slow
def test_in_a_cluster(cluster):
    stock(cluster, cluster.nodes[0], redis.RedisCluster.from_url(cluster.url))
    assert never_expiring(keysweep.audit(cluster.url, full=True)) == EXPECTED


def test_no_idle_time_is_reset_on_a_primary_or_a_replica(hashes, stack):
    replica = hashes.replica(stack)
    until(lambda: all(n.redis.object("idletime", "session:1") >= 2 for n in (hashes, replica)))
    for node, pace in ((hashes, Pace()), (replica, Pace(scan_on="replica"))):
        assert never_expiring(keysweep.audit(hashes.url, full=True, pace=pace)) == EXPECTED
        assert node.redis.object("idletime", "session:1") >= 2


@pytest.mark.slow
def test_the_rules_that_it_needs(hashes):
    allowed = hashes.user(f"{AUDITOR} {READING_RULES}")
    assert never_expiring(keysweep.audit(allowed)) == EXPECTED
    for rule in READING_RULES.split():
        audit = keysweep.audit(hashes.user(f"{AUDITOR} {READING_RULES.replace(rule, '')}"))
        assert (audit.status, audit.findings) == ("complete", ())
        assert READING_RULES in "".join(audit.notes)


def test_a_suggested_policy_passes(hashes, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(keysweep.audit(hashes.url, suggest_policy=True).suggested_policy)
    assert keysweep.check(hashes.url, policy).passed
    assert "field TTLs in 100%" in cli("audit", "-u", hashes.url).stdout
