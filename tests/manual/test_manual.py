"""The manual's commands and examples work, page by page, against a real server."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from keysweep.cli.commands import SUMMARIES
from rig import cli
from scene import start_sentinels
from scripts.write_reference import PAGE, reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These run for long or install things. tests/test_installed.py and CI itself run them.
RUN_ELSEWHERE = ("make ", "pip ", "uv ", "keysweep lab", "keysweep demo")
ASKS = re.compile(
    r"keysweep (delete|expire|persist|restore|flush|members .*--delete|guard --apply)"
)


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text())


def commands(block):
    lines = re.findall(r"(?m)^\$ (.*)", block.replace("\\\n", ""))
    return [line for line in lines if not line.startswith(RUN_ELSEWHERE)]


def stock(server, folder):
    """What the examples speak of."""
    server.fill(session=300, user=100, report=20, cart=20, config=3)
    server.redis.sadd("user:42:keys", "user:1")
    server.redis.sadd("queue:seen", "job:2024-01", "job:2025-01")
    (folder / "export.csv").write_text("key,owner\nuser:2,ann\n")


def test_each_command_is_in_the_manual_and_the_reference_is_fresh():
    manual = "".join(page.read_text() for page in PAGES if page != PAGE)
    assert [name for name in SUMMARIES if f"keysweep {name}" not in manual] == []
    assert PAGE.read_text() == reference(), "run `make docs`"


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            other = page.parent / path if path else page
            assert other.exists(), (page.name, path)
            assert not anchor or anchor in anchors(other), (page.name, path, anchor)
    linked = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in linked] == []


def has_examples(page):
    return any(kind == "python" or (kind == "console" and commands(b)) for kind, b in blocks(page))


@pytest.mark.parametrize("text", [*filter(has_examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(text, server, stack, tmp_path, monkeypatch):
    stock(server, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEYSWEEP_URL", server.url)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    places = {"127.0.0.1:7000": server.address, "-p 7001": f"-p {server.port}"}
    if "--sentinel main" in text.read_text():
        server.replica(stack)
        sentinels, _ = start_sentinels(stack, server, "watch")
        places["s1:26379,s2:26379,s3:26379"] = ",".join(f"127.0.0.1:{s.port}" for s in sentinels)
        monkeypatch.setenv("KEYSWEEP_SENTINEL_AUTH", "watch")
    names = {}
    for kind, block in blocks(text):
        for written, real in places.items():
            block = block.replace(written, real)
        if kind == "toml":
            Path("policy.toml").write_text(block)
        if kind == "python":
            exec(block, names)
        for line in commands(block) if kind == "console" else ():
            if line.startswith("export "):
                monkeypatch.setenv(*line.removeprefix("export ").split("="))
                continue
            line = ASKS.sub(r"\g<0> --yes", line) if "--yes" not in line else line
            if re.search(r"[|>$]|&&", re.sub("'.*?'", "", line)):
                subprocess.run(["sh", "-c", line], check=True)
            else:
                cli(*shlex.split(line, comments=True)[1:])
