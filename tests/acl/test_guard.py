"""`guard`, judged by what the servers then really permit."""

import hashlib
import itertools
import random
import re
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from bench.servers import until
from keysweep import Address, RefusedError, Sentinel, Target, guard
from quirks import HANG_UP, Quirk, unknown
from rig import cli, cli_json, on_a_terminal, one_line
from scene import SentinelServer

PAGE = Path(__file__).parents[2] / "docs" / "guardrails.md"
THREE = {"keys", "flushdb", "flushall"}
GRANTS = {"acl|setuser", "acl|load"}
TRIALS = {
    "keys": ["KEYS *", "KEYS a"],
    "flushdb": ["FLUSHDB", "FLUSHDB ASYNC"],
    "flushall": ["FLUSHALL", "FLUSHALL SYNC"],
    "acl|setuser": ["ACL SETUSER default"],
    "acl|load": ["ACL LOAD"],
}
UNRELATED = {name: [name] for name in ("GET a", "SET b 1", "ACL WHOAMI", "ACL USERS", "DBSIZE")}


@pytest.fixture
def acl_file(tmp_path):
    """Each call gives the setting for a new, empty ACL file."""
    numbers = itertools.count()

    def setting():
        path = tmp_path / f"acl{next(numbers)}" / "users"
        path.parent.mkdir()
        path.touch()
        return f"aclfile {path}"

    return setting


@pytest.fixture
def server(start, acl_file):
    return start(acl_file())


def restart(server):
    server.kill()
    server.start()


def add_to_config(server, *lines):
    with (server.folder / "server.conf").open("a") as config:
        config.write("".join(f"{line}\n" for line in lines))


def apply(server, *options, code=0):
    return cli("guard", "--apply", "--yes", "-u", server.url, *options, code=code)


def flush_in_a_transaction(server):
    server.put("flushed")
    server.redis.pipeline(transaction=True).flushdb().set("kept", "x").execute()


def rewrite_aof(server):
    server.call("BGREWRITEAOF")
    until(lambda: server.info("persistence")["aof_rewrite_in_progress"] == "0")


def replays_as_default(server):
    return (7,) <= server.version < (8, 8)


def documented(*jobs):
    rows = (re.search(rf"(?m)^\| {job} \| `(.*?)` \|", PAGE.read_text())[1] for job in jobs)
    return " ".join(rows).replace("\\|", "|")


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


def test_random_rules_are_judged_closed_and_reverted_as_the_server_sees_them(start):
    server = start()  # with an ACL file, trying ACL LOAD would drop the users
    chance, is_modern = random.Random(5), server.version >= (7,)
    subjects = "@all @dangerous @keyspace @read @write @slow @admin @fast keys flushdb flushall acl"
    pool = [sign + subject for subject in subjects.split() for sign in "+-"]
    pool += ["+flushdb|async", "+flushall|sync", "+keys|a", "+acl|setuser", "+acl|load"]
    pool += ["+acl|whoami", "~a*", "~*", "&news"]
    pool += ["-acl|setuser", "-acl|load", "%R~b)", '~"q'] if is_modern else []
    names = [f"u{n}" for n in range(150)]
    with closing(server.connect()) as link:
        for name in names:
            rules = ["on", ">pw", *chance.choices(pool, k=chance.randrange(7))]
            for _ in range(chance.randrange(3 if is_modern else 1)):
                rules.append(f"({' '.join(chance.sample(pool[:-1], 3))})")
            # One by one, since a server refuses some orders, such as a pattern after ~*.
            link.ask(*((b"ACL", b"SETUSER", name.encode(), rule.encode()) for rule in rules))
    listed = acl_list(server)
    before = {name: really_allowed(server, name, TRIALS | UNRELATED) for name in names}
    users = guard(server.url).nodes[0].users
    judged = {user.name: {*user.can_run, *user.can_grant} & set(TRIALS) for user in users}
    assert {name: judged[name] for name in names} == {n: before[n] & set(TRIALS) for n in names}
    assert len({frozenset(allowed) for allowed in judged.values()}) > 10

    result = guard(server.url, apply=True)
    assert (result.open, result.changed) == (False, result.matched)
    for name in names:
        assert really_allowed(server, name, TRIALS | UNRELATED) == before[name] - set(TRIALS)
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


