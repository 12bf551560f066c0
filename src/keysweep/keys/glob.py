"""Redis's glob syntax, which is neither fnmatch nor the shell's (see util.c, stringmatchlen)."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import AnyStr

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.text import show

MAX_PATTERN_BYTES = 65_536
MAX_STARS = 100
# The matcher of older servers takes time exponential in the number of stars.
_MAX_STARS_ON_SERVER = 2

_SPECIAL = re.compile(rb"[\\*?\[\]]")
_SPECIAL_IN_TEXT = re.compile(_SPECIAL.pattern.decode())
_ANY_BYTE = frozenset(range(256))

_Token = frozenset[int] | None  # the bytes that one position accepts; None is a star


@dataclass(frozen=True)
class Glob:
    text: bytes
    prefix: bytes  # the literal start of every match
    is_prefix: bool  # it matches every key that starts with that
    is_literal: bool
    is_open_ended: bool  # requires no particular byte, like `*` or `?*`
    is_cheap: bool  # safe to send to a server as MATCH

    @cached_property
    def regex(self) -> bytes:
        # Servers special-case a lone star: no other wildcard matches the empty key.
        return (b"(?=.)" if self.text not in (b"", b"*") else b"") + _regex(_tokens(self.text))

    @property
    def suffix(self) -> bytes:
        return _literal_start(_tokens(self.text)[::-1])[::-1]

    @property
    def example(self) -> bytes:
        """One key that it matches."""
        tokens = _tokens(self.text)
        return b"".join(
            b"example"
            if each is None
            else bytes([min(each, key=lambda byte: abs(byte - ord("x")))])
            for each in tokens
        )

    @classmethod
    def parse(cls, text: bytes) -> "Glob":
        if len(text) > MAX_PATTERN_BYTES:
            raise RefusedError(f"a pattern may be {MAX_PATTERN_BYTES:,} bytes long at most")
        tokens = _tokens(text)
        stars = tokens.count(None)
        if stars > MAX_STARS:
            raise RefusedError(f"a pattern may hold {MAX_STARS} stars at most; try {opt.REGEX}")
        prefix = _literal_start(tokens)
        return cls(
            text=text,
            prefix=prefix,
            is_prefix=tokens[len(prefix) :] == [None],
            is_literal=len(prefix) == len(tokens),
            is_open_ended=stars > 0 and all(t is None or len(t) > 128 for t in tokens),
            is_cheap=stars <= _MAX_STARS_ON_SERVER,
        )


def escape(text: AnyStr) -> AnyStr:
    """A pattern that matches just this text. Braces stay bare: servers look for hash tags."""
    if isinstance(text, bytes):
        return _SPECIAL.sub(rb"\\\g<0>", text)
    if not isinstance(text, str):
        raise RefusedError(f"escape takes str or bytes, not {type(text).__name__}")
    return _SPECIAL_IN_TEXT.sub(r"\\\g<0>", text)


def common_start(*texts: bytes) -> bytes:
    first, last = min(texts), max(texts)
    differing = (at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differing, len(first))]


def any_of(globs: list[Glob]) -> re.Pattern[bytes]:
    """One expression whose `fullmatch` accepts what any of the globs matches."""
    return re.compile(b"|".join(glob.regex for glob in globs), re.DOTALL)


def _literal_start(tokens: list[_Token]) -> bytes:
    literal: list[int] = []
    for token in tokens:
        if token is None or len(token) > 1:
            break
        literal += token
    return bytes(literal)


def _tokens(text: bytes) -> list[_Token]:
    tokens: list[_Token] = []
    at = 0
    while at < len(text):
        char = text[at : at + 1]
        at += 1
        if char == b"*":
            if tokens[-1:] != [None]:
                tokens.append(None)
        elif char == b"?":
            tokens.append(_ANY_BYTE)
        elif char == b"[":
            accepted, at = _character_class(text, at)
            tokens.append(accepted)
        else:
            if char == b"\\" and at < len(text):
                at += 1
            tokens.append(frozenset([text[at - 1]]))
    return tokens


def _character_class(text: bytes, at: int) -> tuple[frozenset[int], int]:
    """The bytes accepted by the class whose body starts at `at`, and where the class ends."""
    if text.startswith(b"!", at):
        raise _bad_pattern(
            text, "[!...] does not negate in Redis; write [^...], or [\\!...] for a '!'"
        )
    negated = text.startswith(b"^", at)
    at += negated
    members: set[int] = set()
    while not text.startswith(b"]", at):
        left = len(text) - at
        if left == 0:
            raise _bad_pattern(
                text, f"a [ is never closed; write \\[ for a literal one, or use {opt.PREFIX}"
            )
        if text.startswith(b"\\", at) and left >= 2:
            members.add(text[at + 1])
            at += 2
        elif text.startswith(b"-", at + 1) and left >= 3:
            low, high = sorted((text[at], text[at + 2]))
            if high > 0x7F:
                raise _bad_pattern(
                    text, f"a range beyond ASCII differs between servers; use {opt.REGEX}"
                )
            members.update(range(low, high + 1))
            at += 3
        else:
            members.add(text[at])
            at += 1
    accepted = _ANY_BYTE - members if negated else frozenset(members)
    if not accepted:
        raise _bad_pattern(text, "a [...] in it matches nothing; write \\[\\] for literal brackets")
    return accepted, at + 1


def _bad_pattern(text: bytes, why: str) -> RefusedError:
    return RefusedError(f"bad pattern {show(text)}: {why}")


def _regex(tokens: list[_Token]) -> bytes:
    runs: list[list[bytes]] = [[]]
    for token in tokens:
        if token is None:
            runs.append([])
        elif token == _ANY_BYTE:
            runs[-1].append(b".")
        else:
            text = re.escape(bytes(sorted(token)))
            runs[-1].append(text if len(token) == 1 else b"[%s]" % text)
    first, *others = (b"".join(run) for run in runs)
    if not others:
        return first
    # The earliest place for a run between stars is as good as any, so never backtrack into it.
    return first + b"".join(b"(?>.*?%s)" % run for run in others[:-1]) + b".*" + others[-1]
