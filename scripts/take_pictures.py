"""Retakes the pictures in docs/ from real runs. It needs tmux and Chromium.

Name some of audit, delete and lab to retake only those.
"""

import io
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

import keysweep
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import fill

ROOT = Path(__file__).parents[1]
WINDOW = """<body style="margin:0"><pre style="display:inline-block;margin:0;padding:18px 22px;
color:{foreground};
background:{background};font:14px/1.4 'DejaVu Sans Mono',monospace">{code}</pre>"""


def tool(name):
    return subprocess.check_output([ROOT / "scripts" / name], text=True).strip()


def screen_of_a_delete(server, folder):
    def tmux(*words):
        return subprocess.check_output(["tmux", "-S", f"{folder}/tmux", *words], text=True)

    def wait_for(text):
        while text not in (screen := tmux("capture-pane", "-p", "-e")):
            time.sleep(0.05)
        return screen

    fill(server, "session:", 2_000_000)
    fill(server, "user:", 2_000_000)
    settings = f"PS1='$ ' PATH={Path(sys.executable).parent}:$PATH KEYSWEEP_STATE_DIR={folder}"
    tmux("new-session", "-d", "-x", "92", "-y", "20", f"{settings} sh")
    try:
        wait_for("$")
        tmux("send-keys", f"keysweep delete 'session:*' -u {server.url}", "Enter")
        wait_for("[y/N]")
        tmux("send-keys", "y", "Enter")
        wait_for("left")
        time.sleep(4)
        screen = wait_for("left")
    finally:
        tmux("kill-server")
    console = Console(record=True, file=io.StringIO(), width=92)
    console.print(Text.from_ansi(screen.rstrip()))
    return console.export_html(theme=MONOKAI, code_format=WINDOW, inline_styles=True)


def page_of_an_audit(server):
    rng = random.Random(0)
    for prefix, keys in (("shop:user:", 60), ("shop:product:", 30), ("cache:v1:page:", 25)):
        fill(server, prefix, keys * 1000)
    commands = [(b"SET", b"cache:v2:page:%d" % n, b"x" * 80, b"EX", 7000) for n in range(20_000)]
    for n in range(60_000):
        ttl = (b"EX", rng.randint(60, 86_400)) if n % 12 else ()
        commands.append((b"SET", b"session:%032x" % rng.getrandbits(128), b"x" * 100, *ttl))
    with closing(server.connect()) as link:
        link.ask(*commands)
    return keysweep.audit_page(keysweep.audit(server.url, full=True))


def photograph_the_lab(browser, program):
    command = [sys.executable, "-m", "keysweep", "lab", "--server", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lab:
        try:
            page = browser.new_page(viewport={"width": 1280, "height": 1400}, color_scheme="dark")
            page.goto(lab.stdout.readline().strip() + "#scan")
            card = page.locator("[data-lesson=listing]")
            for method in ("keys", "scan", "keysweep"):
                card.locator(f"[data-method={method}]").click(timeout=120_000)
                card.locator(f"[data-run={method}][data-phase=done]").wait_for(timeout=120_000)
            page.mouse.move(0, 0)
            box = card.bounding_box()
            page.set_viewport_size({"width": 1280, "height": int(box["y"] + box["height"]) + 16})
            page.screenshot(path=ROOT / "docs" / "lab.png")
        finally:
            lab.terminate()


def photograph_an_audit(browser, program):
    with Throwaway(program) as server:
        report = page_of_an_audit(server)
    page = browser.new_page(viewport={"width": 1100, "height": 1400})
    page.set_content(report)
    page.screenshot(path=ROOT / "docs" / "audit.png")


def photograph_a_delete(browser, program):
    with Throwaway(program) as server, tempfile.TemporaryDirectory() as folder:
        screen = screen_of_a_delete(server, folder)
    page = browser.new_page(device_scale_factor=1.25)
    page.set_content(screen)
    page.locator("pre").screenshot(path=ROOT / "docs" / "delete.png")


PICTURES = {"audit": photograph_an_audit, "delete": photograph_a_delete, "lab": photograph_the_lab}


def main():
    if unknown := set(sys.argv[1:]) - PICTURES.keys():
        sys.exit(f"there is no picture {unknown.pop()}; there are {', '.join(PICTURES)}")
    program = tool("get-server")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=tool("get-browser"))
        for name in sys.argv[1:] or PICTURES:
            PICTURES[name](browser, program)


if __name__ == "__main__":
    main()
