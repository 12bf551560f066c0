"""Lesson 2: the same keys listed by KEYS, by a SCAN loop and by keysweep."""

from collections.abc import Generator
from contextlib import closing

from keysweep.errors import FailedError
from keysweep.lab.web.lesson import one_of, scan_pages
from keysweep.lab.web.timed import Recording, TimedLesson
from keysweep.lab.workload import fill
from keysweep.operations.scan import scan

_PATTERN = "session:*"
_CHUNK = 50_000  # of the filling, which can be stopped between two

Pages = Generator[list[bytes], None, None]


class Listing(TimedLesson):
    title = "the listing in lesson 2"
    actions = {
        "run": {
            "method": one_of("keys", "scan", "keysweep"),
            "count": one_of(100, 1000, 10_000, 100_000),
        },
        "stop": {},
    }

    def run(self, method: str, count: int) -> None:
        def experiment(recording: Recording) -> None:
            if self.server.call("DBSIZE") != self.keys:
                self._fill(recording)
            methods = {
                "keys": self._keys(),
                "scan": self._scan(count),
                "keysweep": self._keysweep(),
            }
            with recording.measuring(), closing(methods[method]) as pages:
                for page in pages:
                    recording.results["found"] += len(page)
                    recording.end_if_stopped()

        self.begin(
            f"scan:{count}" if method == "scan" else method, experiment, count=count, found=0
        )

    def _fill(self, recording: Recording) -> None:
        self.server.call("FLUSHALL", "SYNC")
        for prefix, count in (("session:", self.keys // 2), ("user:", (self.keys + 1) // 2)):
            for first in range(0, count, _CHUNK):
                recording.end_if_stopped()
                fill(self.server, prefix, min(_CHUNK, count - first), first=first)

    def _keys(self) -> Pages:
        yield self.server.call("KEYS", _PATTERN)

    def _scan(self, count: int) -> Pages:
        with self.server.talking() as ask:
            yield from scan_pages(ask, "MATCH", _PATTERN, "COUNT", count)

    def _keysweep(self) -> Pages:
        listing = scan(self.server.url, _PATTERN)
        yield from listing.pages()
        assert listing.result is not None
        if listing.result.status != "complete":
            raise FailedError(listing.result.reason)
