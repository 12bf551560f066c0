"""The page of `audit --html`, in Chromium."""

import pytest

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
def shown(server, page, tmp_path):
    server.fill(**{"shop:user": 300, "shop:order": 600, "job": 100})
    server.put(*HOSTILE)
    server.redis.set("blob:1", "x" * 20_000, ex=1800)
    cli("audit", "-u", server.url, "--html", tmp_path / "audit.html")
    page.goto((tmp_path / "audit.html").as_uri())
    return page


def shapes(page):
    return page.locator("#tree tbody td:first-child code").all_text_contents()


def test_names_stay_text(shown):
    assert shown.locator("img").count() == 0
    assert shown.locator("script").count() == 2
    assert "<img src=x onerror=alert(<int>)>:b" in shapes(shown)
    assert r'"\x1b[<id>:c"' in shapes(shown)
    assert "</script><script>alert(<int>)</script>:a" in shown.inner_text("#findings")


def test_it_zooms_sorts_and_turns_dark(shown):
    boxes = shown.locator("#treemap button")
    assert boxes.first.locator("b").inner_text() == "shop:*"
    boxes.first.press("Enter")
    assert boxes.locator("b").all_inner_texts() == ["shop:order:<int>", "shop:user:<int>"]
    larger, smaller = (box.bounding_box() for box in boxes.all())
    assert larger["width"] / smaller["width"] == pytest.approx(2, rel=0.2)
    assert shown.text_content("#histogram rect.none title") == "none: 900 keys"
    shown.locator("#breadcrumbs button").first.click()
    assert "≤1h: 1 keys" in shown.locator("#histogram title").all_text_contents()
    assert shown.inner_text("#span [aria-pressed=true]") == "1h"
    assert [t for t in shown.locator("#timeline title").all_text_contents() if ": 1 keys" in t]

    assert shapes(shown)[4:6] == ["blob:<int>", "job:<int>"]
    shown.get_by_role("button", name="Keys", exact=True).click()
    assert shapes(shown)[4] == "job:<int>"
    shown.locator("#tree").get_by_role("button", name="shop:*").click()
    assert shapes(shown)[:3] == ["*", "shop:*", "job:<int>"]

    def background():
        return shown.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    shown.emulate_media(color_scheme="dark")
    assert background() != light
    shown.click("#theme")
    assert background() == light
