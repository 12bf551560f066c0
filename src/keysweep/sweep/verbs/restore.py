"""`keysweep.restore`."""

import dataclasses
import os
from pathlib import Path

from keysweep.errors import FailedError, RefusedError
from keysweep.journal.policy_file import FilePath
from keysweep.keys.selection import Selection, as_selection
from keysweep.pace.settings import Pace
from keysweep.server.access import AnyTarget
from keysweep.server.node import Node
from keysweep.server.probes import can_load, clock_offset_s
from keysweep.sweep import looking
from keysweep.sweep.actions import Action
from keysweep.sweep.actions.restoring import (
    EXISTS,
    RETIMED,
    DropExpired,
    Foresee,
    RestoreDeadlines,
    RestoreValues,
    incompatible,
)
from keysweep.sweep.actions.saving import DUMP_S_PER_BYTE
from keysweep.sweep.change import Mode, carry_out
from keysweep.sweep.events import Hooks, Preview, Result
from keysweep.sweep.scopes.backup import Backup
from keysweep.sweep.session import Session
from keysweep.sweep.verb import Verb, require_scripting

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
                f"Its largest value may hold up the server for {stall_s * 1000:,.0f} ms or more."
            )

    def admit(self, node: Node) -> None:
        if not self._of_values:
            require_scripting(node, "restoring deadlines")
        elif self._backup.some_payload and not can_load(node.link, self._backup.some_payload):
            raise RefusedError(incompatible(node.product, self._header.server))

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
        foresee = Foresee(of_values=self._of_values, replace=replace, clock_offset_s=offset_s)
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
    policy: FilePath | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """Undo a run that was made with a backup. What has changed since stays, unless `replace`."""
    selection = as_selection(selection)
    selection.require_filled()
    scope = Backup(Path(backup), selection)
    mode = Mode(dry_run=dry_run, resume=resume, policy=policy)
    result = carry_out(_Restore(scope, replace), target, mode, pace, hooks)
    if scope.file.damaged_at and result.status == "complete":
        reason = "the backup is damaged, so keys are missing; look for another copy of it"
        return dataclasses.replace(result, status="incomplete", reason=reason)
    return result
