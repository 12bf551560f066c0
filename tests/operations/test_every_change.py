"""Limits, dry runs, interruption and resuming hold for every command, on both topologies."""

import threading
from functools import partial

import pytest
import redis

import keysweep
from keysweep import Hooks, Pace, Selection
from rig import Midway

COUNT = 3000
NAMES = [f"k:{n}" for n in range(COUNT)]


class Place:
    """For each command: the call, and how many keys it has yet to change."""

    def __init__(self, servers, folder):
        self.servers, self.url, self.backup = servers, servers.url, folder / "undo"
        self.nodes = getattr(servers, "nodes", [servers])
        self.client = (redis.RedisCluster if len(self.nodes) > 1 else redis.Redis).from_url(
            self.url
        )
        servers.fill(k=COUNT, other=COUNT)

    def existing(self):
        return len(self.servers.keys("k:*"))

    def with_ttl(self):
        return sum(node.redis.info().get("db0", {}).get("expires", 0) for node in self.nodes)

    def delete(self):
        return partial(keysweep.delete, self.url, "k:*"), self.existing

    def delete_with_filter(self):
        return partial(keysweep.delete, self.url, Selection("k:*", no_ttl=True)), self.existing

    def delete_with_backup(self):
        return partial(keysweep.delete, self.url, "k:*", backup=self.backup), self.existing

    def delete_from_list(self):
        return partial(keysweep.delete, self.url, Selection(keys_from=NAMES)), self.existing

    def delete_from_index(self):
        self.client.sadd("index", *NAMES)
        return partial(keysweep.delete, self.url, Selection(index="index")), self.existing

    def expire(self):
        return partial(keysweep.expire, self.url, "k:*", ttl=3600), lambda: COUNT - self.with_ttl()

    def persist_with_backup(self):
        keysweep.expire(self.url, "k:*", ttl=3600)
        return partial(keysweep.persist, self.url, "k:*", backup=self.backup), self.with_ttl

    def rename_with_backup(self):
        tagged = [name.replace(":", ":{") + "}" for name in NAMES]
        if len(self.nodes) > 1:  # a key must keep its slot
            keysweep.delete(self.url, "k:*")
            self.servers.put(*tagged)
        options = {"from_prefix": "k:", "to_prefix": "", "backup": self.backup}
        return partial(keysweep.rename, self.url, **options), self.existing

    def enforce_with_backup(self):
        policy = self.backup.with_name("rules.toml")
        rules = 'match = "k:*"\nmax_ttl = "1h"', 'match = "k:*[05]"\ndelete = true'
        policy.write_text("\n[[rule]]\n".join(["version = 1", *rules]))
        run = partial(keysweep.enforce, self.url, policy, backup=self.backup)
        return run, lambda: self.existing() - self.with_ttl()

    def restore(self):
        keysweep.delete(self.url, "k:*", backup=self.backup)
        return partial(keysweep.restore, self.url, self.backup), lambda: COUNT - self.existing()

    def members(self):
        self.client.sadd("big", *NAMES)
        return partial(keysweep.delete_members, self.url, "big", "k:*"), lambda: self.client.scard(
            "big"
        )

    def members_of_many_with_backup(self):
        sets = {f"set:{n}": NAMES[n::30] for n in range(30)}
        for key, names in sets.items():
            self.client.sadd(key, *names, *(f"other:{n}" for n in range(20)))
        keysweep.delete(self.url, "k:*")
        options = {"keys": "set:*", "dangling": "{}", "backup": self.backup}
        run = partial(keysweep.delete_members, self.url, None, Selection(all=True), **options)
        return run, lambda: sum(self.client.scard(key) - 20 for key in sets)

    def trim(self):
        self.client.rpush("big:list", *NAMES[:1001])
        self.client.zadd("big:zset", dict.fromkeys(NAMES[:1001], 1))
        for _ in range(1001):
            self.client.xadd("big:stream", {"f": "v"})
        lengths = {"list": self.client.llen, "zset": self.client.zcard, "stream": self.client.xlen}
        run = partial(keysweep.trim, self.url, "big:*", max_length=1, keep="head")
        return run, lambda: sum(length(f"big:{type}") - 1 for type, length in lengths.items())


COMMANDS = [name for name in vars(Place) if name[0] != "_" and name not in ("existing", "with_ttl")]


@pytest.mark.parametrize("topology", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", COMMANDS)
def test_one_run_in_many_pieces(program, request, tmp_path, state_dir, command, topology):
    place = Place(request.getfixturevalue(topology), tmp_path)
    run, left = getattr(place, command)()

    previews = []
    dry = run(dry_run=True, hooks=Hooks(on_preview=previews.append))
    assert (dry.would_change, dry.changed, left()) == (COUNT, 0, COUNT)
    assert previews[0].changes == pytest.approx(COUNT, rel=0.2)

    limited = run(pace=Pace(max_keys=700))
    assert (limited.status, limited.changed, left()) == ("incomplete", 700, COUNT - 700)

    timed = run(pace=Pace(rate=500, max_time=0.8), resume=True)
    assert "`max_time`" in timed.reason
    assert timed.changed == COUNT - 700 - left() <= 400

    cancel = threading.Event()
    hooks = Hooks(cancel=cancel, on_progress=lambda progress: progress.changed and cancel.set())
    cancelled = run(pace=Pace(rate=1000), resume=True, hooks=hooks)
    assert (cancelled.cancelled, cancelled.resumable) == (True, True)

    def drop_connections():
        for node in place.nodes:
            for client in node.redis.client_list():
                if client["name"] == "keysweep":
                    node.call("CLIENT", "KILL", "ID", client["id"])

    midway = Midway(1, drop_connections)
    last = run(pace=Pace(rate=5000), resume=True, hooks=midway.hooks)
    assert (midway.has_happened, last.status, last.resumed, left()) == (True, "complete", True, 0)
    assert len(place.servers.keys("other:*")) == COUNT
    assert not list(state_dir.glob("*.*"))


@pytest.mark.parametrize(
    "command", [name for name in COMMANDS if not name.startswith(("members", "trim", "enforce"))]
)
def test_no_protected_key_is_touched(server, tmp_path, command):
    run, left = getattr(Place(server, tmp_path), command)()
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nprotected = ["k:1", "k:2*", "other:<int>"]')
    protected, previews = 1 + 1111, []
    dry = run(policy=policy, dry_run=True, hooks=Hooks(on_preview=previews.append))
    assert dry.would_change == COUNT - protected
    assert previews[0].spared["protected by the policy"] == pytest.approx(protected, rel=0.2)
    result = run(policy=policy)
    assert (result.status, result.changed, left()) == ("complete", COUNT - protected, protected)
    assert result.skipped == {"protected by the policy": protected}
