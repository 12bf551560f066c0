"""Keeping a run's checkpoint up to date. A disk that fails must not stop the sweep itself."""

import time
from collections.abc import Callable, Mapping
from typing import Self

from keysweep.errors import RefusedError
from keysweep.storage.checkpoint import Checkpoint, Walk

_EVERY_S = 0.5


class Keeper:
    def __init__(self, checkpoint: Checkpoint | None, *, resume: bool) -> None:
        self.saved_walks: dict[str, Walk] = {}
        self.plan: dict[str, int] = {}
        self.is_kept = False
        self._checkpoint = checkpoint
        self._resume = resume
        self._due_at = 0.0
        self._trouble: str | None = None
        self._note: Callable[[str], None] = lambda text: None

    def __enter__(self) -> Self:
        if checkpoint := self._checkpoint:
            try:
                checkpoint.lock()
                if self._resume:
                    self.saved_walks, self.plan = checkpoint.load()
            except OSError as error:
                if self._resume:
                    raise RefusedError(f"--resume {self._explain(error)}") from None
                self._trouble, self._checkpoint = self._explain(error), None
            except RefusedError:
                checkpoint.unlock()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._checkpoint:
            self._checkpoint.unlock()

    def report_to(self, note: Callable[[str], None]) -> None:
        self._note = note
        if self._trouble:
            note(f"This run will not be resumable: it {self._trouble}.")

    def keep(self, walks: Callable[[], Mapping[str, Walk]]) -> None:
        if time.monotonic() >= self._due_at:
            self.conclude(walks(), is_finished=False)

    def conclude(self, walks: Mapping[str, Walk], *, is_finished: bool) -> None:
        if not self._checkpoint or not (walks or is_finished):
            return
        try:
            if is_finished:
                self._checkpoint.remove()
                self._checkpoint.remove_superseded()
            else:
                self._checkpoint.save(walks, self.plan)
            self.is_kept = not is_finished
        except OSError as error:
            self._note(f"--resume may repeat work: this run {self._explain(error)}.")
        self._due_at = time.monotonic() + _EVERY_S

    def _explain(self, error: OSError) -> str:
        assert self._checkpoint
        return (
            f"cannot write to {self._checkpoint.path.parent} ({error.strerror}); "
            "set KEYSWEEP_STATE_DIR to a folder that it can"
        )
