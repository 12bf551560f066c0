"""When a run is complete, and how a shard changes state, on a made-up clock."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysweep.engine import shard as shards
from keysweep.engine.cursor import Wrap
from keysweep.engine.events import Counts
from keysweep.engine.shard import MAX_RESTARTS, NodeState, State, covers, is_complete, reviewed
from keysweep.storage.checkpoint import SavedScan

STALL_S = 60.0
NODE = NodeState(address="a:1", run_id="run", history="history", slots=0b0110)
SAVED = SavedScan(
    run_id="run",
    history="history",
    slots=0b0110,
    cursor=40,
    cursor_of="run",
    handled=frozenset({"digest"}),
    failed={"refused": 2},
    covered=((1000, 0.5),),
)

slot_sets = st.sets(st.sampled_from([0, 1, 2, 16383]))
owners = st.lists(st.sampled_from("abc"), min_size=1, max_size=8)  # the node of each slot


def mask(slots):
    return sum(1 << slot for slot in slots)


def with_scan(shard, **changes):
    return replace(shard, latest=replace(shard.latest, scan=replace(shard.scan, **changes)))


def with_counts(shard, **counts):
    return replace(shard, latest=replace(shard.latest, counts=Counts(**counts)))


def under_way():
    shard = with_scan(shards.new_shard(NODE, 0), cursor=40, failed={"refused": 2})
    return with_counts(shard, matched=7, changed=5, failed={"refused": 2})


def finished(node=NODE):
    return shards.done(with_scan(shards.new_shard(node, 0), finished=True))


def complete_run(owners):
    """The arguments of `is_complete`, once every node has been scanned."""
    nodes = {
        id: replace(NODE, run_id=id, slots=mask(n for n, each in enumerate(owners) if each == id))
        for id in sorted(set(owners))
    }
    scanned = {id: finished(node) for id, node in nodes.items()}
    return {"shards": scanned, "nodes": nodes, "slots": mask(range(len(owners))), "gaps": 0}


@given(slot_sets, slot_sets, st.booleans(), st.booleans())
def test_a_scan_covers_the_same_process_and_history_with_no_new_slot(
    scanned, held, has_restarted, has_imported
):
    node = replace(
        NODE,
        slots=mask(held),
        run_id="other" if has_restarted else NODE.run_id,
        history="other" if has_imported else NODE.history,
    )
    expected = held <= scanned and not has_restarted and not has_imported
    assert covers(replace(SAVED, slots=mask(scanned)), node) == expected


@given(owners, st.lists(st.tuples(st.integers(0, 7), st.sampled_from("abc-")), max_size=2))
def test_a_run_is_complete_only_while_each_slot_is_where_it_was_scanned(owners, moves):
    run, later = complete_run(owners), list(owners)
    for slot, owner in moves:
        later[slot % len(later)] = owner
    run["nodes"] = complete_run(later)["nodes"]
    run["nodes"].pop("-", None)  # nobody claims these
    for id in run["shards"].keys() - run["nodes"].keys():
        run["shards"][id] = shards.replaced(run["shards"][id])
    assert is_complete(**run) == (later == owners)


def node_change(**changes):
    return lambda run, id: run["nodes"].update({id: replace(run["nodes"][id], **changes)})


def shard_change(change):
    return lambda run, id: run["shards"].update({id: change(run["shards"][id])})


CHANGES = {
    "restart": node_change(run_id="other"),
    "history": node_change(history="other"),
    "extra slot": node_change(slots=0x1FF),
    "half-moved slot": node_change(half_moved_slots=1 << 9),
    "stale replica": node_change(why_stale="its link is down"),
    "gap": lambda run, id: run.update(gaps=1),
    "unclaimed slot": lambda run, id: run.update(slots=run["slots"] | 1 << 16383),
    "new node": lambda run, id: run["nodes"].update(new=NODE),
    "missing node": lambda run, id: run["nodes"].pop(id),
    "shard without a node": lambda run, id: run["shards"].update(old=finished()),
    "unfinished scan": shard_change(lambda shard: with_scan(shard, finished=False)),
    "slots left and came back": shard_change(lambda shard: with_scan(shard, slots=0)),
    **{
        state.name: shard_change(lambda shard, state=state: replace(shard, state=state))
        for state in State
        if state is not State.DONE
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_single_change_on_any_node_makes_a_complete_run_incomplete(change):
    for owners in ("a", "ab", "abcab"):
        for id in owners:
            run = complete_run(owners)
            assert is_complete(**run)
            CHANGES[change](run, id)
            assert not is_complete(**run)


def test_a_replaced_shard_does_not_keep_a_run_from_being_complete():
    run = complete_run("ab")
    run["shards"]["old"] = shards.replaced(under_way())
    assert is_complete(**run)


def test_a_finished_shard_stays_done_when_slots_only_leave():
    shard = reviewed(finished(), replace(NODE, slots=0b0010), 1, STALL_S)
    assert (shard.state, shard.scans) == (State.DONE, 1)


def test_an_interrupted_scan_goes_on_from_its_cursor():
    shard = reviewed(shards.troubled(under_way(), "down", 5), NODE, 6, STALL_S)
    assert (shard.state, shard.latest, shard.scans) == (State.READY, under_way().latest, 1)


@pytest.mark.parametrize("before", [under_way(), finished()], ids=["under way", "finished"])
def test_a_restarted_node_is_scanned_from_the_start_at_once(before):
    node = replace(NODE, run_id="other", history="other", replication_offset=9)
    shard = reviewed(before, node, 5, STALL_S)
    assert (shard.state, shard.scans, shard.restarts) == (State.READY, 2, 1)
    assert (shard.scan.cursor, shard.scan.finished, shard.scan.replication_offset) == (0, False, 9)
    assert covers(shard.scan, node)


@pytest.mark.parametrize(
    "arrival", [lambda n: {"history": str(n)}, lambda n: {"slots": 8 << n}], ids=["keys", "slots"]
)
def test_a_scan_starts_over_only_once_keys_have_stopped_arriving(arrival):
    shard = finished()
    for now in range(5, 10):
        node = replace(NODE, **arrival(now))
        shard = reviewed(shard, node, now, STALL_S)
        assert (shard.state, shard.scans) == (State.WAITING, 1)
    shard = reviewed(shard, node, 11, STALL_S)
    assert (shard.state, shard.scans, shard.scan.finished) == (State.READY, 2, False)


@pytest.mark.parametrize(("restarts", "calm_s"), [(0, 0.1), (3, 0.8), (20, 10)])
def test_each_restart_doubles_the_wait_for_calm_up_to_ten_seconds(restarts, calm_s):
    node = replace(NODE, history="other")
    shard = reviewed(replace(finished(), restarts=restarts), node, 100, STALL_S)
    assert reviewed(shard, node, 100 + 0.9 * calm_s, STALL_S).state is State.WAITING
    assert reviewed(shard, node, 100 + 1.1 * calm_s, STALL_S).state is State.READY


def test_a_node_that_keeps_restarting_is_given_up():
    shard, states = under_way(), []
    for n in range(MAX_RESTARTS + 2):
        shard = reviewed(shard, replace(NODE, run_id=str(n)), n, STALL_S)
        states.append(shard.state)
    assert set(states[:MAX_RESTARTS]) == {State.READY}
    assert states[-1] is State.GIVEN_UP


@pytest.mark.parametrize("node", [NODE, replace(NODE, run_id="other")], ids=["same", "restarted"])
def test_a_shard_that_was_given_up_stays_so(node):
    shard = reviewed(shards.given_up(finished(), "stalled"), node, 1, STALL_S)
    assert (shard.state, shard.problem) == (State.GIVEN_UP, "stalled")


def test_a_half_moved_slot_is_waited_for_until_max_stall():
    node = replace(NODE, half_moved_slots=1 << 9)
    shard = reviewed(finished(), node, 5, STALL_S)
    assert (shard.state, shard.problem) == (State.WAITING, "slots 9 are half moved")
    assert reviewed(shard, node, 4 + STALL_S, STALL_S).state is State.WAITING
    assert reviewed(shard, node, 6 + STALL_S, STALL_S).state is State.GIVEN_UP
    settled = reviewed(shard, NODE, 6, STALL_S)
    assert (settled.state, settled.problem, settled.troubled_since) == (State.DONE, None, None)


def test_a_finished_scan_of_a_stale_replica_is_given_up():
    shard = reviewed(finished(), replace(NODE, why_stale="its link is down"), 1, STALL_S)
    assert (shard.state, shard.problem) == (State.GIVEN_UP, "its link is down")


def test_retries_back_off_to_one_second_and_are_not_made_early():
    shard, waits = under_way(), []
    for now in (10, 10.5, 11, 12, 30):
        shard = shards.troubled(shard, "down", now)
        waits.append(shard.retry_at - now)
    assert waits == [0, 0.25, 0.5, 1, 1]
    assert reviewed(shard, NODE, 30.9, STALL_S).state is State.WAITING
    assert reviewed(shard, NODE, 31, STALL_S).state is State.READY


@pytest.mark.parametrize(
    ("work", "state"),
    [
        (lambda shard: shard, State.GIVEN_UP),
        (lambda shard: with_counts(shard, matched=99, changed=5), State.GIVEN_UP),
        (lambda shard: with_counts(shard, changed=5, failed={"refused": 9}), State.GIVEN_UP),
        (lambda shard: with_counts(shard, changed=6), State.READY),
        (lambda shard: with_counts(shard, changed=5, skipped={"kept": 1}), State.READY),
        (lambda shard: with_scan(shard, cursor=41), State.READY),
    ],
    ids=["nothing", "matched", "failed", "changed", "skipped", "cursor"],
)
def test_only_work_that_lasts_puts_off_max_stall(work, state):
    shard = shards.troubled(work(shards.troubled(under_way(), "down", 0)), "down", STALL_S - 1)
    assert reviewed(shard, NODE, STALL_S + 1, STALL_S).state is state


@pytest.mark.parametrize("change", [shards.started_over, shards.replaced])
def test_dropping_a_scan_forgets_its_failures_and_keeps_the_other_counts(change):
    shard = change(under_way())
    assert shard.scan == shards.new_shard(NODE, 0).scan
    assert shard.latest.counts == Counts(matched=7, changed=5)


def test_a_replaced_node_that_is_promoted_again_starts_afresh_however_long_it_was_away():
    shard = shards.replaced(shards.troubled(under_way(), "down", 0))
    assert shard.state is State.REPLACED
    for node in (NODE, replace(NODE, history="other")):
        again = reviewed(shard, node, 10 * STALL_S, STALL_S)
        assert (again.state, again.scans, again.scan.cursor) == (State.READY, 2, 0)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["finish", "fail", "restart", "import", "failover"]), max_size=12))
def test_a_shard_is_done_only_if_a_scan_ended_since_its_node_last_changed(events):
    node, shard, is_scanned = NODE, shards.new_shard(NODE, 0), False
    for now, event in enumerate(events):
        if event == "finish" and shard.state is State.READY:
            shard, is_scanned = shards.done(with_scan(shard, finished=True)), True
        elif event == "fail" and shard.state is State.READY:
            shard = shards.troubled(shard, "down", now)
        elif event == "restart":
            node, is_scanned = replace(node, run_id=str(now)), False
        elif event == "import":
            node, is_scanned = replace(node, history=str(now)), False
        elif event == "failover":
            shard, is_scanned = shards.replaced(shard), False
        shard = reviewed(shard, node, now, STALL_S)
        assert (shard.state is State.DONE) == is_scanned
        assert is_complete({"a": shard}, {"a": node}, node.slots, 0) == is_scanned


def resumed(saved, node=NODE, *, wraps):
    return reviewed(shards.resumed(shards.new_shard(node, 0), saved, wraps=wraps), node, 1, STALL_S)


def test_a_scan_that_wraps_round_takes_only_its_starting_point_from_the_checkpoint():
    shard = resumed(SAVED, wraps=True)
    assert (shard.scan.cursor, shard.scan.cursor_of) == (40, "run")
    assert shard.scan.wrap == Wrap(40, SAVED.handled)
    assert (shard.scan.handled, shard.scan.failed, shard.latest.counts.failed) == (set(), {}, {})


def test_a_run_that_stopped_inside_its_first_page_wraps_round_too():
    assert resumed(replace(SAVED, cursor=0), wraps=True).scan.wrap == Wrap(0, SAVED.handled)
    assert resumed(replace(SAVED, cursor=0, handled=frozenset()), wraps=True).scan.wrap is None


def test_a_scan_that_had_finished_is_repeated_only_if_it_wraps_round():
    saved = replace(SAVED, finished=True)
    shard = resumed(saved, wraps=True)
    assert (shard.state, shard.scan.cursor, shard.scan.wrap) == (State.READY, 0, None)
    assert resumed(saved, wraps=False).state is State.DONE


def test_a_scan_that_does_not_wrap_round_goes_on_exactly_as_it_was_saved():
    shard = resumed(SAVED, wraps=False)
    assert (shard.scan.cursor, shard.scan.handled, shard.scan.wrap) == (40, SAVED.handled, None)
    assert shard.latest.counts.failed == SAVED.failed
    assert shard.scan.covered == ()


@pytest.mark.parametrize("change", [{"run_id": "other"}, {"history": "other"}, {"slots": 0b1110}])
def test_what_earlier_runs_covered_counts_only_while_the_node_is_unchanged(change):
    node = replace(NODE, **change)
    assert resumed(SAVED, wraps=True).scan.covered == SAVED.covered
    assert resumed(SAVED, node, wraps=True).scan.covered == ()
    shard = resumed(replace(SAVED, finished=True), node, wraps=False)
    assert (shard.state, shard.scan.cursor) == (State.READY, 0)