def test_apply_outlasts_a_restart_and_the_operator_can_revert(server):
    add(server, "app", "~*", "+@all")
    done = apply(server)
    assert "saved with ACL SAVE" in done.stdout
    assert "keysweep flush" in done.stderr
    assert hashlib.sha256(b"pw").hexdigest() not in done.stdout + done.stderr
    restart(server)
    assert (really_allowed(server, "app"), really_allowed(server)) == (set(), GRANTS)
    assert cli_json("guard", "--apply", "--yes", "-u", server.url)["matched"] == 0
    type_in(server, done.stdout.split("To revert")[1].split("\n\n")[0].splitlines()[1:])
    assert really_allowed(server, "app") == THREE | GRANTS


def test_the_config_file_is_left_alone_so_a_later_requirepass_holds(start):
    server = start()
    server.call("CONFIG", "SET", "masterauth", "set-at-run-time")
    config = (server.folder / "server.conf").read_text()
    done = apply(server, code=3)
    assert "Closed" not in done.stdout
    assert f"A restart of {server.address} would lose these changes" in done.stderr
    assert really_allowed(server) == GRANTS
    assert (server.folder / "server.conf").read_text() == config
    add_to_config(server, "requirepass secret")
    restart(server)
    assert server.client(password="secret").ping()


def test_the_printed_rules_keep_it_closed_once_they_are_in_the_config_file(start):
    lines = {"default": "user default on nopass ~* &* +@all", "app": "user app on >pw +@read"}
    server = start(*lines.values())
    if server.version >= (7,):
        lines["app"] += " (~a* +@write)"
        server.call("ACL", "SETUSER", "app", "(~a* +@write)")
    printed = dict(re.findall(r"(?m)^    (\w+): (.*)", apply(server, code=3).stdout))
    config = server.folder / "server.conf"
    config.write_text(re.sub(r"(?m)^user .*\n", "", config.read_text()))
    add_to_config(server, *(f"{line} {printed[name]}" for name, line in lines.items()))
    restart(server)
    assert "Closed: nobody" in apply(server).stdout
    assert (really_allowed(server, "app"), really_allowed(server)) == (set(), GRANTS)


@pytest.mark.parametrize("resets_statistics", [False, True])
def test_later_runs_do_not_take_an_unsaved_change_for_a_lasting_one(start, resets_statistics):
    server = start()
    apply(server, code=3)
    if resets_statistics:
        server.call("CONFIG", "RESETSTAT")
    assert "Closed" not in apply(server, code=3).stdout
    assert not guard(server.url, apply=True).closed
    assert re.search("Closed now.*\n.*restart.*not known", cli("guard", "-u", server.url).stdout)


def test_a_failed_save_exits_3_and_the_next_run_saves(server, tmp_path):
    (tmp_path / "acl0").rename(tmp_path / "away")  # root could write to a read-only directory
    assert "ACL SAVE failed" in apply(server, code=3).stdout
    (tmp_path / "away").rename(tmp_path / "acl0")
    with pytest.raises(RefusedError, match="not confirmed"):
        guard(server.url, apply=True, confirm=lambda _: False)
    assert (tmp_path / "acl0" / "users").read_text() == ""
    assert "saved with ACL SAVE" in apply(server).stdout
    restart(server)
    assert really_allowed(server) == GRANTS


def test_an_acl_file_is_not_written_while_the_users_are_as_it_gave_them(server, tmp_path):
    apply(server)
    restart(server)
    file = tmp_path / "acl0" / "users"
    file.write_text(edited := file.read_text() + "user new on >pw +get\n")
    apply(server)
    assert file.read_text() == edited


def test_a_password_set_at_run_time_is_saved_only_as_a_hash_and_still_holds(server, tmp_path):
    server.call("CONFIG", "SET", "requirepass", "secret")
    cli("guard", "--apply", "--yes", "-u", f"redis://:secret@{server.address}")
    assert "secret" not in (tmp_path / "acl0" / "users").read_text()
    restart(server)
    assert server.client(password="secret").ping()


@pytest.mark.parametrize("selector", ["(~a) +get)", '("~a\\"b" +get)'])
def test_no_acl_file_is_written_that_the_server_could_not_load(server, tmp_path, selector):
    add(server, "odd", selector if server.version >= (7,) else "+get|a b")
    assert "cannot load" in apply(server, code=3).stdout
    assert (tmp_path / "acl0" / "users").read_text() == ""


@pytest.mark.parametrize(
    "history", ["transaction", "script", "after a rewrite", "before a restart", "closed by hand"]
)
def test_flushed_keys_do_not_come_back_from_the_aof(start, acl_file, history):
    server = start(acl_file(), "appendonly yes", "appendfsync always")
    if history == "after a rewrite":
        rewrite_aof(server)
    if history == "script":
        server.put("flushed")
        server.call("EVAL", "redis.call('FLUSHALL') redis.call('SET', 'kept', 'x')", 0)
    else:
        flush_in_a_transaction(server)
    if history == "before a restart":
        restart(server)
    if history == "closed by hand":
        server.call(*guard(server.url).nodes[0].changes[0].command.split())
    assert ("BGREWRITEAOF" in apply(server).stderr) == replays_as_default(server)
    restart(server)
    assert (server.call("SCAN", 0)[1], really_allowed(server)) == ([b"kept"], GRANTS)


