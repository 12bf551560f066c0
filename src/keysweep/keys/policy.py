"""A policy: a team's rules for its keys. storage/policy_file.py reads it from a file."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from keysweep.keys.folding import HEX, ID, IP, IP6, KINDS, PLACEHOLDER, literal_regex
from keysweep.keys.glob import Glob, escape
from keysweep.keys.regexes import TimedRegex
from keysweep.keys.shape_patterns import any_segment
from keysweep.text import KeyText, show
from keysweep.units import first_few

# In a policy these match more than in an audit, which needs six digits to call something hex.
_WIDER = {HEX: rb"[0-9a-fA-F]+", IP: b"(?:%s|%s)" % (KINDS[IP][0], KINDS[IP6][0])}


@dataclass(frozen=True)
class Pattern:
    """A Redis glob that may also hold an audit's placeholders, such as `user:<int>:*`."""

    text: bytes
    regex: bytes  # for a whole key, with DOTALL

    @classmethod
    def parse(cls, text: bytes, separator: bytes) -> "Pattern":
        meanings = {kind: regex for kind, (regex, _) in KINDS.items()}
        meanings |= {**_WIDER, ID: any_segment(separator)}
        kinds = [meanings[kind] for kind in PLACEHOLDER.findall(text)]
        globs = [Glob.parse(piece) for piece in PLACEHOLDER.split(text)]
        pieces = [literal_regex(glob.prefix) if glob.is_literal else glob.regex for glob in globs]
        return cls(text, b"".join(map(bytes.__add__, pieces, [*kinds, b""])))

    @property
    def glob(self) -> bytes:
        """A glob that matches at least the keys that the pattern does."""
        return PLACEHOLDER.sub(b"*", self.text)

    @property
    def example(self) -> bytes:
        return Glob.parse(
            PLACEHOLDER.sub(lambda kind: escape(KINDS[kind[0]][1]), self.text)
        ).example


def any_pattern(patterns: Iterable[Pattern]) -> bytes:
    return b"(?:%s)" % (b"|".join(pattern.regex for pattern in patterns) or b"(?!)")


def timed_pick(regex: bytes) -> Callable[[Iterable[bytes]], list[bytes]]:
    """For a regex made from a policy: stars and placeholders side by side can take hours."""
    advice = "put literal text between the stars and placeholders"
    return TimedRegex(b"\\A(?:%s)" % regex, "a pattern of the policy", advice).pick


def matcher(patterns: list[Pattern]) -> Callable[[bytes], object]:
    """Whether any of the patterns matches a key. A plain glob needs no time limit."""
    globs = any_pattern(pattern for pattern in patterns if pattern.glob == pattern.text)
    by_glob = re.compile(globs, re.DOTALL).fullmatch
    if not (others := [pattern for pattern in patterns if pattern.glob != pattern.text]):
        return by_glob
    by_placeholder = timed_pick(b"(?s:%s)\\Z" % any_pattern(others))
    return lambda key: by_glob(key) or bool(by_placeholder((key,)))


@dataclass(frozen=True, kw_only=True)
class Rule:
    match: Pattern
    excepted: tuple[Pattern, ...] = ()
    require_ttl: bool = False
    max_ttl_s: float | None = None
    max_bytes: int | None = None
    delete: bool = False
    max_age_s: float | None = None
    score_unit: str | None = None
    max_length: int | None = None
    keep: str | None = None
    dangling: bytes | None = None
    line: int = field(default=0, repr=False)

    @property
    def removes(self) -> bool:
        return bool(self.delete or self.max_age_s or self.max_length or self.dangling)

    @property
    def changes(self) -> list[str]:
        """The settings by which `enforce` changes keys."""
        names = ("delete", "max_ttl_s", "max_age_s", "max_length", "dangling")
        return [name.removesuffix("_s") for name in names if getattr(self, name)]

    def conflict(self, other: "Rule") -> str | None:
        """Why the two disagree on which entries stay, in a key that both match."""
        for name in ("keep", "score_unit", "dangling"):
            if len({getattr(self, name), getattr(other, name)} - {None}) > 1:
                return f"they give a different {name}"
        if self.score_unit == "negative-seconds" and other.max_length:
            return "max_length keeps the highest scores, which in negative-seconds are the oldest"
        return None

    def contradiction(self, other: "Rule") -> str | None:
        """It is shown with a key that both match. A rule may delete a part of another's keys."""
        mine, theirs = self.match.example, other.match.example
        keys, why = [theirs, theirs + mine], self.conflict(other)
        if self.delete and not other.delete:
            keys, why = [theirs], "the first deletes what the second expects to stay"
        if not why:
            return None
        both = filter(self.matcher(), filter(other.matcher(), keys))
        return next((f"both match keys such as {show(key)}, and {why}" for key in both), None)

    @property
    def regex(self) -> bytes:
        unless = b"(?!%s\\Z)" % any_pattern(self.excepted) if self.excepted else b""
        return unless + self.match.regex

    def matcher(self) -> Callable[[bytes], object]:
        matches, is_excepted = matcher([self.match]), matcher(list(self.excepted))
        return lambda key: matches(key) and not is_excepted(key)


@dataclass(frozen=True, kw_only=True)
class Policy:
    separator: bytes = b":"
    namespaces: tuple[Pattern, ...] | None = None  # None allows any
    protected: tuple[Pattern, ...] = ()
    max_bytes: int | None = None  # for the keys that no rule gives a size
    rules: tuple[Rule, ...] = ()
    text: KeyText = field(default_factory=KeyText, compare=False)  # of all its patterns
    protected_text: KeyText = field(default_factory=KeyText, compare=False)


class Protection:
    """The keys that no command may change, and the rules that a change must not break unasked."""

    def __init__(self, policies: Iterable[Policy]) -> None:
        policies = list(policies)
        self.texts = [policy.protected_text for policy in policies]
        self.patterns = list(dict.fromkeys(p for policy in policies for p in policy.protected))
        self.covers = matcher(self.patterns) if self.patterns else lambda key: False
        self.rules = [rule for policy in policies for rule in policy.rules]

    def __str__(self) -> str:
        return first_few(show(pattern.text) for pattern in self.patterns)
