import subprocess
import sys

import pytest

import keysweep
from bench.servers import until
from quirks import Quirk, unknown
from rig import cli, cli_json, one_line, spawn


def test_names_are_printed_once_and_stay_text(server):
    server.put("a:1", "a:é", b"a:\x1b[2J\n", "b")
    lines = cli("scan", "a:*", "a:1", "-u", server.url).stdout.splitlines()
    assert sorted(lines) == [r'"a:\x1b[2J\n"', "a:1", "a:é"]
    assert cli("scan", "-p", server.port, "--count").stdout == "4\n"
    assert sorted(cli_json("scan", "a:*", "-u", server.url)["keys"]) == sorted(lines)
    assert cli_json("scan", "z*", "-u", server.url)["keys"] == []


def test_a_table_that_shrinks_under_the_scan_repeats_no_key(server):
    server.fill(keep=2000, junk=200_000)
    pages = keysweep.scan(server.url).pages()
    names = []
    while len(names) < 60_000:
        names += next(pages)
    keysweep.delete(server.url, "junk:*")
    names += [name for page in pages for name in page]
    assert len(names) == len(set(names))
    assert server.keys() <= set(names)


def test_pages_that_repeat_names_are_counted_once(server, stack):
    server.fill(a=2000)
    last = []

    def stutter(command, forward):
        reply = forward(command)
        if command[0] == b"SCAN":
            reply, last[:] = [reply[0], last + reply[1]], reply[1]
        return reply

    url = stack.enter_context(Quirk(server, stutter)).url
    assert sorted(keysweep.scan(url)) == sorted(server.keys())
    assert keysweep.delete(url, "a:*", dry_run=True).matched == 2000


def test_a_closed_pipe_ends_it_quietly(server, stack):
    server.fill(a=200_000)
    process = spawn(stack, "scan", "-u", server.url)
    assert process.stdout.readline().startswith("a:")
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (0, "")


def test_a_full_disk_is_a_failure(server, stack):
    server.fill(a=10)
    try:
        full = stack.enter_context(open("/dev/full", "w"))  # noqa: SIM115
    except OSError:
        pytest.skip("no /dev/full here")
    process = spawn(stack, "scan", "-u", server.url, stdout=full)
    assert process.wait() == 1
    assert process.stderr.read() == "keysweep: cannot write the output: No space left on device\n"


def test_leaving_the_iterator_ends_the_scan(server):
    server.fill(a=100_000)
    assert next(iter(keysweep.scan(server.url))).startswith(b"a:")
    until(lambda: b"name=keysweep" not in server.call("CLIENT", "LIST"))


def test_a_limit_is_exit_3(server):
    server.fill(a=100)
    assert cli("scan", "-u", server.url, "--max-keys", 7, code=3).stdout.count("\n") == 7


def test_a_listing_that_loses_its_server_raises(server):
    server.fill(a=100_000)
    names = iter(keysweep.scan(server.url, pace=keysweep.Pace(max_stall=0.3)))
    next(names)
    server.kill()
    with pytest.raises(keysweep.IncompleteError, match=server.address):
        list(names)


@pytest.mark.parametrize("command", [["scan", "--count"], ["delete", "--yes"]])
def test_a_server_without_scan_is_an_error_not_zero_keys(server, stack, command):
    proxy = Quirk(server, lambda c, forward: unknown(c) if c[0] == b"SCAN" else forward(c))
    assert "SCAN" in one_line(*command, "a:*", "-u", stack.enter_context(proxy).url, code=1)


def test_the_largest_cursor_on_an_empty_page_goes_on(server, stack):
    server.put("a:1")
    largest = b"18446744073709551615"

    def answer(command, forward):
        if command[:2] == [b"SCAN", b"0"]:
            return [largest, []]
        if command[:2] == [b"SCAN", largest]:
            return forward([b"SCAN", b"0", b"COUNT", b"100"])
        return forward(command)

    url = stack.enter_context(Quirk(server, answer)).url
    assert cli_json("delete", "a:*", "-u", url, "--yes")["changed"] == 1


@pytest.mark.slow
def test_a_signal_ends_a_listing_that_nobody_reads(server, stack):
    server.fill(a=200_000)
    process = spawn(stack, "scan", "-u", server.url)
    process.stdout.readline()
    until(lambda: any(client["idle"] != "0" for client in server.redis.client_list()))
    process.terminate()
    assert process.wait() == 143
    assert process.stdout.read().endswith("\n")


def test_a_program_can_exit_with_a_listing_half_read(server):
    server.fill(a=200_000)
    program = f"import keysweep; names = iter(keysweep.scan({server.url!r})); next(names)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b""
