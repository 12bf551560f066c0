"""A list is read as it was meant, or refused. It never passes for done with its keys left."""

import io
import os
import tempfile
import tracemalloc

import pytest

import keysweep
from keysweep import Hooks, Pace, RefusedError, Selection
from rig import cli_json, one_line

SECRET = "report:Zq9Xw81kLmT4"
KEYS = {SECRET.encode(), b"report:2"}
FORMS = [
    ('1) "{0}"\n2) "{1}"\n', "a space"),
    ('1) "0"\n2)  1) "{0}"\n    2) "{1}"\n', "a space"),
    ("1. {0}\n2. {1}\n", "a space"),
    ("DEL {0}\nDEL {1}\n", "a space"),
    ('redis-cli -n 0 unlink "{0}" "{1}"\n', "a space"),
    ("{0} {1}\n", "a space"),
    ("{0},{1}\n", "a comma"),
    ("{0};string;7\n{1};string;7\n", "semicolon"),
    ('"{0}" "{1}"\n', "one key at a time"),
    ('["{0}","{1}"', "JSON"),
    ('[\n  "{0}",\n  "{1}",\n]\n', "JSON"),
    ('["{0}"]\n["{1}"]\n', "quotes"),
    ('[{{"key":"{0}"}}]', "JSON"),
    ("[b'{0}', b'{1}']", "quotes"),
    ('{{"key":"{0}"}}\n', "quotes"),
    ("[00.00%] Biggest string found so far '\"{0}\"' with 1 bytes\n", "quotes"),
    ('Biggest string found "{0}" has 1 bytes\n', "quotes"),
    ("'{0}'\n'{1}'\n", "quotes"),
    ("\u201c{0}\u201d\n", "quotes"),
    ("- {0}\n- {1}\n", "a space"),
    ("{0},\n{1}\n", "a comma"),
    ("{0}\u00a0\n{1}\n", "invisible"),
    ("\u200b{0}\n{1}\n", "invisible"),
    ("{0}\nreport:\u20602\n", "invisible"),
    ("  {0}\n  {1}\n", "a space"),
    ("{0}\nreport:\\x32\n", "a backslash"),
]


def refusal(url, text, *arguments):
    return one_line("delete", "-y", "-u", url, "--keys-from", "-", *arguments, input=text, code=2)


def delete(url, text, *arguments):
    return cli_json("delete", "-y", "-u", url, "--keys-from", "-", *arguments, input=text)


@pytest.mark.parametrize(("form", "named"), FORMS)
def test_a_pasted_form_is_refused_by_name_and_shows_no_key(server, form, named):
    server.put(*KEYS)
    for patterns in ([], ["report:*"]):
        message = refusal(server.url, form.format(SECRET, "report:2"), *patterns)
        assert named in message
        assert SECRET[-8:] not in message
    assert server.keys() == KEYS


def test_keys_that_look_like_a_form_go_and_a_second_run_is_complete(server):
    odd = ['1) "a"', "DEL a", "a b", "a,", "'a'", "a\u00a0", "a ", '["a"]', "- a", "a|b"]
    server.put("a", "b", *odd)
    assert delete(server.url, "\n".join(odd))["changed"] == len(odd)
    assert delete(server.url, "\n".join(odd))["gone"] == len(odd)
    assert server.keys() == {b"a", b"b"}


def test_a_list_of_such_keys_can_be_resumed_and_may_hold_some_that_are_gone(server):
    keys = [f"user:{n}|cart" for n in range(50)]
    server.put(*keys[1:], *(f"user:{n}" for n in range(50)))
    selection = Selection(keys_from=keys)
    assert keysweep.delete(server.url, selection, pace=Pace(max_keys=48)).status == "incomplete"
    assert keysweep.delete(server.url, selection, resume=True).status == "complete"
    assert (len(server.keys()), server.keys("*cart")) == (50, set())


def test_a_decomposed_accent_is_refused(server):
    server.put("caf\u00e9")
    assert "NFC" in refusal(server.url, "cafe\u0301\n")


@pytest.mark.parametrize("good", ["k:{}", "k:{} x"])
@pytest.mark.parametrize("bad", ["{}\u200b", "DEL {}", "{},k:other"])
def test_one_bad_row_among_thousands_is_named(server, good, bad):
    rows = [good.format(n) for n in range(5000)]
    server.put(*rows)
    rows[4320] = bad.format(rows[4320])
    assert "line 4,321" in refusal(server.url, "\n".join(rows))
    assert server.redis.dbsize() == 5000


