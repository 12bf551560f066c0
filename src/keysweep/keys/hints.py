"""Hints about what a selection was probably meant to be. They never change the selection."""

import difflib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from keysweep.errors import RefusedError
from keysweep.keys.conditions import Conditions
from keysweep.keys.glob import Glob, any_of, common_start, escape
from keysweep.keys.selection import FEW_PATTERNS, Selection
from keysweep.keys.shapes import around_ids, group_by_shape
from keysweep.spec import options as opt
from keysweep.spec.spelling import spelt
from keysweep.text import show

_JAVA_STRING = b"\xac\xed\x00\x05t"  # followed by two bytes of length
_MAX_GLOBS = 5
_MAX_HINTS = 3


def as_argument(pattern: bytes) -> str:
    """The pattern as it must be typed in a POSIX shell, or in Python."""
    shown = show(pattern)
    if shown.startswith('"'):
        return spelt(f"--quoted-input {shlex.quote(shown)}", repr(pattern))
    return spelt("-- " if shown.startswith("-") else "", "") + shlex.quote(shown)


def too_wide(selection: Selection, matches: Mapping[bytes, float], *, exact: bool) -> list[str]:
    """Warnings for patterns like `session*`, whose star starts in the middle of a word."""
    warnings = []
    for glob in selection.named_globs[:_MAX_GLOBS]:
        stem = glob.prefix
        if glob.text != escape(stem) + b"*" or not stem[-1:].isalnum():
            continue
        taken, inside = (
            round(sum(count for key, count in matches.items() if key.startswith(start)))
            for start in (stem, stem + b":")
        )
        wide, narrow = as_argument(glob.text), as_argument(escape(stem) + b":*")
        if 0 < inside < taken:
            share = f"{inside:,} of these {taken:,}" if exact else "the keys inside it"
            warnings.append(f"{wide} reaches beyond one namespace: {narrow} matches only {share}.")
        elif inside and not exact:
            warnings.append(
                f"{wide} would also match a key such as {show(stem + b'_other')}, and a sample "
                f"can miss rare ones. {narrow} matches only the namespace seen here."
            )
    return warnings


def lacked_by_all(conditions: Conditions) -> list[str]:
    """For when the filters have ruled out no key of a sample."""
    doubt = (
        ", and that the values are not compressed or encrypted" if conditions.value_lacks else ""
    )
    return [
        f"None of the keys that were checked has {show(text)}, so {option} keeps none of them. "
        f"Make sure that it is spelt as it is stored{doubt}."
        for option, text in conditions.contents
        if "lacks" in option.name
    ]


class RecordingSelection(Selection):
    """One call's copy of a selection. It records which patterns and exclusions match no key."""

    def __init__(self, selection: Selection) -> None:
        self.__dict__.update(selection.__dict__)
        self.where = selection.where and selection.where.for_one_operation()
        self._unmatched_patterns = self.named_globs if len(self.globs) > 1 else []
        named = self.excludes if len(self.excludes) <= FEW_PATTERNS else ()
        self._unmatched_excludes = list(map(Glob.parse, named))

    def pick(self, keys: Iterable[bytes]) -> list[bytes]:
        if self._unmatched_patterns or self._unmatched_excludes:
            keys = self.matching(keys)
            self._unmatched_patterns = _matching_none(self._unmatched_patterns, keys)
            self._unmatched_excludes = _matching_none(self._unmatched_excludes, keys)
        return super().pick(keys)

    def unmatched_warnings(self, *, exact: bool) -> list[str]:
        """Warnings about those that have matched no key so far. It then stops recording."""
        nothing = "nothing" if exact else "none of the sampled keys"
        warnings = [
            f"{as_argument(glob.text)} matches {nothing}." for glob in self._unmatched_patterns
        ]
        warnings += [
            f"The exclusion {as_argument(g.text)} excludes {nothing}."
            for g in self._unmatched_excludes
        ]
        self._unmatched_patterns = self._unmatched_excludes = []
        return warnings


def _matching_none(globs: list[Glob], keys: list[bytes]) -> list[Glob]:
    return [glob for glob in globs if not any(map(any_of([glob]).fullmatch, keys))]


