"""The one place where keys and patterns given as text become bytes."""

import codecs
import string

from keysweep.errors import RefusedError
from keysweep.keys.quoting import to_bytes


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
