"""Many cursors against a model of a hash table that grows and shrinks."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_model import Table, TablePerSlot, scan

from keysweep.client.cursors import Cursors, UnorderedCursorsError
from keysweep.client.link import ErrorReply
from keysweep.engine.cursor import Cursor, RecentKeys, ScanState, Wrap
from keysweep.keys.slots import each_slot
from keysweep.sources.keyspace import ScanReader

SLOTS = (0, 1, 2, 700, 701, 16_383)
OWNED = sum(1 << slot for slot in (*SLOTS, 3, 4, 9000))


def open_cursor(*, by_slot=False, may_be_guessed=True, **state):
    cursors = Cursors(by_slot, may_be_guessed, each_slot(OWNED) if by_slot else ())
    reader = ScanReader((b"SCAN",), (), cursors)
    return Cursor(
        ScanState(run_id="run", history="", slots=OWNED, **state), reader, "run", RecentKeys(1), 0
    )


def filled(table, count):
    keys = [b"key:%d" % n for n in range(count)]
    for key in keys:
        table.add(key)
    return keys


@dataclass
class Run:
    taken: list = field(default_factory=list)
    saved: dict = field(default_factory=dict)  # each saved cursor: how many keys were taken by then
    round_trips: int = 0
    counts: int = 0
    most_in_flight: int = 0


def drive(cursor, answer, *, window, count, meanwhile=lambda: None, seed=0):
    """Up to `window` requests are on their way, and the server answers them in order."""
    dice, run, in_flight = random.Random(seed), Run(), deque()
    while not cursor.scan.finished:
        while len(in_flight) < window and cursor.can_request:
            in_flight.append((run.round_trips + 1, cursor.request(count())))
        run.most_in_flight = max(run.most_in_flight, len(in_flight))
        assert in_flight or cursor.is_at_end, "the scan is stuck"
        assert run.round_trips < 20_000, "the scan does not end"
        if not in_flight:
            cursor.mark(0)
            continue
        run.round_trips, commands = in_flight.popleft()
        replies = []
        for _, start, _, asked in commands:
            meanwhile()
            replies.append(answer(start, asked))
            run.counts += asked
        cursor.accept(replies)
        run.taken += cursor.take(list, 10**9)
        if dice.random() < 0.2:
            cursor.advance([], 0)
            run.saved[cursor.scan.cursor] = len(run.taken)
    return run


class Churn:
    """Other keys come and go, and the table changes size, also to fewer buckets than cursors."""

    def __init__(self, table, seed):
        self._table, self._dice, self._others, self._made = table, random.Random(seed), [], 0

    def __call__(self):
        dice, table = self._dice, self._table
        if dice.random() < 0.05:
            table.resize(dice.randint(1, 10))
        table.rehash(dice.randint(0, 20))
        for _ in range(dice.randint(0, 3) if self._made < 500 else 0):
            self._made += 1
            self._others.append(b"other:%d" % self._made)
            table.add(self._others[-1])
        while self._others and dice.random() < 0.5:
            table.remove(self._others.pop(dice.randrange(len(self._others))))


scenes = st.fixed_dictionaries(
    {
        "by_slot": st.booleans(),
        "keys": st.integers(0, 400),
        "bits": st.integers(1, 10),
        "window": st.sampled_from([1, 2, 7, 84]),
        "largest": st.sampled_from([1, 5, 40]),
        "seed": st.integers(0, 10**6),
    }
)


def play(scene, **state):
    dice, bits = random.Random(scene["seed"]), scene["bits"]
    table = TablePerSlot(SLOTS, bits) if scene["by_slot"] else Table(bits)
    keys = filled(table, scene["keys"])
    run = drive(
        open_cursor(by_slot=scene["by_slot"], **state),
        lambda start, count: scan(table, start, count),
        window=scene["window"],
        count=lambda: dice.randint(1, scene["largest"]),
        meanwhile=Churn(table, scene["seed"]),
        seed=scene["seed"],
    )
    return table, keys, run


def rest_of(table, cursor):
    found = set()
    while True:
        text, keys = scan(table, cursor, 1000)
        found.update(keys)
        if not (cursor := int(text)):
            return found


@settings(max_examples=120)
@given(scenes)
def test_every_key_that_stays_comes_exactly_once_and_no_saved_cursor_passes_one(scene):
    table, keys, run = play(scene)
    times = Counter(run.taken)
    assert [key for key in keys if times[key] != 1] == []
    for cursor, taken in list(run.saved.items())[::8]:
        assert set(keys) <= rest_of(table, cursor) | set(run.taken[:taken])


@settings(max_examples=40)
@given(scenes, st.floats(0.01, 0.99))
def test_a_resumed_scan_wraps_round_and_takes_every_key(scene, fraction):
    start = Cursors(scene["by_slot"], slots=SLOTS if scene["by_slot"] else ()).at_fraction(fraction)
    _, keys, run = play(scene, cursor=start, wrap=Wrap(start, frozenset()))
    assert set(keys) <= set(run.taken)


def steady(window, **options):
    table = Table(15)
    keys = filled(table, 30_000)
    answer = lambda start, count: scan(table, start, count)  # noqa: E731
    run = drive(open_cursor(**options), answer, window=window, count=lambda: 200)
    assert sorted(run.taken) == sorted(keys)
    return run


def test_many_cursors_save_round_trips_and_scan_little_twice():
    one, many = steady(1), steady(30)
    assert one.counts <= 30_200
    assert many.counts < 1.15 * one.counts
    assert many.round_trips < one.round_trips / 10


def test_a_server_whose_cursors_are_not_known_gets_one():
    assert steady(30, may_be_guessed=False).most_in_flight == 1


def test_pages_that_wait_for_a_gap_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("keysweep.client.cursors._WAITING_BYTES", 20_000)
    table, cursor = Table(14), open_cursor()
    filled(table, 10_000)

    def ask(count=None):
        return [scan(table, c[1], count or c[3]) for c in cursor.request(50)]

    cursor.accept(ask())
    short, *ahead = ask(count=1), *(ask() for _ in range(20))
    for replies in (short, *ahead):
        cursor.accept(replies)
    cursor.request(50)  # the gap itself is always asked for
    assert not cursor.can_request


def by_offset(keys):
    """A cursor is a number of keys, and one beyond the end finds nothing."""

    def answer(start, count):
        return [b"%d" % (start + count if start + count < len(keys) else 0), keys[start:][:count]]

    return answer


def own_cursors_only(keys):
    table, given_out = Table(10), {0}
    for key in keys:
        table.add(key)

    def answer(start, count):
        if start not in given_out:
            return ErrorReply("ERR invalid cursor")
        reply = scan(table, start, count)
        given_out.add(int(reply[0]))
        return reply

    return answer


def shards_behind_a_proxy(keys):
    tables = [Table(8) for _ in range(3)]
    for at, key in enumerate(keys):
        tables[at % 3].add(key)

    def answer(start, count):
        shard, inside = divmod(start, 2**48)
        text, found = scan(tables[shard], inside, count)
        return [b"%d" % (shard << 48 | int(text) if int(text) else (shard + 1) % 3 << 48), found]

    return answer


@pytest.mark.parametrize("kind", [by_offset, own_cursors_only, shards_behind_a_proxy])
@pytest.mark.parametrize("count", [1, 7, 64, 128])
@pytest.mark.parametrize("window", [2, 50])
def test_cursors_with_another_layout_are_found_out_before_the_scan_ends(kind, count, window):
    answer = kind([b"key:%d" % n for n in range(1000)])
    with pytest.raises(UnorderedCursorsError):
        drive(open_cursor(), answer, window=window, count=lambda: count)


def test_only_a_cursor_that_the_server_gave_out_can_end_a_scan():
    answer, given_out = own_cursors_only(keys := [b"key:%d" % n for n in range(1000)]), []

    def ends_at_once(start, count):
        given_out.append(reply := answer(start, count))
        return [b"0", []] if isinstance(reply, ErrorReply) else reply

    run = drive(open_cursor(), ends_at_once, window=20, count=lambda: 30)
    assert any(isinstance(reply, ErrorReply) for reply in given_out)
    assert sorted(run.taken) == sorted(keys)
