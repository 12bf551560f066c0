"""A plan as TOML. It is read strictly, since people edit it, and each error names its line."""

import hashlib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w

from keysweep.errors import RefusedError
from keysweep.keys.quoting import show, to_bytes, unquote
from keysweep.keys.selection import Selection
from keysweep.keys.units import exact_duration, parse_duration
from keysweep.pace.settings import Pace
from keysweep.storage.checkpoint import id_of
from keysweep.storage.files import FilePath, read_text, replace_file, require_creatable
from keysweep.storage.fingerprint import Fingerprint
from keysweep.storage.policy_file import suggestion

VERSION = 1
_FIRST_LINE = "# A keysweep plan. `keysweep apply` runs exactly this, or refuses."
_COMMENTS = {
    "limits": "# If more keys match than this, nothing is changed.",
    "digests": "# Of the policy, and of the list or backup that the keys come from.",
    "targets": "# Where it may run, and what matched there when the plan was made.",
}


@dataclass(frozen=True, kw_only=True)
class PlannedTarget:
    fingerprint: Fingerprint
    db: int
    matches: int = 0
    estimated: bool = False
    shapes: Mapping[str, int] = field(default_factory=dict)
    max_unlisted: int | None = None  # the keys that any other shape may have


@dataclass(frozen=True, kw_only=True)
class PlanFile:
    path: Path
    operation: str
    made_at: datetime | None
    note: str | None
    selection: Selection
    options: Mapping[str, Any]  # the operation's own arguments
    pace: Pace
    max_matches: int
    digests: Mapping[str, str]
    targets: tuple[PlannedTarget, ...]
    sha256: str = ""  # of the text that it was read from


@dataclass(frozen=True)
class _Kind:
    """How a value is written and read. Both also get the plan's folder."""

    types: tuple[type, ...]
    example: str
    write: Callable[[Any, Path], object] = lambda value, _: value
    read: Callable[[Any, Path], object] = lambda value, _: value


def _bytes(text: object, _: Path) -> bytes:
    if not isinstance(text, str):
        raise RefusedError("put each item in quotes")
    return unquote(text.encode()) if text.startswith('"') else text.encode()


def _relative(path: FilePath, folder: Path) -> str:
    """So that a plan and its files can be checked out anywhere."""
    if os.path.isabs(path):
        return show(os.fsencode(path))
    # Behind a symlink, `..` is the parent of where the link leads.
    folder, real = folder.resolve(), Path(path).parent.resolve() / Path(path).name
    as_typed = os.path.relpath(path, folder)
    is_right = (folder / as_typed).resolve() == real.resolve()
    return show(os.fsencode(as_typed if is_right else os.path.relpath(real, folder)))


def _shapes(shapes: dict[str, Any], folder: Path) -> dict[str, int]:
    for shape, keys in shapes.items():
        _bytes(shape, folder)
        if type(keys) is not int:
            raise RefusedError('write each like this: shapes."session:<hex>" = 600')
    return shapes


def _seconds(text: str, _: Path) -> float:
    if (seconds := parse_duration("the value", text)) < 0:
        raise RefusedError("a duration cannot be negative")
    return seconds


def _count(number: int, _: Path) -> int:
    if number < 0:
        raise RefusedError("the number cannot be negative")
    return number


def _one_of(*words: str) -> _Kind:
    def read(word: str, _: Path) -> str:
        if word not in words:
            raise RefusedError(f"unknown value {show(word.encode())}: {suggestion(word, words)}")
        return word

    return _Kind((str,), f'"{words[0]}"', read=read)


_WORD = _Kind((str,), '"text"', lambda value, _: str(value))
_WORDS = _Kind((list,), '["text"]', read=lambda words, _: tuple(map(str, words)))
_FLAG = _Kind((bool,), "true")
_COUNT = _Kind((int,), "1000", lambda number, _: int(number), _count)
_NUMBER = _Kind((int, float), "50", lambda n, _: int(n) if n == int(n) else n)
_TIME = _Kind((datetime,), "2030-01-31T23:00:00Z")
_KEY = _Kind((str,), '"session:*"', lambda key, _: show(to_bytes(key)), _bytes)
_KEYS = _Kind(
    (list,),
    '["session:*"]',
    lambda keys, _: list(map(show, keys)),
    lambda texts, folder: tuple(_bytes(text, folder) for text in texts),
)
_PATH = _Kind(
    (str,),
    '"folder/file"',
    _relative,
    lambda text, folder: folder / os.fsdecode(_bytes(text, folder)),
)
_GOAL = _Kind((str,), '"80%"', lambda goal, _: goal if isinstance(goal, str) else f"{goal}B")
_DURATION = _Kind((str,), '"90s"', lambda seconds, _: exact_duration(seconds), _seconds)
_SPREAD = _Kind(
    (str,),
    '"1h"',
    lambda spread, _: spread if spread == "auto" else exact_duration(spread),
    lambda text, folder: text if text == "auto" else _seconds(text, folder),
)

