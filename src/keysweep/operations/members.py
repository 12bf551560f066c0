"""`keysweep.members` and `keysweep.delete_members`."""

from keysweep.actions import Action
from keysweep.actions.deleting import RemoveMembers
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.engine.change import Mode, carry_out
from keysweep.engine.events import Hooks, Result
from keysweep.engine.session import Session
from keysweep.engine.verb import Verb
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection, as_selection, own_copy
from keysweep.operations.scan import Scan
from keysweep.pace.settings import Pace
from keysweep.sources.members import Members
from keysweep.storage.policy_file import FilePath


class _DeleteMembers(Verb):
    name = "delete members"
    converges = True
    removes = True

    def __init__(self, scope: Members) -> None:
        super().__init__(scope)
        self._members = scope

    def actions(self, session: Session, node: Node) -> list[Action]:
        collection = self._members.collection
        return [RemoveMembers(collection.remove if collection else b"", self._members.key)]


def _scope(key: str | bytes, selection: Selection) -> Members:
    if selection.is_listed or selection.conditions.needs:
        raise RefusedError(
            "members are selected by name only: patterns, --prefix, --exclude, --regex"
        )
    selection = own_copy(selection)
    return Members(selection.text.encode(key), selection)


def members(
    target: AnyTarget,
    key: str | bytes,
    selection: str | bytes | Selection = "*",
    *,
    pace: Pace | None = None,
    hooks: Hooks | None = None,
) -> Scan:
    """The selected fields of a hash, or members of a set or sorted set, each once."""
    chosen = as_selection(selection)
    return Scan(target, lambda: _scope(key, chosen), pace, hooks)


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
    selection.require_narrow()
    verb = _DeleteMembers(_scope(key, selection))
    return carry_out(verb, target, Mode(dry_run=dry_run, resume=resume, policy=policy), pace, hooks)