def test_a_replicas_aof_brings_no_flushed_key_back(server, stack, acl_file):
    replica = server.replica(stack, acl_file(), "appendonly yes", "appendfsync always")
    until(lambda: replica.info("persistence")["aof_rewrite_in_progress"] == "0")
    flush_in_a_transaction(server)
    until(lambda: replica.call("EXISTS", "kept"))
    apply(server)
    server.kill()
    restart(replica)
    assert replica.call("SCAN", 0)[1] == [b"kept"]


def test_an_aof_that_is_known_to_hold_no_flush_is_not_rewritten(start, acl_file):
    server = start(acl_file(), "appendonly yes")
    rewrite_aof(server)
    apply(server)
    assert server.calls()["bgrewriteaof"] == 1


def test_default_keeps_flushing_while_another_user_can_put_a_flush_into_the_aof(start, acl_file):
    server = start(acl_file(), "appendonly yes", "appendfsync always")
    add(server, "app", "~*", "+@all")
    apply(server, "--for", "default", code=2 if replays_as_default(server) else 0)
    server.put("flushed")
    app = server.client(username="app", password="pw")
    app.pipeline(transaction=True).flushdb().set("kept", "x").execute()
    restart(server)
    assert server.call("SCAN", 0)[1] == [b"kept"]


@pytest.mark.parametrize("fault", ["no rewrite", "a late flush", "another user stays open"])
def test_default_keeps_flushing_unless_the_aof_is_sure_to_hold_no_flush(start, acl_file, fault):
    server = start(acl_file(), "appendonly yes", "appendfsync always")
    add(server, "app", "+flushdb")
    flush_in_a_transaction(server)
    denied = {
        "no rewrite": [b"BGREWRITEAOF"],
        "another user stays open": [b"ACL", b"SETUSER", b"app"],
    }

    def answer(command, forward):
        if fault == "a late flush" and b"default" in command and b"-flushdb" in command:
            flush_in_a_transaction(server)
        return unknown(command) if command[:3] == denied.get(fault) else forward(command)

    with Quirk(server, answer) as service:
        result = guard(service.url, apply=True)
    if replays_as_default(server):
        assert (result.status, really_allowed(server, trials={"f": ["FLUSHALL x"]})) == (
            "failed",
            {"f"},
        )
    restart(server)
    assert server.call("SCAN", 0)[1] == [b"kept"]


def test_a_user_who_can_flush_a_slot_is_open(start, acl_file):
    server = start(acl_file(), "cluster-enabled yes")
    trials = {"cluster|flushslot": ["CLUSTER FLUSHSLOT 1"], "trimslots": ["TRIMSLOTS RANGES 1 1 1"]}
    trials = {
        name: sent for name, sent in trials.items() if server.call("COMMAND", "INFO", name)[0]
    }
    if not trials:
        pytest.skip("this server has no command that flushes a slot")
    server.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    add(server, "app", "+@all", "-keys", "-flushdb", "-flushall", "-acl")
    assert really_allowed(server, "app", trials) == set(trials)
    shown = cli("guard", "--for", "app", "-u", server.url, code=4).stdout
    assert re.search("app .*OPEN, can run (CLUSTER FLUSHSLOT|TRIMSLOTS)", shown)
    apply(server)
    assert really_allowed(server, "app", trials) == really_allowed(server, trials=trials) == set()


def test_only_true_is_consent(server):
    async def declines(_):
        return False

    for options in ({"confirm": declines}, {"confirm": lambda _: "no"}, {"apply": "false"}):
        with pytest.raises(RefusedError, match="True"):
            guard(server.url, **{"apply": True} | options)
    assert really_allowed(server) == THREE | GRANTS


def test_for_and_admin_narrow_the_change_and_a_typo_changes_nothing(server):
    for name in ("app", "ops", "worker"):
        add(server, name, "+@all")
    server.call("ACL", "SAVE")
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


def test_renamed_commands_are_noticed(start, acl_file):
    server = start(acl_file(), 'rename-command KEYS ""', "rename-command FLUSHALL hidden")
    (node,) = guard(server.url).nodes
    assert node.renamed == ("keys", "flushall")
    assert {rule[1:] for rule in node.changes[0].rules.split()} & THREE == {"flushdb"}
    assert guard(server.url, apply=True).closed


