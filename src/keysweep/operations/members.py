"""`keysweep.members` and `keysweep.delete_members`."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.deleting import RemoveMembers
from keysweep.actions.members import removing_members
from keysweep.client.access import AnyTarget, access_to
from keysweep.client.node import Node
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.policy import Protection
from keysweep.keys.selection import Selection, as_selection, own_copy
from keysweep.keys.text import KeyText
from keysweep.operations.scan import Page, Scan
from keysweep.operations.steps.change import Request, change
from keysweep.operations.steps.containers import member_work
from keysweep.operations.steps.opening import Chosen, choose
from keysweep.operations.steps.operation import Operation, refuse_if_protected, require_scripting
from keysweep.operations.steps.options import ChangeOptions, Mode, RunOptions
from keysweep.sources import Source
from keysweep.sources.dangling import DanglingSelection, MemberKeys
from keysweep.sources.members import Members
from keysweep.storage.backup_members import Container
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.files import FilePath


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
    given, mode = as_selection(selection), Mode.for_looking(options)
    if dangling is None:
        return Scan(
            "members", target, given, mode, choose=lambda _: _choose(key, given, None, mode)
        )
    listing = _DanglingMembers(
        "members", target, given, mode, choose=lambda _: _choose(key, given, dangling, mode)
    )
    listing.template = KeyTemplate.parse("--dangling", KeyText().encode(dangling))
    return listing


def delete_members(
    target: AnyTarget,
    key: str | bytes,
    selection: str | bytes | Selection = "*",
    *,
    dangling: str | bytes | None = None,
    backup: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Remove the selected fields or members from one big key.

    With a template such as `dangling="job:{}"`, only those whose key does not exist.
    """
    selection, mode = as_selection(selection), Mode(**options)
    encode = KeyText().encode
    request = Request(
        name="delete_members",
        selection=selection,
        operation=lambda chosen, file: _DeleteMembers(chosen.source, file),
        choose=lambda place: _choose(key, selection, dangling, mode),
        needs_all_flag=dangling is None,  # with it, nearly all members is what needs the flag
        arguments={"key": encode(key), "dangling": None if dangling is None else encode(dangling)},
        backup=backup,
    )
    return change(request, access_to(target), mode)


def _choose(
    key: str | bytes, selection: Selection, dangling: str | bytes | None, mode: Mode
) -> Chosen:
    if selection.is_listed or selection.conditions.needs:
        raise RefusedError(
            "members are selected by name only: patterns, --prefix, --exclude, --regex"
        )
    selection = own_copy(selection)
    key = selection.text.encode(key)
    if dangling is None:
        return choose(selection, Members(key))
    selection.require_filled()
    template = KeyTemplate.parse("--dangling", selection.text.encode(dangling))
    source = MemberKeys(key, template, may_all_dangle=selection.all or mode.missing_ok)
    return Chosen(source, DanglingSelection(selection, template))


class _DanglingMembers(Scan):
    """The engine lists the keys that are missing, and this gives their members."""

    template: KeyTemplate

    def pages_by_database(self) -> Generator[Page, None, None]:
        with closing(super().pages_by_database()) as pages:
            yield from (page._replace(keys=self.template.ids_of(page.keys)) for page in pages)


class _DeleteMembers(Operation):
    name = "delete members"
    converges = True
    removes = True
    backup_kind = "members"

    def __init__(self, source: Source, backup: Path | None) -> None:
        assert isinstance(source, Members | MemberKeys)
        self._source = source.members if isinstance(source, MemberKeys) else source
        self._template = source.template if isinstance(source, MemberKeys) else None
        self.backup_path = backup
        if self.backup_path:
            self.cost = 8

    def respect(self, protection: Protection) -> None:
        refuse_if_protected(protection, self._source.key)

    def admit(self, job: Job, node: Node) -> None:
        if self._template or self.backup_path:
            require_scripting(node, "--dangling" if self._template else "--backup")

    def actions(self, job: Job, node: Node, backup: BackupWriter | None) -> list[Action]:
        key, collection = self._source.key, self._source.collection
        if not (collection and (self._template or backup)):
            return [RemoveMembers(collection.remove if collection else b"", key)]
        work = member_work(job, node, Container(key, collection.type), self._template, backup)
        return removing_members(work, job.pace.max_latency, job.target.note)
