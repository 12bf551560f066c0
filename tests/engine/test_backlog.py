"""The backlog with made-up actions, on a made-up clock."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysweep.actions import Action, Held, Outcome
from keysweep.engine.backlog import Backlog, Batch
from keysweep.pace.settings import Quota


class Fake(Action):
    def __init__(self, **traits):
        self.released = []
        vars(self).update(traits)

    def commands(self, keys):
        return []

    def settle(self, keys, replies):
        return Outcome()

    def release(self, keys):
        self.released += keys

    def growth_bytes(self, keys):
        return 10 * len(keys)


class Disk:
    """Which saved keys a power cut would lose."""

    def __init__(self):
        self.unsynced = set()
        self.syncs = 0

    def sync(self):
        self.unsynced.clear()
        self.syncs += 1


def numbered(count):
    return [b"%03d" % n for n in range(count)]


def sized(sizes):
    keys = [Held(key) for key in numbered(len(sizes))]
    for key, size in zip(keys, sizes, strict=True):
        key.size = size
    return keys


def backlog_of(actions, keys, *, size=4, quota=None, repeats=()):
    backlog = Backlog(
        actions, quota or Quota(None, None, 0), lambda action: size, set(repeats).intersection
    )
    backlog.selected += keys
    return backlog


def advance(backlog, now=0):
    """Pass the next batch on whole."""
    batch = backlog.next_batch(now, admits=True)
    backlog.pass_on(batch, Outcome(onward=batch.keys), now)
    return batch


def drain(backlog):
    batches = []
    while batch := backlog.next_batch(0, admits=True):
        backlog.pass_on(batch, Outcome(changed=len(batch.keys)), 0)
        batches.append(batch)
    return batches


class Purge:
    """Check, save, delete and unindex, where anything may happen to any key."""

    def __init__(self, count, size, max_keys, seed):
        self.dice, self.disk, self.size = random.Random(seed), Disk(), size
        self.check, self.save = Fake(), Fake(bytes_per_unit=100)
        self.delete, self.unindex = Fake(sync=self.disk.sync), Fake(is_follow_up=True)
        self.keys = sized([self.dice.choice([0, 0, 250, 5000]) for _ in range(count)])
        self.repeats = {key for key in self.keys if self.dice.random() < 0.2}
        self.quota = Quota(None, max_keys, 0)
        actions = [self.check, self.save, self.delete, self.unindex]
        self.backlog = backlog_of(
            actions, self.keys, size=size, quota=self.quota, repeats=self.repeats
        )
        self.due = dict.fromkeys(self.keys, self.check)  # the model: what each key waits for
        self.changed, self.dropped, self.unindexed = [], [], []

    def run(self):
        in_flight, backlog = [], self.backlog
        for step in range(10_000):
            now = step * 0.03
            if len(in_flight) < 2 and (batch := backlog.next_batch(now, admits=True)):
                self.inspect(batch)
                if batch.action is not self.unindex and self.dice.random() < 0.1:
                    backlog.put_back(batch)
                else:
                    in_flight.append(batch)
            elif in_flight:
                self.settle(in_flight.pop(0), now)
            elif not backlog.sync():
                return
            if not in_flight and self.dice.random() < 0.1:
                backlog.start_again()
                self.due = dict.fromkeys(self.due, self.check)
            sent = [key for each in in_flight for key in each.keys if key in self.due]
            assert sorted([*backlog.waiting(), *sent]) == sorted(self.due)
            assert backlog.count == len(self.due)
        pytest.fail("the backlog does not empty")

    def inspect(self, batch):
        keys, action = batch.keys, batch.action
        units = len(keys) * (4 if batch.is_singly else 1)
        units += sum(key.size // 100 for key in keys) if action is self.save else 0
        assert batch.units == units > 0
        assert units <= self.size or len(keys) == 1
        assert batch.growth_bytes == 10 * len(keys)
        if action is self.unindex:
            assert not batch.is_repeat
        else:
            assert {self.due[key] for key in keys} == {action}
            assert {key in self.repeats for key in keys} == {batch.is_repeat}
        if action is self.delete:
            assert self.disk.unsynced.isdisjoint(keys), "deleted before its backup was on disk"

    def settle(self, batch, now):
        outcome, action = Outcome(), batch.action
        for key in batch.keys:
            luck = self.dice.random()
            if luck < 0.1 and not batch.is_singly:
                batch.retry_singly.append(key)
            elif action is self.unindex:
                self.unindexed.append(key)
            elif luck < 0.2:
                self.dropped.append(key)
                del self.due[key]
            elif luck < 0.3:
                outcome.again.append(key)
                self.due[key] = self.check
            elif action is self.delete:
                outcome.changed += 1
                outcome.absent.append(key)
                self.changed.append(key)
                del self.due[key]
            else:
                outcome.onward.append(key)
                self.due[key] = self.save if action is self.check else self.delete
        if action is self.save:
            self.disk.unsynced.update(outcome.onward)
        self.backlog.pass_on(batch, outcome, now)


counts, sizes, seeds = st.integers(0, 30), st.integers(1, 12), st.integers(0, 1000)
quick = settings(max_examples=60)


@quick
@given(counts, sizes, seeds)
def test_every_key_leaves_exactly_once_whatever_happens_on_the_way(count, size, seed):
    purge = Purge(count, size, None, seed)
    purge.run()
    assert sorted(purge.changed + purge.dropped) == purge.keys
    assert Counter(purge.unindexed) == Counter(purge.changed)
    assert (purge.backlog.is_empty, purge.backlog.count) == (True, 0)


@quick
@given(counts, sizes, st.integers(1, 12), seeds)
def test_max_keys_is_reached_but_never_passed(count, size, max_keys, seed):
    purge = Purge(count, size, max_keys, seed)
    purge.run()
    assert len(purge.changed) == min(max_keys, count - len(purge.dropped))
    assert purge.quota.take(100, 0) == max_keys - len(purge.changed)


def test_keys_enter_no_faster_than_the_rate():
    backlog, entered = backlog_of([Fake()], numbered(200), quota=Quota(100, None, 0)), 0
    for ms in range(1000):
        if batch := backlog.next_batch(ms / 1000, admits=True):
            backlog.pass_on(batch, Outcome(changed=len(batch.keys)), ms / 1000)
            entered += len(batch.keys)
        assert entered <= ms / 10
        assert backlog.is_held_by_rate
    assert entered >= 98


def test_keys_that_are_only_listed_count_against_max_keys():
    quota = Quota(None, 4, 0)
    backlog = backlog_of([Fake()], numbered(4), quota=quota)
    backlog.pass_on(backlog.next_batch(0, admits=True), Outcome(listed=3), 0)
    assert quota.take(100, 0) == 1
    assert not backlog.is_held_by_rate


def test_a_backlog_reserves_only_one_batch_of_the_quota_that_shards_share():
    quota = Quota(None, 10, 0)
    backlog = backlog_of([Fake()], numbered(10), quota=quota)
    assert backlog.next_batch(0, admits=False) is None
    backlog.next_batch(0, admits=True)
    assert quota.take(100, 0) == 6


def test_batches_are_full_and_in_order():
    keys = numbered(10)
    batches = drain(backlog_of([Fake()], keys))
    assert [batch.keys for batch in batches] == [keys[:4], keys[4:8], keys[8:]]


def test_an_action_that_sends_nothing_takes_all_the_keys_at_once():
    (batch,) = drain(backlog_of([Fake(sends=False)], numbered(10)))
    assert batch.keys == numbered(10)


def test_large_keys_fill_a_batch_sooner_and_a_huge_one_goes_alone():
    batches = drain(backlog_of([Fake(bytes_per_unit=100)], sized([100, 100, 0, 9000, 0])))
    assert [(len(batch.keys), batch.units) for batch in batches] == [
        (2, 4),
        (1, 1),
        (1, 91),
        (1, 1),
    ]


def test_keys_that_were_refused_together_are_tried_singly_in_smaller_batches():
    backlog = backlog_of([Fake()], numbered(9), size=8)
    batch = backlog.next_batch(0, admits=True)
    batch.retry_singly = batch.keys
    backlog.pass_on(batch, Outcome(), 0)
    cut = [(len(batch.keys), batch.is_singly) for batch in drain(backlog)]
    assert cut == [(2, True)] * 4 + [(1, False)]


def test_work_that_is_further_along_goes_first():
    first, second = Fake(), Fake()
    backlog = backlog_of([first, second], numbered(8))
    older, newer = (backlog.next_batch(0, admits=True) for _ in range(2))
    backlog.put_back(newer)
    backlog.pass_on(older, Outcome(onward=older.keys), 0)
    assert [batch.action for batch in drain(backlog)] == [second, first]


def test_one_sync_serves_all_that_was_saved_in_a_tenth_of_a_second():
    disk = Disk()
    save, delete = Fake(), Fake(sync=disk.sync)
    backlog = backlog_of([save, delete], numbered(40))
    assert [advance(backlog, now).action for now in (5, 5.04, 5.08)] == [save] * 3
    assert disk.syncs == 0
    assert [advance(backlog, 5.11).action for _ in range(4)] == [delete] * 3 + [save]
    assert disk.syncs == 1


def test_no_key_is_deleted_if_the_sync_fails():
    def fail():
        raise OSError("no space left")

    backlog = backlog_of([Fake(), Fake(sync=fail)], numbered(4))
    advance(backlog)
    with pytest.raises(OSError, match="no space"):
        backlog.sync()
    assert backlog.next_batch(0, admits=True) is None
    assert list(backlog.waiting()) == numbered(4)
    assert not backlog.is_empty


def midway(quota=None):
    """Key 0 is deleted, 1 is to be tried singly, 2 is synced, 3 is saved, and 4 is selected."""
    actions = [Fake(), Fake(sync=Disk().sync), Fake(is_follow_up=True)]
    keys = numbered(5)
    backlog = backlog_of(actions, keys[:3], quota=quota)
    advance(backlog)
    backlog.sync()
    deleting = backlog.next_batch(0, admits=True)
    backlog.selected += keys[3:4]
    advance(backlog)
    deleting.retry_singly = keys[1:2]
    backlog.put_back(Batch(deleting.action, deleting.kind, 1, [deleting.keys.pop()]))
    backlog.pass_on(deleting, Outcome(changed=1, absent=keys[:1]), 0)
    backlog.selected += keys[4:]
    return backlog, actions, keys


def test_starting_again_releases_saved_keys_and_leaves_follow_ups_alone():
    backlog, (save, delete, unindex), keys = midway()
    backlog.start_again()
    assert sorted(delete.released) == keys[1:4]
    assert save.released == unindex.released == []
    batches = [(batch.action, sorted(batch.keys)) for batch in drain(backlog)]
    assert batches == [(unindex, keys[:1]), (save, keys[1:4]), (save, keys[4:])]


def test_abandoning_releases_saved_keys_and_gives_their_quota_back():
    quota = Quota(None, 10, 0)
    backlog, (_, delete, _), keys = midway(quota)
    backlog.abandon()
    assert sorted(delete.released) == keys[1:4]
    assert quota.take(100, 0) == 9
    assert (list(backlog.waiting()), backlog.count) == (keys[4:], 1)


def test_only_follow_ups_go_on_while_stopping():
    backlog, (_, _, unindex), keys = midway()
    batch = backlog.next_batch(9, admits=True, is_stopping=True)
    assert (batch.action, batch.keys) == (unindex, keys[:1])
    assert backlog.next_batch(9, admits=True, is_stopping=True) is None
    assert sorted(backlog.waiting()) == keys[1:]


def test_a_stop_syncs_a_follow_up_without_waiting():
    disk = Disk()
    save, unindex = Fake(is_follow_up=True), Fake(is_follow_up=True, sync=disk.sync)
    backlog = backlog_of([Fake(), save, unindex], numbered(2))
    batch = backlog.next_batch(0, admits=True)
    backlog.pass_on(batch, Outcome(changed=2, absent=batch.keys), 0)
    assert advance(backlog).action is save
    assert backlog.next_batch(0, admits=False, is_stopping=True).action is unindex
    assert disk.syncs == 1


def test_keys_that_go_onward_to_a_follow_up_are_no_longer_counted():
    backlog = backlog_of([Fake(), Fake(is_follow_up=True)], numbered(2))
    advance(backlog)
    advance(backlog)
    assert (backlog.is_empty, backlog.count) == (True, 0)
