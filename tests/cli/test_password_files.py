"""A password file may hold a token that is renewed during a run."""

import json
import os
import subprocess

import pytest

from bench.servers import until
from rig import KEYSWEEP, spawn
from scene import SentinelServer


@pytest.mark.parametrize("meanwhile", ["missing", "empty", "half written"])
def test_a_renewed_token_is_used_for_the_next_login(server, stack, tmp_path, meanwhile):
    server.fill(a=1500)
    server.user("~* +@all")
    token = tmp_path / "token"
    token.write_text("pw\n")
    login = ["-p", server.port, "--user", "narrow", "--password-file", token]
    pace = ["--rate", 700, "--max-stall", "15s"]
    process = spawn(stack, "delete", "a:*", "-y", "--json", *login, *pace)
    until(lambda: server.redis.dbsize() < 1500)
    if meanwhile == "missing":
        token.unlink()
    else:
        token.write_text("" if meanwhile == "empty" else "r3new")
    server.call("ACL", "SETUSER", "narrow", "resetpass", ">r3newed")
    server.call("CLIENT", "KILL", "USER", "narrow")
    until(lambda: server.call("ACL", "LOG"))
    token.write_text("r3newed\n")
    out, err = process.communicate()
    assert (json.loads(out)["status"], server.redis.dbsize()) == ("complete", 0)
    assert "r3new" not in out + err


def test_the_sentinels_token_is_read_again_too(server, stack, tmp_path):
    server.fill(a=1500)
    settings = [f"sentinel monitor main 127.0.0.1 {server.port} 1", "user w on >old +@all"]
    sentinel = stack.enter_context(SentinelServer(server.program, *settings))
    token = tmp_path / "token"
    token.write_text("old")
    login = ["--sentinel", "main", "--sentinel-user", "w", "--sentinel-password-file", token]
    pace = ["--rate", 700, "--max-stall", "5s"]
    process = spawn(stack, "delete", "a:*", "-y", "-p", sentinel.port, *login, *pace)
    until(lambda: server.redis.dbsize() < 1500)
    token.write_text("new")
    sentinel.call("ACL", "SETUSER", "w", "resetpass", ">new")
    sentinel.call("CLIENT", "KILL", "USER", "w")
    assert (process.wait(), server.redis.dbsize()) == (0, 0)


def test_a_pipe_serves_every_login(server, stack):
    server.fill(a=1000)
    server.user("~* +@all")
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    os.write(writing, b"pw\n")
    os.close(writing)
    login = ["-u", server.url, "--user", "narrow", "--password-file"]
    counting = [*KEYSWEEP, "scan", "--count", *login, "/dev/stdin"]
    assert subprocess.check_output(counting, input=b"pw\n") == b"1000\n"
    arguments = ["delete", "a:*", "-y", "--rate", 700, *login, f"/dev/fd/{reading}"]
    process = spawn(stack, *arguments, pass_fds=[reading])
    until(lambda: server.redis.dbsize() < 1000)
    server.call("CLIENT", "KILL", "USER", "narrow")
    assert (process.wait(), server.redis.dbsize()) == (0, 0)