def test_a_misread_list_is_refused_though_only_its_last_key_is_left(cluster):
    cluster.put("k:4999")
    assert "line 1 of" in refusal(cluster.url, "\n".join(f"DEL k:{n}" for n in range(5000)))


@pytest.mark.parametrize("lines", [["a\n", "b\n"], [b"a\r\n", b"b"]])
def test_lines_from_python_that_keep_their_line_breaks_are_refused(server, lines):
    server.put("a", "b")
    with pytest.raises(RefusedError, match="line break"):
        keysweep.delete(server.url, Selection(keys_from=lines))


def test_without_type_a_list_is_still_checked_and_a_good_one_works(server):
    server.put("k:1", "k:2", "k:3 x", "k:4")
    url = server.user("~k:* +scan +unlink")
    assert "invisible" in refusal(url, "k:1\u00a0\nk:2\n")
    server.call("CONFIG", "RESETSTAT")
    assert delete(url, "k:1\nk:2\n")["changed"] == 2
    assert "scan" not in server.calls()
    assert delete(url, "k:3 x\n")["changed"] == 1
    assert delete(url, "key,size\nk:4,7\n", "--column", "key")["changed"] == 1


def test_an_ambiguous_list_that_cannot_be_checked_is_refused(server):
    server.put("k:1")
    assert "+type" in refusal(server.user("~* +unlink"), "DEL k:1\n")


EXPORT = "database,type,key,size_in_bytes,encoding,num_elements,len_largest_element,expiry\n"


@pytest.mark.parametrize(
    ("table", "column", "cause"),
    [
        (EXPORT + "0,string,pos:4,7,56,string,8,8,\n", "key", "line 2 of the list has 9 columns"),
        ("type,key,owner\npos:5,pos:4\n", "key", "line 2 of the list has 2 columns"),
        ("size,key\n7,pos:4\u00a0\n", "key", "invisible"),
        ("size, key\n7, pos:4 \n", "key", "a space"),
        ("id,key\n7,pos:4\n", "id", "is not a key"),
        ("id,key\npos:4,\n", "key", "empty in every row"),
        ("key,size\npos:4,7\n", "1", "header"),
        (EXPORT + "3,string,pos:4,56,string,8,8,\n", "key", "choose db 3"),
        (EXPORT + "3,string,pos:4,56,string,8,8,\n", "3", "header"),
        ("3,string,pos:4,56,string,8,8,\n", "3", "choose db 3"),
        ("Key;DB Index\npos:4;db3\n", "key", "choose db 3"),
        ("redis_db,key\n0,pos:5\n3,pos:4\n", "key", "line 3 of the list is for db 3"),
        ("db,key\n,pos:4\n", "key", "no number"),
    ],
)
def test_a_table_that_could_hit_the_wrong_key_is_refused(server, table, column, cause):
    server.put("pos:4", "key")
    assert cause in refusal(server.url, table, "--column", column)
    assert server.keys() == {b"pos:4", b"key"}


def test_an_export_is_applied_to_its_own_database(server):
    server.put("pos:4,7")
    server.client(db=3).set("pos:4,7", 1)
    table = EXPORT + '3,string,"pos:4,7",56,string,8,8,\n'
    assert delete(server.url + "/3", table, "--column", "key")["changed"] == 1
    assert delete(server.url + "/3", table, "--column", "key")["gone"] == 1
    assert server.keys() == {b"pos:4,7"}


def test_a_list_whose_keys_are_in_another_database(server):
    server.client(db=3).mset({"a": 1, "b": 1})
    assert "in db 3" in refusal(server.url, "a\nb\n")
    assert "in db 3" in refusal(server.url, "a\nb\n", "-n", 0)
    server.put("a", "b")
    assert delete(server.url, "a\nb\n")["changed"] == 2
    assert delete(server.url, "a\nb\n")["gone"] == 2
    assert server.client(db=3).dbsize() == 2


def test_a_list_of_another_database_is_refused_although_one_key_is_here_too(server):
    keys = [f"cart:{n}" for n in range(50)]
    server.client(db=3).mset(dict.fromkeys(keys, 1))
    server.put("cart:7")
    assert "in db 3" in refusal(server.url, "\n".join(keys))
    assert delete(server.url, "\n".join(keys), "-n", 0)["changed"] == 1


def pipe():
    reading, writing = os.pipe()
    os.write(writing, b"a\nb\n")
    os.close(writing)
    return open(reading, "rb")