_SELECTION = {
    **dict.fromkeys(("patterns", "prefix", "exclude"), _KEYS),
    **dict.fromkeys(("has_field", "lacks_field", "value_contains", "value_lacks"), _KEYS),
    **dict.fromkeys(("regex", "index", "index_template"), _KEY),
    **dict.fromkeys(("type", "column"), _WORD),
    **dict.fromkeys(("no_ttl", "all"), _FLAG),
    **dict.fromkeys(("ttl_over", "idle_over"), _DURATION),
    "larger_than": _COUNT,
    "keys_from": _PATH,
}
_COMMON = {"policy": _PATH, "missing_ok": _FLAG, "trust_idle_time": _FLAG}
_OF_MANY = {**_COMMON, "backup": _PATH, "all_dbs": _FLAG}
_OPTIONS = {
    "delete": {**_OF_MANY, "until_clean": _FLAG, "until_memory": _GOAL},
    "expire": {
        **_OF_MANY,
        "ttl": _DURATION,
        "at": _TIME,
        "when": _one_of("nx", "xx", "gt", "lt", "xx gt", "xx lt", "always"),
        "spread": _SPREAD,
    },
    "persist": _OF_MANY,
    "restore": {**_OF_MANY, "replace": _FLAG},
    "delete_members": {**_COMMON, "key": _KEY, "dangling": _KEY, "backup": _PATH},
    "flush": _COMMON,
}
_NEEDED_OPTIONS = {"restore": ["backup"], "delete_members": ["key"]}
_PACE = {
    "max_latency": replace(_DURATION, example='"1ms"'),
    **dict.fromkeys(("max_time", "max_stall"), _DURATION),
    **dict.fromkeys(("max_load", "rate"), _NUMBER),
    "max_keys": _COUNT,
    "scan_on": _WORD,
}
_LIMITS = {"max_matches": _COUNT}
_DIGESTS = {"policy": _WORD, "keys": _WORD, "whole_list": _WORD}
_TARGET = {
    "server": _WORD,
    "db": _COUNT,
    "matches": _COUNT,
    "estimated": _FLAG,
    "cluster": _FLAG,
    "nodes": _WORDS,
    "ids": _WORDS,
    "checksum": _WORD,
    "shapes": _Kind((dict,), '{"session:<hex>" = 600}', read=_shapes),
    "max_unlisted": _COUNT,
}
_TOP = {
    "version": replace(_COUNT, example=str(VERSION)),
    "operation": _one_of(*_OPTIONS),
    "made_at": _TIME,
    "note": _WORD,
    **{name: _Kind((dict,), "") for name in ("selection", "options", "pace", "limits", "digests")},
    "targets": _Kind((list,), ""),
}


def check_plan_path(path: Path) -> None:
    """An earlier plan is replaced, and any other file is left alone."""
    require_creatable(path)
    if os.path.lexists(path):
        try:
            is_plan = path.is_file() and read_text(path).startswith(_FIRST_LINE[:18])
        except RefusedError:
            is_plan = False
        if not is_plan:
            raise RefusedError(f"--plan would replace {path}, which is not a plan; give a new name")


