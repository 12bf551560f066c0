"""One call from its start to its end: its control, log lines, record and metrics."""

import getpass
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

import keysweep
from keysweep.client.urls import mask_passwords
from keysweep.engine.control import Control
from keysweep.engine.events import Progress, Result, Status, total, utc_text
from keysweep.errors import KeysweepError, RefusedError
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.keys.shapes import shape_of
from keysweep.operations.hooks import Hooks
from keysweep.operations.steps.options import Mode
from keysweep.operations.steps.places import Place
from keysweep.operations.steps.watcher import Watcher
from keysweep.pace.quota import Quota
from keysweep.pace.settings import Pace

R = TypeVar("R", bound=Result)

LONG_S = 1.0  # a call that is over sooner writes no file
_QUIET_S = 0.1

_log = logging.getLogger("keysweep")
_log.addHandler(logging.NullHandler())


@contextmanager
def invoked(
    operation: str, selection: Selection, mode: Mode, arguments: Mapping[str, Any] | None = None
) -> Iterator["Invocation"]:
    """The body passes its result through `finish`."""
    invocation = Invocation(operation, selection, mode, arguments or {})
    invocation.watcher.open(mode.metrics_file)
    try:
        yield invocation
    except GeneratorExit:  # the reader of a scan has all that it wants
        if not sys.is_finalizing():
            invocation.watcher.close(None, keeps_record=False)
        raise
    except BaseException as error:
        invocation.fail(error)
        raise


