"""What an audit or a check says about the keys and databases that it did not count."""

import json
from dataclasses import asdict

import pytest

import keysweep
from bench.servers import until
from keysweep import Pace, Selection
from rig import cli

NO_UID = Selection(value_lacks="uid")
PATIENT = Pace(max_latency=0.005)


@pytest.fixture
def save(tmp_path):
    def save(*arguments, **options):
        path = tmp_path / "old.json"
        path.write_text(json.dumps(asdict(keysweep.audit(*arguments, **options))))
        return path

    return save


@pytest.fixture
def too_big(server):
    """Ten strings that only PATIENT searches, and a small one."""
    if server.version < (7, 2):
        pytest.skip("this server has no CLIENT NO-TOUCH")
    server.redis.mset({f"b:{n}": "x" * 200_000 for n in range(10)} | {"c:1": "x"})


def changes(audit):
    return {each.shape: (each.state, each.keys_before, each.keys) for each in audit.growth}


def test_a_database_that_was_emptied_is_compared(server, save):
    server.put("a:1")
    server.client(db=7).mset({f"job:{n}": "x" for n in range(50)})
    old = save(server.url, all_dbs=True)
    server.client(db=7).flushdb()
    audit = keysweep.audit(server.url, all_dbs=True, since=old)
    assert {part.db: changes(part) for part in audit.parts} == {
        0: {},
        7: {"job:<int>": ("gone", 50, 0)},
    }


def test_a_server_that_is_no_longer_audited_is_named(server, start, save):
    other = start()
    audit = keysweep.audit([server.url], since=save([server.url, other.url]))
    assert f"also covers db 0 of {other.address}" in "".join(audit.notes)


@pytest.mark.parametrize("full", [True, False])
def test_keys_that_a_filter_could_not_judge_are_reported(server, too_big, full):
    audit = keysweep.audit(server.url, NO_UID, full=full)
    assert list(audit.unjudged.values()) == [10]
    page = keysweep.audit_page(audit)
    assert "10 keys (too big to search" in page
    assert "Every key was counted" not in page
    page = keysweep.audit_page(keysweep.audit(server.url, Selection("b:*", value_lacks="uid")))
    assert "No key matches." not in page


def test_keys_with_no_known_idle_time_are_reported(server):
    server.redis.mset({"n:1": 7, "n:2": 7})
    if server.redis.object("refcount", "n:1") == 1:
        pytest.skip("this server shares no integers between keys")
    until(lambda: server.redis.info()["uptime_in_seconds"] >= 2)
    shown = cli("audit", "--idle-over", "2s", "--suggest-policy", "-u", server.url).stderr
    assert "2 keys (idle time unknown" in " ".join(shown.split())


def test_skipped_keys_are_neither_gone_nor_new(server, too_big, save):
    old = save(server.url, NO_UID, pace=PATIENT)
    shown = cli("audit", "--value-lacks", "uid", "--since", old, "-u", server.url).stdout
    assert "10 keys (too big to search" in shown
    assert ("(gone)" in shown, "No shape has changed." in shown) == (False, False)
    old = save(server.url, NO_UID)
    assert changes(keysweep.audit(server.url, NO_UID, since=old, pace=PATIENT)) == {}
    server.fill(job=11)
    audit = keysweep.audit(server.url, NO_UID, since=old)
    assert changes(audit) == {"job:<int>": ("changed", 0, 11)}


def test_a_check_does_not_pass_over_skipped_keys(server, too_big, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('version = 1\nnamespaces = ["c"]\n')
    done = cli("check", "--policy", policy, "--value-lacks", "uid", "-u", server.url, code=3)
    assert "Not passed: 0 violations in 1 key," in done.stdout
    assert "10 keys (too big to search" in " ".join(done.stderr.split())


@pytest.mark.parametrize("options", [{"full": True}, {}, {"all_dbs": True}])
def test_the_server_is_shown_if_time_ends_before_the_scan(server, options):
    server.fill(job=5)
    server.call("CONFIG", "SET", "maxmemory", "1gb")
    server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru")

    def audit_that_connected():
        audit = keysweep.audit(server.url, pace=Pace(max_time=1e-6), **options)
        return audit.servers and [audit]

    (audit,) = until(audit_that_connected)  # on a loaded machine, time can end even before that
    assert (audit.status, [each.address for each in audit.servers]) == (
        "incomplete",
        [server.address],
    )
    assert [each.kind for each in audit.findings] == ["volatile-few-ttls"]
    page = keysweep.audit_page(audit)
    assert ("only 0 keys" in page, "db None" in page) == (False, False)


def test_a_note_names_its_database_and_follows_its_report(server):
    server.put(*(f"app|resources|{n}" for n in range(30)))
    server.client(db=3).set("a:1", "x")
    (note,) = keysweep.audit(server.url, all_dbs=True).notes
    assert note.startswith(f"db 0 of {server.address}: About 100% of the keys have no ':'")
    assert cli("audit", "--all-dbs", "-u", server.url).stderr.count("seem to be split") == 1


def test_a_partial_count_is_not_marked_as_an_estimate(server):
    server.fill(job=500)
    shown = cli("audit", "--all-dbs", "--full", "--max-keys", 423, "-u", server.url, code=3).stdout
    assert ("at least 423" in shown, "~" in shown) == (True, False)


def test_one_key_is_singular(server, save):
    server.put("a:1", "b:1")
    old = save(server.url)
    server.put("a:2")
    server.redis.delete("b:1")
    shown = cli("audit", "--since", old, "-u", server.url).stdout
    assert ("+1 key " in shown, "-1 key " in shown) == (True, True)
