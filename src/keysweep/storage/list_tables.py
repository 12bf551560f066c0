"""Reading one column of a CSV file. A row that does not fit its header is refused."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.text import show, to_bytes

_DELIMITERS = ",;\t|"
_HEAD_LINES = 30  # a title, notes and blank rows may stand above the header
_DATABASE_HEADING = re.compile(
    r"(redis|valkey|source|src|logical)?(db|database)(index|idx|number|num|no|nr|id|name)?"
)
_KEYSPACE_HEADING = re.compile("keyspace|namespace|schema")  # a database only if it reads `db3`
_DB = re.compile(r"(?i)db ?[0-9]{1,9}")
_KEY_HEADING = re.compile(r"(redis|valkey)?(keys?|keynames?)|names?")
_TYPES = ("string", "list", "set", "sortedset", "zset", "hash", "stream")
_RDB_REPORT_CELLS = 7  # or more; the first three are the database, the type and the key


class TableRow(NamedTuple):
    line: int
    key: str
    databases: list[str]  # its cells in the columns that name a database


def table_rows(lines: Iterator[str], column: str) -> Iterator[TableRow]:
    head = list(islice(lines, _HEAD_LINES))
    find = _by_number if re.fullmatch("[1-9][0-9]{0,3}", column) else _by_name
    skipped, delimiter, header, at = find(head, column)
    # Spaces around the header's cells show that they are layout, and not part of the keys.
    pads_left = any(cell.startswith(" ") for cell in header)
    pads_right = any(cell.endswith(" ") for cell in header)
    databases = [
        n for n, cell in enumerate(header) if n != at and _is_heading(_DATABASE_HEADING, cell)
    ]
    keyspaces = [n for n, cell in enumerate(header) if _is_heading(_KEYSPACE_HEADING, cell)]
    rows = csv.reader(
        chain(head[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=pads_left
    )
    try:
        for row in rows:
            number = skipped + rows.line_num
            if not "".join(row).strip() or (skipped and row == header):
                continue
            if len(row) != len(header):
                raise RefusedError(
                    f"line {number:,} of the list has {len(row)} columns, not {len(header)}, so "
                    "its key is not certain; fix or remove it, and put quotes around any key "
                    "that holds the delimiter"
                )
            key = row[at].rstrip(" ") if pads_right else row[at]
            named = [row[n] for n in databases]
            named += [row[n] for n in keyspaces if n != at and _DB.fullmatch(row[n].strip())]
            yield TableRow(number, key, named)
    except csv.Error as error:
        raise RefusedError(f"line {skipped + rows.line_num:,} of the list: {error}") from None


def _is_heading(heading: re.Pattern[str], cell: str) -> bool:
    return bool(heading.fullmatch(re.sub(r"[\s_.#()\"-]", "", cell).casefold()))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return []


def _by_name(head: list[str], column: str) -> tuple[int, str, list[str], int]:
    """The lines to skip, the delimiter, the header and the column's place in it."""
    wanted = column.strip().casefold()
    found = []
    for number, line in enumerate(head, 1):
        for delimiter in _DELIMITERS:
            header = _cells(line, delimiter)
            places = [at for at, c in enumerate(header) if c.strip(' "').casefold() == wanted]
            if len(places) > 1:
                raise RefusedError(f"two columns are headed {_shown(column)}; rename one")
            if places and wanted:
                found.append((number, delimiter, header, places[0]))
    if not found:
        raise RefusedError(
            f"no column is headed {_shown(column)} in the list's first {_HEAD_LINES} lines; "
            "give its heading, or its number in a file with no header"
        )
    if len({head[number - 1].strip() for number, *_ in found}) > 1:
        raise RefusedError(
            f"lines {found[0][0]} and {found[-1][0]} of the list could each be its header, since "
            f"both hold {_shown(column)}; remove one, or give the column another heading"
        )
    return max(found, key=lambda each: len(each[2]))


def _by_number(head: list[str], column: str) -> tuple[int, str, list[str], int]:
    """For a file with no header, whose rows must all be alike."""
    lines = [line for line in head if line.strip(_DELIMITERS + " \n")]
    widths = {d: {len(_cells(line, d)) for line in lines} for d in _DELIMITERS}
    splitting = [d for d in _DELIMITERS if widths[d] - {1}] or [","]
    even = [d for d in splitting if len(widths[d]) <= 1]
    if len(even) != 1:
        raise RefusedError(
            "the list's delimiter is unclear, or its rows are not alike; "
            "give it a header row, and name the column by its heading"
        )
    width = max(widths[even[0]], default=int(column))
    if int(column) > width:
        raise RefusedError(f"{opt.COLUMN} {column} is past the last of the list's {width} columns")
    at, header = int(column) - 1, [""] * width
    first = _cells(lines[0], even[0]) if lines else header
    if _is_heading(_KEY_HEADING, first[at]) or any(
        _is_heading(_DATABASE_HEADING, cell) for cell in first
    ):
        raise RefusedError(
            f"the list's first row looks like a header, which {opt.COLUMN} with a number would "
            "read as a key; name the column by its heading, adding a header row if there is none"
        )
    if width >= _RDB_REPORT_CELLS and at == 2 and first[0].isdigit() and first[1] in _TYPES:
        header[0] = "database"
    return 0, even[0], header, at


def _shown(column: str) -> str:
    return show(to_bytes(column))