class Invocation:
    def __init__(
        self, operation: str, selection: Selection, mode: Mode, arguments: Mapping[str, Any]
    ) -> None:
        self.mode, self.hooks, self.pace = mode, mode.hooks or Hooks(), mode.pace or Pace()
        self.control = Control(self.hooks.cancel, self.pace.max_time, steering=self.hooks.steering)
        self.control.steering.loosest = mode.applied.pace if mode.applied else None
        # A dry run is its own count, and must find one more to know that there are too many.
        cap = mode.max_matches if mode.max_matches is None else mode.max_matches + mode.dry_run
        self.quota = Quota(self.pace.rate, self.pace.max_keys, time.monotonic(), cap)
        # Otherwise its record, lock and checkpoint wait until it has proved long.
        is_deliberate = mode.resume or mode.note or mode.applied or "backup" in arguments
        self.keeps_files = bool(self.hooks.record or is_deliberate) and not mode.changes_nothing
        self.is_changing = False  # from then on, its record is kept
        self.is_counting = mode.changes_nothing
        self.for_record: dict[str, Any] = {}  # fields that the record has, and the result has not
        self.watcher = Watcher(self.control.steering, self._fields_now)
        self._progress: Progress | None = None
        given = {**selection.arguments, **arguments}.values()
        self._typed = [*(glob.text for glob in selection.globs), *_keys_in(given)]
        self._values = sorted(selection.conditions.texts, key=len, reverse=True)
        self._about = _about(operation, selection, mode, arguments)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("%s begins", self._logged_name())

    @property
    def is_long(self) -> bool:
        return self.control.elapsed_s >= LONG_S

    @property
    def is_watched(self) -> bool:
        """By a person or a monitor, as opposed to application code that only wants the result."""
        hooks, mode = self.hooks, self.mode
        has_hooks = hooks.on_preview or hooks.confirm is not None or hooks.on_progress
        return bool(has_hooks or self.keeps_files or mode.metrics_file is not None)

    @property
    def quiet_s(self) -> float:
        """How long a run need not report for."""
        return 0.0 if self.is_watched else _QUIET_S

    def covers(self, places: list[Place]) -> None:
        dbs = {place.access.db for place in places}
        self._about["target"] = ", ".join(dict.fromkeys(place.access.name for place in places))
        is_one = len(dbs) == 1 and not places[0].access.is_one_of_all
        self._about["db"] = dbs.pop() if is_one else None

    def on_progress(self, progress: Progress) -> None:
        progress = self.watch(progress)
        if self.hooks.on_progress:
            self.hooks.on_progress(progress)

    def watch(self, progress: Progress) -> Progress:
        """For the record and the metrics alone."""
        self._progress = replace(progress, dry_run=True) if self.is_counting else progress
        if self.is_long:
            self.watcher.begin_record()
        return self._progress

    @contextmanager
    def counting(self) -> Iterator[None]:
        """The progress of a count is not that of the run."""
        self.is_counting = True
        yield
        self.is_counting, self._progress = self.mode.changes_nothing, None

    def finish(self, result: R) -> R:
        result = replace(
            result,
            **self._about,
            run=self.watcher.record_id if self.is_changing else None,
            ended_at=utc_text(datetime.now(UTC)),
            steering=self.control.steering.orders.history,
        )
        self.watcher.close(lambda: self._fields(result), keeps_record=self.is_changing)
        self._log_end(result)
        return replace(result, notes=(*result.notes, *self.watcher.troubles.values()))

    def fail(self, error: BaseException) -> None:
        has_changed = self._progress and (self._progress.changed or self._progress.unknown)
        is_refused = isinstance(error, RefusedError) and not has_changed
        status: Status = "refused" if is_refused else "failed"
        if isinstance(error, KeysweepError):
            reason = mask_passwords(str(error.args[0]))
        else:  # its text may hold a password or a key
            status = "failed" if isinstance(error, Exception) else "incomplete"
            reason = f"it was ended by {type(error).__name__}"
        result = self.finish(self._so_far(status, reason))
        if isinstance(error, KeysweepError):
            error.result = result

    def _so_far(self, status: Status, reason: str | None = None) -> Result:
        progress = self._progress
        return Result(
            **total([progress] if progress else []),
            status=status,
            reason=reason,
            nodes=progress.nodes if progress else (),
            seconds=self.control.elapsed_s,
            dry_run=self.mode.changes_nothing,
        )

    def _fields_now(self) -> dict[str, Any]:
        steering = self.control.steering
        so_far = replace(self._so_far("incomplete"), **self._about, run=self.watcher.record_id)
        fields = self._fields(replace(so_far, steering=steering.orders.history))
        return fields | {"status": "paused" if steering.is_paused else "running"}

    def _fields(self, result: Result) -> dict[str, Any]:
        """Of the record. An audit's own fields are left out, since only its metrics are kept."""
        progress, has_ended = self._progress, result.ended_at is not None
        fields = {name: value for name, value in result.to_dict().items() if name in _FIELDS}
        fraction = progress.fraction if progress else 0.0
        return fields | {
            **self.for_record,
            "pid": os.getpid(),
            "pace": vars(self.control.steered(self.pace)),
            "fraction": 1.0 if result.status == "complete" else fraction,
            "keys_per_second": progress.keys_per_second if progress and not has_ended else 0,
            "seconds_left": progress.seconds_left if progress and not has_ended else None,
        }

    def _log_end(self, result: Result) -> None:
        level = logging.INFO if result.status == "complete" else logging.WARNING
        if _log.isEnabledFor(level):
            why = f": {self._masked(result.reason)}" if result.reason else ""
            counts = (result.matched, result.changed, result.seconds, why)
            message = "%s: %s, with %d matched and %d changed in %.3f s%s"
            _log.log(level, message, self._logged_name(), result.status, *counts)

    def _logged_name(self) -> str:
        about = self._about
        db = "" if about.get("db") is None else f"db {about['db']} of "
        where = f" in {db}{about['target']}" if "target" in about else ""
        kind = "dry run of " if self.mode.changes_nothing else ""
        return f"{kind}{about['operation']} ({self._masked(about['selection'])}){where}"

    def _masked(self, text: str) -> str:
        """A pattern can be a whole key, and a key can be a token."""
        for value in self._values:
            text = text.replace(f"containing {show(value)}", "containing <text>")
        for typed in sorted(self._typed, key=len, reverse=True):
            text = text.replace(show(typed), shape_of(typed))
        return text


_FIELDS = Result.__dataclass_fields__.keys()


def _about(
    operation: str, selection: Selection, mode: Mode, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    listed = selection.keys_from if isinstance(selection.keys_from, str | os.PathLike) else None
    others = {"keys_from": listed, "policy": mode.policy, "max_matches": mode.max_matches}
    plain = {n: _plain(n, v) for n, v in {**arguments, **others}.items() if v is not None}
    plan = mode.applied.path if mode.applied else mode.plan
    return {
        "operation": operation,
        "selection": str(selection),
        "backup": plain.pop("backup", None),
        "arguments": plain,
        "user": _user(),
        "host": socket.gethostname(),
        "started_at": utc_text(datetime.now(UTC)),
        "version": keysweep.__version__,
        "note": mode.note,
        "plan": plan and _plain("plan", plan),
    }


def _plain(name: str, value: Any) -> object:
    if name in ("backup", "keys_from", "policy", "plan"):
        return os.path.abspath(value)
    if isinstance(value, datetime):
        return utc_text(value.astimezone(UTC))
    return show(value) if isinstance(value, bytes) else value


def _keys_in(values: Any) -> Iterator[bytes]:
    for value in values:
        if isinstance(value, bytes):
            yield value
        elif isinstance(value, tuple) and value and isinstance(value[0], bytes):
            yield from value[:1000]


@cache
def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run as a user that has no name
        return f"uid {os.getuid()}"
