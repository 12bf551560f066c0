"""Every lesson, driven in Chromium and checked against what its server did."""

import os
import re
import signal

import pytest
from lab_page import (
    MISPLACED,
    button,
    calls,
    expect_steps_done,
    figure,
    last_line,
    meaning,
    run,
    send,
)
from lab_process import KEYS, Lab
from playwright.sync_api import expect

from bench.servers import until
from keysweep.analysis.naming import TEXT_FLAWS
from keysweep.lab.web.advice import FOR_FLAW


def test_the_page_opens_with_an_introduction(visit, page):
    card, server = visit("", "basics")
    expect(page.locator("h1:visible")).to_have_text("Redis from the beginning")
    expect(meaning(card)).to_be_empty()
    card.get_by_label("Value").fill("<b>hi</b>")
    send(card, "SET", "send")
    assert server.get("greeting") == "<b>hi</b>"
    send(card, "GET", "send")
    expect(last_line(card).locator("samp")).to_have_text("<b>hi</b>")
    expect_steps_done(card, 2)
    send(card, "DEL", "send")
    send(card, "GET", "send")
    expect(last_line(card)).to_contain_text("(nil)")
    expect(meaning(card)).to_contain_text("After DEL the key was gone")


def test_a_logged_command_can_be_typed_and_stays_in_sight(visit, page):
    card, _ = visit("", "basics")
    for value, typed in (("it's", '"it\'s"'), ("", '""'), *[("a b c d", '"a b c d"')] * 6):
        card.get_by_label("Value").fill(value)
        assert send(card, "SET", "send")["log"][-1]["command"] == f"SET greeting {typed}"
    page.set_viewport_size({"width": 360, "height": 2500})
    expect(last_line(card)).to_be_in_viewport(ratio=0.9)


def test_every_flaw_has_advice_for_a_newcomer():
    assert FOR_FLAW.keys() == {flaw.kind for flaw in TEXT_FLAWS}


def test_a_name_is_taken_apart_and_checked(visit, page):
    visit("names", "names")
    card = page.locator("[data-lesson=names]").first
    expect(card.locator(".segments span")).to_have_text(["shop", "user", "42", "cart"])
    expect(meaning(card)).to_contain_text("shop:user:<int>:cart")
    expect(card.locator(".findings")).to_contain_text("Looks fine")
    button(card, "cart42").press("Enter")
    expect(card.locator(".findings")).to_contain_text("No prefix")
    markup = "<img src=x onerror=alert(1)>"
    card.get_by_label("Key", exact=True).fill(f"user:{markup}:\u202e")
    expect(card.locator(".segments span")).to_have_text(["user", markup, r'"\xe2\x80\xae"'])
    expect(card.locator(".findings")).to_contain_text("Text that a user typed")
    assert card.locator("img").count() == 0


def test_mixed_case_and_empty_segments_are_pointed_out(visit, page):
    visit("names", "names")
    card = page.locator("[data-lesson=names]").first
    for key, titles in (
        ("shop:User:42", ["Capital letters."]),
        (":", ["An empty segment."]),
        ("session:aB3dE9fGh1Kq7Zx2", ["Looks fine."]),
        ("SHOP:user:", ["Capital letters.", "An empty segment."]),
        ("SHOP:USER", ["Capital letters."]),
        ("shop/user/42", ["Not divided by colons."]),
        ("Shop:user:42", ["Capital letters."]),
        ("queues", ["No prefix."]),
        ("user::cart", ["An empty segment."]),
    ):
        card.get_by_label("Key", exact=True).fill(key)
        expect(card.locator(".findings strong")).to_have_text(titles)


def test_a_pattern_matches_what_the_server_says(visit):
    card, server = visit("names", "names")
    matched = card.locator("[data-key].matched")
    for pattern, count in (("session*", 5), ("session:*", 3), ("user:[^4]:*", 2), ("Session*", 0)):
        scans = calls(server, "scan")
        card.get_by_label("Pattern").fill(pattern)
        expect(meaning(card)).to_contain_text(f"matches {count} of")
        assert sorted(matched.all_text_contents()) == sorted(server.keys(pattern))
        until(lambda scans=scans: calls(server, "scan") > scans)
    button(card, "session*").press("Enter")
    expect(meaning(card)).to_contain_text("also lose session_secret, sessions:count.")
    card.get_by_label("Pattern").fill("session:??????")
    expect(meaning(card)).to_contain_text("misses 1 of the 3 sessions: session:admin:77d0e2.")
    card.get_by_label("Pattern").fill("*a" * 20)
    expect(card.get_by_role("alert")).to_contain_text("6 stars at most")


