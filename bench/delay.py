"""A proxy on loopback that holds every byte for a while, as a long network would."""

import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def delayed(port: int, round_trip_s: float) -> Iterator[int]:
    """The port of a proxy, in a process of its own."""
    command = [sys.executable, "-I", __file__, str(port), str(round_trip_s)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            assert proxy.stdout
            yield int(proxy.stdout.readline())
        finally:
            proxy.kill()


def _serve(port: int, one_way_s: float) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    peers: dict[socket.socket, socket.socket] = {}
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        wait_s = max(0.0, held[0][0] - time.monotonic()) if held else None
        for ready in select.select([listener, *peers], [], [], wait_s)[0]:
            if ready is listener:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ours, theirs in (pair, pair[::-1]):
                    ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    peers[ours] = theirs
                continue
            data = b""
            with suppress(OSError):
                data = ready.recv(1 << 20)
            held.append((time.monotonic() + one_way_s, peers[ready], data))
            if not data:
                del peers[ready]
        while held and held[0][0] <= time.monotonic():
            _, receiver, data = held.popleft()
            with suppress(OSError):
                if data:
                    receiver.sendall(data)
                else:
                    receiver.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]) / 2)
