"""An RDB file in place of a target: the keys as they were saved, whatever has expired since."""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from redis.crc import key_slot

import keysweep
from bench.servers import until
from keysweep import Hooks, RefusedError, Selection
from keysweep.lab.workload import fill
from rig import Server, cli, cli_json, major_version, one_line, snapshot_loader, spawn

DAY_S = 86_400
BIG = {f"field{n}": "x" * 100 for n in range(3000)}


@pytest.fixture(scope="module")
def loader(program):
    return snapshot_loader(program)


def save(server, path):
    server.call("SAVE")
    return Path(shutil.copy(server.folder / "dump.rdb", path))


def with_header(path, name, number, to):
    """The file with another number in its header, and with no checksum."""
    field = b"%b%c%d" % (name, len(str(number)), number)
    data = re.sub(name + rb"(?s:\xc2....)", lambda _: field, path.read_bytes(), count=1)
    to.write_bytes(data[:-8] + bytes(8))
    return to


@pytest.fixture(scope="module")
def night(program, tmp_path_factory):
    """A file that says it was saved a day ago. Its `session:` keys have expired since."""
    folder = tmp_path_factory.mktemp("night")
    with Server(program, "enable-debug-command yes" * (major_version(program) > 6)) as server:
        client, now = server.redis, int(time.time())
        client.mset({f"user:{n}": f"name {n}" for n in range(100, 130)})
        client.hset("big", mapping=BIG)
        client.zadd("ids", {100: now - 3 * DAY_S, 101: now - 1.5 * DAY_S})
        client.set("report:1", "x", exat=now + DAY_S)
        server.client(db=8).set("thumbnail:1", "x")
        if major_version(program) > 6:
            library = "#!lua name=own\nredis.register_function('own', function() return 1 end)"
            server.call("FUNCTION", "LOAD", library)
        # SAVE writes an expired key that nobody has looked at.
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        for n in range(10, 20):
            client.set(f"session:{n}", "admin", px=1)
        saved = save(server, folder / "now.rdb")
    path = with_header(saved, b"ctime", now - DAY_S, folder / "dump.rdb")
    until(lambda: time.time() > now + 1)
    return path


@pytest.fixture
def source(night, loader):
    return {"snapshot": night, "server": loader}


@pytest.fixture
def flags(night, loader):
    return "--snapshot", night, "--server", loader


def test_ttls_count_from_the_files_time_also_of_keys_that_have_expired_since(source):
    def found(**filters):
        return sorted(keysweep.scan(None, Selection(**filters), **source))

    sessions = [b"session:%d" % n for n in range(10, 20)]
    assert len(found()) == 43
    assert found(ttl_over=0.9 * DAY_S) == [b"report:1", *sessions]
    assert found(ttl_over=1.9 * DAY_S) == [b"report:1"]
    assert found(ttl_over=0.9 * DAY_S, value_contains="admin") == sessions
    assert found(ttl_over=1.1 * DAY_S, value_contains="admin") == []


def test_ages_and_previews_go_by_the_files_time_too(source, tmp_path):
    old = keysweep.members(None, "ids", older_than=DAY_S, score_unit="seconds", **source)
    assert list(old) == [b"100"]
    (policy := tmp_path / "policy.toml").write_text(
        'version = 1\n[[rule]]\nmatch = "ids"\nmax_age = "60h"\nscore_unit = "seconds"\n'
    )
    assert keysweep.check(None, policy, **source).passed
    seen, long_lived = [], Selection(ttl_over=0.9 * DAY_S)
    hooks = Hooks(on_preview=seen.append)
    result = keysweep.backup(None, long_lived, output=tmp_path / "b", hooks=hooks, **source)
    assert result.changed == 11
    assert seen[0].matches == 11 or not seen[0].exact  # a busy machine may leave it no time