def test_keys_scan_and_keysweep_list_the_same_keys(visit):
    card, server = visit("scan", "listing")
    found = f"{KEYS // 2:,}"
    assert run(card, "keys")[0] == found
    assert (server.dbsize(), calls(server, "keys"), calls(server, "scan")) == (KEYS, 1, 0)
    card.get_by_label("COUNT").select_option("100")
    assert run(card, "scan")[0] == found
    scans = calls(server, "scan")
    assert KEYS / 200 < scans <= KEYS / 100 + 1
    assert run(card, "keysweep")[0] == found
    assert calls(server, "scan") > scans
    assert (server.dbsize(), calls(server, "keys")) == (KEYS, 1)
    assert calls(server, "get") > 0  # from the latency probe
    expect(card.locator(".waits .curve")).to_have_count(3)
    card.get_by_label("COUNT").select_option("100000")
    button(card, "Run a SCAN loop").click()
    scan_rows = card.locator("[data-run=scan][data-phase=done] th")
    expect(scan_rows).to_have_text(["SCAN COUNT 100", "SCAN COUNT 100,000"])
    expect_steps_done(card, 4)
    for p99 in card.locator("tbody td:last-child").all_inner_texts():
        expect(meaning(card)).to_contain_text(p99)


def test_a_cursor_gives_empty_pages_misses_a_new_key_and_repeats_one(visit, lab):
    card, server = visit("scan", "cursor")
    send(card, "Start again", "restart")
    send(card, "Create a key behind", "create")
    expect(card.get_by_role("alert")).to_contain_text("step the cursor first")
    carts = set(server.keys("cart:*"))
    send(card, "Step", "step")
    send(card, "Create a key behind", "create")
    (behind,) = set(server.keys("cart:*")) - carts
    send(card, "Create a key ahead", "create")
    (ahead,) = set(server.keys("cart:*")) - carts - {behind}
    while not lab.act("cursor/step")["over"]:  # the page shows it at its next poll
        pass
    expect(last_line(card)).to_contain_text(f"It never saw {behind}.")
    expect(card.locator(".log")).to_contain_text("[]")
    assert card.locator(".scan .red").all_text_contents() == [behind]
    assert set(card.locator(".scan .green").all_text_contents()) == carts | {ahead}
    expect(meaning(card)).to_contain_text(f"passed the bucket of {behind}.")
    expect(meaning(card)).to_contain_text("returned 6 of the 6")

    size = server.dbsize()
    send(card, "Grow and shrink the keyspace", "shrink")
    expect(card.locator(".log")).to_contain_text("a new one starts from cursor 0")
    expect(last_line(card)).to_contain_text("A duplicate")
    name = re.match(r"cart:\d+", card.locator(".scan .amber").first.text_content())[0]
    assert sum(name in reply for reply in card.locator(".log samp").all_text_contents()) >= 2
    assert name in server.scan(last_line(card).locator("kbd").inner_text().split()[1], count=9)[1]
    assert server.dbsize() == size
    expect(meaning(card)).to_contain_text(name)


def test_growing_and_shrinking_never_replaces_a_scan(visit, lab):
    card, server = visit("scan", "cursor")
    while True:  # until every match lies behind the cursor, so that none can come twice
        state = lab.act("cursor/restart")
        while not state["over"] and sum(key["returned"] > 0 for key in state["table"]) < 6:
            state = lab.act("cursor/step")
        if not state["over"]:
            break
    keys = set(server.keys())
    after = send(card, "Grow and shrink the keyspace", "shrink")
    assert after["log"][: len(state["log"])] == state["log"]
    assert (after["over"], set(server.keys())) == (True, keys)
    expect(card.locator(".scan .green")).to_have_count(6)
    expect(meaning(card).locator(".no-effect")).to_contain_text("reached its end first")


def test_only_a_lazy_removal_reaches_the_background_thread(visit):
    card, server = visit("unlink", "freeing")
    is_valkey = "valkey_version" in server.info("server")
    expect(card.locator(".aside")).to_contain_text("turns that off" if is_valkey else "with it off")
    for method, dels, unlinks, lazily in (
        ("del", 1, 0, 0),
        ("unlink", 1, 1, 1),
        ("lazy-del", 2, 1, 2),
    ):
        assert float(run(card, method)[0].removesuffix(" MB")) > 0.5
        assert (calls(server, "del"), calls(server, "unlink")) == (dels, unlinks)
        assert (server.dbsize(), server.info("memory")["lazyfreed_objects"]) == (0, lazily)
    assert calls(server, "hset") == 3 * KEYS
    expect(card.locator(".threads text:text-is('idle')")).to_have_count(1)
    main_thread = card.locator("[data-run=del] td").nth(1).inner_text()
    expect(meaning(card)).to_contain_text(f"busy for {main_thread}, freeing {KEYS:,} fields")


