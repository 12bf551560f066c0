"""The characters that few keys hold, and that a row in the wrong form nearly always does."""

import re
import unicodedata

from keysweep.keys.folding import fold
from keysweep.keys.shapes import shape_of
from keysweep.text import show

JAVA_HEADER = "the header of Java's serialiser"
QUOTES = "quotes"
BINARY = "bytes that are not text"
PADDING = "a space or line break at one end"
INVISIBLE = "an invisible character"
_KINDS = {
    "a glob character or a bracket": re.compile(r"[*?\[\]()]"),
    QUOTES: re.compile("[\"'`\u2018-\u201f\xab\xbb]"),
    "a comma, semicolon or bar": re.compile("[,;|]"),
    "a backslash": re.compile(r"\\"),
    "a space": re.compile(r"(?<=\S) +(?=\S)"),
    PADDING: re.compile(r"\A[ \r\n]|[ \r\n]\Z"),
}
_BLANK = re.compile("[\u034f\u2800\u3164\ufe00-\ufe0f]")  # which Python calls printable
_PLAIN = bytes(range(0x21, 0x7F)).translate(None, b"*?[]()\"'`,;|\\")
_WORD = re.compile(rb"[\w.@+/=%-]+")
_SHOWN_DIGITS = 5


def is_plain(row: bytes) -> bool:
    return not row.translate(None, _PLAIN)


def unusual_in(row: bytes) -> tuple[str, ...]:
    """The kinds of such characters that the row holds, in words."""
    if is_plain(row):
        return ()
    if b"\xac\xed\x00\x05" in row:
        return (JAVA_HEADER,)
    try:
        text = row.decode()
    except UnicodeDecodeError:
        return (BINARY,)  # any other kind in them is chance
    kinds = [name for name, kind in _KINDS.items() if kind.search(text)]
    if not text.strip("\r\n").isprintable() or _BLANK.search(text):
        kinds.append(INVISIBLE)
    if not unicodedata.is_normalized("NFC", text):
        kinds.append("an accent that is a character of its own (not Unicode NFC)")
    return tuple(kinds)


def masked_row(row: bytes) -> str:
    """With every unusual character, and no id that could be a secret: messages reach logs."""

    def masked(found: re.Match[bytes]) -> bytes:
        word = found[0]
        is_safe = fold(word) == word or (word.isdigit() and len(word) <= _SHOWN_DIGITS)
        return word if is_safe else re.sub(rb"[^-.@]", b"#", word)

    if {JAVA_HEADER, BINARY}.intersection(unusual_in(row)):
        return shape_of(row)
    return show(_WORD.sub(masked, row))
