"""A command that keysweep prints does the same in whatever shell it is pasted into."""

import os
import re
import shlex
import subprocess
import time

import pytest

from rig import KEYSWEEP, cli, cli_json, on_a_terminal, one_line


def paste(command, **variables):
    line = command.replace("keysweep", shlex.join(KEYSWEEP), 1) + " --yes"
    done = subprocess.run(
        ["bash", "-c", line], env=os.environ | variables, cwd="/", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def undo_in(text):
    return re.search(r"keysweep restore [^\r\n\x1b]*", text)[0]


@pytest.mark.parametrize("change", [["delete"], ["expire", "--ttl", "1h"]])
def test_undo_goes_to_the_same_server_and_database(server, start, tmp_path, change):
    other, client = start(), server.client(db=3)
    client.set("a:1", 1)
    environment = os.environ | {"KEYSWEEP_URL": server.url + "/3", "COLUMNS": "30"}
    done = cli(*change, "a:*", "-y", "--backup", tmp_path / "it's a\tb\nc", env=environment)
    paste(undo_in(done.stderr), KEYSWEEP_URL=other.url + "/3")
    assert (client.ttl("a:1"), other.info("keyspace").numbered("db")) == (-1, {})


def test_undo_holds_no_password_and_still_works_in_the_same_shell(server, stack, tmp_path):
    server.put("a:1")
    url = server.user("~* +@all >s3cr3t").replace(":pw@", ":s3cr3t@")
    arguments = ["delete", "a:*", "--backup", str(tmp_path / ("long name " * 12)), "-u", url]
    _, screen = on_a_terminal(stack, arguments, b"[y/N]", b"y\n")
    assert "s3cr3t" not in screen
    assert " -n 0 " in undo_in(screen)
    server.call("ACL", "SETUSER", "default", "-restore", "-eval", "-evalsha", "-set")
    paste(undo_in(screen), KEYSWEEP_URL=url)
    assert server.keys() == {b"a:1"}


def test_a_password_in_the_environment_goes_to_no_other_server(server, start):
    other = start("requirepass s3cr3t")
    environment = os.environ | {"KEYSWEEP_URL": f"redis://:s3cr3t@{server.address}"}
    assert "needs a password" in one_line("scan", "-u", other.url, code=1, env=environment)


def test_findings_name_what_came_from_the_environment(server, start, tmp_path):
    other = start()
    other.fill(session=5)
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nnamespaces = ["user"]\n')
    server.fill(session=5)
    environment = os.environ | {"KEYSWEEP_URL": server.url, "KEYSWEEP_POLICY": str(policy)}
    (violation,) = cli_json("check", code=4, env=environment)["violations"]
    assert f"-n 0 -u {server.url}" in violation["command"]
    report = cli("audit", env=environment | {"COLUMNS": "30"}).stdout
    listing = re.search(r"\$ (keysweep .*)", report)[1]
    paste(listing.replace("scan", "expire --ttl 1h", 1), KEYSWEEP_URL=other.url)
    assert (server.redis.ttl("session:1") > 0, other.redis.ttl("session:1")) == (True, -1)


def test_the_hint_to_flush_names_the_server(server, start):
    other = start()
    for each in (server, other):
        each.put("a:1")
    hints = cli("delete", "--all", "--dry-run", "-u", server.url).stderr
    (command,) = re.findall("`(keysweep flush .*)`", hints)
    paste(command, KEYSWEEP_URL=other.url)
    assert (server.keys(), other.keys()) == (set(), {b"a:1"})


def test_an_audit_of_a_replica_suggests_changes_for_its_primary(server, stack):
    pipe, moment = server.redis.pipeline(transaction=False), int(time.time()) + 3600
    for n in range(4000):
        pipe.set(f"page:{n}", 1, exat=moment)
    pipe.execute()
    before = server.expiry_times()
    report = cli_json("audit", "-u", server.replica(stack).url)
    assert "primary" in " ".join(report["notes"])
    paste(report["findings"][0]["command"].replace("PRIMARY_URL", server.url))
    assert server.expiry_times() != before


def test_a_snapshot_is_not_taken_for_a_pattern(server):
    assert "put --snapshot" in one_line("audit", "dump.rdb", "-u", server.url, code=2)
    assert "put --snapshot" in one_line("audit", "/backups/dump.rdb", code=2)
    cli("audit", "file:*.rdb", "-u", server.url)