def test_what_keeps_a_ttl_and_what_wipes_it(visit):
    card, server = visit("ttl", "ttls")
    send(card, "Start again", "restart")
    card.get_by_label("Seconds").fill("120")
    expect_steps_done(card, 0)
    send(card, "SET EX", "send")
    expect(card.locator(".steps [aria-current]")).to_contain_text("SET KEEPTTL")
    value = server.get("session:42")
    send(card, "SET KEEPTTL", "send")
    assert server.get("session:42") != value
    assert 0 < server.ttl("session:42") <= 120
    face = card.locator(".clock text").first
    expect(face).not_to_have_text(face.text_content())  # it counts down
    send(card, "HSET", "send")
    assert (server.hget("cart:42", "apples"), server.ttl("cart:42") > 0) == ("3", True)
    send(card, "SET", "send")
    assert server.ttl("session:42") == -1
    expect(last_line(card)).to_contain_text("wiped the TTL")
    expect(face).to_have_text("never")
    send(card, "TTL", "send")
    expect(last_line(card)).to_contain_text("(integer) -1")
    expect_steps_done(card, 4)
    expect(meaning(card)).to_contain_text(re.compile(r"threw away a TTL with [\d.]+\ss left"))
    send(card, "EXPIREAT", "send")
    assert 0 < server.ttl("session:42") <= 120
    send(card, "PERSIST", "send")
    assert server.ttl("session:42") == -1
    card.get_by_label("cart:42", exact=True).check()
    card.get_by_label("Seconds").fill("1")
    send(card, "EXPIRE", "send")
    expect(card.locator(".clock text").nth(1)).to_have_text("gone")
    assert server.exists("cart:42") == 0
    send(card, "PTTL", "send")
    expect(last_line(card)).to_contain_text("(integer) -2")
    expect_steps_done(card, 5)


def test_the_conditions_of_expire(visit, lab):
    card, server = visit("ttl", "ttls")
    send(card, "Start again", "restart")
    card.get_by_label("config:theme", exact=True).check()
    card.get_by_label("Seconds").fill("100")
    has_conditions = not server.info("server")["redis_version"].startswith("6.")
    takes = {None: ("NX", "LT"), 1000: ("XX", "LT"), 90: ("XX", "GT")}
    for ttl, flags in takes.items():
        for flag in ("NX", "XX", "GT", "LT"):
            server.set("config:theme", "dark", ex=ttl)
            if ttl == 90:  # each button is pressed once, as that is slower than a plain request
                state = send(card, f"EXPIRE {flag}", "send")
            else:
                state = lab.act("ttls/send", command=flag.lower(), key="config:theme", seconds=100)
            assert state["log"][-1]["command"] == f"EXPIRE config:theme 100 {flag}"
            reply = state["log"][-1]["reply"]
            if has_conditions:
                assert reply == f"(integer) {int(flag in flags)}"
            if ttl != 90:
                assert (0 < server.ttl("config:theme") <= 100) == (has_conditions and flag in flags)
    expect(last_line(card)).to_contain_text("LT only" if has_conditions else "came with Redis 7.0")


def test_the_model_repeats_by_its_threshold(visit, page):
    visit("expiry", "storm")
    card = page.locator(".model")
    expect(card.locator(".source")).to_contain_text("model")
    expect(card.locator(".tile.blue")).to_have_count(60)
    for threshold, next_step, clock in (("25%", "rests", "1.2 s"), ("10%", "goes again", "1.1 s")):
        button(card, "Start again").press("Enter")
        card.get_by_role("radio", name=threshold).check()
        button(card, "Let 1 s pass").press("Enter")
        expect(card.locator(".tile.amber")).to_have_count(10)
        button(card, "Step the cycle").press("Enter")
        expect(card.locator(".tile.ringed")).to_have_count(20)
        expect(card.locator(".outcome")).to_contain_text(re.compile(f"freed 4: .* {next_step}"))
        button(card, "Step the cycle").press("Enter")
        expect(figure(card, "Clock")).to_have_text(clock)
    overdue = int(card.locator(".tile.amber").first.get_attribute("data-at"))
    card.locator(f"[data-at='{overdue - 20}']").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(figure(card, "Freed by a read")).to_have_text("1")
    button(card, "Play").press("Enter")
    expect(card.locator(".tile.hollow")).not_to_have_count(8)


