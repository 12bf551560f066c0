"""`guard`, judged by what the servers then really permit."""

import hashlib
import random
import re
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from bench.topologies import until
from keysweep import Address, RefusedError, Sentinel, Target
from keysweep.guarding.guard import guard
from quirks import HANG_UP, Quirk, unknown
from rig import cli, cli_json, on_a_terminal, one_line
from scene import SentinelServer

PAGE = Path(__file__).parents[1] / "docs" / "guardrails.md"
THREE = {"keys", "flushdb", "flushall"}
GRANTS = {"acl|setuser", "acl|load"}
TRIALS = {
    "keys": ["KEYS *", "KEYS a"],
    "flushdb": ["FLUSHDB", "FLUSHDB ASYNC"],
    "flushall": ["FLUSHALL", "FLUSHALL SYNC"],
    "acl|setuser": ["ACL SETUSER default"],
    "acl|load": ["ACL LOAD"],
}
BYSTANDERS = {name: [name] for name in ("GET a", "SET b 1", "ACL WHOAMI", "ACL USERS", "DBSIZE")}


def add(server, name, *rules):
    server.call("ACL", "SETUSER", name, "on", ">pw", *rules)


def really_allowed(server, name="default", trials=TRIALS):
    with closing(server.connect()) as link:
        if name != "default":
            assert link.ask((b"AUTH", name.encode(), b"pw")) == [b"OK"]
        return {
            command
            for command, lines in trials.items()
            for reply in link.ask(*(tuple(line.encode().split()) for line in lines))
            if getattr(reply, "code", None) != "NOPERM"
        }


def type_in(server, lines):
    program = Path(server.program)
    client = program.with_name(program.name.replace("server", "cli"))
    command = [client, "-p", str(server.port)]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert done.stdout.split() == ["OK"] * len(lines)


def acl_list(server):
    """Redis 6.2 lists a user's rules in no fixed order."""
    lines = server.call("ACL", "LIST")
    return lines if server.version >= (7,) else [sorted(line.split()) for line in lines]


def test_random_rules_are_judged_closed_and_reverted_as_the_server_sees_them(server):
    chance, is_modern = random.Random(5), server.version >= (7,)
    subjects = "@all @dangerous @keyspace @read @write @slow @admin @fast keys flushdb flushall acl"
    pool = [sign + subject for subject in subjects.split() for sign in "+-"]
    pool += ["+flushdb|async", "+flushall|sync", "+keys|a", "+acl|setuser", "+acl|load"]
    pool += ["+acl|whoami", "~a*", "~*", "&news"]
    pool += ["-acl|setuser", "-acl|load", "%R~b)", '~"q'] * is_modern
    names = [f"u{n}" for n in range(150)]
    with closing(server.connect()) as link:
        for name in names:
            rules = ["on", ">pw", *chance.choices(pool, k=chance.randrange(7))]
            for _ in range(chance.randrange(3) * is_modern):
                rules.append(f"({' '.join(chance.sample(pool[:-1], 3))})")
            # One by one, since a server refuses some orders, such as a pattern after ~*.
            link.ask(*((b"ACL", b"SETUSER", name.encode(), rule.encode()) for rule in rules))
    listed = acl_list(server)
    before = {name: really_allowed(server, name, TRIALS | BYSTANDERS) for name in names}
    judged = {u.name: {*u.can_run, *u.can_grant} for u in guard(server.url).nodes[0].users}
    assert {name: judged[name] for name in names} == {n: before[n] & set(TRIALS) for n in names}
    assert len({frozenset(allowed) for allowed in judged.values()}) > 10

    result = guard(server.url, apply=True)
    assert result.closed
    for name in names:
        assert really_allowed(server, name, TRIALS | BYSTANDERS) == before[name] - set(TRIALS)
    type_in(server, [change.revert for change in result.nodes[0].changes])
    assert acl_list(server) == listed


def test_looking_runs_and_changes_nothing_and_counts_calls(server):
    add(server, "app", "+@read")
    server.call("KEYS", "*")
    listed = acl_list(server)
    shown = cli("guard", "-u", server.url, code=4).stdout
    assert re.search(r"app +\+@read +no +no +no +OPEN", shown)
    assert "ACL SETUSER app -keys\n" in shown
    assert "KEYS 1, FLUSHDB 0, FLUSHALL 0" in shown
    assert {name: server.calls().get(name) for name in THREE} == dict.fromkeys(THREE) | {"keys": 1}
    assert acl_list(server) == listed


@pytest.mark.parametrize("saver", ["CONFIG REWRITE", "ACL SAVE"])
def test_apply_outlasts_a_restart_and_the_operator_can_revert(start, tmp_path, saver):
    (tmp_path / "users").touch()
    server = start(*[f"aclfile {tmp_path / 'users'}"] * (saver == "ACL SAVE"))
    add(server, "app", "~*", "+@all")
    done = cli("guard", "--apply", "--yes", "-u", server.url)
    assert f"saved with {saver}" in done.stdout
    assert "keysweep flush" in done.stderr
    assert hashlib.sha256(b"pw").hexdigest() not in done.stdout + done.stderr
    server.kill()
    server.start()
    assert (really_allowed(server, "app"), really_allowed(server)) == (set(), GRANTS)
    assert cli_json("guard", "--apply", "--yes", "-u", server.url)["matched"] == 0
    type_in(server, done.stdout.split("To revert")[1].split("\n\n")[0].splitlines()[1:])
    assert really_allowed(server, "app") == THREE | GRANTS


