from contextlib import closing

from keysweep.sweep.once import Once


def numbered(first, end):
    return [b"k%d" % n for n in range(first, end)]


def test_repeats_behind_the_cursor_and_after_starting_over_are_dropped():
    with closing(Once()) as once:
        here, elsewhere = once.for_one_node(), once.for_one_node()
        for first in range(0, 200_000, 1000):
            page = numbered(first, first + 1000)
            assert here(numbered(max(0, first - 50), first) + page + page[:3]) == page
        once.expect_repeats()
        assert elsewhere([b"k0", b"new", b"k199999"]) == [b"new"]
        assert here([b"new", b"k5", b"newer"]) == [b"newer"]
