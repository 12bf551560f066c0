"""--max-matches: a wrong pattern changes nothing, and a run never changes more than the cap."""

import pytest

import keysweep
from keysweep import Hooks, RefusedError, Selection
from quirks import Quirk
from rig import one_line


@pytest.mark.parametrize("topology", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
def test_one_too_many_changes_nothing_and_the_exact_number_completes(program, request, topology):
    servers = request.getfixturevalue(topology)
    servers.fill(k=2000, other=500)
    for options in ({}, {"dry_run": True}, {"hooks": Hooks(on_preview=print)}):
        with pytest.raises(RefusedError, match="more than 1,999 keys match"):
            keysweep.delete(servers.url, "k:*", max_matches=1999, **options)
    assert len(servers.keys()) == 2500
    assert keysweep.delete(servers.url, "k:*", max_matches=2000, dry_run=True).would_change == 2000
    result = keysweep.delete(servers.url, "k:*", max_matches=2000)
    assert (result.status, result.changed) == ("complete", 2000)


def test_keys_that_a_filter_rules_out_are_no_matches(server):
    server.fill(k=3000)
    server.call("EXPIRE", "k:5", 9000)
    selection = Selection("k:*", ttl_over=60)
    result = keysweep.expire(server.url, selection, ttl=7000, when="always", max_matches=1)
    assert (result.status, result.matched, server.redis.ttl("k:5") <= 7000) == ("complete", 1, True)
    listed = Selection(keys_from=["k:1", "k:1", *(f"gone:{n}" for n in range(50))])
    assert keysweep.delete(server.url, listed, max_matches=1, dry_run=True).would_change == 1
    result = keysweep.delete(server.url, listed, max_matches=1)
    assert (result.status, result.changed, result.gone) == ("complete", 1, 50)


def test_the_count_stops_once_it_is_over(server):
    server.fill(k=100_000)
    with pytest.raises(RefusedError):
        keysweep.delete(server.url, "k:*", max_matches=10)
    assert server.calls()["scan"] < 10


def test_more_that_turn_up_end_the_run(server):
    server.fill(k=1000)

    def add_more(preview):
        server.put(*(f"k:new{n}" for n in range(3000)))
        return True

    result = keysweep.delete(server.url, "k:*", max_matches=1200, hooks=Hooks(confirm=add_more))
    assert (result.status, result.changed, len(server.keys())) == ("incomplete", 1200, 2800)
    assert "more keys match than were counted" in result.reason


def test_skipped_keys_are_matches(server):
    server.fill(k=20)
    keysweep.expire(server.url, "k:1*", ttl=600)
    complaint = one_line(
        "expire", "k:*", "--ttl", "1h", "--max-matches", "-1", "-y", "-u", server.url, code=2
    )
    assert "--max-matches cannot be negative" in complaint
    with pytest.raises(RefusedError, match="more than 19"):
        keysweep.expire(server.url, "k:*", ttl=600, max_matches=19)


def test_a_lost_reply_is_not_taken_for_more_matches(server, stack):
    server.redis.set("k:1", "x", ex=3600)
    lost = []

    def dropping(command, forward):
        reply = forward(command)
        if not lost and server.redis.ttl("k:1") == -1:
            lost.append(command)
            raise ConnectionError
        return reply

    url = stack.enter_context(Quirk(server, dropping)).url
    result = keysweep.persist(url, "k:*", max_matches=1)
    assert "reply was lost" in result.reason
    assert "more keys match" not in result.reason
