"""However a command ends, it gives a message and, with --json, exactly one object."""

import json
import os
import signal
import subprocess
import sys

import pytest

from rig import cli, one_line

# The real command line and the real call, with a fault once keys have been handled.
WITH_A_FAULT = """
import signal, time
import keysweep
from keysweep.cli.main import main
from keysweep.cli.views.outcome import outcome

def faulty(progress, keep=outcome.keep_progress):
    keep(progress)
    if progress.matched >= 100 and not seen:
        seen.append(progress)
        {fault}

seen = []
outcome.keep_progress = faulty
main()
"""
CTRL_C = "signal.raise_signal(signal.SIGINT)"


def run(program, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    done = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert "s3cr3t" not in f"{done.stdout}{done.stderr}"
    return done


def with_a_fault(server, fault, call, *arguments):
    server.fill(a=3000)
    server.redis.sadd("big", *range(3000))
    program = WITH_A_FAULT.format(fault=fault)
    return run(program, call, *arguments, "-u", server.url, "--rate", 1000, "--json")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('s3cr3t')", "ValueError"),
        ("raise OSError(24, 's3cr3t', 's3cr3t')", "Too many open files"),
        ("raise MemoryError", "out of memory"),
        ("raise keysweep.RefusedError('too late to refuse')", "too late"),
    ],
)
def test_a_failure_in_a_run_gives_the_counts_so_far(server, fault, cause):
    done = with_a_fault(server, fault, "delete", "a:*", "-y")
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (1, "failed")
    assert 100 <= result["changed"] <= 3000 - len(server.keys("a:*"))
    assert cause in result["reason"]
    assert f"{result['reason']}. Changed so far: {result['changed']:,}" in done.stderr


@pytest.mark.parametrize(
    "command", [["scan"], ["members", "big"], ["audit", "--full"], ["check", "--policy"]]
)
def test_a_failure_while_reading_is_one_object(server, tmp_path, command):
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nnamespaces = ["a"]\n')
    command = [*command, policy] if command[0] == "check" else command
    done = with_a_fault(server, "raise KeyError('s3cr3t')", *command)
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (1, "failed")
    assert result["matched"] >= 100


@pytest.mark.parametrize("command", [["delete", "a:*", "-y"], ["scan"]])
@pytest.mark.parametrize("fault", [f"{CTRL_C}; {CTRL_C}", f"{CTRL_C}; time.sleep(60)"])
def test_a_second_ctrl_c_and_a_run_that_will_not_stop(server, command, fault):
    done = with_a_fault(server, fault, *command)
    result = json.loads(done.stdout)
    assert done.returncode == 128 + signal.SIGINT
    assert (result["status"], result["cancelled"]) == ("incomplete", True)
    assert result["matched"] >= 100
    assert "interrupted" in done.stderr


def test_a_failure_of_the_guard_is_one_object(server):
    program = (
        "import hiredis; from keysweep.cli.main import main\n"
        "def broken(**_): raise RuntimeError('s3cr3t')\n"
        "hiredis.Reader = broken; main()"
    )
    done = run(program, "guard", "-u", server.url, "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "failed")


def test_a_page_that_cannot_be_written_is_reported_in_the_one_object(server, tmp_path):
    server.fill(a=5)
    page = tmp_path / "page.html"
    done = cli("audit", "-u", server.url, "--json", "--html", page, code=1, max_file_bytes=12_000)
    result = json.loads(done.stdout)
    assert (result["status"], result["tree"]["keys"]) == ("failed", 5)
    assert "--html" in result["reason"]
    assert not page.exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full here")
def test_one_full_stream_does_not_silence_the_other(server, stack):
    full = stack.enter_context(open("/dev/full", "w"))  # noqa: SIM115
    command = [sys.executable, "-m", "keysweep", "delete", "a:*", "-y", "--json", "-u", server.url]
    server.fill(a=7)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=full)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "failed")
    done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "No space left on device. Changed so far: 7" in done.stderr


@pytest.mark.parametrize("words", [["delete", "--nonsense"], ["nonsense"], ["scan", "--rate=x"]])
def test_bad_usage_is_one_object(words):
    assert json.loads(cli(*words, "--json", code=2).stdout)["status"] == "refused"


@pytest.mark.parametrize(
    "option",
    ["--backup", "--user", "--keys-from", "--password-file", "--cacert", "--sni", "--policy"],
)
def test_an_empty_option_is_refused(server, option):
    server.put("a:1")
    for words in ([option, ""], [f"{option}="]):
        complaint = one_line("delete", "a:*", "-y", "-u", server.url, *words, code=2)
        assert f"{option} is empty" in complaint
    assert server.keys() == {b"a:1"}


def test_an_empty_variable_is_refused(server, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nnamespaces = ["a"]\n')
    empty = os.environ | {"KEYSWEEP_URL": "", "KEYSWEEP_POLICY": ""}
    assert "KEYSWEEP_URL is set but empty" in one_line("scan", code=2, env=empty)
    for given in ([], ["--policy", policy]):
        complaint = one_line("check", "-u", server.url, *given, code=2, env=empty)
        assert "KEYSWEEP_POLICY is set but empty" in complaint


@pytest.mark.parametrize(
    ("rss", "words"), [(None, "not known"), (0, "unchanged"), (2 << 20, "fell by about 2")]
)
def test_used_memory_and_rss_are_shown_apart(server, rss, words):
    program = (
        "import dataclasses; from keysweep.cli import runs; from keysweep.cli.main import main\n"
        "runs.sweep = lambda spec, sweep=runs.sweep: dataclasses.replace(\n"
        f"    sweep(spec), freed_bytes=9 << 20, rss_freed_bytes={rss})\n"
        "main()"
    )
    summary = run(program, "delete", "a:*", "-y", "-u", server.url).stdout
    *_, used, resident, _record = summary.splitlines()
    assert used.split()[:2] == ["used", "memory"]
    assert "fell by about 9" in used
    assert resident.split()[0] == "RSS"
    assert words in resident


def test_an_ascii_locale_does_not_end_a_report(server):
    server.put("caf\u00e9:1", "caf\u00e9:2:x", "b:1")
    program = "from keysweep.cli.main import main; main()"
    done = run(program, "audit", "-u", server.url, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "caf\u00e9" in done.stdout) == (0, True)
