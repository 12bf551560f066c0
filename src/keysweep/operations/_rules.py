"""What `check` and `enforce` share: one look at each key, and then the steps that it needs.

A step is another operation, whose actions are a branch of this one's job.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import permutations
from typing import Any, Self, cast

from keysweep.actions import Action, Branch, Held, Outcome
from keysweep.actions.entries import EntryWork, Watch
from keysweep.actions.inspecting import PROTECTED, Inspecting
from keysweep.actions.members import UNPLANNED
from keysweep.analysis.commands import Commands, patterns_for
from keysweep.analysis.findings.context import finding, largest_first
from keysweep.analysis.key_stats import Amount, Usage
from keysweep.analysis.measuring import can_measure_sizes
from keysweep.analysis.report import Finding, RuleReport, Verdict
from keysweep.analysis.requirements import Requirement, requirements_of
from keysweep.client.link import Reply
from keysweep.client.node import Node
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import RefusedError, refusals_about
from keysweep.keys.conditions import Columns, Fact, Facts
from keysweep.keys.policy import matcher, timed_pick
from keysweep.keys.selection import Selection
from keysweep.keys.shape_tree import ShapeTree
from keysweep.keys.shapes import Shape
from keysweep.operations.delete import Delete
from keysweep.operations.expire import Expire
from keysweep.operations.members import DeleteMembers
from keysweep.operations.trim import Trim
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.spec.spelling import call
from keysweep.storage.policy_file import read_policy
from keysweep.sweep.change import Change
from keysweep.sweep.entries import EntryChange
from keysweep.sweep.journal import Journal
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import Hooks, Spec
from keysweep.text import show
from keysweep.units import first_few

Steps = Mapping[Requirement, Change]

# Entries keep growing older, and `check` must pass after an `enforce` that took a while.
_GRACE_SHARE, _LEAST_GRACE_S = 0.1, 600
_MOST_OVERSIZED, _MOST_WHYS = 10_000, 100


class Rules:
    """A policy, for all the databases of a call. Thread-safe."""

    def __init__(self, path: FilePath | None, selection: Selection) -> None:
        if path is None:
            raise RefusedError(
                f"give a policy with {opt.POLICY}; {call('audit')} writes a first one, "
                f"with {opt.SUGGEST_POLICY}"
            )
        self.policy = policy = read_policy(path)
        self.requirements = requirements_of(policy)
        if not self.requirements:
            raise RefusedError(
                "the policy has nothing to check; add namespaces, max_size or a [[rule]]"
            )
        self.needs_every_node = any(rule.dangling for rule in policy.rules)
        by_regex = defaultdict(list)
        for each in self.requirements:
            by_regex[each.keys.regex].append(each)
        self._tests = [(timed_pick(regex), same) for regex, same in by_regex.items()]
        self._has_seen_keys = False
        # A typo in a pattern would go unnoticed for ever.
        patterns = [*(rule.match for rule in policy.rules if not rule.delete), *policy.protected]
        self._unused = {p.text: matcher([p]) for p in patterns if selection.is_everything}

    def needs(self, job: Job) -> frozenset[Fact]:
        needs: frozenset[Fact] = job.selection.conditions.needs | {"type", "ttl_ms"}
        if can_measure_sizes(job):
            return needs | {"size"}
        if any(each.conditions.larger_than for each in self.requirements):
            raise RefusedError(
                "max_size needs Redis's or Valkey's MEMORY USAGE, which this server denies or "
                "lacks; allow it (+memory|usage), or take max_size out of the policy"
            )
        return needs

    def broken(self, found: Columns) -> dict[bytes, tuple[Facts, list[Requirement]]]:
        """By a key's facts. Whether its entries are in order, only a step can tell."""
        self._has_seen_keys |= bool(found.keys)
        for text, takes in self._unused.copy().items():
            if any(map(takes, found.keys)):
                self._unused.pop(text, None)
        facts = dict(zip(found.keys, found.facts(), strict=True))
        broken: dict[bytes, tuple[Facts, list[Requirement]]] = {}
        for pick, requirements in self._tests:
            for key in pick(found.keys):
                for each in requirements:
                    if each.is_broken_by(facts[key]):
                        broken.setdefault(key, (facts[key], []))[1].append(each)
        return broken

    def report(self, result: Result, journal: Journal) -> Verdict:
        """Of all the databases."""
        verdict = cast(Verdict, result)
        parts = tuple(replace(part, passed=_has_passed(part)) for part in verdict.parts)
        violations = [each for part in parts or [verdict] for each in part.violations]
        rules = _added_up(row for part in parts or [verdict] for row in part.rules)
        by_rule: dict[str, Counter[str]] = defaultdict(Counter)
        for row in rules:
            if result.status == "complete" or row.violations:  # else 0 would prove nothing
                by_rule[row.rule].update(violations=row.violations)
            if result.operation != "check" and not result.dry_run:
                by_rule[row.rule].update(changes=row.changed)
        violations.sort(key=lambda each: (-each.cost_bytes, -each.keys))
        verdict = replace(verdict, parts=parts, violations=tuple(violations), rules=rules)
        verdict = replace(verdict, passed=_has_passed(verdict))
        if verdict.status == "complete" and rules:
            notes = [f"The policy's pattern {show(text)} matches no key." for text in self._unused]
            notes = notes if self._has_seen_keys else ["No key was there to check."]
            verdict = replace(verdict, notes=(*verdict.notes, *notes))
        journal.for_record["by_rule"] = by_rule
        if violations or verdict.passed:
            journal.for_record["violations"] = len(violations)
        return verdict


