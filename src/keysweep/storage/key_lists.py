"""Reading the keys that a user lists: one a line, a column of a CSV file, or JSON."""

import inspect
import io
import os
import re
import stat
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, TypeVar, cast

from keysweep.errors import RefusedError
from keysweep.keys.selection import ListUse, Selection, Text
from keysweep.spec import options as opt
from keysweep.storage.list_json import is_json, json_keys
from keysweep.storage.list_tables import table_rows
from keysweep.text import KeyText, show, to_bytes, unquote

T = TypeVar("T")

# One iterator can be given to two selections, and most iterators allow no weak reference.
_recently_consumed: deque[object] = deque(maxlen=16)

_NOT_A_LIST = "keys_from takes a path, an open binary file, or a list of keys"
_ALREADY_READ = (
    "keys_from has been read already and cannot be read again, so keys would be missed; "
    "give a path, or keep the keys in a list"
)

MAX_LINE_CHARS = 1 << 20
_HEAD_CHARS = 1 << 16
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ufeff]")
_WITH_PLACE = re.compile(r"[^\t]*[:/][^\t]*\t\d+\t[^\t]+$")  # as a scan of several databases prints
_PART_OF_JSON = "it looks like part of a JSON array; give valid JSON, or one key on each line"
_DATABASE = re.compile(r"(?i)(?:db ?)?([0-9]{1,9})(?:[.,]0+)?")

Row = tuple[int, bytes]  # a line's number, and its key


@contextmanager
def opened_path(path: str | os.PathLike[str], use: ListUse) -> Iterator[IO[bytes]]:
    if stat.S_ISFIFO(os.stat(path).st_mode):
        _mark_consumed(object(), use)
    with open(path, "rb") as file:
        yield file


@contextmanager
def borrowed_file(file: IO[bytes], use: ListUse) -> Iterator[IO[bytes]]:
    """Read from the file's current position, and seek back to it afterwards."""
    if file.closed or not file.readable():
        raise RefusedError("the keys_from file is not open for reading; give its path")
    if not isinstance(file.read(0), bytes):
        raise RefusedError("keys_from is a file in text mode; open it with 'rb', or give its path")
    if not file.seekable():
        _mark_consumed(file, use)
        yield file
        return
    _require_unread(file, use)
    if start := file.tell():
        file.seek(start - 1)
        around = file.read(2)
        file.seek(start)
        if len(around) < 2 or not around.startswith(b"\n"):
            raise RefusedError(
                "the keys_from file has been read to its end or into the middle of a line, "
                "so keys would be missed; rewind it with seek(0)"
            )
    try:
        yield file
    finally:
        try:
            file.seek(start)
        except OSError:  # a gzip file over a pipe claims to be seekable
            _mark_consumed(file, use)


def each_item(items: Iterable[T], use: ListUse) -> Iterator[T]:
    if isinstance(items, Iterator):
        _mark_consumed(items, use)
    elif not isinstance(items, Iterable):
        raise RefusedError(_NOT_A_LIST)
    is_empty = True
    for item in items:
        is_empty, use.had_keys = False, True
        yield item
    # A database cursor need not be an iterator, and still gives its rows only once.
    if is_empty and use.had_keys and not isinstance(items, Collection):
        raise RefusedError(_ALREADY_READ)


def _require_unread(source: object, use: ListUse) -> None:
    is_over = inspect.isgenerator(source) and inspect.getgeneratorstate(source) == "GEN_CLOSED"
    if use.is_spent or is_over or any(source is other for other in tuple(_recently_consumed)):
        raise RefusedError(_ALREADY_READ)


def _mark_consumed(source: object, use: ListUse) -> None:
    _require_unread(source, use)
    use.is_spent = True
    _recently_consumed.append(source)


