"""One call from its start to its end: its control, log lines, record and metrics.

A thread beside the run writes the record and the metrics, and takes `keysweep runs`' requests. A
disk that fails must not stop the run itself.
"""

import getpass
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Self, TypeVar

import keysweep
from keysweep.client.parallel import in_background
from keysweep.client.urls import mask_passwords
from keysweep.engine.control import Control, StopReason
from keysweep.engine.events import Progress, Result, total
from keysweep.engine.frozen import replace
from keysweep.errors import KeysweepError, RefusedError
from keysweep.keys.shapes import shape_of
from keysweep.pace.settings import Quota
from keysweep.spec import options as opt
from keysweep.storage.run_records import LiveRecord, prune, records_folder
from keysweep.sweep.databases import Database
from keysweep.sweep.spec import Spec
from keysweep.sweep.verdict import Cause, Evidence, StatusFields, verdict
from keysweep.text import show
from keysweep.units import utc_text

T = TypeVar("T")
R = TypeVar("R", bound=Result)

_LONG_S = 1.0  # a call that is over sooner writes no file
_BRIEF_S = 60.0  # a call that is cut short sooner takes its files away again
_QUIET_S = 0.1
_POLL_S = 0.1  # also the time that the workers get to obey, before a request is answered
_WRITE_EVERY_S = 1.0
_MAX_NOTE_LENGTH = 10_000
_RESULT_FIELDS = Result.__dataclass_fields__.keys()
_LOGGED = ("status", "matched", "changed", "gone", "unknown", "seconds", "run")

_log = logging.getLogger("keysweep")
_log.addHandler(logging.NullHandler())


