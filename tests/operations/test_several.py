"""--all-dbs and --targets: one preview, one question and one result."""

import json
import shlex

import pytest

import keysweep
from keysweep import Hooks, Pace, RefusedError, Selection
from rig import Midway, cli, cli_json, on_a_terminal, one_line

DBS = (0, 3, 9)


class Fleet:
    """Two servers. Each database has the same key names, with values of its own."""

    def __init__(self, start, folder):
        self.servers = [start(), start()]
        self.urls = [server.url for server in self.servers]
        self.clients = {(s.address, db): s.client(db=db) for s in self.servers for db in DBS}
        for place, client in self.clients.items():
            client.mset({"other": "x"} | {f"k:{n}": repr(place) for n in range(100)})
        self.file = folder / "targets.txt"
        self.file.write_text("\n".join(self.urls))
        self.options = ("--targets", self.file, "--all-dbs")

    def contents(self):
        return {
            p: dict(zip(keys := c.keys(), c.mget(keys), strict=True))
            for p, c in self.clients.items()
        }

    def left(self):
        return sum(len(client.keys("k:*")) for client in self.clients.values())


@pytest.fixture
def fleet(start, tmp_path):
    return Fleet(start, tmp_path)


def test_one_question_and_every_key_goes_back_where_it_came_from(fleet, stack, tmp_path):
    before = fleet.contents()
    arguments = ["delete", "k:*", "--backup", tmp_path / "undo", *fleet.options]
    code, screen = on_a_terminal(stack, map(str, arguments), b"[y/N]", b"y\n")
    assert (code, screen.count("[y/N]"), fleet.left()) == (0, 1, 0)
    assert "Delete 600 keys (k:*) in 6 databases" in screen
    undo = next(line for line in screen.splitlines() if "undo " in line)
    command = shlex.split(undo[undo.index("keysweep restore") :])[1:]
    assert "not among the targets" in one_line(*command[:2], "-y", "-u", fleet.urls[0], code=2)
    fleet.file.write_text("\n".join(reversed(fleet.urls)))
    result = cli_json(*command, "-y")
    assert {(each["target"], each["db"]) for each in result["parts"]} == before.keys()
    assert fleet.contents() == before


def test_a_backup_folder_that_has_lost_a_file_is_refused(fleet, tmp_path):
    keysweep.delete(fleet.urls, "k:*", all_dbs=True, backup=tmp_path / "undo")
    next((tmp_path / "undo").glob("*db3.ksb")).unlink()
    with pytest.raises(RefusedError, match=r"db3\.ksb"):
        keysweep.restore(fleet.urls, tmp_path / "undo")
    with pytest.raises(RefusedError, match="never overwritten"):
        keysweep.delete(fleet.urls, "other", backup=tmp_path / "undo")


def test_a_server_that_is_down_is_named_and_the_others_are_done(fleet):
    down, up = fleet.servers
    down.kill()
    for command in (("scan", "k:*"), ("delete", "k:*", "-y")):
        result = cli_json(*command, *fleet.options, code=1)
        assert down.address in result["reason"]
        assert [part["status"] for part in result["parts"]] == ["failed", *["complete"] * 3]
    assert (result["changed"], up.keys()) == (300, {b"other"})


def test_one_refusal_changes_nothing_anywhere(fleet, stack):
    replica = fleet.servers[0].replica(stack)
    with pytest.raises(RefusedError, match=f"db 0 of {replica.address}: .* is a replica"):
        keysweep.delete([fleet.urls[1], replica.url], "k:*")
    other_name = f"redis://localhost:{fleet.servers[1].port}"
    with pytest.raises(RefusedError, match="the same server"):
        keysweep.delete([*fleet.urls, other_name], "k:*")
    assert fleet.left() == 600


def test_limits_count_over_all_and_resume_finishes(fleet, tmp_path, state_dir):
    before, options = fleet.contents(), {"all_dbs": True, "backup": tmp_path / "undo"}
    with pytest.raises(RefusedError, match="more than 599"):
        keysweep.delete(fleet.urls, "k:*", max_matches=599, **options)
    first = keysweep.delete(fleet.urls, "k:*", pace=Pace(max_keys=250), **options)
    assert (first.status, first.changed, first.resumable, fleet.left()) == (
        "incomplete",
        250,
        True,
        350,
    )
    rest = keysweep.delete(fleet.urls, "k:*", resume=True, max_matches=350, **options)
    assert (rest.status, rest.changed, list(state_dir.glob("*.json"))) == ("complete", 350, [])
    assert keysweep.restore(fleet.urls, options["backup"]).changed == 600
    assert fleet.contents() == before


