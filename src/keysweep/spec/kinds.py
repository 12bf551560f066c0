"""The kinds of option. Each answers for its values in every form that they take.

| form | from | to |
|---|---|---|
| the command line | `read` | `as_typed` |
| the library | `check` | |
| a plan or a policy | `from_toml` | `to_toml` |
| a record | | `to_json` |

What `read` and `from_toml` return goes through `check` too.
"""

import difflib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

from keysweep import units
from keysweep.errors import RefusedError
from keysweep.spec.spelling import spelt
from keysweep.text import KeyText, show, to_bytes, unquote

T = TypeVar("T")
Given = Mapping[str, Any]  # the command line as text, by each option's name
FilePath = str | os.PathLike[str]

MAX_SECONDS = 100 * 365 * 86_400


@dataclass(frozen=True, eq=False)
class Option(Generic[T]):
    name: str  # of the library's argument, and in plans and records
    metavar: str = ""
    help: str = ""
    _: KW_ONLY
    default: Any = None
    flags: str | None = None  # unless it is just `--name`. With none, it is given by position
    in_python: str = ""  # unless it is just `name`
    may_be_empty: bool = False

    repeats: ClassVar[bool] = False
    toml_types: ClassVar[tuple[type, ...]] = (str,)
    toml_example: ClassVar[str] = '"text"'

    @property
    def all_flags(self) -> list[str]:
        return ["--" + self.name.replace("_", "-")] if self.flags is None else self.flags.split()

    @property
    def flag(self) -> str:
        return self.all_flags[0] if self.all_flags else self.metavar.strip("[.]")

    @property
    def parameters(self) -> Sequence["Option[Any]"]:
        """What stands for it on the command line."""
        return (self,)

    def __str__(self) -> str:
        return spelt(self.flag, f"`{self.in_python or self.name}`")

    def set_to(self, text: str) -> str:
        """For a message: `--scan-on replica`."""
        value = text if text.isdigit() else f'"{text}"'
        return spelt(f"{self.flag} {text}", f"`{self.name}={value}`")

    def refusal(self, why: str) -> RefusedError:
        return RefusedError(f"{self} {why}")

    def empty(self) -> RefusedError:
        return self.refusal("is empty (an unset shell variable?); give it a value")

    def read(self, given: Given) -> Any:
        return self.default if (text := given[self.name]) is None else self.parse(text)

    def parse(self, text: str) -> Any:
        return text

    def check(self, value: Any, text: KeyText) -> T:
        """The value in its one form. It is never None. `text` is told of any key given as str."""
        return cast(T, value)

    def from_toml(self, value: Any, folder: Path) -> Any:
        return self.parse(value) if isinstance(value, str) else value

    def to_toml(self, value: Any, folder: Path) -> object:
        return self.to_json(value)

    def to_json(self, value: Any) -> object:
        return value

    def as_text(self, value: Any) -> str:
        """Of a value as the record has it."""
        return str(value)

    def as_typed(self, value: Any) -> str:
        return f"{self.flag} {'none' if value is None else self.as_text(value)}"


class Text(Option[str | None]):
    def check(self, value: Any, text: KeyText) -> str:
        if not isinstance(value, str):
            raise self.refusal("takes text")
        return value