def _added_up(rows: Iterable[RuleReport]) -> tuple[RuleReport, ...]:
    """One for each rule."""
    sums: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for row in rows:
        counts = {"changed": row.changed, "entries": row.entries, "violations": row.violations}
        sums[row.rule, row.line].update(counts)
    return tuple(RuleReport(rule=rule, line=line, **n) for (rule, line), n in sums.items())


def _has_passed(verdict: Verdict) -> bool:
    return verdict.status == "complete" and not verdict.violations


def steps_of(owner: Operation, rules: Rules) -> dict[Requirement, Change]:
    """The operation that mends each requirement, on its owner's connections."""
    steps, spec = {}, owner.spec
    shared = {"target": spec.target, "pace": spec.pace, "hooks": Hooks(record=spec.hooks.record)}
    flags = {"resume": spec[opt.RESUME], "dry_run": spec.changes_nothing or not owner.writes}
    for each in rules.requirements:
        if (each.types or owner.writes) and (mending := _mending(each, owner)):
            kind, arguments = mending
            with naming(each):
                change = kind(Spec.of(kind, {**shared, **flags, **arguments}))
            steps[each] = change = change.in_database(owner.database, owner.journal, None)
            change.job = replace(owner.job, selection=change.selection)
            change.prechecks = owner.prechecks
    return steps


def _mending(each: Requirement, owner: Operation) -> tuple[type[Change], dict[str, Any]] | None:
    """A step takes whatever keys it is sent, so its selection is only there for its filters."""
    filters: dict[str, Any] = {one.option.name: value for one, value in each.conditions.given}
    rule, every = each.rule, {"selection": Selection(all=True, **filters)}
    if each.max_ttl_s:
        when = "nx" if each.conditions.no_ttl else "lt"
        return Expire, {**every, "ttl": each.max_ttl_s, "when": when}
    if not (rule and each.removes):
        return None
    if each.kind == "to-delete":
        return Delete, every
    if each.kind == "dangling":
        pruning = {"keys": each.keys.globs, "dangling": rule.dangling, "missing_ok": True}
        return DeleteMembers, {"selection": Selection(), **pruning}
    if (age_s := rule.max_age_s) and not owner.writes:
        age_s += max(age_s * _GRACE_SHARE, _LEAST_GRACE_S)
    limits = {"older_than": age_s, "score_unit": rule.score_unit, "max_length": rule.max_length}
    return Trim, {**every, **limits, "keep": rule.keep}


