"""--progress and --metrics-file."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bench.servers import until
from rig import cli, on_a_terminal, one_line, spawn


def metrics(path):
    """By name and by the labels that not all of them have."""
    return {
        (
            sample.name.removeprefix("keysweep_"),
            *(v for n, v in sorted(sample.labels.items()) if n not in ("name", "operation")),
        ): sample.value
        for family in text_string_to_metric_families(path.read_text())
        for sample in family.samples
    }


def test_every_line_of_json_progress_is_an_event_with_no_key_in_it(server):
    server.put(*(f"k:{n:032x}" for n in range(10**30, 10**30 + 60)))
    limits = ("--rate", 100, "--max-keys", 50)
    done = cli("delete", "k:*", "-y", *limits, "--progress", "json", "-u", server.url, code=3)
    events = [json.loads(line) for line in done.stderr.splitlines()]
    kinds = [event["event"] for event in events]
    assert (kinds[0], kinds[-1]) == ("preview", "result")
    assert {"progress", "throttle", "error", "note"} <= set(kinds)
    assert (events[0]["matches"], events[-1]["changed"]) == (60, 50)
    assert f"{10**30:032x}"[:20] not in done.stderr


def test_a_usage_error_is_an_event_too():
    lines = cli("delete", "--rate", "x", "--progress", "json", code=2).stderr.splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["error", "result"]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "has_lines"), [("plain", True), ("none", False)])
def test_plain_and_none(server, mode, has_lines):
    server.fill(k=350)
    done = cli("delete", "k:*", "-y", "--rate", 100, "--progress", mode, "-u", server.url)
    assert (" deleted  " in done.stderr) == has_lines


def test_metrics_follow_a_run_and_keep_the_last_success(server, stack, tmp_path):
    server.fill(k=5000, other=5)
    path = tmp_path / "sweep.prom"
    watched = ("-y", "--metrics-file", path, "-u", server.url)
    process = spawn(stack, "delete", "k:*", "--rate", 100, *watched)
    until(
        lambda: path.exists() and ("throttled", server.address, "held to --rate") in metrics(path),
        60,
    )
    until(lambda: metrics(path)["keys_per_second",] > 0)
    during = metrics(path)
    assert (during["status", "running"], during["last_success_timestamp_seconds",]) == (1, 0)
    assert 0 < during["progress_ratio",] < 1
    assert during["batch_seconds", server.address] > 0
    cli("runs", "set", "--rate", "none")
    assert process.wait() == 0
    after = metrics(path)
    succeeded_at = after["last_success_timestamp_seconds",]
    assert (after["status", "complete"], after["keys", "changed"]) == (1, 5000)
    assert succeeded_at >= after["start_timestamp_seconds",]

    cli("delete", "other:*", "--dry-run", *watched)
    cli("delete", "other:*", "--max-matches", 1, *watched, code=2)
    assert metrics(path)["status", "refused"] == 1
    assert metrics(path)["last_success_timestamp_seconds",] == succeeded_at
    cli("delete", "none:*", *watched)
    cli("delete", "other:*", "--password-file", tmp_path / "lost", *watched, code=2)
    assert metrics(path)["status", "refused"] == 1
    succeeded_at = metrics(path)["last_success_timestamp_seconds",]
    server.kill()
    cli("delete", "other:*", *watched, code=1)
    assert metrics(path)["status", "failed"] == 1
    assert metrics(path)["last_success_timestamp_seconds",] == succeeded_at
    assert [each.name for each in tmp_path.glob("sweep*")] == ["sweep.prom"]


@pytest.mark.parametrize("text", ["node_load1 0.5\n", "my notes\n"])
def test_another_programs_file_is_not_replaced(server, tmp_path, text):
    server.fill(k=5)
    (path := tmp_path / "node.prom").write_text(text)
    complaint = one_line("delete", "k:*", "-y", "--metrics-file", path, "-u", server.url, code=2)
    assert ("would replace" in complaint, path.read_text(), len(server.keys())) == (True, text, 5)


@pytest.mark.slow
def test_progress_after_the_question_does_not_erase_it(server, stack):
    server.fill(k=300, other=400_000)
    arguments = ["delete", "k:*", "--max-matches", "300", "--rate", "300", "-u", server.url]
    code, screen = on_a_terminal(stack, [*arguments, "--max-load", "10"], b"[y/N]", b"y\n")
    before_progress = screen.partition("[y/N]")[2].partition("deleted")[0]
    assert code == 0
    assert "\x1b[1A" not in before_progress  # cursor up


@pytest.mark.parametrize("scope", [(), ("--all-dbs",)])
def test_a_check_that_finds_violations_is_no_success(server, tmp_path, scope):
    (policy := tmp_path / "policy.toml").write_text('version = 1\nnamespaces = ["k"]')
    path = tmp_path / "check.prom"
    check = ("check", "--policy", policy, "--metrics-file", path, "-u", server.url, *scope)
    server.put("k:1")
    cli(*check)
    passed = metrics(path)
    server.put("stray:1", "stray:2")
    cli(*check, code=4)
    failed = metrics(path)
    name = ("last_success_timestamp_seconds",)
    assert failed[name] == passed[name] > 0
    assert (passed["violations",], failed["violations",]) == (0, 1)
    server.kill()
    cli(*check, code=1)
    assert ("violations",) not in metrics(path)