class Texts(Option[tuple[str, ...]]):
    repeats, toml_types, toml_example = True, (list,), '["one", "another"]'

    def from_toml(self, value: Any, folder: Path) -> tuple[str, ...]:
        if not all(isinstance(each, str) for each in value):
            raise RefusedError("put each item in quotes")
        return tuple(value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Flag(Option[bool]):
    default: Any = False

    toml_types, toml_example = (bool,), "true"

    def __str__(self) -> str:
        return spelt(self.flag, f"`{self.in_python or self.name + '=True'}`")

    def check(self, value: Any, text: KeyText) -> bool:
        if not isinstance(value, bool):  # the text "false" would count as true
            raise RefusedError(f"{self.name} must be True or False")
        return value

    def as_typed(self, value: Any) -> str:
        return self.flag


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice(Option[str]):
    choices: Sequence[str]

    def check(self, value: Any, text: KeyText) -> str:
        if value not in self.choices:
            word = str(value)
            raise self.refusal(
                f"has the unknown value {show(to_bytes(word))}: {meant(word, self.choices)}"
            )
        return str(value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Switches(Choice):
    """A flag for each word of its value, as EXPIRE has XX and GT."""

    switches: Mapping[str, str]  # each with its help

    @property
    def parameters(self) -> Sequence[Flag]:
        return [Flag(word, help=help) for word, help in self.switches.items()]

    def read(self, given: Given) -> Any:
        return " ".join(word for word in self.switches if given[word]) or self.default

    def check(self, value: Any, text: KeyText) -> str:
        if value not in self.choices:
            raise RefusedError(f"choose one of {', '.join(map(self.set_to, self.choices))}")
        return str(value)

    def set_to(self, text: str) -> str:
        return spelt(self.as_typed(text), super().set_to(text))

    def as_typed(self, value: Any) -> str:
        return " ".join(f"--{word}" for word in value.split())


@dataclass(frozen=True, eq=False, kw_only=True)
class Number(Option[T]):
    within: tuple[float, float] | None = None  # both included
    is_positive: bool = False  # else it may be 0 too

    toml_types: ClassVar[tuple[type, ...]] = (int, float)
    toml_example = "50"

    def parse(self, text: str) -> float:
        with suppress(ValueError):
            if math.isfinite(number := float(text)):
                return int(text) if text.replace("_", "").isdigit() else number
        name = spelt("/".join(self.all_flags) or self.flag, str(self))
        raise RefusedError(f"{name} takes a number, not {show(to_bytes(text))}")

    def check(self, value: Any, text: KeyText) -> T:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.refusal("takes a number")
        if self.within and not self.within[0] <= value <= self.within[1]:
            raise self.refusal(f"must be between {' and '.join(map(self.as_text, self.within))}")
        if self.is_positive and not 0 < value < math.inf:
            raise self.refusal("must be a number above zero")
        if not 0 <= value < math.inf:
            raise self.refusal("cannot be negative; give 0 or more")
        return cast(T, value)

    def to_toml(self, value: Any, folder: Path) -> object:
        return int(value) if value == int(value) else value

    def as_text(self, value: Any) -> str:
        return f"{value:.12g}"


class Count(Number[T]):
    toml_types, toml_example = (int,), "1000"

    def check(self, value: Any, text: KeyText) -> T:
        if cast(float, super().check(value, text)) % 1:
            raise self.refusal("must be a whole number")
        return cast(T, int(value))


class Size(Number[int | None]):
    """In bytes."""

    toml_types, toml_example = (int, str), '"10MB"'

    def parse(self, text: str) -> int:
        return units.parse_size(str(self), text)


class Duration(Number[T]):
    """In seconds. The library also takes a timedelta."""

    toml_types, toml_example = (str,), '"30d"'

    def parse(self, text: str) -> Any:
        return units.parse_duration(str(self), text)

    def check(self, value: Any, text: KeyText) -> T:
        return super().check(value.total_seconds() if isinstance(value, timedelta) else value, text)

    def to_toml(self, value: Any, folder: Path) -> str:
        return self.as_text(value)

    def as_text(self, value: Any) -> str:
        return units.exact_duration(value)


class Time(Option[datetime | None]):
    """The library also takes a Unix time."""

    toml_types, toml_example = (datetime,), "2030-01-31T23:00:00Z"

    def parse(self, text: str) -> datetime | float:
        return units.parse_moment(str(self), text)

    def check(self, value: Any, text: KeyText) -> datetime:
        if isinstance(value, datetime):
            if value.tzinfo is None:
                raise self.refusal("needs a time zone, as in 2030-01-31T23:00:00Z")
            value = value.timestamp()
        if not isinstance(value, int | float) or not value > 0:
            raise self.refusal("takes a time after 1970, as a Unix time or with a time zone")
        if value > 3 * MAX_SECONDS:
            raise self.refusal("is over 100 years away; a Unix time is in seconds")
        return datetime.fromtimestamp(value, UTC)

    def to_toml(self, value: Any, folder: Path) -> object:
        return value

    def to_json(self, value: Any) -> str:
        return units.utc_text(value)


class Key(Option[bytes | None]):
    """A key, a pattern or a part of one. The library takes text or bytes."""

    toml_example = '"session:*"'

    def read(self, given: Given) -> Any:
        return self.default if given[self.name] is None else _typed_key(given[self.name], given)

    def check(self, value: Any, text: KeyText) -> bytes:
        if not (key := text.encode(value)) and not self.may_be_empty:
            raise self.empty()
        return key

    def from_toml(self, value: Any, folder: Path) -> bytes:
        return _stored_key(value)

    def to_json(self, value: Any) -> str:
        return show(value)


class Pattern(Key):
    """Its backslashes are its own, whatever --quoted-input says."""

    def read(self, given: Given) -> Any:
        return Option.read(self, given)


@dataclass(frozen=True, eq=False, kw_only=True)
class Keys(Option[tuple[bytes, ...]]):
    """The library takes one, or any number."""

    default: Any = ()

    repeats, toml_types, toml_example = True, (list,), '["session:*"]'

    def read(self, given: Given) -> list[bytes]:
        return [_typed_key(text, given) for text in given[self.name]]

    def check(self, value: Any, text: KeyText) -> tuple[bytes, ...]:
        is_one = isinstance(value, str | bytes) or not isinstance(value, Iterable)
        keys = tuple(map(text.encode, [value] if is_one else value))
        if b"" in keys and not self.may_be_empty:
            raise self.empty()
        return keys

    def from_toml(self, value: Any, folder: Path) -> list[bytes]:
        return list(map(_stored_key, value))

    def to_json(self, value: Any) -> list[str]:
        return list(map(show, value))


def _typed_key(text: str, given: Given) -> bytes:
    return unquote(to_bytes(text)) if given.get("quoted_input") else to_bytes(text)


def _stored_key(text: object) -> bytes:
    if not isinstance(text, str):
        raise RefusedError("put each item in quotes")
    return unquote(text.encode()) if text.startswith('"') else text.encode()


class File(Option[Path | None]):
    toml_example = '"folder/file"'

    def check(self, value: Any, text: KeyText) -> Any:
        if not isinstance(value, str | os.PathLike):
            raise self.refusal("takes a path")
        if not os.fspath(value):  # as a Path, that is the current folder
            raise self.empty()
        return Path(value)

    def from_toml(self, value: Any, folder: Path) -> Path:
        return folder / os.fsdecode(_stored_key(value))

    def to_toml(self, value: Any, folder: Path) -> str:
        """From the plan's folder, so that a plan and its files can be checked out anywhere."""
        if value.is_absolute():
            return show(os.fsencode(value))
        # Behind a symlink, `..` is the parent of where the link leads.
        folder, real = folder.resolve(), value.parent.resolve() / value.name
        as_typed = os.path.relpath(value, folder)
        is_right = (folder / as_typed).resolve() == real.resolve()
        return show(os.fsencode(as_typed if is_right else os.path.relpath(real, folder)))

    def to_json(self, value: Any) -> object:
        return os.path.abspath(value)


class Arguments:
    """The checked values of some options. It never changes."""

    def __init__(
        self,
        options: Iterable[Option[Any]],
        given: Mapping[str, Any],
        of: str,
        text: KeyText | None = None,
    ) -> None:
        """`of` names the call, for the refusal of an argument that it does not take."""
        by_name = _by_name(tuple(options))
        if unknown := given.keys() - by_name.keys():
            raise TypeError(f"{of} got an unexpected keyword argument {min(unknown)!r}")
        self.text = text or KeyText()
        self.values = {
            option: option.check(value, self.text)
            for name, option in by_name.items()
            if (value := given.get(name, option.default)) is not option.default or value
        }

    def __getitem__(self, option: Option[T]) -> T:
        value: T = self.values.get(option, option.default)
        return value

    def __iter__(self) -> Iterator[tuple[Option[Any], Any]]:
        """Those that are set. A duration of 0 is, and so is an empty list of keys."""
        for option, value in self.values.items():
            if value is not False and not (option.repeats and not value):
                yield option, value

    def by_name(self) -> dict[str, Any]:
        return {option.name: value for option, value in self}


@lru_cache(256)
def _by_name(options: tuple[Option[Any], ...]) -> dict[str, Option[Any]]:
    return {option.name: option for option in options}


def meant(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not known."""
    close = difflib.get_close_matches(word.lower(), list(known), 1)
    return f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
