"""The layout of --help. Click's own would break lines inside a flag, at its hyphens."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence

Rows = Sequence[tuple[str, str]]  # an option or a command, and what it does

_MIN_WIDTH, _MAX_WIDTH = 50, 100
_MAX_COLUMN = 26  # where the explanations start; a longer option gets a line of its own


def help_page(
    summary: str, examples: Mapping[str, str], usage: str, sections: Mapping[str, Rows]
) -> str:
    lines = [*_wrap(summary), "", "Examples:"]
    for purpose, command in examples.items():
        lines += [*_wrap(purpose, "  # "), f"  {command}"]  # never wrapped, so it can be pasted
    lines += ["", f"Usage: {usage}"]
    for title, rows in sections.items():
        if rows:
            lines += ["", f"{title}:", *_table(rows)]
    return "\n".join(lines)


def _table(rows: Rows) -> list[str]:
    column = min(_MAX_COLUMN, max(len(term) for term, _ in rows) + 4)
    lines = []
    for term, text in rows:
        first, *rest = _wrap(text, " " * column)
        if len(term) + 4 <= column:
            lines += [f"  {term}".ljust(column) + first.lstrip(), *rest]
        else:
            lines += [f"  {term}", first, *rest]
    return lines


def _wrap(text: str, indent: str = "") -> list[str]:
    width = max(_MIN_WIDTH, min(_MAX_WIDTH, shutil.get_terminal_size().columns))
    lines = textwrap.wrap(
        text, width - 1 - len(indent), break_on_hyphens=False, break_long_words=False
    )
    return [indent + line for line in lines]
