from contextlib import closing

from keysweep.engine.cursor import RecentKeys
from keysweep.storage.key_sets import SeenKeys


def numbered(first, end):
    return [b"k%d" % n for n in range(first, end)]


def test_repeats_just_behind_the_cursor_are_dropped():
    recent = RecentKeys(1)
    for first in range(0, 200_000, 1000):
        page = numbered(first, first + 1000)
        behind = numbered(max(0, first - 25_000), first)[:50]
        assert recent.fresh(behind + page + page[:3]) == page


def test_repeats_after_starting_over_are_dropped():
    with closing(SeenKeys()) as once:
        for first in range(0, 200_000, 1000):
            once.fresh(numbered(first, first + 1000))
        once.expect_repeats()
        assert once.fresh([b"k0", b"new", b"k199999"]) == [b"new"]
        assert once.fresh([b"new", b"k5", b"newer"]) == [b"newer"]
