"""`--since` reports what both audits can prove, and nothing else."""

import json
import threading
import uuid
from dataclasses import asdict

import pytest

import keysweep
from keysweep import Pace
from keysweep.analysis.matching import match_shapes
from quirks import Quirk, unknown
from rig import cli, one_line

NAMES = [f"{a}{b}ra{c}" for a in "bdklm" for b in "aeiou" for c in "nmst"]
SAMPLE = Pace(max_keys=1000)


@pytest.fixture
def save(tmp_path):
    def save(url, *selection, **options):
        path = tmp_path / "old.json"
        path.write_text(json.dumps(asdict(keysweep.audit(url, *selection, **options))))
        return path

    return save


def changes(audit):
    return {each.shape: (each.state, each.keys_before, each.keys) for each in audit.growth}


def stock(server):
    """Shapes of every frequency, and a few big keys that a sample is likely to miss."""
    server.fill(
        session=12_000, **{f"app:{name}": 2 ** (n % 10) for n, name in enumerate(NAMES[:25])}
    )
    server.put(*(f"rare:{name}" for name in NAMES[:10]), *(f"user:{name}" for name in NAMES))
    server.redis.mset({f"session:{n}": "x" * 500_000 for n in range(3)})


@pytest.mark.parametrize("is_first_full", [True, False])
def test_an_unchanged_server_has_no_change(server, save, is_first_full):
    stock(server)
    old = save(server.url, full=True) if is_first_full else save(server.url, pace=SAMPLE)
    for _ in range(4):
        audit = keysweep.audit(server.url, since=old, pace=SAMPLE)
        assert (audit.exact, changes(audit), audit.notes) == (False, {}, ())


@pytest.mark.slow
def test_keys_with_a_hash_tag_are_sampled_in_bunches(cluster, save):
    """With so many keys, the sample is made of random pages."""
    cluster.fill(job=240_000, **{f"{{{name}}}:job": 10_000 for name in NAMES[:8]})
    old = save(cluster.url, full=True)
    for _ in range(3):
        assert changes(keysweep.audit(cluster.url, since=old, pace=Pace(max_keys=20_000))) == {}


@pytest.mark.parametrize("pattern", ["*", "job:123*"])  # by random pages, and by a scan
def test_a_sample_that_lacks_a_shard_is_not_compared(cluster, save, stack, hurried, pattern):
    cluster.fill(job=18_000)
    old, slow, is_over = save(cluster.url, pattern, full=True), cluster.nodes[1], threading.Event()
    stack.callback(is_over.set)

    def answer(command, forward):
        if command[0] == b"SCAN":
            is_over.wait()
        return forward(command)

    proxy = stack.enter_context(Quirk(slow, answer))
    options = (f"--map-address={slow.address}=127.0.0.1:{proxy.port}", "--since", old, "--json")
    audit = json.loads(cli("audit", pattern, "-u", cluster.url, *options, code=3).stdout)
    assert (audit["since"], audit["growth"]) == (None, [])


def test_a_sample_proves_large_changes_and_marks_them(server, save):
    server.fill(session=8000, cart=3000, rare=3)
    old = save(server.url, full=True)
    server.fill(session=16_000, job=2000)
    server.redis.delete(*server.keys("cart:*"))
    audit = keysweep.audit(server.url, since=old, pace=SAMPLE)
    states = [(each.shape, each.state) for each in audit.growth]
    assert states == [("session:<int>", "changed"), ("cart:<int>", "changed"), ("job:<int>", "new")]
    assert all(each.keys_error for each in audit.growth)

    from_sample = save(server.url, pace=SAMPLE)
    server.redis.delete(*server.keys("job:*"))
    shown = cli("audit", "--full", "-u", server.url, "--since", from_sample).stdout
    (line,) = [line for line in shown.splitlines() if line.endswith("job:<int>  (gone)")]
    assert (line.count("~ -"), line.count("±"), "(new)" in shown) == (2, 2, False)


def test_a_sample_that_met_nothing_proves_no_loss(server, save):
    server.fill(job=500)
    old = save(server.url, full=True)
    saved = json.loads(old.read_text())
    old.write_text(json.dumps(saved | {"exact": False, "tree": {"children": []}}))
    assert changes(keysweep.audit(server.url, since=old)) == {}


def test_shapes_are_compared_at_the_coarser_level(server, save):
    server.put(*(f"user:{name}:cart" for name in NAMES[:5]), "site:name")
    few = save(server.url)
    server.put(*(f"user:{name}:cart" for name in NAMES))
    assert changes(keysweep.audit(server.url, since=few)) == {"user:<id>:cart": ("changed", 5, 100)}
    many = save(server.url)
    server.redis.delete(*(f"user:{name}:cart" for name in NAMES[5:]))
    assert changes(keysweep.audit(server.url, since=many)) == {
        "user:<id>:cart": ("changed", 100, 5)
    }


@pytest.mark.parametrize(
    ("old", "new", "matched"),
    [
        ("u:<id> u:config", "u:<id> u:config", "u:<id> u:config"),
        ("u:<id> u:config", "u:<id>", "u:<id>"),
        ("s:<int>", "s:<hex>", "s:<hex>"),
        ("s.cache<id>", "s.<id>", "s.<id>"),
        ("a:<id>:x", "a:ann:<id>", "a:<id>:<id>"),
        ("u:<id>", "u:<id> u:stats:daily", "u:<id> u:stats:daily"),
        ("<id>:<int> job:x", "<id>:<int> job:x job:<int>", "<id>:<int> job:x job:<int>"),
        (r'"\xff:ann"', r'"\xff:<id>"', r'"\xff:<id>"'),
    ],
)
def test_which_shapes_match(old, new, matched):
    found = match_shapes(old.split(), new.split(), ":")
    assert sorted(match.shape for match in found) == sorted(matched.split())


def test_another_server_is_named(server, start, save, stack):
    server.fill(job=5)
    old, other = save(server.url), start()
    done = cli("audit", "-u", other.url, "--since", old)
    assert f"Compared with another server, {server.address}" in done.stdout
    assert f"is of another server: {server.address}, and not {other.address}" in done.stderr

    proxy = stack.enter_context(Quirk(server, lambda command, forward: forward(command)))
    by_another_address = keysweep.audit(proxy.url, since=old)
    assert (by_another_address.since_server, by_another_address.notes) == (None, ())
    server.kill(), server.start()
    assert "has restarted, or another server" in "".join(
        keysweep.audit(server.url, since=old).notes
    )


def test_memory_that_was_not_measured_has_not_grown(server, save, stack):
    def answer(command, forward):
        return unknown(command) if command[0] == b"MEMORY" else forward(command)

    server.put(*(f"job:{uuid.UUID(int=n)}" for n in range(5)))
    old = save(stack.enter_context(Quirk(server, answer)).url)
    assert changes(keysweep.audit(server.url, since=old)) == {}


def test_an_incomplete_audit_says_that_it_compared_nothing(server, save):
    server.fill(job=50)
    audit = keysweep.audit(server.url, full=True, since=save(server.url), pace=Pace(max_keys=5))
    assert (audit.since, "was not compared" in audit.notes[-1]) == (None, True)


@pytest.mark.parametrize("damage", [{"keys": -1}, {"keys": 1e300}, {"shape": '"a'}, {"largest": 7}])
def test_a_damaged_shape_is_refused(server, save, damage):
    server.fill(job=5)
    old = save(server.url)
    saved = json.loads(old.read_text())
    saved["tree"]["children"][0] |= damage
    old.write_text(json.dumps(saved))
    assert "not a saved audit" in one_line("audit", "-u", server.url, "--since", old, code=2)
