"""Calls in one process take turns on a server, so that many are no more noticeable than one.

Turns go in the order of asking. After each, all calls rest for as long as the call that took it
would have rested alone. So calls with one `max_load` keep to it together, and a call with a lower
one slows the others down. A call that has the server to itself never waits here.

Nearby, a turn lasts until its replies have come, so the server has one call's batch at a time. Far
away that would allow one batch for each round trip, so there turns are only spaced out in time.

A call takes its first three turns in a row, since changing threads costs more than its work.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakValueDictionary

from keysweep.pace.load import CATCH_UP_S, FIRST_SHARE, MAX_SLEEP_S

COMMAND_S = 25e-6  # about what the server spends on a section of INFO, or a command of that kind
_WRITE_S = 30e-6  # to read commands and write their replies, which TIME cannot see
NEAR_S = 0.0005  # a round trip
_FAR_SHARE = 1 / 3  # with more, the network delivers batches in bunches
_LONGEST_TURN_S = 0.1  # a connection that hangs must not hold up the others
_IDLE_S = 1.0  # a call that has sent nothing for so long, such as a paused one, does not count
_POLL_S = 0.05
_FIRST_TURNS = 3  # an inspection, a page and a batch
_RESERVED_S = 0.003  # for the next of those


@dataclass(eq=False)
class Call:
    """One command or library call. Its own connections never wait for each other alone."""

    share: float = FIRST_SHARE  # of a server's time, for what it sends besides batches
    turns: int = 0  # that it has had


@dataclass
class _Server:
    lock: threading.Lock = field(default_factory=threading.Lock)
    active_at: dict[Call, float] = field(default_factory=dict)
    waiting: deque[threading.Condition] = field(default_factory=deque)
    holder: "Turns | None" = None
    taken_at: float = 0.0
    unanswered: int = 0  # turns in a row that have run out
    reserved_for: Call | None = None
    reserved_until: float = 0.0
    ready_at: float = 0.0
    spent_s: float = 0.0  # of the server's time, in all turns
    round_trip_s: float = math.inf  # the shortest of any call


class _Servers:
    """Those that have a connection open."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._by_peer: WeakValueDictionary[Hashable, _Server] = WeakValueDictionary()

    def at(self, peer: Hashable) -> _Server:
        with self._lock:
            return self._by_peer.setdefault(peer, _Server())


_servers = _Servers()
# A child has none of its parent's threads, which may have held a turn or a lock.
os.register_at_fork(after_in_child=_servers.forget)


class Turns:
    """Those of one connection."""

    @classmethod
    def on(cls, peer: Hashable, call: Call) -> Self:
        """`peer` is the socket's own idea of the server, so that two names for it are one."""
        server = _servers.at(peer)
        server.active_at[call] = time.monotonic()
        return cls(server, call)

    @classmethod
    def alone(cls) -> Self:
        return cls(_Server(), Call())

    def __init__(self, server: _Server, call: Call) -> None:
        self._server = server
        self._call = call
        self._share = call.share
        self._is_shared = False  # when it last asked
        self._spent_s = 0.0

    @property
    def calls(self) -> int:
        """How many are at work on the server, this one included."""
        others = self._server.active_at.copy()
        others.pop(self._call, None)
        if not others:
            return 1
        since = time.monotonic() - _IDLE_S
        return 1 + sum(at > since for at in others.values())

    @property
    def spent_by_others_s(self) -> float:
        """The server's time in the turns of other connections, so far."""
        return self._server.spent_s - self._spent_s

    def shortest_round_trip_s(self, own_s: float) -> float:
        """Among many threads, a single round trip may be mostly a wait for the interpreter."""
        self._server.round_trip_s = min(self._server.round_trip_s, own_s)
        return self._server.round_trip_s

    @property
    def is_held(self) -> bool:
        """If so, read the replies at once: others are waiting for `end`."""
        return self._server.holder is self

    def must_wait(self) -> bool:
        """If not, the call has the server to itself, and a write may go without `take`."""
        server = self._server
        server.active_at[self._call] = time.monotonic()
        self._is_shared = bool(server.waiting) or (len(server.active_at) > 1 and self.calls > 1)
        return self._is_shared

    def take(
        self, give_up: Callable[[], object], expected_s: float, share: float | None = None
    ) -> bool:
        """Wait until a write may go that should cost the server so much. False if given up."""
        server = self._server
        self._share = share or self._call.share
        if not self.must_wait():
            return True
        with server.lock:
            if server.reserved_for is self._call:
                server.holder, server.taken_at, server.reserved_for = self, time.monotonic(), None
                return True
        place = threading.Condition(server.lock)
        try:
            with place:
                server.waiting.append(place)
            while not self._try(place, expected_s):
                if give_up():
                    return False
            return True
        finally:
            with place:
                server.waiting.remove(place)
                if server.waiting and not self.is_held:
                    server.waiting[0].notify()

    def _try(self, place: threading.Condition, expected_s: float) -> bool:
        server = self._server
        with place:
            now = server.active_at[self._call] = time.monotonic()
            # Ever shorter, or a call would sit out a frozen server once for each call before it.
            longest_s = _LONGEST_TURN_S * 0.5**server.unanswered
            due_at = server.taken_at + longest_s if server.holder else server.ready_at
            if server.reserved_for:
                due_at = max(due_at, server.reserved_until)
            if server.waiting[0] is not place:
                place.wait(_POLL_S)
                return False
            if now < due_at:
                place.wait(min(_RESERVED_S if server.holder else _POLL_S, due_at - now))
                return False
            server.reserved_for = None
            server.unanswered += server.holder is not None
            if server.round_trip_s <= NEAR_S:
                server.holder, server.taken_at = self, now
            else:
                server.holder = None
                server.ready_at = now + _rest_s(expected_s, min(self._share, _FAR_SHARE))
            return True

    def end(self, cost_s: float) -> None:
        """The replies to a write have come, or never will."""
        if not self._is_shared:
            return
        server = self._server
        with server.lock:
            server.spent_s += cost_s + _WRITE_S
            self._spent_s += cost_s + _WRITE_S
            server.unanswered = 0
            if self.is_held:
                since = max(server.ready_at, server.taken_at - CATCH_UP_S)
                server.holder, server.ready_at = None, since + _rest_s(cost_s, self._share)
                self._call.turns += 1
                if self._call.turns < _FIRST_TURNS:
                    server.reserved_for = self._call
                    server.reserved_until = time.monotonic() + _RESERVED_S
                    return
                if server.waiting:
                    server.waiting[0].notify()
        os.sched_yield()  # some call is always ready to run, and a client may need this CPU

    def leave(self) -> None:
        """It takes no lock, since the garbage collector may be closing an abandoned scan."""
        self._server.active_at.pop(self._call, None)


def _rest_s(cost_s: float, share: float) -> float:
    """From the start of one turn to the start of the next."""
    return min((cost_s + _WRITE_S) / share, cost_s + MAX_SLEEP_S)
