"""`keysweep.restore`."""

import dataclasses
import os
from pathlib import Path

from keysweep.actions import Action
from keysweep.actions.indexing import RestoreEntries
from keysweep.actions.restoring import (
    EXISTS,
    RETIMED,
    DropExpired,
    Foresee,
    RestoreDeadlines,
    RestoreValues,
    incompatible,
)
from keysweep.actions.saving import DUMP_S_PER_BYTE
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.client.probes import can_load, clock_offset_s
from keysweep.engine import looking
from keysweep.engine.change import Mode, carry_out
from keysweep.engine.events import Hooks, Preview, Result
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.engine.verb import Verb, require_memory_metrics, require_scripting
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, as_selection
from keysweep.keys.slots import slot_of
from keysweep.pace.settings import Pace
from keysweep.sources.backup import Backup
from keysweep.storage.backup_format import Header
from keysweep.storage.policy_file import FilePath

_LOOK_S = 0.5


class _Restore(Verb):
    cost = 8

    def __init__(self, scope: Backup, replace: bool) -> None:
        super().__init__(scope)
        self.name = f"restore {replace}"
        self._backup = scope
        self._header = scope.file.header
        self._of_values = self._header.kind == "values"
        self._replace = replace

    def prepare(self, session: Session, plan: dict[str, int]) -> None:
        access, backup = session.topology.access, self._backup
        if self._header.db != access.db and not access.is_db_named:
            raise RefusedError(
                f"the backup is from db {self._header.db}; "
                "say which database to restore into, with -n"
            )
        if backup.index is not None and self.protection.covers(backup.index):
            raise RefusedError(
                f"the policy protects {show(backup.index)}, and restore would put the keys back "
                "in that index; run it without the policy"
            )
        if backup.index is not None:
            session.note(f"The keys also go back into their index, {show(backup.index)}.")
        if elsewhere := _elsewhere(session, self._header):
            session.note(elsewhere)
        if backup.file.damaged_at:
            session.note(_damage(backup))
        if (stall_s := backup.largest_bytes * DUMP_S_PER_BYTE) > session.pace.max_latency:
            session.note(
                f"Its largest value may hold up the server for {stall_s * 1000:,.0f} ms or more."
            )

    def admit(self, node: Node) -> None:
        if not self._of_values:
            require_scripting(node, "restoring TTLs")
        elif self._backup.some_payload and not can_load(node.link, self._backup.some_payload):
            raise RefusedError(incompatible(node.product, self._header.server))
        if self.changes_index:
            require_scripting(node, "restoring an index")
        require_memory_metrics(node, "a restore")

    @property
    def changes_index(self) -> bool:
        return self._backup.index is not None

    def index_job(self, session: Session) -> Job | None:
        if (index := self._backup.index) is None:
            return None
        return Job(
            self._backup.index_entries,
            lambda node: [RestoreEntries(index)],
            1 << slot_of(index),
            needs_settled_slots=True,
            names_are_keys=False,
        )

    def plan(self, session: Session, preview: Preview, plan: dict[str, int]) -> Preview:
        """Try the sample against the server, to say how much would really come back."""

        def checks(node: Node) -> list[Action]:
            return self.guarded(self._foresee(node, replace=False))

        sample = list({bytes(name): name for name in self._backup.sample}.values())
        try:
            counts = looking.rehearse(session, sample, checks, _LOOK_S)
        except FailedError:
            return preview
        scale = preview.matches / max(1, counts["matched"])
        reasons = {**counts["skipped"], "no longer exists": counts["gone"]}
        spared = {why: round(n * scale) for why, n in reasons.items() if n and why != "listed"}
        newer = spared.pop(EXISTS if self._of_values else RETIMED, 0) if self._replace else 0
        return dataclasses.replace(
            preview,
            changes=preview.matches - sum(spared.values()),
            spared=spared,
            overwrites=newer,
            exact=preview.exact and (counts["matched"] >= preview.matches or not (spared or newer)),
        )

    def rehearsal(self, session: Session, node: Node) -> list[Action]:
        return self._foresee(node, replace=self._replace)

    def _foresee(self, node: Node, *, replace: bool) -> list[Action]:
        offset_s = clock_offset_s(node.link)
        foresee = Foresee(
            of_values=self._of_values,
            replace=replace,
            clock_offset_s=offset_s,
            slack_ms=self._backup.slack_ms,
        )
        return [DropExpired(offset_s), foresee]

    def actions(self, session: Session, node: Node) -> list[Action]:
        restore: Action = RestoreDeadlines(replace=self._replace, slack_ms=self._backup.slack_ms)
        if self._of_values:
            made_by = self._header.server
            restore = RestoreValues(replace=self._replace, made_by=made_by, server=node.product)
        return [DropExpired(clock_offset_s(node.link)), restore]


def _elsewhere(session: Session, header: Header) -> str | None:
    nodes, topology = session.snapshot.nodes, session.topology
    addresses = [node.address for node in nodes]
    addresses += [replica for node in nodes for replica in topology.replicas_of(node)]
    source = header.server.partition(" at ")[2]
    if source in map(str, addresses) and header.db == topology.access.db:
        return None
    return (
        f"This is not where the backup came from. It was made from db {header.db} of {source}, "
        f"and would be restored into db {topology.access.db} of {addresses[0]}."
    )


def _damage(backup: Backup) -> str:
    return (
        f"The backup is damaged or cut short at byte {backup.file.damaged_at:,}: "
        "only the keys in its intact parts can be restored."
    )


def restore(
    target: AnyTarget,
    backup: str | os.PathLike[str],
    selection: str | bytes | Selection = "*",
    *,
    replace: bool = False,
    pace: Pace | None = None,
    dry_run: bool = False,
    resume: bool = False,
    policy: FilePath | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """Undo a run that was made with a backup. What has changed since stays, unless `replace`."""
    selection = as_selection(selection)
    selection.require_filled()
    if not isinstance(replace, bool):  # the text "no" is truthy
        raise RefusedError("replace must be True or False")
    scope = Backup(Path(backup), selection)
    mode = Mode(dry_run=dry_run, resume=resume, policy=policy)
    result = carry_out(_Restore(scope, replace), target, mode, pace, hooks)
    if scope.file.damaged_at and result.status == "complete":
        reason = "the backup is damaged, so keys are missing; look for another copy of it"
        return dataclasses.replace(result, status="incomplete", reason=reason)
    return result
