import re
import threading

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, Selection
from quirks import Quirk, changes_keys
from rig import Midway, cli, cli_json, one_line

WRITES = {"unlink", "del", "eval", "evalsha", "set", "expire", "flushdb"}


@pytest.mark.parametrize(
    ("goes", "stays", "arguments"),
    [
        ([b"tmp:a b", b'tmp:"q"', b"tmp:x\ny"], [b"b", b"y"], ["tmp:*"]),
        ([b"cp\x00\x01a"], [b"cp"], ["--quoted-input", "--prefix", r"cp\x00"]),
        ([b"cp\x00\x01a"], [b"cp"], ["--quoted-input", r'"cp\x00*"']),
        ([b"\xff\xfe:1"], [b"\xff:1"], [b"\xff\xfe:*"]),
        ([b"app[1]:a"], [b"app1:a"], ["--prefix", "app[1]:"]),
        (
            [b"abc:1", b"def:1"],
            [b"abc:keep", b"qwe:1"],
            ["abc:*", "abc:1*", "def:*", "--exclude", "*:keep"],
        ),
        ([b"u:12"], [b"u:1a", b"v:12"], ["u:*", "--regex", r":\d+$"]),
        ([b"a", b""], [b"keep"], ["--all", "--exclude", "keep"]),
    ],
)
@pytest.mark.promise(1)
def test_exactly_the_selection_goes(server, goes, stays, arguments):
    server.put(*goes, *stays)
    result = cli_json("delete", *arguments, "-u", server.url, "--yes")
    assert (result["status"], result["matched"], result["changed"]) == (
        "complete",
        len(goes),
        len(goes),
    )
    assert server.keys() == set(stays)


def test_several_patterns_take_one_pass(server, stack):
    server.fill(a=300, b=300, c=300)
    cursors = []

    def watch(command, forward):
        if command[0] == b"SCAN":
            cursors.append(command[1])
        return forward(command)

    proxy = stack.enter_context(Quirk(server, watch))
    assert keysweep.scan(proxy.url, Selection("a:*", "b:*", "a:1*")).count().matched == 600
    assert cursors.count(b"0") == 1


@pytest.mark.parametrize("arguments", [[""], ["*"], ["--prefix", ""], [], ["a:*", "--exclude", ""]])
def test_an_unset_shell_variable_is_refused(server, arguments):
    server.put("a:1", "")
    one_line("delete", *arguments, "-u", server.url, "--yes", code=2)
    assert server.redis.dbsize() == 2


def test_without_a_terminal_or_yes_it_refuses_at_once(server):
    server.put("a:1")
    assert "--yes" in one_line("delete", "a:*", "-u", server.url, input="y\n", code=2)
    assert "scan" not in server.calls()


def test_a_large_keyspace_and_its_summary(server):
    server.fill(session=60_000, user=60_000)
    done = cli("delete", "session:*", "-u", server.url, "--yes")
    assert "Deleted 60,000 keys." in done.stdout
    assert "60,000 = 60,000 deleted + 0 already gone" in done.stdout
    assert "slowest batch" in done.stdout
    assert re.search(r"used memory +fell by about [\d.]+ MB", done.stdout)
    assert "still creating" not in done.stderr
    assert (server.redis.dbsize(), server.keys("session:*")) == (60_000, set())
    assert not server.calls().keys() & {"del", "monitor", "debug"}


def test_no_match_is_success(server):
    server.put("a")
    assert cli_json("delete", "b:*", "-u", server.url, "--yes")["matched"] == 0


@pytest.mark.promise(6)
def test_looking_writes_nothing_and_counts_what_delete_removes(server, state_dir):
    server.fill(session=20_000, user=20_000)
    server.redis.restore("session:idle", 0, server.redis.dump("session:1"), idletime=5000)
    server.redis.config_resetstat()
    changes = server.info("persistence")["rdb_changes_since_last_save"]
    dry = cli_json("delete", "session:*", "--exclude", "*7", "-u", server.url, "--dry-run")
    assert not server.calls().keys() & WRITES
    assert server.info("persistence")["rdb_changes_since_last_save"] == changes
    assert server.redis.object("idletime", "session:idle") >= 5000
    assert not list(state_dir.rglob("*.*"))
    real = cli_json("delete", "session:*", "--exclude", "*7", "-u", server.url, "--yes")
    assert (dry["changed"], dry["matched"], real["changed"]) == (0, 18_001, 18_001)


def test_a_key_that_vanishes_or_changes_type_after_scan_is_accounted_for(server, stack):
    for name in ("h:1", "h:2", "h:3"):
        server.redis.hset(name, "f", "v")
    server.put("h:string")

    def meddle(command, forward):
        if changes_keys(command):
            server.redis.delete("h:1", "h:2")
            server.put("h:2")
        return forward(command)

    proxy = stack.enter_context(Quirk(server, meddle))
    result = keysweep.delete(proxy.url, Selection("h:*", type="hash"))
    assert (result.matched, result.changed, result.gone) == (2, 1, 1)
    assert server.keys() == {b"h:2", b"h:string"}


@pytest.mark.parametrize("filters", [[], ["--type", "string"]])
def test_it_works_past_maxmemory(server, filters):
    server.fill(session=20_000)
    server.redis.config_set("maxmemory-policy", "noeviction")
    server.redis.config_set("maxmemory", 1)
    assert cli_json("delete", "session:*", *filters, "-u", server.url, "--yes")["changed"] == 20_000


