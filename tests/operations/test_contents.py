"""The filters on what a key holds."""

import bz2
import gzip
import lzma
import zlib

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, RefusedError, Selection
from quirks import Quirk, changes_keys
from rig import cli, cli_json, one_line, preview_of

ODD = b"\x00 +3:%.[\xff"  # special to Lua's patterns, and to the script's own arguments
SECRET = "Zq9Xw81kLmT4"


def stock(app):
    app.hset("k:user", mapping={"user": SECRET, "cart": ""})
    app.hset("k:guest", mapping={"cart": 1, ODD: 1})
    app.set("k:in", f"user={SECRET};cart")
    app.set("k:out", b"cart" + ODD)
    app.set("k:empty", "")
    app.set("k:long", "x" * 30_000 + "user")
    app.sadd("k:set", "cart")


def require_no_touch(server):
    if server.version < (7, 2):
        pytest.skip("this server has no CLIENT NO-TOUCH")


CASES = [
    ({"has_field": "cart"}, "user guest"),
    ({"lacks_field": "user"}, "guest"),
    ({"has_field": ["cart", ODD], "lacks_field": "other"}, "guest"),
    ({"value_contains": "user"}, "in long"),
    ({"value_lacks": "user"}, "out empty"),
    ({"value_contains": ["cart", ODD]}, "out"),
    ({"value_lacks": ["cart", "USER", "u.er"], "no_ttl": True}, "empty long"),
]


def test_every_operation_takes_the_same_keys(anywhere, tmp_path):
    url, app = anywhere.url, anywhere.app
    stock(app)
    before = anywhere.keys()
    for number, (filters, names) in enumerate(CASES):
        selection, keys = Selection("k:*", **filters), {b"k:" + n for n in names.encode().split()}
        arguments = selection.arguments.by_name()
        assert Selection(*arguments.pop("patterns"), **arguments).identity == selection.identity
        if anywhere.first.version >= (7, 2):
            assert set(keysweep.scan(url, selection)) == keys
            preview = preview_of(url, selection)
            assert preview.changes == len(keys) or not preview.exact
        if number in (1, 3):
            keysweep.expire(url, selection, ttl=1000, backup=tmp_path / f"ttls{number}")
            assert {key for key in before if app.ttl(key) > 0} == keys
            assert keysweep.persist(url, selection).changed == len(keys)
            keysweep.delete(url, selection, backup=tmp_path / f"values{number}")
            assert anywhere.keys() == before - keys
            keysweep.restore(url, tmp_path / f"values{number}")
        assert keysweep.delete(url, selection).matched == len(keys)
        assert anywhere.keys() == before - keys
        stock(app)


@pytest.mark.parametrize("backs_up", [False, True])
@pytest.mark.parametrize(
    ("filters", "writing", "login"),
    [
        ({"lacks_field": "user"}, ["HSET", "cart", 1], ["HSET", "k:1", "user", 7]),
        ({"value_lacks": "user"}, ["SET", "cart"], ["APPEND", "k:1", "user"]),
        ({"value_lacks": "user"}, ["SET", "cart"], ["SETRANGE", "k:1", 5_000_000, "long"]),
    ],
)
def test_a_visitor_who_logs_in_just_then_keeps_the_session(
    server, stack, tmp_path, filters, writing, login, backs_up
):
    for key in ("k:1", "k:2"):
        server.call(writing[0], key, *writing[1:])

    def meddle(command, forward):
        if changes_keys(command):
            server.call(*login)
        return forward(command)

    url, backup = stack.enter_context(Quirk(server, meddle)).url, tmp_path / "undo"
    result = keysweep.delete(url, Selection("k:*", **filters), backup=backup if backs_up else None)
    assert (result.status, result.changed, server.keys()) == ("complete", 1, {b"k:1"})


def test_big_values_are_filtered_and_saved_in_pieces(server, tmp_path):
    fields = {f"{n:0100}": n for n in range(3000)}
    server.redis.hset("k:guest", mapping=fields)
    server.redis.hset("k:user", mapping=fields | {"user": 7})
    server.redis.mset({"k:out": "x" * 120_000, "k:in": "x" * 120_000 + "user"})
    for name, filters in enumerate([{"lacks_field": "user"}, {"value_lacks": "user"}]):
        keysweep.delete(server.url, Selection("k:*", **filters), backup=tmp_path / str(name))
    assert server.keys() == {b"k:user", b"k:in"}
    assert {"hscan", "getrange"} <= server.calls().keys()
    for name in "01":
        keysweep.restore(server.url, tmp_path / name)
    assert (server.redis.hlen("k:guest"), server.redis.strlen("k:out")) == (3000, 120_000)