class Journal:
    """The body of its `with` passes the result through `finish`."""

    def __init__(self, spec: Spec) -> None:
        _thaw_clock()
        hooks, pace, cap = spec.hooks, spec.pace, spec[opt.MAX_MATCHES]
        self.control = Control(hooks.cancel, pace.max_time, steering=hooks.steering)
        self.control.steering.loosest = spec.applied.spec.pace if spec.applied else None
        # A dry run is its own count, and must find one more to know that there are too many.
        cap = cap if cap is None else cap + spec[opt.DRY_RUN]
        self.quota = Quota(pace.rate, pace.max_keys, time.monotonic(), cap)
        self.about = _about(spec)  # fields of the result
        self.notes: list[str] = []  # on the whole call
        self.for_record: dict[str, Any] = {}  # those that only the record has
        # Otherwise its record, lock and checkpoint wait until it has proved long.
        is_deliberate = spec[opt.RESUME] or spec[opt.NOTE] or spec.applied or self.about["backup"]
        self.keeps_files = bool(hooks.record or is_deliberate) and not spec.changes_nothing
        has_hooks = hooks.on_preview or hooks.confirm is not None or hooks.on_progress
        self._metrics = {each.name: spec[each] for each in opt.METRICS if spec[each] is not None}
        # By a person or a monitor, as opposed to application code that only wants the result.
        self.is_watched = bool(has_hooks or self.keeps_files or self._metrics)
        self.quiet_s = 0.0 if self.is_watched else _QUIET_S  # how long a run need not report for
        self.is_changing = False  # from then on, its record is kept
        self.cause: Cause | None = None  # of its verdict
        self.show_progress = hooks.on_progress
        self._spec = spec
        self._is_counting = spec.changes_nothing
        self._progress: Progress | None = None
        self._files = _Files(self._fields_now, self._obey)

    def __enter__(self) -> Self:
        if _log.isEnabledFor(logging.DEBUG):
            self._log(logging.DEBUG, {}, " begins")
        if self._metrics:
            self._files.begin_metrics(self._metrics)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, GeneratorExit):  # the reader of a scan has all that it wants
            if not sys.is_finalizing():
                self._files.close(None, keeps_record=False)
        elif error is not None:
            has_changed = bool(
                self._progress and (self._progress.changed or self._progress.unknown)
            )
            result = self._so_far(Evidence(error=error, has_changed_keys=has_changed))
            result = self.finish(replace(result, reason=mask_passwords(str(result.reason))))
            if isinstance(error, KeysweepError):
                error.result = result

    @property
    def is_long(self) -> bool:
        return self.control.elapsed_s >= _LONG_S

    @property
    def leaves_files(self) -> bool:
        """If it is not complete. Timeouts come by the hundred, and nobody resumes those calls."""
        is_deliberate = self.quota.is_spent or self.control.stop_reason() is StopReason.STOPPED
        return self.keeps_files or is_deliberate or self.control.elapsed_s >= _BRIEF_S

    def covers(self, databases: list[Database]) -> None:
        dbs = {database.access.db for database in databases}
        self.about["target"] = ", ".join(dict.fromkeys(each.access.name for each in databases))
        is_one = len(dbs) == 1 and not databases[0].access.is_one_of_all
        self.about["db"] = dbs.pop() if is_one else None

    def begin(self, *, is_resumed: bool) -> None:
        """A change has its locks. Once this has returned, a kill leaves a record."""
        spec = self._spec
        self.for_record["first_pace"] = vars(self.control.steered(spec.pace))
        self.for_record["plan_sha256"] = spec.applied and spec.applied.sha256
        if spec[opt.RESUME]:  # the result says so too, but a run that is killed has none
            self.for_record["resumed"] = is_resumed
        if self.keeps_files:
            self.begin_record()
            if (spec[opt.NOTE] or spec.applied) and (trouble := self._files.troubles.get("record")):
                raise RefusedError(f"nothing was changed, since {trouble}")

    def begin_record(self) -> None:
        self._files.begin_record()

    def begin_changing(self) -> None:
        self.is_changing = True

    def ask(self, hook: Callable[[T], object] | None, question: T) -> object:
        """The time that a person takes to answer is not the run's."""
        asked_at = time.monotonic()
        answer = None if hook is None else hook(question)
        self.control.leave_out(time.monotonic() - asked_at)
        return answer

    def on_progress(self, progress: Progress) -> None:
        self._progress = replace(progress, dry_run=True) if self._is_counting else progress
        if self.is_long:
            self.begin_record()
        if self.show_progress:
            self.show_progress(self._progress)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """The progress of a count is not that of the run."""
        self._is_counting = True
        yield
        self._is_counting, self._progress = self._spec.changes_nothing, None

    def judge(self, evidence: Evidence) -> StatusFields:
        """Those of the whole call."""
        judgement = verdict(evidence)
        self.cause = judgement.cause
        return judgement.fields

    def finish(self, result: R) -> R:
        keeps_record = self.is_changing and (bool(result) or self.leaves_files)
        result = replace(
            result,
            **self.about,
            notes=(*self.notes, *result.notes),
            run=self._files.record_id if keeps_record else None,
            ended_at=utc_text(datetime.now(UTC)),
            steering=self.control.steering.orders.history,
        )
        self._files.close(lambda: self._fields(result), keeps_record=keeps_record)
        self._log_end(result)
        troubles = self._files.troubles.values()
        return replace(result, notes=(*result.notes, *troubles)) if troubles else result

    def _obey(self, request: dict[str, Any]) -> str | None:
        """Returns the refusal, if there is one."""
        steering, limits = self.control.steering, request.get("limits") or {}
        actions: dict[object, Callable[[], None]] = {
            "pause": steering.pause,
            "continue": steering.resume,
            "stop": steering.stop,
            "set": lambda: steering.set(**limits),
        }
        try:
            actions[request.get("action")]()
        except RefusedError as error:
            return str(error)
        except (KeyError, TypeError):
            return "the run is from another version of keysweep, and does not know this request"
        return None

    def _so_far(self, evidence: Evidence) -> Result:
        progress = self._progress
        return Result(
            **total([progress] if progress else []),
            **verdict(evidence).fields,
            nodes=progress.nodes if progress else (),
            seconds=self.control.elapsed_s,
            dry_run=self._spec.changes_nothing,
        )

    def _fields_now(self) -> dict[str, Any]:
        steering, so_far = self.control.steering, self._so_far(Evidence())
        so_far = replace(so_far, **self.about, run=self._files.record_id, reason=None)
        fields = self._fields(replace(so_far, steering=steering.orders.history))
        return fields | {"status": "paused" if steering.is_paused else "running"}

    def _fields(self, result: Result) -> dict[str, Any]:
        """Of the record. An audit's own fields are left out, since only its metrics are kept."""
        progress = self._progress if result.ended_at is None else None
        fields = {name: value for name, value in result.to_dict().items() if name in _RESULT_FIELDS}
        fraction = self._progress.fraction if self._progress else 0.0
        return fields | {
            **self.for_record,
            "pid": os.getpid(),
            "pace": vars(self.control.steered(self._spec.pace)),
            "fraction": 1.0 if result.status == "complete" else fraction,
            "keys_per_second": progress.keys_per_second if progress else 0,
            "seconds_left": progress.seconds_left if progress else None,
        }

    def _log_end(self, result: Result) -> None:
        level = logging.INFO if result.status == "complete" else logging.WARNING
        if _log.isEnabledFor(level):
            reason = result.reason and self._masked(result.reason)
            fields = {name: getattr(result, name) for name in _LOGGED} | {"reason": reason}
            fields |= {name: sum(getattr(result, name).values()) for name in ("skipped", "failed")}
            counts = (result.matched, result.changed, result.seconds)
            ending = ": %s, with %d matched and %d changed in %.3f s%s"
            self._log(
                level, fields, ending, result.status, *counts, f": {reason}" if reason else ""
            )

    def _log(self, level: int, fields: dict[str, Any], ending: str, *values: object) -> None:
        about = {name: self.about.get(name) for name in ("operation", "target", "db")}
        selection, is_dry = self._masked(self.about["selection"]), self._spec.changes_nothing
        db = "" if about["db"] is None else f"db {about['db']} of "
        where = f" in {db}{about['target']}" if about["target"] else ""
        call = f"{'dry run of ' * is_dry}{about['operation']} ({selection}){where}"
        fields |= about | {"selection": selection, "dry_run": is_dry}
        # With a prefix, since logging raises if an application's record factory sets the same name.
        extra = {f"keysweep_{name}": value for name, value in fields.items()}
        _log.log(level, "%s" + ending, call, *values, extra=extra)

    def _masked(self, text: str) -> str:
        """A pattern can be a whole key, and a key can be a token."""
        selection = self._spec.selection
        for value in sorted(selection.conditions.texts, key=len, reverse=True):
            text = text.replace(f"containing {show(value)}", "containing <text>")
        typed = [glob.text for glob in selection.globs]
        for _, value in (*selection.arguments, *self._spec.arguments):
            values = value[:1000] if isinstance(value, tuple) else [value]
            typed += [each for each in values if isinstance(each, bytes)]
        for key in sorted(typed, key=len, reverse=True):
            text = text.replace(show(key), shape_of(key))
        return text


