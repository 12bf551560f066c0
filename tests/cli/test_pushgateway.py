"""--pushgateway, against the real one; and the metrics about the keyspace."""

import base64
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

import keysweep
from bench.servers import until
from ports import free_port
from rig import cli, one_line

GET = Path(__file__).parents[2] / "scripts" / "get-pushgateway"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def gateway(stack, tmp_path):
    found = subprocess.run([GET], capture_output=True, text=True, check=False)
    if found.returncode == 3:  # not Debian
        pytest.skip(found.stderr)
    assert found.returncode == 0, found.stderr
    url = f"http://127.0.0.1:{free_port()}"
    flags = [f"--web.listen-address={url.removeprefix('http://')}", "--persistence.file="]
    stack.callback(stack.enter_context(subprocess.Popen([found.stdout.strip(), *flags])).kill)
    until(lambda: "pushgateway_build" in text_at(url))
    return url


def text_at(url):
    with (
        suppress(OSError),
        build_opener(ProxyHandler({})).open(f"{url}/metrics", timeout=5) as page,
    ):
        return page.read().decode()
    return ""


def samples(text, metric, by="name", **labels):
    return {
        sample.labels[by]: sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"keysweep_{metric}" and labels.items() <= sample.labels.items()
    }


def test_a_named_job_keeps_its_last_success_through_a_failure(server, gateway, tmp_path):
    server.fill(k=50, other=5)
    watched = ("-y", "--pushgateway", f"{gateway}/metrics/job/nightly", "-u", server.url)
    cli("delete", "k:*", *watched)
    text = text_at(gateway)
    assert samples(text, "keys", job="nightly", outcome="changed") == {"nightly": 50}
    succeeded_at = samples(text, "last_success_timestamp_seconds")
    assert succeeded_at["nightly"] >= samples(text, "start_timestamp_seconds")["nightly"]

    cli("delete", "other:*", "--password-file", tmp_path / "lost", *watched, code=2)
    text = text_at(gateway)
    assert samples(text, "status", status="refused") == {"nightly": 1}
    assert samples(text, "status", status="complete") == {"nightly": 0}
    assert samples(text, "last_success_timestamp_seconds") == succeeded_at


def test_jobs_with_no_name_go_by_their_database(server, gateway, tmp_path):
    server.fill(k=5)
    watched = ("--pushgateway", gateway, "-u", server.url)
    cli("audit", "--password-file", tmp_path / "lost", *watched, code=2)
    assert samples(text_at(gateway), "status", status="refused") == {"": 1}
    cli("audit", *watched)
    keysweep.audit(f"redis://{server.address}/3", pushgateway=gateway)
    text = text_at(gateway)
    names = {server.address: 1, f"{server.address}/3": 1}
    assert samples(text, "status", status="complete") == names
    assert samples(text, "prefix_keys", "prefix", name=server.address) == {"k:": 5, "other": 0}


def test_an_audit_gives_its_largest_prefixes_and_no_id(server, tmp_path):
    with server.redis.pipeline(transaction=False) as pipe:
        for n in range(200):
            pipe.set(f"session:{n + 10**30:032x}", "x" * 500, ex=3600 if n % 2 else None)
            pipe.set(f"{n + 10**30:032x}:cart", "x" * 200)
        for letter in "abcdefghijklmnopqrstuvwxyz":
            pipe.mset({f"team{letter}:one": 1, f"team{letter}:two": 2})
        pipe.mset({"alice:avatar": "x" * 50_000, "secret-token": "x" * 50_000})
        pipe.execute()
    cli("audit", "--full", "--metrics-file", tmp_path / "a.prom", "-u", server.url)
    text = (tmp_path / "a.prom").read_text()
    keys, size, lasting = (
        samples(text, f"prefix_{name}", "prefix") for name in ("keys", "bytes", "no_ttl_bytes")
    )
    assert (keys["session:"], sum(keys.values())) == (200, 454)
    assert len(keys) <= 21
    assert lasting["session:"] == pytest.approx(size["session:"] / 2, rel=0.1)
    assert not any(word in text for word in ("alice", "secret", f"{10**30:032x}"[:12]))


def test_a_gateway_that_refuses_gets_a_note_and_its_password_is_not_shown(server, stack):
    logins = []

    class Refusing(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            logins.append(self.headers["Authorization"])
            self.send_error(401)

        do_POST = do_PUT

    web = stack.enter_context(HTTPServer(("127.0.0.1", 0), Refusing))
    threading.Thread(target=web.serve_forever, daemon=True).start()
    stack.callback(web.shutdown)
    server.fill(k=5)
    url = f"http://ops:hunter%402@127.0.0.1:{web.server_port}"
    done = cli("delete", "k:*", "-y", "--json", "--pushgateway", url, "-u", server.url)
    assert "could not be sent to the Pushgateway: Unauthorized" in done.stderr
    assert set(logins) == {f"Basic {base64.b64encode(b'ops:hunter@2').decode()}"}
    assert "hunter" not in done.stdout + done.stderr
    assert not server.keys()


def test_a_wrong_url_refuses_the_run(server):
    server.fill(k=5)
    for url in ("ftp://ops:hunter2@127.0.0.1", "http://127.0.0.1:1/metrics"):
        complaint = one_line("delete", "k:*", "-y", "--pushgateway", url, "-u", server.url, code=2)
        assert "takes a URL" in complaint
        assert "hunter" not in complaint
    assert len(server.keys()) == 5
