"""Our matcher decides what is deleted, so it must agree with the server's."""

import itertools
import re

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from keysweep import RefusedError, Selection
from keysweep.keys.slots import slot_of

LETTERS = [b"a", b"b", b"-", b"]", b"[", b"\\", b"^", b"*", b"\n", b"\xc3", b"\x00"]
PIECES = [*LETTERS, b"*", b"?", b"[a-b]", b"[^", b"[", b"]", b"c", b"!"]


def test_the_matcher_agrees_with_the_server(server):
    names = [b"".join(name) for n in range(4) for name in itertools.product(LETTERS, repeat=n)]
    server.put(*names)

    @settings(max_examples=600)
    @given(st.lists(st.sampled_from(PIECES), max_size=7).map(b"".join))
    @example(b"**")
    @example(b"[b-a]")
    @example(b"[^]")
    @example(b"[a-]b]")
    @example(b"[\\a-c]")
    @example(b"a\\")
    def agrees(pattern):
        try:
            selection = Selection(pattern)
        except RefusedError:
            assume(False)
        picked = set(selection.pick(names))
        assert picked == server.keys(pattern)
        assert picked <= server.keys(selection.server_pattern)

    agrees()


@given(
    st.lists(st.sampled_from([b"a", b"b", b"?", b"*", b"\\*", b"[ab]"]), max_size=3).map(b"".join),
    st.lists(st.lists(st.sampled_from([b"a", b"b", b"*"]), max_size=3).map(b"".join), max_size=3),
)
@example(b"a", [b"a", b"b"])
@example(b"b", [b"a", b"b"])
@example(b"a?", [b"a", b"ab"])
def test_the_shortcut_for_a_page_of_one_prefix_picks_what_the_regex_picks(start, keys):
    selection = Selection(start + b"*")
    assert selection.pick(keys) == [k for k in keys if re.fullmatch(selection.globs[0].regex, k)]


def test_slots_agree_with_the_server(start_cluster):
    node = start_cluster(shards=1).nodes[0]

    @given(st.lists(st.sampled_from([b"{", b"}", b"a", b"\xff"]), max_size=7).map(b"".join))
    def agrees(name):
        assert slot_of(name) == node.redis.execute_command("CLUSTER", "KEYSLOT", name)

    agrees()