def test_it_says_when_a_restart_would_lose_the_changes(server):
    add(server, "ops", "+@all", "-config")
    done = cli("guard", "--apply", "--yes", "-u", f"redis://ops:pw@{server.address}")
    assert f"A restart of {server.address} would lose these changes" in done.stderr
    assert (really_allowed(server, "ops"), really_allowed(server)) == (GRANTS, set())


def test_it_warns_before_the_default_user_of_an_aof_loses_flushing(start):
    server = start("appendonly yes")
    add(server, "app", "+@all")
    assert "BGREWRITEAOF" in " ".join(guard(server.url).notes)
    assert "BGREWRITEAOF" not in " ".join(guard(server.url, users="app").notes)


def test_for_and_admin_narrow_the_change_and_a_typo_changes_nothing(server):
    for name in ("app", "ops", "worker"):
        add(server, name, "+@all")
    applying = ("guard", "--apply", "--yes", "-u", server.url)
    assert "did you mean worker?" in one_line(*applying, "--for", "app", "--for", "wroker", code=2)
    assert "no terminal" in one_line("guard", "--apply", "-u", server.url, code=2)
    with pytest.raises(RefusedError, match="empty"):
        guard(server.url, apply=True, users=[])
    assert really_allowed(server, "app") == THREE | GRANTS
    assert "still open for 3 other users" in cli(*applying, "--for", "app").stdout
    assert (really_allowed(server, "app"), really_allowed(server, "ops")) == (set(), THREE | GRANTS)
    assert cli_json(*applying, "--admin", "ops")["changed"] == 3
    assert really_allowed(server, "ops") == GRANTS
    assert cli_json("guard", "-u", server.url, code=4)["open"]


@pytest.mark.parametrize(("answer", "code", "left"), [(b"y\n", 0, set()), (b"\n", 2, THREE)])
def test_it_asks_first(server, stack, answer, code, left):
    exited, _ = on_a_terminal(stack, ["guard", "--apply", "-u", server.url], b"[y/N]", answer)
    assert (exited, really_allowed(server) & THREE) == (code, left)


def test_a_disabled_user_is_open_while_it_has_a_connection(server):
    add(server, "old", "+keys")
    with closing(server.connect()) as link:
        link.ask((b"AUTH", b"old", b"pw"))
        server.call("ACL", "SETUSER", "old", "off")
        assert link.ask((b"KEYS", b"*")) == [[]]
        assert guard(server.url, users="old").open
    until(lambda: guard(server.url, users="old").closed)
    assert guard(server.url, users="old", apply=True).changed == 1


def test_renamed_commands_are_noticed(start):
    server = start('rename-command KEYS ""', "rename-command FLUSHALL hidden")
    (node,) = guard(server.url).nodes
    assert node.renamed == ("keys", "flushall")
    assert [change.rules for change in node.changes] == ["-flushdb"]
    assert guard(server.url, apply=True).closed


def test_hostile_names_and_patterns_stay_text_and_revert(server):
    selectors = ['("~a\\"b" "~it\'s" +@read)', "(resetchannels +get)"] * (server.version >= (7,))
    selectors += ["(db=1 +keys)", "(resetdbs +keys)"] * server.is_valkey
    add(server, b'\x1b[2J[red]"\xff', "+keys", *selectors)
    listed = acl_list(server)
    done = cli("guard", "--apply", "--yes", "--for", b'\x1b[2J[red]"\xff', "-u", server.url)
    assert "\x1b" not in done.stdout + done.stderr
    assert acl_list(server) != listed
    type_in(server, re.findall("ACL SETUSER.*", done.stdout))
    assert acl_list(server) == listed


def test_every_replica_is_guarded_from_any_of_them_and_keeps_replicating(server, stack):
    add(server, "copier", "+@all")
    replica = server.replica(stack, "masteruser copier", "masterauth pw")
    last = stack.enter_context(type(server)(server.program, f"replicaof 127.0.0.1 {replica.port}"))
    until(lambda: last.info("replication")["master_link_status"] == "up")
    add(last, "local", "+flushall")
    result = guard(last.url, apply=True)
    assert [node.address for node in result.nodes] == [s.address for s in (server, replica, last)]
    assert (result.closed, result.changed) == (True, 5)
    assert [really_allowed(each) for each in (server, replica, last)] == [GRANTS] * 3
    assert really_allowed(last, "local") == really_allowed(server, "copier") == set()
    server.call("CLIENT", "KILL", "TYPE", "replica")
    server.put("after")
    until(lambda: last.call("EXISTS", "after"))
    server.kill()
    assert cli_json("guard", "-u", replica.url, code=3)["closed"] is False


