"""Another client of the server, in a process of its own, noting how long each GET takes.

It sends on a fixed schedule and does not wait for replies. A client that waited would send
nothing during a stall, and so hide it.
"""

import select
import socket
import struct
import subprocess
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

GETS_PER_SECOND = 2000
_SILENCE_S = 60
_SAMPLE = struct.Struct("dd")
_LIVE_BATCH = 100  # numbers, two to a sample


@dataclass(frozen=True)
class Waits:
    """For each request: when it was sent, on the monotonic clock, and how long its reply took."""

    samples: list[tuple[float, float]]

    def between(self, start: float, end: float) -> "Waits":
        return Waits([sample for sample in self.samples if start <= sample[0] <= end])

    def percentile(self, percent: float) -> float:
        waits = sorted(wait for _, wait in self.samples) or [0.0]
        return waits[min(len(waits) - 1, int(len(waits) * percent / 100))]


class Bystander:
    def __init__(self, port: int, key: str = "bystander") -> None:
        self._arguments = [str(port), key]
        self.waits = Waits([])  # filled when the block ends

    def __enter__(self) -> Self:
        # Run by its path, so that the child does not spend CPU on importing the package.
        command = [sys.executable, "-I", __file__, *self._arguments]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._process.stdout
        self._process.stdout.raw.read(1)  # type: ignore[attr-defined]
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._process.kill()
        output = self._process.communicate()[0]
        if not kind:
            numbers = array("d", output)
            self.waits = Waits(list(zip(numbers[::2], numbers[1::2], strict=True)))


@contextmanager
def live_bystander(port: int, on_wait: Callable[[float, float], None]) -> Iterator[None]:
    """A bystander whose samples are passed on as they come, from another thread."""

    def relay() -> None:
        unread = b""
        while chunk := output.read(1 << 16):
            unread += chunk
            whole = len(unread) - len(unread) % _SAMPLE.size
            for sent_at, wait in _SAMPLE.iter_unpack(unread[:whole]):
                on_wait(sent_at, wait)
            unread = unread[whole:]

    with subprocess.Popen(
        [sys.executable, "-I", __file__, str(port), "bystander", "live"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # it may outlive its server by a moment
        start_new_session=True,
    ) as process:
        assert process.stdin
        assert process.stdout
        output = process.stdout
        output.read(1)
        relaying = threading.Thread(target=relay, daemon=True)
        relaying.start()
        try:
            yield
        finally:
            process.stdin.close()
            relaying.join()


def _watch(port: int, key: str, *, is_live: bool) -> None:
    """Runs until standard input closes, which also happens if the parent dies."""
    server = socket.create_connection(("127.0.0.1", port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    request = f"GET {key}\r\n".encode()  # of a missing key, so that each reply is one line
    sys.stdout.buffer.write(b"!")
    sys.stdout.buffer.flush()
    sent: deque[float] = deque()
    samples = array("d")
    due, is_on = time.monotonic(), True
    while is_on or sent:
        wait_s = max(0.0, due - time.monotonic()) if is_on else _SILENCE_S
        ready = select.select([server, sys.stdin][: 1 + is_on], [], [], wait_s)[0]
        if server in ready or not is_on:
            replies = server.recv(1 << 16) if ready else b""
            now = time.monotonic()
            if not replies:
                break
            for _ in range(replies.count(b"\n")):
                sent_at = sent.popleft()
                samples.extend((sent_at, now - sent_at))
        if is_live and len(samples) >= _LIVE_BATCH:
            sys.stdout.buffer.write(samples.tobytes())
            sys.stdout.buffer.flush()
            del samples[:]
        is_on = is_on and sys.stdin not in ready
        while is_on and (now := time.monotonic()) >= due:
            sent.append(now)
            server.sendall(request)
            due += 1 / GETS_PER_SECOND
    sys.stdout.buffer.write(samples.tobytes())


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], is_live=sys.argv[3:] == ["live"])
