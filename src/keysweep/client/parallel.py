"""Work on daemon threads, so that a silent server never keeps the process from exiting."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Generic, TypeVar

from keysweep.client.link import UnavailableError
from keysweep.errors import FailedError, RefusedError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

THREADS = 16
_GRACE_S = 1.0  # how long to wait for the other servers once one has answered


def in_background(work: Callable[[], Answer]) -> Future[Answer]:
    future: Future[Answer] = Future()
    starter = threading.get_native_id()

    def run() -> None:
        # A signal that lands on this thread would not wake a main thread that is blocked.
        if threading.get_native_id() != starter:  # under gevent they are the same
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        _fulfil(future, work)

    try:
        threading.Thread(target=run, name="keysweep", daemon=True).start()
    except RuntimeError as error:
        raise FailedError(
            "the system would not start another thread; raise the limit on processes (ulimit -u, "
            "or a container's pids limit) or on memory (ulimit -v)"
        ) from error
    return future


def _fulfil(future: Future[Answer], work: Callable[[], Answer]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


class Pool:
    """At most so many threads, which end when no work waits. ThreadPoolExecutor's do not."""

    def __init__(self, threads: int = THREADS) -> None:
        self._free = threads
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], None]] = deque()

    def start(self, work: Callable[[], Answer]) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._lock:
            if self._free:
                try:
                    in_background(self._work)
                except FailedError as error:
                    future.set_exception(error)
                    return future
                self._free -= 1
            self._waiting.append(partial(_fulfil, future, work))
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._free += 1
                    return
                work = self._waiting.popleft()
            work()


def for_each(work: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Side by side. The first error is raised once all have ended."""
    if len(items) == 1:
        return [work(items[0])]
    pool = Pool()
    calls = [pool.start(partial(work, item)) for item in items]
    wait(calls)
    return [call.result() for call in calls]


class ParallelQuery(Generic[Item, Answer]):
    """Asks several servers at once, and does not let one that is silent hold up the rest."""

    def __init__(self, ask: Callable[[Item], Answer]) -> None:
        self._ask = ask
        self._overdue: dict[Item, Future[Answer]] = {}
        self._were_silent: set[Item] = set()

    def answers(self, items: list[Item]) -> list[Answer | UnavailableError | RefusedError]:
        """A fresh answer or an error for each item. A late answer is never used."""
        self._overdue = {item: call for item, call in self._overdue.items() if not call.done()}
        pool = Pool()  # a new one, since silent servers may still hold the last one's threads
        asked = [item for item in items if item not in self._overdue]
        asked.sort(key=self._were_silent.__contains__)
        calls = {item: pool.start(partial(self._ask, item)) for item in asked}
        started_at, waiting = time.monotonic(), set(calls.values())
        while waiting and all(call.exception() for call in set(calls.values()) - waiting):
            waiting = wait(waiting, return_when=FIRST_COMPLETED).not_done
        rounds = math.ceil(len(calls) / THREADS)
        wait(waiting, rounds * max(_GRACE_S, 3 * (time.monotonic() - started_at)))
        late = {item: call for item, call in calls.items() if not call.done()}
        self._overdue |= {item: call for item, call in late.items() if not call.cancel()}
        self._were_silent.update(self._overdue)
        return [self._answer(None if item in late else calls.get(item)) for item in items]

    def _answer(self, call: Future[Answer] | None) -> Answer | UnavailableError | RefusedError:
        try:
            return call.result() if call else UnavailableError("it does not answer")
        except (UnavailableError, RefusedError) as error:
            return error
