"""The cursor against a made-up keyspace, driven as a worker drives it."""

import random
from dataclasses import dataclass, field, fields, replace
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysweep.engine.cursor import Cursor, RecentKeys, ScanState, Wrap
from keysweep.engine.shard import NodeState, new_shard, resumed
from keysweep.sources import Reader
from keysweep.storage.checkpoint import SavedScan, digest

NODE = NodeState(address="a:1", run_id="run", history="history", slots=0b111)
NEW = ScanState(run_id="run", history="history", slots=0b111)


def keyspace(sizes):
    return [[b"%d:%d" % (bucket, n) for n in range(size)] for bucket, size in enumerate(sizes)]


keyspaces = st.lists(st.integers(0, 4), min_size=1, max_size=16).map(keyspace)
page_sizes = st.lists(st.integers(1, 6), min_size=1, max_size=3)
seeds = st.integers(0, 1000)
limits = st.integers(0, 20)
quick = settings(max_examples=60)


def keys_of(buckets):
    return sorted(chain(*buckets))


def bucket_at(cursor):
    """As in Redis, a cursor is a bucket's number with its bits reversed, and so does not rise."""
    return int(f"{cursor:08b}"[::-1], 2)


cursor_at = bucket_at


class Table(Reader):
    """A page is some whole buckets, and cursor 0 is both the start and the end."""

    def __init__(self, buckets):
        self.buckets = buckets

    def request(self, count):
        return [(self.cursor, count)]

    def accept(self, replies):
        ((cursor, count),) = replies
        start = bucket_at(cursor)
        self.is_done = start + count >= len(self.buckets)
        self.cursor = 0 if self.is_done else cursor_at(start + count)
        return keys_of(self.buckets[start : start + count])

    def fraction_at(self, cursor):
        return bucket_at(cursor) / len(self.buckets)

    def order(self, cursor):
        return bucket_at(cursor)


def open_cursor(buckets, scan=NEW):
    return Cursor(scan, Table(buckets), "run", RecentKeys(1), 0)


def fetch(cursor, count=1):
    cursor.accept(cursor.request(count))
    return cursor.take(list, 10**6)


@dataclass
class Invocation:
    scan: ScanState
    handled: list = field(default_factory=list)
    saved: list = field(default_factory=list)  # each checkpoint, with the keys handled by then


def invoke(reader, scan, sizes, seed, limit=None, defers_one_in=0):
    """Pages are fetched ahead, keys finish in any order, and marks come at any time."""
    dice, cursor, waiting = random.Random(seed), Cursor(scan, reader, "run", RecentKeys(1), 0), []
    run, is_draining, cursor.defers_one_in = Invocation(scan), False, defers_one_in
    for _ in range(5000):
        if cursor.scan.finished:
            break
        is_draining = is_draining or cursor.is_mark_due(0) or dice.random() < 0.1
        is_empty = not (waiting or cursor.pages_waiting)
        if dice.random() < 0.2:
            cursor.advance(waiting, 0)
        elif is_draining and is_empty:
            cursor.mark(0)
            is_draining = False
        elif not is_draining and (is_empty or dice.random() < 0.3):
            cursor.accept(cursor.request(dice.choice(sizes)))
        elif cursor.pages_waiting and (not waiting or dice.random() < 0.7):
            waiting += cursor.take(list, dice.randint(1, 5))
        elif len(run.handled) == limit:
            cursor.mark_stop(waiting)
            break
        else:
            run.handled.append(waiting.pop(dice.randrange(len(waiting))))
        run.saved.append((cursor.scan, set(run.handled)))
    else:
        pytest.fail("the scan does not end")
    run.saved.append((cursor.scan, set(run.handled)))
    run.scan = cursor.scan
    return run


def resume(scan, *, wraps):
    saved = SavedScan(**{each.name: getattr(scan, each.name) for each in fields(SavedScan)})
    return resumed(new_shard(NODE, 0), saved, wraps=wraps).scan


