"""The controller against a made-up server, on a made-up clock."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from keysweep import Pace, RefusedError
from keysweep.pace.batch_size import BatchSizer, Margin
from keysweep.pace.load import UNKNOWN_LOAD_SHARE, LoadLimit
from keysweep.pace.settings import Quota
from keysweep.pace.throttles import MB, BufferLimits, MemoryThrottle, Metrics, Throttles

BUDGET = 400e-6


def batches(sizer, unit_costs):
    """The cost of each batch, where keys cost that much each."""
    costs = []
    for unit_s in unit_costs:
        size = max(1, sizer.fitting(BUDGET))
        costs.append(size * unit_s)
        sizer.record(size, costs[-1])
    return costs


def test_it_starts_small_and_grows_to_the_budget_without_passing_it():
    costs = batches(BatchSizer(BUDGET), [1e-6] * 200)
    assert costs[0] <= 10e-6
    assert max(after / before for before, after in pairwise(costs)) < 1.5
    assert 0.95 * BUDGET < costs[-1] <= max(costs) <= BUDGET


def test_it_shrinks_in_one_batch_and_recovers_slowly():
    sizer = BatchSizer(BUDGET)
    batches(sizer, [1e-6] * 200)
    assert max(batches(sizer, [20e-6] * 10)[1:]) <= BUDGET * 1.01
    recovery = batches(sizer, [1e-6] * 200)
    assert recovery[10] < BUDGET / 5
    assert recovery[-1] > 0.9 * BUDGET


def test_one_slow_batch_costs_only_one_small_one():
    sizer = BatchSizer(BUDGET)
    batches(sizer, [1e-6] * 200)
    _, small, after = batches(sizer, [20e-6, 1e-6, 1e-6])
    assert small < BUDGET / 10
    assert 0.7 * BUDGET < after < BUDGET


def test_it_follows_drift_and_errs_on_the_high_side_of_noise():
    noise = random.Random(1)
    costs = batches(
        BatchSizer(BUDGET), [1e-6 * (1 + n / 500) * noise.uniform(0.7, 1.3) for n in range(3000)]
    )
    assert max(costs) < 1.4 * BUDGET
    assert 0.7 * BUDGET < sum(costs[200:]) / 2800 < BUDGET


def test_an_empty_stretch_does_not_prepare_a_huge_batch():
    assert max(batches(BatchSizer(BUDGET), [1e-9] * 1000 + [0.8e-6])) < 5 * BUDGET


def test_a_key_more_expensive_than_the_budget_still_goes():
    sizer = BatchSizer(BUDGET)
    batches(sizer, [0.05] * 3)
    assert sizer.fitting(BUDGET) == 1


def test_rare_expensive_keys_shrink_every_batch_until_few_are_too_long():
    dice, margin, too_long = random.Random(2), Margin(0.001), []
    for _ in range(4000):
        size = int(300 * margin.scale)
        cost = sum(400e-6 if dice.random() < 0.002 else 1e-6 for _ in range(size))
        margin.record(cost)
        too_long.append(cost > 0.001)
    assert sum(too_long[500:]) / 3500 < 0.01
    for _ in range(3000):
        margin.record(BUDGET)
    assert margin.scale == 1


class World:
    """A main thread that serves us first, and others with what is left."""

    def __init__(self, max_load=0.75, shows_cpu=True):
        self.governor = LoadLimit(max_load, 0.001, 0.0001)
        self.now = self.cpu_s = self.review_at = 0.0
        self.shows_cpu = shows_cpu

    def share_over(self, seconds, others, wait_s=0.0001):
        start, ours = self.now, 0.0
        while self.now < start + seconds:
            rest = max(0.0, self.governor.ready_at - self.now)
            self.governor.record(self.now + rest, BUDGET, wait_s)
            self.cpu_s += min(rest + BUDGET, BUDGET + others * (rest + BUDGET))
            self.now, ours = self.now + rest + BUDGET, ours + BUDGET
            if self.now >= self.review_at:
                self.governor.review(self.now, self.cpu_s if self.shows_cpu else None)
                self.review_at = self.now + 0.1
        return ours / (self.now - start)


@pytest.mark.parametrize(("others", "ours"), [(0, 0.75), (0.3, 0.45), (0.6, 0.15), (0.95, 0.03)])
def test_it_takes_what_others_leave(others, ours):
    world = World()
    world.share_over(1, others)
    assert world.share_over(3, others) == pytest.approx(ours, abs=0.01)


def test_it_yields_within_a_second_says_why_and_comes_back():
    world = World()
    world.share_over(2, others=0)
    assert world.governor.reason is None
    world.share_over(0.5, others=1)
    assert 0.02 < world.share_over(0.5, others=1) < 0.05
    assert "other clients" in world.governor.reason
    world.share_over(1, others=0)
    assert world.share_over(1, others=0) > 0.7


def test_it_yields_to_slow_answers_that_cpu_time_does_not_explain():
    world = World()
    world.share_over(2, others=0)
    world.share_over(1, others=0, wait_s=0.005)
    assert world.share_over(1, others=0, wait_s=0.005) < 0.05
    assert "slowly" in world.governor.reason


def test_it_is_cautious_when_the_load_is_unknown():
    world = World(shows_cpu=False)
    assert world.share_over(5, others=0) == pytest.approx(UNKNOWN_LOAD_SHARE, abs=0.01)


def test_a_gap_earns_no_burst_and_a_spike_no_long_sleep():
    world = World(max_load=0.2)
    world.share_over(1, others=0)
    world.now += 60
    assert world.share_over(0.1, others=0) < 0.22
    world.governor.record(world.now, 5.0, 0)
    assert world.governor.ready_at <= world.now + 6


@pytest.mark.parametrize("rate", [0.5, 7, 1000, 250_000])
def test_the_rate_is_never_ahead_and_not_far_behind(rate):
    quota, now, taken = Quota(rate, None, 0.0), 0.0, 0
    while now < 20:
        granted = quota.take(300, now)
        quota.settle(granted, granted)
        taken += granted
        assert taken <= rate * now + 1e-6
        now += 0.0005 if granted else quota.retry_s
    assert taken >= rate * 19 - 1


def test_max_keys_counts_only_keys_that_changed():
    quota = Quota(None, 10, 0.0)
    assert (quota.take(8, 0), quota.take(8, 0), quota.take(8, 0)) == (8, 2, 0)
    quota.settle(8, 5)
    quota.settle(2, 2)
    assert not quota.is_spent
    assert quota.take(8, 0) == 3
    quota.settle(3, 3)
    assert quota.is_spent


CALM = Metrics(1.0, 0, 0, 0, 0, False, 0, 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"written_bytes": 33 * MB}, "replica is 33.0 MB behind"),
        ({"replica_buffer_bytes": 33 * MB}, "replication buffers"),
        ({"lazyfree_objects": 5000}, "waiting to be freed"),
        ({"forking": True}, "fork"),
        ({"delayed_fsyncs": 1}, "AOF"),
        ({"subscriber_buffer_bytes": 3 * MB}, "subscriber"),
        ({"forking": None}, "stopped reporting forks"),
    ],
)
def test_each_throttle_starts_with_its_reason_and_stops(change, reason):
    throttles = Throttles(BufferLimits(), CALM)
    assert throttles.judge(CALM, 0) is None
    assert reason in throttles.judge(replace(CALM, **change), 1)
    assert throttles.judge(CALM, 10) is None


def test_a_signal_that_was_never_there_does_not_pause():
    assert Throttles(BufferLimits(), Metrics()).judge(Metrics(), 0) is None


@pytest.mark.parametrize(("acknowledges", "pauses"), [(True, False), (False, True)])
def test_a_healthy_replicas_saw_tooth_is_not_lag(acknowledges, pauses):
    throttles, reasons = Throttles(BufferLimits(), CALM), []
    for tenth in range(28):  # 10 MB a second, acknowledged on the second
        acknowledged = tenth // 10 * 10 * MB * acknowledges
        metrics = replace(CALM, written_bytes=tenth * MB, acknowledged_bytes=acknowledged)
        reasons.append(throttles.judge(metrics, tenth / 10))
    assert any(reasons) == pauses


@pytest.mark.parametrize(
    ("slack_mb", "pauses"),
    [
        (lambda tenth: 3000 - 60 * min(tenth, 10), True),
        (lambda tenth: 3000 - 10 * tenth, False),
        (lambda tenth: 500 + 60 * (tenth % 2), False),
    ],
    ids=["a collapse", "a steady fall", "a busy server's ups and downs"],
)
def test_pages_that_empty_fast_pause_for_a_while(slack_mb, pauses):
    throttles = Throttles(BufferLimits(), CALM)
    reasons = [
        throttles.judge(replace(CALM, slack_bytes=slack_mb(t) * MB), t / 10) for t in range(60)
    ]
    assert (any(reasons), reasons[-1]) == (pauses, None)


def pauses_by_second(percents, keys_with_ttl=1_000_000):
    readings = [
        Metrics(
            free_bytes=int((100 - used) * MB), maxmemory_bytes=100 * MB, keys_with_ttl=keys_with_ttl
        )
        for used in percents
    ]
    throttle = MemoryThrottle(readings[0])
    return [bool(throttle.judge(metrics, second)) for second, metrics in enumerate(readings)]


@pytest.mark.parametrize(
    "percents",
    [[99.9, 100, 101, 99], [100, 80, 100, 80, 100], [10, 40, 70], [80, 82, 84]],
    ids=["always full", "full in waves", "far from full", "a small rise"],
)
def test_memory_that_does_not_climb_towards_maxmemory_pauses_no_scan(percents):
    assert not any(pauses_by_second(percents))


def test_a_scan_pauses_for_as_long_as_memory_climbs_unless_few_keys_expire():
    climb = [60, *(80 + second / 10 for second in range(100))]
    assert pauses_by_second([*climb, 70]) == [False, *[True] * 100, False]
    assert not any(pauses_by_second(climb, keys_with_ttl=10))


def test_a_scan_goes_on_once_memory_is_level_and_pauses_at_the_next_climb():
    assert pauses_by_second([60, *[90] * 20, 97]) == [False, *[True] * 11, *[False] * 9, True]


def test_a_slow_server_stays_slow_while_only_queued_batches_come_back():
    governor = LoadLimit(1.0, 0.001, 0.0001)
    governor.review(0, 0)
    for tenth, wait_s in enumerate((0.01, None, None), 1):
        for _ in range(5):
            governor.record(tenth / 10, 0.0003, wait_s)
        before = governor.share
        governor.review(tenth / 10, tenth / 100)
        assert governor.share < before


@pytest.mark.parametrize(("max_load", "may_queue"), [(1.0, True), (0.75, False)])
def test_a_batch_queues_behind_another_only_if_no_sleep_is_due(max_load, may_queue):
    governor = LoadLimit(max_load, 0.001, 0.0001)
    governor.share, governor.ready_at = max_load, 5.0
    assert (governor.due_after(5.0, 0.0003) <= 5.00031) == may_queue
    assert governor.due_after(5.001, 0.0003) <= 5.00131  # it has fallen behind


@pytest.mark.parametrize(
    "bad",
    [
        {"max_load": 0},
        {"max_load": 101},
        {"rate": float("nan")},
        {"max_keys": 0},
        {"max_keys": 1.5},
        {"max_latency": 0},
    ],
)
def test_bad_limits_are_refused(bad):
    with pytest.raises(RefusedError, match=next(iter(bad))):
        Pace(**bad)


def test_a_quick_start_grows_in_a_few_batches_and_keeps_to_the_budget():
    for unit_s, count in ((1e-6, 4), (30e-6, 1)):
        sizer = BatchSizer(BUDGET)
        sizer.start_quickly(4)
        costs = batches(sizer, [unit_s] * 20)
        assert costs[count - 1] > 0.7 * BUDGET
        assert max(after / before for before, after in pairwise(costs)) <= 4.01
        assert max(costs) <= BUDGET


def test_calls_that_take_turns_are_not_other_clients_to_each_other():
    governor = LoadLimit(0.75, 0.001, 0.0001)
    for second in range(5):
        governor.review(second, cpu_s=0.7 * second, shared_s=0.6 * second)
    assert governor.allowed == pytest.approx(0.65)
