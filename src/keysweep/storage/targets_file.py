"""`--targets`: one server's URL on each line. No error quotes a line, which may hold a password."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

from keysweep.errors import RefusedError
from keysweep.keys.quoting import show
from keysweep.storage.files import FilePath, read_text

T = TypeVar("T")

_HEADINGS = ("url", "urls", "target", "targets", "server", "servers")
_COMMENT = re.compile(r"(^|\s+)#.*")
_REST_OF_PASSWORD = re.compile(r"\s+#\S*(@|,\S*=)")  # a host or an option follows in the same word


def read_targets_file(path: FilePath, read_url: Callable[[str], T]) -> list[T]:
    where = f"--targets {show(os.fsencode(path))}"
    targets: list[T] = []
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except RefusedError as error:
        raise RefusedError(f"{where}: {error.args[0]}") from None
    for number, whole in enumerate(lines, 1):
        line = _COMMENT.sub("", whole)
        if _REST_OF_PASSWORD.match(whole, len(line)):
            raise RefusedError(
                f"{where}, line {number}: its # may begin a comment or be part of a password; "
                "put a space after the #, or give the password with --password-file"
            )
        if line.strip(",;") and (targets or line.lower() not in _HEADINGS):
            try:
                targets.append(read_url(line))
            except RefusedError as error:
                raise RefusedError(f"{where}, line {number}: {error.args[0]}") from None
    if not targets:
        raise RefusedError(f"{where} names no server; put one URL on each line")
    return targets
