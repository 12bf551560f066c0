"""How an id becomes a key: `job:{}` makes `job:7` of `7`."""

import shlex
from typing import NamedTuple, Self

from keysweep.errors import RefusedError
from keysweep.spec.spelling import spelt
from keysweep.text import show

_PLACE = b"{}"
# A member that stands for no key. `keysweep.app` adds it to an index that it writes across slots.
APP_MARK = b"keysweep.app"


class KeyTemplate(NamedTuple):
    """Other braces are literal, so `{queue}:{}` and `job:{{}}` have hash tags."""

    before: bytes = b""
    after: bytes = b""

    @classmethod
    def parse(cls, option: object, text: bytes) -> Self:
        if text.count(_PLACE) != 1:
            raise RefusedError(
                f"{option} {show(text)} must have exactly one {{}}, which stands for the member; "
                "write it like 'job:{}'"
            )
        return cls(*text.split(_PLACE))

    @property
    def text(self) -> bytes:
        return _PLACE.join(self)

    @property
    def as_argument(self) -> str:
        """As it must be typed after its option, in a POSIX shell."""
        shown = show(self.text)
        if shown.startswith('"'):
            return spelt(f"{shlex.quote(shown)} --quoted-input", repr(self.text))
        return shlex.quote(shown)

    def shown(self, placeholder: str) -> str:
        return show(placeholder.encode().join(self))

    def keys_of(self, ids: list[bytes]) -> list[bytes]:
        return [id.join(self) for id in ids] if any(self) else ids

    def ids_of(self, keys: list[bytes]) -> list[bytes]:
        """Of keys that this template has made."""
        start, end = len(self.before), -len(self.after) or None
        return [key[start:end] for key in keys] if any(self) else keys


WHOLE_KEYS = KeyTemplate()
