"""What only the library's `Selection` takes: a function, timedeltas and compiled regexes."""

import re
import time
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import keysweep
from keysweep import FailedError, Hooks, Pace, RefusedError, Selection


def is_even(key):
    return int(key.split(b":")[1]) % 2 == 0


def test_where_selects_and_is_never_called_twice_at_once(cluster):
    cluster.fill(k=300, other=5)
    inside, overlaps, previews = [], [], []

    def where(key):
        overlaps.extend(inside)
        inside.append(key)
        time.sleep(0.0001)
        inside.pop()
        return is_even(key)

    hooks = Hooks(on_preview=previews.append)
    result = keysweep.delete(cluster.url, Selection("k:*", where=where), hooks=hooks)
    assert (result.status, result.changed, overlaps) == ("complete", 150, [])
    assert cluster.keys("k:*") == {b"k:%d" % n for n in range(1, 300, 2)}
    assert "passing the test" in previews[0].selection


def test_an_exception_stops_the_run_and_can_be_told(server):
    server.fill(k=3000)
    error, approved = KeyError("secret"), set()

    def where(key):
        if len(approved) == 1500:
            raise error
        approved.add(key)
        return True

    selection, before = Selection("k:*", where=where), server.keys()
    result = keysweep.delete(server.url, selection)
    assert (result.status, selection.where_error) == ("failed", error)
    assert re.search(r"KeyError at .*test_where.py:\d+", result.reason)
    assert "secret" not in result.reason
    assert before - server.keys() <= approved
    with pytest.raises(FailedError, match="KeyError"):
        keysweep.delete(server.url, selection, hooks=Hooks(confirm=lambda preview: True))
    approved.add(b"it works again")
    assert keysweep.delete(server.url, selection, resume=True).status == "complete"
    assert server.keys() == set()


async def awaited(key):
    return False


@pytest.mark.parametrize(
    "where", [lambda key: awaited(key), lambda key: "no", lambda key: 1, lambda key: None]
)
def test_only_true_selects(server, where):
    server.put("k:1")
    assert keysweep.delete(server.url, Selection("k:*", where=where)).status == "failed"
    with pytest.raises(FailedError, match="True or False"):
        keysweep.delete(server.url, Selection(keys_from=["k:1"], where=where))
    assert server.keys() == {b"k:1"}


@pytest.mark.parametrize("where", [awaited, {b"k:1"}])
def test_what_cannot_be_called_is_refused(where):
    with pytest.raises(RefusedError, match="function"):
        Selection("k:*", where=where)


def test_where_is_no_pattern_and_no_command_leaves_it_out(server):
    server.redis.mset({"k:1": "x" * 2_000_000, "k:2": "x" * 2_000_000})
    with pytest.raises(RefusedError, match="all=True"):
        keysweep.delete(server.url, Selection(where=is_even))
    selection = Selection(where=is_even, all=True)
    findings = keysweep.audit(server.url, selection).findings
    assert {finding.command for finding in findings} == {None}
    result = keysweep.delete(server.url, selection, hooks=Hooks(confirm=lambda preview: True))
    assert "flush" not in "".join(result.notes)
    assert server.keys() == {b"k:1"}


def test_resume_does_not_trust_a_checkpoint_of_another_function(server):
    server.fill(k=2000)
    odd, even = (
        Selection("k:*", where=lambda key, wanted=wanted: is_even(key) == wanted)
        for wanted in (False, True)
    )
    keysweep.delete(server.url, odd, pace=Pace(max_keys=600))
    with pytest.raises(RefusedError, match="`at`"):
        keysweep.expire(server.url, even, ttl=1000, when="always", resume=True)
    result = keysweep.delete(server.url, even, resume=True)
    assert (result.resumed, result.changed) == (True, 1000)


@pytest.mark.parametrize(
    ("regex", "selected"),
    [
        (re.compile("^A.", re.IGNORECASE), [b"ab", b"Ab"]),
        (re.compile(rb"^a.", re.DOTALL), [b"ab", b"a\nb"]),
        (re.compile(r"(?m)^ b  # a comment", re.VERBOSE), [b"a\nb"]),
        (re.compile("(?u)^é:"), ["é:1".encode()]),
    ],
)
def test_a_compiled_regex_keeps_its_flags(regex, selected):
    keys, selection = [b"ab", b"Ab", b"a\nb", "é:1".encode()], Selection(regex=regex)
    assert selection.pick(keys) == Selection(**selection.arguments.by_name()).pick(keys) == selected


@pytest.mark.parametrize("text", ["(?i)é", "[^é]", "é?", "(?i)"])
def test_a_compiled_regex_that_means_something_else_as_bytes_is_refused(text):
    with pytest.raises(RefusedError):
        Selection(regex=re.compile(text))


def test_arguments_are_plain_values_and_only_those_that_are_set():
    assert Selection().arguments.by_name() == {}
    selection = Selection(
        "a*", exclude="ab", ttl_over=timedelta(hours=1), idle_over=0, keys_from=()
    )
    assert selection.arguments.by_name() == {
        "patterns": (b"a*",),
        "exclude": (b"ab",),
        "ttl_over": 3600,
        "idle_over": 0,
        "keys_from": (),
    }
    assert Selection(idle_over=timedelta(days=1)).conditions.idle_over == 86_400


@given(st.text("ab*?[]\\^-é", min_size=1), st.text("ab*?[]\\^-é"))
def test_escaped_text_matches_only_itself(text, other):
    assert keysweep.escape(text).encode() == keysweep.escape(text.encode())
    keys = list({text.encode(), other.encode()})
    assert Selection(keysweep.escape(text)).pick(keys) == [text.encode()]
