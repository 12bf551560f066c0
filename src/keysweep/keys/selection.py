"""Which keys an operation applies to."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import IO

from keysweep.errors import RefusedError
from keysweep.keys.ages import OldScores
from keysweep.keys.conditions import FILTERS, Conditions
from keysweep.keys.glob import Glob, any_of, common_start, escape
from keysweep.keys.ids import IdPattern, Ids, summary
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.regexes import Compiled, TimedRegex, with_inline_flags
from keysweep.keys.slots import ALL_SLOTS, hash_tag, slot_of
from keysweep.keys.where import KeyTest, Where
from keysweep.spec import options as opt
from keysweep.spec.kinds import Arguments
from keysweep.text import KeyText, show

Text = str | bytes
# A file's path, an open binary file, or the keys themselves.
KeysFrom = str | os.PathLike[str] | IO[bytes] | Iterable[Text]

SELECTION = (
    *opt.BY_NAME,
    *(each.option for each in FILTERS),
    *opt.BY_LIST,
    *opt.BY_INDEX,
    opt.ID_PATTERN,
)

MAX_PATTERNS = 1000
FEW_PATTERNS = 10  # more are a list of ids in all but name, and only their digest is shown or kept
_SERVER_URL = re.compile(
    rb"(rediss?|valkeys?|unix)(\+sentinel)?://|[\w.:-]+,(.*,)? *(?i:password)="
    rb"|(tcp|tls)://.*[?&]auth[=\[%]"
)


@dataclass
class ListUse:
    """What earlier commands have done with a selection's `keys_from`."""

    is_spent: bool = False  # it can be read only once, and has been
    had_keys: bool = False


