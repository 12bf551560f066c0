import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keysweep import RefusedError, Selection
from keysweep.keys.hints import as_argument, near_misses
from keysweep.keys.shapes import group_by_shape
from keysweep.keys.slots import ALL_SLOTS, each_slot, from_ranges, show_slots, slot_of, slot_ranges
from keysweep.spec.spelling import reader
from keysweep.text import show, show_lines, unquote

names = st.one_of(st.binary(max_size=12), st.text(max_size=8).map(str.encode))


@given(names)
def test_a_shown_key_is_printable_and_reads_back(name):
    shown = show(name)
    assert shown.isprintable()
    assert (unquote(shown.encode()) if shown.startswith('"') else shown.encode()) == name


@given(st.lists(names, max_size=5))
def test_a_batch_is_shown_like_its_keys(page):
    assert show_lines(page) == "".join(show(name) + "\n" for name in page).encode()


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (b"user:1", "user:1"),
        ("café".encode(), "café"),
        (b"a\x00b", r'"a\x00b"'),
        (b"\x1b[2J", r'"\x1b[2J"'),
        ("a\u202eb".encode(), r'"a\xe2\x80\xaeb"'),
        (b"k ", '"k "'),
        (b"", '""'),
    ],
)
def test_quoted_form(name, shown):
    assert show(name) == shown


@pytest.mark.parametrize("text", [rb'"open', rb'"a"b"', rb"a\*", rb"a\x1", b"a\\"])
def test_ambiguous_quoting_is_refused(text):
    with pytest.raises(RefusedError):
        unquote(text)


@given(names.filter(bool))
def test_a_suggested_argument_survives_the_shell(monkeypatch, pattern):
    monkeypatch.setattr(reader, "is_at_shell", True)
    *flags, word = shlex.split(as_argument(pattern))
    assert (unquote(word.encode()) if "--quoted-input" in flags else word.encode()) == pattern


@pytest.mark.parametrize(
    "pattern", ["a[", "a[b-]", "a[]", "[!a]*", b"[a-\xff]", "*a" * 101, "a" * 70_000]
)
def test_bad_patterns_are_refused(pattern):
    with pytest.raises(RefusedError, match="pattern"):
        Selection(pattern)


def test_many_stars_cost_neither_side_exponential_time():
    selection = Selection("k:" + "a*" * 50 + "b")
    assert selection.pick([b"k:" + b"a" * 5000]) == []
    assert selection.server_pattern == b"k:a*"


@pytest.mark.parametrize(
    "selection",
    [
        *(Selection(p) for p in ("", "*", "**", "?*", "*?", "??*", "[^x]*")),
        Selection("a:*", "*"),
        Selection(prefix=""),
        Selection(regex="a"),
        Selection(exclude="a*"),
        Selection(type="hash"),
    ],
    ids=str,
)
def test_selections_that_need_all(selection):
    with pytest.raises(RefusedError, match="all=True"):
        selection.require_narrow()


@pytest.mark.parametrize(
    ("typo", "meant"), [("hsh", "hash"), ("sortedset", "zset"), ("strings", "string")]
)
def test_a_mistyped_type_is_refused(typo, meant):
    with pytest.raises(RefusedError, match=f"did you mean {meant}"):
        Selection("a*", type=typo)
    assert Selection("a*", type="ReJSON-RL").conditions.type == "rejson-rl"


def test_only_a_fixed_hash_tag_narrows_the_slots():
    assert each_slot(Selection("a{u1}:*", prefix="{u2}").slots) == sorted(
        map(slot_of, (b"u1", b"u2"))
    )
    for pattern in ("*{u1}", "{u?}*", "{}{u1}*", "{u1*"):
        assert Selection(pattern).slots == ALL_SLOTS


def test_slot_ranges():
    slots = from_ranges([(0, 2), (7, 7), (16000, 16383)])
    assert slot_ranges(slots) == [(0, 2), (7, 7), (16000, 16383)]
    assert show_slots(slots) == "0-2,7,16000-16383"


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("shop:user:42:cart", "shop:user:<int>:cart"),
        ("session:9f86d081884c7d65", "session:<hex>"),
        ("rl:ip:10.1.2.3", "rl:ip:<ip>"),
        ("celery-task-meta-123e4567-e89b-12d3-a456-426614174000", "celery-task-meta-<uuid>"),
        ("reset:ann@example.com", "reset:<email>"),
        ("sess:Zk3-x_9QpLm0aB7-cat", "sess:<id>"),
        ("cache:v2:{77}:page", "cache:v2:{<int>}:page"),
        ("sessions_index", "sessions_index"),
        ("i18n:k8s:7", "i18n:k8s:<int>"),
    ],
)
def test_shapes(name, shape):
    assert [str(group) for group in group_by_shape([name.encode()])] == [shape]


def test_many_different_words_are_ids_too():
    users = [f"user:{a}{b}na:cart".encode() for a in "bdklm" for b in "aeiou"]
    (group,) = group_by_shape(users)
    assert (str(group), group.masked(users[0])) == ("user:<id>:cart", "user:####:cart")


@given(st.lists(names, max_size=30, unique=True))
def test_every_key_is_in_one_printable_group(page):
    groups = group_by_shape(page)
    assert sorted(name for group in groups for name in group.keys) == sorted(page)
    assert all(
        g.masked(name).isprintable() and str(g).isprintable() for g in groups for name in g.keys
    )


@pytest.mark.parametrize(
    ("typed", "stored", "meant"),
    [
        ("sesion:*", "session:1", "'session:*'"),
        ("Session:*", "session:1", "'session:*'"),
        ("session_*", "session:1", "'session:*'"),
        ("session:", "session:1", "'session:*'"),
        ("session:.*", "session:1", "'session:*'"),
        ("'session:*'", "session:1", "'session:*'"),
        ("page:*", ":1:page:7", "':1:page:*'"),
        ("cart:*", "tenant:83712:cart:1", "'tenant:*:cart:*'"),
        ("app[1]:*", "app[1]:a", r"'app\[1\]:*'"),
    ],
)
def test_near_misses(typed, stored, meant):
    assert f"Did you mean {meant}?" in near_misses(Selection(typed), [stored.encode(), b"other"])[0]


@pytest.mark.parametrize("typed", ["user:12345:*", "user:123467:*", "user:1234"])
def test_a_near_miss_never_offers_another_id(typed):
    (hint,) = near_misses(Selection(typed), [b"user:12346:cart"])
    assert hint == "Keys here look like user:<int>:cart"


def test_namespaces_with_many_keys_stay_apart():
    names = [f"app:{a}{b}na:{n}".encode() for a in "bdklm" for b in "aeiou" for n in range(9)]
    assert len(group_by_shape(names)) == 25
