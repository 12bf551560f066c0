"""The page of `audit --html`, in Chromium."""

import re
import time
from dataclasses import replace
from datetime import UTC, datetime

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
    for text in ("shop:", "hop", "shop:<id>"):
        shown.fill("#filter", text)
        assert "No key matches" in shown.inner_text("#totals")
        shown.click("#totals button")  # it offers a pattern that does
        assert shapes(shown) == labels(shown) == ["shop:order:<int>", "shop:user:<int>"]
        assert "2 of 8 shapes match: 900 keys" in shown.inner_text("#totals")
    shown.fill("#filter", "job:42")
    shown.reload()
    assert (shown.input_value("#filter"), shapes(shown)) == ("job:42", ["job:<int>"])
    for text, said in (("SHOP:*", "case matters"), ("s[a", "never closed"), ("[!a]*", "negate")):
        shown.fill("#filter", text)
        assert said in shown.inner_text("#totals")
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
    tree = replace(growth[0], shape="*", children=growth)
    page = show(replace(keysweep.audit(server.url), since="then", growth=growth, growth_tree=tree))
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
    starts = {"cart:123e4567-e89b-12d3-a456-426614174000:it*": "cart:<uuid>:items"}
    for text, shape in (keys | starts).items():
        page.fill("#filter", text)
        assert "In 1 shape it depends on the ids" in page.inner_text("#totals"), text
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


def write(server, prefix, count, size=1, **expiry):
    with server.redis.pipeline(transaction=False) as pipe:
        for n in range(count):
            pipe.set(f"{prefix}{n}", "x" * size, **expiry)
        pipe.execute()


KINDS = ("page", "menu", "price", "stock", "image", "search", "brand", "offer")


def test_prefixes_are_ranked_as_on_the_terminal(server, page, tmp_path):
    for kind in KINDS:
        write(server, f"cache:{kind}:", 24, 1000)
    write(server, "session:", 120, 1000)
    said = cli("audit", "--full", "-u", server.url, "--html", tmp_path / "a.html").stdout
    page.goto((tmp_path / "a.html").as_uri())
    ranked = page.locator("#largest td code").all_inner_texts()
    assert ranked == re.findall(r"% no TTL  (\S+)", said) == ["cache:*", "session:<int>"]


def test_the_filter_selects_what_the_command_line_does(server, show):
    server.fill(**{"user": 30, "feed:user": 50, "User": 7, "é": 11})
    server.put(*(f"user:{n}:profile" for n in range(20)), "user:config", "a*b", "a-b", b"\xff:a")
    server.put(*(f"day:2030-01-{n}" for n in range(10, 23)))
    page = show(keysweep.audit(server.url, full=True))
    for pattern in (
        *("user:*", "user:*:profile", "*:profile", "*user:*", "[uU]ser:[0-9]*", "[^u]*", "user:?*"),
        *("??:*", "?:*", "é*", r"a\*b", "a[*-]]b", r"a[\-]b", "day:????-*", "user:config", "*"),
    ):
        page.fill("#filter", pattern)
        said = page.inner_text("#totals")
        counted = re.search(r"match(?:es)?: (\d+) key", said)
        assert "depends" not in said, pattern
        assert int(counted[1] if counted else 0) == len(server.keys(pattern)), pattern
    page.fill("#filter", "user:1*")
    assert re.search("In 2 shapes it depends.* 50 keys in all", page.inner_text("#totals"))
    page.fill("#filter", "*[e7]")
    assert re.search("1 of .* 20 keys.* more shapes it depends", page.inner_text("#totals"))
    assert shapes(page) == ["user:<int>:profile"]
    page.fill("#filter", "*1" + "?" * 40)
    assert "depends on the ids" in page.inner_text("#totals")


def clock(seconds):
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


