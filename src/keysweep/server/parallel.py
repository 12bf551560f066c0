"""Work on daemon threads, so that a silent server never keeps the process from exiting."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from keysweep.errors import RefusedError
from keysweep.server.link import UnavailableError

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def in_background(work: Callable[[], Answer]) -> Future[Answer]:
    future: Future[Answer] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="keysweep", daemon=True).start()
    return future


def in_parallel(
    ask: Callable[[Item], Answer], items: Iterable[Item]
) -> list[Answer | UnavailableError | RefusedError]:
    """Ask several servers at once. One that fails gives its error in place of an answer."""
    answers: list[Answer | UnavailableError | RefusedError] = []
    for future in [in_background(partial(ask, item)) for item in items]:
        try:
            answers.append(future.result())
        except (UnavailableError, RefusedError) as error:
            answers.append(error)
    return answers