@pytest.mark.slow
def test_empty_pages_are_paced_too(server):
    server.fill(user=1_000_000, rare=3)
    server.redis.config_resetstat()
    result = keysweep.delete(server.url, "rare:*", pace=Pace(max_load=40))
    scans = server.info("commandstats").record("cmdstat_scan")
    assert result.changed == 3
    assert int(scans["calls"]) > 300
    assert int(scans["usec"]) / 1e6 < 0.45 * result.seconds


def test_max_keys_is_exact(server):
    server.fill(session=5000)
    result = cli_json("delete", "session:*", "-u", server.url, "-y", "--max-keys", 1234, code=3)
    assert (result["status"], result["changed"]) == ("incomplete", 1234)
    assert "--max-keys" in result["reason"]
    assert (
        cli_json("delete", "session:*", "-u", server.url, "-y", "--max-keys", 3766)["changed"]
        == 3766
    )


def test_rate_and_max_time_hold(server):
    server.fill(session=5000)
    result = keysweep.delete(server.url, "session:*", pace=Pace(rate=200, max_time=3))
    assert result.status == "incomplete"
    assert "`max_time`" in result.reason
    assert 0 < 5000 - server.redis.dbsize() == result.changed <= 600


class Writer:
    """Creates matching keys whenever a SCAN passes, so that no pass can come out empty."""

    def __init__(self, server, stack, rounds):
        self.rounds, self.created = rounds, 0
        self.url = stack.enter_context(Quirk(server, self.answer)).url

    def answer(self, command, forward):
        reply = forward(command)
        if command[0] == b"SCAN" and reply[0] == b"0" and self.rounds:
            self.rounds -= 1
            for self.created in range(self.created + 1, self.created + 21):  # noqa: B020
                forward([b"SET", b"session:new:%d" % self.created, b"x"])
        return reply


def test_it_says_when_the_application_is_still_writing(server, stack):
    server.fill(session=500)
    done = cli("delete", "session:*", "-u", Writer(server, stack, 1000).url, "--yes")
    assert "still creating matching keys" in done.stderr


def test_until_clean_ends_on_an_empty_pass(server, stack):
    server.fill(session=500)
    result = keysweep.delete(Writer(server, stack, 2).url, "session:*", until_clean=True)
    assert (result.status, result.passes, result.changed) == ("complete", 4, 540)
    assert not server.keys()


def test_until_clean_gives_up_when_passes_stop_shrinking(server, stack):
    server.fill(session=500)
    url = Writer(server, stack, 1000).url
    result = cli_json("delete", "session:*", "-u", url, "--yes", "--until-clean", code=3)
    assert "stopped shrinking" in result["reason"]


def test_a_run_is_cancelled_from_another_thread(server):
    server.fill(session=5000)
    cancel = threading.Event()
    threading.Thread(
        target=lambda: until(lambda: server.call("DBSIZE") < 5000) and cancel.set()
    ).start()
    result = keysweep.delete(
        server.url, "session:*", pace=Pace(rate=500), hooks=Hooks(cancel=cancel)
    )
    assert (result.status, result.cancelled, result.resumable) == ("incomplete", True, False)
    assert 0 < result.changed == 5000 - server.redis.dbsize() < 5000


def test_progress_moves_forward_and_says_why_it_is_slow(server):
    server.fill(session=3000, user=3000)
    seen = []
    keysweep.delete(
        server.url, "session:*", pace=Pace(rate=3000), hooks=Hooks(on_progress=seen.append)
    )
    fractions = [progress.fraction for progress in seen]
    assert fractions == sorted(fractions)
    assert all(abs(p.fraction - p.changed / 3000) < 0.4 for p in seen)
    assert any(p.seconds_left and p.nodes[0].holdup == "held to `rate`" for p in seen)


def test_a_callback_that_raises_stops_the_sweep(server):
    server.fill(session=5000)
    midway = Midway(1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        keysweep.delete(server.url, "session:*", pace=Pace(rate=500), hooks=midway.hooks)
    until(lambda: "name=keysweep" not in server.call("CLIENT", "LIST").decode())
    assert server.redis.dbsize() > 0


def test_declining_changes_nothing(server):
    server.put("a:1")
    with pytest.raises(keysweep.RefusedError, match="not confirmed"):
        keysweep.delete(server.url, "a:*", hooks=Hooks(confirm=lambda preview: False))
    assert server.keys() == {b"a:1"}


def test_nothing_goes_unasked_when_keys_appear_after_an_empty_preview(server):
    hooks = Hooks(on_preview=lambda preview: server.put("a:1"), confirm=lambda preview: 1 / 0)
    result = keysweep.delete(server.url, "a:*", hooks=hooks)
    assert (result.status, server.keys()) == ("incomplete", {b"a:1"})
    assert "since the preview" in result.reason


@pytest.mark.parametrize("decode", [True, False])
def test_a_borrowed_client_is_left_as_it_was(server, decode, capfd):
    client = server.client(db=2, decode_responses=decode)
    client.mset({b"a:\xff": 1, "b": 1})
    server.put("a:other database")
    settings = dict(client.connection_pool.connection_kwargs)
    assert list(keysweep.scan(client, "a:*")) == [b"a:\xff"]
    assert keysweep.delete(client, "a:*").changed == 1
    assert client.keys() == ["b" if decode else b"b"]
    assert client.connection_pool.connection_kwargs == settings
    assert server.redis.dbsize() == 1
    assert capfd.readouterr() == ("", "")


def test_a_pattern_that_the_shell_has_expanded_is_no_success(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "session:notes.txt").touch()
    server.fill(session=10)
    command = ["delete", "session:notes.txt", "-y", "-u", server.url]
    assert "Put it in quotes" in cli(*command, code=2).stderr
    server.put("session:notes.txt")
    assert cli_json(*command)["changed"] == 1
