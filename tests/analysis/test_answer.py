"""On the key layouts of real software, an audit gives the answer and hides nothing."""

import os
import random
import re
import shlex
import string
import time

import pytest

import keysweep
from keysweep import Pace
from rig import cli, cli_json

URL_SAFE = string.ascii_letters + string.digits + "-_"
LONE = """events:orders config:flags stats:daily leader:board feed:global jobs:failed mail:outbox
geo_data:stores search:terms rates:currency audit:log site:banner""".split()  # noqa: SIM905


def tokens(count, alphabet=URL_SAFE, length=14):
    chance = random.Random(length)
    return ["".join(chance.choices(alphabet, k=length)) for _ in range(count)]


def user_names(count):
    chance, syllables = random.Random(0), [a + b for a in "bdklmnrst" for b in "aeiou"]
    return {"".join(chance.choices(syllables, k=3)) for _ in range(count)}


def counts(audit):
    return {leaf.shape: leaf.keys for leaf in audit.tree.leaves()}


@pytest.mark.parametrize(
    ("shape", "ids"),
    [
        ("u<int>", [f"u{n}" for n in range(60)]),
        ("u<int>", [f"u{n}" for n in range(3000)]),
        ("<id>", user_names(100)),
        ("<id>", user_names(6000)),
        ("<id>", tokens(200, "GHJKLMNPQ2345", 6)),
    ],
)
def test_ids_do_not_swallow_the_words_beside_them(server, shape, ids):
    server.put(*ids, *LONE)
    audit = keysweep.audit(server.url, suggest_policy=True)
    assert counts(audit) == {shape: len(ids), **dict.fromkeys(LONE, 1)}
    assert ("allows any key" in audit.suggested_policy) == (shape == "<id>")


@pytest.mark.parametrize("count", [20, 3000])
@pytest.mark.parametrize(
    "shapes",
    [
        ("b-<id>", "b-<id>-failinfo", "b-<id>-notify"),
        ("upload:<id>", "upload:<id>.lock", "upload:<id>.meta"),
    ],
)
def test_the_words_around_an_id_are_kept(server, shapes, count):
    server.put(*(shape.replace("<id>", token) for shape in shapes for token in tokens(count)))
    assert counts(keysweep.audit(server.url)) == dict.fromkeys(shapes, count)


def test_names_that_software_wrote_are_not_user_input(server):
    server.put(r"failed:App\Models\User:7", r"job:\App\Jobs\SendMail", "page:List`1:7")
    server.put("typed:Page<User>:7", "worker:celery@host.example")
    assert keysweep.audit(server.url).findings == ()


@pytest.fixture
def shop(server):
    pipe = server.redis.pipeline(transaction=False)
    for n in range(30):
        for name in ("product", "page", "price", "search"):
            pipe.set(f"cache:v1:{name}:{n}", "x" * 5000).set(f"cache:v2:{name}:{n}", 1, ex=999)
            pipe.set(f"tmp:{name}:{n}", 1)
        pipe.set(f"session:{n}", 1, ex=999 if n % 5 else None)
        pipe.set(f"{'a-long-name-' * 9}:{n}", "x" * 2000).set(f"city:New York:{n}", 1)
    pipe.rpush("events:orders", *["x" * 1000] * 2000).execute()
    server.call("CONFIG", "SET", "maxmemory", 100_000_000)
    return server


@pytest.mark.parametrize("options", [(), ("--all-dbs",)])
def test_the_answer_is_on_the_last_screen(shop, options):
    shop.client(db=2).set("other", 1)
    terminal = os.environ | {"COLUMNS": "80", "TTY_COMPATIBLE": "1", "FORCE_COLOR": "1"}
    shown = cli("audit", "-u", shop.url, *options, env=terminal).stdout
    shown = re.sub(r"\x1b\[[\d;]*m", "", shown)
    rows = [line[at : at + 80] for line in shown.splitlines() for at in range(0, len(line) + 1, 80)]
    assert re.search(
        r"(?s)% full.*Largest .*events:orders.*cache:\*.*"
        r"1\. Split.*\$ keysweep.*2\. Delete the old.*\$ keysweep.*3\. Give.*\$ keysweep",
        "\n".join(rows[-22:]),
    )
    assert " ".join(shown.split()).count("nothing will ever remove them") == 1


