"""Patterns like `shop:user:{id:int}:cart`, and the keys that they produce.

Two inputs never give the same key, because a segment holds one field at most, a field takes one
type, and each type is encoded in one way, without a colon.
"""

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import Any
from urllib.parse import quote
from uuid import UUID
from weakref import WeakKeyDictionary, WeakSet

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


def _encode_bytes(value: bytes) -> str:
    # An empty field is not left empty: it would turn off a hash tag that is written around it.
    return quote(value, safe="@+=") or "%"


def _encode_text(value: str) -> str:
    return value if _is_readable(value) else _encode_bytes(value.encode("utf-8", "surrogatepass"))


@dataclass(frozen=True)
class _FieldType:
    type: type
    encode: Callable[[Any], str]
    regex: str


_FIELD_TYPES = {
    "str": _FieldType(str, _encode_text, _ESCAPED),
    "int": _FieldType(int, int.__repr__, "(?:0|-?[1-9][0-9]*)"),
    "bytes": _FieldType(bytes, _encode_bytes, _ESCAPED),
    "uuid": _FieldType(UUID, UUID.__str__, "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
}
# A time in microseconds. A short number, as in `app:v1:`, is an API version instead.
_GENERATION = _FieldType(int, int.__repr__, "[1-9][0-9]{15}")


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: dict[str, _FieldType] = {}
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
            if not field.isidentifier() or conversion or (kind or "str") not in _FIELD_TYPES:
                raise self._bad("write a field as {name}, {name:int}, {name:bytes} or {name:uuid}")
            if field in self.fields:
                raise self._bad(f"it has the field {field} twice")
            if self.fields and ":" not in self._literals[-1]:
                raise self._bad("two fields could run into each other; put a colon between them")
            self.fields[field] = _FIELD_TYPES[kind or "str"]
            self._literals.append("")
        if not "".join(self._literals).strip(":{}"):
            raise self._bad("it would match other keys too; give it a word of its own")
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
        """Reserve its keys against other patterns. Those of an index or a cache are internal."""
        self._is_internal = is_internal
        _DECLARATIONS.add(self)
        return self

    def _bad(self, why: str) -> RefusedError:
        return RefusedError(f"bad template {self.text!r}: {why}")

    def key(self, values: Mapping[str, Field]) -> str:
        return self._require_owned(self.fill(values))

    def key_from_superset(self, values: Mapping[str, Field]) -> str:
        """The key, from values that include all of its fields and possibly others."""
        return self._require_owned(self._joined(values))

    def fill(self, values: Mapping[str, Field]) -> str:
        """The text alone, for a pattern that is only the end of a key."""
        if values.keys() != self.fields.keys():
            raise self._wrong_fields(values)
        return self._joined(values)

    def _require_owned(self, key: str) -> str:
        for text, keys in _DECLARATIONS.owners_of(self).items():
            if keys.fullmatch(key):
                raise RefusedError(
                    f"with these fields, {self.text} would make a key that belongs to {text}; "
                    "give one of them another segment"
                )
        return key

    def _joined(self, values: Mapping[str, Field]) -> str:
        pieces = [self._literals[0]]
        for field, literal in self._parts:
            pieces += self._encode_field(field, values[field]), literal
        return "".join(pieces)

    def _wrong_fields(self, values: Mapping[str, Field]) -> RefusedError:
        wanted, given = (", ".join(names) or "none" for names in (self.fields, values))
        return RefusedError(f"the fields of {self.text} are: {wanted}; it was given: {given}")

    def _encode_field(self, field: str, value: Field) -> str:
        kind = self.fields[field]
        if not isinstance(value, kind.type) or isinstance(value, bool):
            # The value stays out of the message: it can be a session token.
            raise RefusedError(
                f"the field {field} of {self.text} takes {kind.type.__name__}, not "
                f"{type(value).__name__}; convert the value, or declare the field as one of "
                f"{', '.join(_FIELD_TYPES)}, as in {{{field}:int}}"
            )
        if isinstance(value, int):
            if abs(value) >= _MAX_INT:
                raise RefusedError(_TOO_LONG)
        elif not isinstance(value, UUID) and len(value) > MAX_FIELD_LENGTH:
            raise RefusedError(_TOO_LONG)
        return kind.encode(value)

    def selection(self, values: Mapping[str, Field]) -> Selection:
        """A glob's star also matches colons, so a regex limits each open field to its segment."""
        if values.keys() - self.fields.keys():
            raise self._wrong_fields(values)
        if values.keys() == self.fields.keys():
            self.key(values)  # refuses the key of another declaration
        glob, regex = self._glob_and_regex(values)
        if owned := sorted(keys.pattern for keys in _DECLARATIONS.owners_of(self).values()):
            regex = rf"(?!(?:{'|'.join(owned)})\Z){regex}"
        return Selection(glob, regex=rf"\A{regex}\Z")

    @property
    def regex(self) -> str:
        return self._glob_and_regex({})[1]

    def _glob_and_regex(self, values: Mapping[str, Field]) -> tuple[bytes, str]:
        glob, regex = escape(self._literals[0].encode()), re.escape(self._literals[0])
        for field, literal in self._parts:
            if field in values:
                literal = self._encode_field(field, values[field]) + literal
            else:
                glob, regex = glob + b"*", regex + self.fields[field].regex
            glob, regex = glob + escape(literal.encode()), regex + re.escape(literal)
        return glob, regex

    def outranks(self, other: "Pattern", /) -> bool:
        """Whether both can produce some key, and that key would belong to this pattern."""
        return self.may_collide_with(other) and self._rank > other._rank

    @property
    def _rank(self) -> tuple[list[tuple[bool, int]], bool]:
        """The first segment that differs decides: plain text, else more text around the field."""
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
    kind: _FieldType | None
    end: str

    def may_equal(self, other: "_Segment") -> bool:
        if not self.kind:
            return other.may_equal(self) if other.kind else self.start == other.start
        if not other.kind:
            regex = re.escape(self.start) + self.kind.regex + re.escape(self.end)
            return bool(re.fullmatch(regex, other.start))
        starts, ends = zip(self.start, other.start), zip(self.end[::-1], other.end[::-1])  # noqa: B905
        return all(ours == theirs for ours, theirs in (*starts, *ends))


Owners = dict[str, re.Pattern[str]]  # a regex for each owner's keys, by its pattern's text


class _Declarations:
    """Every declared pattern, to decide which one owns a key that several of them can produce.

    This is global, and not part of a store, because selections are made without a store. A pattern
    counts for as long as the program holds a reference to it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: WeakSet[Pattern] = WeakSet()
        # Each entry has the number of declarations, which shows when one has been collected.
        self._cache: WeakKeyDictionary[Pattern, tuple[int, Owners]] = WeakKeyDictionary()

    def add(self, pattern: Pattern) -> None:
        with self._lock:
            self._all.add(pattern)
            self._cache = WeakKeyDictionary()

    def owners_of(self, pattern: Pattern) -> Owners:
        """The other patterns that own some of the keys that this one can produce."""
        cached = self._cache.get(pattern)
        if cached is None or cached[0] != len(self._all):
            with self._lock:
                others = list(self._all)
                owners = {o.text: re.compile(o.regex, re.A) for o in others if o.outranks(pattern)}
                cached = self._cache[pattern] = len(others), owners
        return cached[1]


_DECLARATIONS = _Declarations()
