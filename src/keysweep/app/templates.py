"""What an application declares about its keys: their pattern, their TTL and their index."""

import math
from datetime import timedelta
from typing import Generic

from keysweep.app.codecs import Codec, Read, Written, checked
from keysweep.app.patterns import Field, Pattern
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection
from keysweep.units import seconds_of

FOREVER = math.inf
_MAX_TTL_S = 100 * 365 * 86400


def milliseconds(ttl: float | timedelta, name: str = "ttl") -> int:
    seconds = seconds_of(ttl)
    if type(seconds) not in (int, float) or not 0.001 <= seconds <= _MAX_TTL_S:
        raise RefusedError(
            f"bad {name} {ttl!r}: give seconds or a timedelta, from 1 ms to 100 years; "
            "only a Template without an index can take keysweep.app.FOREVER"
        )
    return round(seconds * 1000)


class Index:
    """A sorted set that lists keys, for `keysweep delete --index`.

    An index with fields is one of many, so it expires after its last key. One without has no TTL,
    which keeps it from `volatile-*` eviction. `expires` overrides that.
    """

    def __init__(self, pattern: str, *, expires: bool | None = None) -> None:
        self.pattern = Pattern(pattern).declare(is_internal=True)
        self.expires = bool(self.pattern.fields) if expires is None else expires

    def key(self, /, **fields: Field) -> str:
        return self.pattern.key(fields)

    def selection(self, /, **fields: Field) -> Selection:
        """The keys that are recorded in this index."""
        return Selection(index=self.key(**fields))

    def __repr__(self) -> str:
        return f"<Index {self.pattern.text}>"


class Template(Generic[Read, Written]):
    """A family of keys, such as `shop:user:{user:int}:cart`. `ttl` is in seconds."""

    def __init__(
        self,
        pattern: str,
        *,
        ttl: float | timedelta,
        index: Index | None = None,
        codec: Codec[Read, Written] | None = None,
    ) -> None:
        self.codec = checked(codec)
        self.pattern = Pattern(pattern)
        self.ttl_ms = None if ttl == FOREVER and index is None else milliseconds(ttl)
        self.index = index
        if index is not None:
            self._check(index)
        self.pattern.declare()

    def _check(self, index: Index) -> None:
        pattern = self.pattern.text
        if not isinstance(index, Index):
            raise RefusedError(f"index takes an Index, as in index=Index({index!r})")
        if not index.pattern.fields.items() <= self.pattern.fields.items():
            raise RefusedError(
                f"each field of the index {index.pattern.text} must be in {pattern}, "
                "with the same type"
            )
        if self.pattern.may_collide_with(index.pattern):
            raise RefusedError(
                f"a key of {pattern} could overwrite its index {index.pattern.text}; "
                "give one of them another segment"
            )

    def key(self, /, **fields: Field) -> str:
        return self.pattern.key(fields)

    def selection(self, /, **fields: Field) -> Selection:
        """All the keys of this template, or those with the fields given. Never another's."""
        return self.pattern.selection(fields)

    def __repr__(self) -> str:
        return f"<Template {self.pattern.text}>"
