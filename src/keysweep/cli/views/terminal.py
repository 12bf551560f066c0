"""The two output streams. Markup is off on both, since keys and server replies pass through."""

import errno
import fcntl
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

_PASTED = re.compile("`|/|keysweep [a-z]+ [-'\"]|keysweep restore")


class OutputError(OSError):
    """Standard output or standard error cannot be written."""


_terminals: set[int] = set()  # the standard streams that began as one


def open_streams() -> None:
    """Standard error is only for people, so a run does without it if it is closed."""
    is_open = False
    with suppress(OSError):  # a shell script in between can leave its own file there, for reading
        is_open = fcntl.fcntl(2, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    if not (is_open and sys.stderr):
        discard(2)
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    _terminals.update(filter(os.isatty, range(3)))


def discard(descriptor: int) -> None:
    """Whatever is written to it from now on."""
    if (null := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def notice_hang_up() -> bool:
    """A terminal that has hung up counts as SIGHUP, which may come later or not at all."""
    if gone := {each for each in _terminals if not os.isatty(each)}:
        _terminals.difference_update(gone)
        for descriptor in gone:
            discard(descriptor)
        os.kill(os.getpid(), signal.SIGHUP)
    return bool(gone)


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if not (error.errno == errno.EIO and notice_hang_up()):
            raise OutputError(error.errno, error.strerror) from None


class _Console(Console):
    progress_mode = "auto"

    def print(self, *objects: Any, **options: Any) -> None:
        with writing():
            super().print(*objects, **options)

    def prose(self, text: Text) -> None:
        """On a terminal it wraps between words, unless it may hold something to paste."""
        self.print(text, soft_wrap=not self.is_terminal or bool(_PASTED.search(text.plain)))

    def on_broken_pipe(self) -> None:
        self.quiet = True  # losing the reader must change neither the run nor its exit code


# With soft_wrap only the terminal wraps a long line, so a printed command can be pasted whole.
out = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

BLOCKS = " ▁▂▃▄▅▆▇█"  # by height in eighths

_MAX_KEY_LENGTH = 100
_MAX_SERVERS = 6
_said: set[str] = set()


def cut(text: str, length: int = _MAX_KEY_LENGTH) -> str:
    return text if len(text) <= length else text[:length] + "..."


def row(console: _Console, label: str, value: str | Text) -> None:
    lines = (Text(value) if isinstance(value, str) else value).split("\n")
    for at, line in enumerate(lines):
        console.prose(Text.assemble((f"{'' if at else label:<10}", "dim"), line))


def shows_events() -> bool:
    """With --progress json, every line on standard error is an event."""
    return err.progress_mode == "json"


def event(kind: str, **fields: object) -> None:
    at = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    err.print(json.dumps({"event": kind, "at": at, **fields}))


def note(text: str) -> None:
    """Each note is said once, however many phases of a run report it."""
    if text not in _said:
        _said.add(text)
        _say("note", text, Text.assemble(("note: ", "yellow"), text))


def hint(text: str) -> None:
    _said.add(text)
    _say("hint", text, Text.assemble(("hint: ", "bold yellow"), (text, "yellow")))


def advice(text: str) -> None:
    _say("note", text, Text(text))


def error(text: str) -> None:
    _say("error", text, Text.assemble(("keysweep: ", "bold red"), printable(text)))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(text.split("\n")))


def _say(kind: str, text: str, for_people: Text) -> None:
    if shows_events():
        event(kind, text=text)
    else:
        err.prose(for_people)


def server_lines(servers: list[str]) -> str:
    if len(servers) > _MAX_SERVERS:
        servers = [*servers[: _MAX_SERVERS - 1], f"and {len(servers) - _MAX_SERVERS + 1} more"]
    return "\n".join(servers)


def in_columns(rows: list[list[str]], right: range = range(0)) -> Iterator[str]:
    """A line for each row. The columns in `right` are aligned to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        yield "  ".join(
            " " * (width - cell_len(cell)) + cell if at in right else set_cell_size(cell, width)
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()


def table(console: _Console, rows: list[list[str]], indent: int, *, right: range) -> None:
    """The first row is the heading."""
    for number, line in enumerate(in_columns(rows, right)):
        console.print(" " * indent + line, style="" if number else "dim")