def naming(requirement: Requirement) -> AbstractContextManager[None]:
    return refusals_about("the rule for {}, at line {}".format(*requirement.row))


def _conflict(steps: list[Requirement]) -> str | None:
    """Reading a policy tries only a few example keys, so two rules may first meet in a real one."""
    for one, other in permutations([each.rule for each in steps if each.rule], 2):
        if why := one.conflict(other):
            return f"keys under the rules at lines {one.line} and {other.line}, since {why}"
    return None


class _Routed(Held):
    memory = 0
    steps: list[Requirement]  # those that it has yet to take


class Pass:
    """One scan of one database, and what it has found and changed. Thread-safe."""

    def __init__(
        self, owner: Operation, rules: Rules, steps: Steps, needs: frozenset[Fact]
    ) -> None:
        job = owner.job
        self.seen = job.target.new_seen_keys()
        self.rules, self.steps, self.mends = rules, steps, owner.writes
        self.is_protected = owner.protection.covers
        self.needs, self.conditions = needs, job.selection.conditions
        self.changed: Counter[Requirement] = Counter()  # keys
        self.entries: Counter[Requirement] = Counter()
        self.changed_later = 0  # by a second look, which the engine counts apart
        self.may_estimate = self.has_estimated = False
        self.oversized: dict[bytes, tuple[int, list[Requirement]]] = {}  # until they are trimmed
        self.whys: dict[Requirement, set[str]] = defaultdict(set)  # for entries that stay
        self.on_look: Callable[[list[bytes]], None] = lambda keys: None
        self.on_change: Callable[[bytes, Requirement], None] = lambda key, step: None
        # Of the keys whose entries are read. As for `trim`, a plan covers each, changed or not.
        self.on_entry_step: Callable[[bytes], None] = lambda key: None
        self.admits: Callable[[bytes], bool] | None = None
        self.noted = job.target.new_seen_keys()  # each after its step, which names it many times
        self.noted.expect_repeats()
        self._tree = ShapeTree(Usage, rules.policy.separator, [])
        self._commands = Commands(owner.spec.selection)
        self._lock = threading.Lock()

    def actions(self, node: Node, *, is_dry: bool, is_second: bool = False) -> list[Action]:
        """`is_second` is for keys that it has looked at already."""
        branches: dict[Requirement, Branch] = {}
        for each, change in self.steps.items():
            if isinstance(change, EntryChange):
                step = _OnEntries(self, each, branches, is_second=is_second)
                branches[each] = step.begin(change, node, is_dry=is_dry)
            elif not is_dry:
                branches[each] = _OnKeys(change.admitted_actions(node), self, each)
        look = _Look(self, branches, is_second=is_second)
        return [look, *(action for branch in branches.values() for action in branch.actions)]

    def route(
        self, facts: Facts, broken: list[Requirement]
    ) -> tuple[list[Requirement], list[Requirement]]:
        """The steps that a key must take, and the requirements that it will still break."""
        binding = [each for each in broken if each.is_binding]
        steps = [each for each in binding if each.types]
        left = [each for each in binding if not each.types]
        if self.mends and (deleting := [each for each in left if each.kind == "to-delete"]):
            return deleting[:1], []
        if len(steps) > 1 and (why := _conflict(steps)):
            for each in steps:
                self.whys[each].add(why)
            steps, left = [], binding
        if not self.mends:
            return steps, left
        if facts.type == "list":  # its backup needs its entries in the order in which they went
            lengths = {s: s.rule.max_length or 0 for s in steps if s.rule and s.rule.keep}
            needless = sorted(lengths, key=lengths.__getitem__)[1:]
            steps = [each for each in steps if each not in needless]
        steps.sort(key=lambda each: each.kind != "dangling")  # so that fewer live members go
        # The lowest max_ttl satisfies the key's other rules too.
        timing = [each for each in broken if each.max_ttl_s]
        if timing and any(each.is_about_ttl for each in left):
            steps.append(min(timing, key=lambda each: each.max_ttl_s or 0))
            left = [each for each in left if not each.is_about_ttl]
        return steps, left

    def record(
        self, keys: list[bytes], left: Mapping[bytes, tuple[int, list[Requirement]]]
    ) -> None:
        """All keys go into the tree, since only their number shows which segments are ids."""
        with self._lock:
            for key, usage in zip(keys, self._tree.place(keys), strict=True):
                if key in left:
                    for each in left[key][1]:
                        usage.marked[each].add(1, left[key][0])

    def count(self, step: Requirement, keys: list[bytes], entries: int = 0) -> None:
        if step.rule and len(step.rule.changes) > 1:  # a key counts once for its rule
            keys = self.noted.fresh([b"changed %d %s" % (id(step.rule), key) for key in keys])
        with self._lock:
            self.changed[step] += len(keys)
            self.entries[step] += entries

    def fields(self) -> dict[str, Any]:
        """Of a Verdict."""
        self.record(list(self.oversized), self.oversized)
        leaves, violations, rows = Shape.top(self._tree).leaves(), [], []
        for each in self.rules.requirements:
            parts = largest_first((s, u.marked[each]) for s, u in leaves if each in u.marked)
            if parts:
                violations.append(self._violation(each, parts))
            (rule, line), keys = each.row, round(sum(amount.keys for _, amount in parts))
            changes = {"changed": self.changed[each], "entries": self.entries[each]}
            rows.append(RuleReport(rule=rule, line=line, violations=keys, **changes))
        return {"violations": tuple(violations), "rules": _added_up(rows)}

    def _violation(self, broken: Requirement, parts: list[tuple[Shape[Usage], Amount]]) -> Finding:
        (operation, *options), reason = broken.fix, broken.reason
        if self.mends and broken in self.steps and not broken.types:
            reason = "They are protected. If that is meant, name them in the rule's except."
        if whys := first_few(sorted(self.whys[broken]), "; "):
            reason = f"{reason} These cannot be: {whys}."
        if self.mends:
            operation, options = "scan", []
        keys, named = broken.keys, patterns_for([shape for shape, _ in parts])
        if operation == "scan" and keys.needs_regex and named and not named.needs_regex:
            keys = named
        command = self._commands.write(operation, keys, options, broken.conditions)
        fields = {"kind": broken.kind, "title": broken.title, "reason": reason}
        return finding(parts, severity="risk", command=command, **fields)


