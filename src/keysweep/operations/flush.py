"""Empty one whole database, with FLUSHDB ASYNC on every primary."""

from dataclasses import replace
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.deleting import CountDatabase, FlushDatabase, without_flushdb
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.client.probes import count_search_indexes, is_removed
from keysweep.engine.events import Result
from keysweep.errors import RefusedError
from keysweep.preview.estimate import Preview
from keysweep.sources import Source
from keysweep.sources.keyspace import WholeDatabase
from keysweep.spec import options as opt
from keysweep.spec.spelling import delete_all
from keysweep.sweep.change import Change, Wording
from keysweep.sweep.driver import sweep
from keysweep.sweep.spec import ChangeOptions, Spec


def flush(
    target: AnyTarget,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Empty the database that the target names, on every primary, with FLUSHDB ASYNC."""
    return sweep(Spec.of(Flush, locals()))


class Flush(Change):
    name = "flush"
    would = "keys would be flushed"
    selects = ()
    examples = {
        "Show a preview, ask, then empty database 3. Even 0 must be named": (
            "keysweep flush -n 3 -u redis://localhost"
        ),
        "Only report how many keys it holds": (
            "keysweep flush -n 3 --dry-run -u redis://localhost"
        ),
    }
    common = "--url --db --dry-run --yes"
    wording = Wording(
        label="Flush",
        action="flush",
        done="flushed",
        undo="none: to keep a backup, use `delete --all --backup FILE` instead",
    )
    removes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec.pace.rate or spec.pace.max_keys:
            raise RefusedError(
                f"a flush is one command, so {opt.RATE} and {opt.MAX_KEYS} cannot hold; "
                f"use {delete_all()}"
            )

    def choose_source(self) -> Source:
        if not self.database.access.is_db_named:
            raise RefusedError(
                f"name the database to empty, with {opt.DB} or in the URL, even if it is 0"
            )
        if self.protection.patterns:
            raise RefusedError(
                f"a flush cannot keep the keys that the policy protects; use {delete_all()}"
            )
        return WholeDatabase()

    def prepare(self) -> None:
        """A dry run is not refused, so it says what the real one would."""
        for node in self.job.target.nodes:
            if risk := _risk_to_indexes(node):
                self.note(f"The flush would be refused: {risk}.")
                return

    def admit(self, node: Node) -> None:
        if is_removed(node.link, b"FLUSHDB"):
            raise RefusedError(
                f"{node.address} has no FLUSHDB, which has been renamed or removed. "
                f"{without_flushdb()}"
            )
        if risk := _risk_to_indexes(node):
            raise RefusedError(risk)

    def dry_run_actions(self, node: Node) -> list[Action]:
        return [CountDatabase()]

    def actions(self, node: Node) -> list[Action]:
        return [FlushDatabase()]

    def complete_preview(self, preview: Preview) -> Preview:
        return replace(preview, expected_seconds=0.0)


def _risk_to_indexes(node: Node) -> str | None:
    count, address = count_search_indexes(node.link), node.address
    if count is None:
        return (
            f"FLUSHDB drops search indexes, and {address} does not tell this user whether it has "
            f"any; allow it FT._LIST (+ft._list), or use {delete_all()}, which keeps them"
        )
    if count:
        indexes = "1 search index" if count == 1 else f"{count:,} search indexes"
        return (
            f"FLUSHDB would drop {indexes} on {address}; use {delete_all()}, which keeps indexes, "
            "or first drop each one that FT._LIST shows with FT.DROPINDEX"
        )
    return None
