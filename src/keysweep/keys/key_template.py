"""How an id becomes a key: `job:{}` makes `job:7` of `7`."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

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
                f"{option} {show(text)} must have exactly one {{}}, which stands for the id; "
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


class Naming(Protocol):
    """It tells which id a key was made of."""

    def ids_of(self, keys: list[bytes]) -> list[bytes]: ...

    def template_of(self, key: bytes) -> KeyTemplate: ...


class Templates:
    """One id stands for a key of each."""

    def __init__(self, templates: Iterable[KeyTemplate]) -> None:
        # The shortest first: that key is the job, and the others may never have been written.
        self.each = sorted(set(templates), key=lambda each: (len(each.text), each)) or [WHOLE_KEYS]
        self._unexpected: dict[bytes, KeyTemplate] = {}

    def keys_of(self, ids: list[bytes]) -> list[bytes]:
        """Those of one id are side by side."""
        return [id.join(template) for id in ids for template in self.each]

    def learn(self, ids: list[bytes]) -> None:
        """`job:7:logs` is taken for a key of `7`, until it is told of the id `7:logs`."""
        for template in self.each[:-1]:
            for key in template.keys_of(ids):
                if self.template_of(key) != template:
                    self._unexpected[key] = template

    def template_of(self, key: bytes) -> KeyTemplate:
        if key in self._unexpected:
            return self._unexpected[key]
        for each in self.each[:0:-1]:
            if key.startswith(each.before) and key.endswith(each.after, len(each.before)):
                return each
        return self.each[0]

    def id_of(self, key: bytes) -> bytes:
        before, after = self.template_of(key)
        return key[len(before) : len(key) - len(after)]

    def ids_of(self, keys: list[bytes]) -> list[bytes]:
        return list(map(self.id_of, keys)) if self.each[1:] else self.each[0].ids_of(keys)