class _Look(Inspecting):
    """Sends each key to its first step. For `check`, every key counts as listed."""

    def __init__(
        self, of: Pass, branches: Mapping[Requirement, Branch], *, is_second: bool
    ) -> None:
        super().__init__(of.needs, of.conditions)
        self._pass, self._branches, self._is_second = of, branches, is_second

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        of, (found, gone) = self._pass, self.read(keys, replies)
        of.on_look(keys)
        # After a pause, the keys that were waiting for a step come here again.
        new = [] if self._is_second else [key for key in found.keys if type(key) is not _Routed]
        fresh = of.seen.fresh(new)
        outcome, left, is_fresh = Outcome(), {}, set(fresh)
        for key, (facts, broken) in of.rules.broken(found).items():
            steps, unmended = of.route(facts, broken)
            if of.is_protected(key):  # it is meant to stay whole, so that is no violation
                outcome.skipped[PROTECTED] += bool(of.mends and steps and key in is_fresh)
                steps, unmended = [], [b for b in broken if b.is_binding and not b.removes]
            if steps and steps[0].types:
                of.on_entry_step(key)
                if of.admits and not of.admits(key):
                    outcome.failed[UNPLANNED] += 1
                    steps = []
            sizes = [each for each in unmended if each.kind == "too-large"]
            if sizes and steps and steps[0].types and len(of.oversized) < _MOST_OVERSIZED:
                of.oversized[key] = facts.size, sizes
                unmended = [each for each in unmended if each not in sizes]
            left[key] = facts.size, unmended
            if steps and steps[-1] not in self._branches:  # a dry run needs no second look
                last = steps.pop()
                if key in is_fresh:
                    self._would_change(key, facts, last, outcome)
            if steps:
                routed = _Routed(key)
                routed.memory, routed.steps = facts.size, steps[1:]
                outcome.branched[self._branches[steps[0]]].append(routed)
        of.record(fresh, left)
        outcome.ends_doubt = False  # a key that has been mended is in no count here
        if not of.mends:
            outcome.listed, outcome.gone = len(fresh), len(gone)
        return outcome

    def _would_change(self, key: bytes, facts: Facts, step: Requirement, outcome: Outcome) -> None:
        if (skip := self._pass.steps[step].skips(key, facts)) and skip.is_failure:
            skip.count_in(outcome)
        else:
            outcome.listed += 1
            self._pass.count(step, [key])
            self._pass.on_change(key, step)


