"""Commands that a person can paste into a POSIX shell, and that select exactly what was found."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keysweep.analysis.usage import Usage
from keysweep.keys.conditions import Conditions
from keysweep.keys.glob import Glob
from keysweep.keys.quoting import quote, show
from keysweep.keys.selection import Selection
from keysweep.keys.shape_patterns import glob_of, is_glob_exact, regex_of
from keysweep.keys.shapes import Shape

MAX_SHAPES = 20  # more make a command that nobody can check
_MAX_LENGTH = 4000


@dataclass(frozen=True)
class Keys:
    """The names that match a glob, and in which the regex is found."""

    globs: tuple[bytes, ...]
    regex: bytes
    needs_regex: bool = True  # else the globs alone say the same


def whole_name(regex: bytes) -> bytes:
    has_dot = re.search(rb"(?<!\\)\.", regex)
    return b"(?s:^%s\\Z)" % regex if has_dot else b"^%s\\Z" % regex


def keys_of(shapes: Sequence[Shape[Usage]], *, below: bool = False) -> Keys | None:
    if not 0 < len(shapes) <= MAX_SHAPES:
        return None
    regexes = [regex_of(shape, below=below) for shape in shapes]
    return Keys(
        tuple(dict.fromkeys(glob_of(shape, below=below) for shape in shapes)),
        whole_name(regexes[0] if len(regexes) == 1 else b"(?:%s)" % b"|".join(regexes)),
        needs_regex=not all(map(is_glob_exact, shapes)),
    )


class Commands:
    """They stay inside what was audited."""

    def __init__(self, audited: Selection) -> None:
        self._audited = audited

    def write(
        self,
        verb: str,
        keys: Keys | None,
        options: Sequence[str] = (),
        narrowed: Conditions | None = None,
    ) -> str | None:
        audited = self._audited
        if keys is None or not isinstance(audited.keys_from, str | os.PathLike | None):
            return None
        if audited.keys_from is not None and not os.path.isfile(audited.keys_from):
            return None  # a pipe cannot be read again
        globs, regex = keys.globs, keys.regex if keys.needs_regex else b""
        if not all(map(self._is_inside, globs)):
            globs, regex = tuple(glob.text for glob in audited.globs), keys.regex
        if audited.regex:
            regex = _both(audited.regex, regex) if regex else audited.regex
        names = [
            (b"", re.sub(rb"\A(-|(?=(?:rediss?|valkeys?|unix)://).)", rb"[\1]", g)) for g in globs
        ]
        names += [(b"--exclude=", text) for text in audited.excludes]
        names += [(b"--index=", audited.index)] if audited.index else []
        words = ["keysweep", verb, *_typed(names)]
        if regex:
            printable = re.sub(rb"[^ -~]", lambda found: b"\\x%02x" % found[0][0], regex)
            words += ["--regex", printable.decode()]
        if audited.keys_from is not None:
            words += ["--keys-from", os.path.abspath(audited.keys_from)]
            words += ["--column", str(audited.column)] * (audited.column is not None)
        words += _filters(_together(audited.conditions, narrowed or Conditions()))
        if verb != "scan" and any(not text or Glob.parse(text).is_open_ended for text in globs):
            words.append("--all")
        command = shlex.join([*words, *options])
        return command if len(command) <= _MAX_LENGTH and command.isprintable() else None

    def _is_inside(self, text: bytes) -> bool:
        prefix = Glob.parse(text).prefix
        starts = (glob.prefix for glob in self._audited.globs if glob.text == glob.prefix + b"*")
        return prefix.startswith(tuple(starts))


def _both(theirs: bytes, ours: bytes) -> bytes:
    """Flags such as `(?i)` must come first in a regex, so they get a group of their own."""
    flags = re.match(rb"(?:\(\?([a-zA-Z]+)\))?", theirs)
    assert flags
    return b"^(?=(?s:.*?)(?%s:%s))(?s:.*?)(?:%s)" % (flags[1] or b"", theirs[flags.end() :], ours)


def _typed(names: list[tuple[bytes, bytes]]) -> list[str]:
    is_plain = all(show(text) == text.decode("utf-8", "replace") for _, text in names)
    words = [option.decode() + (show(text) if is_plain else quote(text)) for option, text in names]
    return words + ["--quoted-input"] * (not is_plain)


def _together(audited: Conditions, found: Conditions) -> Conditions:
    def most(name: str) -> float | None:
        given = (getattr(audited, name), getattr(found, name))
        return max((value for value in given if value is not None), default=None)

    larger_than = most("larger_than")
    return replace(
        audited,
        type=audited.type or found.type,
        no_ttl=audited.no_ttl or found.no_ttl,
        ttl_over=most("ttl_over"),
        larger_than=None if larger_than is None else int(larger_than),
    )


def _filters(conditions: Conditions) -> list[str]:
    words = ["--type", conditions.type] if conditions.type else []
    words += ["--no-ttl"] * conditions.no_ttl
    for option, seconds in (("ttl", conditions.ttl_over), ("idle", conditions.idle_over)):
        if seconds is not None:
            words += [f"--{option}-over", f"{seconds:f}".rstrip("0").removesuffix(".") + "s"]
    if conditions.larger_than is not None:
        words += ["--larger-than", str(conditions.larger_than)]
    return words
