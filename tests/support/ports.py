"""Ports that no other test gets, not even while their server is down.

The system hands a free port to whoever asks next, and a run that is waiting for its own server
would then reach another test's. So each process has a block below the system's range.
"""

import socket
from contextlib import suppress
from functools import cache
from itertools import cycle

from keysweep.client import throwaway

_BUS_OFFSET = 10_000
_BLOCK = 1250


def _listen(port):
    return socket.create_server(("127.0.0.1", port))


@cache
def _block():
    """The socket that holds its first port, and the other ports."""
    for first in range(12_500, 20_000, _BLOCK):  # those below are for tests/chaos
        with suppress(OSError):
            return _listen(first), cycle(range(first + 1, first + _BLOCK))
    return None, iter(lambda: throwaway.free_port() - _BUS_OFFSET, None)


def free_port():
    """That of a cluster's bus is free too."""
    while True:
        port = next(_block()[1])
        with suppress(OSError), _listen(port), _listen(port + _BUS_OFFSET):
            return port
