"""Keeping a run's checkpoint up to date. A disk that fails must not stop the run itself."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from keysweep.errors import RefusedError
from keysweep.operations.steps.operation import Plan
from keysweep.storage.checkpoint import Checkpoint, SavedScan


class Checkpoints:
    def __init__(self, file: Checkpoint | None) -> None:
        self.scans: dict[str, SavedScan] = {}  # as the last invocation left them
        self.plan: Plan = {}
        self.is_kept = False
        self.trouble: str | None = None  # a note for the user
        self._file = file

    def save(self, scans: Mapping[str, SavedScan]) -> None:
        if self._file and scans:
            try:
                self._file.save(scans, self.plan)
                self.is_kept = True
            except OSError as error:
                self.trouble = f"--resume may repeat work: this run {_explain(self._file, error)}."

    def remove(self) -> None:
        if self._file:
            try:
                self._file.remove()
                self._file.remove_superseded()
                self.is_kept = False
            except OSError as error:
                self.trouble = f"--resume may repeat work: this run {_explain(self._file, error)}."


@contextmanager
def checkpoints_in(file: Checkpoint | None, *, resume: bool) -> Iterator[Checkpoints]:
    """It holds the lock that keeps out a second copy of the run. A dry run has no file."""
    checkpoints = Checkpoints(file)
    with ExitStack() as stack:
        if file:
            try:
                stack.enter_context(file.locked())
            except OSError as error:
                if resume:
                    raise RefusedError(f"--resume {_explain(file, error)}") from None
                checkpoints = Checkpoints(None)
                checkpoints.trouble = f"This run will not be resumable: it {_explain(file, error)}."
            if resume:
                earlier = file if file.path.exists() else next(file.of_same_work(), file)
                checkpoints.scans, checkpoints.plan = earlier.load()
        yield checkpoints


def _explain(file: Checkpoint, error: OSError) -> str:
    return (
        f"cannot write to {file.path.parent} ({error.strerror}); "
        "set KEYSWEEP_STATE_DIR to a folder that it can"
    )
