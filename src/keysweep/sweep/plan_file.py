"""A plan as TOML: a Spec, and what its preview found. People edit it, so it is read strictly."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w

from keysweep.errors import RefusedError, refusals_about
from keysweep.keys.ids import summary
from keysweep.keys.selection import FEW_PATTERNS, SELECTION, Selection
from keysweep.pace.settings import Pace
from keysweep.spec import options as opt
from keysweep.spec.kinds import (
    Arguments,
    Choice,
    Count,
    File,
    FilePath,
    Flag,
    Key,
    Option,
    Text,
    Texts,
    Time,
)
from keysweep.storage.checkpoint import id_of
from keysweep.storage.files import read_text, replace_file, require_creatable
from keysweep.storage.fingerprint import Fingerprint
from keysweep.storage.toml_file import Table, Tables, TomlFile
from keysweep.sweep.change import Change
from keysweep.sweep.spec import Hooks, Spec, require_selects
from keysweep.text import show_path

VERSION = 1
_FIRST_LINE = "# A keysweep plan. `keysweep apply` runs exactly this, or refuses."
_COMMENTS = {
    "limits": "# If more keys match than this, nothing is changed.\n",
    "digests": "# Of the policy, and of the list or backup that the keys come from.\n",
    "targets": "# Where it may run, and what matched there when the plan was made.\n",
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
class Plan:
    path: Path
    spec: Spec  # with no target
    note: str | None
    max_matches: int
    digests: Mapping[str, str]
    targets: tuple[PlannedTarget, ...]
    sha256: str = ""  # of the text that it was read from


class _Shapes(Option[dict[str, int]]):
    toml_types, toml_example = (dict,), '{"session:<hex>" = 600}'

    def from_toml(self, value: Any, folder: Path) -> Any:
        for shape, keys in value.items():
            Key("shape").from_toml(shape, folder)
            if type(keys) is not int:
                raise RefusedError('write each like this: shapes."session:<hex>" = 600')
        return value


_DIGESTS = [Text(name) for name in ("policy", "keys", "whole_list", "ids", "patterns")]
# Long ones name customers, and a plan is passed round. So they go in a file beside it.
_LISTS = (opt.PATTERNS, opt.PREFIX, opt.EXCLUDE)
_PATTERNS_FILE = File("patterns_file")
_TARGET: list[Option[Any]] = [
    *(Text(name) for name in ("server", "checksum")),
    *(Count(name) for name in ("db", "matches", "max_unlisted")),
    *(Flag(name) for name in ("estimated", "cluster")),
    *(Texts(name) for name in ("nodes", "ids")),
    _Shapes("shapes"),
]
_TABLES = ("selection", "options", "pace", "limits", "digests")


def check_plan_path(path: Path) -> None:
    """An earlier plan is replaced, and any other file is left alone."""
    require_creatable(path)
    if os.path.lexists(path):
        try:
            is_plan = path.is_file() and read_text(path).startswith(_FIRST_LINE[:18])
        except RefusedError:
            is_plan = False
        if not is_plan:
            raise opt.PLAN.refusal(f"would replace {path}, which is not a plan; give a new name")


def write_plan(plan: Plan) -> None:
    def stored(values: Iterable[tuple[Option[Any], Any]]) -> dict[str, object]:
        folder = plan.path.parent
        return {option.name: option.to_toml(v, folder) for option, v in values if v is not None}

    def table(name: str, values: Mapping[str, Any]) -> str:
        return f"{_COMMENTS.get(name, '')}[{name}]\n{tomli_w.dumps(values)}" if values else ""

    spec, now = plan.spec, datetime.now(UTC).replace(microsecond=0)
    top = {"version": VERSION, "operation": spec.operation.name, "made_at": now}
    targets = "\n".join(f"[[targets]]\n{_target_text(target)}" for target in plan.targets)
    selected, digests = stored(spec.selection.arguments), dict(plan.digests)
    files = {}
    long_lists = [each for each in _LISTS if len(spec.selection.arguments[each]) > FEW_PATTERNS]
    if long := {each.name: selected.pop(each.name) for each in long_lists}:
        apart = plan.path.with_name(f"{plan.path.name}.patterns")
        files[apart] = tomli_w.dumps(long)
        selected[_PATTERNS_FILE.name] = show_path(apart.name)
        digests["patterns"] = _digest_of(long)
    sections = [
        f"{_FIRST_LINE}\n{tomli_w.dumps(top | stored([(opt.NOTE, plan.note)]))}",
        table("selection", selected),
        table("options", stored(spec.kept)),
        table("pace", stored((option, getattr(spec.pace, option.name)) for option in opt.PACE)),
        table("limits", {"max_matches": plan.max_matches}),
        table("digests", digests),
        _COMMENTS["targets"] + targets,
    ]
    # tomli_w gives each item of a list its own line, which only a long list needs.
    text = re.sub(r"(?m)\[\n((?: {4}.*,\n)+)\]$", _on_one_line, "\n".join(filter(None, sections)))
    for path, content in (files | {plan.path: text}).items():
        try:
            replace_file(path, content)
        except OSError as error:
            raise RefusedError(f"cannot write {path}: {error.strerror}") from None


def _digest_of(lists: Mapping[str, Any]) -> str:
    return summary((f"{name} {each}".encode() for name in lists for each in lists[name]), "pattern")


def _selected(file: TomlFile, digest: str | None) -> dict[str, Any]:
    """With the patterns that were too many to hold."""
    selected = file.table("selection", (*SELECTION, _PATTERNS_FILE))
    if not (path := selected.pop(_PATTERNS_FILE.name, None)):
        return selected
    with file.blaming("selection", _PATTERNS_FILE.name):
        apart = TomlFile(path, VERSION, "plan again")
        lists = apart.table("", _LISTS)
        if _digest_of(apart.document) != digest:
            raise RefusedError("it has changed since the plan was made; put it back, or plan again")
    return selected | {name: each + selected.get(name, ()) for name, each in lists.items()}


def _on_one_line(found: re.Match[str]) -> str:
    items = " ".join(line.strip() for line in found[1].split("\n")).rstrip().removesuffix(",")
    return f"[{items}]" if len(items) < 80 else found[0]


def _target_text(target: PlannedTarget) -> str:
    known = target.fingerprint.shortened()
    values = {"server": known.server, "db": target.db, "matches": target.matches}
    flags = {"estimated": target.estimated, "cluster": known.cluster}
    optional = {**flags, "nodes": known.nodes, "ids": known.ids}
    values |= {name: value for name, value in optional.items() if value}
    values["checksum"] = _checksum(known)
    if target.max_unlisted is not None:
        values["max_unlisted"] = target.max_unlisted
    shapes = [f"shapes.{tomli_w.dumps({shape: keys})}" for shape, keys in target.shapes.items()]
    return tomli_w.dumps(values) + "".join(shapes)


def _checksum(known: Fingerprint) -> str:
    """People read `server`, and keysweep also goes by the rest, so they must not come apart."""
    return id_of(known.server, str(known.cluster), *known.nodes, *known.ids)[:8]


def read_plan(path: FilePath, changes: Mapping[str, type[Change]]) -> Plan:
    """`changes` are the operations that it may name."""
    with refusals_about(f"plan {show_path(path)}"):
        file = TomlFile(Path(path), VERSION, "fix that, or plan again")
        if not file.document.keys() & {"operation", "targets"}:
            raise RefusedError(f"it is not a plan; write one with {opt.PLAN}")
        return _plan(file, changes)


def _plan(file: TomlFile, changes: Mapping[str, type[Change]]) -> Plan:
    at_top = (Choice("operation", choices=list(changes)), Time("made_at"), opt.NOTE)
    homes: dict[str, Iterable[Option[Any]]] = {
        "selection": SELECTION,
        "pace": opt.PACE,
        "limits": [opt.MAX_MATCHES],
    }
    file.hints = {o.name: f"it belongs under [{at}]" for at, known in homes.items() for o in known}
    top = file.top([*at_top, *map(Table, _TABLES), Tables("targets")], "operation", "targets")
    if not top["targets"]:
        raise file.error("", "targets", "it names no server; plan again")
    operation = changes[top["operation"]]
    own = [*operation.options, opt.POLICY]
    needed = [each.name for each in own if not (each.all_flags or each.metavar.startswith("["))]
    arguments = file.table("options", own, *needed)
    digests = file.table("digests", _DIGESTS, "policy")
    selection = file.build("selection", _selection, _selected(file, digests.get("patterns")))
    if not operation.selects and selection.arguments.by_name() != {"all": True}:
        raise file.error("", "operation", f"a {operation.name} takes every key, and no selection")
    spec = Spec(
        operation=operation,
        target=None,
        selection=selection,
        arguments=Arguments(own, arguments, operation.name),
        pace=file.build("pace", Pace, file.table("pace", opt.PACE)),
        hooks=Hooks(),
    )
    with file.blaming("", "operation"):  # the call would refuse these too, but with no line
        require_selects(operation, selection)
        operation.check(spec)
    if operation.needs_all_flag(spec):
        try:
            selection.require_narrow()
        except RefusedError:
            why = "this selects every key, or nearly; narrow it, or add all = true"
            raise file.error("selection", "patterns", why) from None
    return Plan(
        path=file.path,
        spec=spec,
        note=top.get("note"),
        max_matches=file.table("limits", [opt.MAX_MATCHES], "max_matches")["max_matches"],
        digests=digests,
        targets=tuple(_target(file, at) for at in range(len(top["targets"]))),
        sha256=hashlib.sha256(file.text.encode()).hexdigest(),
    )


def _target(file: TomlFile, at: int) -> PlannedTarget:
    read = file.table("targets", _TARGET, "server", "db", "checksum", at=at)
    known = {name: read.pop(name) for name in read.keys() & {"server", "cluster", "nodes", "ids"}}
    if read.pop("checksum") != _checksum(fingerprint := Fingerprint(**known)):
        why = "it has been edited, or its nodes or ids; for another server, make a new plan"
        raise file.error("targets", "server", why, at)
    return PlannedTarget(fingerprint=fingerprint, **read)


def _selection(patterns: tuple[bytes, ...] = (), **arguments: Any) -> Selection:
    return Selection(*patterns, **arguments)
