"""A plan runs exactly as it was written, on the service that it was written for, or not at all."""

import os
import re
from datetime import UTC, datetime, timedelta

import pytest

import keysweep
from bench.servers import until
from keysweep import Pace, RefusedError, Selection
from keysweep.operations.apply import load_plan
from rig import cli, cli_json, one_line
from scene import start_sentinels


@pytest.fixture
def plan(tmp_path):
    return tmp_path / "plan.toml"


@pytest.fixture
def planned(server, plan):
    server.fill(session=100, user=50)
    keysweep.delete(server.url, Selection("session:*", exclude="session:7"), plan=plan)
    return plan


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_plan_changes_nothing_and_holds_no_secret(server, plan):
    token = "9f86d081884c7d659a2feaa0c55ad015"
    server.put(f"session:{token}", "session:alice", "user:1")
    url = server.user("~* +@all").replace(":pw@", ":hunter2@")
    server.call("ACL", "SETUSER", "narrow", ">hunter2")
    cli("delete", "session:*", "--plan", plan, "--note", f"OPS-1 {url}", "-u", url)
    text = plan.read_text()
    assert (len(server.keys()), "alice" in text) == (3, False)
    assert ("hunter2" in text, token in text, "session:<hex>" in text) == (False, False, True)
    result = cli_json("apply", plan, "--yes", "--note", "second", "-u", url)
    assert (result["plan"], result["note"][:5], result["note"][-6:]) == (
        str(plan),
        "OPS-1",
        "second",
    )
    assert server.keys() == {b"user:1"}


def test_every_argument_comes_back_from_the_file(server, plan, tmp_path):
    (listed := tmp_path / "keys.txt").write_text("a:1\n")
    server.put("a:1")
    selection = Selection(
        b"a\xff*",
        '"quoted"*',
        "a:*",
        prefix=["x\n", " y"],
        exclude="a:\\*",
        regex=re.compile("A", re.IGNORECASE),
        type="string",
        ttl_over=timedelta(hours=36),
        larger_than=5,
        keys_from=listed,
    )
    pace = Pace(max_latency=0.0005, max_load=12.5, rate=10, max_keys=7, max_time=90)
    at = datetime(2090, 1, 2, 3, 4, 5, tzinfo=UTC)
    arguments = {"at": at, "when": "xx gt", "spread": 1.5, "backup": tmp_path / "undo"}
    keysweep.expire(server.url, selection, **arguments, pace=pace, plan=plan, max_matches=3)
    read = load_plan(plan)
    assert read.spec.selection.arguments.by_name() == selection.arguments.by_name()
    assert (read.spec.arguments.by_name(), read.spec.pace, read.max_matches) == (arguments, pace, 3)


def test_each_operation_can_be_planned(server, plan, tmp_path):
    server.fill(k=10)
    server.call("SADD", "set", "a1", "a2", "b1")
    url, backup = f"{server.url}/0", tmp_path / "undo"
    steps = [
        (("expire", "k:*", "--ttl", "1h"), 10),
        (("persist", "k:1*"), 1),
        (("members", "set", "a*", "--delete"), 2),
        (("delete", "k:*", "--backup", backup), 10),
        (("restore", backup, "k:2"), 1),
        (("flush",), 2),
    ]
    for arguments, changed in steps:
        before = (server.expiry_times(), server.redis.scard("set"))
        assert cli_json(*arguments, "--plan", plan, "-u", url)["would_change"] == changed
        assert (server.expiry_times(), server.redis.scard("set")) == before
        assert cli_json("apply", plan, "--yes", "-u", url)["changed"] == changed


def test_another_server_or_database_is_refused(server, start, planned):
    other = start()
    other.fill(session=5)
    with pytest.raises(RefusedError, match=f"the plan is for {server.address}"):
        keysweep.apply(other.url, planned)
    with pytest.raises(RefusedError, match="the plan is for db 0, and not for db 3"):
        keysweep.apply(f"{server.url}/3", planned)
    assert len(other.keys()) == 5
    assert keysweep.apply(f"redis://localhost:{server.port}", planned).changed == 99


def test_a_promoted_replica_is_the_same_service_and_a_later_copy_is_not(server, stack, plan):
    server.fill(session=10)
    replica = server.replica(stack)
    keysweep.delete(server.url, "session:*", plan=plan)
    copy = server.replica(stack)
    for each in (replica, copy):
        each.call("REPLICAOF", "NO", "ONE")
    with pytest.raises(RefusedError, match="is not known to be that one"):
        keysweep.apply(copy.url, plan)
    assert keysweep.apply(replica.url, plan).changed == 10


