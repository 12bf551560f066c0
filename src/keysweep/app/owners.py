"""Which declaration a key belongs to, where the patterns of several can make it.

Declarations are found through this module, and not through a store, because a selection is made
without one. They count for as long as the program keeps them.
"""

import re
import threading
from typing import Protocol, Self
from weakref import WeakKeyDictionary, WeakSet


class Declared(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def regex(self) -> str: ...

    def outranks(self, other: Self, /) -> bool:
        """Whether both can make some key, and it would be this one's."""


Owners = dict[str, re.Pattern[str]]  # the keys of each, by its pattern


class _Declarations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: WeakSet[Declared] = WeakSet()
        # With the number of declarations at the time: one that has gone leaves no other sign.
        self._known: WeakKeyDictionary[Declared, tuple[int, Owners]] = WeakKeyDictionary()

    def add(self, pattern: Declared) -> None:
        with self._lock:
            self._all.add(pattern)
            self._known = WeakKeyDictionary()

    def above(self, pattern: Declared) -> Owners:
        """Those that own some of the keys that this pattern can make."""
        known = self._known.get(pattern)
        if known is None or known[0] != len(self._all):
            with self._lock:
                others = list(self._all)
                owners = {o.text: re.compile(o.regex, re.A) for o in others if o.outranks(pattern)}
                known = self._known[pattern] = len(others), owners
        return known[1]


DECLARATIONS = _Declarations()