def wrapping_at(bucket, handled=()):
    scan = replace(NEW, cursor=cursor_at(bucket), handled=frozenset(map(digest, handled)))
    return resume(scan, wraps=True)


@quick
@given(keyspaces, page_sizes, seeds, st.lists(limits, min_size=1, max_size=4), st.booleans())
def test_no_checkpoint_ever_passes_a_key_that_is_not_handled(buckets, sizes, seed, limits, wraps):
    scan, earlier = NEW, set()
    for limit in limits:
        run = invoke(Table(buckets), scan, sizes, seed, limit)
        for saved, handled in run.saved:
            passed = buckets if saved.finished else buckets[: bucket_at(saved.cursor)]
            assert set(chain(*passed)) <= earlier | handled
        earlier.update(run.handled)
        assert run.scan.handled <= set(map(digest, earlier))
        scan = resume(run.scan, wraps=wraps)


@quick
@given(keyspaces, page_sizes, page_sizes, seeds, limits)
def test_a_scan_that_wraps_round_handles_every_key_once_itself(buckets, sizes, later, seed, limit):
    stopped = invoke(Table(buckets), NEW, sizes, seed, limit)
    run = invoke(Table(buckets), resume(stopped.scan, wraps=True), later, seed)
    assert sorted(run.handled) == keys_of(buckets)
    assert (run.scan.finished, run.scan.share) == (True, 1)


@quick
@given(keyspaces, page_sizes, seeds, st.data())
def test_a_new_worker_can_go_on_from_any_snapshot_of_a_resumed_scan(buckets, sizes, seed, data):
    stopped = invoke(Table(buckets), NEW, sizes, seed, data.draw(limits))
    broken = invoke(Table(buckets), resume(stopped.scan, wraps=True), sizes, seed)
    scan, handled = broken.saved[data.draw(st.integers(0, len(broken.saved) - 1))]
    run = invoke(Table(buckets), scan, sizes, seed + 1)
    assert sorted(handled.union(run.handled)) == keys_of(buckets)


@quick
@given(keyspaces, page_sizes, seeds, st.integers(1, 4), limits, st.booleans())
def test_deferred_keys_are_handled_once_in_the_end(buckets, sizes, seed, one_in, limit, is_resumed):
    scan = NEW
    if is_resumed:
        scan = resume(invoke(Table(buckets), NEW, sizes, seed, limit).scan, wraps=True)
    whole = invoke(Table(buckets), replace(scan, deferred={}), sizes, seed, None, one_in)
    assert sorted(whole.handled) == keys_of(buckets)
    stopped = invoke(Table(buckets), replace(scan, deferred={}), sizes, seed, limit, one_in)
    for later, handled in (stopped.saved[-1], random.Random(seed).choice(stopped.saved)):
        next_worker = invoke(Table(buckets), later, sizes, seed + 1, None, one_in * (seed % 2))
        assert sorted(handled.union(next_worker.handled)) == keys_of(buckets)


@quick
@given(keyspaces, page_sizes, seeds, st.integers(1, 5), st.booleans())
def test_runs_with_a_small_limit_reach_every_key_between_them(buckets, sizes, seed, limit, wraps):
    scan, left = NEW, set(keys_of(buckets))
    for n in range(3 * len(left)):  # some runs only repeat keys, since the pages differ
        run = invoke(Table(buckets), scan, sizes, seed + n, limit)
        left.difference_update(run.handled)
        if not left:
            break
        scan = resume(run.scan, wraps=wraps)
    assert not left


@pytest.mark.parametrize("wraps", [True, False])
def test_runs_with_a_limit_of_one_go_through_a_page_without_repeating_a_key(wraps):
    buckets, scan, handled = keyspace([9]), NEW, []
    for seed in range(9):
        run = invoke(Table(buckets), scan, [1], seed, limit=1)
        handled += run.handled
        scan = resume(run.scan, wraps=wraps)
    assert sorted(handled) == keys_of(buckets)


