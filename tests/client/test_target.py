import pytest

from keysweep import Address, Login, RefusedError, Sentinel, Target
from ports import free_port
from quirks import Quirk, unknown
from rig import cli, cli_json, one_line

SECRET = "s3cr3t"


def test_urls():
    target = Target.from_url("valkeys://ann:p%40ss@[::1]:7000/3")
    assert (target.addresses, target.db) == ((Address("::1", 7000),), 3)
    assert (target.login, bool(target.tls)) == (Login("ann", "p@ss"), True)
    assert "p@ss" not in repr(target)
    assert Target.from_url("unix://:pw@/run/r.sock?db=2").addresses == (
        Address("/run/r.sock", None),
    )
    sentinels = Target.from_url("redis://a,b:5", sentinel=Sentinel("main")).addresses
    assert sentinels == (Address("a", 26379), Address("b", 5))


@pytest.mark.parametrize(
    "url",
    [
        "redis://h/1/2",
        "redis://h/abc",
        "redis://h/-1",
        "redis://h/1?db=2",
        "redis://h?dbb=1",
        "redis://",
        "redis://h:0",
        "redis://h:99999",
        "redis://a,b",
        "h:7000",
        "unix://r.sock",
        f"redis://:{SECRET}#x@h",
        f"redis://:{SECRET}/x@h",
        f"redis://:{SECRET}?x@h",
        f"redis://user:{SECRET}",
        f"http://:{SECRET}@h",
    ],
)
def test_doubtful_urls_are_refused_without_being_quoted(url):
    with pytest.raises(RefusedError) as refusal:
        Target.from_url(url)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-u", "{url}/1/2"], "one number"),
        (["-u", "{url}/5", "-n", "0"], "database 5"),
        (["-u", f"redis://:{SECRET}#{SECRET}@{{address}}"], "'#'"),
        (["-u", "{url}", "-p", "1"], "one way"),
        ([], "KEYSWEEP_URL"),
        (["-u", "{url}", "-n", "3", "-n", "0"], "only once"),
        (["-s", f"redis://:{SECRET}@{{address}}"], "with -u"),
        (["-u", "{url}", "--exclude", "a:1", "a:2"], "repeat --exclude"),
        (["-u", "{url}", "--exclude", r"a:App\User"], "double it"),
        (["-u", "{url}", "--regex", "[[:digit:]]"], "--regex"),
        (["-u", "{url}", "--larger-than", "huge"], "10MB"),
        (["-u", "{url}", f"redis://:{SECRET}@{{address}}"], "-u before it"),
        (["-u", "{url}", "a["], "never closed"),
        (["-u", "{url}", "--regex", "("], "--regex"),
        (["-u", "{url}", "--type", "set", "--type", "hash"], "only once"),
        (["-u", "{url}", "--max-time", "soon"], "90s"),
        (["-u", "{url}", "--max-latency", "1"], "not a duration"),
        (["-u", "{url}", "--rate", "fast"], "--rate"),
        (["-u", "{url}", "--dryrun"], "--dry-run"),
        (["-u", "{url}", "--cacert", "/nowhere.pem"], "--cacert"),
        (["-u", "{url}", "--password-file", "/nowhere"], "password file"),
        (["-u", "{url}", "--map-address", "a"], "--map-address"),
    ],
)
def test_bad_usage_is_one_line_before_any_connection(server, arguments, cause):
    connections = server.redis.info()["total_connections_received"]
    arguments = [a.format(url=server.url, address=server.address) for a in arguments]
    complaint = one_line("delete", "a:*", "--yes", *arguments, code=2)
    assert cause in complaint
    assert SECRET not in complaint
    assert server.redis.info()["total_connections_received"] == connections


def test_an_unreachable_server_is_one_line_and_one_json_object():
    url = f"redis://:{SECRET}@127.0.0.1:{free_port()}"
    complaint = one_line("delete", "a:*", "--yes", "-u", url, code=1)
    assert "nothing listens" in complaint
    assert SECRET not in complaint
    assert cli_json("scan", "-u", url, code=1)["status"] == "failed"
    assert cli_json("delete", "*", "-u", url, code=2)["status"] == "refused"


def test_a_misplaced_url_is_not_echoed_with_its_password():
    assert SECRET not in one_line(f"redis://:{SECRET}@127.0.0.1:1", "scan", code=2)


def test_every_way_to_give_a_password(start, tmp_path, monkeypatch):
    server = start(f"requirepass {SECRET}")
    server.client(password=SECRET).set("a", 1)
    saved = tmp_path / "password"
    saved.write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n\r\n")
    for way in (
        ["-u", f"redis://:{SECRET}@{server.address}"],
        ["-u", f"valkey://default:{SECRET}@{server.address}"],
        ["-h", "127.0.0.1", "-p", server.port, "-a", SECRET],
        ["-p", server.port, "--user", "default", "--password-file", saved],
    ):
        assert cli("scan", *way).stdout == "a\n"
    assert "needs a password" in one_line("scan", "-u", server.url, code=1)
    complaint = one_line("delete", "a*", "-y", "-u", server.url, "-a", "wr0ng", code=1)
    assert "rejected" in complaint
    assert "wr0ng" not in complaint
    monkeypatch.setenv("REDISCLI_AUTH", SECRET)
    monkeypatch.setenv("KEYSWEEP_URL", server.url)
    assert cli("scan").stdout == "a\n"


def test_a_server_that_echoes_the_password_does_not_leak_it(server, stack):
    proxy = stack.enter_context(Quirk(server, lambda command, forward: unknown(command)))
    assert SECRET not in one_line("scan", "-u", proxy.url, "-a", SECRET, code=1)


def test_a_password_for_a_server_that_has_none(server):
    assert "has no password" in one_line("scan", "-u", server.url, "-a", SECRET, code=1)


def test_a_proxy_whose_auth_takes_no_user_name(server, stack):
    server.put("a:1")

    def answer(command, forward):
        if command[0] != b"AUTH":
            return forward(command)
        if command[1:] == [SECRET.encode()]:
            return b"OK"
        return Exception("ERR wrong number of arguments for 'auth' command")

    url = stack.enter_context(Quirk(server, answer)).url
    assert cli("scan", "-u", url, "--user", "ann", "-a", SECRET).stdout == "a:1\n"


def test_a_database_that_does_not_exist(server):
    assert "database 99" in one_line("scan", "-u", server.url, "-n", 99, code=1)


def test_a_server_that_ignores_select_is_refused(server, stack):
    server.put("a:1")
    proxy = Quirk(server, lambda c, forward: b"OK" if c[0] == b"SELECT" else forward(c))
    url = stack.enter_context(proxy).url
    assert "ignores SELECT" in one_line("delete", "a:*", "-y", "-u", url + "/3", code=2)
    assert server.redis.dbsize() == 1


def test_a_unix_socket(start):
    server = start("unixsocket redis.sock")
    server.client(db=1).mset({"a:1": 1, "a:2": 1})
    path = server.folder / "redis.sock"
    assert cli("scan", "--count", "-s", path, "-n", 1).stdout == "2\n"
    assert cli_json("delete", "a:*", "-y", "-u", f"unix://{path}?db=1")["changed"] == 2


@pytest.mark.parametrize("read_only", ["yes", "no"])
def test_a_replica_is_read_but_never_changed(server, stack, read_only):
    server.put("a:1")
    replica = server.replica(stack, f"replica-read-only {read_only}")
    assert server.address in one_line("delete", "a:*", "-y", "-u", replica.url, code=2)
    assert cli("scan", "-u", replica.url).stdout == "a:1\n"
