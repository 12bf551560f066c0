"""Opening `keys_from`. Reading it a second time either gives every key again or is refused."""

import inspect
import os
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TypeVar

from keysweep.errors import RefusedError
from keysweep.keys.selection import ListUse

T = TypeVar("T")

# One iterator can be given to two selections, and most iterators allow no weak reference.
_recently_consumed: deque[object] = deque(maxlen=16)

_ALREADY_READ = (
    "keys_from has been read already and cannot be read again, so keys would be missed; "
    "give a path, or keep the keys in a list"
)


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
        raise RefusedError("keys_from takes a path, an open binary file, or a list of keys")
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