class _OnKeys(Branch):
    """A key's last step."""

    def __init__(self, actions: list[Action], of: Pass, own: Requirement) -> None:
        super().__init__(actions)
        self._pass, self._own = of, own

    def settled(self, action: Action, keys: list[bytes], outcome: Outcome) -> Outcome:
        self._pass.count(self._own, keys[: outcome.changed])
        for key in keys if outcome.changed else ():
            self._pass.on_change(key, self._own)
        return outcome


class _OnEntries(Branch, Watch):
    """Once its first action has cut a key into parts, the key goes on to its next step."""

    def __init__(
        self, of: Pass, own: Requirement, others: Mapping[Requirement, Branch], *, is_second: bool
    ) -> None:
        self._pass, self._own, self._others, self._is_second = of, own, others, is_second
        self._tag = b"%d " % id(own)

    def begin(self, change: EntryChange, node: Node, *, is_dry: bool) -> Self:
        of = self._pass
        if not is_dry:
            change.admit(node)
        work = EntryWork(
            watch=self,
            fresh=self._fresh if of.mends else list,
            is_dry=is_dry,
            may_estimate=of.may_estimate,
            backup=None if is_dry else change.backup,
        )
        super().__init__(change.entry_actions(node, work))
        return self

    def _fresh(self, keys: list[bytes]) -> list[bytes]:
        tagged = {self._tag + key: key for key in keys}
        return [tagged[each] for each in self._pass.seen.fresh(list(tagged))]

    def settled(self, action: Action, keys: list[bytes], outcome: Outcome) -> Outcome:
        if action is self.actions[0]:
            outcome.skipped, outcome.failed = {}, {}  # `left` has made violations of them
            for key in cast(list[_Routed], keys):
                if key.steps:
                    outcome.branched[self._others[key.steps.pop(0)]].append(key)
        if self._is_second:
            self._pass.changed_later += outcome.changed
        return outcome if self._pass.mends else replace(outcome, listed=0, gone=0, skipped={})

    def took(self, key: bytes, entries: int) -> None:
        of = self._pass
        if entries and not of.mends:
            self._violated_by(key)
        elif entries:
            is_new = bool(of.noted.fresh([b"took " + self._tag + key]))
            of.count(self._own, [key] if is_new else [], entries)
            if is_new:
                of.on_change(key, self._own)

    def left(self, key: bytes, why: str, entries: int) -> None:
        self._violated_by(key)
        if len(whys := self._pass.whys[self._own]) < _MOST_WHYS:
            whys.add(f"entries that {why} has not read or not acknowledged" if entries else why)

    def _violated_by(self, key: bytes) -> None:
        if self._pass.noted.fresh([self._tag + key]):
            self._pass.record([key], {key: (getattr(key, "memory", 0), [self._own])})

    def estimated(self) -> None:
        self._pass.has_estimated = True
