"""The record of each run, and the way to steer one from another process.

`ID.json` is the record. While the run lives it holds a lock on `ID.requests`, and reads the lines
that other processes append to that file. Only the same user can open either.
"""

import fcntl
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from keysweep.errors import RefusedError
from keysweep.storage.files import open_private, replace_file, state_folder

FORMAT = 1
KEPT_DAYS = 400
KEPT_RECORDS = 10_000
LIVE = ("running", "paused")
_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_ID_TIME = "%Y%m%d-%H%M%S"
_TICK = timedelta(microseconds=16)  # a second has fewer than 0x10000
_NEEDED = {"status", "operation", "selection", "target", "changed", "started_at", "steering"}

Record = dict[str, Any]


def records_folder() -> Path:
    return state_folder() / "runs"


class LiveRecord:
    """That of a run in this process. Its methods raise OSError."""

    @classmethod
    def begin(cls, started_at: datetime) -> Self:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        records_folder().mkdir(mode=0o700, exist_ok=True)
        while True:
            # The fraction of the second, so that ids sort in the order in which the runs began.
            id = f"{started_at:{_ID_TIME}}-{started_at.microsecond // _TICK.microseconds:04x}"
            with suppress(FileExistsError):
                if not _path(id).exists():
                    fd = open_private(_requests(id), os.O_RDONLY | os.O_CREAT | os.O_EXCL)
                    fcntl.flock(fd, fcntl.LOCK_EX)
                    return cls(id, fd)
            started_at += _TICK

    def __init__(self, id: str, fd: int) -> None:
        self.id = id
        self._fd = fd
        self._path, self._requests = _path(id).absolute(), _requests(id).absolute()
        self._unread = b""

    def write(self, fields: Mapping[str, Any]) -> None:
        replace_file(self._path, json.dumps({"format": FORMAT, **fields}))

    def requests(self) -> Iterator[dict[str, Any]]:
        """Those that have come since the last call."""
        *lines, self._unread = (self._unread + os.read(self._fd, 1 << 16)).split(b"\n")
        for line in lines:
            with suppress(ValueError, TypeError):
                yield dict(json.loads(line))

    def end(self, *, is_kept: bool) -> None:
        try:
            if not is_kept:
                self._path.unlink(missing_ok=True)
            self._requests.unlink(missing_ok=True)
        finally:
            os.close(self._fd)


def prune(now: datetime) -> None:
    ids, oldest = all_ids(), f"{now - timedelta(days=KEPT_DAYS):{_ID_TIME}}"
    for at, id in enumerate(ids):
        if (at >= KEPT_RECORDS or id < oldest) and not is_running(id):
            remove(id)


def remove(id: str) -> None:
    for path in (_path(id), _requests(id), _path(id).with_suffix(".json.draft")):
        path.unlink(missing_ok=True)


def all_ids() -> list[str]:
    """Newest first."""
    return _ids_with(".json")


def running_ids() -> list[str]:
    return [id for id in _ids_with(".requests") if is_running(id) and _path(id).exists()]


def _ids_with(suffix: str) -> list[str]:
    try:
        names = os.listdir(records_folder())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise RefusedError(
            f"cannot read {records_folder()}: {error.strerror}. "
            "Only the user who started a run can see and steer it"
        ) from None
    ids = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
    return sorted(filter(_ID.fullmatch, ids), reverse=True)


def is_running(id: str) -> bool:
    try:
        with open(_requests(id), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_record(id: str) -> Record:
    """A run that has ended without saying so has the status `killed`."""
    was_running = is_running(id)  # first, since a run writes its result before it lets go
    try:
        record: Record = json.loads(_path(id).read_bytes())
        if record["format"] > FORMAT:
            raise RefusedError(f"the record {id} is from a newer keysweep; upgrade to read it")
        if _NEEDED - record.keys():
            raise ValueError
    except (OSError, ValueError, TypeError, KeyError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise RefusedError(f"cannot read the record {_path(id)}: {why}") from None
    if record["status"] in LIVE and not was_running:
        reason = "the process ended without a result; it may have changed more keys than it counted"
        record |= {"status": "killed", "reason": reason}
    return record


def records_with(text: str) -> Iterator[Record]:
    """Those that can be read and hold that text, newest first."""
    with suppress(RefusedError):
        for id in all_ids():
            with suppress(OSError, RefusedError):
                if text.encode() in _path(id).read_bytes():
                    yield read_record(id)


def send_request(id: str, action: str, limits: Mapping[str, Any]) -> str:
    """Returns the name under which the record's `answers` will hold the refusal, or None."""
    name = secrets.token_hex(8)
    line = json.dumps({"name": name, "action": action, "limits": limits}) + "\n"
    try:
        with open(os.open(_requests(id), os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(line)
    except FileNotFoundError:
        raise RefusedError(f"the run {id} has just ended") from None
    except OSError as error:
        raise RefusedError(f"cannot steer the run {id}: {error.strerror}") from None
    return name


def _path(id: str) -> Path:
    return records_folder() / f"{id}.json"


def _requests(id: str) -> Path:
    return records_folder() / f"{id}.requests"