@pytest.mark.parametrize("stops", [False, True])
def test_a_scan_that_does_not_wrap_round_skips_handled_keys_although_its_pages_are_smaller(stops):
    buckets = keyspace([1] * 4)
    cursor = open_cursor(buckets)
    fetch(cursor, 3)
    cursor.mark_stop([b"2:0"])
    cursor = open_cursor(buckets, resume(cursor.scan, wraps=False))
    assert fetch(cursor) == []
    if stops:
        cursor.mark_stop([])
        cursor = open_cursor(buckets, resume(cursor.scan, wraps=False))
    else:
        cursor.mark(0)
    assert fetch(cursor, 3) == [b"2:0", b"3:0"]


def test_a_stop_saves_the_first_page_with_work_left_and_what_is_done_after_it():
    cursor = open_cursor(keyspace([2] * 5))
    for _ in range(4):
        fetch(cursor)
    cursor.mark_stop([b"1:1", b"3:0", b"3:1"])
    assert cursor.scan.cursor == cursor_at(1)
    assert cursor.scan.handled == set(map(digest, [b"1:0", b"2:0", b"2:1"]))
    assert cursor.scan.share == 0.2


def test_a_stop_with_no_work_left_saves_the_next_page():
    cursor = open_cursor(keyspace([2] * 5))
    fetch(cursor, 3)
    cursor.mark_stop([])
    assert (cursor.scan.cursor, cursor.scan.handled) == (cursor_at(3), set())


def test_a_stop_after_the_last_page_does_not_save_cursor_zero():
    cursor = open_cursor(keyspace([1] * 3))
    fetch(cursor, 2)
    fetch(cursor)
    cursor.mark_stop([])
    assert (cursor.scan.cursor, cursor.scan.handled) == (cursor_at(2), {digest(b"2:0")})


def test_a_stop_before_any_page_leaves_the_checkpoint_as_it_was():
    scan = replace(NEW, cursor=cursor_at(1), cursor_of="run", handled=frozenset({"digest"}))
    cursor = open_cursor(keyspace([1] * 3), scan)
    cursor.mark_stop([])
    assert cursor.scan == scan


def test_only_selected_keys_are_taken_and_a_repeated_key_only_once():
    cursor = open_cursor([[b"a", b"other"], [b"a", b"b"], []])
    for _ in range(2):
        cursor.accept(cursor.request(1))
    assert cursor.take(lambda keys: [key for key in keys if key != b"other"], 9) == [b"a", b"b"]


def test_the_second_part_ends_at_the_starting_point():
    cursor = open_cursor(keyspace([1] * 6), wrapping_at(2))
    assert fetch(cursor, 4) == [b"2:0", b"3:0", b"4:0", b"5:0"]
    assert not cursor.is_done
    cursor.mark(0)
    assert (fetch(cursor), cursor.is_done) == ([b"0:0"], False)
    assert (fetch(cursor), cursor.is_done) == ([b"1:0"], True)


def test_keys_that_the_last_run_handled_past_its_cursor_come_last():
    run = invoke(Table(keyspace([1, 2, 1])), wrapping_at(1, [b"1:0"]), [1], 0, limit=2)
    assert sorted(run.handled) == [b"1:1", b"2:0"]


def test_however_many_keys_the_last_run_handled_they_all_come_last():
    buckets = keyspace([0, 20_000, 2])
    cursor = open_cursor(buckets, wrapping_at(1, [*buckets[1], b"2:0"]))
    assert fetch(cursor) + fetch(cursor) == [b"2:1"]


@pytest.mark.parametrize("order", [lambda cursor: cursor, lambda cursor: None])
def test_a_server_whose_cursors_have_no_order_is_still_scanned_whole(order):
    reader = Table(keyspace([1] * 12))
    reader.order = order
    # In plain numbers, the cursors go down from bucket 1 to bucket 2, and later pass the start.
    scan = replace(NEW, cursor=cursor_at(9), wrap=Wrap(cursor_at(9), frozenset()))
    assert sorted(set(invoke(reader, scan, [1], 0).handled)) == keys_of(reader.buckets)