def near_misses(selection: Selection, sample: list[bytes]) -> list[str]:
    """Why nothing matched, judged from a sample of the keys that do exist."""
    if selection.pick(sample):
        return ["Keys match the pattern, but none of those sampled passes the filters."]
    if selection.matching(sample):
        narrowing = (
            f"{opt.EXCLUDE}, {opt.REGEX} or `where`"
            if selection.where
            else f"{opt.EXCLUDE} or {opt.REGEX}"
        )
        return [f"Keys match the pattern, but {narrowing} rules out all of those sampled."]
    hints: dict[bytes, str] = {}
    for glob in selection.named_globs[:_MAX_GLOBS]:
        for pattern, why in _guesses(glob, sample):
            if pattern not in hints and _finds_any(pattern, sample):
                hints[pattern] = f"Did you mean {as_argument(pattern)}? {why}"
    if hints or not sample:
        return list(hints.values())[:_MAX_HINTS]
    common = group_by_shape(sample[:2000])[:5]
    return ["Keys here look like " + ", ".join(map(str, common))]


def _finds_any(pattern: bytes, sample: list[bytes]) -> bool:
    try:
        glob = Glob.parse(pattern)
    except RefusedError:
        return False
    return not glob.is_open_ended and any(map(any_of([glob]).fullmatch, sample))


def _guesses(glob: Glob, sample: list[bytes]) -> Iterator[tuple[bytes, str]]:
    text = glob.text
    # A star straight after a word or a number would also match longer ones.
    yield text + (b":*" if text[-1:].isalnum() else b"*"), "A pattern must match the whole key."
    yield text.strip(b" \t\r\n'\""), "The quotes or spaces became part of the pattern."
    as_glob = re.sub(rb"\.[*+]|%", b"*", text.removeprefix(b"^").removesuffix(b"$"))
    yield as_glob, f"Patterns are globs; {opt.REGEX} takes a regular expression."
    stem = text.rstrip(b"*")
    yield escape(stem) + text[len(stem) :], "Brackets and backslashes are special in a pattern."
    if glob.prefix and text.startswith(glob.prefix):
        yield from _stored_prefixes(glob, sample)
        yield from _spellings(glob, sample)


def _stored_prefixes(glob: Glob, sample: list[bytes]) -> Iterator[tuple[bytes, str]]:
    heads = Counter(key[:at] for key in sample if (at := key.find(glob.prefix)) > 0)
    for head, _ in heads.most_common(5):
        if head.startswith(_JAVA_STRING):
            pattern = _JAVA_STRING + b"??" + _without_ids(head[len(_JAVA_STRING) + 2 :])
            yield pattern + glob.text, "These keys start with the header of Java's serialiser."
        elif not head[-1:].isalnum():
            yield _without_ids(head) + glob.text, "The client library stores them with a prefix."


def _without_ids(head: bytes) -> bytes:
    if len(around_ids(re.sub(rb"\b\d\b", b"", head))) == 1:
        return escape(head)  # a lone digit, as in Django's `:1:`, is a version, not a secret
    return b"*".join(map(escape, around_ids(head)))


def _spellings(glob: Glob, sample: list[bytes]) -> Iterator[tuple[bytes, str]]:
    words = len(re.findall(rb"[0-9a-zA-Z]+", glob.prefix))
    ending = rb"[^0-9a-zA-Z]?" if not glob.prefix[-1:].isalnum() else b""
    same_length = re.compile(rb"(?:[^0-9a-zA-Z]*+[0-9a-zA-Z]++){%d}%s" % (words, ending))
    heads = Counter(found[0] for key in sample if (found := same_length.match(key, 0, 200)))
    wanted = glob.prefix.lower()
    scored = [
        (difflib.SequenceMatcher(None, wanted, head.lower()).ratio(), head)
        for head, _ in heads.most_common(200)
        # Offering an id that differs from the one typed would leak it, and invite deleting it.
        if re.findall(rb"\d+", head) == re.findall(rb"\d+", wanted)
        and len(around_ids(head[len(common_start(wanted, head.lower())) :])) == 1
    ]
    for ratio, head in sorted(scored, reverse=True)[:2]:
        if ratio >= 0.75:
            why = "Patterns are case-sensitive." if ratio == 1 else "That is how it is spelt here."
            yield escape(head) + glob.text[len(glob.prefix) :], why
