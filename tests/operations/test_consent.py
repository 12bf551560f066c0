"""A change does no more than what was agreed to, and nothing that cannot serve its goal."""

import socket

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, RefusedError, Selection
from rig import cli


def meanwhile(event):
    def confirm(preview):
        event()
        return True

    return Hooks(confirm=confirm)


@pytest.fixture
def plan(tmp_path):
    return tmp_path / "plan.toml"


@pytest.mark.parametrize("all_dbs", [False, True])
@pytest.mark.parametrize("change", [keysweep.delete, keysweep.persist])
def test_a_yes_is_for_the_server_that_was_previewed(server, change, all_dbs):
    def replace_server():
        server.kill(), server.start()
        server.client().set("old:2", "x", ex=900)

    server.redis.set("old:1", "x", ex=900)
    with pytest.raises(RefusedError, match="since the preview"):
        change(server.url, "old:*", all_dbs=all_dbs, hooks=meanwhile(replace_server))
    assert server.client().ttl("old:2") > 0


@pytest.mark.parametrize("filters", [{}, {"type": "string"}])
def test_keys_of_a_shape_that_appears_after_the_count_stay(server, plan, filters):
    server.fill(**{"old:page": 1000})
    server.put("old:page:home")
    keysweep.delete(server.url, Selection("old:*", **filters), plan=plan)
    hooks = meanwhile(lambda: server.fill(**{"old:ledger": 200}) or server.put("old:page:7777"))
    result = keysweep.apply(server.url, plan, hooks=hooks)
    assert (result.status, result.changed, len(server.keys())) == ("incomplete", 1002, 200)
    assert "200 (their shape is not in the plan" in result.reason


def test_max_unlisted_also_holds_during_the_run(server, plan):
    server.fill(**{"old:page": 100})
    keysweep.delete(server.url, "old:*", plan=plan)
    plan.write_text(plan.read_text().replace("max_unlisted = 0", "max_unlisted = 5"))
    server.put("old:ledger:98", "old:ledger:99")
    keysweep.apply(server.url, plan, hooks=meanwhile(lambda: server.fill(**{"old:ledger": 10})))
    assert len(server.keys()) == 7


def test_other_shapes_that_would_not_change_do_not_count(server, plan):
    server.fill(**{"old:page": 20})
    server.redis.sadd("old:set:1", "a")
    server.redis.set("old:timed:1", "x", ex=900)
    keysweep.expire(server.url, Selection("old:*", type="string"), ttl=900, plan=plan)
    result = keysweep.apply(server.url, plan)
    assert (result.status, result.changed) == ("complete", 20)


def test_a_planned_index_still_loses_its_dangling_members(server, plan):
    server.put("job:1", "job:2")
    server.redis.sadd("jobs", "job:1", "job:2", "job:3", "task:4")
    keysweep.delete(server.url, Selection(index="jobs"), plan=plan)
    assert (keysweep.apply(server.url, plan).status, server.keys()) == ("complete", set())


def test_a_masked_shape_admits_no_more_keys_than_it_lists(server, plan):
    server.fill(**{"old:page": 100})
    server.put("old:page:home")
    keysweep.delete(server.url, "old:*", plan=plan)
    server.put("old:ledger:payroll")
    assert "old:<word>:<word>" in cli("apply", plan, "-y", "-u", server.url, code=2).stderr
    assert len(server.keys()) == 102


def test_a_backup_is_no_undo_for_expiring_idle_keys(server, tmp_path):
    options = ("expire", "k:*", "--idle-over", "1s", "--ttl", "1s", "-y", "-u", server.url)
    assert "--trust-idle-time" in cli(*options, "--backup", tmp_path / "undo", code=2).stderr
    assert "Add --backup" not in cli(*options, code=2).stderr


def test_a_goal_below_an_empty_server_is_refused(server):
    server.fill(cache=50)
    with pytest.raises(RefusedError, match="used_memory_startup"):
        keysweep.delete(server.url, "cache:*", until_memory="500kB")
    assert len(server.keys()) == 50


def test_a_goal_that_client_buffers_put_out_of_reach_is_refused(server):
    server.redis.set("cache:1", "x" * 2000)
    with socket.create_connection(("127.0.0.1", server.port)) as slow:
        slow.sendall(b"GET cache:1\r\n" * 15_000)
        until(lambda: int(server.info("memory")["mem_clients_normal"]) > 15e6)
        with pytest.raises(RefusedError, match="client buffers"):
            keysweep.delete(server.url, "cache:*", until_memory="10MB")
    assert len(server.keys()) == 1


def test_a_plan_says_when_it_runs_on_a_former_replica(server, stack, plan):
    server.fill(old=10)
    replica, previews = server.replica(stack), []
    keysweep.delete(server.url, "old:*", plan=plan)
    assert "another process" not in "".join(keysweep.apply(server.url, plan, dry_run=True).notes)
    replica.call("REPLICAOF", "NO", "ONE")
    result = keysweep.apply(replica.url, plan, hooks=Hooks(on_preview=previews.append))
    assert all("another process" in "".join(each.notes) for each in (previews[0], result))