def test_an_audit_names_the_file_and_the_measuring_server_but_never_its_socket(
    flags, night, tmp_path, own_tmp
):
    page, metrics = tmp_path / "audit.html", tmp_path / "audit.prom"
    done = cli("audit", *flags, "--json", "--html", page, "--metrics-file", metrics)
    report = json.loads(done.stdout)
    assert (report["exact"], report["tree"]["keys"], report["target"]) == (True, 43, str(night))
    assert report["tree"]["no_ttl"] == 32
    assert sum(report["timeline"][1]["keys"]) == 0  # none was due within the hour
    assert sum(report["timeline"][3]["keys"]) == 11
    assert report["taken_at"] < time.strftime("%Y-%m-%dT%H", time.gmtime(time.time() - DAY_S / 2))
    (server,) = report["servers"]
    assert (server["role"], server["max_bytes"], server["lazy_freeing_off"]) == (
        "snapshot",
        None,
        [],
    )
    assert f"{server['product']} has loaded them" in report["notes"][0]
    for text in (done.stdout, done.stderr, page.read_text(), metrics.read_text()):
        assert str(own_tmp) not in text
    assert list(own_tmp.iterdir()) == []
    assert "no maxmemory" not in cli("audit", *flags).stdout

    (tmp_path / "then.json").write_text(done.stdout)
    later = cli_json("audit", *flags, "--since", tmp_path / "then.json")
    assert (later["since"], later["since_server"]) == (report["taken_at"], None)
    assert all(row["keys"] == row["keys_before"] for row in later["growth"])


def test_check_prints_commands_that_list_from_the_file_or_ask_for_a_server(flags, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        'version = 1\n[[rule]]\nmatch = "session:*"\nmax_ttl = "1h"\n'
        '[[rule]]\nmatch = "user:*"\nmax_size = 1\n'
    )
    violations = cli_json("check", "--policy", policy, *flags, code=4)["violations"]
    commands = {each["keys"]: each["command"] for each in violations}
    assert "-u SERVER_URL -n 0" in commands[10]
    assert "--snapshot" not in commands[10]
    assert len(cli(*shlex.split(commands[30])[1:]).stdout.split()) == 30


def test_backup_and_restore_recover_keys_with_their_own_expiry_times(source, loader, tmp_path):
    path = tmp_path / "saved.ksb"
    assert keysweep.backup(None, output=path, **source).changed == 43
    listing = keysweep.list_backup(path)
    assert len(list(listing)) == 43
    assert listing.summary.created.timestamp() < time.time() - DAY_S + 60
    with Server(loader) as server:
        result = keysweep.restore(server.url, path)
        assert (result.changed, result.skipped) == (33, {"has expired since": 10})
        assert server.redis.get("user:100") == b"name 100"
        assert server.redis.hlen("big") == len(BIG)
        assert DAY_S - 3600 < server.redis.ttl("report:1") <= DAY_S


def test_databases_and_asyncio(source, flags):
    assert cli("scan", *flags, "-n", 8).stdout == "thumbnail:1\n"
    counted = asyncio.run(keysweep.aio.scan(None, all_dbs=True, **source).count())
    assert [(part.db, part.matched) for part in counted.parts] == [(0, 43), (8, 1)]


def test_the_dumps_of_a_cluster_are_one_keyspace(cluster, loader, tmp_path):
    cluster.owner_of("jobs").redis.sadd("jobs", *range(50))
    for name in (f"job:{n}" for n in range(45)):
        cluster.owner_of(name).redis.set(name, "x", ex=3600)
    files = [save(node, tmp_path / f"{n}.rdb") for n, node in enumerate(cluster.nodes)]
    flags = ["--server", loader, *(word for file in files for word in ("--snapshot", file))]
    assert cli("scan", "--count", *flags).stdout == "46\n"
    dangling = cli("members", "jobs", "--dangling", "job:{}", *flags).stdout
    assert sorted(dangling.split()) == ["45", "46", "47", "48", "49"]


def test_hash_fields_that_have_expired_since_are_there(loader, tmp_path):
    with Server(loader, "enable-debug-command yes") as server:
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        server.redis.hset("cart:1", mapping={"a": 1, "b": 2})
        server.redis.hset("cart:2", "a", 1)
        server.call("HPEXPIRE", "cart:2", 3_600_000, "FIELDS", 1, "a")
        server.call("HPEXPIRE", "cart:1", 3000, "FIELDS", 2, "a", "b")
        due = time.time() + 3.05
        source = {"snapshot": save(server, tmp_path / "dump.rdb"), "server": loader}
    until(lambda: time.time() > due)
    assert sorted(keysweep.members(None, "cart:1", **source)) == [b"a", b"b"]
    tree = keysweep.audit(None, **source).tree
    assert (tree.keys, tree.field_ttls, tree.no_ttl) == (2, 2, 0)


def test_files_that_share_keys_are_refused(night, loader):
    with pytest.raises(RefusedError, match="an earlier file has 44 keys of it too"):
        keysweep.scan(None, snapshot=[night, night], server=loader).count()


