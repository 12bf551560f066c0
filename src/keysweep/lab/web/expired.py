"""Lesson 5: keys that have expired, and still hold their memory."""

import time

from keysweep.client.link import Reply
from keysweep.client.node import Info
from keysweep.errors import RefusedError
from keysweep.lab.web.lesson import Lesson, State, whole_number
from keysweep.lab.workload import fill, set_expiry_times
from keysweep.text import show

# Active expiry stays on, but at 200 keys a second it rarely finds a report among this many.
_OTHER_KEYS = 100_000
_OTHER_TTL_S = 365 * 86_400
_REPORTS = tuple(f"report:{number}" for number in range(1, 9))
_REPORT_BYTES = 1_000_000
_REPORT_TTL_S = 3


class ExpiredKeys(Lesson):
    actions = {"write": {}, "read": {"number": whole_number(1, len(_REPORTS))}}
    log_lines = len(_REPORTS) + 1

    def prepare(self) -> None:
        self._expires_at: float | None = None

    def write(self) -> None:
        if self.server.call("DBSIZE") < _OTHER_KEYS:
            fill(self.server, "session:", _OTHER_KEYS)
            set_expiry_times(self.server, "session:", _OTHER_KEYS, _OTHER_TTL_S)
        self._in_one_transaction(
            ("DEL", *_REPORTS),
            *(("SETRANGE", name, _REPORT_BYTES - 1, "x") for name in _REPORTS),
            *(("EXPIRE", name, _REPORT_TTL_S) for name in _REPORTS),
        )
        self._expires_at = time.monotonic() + _REPORT_TTL_S
        self._any_alive = True
        self._gone: dict[str, str] = {}  # each with its status
        self.log.clear()

    def read(self, number: int) -> None:
        if self._expires_at is None:
            raise RefusedError("there is nothing to read yet; press Write the reports first")
        name = _REPORTS[number - 1]
        size, value = self._in_one_transaction(("MEMORY", "USAGE", name), ("GET", name))
        if value:
            reply, note = f"({len(value):,} bytes)", "It has not expired yet."
        elif size:
            self._gone[name] = "freed-by-get"
            reply, note = "(nil)", "It was still in memory; this read freed it."
        else:
            reply, note = "(nil)", "It had been freed already."
        self.add_to_log(f"GET {name}", reply, note)

    def state(self) -> State:
        if self._expires_at is None:
            unwritten = [{"name": name, "status": "unwritten"} for name in _REPORTS]
            return {"otherKeys": _OTHER_KEYS, "reports": unwritten, "left": None}
        # GET or EXISTS would free an expired key. KEYS hides it and MEMORY USAGE finds it, and
        # both leave it there. KEYS is expensive, so it is dropped once all have expired.
        count, memory, *replies = self._in_one_transaction(
            ("DBSIZE",),
            ("INFO", "memory"),
            *(("MEMORY", "USAGE", name) for name in _REPORTS),
            *([("KEYS", "report:*")] if self._any_alive else []),
        )
        alive = set(map(show, replies.pop() if self._any_alive else ())).intersection(_REPORTS)
        self._any_alive = bool(alive)
        left = max(0, self._expires_at - time.monotonic())
        is_by_client = left > _REPORT_TTL_S / 2 or count < _OTHER_KEYS / 2
        for name, size in zip(_REPORTS, replies, strict=True):
            if not size:
                self._gone.setdefault(name, "deleted" if is_by_client else "freed-by-cycle")
        reports = [
            {"name": name, "bytes": size or 0, "status": self._status(name, size, alive)}
            for name, size in zip(_REPORTS, replies, strict=True)
        ]
        return {
            "otherKeys": _OTHER_KEYS,
            "reports": reports,
            "left": left,
            "visible": len(alive),
            "held": sum(map(bool, replies)),
            "memory": int(Info([memory])["used_memory"]),
        }

    def _status(self, name: str, size: int | None, alive: set[str]) -> str:
        if size:
            return "alive" if name in alive else "expired"
        return self._gone[name]

    def _in_one_transaction(self, *commands: tuple[str | int, ...]) -> list[Reply]:
        """No expiry cycle can run between the commands, so their replies agree."""
        with self.server.talking() as ask:
            ask("MULTI")
            for command in commands:
                ask(*command)
            return list(ask("EXEC"))
