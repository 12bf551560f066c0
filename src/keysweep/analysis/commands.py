"""The commands that findings suggest, quoted for a POSIX shell and selecting only their keys.

People paste them unread. So one that changes keys is never based on the keys' names alone, and
stays inside one literal namespace. Otherwise the command lists the keys.
"""

import os
import re
import secrets
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from keysweep import units
from keysweep.analysis.key_stats import Leaf, Usage
from keysweep.keys.conditions import Conditions
from keysweep.keys.folding import ends_of
from keysweep.keys.glob import Glob, any_of
from keysweep.keys.selection import Selection
from keysweep.keys.shape_patterns import glob_of, is_glob_exact, may_select, regex_of
from keysweep.keys.shapes import Shape
from keysweep.spec import options as opt
from keysweep.spec.kinds import Size
from keysweep.text import quote, show

MAX_SHAPES = 20  # more make a command that nobody can check
_MAX_LENGTH = 4000
_MAX_EXCLUDES = 3
NO_NAMESPACE = (
    "No one namespace holds all these keys, and a change could reach unrelated ones, so the "
    "command only lists them."
)


@dataclass(frozen=True)
class KeyPatterns:
    """Selects the keys that match one of the globs and also the regex."""

    globs: tuple[bytes, ...]
    regex: bytes
    needs_regex: bool = True  # False: the globs alone select the same keys
    separator: bytes = b":"
    shapes: tuple[Shape[Usage], ...] = ()  # if it stands for just these
    excludes: Sequence[bytes] = ()  # from the globs, where they need no regex

    @property
    def namespace(self) -> bytes | None:
        """The literal start that all the globs share, such as `user:`, if it is a namespace."""
        first, *others = {_namespace_of(Glob.parse(text), self.separator) for text in self.globs}
        return None if others else first


def _namespace_of(glob: Glob, separator: bytes) -> bytes | None:
    # Django's keys start with an empty segment, so the version after it is the namespace.
    end = glob.prefix.find(separator, len(separator) if glob.prefix.startswith(separator) else 0)
    if end > 0:
        return glob.prefix[: end + len(separator)]
    if glob.is_literal:
        return glob.prefix
    # `celery-task-meta-*` has one with another separator, but `tenant-*:cart` spans many.
    is_delimited = re.search(rb"[a-zA-Z][-_.|/#=:]\Z", glob.prefix)
    return glob.prefix if is_delimited and separator not in glob.text else None


def anchored(regex: bytes) -> bytes:
    has_dot = re.search(rb"(?<!\\)\.", regex)
    return b"(?s:^%s\\Z)" % regex if has_dot else b"^%s\\Z" % regex


def patterns_for(shapes: Sequence[Shape[Usage]], *, below: bool = False) -> KeyPatterns | None:
    if not 0 < len(shapes) <= MAX_SHAPES:
        return None
    regexes = [regex_of(shape, below=below) for shape in shapes]
    return KeyPatterns(
        tuple(dict.fromkeys(glob_of(shape, below=below) for shape in shapes)),
        anchored(regexes[0] if len(regexes) == 1 else b"(?:%s)" % b"|".join(regexes)),
        needs_regex=not all(map(is_glob_exact, shapes)),
        separator=shapes[0].separator,
        shapes=() if below else tuple(shapes),
    )