class Selection:
    """The keys that match any pattern or prefix and pass every filter.

    With no pattern and no prefix it starts from every key. Changing such a selection, or one
    whose pattern matches everything, needs `all=True`. With `keys_from` or `index` it starts
    from the keys listed there, and patterns only narrow them. With `id_pattern`, what is listed
    there are ids. A duration is a number of seconds or a timedelta. It never changes, so calls can
    share one.

    `where` is your own test. It gets each key that the patterns select, as bytes, and returns True
    or False. It is called from keysweep's threads, one call at a time, and may see a key more than
    once. If it raises or returns anything else, the run fails: see `where_error`.
    """

    ids: Ids | None = None  # for `id_pattern`, in one call's copy

    def __init__(
        self,
        *patterns: Text,
        prefix: Text | Iterable[Text] = (),
        exclude: Text | Iterable[Text] = (),
        regex: Text | Compiled | None = None,
        where: KeyTest | None = None,
        type: str | None = None,
        no_ttl: bool = False,
        ttl_over: float | timedelta | None = None,
        idle_over: float | timedelta | None = None,
        larger_than: int | None = None,
        has_field: Text | Iterable[Text] = (),
        lacks_field: Text | Iterable[Text] = (),
        value_contains: Text | Iterable[Text] = (),
        value_lacks: Text | Iterable[Text] = (),
        keys_from: KeysFrom | None = None,
        column: str | int | None = None,
        index: Text | None = None,
        index_template: Text | Iterable[Text] | None = None,
        older_than: float | timedelta | None = None,
        score_unit: str | None = None,
        id_pattern: Text | Iterable[Text] = (),
        all: bool = False,
    ) -> None:
        self.text = KeyText()
        if isinstance(regex, re.Pattern):
            regex = with_inline_flags(regex, self.text.encode)
        index_template = () if index_template is None else index_template
        passed = locals()
        named = {option.name: passed[option.name] for option in SELECTION}
        given = self.arguments = Arguments(SELECTION, named, "Selection()", self.text)
        self.patterns, self.prefixes = given[opt.PATTERNS], given[opt.PREFIX]
        self.excludes, self.regex, self.all = given[opt.EXCLUDE], given[opt.REGEX], all
        self.where = None if where is None else Where(where)
        self.conditions = Conditions.of(given)
        self.keys_from: KeysFrom | None = given[opt.KEYS_FROM]
        self.list_use = ListUse()
        self.column, self.index = column, given[opt.INDEX]
        templates = given[opt.INDEX_TEMPLATE]
        self.index_templates = [KeyTemplate.parse(opt.INDEX_TEMPLATE, text) for text in templates]
        self.older_than, self.score_unit = given[opt.OLDER_THAN], given[opt.SCORE_UNIT]
        self.id_patterns = list(map(IdPattern, given[opt.ID_PATTERN]))
        self._check()
        included = [*self.patterns, *(escape(literal) + b"*" for literal in self.prefixes)]
        self.globs = [Glob.parse(text) for text in included or [b"*"]]
        self.named_globs = self.globs if len(self.globs) <= FEW_PATTERNS else []  # fit to be shown
        self._prefix = next((g.prefix for g in self.globs if g.is_prefix), b"")
        self._matches_all = any(glob.text == b"*" for glob in self.globs)
        self._excluded = self.excludes and any_of(list(map(Glob.parse, self.excludes))).fullmatch
        self._searched = _compiled(self.regex) if self.regex else None

    def _check(self) -> None:
        if len([*self.patterns, *self.prefixes, *self.excludes, *self.id_patterns]) > MAX_PATTERNS:
            raise RefusedError(
                f"a selection may hold {MAX_PATTERNS:,} patterns at most; "
                f"use fewer, or list the keys with {opt.KEYS_FROM}"
            )
        for exclude in self.excludes:
            # Left as it is, it would exclude nothing, and keys meant to be kept would be changed.
            if re.search(rb"\\[0-9a-zA-Z]", exclude.replace(b"\\\\", b"")):
                raise RefusedError(
                    f"in {opt.EXCLUDE} {show(exclude)} a backslash escapes a letter, and so is "
                    f"lost; double it to match a backslash, or use {opt.QUOTED_INPUT} for escapes "
                    "like \\x00"
                )
        if self.keys_from is not None and self.index is not None:
            raise RefusedError(
                f"keys come from {opt.KEYS_FROM} or from {opt.INDEX}, not from both; remove one"
            )
        if self.column is not None and self.keys_from is None:
            raise RefusedError(
                f"{opt.COLUMN} picks a column of the CSV file given with {opt.KEYS_FROM}"
            )
        self._check_ids()
        if any(_SERVER_URL.match(pattern) for pattern in self.patterns):
            raise RefusedError(
                f"a pattern looks like a server's URL: put {opt.URL} before it, "
                f"or use {opt.PREFIX} if your keys really start that way"
            )

    def _check_ids(self) -> None:
        if self.index_templates and self.index is None:
            raise RefusedError(
                f"{opt.INDEX_TEMPLATE} makes keys of the ids in a set; name it with {opt.INDEX}"
            )
        if self.id_patterns and not self.is_listed:
            raise opt.ID_PATTERN.refusal(f"needs the ids; give {opt.KEYS_FROM} or {opt.INDEX}")
        if self.id_patterns and self.index_templates:
            raise opt.ID_PATTERN.refusal(f"and {opt.INDEX_TEMPLATE} both make keys; keep one")
        if self.older_than is not None and self.index is None:
            raise opt.OLDER_THAN.refusal(
                f"goes by the scores of a sorted set, since a server does not know how old a key "
                f"is; name that set with {opt.INDEX}"
            )
        if self.older_than is not None:
            OldScores.of(self.older_than, self.score_unit, 0)  # it may refuse
        elif self.score_unit:
            raise opt.SCORE_UNIT.refusal(
                f"is for {opt.OLDER_THAN}, without which members of any age are selected; add that"
            )

    def require_filled(self, unit: str = "key") -> None:
        if b"" in self.patterns + self.prefixes and not self.all:
            raise RefusedError(
                "the pattern or prefix is empty (an unset shell variable?); "
                f"fill it in, or give {opt.ALL} in its place if you mean every {unit}"
            )

    def require_narrow(self, unit: str = "key") -> None:
        """Refuse a selection that an unset shell variable or a typo could have produced."""
        if self.all:
            return
        self.require_filled(unit)
        if self.is_listed:
            return
        if not self.patterns + self.prefixes:
            why = f"without a pattern or {opt.PREFIX}, this selects every {unit}"
        elif wide := [glob for glob in self.globs if glob.is_open_ended]:
            why = f"the pattern {show(wide[0].text)} matches nearly everything"
        else:
            return
        raise RefusedError(f"{why}; give a narrower pattern, or add {opt.ALL} if you mean that")

    @property
    def where_error(self) -> BaseException | None:
        """The last exception that `where` has raised."""
        return self.where.error if self.where else None

    @property
    def is_listed(self) -> bool:
        return self.keys_from is not None or self.index is not None

    @property
    def is_everything(self) -> bool:
        is_narrowed = self.is_listed or self.excludes or self.regex or self.conditions.given
        return not (is_narrowed or self.where) and self._matches_all

    def matching(self, keys: Iterable[bytes]) -> list[bytes]:
        """The keys that a pattern or prefix matches, before exclusions and the regex."""
        keys = list(keys)
        # All that sorts between two keys with a prefix has it too. This saves a regex for each key.
        has_prefix = self._prefix and keys and min(keys).startswith(self._prefix)
        if self._matches_all or not keys or (has_prefix and max(keys).startswith(self._prefix)):
            return keys
        return list(filter(self._included.fullmatch, keys))

    @cached_property
    def _included(self) -> re.Pattern[bytes]:
        """A small call with a prefix never needs it, and compiling would be much of its time."""
        return any_of(self.globs)

    def pick(self, keys: Iterable[bytes]) -> list[bytes]:
        """The selected keys. Only the server can judge the conditions."""
        picked = self.matching(self.ids.pick(list(keys)) if self.ids else keys)
        if self._excluded:
            picked = [key for key in picked if not self._excluded(key)]
        if self._searched:
            picked = self._searched.pick(picked)
        return self.where.pick(picked) if self.where else picked

    @property
    def server_pattern(self) -> bytes:
        """One cheap MATCH that lets every selected key through."""
        globs = self.globs
        if self.id_patterns and self._matches_all:
            globs = [pattern.any_id for pattern in self.id_patterns]
        if len(globs) == 1 and globs[0].is_cheap:
            return globs[0].text
        return escape(common_start(*(glob.prefix for glob in globs))) + b"*"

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
        """The same text for the same selection, in whatever order it was given.

        Of `where` it knows only the name, so two selections with one identity may still differ.
        """
        included = sorted({glob.text for glob in self.globs})
        arguments = self.conditions.identity
        parts = (included, sorted(set(self.excludes)), self.regex, arguments, self.index)
        # Only if they are set, so that the checkpoints of other selections keep their names.
        templates = sorted({each.text for each in self.index_templates})
        id_patterns = sorted({each.text for each in self.id_patterns})
        others = (self.where and self.where.name, self.older_than, self.score_unit, id_patterns)
        return repr((*parts, *filter(None, (*templates, *others))))

    def __str__(self) -> str:
        """Saved audits hold this text and `--since` compares it, so a change needs a migration."""
        words = [in_words([glob.text for glob in self.globs], "or")]
        if self.is_listed:
            where = "the list" if self.index is None else f"the index {show(self.index)}"
            keys = "the keys"
            if texts := self.arguments[opt.INDEX_TEMPLATE] or self.arguments[opt.ID_PATTERN]:
                keys += f" {in_words(texts, 'and')} for the ids"
            if self.older_than:
                age = opt.OLDER_THAN.as_text(self.older_than)
                where += f" that are older than {age} (scores in {self.score_unit})"
            words = [f"{keys} in {where}"] + (words if self.patterns + self.prefixes else [])
        if self.excludes:
            words.append(f"except {in_words(self.excludes, 'and')}")
        if self.regex:
            words.append(f"matching the regex {show(self.regex)}")
        if self.where:
            words.append(f"passing the test {self.where.name}")
        return ", ".join(words + self.conditions.words)

    def __repr__(self) -> str:
        return f"<Selection {self}>"


def in_words(patterns: Sequence[bytes], between: str) -> str:
    if len(patterns) > FEW_PATTERNS:
        return summary(patterns, "pattern")
    return f" {between} ".join(map(show, patterns))


def as_selection(selection: Text | Selection) -> Selection:
    if not isinstance(selection, Text | Selection):
        raise RefusedError('give one pattern, or several as Selection("a:*", "b:*")')
    return selection if isinstance(selection, Selection) else Selection(selection)


def _compiled(regex: bytes) -> TimedRegex:
    try:
        with warnings.catch_warnings(action="error"):  # [[:digit:]] only warns in Python
            re.compile(regex)
        advice = "anchor it with ^, and take out repeats inside repeats, such as (a+)+"
        return TimedRegex(regex, f"{opt.REGEX} {show(regex)}", advice)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise RefusedError(f"bad {opt.REGEX} {show(regex)}: {error}") from None
