"""Runs the manual's examples and writes their real output into its pages: `make docs`.

Each page gets a new server with the same keys. Its code blocks run in order, by their kind:

console  Each `$` line runs on a terminal, and the lines below it are its output. It must exit 0,
         unless the next command is `echo $?`, whose output is then the code that it must give.
         After a command that ends in `&`, the next waits until that run has changed a key.
sh       Each line runs and must exit 0. The page does not show its output.
python   It runs, and an `output` block after it holds what it prints. If its first line is a
         name such as `# tasks.py`, it is written to that file instead.
toml     It is written to policy.toml.

To leave lines of an output out, put a line of `...` in their place. The other lines are still
checked and refreshed. If a line beside the gap is reworded, the gap is filled in again.

tests/manual/test_manual.py runs the pages in the same way, and fails when one is out of date.
"""

import argparse
import io
import os
import pty
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, redirect_stdout, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from unittest.mock import patch

sys.path += [str(Path(__file__).parents[1] / folder) for folder in (".", "tests/support")]

from bench.servers import until
from keysweep.client.throwaway import find_server
from keysweep.storage.run_records import read_record, running_ids
from rig import Server, snapshot_loader
from scene import start_sentinels

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CUT = "..."  # stands for output that a page leaves out

# These install things or run for long. The tests of the installation and of the lab cover them.
_RUN_ELSEWHERE = ("make ", "pip ", "uv ", "keysweep lab", "keysweep demo")
_SHOWN_PORT = "7000"
_SHOWN_FOLDER = "/home/ops"
_SHOWN_SENTINELS = "s1:26379,s2:26379,s3:26379"
_MANAGE_PY = "from django.core import management\nmanagement.execute_from_command_line()\n"
_COLUMNS = 100
_MAX_LINES = 40
_LAST_LINES = 8  # of a long output, since they hold the result
_MAX_JSON_CHARACTERS = 110

_BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```")
_COMMAND = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)")
_FILE_NAME = re.compile(r"# (\w+\.py)\n")
_QUESTION = re.compile(rb"\[y/N\]:? $")
_FIGURE = re.compile(r"\d\S*( ([µm]?s|[kMG]?B)\b)?")
_PROGRESS_LINE = re.compile(r"(?m)^ *\d+%  .*\n")  # printed only when the machine is slow


@dataclass(frozen=True)
class Example:
    command: str
    documented: str
    printed: str
    start: int  # where the documented output is in the page's text


def has_examples(page):
    return any(
        kind == "python" or (kind == "console" and _COMMAND.search(body))
        for kind, body in _BLOCK.findall(page.read_text())
    )


def run_page(page, program):
    """The page's examples that show output. One that exits with the wrong code raises."""
    text = page.read_text()
    with ExitStack() as stack:
        server = stack.enter_context(Server(program))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        stack.enter_context(chdir(folder))
        stack.enter_context(patch.dict(os.environ, _environment(folder), clear=True))
        _stock(server, folder)
        places = _prepare(text, server, stack)
        return list(_run_blocks(text, _Session(server.port, folder, places)))


def _environment(folder):
    """Without the developer's own server, password, policy and colours."""
    own = ("KEYSWEEP_", "REDISCLI_", "FORCE_COLOR")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "KEYSWEEP_STATE_DIR": str(folder / "state"),
        "LOGNAME": "ops",
        "TERM": "dumb",
        "COLUMNS": str(_COLUMNS),
        "LINES": "40",
    }


def _stock(server, folder):
    """The keys that the examples speak of.

    The ids of a shape have one length, so that all mask to the same text. The shapes differ enough
    in size for an audit to rank them in the same order on every server.
    """
    chance, value = random.Random(0), "x" * 120
    with server.redis.pipeline(transaction=False) as batch:
        for _ in range(600):
            batch.set(f"session:{chance.randbytes(8).hex()}", value)
        for number in range(1000, 1200):
            batch.set(f"user:{number}", value)
        for number in range(100, 200):
            batch.set(f"cache:page:{number}", value, ex=None if number < 110 else 7200)
        for number in range(10, 50):
            batch.set(f"report:{number}", value, ex=None if number < 40 else 86400)
        for number in range(10, 22):
            batch.hset(f"cart:{number}", "note", value[:60])
        for name, size in {"flags": 300, "limits": 150, "theme": 20}.items():
            batch.set(f"config:{name}", "x" * size, ex=86400)
        batch.sadd("user:42:keys", "cart:10", "report:10")
        batch.sadd("queue:seen", "job:2024-01", "job:2024-02", "job:2025-01")
        batch.execute()
    with server.client(db=3) as other:
        other.mset({f"thumbnail:{number}": value for number in range(100, 150)})
    (folder / "export.csv").write_text("key,owner\nuser:1002,billing\nuser:1003,billing\n")


def _prepare(text, server, stack):
    """Sets up what only some pages need, and returns the real address for each written one."""
    places = {
        f"127.0.0.1:{_SHOWN_PORT}": server.address,
        f"-p {_SHOWN_PORT}": f"-p {server.port}",
        "-p 7001": f"-p {server.port}",
    }
    if "targets.txt" in text:
        other = stack.enter_context(Server(server.program))
        other.put(*(f"thumbnail:{number}" for number in range(100, 130)))
        places["127.0.0.1:7002"] = other.address
        Path("targets.txt").write_text(f"{server.url}\n{other.url}\n")
    if "--user sweeper" in text:
        server.call(*shlex.split(re.search(r"(?m)^ACL SETUSER sweeper .*", text)[0]))
    if "jobs:done" in text:
        server.redis.zadd("jobs:done", {number: number for number in range(100, 140)})
        server.put(*(f"job:{number}" for number in range(110, 150)))
    if text.startswith("# Trim"):
        for number in range(300):
            server.redis.xadd("events:orders", {"n": number}, id=f"{1_700_000_000_000 + number}-0")
        server.redis.xgroup_create("events:orders", "billing", "1700000000249-0")
        server.redis.rpush("log:web", *range(300))
    if text.startswith("# Snapshots"):
        server.call("SAVE")
        shutil.copy(server.folder / "dump.rdb", ".")
        Path("bin").mkdir()
        Path("bin/redis-server").symlink_to(snapshot_loader(server.program))
        os.environ["PATH"] = f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"
    if "manage.py" in text:
        Path("manage.py").write_text(_MANAGE_PY)
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        server.client(db=1).mset({"shop:1:product:7:page": 1, "product:7:stock": 1})
    if "--idle-over 1s" in text:
        until(lambda: server.redis.object("idletime", "queue:seen") > 2)  # the last to be written
    if "--sentinel main" in text:
        server.replica(stack)
        sentinels, _ = start_sentinels(stack, server, "watch")
        places[_SHOWN_SENTINELS] = ",".join(f"127.0.0.1:{each.port}" for each in sentinels)
        os.environ["KEYSWEEP_SENTINEL_AUTH"] = "watch"
    return places


def _run_blocks(text, session):
    printed = ""
    for block in _BLOCK.finditer(text):
        kind, body = block.groups()
        if kind == "toml":
            Path("policy.toml").write_text(body)
        elif kind == "python" and (name := _FILE_NAME.match(body)):
            session.save(name[1], body)
        elif kind == "python":
            printed = session.python(body)
        elif kind == "output":
            yield Example("the Python block", body, printed, block.start(2))
        elif kind == "sh":
            for line in body.replace("\\\n", "").splitlines():
                session.shell(line, 0)
        elif kind == "console":
            steps = list(_COMMAND.finditer(body))
            for step, following in zip(steps, [*steps[1:], None], strict=True):
                command, documented = step.groups()
                if command != "echo $?":
                    code = int(following[2]) if following and following[1] == "echo $?" else 0
                    start = block.start(2) + step.start(2)
                    yield Example(command, documented, session.shell(command, code), start)


class _Session:
    """Runs examples against the real server, and gives their output as the manual shows it."""

    def __init__(self, port, folder, places):
        self._port, self._folder, self._places = port, folder, places
        self._python_names = {}

    def python(self, code):
        with redirect_stdout(io.StringIO()) as printed:
            exec(self._real(code), self._python_names)
        return self._shown(printed.getvalue())

    def save(self, name, code):
        Path(name).write_text(self._real(code))

    def shell(self, command, expected_code):
        if command.startswith(_RUN_ELSEWHERE):
            return ""
        if command.startswith("export "):
            name, value = self._real(command).removeprefix("export ").split("=")
            os.environ[name] = value
            return ""
        if command.endswith("&"):
            self._background = subprocess.Popen(["bash", "-c", self._real(command[:-1])])
            until(lambda: any(read_record(id)["changed"] for id in running_ids()), 60)
            return ""
        if command == "wait":
            assert self._background.wait() == expected_code
            return ""
        code, screen = _on_a_terminal(self._real(command))
        assert code == expected_code, f"`{command}` exits {code}, not {expected_code}:\n{screen}"
        return self._shown(screen)

    def _real(self, text):
        for written, real in self._places.items():
            text = text.replace(written, real)
        return text

    def _shown(self, text):
        if second := self._places.get("127.0.0.1:7002"):
            text = text.replace(second, "127.0.0.1:7002")
        text = re.sub(rf"\b{self._port}\b", _SHOWN_PORT, text)
        text = text.replace(f"on `{socket.gethostname()}`", "on `bastion`")
        text = _PROGRESS_LINE.sub("", text.replace(str(self._folder), _SHOWN_FOLDER))
        return "".join(f"{line.rstrip()}\n" for line in text.strip("\n").splitlines())


def _on_a_terminal(command):
    """The exit code and the screen of a command whose question is answered with y."""
    ours, theirs = pty.openpty()
    shell = ["bash", "-o", "pipefail", "-c", command]
    with (
        subprocess.Popen(shell, stdin=theirs, stdout=theirs, stderr=theirs) as process,
        open(ours, "r+b", buffering=0) as terminal,
    ):
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := terminal.read(4096):
                screen += chunk
                if _QUESTION.search(screen):
                    terminal.write(b"y\n")
        return process.wait(), screen.decode().replace("\r\n", "\n")


def shortened(output, documented=""):
    """The output as a page shows it, with the gaps that the page already has."""
    lines = [_shortened_json(line) for line in output.splitlines()]
    lines = _with_gaps(lines, documented.splitlines())
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - _LAST_LINES - 1 : -_LAST_LINES] = [CUT]
    return "".join(f"{line}\n" for line in lines)


def _with_gaps(lines, documented):
    old, new = ([_FIGURE.sub("N", line) for line in each] for each in (documented, lines))
    kept = []
    for _, start, end, first, last in SequenceMatcher(None, old, new).get_opcodes():
        kept += [CUT] if documented[start:end] == [CUT] else lines[first:last]
    return kept


def _shortened_json(line):
    if not line.startswith("{") or len(line) <= _MAX_JSON_CHARACTERS:
        return line
    return f"{line[:_MAX_JSON_CHARACTERS].rpartition(', ')[0]}, {CUT}"


def refresh(page, program):
    text = page.read_text()
    for example in reversed(run_page(page, program)):
        end = example.start + len(example.documented)
        text = text[: example.start] + shortened(example.printed, example.documented) + text[end:]
    page.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument(
        "--server", default=os.environ.get("KEYSWEEP_TEST_SERVER"), help="the program to start"
    )
    options = parser.parse_args()
    program = find_server(options.server)
    for page in filter(has_examples, options.pages or PAGES):
        refresh(page, program)


if __name__ == "__main__":
    main()