def test_a_stranger_at_a_replicas_address_is_left_alone(start, server, stack):
    stranger = start()
    replica = server.replica(stack, f"replica-announce-port {stranger.port}")
    applying = ("guard", "--apply", "--yes", "-u", server.url)
    assert "--map-address" in cli(*applying, code=3).stderr
    cli(*applying, "--map-address", f"{stranger.address}={replica.address}")
    assert (really_allowed(stranger), really_allowed(replica)) == (THREE | GRANTS, GRANTS)


def test_sentinel_still_fails_over_and_a_replica_that_is_down_is_missed(server, stack):
    replica = server.replica(stack)
    watch = f"sentinel monitor main 127.0.0.1 {server.port} 1"
    sentinel = stack.enter_context(SentinelServer(server.program, watch))
    until(lambda: sentinel.call("SENTINEL", "REPLICAS", "main"))
    target = Target(addresses=(Address("127.0.0.1", sentinel.port),), sentinel=Sentinel("main"))
    result = guard(target, apply=True)
    assert (result.closed, result.changed, really_allowed(replica)) == (True, 2, GRANTS)

    with closing(sentinel.connect()) as link:  # it refuses until it has looked at the replica
        until(lambda: link.ask((b"SENTINEL", b"FAILOVER", b"main")) == [b"OK"])
    until(lambda: sentinel.call("SENTINEL", "MASTER", "main")[5] == b"%d" % replica.port)
    server.kill()
    result = guard(target)
    assert (result.status, result.open) == ("incomplete", False)
    assert server.address in result.reason


def test_every_node_of_a_cluster_is_guarded_and_a_dead_one_is_missed(start_cluster):
    cluster = start_cluster(shards=2, replicas=True)
    add(cluster.replicas[1], "local", "+keys")
    result = cli_json("guard", "--apply", "--yes", "-u", cluster.replicas[0].url)
    assert sorted(n["address"] for n in result["nodes"]) == sorted(n.address for n in cluster.nodes)
    assert result["changed"] == 5
    assert [really_allowed(node) for node in cluster.nodes] == [GRANTS] * 4
    cluster.replicas[1].kill()
    assert cluster.replicas[1].address in cli_json("guard", "-u", cluster.url, code=3)["reason"]


@pytest.mark.parametrize(
    ("lacks", "code", "rule"),
    [([b"ACL"], 3, "every user"), ([b"ACL", b"SETUSER"], 1, "default")],
)
def test_a_managed_service_gets_the_rule_for_its_console(server, lacks, code, rule):
    def answer(command, forward):
        is_missing = command[0] == b"CONFIG" or command[: len(lacks)] == lacks
        return unknown(command) if is_missing else forward(command)

    with Quirk(server, answer) as service:
        shown = cli("guard", "--apply", "--yes", "-u", service.url, code=code).stdout
    assert f"{rule}: -keys -flushdb -flushall\n" in shown
    assert 'rename-command FLUSHALL ""' in shown
    assert "To revert" not in shown


@pytest.mark.parametrize("fault", ["hangs up", "only says OK"])
def test_a_failure_half_way_is_told_with_the_way_back(server, fault):
    add(server, "app", "+keys")

    def answer(command, forward):
        if command[:3] == [b"ACL", b"SETUSER", b"default"]:
            return HANG_UP if fault == "hangs up" else b"OK"
        return forward(command)

    with Quirk(server, answer) as service:
        shown = cli("guard", "--apply", "--yes", "-u", service.url, code=1).stdout
    assert "app: changed and verified" in shown
    assert "default: perhaps changed" in shown
    assert "ACL SETUSER app -@all +keys" in shown


def test_what_happens_during_the_question_is_respected(server):
    add(server, "app", "+keys")

    def confirm(_):
        server.call("ACL", "DELUSER", "app")
        server.call("CLIENT", "KILL", "TYPE", "normal")
        return True

    result = guard(server.url, apply=True, confirm=confirm)
    assert (result.status, result.changed) == ("failed", 1)
    assert server.call("ACL", "USERS") == [b"default"]


def test_a_cancelled_run_changes_no_more(server):
    cancel = threading.Event()
    result = guard(server.url, apply=True, confirm=lambda _: not cancel.set(), cancel=cancel)
    assert (result.status, result.cancelled) == ("incomplete", True)
    assert really_allowed(server) == THREE | GRANTS


def test_the_documented_acl_is_enough_and_no_smaller_one(server):
    def documented(job):
        return re.search(rf"(?m)^\| {job} \| `(.*?)` \|", PAGE.read_text())[1].replace("\\|", "|")

    looking = documented("looking")
    for rule in looking.split():
        assert guard(server.user(looking.replace(rule, ""))).status == "incomplete"
    assert guard(server.user(looking)).status == "complete"
    assert "cannot change the ACL" in cli("guard", "-u", server.user(looking), code=4).stdout
    jobs = map(documented, ("looking", "`--apply`, also", "saving, also"))
    result = guard(server.user(" ".join(jobs)), apply=True)
    assert (result.closed, result.nodes[0].saved) == (True, True)
