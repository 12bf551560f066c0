"""Narrow ACL users, services that differ from a plain server, and TLS."""

import asyncio
from contextlib import suppress

import pytest
import redis
import trustme
import valkey

import keysweep
from bench.servers import form_cluster
from ports import free_port
from quirks import HANG_UP, Quirk, unknown
from rig import Server, cli, cli_json, one_line


def test_missing_throttles_are_reported_once(server):
    server.fill(session=3000)
    done = cli("delete", "session:*", "-y", "-u", server.user("~* +scan +unlink"))
    assert done.stderr.count("replica lag") == done.stderr.count("TIME is not available") == 1


def test_one_denied_key_does_not_stop_the_other_deletes(server):
    server.fill(app1=500)
    server.put("app2:a")
    done = cli("delete", "app*", "-y", "-u", server.user("~app1:* +@all -@dangerous"), code=3)
    assert "replica lag" in done.stderr
    assert "501 = 500 deleted + 0 already gone + 1 failed (denied by the ACL)" in done.stdout
    assert server.keys() == {b"app2:a"}


def test_a_service_that_looks_standalone_and_answers_crossslot(server, stack):
    server.fill(session=2000, user=10)

    def sharded(command, forward):
        if command[0] == b"UNLINK" and len(command) > 2:
            return Exception("CROSSSLOT Keys in request don't hash to the same slot")
        return forward(command)

    assert (
        cli_json(
            "delete", "session:*", "-y", "-u", stack.enter_context(Quirk(server, sharded)).url
        )["changed"]
        == 2000
    )
    assert server.redis.dbsize() == 10


def test_twemproxy_is_named_as_the_cause(server, stack):
    proxy = Quirk(server, lambda c, forward: forward(c) if c[0] in (b"PING", b"GET") else HANG_UP)
    complaint = one_line("scan", "-u", stack.enter_context(proxy).url, code=1)
    assert "each server behind the proxy" in complaint
    assert "--tls" not in complaint


def test_a_service_that_knows_only_scan_and_unlink(server, stack):
    server.fill(session=2000, user=10)
    proxy = Quirk(
        server, lambda c, forward: forward(c) if c[0] in (b"SCAN", b"UNLINK") else unknown(c)
    )
    assert (
        cli_json("delete", "session:*", "-y", "-u", stack.enter_context(proxy).url)["changed"]
        == 2000
    )


def test_a_shard_that_hides_even_hello_is_detected(cluster, stack):
    cluster.fill(session=100)
    proxy = Quirk(
        cluster.nodes[0],
        lambda c, forward: unknown(c) if c[0] in (b"INFO", b"HELLO", b"CLUSTER") else forward(c),
    )
    assert "one shard" in one_line("scan", "-u", stack.enter_context(proxy).url, code=2)


@pytest.fixture
def pem(tmp_path):
    authority = trustme.CA()
    files = {name: tmp_path / f"{name}.pem" for name in ("ca", "server", "client")}
    authority.cert_pem.write_to_path(files["ca"])
    for name, host in (("server", "localhost"), ("client", "operator")):
        authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(files[name])
    return files


def tls_settings(pem, port):
    return [
        f"tls-port {port}",
        f"tls-cert-file {pem['server']}",
        f"tls-key-file {pem['server']}",
        f"tls-ca-cert-file {pem['ca']}",
    ]


@pytest.fixture
def needs_tls(server):
    if not server.call("CONFIG", "GET", "tls-port"):
        pytest.skip("this build has no TLS")


def test_mutual_tls(needs_tls, start, pem):
    port = free_port()
    server = start(*tls_settings(pem, port))
    server.fill(session=3000)
    url, trust, identity = (
        f"rediss://127.0.0.1:{port}",
        ["--cacert", pem["ca"]],
        ["--cert", pem["client"]],
    )
    name = ["--sni", "localhost"]
    assert "--tls" in one_line("scan", "-p", port, code=1)
    assert "--cacert" in one_line("scan", "-u", url, *identity, *name, code=1)
    assert "--sni" in one_line("scan", "-u", url, *trust, *identity, code=1)
    assert "--sni" in one_line(
        "scan", "-u", url, *trust, *identity, "--sni", "other.example", code=1
    )
    assert "--cert" in one_line("scan", "-u", url, *trust, *name, code=1)
    assert cli("scan", "--count", "-p", port, *identity, "--insecure").stdout == "3000\n"
    client = redis.Redis(
        "127.0.0.1",
        port,
        ssl=True,
        ssl_ca_certs=pem["ca"],
        ssl_certfile=pem["client"],
        ssl_check_hostname=False,
    )
    assert keysweep.scan(client).count().matched == 3000
    assert (
        cli_json("delete", "session:*", "-y", "-u", url, *trust, *identity, *name)["changed"]
        == 3000
    )