def write_plan(plan: PlanFile) -> None:
    def written(values: Mapping[str, Any], kinds: Mapping[str, _Kind]) -> dict[str, object]:
        folder = plan.path.parent
        return {name: kinds[name].write(v, folder) for name, v in values.items() if v is not None}

    def table(name: str, values: Mapping[str, Any], kinds: Mapping[str, _Kind]) -> str:
        rows = tomli_w.dumps(written(values, kinds))
        comment = f"{_COMMENTS[name]}\n" if name in _COMMENTS else ""
        return rows and f"{comment}[{name}]\n{rows}"

    top = {"version": VERSION, "operation": plan.operation, "made_at": plan.made_at}
    targets = "\n".join(f"[[targets]]\n{_target_text(target)}" for target in plan.targets)
    sections = [
        f"{_FIRST_LINE}\n{tomli_w.dumps(written({**top, 'note': plan.note}, _TOP))}",
        table("selection", plan.selection.arguments, _SELECTION),
        table("options", plan.options, _OPTIONS[plan.operation]),
        table("pace", vars(plan.pace), _PACE),
        table("limits", {"max_matches": plan.max_matches}, _LIMITS),
        table("digests", plan.digests, _DIGESTS),
        f"{_COMMENTS['targets']}\n{targets}",
    ]
    # tomli_w gives each item of a list its own line, which only a long list needs.
    text = re.sub(r"(?m)\[\n((?: {4}.*,\n)+)\]$", _on_one_line, "\n".join(filter(None, sections)))
    try:
        replace_file(plan.path, text)
    except OSError as error:
        raise RefusedError(f"cannot write {plan.path}: {error.strerror}") from None


def _on_one_line(found: re.Match[str]) -> str:
    items = " ".join(line.strip() for line in found[1].split("\n")).rstrip().removesuffix(",")
    return f"[{items}]" if len(items) < 80 else found[0]


def _target_text(target: PlannedTarget) -> str:
    known = target.fingerprint.shortened()
    values = {"server": known.server, "db": target.db, "matches": target.matches}
    flags = {"estimated": target.estimated, "cluster": known.cluster}
    values |= {
        name: v for name, v in {**flags, "nodes": known.nodes, "ids": known.ids}.items() if v
    }
    values["checksum"] = _checksum(known)
    if target.max_unlisted is not None:
        values["max_unlisted"] = target.max_unlisted
    shapes = [f"shapes.{tomli_w.dumps({shape: keys})}" for shape, keys in target.shapes.items()]
    return tomli_w.dumps(values) + "".join(shapes)


def _checksum(known: Fingerprint) -> str:
    """People read `server`, and keysweep also goes by the rest, so they must not come apart."""
    return id_of(known.server, str(known.cluster), *known.nodes, *known.ids)[:8]


def read_plan(path: FilePath) -> PlanFile:
    try:
        text = read_text(path)
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            where = str(error).replace("end of document", f"line {len(text.splitlines())}")
            raise RefusedError(f"it is not valid TOML: {where}; fix that, or plan again") from None
        plan = _Reader(Path(path), text).plan(document)
        return replace(plan, sha256=hashlib.sha256(text.encode()).hexdigest())
    except RefusedError as error:
        raise RefusedError(f"plan {show(os.fsencode(path))}: {error.args[0]}") from None