def test_a_string_that_is_too_big_is_skipped_and_reported(server):
    server.redis.mset({"k:small": "x", "k:big": "x" * 500_000})
    server.redis.set("k:other", "x" * 500_000, ex=1000)
    arguments = ["k:*", "--value-lacks", "user", "--no-ttl", "-u", server.url]
    if server.version >= (7, 2):
        done = cli("scan", "--count", *arguments)
        assert (done.stdout, "125,000 bytes are skipped" in done.stderr) == ("1\n", True)
        assert "Left out: 1 key (too big to search; --max-latency 5ms" in done.stderr
    result = cli_json("delete", *arguments, "-y")
    assert result["skipped"] == {"too big to search; --max-latency 5ms would take them": 1}
    assert server.calls()["get"] <= 4  # only of the small one
    assert cli_json("delete", *arguments, "-y", "--max-latency", "5ms")["changed"] == 1
    assert server.keys() == {b"k:other"}


@pytest.mark.parametrize("rules", ["", "-client"])
def test_looking_resets_no_idle_time_and_shows_no_value(server, rules):
    url, can_look = server.user(f"~* +@all {rules}"), server.version >= (7, 2) and not rules
    stock(server.redis)
    for key in server.keys("k:*"):
        server.redis.restore(key, 0, server.redis.dump(key), replace=True, idletime=5000)
    for option in (["--has-field", "user"], ["--value-contains", "user"]):
        for command in (["scan"], ["delete", "--dry-run", "--show-keys"], ["audit"]):
            done = cli(*command, "k:*", *option, "-u", url, code=0 if can_look else 2)
            assert SECRET not in done.stdout + done.stderr
            assert can_look or "NO-TOUCH" in done.stderr
    previews = []
    hooks = Hooks(on_preview=previews.append, confirm=lambda preview: False)
    with pytest.raises(RefusedError, match="not confirmed"):
        keysweep.delete(url, Selection("k:*", value_lacks="user"), hooks=hooks)
    assert can_look or "counts too many" in "".join(previews[0].notes)
    assert min(server.redis.object("idletime", key) for key in server.keys("k:*")) >= 5000


def test_with_idle_over_and_a_scan_on_a_replica(server, stack):
    stock(server.redis)
    for key in ("k:guest", "k:user"):
        server.redis.restore(key, 0, server.redis.dump(key), replace=True, idletime=5000)
    server.redis.hset("k:busy", "cart", 1)
    until(lambda: server.redis.info()["uptime_in_seconds"] >= 2)
    selection = Selection("k:*", lacks_field="user", idle_over=2)
    if server.version < (7, 2):
        with pytest.raises(RefusedError, match="NO-TOUCH"):
            keysweep.delete(server.url, selection, trust_idle_time=True)
        return

    def keep_busy(command, forward):
        server.redis.touch("k:busy")
        return forward(command)

    assert (
        keysweep.delete(
            stack.enter_context(Quirk(server, keep_busy)).url, selection, trust_idle_time=True
        ).changed
        == 1
    )
    replica = server.replica(stack)
    found = keysweep.scan(server.url, Selection(has_field="user"), pace=Pace(scan_on="replica"))
    assert (list(found), "hexists" in replica.calls()) == ([b"k:user"], False)
    assert server.redis.object("idletime", "k:user") >= 5000


def test_a_text_that_no_key_has_is_pointed_out(server):
    require_no_touch(server)
    stock(server.redis)
    misspelt, right = (Selection("k:*", value_lacks=text) for text in ("usr", "user"))
    assert "not compressed" in "".join(preview_of(server.url, misspelt).notes)
    assert preview_of(server.url, right).notes == ()


def test_an_audits_commands_keep_the_filter(server):
    require_no_touch(server)
    server.redis.hset("k:1", mapping={"user": 1, "blob": "x" * 2_000_000})
    findings = keysweep.audit(server.url, Selection(has_field="user")).findings
    assert {"--has-field=user" in each.command for each in findings if each.command} == {True}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--has-field a --value-lacks b", "no key passes both"),
        ("--type set --lacks-field a", "no key passes both"),
        ("--value-contains a --value-lacks a", "both has and lacks"),
        ("--value-lacks=", "empty"),
        ('--value-lacks "" --quoted-input', "empty"),
    ],
)
def test_filters_that_cannot_be_meant_are_refused(server, options, complaint):
    assert complaint in one_line("delete", "k:*", *options.split(), "-y", "-u", server.url, code=2)


@pytest.mark.parametrize("compress", [zlib.compress, gzip.compress, lzma.compress, bz2.compress])
def test_a_compressed_value_is_not_said_to_lack_a_text(server, compress):
    packed = compress(b"_auth_user_backend=x;_auth_user_id=7;" * 9)
    assert b"_auth_user_id" not in packed
    server.redis.mset({"k:packed": packed, "k:guest": "xcart"})
    result = keysweep.delete(server.url, Selection("k:*", value_lacks="_auth_user_id"))
    assert server.keys() == {b"k:packed"}
    assert result.skipped == {"compressed, so it cannot be searched": 1}