def _thaw_clock() -> None:
    """In a test under freezegun, no rest and no timeout would ever end. It can exempt a package."""
    exempt = getattr(sys.modules.get("freezegun.api"), "ignore_lists", None)
    if exempt and "keysweep." not in exempt[-1]:
        exempt[-1] = (*exempt[-1], "keysweep.")


def _about(spec: Spec) -> dict[str, Any]:
    arguments = {option.name: option.to_json(value) for option, value in spec.kept}
    if isinstance(listed := spec.selection.keys_from, Path):
        arguments["keys_from"] = opt.KEYS_FROM.to_json(listed)
    if (cap := spec[opt.MAX_MATCHES]) is not None:
        arguments["max_matches"] = cap
    plan = spec.applied.path if spec.applied else spec[opt.PLAN]
    return {
        "operation": spec.operation.name,
        "selection": str(spec.selection),
        "backup": arguments.pop("output" if spec[opt.OUTPUT] else "backup", None),
        "arguments": arguments,
        "user": _user(),
        "host": socket.gethostname(),
        "started_at": utc_text(datetime.now(UTC)),
        "version": keysweep.__version__,
        "note": _without_passwords(spec[opt.NOTE]),
        "plan": plan and opt.PLAN.to_json(plan),
    }


def _without_passwords(note: str | None) -> str | None:
    """A note may be a pasted command."""
    if note and len(note) > _MAX_NOTE_LENGTH:
        raise opt.NOTE.refusal(f"takes text of at most {_MAX_NOTE_LENGTH:,} characters")
    text = note and note.encode(errors="replace").decode()
    return text and re.sub(r"\S+", lambda word: mask_passwords(word[0]), text)


