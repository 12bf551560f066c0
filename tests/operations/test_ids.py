"""Erasure by id: an id takes its own keys and no others, and is itself kept nowhere."""

import csv
import hashlib
import json
import logging
import os
from pathlib import Path

import pytest
import redis
from hypothesis import example, given, settings
from hypothesis import strategies as st

import keysweep
from keysweep import Pace, RefusedError, Selection
from rig import Midway, cli, cli_json, one_line

PATTERNS = ["user:{}:*", "cart:{}"]
BY_ID = ("--keys-from", "ids.csv", "--column", "id", *(f"--id-pattern={p}" for p in PATTERNS))


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["server", "cluster"])
def place(program, request):
    return request.getfixturevalue(request.param.replace("cluster", "emptied_cluster"))


def write_ids(*ids):
    with open("ids.csv", "w", newline="") as file:
        csv.writer(file).writerows([("name", "id"), *(("n", id) for id in ids)])


def keys_of(*ids):
    return [key for id in ids for key in (f"user:{id}:name", f"user:{id}:a:b", f"cart:{id}")]


def counts():
    with open("counts.csv") as file:
        return {row["id"]: int(row["keys"]) for row in csv.DictReader(file)}


def test_an_erasure_with_its_proof_and_its_undo(place):
    others = [*keys_of(420, 4, 142, "axb", "x"), "user:42", "cart:42:old", "xcart:42"]
    place.put(*keys_of(42, "a*b", "x.y", "[4]"), *others)
    before, at = place.keys(), ("-u", place.url)
    write_ids(42, "a*b", "x.y", "[4]", 77, 42)
    proof = cli("scan", *BY_ID, "--expect-none", "--count", *at, code=4)
    assert (proof.stdout, "found 12" in proof.stderr) == ("12\n", True)
    done = cli_json("delete", *BY_ID, "--counts", "counts.csv", "--backup", "b.ksb", "-y", *at)
    assert (done["changed"], done["ids_without_keys"]) == (12, 1)
    assert place.keys() == set(map(str.encode, others))
    assert counts() == {"42": 3, "a*b": 3, "x.y": 3, "[4]": 3, "77": 0}
    assert Path("counts.csv").stat().st_mode & 0o777 == 0o600
    assert cli_json("scan", *BY_ID, "--expect-none", "--counts", "counts.csv", *at)["passed"]
    assert set(counts().values()) == {0}
    cli("delete", *BY_ID, "-y", *at)  # its record shows why no id has a key
    cli("restore", "b.ksb", "-y", *at)
    assert place.keys() == before


@pytest.mark.slow
def test_ids_select_what_the_servers_own_globs_do(server):
    text = st.text("a1:*\\\n", min_size=1, max_size=3)
    forms = ["u:{}:*", "u:{}", "u:a:{}", "{}", "{}:*", "*:{}", "*:{}:*", "?:{}::*", "u:{}\\**"]
    keys = st.lists(st.tuples(st.sampled_from(["u:", ""]), text, st.sampled_from(["", ":"]), text))

    @settings(max_examples=40)
    @example(["1"], ["u:{}:*", "{}"], [("u:", "1", ":", "\n"), ("", "1", ":", "a")])
    @example(["1"], ["u:{}:a", "u:{}"], [("u:", "1", ":", "1"), ("u:", "1", "", "1")])
    @given(
        st.lists(text) | st.lists(st.text("a1", min_size=1)),
        st.lists(st.sampled_from(forms), min_size=1, max_size=3),
        keys,
    )
    def check(ids, patterns, keys):
        server.redis.flushdb()
        made = [p.replace("\\", "").replace("{}", id) for id in ids[::2] for p in patterns]
        server.put("k", *made, *map("".join, keys))
        globs = [p.replace("{}", keysweep.escape(id)) for p in patterns for id in ids]
        found = keysweep.scan(server.url, Selection(keys_from=ids, id_pattern=patterns))
        assert sorted(found) == sorted(set().union(*map(server.keys, globs)))

    check()


@pytest.mark.parametrize("pattern", ["user:{}*", "*{}", "u:{}?", "u:[ab]{}", "u:\\{}", "user:*"])
def test_an_id_needs_a_place_with_no_wildcard_beside_it(pattern):
    with pytest.raises(RefusedError, match=r"next to a wildcard|exactly one"):
        Selection(keys_from=["42"], id_pattern=pattern)


@pytest.mark.parametrize(("pattern", "id"), [("user:{}:*", "acme"), ("*:{}:name", "7")])
def test_ids_that_could_be_part_of_a_longer_one_are_refused(server, pattern, id):
    server.put(*keys_of("acme:7", "bar:9"))
    mixed = Selection(keys_from=[id, "bar:9"], id_pattern=pattern)
    with pytest.raises(RefusedError, match="longer id"):
        keysweep.delete(server.url, mixed, missing_ok=True)
    assert keysweep.delete(server.url, Selection(keys_from=["bar:9", "a:1"], id_pattern=pattern))
    assert keysweep.delete(server.url, Selection(keys_from=[id, "bar:9"], id_pattern="cart:{}"))
    assert set(map(str.encode, keys_of("acme:7"))) <= server.keys()