class KeyList:
    """Reads a selection's `keys_from` once."""

    def __init__(self, selection: Selection) -> None:
        self.is_file = False  # else it is a program's own iterable
        self.json_line: bytes | None = None  # the whole file, if that could also be one key
        self.server: str | None = None  # that the keys were listed on, if the list says
        self._selection = selection
        self._has_ids = bool(selection.id_patterns)  # which may be given as numbers
        self.text = KeyText()
        self._encode = self.text.encode
        self._databases: dict[int, int] = {}  # each with the first line that names it

    @property
    def names_database(self) -> bool:
        return bool(self._databases)

    def require_database(self, db: int) -> None:
        for named, line in self._databases.items():
            if named != db:
                advice = f"choose db {named} with {opt.DB}"
                if len(self._databases) > 1:
                    advice = f"split the list by database, and choose each with {opt.DB}"
                raise RefusedError(
                    f"line {line:,} of the list is for db {named}, but the target is db {db}; "
                    + advice
                )

    def rows(self) -> Generator[Row, None, None]:
        source, use = self._selection.keys_from, self._selection.list_use
        if isinstance(source, bytes):
            raise RefusedError(_NOT_A_LIST)
        if isinstance(source, str | os.PathLike):
            is_table = os.fsdecode(source).lower().endswith((".csv", ".tsv"))
            if is_table and self._selection.column is None:
                raise RefusedError(
                    f"say which column of the file holds the keys, with {opt.COLUMN}"
                )
            opening = opened_path(source, use)
        elif hasattr(source, "readable"):  # tempfile's wrapper is not an io.IOBase
            opening = borrowed_file(cast(IO[bytes], source), use)
        else:
            yield from self._of_items(cast(Iterable[Text], source))
            return
        self.is_file = True
        try:
            with opening as file:
                yield from self._of_file(file)
        except OSError as error:
            raise RefusedError(
                f"cannot read the {opt.KEYS_FROM} file: {error.strerror or error}"
            ) from None
        except UnicodeDecodeError:
            raise RefusedError(
                f"the {opt.KEYS_FROM} file is not UTF-8; save it as UTF-8, and write other bytes "
                'in the quoted form, such as "a\\xff"'
            ) from None

    def _of_items(self, items: Iterable[Text]) -> Iterator[Row]:
        if self._selection.column is not None:
            raise RefusedError("column picks a column of a CSV file, and keys_from is not a file")
        for line, item in enumerate(each_item(items, self._selection.list_use), 1):
            is_number = self._has_ids and isinstance(item, int) and not isinstance(item, bool)
            yield line, self._encode(str(item) if is_number else item)

    def _of_file(self, file: IO[bytes]) -> Iterator[Row]:
        text, column = io.TextIOWrapper(file, "utf-8-sig"), self._selection.column
        try:
            if column is not None:
                yield from self._of_column(_lines(text), str(column))
                return
            head = text.read(_HEAD_CHARS) + text.readline(MAX_LINE_CHARS)
            if is_json(head):
                yield from self._of_json(head, text)
                return
            for number, line in enumerate(chain(_lines(io.StringIO(head)), _lines(text)), 1):
                if not line.isspace():
                    yield number, self._key(number, line.removesuffix("\n"))
        finally:
            text.detach()  # the file is the caller's to close

    def _of_json(self, head: str, rest: IO[str]) -> Iterator[Row]:
        if len(head) < _HEAD_CHARS and "\n" not in head.strip():
            self.json_line = head.strip().encode()
        keys = json_keys(head, rest, self._note_origin, takes_numbers=self._has_ids)
        for line, text, is_from_scan in keys:
            if not is_from_scan:
                yield line, self._encode(text)
            elif text.startswith('"'):
                yield line, self._key(line, text)
            else:
                yield line, KeyText().encode(text)  # scan wrote UTF-8, whatever a client would

    def _of_column(self, lines: Iterator[str], column: str) -> Iterator[Row]:
        has_rows = has_keys = False
        for row in table_rows(lines, column):
            has_rows = True
            if not row.key.strip():
                continue
            has_keys = True
            if row.key.startswith('"'):
                raise RefusedError(
                    f"line {row.line:,} of the list: the key starts with a quote, which could be "
                    "its own or that of the quoted form; give such keys in a plain list"
                )
            for cell in row.databases:
                self._note_database(row.line, cell)
            yield row.line, self._key(row.line, row.key)
        if has_rows and not has_keys:
            raise RefusedError(
                f"that column is empty in every row; choose another with {opt.COLUMN}"
            )

    def _note_origin(self, line: int, name: str, value: str) -> None:
        if name == "db":
            self._note_database(line, value)
        else:
            self.server = show(to_bytes(value))

    def _note_database(self, line: int, cell: str) -> None:
        if not (number := _DATABASE.fullmatch(cell.strip())):
            raise RefusedError(
                f"line {line:,} of the list has no number in its database column; fill it in, "
                "or give that column another heading if it does not mean a Redis database"
            )
        if len(self._databases) < 2:  # two are enough: one of them is not the target
            self._databases.setdefault(int(number[1]), line)

    def _key(self, line: int, text: str) -> bytes:
        if _WITH_PLACE.match(text):
            raise RefusedError(
                f"line {line:,} of the list has a server and a database before its key. "
                "If the keys are meant wherever they are, keep only them: cut -f 3"
            )
        if odd := _CONTROL.search(text):
            raise RefusedError(
                f"line {line:,} of the list: it holds {show(odd[0].encode())}; use {opt.COLUMN} "
                "if the file has columns, or else write the key in the quoted form, as scan "
                "prints it"
            )
        if not text.startswith('"'):
            return self._encode(text)
        # The quoted form spells out bytes. Only what is beyond ASCII in it is still text.
        text = text.rstrip()
        try:
            return unquote(text.encode() if text.isascii() else self._encode(text))
        except RefusedError as error:
            why = _PART_OF_JSON if text.endswith((",", "]")) else error
            raise RefusedError(f"line {line:,} of the list: {why}") from None


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARS):
        if len(line) == MAX_LINE_CHARS:
            raise RefusedError(
                f"the list has a line of {MAX_LINE_CHARS:,} characters or more; "
                "put one key on each line"
            )
        yield line
