"""Small files that are read and replaced whole, and the locks on them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import platformdirs

from keysweep.errors import RefusedError
from keysweep.spec.kinds import FilePath

MAX_BYTES = 1_000_000


def state_folder() -> Path:
    return _state_folder(*map(os.environ.get, ("KEYSWEEP_STATE_DIR", "XDG_STATE_HOME", "HOME")))


@lru_cache(1)
def _state_folder(given: str | None, *others: str | None) -> Path:
    return Path(given or platformdirs.user_state_dir("keysweep"))


def replace_file(path: Path, text: str) -> None:
    """Atomically, with mode 0600. The caller makes sure that it is the only writer."""
    draft = path.with_name(f"{path.name}.draft")
    draft.unlink(missing_ok=True)
    with open(draft, "x", encoding="utf-8", opener=open_private) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def open_private(path: FilePath, flags: int) -> int:
    return os.open(path, flags, 0o600)


def read_text(path: FilePath) -> str:
    """A file that a person has saved. The errors call it "it"."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RefusedError("it is not UTF-8; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise RefusedError("it is over 1 MB; is it the right file?")
    return text


def size_of(path: Path) -> int:
    """0 if there is no such file."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def require_creatable(path: Path) -> None:
    if not os.access(path.parent, os.W_OK | os.X_OK) or not path.parent.is_dir():
        raise RefusedError(f"cannot make {path}: its folder is missing or not writable")


def sync_folder(path: Path) -> None:
    """A new name survives a power cut only once its folder is synced."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def lock_file(path: Path) -> Iterator[bool]:
    """Yields whether it got the lock. The file exists only while the lock is held."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not try_lock(fd):
                yield False
                return
            if os.fstat(fd).st_nlink:  # else its last holder has just removed it
                try:
                    yield True
                finally:
                    path.unlink(missing_ok=True)
                return
        finally:
            os.close(fd)
