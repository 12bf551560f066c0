"""The filters that depend on a key's state. A Lua script checks them again during a change."""

import difflib
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from keysweep.errors import RefusedError
from keysweep.keys.key_template import Naming, Templates
from keysweep.spec.kinds import (
    Arguments,
    Choice,
    Duration,
    Flag,
    Key,
    Keys,
    Number,
    Option,
    Size,
    Text,
)
from keysweep.text import KeyText, show, to_bytes

Fact = Literal["type", "ttl_ms", "idle_s", "size"]

BIG_KEY_BYTES = 1 << 20
LEFT_INDEX = "no longer in the index"
SEARCH_BYTES_PER_UNIT = 256  # searching them costs about as much as one more key
# Each travels with every batch, and is looked for in every key.
_MAX_CONTENTS = 50
_MAX_CONTENT_BYTES = 4096
_TYPES = ("string", "list", "set", "zset", "hash", "stream", "vectorset", "array")
_MODULE_TYPE = re.compile(r"[\w-]{9}", re.ASCII)  # modules must name types with nine characters
_MAX_IDLE_S = 190 * 86_400  # the server's idle clock wraps at 194 days
# By its path, since `keysweep.app` must not import the client.
_LUA = files("keysweep").joinpath("client", "lua", "conditions.lua").read_bytes()


class Facts(NamedTuple):
    """What is known of a key that exists. Only the facts that were asked for mean anything."""

    type: str = ""
    ttl_ms: int = -1  # -1: it has no TTL
    idle_s: int = 0
    size: int = 0  # by MEMORY USAGE


class Columns(NamedTuple):
    """The facts of many keys, by column. One Facts for each key would slow an audit by 10%."""

    keys: list[bytes]
    type: list[str]
    ttl_ms: list[int]
    idle_s: list[int]
    size: list[int]

    def facts(self) -> list[Facts]:
        return list(map(Facts, *self[1:]))

    def only(self, rows: list[int]) -> "Columns":
        return Columns._make([column[row] for row in rows] for column in self)


class Listing(NamedTuple):
    """An index, whose keys are selected only for as long as it lists them."""

    key: bytes
    is_sorted: bool
    naming: Naming
    scores: tuple[float, float] | None = None  # a member's must lie between these

    def has(self, answer: Any) -> bool:
        """Given the answer to its `lookup` for one member."""
        low, high = self.scores or (0, 0)
        return bool(answer) and (not self.scores or low < float(answer) < high)

    def for_script(self, keys: list[bytes]) -> bytes:
        is_uniform = isinstance(self.naming, Templates) and len(self.naming.each) == 1
        around = map(self.naming.template_of, keys[:1] if is_uniform else keys)
        lengths = [b"%d %d" % (len(before), len(after)) for before, after in around]
        scores = b"%r %r" % self.scores if self.scores else b"- -"
        return b" ".join([self.lookup, scores, *lengths])

    @property
    def lookup(self) -> bytes:
        """The command that answers 0 or nil for a member that is not there."""
        return b"ZMSCORE" if self.is_sorted else b"SMISMEMBER"


@dataclass(frozen=True)
class Filter:
    """One condition. lua/conditions.lua gets its value under its option's name."""

    option: Option[Any]
    words: str  # in the description of a selection, with a place for the value
    fact: Fact | None = None  # with none, only the script can judge it
    passes: Callable[[Any, Any], bool] = operator.gt  # given that fact, and the value


def _filter(option: Option[Any], words: str, *judging: Any) -> Any:
    """It refuses, at import, a filter that the script would ignore or misread."""
    if option not in (HAS_FIELD, LACKS_FIELD, VALUE_CONTAINS, VALUE_LACKS):
        if not isinstance(option, Number | Text | Choice | Key | Flag):
            raise RefusedError(f"the filter {option.name}: a script takes one number, text or flag")
        code = re.sub("--.*", "", _LUA.decode())
        if not re.search(rf"\bfilter\.{option.name}\b", code):
            raise RefusedError(f"the filter {option.name} has no test in client/lua/conditions.lua")
    return field(default=option.default, metadata={"filter": Filter(option, words, *judging)})


def _for_lua(value: object) -> str:
    return "'" + to_bytes(value).hex() if isinstance(value, str | bytes) else str(value)


