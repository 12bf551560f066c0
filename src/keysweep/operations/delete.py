"""`keysweep.delete`."""

import os
from dataclasses import replace
from pathlib import Path

from keysweep.actions import Action
from keysweep.actions.deleting import Unlink, UnlinkIf
from keysweep.actions.indexing import unindexing_at_once
from keysweep.actions.looking import Spared
from keysweep.actions.modules import COMPACTION_NOTE, compaction_checks, may_have_time_series
from keysweep.actions.saving import SaveValues, SizeLimit, UnlinkSaved
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.client.probes import may_run, setting, stop_touching
from keysweep.engine.change import Mode, carry_out
from keysweep.engine.events import Hooks, Preview, Result
from keysweep.engine.scope import Scope
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.engine.verb import Verb, require_scripting
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Fact, Facts
from keysweep.keys.selection import Selection, as_selection
from keysweep.pace.settings import Pace
from keysweep.sources.index import IndexMembers
from keysweep.sources.lists import scope_of
from keysweep.storage.policy_file import FilePath

_USUAL_BULK_BYTES = 512 << 20


class _Delete(Verb):
    name = "delete"
    converges = True
    removes = True

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._index: IndexMembers | None = None  # if deleted keys are to be taken out of one

    def prepare(self, session: Session, plan: dict[str, int]) -> None:
        scope = self.scope
        if not isinstance(scope, IndexMembers) or scope.is_empty:
            return
        # A run that was stopped may have deleted all the keys, and not yet their members.
        if scope.holds_keys or plan.get("index_holds_keys"):
            self._index, plan["index_holds_keys"] = scope, 1
        else:
            session.note(
                "The index is left as it is, because hardly any of its members are keys in this "
                "database. They may be ids, or their keys may be gone already."
            )

    @property
    def changes_index(self) -> bool:
        return self._index is not None

    def admit(self, node: Node) -> None:
        selection = self.scope.selection
        if selection.conditions.needs:
            require_scripting(node, "a filter")
        if selection.index is not None:
            require_scripting(node, "--index")

    def actions(self, session: Session, node: Node) -> list[Action]:
        if self._index and not node.myself:
            return [
                *self._deleting(session, node),
                *unindexing_at_once(self._index.index(self.backup)),
            ]
        return self._deleting(session, node)

    def _deleting(self, session: Session, node: Node) -> list[Action]:
        conditions = self.scope.selection.conditions
        return [UnlinkIf(conditions) if conditions.needs else Unlink()]

    def index_job(self, session: Session) -> Job | None:
        """In a cluster, a restart can bring back keys and not their members. So those go last."""
        if not (index := self._index) or not session.topology.is_cluster:
            return None
        job = index.job(
            lambda node: self.guarded(index.unindexing_in_cluster(session, node, self.backup))
        )
        return replace(job, meets_again=False)

    def plan(self, session: Session, preview: Preview, plan: dict[str, int]) -> Preview:
        if self.protection.patterns or not self.scope.selection.is_everything:
            return preview
        hint = f"That is the whole database: `keysweep flush -n {preview.db}` empties it at once."
        return replace(preview, hints=(*preview.hints, hint))


class _DeleteSaved(_Delete):
    needs: frozenset[Fact] = frozenset({"size"})
    cost = 14

    def __init__(self, scope: Scope, path: Path) -> None:
        super().__init__(scope)
        self.backup_path = path

    def prepare(self, session: Session, plan: dict[str, int]) -> None:
        super().prepare(session, plan)
        longest = setting(session.snapshot.nodes[0].link, "proto-max-bulk-len") or ""
        restorable = min(
            int(longest) if longest.isdigit() else _USUAL_BULK_BYTES, _USUAL_BULK_BYTES
        )
        self._limit = SizeLimit(session.pace.max_latency, restorable)
        if any(map(may_have_time_series, session.snapshot.nodes)):
            session.note(COMPACTION_NOTE)

    def rehearsal(self, session: Session, node: Node) -> list[Action]:
        return [*compaction_checks(node, dry_run=True), *super().rehearsal(session, node)]

    def spares(self, name: bytes, facts: Facts) -> Spared | None:
        return self._limit.judge(name, facts)

    def admit(self, node: Node) -> None:
        require_scripting(node, "--backup")
        if not may_run(node.link, b"RESTORE", 0, b"not a payload"):
            raise RefusedError(
                f"{node.address} would not let this user restore the backup; "
                "allow it RESTORE (+restore)"
            )
        if not (may_run(node.link, b"DUMP") and may_run(node.link, b"MEMORY USAGE")):
            raise RefusedError(f"--backup needs DUMP and MEMORY USAGE, which {node.address} denies")
        compaction_checks(node, dry_run=False)  # it may refuse
        if not stop_touching(node.link) and self.scope.selection.conditions.idle_over is not None:
            raise RefusedError(
                "saving a key would reset the idle time that --idle-over must check again; "
                "together they need CLIENT NO-TOUCH (Redis 7.2)"
            )

    def _deleting(self, session: Session, node: Node) -> list[Action]:
        assert self.backup
        settings = (self.scope.selection.conditions, self._limit, self.backup)
        return [
            *compaction_checks(node, dry_run=False),
            SaveValues(*settings),
            UnlinkSaved(*settings),
        ]


def delete(
    target: AnyTarget,
    selection: str | bytes | Selection,
    *,
    backup: str | os.PathLike[str] | None = None,
    pace: Pace | None = None,
    dry_run: bool = False,
    until_clean: bool = False,
    resume: bool = False,
    policy: FilePath | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """UNLINK the selected keys from a live server.

    Raises RefusedError or FailedError if the sweep cannot begin. Once it has begun there is
    always a result, and only the status `complete` means that no selected key is left.
    """
    selection = as_selection(selection)
    selection.require_narrow()
    if until_clean and selection.is_listed:
        raise RefusedError("--until-clean walks the keyspace; a list or index is read only once")
    scope = scope_of(selection)
    verb = _Delete(scope) if backup is None else _DeleteSaved(scope, Path(backup))
    mode = Mode(dry_run=dry_run, resume=resume, policy=policy, until_clean=until_clean)
    return carry_out(verb, target, mode, pace, hooks)
