"""`keysweep lab` as a process: whom it serves, what it refuses and what it leaves."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lab_process import KEYS, LESSONS, Lab

from bench.servers import until
from rig import one_line


def connect_to(stack, port):
    """A connection that ends when its server does; the port could soon be someone else's."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    connection.sendall(b"PING\r\n")
    assert connection.recv(100) == b"+PONG\r\n"
    return connection


def test_only_its_own_page_is_served(lab):
    server = lab.server_of("ttls")
    server.set("witness", "x")
    action, wrong_token = f"{lab.path}ttls/restart", "/" + "A" * 22 + "/"
    rebound = f"lab.invalid:{lab.port}"
    for method, path, headers in (
        ("GET", "/", {}),
        ("GET", wrong_token, {}),
        ("GET", "/%C3%A9/", {}),
        ("GET", lab.path, {"Host": rebound}),
        ("POST", f"{wrong_token}ttls/restart", {}),
        ("POST", action, {"Origin": None}),
        ("POST", action, {"Origin": "null"}),
        ("POST", action, {"Origin": "http://127.0.0.1:1"}),
        ("POST", action, {"Host": rebound, "Origin": f"http://{rebound}"}),
        ("OPTIONS", action, {}),
        ("GET", action, {}),
    ):
        response = lab.request(method, path, "{}", **headers)
        assert response.status == 403, (method, path, headers)
        assert lab.path not in response.text
    assert server.exists("witness")
    lab.act("ttls/restart")
    assert not server.exists("witness")


def test_it_serves_its_own_files_under_a_strict_policy(lab):
    policy = lab.request("GET", lab.path).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert lab.request("GET", f"{lab.path}..%2Fsite.py").status == 404


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_listens_on_loopback(lab):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{lab.port:04X}")]
    assert listening == [f"0100007F:{lab.port:04X}"]


def test_only_fixed_actions_with_bounded_input(lab):
    for action in ("ttls/prepare", "ttls/perform", "ttls/__init__", "server/call"):
        lab.act(action, 404)
    good = {"command": "ttl", "key": "cart:42", "seconds": 5}
    lab.act("ttls/send", **good)
    for name, bad in (
        ("command", "FLUSHALL"),
        ("key", "cart:42 NX"),
        ("key", ["cart:42"]),
        ("seconds", 0),
        ("seconds", 10**9),
        ("seconds", True),
        ("seconds", "5"),
    ):
        assert name in lab.act("ttls/send", 400, **good | {name: bad})["error"]
    lab.act("ttls/send", 400, **good, port=1)
    lab.act("ttls/send", 400)
    lab.act("names/inspect", 400, name="x" * 2001)
    lab.act("names/inspect", 413, name="x" * 20_000)
    assert lab.act("names/inspect", name="\ud800:")["segments"] == ["?", '""']
    for body in (b"", b"[]", b"\xff", b"[" * 10_000):
        assert lab.request("POST", f"{lab.path}ttls/send", body).status == 400


def test_presses_from_many_tabs_take_turns(lab):
    lab.act("eviction/restart", policy="allkeys-lru")
    with ThreadPoolExecutor(8) as tabs:
        write = f"{lab.path}eviction/write"
        statuses = list(tabs.map(lambda _: lab.request("POST", write, "{}").status, range(30)))
    assert sorted(statuses) == [200] * 24 + [400] * 6
    kept = {key["name"] for key in lab.act("eviction/state")["table"] if key["status"] == "kept"}
    assert kept >= set(lab.server_of("eviction").keys())


def test_one_experiment_is_timed_at_a_time(lab):
    server = lab.server_of("freeing")
    process_id = server.info("server")["process_id"]
    os.kill(process_id, signal.SIGSTOP)  # so that its experiment cannot end yet
    try:
        lab.act("freeing/run", method="unlink")
        assert "another experiment" in lab.act("freeing/run", 400, method="del")["error"]
        assert "another experiment" in lab.act("storm/run", 400, method="storm")["error"]
    finally:
        os.kill(process_id, signal.SIGCONT)
    lab.wait_for_run("freeing", "unlink")
    assert not lab.act("storm/state")["busy"]


def test_it_opens_a_browser_and_takes_no_target(program, server, stack, tmp_path, monkeypatch):
    opened, browser = tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" >"{opened}.part" && mv "{opened}.part" "{opened}"\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("KEYSWEEP_URL", server.url)
    monkeypatch.setenv("KEYSWEEP_POLICY", str(tmp_path / "missing.toml"))
    monkeypatch.setenv("REDISCLI_AUTH", "not for the lab")
    connections = server.redis.info("stats")["total_connections_received"]
    lab = Lab(stack, program)
    lab.act("listing/run", method="keysweep", count=100)
    run = lab.wait_for_run("listing", "keysweep")
    assert (run["error"], run["found"]) == (None, KEYS // 2)
    assert server.redis.info("stats")["total_connections_received"] == connections
    assert not list((tmp_path / "state").rglob("*.*"))  # a long scan has a record while it runs
    until(opened.exists)
    assert opened.read_text().strip() == lab.url
    lab.process.terminate()
    lab.process.wait()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_in_mid_action_leaves_nothing(name, program, stack, own_tmp):
    number = getattr(signal, name)
    if signal.getsignal(number) == signal.SIG_IGN and name == "SIGHUP":
        pytest.skip("under nohup the lab rightly stays")
    lab = Lab(stack, program, "--no-browser", keys=4_000_000)
    connections = [connect_to(stack, lab.act(f"{lesson}/state")["port"]) for lesson in LESSONS]
    assert len(list(own_tmp.iterdir())) == len(LESSONS)
    lab.act("listing/run", method="keys", count=100)
    lab.process.send_signal(number)
    assert "Traceback" not in lab.process.communicate()[1]
    if name == "SIGKILL":
        until(lambda: not list(own_tmp.iterdir()))
    else:
        assert lab.process.returncode == 128 + number
        assert not list(own_tmp.iterdir())
    assert [connection.recv(1) for connection in connections] == [b""] * len(LESSONS)


def test_a_taken_port_is_refused(program, own_tmp):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in one_line("lab", "--server", program, "--port", port, code=2)
    assert not list(own_tmp.iterdir())


def test_without_the_extra_it_says_how_to_install_it():
    script = "import sys; sys.modules['aiohttp'] = None; import keysweep.cli.main as m; m.main()"
    done = subprocess.run([sys.executable, "-c", script, "lab"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install '.[lab]'" in done.stderr
