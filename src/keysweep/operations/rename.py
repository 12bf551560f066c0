"""Change, add or strip the prefix of keys, and never overwrite one.

Nothing remembers which keys are done. Each is renamed once because no name that a run gives is one
that it takes, so a repeat of any kind finds nothing to do. If one prefix starts with the other, two
selected names can be each other's old and new, as `a` and `ns:a` are. The longer is then never
taken, and a run that finds such a key before it begins is refused.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.inspecting import PROTECTED, Skip, inspecting
from keysweep.actions.membership import IsListed
from keysweep.actions.renaming import (
    EMPTY_NAME,
    PROTECTED_NAME,
    JudgeNames,
    RenameIf,
    RenameKeys,
    WouldRename,
)
from keysweep.client.node import Node
from keysweep.engine.control import StopReason
from keysweep.engine.events import LISTED, Result
from keysweep.engine.job import Actions, Job
from keysweep.engine.run import run
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import Conditions
from keysweep.keys.glob import Glob, escape
from keysweep.keys.hints import RecordingSelection, as_argument
from keysweep.keys.renaming import Renaming
from keysweep.keys.selection import SELECTION, Selection
from keysweep.keys.slots import hash_tag, slot_of
from keysweep.preview.estimate import Preview
from keysweep.preview.sampling import run_briefly
from keysweep.sources import Source
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.spec.spelling import call
from keysweep.sweep.change import Wording, require_memory_metrics, require_scripting
from keysweep.sweep.driver import sweep
from keysweep.sweep.filtered import FilteredChange
from keysweep.sweep.spec import ChangeOptions, Spec, Targets
from keysweep.text import show

_SAMPLE_S = 0.15
_OTHER_SLOT = Skip("the new name is in another slot", is_failure=True)
_TWICE = Skip("the new name would be selected again", is_failure=True)
_FAILURES = (_OTHER_SLOT, _TWICE)


def rename(
    target: Targets,
    selection: str | bytes | Selection = "*",
    *,
    from_prefix: str | bytes,
    to_prefix: str | bytes,
    backup: FilePath | None = None,
    missing_ok: bool = False,
    trust_idle_time: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Put `to_prefix` in place of `from_prefix`, in the selected keys that start with it."""
    return sweep(Spec.of(Rename, locals()))


class _Under(RecordingSelection):
    """The selected keys that have a prefix, and pass a test."""

    def __init__(
        self, selection: Selection, prefix: bytes, test: Callable[[bytes], object] | None = None
    ) -> None:
        super().__init__(selection)
        self._test, self._start = test, prefix
        if self._matches_all:
            self.globs = [Glob.parse(escape(prefix) + b"*")]

    def matching(self, keys: Iterable[bytes]) -> list[bytes]:
        keys = [key for key in super().matching(keys) if key.startswith(self._start)]
        return list(filter(self._test, keys)) if self._test else keys


