"""`--targets`: one server's URL on each line. No error quotes a line, which may hold a password."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.storage.files import read_text
from keysweep.text import show

T = TypeVar("T")

_HEADINGS = ("url", "urls", "target", "targets", "server", "servers")
_COMMENT = re.compile(r"(^|\s+)#.*")
_REST_OF_PASSWORD = re.compile(r"\s+#\S*(@|,\S*=)")  # a host or an option follows in the same word


def read_targets_file(path: FilePath, read_url: Callable[[str], T]) -> list[T]:
    where = f"{opt.TARGETS} {show(os.fsencode(path))}"
    targets: list[T] = []
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except RefusedError as error:
        raise RefusedError(f"{where}: {error}") from None
    for number, whole in enumerate(lines, 1):
        line = _COMMENT.sub("", whole)
        if _REST_OF_PASSWORD.match(whole, len(line)):
            raise RefusedError(
                f"{where}, line {number}: its # may begin a comment or be part of a password; "
                f"put a space after the #, or give the password with {opt.PASSWORD_FILE}"
            )
        if line.strip(",;") and (targets or line.lower() not in _HEADINGS):
            try:
                targets.append(read_url(line))
            except RefusedError as error:
                raise RefusedError(f"{where}, line {number}: {error}") from None
    if not targets:
        raise RefusedError(f"{where} names no server; put one URL on each line")
    return targets