def test_hostile_names_and_patterns_stay_text_and_revert(server):
    selectors = []
    if server.version >= (7,):
        selectors += ['("~a\\"b" "~it\'s" +@read)', "(resetchannels +get)"]
    if server.is_valkey:
        selectors += ["(db=1 +keys)", "(resetdbs +keys)"]
    add(server, b'\x1b[2J[red]"\xff', "+keys", *selectors)
    listed = acl_list(server)
    done = apply(server, "--for", b'\x1b[2J[red]"\xff', code=3 if selectors else 0)
    assert "\x1b" not in done.stdout + done.stderr
    assert acl_list(server) != listed
    type_in(server, re.findall("ACL SETUSER.*", done.stdout))
    assert acl_list(server) == listed


def test_every_replica_is_guarded_from_any_of_them_and_keeps_replicating(server, stack, acl_file):
    add(server, "copier", "+@all")
    replica = server.replica(stack, acl_file(), "masteruser copier", "masterauth pw")
    following = f"replicaof 127.0.0.1 {replica.port}"
    last = stack.enter_context(type(server)(server.program, acl_file(), following))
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


def test_another_server_at_a_replicas_address_is_left_alone(start, server, stack, acl_file):
    other = start()
    replica = server.replica(stack, acl_file(), f"replica-announce-port {other.port}")
    applying = ("guard", "--apply", "--yes", "-u", server.url)
    assert "--map-address" in cli(*applying, code=3).stderr
    cli(*applying, "--map-address", f"{other.address}={replica.address}")
    assert (really_allowed(other), really_allowed(replica)) == (THREE | GRANTS, GRANTS)


def test_sentinel_still_fails_over_and_a_replica_that_is_down_is_missed(server, stack, acl_file):
    replica = server.replica(stack, acl_file())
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


def test_a_whole_cluster_is_guarded_with_the_documented_acl_and_a_dead_node_is_missed(
    start_cluster, acl_file
):
    cluster = start_cluster(acl_file(), shards=2, replicas=True)
    add(cluster.replicas[1], "local", "+keys")
    result = cli_json("guard", "--apply", "--yes", "-u", cluster.replicas[0].url)
    assert sorted(n["address"] for n in result["nodes"]) == sorted(n.address for n in cluster.nodes)
    assert result["changed"] == 5
    assert [really_allowed(node) for node in cluster.nodes] == [GRANTS] * 4

    rules = documented("looking", "`--apply`, also", "saving, also", "in a cluster, also")
    urls = [node.user(rules) for node in cluster.nodes]
    for node in cluster.nodes:
        node.call("ACL", "SETUSER", "default", "+keys")
    result = guard(urls[0], apply=True, admins="default")
    assert (result.closed, result.changed) == (True, 4)

    cluster.replicas[1].kill()
    assert (
        cluster.replicas[1].address
        in cli_json("guard", "-u", urls[0], "--admin", "default", code=3)["reason"]
    )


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
    assert f"{rule}: -keys -flushdb -flushall" in shown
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
    looking = documented("looking")
    for rule in looking.split():
        assert guard(server.user(looking.replace(rule, ""))).status == "incomplete"
    assert guard(server.user(looking)).status == "complete"
    assert "cannot change the ACL" in cli("guard", "-u", server.user(looking), code=4).stdout
    url = server.user(documented("looking", "`--apply`, also"))
    result = guard(url, apply=True)
    assert (result.changed, result.open, result.nodes[0].saved) == (1, False, False)
    server.client(username="narrow", password="pw").execute_command(
        "ACL", "SETUSER", "narrow", *documented("saving, also").split()
    )
    assert guard(url, apply=True).closed
    restart(server)
    assert really_allowed(server) == set()


def test_the_documented_acl_is_enough_with_an_aof(start, acl_file):
    server = start(acl_file(), "appendonly yes")
    rules = documented("looking", "`--apply`, also", "saving, also", "with an AOF, also")
    assert guard(server.user(rules), apply=True).closed


def test_the_documented_acl_is_enough_on_the_sentinels(server, stack):
    watch = f"sentinel monitor main 127.0.0.1 {server.port} 1"
    sentinel = stack.enter_context(SentinelServer(server.program, watch))
    sentinel.call("ACL", "SETUSER", "default", "-@all", *documented("on the sentinels").split())
    target = Target(addresses=(Address("127.0.0.1", sentinel.port),), sentinel=Sentinel("main"))
    assert guard(target, apply=True).closed