class Rename(FilteredChange):
    name = "rename"
    would = "keys would be renamed"
    options = (opt.FROM_PREFIX, opt.TO_PREFIX, opt.BACKUP, *FilteredChange.options)
    selects = tuple(each for each in SELECTION if each not in opt.BY_INDEX)  # it would go stale
    examples = {
        "Show a preview, ask, then rename each sess:ID to session:ID": (
            "keysweep rename --from sess: --to session: -u redis://localhost"
        ),
        "Add a prefix to some keys": (
            "keysweep rename 'cart:*' --from '' --to shop: -u redis://localhost"
        ),
        "Strip a prefix, and save the names first, so that it can be undone": (
            "keysweep rename --from v1: --to '' --backup names.backup -u redis://localhost"
        ),
    }
    common = "--url --db --from --to --dry-run --backup --yes"
    wording = Wording(
        label="Rename", action="rename", done="renamed", without_backup="the old names are not kept"
    )
    converges = True
    backup_kind = "names"

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        return spec[opt.FROM_PREFIX] == b""

    def __init__(self, spec: Spec) -> None:
        if not (renaming := Renaming.of(spec[opt.FROM_PREFIX], spec[opt.TO_PREFIX])):
            raise RefusedError(f"give {opt.FROM_PREFIX} and {opt.TO_PREFIX}; either may be empty")
        super().__init__(spec)
        spec.selection.require_filled()
        self._renaming, old = renaming, renaming.old
        for glob in spec.selection.globs:
            if not _overlap(glob.prefix, old):
                raise RefusedError(
                    f"no key that matches {show(glob.text)} starts with {show(old)}; a pattern "
                    f"must match the whole of the old name, {opt.FROM_PREFIX} included"
                )
        self._short, self._long = sorted((old, renaming.new), key=len)
        # How the longer of two such names starts.
        self._stem = self._long + old[len(self._short) :] if _overlap(old, renaming.new) else None
        self._by_name = copy(spec.selection)  # only names are sure to be judged alike each time
        self._by_name.where = None
        self.cost = 10 if self.backup_path else 4

    def _is_longer(self, key: bytes) -> bool:
        """Whether the name would be selected with the shorter prefix in place of the longer."""
        if not (self._stem and key.startswith(self._stem)):
            return False
        return bool(self._by_name.pick([self._short + key[len(self._long) :]]))

    def _judge(self, key: bytes) -> Skip | None:
        if not (new := self._renaming(key)):
            return EMPTY_NAME
        if self.protection.covers(new):
            return PROTECTED_NAME
        if self._is_longer(key):
            return _TWICE
        return _OTHER_SLOT if self._may_change_slot and slot_of(key) != slot_of(new) else None

    def _moves(self, keys: list[bytes]) -> list[tuple[bytes, bytes]]:
        new, cut = self._renaming.new, len(self._renaming.old)
        return [(key, new + key[cut:]) for key in keys]

    def choose_source(self) -> Source:
        self.selection = _Under(self.spec.selection, self._renaming.old)
        source = super().choose_source()
        source.needs_settled_slots = True  # one node must know about both names
        return source

    def prepare(self) -> None:
        super().prepare()
        for note in self._renaming.notes:
            self.note(note)
        old, stem, selection = self._renaming.old, self._stem, self.spec.selection
        starts = [max(glob.prefix, old, key=len) for glob in selection.globs]
        self._may_change_slot = self.job.target.topology.is_cluster and not all(
            hash_tag(start) and hash_tag(start) == hash_tag(self._renaming(start))
            for start in starts
        )
        self._may_repeat = bool(stem) and any(_overlap(start, stem or b"") for start in starts)
        for glob in map(Glob.parse, selection.excludes):
            self._may_repeat &= not (stem and glob.is_prefix and stem.startswith(glob.prefix))
        if (self._may_change_slot or self._may_repeat) and not self.is_resumed:
            self._require_all_renamable(old if self._may_change_slot else stem or old)
        if self._may_repeat and stem == self._renaming.new:  # from now on, such keys are done
            still_old = _Under(selection, old, lambda key: not self._is_longer(key))
            self.job = replace(self.job, selection=still_old)

    def _trial(self, selection: Selection, checks: Actions) -> Job:
        return replace(self.job.side_job(self.source, selection, checks), prechecks=self.prechecks)

    def _require_all_renamable(self, prefix: bytes) -> None:
        """A sample could miss the one key that cannot be renamed, so this is a whole scan."""
        doubtful = _Under(self.spec.selection, prefix, lambda key: self._judge(key) in _FAILURES)
        needs = self.source.unchecked(doubtful) or frozenset({"ttl_ms"})  # a row may be no key
        job = self._trial(doubtful, lambda node: inspecting(doubtful.conditions, needs))
        control, found = self.control.child(), list[bytes]()

        def stop_at(keys: list[bytes]) -> None:
            found.append(keys[0])
            control.stop(StopReason.ABANDONED)

        with self.journal.counting():
            ending = run(job.listing(stop_at), control, on_progress=self.on_progress)
        if found:
            raise self._refusal(found[0])
        self.control.raise_if_stopped()
        if not ending.is_covered:
            raise FailedError(f"cannot check the names, so nothing was changed: {ending.problem}")

    def _refusal(self, key: bytes) -> RefusedError:
        if self._judge(key) is _OTHER_SLOT or not (stem := self._stem):
            copies = f"{opt.EXCLUDE} {as_argument(escape(self._renaming.new) + b'*')}"
            is_nested = self._stem == self._renaming.new
            return RefusedError(
                "some keys would get a name in another slot, and a cluster cannot rename those, so "
                f"nothing was changed. Copy them instead: stop their writers, save them with "
                f"{call('backup')}, and put them back with {call('restore')} and this "
                f"{opt.FROM_PREFIX} and {opt.TO_PREFIX}. Delete the old ones only if both are "
                "complete" + (f", and spare the copies with {copies}" if is_nested else "")
            )
        why, when = "would still be selected under their new names", "afterwards"
        if stem == self._renaming.new and self.checkpoint.has_earlier:
            return RefusedError(
                f"an unfinished run of this command has already given keys the prefix {show(stem)}"
                f"; add {opt.RESUME} to go on with it"
            )
        if stem == self._renaming.new:
            why, when = "look as if they had been renamed already", "first"
        return RefusedError(
            f"some keys start with {show(stem)} and {why}, so a key could be "
            f"renamed twice. Nothing was changed. Leave them as they are with {opt.EXCLUDE} "
            f"{as_argument(escape(stem) + b'*')}. If they need renaming too, do that {when}, in "
            f"a run that selects only them, from {show(stem)} to {show(self._renaming(stem))}"
        )

    def admit(self, node: Node) -> None:
        if self.selection.conditions.has_filters:
            require_scripting(node, "a filter")
        if len(self._renaming.new) > len(self._renaming.old):
            require_memory_metrics(node, "a longer name")

    def complete_preview(self, found: Preview) -> Preview:
        """Try the first keys, to say how many of the new names are not to be had."""
        found = replace(found, selection=f"{found.selection}, {self._renaming}")
        job = self._trial(self.job.selection, self.dry_run_actions).listing(lambda keys: None)
        with suppress(FailedError):
            ending = run_briefly(job, self.control, _SAMPLE_S)
            seen = {**ending.counts.skipped, **ending.counts.failed, PROTECTED: 0}
            scale, seen[LISTED] = found.changes / max(1, sum(seen.values())), 0
            if spared := {why: max(1, round(n * scale)) for why, n in seen.items() if n}:
                changes = max(0, found.changes - sum(spared.values()))
                exact = found.exact and ending.is_covered
                spared |= found.spared
                return replace(found, changes=changes, spared=spared, exact=exact)
        return found

    def _checks(self, node: Node) -> list[Action]:
        """A key that a filter rules out must not fail for its name."""
        is_needed = self.protection.patterns or self._may_change_slot or self._may_repeat
        is_needed = is_needed or not self._renaming.new
        return super().dry_run_actions(node) + ([JudgeNames(self._judge)] if is_needed else [])

    def dry_run_actions(self, node: Node) -> list[Action]:
        return [*self._checks(node), WouldRename(self._moves)]

    def run(self) -> None:
        if self._may_repeat and self.journal.keeps_files and not self.checkpoint.scans:
            self.checkpoint.save({}, even_empty=True)  # else --resume could miss an early kill -9
        super().run()

    def changing(self, node: Node, conditions: Conditions, is_listed: IsListed) -> list[Action]:
        moves, backup, checks = self._moves, self.backup, self._checks(node)
        is_filtered = conditions.has_filters
        last = RenameIf(conditions, moves, backup) if is_filtered else RenameKeys(moves, backup)
        return [*checks, WouldRename(moves, backup), last] if backup else [*checks, last]


def _overlap(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)
