"""What is typed is read exactly, or refused; and what the process is given may fail."""

import fcntl
import os
import pty
import resource
import signal
import subprocess
import termios

import pytest

from keysweep import RefusedError, Target
from rig import KEYSWEEP, cli, one_line, spawn


@pytest.mark.parametrize(
    "words",
    [
        "--ttl-over 30d --ttl-over 1h",
        "--max-keys=5 --max-keys 500",
        "-a one --pass two",
        "--progress plain --progress none",
    ],
)
def test_an_option_with_one_value_is_refused_twice(server, words):
    client = server.client()
    client.set("a:1", 1, ex=7200)
    line = one_line("delete", "a:*", "--yes", "-u", server.url, *words.split(), code=2)
    assert "can be given only once" in line
    assert client.exists("a:1")


@pytest.mark.parametrize(
    ("start", "is_tls", "port"),
    [
        ("shop.redis.cache.windows.net:6380", True, 6380),
        ("Shop.Redis.Cache.ChinaCloudApi.cn.:6380", True, 6380),
        ("shop.westus.redis.azure.net:10000", True, 10000),
        ("shop.westus.redis.azure.net", True, 10000),
        ("shop.westus.redisenterprise.cache.azure.net:10000", True, 10000),
        ("shop.westus.redis.azure.net:10000,ssl=False", False, 10000),
        ("shop.redis.cache.windows.net:6379", False, 6379),
        ("shop.redis.cache.windows.net", False, 6379),
        ("shop.redis.azure.net.example:6380", False, 6380),
    ],
)
def test_an_azure_host_turns_tls_on(start, is_tls, port):
    """Only parsed: nothing connects."""
    target = Target.from_url(f"{start},password=secret,abortConnect=False")
    assert (bool(target.tls), target.addresses[0].port) == (is_tls, port)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:pw@{}/2?pool_size=100&idle_timeout=180s&min_idle_conns=3&max_retries=2",
        "redis://:pw@{}/2?family=0&connectTimeout=10000&maxRetriesPerRequest=3",
        "tcp://{}?auth=pw&database=2&persistent=1&weight=1&read_timeout=2.5",
        "tcp://{}?auth[user]=narrow&auth[pass]=pw&database=2",
        "tcp://{}?auth[]=narrow&auth[]=pw&database=2",
    ],
)
def test_the_urls_of_other_clients_connect(server, url):
    server.client(db=2).set("a", 1)
    server.user("~* +@all")
    server.call("CONFIG", "SET", "requirepass", "pw")
    assert cli("scan", "-u", url.format(server.address)).stdout == "a\n"


def test_the_tls_scheme_of_php():
    assert Target.from_url("tls://h:6380?auth=pw").tls


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("tcp://h?prefix=shop:", "option number 1"),
        ("redis://h?keyPrefix=shop:", "option number 1"),
        ("tcp://h/1?database=2", "two different databases"),
        ("tcp://a?weight=1, tcp://b?weight=2", "`targets` file"),
    ],
)
def test_an_option_that_chooses_keys_or_servers_is_never_ignored(url, advice):
    with pytest.raises(RefusedError) as caught:
        Target.from_url(url)
    assert advice in caught.value.args[0]


@pytest.mark.parametrize("option", ["auth", "auth[pass]", "auth%5B%5D"])
def test_a_misplaced_php_url_does_not_show_its_password(option):
    assert "s3cr3t" not in one_line("runs", f"tcp://h?{option}=s3cr3t", code=2)
    assert "s3cr3t" not in one_line(f"tcp://h?{option}=s3cr3t", code=2)


@pytest.mark.parametrize("comment", ["  # ask ops@example.com", "\t#ask ops@example.com"])
def test_a_comment_in_a_targets_file_may_hold_anything(server, tmp_path, comment):
    server.put("a")
    (file := tmp_path / "targets").write_text(f"{server.url}{comment}\n")
    assert cli("scan", "--targets", file).stdout.split()[-1] == "a"


