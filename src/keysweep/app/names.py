"""Patterns like `shop:user:{id:int}:cart`, and the names that they make.

Two inputs never give one name, because a segment holds one field at most, a field takes one type,
and each type is spelt in one way, without a colon.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import Any
from urllib.parse import quote
from uuid import UUID

from keysweep.app.owners import DECLARATIONS
from keysweep.errors import RefusedError
from keysweep.keys.glob import escape
from keysweep.keys.selection import Selection

Field = str | int | bytes | UUID

MAX_FIELD_LENGTH = 1024
_MAX_INT = 10**MAX_FIELD_LENGTH
_READABLE = r"[\w.~@+=-]"
_is_readable = re.compile(f"{_READABLE}+", re.ASCII).fullmatch
_ESCAPED = f"(?:(?:{_READABLE}|%[0-9A-F]{{2}})+|%)"
_TOO_LONG = f"a field of a key may be {MAX_FIELD_LENGTH:,} characters long at most; hash it first"


def _spell_bytes(value: bytes) -> str:
    # An empty field is not left empty: it would turn off a hash tag that is written round it.
    return quote(value, safe="@+=") or "%"


def _spell_text(value: str) -> str:
    return value if _is_readable(value) else _spell_bytes(value.encode("utf-8", "surrogatepass"))


@dataclass(frozen=True)
class _Kind:
    type: type
    spell: Callable[[Any], str]
    regex: str


_KINDS = {
    "str": _Kind(str, _spell_text, _ESCAPED),
    "int": _Kind(int, int.__repr__, "(?:0|-?[1-9][0-9]*)"),
    "bytes": _Kind(bytes, _spell_bytes, _ESCAPED),
    "uuid": _Kind(UUID, UUID.__str__, "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
}
# A time in microseconds. `app:v1:` is somebody's API version, and was never a generation.
_GENERATION = _Kind(int, int.__repr__, "[1-9][0-9]{15}")


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: dict[str, _Kind] = {}
        self._literals = [""]  # one before each field, and one after the last
        if not (isinstance(text, str) and re.fullmatch("[!-~]+", text)):
            raise self._bad("it must be printable ASCII text without spaces")
        try:
            parts = list(Formatter().parse(text))
        except ValueError:
            raise self._bad("a brace is unmatched; write those of a hash tag twice") from None
        for literal, field, kind, conversion in parts:
            self._literals[-1] += literal
            if field is None:
                continue
            if not field.isidentifier() or conversion or (kind or "str") not in _KINDS:
                raise self._bad("write a field as {name}, {name:int}, {name:bytes} or {name:uuid}")
            if field in self.fields:
                raise self._bad(f"it has the field {field} twice")
            if self.fields and ":" not in self._literals[-1]:
                raise self._bad("two fields could run into each other; put a colon between them")
            self.fields[field] = _KINDS[kind or "str"]
            self._literals.append("")
        if not "".join(self._literals).strip(":{}"):
            raise self._bad("it would take in other keys; give it a word of its own")
        self._parts = list(zip(self.fields, self._literals[1:], strict=True))
        self._is_internal = False

    @classmethod
    def of_entries(cls, namespace: str, pattern: "Pattern") -> "Pattern":
        """The whole keys of a cache's entries."""
        field = "generation"
        while field in pattern.fields:
            field += "_"
        entries = cls(f"{namespace}:v{{{field}:int}}:{pattern.text}")
        entries.fields[field] = _GENERATION
        return entries

    def declare(self, *, is_internal: bool = False) -> "Pattern":
        """From now on other patterns keep off its keys. Internal are an index's and a cache's."""
        self._is_internal = is_internal
        DECLARATIONS.add(self)
        return self

    def _bad(self, why: str) -> RefusedError:
        return RefusedError(f"bad template {self.text!r}: {why}")

    def name(self, values: Mapping[str, Field]) -> str:
        return self._owned(self.fill(values))

    def name_among(self, values: Mapping[str, Field]) -> str:
        """The name, from values that are known to hold its fields and may hold others."""
        return self._owned(self._joined(values))

    def fill(self, values: Mapping[str, Field]) -> str:
        """The text alone, for a pattern that is only the end of a key."""
        if values.keys() != self.fields.keys():
            raise self._wrong_fields(values)
        return self._joined(values)

    def _owned(self, key: str) -> str:
        for text, keys in DECLARATIONS.above(self).items():
            if keys.fullmatch(key):
                raise RefusedError(
                    f"with these fields, {self.text} would make a key that belongs to {text}; "
                    "give one of them another segment"
                )
        return key

    def _joined(self, values: Mapping[str, Field]) -> str:
        pieces = [self._literals[0]]
        for field, literal in self._parts:
            pieces += self._spell(field, values[field]), literal
        return "".join(pieces)

    def _wrong_fields(self, values: Mapping[str, Field]) -> RefusedError:
        wanted, given = (", ".join(names) or "none" for names in (self.fields, values))
        return RefusedError(f"the fields of {self.text} are: {wanted}; it was given: {given}")

    def _spell(self, field: str, value: Field) -> str:
        kind = self.fields[field]
        if not isinstance(value, kind.type) or isinstance(value, bool):
            # The value stays out of the message: it can be a session token.
            raise RefusedError(
                f"the field {field} of {self.text} takes {kind.type.__name__}, not "
                f"{type(value).__name__}; convert the value, or declare the field as one of "
                f"{', '.join(_KINDS)}, as in {{{field}:int}}"
            )
        if isinstance(value, int):
            if abs(value) >= _MAX_INT:
                raise RefusedError(_TOO_LONG)
        elif not isinstance(value, UUID) and len(value) > MAX_FIELD_LENGTH:
            raise RefusedError(_TOO_LONG)
        return kind.spell(value)

    def selection(self, values: Mapping[str, Field]) -> Selection:
        """A glob's star also takes colons, so a regex holds each open field to its segment."""
        if values.keys() - self.fields.keys():
            raise self._wrong_fields(values)
        if values.keys() == self.fields.keys():
            self.name(values)  # refuses the key of another declaration
        glob, regex = self._glob_and_regex(values)
        if owned := sorted(keys.pattern for keys in DECLARATIONS.above(self).values()):
            regex = rf"(?!(?:{'|'.join(owned)})\Z){regex}"
        return Selection(glob, regex=rf"\A{regex}\Z")

    @property
    def regex(self) -> str:
        return self._glob_and_regex({})[1]

    def _glob_and_regex(self, values: Mapping[str, Field]) -> tuple[bytes, str]:
        glob, regex = escape(self._literals[0].encode()), re.escape(self._literals[0])
        for field, literal in self._parts:
            if field in values:
                literal = self._spell(field, values[field]) + literal
            else:
                glob, regex = glob + b"*", regex + self.fields[field].regex
            glob, regex = glob + escape(literal.encode()), regex + re.escape(literal)
        return glob, regex

    def outranks(self, other: "Pattern", /) -> bool:
        return self.may_collide_with(other) and self._rank > other._rank

    @property
    def _rank(self) -> tuple[list[tuple[bool, int]], bool]:
        """The first segment that differs decides: plain text, else more text round the field."""
        fixed = [(not part.kind, len(part.start + part.end)) for part in self._segments]
        return fixed, self._is_internal

    def may_collide_with(self, other: "Pattern") -> bool:
        ours, theirs = self._segments, other._segments
        return len(ours) == len(theirs) and all(map(_Segment.may_equal, ours, theirs))

    @cached_property
    def _segments(self) -> list["_Segment"]:
        kinds = iter(self.fields.values())
        parts = (segment.partition(" ") for segment in " ".join(self._literals).split(":"))
        return [_Segment(start, next(kinds) if gap else None, end) for start, gap, end in parts]


@dataclass(frozen=True)
class _Segment:
    start: str
    kind: _Kind | None
    end: str

    def may_equal(self, other: "_Segment") -> bool:
        if not self.kind:
            return other.may_equal(self) if other.kind else self.start == other.start
        if not other.kind:
            regex = re.escape(self.start) + self.kind.regex + re.escape(self.end)
            return bool(re.fullmatch(regex, other.start))
        starts, ends = zip(self.start, other.start), zip(self.end[::-1], other.end[::-1])  # noqa: B905
        return all(ours == theirs for ours, theirs in (*starts, *ends))
