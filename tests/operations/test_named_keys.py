"""What the user names must exist: a group of rows or members with no key refuses a change."""

import uuid

import pytest

import keysweep
from keysweep import RefusedError, Selection
from rig import cli, cli_json, one_line

JAVA = b"\xac\xed\x00\x05t\x00$"
IDS = [str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))).encode() for n in range(30)]
NAMES = ["ann", "bob", "carl", "dora", "eve", "fred", "gus", "hal"]
CARTS = [f"cart:{n}" for n in range(50)]


@pytest.fixture
def listing(tmp_path):
    def write(*rows):
        (path := tmp_path / "keys.txt").write_text("".join(f"{row}\n" for row in rows))
        return path

    return write


def deleting(server, path):
    return ("delete", "--keys-from", path, "-y", "-u", server.url)


def test_globs_among_keys_are_refused_by_every_kind_of_change(server, listing, tmp_path):
    server.put(*CARTS, *(f"user:{n}:profile" for n in range(50)))
    path = listing(*(row for n in range(8, 50) for row in (f"cart:{n}", f"user:{n}:*")))
    listed = ("--keys-from", path, "-y", "-u", server.url)
    for command in (
        ["delete"],
        ["delete", "--dry-run"],
        ["delete", "--resume"],
        ["delete", "--plan", tmp_path / "plan"],
        ["expire", "--ttl", "1h"],
        ["persist"],
    ):
        complaint = one_line(*command, *listed, code=2)
        assert "line 2 of the list, user:8:*," in complaint
    with pytest.raises(RefusedError, match="missing_ok=True"):
        keysweep.delete(server.url, Selection(keys_from=path))
    assert len(server.keys()) == 100
    looked = cli("scan", "--count", "--keys-from", path, "-u", server.url)
    assert (looked.stdout, "user:8:*" in looked.stderr) == ("42\n", True)
    assert cli_json("delete", *listed, "--missing-ok")["changed"] == 42


def test_a_plain_group_needs_a_key_from_five_rows_on(server, listing):
    server.put(*CARTS)
    gone = [f"order:{n}" for n in range(5)]
    assert "line 51" in one_line(*deleting(server, listing(*CARTS, *gone)), code=2)
    assert cli_json(*deleting(server, listing(*CARTS, *gone)), "cart:1")["changed"] == 1
    assert cli_json(*deleting(server, listing(*CARTS, *gone[:4])))["changed"] == 49


@pytest.mark.parametrize("form", ["users:{}:profile", "{}:user:1", "user:{}:%"])
def test_small_groups_with_no_key_are_judged_together(server, listing, form):
    server.put("cart:1", *(f"user:{name}:profile" for name in NAMES))
    rows = [form.format(name) for name in NAMES]
    complaint = one_line(*deleting(server, listing("cart:1", *rows)), code=2)
    assert ("line 2 " in complaint, "7 more" in complaint) == (True, True)
    server.client(db=3).set("other", 1)
    assert cli_json(*deleting(server, listing("cart:1", *rows[:4])), "--all-dbs")["changed"] == 1


def test_a_row_that_is_excluded_need_not_be_a_key(server, listing):
    server.put(*CARTS)
    command = deleting(server, listing("# exported list", *CARTS))
    cli(*command, "cart:*", code=2)
    assert cli_json(*command, "--exclude", "#*")["changed"] == 50
    server.put("cart:1")
    server.redis.sadd("ids", 1, "no id")
    indexed = ("--index", "ids", "--index-template", "cart:{}", "--exclude", "cart:no*")
    assert cli_json("delete", *indexed, "-yu", server.url)["changed"] == 1


def test_one_key_settles_its_group(server, listing):
    server.put("cart:1499")
    assert cli_json(*deleting(server, listing(*(f"cart:{n}" for n in range(1500)))))["changed"] == 1


def test_numbers_that_are_keys_by_chance_settle_nothing(server, listing):
    server.put("7", *CARTS)
    assert "cart:<row>" in one_line(*deleting(server, listing(*range(50))), code=2)


def test_a_programs_own_keys_and_index_are_taken_as_they_are(server):
    server.redis.sadd("index", *CARTS)
    assert keysweep.delete(server.url, Selection(keys_from=[*CARTS, "user:8:*"])).gone == 51
    assert keysweep.delete(server.url, Selection(index="index")).gone == 50


def test_a_completed_list_is_exempt_only_where_it_was_completed(start, listing):
    first, second, path = start(), start(), listing(*CARTS)
    first.put(*CARTS)
    assert keysweep.delete(first.url, Selection(keys_from=path)).changed == 50
    assert cli_json(*deleting(first, path), "--dry-run")["gone"] == 50
    assert cli_json(*deleting(first, path))["gone"] == 50
    cli(*deleting(first, path), "-n", 1, code=2)
    cli(*deleting(second, path), code=2)
    cli(*deleting(first, listing(*CARTS[1:])), code=2)