@pytest.mark.parametrize("line", ["redis://{} #s3cr3t@{}", "{},password=a #s3cr3t,ssl=True"])
def test_what_may_be_a_comment_or_a_password_is_refused(server, tmp_path, line):
    (file := tmp_path / "targets").write_text(line.format(server.address, server.address))
    complaint = one_line("scan", "--targets", file, code=2)
    assert "put a space after the #" in complaint
    assert "s3cr3t" not in complaint


@pytest.mark.parametrize("redirection", ["2>&-", "<&- 2>&-", "2</dev/null"])
def test_it_runs_with_standard_error_closed(server, redirection):
    server.fill(a=10)
    command = [*KEYSWEEP, "delete", "a:*", "--yes", "-u", server.url]
    done = subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "sh", *command], check=False)
    assert (done.returncode, server.keys()) == (0, set())


def on_a_terminal_that_hangs_up(stack, words, prompt, prepare):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*KEYSWEEP, *words],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=prepare,
        env=os.environ | {"TERM": "xterm"},
    )
    stack.callback(process.kill)
    os.close(theirs)
    screen = b""
    while prompt not in screen:
        screen += os.read(ours, 4096)
    os.close(ours)
    return process.wait(20)


def take_the_terminal():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        ("delete a:* --yes", b" deleted "),
        ("delete a:* --yes --json", b" deleted "),
        ("delete a:*", b"[y/N]"),
        ("scan", b"a:"),
    ],
)
@pytest.mark.parametrize(
    "prepare",
    [take_the_terminal, lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)],
    ids=["with a signal", "without"],
)
@pytest.mark.slow
def test_a_terminal_that_hangs_up_means_129(server, stack, words, prompt, prepare):
    server.fill(a=3000)
    words = [*words.split(), "--rate", "200", "-u", server.url]
    assert on_a_terminal_that_hangs_up(stack, words, prompt, prepare) == 129
    assert server.keys()


@pytest.mark.slow
def test_a_run_that_ignores_sighup_outlives_its_terminal(server, stack):
    server.fill(a=400)
    words = ["delete", "a:*", "--yes", "--rate", "200", "-u", server.url]
    code = on_a_terminal_that_hangs_up(
        stack, words, b" deleted ", lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    assert (code, server.keys()) == (0, set())


def test_a_thread_that_cannot_start_is_explained(server, stack):
    def leave_no_room_for_a_stack():
        resource.setrlimit(resource.RLIMIT_STACK, (8 << 30, 8 << 30))
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    process = spawn(stack, "scan", "-u", server.url, preexec_fn=leave_no_room_for_a_stack)
    complaint = process.communicate(timeout=20)[1]
    assert (process.returncode, "ulimit -u" in complaint, "bug" in complaint) == (1, True, False)


@pytest.mark.parametrize("flag", ["--exclude", "--backup", "--note"])
def test_an_option_that_lacks_its_value_does_not_swallow_the_next(server, flag):
    server.put("k:1")
    done = cli("delete", "k:*", flag, "--dry-run", "-y", "-u", server.url, code=2)
    assert f"{flag} needs a value" in done.stderr
    assert server.keys() == {b"k:1"}


def test_a_value_that_looks_like_an_option_can_be_given(server):
    server.put("--yes", "-1", "--no")
    cli("delete", "--exclude=--yes", "--exclude", "-1", "-y", "-u", server.url, "--", "-*")
    assert server.keys() == {b"--yes", b"-1"}


@pytest.mark.parametrize(
    "words", [["-n3"], ["-yn", "3"], ["--dryrun"], ["-dry-run"], ["--Dry-run"]]
)
def test_a_joined_or_mistyped_option_is_not_swallowed_either(server, words):
    server.put("k:1")
    done = cli("delete", "k:*", "--exclude", *words, "-y", "-u", server.url, code=2)
    assert "--exclude needs a value" in done.stderr
    assert server.keys() == {b"k:1"}


def test_a_glob_a_sentence_and_a_password_may_start_like_a_short_option(server):
    server.put("k:1")
    server.redis.execute_command("ACL", "SETUSER", "dashed", "on", ">-n3", "~*", "+@all")
    values = ["--exclude", "-new:*", "--note", "-n was wrong", "--user", "dashed", "-a", "-n3"]
    cli("delete", "k:*", *values, "-y", "-u", server.url)
    assert not server.keys()
