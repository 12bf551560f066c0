"""The manual's examples run against a real server, and print what their pages show."""

import re

import pytest

from keysweep.cli.command import summaries
from scripts.refresh_manual import CUT, PAGES, ROOT, has_examples, run_page, shortened
from scripts.write_reference import PAGE, reference

NUMBER = r"\d[\d,.]*"
# What differs between runs, machines and servers, and what is compared in its place.
VARYING = [
    (r"\\\n", ""),  # where a command is wrapped depends on the length of its paths
    (r"(?m)^( *)(used memory|RSS) .*\n(\1 +.*\n)*", ""),  # shown only if memory fell
    (r"(?m)^Big keys .*\n", ""),  # measured only while the preview has time
    (r"(?m)^- \*\*Used memory.*\n", ""),
    (r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d)?", "DATE"),
    (r"SHA-256 `\w+`", "DIGEST"),
    (r"\d{8}-\d{6}-[0-9a-f]{4}", "RUN"),
    (r"\*\*Version:\*\* \S+", "VERSION"),
    (r"(?m)^(ids|checksum) = .*", "IDS"),
    (r"(running|paused) \d+% +\d+|with \d+ changed", "SO FAR"),
    (r"(?m)^[ ▁▂▃▄▅▆▇█]+$", ""),  # the curve of expiries
    (r"(Redis|Valkey) \d+\.\d+\.\d+", "SERVER"),
    (rf"under a second|(about )?\b({NUMBER} ?(µs|us|ms|s|m|h|d))+\b", "TIME"),
    (rf"\b{NUMBER} [kMG]?B\b", "SIZE"),
    (r"(SIZE +|They hold )\d+%", "SHARE OF MEMORY"),
    (rf"about {NUMBER}", "about N"),
    # The commands that flush a cluster slot are on some servers only.
    (r",\s+can\s+run\s+(TRIMSLOTS|SFLUSH|CLUSTER\s+FLUSHSLOT)\s+by\s+\+@all", ""),
    (r" [-+](trimslots|sflush|cluster\|flushslot)", ""),
]


def stable(output):
    for pattern, replacement in VARYING:
        output = re.sub(pattern, replacement, output)
    return " ".join(output.split())


def agrees(documented, printed):
    parts = (re.escape(part.strip()) for part in stable(documented).split(CUT))
    return re.fullmatch(".*".join(parts), stable(printed)) is not None


def was_sampled(output):
    """On a very busy machine a preview runs out of time, and estimates what it would count."""
    return re.search(r"~\d|looked at", output) is not None


def test_each_command_is_in_the_manual_and_the_reference_is_fresh():
    manual = "".join(page.read_text() for page in PAGES if page != PAGE)
    assert [name for name in summaries() if f"keysweep {name}" not in manual] == []
    assert PAGE.read_text() == reference(), "run `make docs`"


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            other = page.parent / path if path else page
            assert other.exists(), (page.name, path)
            assert not anchor or anchor in anchors(other), (page.name, path, anchor)
    linked = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in linked] == []


@pytest.mark.parametrize("text", [*filter(has_examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_print_what_the_page_shows(text, program):
    for example in run_page(text, program):
        assert was_sampled(example.printed) or agrees(example.documented, example.printed), (
            f"run `make docs`: {example.command} now prints\n{example.printed}"
        )


def test_an_example_with_another_exit_code_fails(program, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```console\n$ exit 4\n$ echo $?\n4\n$ exit 3\n```\n")
    with pytest.raises(AssertionError, match="`exit 3` exits 3, not 0"):
        run_page(page, program)
    page.write_text("```console\n$ true\n$ echo $?\n4\n```\n")
    with pytest.raises(AssertionError, match="`true` exits 0, not 4"):
        run_page(page, program)


def test_words_and_counts_are_compared_but_not_times_sizes_or_versions():
    documented = "Redis 8.8.0\nDeleted 600 keys in 1.2 s, 30 kB.\n"
    assert agrees(documented, "Valkey 9.1.0\nDeleted 600 keys in 340 ms, 1.5 MB.\n")
    assert not agrees(documented, documented.replace("600", "599"))
    assert not agrees(documented, documented.replace("Deleted", "Removed"))
    assert not agrees(documented, documented + "One more line.\n")


def test_a_long_output_is_cut_and_the_rest_still_compared():
    printed = "".join(f"key:{number}\n" for number in range(100))
    assert CUT in shortened(printed)
    assert agrees(shortened(printed), printed)
    assert not agrees(shortened(printed), printed.replace("key:99", "other"))


def test_lines_that_a_page_leaves_out_stay_out_and_the_rest_is_refreshed():
    documented = "...\nDeleted 5 keys in 30 ms.\n...\n"
    printed = "Server\nDatabase\nDeleted 7 keys in 1.2 s.\nrecord\n"
    assert not agrees(documented, printed)
    assert shortened(printed, documented) == "...\nDeleted 7 keys in 1.2 s.\n...\n"
    assert agrees(shortened(printed, documented), printed)
    reworded = printed.replace("Deleted", "Removed")
    assert shortened(reworded, documented) == reworded


def test_only_one_page_shows_a_whole_preview():
    whole = re.compile(r"(?m)^Server  .*\nDatabase  ")
    assert [page.name for page in PAGES for _ in whole.findall(page.read_text())] == ["delete.md"]
