"""Keys as text: in redis-cli's quoted form wherever plain text would mislead, and back to bytes."""

import codecs
import os
import re
import string

from keysweep.errors import RefusedError

_UNESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"a": b"\a", b"b": b"\b"}
_UNESCAPED |= {b'"': b'"', b"\\": b"\\"}
_ESCAPED = [chr(byte) if 0x20 <= byte < 0x7F else f"\\x{byte:02x}" for byte in range(256)]
for _letter, _byte in _UNESCAPED.items():
    _ESCAPED[_byte[0]] = "\\" + _letter.decode()

_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|.?)", re.DOTALL)
_IN_QUOTES = re.compile(rb'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_PLAIN_ASCII = bytes(range(0x21, 0x7F)).replace(b'"', b"")


def to_bytes(text: str | bytes) -> bytes:
    """Text as the bytes that the shell passed, also where they were not valid UTF-8."""
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")


def show(key: bytes) -> str:
    """The key as it is if that is plain printable text, else quoted."""
    text = key.decode("utf-8", "surrogateescape")
    if text and text.isprintable() and text == text.strip() and text[0] != '"':
        return text
    return quote(key)


def show_path(path: str | os.PathLike[str]) -> str:
    return show(os.fsencode(path))


def quote(key: bytes) -> str:
    return '"' + "".join([_ESCAPED[byte] for byte in key]) + '"'


def show_lines(keys: list[bytes]) -> bytes:
    """One key per line, as `show` gives it, in UTF-8."""
    if all(keys) and not b"".join(keys).translate(None, _PLAIN_ASCII):
        return b"\n".join([*keys, b""])  # fast path: no key needs quoting
    return "".join([show(key) + "\n" for key in keys]).encode()


def unquote(text: bytes) -> bytes:
    """Read the quoted form. The enclosing quotes are optional, since shells strip a pair."""
    if text.startswith(b'"'):
        quoted = _IN_QUOTES.fullmatch(text)
        if not quoted:
            raise RefusedError(
                "a quoted key must end at its closing quote; give one key at a time, "
                'and write a quote inside it as \\"'
            )
        text = quoted[1]
    return _ESCAPE.sub(_unescape, text)


def unshow(shown: str) -> bytes:
    """The bytes for which `show` gives this text."""
    return unquote(to_bytes(shown)) if shown.startswith('"') else to_bytes(shown)


def _unescape(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    if len(code) == 3:
        return bytes([int(code[1:], 16)])
    if code not in _UNESCAPED:
        # redis-cli drops the backslash, which would turn a literal \* into a wildcard.
        raise RefusedError(
            f"{show(escape[0])} is not an escape of the quoted form; "
            "write a byte as \\xNN and a backslash as \\\\"
        )
    return _UNESCAPED[code]


class KeyText:
    """Encodes as UTF-8, and remembers enough to tell whether a client would do the same."""

    def __init__(self) -> None:
        self._has_text = False
        self._has_non_ascii = False

    def encode(self, text: str | bytes) -> bytes:
        if isinstance(text, bytes):
            return text
        if not isinstance(text, str):
            raise RefusedError(f"a key or pattern must be str or bytes, not {type(text).__name__}")
        self._has_text |= text != "*"  # the default, which matches every key in any encoding
        self._has_non_ascii |= not text.isascii()
        try:
            return to_bytes(text)
        except UnicodeEncodeError:
            raise RefusedError(
                "a key or pattern holds half of a surrogate pair; give it as bytes"
            ) from None

    def require_same_in(self, encoding: str, advice: str) -> None:
        """Refuse if a client with this encoding would write other bytes for any text so far."""
        name = codecs.lookup(encoding).name
        keeps_ascii = string.printable.encode(encoding, "replace") == string.printable.encode()
        if name != "utf-8" and (self._has_non_ascii or (self._has_text and not keeps_ascii)):
            raise RefusedError(
                f"the client writes keys as {name} and keysweep reads text as UTF-8, so the same "
                f"text would name different keys; {advice}"
            )
