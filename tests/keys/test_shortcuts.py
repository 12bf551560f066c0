"""The audit's shortcuts give what the long way gives."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keysweep.actions.inspecting import Inspect
from keysweep.analysis.naming import TEXT_FLAWS, flaws_in_text
from keysweep.client.link import pack
from keysweep.keys import folding
from keysweep.keys.conditions import Conditions
from keysweep.keys.shape_tree import Branch, ShapeTree

SYLLABLES = [a + b for a in "bcdfklmt" for b in "aeiou"]


def contents(branch):
    facts = (branch.keys, branch.load, branch.has_words, branch.is_varied, branch.prefix)
    children = [(folded, contents(child)) for folded, child in branch.children.items()]
    return facts, branch.shortest, branch.longest, children


@pytest.mark.parametrize("late", ["deadbeef", "x-Zq9Xw7", "kalo<Zq9Xw7", "7", "", "Zq9Xw7"])
def test_words_that_skip_the_regexes_land_in_the_same_shapes(monkeypatch, late):
    rng = random.Random(0)

    def word():
        return "".join(rng.choices(SYLLABLES, k=rng.randint(2, 5)))

    def words(count):
        return [f"app:{word()}:{word()}".encode() for _ in range(count)]

    keys = [*[f"app:{late}".encode()] * 400, *words(2500), f"app:{late}:a".encode(), *words(500)]
    keys += [b"app:kalomi", b"app:" + b"ka" * 20, b"app:facade"]

    def grown():
        tree = ShapeTree(list)
        for key, members in zip(keys, tree.place(keys), strict=True):
            members.append(key)
        return tree.root

    quick = grown()
    assert quick.children[b"app"].children[folding.ID].for_words
    monkeypatch.setattr(Branch, "note_word", lambda self, child: None)
    assert contents(quick) == contents(grown())


@given(st.from_regex(rb"[0-9]+|[0-9a-fA-F]{4,8}|[a-z]{1,18}|[0-9a-zA-Z]+", fullmatch=True))
def test_letters_and_digits_fold_alike_alone_and_beside_punctuation(segment):
    assert folding.fold(b"." + segment) == b"." + folding.fold(segment)


@given(st.lists(st.one_of([st.from_regex(k, fullmatch=True) for k, _ in folding.KINDS.values()])))
def test_a_batch_is_split_as_its_keys_are(values):
    keys = [b"a:" + value + b":b" for value in values]
    assert list(folding.split_keys(keys, b":")) == list(map(folding.split_key, keys))


@pytest.mark.parametrize("start", [b"", b"a", b"{", b"a@", b"http:/", b"\x80", b"\xac\xed\x00"])
def test_no_byte_hides_a_flaw(start):
    for byte in range(256):
        for end in (b"", b"b.c", b"\x08\x22", b"/", b"a" * 300):
            name = start + bytes([byte]) + end
            assert flaws_in_text(name) == [f for f in TEXT_FLAWS if re.search(f.regex, name)]


@given(st.lists(st.binary()), st.frozensets(st.sampled_from(["type", "ttl_ms", "idle_s", "size"])))
def test_an_inspection_sends_the_commands_that_it_names(keys, needs):
    inspect = Inspect(needs, Conditions())
    assert inspect.packed(keys) == pack(inspect.commands(keys))
