"""List or count the keys that match a pattern."""

import queue
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Unpack

from keysweep import units
from keysweep.actions.inspecting import inspecting
from keysweep.client.parallel import in_background
from keysweep.engine.control import StopReason
from keysweep.engine.events import LISTED, Progress, Result, matches_in
from keysweep.engine.run import run
from keysweep.keys.selection import Selection
from keysweep.preview.sampling import why_nothing
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath, Option
from keysweep.sweep.driver import drive
from keysweep.sweep.journal import Journal
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import RunOptions, Spec, Targets
from keysweep.sweep.verdict import Cause

_QUEUED_PAGES = 16
_POLL_S = 0.02
_HINTS_S = 0.4


class Page(NamedTuple):
    target: str
    db: int
    keys: list[bytes]


@dataclass(frozen=True, kw_only=True, repr=False)
class Expectation(Result):
    """The result of a listing with `expect_none`."""

    passed: bool  # it was complete, and nothing matched

    def __bool__(self) -> bool:
        return self.passed


def scan(
    target: Targets,
    selection: str | bytes | Selection = "*",
    *,
    counts: FilePath | None = None,
    expect_none: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[RunOptions],
) -> "Scan":
    """The selected keys, each once, as bytes.

    With `expect_none`, the result is true, and has `passed`, only if a complete scan found none.
    """
    return Scan(Spec.of(ListKeys, locals()))


class ListKeys(Operation):
    name = "scan"
    options: ClassVar[Sequence[Option[Any]]] = (opt.COUNTS, opt.EXPECT_NONE, opt.ALL_DBS)
    examples = {
        "List the keys that match, each once": ("keysweep scan 'session:*' -u redis://localhost"),
        "Count the keys that have no TTL": ("keysweep scan --no-ttl --count -u redis://localhost"),
        "Find big hashes": ("keysweep scan --type hash --larger-than 10MB -u redis://localhost"),
    }
    common = "--url --db --count --json"

    counts_ids = True

    deliver: Callable[[Page], None]  # called on the shards' threads

    def run(self) -> None:
        conditions, needs = self.selection.conditions, self.source.unchecked(self.selection)
        job = replace(self.job, actions=lambda node: inspecting(conditions, needs))
        job = job.listing(self._deliver)
        ending = run(job, self.control, on_progress=self.on_progress, quiet_s=self.journal.quiet_s)
        counts = ending.counts
        self.ended(ending)
        self.counts = replace(counts, gone=0)  # a listed key that does not exist is no match
        wants_hints = self.journal.is_watched and not self.is_several  # they take more scans
        is_empty = ending.is_complete and counts.matched == counts.gone
        if is_empty and wants_hints and not self.spec[opt.EXPECT_NONE]:
            for hint in why_nothing(job, self.control, [], time.monotonic() + _HINTS_S):
                self.note(hint)
        for why, count in counts.skipped.items():
            if why != LISTED:
                self.note(f"Left out: {units.keys(count)} ({why}).")

    def report(self, result: Result, journal: Journal) -> Result:
        if not self.spec[opt.EXPECT_NONE]:
            return result
        return Expectation(**vars(result), passed=bool(result) and not matches_in(result))

    def _deliver(self, keys: list[bytes]) -> None:
        if self.selection.ids:
            self.selection.ids.count(keys)
        self.deliver(Page(self.database.access.name, self.database.access.db, keys))


class Scan:
    """A listing. Nothing is sent until it is read, and each reading scans anew."""

    def __init__(self, spec: Spec) -> None:
        self.result: Result | None = None  # of the last reading that ran to its end
        self._spec = spec
        self._was_stopped = False

    def __iter__(self) -> Iterator[bytes]:
        """Each selected key once. It raises if the scan ends early, unless the caller ended it."""
        for page in self.pages():
            yield from page
        self.raise_if_ended_early()

    def raise_if_ended_early(self) -> None:
        """After `pages`: what iterating would raise."""
        assert self.result is not None
        if not self._was_stopped:
            self.result.raise_for_status()

    def count(self) -> Result:
        """Scan without keeping the keys; their number is the result's `matched`."""
        for _ in self.pages():
            pass
        assert self.result is not None
        return self.result

    def pages(self) -> Generator[list[bytes], None, None]:
        """The keys in lists, as they arrive. Afterwards `result` says whether that was all."""
        with closing(self.pages_by_database()) as pages:
            yield from (page.keys for page in pages)

    def pages_by_database(self) -> Generator[Page, None, None]:
        """The same, each with the `target` and `db` that it is from."""
        self.result = None
        with Journal(self._spec) as journal:
            result = yield from self._run(journal)
            self.result = journal.finish(result)
        self._was_stopped = journal.cause is Cause.STOPPED

    def _run(self, journal: Journal) -> Generator[Page, None, Result]:
        """On another thread, so that the caller's can take the pages and the progress."""
        pages: queue.Queue[Page | None] = queue.Queue(_QUEUED_PAGES)
        latest: deque[Progress] = deque(maxlen=1)
        on_progress, is_abandoned = self._spec.hooks.on_progress, False

        def deliver(page: Page | None) -> None:
            while not is_abandoned:  # a slow reader holds up the scan, so memory stays flat
                with suppress(queue.Full):
                    return pages.put(page, timeout=_POLL_S)
            return None

        def list_all() -> Result:
            try:
                return drive(listing, journal)
            finally:
                deliver(None)

        listing = self._spec.operation(self._spec)
        assert isinstance(listing, ListKeys)
        listing.deliver, journal.show_progress = deliver, latest.append
        running = in_background(list_all)
        try:
            while True:
                if latest and on_progress:
                    on_progress(latest.pop())
                try:
                    page = pages.get(timeout=_POLL_S)
                except queue.Empty:
                    continue
                if page is None:
                    break
                yield page
        except BaseException:
            is_abandoned = True
            if not sys.is_finalizing():  # by then threads are frozen
                journal.control.stop(StopReason.ABANDONED)
                wait([running])
            raise
        return running.result()
