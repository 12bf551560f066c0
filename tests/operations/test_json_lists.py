"""`--keys-from` with JSON, and with `restore`; and `restore --list`."""

import io
import json

import pytest

import keysweep
from keysweep import RefusedError, Selection
from keysweep.storage.key_lists import KeyList
from rig import cli, cli_json, one_line

ODD = [b"k:\xff\0\n", b'"k:quoted"', "k:é😀".encode(), b" k:space", b'["k:1"]', b"k:\\x41", b""]


def keys_in(text):
    rows = KeyList(Selection(keys_from=io.BytesIO(text.encode())))
    return [key for _, key in rows.rows()]


def test_what_scan_prints_as_json_is_read_back(server):
    server.put("k:1", "k:quoted", *ODD)
    listed = cli("scan", "--exclude", "k:[1q]*", "--json", "-u", server.url).stdout
    delete = ["delete", "--keys-from", "-", "-y", "-u", server.url]
    cut_short = cli("scan", "--max-keys", 2, "--json", "-u", server.url, code=3).stdout
    counted = cli("scan", "--count", "--json", "-u", server.url).stdout
    assert "not complete" in one_line(*delete, input=cut_short, code=2)
    assert "not one with the keys" in one_line(*delete, input=counted, code=2)
    assert "not valid JSON" in one_line(*delete, input=listed[:-20], code=2)
    assert "also a key" in one_line(*delete, input='["k:1"]\n', code=2)
    assert cli_json(*delete, input=listed)["changed"] == len(ODD)
    assert server.keys() == {b"k:1", b"k:quoted"}
    assert keys_in(cli("scan", "none", "--json", "-u", server.url).stdout) == []


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ('["a", "\\u00e9", "\\"b\\"", "c\\\\x41"]', [b"a", "é".encode(), b'"b"', b"c\\x41"]),
        ('\ufeff\r\n[\r\n  "a",\r\n\r\n  "b"\r\n]\r\n\r\n', [b"a", b"b"]),
        ("[]", []),
        ("{tag}:1\n[x]\n", [b"{tag}:1", b"[x]"]),
        ('["a"]\n["b"]\n', [b'["a"]', b'["b"]']),
        ('{"id":1}\n', [b'{"id":1}']),
        ("[1]:a\n", [b"[1]:a"]),
    ],
)
def test_an_array_is_literal_and_a_plain_list_stays_one(text, keys):
    assert keys_in(text) == keys


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_may_be_longer_than_a_line_may(indent):
    keys = [f"key:{n:0100}" for n in range(35_000)]
    assert keys_in(json.dumps(keys, indent=indent)) == [key.encode() for key in keys]


@pytest.mark.parametrize("text", ["[1, 2]", '["a", null]', '["a" "b"]', '["' + "a" * 4_000_000])
def test_other_json_is_refused(text):
    with pytest.raises(RefusedError, match="line 1 of the list"):
        keys_in(text)


@pytest.fixture
def undo(server, tmp_path):
    server.put("k:1", "k:2", "k:3", *ODD)
    keysweep.delete(server.url, Selection(all=True), backup=tmp_path / "undo")
    return tmp_path / "undo"


def test_a_backup_is_listed_without_a_server(server, undo):
    address = server.address
    server.kill()
    done = cli("restore", undo, "--list")
    assert sorted(keys_in(done.stdout)) == sorted([b"k:1", b"k:2", b"k:3", *ODD])
    assert address in done.stderr
    assert "the values of 10 keys" in done.stderr
    listed = cli_json("restore", undo, "k:[12]", "--list")
    assert (sorted(listed["keys"]), listed["backup"]["saved"]) == (["k:1", "k:2"], 10)
    assert sorted(keys_in(json.dumps(listed))) == [b"k:1", b"k:2"]
    undo.write_bytes(undo.read_bytes()[:-1])
    assert "damaged" in cli("restore", undo, "--list", code=3).stderr
    with pytest.raises(keysweep.IncompleteError):
        list(keysweep.list_backup(undo))


def test_restore_takes_a_list(server, undo):
    restore = ["restore", undo, "--keys-from", "-", "-y", "-u", server.url]
    assert "none of the listed keys" in one_line(*restore, input="1\n2\n", code=2)
    assert "line 2 of the list, k:2,, holds a comma" in one_line(
        *restore, input="k:1\nk:2,\n", code=2
    )
    assert cli_json(*restore, input="")["matched"] == 0
    result = cli_json(*restore, input='k:1\n"k:\\xff\\x00\\n"\nk:9\n')
    assert (result["changed"], result["skipped"]) == (2, {"not in the backup": 1})
    assert server.keys() == {b"k:1", ODD[0]}