@pytest.mark.slow
def test_an_expired_key_reads_as_nil_and_held_memory_until_then(visit):
    card, server = visit("expiry", "expired")
    other_keys = send(card, "Write the reports", "write")["otherKeys"]
    expect(figure(card, "Reports that a client can see")).to_have_text("0")
    assert server.keys("report:*") == []
    assert server.dbsize() > other_keys
    server.get("report:5")  # frees it without the page's knowing, as the cycle does
    expect(card.locator("[data-number='5']")).to_contain_text("freed by the cycle")
    tiles, counter = card.evaluate(
        "card => [card.querySelectorAll('.tile.amber').length,"
        " card.querySelectorAll('.figures dd')[1].textContent]"
    )
    assert tiles == int(counter) > 0
    memory = server.info("memory")["used_memory"]
    for number in range(1, 9):  # the cycle may have met any one of them
        card.locator(f"[data-number='{number}']").press("Enter")
        expect(last_line(card)).to_contain_text(f"GET report:{number} (nil)")
    expect(card.locator(".log")).to_contain_text("this read freed it")
    expect(figure(card, "Reports still in memory")).to_have_text("0")
    assert server.dbsize() == other_keys
    assert server.info("memory")["used_memory"] < memory - 500_000


def test_each_policy_evicts_its_own_group(visit, lab):
    card, server = visit("eviction", "eviction")
    # In this order, a candidate left over from one policy would outscore those of the next.
    evicted = {"volatile-ttl": "session", "volatile-lru": "page", "allkeys-lru": "product"}
    for policy, group in (evicted | {"allkeys-lfu": "search", "noeviction": None}).items():
        with card.page.expect_response("**/restart"):
            card.get_by_label(policy).check()
        expect(card.locator(".log div")).to_have_count(0)
        old = set(server.keys())
        assert {name.partition(":")[2] for name in old} == set("12345678")
        button(card, "Write 8 keys").press("Enter")
        expect(card.locator(".log div")).to_have_count(8)
        expect(card.locator(".tile.unwritten")).to_have_count(16)
        gone, stats = old - set(server.keys()), server.info("stats")
        assert server.info("memory")["maxmemory_policy"] == policy
        assert {name.partition(":")[0] for name in gone} == ({group} if group else set())
        assert (stats["evicted_keys"], stats["expired_keys"]) == (len(gone), 0)
        expect(card.locator(f"[data-group={group}] .evicted")).to_have_count(len(gone))
        expect(meaning(card)).to_contain_text(f"{len(gone)} of {group}:*" if group else "refused")
        expect(card.locator(".tile.red")).to_have_count(8 - len(server.keys("new:*")))
    expect(last_line(card)).to_contain_text("OOM")
    expect(meaning(card)).to_contain_text(f"accepted {len(server.keys('new:*'))} writes")
    expect(meaning(card)).to_contain_text("kB over its limit")
    while lab.act("eviction/write")["writesLeft"]:
        pass
    expect(card.locator(".notice")).to_contain_text("Press Start again")


def test_questions_and_themes_by_keyboard_in_a_narrow_window(visit, page):
    page.set_viewport_size({"width": 360, "height": 700})
    visit("names", "names")
    for number in range(1, 7):
        lesson = page.locator("section:visible")
        expect(lesson.locator(".kicker")).to_have_text(f"Lesson {number}")
        expect(lesson.locator(".source").last).to_contain_text("port")
        lesson.locator(".quiz button:not([data-right])").first.press("Enter")
        expect(lesson.locator(".quiz p")).to_contain_text("Not quite")
        lesson.locator(".quiz [data-right]").press("Space")
        expect(lesson.locator(".quiz p")).to_contain_text("Right")
        for card in lesson.locator("article").all():
            expect(card.get_by_role("heading", name="What to do")).to_be_visible()
        assert page.evaluate(MISPLACED) == []
        if number < 6:
            page.locator("[rel=next]").press("Enter")
            expect(page.locator("section").nth(number + 1).locator("h1")).to_be_focused()

    body, dark = page.locator("body"), "rgb(17, 20, 27)"
    expect(body).not_to_have_css("background-color", dark)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    button(page, "Light theme").press("Enter")
    page.reload()
    expect(body).not_to_have_css("background-color", dark)


