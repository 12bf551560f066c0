"""List or delete members of hashes, sets and sorted sets."""

import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Unpack

from keysweep import units
from keysweep.actions import Action
from keysweep.actions.deleting import RemoveMembers
from keysweep.actions.entries import EntryWork
from keysweep.actions.members import Pruning
from keysweep.client.access import AnyTarget
from keysweep.client.node import Node
from keysweep.engine.events import LISTED, Result
from keysweep.engine.run import Ending, run
from keysweep.errors import RefusedError
from keysweep.keys.ages import OldScores
from keysweep.keys.hints import RecordingSelection
from keysweep.keys.key_template import WHOLE_KEYS, KeyTemplate
from keysweep.keys.selection import KeysFrom, Selection
from keysweep.keys.shapes import group_by_shape
from keysweep.operations.delete import DELETING
from keysweep.operations.scan import ListKeys, Scan
from keysweep.preview.estimate import Preview, shapes_of
from keysweep.sources import Source
from keysweep.sources.containers import Containers, ManyKeys, Member, MemberKeys, OneKey
from keysweep.sources.lists import UserList
from keysweep.sources.members import Members
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, FilePath, Flag, Key, Keys
from keysweep.sweep import lists
from keysweep.sweep.change import Change
from keysweep.sweep.driver import sweep
from keysweep.sweep.entries import EntryChange, Findings, require_pairs, server_now
from keysweep.sweep.members import (
    listed_among,
    member_actions,
    read_members,
    require_fitting_template,
    require_listed_members,
)
from keysweep.sweep.missing_keys import require_member_keys, waive
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import ChangeOptions, RunOptions, Spec
from keysweep.text import KeyText, show

_CHECKED_MEMBERS = 100_000  # where only the share that dangles is judged
_SHAPED_MEMBERS = 10_000


class _MembersFrom(File):
    """The library also takes an open file, or the members themselves."""

    def check(self, value: Any, text: KeyText) -> Any:
        return super().check(value, text) if isinstance(value, str | os.PathLike) else value

    def to_json(self, value: Any) -> object:
        return super().to_json(value) if isinstance(value, os.PathLike) else "-"


KEY = Key(
    "key",
    "[KEY]",
    "A hash, set or sorted set. The patterns and selection options apply to its members, or to a "
    "hash's fields.",
    flags="",
    may_be_empty=True,
)
KEYS = Keys(
    "keys", "GLOB", "In place of KEY: every hash, set or sorted set that matches. Can be repeated."
)
MEMBERS_FROM = _MembersFrom(
    "members_from",
    "FILE",
    "Take only the members in this file: one on each line, or a JSON array. Use - for standard "
    "input.",
)
COLUMN = replace(
    opt.COLUMN,
    help="Read the --members-from file as CSV, and take the column with this heading or number.",
)
_BY_PAGE = (KEYS, opt.DANGLING, opt.OLDER_THAN, opt.SCORE_UNIT, MEMBERS_FROM, COLUMN)


def members(
    target: AnyTarget,
    key: str | bytes | None = None,
    selection: str | bytes | Selection = "*",
    *,
    keys: str | bytes | Iterable[str | bytes] = (),
    dangling: str | bytes | None = None,
    older_than: float | timedelta | None = None,
    score_unit: Literal["seconds", "ms", "negative-seconds"] | None = None,
    members_from: KeysFrom | None = None,
    column: str | int | None = None,
    expect_none: bool = False,
    **options: Unpack[RunOptions],
) -> Scan:
    """The selected fields of a hash, or members of a set or sorted set, each once.

    With a template such as `dangling="job:{}"`, only those whose key does not exist. With the
    pattern `keys` in place of `key`, those of every key that matches: each then has a `.key`.
    """
    return Scan(Spec.of(ListMembers, locals()))


