"""A latency probe: another client, in a process of its own, that times each of its GETs.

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

GETS_PER_SECOND = 2000
_REPLY_TIMEOUT_S = 60
_SAMPLE = struct.Struct("dd")
_LIVE_BATCH = 100  # numbers, two to a sample


@dataclass(frozen=True)
class Latencies:
    """For each request: when it was sent, on the monotonic clock, and how long its reply took."""

    samples: list[tuple[float, float]]

    def between(self, start: float, end: float) -> "Latencies":
        return Latencies([sample for sample in self.samples if start <= sample[0] <= end])

    def percentile(self, percent: float) -> float:
        waits = sorted(wait for _, wait in self.samples) or [0.0]
        return waits[min(len(waits) - 1, int(len(waits) * percent / 100))]


@contextmanager
def probe_latency(
    port: int, key: str = "probe", on_sample: Callable[[float, float], None] | None = None
) -> Iterator[Latencies]:
    """Probes while the block runs. The latencies are complete once it has ended.

    `on_sample` gets each sample as it arrives, on another thread. Without it the probe reports
    only at the end, so that this process stays idle during a benchmark.
    """
    latencies = Latencies([])

    def collect() -> None:
        while chunk := output.read(_SAMPLE.size):
            if len(chunk) == _SAMPLE.size:  # a killed probe may stop in mid-sample
                latencies.samples.append(sample := _SAMPLE.unpack(chunk))
                if on_sample:
                    on_sample(*sample)

    with subprocess.Popen(
        # Run by its path, so that the child does not spend CPU on importing the package.
        [sys.executable, "-I", __file__, str(port), key, "live" if on_sample else "at-end"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if on_sample else None,  # the lab's may outlive its server
        start_new_session=True,
    ) as process:
        assert process.stdin
        assert process.stdout
        output = process.stdout
        output.read(1)  # it has connected
        collector = threading.Thread(target=collect, daemon=True)
        collector.start()
        try:
            yield latencies
        except BaseException:
            process.kill()
            raise
        finally:
            process.stdin.close()
            collector.join()


def _probe(port: int, key: str, *, is_live: bool) -> None:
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
        wait_s = max(0.0, due - time.monotonic()) if is_on else _REPLY_TIMEOUT_S
        ready = select.select([server, sys.stdin] if is_on else [server], [], [], wait_s)[0]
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
    _probe(int(sys.argv[1]), sys.argv[2], is_live=sys.argv[3] == "live")