def test_tab_reaches_every_control_and_shows_where_it_is(visit, page):
    page.set_viewport_size({"width": 390, "height": 800})
    card, _ = visit("ttl", "ttls")
    expect(card.locator(".clock")).to_have_count(3)
    controls = page.locator(":is(a, button, summary, [type=range], :checked, .log):visible")
    for control in controls.all():
        page.keyboard.press("Tab")
        expect(control).to_be_focused()
        expect(control).to_have_css("outline-style", "solid")


def test_a_lost_server_and_a_closed_lab_show_on_the_page(program, stack, page):
    lab = Lab(stack, program, "--no-browser")
    os.kill(lab.server_of("freeing").info("server")["process_id"], signal.SIGKILL)
    page.goto(f"{lab.url}#unlink")
    page.locator("[data-run=del]").wait_for(timeout=60_000)
    page.get_by_role("button", name="Run DEL", exact=True).click()
    expect(page.locator("[data-run=del]")).to_contain_text("server is gone", timeout=60_000)
    assert lab.act("names/match", pattern="cache:*")["matched"]
    lab.process.terminate()
    expect(page.locator("#offline")).to_contain_text("does not answer", timeout=60_000)


def test_a_reply_is_beside_its_button_on_a_phone(visit, page):
    page.set_viewport_size({"width": 360, "height": 640})
    card, _ = visit("scan", "cursor")
    send(card, "Start again", "restart")
    button(card, "Step").evaluate("step => step.scrollIntoView()")
    for _ in range(4):
        send(card, "Step", "step")
    expect(last_line(card)).to_be_in_viewport(ratio=0.9)


def test_a_verdict_goes_when_the_next_text_gets_no_answer(visit, page):
    card, _ = visit("names", "names")
    for failure in ("refused", "offline"):
        card.get_by_label("Pattern").fill("session:*")
        expect(meaning(card)).to_contain_text("is safe")
        if failure == "offline":
            page.route("**/names/*", lambda route: route.abort())
        card.get_by_label("Pattern").fill("*a" * 7)
        expect(page.locator(".error:visible")).to_have_count(1)
        assert (meaning(card).inner_text(), card.locator(".matched").count()) == ("", 0)
    page.get_by_label("Key", exact=True).fill("no prefix")
    expect(page.locator(".findings")).to_be_empty()


def test_patterns_count_the_sample_whatever_another_client_does(visit):
    card, server = visit("names", "names")
    server.mset({"session:new": 1, b"x\xff": 1})
    card.get_by_label("Pattern").fill("*")
    expect(meaning(card)).to_contain_text("matches 12 of 12 keys")
    expect(meaning(card)).to_contain_text("also matches 2 keys that another client added")
    card.get_by_label("Pattern").fill("session:*")
    expect(meaning(card)).to_contain_text("also matches 1 key that")
    assert "is safe" not in meaning(card).inner_text()
    server.flushall()
    card.get_by_label("Pattern").fill("user:*")
    expect(meaning(card)).to_contain_text("matches 4 of 12 keys")
    expect(meaning(card)).to_contain_text("put back 12 keys")


def test_a_cursor_knows_which_keys_another_client_changed(visit, lab):
    card, server = visit("scan", "cursor")
    lab.act("cursor/restart")
    lab.act("cursor/step")
    server.delete(server.keys("cart:*")[0])
    server.mset({"cart:5000": 1, b"cart:\xff": 1})
    while not lab.act("cursor/step")["over"]:
        pass
    expect(meaning(card)).to_contain_text("returned 5 of the 5")
    expect(meaning(card)).to_contain_text("Another client deleted 1 key")
    server.mset(dict.fromkeys(range(500), 1))
    expect(card.get_by_role("alert")).to_contain_text("press Start again")
    send(card, "Start again", "restart")
    expect(card.get_by_role("alert")).to_be_empty()


def test_a_flush_is_neither_expiry_nor_eviction(visit, lab):
    card, server = visit("expiry", "expired")
    lab.act("expired/write")
    server.flushall()
    server.set("report:99", 1)
    expect(card.locator(".reports")).to_contain_text("deleted by a client")
    expect(card.locator(".figures dd")).to_contain_text(["0", "0"])
    assert (lab.act("expired/write")["held"], server.dbsize() > 100_000) == (8, True)

    card, server = visit("eviction", "eviction")
    lab.act("eviction/restart", policy="allkeys-lru")
    server.flushall()
    server.set(b"\xff", 1)
    expect(meaning(card)).to_contain_text("Another client deleted 32 keys")
    assert card.locator(".tile.evicted").count() == 0
    lab.act("eviction/restart", policy="allkeys-lru")
