"""Spotting list rows that are probably not bare keys, such as pasted redis-cli output or JSON.

Such a row could also be a real key, exactly as written. Only the server can tell which it is.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from keysweep.errors import RefusedError
from keysweep.keys.quoting import to_bytes, unquote


class Form(NamedTuple):
    description: str  # follows "line 7 of the list"
    advice: str
    is_common_in_keys: bool = False


OTHER_COLUMN = Form("has its key in another column", "choose that one with --column", True)
_SEPARATED = Form(
    "holds several values, with spaces, commas, semicolons or bars between them",
    "put one key on each line, or pick a column with --column",
    True,
)
_PADDED = Form(
    "has a space, a line break or an invisible character in or around its key",
    "remove those characters",
)
_DECOMPOSED = Form(
    "writes an accent as a character of its own (Unicode NFD)", "save the list in the NFC form"
)
_ONLY_KEYS = "leave only the key on each line"

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_FORMATTING = [*range(0x200B, 0x2010), *range(0x2028, 0x202F), *range(0x2060, 0x2070)]
_INVISIBLE = "".join(map(chr, [*_CONTROLS, *_FORMATTING, *range(0xFE00, 0xFE10)]))
_INVISIBLE += "\xad\u034f\u061c\u180e\u3164\ufeff"
_ODD_SPACES = "".join(map(chr, range(0x2000, 0x200B))) + "\xa0\u1680\u202f\u205f\u3000"
_QUOTES = "\"'`\u2018\u2019\u201c\u201d\u201e\xab\xbb"
_COMMANDS = "DEL|DELETE|UNLINK|EXISTS|TYPE|GET|GETDEL|SET|P?TTL|P?EXPIRE(?:AT)?|PERSIST"
_NUMBER = r"(?:\d+(?:\)\s*|[.:]\s+))+"
_COMMAND = rf"(?i:(?:\S+>\s*|(?:\$ )?(?:redis|valkey)-cli\s.{{0,300}}?)?\b(?:{_COMMANDS})\s+)"
_BULLET = r"[-*+\u2022]\s+"

# Each is tried on the row without its padding. The first that fits names the form.
_FORMS = [
    (
        rf"\A{_NUMBER}",
        Form("is numbered, like redis-cli's output", f"use redis-cli --raw, or {_ONLY_KEYS}"),
    ),
    (rf"\A{_COMMAND}", Form("is a command, such as DEL and a key", _ONLY_KEYS)),
    (
        r"\A(?:\[[0-9.]+%\] +)?(?i:biggest +\S+ +found|hot key)\b",
        Form("is a line from redis-cli --bigkeys, --memkeys or --hotkeys", _ONLY_KEYS),
    ),
    (
        rf"\A(?:[\[({{]\s*b?[{_QUOTES}]|\".*\"\s*[,\]]\Z)",
        Form("is part of a JSON array or object", f"{_ONLY_KEYS}, as jq -r '.[]' does"),
    ),
    (
        rf"\A(?:b?[{_QUOTES}]|=\")",
        Form("has quotes around its key", "remove the quotes and whatever is outside them"),
    ),
    (rf"\A{_BULLET}", Form("starts with a bullet", _ONLY_KEYS)),
    (r"\A[^,;|]+[,;|]+\Z", Form("ends in a comma, semicolon or bar", "remove it from each line")),
    (
        r"\A\S*\\[x\\nrt]",
        Form("holds escapes such as \\x00 outside quotes", "put double quotes around such keys"),
    ),
]
_ANY_FORM = re.compile("|".join(f"({pattern})" for pattern, _ in _FORMS))
_SUSPECT_CHARACTER = re.compile(rf"[ ,;|\\{_QUOTES}{_INVISIBLE}{_ODD_SPACES}]|\A(?:\d+\)|\[.*\]\Z)")
_PLAIN_BYTES = bytes(range(0x21, 0x7F)).translate(None, b",;|\\\"'`)]")
_HIDDEN = re.compile(f"[{_INVISIBLE}]")
_ODD_SPACE = re.compile(f"[{_ODD_SPACES}]")
_BLANK = f" {_INVISIBLE}{_ODD_SPACES}"
_LEADING_TEXT = re.compile(f"{_NUMBER}|{_COMMAND}|{_BULLET}")
_SEPARATOR = re.compile(r"[\s,;|]+")
_IN_QUOTES = re.compile(r"\"((?:[^\"\\]|\\.)*+)\"?|'([^']*+)'", re.DOTALL)


def is_plain(row: bytes) -> bool:
    """A quick test that most rows pass: they can be read in one way only."""
    return not row.translate(None, _PLAIN_BYTES)


def form_of(row: bytes) -> Form | None:
    text = _text(row)
    if not unicodedata.is_normalized("NFC", text):
        return _DECOMPOSED
    if not _SUSPECT_CHARACTER.search(text):
        return None
    bare = text.strip(_BLANK)
    if (found := _ANY_FORM.match(bare)) and found.lastindex:
        return _FORMS[found.lastindex - 1][1]
    if bare != text or _HIDDEN.search(text) or _ODD_SPACE.search(text):
        return _PADDED
    return _SEPARATED if _SEPARATOR.search(text) or text.startswith("[") else None


def separators_in(row: bytes) -> int:
    return len(_SEPARATOR.findall(_text(row)))


def other_readings(row: bytes) -> set[bytes]:
    """The other keys that the row could mean. Every form is tried: a row can mix several."""
    bare = _text(row).strip(_BLANK)
    readings = set()
    visible = _ODD_SPACE.sub(" ", _HIDDEN.sub("", bare))
    for text in {bare, visible, unicodedata.normalize("NFC", visible)}:
        rest = text[lead.end() :] if (lead := _LEADING_TEXT.match(text)) else text
        parts = {rest, rest.rstrip(",;|"), *_SEPARATOR.split(rest), *re.split("[,;|]", rest)}
        parts |= {part for mark in " \t\n,;|" for part in rest.split(mark)}
        parts |= {part.strip(_BLANK) for part in parts}
        parts |= {part.strip(f"{_QUOTES}[]() ") for part in parts}
        readings |= set(map(to_bytes, parts))
        quoted = chain.from_iterable(_IN_QUOTES.findall(rest))
        for part in filter(None, (rest, *quoted)):
            readings.update(_unescaped(part))
    return readings - {row, b""}


def _unescaped(text: str) -> Iterator[bytes]:
    yield to_bytes(text)
    with suppress(RefusedError):
        yield unquote(to_bytes(text))
    with suppress(ValueError):
        yield to_bytes(json.loads(f'"{text}"'))


def _text(row: bytes) -> str:
    return row.decode("utf-8", "surrogateescape")
