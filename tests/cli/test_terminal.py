"""The command line on a terminal, and the commands that need no target."""

import os
import re

import pytest

from bench.servers import until
from rig import on_a_terminal, one_line, spawn


@pytest.mark.parametrize(
    ("answer", "code", "left"), [(b"y\n", 0, 0), (b"\n", 2, 500), (b"\x04", 2, 500)]
)
def test_it_asks_and_only_yes_deletes(server, stack, answer, code, left):
    server.fill(a=500)
    arguments = ["delete", "a:*", "-u", server.url, "--rate", "500"]
    exited, screen = on_a_terminal(stack, arguments, b"[y/N]", answer)
    assert (exited, server.redis.dbsize()) == (code, left)
    assert ("baseline" in screen) == (left == 0)


@pytest.mark.parametrize(
    ("arguments", "question"),
    [
        (["delete", "a:*", "--exclude", "a:1"], "Delete 4 keys (a:*, except a:1) in db 0 of {}?"),
        (["delete", "a:*", "--max-keys", "2"], "Delete up to 2 of 5 keys (a:*) in db 0 of {}?"),
        (["expire", "a:*", "--ttl", "8h"], "Set a TTL of 8h on 5 keys (a:*) in db 0 of {}?"),
        (["flush", "-n", "0"], "Flush 8 keys (every key in the database) in db 0 of {}?"),
    ],
)
def test_the_question_says_what_how_many_and_where(server, stack, arguments, question):
    server.fill(a=5, b=3)
    _, screen = on_a_terminal(stack, [*arguments, "-u", server.url], b"[y/N]", b"n\n")
    words = re.sub(r"\x1b\[[\d;]*m", "", screen).split()
    assert f"{question.format(server.address)} [y/N]" in " ".join(words)


def test_askpass(start, stack):
    server = start("requirepass hush")
    arguments = ["scan", "--count", "-u", server.url, "--askpass"]
    exited, screen = on_a_terminal(stack, arguments, b"Password:", b"hush\n")
    assert exited == 0
    assert "hush" not in screen


def test_the_demo_draws_both_and_leaves_nothing(program, own_tmp, state_dir, stack):
    picture, _ = spawn(stack, "demo", "--server", program, "--keys", 40_000).communicate()
    assert picture.count("20,000 in") == 2
    assert "KEYS + DEL" in picture
    assert "█" in picture
    assert not list(own_tmp.iterdir())
    assert not state_dir.exists()


def test_an_interrupted_demo_leaves_nothing(program, own_tmp, stack):
    process = spawn(stack, "demo", "--server", program)
    port = process.stderr.readline().split()[-1]
    process.terminate()
    assert process.wait() == 143
    until(lambda: not list(own_tmp.iterdir()))
    assert "nothing listens" in one_line("scan", "-p", port, code=1)


def test_the_demo_says_how_to_get_a_server():
    assert "--server" in one_line("demo", code=2, env=os.environ | {"PATH": "/nowhere"})