@pytest.mark.slow
def test_the_next_storm_comes_first_whenever_the_page_is_read(server, page, show):
    now = int(time.time())
    times = [now + 1800 + 7200 * n for n in range(22)]  # more than a report keeps
    fill = "for n = 1, ARGV[2] do redis.call('SET', ARGV[1] .. n, 1, 'EXAT', ARGV[3]) end"
    for n, at in enumerate(times):
        server.call("EVAL", fill, 0, f"{('later', 'soon')[not n]}:{n}:", 3300 + 10 * n, at)
    audit = keysweep.audit(server.url, full=True)
    page.clock.install(time=now)
    show(audit)
    first = page.locator("#first > article:visible")
    assert clock(times[0]) in first.locator("h3").inner_text()
    assert re.search(r"in (2\d|30) minutes", first.inner_text())
    assert page.inner_text("#span [aria-pressed=true]") == "1h"
    assert len(re.findall(r"\d\d:(?:00|15|30|45)\b", page.inner_text("#timeline"))) == 4

    deadline = re.search(r"before (.{19}) UTC", first.inner_text())[1]
    deadline = datetime.fromisoformat(f"{deadline}Z").timestamp()
    minutes = int(re.search(r"--ttl-over (\d+)m", first.locator("pre").inner_text())[1])
    assert 0 <= times[0] - 60 * minutes - deadline <= 2
    page.clock.fast_forward(int(deadline - now + 5) * 1000)
    assert ("too late" in first.inner_text(), first.locator("pre").is_hidden()) == (True, True)
    page.clock.fast_forward("01:00:00")
    assert clock(times[1]) in first.locator("h3").inner_text()
    assert re.search(r"That was \d+ minutes ago", page.inner_text("#findings article"))
    assert re.search(r"\d\d minutes ago", page.inner_text("header"))


def test_a_command_says_what_it_leaves_out(server, page, show, tmp_path):
    server.fill(session=50)
    assert "leave out the server" in show(keysweep.audit(server.url)).inner_text("#first")
    url, html = server.user("~* +@all"), tmp_path / "a.html"
    (secret := tmp_path / "secret").write_text("pw")
    for login, is_left_out in (
        (["-u", url], True),
        (["-u", url, "--all-dbs"], True),
        (["-u", server.url], False),
        (["-u", server.url, "--user", "narrow", "--password-file", secret], False),
    ):
        said = cli("audit", *login, "--html", html).stderr
        page.goto(html.as_uri())
        if "--all-dbs" in login:
            page.click("h2 a")
        assert ("leave out the password" in page.inner_text("#findings")) == is_left_out
        assert ("leave out the password" in said) == is_left_out


def test_growth_has_a_total_and_sums_by_prefix(server, show, tmp_path):
    server.fill(session=100, job=5)
    saved = tmp_path / "saved.json"
    saved.write_text(cli("audit", "--full", "--json", "-u", server.url).stdout)
    server.fill(session=130, **{f"cache:{kind}": 20 for kind in KINDS})
    server.redis.delete("job:1")
    page = show(keysweep.audit(server.url, full=True, since=saved))
    assert re.search(r"In all: \+[\d.]+ kB, \+189 keys", page.inner_text("#growth"))
    page.locator("#changes").get_by_role("button", name="Shapes in cache:*").click()
    rows = [row.split("\t")[:2] for row in page.locator("#changes tbody tr").all_inner_texts()]
    assert [keys.strip() for _, keys in rows] == ["+160", "+30", "-1"]
    assert page.locator("#changes code").all_inner_texts()[0] == "cache:*"


def test_the_named_file_leads_to_every_database(server, page, tmp_path):
    server.fill(small=3)
    server.client(db=3).mset({f"large:{n}": "x" for n in range(50)})
    html = tmp_path / "a:b #1?.html"
    cli("audit", "--all-dbs", "-u", server.url, "--html", html)
    page.goto(html.as_uri())
    for at, (db, shape) in enumerate(((3, "large:<int>"), (0, "small:<int>"))):
        assert shape in page.locator("section").nth(at).inner_text()
        page.get_by_role("link", name=f"db {db} of").click()
        assert shapes(page) == [shape]
        page.get_by_role("link", name="All databases").click()
    assert html.stat().st_mode & 0o777 == 0o600


def test_an_inner_box_has_its_own_figures(shown):
    inner = shown.locator("#treemap .inner", has_text="shop:user:<int>")
    inner.hover(force=True)
    assert shown.inner_text("#pointed").startswith("shop:user:<int> 300 keys")
    inner.click()
    wait_for_view(shown, "shop:user:<int>")


def test_back_returns_to_the_place_in_the_table(server, show):
    server.fill(**{f"{a}:{b}": 20 for a in KINDS for b in KINDS})
    page = show(keysweep.audit(server.url, full=True))
    page.get_by_role("button", name="Shape", exact=True).click()
    while (closed := page.locator("#tree [aria-expanded=false]")).count():
        closed.first.click()
    rows, row = shapes(page), page.locator("#tree td:first-child button:not(.expander)").last
    row.scroll_into_view_if_needed()
    place = row.bounding_box()
    row.click()
    wait_for_view(page, rows[-1])
    page.get_by_role("button", name="Memory", exact=True).click()
    page.go_back()
    wait_for_view(page, "All keys")
    assert (shapes(page), row.bounding_box(), page.inner_text(":focus")) == (rows, place, rows[-1])
