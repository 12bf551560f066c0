"""Our matcher decides what is deleted, so it must agree with the server's."""

import itertools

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


def test_slots_agree_with_the_server(start_cluster):
    node = start_cluster(shards=1).nodes[0]

    @given(st.lists(st.sampled_from([b"{", b"}", b"a", b"\xff"]), max_size=7).map(b"".join))
    def agrees(name):
        assert slot_of(name) == node.redis.execute_command("CLUSTER", "KEYSLOT", name)

    agrees()