def test_a_server_that_would_hide_expired_keys_loads_only_files_without_ttls(
    server, program, loader, night, tmp_path, monkeypatch
):
    server.put("a", "b")
    plain = save(server, tmp_path / "plain.rdb")
    server.call("FLUSHALL")
    server.put("c")
    both = [plain, save(server, tmp_path / "other.rdb")]
    assert keysweep.audit(None, snapshot=both, server=program).tree.keys == 3
    assert keysweep.backup(None, output=tmp_path / "b", snapshot=plain, server=program).changed == 2
    if program != loader:
        refusal = one_line("scan", "--snapshot", night, "--server", program, code=2)
        assert "would hide the keys that have expired since" in refusal
    for name, each in (("redis-server", program), ("valkey-server", loader)):
        script(tmp_path / name, f'exec {each} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert keysweep.scan(None, snapshot=night).count().matched == 43


def script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o700)
    return path


MODULE_KEY = b"\x07\x01k\x81" + bytes.fromhex("45e25238df912c03") + b"\x00"


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: data[: len(data) // 2].rstrip(b"\xff") + bytes(9), "cut short"),
        (lambda data: data[:-8] + b"12345678", "it is damaged"),
        (lambda data: data[:-9] + b"\x00\x01k\x3f" + data[-9:], "it is damaged"),
        (lambda data: b"REDIS0079" + data[9:], "cannot read its format"),
        (lambda data: data[:-9] + MODULE_KEY + data[-9:], "module type ReJSON-RL"),
        (lambda data: data[:-9] + b"\xfe\x41\x2c" + data[-9:], "--databases N"),
        (lambda data: b"\x1f\x8b" + data, "unpack it"),
        (lambda data: b"*2\r\n$6\r\nSELECT\r\n", "AOF"),
        (lambda data: b"", "not an RDB file"),
    ],
)
def test_a_bad_file_is_refused_with_the_way_out(spoil, said, night, loader, tmp_path):
    (path := tmp_path / "bad.rdb").write_bytes(spoil(night.read_bytes()))
    assert said in one_line("audit", "--snapshot", path, "--server", loader, code=2)


def test_other_refusals(night, flags, tmp_path):
    huge = with_header(night, b"used-mem", 10**15, tmp_path / "huge.rdb")
    for said, *arguments in [
        ("use a larger machine", "scan", "--snapshot", huge),
        ("check the path", "scan", "--snapshot", tmp_path / "none"),
        ("name the RDB file itself", "scan", "--snapshot", tmp_path),
        ("not a Redis or Valkey server", "scan", "--snapshot", night, "--server", "true"),
        ("no idle times", "scan", "--idle-over", "1d", *flags),
        ("keep one", "scan", "-s", tmp_path / "socket", *flags),
        ("goes with --snapshot", "scan", "-s", tmp_path / "socket", *flags[2:]),
        ("in one run", "backup", "--output", tmp_path / "b", "--resume", *flags),
        ("never changes an RDB file", "members", "ids", "1*", "--delete", "-y", *flags),
        *(("never changes an RDB file", name, *flags) for name in ("delete", "flush", "enforce")),
    ]:
        assert said in one_line(*arguments, code=2)
    with pytest.raises(RefusedError, match="never changes an RDB file"):
        keysweep.expire(None, "user:*", ttl=60, snapshot=night)


def test_a_read_only_folder_and_a_long_temporary_path(night, loader, tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    (folder := tmp_path / "read only").mkdir()
    path = Path(shutil.copy(night, folder))
    folder.chmod(0o500)
    assert cli("scan", "--count", "--snapshot", path, "--server", loader).stdout == "43\n"
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], night.read_bytes())
    folder.chmod(0o700)


@pytest.fixture
def slowly(server, loader, tmp_path):
    """A file that takes minutes to load, by a server that leaves its process id."""
    fill(server, "key:", 20_000)
    delay = "--key-load-delay 10000 --loading-process-events-interval-bytes 1024"
    lines = f'[ "$1" = --version ] || echo $$ > {tmp_path}/pid\nexec {loader} "$@" {delay}'
    slow = script(tmp_path / "slow", lines)
    return {"snapshot": save(server, tmp_path / "dump.rdb"), "server": slow}


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, check=False)
    return state.stdout.strip()[:1] not in (b"", b"Z")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_server_dies_with_keysweep_while_it_loads(slowly, number, code, stack, tmp_path):
    flags = [f"--{name}={value}" for name, value in slowly.items()]
    process = spawn(stack, "audit", *flags, "--progress", "json")
    assert json.loads(process.stderr.readline())["waiting_for"] == [f"{slowly['snapshot']} to load"]
    pid = (tmp_path / "pid").read_text().strip()
    process.send_signal(number)
    assert process.wait(60) == code
    until(lambda: not is_running(pid))