def test_the_next_storm_is_the_first_thing_to_do(server):
    pipe, now = server.redis.pipeline(transaction=False), int(time.time())
    for n in range(9000):
        name, wait = ("soon", 3600) if n < 4000 else ("later", 7200)
        pipe.set(f"{name}:{n}", 1, exat=now + wait)
    pipe.execute()
    first = cli("audit", "-u", server.url).stdout.partition("\n1. An expiry storm")[2]
    assert re.search(r"expire 'soon:\*' --ttl-over \d+m ", first)


def test_keys_to_delete_get_no_other_advice(shop):
    findings = keysweep.audit(shop.url).findings
    assert [f.kind for f in findings if "cache:v1" in str(f.shapes)] == ["old-generation"]


@pytest.mark.parametrize(
    ("others", "selection"),
    [
        ([], "'tmp:*' --no-ttl"),
        (["tmp", "tm"], "'tmp:*' --no-ttl"),
        (["tmp:count"], "'tmp:*' --exclude=tmp:count --no-ttl"),
        (["tmp:7:index"], "'tmp:*' '--exclude=tmp:*:index' --no-ttl"),
        (["tmp:a:1", "tmp:b:1", "tmp:c:1", "tmp:d:1"], r"'tmp:*' --regex '^tmp:\d+\Z' --no-ttl"),
    ],
)
def test_a_command_has_the_simplest_selection_that_is_exact(server, others, selection):
    server.put(*(f"tmp:{n}" for n in range(20)), *others)
    server.redis.set("tmp:expiring", 1, ex=999)
    (command,) = [f.command for f in keysweep.audit(server.url).findings if "tmp:<int>" in f.shapes]
    assert command == f"keysweep scan {selection}"
    assert cli_json(*shlex.split(command)[1:], "-u", server.url)["matched"] == 20


@pytest.mark.parametrize(
    ("limit", "options"), [("30d", "27d --spread 3d"), ("1d", "22h --spread 2h")]
)
def test_durations_and_sizes_are_as_people_write_them(server, tmp_path, limit, options):
    server.put("cart:1")
    server.redis.set("blob:1", "x" * 2_000_000)
    policy = tmp_path / "policy.toml"
    rule = f'[[rule]]\nmatch = "cart:*"\nrequire_ttl = true\nmax_ttl = "{limit}"\n'
    policy.write_text(f"version = 1\n{rule}")
    assert f"--ttl {options}" in keysweep.check(server.url, policy).violations[0].command
    assert keysweep.audit(server.url).findings[0].command.endswith("--larger-than 1MiB")


def test_a_named_key_in_a_sample_is_one_key(server):
    server.fill(user=3000)
    server.put(*(f"{name}:{part}" for name in LONE for part in ("first", "second", "third")))
    audit = keysweep.audit(server.url, pace=Pace(max_keys=1500))
    named = [leaf for leaf in audit.tree.leaves() if "<" not in leaf.shape]
    assert not audit.exact
    assert {(leaf.keys, leaf.keys_error, leaf.memory_error) for leaf in named} == {(1, 0, 0)}


def test_a_small_run_has_no_chart_and_no_memory_figures(server):
    server.redis.mset({f"a:{n}": "x" * 100_000 for n in range(4)})
    assert "▁" not in cli("expire", "a:1", "--ttl", "1h", "-y", "-u", server.url).stderr
    assert "RSS" not in cli("delete", "a:*", "-y", "-u", server.url).stdout


def test_a_violation_has_no_regex_where_globs_will_do(server, tmp_path):
    server.put("cart:1", "cart:total", "events:orders")
    policy = tmp_path / "policy.toml"
    rule = '[[rule]]\nmatch = "cart:*"\nexcept = ["cart:total"]\nrequire_ttl = true\n'
    policy.write_text(f'version = 1\nnamespaces = ["cart"]\n{rule}')
    assert {each.command for each in keysweep.check(server.url, policy).violations} == {
        "keysweep scan events:orders",
        "keysweep scan 'cart:*' --exclude=cart:total --no-ttl",
    }
