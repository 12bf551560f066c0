"""`keysweep.delete`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.deleting import Unlink, UnlinkIf
from keysweep.actions.indexing import Index, unindexing_at_once, unindexing_in_cluster
from keysweep.actions.inspecting import Skip
from keysweep.actions.membership import IsListed
from keysweep.actions.memory_goal import MemoryGoal
from keysweep.actions.modules import COMPACTION_NOTE, compaction_checks, may_have_time_series
from keysweep.actions.saving import SaveValues, SizeLimit, UnlinkSaved
from keysweep.actions.saving_pieces import SaveInPieces
from keysweep.client.backup_probe import BackupSupport, backup_support
from keysweep.client.cursors import table_cursors
from keysweep.client.node import Node
from keysweep.client.probes import is_removed, may_run, setting, stop_touching
from keysweep.engine.control import Control
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.policy import Protection
from keysweep.keys.selection import Selection, as_selection
from keysweep.keys.slots import slot_of
from keysweep.operations.hooks import require_flags
from keysweep.operations.steps import memory_goal
from keysweep.operations.steps.change import Request, change
from keysweep.operations.steps.opening import Chosen
from keysweep.operations.steps.operation import (
    Operation,
    Plan,
    refuse_if_protected,
    require_scripting,
)
from keysweep.operations.steps.options import ChangeOptions, Mode
from keysweep.operations.steps.places import Targets, given_targets, is_several
from keysweep.operations.steps.selected import StillSelected
from keysweep.preview.report import Preview
from keysweep.preview.tables import shrink_hints
from keysweep.sources.lists import IndexedKeys
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.files import FilePath

_USUAL_BULK_BYTES = 512 << 20


def delete(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    backup: FilePath | None = None,
    until_clean: bool = False,
    until_memory: int | str | None = None,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """UNLINK the selected keys from a live server.

    Raises RefusedError or FailedError if the run cannot begin. Once it has begun there is always a
    result, and only the status `complete` means that no selected key is left, apart from
    those that it counts as skipped. With `until_memory`, such as "80%" or a number of bytes, it
    means that used memory is down to that.
    """
    target = given_targets(target, targets)
    selection = as_selection(selection)
    require_flags(until_clean=until_clean)
    if until_clean and selection.is_listed:
        raise RefusedError(
            "--until-clean scans the keyspace again, but a list or index is read only once; drop it"
        )
    if until_clean and until_memory is not None:
        raise RefusedError("--until-clean and --until-memory are different goals; keep one")
    mode = Mode(**options)
    goal = None if until_memory is None else MemoryGoal.parse(until_memory, dry_run=mode.dry_run)

    def operation(chosen: Chosen, file: Path | None) -> Operation:
        deleting = _Delete(selection, goal) if file is None else _DeleteSaved(selection, goal, file)
        deleting.until_clean = until_clean
        deleting.suggests_flush = not is_several(target, all_dbs)
        return deleting

    arguments = {"until_clean": until_clean, "until_memory": until_memory}
    request = Request(
        name="delete",
        selection=selection,
        operation=operation,
        arguments=arguments,
        backup=backup,
        all_dbs=all_dbs,
    )
    return change(request, target, mode)


class _Delete(Operation):
    name = "delete"
    applies_filters = True
    removes = True
    suggests_flush = True

    def __init__(self, selection: Selection, goal: MemoryGoal | None) -> None:
        self._goal = goal
        self.converges, self.needs_every_node = goal is None, goal is not None
        self._conditions = selection.conditions
        self._index_key = selection.index
        self._index: Index | None = None  # if deleted keys are to be taken out of it

    def respect(self, protection: Protection) -> None:
        refuse_if_protected(protection, self._index_key)

    def prepare(self, job: Job, control: Control, plan: Plan) -> None:
        if self._goal:
            memory_goal.prepare(job, self._goal)
        self._selected, source = StillSelected(job), job.source
        if not (
            isinstance(source, IndexedKeys) and source.members.collection and source.spool.count
        ):
            return
        if source.holds_keys:
            is_sorted = source.members.collection.remove == b"ZREM"
            self._index = Index(source.members.key, is_sorted, source.template)
            self.changes_index = True
            if source.key_share < 1:
                job.target.note(
                    f"About {max(0.01, 1 - source.key_share):.0%} of the index's members have no "
                    "key. The delete removes those from the index as well."
                )
        else:
            job.target.note(
                "The index is left as it is, because hardly any of its members are keys in this "
                "database. Their keys may be gone already. If they are ids, say how to make keys "
                "of them, as in --index-template 'job:{}', or check the template that you gave."
            )

    def admit(self, job: Job, node: Node) -> None:
        if self._conditions.has_filters:
            require_scripting(node, "a filter")
        if self._index_key is not None:
            require_scripting(node, "--index")
        self._selected.admit(node)

    def complete_preview(self, job: Job, control: Control, preview: Preview, plan: Plan) -> Preview:
        if self._goal:
            return memory_goal.with_goal(job, preview, self._goal)
        preview = replace(preview, hints=(*preview.hints, *shrink_hints(job, preview)))
        if not job.selection.is_everything or (job.prechecks and job.prechecks.protection.patterns):
            return preview
        if not self.suggests_flush or is_removed(job.target.nodes[0].link, b"FLUSHDB"):
            return preview
        hint = f"That is the whole database: `keysweep flush -n {preview.db}` empties it at once."
        return replace(preview, hints=(*preview.hints, hint))

    def dry_run_actions(self, job: Job, node: Node) -> list[Action]:
        actions = super().dry_run_actions(job, node)
        if self._goal and self._goal.is_dry_run:  # --max-matches counts every match
            actions += memory_goal.actions(job, node, self._goal)
        return actions

    def actions(self, job: Job, node: Node, backup: BackupWriter | None) -> list[Action]:
        actions = memory_goal.actions(job, node, self._goal) if self._goal else []
        actions += self._selected.actions(node, partial(self._deleting, node, backup))
        if self._index and not node.myself:
            actions += unindexing_at_once(replace(self._index, backup=backup))
        return actions

    def _deleting(
        self, node: Node, backup: BackupWriter | None, conditions: Conditions, is_listed: IsListed
    ) -> list[Action]:
        return [UnlinkIf(conditions) if conditions.has_filters else Unlink()]

    def index_job(self, job: Job, backup: BackupWriter | None) -> Job | None:
        """In a cluster, a restart can bring back keys and not their members. So those go last."""
        if not (self._index and self._selected.membership and job.target.topology.is_cluster):
            return None
        index = replace(self._index, backup=backup, removed=self._selected.membership.removed)

        def actions(node: Node) -> list[Action]:
            assert node.myself
            assert job.prechecks
            holder = job.target.topology.inspect_owner(f"{node.id} index", slot_of(index.key), node)
            unindexing = unindexing_in_cluster(index, holder, node.myself.importing)
            return [*job.prechecks.protecting(), *unindexing]

        return job.side_job(job.source, job.selection, actions)

    def conclude(self, job: Job, result: Result) -> Result:
        return memory_goal.concluded(job, result, self._goal) if self._goal else result


class _DeleteSaved(_Delete):
    needs: frozenset[Fact] = frozenset({"size"})
    cost = 11
    moves_values = True

    def __init__(self, selection: Selection, goal: MemoryGoal | None, path: Path) -> None:
        super().__init__(selection, goal)
        self.backup_path = path
        self._supports: dict[str, BackupSupport] = {}  # by run_id

    def prepare(self, job: Job, control: Control, plan: Plan) -> None:
        super().prepare(job, control, plan)
        longest = setting(job.target.nodes[0].link, "proto-max-bulk-len") or ""
        restorable = int(longest) if longest.isdigit() else _USUAL_BULK_BYTES
        support = self._support(job.target.nodes[0])
        self._limit = SizeLimit(job.pace.max_latency, min(restorable, _USUAL_BULK_BYTES), support)
        if not support.lacking:
            self.needs |= {"type"}
        if any(map(may_have_time_series, job.target.nodes)):
            job.target.note(COMPACTION_NOTE)

    def _support(self, node: Node) -> BackupSupport:
        if node.run_id not in self._supports:
            self._supports[node.run_id] = backup_support(node.link)
        return self._supports[node.run_id]

    def admit(self, job: Job, node: Node) -> None:
        require_scripting(node, "--backup")
        self._selected.admit(node)
        if not may_run(node.link, b"RESTORE", 0, b"not a payload"):
            raise RefusedError(
                f"{node.address} would not let this user restore the backup; "
                "allow it RESTORE (+restore)"
            )
        if not (may_run(node.link, b"DUMP") and may_run(node.link, b"MEMORY USAGE")):
            raise RefusedError(
                f"--backup needs DUMP and MEMORY USAGE, which {node.address} denies; "
                "allow them (+dump +memory|usage)"
            )
        compaction_checks(node, dry_run=False)  # it may refuse
        if not stop_touching(node.link) and self._conditions.idle_over is not None:
            raise RefusedError(
                "saving a key would reset the idle time that --idle-over must check again; "
                "together they need CLIENT NO-TOUCH (Redis 7.2). To delete the keys with no undo, "
                "use --trust-idle-time in place of --backup"
            )

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        return self._limit.judge(key, facts)

    def dry_run_actions(self, job: Job, node: Node) -> list[Action]:
        return [*compaction_checks(node, dry_run=True), *super().dry_run_actions(job, node)]

    def _deleting(
        self, node: Node, backup: BackupWriter | None, conditions: Conditions, is_listed: IsListed
    ) -> list[Action]:
        assert backup
        settings = (conditions, replace(self._limit, support=self._support(node)), backup)
        checks = compaction_checks(node, dry_run=False)
        in_pieces = SaveInPieces(*settings, table_cursors(node), is_listed)
        return [*checks, SaveValues(*settings), UnlinkSaved(*settings), in_pieces]
