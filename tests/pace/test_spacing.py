"""The clock for a distant server, against a made-up network."""

import random

from keysweep.pace.spacing import Spacing

COST_S = 0.0003
LIMIT_S = 0.0008


def simulate(jitter_s, seconds=10, spacing=None, load_share=0.7):
    """In its second half: the load, and the share of time in a bunch that has long to go."""
    dice, spacing = random.Random(0), spacing or Spacing(LIMIT_S)
    start = spacing.next_at
    arrived_at = ended_at = read_at = bunch_s = busy_s = late_s = 0.0
    while (now := spacing.next_at) < start + seconds:
        spacing.sent(now, COST_S, load_share)
        arrived_at = max(arrived_at, now + dice.random() * jitter_s)
        if arrived_at <= read_at:  # it came with the same read as the one before
            began_at, bunch_s = ended_at + 1e-6, bunch_s + COST_S
        else:
            began_at = read_at = max(arrived_at, ended_at + 2e-5)
            bunch_s = COST_S
        ended_at = began_at + COST_S
        spacing.record(began_at, ended_at)
        if now > start + seconds / 2:
            busy_s += COST_S
            late_s += COST_S if bunch_s > 0.001 else 0
    return busy_s / (seconds / 2), late_s / (seconds / 2)


def test_a_steady_network_allows_the_whole_share_of_the_load():
    load, late = simulate(jitter_s=0.00005)
    assert 0.65 < load < 0.85
    assert late == 0


def test_jitter_slows_the_clock_until_long_bunches_are_rare():
    load, late = simulate(jitter_s=0.005)
    assert 0.05 < load < 0.4
    assert late < 0.01


def test_the_clock_speeds_up_again_when_the_jitter_has_passed():
    spacing = Spacing(LIMIT_S)
    simulate(jitter_s=0.005, spacing=spacing)
    assert simulate(jitter_s=0, seconds=30, spacing=spacing)[0] > 0.65


def test_time_that_was_lost_is_not_made_up_in_a_burst():
    spacing = Spacing(LIMIT_S)
    spacing.sent(0, COST_S, 1)
    spacing.sent(5, COST_S, 1)
    assert spacing.next_at > 5 + COST_S
