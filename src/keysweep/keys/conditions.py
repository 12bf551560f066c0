"""The filters that depend on a key's state. A Lua script checks them again during a change."""

import difflib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from keysweep.errors import RefusedError
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.quoting import show, to_bytes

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
    template: KeyTemplate

    @property
    def lookup(self) -> bytes:
        """The command that answers 0 or nil for a member that is not there."""
        return b"ZMSCORE" if self.is_sorted else b"SMISMEMBER"


@dataclass(frozen=True)
class Conditions:
    type: str | None = None
    no_ttl: bool = False
    ttl_over: float | None = None
    idle_over: float | None = None
    larger_than: int | None = None
    # What a key holds. These come with its type, and only a script can judge them.
    has_field: tuple[bytes, ...] = ()
    lacks_field: tuple[bytes, ...] = ()
    value_contains: tuple[bytes, ...] = ()
    value_lacks: tuple[bytes, ...] = ()
    is_absent: bool = False  # for --dangling, and never with another filter
    listed_in: Listing | None = None  # for a change, where one script can reach index and key

    def __post_init__(self) -> None:
        for name in ("ttl_over", "idle_over", "larger_than"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise RefusedError(f"--{name.replace('_', '-')} cannot be negative; give 0 or more")
        if self.no_ttl and self.ttl_over is not None:
            raise RefusedError("no key passes both --no-ttl and --ttl-over; run them one by one")
        if (self.idle_over or 0) > _MAX_IDLE_S:
            raise RefusedError(
                "--idle-over can be 190d at most, because a server's idle clock wraps around; "
                "use a shorter period"
            )
        self._check_contents()

    def _check_contents(self) -> None:
        if len(self.contents) > _MAX_CONTENTS:
            raise RefusedError(f"a selection may look for {_MAX_CONTENTS} fields or texts at most")
        for option, text in self.contents:
            if not text:
                raise RefusedError(f"{option} is empty (an unset shell variable?); give it a value")
            if len(text) > _MAX_CONTENT_BYTES:
                raise RefusedError(f"{option} may be {_MAX_CONTENT_BYTES:,} bytes long at most")
            needed = "hash" if option.endswith("field") else "string"
            if self.type not in (None, needed):
                raise RefusedError(
                    f"{option} is for keys of type {needed}, and another filter asks for type "
                    f"{self.type}, so no key passes both; run them one by one"
                )
        wanted, unwanted = self.has_field + self.value_contains, self.lacks_field + self.value_lacks
        if both := [text for text in wanted if text in unwanted]:
            raise RefusedError(f"no key both has and lacks {show(both[0])}; remove one filter")

    @property
    def contents(self) -> list[tuple[str, bytes]]:
        """Each field or text that is looked for, after its option."""
        options = {
            "--has-field": self.has_field,
            "--lacks-field": self.lacks_field,
            "--value-contains": self.value_contains,
            "--value-lacks": self.value_lacks,
        }
        return [(option, text) for option, texts in options.items() for text in texts]

    @property
    def content_option(self) -> str | None:
        """One of those options, to name in a message."""
        return next((option for option, _ in self.contents), None)

    @property
    def texts(self) -> tuple[bytes, ...]:
        """Those that a string is searched for."""
        return self.value_contains + self.value_lacks

    @property
    def has_prechecks(self) -> bool:
        """Whether a key whose facts pass may still be ruled out, or skipped."""
        return self.idle_over is not None or bool(self.contents) or self.is_absent

    @property
    def needs(self) -> frozenset[Fact]:
        asked: dict[Fact, bool] = {
            "type": self.type is not None,
            "ttl_ms": self.no_ttl or self.ttl_over is not None,
            "idle_s": self.idle_over is not None,
            "size": self.larger_than is not None,
        }
        return frozenset(fact for fact, is_asked in asked.items() if is_asked)

    def passes(self, facts: Facts) -> bool:
        return (
            (self.type is None or facts.type == self.type)
            and not (self.no_ttl and facts.ttl_ms >= 0)
            and (self.ttl_over is None or facts.ttl_ms > self.ttl_over * 1000)
            and (self.idle_over is None or facts.idle_s > self.idle_over)
            and (self.larger_than is None or facts.size > self.larger_than)
        )

    @cached_property
    def script_arguments(self) -> tuple[bytes, ...]:
        """As lua/conditions.lua reads them. They are also part of a checkpoint's name."""
        ttl_over_ms = None if self.ttl_over is None else self.ttl_over * 1000
        values = (self.type, self.no_ttl or None, ttl_over_ms, self.idle_over, self.larger_than)
        type, *others = (b"" if value is None else str(value).encode() for value in values)
        for option, text in sorted(set(self.contents)):
            type += b" %b%d:%b" % (b"-" if "lacks" in option else b"+", len(text), text)
        if index := self.listed_in:
            before, after = index.template.before, index.template.after
            others[0] += b" %b %d %d" % (index.lookup, len(before), len(after))
        return (type, *others)

    @property
    def has_filters(self) -> bool:
        """Whether a script has anything to check."""
        return any(self.script_arguments)

    def keys_and_filters(self, keys: list[bytes], longest_search: int) -> tuple[bytes | int, ...]:
        """What follows the source in an EVAL of a script that starts with lua/conditions.lua."""
        declared = [*keys, self.listed_in.key] if self.listed_in else keys
        return (len(declared), *declared, *self.arguments_with(longest_search))

    def arguments_with(self, longest_search: int) -> tuple[bytes, ...]:
        """A string that is longer than that is not searched, and does not pass."""
        arguments = self.script_arguments
        if not self.texts:
            return arguments
        return (b"%b %d" % (arguments[0], longest_search), *arguments[1:])

    @property
    def words(self) -> list[str]:
        words = []
        if self.type:
            words.append(f"of type {self.type}")
        if self.no_ttl:
            words.append("with no TTL")
        for value, text in (
            (self.ttl_over, "with a TTL over {:,.10g} s"),
            (self.idle_over, "idle for over {:,.10g} s"),
            (self.larger_than, "larger than {:,} bytes"),
        ):
            if value is not None:
                words.append(text.format(value))
        for texts, start in (
            (self.has_field, "with the field"),
            (self.lacks_field, "without the field"),
            (self.value_contains, "containing"),
            (self.value_lacks, "not containing"),
        ):
            words += [f"{start} {show(text)}" for text in texts]
        return words


def checked_type(name: str) -> str:
    """Redis silently matches nothing for an unknown type, so a typo must be refused here."""
    lowered = name.lower()
    if lowered in _TYPES:
        return lowered
    meant = ["zset"] if "sort" in lowered else difflib.get_close_matches(lowered, _TYPES, 1)
    if _MODULE_TYPE.fullmatch(name) and not meant:
        return lowered
    hint = f"did you mean {meant[0]}? " if meant else ""
    raise RefusedError(
        f"unknown --type {show(to_bytes(name))}: {hint}"
        f"Use {', '.join(_TYPES)}, or a module's type as TYPE prints it"
    )
