"""A password kept in a file, which may be a token that is renewed during a run."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from keysweep.errors import RefusedError

_MAX_BYTES = 65_536
_RENEWAL_S = 1.0  # how long a file may be missing or empty before the first login
_POLL_S = 0.05


def read_password_file(path: Path) -> Callable[[], str]:
    """Read the file now, and return a function that gives its current password.

    A pipe is read only once.
    """
    give_up_at = time.monotonic() + _RENEWAL_S
    while _is_missing_or_empty(path) and time.monotonic() < give_up_at:
        time.sleep(_POLL_S)
    password = _read(path)

    def current_password() -> str:
        nonlocal password
        if os.path.isfile(path):
            # During a renewal the previous password may still work. If not, the run retries.
            with suppress(RefusedError):
                password = _read(path)
        return password

    return current_password


def _is_missing_or_empty(path: Path) -> bool:
    try:
        return path.stat().st_size == 0 and path.is_file()
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line for line in file.read(_MAX_BYTES).split("\n") if line.strip()]
    except OSError as error:
        raise RefusedError(f"cannot read the password file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RefusedError("the password file is not UTF-8; save it as UTF-8") from None
    if len(lines) != 1:
        raise RefusedError("the password file must hold the password on one line, and nothing else")
    return lines[0]