def test_a_resumed_expire_does_not_extend_a_database_that_was_done(fleet):
    options = {"ttl": 5000, "when": "always", "all_dbs": True}
    keysweep.expire(fleet.urls[0], "k:*", pace=Pace(max_keys=150), **options)
    assert keysweep.expire(fleet.urls[0], "k:*", resume=True, **options).changed == 150
    assert keysweep.persist(fleet.urls, "k:*", all_dbs=True).changed == 300


def test_a_restart_after_an_early_database_was_done_is_not_complete(fleet):
    server = fleet.servers[0]
    server.client(db=9).mset({f"k:{n}": "x" for n in range(2000)})
    server.call("SAVE")
    hooks = Midway(201, lambda: (server.kill(), server.start()), then_hurry=True).hooks
    result = keysweep.delete(server.url, "k:*", all_dbs=True, pace=Pace(rate=200), hooks=hooks)
    assert [part.status for part in result.parts[:2]] == ["incomplete"] * 2
    assert (result.status, len(server.keys("k:*"))) == ("incomplete", 100)


def test_databases_of_a_server_take_turns_and_servers_are_bounded(fleet, start):
    more = [start() for _ in range(7)]
    for server in more:
        server.fill(k=100)
    seen, steering = [], keysweep.Steering()

    def watch(progress):
        seen.append([node.address for node in progress.nodes])
        if sum(len(at_once) >= 8 for at_once in seen) == 3:
            steering.set(rate=None)

    urls, hooks = [*fleet.urls, *(s.url for s in more)], Hooks(on_progress=watch, steering=steering)
    assert keysweep.delete(urls, "k:*", all_dbs=True, pace=Pace(rate=10), hooks=hooks)
    assert max(map(len, seen)) == 8
    assert all(len({a.partition("/")[0] for a in at_once}) == len(at_once) for at_once in seen)


def test_a_list_is_read_once_for_all(fleet):
    keys = (f"k:{n}" for n in range(10))
    assert keysweep.delete(fleet.urls, Selection(keys_from=keys), all_dbs=True).changed == 60


def test_a_plan_is_for_those_servers_and_databases(fleet, tmp_path):
    plan = tmp_path / "plan.toml"
    cli("delete", "k:*", "--plan", plan, *fleet.options)
    assert "is also for" in one_line("apply", plan, "-y", "-u", fleet.urls[0], code=2)
    new = fleet.servers[0].client(db=5)
    new.set("k:1", "x")
    assert "not for db 5" in one_line("apply", plan, "-y", "--targets", fleet.file, code=2)
    new.flushdb()
    fleet.clients[fleet.servers[0].address, 3].flushdb()
    assert cli_json("apply", plan, "-y", "--targets", fleet.file)["changed"] == 500


def test_scan_says_where_each_key_is(fleet):
    lines = cli("scan", "k:7", *fleet.options).stdout.splitlines()
    assert sorted(lines) == sorted(f"{server}\t{db}\tk:7" for server, db in fleet.clients)
    keys = json.loads(cli("scan", "k:7", "--json", *fleet.options).stdout)["keys"]
    assert {(each["target"], each["db"]) for each in keys} == fleet.clients.keys()
    assert cli("scan", "--count", "--all-dbs", "-u", fleet.urls[0]).stdout == "303\n"


