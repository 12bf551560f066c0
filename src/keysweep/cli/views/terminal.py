"""The two output streams. Markup is off on both, since keys and server replies pass through."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.text import Text

_PASTED = re.compile("`|/|keysweep [a-z]+ [-'\"]|keysweep restore")


class OutputError(OSError):
    """Standard output or standard error cannot be written."""


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(error.errno, error.strerror) from None


class _Console(Console):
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
_said: set[str] = set()


def cut(text: str, length: int = _MAX_KEY_LENGTH) -> str:
    return text if len(text) <= length else text[:length] + "..."


def row(console: _Console, label: str, value: str | Text) -> None:
    lines = (Text(value) if isinstance(value, str) else value).split("\n")
    for at, line in enumerate(lines):
        console.prose(Text.assemble((f"{'' if at else label:<10}", "dim"), line))


def note(text: str) -> None:
    """Each note is said once, however many phases of a run report it."""
    if text not in _said:
        _said.add(text)
        err.prose(Text.assemble(("note: ", "yellow"), text))


def hint(text: str) -> None:
    _said.add(text)
    err.prose(Text.assemble(("hint: ", "bold yellow"), (text, "yellow")))


def error(text: str) -> None:
    printable = "".join(char if char.isprintable() else "?" for char in " ".join(text.split("\n")))
    err.prose(Text.assemble(("keysweep: ", "bold red"), printable))
