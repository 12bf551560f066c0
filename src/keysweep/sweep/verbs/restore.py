"""`keysweep.restore`."""

import dataclasses
import os
from pathlib import Path

from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection, as_selection
from keysweep.pace.settings import Pace
from keysweep.server.access import AnyTarget
from keysweep.server.node import Node
from keysweep.server.probes import clock_offset_s
from keysweep.sweep.actions import Action
from keysweep.sweep.actions.restoring import DropExpired, Foresee, RestoreDeadlines, RestoreValues
from keysweep.sweep.actions.saving import DUMP_S_PER_BYTE
from keysweep.sweep.change import Mode, carry_out
from keysweep.sweep.events import Hooks, Result
from keysweep.sweep.scopes.backup import Backup
from keysweep.sweep.session import Session
from keysweep.sweep.verb import Verb, require_scripting


class _Restore(Verb):
    cost = 8

    def __init__(self, scope: Backup, replace: bool) -> None:
        super().__init__(scope)
        self.name = f"restore {replace}"
        self._backup = scope
        self._header = scope.file.header
        self._of_values = self._header.kind == "values"
        self._replace = replace

    def prepare(self, session: Session) -> None:
        access, backup = session.topology.access, self._backup
        if self._header.db != access.db and not access.is_db_named:
            raise RefusedError(
                f"the backup is from db {self._header.db}; "
                "say which database to restore into, with -n"
            )
        if backup.file.damaged_at:
            session.note(_damage(backup))
        if (stall_s := backup.largest_bytes * DUMP_S_PER_BYTE) > session.pace.max_latency:
            session.note(
                f"Its largest value may hold up the server for about {stall_s * 1000:,.0f} ms, "
                "as it did when it was saved."
            )

    def admit(self, node: Node) -> None:
        if not self._of_values:
            require_scripting(node, "restoring deadlines")

    def rehearsal(self, session: Session, node: Node) -> list[Action]:
        offset_s = clock_offset_s(node.link)
        foresee = Foresee(of_values=self._of_values, replace=self._replace, clock_offset_s=offset_s)
        return [DropExpired(offset_s), foresee]

    def actions(self, session: Session, node: Node) -> list[Action]:
        restore: Action = RestoreDeadlines(replace=self._replace)
        if self._of_values:
            made_by = self._header.server
            restore = RestoreValues(replace=self._replace, made_by=made_by, server=node.product)
        return [DropExpired(clock_offset_s(node.link)), restore]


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
    hooks: Hooks | None = None,
) -> Result:
    """Undo a run that was made with a backup. What has changed since stays, unless `replace`."""
    selection = as_selection(selection)
    selection.require_filled()
    scope = Backup(Path(backup), selection)
    mode = Mode(dry_run=dry_run, resume=resume)
    result = carry_out(_Restore(scope, replace), target, mode, pace, hooks)
    if scope.file.damaged_at and result.status == "complete":
        reason = "the backup is damaged, so keys are missing; look for another copy of it"
        return dataclasses.replace(result, status="incomplete", reason=reason)
    return result