class Cursor:
    def __init__(self):
        self._rows = iter("ab")

    def __iter__(self):
        yield from self._rows


@pytest.mark.parametrize(
    "source", [lambda: (key for key in "ab"), lambda: map(str, "ab"), pipe, Cursor]
)
def test_what_can_be_read_once_is_refused_the_second_time(server, source):
    server.put("a", "b")
    selection = Selection(keys_from=source())
    assert keysweep.delete(server.url, selection, dry_run=True).would_change == 2
    for call in (keysweep.delete, keysweep.audit, lambda *both: list(keysweep.scan(*both))):
        with pytest.raises(RefusedError, match="read already"):
            call(server.url, selection)
    assert keysweep.delete(server.url, Selection(keys_from=source())).changed == 2


def test_a_spent_iterator_is_refused_in_a_new_selection_and_an_empty_one_is_not(server):
    keys = iter("ab")
    keysweep.delete(server.url, Selection(keys_from=keys), dry_run=True)
    with pytest.raises(RefusedError, match="read already"):
        keysweep.delete(server.url, Selection(keys_from=keys))
    assert keysweep.delete(server.url, Selection(keys_from=iter([]))).status == "complete"


@pytest.mark.parametrize("new_file", [io.BytesIO, tempfile.NamedTemporaryFile])
def test_an_open_file_serves_every_command_from_where_it_stood(server, new_file):
    server.put("heading", "a", "b")
    with new_file() as file:
        file.write(b"heading\na\nb\n")
        for position in (file.tell(), 3):
            file.seek(position)
            with pytest.raises(RefusedError, match="seek"):
                keysweep.delete(server.url, Selection(keys_from=file))
        file.readline()
        selection = Selection(keys_from=file)
        listing = keysweep.scan(server.url, selection)
        assert sorted(listing) == sorted(listing) == [b"a", b"b"]
        assert keysweep.delete(server.url, selection).changed == 2
    with pytest.raises(RefusedError, match="not open"):
        keysweep.delete(server.url, selection)


@pytest.mark.parametrize("mark", [":", " "])
@pytest.mark.slow
def test_reading_and_previewing_a_list_of_long_keys_holds_few_of_them(server, tmp_path, mark):
    path = tmp_path / "keys.txt"
    with path.open("w") as file:
        file.writelines(f"k{mark}{n}:{'x' * 100_000}\n" for n in range(400))
    server.put(f"k{mark}7:{'x' * 100_000}")
    delete = keysweep.delete  # imported before the measuring starts
    peaks = []
    hooks = Hooks(on_preview=lambda _: peaks.append(tracemalloc.get_traced_memory()[1]))
    tracemalloc.start()
    try:
        result = delete(server.url, Selection(keys_from=path), hooks=hooks)
    finally:
        tracemalloc.stop()
    assert (result.changed, result.gone) == (1, 399)
    assert peaks[0] < 30_000_000


@pytest.mark.parametrize(
    ("row", "key"), [("{}", "user:{}"), ("{}", "cart_{}:items"), ("user:{}", "shop:user:{}")]
)
def test_a_list_of_ids_or_of_keys_without_their_prefix_is_refused(server, row, key):
    server.put(*map(key.format, range(100)))
    rows = "".join(f"{row.format(n)}\n" for n in range(50))
    complaint = one_line("delete", "--keys-from", "-", "-y", "-u", server.url, input=rows, code=2)
    assert "<row>" in complaint
    assert len(server.keys()) == 100


def test_a_finished_list_is_complete_again_although_its_keys_look_like_ids(server):
    rows = [str(n) for n in range(50)]
    server.put(*rows, *(f"user:{row}" for row in rows))
    assert [delete(server.url, "\n".join(rows))["changed"] for _ in range(2)] == [50, 0]


def test_a_keyspace_column_names_the_database(server, tmp_path):
    server.put("k:1")
    (tmp_path / "keys.csv").write_text("keyspace,key\ndb3,k:1\n")
    command = ["delete", "--keys-from", tmp_path / "keys.csv", "--column", "key", "-y"]
    assert "is for db 3" in one_line(*command, "-u", server.url, code=2)
    (tmp_path / "keys.csv").write_text("keyspace,key\nbilling,k:1\n")
    assert cli_json(*command, "-u", server.url)["changed"] == 1


def test_even_one_id_is_refused(server):
    server.fill(user=100)
    assert "user:<row>" in refusal(server.url, "7\n")
