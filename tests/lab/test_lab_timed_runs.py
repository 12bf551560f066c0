"""The timed experiments in Chromium: their buttons, their charts and how results are read."""

import itertools
import math
import os
import re
import signal
from contextlib import contextmanager

import pytest
from lab_page import MISPLACED, button, calls, meaning, run
from playwright.sync_api import expect

from bench.servers import until

STORM_KEYS = 5000


@contextmanager
def frozen(server):
    """So that a run on this server cannot end yet."""
    process_id = server.info("server")["process_id"]
    os.kill(process_id, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process_id, signal.SIGCONT)


def finished(longest_ms, p99_ms, worst_ms=None, count=1000):
    """A listing's result with chosen timings, which no real run gives on demand."""
    worst = (worst_ms or p99_ms) / 1000
    return {
        "phase": "done",
        "count": count,
        "found": 10_000,
        "seconds": 1,
        "longest": longest_ms / 1000,
        "p99": p99_ms / 1000,
        "worst": worst,
        "worstAt": 0.3,
        "waits": [(0, 0.0001), (0.3, worst), (2, 0.0001)],
        "workWaits": [(0.3, worst)],
    }


def show_listings(page, lab, runs):
    state = lab.act("listing/state") | {"runs": runs}
    page.route("**/listing/state", lambda route: route.fulfill(json=state))


def test_a_double_click_starts_one_run_and_the_buttons_wait(visit, page):
    card, server = visit("unlink", "freeing")
    presses = []
    page.on("request", lambda sent: sent.url.endswith("/run") and presses.append(sent))
    with frozen(server):
        button(card, "Run UNLINK").dblclick()
        expect(card.locator(".notice")).to_contain_text("Running the large hash")
        expect(button(card, "Run UNLINK")).to_be_focused()
        expect(button(card, "Run DEL")).to_be_disabled()
        button(card, "Run DEL").press("Enter")
    expect(card.locator("[data-run=unlink]")).to_have_attribute("data-phase", "done")
    expect(button(card, "Run DEL")).to_be_enabled()
    assert len(presses) == 1
    expect(card.get_by_role("alert")).to_be_empty()


def test_another_tabs_run_can_be_stopped_and_leaves_no_error(visit, lab, page):
    card, _ = visit("scan", "listing")
    show_listings(page, lab, {})  # this tab has not heard of the other's run yet
    with frozen(lab.server_of("freeing")):
        lab.act("freeing/run", method="del")
        with page.expect_response("**/run") as answer:
            button(card, "Run KEYS").click()
        assert "the large hash in lesson 3, is running" in answer.value.json()["error"]
        page.unroute("**/listing/state")
        expect(button(card, "Run KEYS")).to_be_disabled()
        button(card, "Stop").click()
        expect(card.locator(".notice")).to_contain_text("Stopping")
    assert lab.wait_for_run("freeing", "del")["phase"] == "stopped"
    expect(button(card, "Run KEYS")).to_be_enabled()
    expect(button(card, "Stop")).to_be_disabled()


def test_an_error_goes_when_its_cause_has(visit, lab, page):
    card, _ = visit("unlink", "freeing")
    page.route("**/run", lambda route: (lab.act("freeing/run", method="del"), route.continue_()))
    with frozen(lab.server_of("freeing")):
        button(card, "Run UNLINK").click()  # and another tab gets in just before it
        expect(card.get_by_role("alert")).to_contain_text("is running")
    expect(card.get_by_role("alert")).to_be_empty()

    card, _ = visit("scan", "cursor")
    button(card, "Create a key ahead").click()
    expect(card.get_by_role("alert")).to_contain_text("step the cursor first")
    lab.act("cursor/step")
    expect(card.get_by_role("alert")).to_be_empty()


def test_stop_ends_a_run_in_mid_measurement(visit, lab):
    card, server = visit("expiry", "storm")
    button(card, "Spread over 15 s").click()
    until(lambda: lab.act("storm/state")["runs"].get("spread", {}).get("keysLeft"))
    lab.act("storm/stop")
    expect(card.locator("[data-run=spread]")).to_contain_text("stopped, so there is no result")
    assert server.dbsize() == 0
    assert server.info("stats")["expired_keys"] < STORM_KEYS
    gets = calls(server, "get")
    expect(button(card, "Expire all at once")).to_be_enabled()
    assert calls(server, "get") == gets  # the other client has gone too


@pytest.mark.parametrize("method", ["storm", pytest.param("spread", marks=pytest.mark.slow)])
def test_a_storms_numbers_are_the_servers_own(method, visit):
    """The lab has 20,000 keys here, and the storm does not shrink with it."""
    card, server = visit("expiry", "storm")
    server.config_resetstat()
    expired, longest, capped, *_ = run(card, method)
    stats = server.info("stats")
    assert (expired, stats["expired_keys"]) == (f"{STORM_KEYS:,}", STORM_KEYS)
    assert capped == f"{stats['expired_time_cap_reached_count']:,}"
    expect(card.locator("thead")).to_contain_text("ran out of time (25 ms or 1 ms)")
    events = {row[0]: row[3] for row in server.execute_command("LATENCY", "LATEST")}
    assert longest.split() == f"{events.get('expire-cycle', 'under 1')} ms".split()
    expect(meaning(card)).to_contain_text(f"Its longest cycle took {longest}")


