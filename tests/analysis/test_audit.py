"""The tree, the sample and the reports."""

import base64
import json
import random
import re
import stat
import threading
import uuid

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, Pace, Selection
from quirks import Quirk, unknown
from rig import Midway, cli, cli_json, one_line

TOKEN = "9f86d081884c7d659a2feaa0c55ad015"


def counts(audit):
    return {leaf.shape: leaf.keys for leaf in audit.tree.leaves()}


@pytest.fixture
def shop(server):
    pipe = server.redis.pipeline(transaction=False)
    for n in range(300):
        pipe.set(f"session:{TOKEN[:-4]}{n:04x}", "x" * 100, ex=1800 if n % 3 else 80_000)
        pipe.hset(f"shop:user:{n}:cart", "item", n)
    for n in range(100):
        pipe.set(str(uuid.UUID(int=random.Random(n).getrandbits(128))), 1)
        pipe.set(f"rl:ip:10.0.0.{n}", 1, ex=50)
    pipe.sadd("_kombu.binding.celery", "x").set("shop:user:7777", "x" * 5000).execute()
    return server


@pytest.mark.parametrize("full", [False, True])
def test_the_tree_agrees_with_the_server(shop, full):
    audit = keysweep.audit(shop.url, full=full)
    assert (audit.status, audit.exact, audit.matched) == ("complete", True, 802)
    assert counts(audit) == {
        "session:<hex>": 300,
        "shop:user:<int>:cart": 300,
        "shop:user:<int>": 1,
        "rl:ip:<ip>": 100,
        "<uuid>": 100,
        "_kombu.binding.celery": 1,
    }
    tree = audit.tree
    assert tree.memory_bytes == sum(map(shop.redis.memory_usage, shop.keys()))
    assert (tree.keys_error, tree.no_ttl) == (0, 402)
    assert tree.types == {"string": 501, "hash": 300, "set": 1}
    assert {ttl: keys for ttl, keys in tree.ttls.items() if keys} == {
        "1m": 100,
        "1h": 200,
        "1d": 100,
    }
    assert (tree.largest.name, tree.largest.type) == ("shop:user:####", "string")
    assert [sum(span.keys) for span in audit.timeline] == [100, 300, 400, 400, 400]


def test_it_reads_no_value_and_resets_no_idle_time(shop):
    key = "shop:user:1:cart"
    until(lambda: shop.redis.object("idletime", key) >= 1)
    shop.redis.config_resetstat()
    keysweep.audit(shop.url, full=True)
    read_only = {"scan", "type", "pttl", "memory", "time", "info", "dbsize", "config"}
    assert shop.calls().keys() <= read_only | {"hello", "client", "cluster"}
    assert shop.redis.object("idletime", key) >= 1


def test_ids_reach_no_report_unless_asked_for(shop, tmp_path):
    page = tmp_path / "audit.html"
    for options in ((), ("--json",), ("--suggest-policy",)):
        done = cli("audit", "-u", shop.url, "--html", page, *options)
        assert "session:<hex>" in done.stdout
        assert TOKEN[:8] not in done.stdout + done.stderr + page.read_text()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert TOKEN[:8] in cli("audit", "-u", shop.url, "--show-keys").stdout


def test_any_selection_and_separator(shop):
    shop.put("a|1|x", "a|2|x")
    assert counts(keysweep.audit(shop.url, "a|*", separator="|")) == {"a|<int>|x": 2}
    hashes = Selection("shop:*", type="hash", exclude="*:1:*")
    assert counts(keysweep.audit(shop.url, hashes)) == {"shop:user:<int>:cart": 299}
    listed = keysweep.audit(shop.url, Selection(keys_from=["rl:ip:10.0.0.1", "gone"]))
    assert (counts(listed), listed.gone, listed.exact) == ({"rl:ip:<ip>": 1}, 1, True)
    assert "Did you mean 'session:*'" in cli("audit", "sesion:*", "-u", shop.url).stderr


