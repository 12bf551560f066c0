"""The filters that depend on a key's state. A Lua script checks them again during a change."""

import difflib
import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keysweep.errors import RefusedError
from keysweep.keys.quoting import show, to_bytes

Fact = Literal["type", "ttl_ms", "idle_s", "size"]

BIG_KEY_BYTES = 1 << 20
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


@dataclass(frozen=True)
class Conditions:
    type: str | None = None
    no_ttl: bool = False
    ttl_over: float | None = None
    idle_over: float | None = None
    larger_than: int | None = None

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

    @property
    def script_arguments(self) -> tuple[bytes, ...]:
        ttl_over_ms = None if self.ttl_over is None else self.ttl_over * 1000
        values = (self.type, self.no_ttl or None, ttl_over_ms, self.idle_over, self.larger_than)
        return tuple(b"" if value is None else str(value).encode() for value in values)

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