def test_a_completed_list_must_have_covered_every_database(start, listing, tmp_path):
    first, second, path = start(), start(), listing(*CARTS)
    first.client(db=3).mset(dict.fromkeys(CARTS, 1))
    second.put(*(f"app:{key}" for key in CARTS))
    for changed in (50, 0):
        assert cli_json(*deleting(first, path), "--all-dbs")["changed"] == changed
    (targets := tmp_path / "targets").write_text(f"{first.url}\n{second.url}\n")
    both = ("delete", "--keys-from", path, "-y", "--all-dbs", "--targets", targets)
    assert "is not a key" in one_line(*both, code=2)


def test_a_run_that_removed_no_key_exempts_nothing(server, listing):
    server.put("other")
    server.client(db=3).mset(dict.fromkeys(CARTS, 1))
    delete, *listed = deleting(server, listing(*CARTS))
    for earlier in ("expire --ttl 1d --all-dbs", "persist --missing-ok", "delete --missing-ok"):
        cli(*earlier.split(), *listed)
        assert "db 3" in one_line(delete, *listed, code=2)


def test_a_delete_with_missing_ok_exempts_only_a_delete(server, listing):
    server.put("cart:1")
    delete, *listed = deleting(server, listing("cart:1", "user:8:*"))
    cli(delete, *listed, "--missing-ok")
    cli(delete, *listed)
    assert "is not a key" in one_line("persist", *listed, code=2)


def test_a_stopped_run_is_exempt_only_when_it_is_resumed(server, listing):
    server.put(*CARTS)
    command = deleting(server, listing(*CARTS))
    cli(*command, "--max-keys", 10, code=3)
    server.call("FLUSHDB")
    cli(*command, code=2)
    cli(*command, "--resume", "--dry-run")
    cli(*command, "--resume")


def test_a_key_in_one_database_will_do(server, listing):
    for db, key in ((0, "a b:1"), (3, "cart:1")):
        server.client(db=db).set(key, 1)
    command = (*deleting(server, listing("a b:1", *CARTS)), "--all-dbs")
    assert [cli_json(*command)["changed"] for _ in range(2)] == [2, 0]
    for db in (0, 3):
        server.client(db=db).sadd("tag[1]", *CARTS)
    server.client(db=3).set("cart:1", 1)
    server.client(db=5).set("other", 1)
    assert cli_json("delete", "--index", "tag[1]", "--all-dbs", "-yu", server.url)["changed"] == 1


def test_a_plan_is_judged_again_when_it_is_applied(server, tmp_path):
    server.put(*CARTS)
    server.redis.sadd("index", *CARTS)
    for name, waiver in (("strict", []), ("lax", ["--missing-ok"])):
        cli("delete", "--index", "index", "--plan", tmp_path / name, *waiver, "-u", server.url)
    server.redis.delete(*CARTS)
    with pytest.raises(RefusedError, match="49 more like it"):
        keysweep.apply(server.url, tmp_path / "strict")
    assert keysweep.apply(server.url, tmp_path / "lax").gone == 50


def test_apply_says_what_to_put_in_the_plan(server, listing, tmp_path):
    server.put(*CARTS)
    plan = tmp_path / "plan.toml"
    cli("delete", "--keys-from", listing(*CARTS), "--plan", plan, "-u", server.url)
    server.redis.delete(*CARTS)
    complaint = one_line("apply", plan, "-yu", server.url, code=2)
    assert "`missing_ok = true` under [options]" in complaint
    assert "--missing-ok" not in complaint
    plan.write_text(plan.read_text() + "[options]\nmissing_ok = true\n")
    assert cli_json("apply", plan, "-yu", server.url)["gone"] == 50


def test_a_pattern_is_refused_as_the_name_of_a_set(server):
    for n in range(5):
        server.redis.sadd(f"segment:{n}:members", 42)
    name, target = "segment:*:members", ("-u", server.url)
    for command in (
        ["members", name, "42", "--delete", "-y"],
        ["members", name, "42"],
        ["members", name, "--dangling", "user:{}", "--delete", "-y"],
        ["delete", "--index", name, "-y"],
        ["scan", "--index", name],
    ):
        assert "not a pattern" in one_line(*command, *target, code=2)
    cli("members", name, "42", "--delete", "-y", "--missing-ok", *target)
    server.redis.sadd(name, 42)
    assert cli_json("members", name, "42", "--delete", "-y", *target)["changed"] == 1
    assert len(server.keys()) == 5


@pytest.mark.parametrize("plain", [0, 20])
@pytest.mark.parametrize(("form", "named"), [(JAVA + b"%b", "Java"), (b'"%b"', "quotes")])
def test_serialised_ids_are_refused_with_no_advice_to_go_ahead(server, form, named, plain):
    server.redis.sadd("ids", *(form % id for id in IDS), *IDS[:plain])
    server.put(*(b"job:" + id for id in IDS[:10]))
    for command in (
        ["delete", "--index", "ids", "--index-template", "job:{}"],
        ["members", "ids", "--dangling", "job:{}", "--delete"],
        ["members", "ids", "--dangling", "job:{}", "--delete", "--all"],
    ):
        complaint = one_line(*command, "-y", "-u", server.url, code=2)
        assert named in complaint
        assert not any(word in complaint for word in ("--all", "--missing-ok"))
        assert not any(id[:8].decode() in complaint for id in IDS)
    assert (len(server.keys()), server.redis.scard("ids")) == (11, 30 + plain)
