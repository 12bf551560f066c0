"""`keysweep.members` and `keysweep.delete_members`."""

from keysweep.actions import Action
from keysweep.actions.deleting import RemoveMembers
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.policy import Protection
from keysweep.keys.selection import Selection, as_selection, own_copy
from keysweep.operations.hooks import Hooks
from keysweep.operations.scan import Scan
from keysweep.operations.steps.change import Mode, change
from keysweep.operations.steps.opening import Chosen, choose
from keysweep.operations.steps.operation import Operation, refuse_if_protected
from keysweep.pace.settings import Pace
from keysweep.sources.members import Members
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.policy_file import FilePath


def members(
    target: AnyTarget,
    key: str | bytes,
    selection: str | bytes | Selection = "*",
    *,
    pace: Pace | None = None,
    hooks: Hooks | None = None,
) -> Scan:
    """The selected fields of a hash, or members of a set or sorted set, each once."""
    given = as_selection(selection)
    return Scan(target, lambda: _choose(key, given)[0], pace, hooks)


def delete_members(
    target: AnyTarget,
    key: str | bytes,
    selection: str | bytes | Selection,
    *,
    pace: Pace | None = None,
    dry_run: bool = False,
    resume: bool = False,
    policy: FilePath | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """Remove the selected fields or members from one big key."""
    selection = as_selection(selection)
    chosen, source = _choose(key, selection)
    mode = Mode(pace=pace, hooks=hooks, dry_run=dry_run, resume=resume, policy=policy)
    return change(_DeleteMembers(source), target, chosen, mode)


def _choose(key: str | bytes, selection: Selection) -> tuple[Chosen, Members]:
    if selection.is_listed or selection.conditions.needs:
        raise RefusedError(
            "members are selected by name only: patterns, --prefix, --exclude, --regex"
        )
    selection = own_copy(selection)
    source = Members(selection.text.encode(key))
    return choose(selection, source), source


class _DeleteMembers(Operation):
    name = "delete members"
    converges = True
    removes = True

    def __init__(self, source: Members) -> None:
        self._source = source

    def respect(self, protection: Protection) -> None:
        refuse_if_protected(protection, self._source.key)

    def actions(self, job: Job, node: Node, backup: BackupWriter | None) -> list[Action]:
        collection = self._source.collection
        return [RemoveMembers(collection.remove if collection else b"", self._source.key)]