@pytest.mark.parametrize("topology", ["server", "cluster"])
@pytest.mark.slow
def test_a_sample_is_fair_after_half_a_delete(program, request, topology):
    """With so many keys, the sample is made of random pages."""
    place = request.getfixturevalue(topology)
    place.fill(session=240_000, user=180_000, order=24_000)
    keysweep.delete(place.url, "session:*", pace=Pace(max_keys=120_000, max_load=100))
    audit = keysweep.audit(place.url, pace=Pace(max_keys=16_000))
    assert (audit.status, audit.exact) == ("complete", False)
    truth = {"session:<int>": 120_000, "user:<int>": 180_000, "order:<int>": 24_000}
    for leaf in audit.tree.leaves():
        assert 0 < abs(leaf.keys - truth.pop(leaf.shape)) + 1 <= 3 * leaf.keys_error
    assert not truth


@pytest.mark.slow
def test_the_sample_is_kept_when_a_full_scan_takes_too_long(server):
    server.fill(session=12_000)
    audit = keysweep.audit(server.url, pace=Pace(rate=250))
    assert (audit.status, audit.exact) == ("complete", False)
    assert audit.matched < 3000
    assert audit.tree.keys == pytest.approx(12_000, rel=0.3)


def test_each_key_counts_once_through_a_restart(server):
    server.fill(session=6000)
    server.call("SAVE")
    midway = Midway(2000, lambda: (server.kill(), server.start()))
    audit = keysweep.audit(server.url, full=True, pace=Pace(rate=6000), hooks=midway.hooks)
    assert (audit.nodes[0].walks, counts(audit)) == (2, {"session:<int>": 6000})


def test_on_a_replica(server, stack):
    server.fill(session=2000)
    replica = server.replica(stack)
    for url, pace in ((replica.url, Pace()), (server.url, Pace(scan_on="replica"))):
        assert counts(keysweep.audit(url, pace=pace)) == {"session:<int>": 2000}
    assert not {"scan", "type", "pttl"} & server.calls().keys()


def test_a_missing_shard_is_exit_3(start_cluster):
    cluster = start_cluster("cluster-require-full-coverage no")
    cluster.fill(session=900)
    modes = [(), ("--full",)]
    for options in modes:
        assert cli_json("audit", "-u", cluster.url, *options)["tree"]["keys"] == 900
    cluster.nodes[2].kill()
    for options in modes:
        audit = cli_json("audit", "-u", cluster.url, "--max-stall", "2s", *options, code=3)
        assert (audit["exact"], cluster.nodes[2].address in audit["reason"]) == (False, True)


def test_denied_keys_and_a_missing_memory_command_are_reported(shop, stack):
    denied = keysweep.audit(shop.user("~session:* +@all"))
    assert (denied.status, denied.failed) == ("incomplete", {"denied by the ACL": 502})

    def answer(command, forward):
        return unknown(command) if command[0] == b"MEMORY" else forward(command)

    done = cli("audit", "-u", stack.enter_context(Quirk(shop, answer)).url)
    assert ("session:<hex>" in done.stdout, "MEMORY USAGE" in done.stderr) == (True, True)


def test_it_can_be_cancelled(shop):
    cancel = threading.Event()
    hooks = Hooks(cancel=cancel, on_progress=lambda progress: cancel.set())
    audit = keysweep.audit(shop.url, pace=Pace(rate=100), hooks=hooks)
    assert (audit.status, audit.cancelled, audit.exact) == ("incomplete", True, False)