class _Type(Text):
    def check(self, value: Any, text: KeyText) -> str:
        """Redis silently matches nothing for an unknown type, so a typo must be refused here."""
        name = super().check(value, text)
        if (lowered := name.lower()) in _TYPES:
            return lowered
        meant = ["zset"] if "sort" in lowered else difflib.get_close_matches(lowered, _TYPES, 1)
        if _MODULE_TYPE.fullmatch(name) and not meant:
            return lowered
        hint = f"did you mean {meant[0]}? " if meant else ""
        raise RefusedError(
            f"unknown {self} {show(to_bytes(name))}: {hint}"
            f"Use {', '.join(_TYPES)}, or a module's type as TYPE prints it"
        )


TYPE = _Type("type", "TYPE", "Select only keys of this type, such as hash.")
NO_TTL = Flag("no_ttl", help="Select only keys that have no TTL.")
TTL_OVER = Duration[float | None](
    "ttl_over", "DURATION", "Select only keys that have a TTL longer than this, such as 7d."
)
IDLE_OVER = Duration[float | None](
    "idle_over",
    "DURATION",
    "Select only keys that nobody has read or written for this long, such as 30d.",
)
LARGER_THAN = Size(
    "larger_than", "SIZE", "Select only keys that use more memory than this, such as 10MB."
)
HAS_FIELD = Keys("has_field", "FIELD", "Select only hashes that have this field. Can be repeated.")
LACKS_FIELD = Keys(
    "lacks_field", "FIELD", "Select only hashes that do not have this field. Can be repeated."
)
VALUE_CONTAINS = Keys(
    "value_contains",
    "TEXT",
    "Select only strings whose value contains this exact text. Can be repeated.",
)
VALUE_LACKS = Keys(
    "value_lacks",
    "TEXT",
    "Select only strings whose value does not contain this exact text. Can be repeated.",
)


