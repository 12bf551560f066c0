"""`keysweep.scan`."""

import queue
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple, Unpack

from keysweep.actions.inspecting import inspecting
from keysweep.client.parallel import in_background
from keysweep.engine.control import Control, StopReason
from keysweep.engine.events import OnProgress, Progress, Result
from keysweep.engine.job import Job
from keysweep.engine.run import run
from keysweep.errors import FailedError, IncompleteError
from keysweep.keys import units
from keysweep.keys.selection import Selection, as_selection
from keysweep.operations.steps.inspection import inspect_each
from keysweep.operations.steps.invocation import Invocation, invoked
from keysweep.operations.steps.opening import Choices, Chosen, open_job
from keysweep.operations.steps.options import Mode, RunOptions
from keysweep.operations.steps.places import Place, Targets, given_targets, is_several
from keysweep.preview.sources import why_nothing
from keysweep.storage.files import FilePath

_QUEUED_PAGES = 16
_POLL_S = 0.02
_HINTS_S = 0.4


class Page(NamedTuple):
    target: str
    db: int
    keys: list[bytes]


def scan(
    target: Targets,
    selection: str | bytes | Selection = "*",
    *,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[RunOptions],
) -> "Scan":
    """The selected keys, each once, as bytes."""
    target = given_targets(target, targets)
    return Scan("scan", target, as_selection(selection), Mode.for_looking(options), all_dbs=all_dbs)


class Scan:
    """A listing. Nothing is sent until it is read, and each reading scans anew."""

    def __init__(
        self,
        name: str,
        target: Targets,
        selection: Selection,
        mode: Mode,
        *,
        all_dbs: bool = False,
        choose: Callable[[Place], Chosen] | None = None,
    ) -> None:
        self.result: Result | None = None  # of the last reading that ran to its end
        self._name = name
        self._target = target
        self._selection = selection
        self._mode = mode
        self._all_dbs = all_dbs
        self._choose = choose
        self._was_stopped = False

    def __iter__(self) -> Iterator[bytes]:
        """Each selected key once. It raises if the scan ends early, unless the caller ended it."""
        for page in self.pages():
            yield from page
        self.raise_if_ended_early()

    def raise_if_ended_early(self) -> None:
        """After `pages`: what iterating would raise."""
        assert self.result is not None
        if self.result.status == "failed":
            raise FailedError(self.result.reason)
        if self.result.status != "complete" and not self._was_stopped:
            raise IncompleteError(self.result.reason)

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
        with invoked(self._name, self._selection, self._mode) as invocation:
            result = yield from self._run(invocation)
            self.result = invocation.finish(result)

    def _run(self, invocation: Invocation) -> Generator[Page, None, Result]:
        """On another thread, so that the caller's can take the pages and the progress."""
        pages: queue.Queue[Page | None] = queue.Queue(_QUEUED_PAGES)
        latest: deque[Progress] = deque(maxlen=1)
        control, is_abandoned = invocation.control, False
        is_alone = not is_several(self._target, self._all_dbs)
        were_stopped: list[bool] = []  # of the databases that ended early

        def deliver(page: Page | None) -> None:
            while not is_abandoned:  # a slow reader holds up the scan, so memory stays flat
                with suppress(queue.Full):
                    return pages.put(page, timeout=_POLL_S)
            return None

        def list_one(place: Place, chosen: Chosen, on_progress: OnProgress) -> Result:
            access, pace = place.access, invocation.pace
            with open_job(access, chosen, pace, control, quota=invocation.quota) as job:
                conditions, needs = job.selection.conditions, job.source.unchecked(job.selection)
                job = replace(job, actions=lambda node: inspecting(conditions, needs))
                job = job.listing(lambda keys: deliver(Page(access.name, access.db, keys)))
                ending = run(job, control, on_progress=on_progress, quiet_s=invocation.quiet_s)
                if ending.result.status != "complete":
                    were_stopped.append(ending.stop_reason is not None)
                return _result(job, control, ending.result, explains=is_alone)

        def list_all() -> Result:
            try:
                result = inspect_each(
                    Result,
                    self._target,
                    self._all_dbs,
                    choices,
                    invocation,
                    list_one,
                    lambda progress: latest.append(invocation.watch(progress)),
                )
                # The whole can fall short although each database was scanned to its end.
                self._was_stopped = all(were_stopped or [control.stop_reason()])
                return result
            finally:
                deliver(None)

        choices = Choices(self._selection, self._choose)
        running = in_background(list_all)
        try:
            while True:
                if latest and invocation.hooks.on_progress:
                    invocation.hooks.on_progress(latest.pop())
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
                control.stop(StopReason.ABANDONED)
                wait([running])
            raise
        return running.result()


def _result(job: Job, control: Control, result: Result, *, explains: bool) -> Result:
    hints = []
    if explains and result.status == "complete" and result.matched == result.gone:
        hints = why_nothing(job, control, [], time.monotonic() + _HINTS_S)
    hints += [
        f"Left out: {units.keys(count)} ({why})."
        for why, count in result.skipped.items()
        if why != job.listed_as
    ]
    matched = result.matched - result.gone  # a listed key that does not exist is no match
    return replace(result, matched=matched, gone=0, notes=(*result.notes, *hints))
