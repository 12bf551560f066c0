"""Reading a backup. A frame that fails its checksum gives no records at all."""

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from keysweep.errors import FailedError, RefusedError
from keysweep.spec import options as opt
from keysweep.storage.backup_format import (
    BIG_MARK,
    BODY_START,
    FRAME_HEAD_BYTES,
    HEADER_BYTES,
    MAGIC,
    BigValue,
    DamageError,
    Frame,
    FrameHead,
    Header,
    NewerFormatError,
    check_body,
    decode_frame,
    decode_frame_head,
    decode_piece,
    decompress,
)

_CHUNK_BYTES = 1 << 20


class BackupFile:
    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise RefusedError(f"cannot read {path}: {error.strerror}") from None
        try:
            return cls(path, fd, Header.decode(os.pread(fd, HEADER_BYTES, 0)))
        except (OSError, DamageError, NewerFormatError) as error:
            os.close(fd)
            if isinstance(error, NewerFormatError):
                raise RefusedError(f"{path} is from a newer keysweep; upgrade to read it") from None
            why = error.strerror if isinstance(error, OSError) else error
            raise RefusedError(f"cannot read {path}: {why}") from None

    def __init__(self, path: Path, fd: int, header: Header) -> None:
        self.path = path
        self.header = header
        self.damaged_at: int | None = None  # the first flaw that is more than a torn tail
        self._fd = fd  # -1 while it is closed
        self._absolute = path.absolute()  # the program may change its directory
        self.state = _state_of(fd)  # its size and the time of its last change
        self._end = HEADER_BYTES
        self._pieces = array("Q")  # the offsets of the intact ones

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def reopen(self) -> None:
        """What has been learnt of the file must still be true."""
        if self._fd < 0:
            with self._reading_again():
                self._fd = os.open(self._absolute, os.O_RDONLY | os.O_NONBLOCK)
                if _state_of(self._fd) != self.state:
                    raise DamageError

    def frames(self) -> Iterator[tuple[int, Frame]]:
        """Each intact frame of records with its offset. It reads on past damage where it can."""
        offset, size = HEADER_BYTES, os.fstat(self._fd).st_size
        del self._pieces[:]
        while offset < max(size, self.header.durable_bytes):
            end = None
            try:
                head = self._head(offset)
                end = offset + FRAME_HEAD_BYTES + head.length
                if head.is_piece:
                    check_body(self._body(offset, head), head.checksum)
                    self._pieces.append(offset)
                else:
                    yield offset, self._records(offset, head)
                self._end = end
            except (DamageError, OSError):
                if offset >= self.header.durable_bytes:
                    return self._refuse_second_backup(offset)
                self.damaged_at = self.damaged_at or offset
                end = end or self._next_head(offset)
                if end is None:
                    return self._refuse_second_backup(offset)
            offset = end
        return None

    def _refuse_second_backup(self, start: int) -> None:
        """What looks like a torn tail may be another backup, joined on with `cat`."""
        with suppress(OSError):
            while chunk := os.pread(self._fd, _CHUNK_BYTES + len(MAGIC), start):
                if (at := chunk.find(MAGIC)) >= 0:
                    raise RefusedError(
                        f"{self.path} holds more than one backup: a second begins at byte "
                        f"{start + at:,}. Use each on its own; `head -c {start + at}` gives the "
                        f"first, and `tail -c +{start + at + 1}` the rest"
                    )
                start += _CHUNK_BYTES

    def frame(self, offset: int) -> Frame:
        """One that `frames` has given."""
        with self._reading_again():
            return self._records(offset, self._head(offset))

    def piece(self, offset: int) -> list[bytes]:
        with self._reading_again():
            head = self._head(offset)
            return decode_piece(decompress(self._body(offset, head), head.checksum))

    @contextmanager
    def _reading_again(self) -> Iterator[None]:
        try:
            yield
        except (DamageError, OSError):
            raise FailedError(f"{self.path} has changed or become unreadable") from None

    def intact_end(self) -> int:
        """Where a run that is resumed goes on writing."""
        for _ in self.frames():
            pass
        if self.damaged_at:
            raise RefusedError(
                f"{self.path} is damaged at byte {self.damaged_at:,}; "
                f"keep it, and go on with another {opt.BACKUP} file"
            )
        return self._end

    def _next_head(self, offset: int) -> int | None:
        """Search for the frame after one whose length cannot be read."""
        start = offset + 1 + FRAME_HEAD_BYTES
        with suppress(OSError):
            while len(chunk := os.pread(self._fd, _CHUNK_BYTES + 1, start)) > 1:
                for found in re.finditer(BODY_START, chunk):
                    with suppress(DamageError):
                        self._head(head := start + found.start() - FRAME_HEAD_BYTES)
                        return head
                start += _CHUNK_BYTES
        return None

    def _head(self, offset: int) -> FrameHead:
        return decode_frame_head(os.pread(self._fd, FRAME_HEAD_BYTES, offset), offset)

    def _body(self, offset: int, head: FrameHead) -> bytes:
        return os.pread(self._fd, head.length, offset + FRAME_HEAD_BYTES)

    def _records(self, offset: int, head: FrameHead) -> Frame:
        """A big value that has lost a piece is left out, like the records of a damaged frame."""
        frame = decode_frame(self._body(offset, head), head.checksum)
        if BIG_MARK not in frame.marks:
            return frame
        whole = [at for at, payload in enumerate(frame.payloads) if self._is_whole(payload, offset)]
        if len(whole) < len(frame):
            self.damaged_at = self.damaged_at or offset
        return frame.only(whole)

    def _is_whole(self, payload: bytes, offset: int) -> bool:
        pieces = BigValue.decode(payload).pieces if payload.startswith(BIG_MARK) else ()
        return all(piece < offset and self._is_intact(piece) for piece in pieces)

    def _is_intact(self, piece: int) -> bool:
        at = bisect_left(self._pieces, piece)
        return at < len(self._pieces) and self._pieces[at] == piece


def _state_of(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
