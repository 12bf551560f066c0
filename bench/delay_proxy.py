"""A proxy on loopback that holds every byte for a while, as a long network would."""

import random
import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress


@contextmanager
def delayed(
    ports: Sequence[int], round_trip_s: float, jitter_s: float = 0.0
) -> Iterator[list[int]]:
    """A port that leads to each of these. Each way takes up to `jitter_s` longer, at random.

    The proxy is a process of its own, which also ends if this one dies.
    """
    arguments = map(str, (round_trip_s / 2, jitter_s, *ports))
    command = [sys.executable, "-I", __file__, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        assert proxy.stdout
        try:
            yield list(map(int, proxy.stdout.readline().split()))
        finally:
            proxy.kill()


class _Way:
    """One direction of one connection. As with TCP, nothing overtakes what was sent before it."""

    def __init__(self, sender: socket.socket, receiver: socket.socket) -> None:
        self.sender, self.receiver = sender, receiver
        self.held: deque[tuple[float, bytes]] = deque()  # each with its time; b"" is the end

    def read(self, due_at: float) -> bool:
        """False once the sender has closed."""
        data = b""
        with suppress(OSError):
            data = self.sender.recv(1 << 18)
        self.held.append((due_at, data))
        return bool(data)

    def deliver(self, now: float) -> None:
        while self.held and self.held[0][0] <= now:
            _, data = self.held.popleft()
            try:
                if not data:
                    self.receiver.shutdown(socket.SHUT_RDWR)
                elif rest := data[self.receiver.send(data, socket.MSG_DONTWAIT) :]:
                    self.held.appendleft((now + 0.001, rest))
            except BlockingIOError:
                self.held.appendleft((now + 0.001, data))
            except OSError:
                pass  # its reader meets the same


def _connect(client: socket.socket, port: int) -> list[_Way]:
    try:
        server = socket.create_connection(("127.0.0.1", port))
    except OSError:
        client.close()
        return []
    for each in (client, server):
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return [_Way(client, server), _Way(server, client)]


def _serve(one_way_s: float, jitter_s: float, ports: list[int]) -> None:
    listeners = {socket.create_server(("127.0.0.1", 0)): port for port in ports}
    sys.stdout.write(" ".join(str(each.getsockname()[1]) for each in listeners) + "\n")
    sys.stdout.flush()
    reading: dict[object, _Way] = {}
    holding: set[_Way] = set()
    while True:
        wait_s = None
        if holding:
            wait_s = max(0.0, min([way.held[0][0] for way in holding]) - time.monotonic())
        watched = [sys.stdin, *listeners, *(way.sender for way in reading.values())]
        for ready in select.select(watched, [], [], wait_s)[0]:
            if way := reading.get(ready):
                holding.add(way)
                if not way.read(time.monotonic() + one_way_s + random.random() * jitter_s):
                    del reading[ready]
            elif isinstance(ready, socket.socket):
                ways = _connect(ready.accept()[0], listeners[ready])
                reading |= {each.sender: each for each in ways}
            else:
                return
        now = time.monotonic()
        for way in list(holding):
            way.deliver(now)
            if not way.held:
                holding.remove(way)


if __name__ == "__main__":
    _serve(float(sys.argv[1]), float(sys.argv[2]), list(map(int, sys.argv[3:])))