def delete_members(
    target: AnyTarget,
    key: str | bytes | None = None,
    selection: str | bytes | Selection = "*",
    *,
    keys: str | bytes | Iterable[str | bytes] = (),
    dangling: str | bytes | None = None,
    older_than: float | timedelta | None = None,
    score_unit: Literal["seconds", "ms", "negative-seconds"] | None = None,
    members_from: KeysFrom | None = None,
    column: str | int | None = None,
    backup: FilePath | None = None,
    missing_ok: bool = False,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Remove the selected fields or members from one key, or from all that match `keys`.

    With a template such as `dangling="job:{}"`, only those whose key does not exist.
    """
    return sweep(Spec.of(DeleteMembers, locals()))


def _is_by_page(spec: Spec) -> bool:
    """Else one key is read as a keyspace is: with no script, and at any distance as fast."""
    return any(option in (*_BY_PAGE, opt.BACKUP) for option, _ in spec.arguments)


class _OnMembers(Operation):
    """What a listing and a delete share."""

    selects = opt.BY_NAME

    def __init__(self, spec: Spec) -> None:
        if (spec[KEY] is None) == (not spec[KEYS]):
            raise RefusedError(f"name one key, or else a pattern for many with {KEYS}")
        require_pairs(spec, (opt.SCORE_UNIT, opt.OLDER_THAN), (COLUMN, MEMBERS_FROM))
        if age := spec[opt.OLDER_THAN]:
            OldScores.of(age, spec[opt.SCORE_UNIT], 0)  # it refuses a missing unit
        if _is_by_page(spec):
            spec.selection.require_filled("member")
        text = spec[opt.DANGLING]
        self._template = None if text is None else KeyTemplate.parse(opt.DANGLING, text)
        super().__init__(spec)

    def choose_source(self) -> Source:
        spec, selection, template = self.spec, self.spec.selection, self._template
        self._key, self._listed = Members(spec[KEY] or b""), None
        if not _is_by_page(spec):
            return self._key
        source = ManyKeys() if spec[KEYS] else OneKey([self._key.key])
        source.work, where = self._key.identity(selection), show(self._key.key)
        if spec[KEYS]:
            self.selection = RecordingSelection(Selection(*spec[KEYS]))
            source.work = repr((self.selection.identity, selection.identity))
            where = str(self.selection)
        which = "the members" if selection.is_everything else str(selection)
        source.words = f"{which} in {where}"
        if template:
            source.work = repr((source.work, template.text))
            source.words += f" with no key {template.shown('<member>')}"
        if age := spec[opt.OLDER_THAN]:
            source.work = repr((source.work, age, spec[opt.SCORE_UNIT]))
            source.words += f", older than {units.exact_duration(age)}"
        if (rows := spec[MEMBERS_FROM]) is not None:
            self._listed = UserList.read(Selection(keys_from=rows, column=spec[COLUMN]))
            self._opened.callback(self._listed.close)
            source.digest, source.text = self._listed.spool.digest, self._listed.text
            source.work = repr((source.work, source.digest))
            source.words += ", if listed"
        return source

    def _open_pages(self) -> None:
        spec, key, scores = self.spec, self._key, None
        if not spec[KEYS]:
            self.job = replace(self.job, selection=Selection())  # the patterns are for the members
            if not key.find(self.job.target.nodes):
                self.note(f"There is no key {show(key.key)} in db {self.job.target.db}.")
        if age := spec[opt.OLDER_THAN]:
            scores = OldScores.of(age, spec[opt.SCORE_UNIT], server_now(self.job))
            if key.collection and key.collection.type != b"zset":
                raise opt.OLDER_THAN.refusal(f"goes by scores, and {show(key.key)} has none")
        is_listed = listed_among(self._listed) if self._listed else None
        self.rule = Pruning(
            selection=spec.selection, template=self._template, scores=scores, is_listed=is_listed
        )

    def _judge_template(self, at_most: int | None, waiver: Flag) -> MemberKeys:
        """All the keys together, since a small set may rightly hold only dead members."""
        spec, job = self.spec, self.job
        assert self._template
        sample = MemberKeys(next(iter(spec[KEYS]), self._key.key), self._template, spec.selection)
        self._opened.callback(sample.close)
        # Old or listed members may all be dead, whatever the template.
        every = Pruning(selection=Selection())
        read_members(job, self.control, every, lambda key, members: sample.see(members), at_most)
        self.control.raise_if_stopped()
        sample.finish()
        lists.look_for_rows(job, self.control, sample.grouped)
        if sample.spool.count and not self._may_all_dangle(waiver):
            require_fitting_template(job, self.control, sample, waiver)
        return sample

    def _may_all_dangle(self, waiver: Flag) -> bool:
        return waiver is opt.ALL and self.spec.selection.all


class ListMembers(_OnMembers, ListKeys):
    name = "members"
    options = (KEY, *_BY_PAGE, opt.EXPECT_NONE)
    examples = {
        "List the members of the set queue:seen that match a pattern": (
            "keysweep members queue:seen 'job:2024-*' -u redis://localhost"
        ),
        "Show a preview, ask, then remove the ids whose key no longer exists": (
            "keysweep members jobs --dangling 'job:{}' --delete -u redis://localhost"
        ),
        "Remove the names of expired keys from every tag set": (
            "keysweep members --keys 'tag:*' --dangling '{}' --delete -u redis://localhost"
        ),
    }
    common = "--url --db --keys --count --delete --dry-run --yes"

    def run(self) -> None:
        if not isinstance(self.source, Containers):
            return super().run()
        self._open_pages()
        if not self.spec[KEYS]:
            lists.refuse_pattern_as_key([self._key])
        if self._template:
            self._judge_template(_CHECKED_MEMBERS, opt.ALL)
        found, listed = Findings(), self.job.target.new_seen_keys()
        work = EntryWork(
            watch=found, fresh=listed.fresh, is_dry=True, is_of_one_key=not self.spec[KEYS]
        )
        job = replace(
            self.job,
            actions=lambda node: member_actions(self.job, node, work, self.rule, self._of_key),
            listed=listed,
        )
        self.ended(
            run(job, self.control, on_progress=self.on_progress, quiet_s=self.journal.quiet_s)
        )
        self.counts = replace(self.counts, skipped={LISTED: found.entries})
        self.fields["in_keys"] = found.keys if self.spec[KEYS] else None
        for note in found.notes():
            self.note(note)
        return None

    def _of_key(self, key: bytes, members: list[bytes]) -> None:
        if self.spec[KEYS]:
            members = list(map(Member, members))
            for member in members:
                member.key = key  # type: ignore[attr-defined]
        self._deliver(members)


class DeleteMembers(_OnMembers, Change):
    name = "delete_members"
    would = "members --delete would remove"
    options = (KEY, *_BY_PAGE, opt.BACKUP, opt.MISSING_OK)
    wording = replace(
        DELETING, unit="member", without_backup="deleted members cannot be brought back"
    )
    converges = True
    removes = True

    def __new__(cls, spec: Spec | None = None) -> "DeleteMembers":
        return super().__new__(PruneMembers if spec and _is_by_page(spec) else cls)

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        # With a template, nearly all members is what needs the flag.
        return {opt.DANGLING, opt.OLDER_THAN, MEMBERS_FROM}.isdisjoint(dict(spec.arguments))

    @classmethod
    def check(cls, spec: Spec) -> None:
        if spec[KEYS]:
            Selection(*spec[KEYS], all=spec.selection.all).require_narrow()
        if cls.needs_all_flag(spec):
            spec.selection.require_narrow("member")
        rows = spec[MEMBERS_FROM]
        if spec[opt.PLAN] and not (rows is None or (isinstance(rows, Path) and rows.is_file())):
            raise MEMBERS_FROM.refusal("must name a file, since a plan's list is read again")

    @property
    def identity(self) -> str:
        return "delete members"

    def choose_source(self) -> Source:
        self.refuse_if_protected(self.spec[KEY])
        return super().choose_source()

    def actions(self, node: Node) -> list[Action]:
        collection = self._key.collection
        return [RemoveMembers(collection.remove if collection else b"", self._key.key)]


class PruneMembers(EntryChange, DeleteMembers):
    converges = False
    types = ("hash", "set", "zset")
    other_types = "not a hash, set or sorted set"
    entry_s = 2e-6
    _shaped: list[bytes] | None = None  # during the preview of one key

    def prepare(self) -> None:
        self._open_pages()
        if not self.spec[KEYS]:
            self.backup_kind = "members"
        if self.spec[opt.MISSING_OK]:
            return
        if not (self.spec[KEYS] or self.is_resumed):
            advice = f"; or {waive(self)} if that is its name, and it is gone"
            lists.refuse_pattern_as_key([self._key], advice)
        if self._listed and self._listed.rows.is_file and not self.is_resumed:
            require_listed_members(self.job, self.control, self._listed, self.rule, waive(self))
        if self._template:
            keys = self.spec[KEYS]
            is_wide = keys and any(glob.is_open_ended for glob in Selection(*keys).globs)
            # Such a pattern needs --all anyway.
            self.check_template(opt.MISSING_OK if is_wide else opt.ALL)

    def check_template(self, waiver: Flag) -> None:
        """`waiver` is the flag that says that nearly all members may dangle.

        A program's own sets are only judged by the share that dangles.
        """
        by_groups = (self.spec.hooks.record or self.spec.applied) and not self.is_resumed
        sample = self._judge_template(None if by_groups else _CHECKED_MEMBERS, waiver)
        if by_groups:
            require_member_keys(sample, self, may_all_dangle=self._may_all_dangle(waiver))

    def entry_actions(self, node: Node, work: EntryWork) -> list[Action]:
        rule = self.rule
        if not self.spec[KEYS]:
            rule, work = replace(rule, admits=self.admits), replace(work, is_of_one_key=True)
        return member_actions(self.job, node, work, rule, self._counted)

    def _counted(self, key: bytes, members: list[bytes]) -> None:
        """The preview and the plan of one key show the shapes of its members, or of their keys."""
        if not self.spec[KEYS]:
            self.on_counted(keys := (self._template or WHOLE_KEYS).keys_of(members))
            if self._shaped is not None and len(self._shaped) < _SHAPED_MEMBERS:
                self._shaped += keys

    def keys_counted(self, keys: list[bytes]) -> None:
        if self.spec[KEYS]:
            self.on_counted(keys)

    def ended(self, ending: Ending) -> None:
        super().ended(ending)
        if not self.spec[KEYS]:
            del self.fields["in_keys"]

    def admitted_actions(self, node: Node) -> list[Action]:
        if self.spec[KEYS]:
            return super().admitted_actions(node)
        self.admit(node)
        return self.actions(node)

    def complete_preview(self, keys: Preview) -> Preview:
        shaped = self._shaped = []
        found, self._shaped = super().complete_preview(keys), None
        if self.spec[KEYS]:
            return found
        weights = dict.fromkeys(shaped, found.changes / max(1, len(set(shaped))))
        groups = group_by_shape(weights, [glob.prefix for glob in self.selection.globs])
        shapes = shapes_of(groups, weights, exact=found.exact)
        return replace(found, whole="the key", shapes=shapes, in_keys=None)
