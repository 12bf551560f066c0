"""The life of a run. This is all that the rest of keysweep sees of the engine's loop."""

from collections.abc import Mapping
from typing import Self

from keysweep.engine.control import Control
from keysweep.engine.coordinator import Coordinator
from keysweep.engine.events import Counts, OnProgress
from keysweep.engine.job import Job
from keysweep.engine.reporting import Ending, OnCheckpoint, Reporter
from keysweep.storage.checkpoint import SavedScan

__all__ = ["Ending", "Run", "run"]


def run(
    job: Job, control: Control, *, on_progress: OnProgress | None = None, quiet_s: float = 0.0
) -> Ending:
    """Returns when the job is complete, has been stopped, or cannot go on."""
    with Run(job, control, on_progress=on_progress, quiet_s=quiet_s) as running:
        running.cover()
    return running.ending()


class Run:
    """The callbacks are made on the calling thread, and not in the first `quiet_s`."""

    def __init__(
        self,
        job: Job,
        control: Control,
        *,
        resume_from: Mapping[str, SavedScan] | None = None,
        on_progress: OnProgress | None = None,
        on_checkpoint: OnCheckpoint | None = None,
        quiet_s: float = 0.0,
    ) -> None:
        self._job = job
        self._reporter = Reporter(job, control, on_progress, on_checkpoint, quiet_s)
        self._coordinator = Coordinator(
            job, control.child(), resume_from or {}, self._reporter.tick, quiet_s
        )
        self._sent_at_test: int | None = None

    def cover(self) -> bool:
        """Work until every key is covered. True if that took any work, and has succeeded.

        It ends with the test of completeness. A caller that then asks a server anything calls it
        again, so that the test comes last of all, and is followed by a new scan if it fails.
        """
        coordinator, topology = self._coordinator, self._job.target.topology
        if self._sent_at_test == topology.bytes_sent:
            return False
        if not self._job.retries:
            coordinator.try_once()
            return False
        workers = coordinator.workers_started
        while coordinator.scan_until_complete():
            if not coordinator.needs_another_pass():
                self._sent_at_test = topology.bytes_sent
                return coordinator.workers_started > workers
            coordinator.start_next_pass()
        return False

    @property
    def counts(self) -> Counts:
        return self._coordinator.state().counts

    def ending(self) -> Ending:
        return self._reporter.ending(self._coordinator.state())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:  # there will be no result to give the counts
            self._reporter.last_progress(self._coordinator.state())
