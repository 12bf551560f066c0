"""List or delete members of one big hash, set or sorted set."""

from dataclasses import replace
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.deleting import RemoveMembers
from keysweep.actions.members import member_work, removing_members
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.engine.events import Result
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.selection import Selection
from keysweep.operations.delete import DELETING
from keysweep.operations.scan import ListKeys, Scan
from keysweep.sources import Source
from keysweep.sources.dangling import DanglingSelection, MemberKeys
from keysweep.sources.members import Members
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath, Key
from keysweep.storage.backup_format import Container
from keysweep.sweep.change import Change, require_scripting
from keysweep.sweep.driver import sweep
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import ChangeOptions, RunOptions, Spec

KEY = Key(
    "key",
    "KEY",
    "A hash, set or sorted set. The patterns and selection options apply to its members, or to a "
    "hash's fields.",
    flags="",
    may_be_empty=True,
)


def members(
    target: AnyTarget,
    key: str | bytes,
    selection: str | bytes | Selection = "*",
    *,
    dangling: str | bytes | None = None,
    **options: Unpack[RunOptions],
) -> Scan:
    """The selected fields of a hash, or members of a set or sorted set, each once.

    With a template such as `dangling="job:{}"`, only those whose key does not exist.
    """
    return Scan(Spec.of(ListMembers, locals()))


def delete_members(
    target: AnyTarget,
    key: str | bytes,
    selection: str | bytes | Selection = "*",
    *,
    dangling: str | bytes | None = None,
    backup: FilePath | None = None,
    missing_ok: bool = False,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Remove the selected fields or members from one big key.

    With a template such as `dangling="job:{}"`, only those whose key does not exist.
    """
    return sweep(Spec.of(DeleteMembers, locals()))


def _template(spec: Spec) -> KeyTemplate | None:
    text = spec[opt.DANGLING]
    return None if text is None else KeyTemplate.parse(opt.DANGLING, text)


def _choose(operation: Operation) -> Source:
    """With a template, the keys that the members stand for go through the engine."""
    spec, key = operation.spec, operation.spec[KEY] or b""
    if (template := _template(spec)) is None:
        return Members(key)
    spec.selection.require_filled()
    operation.selection = DanglingSelection(spec.selection, template)
    return MemberKeys(key, template, may_all_dangle=spec.selection.all or spec[opt.MISSING_OK])


class ListMembers(ListKeys):
    name = "members"
    options = (KEY, opt.DANGLING)
    selects = opt.BY_NAME
    examples = {
        "List the members of the set queue:seen that match a pattern": (
            "keysweep members queue:seen 'job:2024-*' -u redis://localhost"
        ),
        "Show a preview, ask, then delete those members": (
            "keysweep members queue:seen 'job:2024-*' --delete -u redis://localhost"
        ),
        "Remove the ids whose key no longer exists": (
            "keysweep members jobs --dangling 'job:{}' --delete -u redis://localhost"
        ),
    }
    common = "--url --db --count --delete --dry-run --yes"

    def choose_source(self) -> Source:
        return _choose(self)

    def _deliver(self, keys: list[bytes]) -> None:
        source = self.source
        super()._deliver(source.template.ids_of(keys) if isinstance(source, MemberKeys) else keys)


class DeleteMembers(Change):
    name = "delete_members"
    would = "members --delete would remove"
    options = (KEY, opt.DANGLING, opt.BACKUP, opt.MISSING_OK)
    wording = replace(
        DELETING, unit="member", without_backup="deleted members cannot be brought back"
    )
    converges = True
    removes = True
    backup_kind = "members"

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        return spec[opt.DANGLING] is None  # with it, nearly all members is what needs the flag

    @property
    def identity(self) -> str:
        return "delete members"

    def choose_source(self) -> Source:
        source, self._template = _choose(self), _template(self.spec)
        assert isinstance(source, Members | MemberKeys)
        self._members = source.members if isinstance(source, MemberKeys) else source
        self.refuse_if_protected(self._members.key)
        self.cost = 8 if self.backup_path else self.cost
        return source

    def admit(self, node: Node) -> None:
        if self._template or self.backup_path:
            require_scripting(node, opt.DANGLING if self._template else opt.BACKUP)

    def actions(self, node: Node) -> list[Action]:
        key, collection = self._members.key, self._members.collection
        if not (collection and (self._template or self.backup)):
            return [RemoveMembers(collection.remove if collection else b"", key)]
        topology, container = self.job.target.topology, Container(key, collection.type)
        work = member_work(topology, node, container, self._template, self.backup)
        return removing_members(work, self.spec.pace.max_latency, self.note)
