"""The connections that wait between calls, in this process."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from keysweep.client.link import Link
from keysweep.client.parallel import in_background
from keysweep.errors import FailedError

_MOST = 64
_LIFE_S = 30.0  # from its opening, in use or not
_CHECK_EVERY_S = 0.5


class _Kept(NamedTuple):
    key: Hashable
    link: Link
    is_wanted: Callable[[], object]

    @property
    def is_stale(self) -> bool:
        return time.monotonic() > self.link.opened_at + _LIFE_S or not self.is_wanted()


class _KeptLinks:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A link that is collected closes its descriptor, and leaves a parent's copy working."""
        self._lock = threading.Lock()
        self._all: list[_Kept] = []
        self._is_watched = False

    def peek(self, key: Hashable) -> Link | None:
        return next((each.link for each in reversed(self._all) if each.key == key), None)

    def take(self, key: Hashable, is_fit: Callable[[Link], bool]) -> Link | None:
        with self._lock:
            for each in reversed(self._all):
                if each.key == key and not each.is_stale and is_fit(each.link):
                    self._all.remove(each)
                    return each.link
        return None

    def put(self, key: Hashable, link: Link, is_wanted: Callable[[], object]) -> None:
        with self._lock:
            self._all = [*self._all[1 - _MOST :], _Kept(key, link, is_wanted)]
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            with suppress(FailedError):  # as while the interpreter exits
                in_background(self._watch)
                return
            self.forget()

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._all = [each for each in self._all if each.key != key]

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_EVERY_S)
            with self._lock:
                self._all = [each for each in self._all if not each.is_stale]
                if not self._all:
                    self._is_watched = False
                    return


kept_links = _KeptLinks()
os.register_at_fork(after_in_child=kept_links.forget)
