"""What 0.2.0 stored is still found and opened. CONTRIBUTING.md says how the files were made.

The names and digests here are that release's. If one changes, users lose their checkpoints, and
their plans and unfinished backups are refused.
"""

import hashlib
import json
import os
import re
import shutil
import tomllib
import zlib
from pathlib import Path

import pytest

from bench.servers import until
from rig import cli, cli_json

RELEASED = Path(__file__).with_name("released") / "0.2.0"
TARGET = ["-s", "redis.sock"]
YEAR_2100_MS = 4_102_444_800_000
SAVED_AT_NS = 1_800_000_000 * 10**9
AT = "--at 2099-01-01T00:00:00Z"
IDLE = "--idle-over 1s --trust-idle-time"

# The name of each command's checkpoint.
CHECKPOINTS = {
    "delete session:*": "f90bf1fdcad0d27d5e652ae0",
    "delete session:* -n 3": "fc7d74a3b9b25b649bde93e8",
    "delete session:* --until-clean": "f90bf1fdcad0d27d5e652ae0",
    "delete session:* --until-memory 6MB": "f90bf1fdcad0d27d5e652ae0",
    "delete user:* session:1*": "79118f4d6f72d4da7c71f1e2",
    "delete --prefix session: --prefix odd[": "31cff6003e7a7695f90238a2",
    r"delete session:* \xff* --quoted-input": "6996a24f885c2dedbf08e1f8",
    "delete --all": "96f292674131aba7bd8c5f89",
    "delete session:* --exclude session:2 --exclude session:1*": "082f982ac1241bbce5b89d16",
    "delete session:* --regex [02468]$": "fcf23e1c6f981da92e8189c9",
    "delete cart:* --type hash": "0a5a89faf2d10a57c889b5f3",
    "delete session:* --no-ttl": "3c8f292da6ebb8d4aa0d6980",
    "delete cart:* --ttl-over 7d": "ba915c417a0bc150e681f552",
    f"delete old:* {IDLE}": "5572172962604e501f0b0b63",
    "delete session:* --larger-than 50": "f5768eddf0dd9dd0d8b5f9a5",
    "delete cart:* --has-field items --has-field owner": "f96b4f6ca9054c1bdc6f8b5a",
    "delete cart:* --lacks-field paid": "b5e95f758343211c037422df",
    "delete session:* --value-contains xx": "7dbd364dacbb4f0a5064c045",
    "delete session:* --value-lacks admin": "72dc62dfcde7760cdfab5cef",
    "delete cart:* --type hash --ttl-over 1h --larger-than 10 --has-field items": (
        "0e99703efc87d5ff36a50404"
    ),
    "delete --keys-from keys.txt": "752f883bebdaa46a89084bd8",
    "delete --keys-from keys.csv --column key": "dbb8992731db44044880b362",
    "delete --keys-from keys.txt --exclude session:1 --type string": "53d3d33da6221766eba6cd1c",
    "delete --index active": "ba1c4f9b3883e8cb261e035c",
    "delete --index jobs --index-template job:{}": "ef0edceb362fc056ed7dc6bf",
    "delete session:* --policy policy.toml": "0bf6d662aa2d887b416692c7",
    "expire session:* --ttl 1h --spread 10m": "6a56205ddda6aab20acba6d3",
    "expire session:* --ttl 1h --always": "5d82e28a51ec3892a8f6a54e",
    "expire cart:* --ttl 1h --xx": "2bfa47af38022220b188cebe",
    "expire cart:* --ttl 1h --lt": "9a9ccd329a9848ea2e2bbd1c",
    "expire cart:* --ttl 1h --xx --lt": "a1bcdc2b8f6cdbbdf24b8d75",
    f"expire session:* {AT}": "71c06059fb948c9c8dbb82a8",
    "expire cart:* --at 2101-01-01T00:00:00Z --gt": "cbbad514c2ad5d76102544d0",
    "expire --index active --ttl 1h": "a58ecf3d9e773365e4c1f75f",
    "persist cart:*": "3fbbf9f4ecdb66ba8897e4e3",
    "restore saved.ksb": "6bc9e272abc4ba9b21da6f49",
    "restore saved.ksb --replace": "6d67e2546e3f206fa3461c9b",
    "restore saved.ksb saved:1* --exclude saved:10": "cc2e5335d3c52d2b9b0902a7",
    "restore saved.ksb --keys-from saved.txt": "d00906b4df488f2add30ecb2",
    "restore saved.ksb --policy policy.toml": "b7a27c994732ea803f65358a",
    "members active session:* --delete": "ebeb5425300f5ceaee0d50d8",
    "members active session:* --delete --policy policy.toml": "ebeb5425300f5ceaee0d50d8",
    "members jobs --dangling job:{} --delete": "dbf98350ca058a185e6e9afb",
}