@cache
def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run as a user that has no name
        return f"uid {os.getuid()}"


def _metrics(option: str, place: object) -> Any:
    # Prometheus's library takes longer to import than a small delete takes.
    return import_module("keysweep.storage.metrics").BY_OPTION[option](place)


def write_early_failure(command: str, places: Mapping[str, str], status: StatusFields) -> None:
    """The metrics of a command that has ended before it had a Spec."""
    now = utc_text(datetime.now(UTC))
    result = Result(**status, operation=command, started_at=now, ended_at=now)
    idle = {"fraction": 0.0, "keys_per_second": 0, "seconds_left": None}
    for name, place in places.items():
        with suppress(KeysweepError, OSError):
            _metrics(name, place).write(result.to_dict() | idle)


class _Files:
    """The record and the metrics, and the thread that keeps them up to date."""

    def __init__(
        self, fields: Callable[[], dict[str, Any]], obey: Callable[[dict[str, Any]], str | None]
    ) -> None:
        self.troubles: dict[str, str] = {}  # notes for the user, by the file that each is about
        self._fields = fields
        self._obey = obey
        self._metrics: dict[str, Any] = {}
        self._record: LiveRecord | None = None
        self._has_begun = False
        self._answers: dict[str, str | None] = {}
        self._is_over = threading.Event()
        self._writing = threading.Lock()
        self._thread: Future[None] | None = None

    @property
    def record_id(self) -> str | None:
        return self._record.id if self._record else None

    def begin_metrics(self, places: Mapping[str, object]) -> None:
        self._metrics = {name: _metrics(name, place) for name, place in places.items()}
        self._start()

    def begin_record(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            with self._tolerating("record"):
                self._record = LiveRecord.begin(now := datetime.now(UTC))
                prune(now)
            self._start()

    def _start(self) -> None:
        self._write(self._fields)
        if not self._thread and (self._record or self._metrics):
            self._thread = in_background(self._watch)

    def _watch(self) -> None:
        write_at = time.monotonic() + _WRITE_EVERY_S
        while not self._is_over.wait(_POLL_S):
            if time.monotonic() >= write_at:
                self._write(self._fields)
                write_at = time.monotonic() + _WRITE_EVERY_S
            with self._tolerating("record"):
                for request in self._record.requests() if self._record else ():
                    self._answers[str(request.get("name"))] = self._obey(request)
                    write_at = 0.0

    def _write(self, get_fields: Callable[[], dict[str, Any]]) -> None:
        with self._writing:
            fields = get_fields()
            if self._record:
                with self._tolerating("record"):
                    answers = {} if fields["ended_at"] else {"answers": dict(self._answers)}
                    self._record.write(fields | answers)
            for name, metrics in self._metrics.items():
                with self._tolerating(name):
                    metrics.write(fields)

    def close(self, fields: Callable[[], dict[str, Any]] | None, *, keeps_record: bool) -> None:
        if self._thread:
            self._is_over.set()
            self._thread.result()
            if fields:
                self._write(fields)
        if self._record:
            with self._tolerating("record"):
                self._record.end(is_kept=keeps_record)
        if not keeps_record:
            self.troubles.pop("record", None)
        self._thread, self._record, self._metrics = None, None, {}

    @contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RefusedError) as error:
            why = error.strerror if isinstance(error, OSError) else "it cannot be read"
            text = f"The metrics file is out of date, since it could not be written: {why}."
            if what == opt.PUSHGATEWAY.name:
                text = f"Some metrics could not be sent to the Pushgateway: {why}."
            elif what == "record":
                text = (
                    f"keysweep cannot write this run's record in {records_folder()} ({why}); "
                    "set KEYSWEEP_STATE_DIR to a folder that it can write."
                )
            self.troubles[what] = text