def test_a_new_server_at_the_same_address_is_refused(server, planned):
    server.kill()
    server.start()
    server.put("session:1")
    with pytest.raises(RefusedError, match="has restarted since the plan was made"):
        keysweep.apply(server.url, planned)
    assert server.keys() == {b"session:1"}


@pytest.mark.slow
def test_sentinel_vouches_for_a_restarted_primary(server, stack, plan, monkeypatch):
    server.replica(stack)
    sentinels, _ = start_sentinels(stack, server, "secret")
    monkeypatch.setenv("KEYSWEEP_SENTINEL_AUTH", "secret")
    target = ("-u", f"redis://127.0.0.1:{sentinels[0].port}", "--sentinel", "main")
    server.fill(session=5)
    cli("delete", "session:*", "--plan", plan, *target)
    server.kill()
    server.start()
    server.put("session:1")
    assert cli_json("apply", plan, "--yes", *target)["changed"] == 1


@pytest.mark.slow
def test_a_cluster_is_known_by_any_node_after_a_failover(start_cluster, plan):
    cluster, other = start_cluster(replicas=True), start_cluster(shards=1)
    cluster.fill(session=300)
    keysweep.delete(cluster.url, "session:*", plan=plan)
    cluster.promote(cluster.replicas[0])
    until(lambda: len(cluster.live_primaries()) == 3)
    with pytest.raises(RefusedError, match="is not known to be that one"):
        keysweep.apply(other.url, plan)
    assert keysweep.apply(cluster.replicas[1].url, plan).changed == 300


def test_matches_that_have_grown_past_the_ceiling_change_nothing(server, planned):
    server.put(*(f"session:90{n}" for n in range(35)))
    with pytest.raises(RefusedError, match=r"more than 133 keys match.*It had counted 99"):
        keysweep.apply(server.url, planned)
    server.call("DEL", "session:900")
    assert keysweep.apply(server.url, planned).changed == 133


def test_a_changed_policy_is_refused_but_not_its_line_endings(server, plan, tmp_path, monkeypatch):
    server.fill(k=10)
    policy, text = tmp_path / "policy.toml", 'version = 1\nprotected = ["k:1"]\n'
    policy.write_text(text)
    monkeypatch.setenv("KEYSWEEP_POLICY", str(policy))
    keysweep.delete(server.url, "k:*", plan=plan)
    policy.write_text(text.replace("k:1", "k:2"))
    with pytest.raises(RefusedError, match="the policy has changed"):
        keysweep.apply(server.url, plan)
    policy.write_text("\ufeff" + text, newline="\r\n")
    with monkeypatch.context() as without:
        without.delenv("KEYSWEEP_POLICY")
        with pytest.raises(RefusedError, match="made under a policy"):
            keysweep.apply(server.url, plan)
    assert keysweep.apply(server.url, plan).changed == 9


def test_a_list_moves_with_its_plan_and_must_not_change(server, tmp_path, monkeypatch):
    server.fill(k=10)
    (tmp_path / "a" / "plans").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a")
    (tmp_path / "a" / "keys.txt").write_text("k:1\nk:2\n")
    keysweep.delete(server.url, Selection(keys_from="keys.txt"), plan="plans/plan.toml")
    monkeypatch.chdir(tmp_path)
    os.rename("a", "b")
    (tmp_path / "b" / "keys.txt").write_text("k:1\nk:3\n")
    with pytest.raises(RefusedError, match="the list does not give the same keys"):
        keysweep.apply(server.url, "b/plans/plan.toml")
    (tmp_path / "b" / "keys.txt").write_bytes(b"k:1\r\nk:2\r\n")
    assert keysweep.apply(server.url, "b/plans/plan.toml").changed == 2


@pytest.mark.parametrize(
    "selection", [Selection(keys_from=["k:1"]), Selection("k:*", where=bool)], ids=["keys", "where"]
)
def test_what_a_file_cannot_hold_is_refused(server, plan, selection):
    with pytest.raises(RefusedError, match="plan"):
        keysweep.delete(server.url, selection, plan=plan)
    assert not plan.exists()


def test_only_a_plan_is_replaced(server, planned, tmp_path):
    assert keysweep.delete(server.url, "user:*", plan=planned).would_change == 50
    (other := tmp_path / "pyproject.toml").write_text("mine")
    assert "not a plan" in one_line("delete", "k:*", "--plan", other, "-u", server.url, code=2)
    assert other.read_text() == "mine"


