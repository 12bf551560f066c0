"""The status follows from the evidence alone. No server is needed."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keysweep import FailedError, IncompleteError, RefusedError
from keysweep.sweep.verdict import EXIT_CODES, Cause, Evidence, verdict

COVERED = Evidence(is_covered=True)
# Each of these alone must keep a run from being complete.
FLAWS = {
    Cause.REFUSED: {"error": RefusedError("no")},
    Cause.ERROR: {"error": FailedError("lost")},
    Cause.STOPPED: {"is_covered": False, "is_stopped": True},
    Cause.NOT_REACHED: {"is_covered": False},
    Cause.KEYS_MOVED: {"moved": "SWAPDB"},
    Cause.KEYS_APPEARED: {"appeared": 3},
    Cause.KEYS_FAILED: {"failed": {"denied": 1}, "has_goal": False},
    Cause.KEYS_UNJUDGED: {"unjudged": {"too big": 1}},
    Cause.ABOVE_GOAL: {"has_goal": True, "above_goal": "still 1 MB above"},
    Cause.DAMAGED_SOURCE: {"damage": "cut short"},
}


def rarely(*values):
    return st.sampled_from([values[0]] * 6 + list(values[1:]))


errors = [RefusedError("no"), FailedError("lost"), IncompleteError("left"), KeyboardInterrupt()]
evidence = st.builds(
    Evidence,
    is_covered=rarely(True, False),
    left=rarely(None, "half is left"),
    is_stopped=st.booleans(),
    is_interrupted=st.booleans(),
    error=rarely(None, None, None, *errors, KeyError("s3cr3t")),
    has_changed_keys=st.booleans(),
    failed=rarely({}, {"denied": 2}),
    unjudged=rarely({}, {"too big": 2}),
    appeared=rarely(0, 5),
    moved=rarely(None, "MOVE"),
    damage=rarely(None, "cut short"),
    has_goal=st.booleans(),
    above_goal=rarely(None, "above"),
)


def whole(parts):
    return Evidence(parts=tuple((f"db {at} of a:1", part) for at, part in enumerate(parts)))


def test_only_a_covered_run_is_complete():
    assert (verdict(Evidence()).status, verdict(COVERED).status) == ("incomplete", "complete")
    assert [status for status, code in EXIT_CODES.items() if code == 0] == ["complete"]


@pytest.mark.parametrize("cause", Cause)
def test_each_flaw_has_its_cause(cause):
    assert verdict(replace(COVERED, **FLAWS[cause])).cause is cause


@given(evidence, st.sampled_from(list(FLAWS.values())))
def test_no_other_evidence_makes_up_for_a_flaw(known, flaw):
    assert verdict(replace(known, **flaw)).status != "complete"


@given(evidence)
def test_whatever_is_not_complete_says_why_and_leaks_nothing(known):
    status, cause, reason, cancelled = verdict(known)
    assert (status == "complete") == (cause is None) == (reason is None)
    assert reason != ""
    assert "s3cr3t" not in str(reason)
    assert cancelled == (known.is_interrupted and status == "incomplete")


@given(evidence)
def test_refused_means_that_nothing_was_changed(known):
    assert verdict(replace(known, has_changed_keys=True)).status != "refused"


def test_keys_that_failed_do_not_matter_once_a_memory_goal_is_met():
    assert verdict(replace(COVERED, failed={"denied": 1}, has_goal=True)).status == "complete"


@given(st.lists(evidence, min_size=1, max_size=4))
def test_several_are_as_good_as_the_worst(parts):
    each, found = [verdict(part) for part in parts], verdict(whole(parts))
    statuses = {part.status for part in each}
    assert (found.status == "complete") == (statuses == {"complete"})
    assert (found.status == "failed") == bool(statuses & {"failed", "refused"})
    # A listing raises unless a stop is all that is wrong.
    assert (found.cause is Cause.STOPPED) == ({p.cause for p in each} - {None} == {Cause.STOPPED})
    assert verdict(replace(whole(parts), moved="MOVE")).status != "complete"


def test_a_reason_names_its_databases():
    left = Evidence(left="it does not answer")
    assert verdict(whole([left, COVERED, left])).reason == (
        "db 0 of a:1, db 2 of a:1: it does not answer"
    )