def test_tls_options_in_a_url(needs_tls, start, pem):
    port = free_port()
    start(*tls_settings(pem, port), "tls-auth-clients no").put("a:1")
    heroku, by_address = f"rediss://localhost:{port}", f"rediss://127.0.0.1:{port}"
    trusting = f"{by_address}?ssl_ca_certs={pem['ca']}"
    for way in (
        [f"{heroku}?ssl_cert_reqs=none"],
        [f"{heroku}?ssl_cert_reqs=none", "--tls"],
        [f"{trusting}&ssl_check_hostname=false"],
        [trusting, "--sni", "localhost"],
        [f"127.0.0.1:{port},ssl=True,sslHost=localhost", "--cacert", pem["ca"]],
    ):
        assert cli("scan", "-u", *way).stdout == "a:1\n"
    for way in (
        [trusting],
        [f"{heroku}?ssl_check_hostname=false"],
        [f"{by_address}?ssl_cert_reqs=none", "--cacert", pem["ca"]],
    ):
        assert "not trusted" in one_line("scan", "-u", *way, code=1)


def test_a_tls_connection_is_kept_until_a_certificate_file_changes(needs_tls, start, pem):
    port = free_port()
    server = start(*tls_settings(pem, port), "tls-auth-clients no")
    url = f"rediss://localhost:{port}?ssl_ca_certs={pem['ca']}"
    targets = (url, redis.Redis.from_url(url))
    for target in targets * 3:
        assert keysweep.delete(target, "a:*")
    assert server.call("CLIENT", "LIST").count(b" name=keysweep ") == 2
    trustme.CA().cert_pem.write_to_path(pem["ca"])
    for target in targets:
        with pytest.raises(keysweep.FailedError, match="not trusted"):
            keysweep.delete(target, "a:*")


def test_the_tls_checks_of_a_client_are_applied(needs_tls, start, pem):
    port = free_port()
    start(*tls_settings(pem, port)).put("a:1")

    def count(host, **options):
        client = redis.Redis(host, port, ssl=True, ssl_certfile=pem["client"], **options)
        return keysweep.scan(client).count().matched

    trusted = {"ssl_ca_data": pem["ca"].read_text(), "ssl_check_hostname": True}
    assert count("localhost", **trusted) == 1
    assert count("127.0.0.1", ssl_cert_reqs="none", ssl_check_hostname=False) == 1
    with pytest.raises(keysweep.FailedError, match="mismatch"):
        count("127.0.0.1", **trusted)
    with pytest.raises(keysweep.FailedError, match="not trusted"):
        count("localhost")


def test_the_tls_checks_of_asyncio_and_valkey_clients_are_applied(needs_tls, start, pem):
    port = free_port()
    start(*tls_settings(pem, port), "tls-auth-clients no").put("a:1")

    def count(library, host, **options):
        client = library.Redis(host=host, port=port, ssl=True, **options)
        return asyncio.run(keysweep.aio.scan(client).count()).matched

    trusted = {"ssl_ca_certs": str(pem["ca"]), "ssl_check_hostname": True}
    for library in (redis.asyncio, valkey, valkey.asyncio):
        assert count(library, "localhost", **trusted) == 1
        with pytest.raises(keysweep.FailedError, match="mismatch"):
            count(library, "127.0.0.1", **trusted)


def test_tls_in_a_cluster_whose_certificate_names_a_host(needs_tls, program, stack, pem):
    nodes = []
    for _ in range(3):
        port = free_port()
        settings = ["cluster-enabled yes", "tls-cluster yes", *tls_settings(pem, port)]
        nodes.append((stack.enter_context(Server(program, *settings)), port))
    form_cluster([node for node, _ in nodes], ports=[port for _, port in nodes])
    for number in range(300):
        for node, _ in nodes:
            with suppress(redis.ResponseError):  # only its owner takes it
                node.redis.set(f"session:{number}", 1)
    # The name that was typed is on the certificate; the addresses that discovery gives are not.
    options = [
        "-u",
        f"rediss://localhost:{nodes[0][1]}",
        "--cacert",
        pem["ca"],
        "--cert",
        pem["client"],
    ]
    assert "--sni" in one_line("delete", "session:*", "-y", *options, code=1)
    assert cli_json("delete", "session:*", "-y", *options, "--sni", "localhost")["changed"] == 300


def test_a_cluster_from_a_unix_socket(start_cluster):
    cluster = start_cluster("unixsocket node.sock")
    cluster.fill(session=300)
    socket = cluster.nodes[1].folder / "node.sock"
    assert cli_json("delete", "session:*", "-y", "-s", socket)["changed"] == 300
