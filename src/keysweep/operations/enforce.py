"""Make the keys obey a policy file, in one scan for all of its rules."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Unpack, cast

from keysweep.actions import Action
from keysweep.analysis.report import Verdict
from keysweep.analysis.requirements import Requirement
from keysweep.client.node import Node
from keysweep.engine.events import DRY_RUN, Result
from keysweep.engine.job import Job, no_actions
from keysweep.engine.reporting import Ending
from keysweep.errors import FailedError
from keysweep.keys.expiry import EXPIRIES_PER_SECOND
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.policy import timed_pick
from keysweep.keys.selection import Selection
from keysweep.operations._rules import Pass, Rules, naming, steps_of
from keysweep.operations.expire import Expire, unseen_keys
from keysweep.operations.members import PruneMembers
from keysweep.operations.trim import Trim
from keysweep.pace.settings import Quota
from keysweep.preview.estimate import Effect, Preview, preview
from keysweep.preview.sampling import facts_of, first_keys, run_briefly
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.storage.backup_folder import BackupFolder
from keysweep.storage.backup_writer import check_backup_path
from keysweep.sweep.change import Change, Wording
from keysweep.sweep.driver import sweep
from keysweep.sweep.journal import Journal
from keysweep.sweep.spec import CommonOptions, Spec, Targets

_LEAST_SPREAD, _MOST_SPREAD = 0.1, 0.5  # of max_ttl
_MEASURING_S = 30
# What is saved for which requirement, in the order for `restore`: a key first, and its TTL last.
_KINDS: dict[str, Callable[[Requirement], object]] = {
    "values": lambda each: each.kind == "to-delete",
    "entries": lambda each: each.types,
    "ttls": lambda each: each.max_ttl_s,
}


class EnforceOptions(CommonOptions, total=False):
    dry_run: bool
    resume: bool
    plan: FilePath | None
    max_matches: int | None
    note: str | None


def enforce(
    target: Targets,
    policy: FilePath,
    selection: str | bytes | Selection = "*",
    *,
    backup: FilePath | None = None,
    missing_ok: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[EnforceOptions],
) -> Verdict:
    """Make the selected keys obey the policy file. It passes only if no violation is left.

    `backup` names a new folder.
    """
    return cast(Verdict, sweep(Spec.of(Enforce, locals())))


class Enforce(Change):
    name = "enforce"
    would = "keys and entries would change"
    options = (opt.BACKUP, opt.MISSING_OK, opt.ALL_DBS)
    result_type = Verdict
    examples = {
        "Show what each rule would change, ask, then change it": (
            "keysweep enforce --policy policy.toml -u redis://localhost"
        ),
        "Save what changes in a new folder first, so that it can be undone": (
            "keysweep enforce --policy policy.toml --backup before -u redis://localhost"
        ),
    }
    common = "--policy --url --db --dry-run --backup --yes"
    _may_dangle = False
    cost = 14  # of a look at a key

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        return False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.selection.require_filled()
        self._rules = Rules(spec[opt.POLICY], spec.selection)
        wanted = self._rules.requirements
        self.needs_every_node = self._rules.needs_every_node
        self.folder = BackupFolder(self.backup_path) if self.backup_path else None
        self.needs_preview = any(each.max_ttl_s for each in wanted)  # to size their spread
        self.wording = Wording(
            label="Enforce",
            action="change",
            done="changed",
            without_backup="deleted keys, removed entries and old TTLs cannot be brought back",
            unit="item" if any(each.types for each in wanted) else "key",
        )

    @property
    def identity(self) -> str:
        return repr(("enforce", self._rules.policy.rules))

    def read_policy(self) -> None:
        super().read_policy()
        self.texts = [*self.texts, self._rules.policy.text]

    def lock(self) -> None:
        """Its backup has a file for each kind of thing that the rules change."""
        base, wanted = self.backup_path, self._rules.requirements
        kinds = [kind for kind, saves in _KINDS.items() if base and any(map(saves, wanted))]
        self._files = {kind: base.with_suffix(f".{kind}.ksb") for kind in kinds if base}
        self.backup_path = next(iter(self._files.values()), None)
        super().lock()
        if self.checkpoint.saved_at and self.spec[opt.RESUME]:
            for path in self._files.values():
                check_backup_path(path, self.checkpoint.run_id, resume=True, is_unfinished=True)

    def prepare(self) -> None:
        # A protected key must still be looked at, since `check` would.
        self.job = replace(self.job, prechecks=None)
        self._steps = steps_of(self, self._rules)
        for change in self._steps.values():
            change.folder, change.checkpoint = self.folder, self.checkpoint
            change.backup_path = self._files.get(change.backup_kind)
            if isinstance(change, Trim):
                change.trims_streams_unsaved = True
                if self.backup_path:
                    self.note("Entries that are trimmed from a stream cannot be brought back.")
            change.prepare()
        self._pruning = {e: s for e, s in self._steps.items() if isinstance(s, PruneMembers)}
        if self._pruning and not self.spec[opt.MISSING_OK]:
            self._check_templates()
        self._new_pass = partial(Pass, self, self._rules, self._steps, self._rules.needs(self.job))
        if self.backup_path and self.needs_preview:
            self.note(
                "The backup holds the old TTLs, but cannot bring back a key that has expired."
            )

    def _check_templates(self) -> None:
        """The check that `members` makes. One scan of names finds the keys of all such rules."""
        found = first_keys(self._on_indexes(), self.control, math.inf)
        self.control.raise_if_stopped()
        if not found.is_whole:
            raise FailedError("cannot reach every primary to check the dangling rules; try again")
        for each, change in self._pruning.items():
            keys = timed_pick(each.keys.regex)(filterfalse(self.protection.covers, found.weights))
            change.job = self.job.on_keys(keys, no_actions)
            with naming(each):
                change.check_template(opt.MISSING_OK)  # --all is about keys here

    def _on_indexes(self) -> Job:
        globs = (glob for each in self._pruning for glob in each.keys.globs)
        whole = self.selection
        within = None if whole.is_everything else lambda key: bool(whole.pick([key]))
        return replace(self.job, selection=Selection(*globs, where=within), listed=None)

    def admit(self, node: Node) -> None:
        for change in self._steps.values():
            change.admit(node)

    def preview(self) -> Preview:
        trial, rules = self._new_pass(), dict[bytes, set[str]]()
        # Protected keys are tried too, so that the preview can say how many are skipped.
        trial.is_protected, trial.may_estimate = lambda key: False, True
        trial.on_look = lambda keys: rules.update((key, set()) for key in keys)
        trial.on_change = lambda key, step: rules[key].add(_label(step))

        def tried(keys: list[bytes], seconds: float) -> dict[bytes, set[str]]:
            job = self.job.on_keys(keys, partial(trial.actions, is_dry=True))
            trial.has_estimated |= not run_briefly(job, self.control, seconds).is_covered
            return rules

        effect = Effect(frozenset(), self.skips, self.cost, rules_for=tried)
        found = preview(replace(self.job, prechecks=self.prechecks), self.control, effect)
        self.control.raise_if_stopped()
        within = "" if self.selection.is_everything else f", for {found.selection}"
        found = replace(
            found,
            selection=f"the rules of {self.spec[opt.POLICY]}{within}",
            rules={_label(each): found.rules.get(_label(each), 0) for each in self._steps},
            exact=found.exact and not trial.has_estimated,
            target=self.database.access.name,
        )
        found = replace(self._spread(found), notes=self.job.target.notes)
        has_ceiling = self.spec[opt.PLAN] or self.spec[opt.MAX_MATCHES] is not None
        if has_ceiling and self.wording.unit != "key":  # that is for entries, so it needs a count
            return replace(found, exact=False, examined=0)
        return found

    def _spread(self, found: Preview) -> Preview:
        """A window ends at its limit. If its keys need over half of that, the run is slower."""
        timed = {each: one for each, one in self._steps.items() if isinstance(one, Expire)}
        keys = sum(found.rules[label] for label in set(map(_label, timed)))
        keys = max(unseen_keys(found), min(keys, found.busiest_node_changes))
        needed_s = keys / EXPIRIES_PER_SECOND
        peak = 0.0
        for each, change in timed.items():
            limit_s = each.max_ttl_s or 0
            window_s = min(max(needed_s, limit_s * _LEAST_SPREAD), limit_s * _MOST_SPREAD)
            window_ms = int(window_s * 1000)
            amount_ms = max(1, int(limit_s * 1000) - window_ms)
            change.ttl_change = replace(change.ttl_change, amount_ms=amount_ms, window_ms=window_ms)
            peak += found.rules[_label(each)] / window_s / 2 / len(found.servers)  # two steps each
        rate, pace = EXPIRIES_PER_SECOND * len(found.servers), self.job.pace
        if peak <= 2 * EXPIRIES_PER_SECOND or (pace.rate or math.inf) <= rate:
            return found
        self.note(
            f"So many keys would expire together that they stall the server, even if spread over "
            f"half of their max_ttl. So the run changes at most {rate:,} keys a second."
        )
        if not self.spec.changes_nothing:
            self.job = replace(self.job, pace=replace(pace, rate=rate))
            self.journal.quota.set_limits(rate, pace.max_keys)
        return replace(
            found, expected_seconds=max(found.expected_seconds or 0, found.changes / rate)
        )

    def count(self, quota: Quota | None) -> Ending:
        scan = self._pass = self._new_pass()
        scan.on_entry_step = lambda key: self.on_counted([key])
        scan.on_change = lambda key, step: None if step.types else self.on_counted([key])
        return super().count(quota)

    def _dry_job(self) -> Job:
        actions = partial(self._pass.actions, is_dry=True)
        return replace(self.job, actions=actions, listed=self._pass.seen, listed_as=DRY_RUN)

    def run(self) -> None:
        self._pass = self._new_pass()
        self.job = replace(self.job, listed=self._pass.seen)
        self._pass.admits = self.admits
        for change in self._steps.values():
            change.admits = self.admits
        texts = (each.rule.dangling or b"" for each in self._pruning if each.rule)
        templates = [KeyTemplate.parse(opt.DANGLING, text) for text in texts]

        def on_change(key: bytes, step: Requirement) -> None:
            if step.removes and step.kind != "dangling":
                self._may_dangle |= any(key.startswith(a) and key.endswith(z) for a, z in templates)

        self._pass.on_change = on_change
        super().run()

    def index_jobs(self) -> list[Job]:
        """A set may have been pruned before a key that it names was removed."""
        actions = partial(self._pass.actions, is_dry=False, is_second=True)
        return [replace(self._on_indexes(), actions=actions)] if self._may_dangle else []

    def _at_max_matches(self, ending: Ending) -> Ending:
        """What it finds beyond the limit has not been changed."""
        done = self._pass.changed.copy(), self._pass.entries.copy()
        ending = super()._at_max_matches(ending)
        self._pass.changed, self._pass.entries = done
        return ending

    def actions(self, node: Node) -> list[Action]:
        return self._pass.actions(node, is_dry=False)

    def admitted_actions(self, node: Node) -> list[Action]:
        return self.actions(node)  # each step sees to that

    @contextmanager
    def open_backup(self) -> Iterator[None]:
        """The steps that save one kind of thing share a file."""
        with ExitStack() as stack:
            for kind in self._files:
                if same := [each for each in self._steps.values() if each.backup_kind == kind]:
                    stack.enter_context(same[0].open_backup())
                    for change in same:
                        change.backup = same[0].backup
            yield

    def ended(self, ending: Ending) -> None:
        scan, counts = self._pass, ending.counts
        super().ended(
            replace(ending, counts=replace(counts, changed=counts.changed + scan.changed_later))
        )
        if counts.changed and ending.is_covered:
            now = facts_of(self.job, self.control, list(scan.oversized), scan.needs, _MEASURING_S)
            for key, facts in now.items():
                size, limits = scan.oversized[key]
                broken = [each for each in limits if facts and each.is_broken_by(facts)]
                scan.oversized[key] = size, broken
        self.fields |= self._pass.fields()

    def report(self, result: Result, journal: Journal) -> Result:
        return self._rules.report(result, journal)


def _label(step: Requirement) -> str:
    return "{} (line {}: {})".format(*step.row, ", ".join(step.rule.changes if step.rule else ()))
