"""`--targets`: one server's URL on each line. No error quotes a line, which may hold a password."""

import re
from collections.abc import Callable
from typing import TypeVar

from keysweep.errors import RefusedError, refusals_about
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.storage.files import read_text
from keysweep.text import show_path

T = TypeVar("T")

_HEADINGS = ("url", "urls", "target", "targets", "server", "servers")
_COMMENT = re.compile(r"(^|\s+)#.*")
_REST_OF_PASSWORD = re.compile(r"\s+#\S*(@|,\S*=)")  # a host or an option follows in the same word


def read_targets_file(path: FilePath, read_url: Callable[[str], T]) -> list[T]:
    where = f"{opt.TARGETS} {show_path(path)}"
    targets: list[T] = []
    with refusals_about(where):
        lines = [line.strip() for line in read_text(path).split("\n")]
    for number, whole in enumerate(lines, 1):
        line = _COMMENT.sub("", whole)
        with refusals_about(f"{where}, line {number}"):
            if _REST_OF_PASSWORD.match(whole, len(line)):
                raise RefusedError(
                    "its # may begin a comment or be part of a password; "
                    f"put a space after the #, or give the password with {opt.PASSWORD_FILE}"
                )
            if line.strip(",;") and (targets or line.lower() not in _HEADINGS):
                targets.append(read_url(line))
    if not targets:
        raise RefusedError(f"{where} names no server; put one URL on each line")
    return targets
