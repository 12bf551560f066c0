"""Lesson 2: a SCAN cursor, stepped by hand.

The server keeps nothing about a scan. So any cursor can be tried without using it up, which is
how the picture knows what lies ahead.
"""

import itertools
import random
import time
from collections import Counter

from keysweep.client.throwaway import Ask
from keysweep.errors import RefusedError
from keysweep.lab.web.lesson import Lesson, State, one_of, scan_pages
from keysweep.lab.workload import fill
from keysweep.text import show

_PATTERN = "cart:*"
_CARTS, _USERS = 6, 50  # fewer matches than pages, so that some pages are empty
_COUNT = 3
_MAX_CREATED = 8
_MAX_SHOWN = 200
_PADDING = 4000
_SHRINK_S = 0.5
_NAME_TRIES = 900


class ScanCursor(Lesson):
    settings = ("hz 100",)  # older servers shrink their table only on this tick
    actions = {
        "step": {},
        "restart": {},
        "create": {"place": one_of("behind", "ahead")},
        "shrink": {},
    }

    def prepare(self) -> None:
        self.restart()

    def restart(self) -> None:
        ids = random.sample(range(10, 100), _CARTS + _USERS)
        names = [f"cart:{n}" for n in ids[:_CARTS]] + [f"user:{n}" for n in ids[_CARTS:]]
        self.server.call("FLUSHALL")
        self.server.call("MSET", *(word for name in names for word in (name, "x")))
        self.log.clear()
        self._begin_scan()

    def step(self) -> None:
        if self._is_over:
            raise RefusedError("the cursor is back at 0, so this scan is over; press Start again")
        before = int(self._cursor)
        with self.server.talking() as ask:
            command = f"SCAN {self._cursor.decode()} MATCH {_PATTERN} COUNT {_COUNT}"
            page = self._advance(ask, _COUNT)
        self._empty_pages += int(not page and not self._is_over)
        if any(self._returned[name] > 1 for name in page):
            note = "A duplicate: this scan has returned that key before."
        elif self._is_over:
            missed = [name.decode() for name in self._created if not self._returned[name]]
            note = "Cursor 0: the scan is over."
            note += f" It never saw {', '.join(missed)}." if missed else ""
        else:
            note = "" if page else "An empty page, but the cursor is not 0: keep going."
        if 0 < int(self._cursor) < before:
            note = f"{note} The cursor is not a count, so it can go down.".strip()
        self.add_to_log(command, self._reply(page), note)

    def create(self, place: str) -> None:
        if self._cursor == b"0":
            raise RefusedError("no scan is under way; step the cursor first")
        if len(self._created) == _MAX_CREATED:
            raise RefusedError(f"{_MAX_CREATED} new keys fill the picture; press Start again")
        with self.server.talking() as ask:
            # A name's hash decides its place, so try names until one lands there.
            for number in range(100, 100 + _NAME_TRIES):
                name = b"cart:%d" % number
                if not ask("SETNX", name, "x"):
                    continue
                if (name in _remaining_keys(ask, self._cursor)) == (place == "ahead"):
                    self._created.append(name)
                    where = "behind" if place == "behind" else "ahead of"
                    return self.add_to_log(
                        f"SET {name.decode()} x", "OK", f"It landed {where} the cursor."
                    )
                ask("DEL", name)
        raise RefusedError(f"no new key landed {place}; step the cursor and try again")

    def shrink(self) -> None:
        """Buckets merge as a table shrinks, and the cursor goes back to the start of its own."""
        if self._is_over:
            self._begin_scan()
            self.add_to_log("", "", "That scan was over, so a new one starts from cursor 0.")
        self._has_shrunk = True
        with self.server.talking() as ask:
            while not self._is_over:
                if self._shrink_after_a_match(ask):
                    return self.step()
        return self.add_to_log("", "", "Cursor 0: the scan ended before a key could come twice.")

    def state(self) -> State:
        with self.server.talking() as ask:
            if ask("DBSIZE") > _MAX_SHOWN:
                raise RefusedError("another client has added too many keys; press Start again")
            ahead = [] if self._is_over else _remaining_keys(ask, self._cursor)
            behind = [name for name in _remaining_keys(ask, b"0") if name not in ahead]
        keys = [
            {"name": show(name), "returned": self._returned[name], "new": name not in self._old}
            for name in behind + ahead
        ]
        return {
            "table": keys,
            "deleted": len(self._old.difference(behind, ahead)),
            "passed": len(behind),
            "cursor": self._cursor.decode(),
            "over": self._is_over,
            "emptyPages": self._empty_pages,
            "shrunk": self._has_shrunk,
        }

    def _begin_scan(self) -> None:
        self._cursor, self._is_over = b"0", False
        self._old = set(self.server.call("KEYS", "*"))
        self._returned: Counter[bytes] = Counter()
        self._created: list[bytes] = []
        self._empty_pages, self._has_shrunk = 0, False

    def _shrink_after_a_match(self, ask: Ask) -> bool:
        fill(self.server, "pad:", _PADDING)
        note = f"MSET is SET for many keys at once. For {_PADDING:,} more, the server adds buckets."
        self.add_to_log(f"MSET pad:0 … pad:{_PADDING - 1} …", "OK", note)
        for calls in itertools.count(1):
            page = self._advance(ask, 1)
            if page or self._is_over:
                note = "The same scan goes on, to look for the next match."
                self.add_to_log(f"SCAN … COUNT 1, {calls:,} times", self._reply(page), note)
                break
        removed = ask("DEL", *(f"pad:{n}" for n in range(_PADDING)))
        note = "With those keys gone, the server merges buckets."
        self.add_to_log(f"DEL pad:0 … pad:{_PADDING - 1}", f"(integer) {removed}", note)
        deadline = time.monotonic() + _SHRINK_S
        while not self._is_over:
            if set(page) & set(ask("SCAN", self._cursor, "MATCH", _PATTERN, "COUNT", _COUNT)[1]):
                return True
            if time.monotonic() > deadline:
                break  # the cursor stood at the very start of a merged bucket
            time.sleep(0.01)
        return False

    def _advance(self, ask: Ask, count: int) -> list[bytes]:
        self._cursor, page = ask("SCAN", self._cursor, "MATCH", _PATTERN, "COUNT", count)
        self._is_over = self._cursor == b"0"
        self._returned.update(page)
        return list(page)

    def _reply(self, page: list[bytes]) -> str:
        return f"cursor {self._cursor.decode()}, [{', '.join(map(show, page))}]"


def _remaining_keys(ask: Ask, cursor: bytes) -> list[bytes]:
    """Every key that a scan would still meet, in its order."""
    pages = scan_pages(ask, "COUNT", 1000, cursor=cursor)
    return list(dict.fromkeys(name for page in pages for name in page))
