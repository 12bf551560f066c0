"""Appending to a backup. What `sync` has returned for survives a crash or a power cut."""

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from keysweep.errors import FailedError, RefusedError
from keysweep.spec import options as opt
from keysweep.storage.backup_format import (
    HEADER_BYTES,
    Fields,
    Frame,
    Header,
    encode_frame,
    encode_piece,
    encode_records,
)
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.files import require_creatable, size_of, sync_folder, try_lock
from keysweep.storage.fingerprint import Fingerprint, Likeness, mapping_advice, recognize

_FRAME_BYTES = 1 << 19


def check_backup_path(path: Path, run_id: str, *, resume: bool, is_unfinished: bool) -> None:
    """Refuse early, and without making a file, what `BackupWriter` would refuse."""
    if not os.path.lexists(path):
        if resume and is_unfinished:
            raise RefusedError(
                f"the unfinished run's backup {path} is missing; put it back, "
                f"or start a new run and a new backup without {opt.RESUME}"
            )
        require_creatable(path)
    elif not resume or not path.is_file():
        advice = f", or continue its unfinished run with {opt.RESUME}" if is_unfinished else ""
        raise RefusedError(
            f"{path} exists, and a backup is never overwritten; "
            f"move it, or name another file{advice}"
        )
    elif size_of(path):  # an empty one is from a run that was killed as it began
        with BackupFile.open(path) as file:
            if file.header.run_id != run_id:
                raise RefusedError(f"{path} is the backup of a different run; name another file")


def require_same_source(path: Path, known: Fingerprint, now: Fingerprint) -> None:
    """A run is resumed by its target's name, so the keys of two servers could get into one file."""
    if (likeness := recognize(replace(known, server=now.server), now)) < Likeness.RESTARTED:
        raise RefusedError(
            f"{now.server} leads to another server than the one that {path} was made from, or to "
            "one that has restarted behind a proxy; keep that backup, and name a new one"
            + (mapping_advice(now) if likeness is Likeness.FORWARDED else "")
        )


class BackupWriter:
    @classmethod
    def open(cls, path: Path, header: Header, *, resume: bool) -> Self:
        """With `resume`, an existing file is appended to. Its header keeps its run and time."""
        flags = os.O_RDWR | os.O_CREAT | (0 if resume else os.O_EXCL)
        try:
            fd = os.open(path, flags, 0o600)
        except OSError as error:
            raise RefusedError(f"cannot make {path}: {error.strerror}") from None
        try:
            if not try_lock(fd):
                raise RefusedError(f"another process is writing {path}; wait for it to end")
            writer = cls(path.absolute(), fd, header)  # the program may change its directory
            writer._begin()
        except BaseException:
            os.close(fd)
            raise
        return writer

    def __init__(self, path: Path, fd: int, header: Header) -> None:
        self._path = path
        self._fd = fd
        self._header = header
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._pending = Frame([], [], [], [])
        self._pending_bytes = 0
        self._failure: FailedError | None = None

    def _begin(self) -> None:
        self._end = self._header.durable_bytes
        with self._writing():
            os.fchmod(self._fd, 0o600)
            if os.fstat(self._fd).st_size:
                with BackupFile.open(self._path) as file:
                    known, now = file.header.source, self._header.source
                    if known and now:
                        require_same_source(self._path, known, now)
                    self._header, self._end = replace(file.header, source=now), file.intact_end()
                os.ftruncate(self._fd, self._end)  # no change was made for a torn tail
            self._write_header()
            _flush(self._fd)
            sync_folder(self._path.parent)

    def add(self, records: Sequence[Fields]) -> None:
        if records:
            self.add_columns(*zip(*records, strict=True))

    def add_columns(
        self,
        keys: Sequence[bytes],
        payloads: Sequence[bytes],
        expiry_times: Sequence[int],
        record_ids: Sequence[int],
    ) -> None:
        with self._writing():
            self._pending.keys.extend(keys)
            self._pending.payloads.extend(payloads)
            self._pending.expiry_times.extend(expiry_times)
            self._pending.record_ids.extend(record_ids)
            self._pending_bytes += sum(map(len, keys)) + sum(map(len, payloads))
            if self._pending_bytes >= _FRAME_BYTES:
                self._write_frame()

    def add_piece(self, texts: list[bytes]) -> int:
        """Returns its offset, for the record that will list it."""
        data = encode_piece(texts)
        with self._writing():
            self._require_in_place()
            return self._append(data, is_piece=True)

    def sync(self) -> None:
        """Others go on adding while the disk works, and one flush serves all who wait for it."""
        with self._writing():
            self._write_frame()
            needed = self._end
        with self._flushing:
            with self._writing():
                end = self._end
            if needed > self._header.durable_bytes:
                try:
                    _flush(self._fd)
                except OSError:
                    with self._writing():
                        raise
                with self._writing():
                    self._require_in_place()  # a new header would hide that it has been emptied
                    self._header = replace(self._header, durable_bytes=end)
                    self._write_header()  # true already, so it need not be flushed

    def close(self) -> None:
        try:
            with suppress(FailedError):  # a run that ends in order has synced, and seen any error
                self.sync()
        finally:
            with self._flushing, self._lock:
                self._failure = self._failure or FailedError("the backup is closed")
                os.close(self._fd)

    def _require_in_place(self) -> None:
        """Writes to a file that has been removed go on succeeding, and are lost when we exit."""
        ours = os.fstat(self._fd)
        if ours.st_size != self._end or os.pread(self._fd, HEADER_BYTES, 0) != self._written_header:
            what = "was overwritten by another program, and what it held so far may be lost"
        elif _is_at(ours, self._path):
            return
        elif os.fstat(self._fd).st_nlink:  # anew, since it may have gone just now
            what = (
                f"was moved or renamed. Every changed key is in it; move it back for {opt.RESUME}"
            )
        else:
            what = f"was removed or replaced. Every changed key is in a new copy, {self._rescue()}"
        self._failure = FailedError(f"the run has stopped because its backup {self._path} {what}")
        raise self._failure

    def _rescue(self) -> str:
        folder = self._path.parent if self._path.parent.is_dir() else None
        copy, name = tempfile.mkstemp(".ksb", f"{self._path.stem}-rescued-", folder)
        with open(copy, "wb") as target, open(self._fd, "rb", closefd=False) as source:
            shutil.copyfileobj(source, target)
            target.flush()
            _flush(copy)
        return name

    def _write_header(self) -> None:
        self._written_header = self._header.encode()
        self._write(self._written_header, 0)

    def _write_frame(self) -> None:
        self._require_in_place()
        if self._pending:
            self._append(encode_records(self._pending), is_piece=False)
            self._pending, self._pending_bytes = Frame([], [], [], []), 0

    def _append(self, data: bytes, *, is_piece: bool) -> int:
        offset = self._end
        frame = encode_frame(data, offset, is_piece=is_piece)
        self._write(frame, offset)
        self._end += len(frame)
        return offset

    def _write(self, data: bytes, offset: int) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._fd, data[written:], offset + written)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After one failure nothing more is written: a second fsync can report false success."""
        with self._lock:
            if not self._failure:
                try:
                    yield
                    return
                except OSError as error:
                    self._failure = FailedError(
                        f"cannot write {self._path}: {error.strerror}. Every changed key is in "
                        f"it; make room, then go on with {opt.RESUME}"
                    )
            raise self._failure


def _is_at(file: os.stat_result, path: Path) -> bool:
    try:
        return os.path.samestat(file, path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def _flush(fd: int) -> None:
    os.fsync(fd)
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves data in the drive's cache
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