def test_a_result_without_the_effect_says_so_and_why(visit, lab, page):
    card, _ = visit("scan", "listing")
    for keys, scan, reason in (
        (finished(0, 0.4), finished(0, 0.1), "took under 1 ms, which is too short"),
        (finished(30, 30), finished(1, 41), "other programs were probably using the CPU"),
        (finished(30, 30), finished(27, 28), "took the CPU in the middle of it"),
    ):
        show_listings(page, lab, {"keys": keys, "scan": scan})
        expect(card.locator(".no-effect")).to_contain_text(reason)
        expect(meaning(card)).not_to_contain_text("served between them")
    show_listings(page, lab, {"keys": finished(30, 30), "scan": finished(1, 2, worst_ms=35)})
    expect(meaning(card)).to_contain_text("still 35 ms, but such waits were rare")
    expect(meaning(card)).to_contain_text("2 ms with SCAN COUNT 1,000, and 30 ms with KEYS")
    expect(card.locator(".no-effect")).to_have_count(0)


def test_a_stall_under_a_large_count_is_the_lesson(visit, lab, page):
    large = finished(67, 70, count=100_000)
    show_listings(page, lab, {"keys": finished(22, 22), "scan:100000": large})
    card, _ = visit("scan", "listing")
    expect(meaning(card)).to_contain_text("took 67 ms, against 22 ms with KEYS")
    expect(meaning(card)).to_contain_text("the point of trying a larger COUNT")
    expect(card.locator(".no-effect")).to_have_count(0)


def test_the_worst_latency_is_the_marked_lines_and_outlasts_a_stopped_run(visit, lab):
    card, server = visit("unlink", "freeing")
    lab.act("freeing/run", method="lazy-del")
    good = lab.wait_for_run("freeing", "lazy-del")
    assert max(wait for _, wait in good["workWaits"]) == round(good["worst"], 6)
    assert good["waits"][0][0] < good["workWaits"][0][0]
    with frozen(server):
        lab.act("freeing/run", method="lazy-del")
        lab.act("freeing/stop")
    expect(card.locator(".notice")).to_contain_text("lazy DEL: the last run was stopped")
    assert lab.wait_for_run("freeing", "lazy-del")["worst"] == good["worst"]
    expect(card.locator("[data-run=lazy-del]")).to_have_attribute("data-phase", "done")


@pytest.mark.parametrize("width", [1280, 360])
def test_labels_sit_on_their_values_even_when_crowded(width, visit, lab, page):
    worst_ms = {"keys": 12, "scan": 11, "keysweep": 10}
    show_listings(page, lab, {method: finished(9, 9, ms) for method, ms in worst_ms.items()})
    page.set_viewport_size({"width": width, "height": 900})
    card, _ = visit("scan", "listing")
    labels = card.locator(".peak text")
    expect(labels).to_contain_text([f"{ms} ms" for ms in worst_ms.values()])

    def middle(element):
        box = element.bounding_box()
        return box["y"] + box["height"] / 2

    # The first grid line is the floor; then come 0.1 ms, 1 ms and 10 ms.
    at_1_ms, at_10_ms = (middle(card.locator(".rule").nth(number)) for number in (2, 3))
    assert middle(card.locator("text.end").nth(2)) == pytest.approx(at_10_ms, abs=1.5)
    for label, ms in zip(labels.all(), worst_ms.values(), strict=True):
        height = at_1_ms + (at_10_ms - at_1_ms) * math.log10(ms)
        assert middle(label) == pytest.approx(height, abs=1.5)
    boxes = sorted((label.bounding_box() for label in labels.all()), key=lambda box: box["x"])
    assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(boxes))
    assert page.evaluate(MISPLACED) == []


@pytest.mark.parametrize("width", [1280, 360])
def test_no_label_hides_another_when_a_row_is_full(width, visit, lab, page):
    runs = {f"scan:{count}": finished(9, 9, 11.1, count) for count in (100, 1000, 10**4, 10**5)}
    show_listings(page, lab, runs | dict.fromkeys(("keys", "keysweep"), finished(9, 9, 11.2)))
    page.set_viewport_size({"width": width, "height": 900})
    card, _ = visit("scan", "listing")
    expect(card.locator(".peak rect")).to_have_count(6)
    boxes = [label.bounding_box() for label in card.locator(".peak rect").all()]
    for a, b in itertools.combinations(boxes, 2):
        left, right = sorted((a, b), key=lambda box: box["x"])
        assert left["x"] + left["width"] < right["x"] or abs(a["y"] - b["y"]) >= a["height"]
    assert page.evaluate(MISPLACED) == []


def test_nothing_is_running_once_the_lab_has_stopped(visit, lab, page):
    state = lab.act("listing/state") | {
        "runs": {"keys": finished(9, 9) | {"phase": "running"}, "keysweep": finished(9, 9)},
        "busy": {"title": "the listing", "stopping": False},
    }
    page.route("**/listing/state", lambda route: route.fulfill(json=state))
    card, _ = visit("scan", "listing")
    expect(card.locator(".notice")).to_contain_text("Running")
    page.route("**/state", lambda route: route.abort())
    expect(card).not_to_contain_text(re.compile("[Rr]unning|Real server"))
    expect(card.locator("[data-run=keysweep]")).to_have_attribute("data-phase", "done")


def test_a_storm_ends_although_another_client_has_added_a_key(lab):
    server = lab.server_of("storm")
    lab.act("storm/run", method="storm")
    until(lambda: server.dbsize() or not lab.act("storm/state")["busy"])
    server.set("mine", 1)
    assert lab.wait_for_run("storm", "storm")["expired"] == STORM_KEYS