# For each plan: its command, and how many keys or members that changes.
PLANS = {
    "delete": (
        "delete session:* --exclude session:1* --backup undo.ksb --note OPS-1 --rate 900",
        9,
    ),
    "names": (r"delete \xff* --quoted-input --prefix user: --regex [0-4]$ --until-clean", 10),
    "hashes": ("delete cart:* --type hash --ttl-over 7d --has-field items --lacks-field paid", 20),
    "strings": (
        "delete session:* --no-ttl --larger-than 50 --value-contains x --value-lacks y",
        20,
    ),
    "idle": (f"delete old:* {IDLE} --backup undo.ksb", 20),
    "memory": ("delete session:* --until-memory 1GB", 0),
    "list": ("delete --keys-from keys.txt", 10),
    "column": ("delete --keys-from keys.csv --column key", 10),
    "narrowed-list": ("delete --keys-from keys.txt --exclude session:1", 9),
    "index": ("delete --index jobs --index-template job:{}", 20),
    "protected": ("delete session:* --policy policy.toml", 9),
    "databases": ("delete session:* --all-dbs --backup undo", 40),
    "expire": ("expire session:* --ttl 1h --spread 10m", 20),
    "expire-at": (f"expire cart:* {AT} --xx --lt", 20),
    "persist": ("persist cart:* --max-matches 20", 20),
    "restore": ("restore saved.ksb --replace", 20),
    "restore-list": ("restore saved.ksb --keys-from saved.txt", 10),
    "members": ("members active session:1* --delete --backup undo.ksb", 11),
    "dangling": ("members jobs --dangling job:{} --delete", 10),
    "flush": ("flush -n 3", 20),
}
DIGESTS = {
    "list": {"keys": "d9e489e5294bc8deec2f3ae5"},
    "column": {"keys": "8f51c6f2c9e27872cfa9d60f"},
    "narrowed-list": {"keys": "c5f771a0441169836a1eabb3"},
    "protected": {"policy": "ec60a7859686aa4f2564342c5455f9c838d4824a99df0a04e61bbd7a96ba9ab4"},
    "restore": {"keys": "d47632e197f596fb981d31de"},
    "restore-list": {"keys": "5203d9ab2cd37042d4ad2ae7"},
}


def stock(server):
    """The keys that the release worked on."""
    server.fill(session=20, user=20, job=20)
    with server.redis.pipeline(transaction=False) as pipe:
        value = server.redis.dump("user:0")
        for n in range(20):
            pipe.hset(f"cart:{n}", mapping={"items": n, "owner": "ann"})
            pipe.pexpireat(f"cart:{n}", YEAR_2100_MS)
            pipe.restore(f"old:{n}", 0, value, idletime=86_400)
            pipe.sadd("active", f"session:{n}")
        pipe.zadd("jobs", {n: n for n in range(30)})
        pipe.execute()
    server.client(db=3).mset({f"session:{n}": "three" for n in range(20)})


@pytest.fixture
def shop(start, monkeypatch, state_dir):
    """A server at the release's address, and the release's files in the working folder."""
    server = start("unixsocket redis.sock")
    stock(server)
    shutil.copytree(RELEASED, server.folder, dirs_exist_ok=True)
    monkeypatch.chdir(server.folder)
    os.utime("saved.ksb", ns=(SAVED_AT_NS, SAVED_AT_NS))  # it is part of a restore's name
    state_dir.mkdir()
    return server


def wait_for_idle_times(server, command):
    """A server knows of no reads from before its start."""
    if "--idle-over" in command:
        until(lambda: server.info("server").number("uptime_in_seconds") >= 2)


