"""The keys of a cache that stores `page:1` as `shop:1:page:1`, as Django's caches do."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from keysweep.errors import RefusedError
from keysweep.keys.glob import Glob, escape
from keysweep.text import show, to_bytes


@dataclass(frozen=True)
class OtherKeys:
    """Keys that another cache can write, and that start as this cache's do."""

    stem: str  # the text that they all start with
    regex: str  # for a whole key, with DOTALL
    example: str
    starts_alike: bool  # nothing of its own follows this cache's prefix

    def may_fill(self, start: bytes, *, is_whole: bool) -> bool:
        """Whether a pattern with this literal start lies inside the stem, and can match them."""
        example, matches = to_bytes(self.example), re.compile(to_bytes(self.regex), re.DOTALL)
        ends = [b""] if is_whole else [example[at:] for at in range(len(example) + 1)]
        is_inside = start.startswith(to_bytes(self.stem))
        return is_inside and any(matches.fullmatch(start + end) for end in ends)


@dataclass(frozen=True)
class CacheKeys:
    start: str  # what the cache puts before each key
    end: str  # and after it
    others: tuple[OtherKeys, ...] = ()

    def pattern(self, pattern: str) -> str:
        """A pattern for the keys that the application sees, as one for the stored keys."""
        stored = self._stored(pattern)
        glob = Glob.parse(to_bytes(stored))
        is_aimed = glob.prefix != to_bytes(self.start)
        for theirs in self.others:
            # Leaving such keys out would hide that those of this cache among them stay too.
            is_in_doubt = is_aimed or theirs.starts_alike
            if is_in_doubt and theirs.may_fill(glob.prefix, is_whole=glob.is_literal):
                raise RefusedError(
                    "another cache in this database stores its keys under "
                    f"{show(to_bytes(theirs.stem))}, so the keys that this selects may be that "
                    "cache's; name that cache, or give the two prefixes that do not overlap"
                )
        return stored

    def _stored(self, pattern: str) -> str:
        # This also refuses an unclosed [, which would swallow what follows it.
        glob = Glob.parse(to_bytes(pattern))
        if glob.is_open_ended and not self._has_own_prefix:
            raise RefusedError(
                "this cache's keys cannot be told from the database's other keys, because its "
                "KEY_FUNCTION gives them no prefix that ends in a separator; "
                "give a narrower pattern"
            )
        # A last lone backslash stands for itself, and must not escape what follows it.
        has_lone_backslash = (len(pattern) - len(pattern.rstrip("\\"))) % 2 == 1
        pattern += "\\" if has_lone_backslash else ""
        return literal(self.start) + pattern + literal(self.end)

    def excludes(self, patterns: Iterable[str]) -> list[str]:
        return [*map(self._stored, patterns)]

    @property
    def regex(self) -> str | None:
        """Leaves out the keys of other caches. No glob can say "any version"."""
        theirs = "|".join(each.regex for each in self.others)
        return f"(?s:^(?!(?:{theirs})\\Z))" if theirs else None

    @property
    def _has_own_prefix(self) -> bool:
        """Without a separator, `shop:v1` is also how the keys of `shop:v12` start."""
        return bool(self.start) and not self.start[-1].isalnum()


def literal(text: str) -> str:
    return escape(to_bytes(text)).decode("utf-8", "surrogateescape")