class _Reader:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._folder = path, path.resolve().parent
        self._lines = text.split("\n")

    def plan(self, document: dict[str, Any]) -> PlanFile:
        version = document.get("version")
        if type(version) is int and version > VERSION:
            raise RefusedError(f"its version, {version}, needs a newer keysweep")
        if "operation" not in document and "targets" not in document:
            raise RefusedError("it is not a plan; write one with --plan")
        top = self._table("", document, _TOP, ["version", "operation", "targets"])
        operation = top["operation"]
        if version != VERSION:
            raise self._error("", "version", f"it must be {VERSION}")

        def table(name: str, kinds: Mapping[str, _Kind], *needed: str) -> dict[str, Any]:
            return self._table(name, top.get(name, {}), kinds, needed)

        options = table("options", _OPTIONS[operation], *_NEEDED_OPTIONS.get(operation, ()))
        if options.get("ttl") == 0:
            raise self._error("options", "ttl", "a TTL of 0 would delete the keys at once")
        if not top["targets"]:
            raise self._error("", "targets", "it names no server; plan again")
        selection = self._made("selection", _selection, table("selection", _SELECTION))
        self._require_fitting(operation, selection, options)
        made_at = top.get("made_at")
        return PlanFile(
            path=self._path,
            operation=operation,
            made_at=made_at and made_at.astimezone(UTC),
            note=top.get("note"),
            selection=selection,
            options=options,
            pace=self._made("pace", Pace, table("pace", _PACE)),
            max_matches=table("limits", _LIMITS, "max_matches")["max_matches"],
            digests=table("digests", _DIGESTS, "policy"),
            targets=tuple(self._target(at, values) for at, values in enumerate(top["targets"])),
        )

    def _require_fitting(
        self, operation: str, selection: Selection, options: dict[str, Any]
    ) -> None:
        """The call would refuse these too, but with no line, and with advice about its options."""
        if operation == "flush" and selection.arguments != {"all": True}:
            raise self._error("", "operation", "a flush takes every key, and no selection")
        if operation == "expire" and ("ttl" in options) == ("at" in options):
            raise self._error("", "operation", "it needs either ttl or at under [options]")
        if operation != "restore" and "dangling" not in options:
            try:
                selection.require_narrow()
            except RefusedError:
                why = "this selects every key, or nearly; narrow it, or add all = true"
                raise self._error("selection", "patterns", why) from None

    def _target(self, at: int, values: object) -> PlannedTarget:
        if not isinstance(values, dict):
            raise self._error("", "targets", "start each with a [[targets]] heading")
        read = self._table("targets", values, _TARGET, ["server", "db", "checksum"], at)
        known = {
            name: read.pop(name) for name in read.keys() & {"server", "cluster", "nodes", "ids"}
        }
        if read.pop("checksum") != _checksum(fingerprint := Fingerprint(**known)):
            why = "it has been edited, or its nodes or ids; for another server, make a new plan"
            raise self._error("targets", "server", why, at)
        return PlannedTarget(fingerprint=fingerprint, **read)

    def _table(
        self,
        table: str,
        values: dict[str, Any],
        kinds: Mapping[str, _Kind],
        needed: Iterable[str],
        at: int = 0,
    ) -> dict[str, Any]:
        read = {}
        for name, value in values.items():
            try:
                if name not in kinds:
                    raise RefusedError(f"there is no such setting here: {_meant(name, kinds)}")
                if type(value) not in (kind := kinds[name]).types:
                    like = f"{name} = {kind.example}" if kind.example else f"[{name}]"
                    raise RefusedError(f"write it like this: {like}")
                read[name] = kind.read(value, self._folder)
            except RefusedError as error:
                raise self._error(table, name, error.args[0], at) from None
        for name in needed:
            if name not in read:
                where = f"under [{table}]" if table else "at the top"
                raise self._error(
                    table, name, f"it is missing {where}; put it back", at, is_missing=True
                )
        return read

    def _made(self, table: str, make: Callable[..., Any], values: dict[str, Any]) -> Any:
        """The setting to blame is the last one without which the error goes away."""

        def refusal(arguments: dict[str, Any]) -> str | None:
            try:
                make(**arguments)
            except RefusedError as error:
                return str(error.args[0])
            return None

        if (why := refusal(values)) is None:
            return make(**values)
        others = {name: {k: v for k, v in values.items() if k != name} for name in reversed(values)}
        blamed = next((name for name, rest in others.items() if refusal(rest) != why), table)
        raise self._error(table, blamed, why)

    def _error(
        self, table: str, name: str, why: str, at: int = 0, *, is_missing: bool = False
    ) -> RefusedError:
        """At the setting's line; if it is missing, at its table's, or else at the last."""
        headings = self._lines_with(rf"\[+\s*{table}\s*\]") if table else [1]
        start = headings[at] if at < len(headings) else len(self._lines) - 1
        setting = rf"""(\[+\s*(\w+\.)?)?["']?{re.escape(name)}["']?\s*[=.\]]"""
        found = [line for line in self._lines_with(setting) if line >= start]
        return RefusedError(
            f"line {start if is_missing or not found else found[0]}, {show(name.encode())}: {why}"
        )

    def _lines_with(self, start: str) -> list[int]:
        return [at for at, line in enumerate(self._lines, 1) if re.match(start, line.strip())]


def _meant(name: str, kinds: Mapping[str, _Kind]) -> str:
    tables = {"selection": _SELECTION, "pace": _PACE, "limits": _LIMITS}
    homes = [f"it belongs under [{table}]" for table, known in tables.items() if name in known]
    return homes[0] if homes else suggestion(name, kinds)


def _selection(patterns: tuple[bytes, ...] = (), **arguments: Any) -> Selection:
    return Selection(*patterns, **arguments)