@dataclass(frozen=True)
class Conditions:
    """The command line, plans, previews and the scripts' arguments all go by these fields."""

    type: str | None = _filter(TYPE, "of type {}", "type", operator.eq)
    no_ttl: bool = _filter(NO_TTL, "with no TTL", "ttl_ms", lambda ms, _: ms < 0)
    ttl_over: float | None = _filter(
        TTL_OVER, "with a TTL over {:,.10g} s", "ttl_ms", lambda ms, seconds: ms > seconds * 1000
    )
    idle_over: float | None = _filter(IDLE_OVER, "idle for over {:,.10g} s", "idle_s")
    larger_than: int | None = _filter(LARGER_THAN, "larger than {:,} bytes", "size")
    # What a key holds. These come with its type.
    has_field: tuple[bytes, ...] = _filter(HAS_FIELD, "with the field {}")
    lacks_field: tuple[bytes, ...] = _filter(LACKS_FIELD, "without the field {}")
    value_contains: tuple[bytes, ...] = _filter(VALUE_CONTAINS, "containing {}")
    value_lacks: tuple[bytes, ...] = _filter(VALUE_LACKS, "not containing {}")

    listed_in: Listing | None = None  # for a change, where one script can reach index and key
    is_compared: bool = False  # for a change where none can: its script gets each key's digest
    as_of_ms: int | None = None  # for a snapshot: the Unix time from which TTLs count

    @classmethod
    def of(cls, arguments: Arguments) -> "Conditions":
        if _OPTIONS.isdisjoint(arguments.values):
            return _NONE  # with all that it has worked out before
        given = {each.option.name: arguments[each.option] for each in FILTERS}
        if given["has_field"] or given["lacks_field"]:
            given["type"] = given["type"] or "hash"
        elif given["value_contains"] or given["value_lacks"]:
            given["type"] = given["type"] or "string"
        return cls(**given)

    def __post_init__(self) -> None:
        if self.no_ttl and self.ttl_over is not None:
            raise RefusedError(f"no key passes both {NO_TTL} and {TTL_OVER}; run them one by one")
        if (self.idle_over or 0) > _MAX_IDLE_S:
            raise IDLE_OVER.refusal(
                "can be 190d at most, because a server's idle clock wraps around; "
                "use a shorter period"
            )
        if self.has_field or self.lacks_field or self.texts:
            self._check_contents()

    def _check_contents(self) -> None:
        if len(self.contents) > _MAX_CONTENTS:
            raise RefusedError(f"a selection may look for {_MAX_CONTENTS} fields or texts at most")
        for option, text in self.contents:
            if len(text) > _MAX_CONTENT_BYTES:
                raise option.refusal(f"may be {_MAX_CONTENT_BYTES:,} bytes long at most")
            needed = "hash" if option in (HAS_FIELD, LACKS_FIELD) else "string"
            if self.type not in (None, needed):
                raise option.refusal(
                    f"is for keys of type {needed}, and another filter asks for type "
                    f"{self.type}, so no key passes both; run them one by one"
                )
        wanted, unwanted = self.has_field + self.value_contains, self.lacks_field + self.value_lacks
        if both := [text for text in wanted if text in unwanted]:
            raise RefusedError(f"no key both has and lacks {show(both[0])}; remove one filter")

    @cached_property
    def given(self) -> list[tuple[Filter, Any]]:
        """Each filter that is set, with its value; once for each, if it has several."""
        values = ((each, getattr(self, each.option.name)) for each in FILTERS)
        return [
            (each, one)
            for each, value in values
            if value is not None and value is not False
            for one in (value if each.option.repeats else [value])
        ]

    @property
    def contents(self) -> list[tuple[Option[Any], bytes]]:
        """Each field or text that is looked for, after its option."""
        return [(each.option, text) for each, text in self.given if each.option.repeats]

    @property
    def script_option(self) -> Option[Any] | None:
        """A filter that only a script can judge, to name in a message."""
        return next((each.option for each, _ in self.given if not each.fact), None)

    @property
    def texts(self) -> tuple[bytes, ...]:
        """Those that a string is searched for."""
        return self.value_contains + self.value_lacks

    @property
    def has_prechecks(self) -> bool:
        """Whether a key whose facts pass may still be ruled out, or skipped."""
        return self.idle_over is not None or bool(self.script_option)

    @property
    def has_filters(self) -> bool:
        """Whether a script has anything to check."""
        return bool(self.given or self.listed_in or self.is_compared)

    @cached_property
    def needs(self) -> frozenset[Fact]:
        return frozenset(each.fact for each, _ in self.given if each.fact)

    def passes(self, facts: Facts) -> bool:
        for each, value in self.given:
            if each.fact and not each.passes(getattr(facts, each.fact), value):
                return False
        return True

    @property
    def words(self) -> list[str]:
        shown = ((each, show(v) if isinstance(v, bytes) else v) for each, v in self.given)
        return [each.words.format(value) for each, value in shown]

    @cached_property
    def _script_arguments(self) -> tuple[bytes, bytes]:
        simple = [(each.option, value) for each, value in self.given if not each.option.repeats]
        filters = " ".join(f"{option.name}={_for_lua(value)}" for option, value in simple).encode()
        filters += b" as_of_ms=%d" % self.as_of_ms if self.as_of_ms else b""
        contents = b"".join(
            b" %b%d:%b" % (b"-" if "lacks" in name else b"+", len(text), text)
            for name, text in sorted({(option.name, text) for option, text in self.contents})
        )
        return filters, contents

    def arguments_with(self, longest_search: int, listing: bytes = b"") -> tuple[bytes, ...]:
        """As lua/conditions.lua reads them. A string that is longer than that does not pass."""
        filters, contents = self._script_arguments
        return filters, b"%b %d" % (contents, longest_search) if self.texts else contents, listing

    def keys_and_filters(
        self, keys: list[bytes], longest_search: int, digests: bytes = b""
    ) -> tuple[bytes | int, ...]:
        """What follows the source in an EVAL of a script that starts with lua/conditions.lua."""
        if not (index := self.listed_in):
            return (len(keys), *keys, *self.arguments_with(longest_search, digests))
        arguments = self.arguments_with(longest_search, index.for_script(keys))
        return (len(keys) + 1, *keys, index.key, *arguments)

    @cached_property
    def identity(self) -> tuple[bytes, ...]:
        """Part of a checkpoint's name. So these five keep their form, and any others follow."""
        ttl_over_ms = None if self.ttl_over is None else self.ttl_over * 1000
        five = (self.type, self.no_ttl or None, ttl_over_ms, self.idle_over, self.larger_than)
        type, *rest = (b"" if value is None else str(value).encode() for value in five)
        known = (TYPE, NO_TTL, TTL_OVER, IDLE_OVER, LARGER_THAN, *dict(self.contents))
        others = [f"{f.option.name}={value}" for f, value in self.given if f.option not in known]
        return (type + self._script_arguments[1], *rest, *map(to_bytes, others))


FILTERS: list[Filter] = [each.metadata["filter"] for each in fields(Conditions) if each.metadata]
_OPTIONS = {each.option for each in FILTERS}
_NONE = Conditions()
