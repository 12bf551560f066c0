"""What a command has done so far, so that it reports that exactly once, however it ends."""

import json
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any

import keysweep  # its names load when first used, which keeps --help quick
from keysweep.cli.interrupts import interrupts
from keysweep.cli.views import terminal
from keysweep.engine.events import DRY_RUN
from keysweep.sweep.verdict import Evidence, StatusFields, verdict

_COUNTS = ("matched", "changed", "gone", "skipped", "failed", "unknown", "nodes", "seconds")


class Outcome:
    def __init__(self) -> None:
        self.wants_json = False
        self.is_dry_run = False
        self.progress: keysweep.Progress | None = None
        self.command = ""
        self.metrics: dict[str, str] = {}  # where they go, by the option's name
        self._result: Any = None
        self._more: dict[str, object] = {}
        self._failure: dict[str, object] = {}
        self._has_keys = False
        self._is_printed = False
        self._writing = threading.RLock()  # the last-resort exit comes on another thread

    def keep(self, result: object, **more: object) -> None:
        """The JSON is printed last of all, so that a later failure can still be reported in it."""
        self._result, self._more = result, more

    def keep_progress(self, progress: "keysweep.Progress") -> None:
        self.progress = progress

    @property
    def changes(self) -> tuple[int, int]:
        """How many changes were made, and how many more were sent with no reply."""
        counts = self.progress if self._result is None else self._result
        return (0, 0) if counts is None else (counts.changed, counts.unknown)

    def keep_error(self, error: BaseException) -> None:
        """An error that has ended a call says what that call was."""
        if self._result is None and (result := getattr(error, "result", None)) is not None:
            self._result = result

    def fail(self, status: StatusFields) -> None:
        self._failure = dict(status)
        if self.metrics and self._result is None and self.progress is None:
            # Or a job that has lost its password file would go on looking complete.
            journal = import_module("keysweep.sweep.journal")
            journal.write_early_failure(self.command, self.metrics, status)

    def print_keys(self, keys: Iterable[object]) -> None:
        """Stream them as the object's first field."""
        listed = json.dumps(list(keys))[1:-1]
        with interrupts.held(), self._writing:
            if listed and not self._is_printed:
                _write((", " if self._has_keys else '{"keys": [') + listed)
                self._has_keys = True

    def print_json(self) -> None:
        with interrupts.held(), self._writing:
            has_outcome = self._result is not None or self._failure
            if self._is_printed or not (self.wants_json and has_outcome):
                return
            fields = self._fields()
            if self._has_keys:
                fields.pop("keys", None)
            text = json.dumps(fields)
            self._is_printed = True
            with suppress(BrokenPipeError):  # losing the reader must not change the exit code
                _write(("], " + text[1:] if self._has_keys else text) + "\n")

    def print_event(self) -> None:
        """The last line of --progress json."""
        if terminal.shows_events() and (self._result is not None or self._failure):
            common = keysweep.Result.__dataclass_fields__.keys() - {"parts"} | {"passed"}
            terminal.event("result", **{n: v for n, v in self._fields().items() if n in common})

    def _fields(self) -> dict[str, Any]:
        result = self._so_far() if self._result is None else self._result
        fields = asdict(result) | self._more | self._failure
        if self._failure:
            fields |= dict.fromkeys(fields.keys() & {"passed", "closed"}, False)
        return fields

    def _so_far(self) -> "keysweep.Result":
        counts = {name: getattr(self.progress, name) for name in _COUNTS} if self.progress else {}
        return keysweep.Result(
            **counts,
            **verdict(Evidence()).fields,
            dry_run=self.is_dry_run,
            would_change=counts.get("skipped", {}).get(DRY_RUN, 0),
        )


def _write(text: str) -> None:
    data = memoryview(text.encode())
    with terminal.writing():
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]


outcome = Outcome()
