"""Starts the lab's servers and its web server, and cleans up afterwards."""

import asyncio
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

from keysweep.client.parallel import in_background
from keysweep.client.throwaway import Throwaway
from keysweep.errors import RefusedError
from keysweep.lab.web.basics import Basics
from keysweep.lab.web.cursor import ScanCursor
from keysweep.lab.web.eviction import Eviction
from keysweep.lab.web.expired import ExpiredKeys
from keysweep.lab.web.freeing import Freeing
from keysweep.lab.web.lesson import Lesson
from keysweep.lab.web.listing import Listing
from keysweep.lab.web.names import Names
from keysweep.lab.web.recording import OneAtATime
from keysweep.lab.web.site import Site
from keysweep.lab.web.storm import Storm
from keysweep.lab.web.ttls import Ttls

_LESSONS: dict[str, type[Lesson]] = {
    "basics": Basics,
    "names": Names,
    "listing": Listing,
    "cursor": ScanCursor,
    "freeing": Freeing,
    "ttls": Ttls,
    "expired": ExpiredKeys,
    "storm": Storm,
    "eviction": Eviction,
}


@contextmanager
def open_lab(program: str, keys: int, port: int | None) -> Iterator[tuple[str, Future[None]]]:
    """The page's address, and a future that completes only if the web server fails.

    All work is on daemon threads, so the caller's thread is always free to take a signal and
    end the servers, whatever they are doing.
    """
    with ExitStack() as stack:
        listener = _listen(port or 0)
        timed_runs = OneAtATime()
        lessons = {
            name: kind(stack.enter_context(Throwaway(program, *kind.settings)), keys, timed_runs)
            for name, kind in _LESSONS.items()
        }
        site = Site(lessons, listener, secrets.token_urlsafe(16))
        yield site.url, in_background(lambda: asyncio.run(site.serve()))


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        raise RefusedError(
            f"cannot listen on port {port}, which may be in use; choose another, or drop --port"
        ) from None