def test_the_pace_can_only_fall(server, planned):
    edit(planned, "max_load = 75", "max_load = 100\nrate = 5000")
    assert "--rate is above" in one_line(
        "apply", planned, "-y", "--rate", "6000", "-u", server.url, code=2
    )
    cli("apply", planned, "-y", "--max-load", "75", "--max-keys", "9", "-u", server.url, code=3)
    pace = cli_json("runs", "show")["pace"]
    assert (pace["max_load"], pace["rate"], len(server.keys("session:*"))) == (75, 5000, 91)


def test_each_bad_edit_names_its_line(server, planned):
    good = planned.read_text()
    for old, new, line_of, why in [
        ("exclude =", "exlude =", "exlude", "did you mean exclude"),
        ('["session:*"]', '"session:*"', "patterns", "write it like this"),
        ('["session:*"]', '["session:*]', "patterns", "not valid TOML"),
        ('["session:*"]', "[5]", "patterns", "in quotes"),
        ('["session:7"]', '[""]', "exclude", "is empty"),
        ("exclude =", 'regex = "("\nexclude =', "regex", "bad"),
        ("max_load = 75", "max_load = 750", "max_load", "percentage"),
        ('"1ms"', '"1"', "max_latency", "add a unit"),
        ('"delete"', '"remove"', "operation", "unknown value"),
        ("max_matches = 133", "max_matches = -1", "max_matches", "negative"),
        ("max_matches = 133\n", "", "[limits]", "is missing"),
        ("[pace]", "[options]\nttl = '1h'\n[pace]", "ttl", "no such setting"),
        ("[selection]", "[selections]", "[selections]", "did you mean selection"),
        ('server = "127.0.0.1', 'server = "127.0.0.2', "server", "has been edited"),
        ("max_matches = 133", "max_matches = 133\nmax_keys = 5", "max_keys", "under [pace]"),
        ('["session:*"]', '["*"]', "patterns", "all = true"),
        ('"delete"', '"expire"', "operation", "`ttl` or `at`"),
        ('"delete"', '"flush"', "operation", "no selection"),
        ("db = 0", 'db = "0"', "db =", "write it like this"),
    ]:
        planned.write_text(good)
        edit(planned, old, new)
        lines = planned.read_text().splitlines()
        number = next(at for at, line in enumerate(lines, 1) if line.startswith(line_of))
        with pytest.raises(RefusedError, match=rf"line {number}\b") as refusal:
            keysweep.apply(server.url, planned)
        assert why in str(refusal.value)
    planned.write_text(good.replace("version = 1", "version = 2"))
    assert "needs a newer keysweep" in one_line("apply", planned, "-y", "-u", server.url, code=2)
    planned.write_text(good.replace('patterns = ["session:*"]', ""))
    assert "selects every key" in one_line("apply", planned, "-y", "-u", server.url, code=2)
    planned.write_text("\ufeff" + good, newline="\r\n")
    assert keysweep.apply(server.url, planned).changed == 99


def test_contents_templates_and_dangling_members_can_be_planned(server, plan, tmp_path):
    if server.version < (7, 2):
        pytest.skip("looking into a key would reset its idle time")
    for id in range(1, 5):
        server.redis.hset(f"job:{id}", "failed" if id % 2 else "done", 1)
    server.call("SADD", "jobs", 1, 2, 3, 4, 5)
    (listed := tmp_path / "ids.txt").write_text("5\n")
    backup = tmp_path / "undo"
    for arguments, changed in [
        (("members", "jobs", "--dangling", "job:{}", "--delete", "--backup", backup), 1),
        (("delete", "--index", "jobs", "--index-template", "job:{}", "--has-field", "done"), 2),
        (("restore", backup, "--keys-from", listed), 1),
    ]:
        cli(*arguments, "--plan", plan, "-u", server.url)
        assert cli_json("apply", plan, "--yes", "-u", server.url)["changed"] == changed
    assert server.redis.smembers("jobs") == {b"1", b"3", b"5"}
    listed.write_text("6\n")
    assert "the list does not give" in one_line("apply", plan, "-y", "-u", server.url, code=2)


def test_a_plan_is_not_applied_where_it_would_leave_no_record(server, planned, state_dir):
    state_dir.write_text("not a folder")
    with pytest.raises(RefusedError, match="KEYSWEEP_STATE_DIR"):
        keysweep.apply(server.url, planned)
    assert len(server.keys()) == 150
