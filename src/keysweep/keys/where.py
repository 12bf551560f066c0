"""The caller's own test of a key: `Selection(where=...)`."""

import copy
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from keysweep.errors import FailedError, RefusedError

KeyTest = Callable[[bytes], bool]

_NOT_AWAITED = "keysweep cannot await it; pass an ordinary function that returns True or False"
_POLL_S = 0.02


class Asker:
    """Whoever has keys tested. One page can take minutes, so it can give up between two keys."""

    is_in_where = False  # the caller's function may be running for it

    def raise_if_stopped(self) -> None:
        pass


_asker: ContextVar[Asker] = ContextVar("asker")


@contextmanager
def asking(asker: Asker) -> Iterator[None]:
    token = _asker.set(asker)
    try:
        yield
    finally:
        _asker.reset(token)


class Where:
    """Calls the function for one key at a time, whichever thread is asking."""

    def __init__(self, function: KeyTest) -> None:
        if not callable(function):
            raise RefusedError("`where` takes a function, such as `lambda key: key in closed`")
        if inspect.iscoroutinefunction(function):
            raise RefusedError(f"`where` is an async function, and {_NOT_AWAITED}")
        self.function = function
        self._lock = threading.RLock()
        self._raised: list[BaseException] = []  # the last one; the copies share it
        self._failure: FailedError | None = None

    def for_one_operation(self) -> "Where":
        own = copy.copy(self)
        own._failure = None
        return own

    @property
    def error(self) -> BaseException | None:
        return self._raised[0] if self._raised else None

    @property
    def name(self) -> str:
        """The same in every process. A repr would hold an address, or a partial's arguments."""
        return str(getattr(self.function, "__qualname__", type(self.function).__qualname__))

    def pick(self, keys: list[bytes]) -> list[bytes]:
        """After one failure it picks nothing more: a preview may have passed over the error."""
        asker = _asker.get(Asker())
        while not self._lock.acquire(timeout=_POLL_S):
            asker.raise_if_stopped()
        try:
            asker.is_in_where = True
            if self._failure:
                raise self._failure
            return [key for key in keys if _as_bool(self._ask(key, asker))]
        except FailedError as failure:
            self._failure = failure
            raise
        finally:
            asker.is_in_where = False
            self._lock.release()

    def _ask(self, key: bytes, asker: Asker) -> object:
        asker.raise_if_stopped()
        try:
            return self.function(bytes(key))
        except (Exception, SystemExit) as error:
            self._raised[:] = [error]
            frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
            raise FailedError(  # without the error's own text, which often holds the key
                f"`where` raised {type(error).__name__} at {frame.f_code.co_filename}:{line}, "
                "so the run has stopped; the selection's `where_error` is that exception"
            ) from error


def _as_bool(answer: object) -> bool:
    """A coroutine, or the text "no", is truthy. None may be a forgotten `return`."""
    if isinstance(answer, bool):
        return answer
    if inspect.iscoroutine(answer):
        answer.close()
        raise FailedError(f"`where` returned a coroutine, and {_NOT_AWAITED}")
    raise FailedError(
        f"`where` returned a value of type {type(answer).__name__}, so the run has stopped; "
        "it must return True or False"
    )
