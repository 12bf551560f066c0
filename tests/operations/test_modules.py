"""Search indexes and compaction rules. No test server has the modules, so a proxy plays them."""

import pytest

import keysweep
from keysweep import Hooks, RefusedError
from quirks import Quirk, unknown
from rig import cli, cli_json, one_line


def denied(command):
    return Exception(f"NOPERM User narrow has no permissions to run the '{command}' command")


def with_module(stack, server, name, answer, info=b""):
    """The URL of the server with a module. `answer` returns None for what it leaves alone."""

    def reply(command, forward):
        if (answered := answer(command)) is not None:
            return answered
        real = forward(command)
        if command == [b"HELLO"]:
            real[real.index(b"modules") + 1].append([b"name", name, b"ver", 80200])
        if command == [b"INFO", b"modules"]:
            real += b"module:name=%b,ver=80200,api=1\r\n%b\r\n" % (name, info)
        return real

    return stack.enter_context(Quirk(server, reply)).url


def with_search(stack, server, answers, info=b""):
    return with_module(stack, server, b"search", lambda command: answers.get(command[0]), info)


@pytest.mark.parametrize("db", [0, 3])
def test_a_flush_that_would_drop_search_indexes_is_refused(server, stack, db):
    server.client(db=db).set("product:1", "x")
    url = f"{with_search(stack, server, {b'FT._LIST': [b'products', b'users']})}/{db}"
    complaint = one_line("flush", "-u", url, "--yes", code=2)
    assert "2 search indexes" in complaint
    assert "delete --all" in complaint
    with pytest.raises(RefusedError):
        keysweep.flush(url, hooks=Hooks(confirm=lambda preview: pytest.fail("it asked")))
    assert "would be refused" in "".join(keysweep.flush(url, dry_run=True).notes)
    assert "flushdb" not in server.calls()
    assert cli_json("delete", "--all", "-u", url, "--yes")["changed"] == 1


def test_an_index_that_is_created_during_the_question_is_not_dropped(server, stack):
    server.put("product:1")
    indexes = []
    url = with_search(stack, server, {b"FT._LIST": indexes})
    hooks = Hooks(confirm=lambda preview: indexes.append(b"products") or True)
    assert keysweep.flush(url + "/0", hooks=hooks).status == "failed"
    assert server.keys() == {b"product:1"}


@pytest.mark.parametrize(
    ("answers", "info"),
    [
        ({}, b"search_number_of_indexes:1"),
        ({}, b""),
        ({b"INFO": denied("info")}, b""),
        ({b"HELLO": unknown([b"HELLO"])}, b""),
    ],
    ids=["INFO counts some", "INFO has no count", "only HELLO tells", "only INFO tells"],
)
def test_a_flush_is_refused_where_indexes_cannot_be_ruled_out(server, stack, answers, info):
    server.put("product:1")
    url = with_search(stack, server, {b"FT._LIST": denied("FT._LIST"), **answers}, info)
    assert "+ft._list" in one_line("flush", "-u", url + "/0", "--yes", code=2)
    assert server.keys() == {b"product:1"}


@pytest.mark.parametrize(
    ("listed", "info"), [([], b""), (denied("FT._LIST"), b"search_number_of_indexes:0")]
)
def test_a_search_module_without_indexes_stops_no_flush(server, stack, listed, info):
    server.put("product:1")
    cli("flush", "-u", with_search(stack, server, {b"FT._LIST": listed}, info) + "/0", "--yes")
    assert server.keys() == set()


SERIES = {
    b"m:raw": [b"sourceKey", None, b"rules", [[b"m:hourly", 3_600_000, b"AVG", 0]]],
    b"m:hourly": [b"sourceKey", b"m:raw", b"rules", []],
    b"m:alone": [b"sourceKey", None, b"rules", []],
}


def with_time_series(stack, server, refusals=()):
    def answer(command):
        if command[0] in refusals:
            return refusals[command[0]]
        if command[0] == b"TYPE" and command[1] in SERIES:
            return b"TSDB-TYPE"
        if command[0] == b"TS.INFO":
            return [b"totalSamples", 100, b"labels", [], *SERIES[command[1]]]
        return None

    server.put(*SERIES)
    server.fill(m=30)
    return with_module(stack, server, b"timeseries", answer)


def test_time_series_with_compaction_rules_outlive_a_delete_with_backup(server, stack, tmp_path):
    delete = ["delete", "m:*", "-u", with_time_series(stack, server), "--yes"]
    result = cli_json(*delete, "--backup", tmp_path / "undo", code=3)
    assert server.keys() == {b"m:raw", b"m:hourly"}
    ((reason, kept),) = result["failed"].items()
    assert (result["changed"], kept, "TS.DELETERULE" in reason) == (31, 2, True)
    assert keysweep.restore(server.url, tmp_path / "undo").matched == 31
    assert cli_json(*delete)["changed"] == 33


def test_the_preview_and_the_dry_run_tell_of_compaction_rules(server, stack, tmp_path):
    url, seen = with_time_series(stack, server), []
    options = {"backup": tmp_path / "undo", "dry_run": True, "hooks": Hooks(on_preview=seen.append)}
    result = keysweep.delete(url, "m:*", **options)
    assert "compaction rules" in "".join(seen[0].notes)
    # Without CLIENT NO-TOUCH, TS.INFO would reset idle times.
    assert result.would_change == (31 if server.version >= (7, 2) else 33)
    assert "compaction" not in "".join(keysweep.delete(server.url, "m:*", **options).notes)


@pytest.mark.parametrize(
    ("error", "kept"),
    [(denied("TS.INFO"), set(SERIES)), (Exception("ERR TSDB: the key does not exist"), set())],
    ids=["denied", "replaced since TYPE"],
)
def test_a_time_series_is_kept_if_its_rules_cannot_be_read(server, stack, tmp_path, error, kept):
    url = with_time_series(stack, server, {b"TS.INFO": error})
    result = keysweep.delete(url, "m:*", backup=tmp_path / "undo")
    assert server.keys() == kept
    assert ("+ts.info" in "".join(result.failed)) == bool(kept)


def test_a_backup_is_refused_if_time_series_cannot_be_told_apart(server, stack, tmp_path):
    url = with_time_series(stack, server, {b"TYPE": denied("type")})
    undo = tmp_path / "undo"
    assert "+type" in one_line("delete", "m:*", "-u", url, "-y", "--backup", undo, code=2)
    assert (len(server.keys()), undo.exists()) == (33, False)
