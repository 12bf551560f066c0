"""Reading the names that a user lists: one a line, or a column of a CSV file. Names are literal."""

import csv
import io
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, cast

from keysweep.errors import RefusedError
from keysweep.keys.quoting import show, to_bytes, unquote
from keysweep.keys.selection import NameList

MAX_LINE_CHARS = 1 << 20
_DELIMITERS = ",;\t|"
_HEAD_LINES = 30  # a title, notes and blank rows may stand above the header
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ufeff]")


def read_names(source: NameList, column: str | int | None) -> Iterator[bytes]:
    if isinstance(source, bytes | io.TextIOBase):
        raise RefusedError("keys_from takes a path, an open binary file, or a list of names")
    if not isinstance(source, str | os.PathLike | io.IOBase):
        yield from map(to_bytes, source)
        return
    try:
        if isinstance(source, io.IOBase):
            yield from _read(cast(IO[bytes], source), column)
            return
        if column is None and os.fspath(source).lower().endswith((".csv", ".tsv")):
            raise RefusedError("say which column of the file holds the names, with --column")
        with open(source, "rb") as file:
            yield from _read(file, column)
    except OSError as error:
        raise RefusedError(f"cannot read the --keys-from file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RefusedError(
            "the --keys-from file is not UTF-8; save it as that, and write other bytes in the "
            'quoted form, such as "a\\xff"'
        ) from None


def _read(file: IO[bytes], column: str | int | None) -> Iterator[bytes]:
    text = io.TextIOWrapper(file, "utf-8-sig")
    try:
        lines = _lines(text)
        if column is None:
            cells = ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1))
            yield from (_name(*cell) for cell in cells if cell[1].strip())
        else:
            yield from (
                _cell_name(*cell) for cell in _column(lines, str(column)) if cell[1].strip()
            )
    finally:
        text.detach()  # the file is the caller's to close


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARS):
        if len(line) == MAX_LINE_CHARS:
            raise RefusedError(f"the list has a line of {MAX_LINE_CHARS:,} characters or more")
        yield line


def _name(line_number: int, text: str) -> bytes:
    try:
        if odd := _CONTROL.search(text):
            raise RefusedError(
                f"it holds {show(odd[0].encode())}; use --column if the file has columns, or else "
                "write the name in the quoted form, as scan prints it"
            )
        return unquote(text.rstrip().encode()) if text.startswith('"') else text.encode()
    except RefusedError as error:
        raise RefusedError(f"line {line_number:,} of the list: {error}") from None


def _cell_name(line_number: int, text: str) -> bytes:
    if text.startswith('"'):
        raise RefusedError(
            f"line {line_number:,} of the list: the name starts with a quote, which could be its "
            "own or that of the quoted form; give such names in a plain list"
        )
    return _name(line_number, text)


def _column(lines: Iterator[str], column: str) -> Iterator[tuple[int, str]]:
    head = list(islice(lines, _HEAD_LINES))
    find = _by_number if re.fullmatch("[1-9][0-9]{0,3}", column) else _by_name
    skipped, delimiter, header, at = find(head, column)
    # Spaces round the header's cells show that they are layout, and not part of the names.
    is_padded = any(cell != cell.strip() for cell in header)
    rows = csv.reader(
        chain(head[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=is_padded
    )
    try:
        for row in rows:
            number = skipped + rows.line_num
            if not "".join(row).strip() or (skipped and row == header):
                continue
            if len(row) <= at or "".join(row[len(header) :]).strip():
                raise RefusedError(
                    f"line {number:,} of the list has {len(row)} columns, not {len(header)}; "
                    "remove it, or put quotes round a name that holds the delimiter"
                )
            yield number, row[at].strip() if is_padded else row[at]
    except csv.Error as error:
        raise RefusedError(f"line {skipped + rows.line_num:,} of the list: {error}") from None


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
        raise RefusedError(f"--column {column} is past the last of the list's {width} columns")
    return 0, even[0], [""] * width, int(column) - 1


def _shown(column: str) -> str:
    return show(to_bytes(column))
