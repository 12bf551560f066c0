"""Keeping a run's checkpoint up to date. A disk that fails must not stop the run itself."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from keysweep.errors import RefusedError
from keysweep.operations.steps.operation import Plan
from keysweep.storage.checkpoint import Checkpoint, SavedScan


class Checkpoints:
    """It holds the lock that keeps out a second copy of the run. A dry run has no file."""

    def __init__(self, file: Checkpoint | None) -> None:
        self.scans: dict[str, SavedScan] = {}  # as the last invocation left them
        self.plan: Plan = {}
        self.is_kept = False
        self.trouble: str | None = None  # a note for the user
        self._file = file
        self._lock: ExitStack | None = None

    @property
    def saved_at(self) -> float:
        """0 if there is no checkpoint."""
        with suppress(OSError):
            return os.path.getmtime(self._file.path) if self._file else 0.0
        return 0.0

    def lock(self, *, resume: bool) -> None:
        """Without this, the lock is taken only when needed, and a second copy has no checkpoint."""
        if not (file := self._file) or self._lock:
            return
        self._file, lock = None, ExitStack()
        try:
            lock.enter_context(file.locked())
        except OSError as error:
            if resume:
                raise RefusedError(f"--resume {_explain(file, error)}") from None
            self.trouble = f"This run will not be resumable: it {_explain(file, error)}."
            return
        self._file, self._lock = file, lock
        if resume:
            earlier = file if file.path.exists() else next(file.of_same_work(), file)
            self.scans, self.plan = earlier.load()

    def save(self, scans: Mapping[str, SavedScan]) -> None:
        if scans and (file := self._locked()):
            try:
                file.save(scans, self.plan)
                self.is_kept = True
            except OSError as error:
                self.trouble = f"--resume may repeat work: this run {_explain(file, error)}."

    def remove(self) -> None:
        if (self._lock or self.saved_at) and (file := self._locked()):
            try:
                file.remove()
                self.is_kept = False
            except OSError as error:
                self.trouble = f"--resume may repeat work: this run {_explain(file, error)}."

    def _locked(self) -> Checkpoint | None:
        with suppress(RefusedError):
            self.lock(resume=False)
        return self._file

    def close(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None


def _explain(file: Checkpoint, error: OSError) -> str:
    return (
        f"cannot write to {file.path.parent} ({error.strerror}); "
        "set KEYSWEEP_STATE_DIR to a folder that it can"
    )
