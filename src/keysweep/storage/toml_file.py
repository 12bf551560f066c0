"""Reading a TOML file that people edit. No setting is ignored, and each error names its line."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from keysweep.errors import RefusedError
from keysweep.spec.kinds import Count, Option, meant
from keysweep.storage.files import read_text
from keysweep.text import KeyText, show

T = TypeVar("T")


class Table(Option[dict[str, Any]]):
    toml_types, toml_example = (dict,), ""


class Tables(Option[list[dict[str, Any]]]):
    toml_types, toml_example = (list,), ""

    def from_toml(self, value: Any, folder: Path) -> Any:
        if not all(isinstance(each, dict) for each in value):
            raise RefusedError(f"start each with a [[{self.name}]] heading")
        return value


class _Version(Count[int]):
    toml_example = "1"


class TomlFile:
    def __init__(self, path: Path, version: int, advice: str) -> None:
        """`advice` is for a file that is not TOML."""
        self.path, self.text, self._version = path, read_text(path), version
        self.hints: Mapping[str, str] = {}  # for settings that are unknown where they stand
        self._lines = self.text.split("\n")
        try:
            self.document = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            where = str(error).replace("end of document", f"line {len(self.text.splitlines())}")
            raise RefusedError(f"it is not valid TOML: {where}; {advice}") from None
        if type(found := self.document.get("version")) is int and found > version:
            raise RefusedError(f"its version, {found}, needs a newer keysweep")

    def top(self, options: Iterable[Option[Any]], *needed: str) -> dict[str, Any]:
        read = self.table("", [_Version("version"), *options], *needed)
        if read.get("version") != self._version:
            raise self.error("", "version", f"it must start with: version = {self._version}")
        return read

    def table(
        self, table: str, options: Iterable[Option[Any]], *needed: str, at: int | None = None
    ) -> dict[str, Any]:
        """The checked values, by name. `at` picks one of an array of tables."""
        values: Any = self.document.get(table, {}) if table else self.document
        known, read = {option.name: option for option in options}, {}
        for name, value in (values if at is None else values[at]).items():
            with self.blaming(table, name, at or 0):
                read[name] = self._value(name, value, known)
        for name in needed:
            if name not in read:
                where = f"under [{table}]" if table else "at the top"
                raise self.error(table, name, f"it is missing {where}", at or 0, is_missing=True)
        return read

    def _value(self, name: str, value: object, known: Mapping[str, Option[Any]]) -> Any:
        if not (option := known.get(name)):
            hint = self.hints.get(name) or meant(name, known)
            raise RefusedError(f"there is no such setting here: {hint}")
        if type(value) not in option.toml_types:
            like = f"[{name}]"
            if example := option.toml_example:
                if option.default:
                    example = json.dumps(option.to_toml(option.default, self.path))
                like = f"{name} = {example}"
            raise RefusedError(f"write it like this: {like}")
        return option.check(option.from_toml(value, self.path.resolve().parent), KeyText())

    def build(self, table: str, make: Callable[..., T], values: dict[str, Any], at: int = 0) -> T:
        """If that is refused, the last setting without which it would not be gets the blame."""

        def refusal(arguments: dict[str, Any]) -> str | None:
            try:
                make(**arguments)
            except RefusedError as error:
                return str(error)
            return None

        try:
            return make(**values)
        except RefusedError as error:
            why = str(error)
        others = {name: {k: v for k, v in values.items() if k != name} for name in reversed(values)}
        blamed = next((name for name, rest in others.items() if refusal(rest) != why), table)
        raise self.error(table, blamed, why, at)

    @contextmanager
    def blaming(self, table: str, name: str, at: int = 0) -> Iterator[None]:
        """A refusal from within names that setting and its line."""
        try:
            yield
        except RefusedError as error:
            raise self.error(table, name, str(error), at) from None

    def error(
        self, table: str, name: str, why: str, at: int = 0, *, is_missing: bool = False
    ) -> RefusedError:
        """At the setting's line; if it is missing, at its table's, or else at the last."""
        start = self.line_of(table, at)
        setting = rf"""(\[+\s*(\w+\.)?)?["']?{re.escape(name)}["']?\s*[=.\]]"""
        found = [line for line in self._lines_with(setting) if line >= start]
        line = start if is_missing or not found else found[0]
        return RefusedError(f"line {line}, {show(name.encode())}: {why}")

    def line_of(self, table: str, at: int) -> int:
        headings = self._lines_with(rf"\[+\s*{table}\s*\]") if table else [1]
        return headings[at] if at < len(headings) else len(self._lines) - 1

    def _lines_with(self, start: str) -> list[int]:
        return [at for at, line in enumerate(self._lines, 1) if re.match(start, line.strip())]
