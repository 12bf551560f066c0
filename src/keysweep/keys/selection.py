"""Which keys a command is about."""

import difflib
import os.path
import re
from collections.abc import Iterable

from keysweep.errors import RefusedError
from keysweep.keys.glob import Glob, any_of, escape
from keysweep.keys.quoting import show, to_bytes
from keysweep.keys.slots import ALL_SLOTS, hash_tag, slot_of

Text = str | bytes

MAX_PATTERNS = 1000
_TYPES = ("string", "list", "set", "zset", "hash", "stream", "vectorset", "array")
_MODULE_TYPE = re.compile(r"[\w-]{9}", re.ASCII)  # modules must name types with nine characters
_SERVER_URL = re.compile(rb"(rediss?|valkeys?|unix)://")


class Selection:
    """The keys that match any pattern or prefix and pass every filter.

    With no pattern and no prefix it starts from every key. Changing such a selection, or one
    whose pattern matches everything, needs `all=True`.
    """

    def __init__(
        self,
        *patterns: Text,
        prefix: Text | Iterable[Text] = (),
        exclude: Text | Iterable[Text] = (),
        regex: Text | None = None,
        type: str | None = None,
        all: bool = False,
    ) -> None:
        self.patterns = _each(patterns)
        self.prefixes = _each(prefix)
        self.excludes = _each(exclude)
        self.regex = None if regex is None else to_bytes(regex)
        self.type = None if type is None else _checked_type(type)
        self.all = all
        self._check()
        texts = [*self.patterns, *(escape(literal) + b"*" for literal in self.prefixes)]
        self.globs = [Glob.parse(text) for text in texts or [b"*"]]
        self._included = any_of(self.globs).fullmatch
        self._excluded = any_of([Glob.parse(text) for text in self.excludes]).fullmatch
        self._searched = _compiled(self.regex or b"").search

    def _check(self) -> None:
        if len(self.patterns + self.prefixes + self.excludes) > MAX_PATTERNS:
            raise RefusedError(f"a selection may hold {MAX_PATTERNS:,} patterns at most")
        if b"" in self.excludes or self.regex == b"":
            option = "--regex" if self.regex == b"" else "--exclude"
            raise RefusedError(f"{option} is empty (an unset shell variable?); give it a value")
        if any(_SERVER_URL.match(pattern) for pattern in self.patterns):
            raise RefusedError(
                "a pattern looks like a server's URL: put -u before it, "
                "or use --prefix if your keys really start that way"
            )

    def require_narrow(self) -> None:
        """Refuse a selection that an unset shell variable or a slip could have produced."""
        if self.all:
            return
        if b"" in self.patterns + self.prefixes:
            why = "the pattern or prefix is empty (an unset shell variable?)"
        elif not self.patterns + self.prefixes:
            why = "no pattern or --prefix says which keys, so this starts from every key"
        elif wide := [glob for glob in self.globs if glob.is_open_ended]:
            why = f"the pattern {show(wide[0].text)} matches nearly every key"
        else:
            return
        raise RefusedError(f"{why}; narrow it, or add --all if you mean that")

    def matching(self, names: Iterable[bytes]) -> list[bytes]:
        """The names that a pattern or prefix takes, before anything narrows them."""
        return list(filter(self._included, names))

    def pick(self, names: Iterable[bytes]) -> list[bytes]:
        """The selected names. Only the server can judge a key's type."""
        picked = self.matching(names)
        if self.excludes:
            picked = [name for name in picked if not self._excluded(name)]
        return list(filter(self._searched, picked)) if self.regex else picked

    @property
    def server_pattern(self) -> bytes:
        """One cheap MATCH that lets every selected name through."""
        if len(self.globs) == 1 and self.globs[0].is_cheap:
            return self.globs[0].text
        return escape(os.path.commonprefix([glob.prefix for glob in self.globs]) or b"") + b"*"

    @property
    def slots(self) -> int:
        """The cluster slots where a selected key can live."""
        slots = 0
        for glob in self.globs:
            if not glob.is_literal and hash_tag(glob.prefix) is None:
                return ALL_SLOTS
            slots |= 1 << slot_of(glob.prefix)
        return slots

    @property
    def identity(self) -> str:
        """The same text for the same selection, in whatever order it was given."""
        included = sorted({glob.text for glob in self.globs})
        return repr((included, sorted(set(self.excludes)), self.regex, self.type))

    def __str__(self) -> str:
        words = [" or ".join(show(glob.text) for glob in self.globs)]
        if self.excludes:
            words.append("except " + " and ".join(map(show, self.excludes)))
        if self.regex:
            words.append(f"matching the regex {show(self.regex)}")
        if self.type:
            words.append(f"of type {self.type}")
        return ", ".join(words)

    def __repr__(self) -> str:
        return f"<Selection {self}>"


def as_selection(selection: Text | Selection) -> Selection:
    return selection if isinstance(selection, Selection) else Selection(selection)


def _each(texts: Text | Iterable[Text]) -> tuple[bytes, ...]:
    return tuple(map(to_bytes, [texts] if isinstance(texts, Text) else texts))


def _compiled(regex: bytes) -> re.Pattern[bytes]:
    try:
        return re.compile(regex)
    except (re.error, OverflowError, RecursionError) as error:
        raise RefusedError(f"bad --regex {show(regex)}: {error}") from None


def _checked_type(name: str) -> str:
    """Redis matches nothing for an unknown type and says nothing, so a typo must stop here."""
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