class Commands:
    """Writes commands that never select a key outside the audited selection."""

    def __init__(
        self, audited: Selection, seen: Sequence[Leaf] = (), *, saw_all: bool = False
    ) -> None:
        """With the shapes that were `seen`, most commands need no regex."""
        self._audited, self._saw_all = audited, saw_all
        self._seen = sorted(seen, key=lambda leaf: ends_of(leaf[0].text)[0])
        self._heads = [ends_of(shape.text)[0] for shape, _ in self._seen]

    def advise(
        self,
        operation: str,
        keys: KeyPatterns | None,
        options: Sequence[str] = (),
        narrowed: Conditions | None = None,
        *,
        doubt: str | None,
    ) -> tuple[str, str | None]:
        """For a change that the user has not asked for: why it only lists, if so, and the command.

        `doubt` is a clause that says why the change may be wrong.
        """
        if trust := self._trust(operation):
            doubt = doubt or "Keys that are in use can look idle"
        if keys and not self._saw_all:  # a sample can miss a `session:config`, which must stay
            keys = replace(keys, shapes=())
        command = self.write("scan" if doubt else operation, keys, options, narrowed)
        if keys is None or command is None:
            return f" {doubt}." if doubt else "", None
        if keys.namespace is None:
            return f" {doubt}. {NO_NAMESPACE}" if doubt else f" {NO_NAMESPACE}", command
        if not doubt:
            return "", command
        more = [*options, *trust, *(["--backup", "FILE"] if self._needs_backup(operation) else [])]
        return (
            f" {doubt}, so the command only lists them. If none of them is meant to stay, run "
            f"it again with `{operation}` in place of `scan`, and add `{shlex.join(more)}`."
        ), command

    def write(
        self,
        operation: str,
        keys: KeyPatterns | None,
        options: Sequence[str] = (),
        narrowed: Conditions | None = None,
    ) -> str | None:
        audited = self._audited
        if keys is None or not isinstance(audited.keys_from, str | os.PathLike | None):
            return None
        if audited.where:
            return None  # no option stands for it, so the command would select more keys
        if audited.keys_from is not None and not os.path.isfile(audited.keys_from):
            return None  # a pipe cannot be read again
        namespace = keys.namespace
        if namespace is None or operation == "scan":
            operation, options = "scan", ()
        elif self._needs_backup(operation):  # the file must be new, in each database
            backup = f"{operation}-{secrets.token_hex(4)}.ksb"
            options = [*options, *self._trust(operation), "--backup", backup]
        excludes = (
            self._excludes(keys, narrowed or Conditions()) if keys.needs_regex else keys.excludes
        )
        globs, regex = keys.globs, keys.regex if excludes is None else b""
        if not all(map(self._is_audited, globs)):
            if all(glob.prefix.startswith(namespace or b"") for glob in audited.globs):
                globs, regex = tuple(glob.text for glob in audited.globs), keys.regex
            else:  # the audited globs are wider, so they go into the regex
                within = anchored(b"(?:%s)" % any_of(audited.globs).pattern)
                regex = _match_both(within, regex) if regex else within
        if audited.regex:
            regex = _match_both(audited.regex, regex) if regex else audited.regex
        # Brackets keep a pattern from being read as an option or a URL.
        names = [
            (b"", re.sub(rb"\A(-|(?=(?:rediss?|valkeys?|unix)://).)", rb"[\1]", g)) for g in globs
        ]
        names += [(b"--exclude=", text) for text in (*audited.excludes, *(excludes or ()))]
        names += [(b"--index=", audited.index)] if audited.index else []
        names += [(b"--index-template=", each.text) for each in audited.index_templates]
        names += [(b"--id-pattern=", each.text) for each in audited.id_patterns]
        names += [(f"{o.flag}=".encode(), text) for o, text in audited.conditions.contents]
        words = ["keysweep", operation, *_as_arguments(names)]
        if regex:
            printable = re.sub(rb"[^ -~]", lambda found: b"\\x%02x" % found[0][0], regex)
            words += ["--regex", printable.decode()]
        if audited.keys_from is not None:
            words += ["--keys-from", os.path.abspath(audited.keys_from)]
            if audited.column is not None:
                words += ["--column", str(audited.column)]
        if audited.older_than:
            age = opt.OLDER_THAN.as_text(audited.older_than)
            words += ["--older-than", age, "--score-unit", audited.score_unit]
        words += _filter_options(_combined(audited.conditions, narrowed or Conditions()))
        command = shlex.join([*words, *options])
        return command if len(command) <= _MAX_LENGTH and command.isprintable() else None

    def _excludes(self, keys: KeyPatterns, only: Conditions) -> list[bytes] | None:
        """The few globs, if any, that make the keys' own exact. None if it takes the regex."""
        if not (keys.shapes and self._seen):
            return None
        known, excludes = {shape.segments for shape in keys.shapes}, list[bytes]()
        for other, usage in (leaf for shape in keys.shapes for leaf in self._reached(shape.text)):
            passing = usage.amount(type=only.type, has_ttl=False if only.no_ttl else None)
            is_too_small = usage.largest.size <= (only.larger_than or -1)
            if other.segments in known or is_too_small or not passing.keys:
                continue
            takes_ours = any(may_select(other.text, shape) for shape in keys.shapes)
            if takes_ours or len(excludes) == _MAX_EXCLUDES:
                return None
            known.add(other.segments)
            excludes.append(glob_of(other))
        return excludes

    def _reached(self, template: bytes) -> Iterator[Leaf]:
        """The shapes whose keys its glob may match. They start as it does, as far as is known."""
        head, heads = ends_of(template)[0], self._heads
        for start in (head[:length] for length in range(len(head) + 1)):
            at = bisect_left(heads, start)
            while at < len(heads) and heads[at][: len(head)] == start:
                if may_select(template, self._seen[at][0]):
                    yield self._seen[at]
                at += 1

    def _trust(self, operation: str) -> list[str]:
        is_by_idle_time = self._audited.conditions.idle_over is not None
        return ["--trust-idle-time"] if operation == "expire" and is_by_idle_time else []

    def _needs_backup(self, operation: str) -> bool:
        return operation == "delete" or self._audited.conditions.idle_over is not None

    def _is_audited(self, text: bytes) -> bool:
        prefix = Glob.parse(text).prefix
        starts = (glob.prefix for glob in self._audited.globs if glob.text == glob.prefix + b"*")
        return prefix.startswith(tuple(starts))


def _match_both(theirs: bytes, ours: bytes) -> bytes:
    """Flags such as `(?i)` must come first in a regex, so they get a group of their own."""
    flags = re.match(rb"(?:\(\?([a-zA-Z]+)\))?", theirs)
    assert flags
    return b"^(?=(?s:.*?)(?%s:%s))(?s:.*?)(?:%s)" % (flags[1] or b"", theirs[flags.end() :], ours)


def _as_arguments(names: list[tuple[bytes, bytes]]) -> list[str]:
    is_plain = all(show(text) == text.decode("utf-8", "replace") for _, text in names)
    words = [option.decode() + (show(text) if is_plain else quote(text)) for option, text in names]
    return words if is_plain else [*words, "--quoted-input"]


def _combined(audited: Conditions, found: Conditions) -> Conditions:
    def strictest(name: str) -> float | None:
        given = (getattr(audited, name), getattr(found, name))
        return max((value for value in given if value is not None), default=None)

    larger_than = strictest("larger_than")
    return replace(
        audited,
        type=audited.type or found.type,
        no_ttl=audited.no_ttl or found.no_ttl,
        ttl_over=strictest("ttl_over"),
        larger_than=None if larger_than is None else int(larger_than),
    )


def _filter_options(conditions: Conditions) -> list[str]:
    simple = [(each.option, value) for each, value in conditions.given if not each.option.repeats]
    texts = (
        f"{o.flag} {units.exact_size(value)}" if isinstance(o, Size) else o.as_typed(value)
        for o, value in simple
    )
    return " ".join(texts).split()
