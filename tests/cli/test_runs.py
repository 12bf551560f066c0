"""`keysweep runs`: records, and steering from another process."""

import json
import os
import stat
from datetime import UTC, datetime, timedelta

import pytest

import keysweep
from bench.servers import until
from keysweep.storage import run_records
from rig import cli, cli_json, one_line, spawn


def listed(*options):
    return json.loads(cli("runs", "--json", *options).stdout)["runs"]


def slow_delete(stack, server, pattern, *options):
    before = len(server.keys(pattern))
    process = spawn(stack, "delete", pattern, "-y", "--rate", 100, *options, "-u", server.url)
    until(lambda: len(server.keys(pattern)) < before, 60)
    return process


def test_a_run_is_steered_from_another_process(server, stack):
    server.fill(k=5000)
    process = slow_delete(stack, server, "k:*", "--json", "--note", "OPS-7")
    assert "Paused" in cli("runs", "pause").stdout
    until(lambda: listed()[0]["nodes"][0]["holdup"] == "paused on request")
    (paused,) = listed()
    assert (paused["status"], paused["changed"]) == ("paused", 5000 - len(server.keys()))
    assert "--max-load is a percentage" in one_line("runs", "set", "--max-load", 200, code=2)
    cli("runs", "set", paused["run"][-4:], "--rate", "none", "--max-latency", "2ms")
    cli("runs", "continue", paused["run"])
    result = json.loads(process.communicate()[0])
    assert (result["status"], result["run"], server.keys()) == ("complete", paused["run"], set())
    record = cli_json("runs", "show")
    assert {name: record[name] for name in result} == result
    page = cli("runs", "show", result["run"]).stdout
    for text in ("`OPS-7`", "`k:*`", "5,000 changed", "`set --max-latency 2ms --rate none`"):
        assert text in page
    assert "has ended" in one_line("runs", "pause", result["run"], code=2)


def test_with_two_runs_the_id_is_needed_and_a_killed_one_leaves_its_record(server, stack):
    server.fill(a=5000, b=5000)
    stopped, killed = slow_delete(stack, server, "a:*"), slow_delete(stack, server, "b:*")
    assert "say which run" in one_line("runs", "stop", code=2)
    until(lambda: all(each["changed"] for each in listed()))
    killed.kill()
    killed.wait()
    assert "--resume" in cli("runs", "stop").stdout
    assert stopped.wait() == 3
    by_pattern = {each["selection"]: each for each in listed()}
    assert (by_pattern["a:*"]["status"], by_pattern["b:*"]["status"]) == ("incomplete", "killed")
    assert by_pattern["a:*"]["changed"] == 5000 - len(server.keys("a:*"))
    assert "at least" in cli("runs", "show", by_pattern["b:*"]["run"]).stdout
    assert "no run is going on" in one_line("runs", "continue", code=2)


def test_a_record_is_private_and_says_what_was_done(server, state_dir, tmp_path):
    server.put("a`<b>\n:1")
    url = server.user("~* +@all").replace(":pw@", ":hunter2@")
    server.call("ACL", "SETUSER", "narrow", ">hunter2")
    cli("expire", "a`<b>\n:*", "--ttl", "8h", "-y", "--backup", tmp_path / "undo", "-u", url)
    (path,) = (state_dir / "runs").iterdir()
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)]
    assert (modes, "hunter2" in path.read_text()) == ([0o600, 0o700], False)
    record = json.loads(path.read_text())
    assert (
        record
        | {
            "format": 1,
            "operation": "expire",
            "arguments": {"ttl": 28800, "when": "nx"},
            "target": server.address,
            "db": 0,
            "host": os.uname().nodename,
            "version": keysweep.__version__,
            "backup": str(tmp_path / "undo"),
            "changed": 1,
            "status": "complete",
        }
        == record
    )
    assert abs(datetime.fromisoformat(record["ended_at"]) - datetime.now(UTC)) < timedelta(hours=1)
    page = cli("runs", "show").stdout
    assert '`` "a`<b>\\n:*" ``' in page
    assert "`--ttl 8h --nx`" in page


def test_what_changes_nothing_leaves_no_record(server, tmp_path):
    server.fill(k=10)
    cli("delete", "k:*", "--dry-run", "-u", server.url)
    cli("delete", "k:*", "--plan", tmp_path / "plan", "-u", server.url)
    cli("delete", "k:*", "-y", "--max-matches", 1, "-u", server.url, code=2)
    cli("scan", "-u", server.url)
    assert listed() == []


def test_old_records_are_pruned_and_a_damaged_one_is_passed_over(server, state_dir):
    (folder := state_dir / "runs").mkdir(parents=True)
    ids = [f"{datetime.now(UTC) - timedelta(days):%Y%m%d-%H%M%S}-0000" for days in (1, 399, 401)]
    for id in ids:
        (folder / f"{id}.json").write_text("{")
    new = [keysweep.delete(server.url, "k:*", note="kept").run]
    assert run_records.all_ids() == [*new, *ids[:2]]
    done = cli("runs")
    assert (new[0] in done.stdout, done.stderr.count("damaged")) == (True, 2)
    for n in range(run_records.KEPT_RECORDS - 3):
        (folder / f"{ids[0][:-4]}{n + 1:04x}.json").touch()
    for _ in range(2):
        keysweep.delete(server.url, "k:*", note="kept")
    kept = run_records.all_ids()
    assert (new[0] in kept, ids[1] in kept) == (True, False)


@pytest.mark.skipif(os.getuid() != 0, reason="it must become another user")
def test_another_user_cannot_steer(server, stack, state_dir):
    server.fill(k=5000)
    slow_delete(stack, server, "k:*")
    (id,) = run_records.running_ids()
    folder = os.open(state_dir / "runs", os.O_RDONLY)
    stack.callback(os.close, folder)
    os.fchmod(folder, 0o777)  # even if the folder is shared
    os.seteuid(65534)
    try:
        with pytest.raises(PermissionError):
            os.open(f"{id}.requests", os.O_WRONLY, dir_fd=folder)
    finally:
        os.seteuid(0)


def test_runs_of_the_same_second_are_listed_in_order(server):
    ids = [keysweep.delete(server.url, f"k:{n}", note="kept").run for n in range(12)]
    assert [each["run"] for each in listed("--all")] == ids[::-1]
    assert cli_json("runs", "show")["run"] == ids[-1]