def test_it_takes_one_scan_or_none(server):
    server.fill(cart=20_000)

    def scans(selection):
        server.redis.config_resetstat()
        assert keysweep.delete(server.url, selection).changed == 100
        return server.calls().get("scan", 0)

    assert scans(Selection(keys_from=range(100), id_pattern=["cart:{}", "user:{}"])) == 0
    assert scans(Selection(keys_from=range(100, 200), id_pattern=PATTERNS)) > 0
    assert server.redis.dbsize() == 19_800


@pytest.mark.parametrize("pattern", PATTERNS)
def test_ids_of_which_none_has_a_key_are_refused(server, pattern):
    server.put(*keys_of(1))
    Path("ids.txt").write_text("7\n8\n")
    deleting = ("delete", "--keys-from", "ids.txt", "--id-pattern", pattern, "-u", server.url)
    for more in (["-y"], ["--dry-run"], ["--plan", "p.toml"], ["-y", "--counts", "counts.csv"]):
        assert "none of the ids has a key" in cli(*deleting, *more, code=2).stderr
    assert {"p.toml", "counts.csv"}.isdisjoint(os.listdir())
    assert cli_json(*deleting, "-y", "--missing-ok")["ids_without_keys"] == 2
    Path("ids.txt").write_text("[1]")
    assert cli_json(*deleting, "-y", "--ttl-over", "1s")["changed"] == 0
    assert keysweep.delete(server.url, Selection(keys_from=[7], id_pattern=pattern))


def test_bad_input_is_refused(server):
    server.put(*keys_of(1, 2))
    deleting = ("delete", "-y", "-u", server.url)
    for id in ("2 ", "2\u200b", "1.23457E+11"):
        write_ids(1, id)
        assert "line 3" in one_line(*deleting, *BY_ID, code=2)
    write_ids(1)
    assert "holds no counts" in one_line(*deleting, *BY_ID, "--counts", "ids.csv", code=2)
    assert "--id-pattern" in one_line(*deleting, "cart:*", "--counts", "c.csv", code=2)
    assert "--keys-from" in one_line(*deleting, "--id-pattern", "cart:{}", code=2)
    assert len(server.keys()) == 6


def test_no_output_or_file_holds_an_id(server, state_dir, caplog):
    ids = ["alice", "bob"]
    server.put(*keys_of(*ids, "carol"), "user:alice:alice", "user:bob:likes_alice")
    write_ids(*ids)
    at = ("-u", server.url)
    said = [cli("delete", *BY_ID, "--plan", "p.toml", *at)]
    said.append(cli("delete", *BY_ID, "--max-keys", 1, "-y", "--progress", "json", *at, code=3))
    said += [cli("audit", *BY_ID, *more, *at) for more in ([], ["--json", "--full"])]
    kept = [path.read_text() for path in (Path("p.toml"), *state_dir.glob("*/*.json"))]
    write_ids(*ids, "carol")
    assert "same ids" in one_line("apply", "p.toml", "-y", *at, code=2)
    write_ids(*ids[::-1])
    said += [cli("apply", "p.toml", "-y", *at), cli("runs", "show")]
    with caplog.at_level(logging.DEBUG, "keysweep"):
        keysweep.delete(server.url, Selection(keys_from=ids, id_pattern=PATTERNS))
    texts = [*(done.stdout + done.stderr for done in said), caplog.text, *kept]
    assert not [text for text in texts if "alice" in text or "bob" in text]
    digest = hashlib.sha256(b"alice\nbob\n").hexdigest()[:16]
    assert all(digest in text for text in texts[:6])
    assert server.keys() == set(map(str.encode, keys_of("carol")))


def test_many_patterns_are_held_as_a_digest(server, state_dir):
    ids = range(987_000, 987_050)
    server.put(*keys_of(*ids[:40], 5))
    patterns, at = [f"user:{id}:*" for id in ids], ("-u", server.url)
    said = [cli("delete", *patterns, "--plan", "p.toml", *at)]
    apart = Path("p.toml.patterns")
    apart.write_text((text := apart.read_text()).replace("987001", "5"))
    assert "has changed" in one_line("apply", "p.toml", "-y", *at, code=2)
    apart.write_text(text)
    said.append(cli("apply", "p.toml", "-y", *at))
    kept = [path.read_text() for path in (Path("p.toml"), *state_dir.glob("runs/*.json"))]
    for text in (*(done.stderr for done in said), *kept):
        assert ("50 patterns" in text, "user:987" in text) == (True, False)
    assert len(server.keys("user:*")) == 2
    audit = json.loads(cli("audit", *patterns, "--json", *at).stdout)
    Path("old.json").write_text(json.dumps(audit | {"selection": " or ".join(patterns)}))
    cli("audit", *patterns, "--since", "old.json", *at)