def test_a_server_that_is_killed_while_it_loads_gives_no_answer(slowly, tmp_path):
    def kill(progress):
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)

    with pytest.raises(RefusedError, match="lack of memory"):
        keysweep.audit(None, hooks=Hooks(on_progress=kill), **slowly)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["job:{}", "job:{{}}"])
def test_a_missing_shard_is_noticed_by_its_empty_slots(loader, tmp_path, template):
    files = []
    with Server(loader) as server:
        for shard in range(3):
            server.call("FLUSHALL")
            keys = (template.replace("{}", str(n)) for n in range(12_000))
            server.redis.mset({k: 1 for k in keys if key_slot(k.encode()) * 3 // 16384 == shard})
            if shard == 0:
                server.redis.sadd("jobs", *range(100))
            files += ["--snapshot", save(server, tmp_path / f"{shard}.rdb")]
    dangling = ("members", "jobs", "--dangling", template, "--server", loader)
    whole = cli(*dangling, *files)
    assert (whole.stdout, "shard" in whole.stderr) == ("", False)
    refused = cli(*dangling, *files[:4], code=2)
    assert (refused.stdout, "shard's file" in refused.stderr) == ("", True)
    assert cli(*dangling, *files[:4], "--all").stdout
    assert "shard's file" in cli("scan", "--count", "--server", loader, *files[2:4]).stderr


@pytest.mark.slow
def test_one_small_file_is_known_to_be_a_shard(loader, tmp_path):
    with Server(loader, "cluster-enabled yes", "cluster-require-full-coverage no") as node:
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, 5460)
        until(lambda: b"cluster_state:ok" in node.call("CLUSTER", "INFO"))
        for key in (b"job:%d" % n for n in range(600)):
            if key_slot(key) <= 5460:
                node.call("SET", key, 1)
        path = save(node, tmp_path / "shard.rdb")
    assert "shard's file" in cli("scan", "--count", "--server", loader, "--snapshot", path).stderr


@pytest.mark.slow
def test_a_storm_that_is_over_has_no_command_and_does_not_come_first(loader, tmp_path):
    now = int(time.time())
    with Server(loader, "enable-debug-command yes") as server:
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        script = "for n = 1, 7000 do redis.call('SET', ARGV[1] .. n, 1, 'PX', ARGV[2]) end"
        server.redis.eval(script, 0, "over:", 1)
        server.redis.eval(script, 0, "late:", 3_600_000)
        server.redis.eval(script, 0, "next:", 3 * DAY_S * 1000)
        saved = save(server, tmp_path / "now.rdb")
    path = with_header(saved, b"ctime", now - DAY_S, tmp_path / "dump.rdb")
    until(lambda: time.time() > now + 2)
    storms = {
        each.shapes: each
        for each in keysweep.audit(None, snapshot=path, server=loader).findings
        if each.at
    }
    assert "were due to expire" in storms["over:<int>",].reason
    assert [shapes for shapes, each in storms.items() if each.command] == [("next:<int>",)]
    said = cli("audit", "--snapshot", path, "--server", loader).stdout
    assert re.search(r"\n1\. An expiry storm .*, in .*\n.* late:<int>\n", said)


def test_reports_say_that_it_is_a_file_and_how_to_change_keys(night, loader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(night, tmp_path / "dump.rdb")
    (tmp_path / "policy.toml").write_text('version = 1\n[[rule]]\nmatch = "user:*"\nmax_size = 1\n')
    flags = ("--snapshot", "dump.rdb", "--server", loader)
    done = cli("check", "--policy", "policy.toml", *flags, code=4)
    assert "in place of --snapshot" in done.stderr
    assert "--snapshot dump.rdb" in done.stdout  # a page is shared, and a full path names its user
    done = cli("backup", "user:*", "--output", "users.ksb", *flags)
    assert ", snapshot\n" in done.stdout + done.stderr


def test_check_says_that_its_commands_leave_out_the_password(server, tmp_path):
    server.redis.set("user:1", "x")
    server.call("ACL", "SETUSER", "ops", "on", ">secret", "~*", "+@all")
    (tmp_path / "policy.toml").write_text('version = 1\n[[rule]]\nmatch = "user:*"\nmax_size = 1\n')
    check = ("check", "--policy", tmp_path / "policy.toml", "-u", server.url)
    assert "leave out the password" in cli(*check, "--user", "ops", "-a", "secret", code=4).stderr
    assert "password" not in cli(*check, code=4).stderr
