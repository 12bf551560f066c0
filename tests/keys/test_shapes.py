import random
import re
import string
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysweep.analysis.naming import flaws_in_text, has_mixed_case, lacks_namespace
from keysweep.keys.folding import fold, split_key
from keysweep.keys.glob import Glob
from keysweep.keys.shape_patterns import glob_of, is_glob_exact, regex_of
from keysweep.keys.shape_tree import MAX_BRANCHES, ShapeTree
from keysweep.keys.shapes import Shape, group_by_shape, shape_of


def grown(names, separator=b":"):
    tree = ShapeTree(list, separator)
    for name, members in zip(names, tree.place(names), strict=True):
        members.append(name)
    return Shape.top(tree)


def word(rng):
    return "".join(rng.choice("bdklmnrst") + rng.choice("aeiou") for _ in range(rng.randint(2, 4)))


def token(rng, length=32):
    return "".join(rng.choices(string.ascii_lowercase + string.digits, k=length))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("rl:ip:2001:db8::8a2e:370:7334", "rl:ip:<ip>"),
        ("rl:2001:0db8:0:0:0:8a2e:370:7334:hits", "rl:<ip>:hits"),
        ("dev:0a:1b:2c:3d:4e:5f:seen", "dev:<mac>:seen"),
        ("hits:30:01:31:23:59:00", "hits:<int>:<int>:<int>:<int>:<int>:<int>"),
        ("login:joe%40shop.example", "login:<email>"),
        ("users::42", "users::<int>"),
        ("page:https://shop.example/a:b?token=secret", "page:<url>"),
        ('query:{"user": "alice"}', "query:<json>"),
        ("cache:v1767225600123:product:42", "cache:v1767225600123:product:<int>"),
        (":1:page:7", ":1:page:<int>"),
        ("user:<int>", "user:<id>"),
    ],
)
def test_one_key(name, shape):
    assert shape_of(name.encode()) == shape


def test_a_word_that_is_joined_to_its_id_is_found():
    rng = random.Random(0)
    names = [f"app.sessions.cache{token(rng)}".encode() for _ in range(20)]
    assert [str(group) for group in group_by_shape(names)] == ["app.sessions.cache<id>"]
    one_tenant = [f"t:secretq7x9k2m4p8z:{n}".encode() for n in range(20)]
    assert [str(group) for group in group_by_shape(one_tenant)] == ["t:<id>:<int>"]


@pytest.mark.parametrize(
    ("alphabet", "length", "count"),
    [
        (string.ascii_letters + string.digits + "-_", 32, 5000),
        (string.ascii_letters + string.digits + "+/", 24, 5000),
        (string.ascii_letters + string.digits, 12, 2000),
        (string.ascii_uppercase + string.digits, 6, 60),
    ],
)
def test_tokens_that_read_like_words_are_not_shown(alphabet, length, count):
    rng = random.Random(0)
    names = [f"t:{''.join(rng.choices(alphabet, k=length))}".encode() for _ in range(count)]
    assert [str(group) for group in group_by_shape([*names, b"t:count"])] == ["t:<id>", "t:count"]


def test_a_shape_of_tokens_matches_no_named_key_that_a_sample_has_missed():
    rng = random.Random(0)
    ((shape, _),) = grown([f"session:{token(rng)}".encode() for _ in range(50)]).leaves()
    takes = re.compile(regex_of(shape)).fullmatch
    assert takes(f"session:{token(rng)}".encode())
    assert not takes(b"session:config")


VALUES = [
    lambda rng: str(rng.randrange(10 ** rng.randint(1, 9))),
    lambda rng: f"{rng.getrandbits(32):08x}",
    lambda rng: str(uuid.UUID(int=rng.getrandbits(128))),
    lambda rng: f"10.0.{rng.randrange(256)}.{rng.randrange(256)}",
    lambda rng: f"2001:db8::{rng.getrandbits(16):x}",
    lambda rng: f"item_{rng.randrange(1000)}",
    lambda rng: f"item_{token(rng, 20)}",
    lambda rng: f"u{rng.randrange(300)}",
    lambda rng: f"{rng.choice(['', 'b-', 'item_'])}{token(rng, 20)}{rng.choice(['', '.lock'])}",
    lambda rng: f"https://shop.example/{word(rng)}",
    lambda rng: rng.choice(["cart", "count", "facade", "", "a b", "it's", "x*[y]", "\n", "é"]),
    lambda rng: rng.choice(["user", "session"]),
    word,
    token,
]


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([":", "|", "--"]))
def test_each_shape_selects_just_its_own_keys(seed, separator):
    rng, names = random.Random(seed), set()
    for _ in range(rng.randint(1, 8)):
        template = rng.choices(VALUES, k=rng.randint(1, 3))
        for _ in range(rng.choice([1, 3, 40, 150])):
            parts = [value(rng) for value in template]
            names.add(separator.join([rng.choice(["a", "b"]), *parts]).encode())
    for shape, members in grown(sorted(names), separator.encode()).leaves():
        by_glob = set(filter(re.compile(Glob.parse(glob_of(shape)).regex, re.S).fullmatch, names))
        by_regex = set(filter(re.compile(regex_of(shape), re.S).fullmatch, names))
        assert by_regex == set(members), shape
        assert by_glob == by_regex if is_glob_exact(shape) else by_glob >= by_regex


@pytest.mark.parametrize(("choices", "depth"), [(10**9, 1), (10**9, 4), (40, 5), (4, 11)])
def test_keys_with_no_structure_make_a_bounded_tree(choices, depth):
    rng = random.Random(1)

    def junk():
        return ":".join(word(random.Random(rng.randrange(choices))) for _ in range(depth))

    names = [(f"session:{n}" if n % 20 == 0 else junk()).encode() for n in range(12_000)]
    tree = ShapeTree(list)
    for name, members in zip(names, tree.place(names), strict=True):
        members.append(name)
    assert tree.root.size() < 4 * MAX_BRANCHES
    counts = {str(shape): len(members) for shape, members in Shape.top(tree).leaves()}
    assert (counts["session:<int>"], sum(counts.values())) == (600, 12_000)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (b"\xac\xed\x00\x05t\x00\x06user:1", "serialiser-header"),
        (b'"user:1"', "serialiser-header"),
        (b'q:{"a": 1}', "json-name"),
        (b"page:https://shop.example/", "url-name"),
        (b"page:/search?q=shoes", "url-name"),
        (b"user:alice@shop.example", "raw-input"),
        (b"search:<script>", "raw-input"),
        (b"user:a b", "spaces"),
        (b"blob:" + b"a" * 300, "long-name"),
    ],
)
def test_flaws(name, kind):
    assert flaws_in_text(name)[0].kind == kind


def test_flaws_of_a_first_segment():
    assert (lacks_namespace((fold(b"12345"),)), has_mixed_case(b"User")) == (True, True)


@pytest.mark.parametrize(
    "name",
    [
        "shop:user:42:lastSeen",
        "{user:42}:cart",
        "PHPREDIS_SESSION:q7x9k2m4p8z",
        "celery",
        "celery\x06\x163",
        "_kombu.binding.celery",
        "search:caf%C3%A9",
        "tag:café",
    ],
)
def test_conventional_keys_have_no_flaw(name):
    segments = tuple(map(fold, split_key(name.encode())))
    assert flaws_in_text(name.encode()) == []
    assert not lacks_namespace(segments)
    assert not has_mixed_case(segments[0])
