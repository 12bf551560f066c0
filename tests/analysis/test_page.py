"""The page of `audit --html`, in Chromium."""

import re
from dataclasses import replace

import pytest

import keysweep
from keysweep.analysis.report import Growth
from rig import chromium, cli

HOSTILE = [
    "</script><script>alert(1)</script>:a",
    "<img src=x onerror=alert(2)>:b",
    "\x1b[2J\x00\u202e:c",
    "{{ 7 * 7 }}:'\"&amp;<!--",
]


@pytest.fixture(scope="module")
def browser():
    """Shared, since starting it takes longer than a test. This module runs no asyncio."""
    yield from chromium()


@pytest.fixture
def show(page, tmp_path):
    def show(audit):
        (tmp_path / "audit.html").write_text(keysweep.audit_page(audit), "utf-8")
        page.goto((tmp_path / "audit.html").as_uri())
        return page

    return show


@pytest.fixture
def shown(server, page, tmp_path):
    server.fill(**{"shop:user": 300, "shop:order": 600, "job": 100})
    server.put(*HOSTILE)
    server.redis.set("blob:1", "x" * 20_000, ex=1800)
    cli("audit", "-u", server.url, "--html", tmp_path / "audit.html")
    page.goto((tmp_path / "audit.html").as_uri())
    return page


def shapes(page):
    return page.locator("#tree tbody td:first-child code").all_text_contents()


def labels(page):
    return page.locator("#treemap button b").all_text_contents()


def wait_for_view(page, name):
    page.locator("#breadcrumbs [aria-current=true]", has_text=name).wait_for()


def test_names_stay_text(shown):
    assert shown.locator("img").count() == 0
    assert shown.locator("script").count() == 2
    assert "<img src=x onerror=alert(<int>)>:b" in shapes(shown)
    assert r'"\x1b[<id>:c"' in shapes(shown)
    assert "</script><script>alert(<int>)</script>:a" in shown.inner_text("#findings")
    shown.goto(f"{shown.url}#filter={HOSTILE[1][:26]}&shape=<b>&by=constructor")
    wait_for_view(shown, "Matching")
    shown.fill("#filter", HOSTILE[0])
    shown.fill("#filter", "<img src=y onerror=alert(3)>")
    assert (shown.locator("img").count(), "<img src=y" in shown.inner_text("#totals")) == (0, True)


def test_it_zooms_sorts_and_turns_dark(shown):
    boxes = shown.locator("#treemap button")
    assert boxes.first.locator("b").inner_text() == "shop:*"
    boxes.first.press("Enter")
    wait_for_view(shown, "shop:*")
    assert boxes.locator("b").all_inner_texts() == ["shop:order:<int>", "shop:user:<int>"]
    larger, smaller = (box.bounding_box() for box in boxes.all())
    assert larger["width"] / smaller["width"] == pytest.approx(2, rel=0.2)
    assert shown.text_content("#histogram rect.none title") == "none: 900 keys"
    shown.locator("#breadcrumbs button").first.click()
    wait_for_view(shown, "All keys")
    assert "≤1h: 1 key" in shown.locator("#histogram title").all_text_contents()
    assert shown.inner_text("#span [aria-pressed=true]") == "1h"
    assert [t for t in shown.locator("#timeline title").all_text_contents() if ": 1 key" in t]

    assert shapes(shown)[3:5] == ["blob:<int>", "job:<int>"]
    shown.get_by_role("button", name="Keys", exact=True).click()
    assert shapes(shown)[3] == "job:<int>"
    shown.locator("#tree").get_by_role("button", name="Shapes in shop:*").click()
    assert shapes(shown)[:2] == ["shop:*", "job:<int>"]

    def background():
        return shown.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    shown.emulate_media(color_scheme="dark")
    assert background() != light
    shown.click("#theme")
    assert background() == light


def test_it_opens_with_the_answer_in_words_that_it_explains(server, show):
    server.fill(session=6000)
    server.put(*(f"user:{n}Zq9Xw" for n in range(1000)))
    server.call("CONFIG", "SET", "maxmemory", 2 * server.info("memory").number("used_memory"))
    page = show(keysweep.audit(server.url, pace=keysweep.Pace(max_keys=1000)))
    assert re.search(r"\d\d% full", page.inner_text("#fullness"))
    largest = page.locator("#largest tbody tr").first.inner_text()
    assert re.search(r"session:<int>\s+~[\d.]+ kB ±\d+%\s+~[\d.]+ kB \(100%\)", largest)
    assert "keysweep scan 'session:*'" in page.inner_text("#first")
    first = page.locator("#first").bounding_box()
    assert first["y"] + first["height"] < page.viewport_size["height"]
    text = page.inner_text("body")
    for explanation in (
        "~ marks an estimate",
        "± is its margin",
        "shape: the key with",
        "<id> is any token",
        "TTL (time to live)",
    ):
        assert text.index(explanation) == text.index(explanation.split()[0].rstrip(":"))


def test_the_filter_narrows_the_table_and_the_treemap(shown):
    for text in ("shop:", "SHOP:*"):
        shown.fill("#filter", text)
        assert shapes(shown) == labels(shown) == ["shop:order:<int>", "shop:user:<int>"]
        assert "2 of 8 shapes match: 900 keys" in shown.inner_text("#totals")
    shown.fill("#filter", "job:42")
    shown.reload()
    assert (shown.input_value("#filter"), shapes(shown)) == ("job:42", ["job:<int>"])
    shown.fill("#filter", "nothing")
    assert "None of the 8 shapes" in shown.inner_text("#totals")
    assert shown.is_hidden("#tree")