def id_of(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def ids_of(server):
    return [server.info("server")["run_id"][:12], server.info("replication")["master_replid"][:12]]


def checkpoints_in(folder):
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.parametrize("command", CHECKPOINTS)
def test_a_checkpoint_is_resumed_and_keeps_its_name(shop, state_dir, command):
    name = CHECKPOINTS[command]
    wait_for_idle_times(shop, command)
    if "--until-memory" in command:
        shop.call("SETRANGE", "ballast", 7_000_000, "x")
    released = checkpoints_in(Path("checkpoints"))[name]
    shutil.copy(f"checkpoints/{name}.json", state_dir)
    result = cli_json(*command.split(), *TARGET, "-y", "--resume", "--max-keys", 2, code=3)
    assert result["resumed"]
    written = checkpoints_in(state_dir)
    assert written.keys() == {name}
    assert written[name] != released
    assert written[name]["work"] == released["work"]  # how a run with a new backup file finds it


def test_each_of_all_databases_has_the_checkpoint_that_it_has_alone(shop, state_dir):
    cli("delete", "session:*", "--all-dbs", *TARGET, "-y", "--max-keys", 25, code=3)
    names = {CHECKPOINTS["delete session:*"], CHECKPOINTS["delete session:* -n 3"]}
    assert checkpoints_in(state_dir).keys() == names


SOCKET = "(['redis.sock'], None, 0)"
SESSIONS = "([b'session:*'], [], None, (b'', b'', b'', b'', b''), None)"
EVERYTHING = "([b'*'], [], None, (b'', b'', b'', b'', b''), None)"


@pytest.mark.parametrize(
    ("command", "selection", "operation", "protected"),
    [
        ("delete session:*", SESSIONS, "delete", []),
        ("delete session:* --policy policy.toml", SESSIONS, "delete", ["b'session:1*'"]),
        ("expire session:* --ttl 1h --spread 10m", SESSIONS, "('nx', 3600000, True)", []),
        (f"expire session:* {AT}", SESSIONS, "('nx', 4070908800000, False)", []),
        ("persist cart:*", SESSIONS.replace("session", "cart"), "('xx', -1, False)", []),
        ("members active session:* --delete", repr((b"active", SESSIONS)), "delete members", []),
        (
            "members jobs --dangling job:{} --delete",
            repr((repr((b"jobs", EVERYTHING)), b"job:{}")),
            "delete members",
            [],
        ),
    ],
    ids=["delete", "a policy", "--ttl", "--at", "persist", "members", "--dangling"],
)
def test_a_backup_keeps_its_run_id(shop, state_dir, command, selection, operation, protected):
    """The id is a digest of the backup's absolute path too, so here are its other parts."""
    assert id_of(SOCKET, selection, operation, "None", *protected) == CHECKPOINTS[command]
    backup = Path("undo.ksb").resolve()
    cli(*command.split(), *TARGET, "-y", "--backup", backup.name, "--max-keys", 2, code=3)
    run_id = id_of(SOCKET, selection, operation, str(backup), *protected)
    assert checkpoints_in(state_dir).keys() == {run_id}
    assert run_id.encode() in backup.read_bytes()[:192]


def test_a_checkpoint_is_named_after_a_host_and_port(shop, state_dir):
    cli("delete", "session:*", "-u", f"{shop.url}/3", "-y", "--max-keys", 2, code=3)
    name = id_of(f"(['{shop.address}'], None, 3)", SESSIONS, "delete", "None")
    assert checkpoints_in(state_dir).keys() == {name}


def apply_words(name):
    return ["apply", f"{name}.toml", *TARGET, "-y", *["-n", 3] * (name == "flush")]


def point_at(server, plan):
    """The plan's server is gone. Its ids and their checksum are all that is edited."""
    ids = ids_of(server)
    checksum = id_of("redis.sock", "False", "redis.sock", *ids)[:8]
    text = re.sub(r"(?m)^ids = .*", f"ids = {json.dumps(ids)}", plan.read_text())
    plan.write_text(re.sub(r"(?m)^checksum = .*", f'checksum = "{checksum}"', text))


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_is_applied_on_its_own_server_only(shop, name):
    refusal = cli(*apply_words(name), code=2).stderr
    assert "redis.sock" in refusal
    assert f"{name}.toml" not in refusal  # as it would be if any line could not be read
    point_at(shop, Path(f"{name}.toml"))
    command, changed = PLANS[name]
    wait_for_idle_times(shop, command)
    if name in ("hashes", "strings", "idle") and shop.version < (7, 2):
        pytest.skip("it needs CLIENT NO-TOUCH")
    assert cli_json(*apply_words(name))["changed"] == changed
    assert any(Path().glob("undo*")) == ("--backup" in command)


@pytest.mark.parametrize("name", ["delete", *DIGESTS])
def test_a_new_plan_has_the_same_digests(shop, name):
    cli(*PLANS[name][0].split(), *TARGET, "--plan", "new.toml")
    for plan in (Path("new.toml"), Path(f"{name}.toml")):
        digests = tomllib.loads(plan.read_text())["digests"]
        released = {"policy": "none", "keys": None} | DIGESTS.get(name, {})
        assert {what: digests.get(what) for what in released} == released


def sessions_in(server, db):
    client = server.client(db=db)
    return {key: client.get(key) for key in client.keys("session:*")}


def point_folder_at(server, folder):
    contents = json.loads((folder / "contents.json").read_text())
    for backup in contents["backups"]:
        backup["ids"] = ids_of(server)
    (folder / "contents.json").write_text(json.dumps(contents))


def test_a_backup_folder_is_restored(shop):
    before = [sessions_in(shop, db) for db in (0, 3)]
    shop.call("FLUSHALL")
    point_folder_at(shop, Path("folder"))
    assert cli_json("restore", "folder", *TARGET, "-y")["changed"] == 40
    assert [sessions_in(shop, db) for db in (0, 3)] == before


def test_a_file_of_a_backup_folder_is_restored_to_another_server(server):
    file = RELEASED / "folder" / "redis.sock-80ea98-db3.ksb"
    cli("restore", file, "-u", f"{server.url}/3", "-y")
    assert sessions_in(server, 3) == {b"session:%d" % n: b"three" for n in range(20)}


def test_an_unfinished_backup_folder_is_appended_to(shop, state_dir):
    """The run had done db 0, and 5 keys of db 3. Each file gets the run id for its new path."""
    before, folder = [sessions_in(shop, db) for db in (0, 3)], Path("unfinished").resolve()
    point_folder_at(shop, folder)
    for db in (0, 3):
        file = folder / f"redis.sock-80ea98-db{db}.ksb"
        work = (f"(['redis.sock'], None, {db})", SESSIONS, "delete")
        old_id, new_id = id_of(*work, f"/tmp/undo/{file.name}"), id_of(*work, str(file))
        released = file.read_bytes()
        header = released[:192].replace(old_id.encode(), new_id.encode())
        file.write_bytes(header + zlib.crc32(header).to_bytes(4, "little") + released[196:])
        shutil.copy(f"checkpoints/{old_id}.json", state_dir / f"{new_id}.json")
    shop.redis.delete(*before[0])
    shop.client(db=3).delete(*(f"session:{n}" for n in (6, 8, 11, 18, 19)))

    command = ["delete", "session:*", "--all-dbs", "--backup", folder, *TARGET, "-y", "--resume"]
    assert cli_json(*command)["changed"] == 15
    assert not checkpoints_in(state_dir)
    assert cli_json("restore", folder, *TARGET, "-y")["changed"] == 40
    assert [sessions_in(shop, db) for db in (0, 3)] == before


# For each record: its status, its count of changes, and some of what `runs show` prints.
RECORDS = {
    "20270102-060837-21f9": ("complete", 40, "--all-dbs", "/home/ops/folder"),
    "20270102-060838-27ad": ("incomplete", 4, "keys.csv", "--max-keys 4"),
    "20270102-060838-9251": ("complete", 9, "OPS-1", "/home/ops/delete.toml", "--rate 900"),
    "20270102-060839-1a0a": ("complete", 10, "job:{}"),
    "20270102-060839-44e0": ("complete", 20, "/home/ops/saved.ksb"),
    "20270102-060840-80ab": ("killed", 7, "set --rate 3", "pause"),
}


@pytest.mark.parametrize("id", RECORDS)
def test_a_record_is_listed_and_shown(state_dir, id):
    shutil.copytree(RELEASED / "runs", state_dir / "runs")
    status, changed, *texts = RECORDS[id]
    assert re.search(rf"{id} +{status}( \d+%)? +{changed} ", cli("runs", "--all").stdout)
    record = json.loads(cli("runs", "show", id, "--json").stdout)
    assert (record["status"], record["changed"]) == (status, changed)
    shown = cli("runs", "show", id).stdout
    assert [text for text in ["`ops` on `bastion`", *texts] if text not in shown] == []
