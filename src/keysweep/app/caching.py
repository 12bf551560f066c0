"""Caches whose keys hold a generation: `cache:v<generation>:product:42`."""

import re
from dataclasses import dataclass, field
from datetime import timedelta

from keysweep.app.adapters import Stored
from keysweep.app.patterns import Pattern
from keysweep.app.templates import milliseconds
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection


class Cache:
    """Caches with the same namespace share a generation, so one bump drops them all."""

    def __init__(self, namespace: str, pattern: str, *, ttl: float | timedelta) -> None:
        if not (
            isinstance(namespace, str) and re.fullmatch(r"[\w.-]+(:[\w.-]+)*", namespace, re.A)
        ):
            raise RefusedError(
                f"bad namespace {namespace!r}: give words with colons between them, like shop:cache"
            )
        self.namespace = namespace
        self.version_key = f"{namespace}:version"
        self.pattern = Pattern(pattern)
        self.ttl_ms = milliseconds(ttl)
        own = Pattern(self.version_key), Pattern.of_entries(namespace, self.pattern)
        self._declared = [each.declare(is_internal=True) for each in own]

    def prefix(self, generation: int) -> str:
        return f"{self.namespace}:v{generation}:"

    def before(self, generation: int) -> Selection:
        """The namespace's keys with a lower number, however many bumps follow."""
        digits = str(generation)
        # Only numbers of the same length: `app:v1:` is an API version, not a generation.
        lower = [
            f"{digits[:at]}[0-{int(digit) - 1}][0-9]{{{len(digits) - at - 1}}}"
            for at, digit in enumerate(digits)
            if digit != "0"
        ]
        regex = rf"\A{re.escape(self.namespace)}:v(?:{'|'.join(lower)}):"
        return Selection(prefix=f"{self.namespace}:v", regex=regex)

    def __repr__(self) -> str:
        return f"<Cache {self.namespace}:v<generation>:{self.pattern.text}>"


@dataclass(frozen=True, slots=True)
class Entry:
    """What a lookup found. Its key is in the generation of that moment, and stays there."""

    cache: Cache
    key: str = field(repr=False)
    value: Stored | None = field(repr=False)  # None on a miss
