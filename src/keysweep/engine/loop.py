"""One thread that serves every shard's worker, and the few things that a worker can await.

asyncio would round each rest up to a millisecond, which is longer than a batch, and would take as
much CPU for a wake-up as a whole write may.
"""

import math
import os
import select
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from keysweep.client.link import POLL_S, Command, GiveUp, Link, Reply, pack
from keysweep.client.parallel import Pool, in_background
from keysweep.engine.control import Control
from keysweep.errors import FailedError, is_interruption

T = TypeVar("T")

EARLY_S = 0.00008  # a sleep overshoots by about this much, so a shorter one is left out
_NO_SOCKET = -1
_POLL_UNIT_S = 0.001
_BLOCKED_S = 0.00002  # a poll that took longer has waited for its answer
_CHECK_EVERY_S = 0.02  # whether a long rest should end


@types.coroutine
def _ready(socket: int, event: int, until: float) -> Generator[object, Any, float]:
    """Returns the last moment at which the socket is known not to have been ready."""
    quiet_at: float = yield socket, event, until
    return quiet_at


@types.coroutine
def in_thread(work: Callable[[], T]) -> Generator[object, Any, T]:
    """For anything that can block, so that it holds up no other shard."""
    answer: Callable[[], T] = yield work
    return answer()


async def give_way() -> None:
    await _ready(_NO_SOCKET, 0, 0.0)


async def rest(control: Control, until: float) -> None:
    """Raises StoppedError or SteeredError as soon as there is a reason to."""
    control.raise_if_ordered()
    while until - (now := time.monotonic()) > EARLY_S:
        await _ready(_NO_SOCKET, 0, min(until, now + _CHECK_EVERY_S))
        control.raise_if_ordered()


async def send(link: Link, packed: bytes, give_up: GiveUp) -> None:
    link.start_asking(packed)
    while packed := link.write(packed):
        until = time.monotonic() + POLL_S
        await _ready(link.socket_number, select.POLLOUT, until)
        if time.monotonic() >= until - EARLY_S:
            link.bear_silence(give_up)


async def replies_came(link: Link, count: int, give_up: GiveUp, until: float = math.inf) -> float:
    """Wait until that many replies can be taken, or until that moment.

    Returns the last moment at which they are known not to have come, or else 0.
    """
    quiet_at = 0.0
    while not link.has_replies(count):
        silent_at = time.monotonic() + POLL_S
        if link.is_open:
            quiet_at = await _ready(link.socket_number, select.POLLIN, min(until, silent_at))
        if not link.read() and time.monotonic() >= silent_at - EARLY_S:
            link.bear_silence(give_up)
        if until != math.inf and time.monotonic() >= until - EARLY_S:
            break
    return quiet_at


async def ask(link: Link, commands: Sequence[Command], give_up: GiveUp) -> list[Reply]:
    await send(link, pack(commands), give_up)
    await replies_came(link, len(commands), give_up)
    return link.take_replies()


@dataclass(eq=False, slots=True)
class _Task:
    coroutine: Coroutine[Any, Any, None]
    future: Future[None]
    socket: int = _NO_SOCKET  # that it waits for


class Loop:
    """Its thread runs only while it has work."""

    def __init__(self, shard_count: int) -> None:
        # A lone shard has nobody to hold up, and changing threads costs as much as a write.
        self._pool = Pool() if shard_count > 1 else None
        self._lock = threading.Lock()
        self._tasks = 0
        self._is_here = False
        self._quiet_at = 0.0
        self._woken: deque[tuple[_Task, object]] = deque()  # by other threads
        self._bell: tuple[int, int] | None = None  # a pipe, while the thread runs
        self._poll = select.poll()
        self._due: dict[_Task, float] = {}
        self._by_socket: dict[int, _Task] = {}

    def add(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        """It begins with the next `run`."""
        task = _Task(coroutine, Future())
        with self._lock:
            self._tasks += 1
            self._woken.append((task, None))
        return task.future

    def run(self, here_until: float) -> None:
        """A lone shard has the caller's thread until then: a new one costs more than a short call.

        What is left goes on in the background, also if the caller has been interrupted.
        """
        try:
            if not (self._pool or self._bell):
                self._run_here(here_until)
        finally:
            self._run_in_background()

    def _run_here(self, until: float) -> None:
        self._is_here = True
        try:
            while self._tasks and time.monotonic() < until:
                if self._woken:
                    self._resume(*self._woken.popleft())
                else:
                    self._turn(until)
        finally:
            self._is_here = False

    def _run_in_background(self) -> None:
        try:
            with self._lock:
                if self._tasks and self._bell is None:
                    in_background(self._serve)
                    self._bell = os.pipe()
                if self._bell:
                    os.write(self._bell[1], b"!")
        except FailedError:  # Python 3.12 starts no thread while it exits
            if self._pool:
                raise
            self._run_here(math.inf)

    def _wake_with_result(self, task: _Task, call: Future[Any]) -> None:
        with self._lock:
            assert self._bell
            self._woken.append((task, call.result))
            os.write(self._bell[1], b"!")

    def _serve(self) -> None:
        with self._lock:
            if self._bell is None:
                return  # the pipe could not be made
            self._poll.register(self._bell[0], select.POLLIN)
        while self._tasks or not self._end():
            self._turn(math.inf)

    def _turn(self, until: float) -> None:
        now, due = time.monotonic(), self._due
        left_s = min(until, min(due.values(), default=now + 1)) - now
        events = self._poll.poll(int(left_s / _POLL_UNIT_S) if left_s > 0 else 0)
        polled_at = time.monotonic()
        quiet_at = polled_at if polled_at - now > _BLOCKED_S else self._quiet_at
        for socket, _ in events:
            if task := self._by_socket.get(socket):
                self._resume(task, quiet_at)
            elif self._bell and socket == self._bell[0]:
                os.read(socket, 4096)
                while self._woken:
                    self._resume(*self._woken.popleft())
        self._quiet_at = polled_at
        if not events and EARLY_S < left_s < _POLL_UNIT_S:
            time.sleep(left_s - EARLY_S)  # replies wait that long, which the pace makes up
        if (reached := time.monotonic() + EARLY_S) >= now + left_s:
            for task in [task for task, at in due.items() if at <= reached]:
                self._resume(task, polled_at)

    def _end(self) -> bool:
        with self._lock:
            if self._tasks or not self._bell:
                return False
            self._poll.unregister(self._bell[0])
            for end in self._bell:
                os.close(end)
            self._bell = None
            return True

    def _resume(self, task: _Task, answer: object) -> None:
        self._due.pop(task, None)
        # Another thread may have closed its socket, and the number have gone to a new one.
        if self._by_socket.get(task.socket) is task:
            del self._by_socket[task.socket]
            self._poll.unregister(task.socket)
        try:
            awaited = task.coroutine.send(answer)
            while type(awaited) is not tuple:
                if self._pool:
                    call = self._pool.start(awaited)
                    call.add_done_callback(partial(self._wake_with_result, task))
                    return
                awaited = task.coroutine.send(awaited)
        except BaseException as ending:
            with self._lock:
                self._tasks -= 1
            if isinstance(ending, StopIteration):
                task.future.set_result(None)
            else:
                task.future.set_exception(ending)
                if self._is_here and is_interruption(ending):
                    raise
            return
        task.socket, event, self._due[task] = awaited
        if task.socket != _NO_SOCKET:
            self._by_socket[task.socket] = task
            self._poll.register(task.socket, event)