def test_a_violations_command_is_for_its_own_database(fleet, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('version = 1\nnamespaces = ["k", "other"]')
    cli("check", "--policy", policy, *fleet.options)
    fleet.clients[fleet.servers[1].address, 9].set("stray:1", "x")
    fleet.file.write_text("\n".join(f"{url}/0" for url in fleet.urls))
    (violation,) = cli_json("check", "--policy", policy, *fleet.options, code=4)["violations"]
    assert cli(*shlex.split(violation["command"])[1:]).stdout == "stray:1\n"


def test_a_targets_file_as_people_save_it(fleet):
    first, second = fleet.urls
    text = f"\ufeffURL\r\n# production\r\n\r\n {first}/3 \r\n{first}/3\r\n{second}  # staging\r\n"
    fleet.file.write_bytes(text.encode())
    assert cli("scan", "--count", "--targets", fleet.file).stdout == "202\n"
    assert keysweep.scan(None, targets=fleet.file).count().matched == 202
    fleet.file.write_text(f"{first}\nredis://:hunter2#@host\n")
    complaint = one_line("scan", "--targets", fleet.file, code=2)
    assert ("line 2" in complaint, "hunter2" in complaint) == (True, False)
    assert "keep one" in one_line("scan", "--all-dbs", "-n", 3, "-u", first, code=2)


def test_all_dbs_is_refused_where_the_databases_cannot_be_listed(fleet):
    with pytest.raises(RefusedError, match=r"\+info"):
        keysweep.delete(fleet.servers[0].user("~* +@all -info"), "k:*", all_dbs=True)


def test_a_scans_json_is_a_list_for_its_own_database_only(fleet, tmp_path):
    listed, url = tmp_path / "keys.json", fleet.urls[0]
    deleting = ("delete", "--keys-from", listed, "-y", "-u", url)
    listed.write_text(cli("scan", "k:1", "--json", *fleet.options).stdout)
    assert "several databases" in one_line(*deleting, code=2)
    listed.write_text(cli("scan", "k:1", "--json", "-n", 3, "-u", url).stdout)
    assert "is for db 3" in one_line(*deleting, "-n", 0, code=2)
    assert cli_json(*deleting, "-n", 3)["changed"] == 1
    elsewhere = cli_json(*deleting[:-1], fleet.urls[1], "-n", 3)
    assert f"made by a scan of {fleet.servers[0].address}" in elsewhere["notes"][0]
    listed.write_text(cli("scan", "k:2", *fleet.options).stdout)
    assert "cut -f 3" in one_line(*deleting, code=2)


def test_a_backup_folder_is_listed_and_restored_in_part(fleet, tmp_path):
    keysweep.delete(fleet.urls, "k:*", all_dbs=True, backup=tmp_path / "undo")
    lines = cli("restore", tmp_path / "undo", "k:7", "--list").stdout.splitlines()
    assert sorted(lines) == sorted(f"{server}\t{db}\tk:7" for server, db in fleet.clients)
    (listed := tmp_path / "keys.txt").write_text("k:7\nk:8\n")
    assert (
        keysweep.restore(fleet.urls, tmp_path / "undo", Selection(keys_from=listed)).changed == 12
    )


@pytest.mark.parametrize("call", ["delete", "scan"])
def test_keys_that_are_swapped_into_an_empty_database_are_not_complete(fleet, call):
    server, swapped = fleet.servers[0], []

    def swap(progress):
        if progress.matched and not swapped:
            swapped.append(server.call("SWAPDB", 9, 12))

    options = {"all_dbs": True, "pace": Pace(rate=300), "hooks": Hooks(on_progress=swap)}
    result = getattr(keysweep, call)(server.url, "k:*", **options)
    result = result.count() if call == "scan" else result
    assert (result.status, server.client(db=12).dbsize()) == ("incomplete", 101)


def test_freed_memory_counts_once(server):
    for db in (0, 1, 2):
        server.client(db=db).mset({f"k:{n}": "x" * 10_000 for n in range(200)})
    before = int(server.info("memory")["used_memory"])
    result = keysweep.delete(server.url, "k:*", all_dbs=True)
    fall = before - int(server.info("memory")["used_memory"])
    assert result.freed_bytes == pytest.approx(fall, rel=0.2)


def test_an_audit_has_a_report_a_page_and_a_comparison_for_each(fleet, tmp_path):
    (saved := tmp_path / "saved.json").write_text(cli("audit", "--json", *fleet.options).stdout)
    grown = fleet.servers[1]
    grown.client(db=3).mset({f"new:{n}": "x" for n in range(50)})
    options = ("--since", saved, "--html", tmp_path / "audit.html", *fleet.options)
    parts = cli_json("audit", *options)["parts"]
    assert [(p["target"], p["db"]) for p in parts if p["growth"]] == [(grown.address, 3)]
    assert len(list(tmp_path.glob("audit-*-db?.html"))) == 6
    shown = cli("audit", *options).stdout
    assert (shown.count("\nAudit  "), "--all-dbs" in shown) == (6, False)
    assert keysweep.audit(f"{grown.url}/3", since=saved).growth[0].keys == 50