def test_since_shows_what_grew(shop, tmp_path):
    old = tmp_path / "old.json"
    old.write_text(cli("audit", "-u", shop.url, "--json").stdout, "utf-16")  # as PowerShell would
    shop.fill(job=500)
    shop.redis.delete("shop:user:1:cart", "_kombu.binding.celery")
    growth = cli_json("audit", "-u", shop.url, "--since", old)["growth"]
    assert growth[0]["shape"] == "job:<int>"
    assert {each["shape"]: each["keys"] - each["keys_before"] for each in growth} == {
        "job:<int>": 500,
        "shop:user:<int>:cart": -1,
        "_kombu.binding.celery": -1,
    }
    assert "+500 keys" in cli("audit", "-u", shop.url, "--since", old).stdout
    assert "same keys" in one_line("audit", "job:*", "-u", shop.url, "--since", old, code=2)
    assert "db 0" in one_line("audit", "-u", shop.url, "-n", 1, "--since", old, code=2)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "not a saved audit"),
        ("[1]", "not a saved audit"),
        (json.dumps({"format": 2}), "newer keysweep"),
        (json.dumps({"format": 1, "status": "incomplete"}), "did not finish"),
    ],
)
def test_an_unusable_saved_audit_is_refused(server, tmp_path, content, complaint):
    old = tmp_path / "old.json"
    old.write_text(content)
    assert complaint in one_line("audit", "-u", server.url, "--since", old, code=2)
    assert "would replace" in one_line("audit", "-u", server.url, "--html", old, code=2)
    assert old.read_text() == content


def test_memory_without_a_ttl(server):
    server.redis.mset({f"blob:{n}": "x" * 1000 for n in range(18)})
    for n in range(18, 100):
        server.redis.set(f"blob:{n}", "x", ex=3000)
    sizes = [server.redis.memory_usage(f"blob:{n}") for n in range(100)]
    (leaf,) = keysweep.audit(server.url).tree.leaves()
    assert (leaf.no_ttl, leaf.no_ttl_bytes) == (18, sum(sizes[:18]))
    share = f"{sum(sizes[:18]) / sum(sizes):.0%}"
    shown = cli("audit", "-u", server.url).stdout
    assert re.search(rf"blob:<int> +100 +18% +[\d.]+ kB +{share}", shown)
    assert f"18% of the keys never expire. They hold {share}" in shown


def test_the_server_is_reported_when_time_runs_out(server):
    server.fill(account=3000)
    server.call("CONFIG", "SET", "maxmemory", server.info("memory").number("used_memory") * 8 // 7)
    # Long enough for the engine to take a topology snapshot while the node is busy.
    done = cli("audit", "--full", "--max-time", "4s", "--rate", 200, "-u", server.url, code=3)
    assert f"Server    {server.address}" in done.stdout
    assert "full, under noeviction" in done.stdout


def test_other_databases_are_named(server):
    server.fill(job=3)
    assert "--all-dbs" not in cli("audit", "-u", server.url).stdout
    server.client(db=7).mset({f"job:{n}": 1 for n in range(1234)})
    shown = cli("audit", "-u", server.url).stdout
    assert ("db 7 has 1,234 keys" in shown, "--all-dbs" in shown) == (True, True)
    assert cli_json("audit", "-n", 7, "-u", server.url)["other_databases"] == [{"db": 0, "keys": 3}]


WORDS = [f"{a}{b}ra{c}{d}" for a in "bdklm" for b in "aeiou" for c in "nmst" for d in "aeiou"]


@pytest.mark.parametrize(
    ("template", "separator"),
    [
        ("app|resources|{word}", "|"),
        ("app/users/{n}", "/"),
        ("app.resources.{word}", "."),
        ("app__{word}", "__"),
        ("celery-task-meta-{uuid}", None),
        ("page:app|{word}", None),
        ("{uuid}", None),
        ("{token}", None),
    ],
)
def test_another_separator_is_suggested(server, template, separator):
    def key(n, word):
        data = random.randbytes(16)
        token = base64.b64encode(data).decode()
        return template.format(n=n, word=word, uuid=uuid.UUID(bytes=data), token=token)

    server.put(*(key(n, word) for n, word in enumerate(WORDS * 3)))
    audit = keysweep.audit(server.url)
    assert (audit.suggested_separator, bool(audit.notes)) == (separator, bool(separator))
    if separator:
        assert f'`separator="{separator}"`' in audit.notes[0]
        assert "no-namespace" not in {finding.kind for finding in audit.findings}
        assert keysweep.audit(server.url, separator=separator).suggested_separator is None