def test_a_resumed_run_keeps_the_first_counts(place):
    place.put(*keys_of(*range(100)))
    write_ids(*range(50))
    deleting = ("delete", *BY_ID, "--counts", "counts.csv", "-y", "-u", place.url)
    cli(*deleting, "--max-keys", 70, code=3)
    done = cli_json(*deleting, "--resume")
    assert (done["changed"], done["ids_without_keys"]) == (80, None)
    assert counts() == {str(id): 3 for id in range(50)}


def test_an_id_needs_a_key_in_only_one_database(server):
    server.put(*keys_of(1))
    server.client(db=3).mset(dict.fromkeys(keys_of(1, 2), "x"))
    write_ids(1, 2, 3)
    done = cli_json("delete", *BY_ID, "--all-dbs", "--counts", "counts.csv", "-y", "-u", server.url)
    assert (done["changed"], done["ids_without_keys"]) == (9, 1)
    assert counts() == {"1": 6, "2": 3, "3": 0}


@pytest.mark.parametrize("patterns", [PATTERNS, PATTERNS[1:]])
def test_an_index_gives_ids_for_as_long_as_it_lists_them(place, patterns):
    app = (redis.RedisCluster if hasattr(place, "nodes") else redis.Redis).from_url(place.url)
    place.put(*keys_of(1, 2, 3))
    app.sadd("erase", 1, 2, 9)
    hooks = keysweep.Hooks(on_preview=lambda preview: app.srem("erase", 2))
    selection = Selection(index="erase", id_pattern=patterns)
    done = keysweep.delete(place.url, selection, hooks=hooks)
    assert done.changed == done.skipped["no longer in the index"] == 2 * len(patterns) - 1
    assert (app.smembers("erase"), len(place.keys("*:2*"))) == ({b"1", b"9"}, 3)
    assert keysweep.scan(place.url, selection, expect_none=True).count()


def test_a_plan_holds_an_index_to_its_ids(server):
    server.put(*keys_of(1, 2))
    server.redis.sadd("erase", 1)
    cli("delete", "--index", "erase", "--id-pattern=cart:{}", "--plan", "p.toml", "-u", server.url)
    server.redis.sadd("erase", 2)
    assert "same ids" in one_line("apply", "p.toml", "-y", "-u", server.url, code=2)
    server.redis.srem("erase", 2)
    assert cli_json("apply", "p.toml", "-y", "-u", server.url)["changed"] == 1


def test_no_ids_are_no_proof(server):
    write_ids()
    for ids in (BY_ID, ("--index", "typo", "--id-pattern=cart:{}")):
        assert "no ids" in cli("scan", *ids, "--expect-none", "-u", server.url, code=2).stderr


def test_expect_none_needs_a_whole_scan_that_finds_nothing(server):
    server.fill(k=5)
    assert not keysweep.scan(server.url, "k:*", expect_none=True).count()
    assert keysweep.scan(server.url, "k:*").count()
    cli("scan", "other:*", "--expect-none", "-u", server.url)
    cli("scan", "other:*", "--expect-none", "--max-time", "1ms", "-u", server.url, code=3)


def test_expect_none_for_members(server):
    server.redis.sadd("buyers", 42)
    for which in (["buyers"], ["--keys", "b*"]):
        listing = ("members", "--expect-none", "-u", server.url, *which)
        assert "42" in cli(*listing, "42", code=4).stdout
        cli(*listing, "7")
    assert "without --delete" in one_line(*listing, "42", "--delete", "-y", code=2)
    assert not keysweep.members(server.url, "buyers", expect_none=True).count()


def test_a_record_can_be_removed_once_its_run_has_ended(server, state_dir):
    server.fill(k=30)

    def try_to_remove():
        (record,) = state_dir.glob("runs/*.json")
        assert "is going on" in one_line("runs", "remove", record.stem, code=2)

    midway = Midway(1, try_to_remove)
    done = keysweep.delete(server.url, "k:*", pace=Pace(rate=60), hooks=midway.hooks, note="n")
    assert midway.has_happened
    assert "which record" in one_line("runs", "remove", code=2)
    cli("runs", "remove", done.run[-4:])
    assert list(state_dir.glob("runs/*")) == []


def test_the_restore_of_an_erasure_shows_no_id(server):
    server.put(*keys_of("alice"))
    write_ids("alice")
    before, at = server.keys(), ("-y", "-u", server.url)
    cli("delete", *BY_ID, "--backup", "b.ksb", *at)
    for more in (["--plan", "p.toml", *at[1:]], ["other:*", *at], at):
        done = cli("restore", "b.ksb", *more)
        assert "alice" not in done.stdout + done.stderr + Path("p.toml").read_text()
    assert server.keys() == before
