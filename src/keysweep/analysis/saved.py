"""Reading an audit that was saved with --json, as far as a comparison needs it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from keysweep.analysis.report import FORMAT, unjudged_in
from keysweep.errors import RefusedError
from keysweep.keys.selection import in_words
from keysweep.spec import options as opt
from keysweep.spec.spelling import spelt
from keysweep.storage.fingerprint import Fingerprint, Likeness, recognize, short_ids
from keysweep.text import show, show_path, to_bytes, unshow

MAX_BYTES = 200_000_000


class Totals(NamedTuple):
    """Of one shape."""

    keys: int
    keys_error: int
    memory_bytes: int
    memory_error: int
    largest_bytes: int


_MANY_PATTERNS = re.compile(r"[^ ,]+ (or|and) [^ ,]+(?: \1 [^ ,]+)+")


@dataclass(frozen=True, kw_only=True)
class SavedAudit:
    taken_at: str
    target: str  # empty if the release that wrote it saved none
    db: int
    exact: bool
    unjudged: int  # keys that a filter could not judge; in a sample, those that it met
    has_sizes: bool
    keys_per_measured: float
    addresses: tuple[str, ...]
    nodes: tuple[Fingerprint, ...]
    shapes: dict[str, Totals]

    @classmethod
    def read(
        cls, path: str | os.PathLike[str], selection: str, separator: str
    ) -> list["SavedAudit"]:
        """One for each database. An audit of another selection would mislead, and is refused."""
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
                return [cls.of(each) for each in saved.get("parts") or [saved]]
        except OSError as error:
            problem = f"cannot read it: {error.strerror}; check the path"
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, RefusedError):
            how = spelt("`keysweep audit --json > FILE`", "`json.dump(report.to_dict(), file)`")
            problem = f"it is not a saved audit; make one with {how}"
        raise RefusedError(f"{opt.SINCE} {show_path(path)}: {problem}")

    @classmethod
    def of(cls, fields: Any) -> "SavedAudit":
        """From the fields of an `Audit`, as they are in its JSON."""
        servers = [dict(server) for server in fields["servers"]]
        target = _printable(fields.get("target", ""))
        return cls(
            taken_at=_printable(fields["taken_at"]),
            target=target,
            db=int(fields["db"]),
            exact=bool(fields["exact"]),
            unjudged=sum(map(_number, unjudged_in(dict(fields["skipped"])).values())),
            has_sizes=bool(fields["has_sizes"]),
            keys_per_measured=max(1.0, float(fields["keys_per_measured"])),
            addresses=tuple(_printable(server["address"]) for server in servers),
            nodes=fingerprints(target, servers),
            shapes=_leaves(fields["tree"]),
        )

    def likeness(self, now: Iterable[Fingerprint]) -> Likeness:
        pairs = product(self.nodes, now)
        return max((recognize(*pair) for pair in pairs), default=Likeness.OTHER)


def fingerprints(target: str, servers: Iterable[Mapping[str, Any]]) -> tuple[Fingerprint, ...]:
    """From the fields of each `ServerMemory`, of which early releases saved no ids."""
    return tuple(
        Fingerprint(
            server=target or server["address"],
            nodes=(server["address"],),
            ids=short_ids(str(server.get(name) or "") for name in ("run_id", "replication_id")),
        )
        for server in servers
    ) or (Fingerprint(server=target),)


def audits_of(saved: list[SavedAudit], now: tuple[Fingerprint, ...]) -> list[SavedAudit]:
    """Those of the server that is likeliest to be this one."""
    likenesses = [each.likeness(now) for each in saved]
    best = max(likenesses, default=Likeness.OTHER)
    return [each for each, found in zip(saved, likenesses, strict=True) if best and found is best]


def earlier_audit(
    saved: list[SavedAudit], now: tuple[Fingerprint, ...], db: int, *, is_only: bool
) -> SavedAudit | None:
    """An audit of one database may be compared with another server's, and the report says so."""
    same_db = [each for each in saved if each.db == db]
    same_place = [each for each in audits_of(saved, now) if each.db == db]
    if same_place or not (saved and is_only):
        return same_place[0] if same_place else None
    if not same_db:
        dbs = " and ".join(str(db) for db in sorted({each.db for each in saved}))
        raise RefusedError(f"{opt.SINCE} is an audit of db {dbs}; choose that one with {opt.DB}")
    if len(same_db) > 1:
        raise RefusedError(
            f"{opt.SINCE} is an audit of several servers, but not of {now[0].server}"
        )
    return same_db[0]


def _selection_of(saved: Any) -> str:
    """Version 0.1.0 wrote "the names in the list"."""
    return _MANY_PATTERNS.sub(
        _digested, re.sub("^the names in ", "the keys in ", saved["selection"])
    )


def _digested(found: re.Match[str]) -> str:
    """Earlier audits spelt out any number of patterns."""
    return in_words(list(map(unshow, found[0].split(f" {found[1]} "))), found[1])


def _printable(text: object) -> str:
    return str(text) if str(text).isprintable() else show(to_bytes(str(text)))


def _number(value: Any) -> int:
    if not 0 <= value < 1 << 63:
        raise ValueError(value)
    return int(value)


def _leaves(group: Any) -> dict[str, Totals]:
    leaves: dict[str, Totals] = {}
    for node in group["children"]:
        if node["children"]:
            leaves |= _leaves(node)
            continue
        numbers = [*(node[name] for name in Totals._fields[:-1]), node["largest"]["memory_bytes"]]
        leaves[show(unshow(_printable(node["shape"])))] = Totals(*map(_number, numbers))
    return leaves
