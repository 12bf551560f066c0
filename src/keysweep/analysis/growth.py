"""Comparing an audit with a saved one."""

import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from keysweep.analysis.report import FORMAT, Growth, ShapeReport
from keysweep.errors import RefusedError
from keysweep.keys.quoting import show, to_bytes

MAX_BYTES = 200_000_000


class _Totals(NamedTuple):
    keys: int = 0
    keys_error: int = 0
    memory_bytes: int = 0
    memory_error: int = 0


@dataclass(frozen=True)
class SavedAudit:
    taken_at: str
    db: int
    shapes: dict[str, _Totals]

    @classmethod
    def read(cls, path: str | os.PathLike[str], selection: str, separator: str) -> "SavedAudit":
        """Refuses an audit of another selection, since every difference would mislead."""
        try:
            with open(path, "rb") as file:
                saved = json.loads(file.read(MAX_BYTES))
            if saved["format"] > FORMAT:
                problem = "a newer keysweep wrote this file; upgrade keysweep to read it"
            elif saved["status"] != "complete":
                problem = "that audit did not finish, so its counts are too low; use a complete one"
            elif (_selection_of(saved), saved["separator"]) != (selection, separator):
                theirs = _printable(f"{saved['selection']}, split at {saved['separator']}")
                problem = f"it is an audit of {theirs}; select the same keys to compare with it"
            else:
                return cls(_printable(saved["taken_at"]), int(saved["db"]), _leaves(saved["tree"]))
        except OSError as error:
            problem = f"cannot read it: {error.strerror}; check the path"
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            problem = "it is not a saved audit; make one with `keysweep audit --json > FILE`"
        raise RefusedError(f"--since {show(os.fsencode(path))}: {problem}")

    def growth(self, tree: ShapeReport) -> tuple[Growth, ...]:
        now = {
            leaf.shape: _Totals(*(getattr(leaf, name) for name in _Totals._fields))
            for leaf in tree.leaves()
        }
        changes = []
        for shape in now.keys() | self.shapes.keys():
            old, new = self.shapes.get(shape, _Totals()), now.get(shape, _Totals())
            keys_changed = abs(new.keys - old.keys) > math.hypot(old.keys_error, new.keys_error)
            margin = math.hypot(old.memory_error, new.memory_error)
            if keys_changed or abs(new.memory_bytes - old.memory_bytes) > margin:
                changes.append(
                    Growth(
                        shape=shape,
                        keys_before=old.keys,
                        keys=new.keys,
                        memory_bytes_before=old.memory_bytes,
                        memory_bytes=new.memory_bytes,
                    )
                )
        changes.sort(
            key=lambda g: (g.memory_bytes_before - g.memory_bytes, g.keys_before - g.keys, g.shape)
        )
        return tuple(changes)


def _selection_of(saved: Any) -> str:
    """Version 0.1.0 wrote "the names in the list"."""
    return re.sub("^the names in ", "the keys in ", saved["selection"])


def _printable(text: object) -> str:
    return str(text) if str(text).isprintable() else show(to_bytes(str(text)))


def _leaves(group: Any) -> dict[str, _Totals]:
    leaves: dict[str, _Totals] = {}
    for node in group["children"]:
        measures = _Totals(*(int(node[name]) for name in _Totals._fields))
        leaves |= _leaves(node) if node["children"] else {_printable(node["shape"]): measures}
    return leaves
