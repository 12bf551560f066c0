"""What people see of the options: numbers as typed, help, signatures and advice."""

import inspect
import subprocess
import sys

import pytest

import keysweep


def run(*arguments):
    command = [sys.executable, "-m", "keysweep", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_number_may_have_underscores(server):
    server.fill(k=5)
    done = run("delete", "k:*", "--rate", "1_000", "--max-keys", "1_000", "-y", "-u", server.url)
    assert (done.returncode, server.keys()) == (0, set())


@pytest.mark.parametrize("text", ["x", "nan"])
def test_a_bad_number_is_shown_with_its_long_flag(server, text):
    assert f"--db takes a number, not {text}" in run("scan", "--db", text, "-u", server.url).stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [("expire", "would get a TTL"), ("restore", "be restored"), ("members", "--delete would")],
)
def test_the_help_says_what_a_dry_run_counts(name, words):
    assert words in " ".join(run(name, "--help").stdout.split("\n  --dry-run")[1].split()[:12])


def test_a_selection_names_its_filters():
    parameters = inspect.signature(keysweep.Selection).parameters
    assert {"type", "idle_over", "value_lacks"} <= parameters.keys()
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())


def test_the_library_says_how_it_saves_an_audit(server, tmp_path):
    (path := tmp_path / "keys.txt").write_text("k:1\n")
    with pytest.raises(keysweep.RefusedError, match="not a saved audit") as refusal:
        keysweep.audit(server.url, since=path)
    assert "--json" not in str(refusal.value)
