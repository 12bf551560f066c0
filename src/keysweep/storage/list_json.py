"""Reading keys from JSON: an array of strings, or what `scan --json` prints.

It is read piece by piece, since millions of keys come on one line.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from keysweep.errors import RefusedError
from keysweep.spec import options as opt

_MAX_VALUE_CHARS = 1 << 20
_SPACE = re.compile(r"\s*")
_STARTS_LIKE_JSON = re.compile(r'\s*(?:\[\s*)?[\[{]\s*"')
_DECODER = json.JSONDecoder()
_WAY_OUT = "if this is a plain list, write its first key in the quoted form"

OnOrigin = Callable[[int, str, str], None]


class JsonKey(NamedTuple):
    line: int
    text: str
    is_from_scan: bool  # so it may be in the quoted form


def is_json(head: str) -> bool:
    """By the start of a file, up to the end of a line. A plain list may start with `{tag}:1`."""
    if not head.lstrip().startswith(("[", "{")):
        return False
    try:
        value, end = _DECODER.raw_decode(head.lstrip())
    except (ValueError, RecursionError):  # it goes on after `head`, or is broken
        return bool(_STARTS_LIKE_JSON.match(head))
    if isinstance(value, dict) and "status" in value and "matched" in value:
        return True
    # Keys can look like JSON too, and then more of them follow.
    return not head.lstrip()[end:].strip() and (isinstance(value, list) or "keys" in value)


def json_keys(
    head: str, rest: IO[str], on_origin: OnOrigin, *, takes_numbers: bool
) -> Iterator[JsonKey]:
    """`on_origin` gets the line, name and value of a scan's `db` and `target`."""
    text = _JsonText(head, rest)
    if text.takes("{"):
        yield from _of_scan(text, on_origin)
    else:
        yield from _of_array(text, is_from_scan=False, takes_numbers=takes_numbers)
    if not text.is_at_end:
        raise text.broken("more follows the end of its JSON")


def _of_array(
    text: "_JsonText", *, is_from_scan: bool, takes_numbers: bool = False
) -> Iterator[JsonKey]:
    text.require("[")
    for number, _ in enumerate(text.items_until("]"), 1):
        key = text.value()
        if takes_numbers and type(key) is int:
            key = str(key)
        if is_from_scan and isinstance(key, dict):
            raise RefusedError(
                "the list is from a scan of several databases, and a list is for one; "
                f"scan each by itself, with {opt.URL} and {opt.DB}"
            )
        if not isinstance(key, str):
            how = ", such as jq 'map(.key)' makes of objects" if isinstance(key, dict) else ""
            raise RefusedError(
                f"line {text.line:,} of the list: item {number:,} of its JSON array is something "
                f"other than a string; give an array of whole keys{how}"
            )
        yield JsonKey(text.line, key, is_from_scan)


def _of_scan(text: "_JsonText", on_origin: OnOrigin) -> Iterator[JsonKey]:
    has_keys, status = False, None
    for _ in text.items_until("}"):
        name = text.value()
        text.require(":")
        if name == "keys" and text.comes_next("["):
            has_keys = True
            yield from _of_array(text, is_from_scan=True)
        elif name == "status":
            status = text.value()
        elif name in ("db", "target"):
            if (value := text.value()) not in (None, ""):
                on_origin(text.line, str(name), str(value))
        else:
            text.value()
    if status not in (None, "complete"):
        raise RefusedError(
            "the list is from a scan or listing that was not complete, so keys would be missed; "
            "make it again, or give just its keys, as jq .keys prints them"
        )
    if not (has_keys and status):
        raise RefusedError(
            "the list is a JSON object, but not one with the keys that `scan --json` prints; "
            f"give that, or an array of keys; {_WAY_OUT}"
        )


class _JsonText:
    """A window on the file, which always reaches the end of the next value."""

    def __init__(self, head: str, rest: IO[str]) -> None:
        self.line = 1
        self._text, self._at = head, 0
        self._rest: IO[str] | None = rest

    def _skip_space(self) -> None:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._move_to(space.end())
            if not self._rest or len(self._text) - self._at > _MAX_VALUE_CHARS:
                return
            more = self._rest.read(_MAX_VALUE_CHARS)
            self._text, self._at = self._text[self._at :] + more, 0
            if not more:
                self._rest = None

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    @property
    def is_at_end(self) -> bool:
        self._skip_space()
        return self._at == len(self._text)

    def comes_next(self, mark: str) -> bool:
        self._skip_space()
        return self._text.startswith(mark, self._at)

    def takes(self, mark: str) -> bool:
        if is_next := self.comes_next(mark):
            self._at += 1
        return is_next

    def require(self, mark: str) -> None:
        if not self.takes(mark):
            raise self.broken("it ends too soon" if self.is_at_end else f"a {mark} is missing")

    def items_until(self, closing: str) -> Iterator[None]:
        """Stops before each item of an array or object, for the caller to read it."""
        if self.takes(closing):
            return
        yield
        while self.takes(","):
            yield
        self.require(closing)

    def value(self) -> object:
        self._skip_space()
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except (ValueError, RecursionError):
            raise self.broken(
                f"a value is malformed, cut short or over {_MAX_VALUE_CHARS:,} characters long"
            ) from None
        self._move_to(end)
        return value

    def broken(self, why: str) -> RefusedError:
        return RefusedError(
            f"line {self.line:,} of the list is not valid JSON: {why}. Fix it; or, {_WAY_OUT}"
        )