def test_a_cursor_that_cannot_be_compared_is_not_wrapped_round_to():
    reader = Table(keyspace([1] * 4))
    reader.order = lambda cursor: None
    scan = Cursor(wrapping_at(2), reader, "run", RecentKeys(1), 0).scan
    assert (scan.cursor, scan.wrap, reader.cursor) == (0, None, 0)


def test_a_cursor_from_another_server_process_is_dropped_with_all_that_depends_on_it():
    scan = replace(
        wrapping_at(2),
        cursor_of="replica",
        handled=frozenset({"digest"}),
        failed={"refused": 1},
        covered=((1000, 0.5),),
    )
    assert open_cursor(keyspace([1] * 4), scan).scan == replace(NEW, cursor_of="run")


def test_failures_are_saved_at_the_next_mark_and_counted_once():
    cursor = open_cursor(keyspace([1] * 2), replace(NEW, failed={"refused": 1}))
    for before in (1, 2):
        fetch(cursor)
        cursor.count_failures({"refused": 1})
        assert (cursor.scan.failed, cursor.failed) == ({"refused": before}, {"refused": before + 1})
        cursor.mark(0)
        assert cursor.scan.failed == cursor.failed == {"refused": before + 1}


def test_slots_that_have_moved_away_are_no_longer_covered():
    cursor = open_cursor([[]])
    cursor.drop_slots(0b1010)
    assert cursor.scan.slots == 0b101


def test_a_mark_is_due_after_both_some_time_and_some_batches():
    cursor = open_cursor(keyspace([1] * 3))
    for now in (10, 20):
        assert not cursor.is_mark_due(now + 5)
        for _ in range(50):
            cursor.count_batch()
        assert not cursor.is_mark_due(now - 9.9)
        assert cursor.is_mark_due(now - 9)
        cursor.mark(now)


def test_large_pages_make_a_mark_due_at_once():
    cursor = open_cursor([[b"k" * (9 << 20)], []])
    fetch(cursor)
    assert cursor.is_mark_due(0)
    cursor.mark(0)
    assert not cursor.is_mark_due(0)


def test_progress_is_measured_from_the_starting_point_and_leaves_out_waiting_keys():
    cursor = open_cursor(keyspace([1] * 8), wrapping_at(2))
    assert (cursor.fraction(0), cursor.fraction_later) == (0, 0.25)
    fetch(cursor, 6)
    assert [cursor.fraction(waiting) for waiting in (6, 3, 0)] == [0, 0.375, 0.75]
    cursor.mark(0)
    fetch(cursor)
    assert (cursor.fraction(0), cursor.fraction_later) == (0.875, 0)


@quick
@given(st.lists(st.lists(st.sampled_from([b"", b"a", b"b", b"cc", b"\xff"]), max_size=4)))
def test_recent_keys_lets_each_key_through_once_and_in_order(pages):
    recent = RecentKeys(1)
    through = [key for page in pages for key in recent.fresh(page)]
    assert through == list(dict.fromkeys(chain(*pages)))


@pytest.mark.parametrize(
    ("shard_count", "key_bytes", "pages"), [(1, 8, 70), (1000, 8, 12), (1000, 2000, 4)]
)
def test_recent_keys_always_knows_the_last_page_and_forgets_old_ones(shard_count, key_bytes, pages):
    recent = RecentKeys(shard_count)
    keys = [b"%0*d" % (key_bytes, n) for n in range(1000 * pages)]
    for at in range(0, len(keys), 1000):
        page = keys[at : at + 1000]
        assert recent.fresh(keys[max(0, at - 1000) : at : 100] + page) == page
    assert recent.fresh([keys[1]]) == [keys[1]]
