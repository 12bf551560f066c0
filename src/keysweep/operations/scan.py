"""`keysweep.scan`."""

import queue
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace

from keysweep.actions import Action
from keysweep.client.access import AnyTarget, access_to
from keysweep.client.node import Node
from keysweep.client.parallel import in_background
from keysweep.engine.events import Hooks, Progress, Result
from keysweep.engine.idle import idle_checks
from keysweep.engine.listing import inspecting, listing_job
from keysweep.engine.opening import opened, stopped_early
from keysweep.engine.reporting import Reporter
from keysweep.engine.run import Run
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.stop import StoppedError
from keysweep.errors import FailedError, IncompleteError
from keysweep.keys.selection import Selection, as_selection
from keysweep.pace.quota import Quota
from keysweep.pace.settings import Pace
from keysweep.sources.lists import scope_of

_QUEUED_PAGES = 16
_POLL_S = 0.02
_HINTS_S = 0.4


class Scan:
    """A listing. Nothing is sent until it is read, and each reading walks anew."""

    def __init__(
        self, target: AnyTarget, scope: Callable[[], Scope], pace: Pace | None, hooks: Hooks | None
    ) -> None:
        self.result: Result | None = None  # of the last reading that ran to its end
        self._target = target
        self._scope = scope
        self._pace = pace or Pace()
        self._hooks = hooks or Hooks()
        self._was_stopped = False

    def __iter__(self) -> Iterator[bytes]:
        """Each selected name once. A walk that ends short of its own accord raises."""
        for page in self.pages():
            yield from page
        assert self.result
        if self.result.status == "failed":
            raise FailedError(self.result.reason)
        if self.result.status != "complete" and not self._was_stopped:
            raise IncompleteError(self.result.reason)

    def count(self) -> Result:
        """Walk without keeping the names; the number is the result's `matched`."""
        for _ in self.pages():
            pass
        assert self.result
        return self.result

    def pages(self) -> Generator[list[bytes], None, None]:
        """The names in lists, as they arrive. Afterwards `result` says whether that was all."""
        self.result = None
        try:
            yield from self._pages()
        except StoppedError as error:
            self.result, self._was_stopped = stopped_early(error), True

    def _pages(self) -> Iterator[list[bytes]]:
        pace, on_progress = self._pace, self._hooks.on_progress
        pages: queue.Queue[list[bytes]] = queue.Queue(_QUEUED_PAGES)
        latest: list[Progress] = []
        is_abandoned = False

        def deliver(names: list[bytes]) -> None:
            while not is_abandoned:  # a slow reader holds up the walk, so memory stays flat
                try:
                    return pages.put(names, timeout=_POLL_S)
                except queue.Full:
                    continue
            return None

        def remember(progress: Progress) -> None:
            latest[:] = [progress]

        def checks(node: Node) -> list[Action]:
            return [*idle_checks(session, scope, node), *inspecting(scope)]

        with (
            closing(self._scope()) as scope,
            opened(access_to(self._target), scope, pace, self._hooks, to_change=False) as session,
            listing_job(scope, checks, deliver) as job,
        ):
            run = Run(session, job, Quota(pace.rate, pace.max_keys, time.monotonic()), session.stop)
            reporter = Reporter(session, run, remember if on_progress else None)
            run.on_tick = reporter.tick
            driving = in_background(run.drive)
            try:
                while not (driving.done() and pages.empty()):
                    if latest and on_progress:
                        on_progress(latest.pop())
                    try:
                        yield pages.get(timeout=_POLL_S)
                    except queue.Empty:
                        continue
            finally:
                is_abandoned = True
                if not driving.done() and not sys.is_finalizing():  # by then threads are frozen
                    session.stop.request("its reader went away")
                    wait([driving])
            driving.result()
            result = reporter.result()
            self._was_stopped = bool(session.stop.reason())
            hints = []
            if result.status == "complete" and result.matched == result.gone:
                nothing = Sighting({}, is_whole=True)
                hints = scope.why_nothing(session, nothing, time.monotonic() + _HINTS_S)
            self.result = replace(
                result,
                matched=result.matched - result.gone,  # a listed name that is no key is no match
                gone=0,
                notes=(*result.notes, *hints),
            )


def scan(
    target: AnyTarget,
    selection: str | bytes | Selection = "*",
    *,
    pace: Pace | None = None,
    hooks: Hooks | None = None,
) -> Scan:
    """The selected names, each once, as bytes."""
    chosen = as_selection(selection)
    return Scan(target, lambda: scope_of(chosen), pace, hooks)