def test_back_goes_up_a_level_and_a_view_can_be_linked(shown):
    shown.focus("#breadcrumbs button")
    for keys, view in ((["Tab"], "shop:*"), (["Tab", "ArrowRight"], "shop:user:<int>")):
        for key in (*keys, "Enter"):
            shown.keyboard.press(key)
        wait_for_view(shown, view)
    link = shown.url
    for view in ("shop:*", "All keys"):
        shown.go_back()
        wait_for_view(shown, view)
    shown.goto("about:blank")
    shown.goto(link)
    assert labels(shown) == shapes(shown) == ["shop:user:<int>"]


@pytest.mark.slow
def test_a_command_is_copied(shown):
    shown.context.grant_permissions(["clipboard-read", "clipboard-write"])
    command = shown.locator("#findings .command").first
    command.get_by_role("button", name="Copy").press("Enter")
    command.get_by_role("button", name="Copied").wait_for()
    copied = shown.evaluate("navigator.clipboard.readText()")
    assert (copied, copied[:9]) == (command.locator("pre").text_content(), "keysweep ")


@pytest.mark.slow
def test_every_change_can_be_reached_and_estimates_are_marked(server, show):
    growth = tuple(
        Growth(
            shape=f"kind{n}:<int>",
            state="changed",
            keys_before=1000,
            keys=2000 - n,
            keys_error=50,
            memory_bytes_before=9000,
            memory_bytes=n,
            memory_error=400,
        )
        for n in range(350)
    )
    page = show(replace(keysweep.audit(server.url), since="then", growth=growth))
    rows = page.locator("#changes tbody tr")
    assert rows.first.locator(".number").all_inner_texts() == ["~ +1,000 ±5%", "~ -9 kB ±5%"]
    page.get_by_role("button", name="Show 100 more").press("Enter")
    assert (rows.count(), page.locator(":focus code").inner_text()) == (115, "kind15:<int>")
    page.get_by_role("button", name="Show all").click()
    assert rows.locator("code").all_inner_texts() == [each.shape for each in growth]


@pytest.mark.slow
def test_a_phone_keeps_the_memory_column_and_can_read_a_long_shape(server, show):
    long = ":".join(["storefront.category.listing"] * 7)
    server.fill(**{long: 30, "job": 300})
    page = show(keysweep.audit(server.url))
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    memory = page.locator("#tree th", has_text="Memory").first.bounding_box()
    assert memory["x"] + memory["width"] < 390
    assert page.locator("#tree").get_by_role("button", name="Keys", exact=True).is_hidden()
    page.locator("#treemap button").last.click()
    wait_for_view(page, f"{long}:<int>")
    name = page.locator("#breadcrumbs button").last
    assert name.evaluate("name => name.scrollWidth <= name.clientWidth && name.clientWidth < 390")


@pytest.mark.slow
def test_the_treemap_prints(shown):
    shown.emulate_media(media="print", color_scheme="dark")
    shown.add_style_tag(content="body { width: 600px }")  # as on paper, where nothing is redrawn
    box = shown.locator("#treemap button").first
    assert box.evaluate("box => getComputedStyle(box).printColorAdjust") == "exact"
    assert box.evaluate("box => getComputedStyle(box).colorScheme") == "light"
    places = [each.bounding_box() for each in shown.locator("#treemap button").all()]
    frame = shown.locator("#treemap").bounding_box()
    right = max(place["x"] + place["width"] for place in places)
    assert right == pytest.approx(frame["x"] + 600, abs=3)
    assert shown.is_hidden("#filter")


def test_an_empty_database_says_so(server, show):
    page = show(keysweep.audit(server.url))
    assert "Database 0 is empty." in page.inner_text("main")
    assert page.locator("#treemap").count() == 0


def test_the_filter_finds_the_shape_of_a_real_key(server, show):
    keys = {
        "session:0123456789abcdef0123456789abcdef": "session:<hex>",
        "cart:123e4567-e89b-12d3-a456-426614174000:items": "cart:<uuid>:items",
        "token:Zq9XwK2mPv7": "token:<id>",
        "rate(1):10.0.0.7": "rate(<int>):<ip>",
        "seen:2001:db8::7": "seen:<ip>",
        "to do:ann@example.com": "to do:<email>",
    }
    server.put(*keys)
    page = show(keysweep.audit(server.url))
    starts = {"cart:123e4567-e89b-12d3-a456-426614174000:it": "cart:<uuid>:items"}
    for text, shape in (keys | starts).items():
        page.fill("#filter", text)
        assert "1 of 6 shapes matches" in page.inner_text("#totals"), text
        assert [each.strip('"') for each in shapes(page)] == [shape]
    page.fill("#filter", "session:not-hex")
    assert page.is_hidden("#tree")


@pytest.mark.slow
def test_headings_print_with_what_they_head(shown):
    shown.emulate_media(media="print")

    def styles(selector, name):
        return set(
            shown.locator(selector).evaluate_all(f"all => all.map(e => getComputedStyle(e).{name})")
        )

    assert styles("#explore > :not(#results)", "breakAfter") == {"avoid"}
    assert styles("#tree th button", "display") == {"contents"}


def test_the_page_does_not_say_who_made_it(server):
    server.fill(session=5)
    audit = replace(keysweep.audit(server.url), user="some-user", host="some-host")
    assert not re.search("some-user|some-host", keysweep.audit_page(audit))
