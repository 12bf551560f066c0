"""On the key layouts of real software, an audit gives the answer and hides nothing."""

import random
import string

import pytest

import keysweep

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
