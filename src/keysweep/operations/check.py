"""Check the keys against a policy file, and exit 4 if any breaks a rule."""

import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Unpack, cast

from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.context import Leaf, finding, largest_first
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.measuring import Measurer, can_measure_sizes
from keysweep.analysis.report import Finding, Verdict, unjudged_in
from keysweep.analysis.requirements import Requirement, marker_for, requirements_of
from keysweep.engine.events import Result
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Facts
from keysweep.keys.policy import Policy, matcher
from keysweep.keys.selection import Selection
from keysweep.keys.shapes import Shape
from keysweep.preview.sampling import other_databases
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, FilePath
from keysweep.spec.spelling import call
from keysweep.storage.policy_file import read_policy
from keysweep.sweep.driver import sweep
from keysweep.sweep.journal import Journal
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import RunOptions, Spec, Targets
from keysweep.text import show

POLICY = File(
    "policy", "FILE", "Check the keys against this policy file. By default it is KEYSWEEP_POLICY."
)


def check(
    target: Targets,
    policy: FilePath,
    selection: str | bytes | Selection = "*",
    *,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[RunOptions],
) -> Verdict:
    """Hold every selected key against the policy file. It never passes if it missed any."""
    return cast(Verdict, sweep(Spec.of(Check, locals())))


class Check(Operation):
    name = "check"
    options = (POLICY, opt.ALL_DBS)
    result_type = Verdict
    examples = {
        "Write a first policy file from the keys that exist now": (
            "keysweep audit --suggest-policy -u redis://localhost > policy.toml"
        ),
        "Check every key against it": ("keysweep check --policy policy.toml -u redis://localhost"),
    }
    common = "--policy --url --db --json"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.selection.require_filled()
        if (path := spec[POLICY]) is None:
            raise RefusedError(
                f"give a policy with {POLICY}; {call('audit')} writes a first one, "
                f"with {opt.SUGGEST_POLICY}"
            )
        self._rules = read_policy(path)
        self.texts, self._unused = [self._rules.text], _Unused(self._rules)
        self._requirements = requirements_of(self._rules)
        if not self._requirements:
            raise RefusedError(
                "the policy has nothing to check; add namespaces, max_size or a [[rule]]"
            )

    def run(self) -> None:
        job, requirements = self.job, self._requirements
        broken_by, has_sizes = marker_for(requirements), can_measure_sizes(job)

        def marker(key: bytes, facts: Facts) -> list[Hashable]:
            self._unused.see(key)
            return [*broken_by(key, facts)]

        if not has_sizes and any(each.conditions.larger_than for each in requirements):
            raise RefusedError(
                "max_size needs Redis's or Valkey's MEMORY USAGE, which this server denies or "
                "lacks; allow it (+memory|usage), or take max_size out of the policy"
            )
        stats = KeyStats(self._rules.separator, [], marker)
        measurer = Measurer(job, self.control, lambda: stats, self.on_progress, has_sizes=has_sizes)
        self.ended(ending := measurer.everything().ending)
        self.add_evidence(unjudged=unjudged_in(self.counts.skipped))
        for note in other_databases(job) if ending.is_complete and not self.counts.matched else ():
            self.note(note)
        leaves, commands = Shape.top(stats.tree).leaves(), Commands(self.spec.selection)
        violations = [v for each in requirements if (v := _violation(each, leaves, commands))]
        self.fields["violations"] = _costliest_first(violations)

    def report(self, result: Result, journal: Journal) -> Result:
        verdict = cast(Verdict, result)
        parts = tuple(replace(part, passed=_has_passed(part)) for part in verdict.parts)
        violations = [each for part in parts or [verdict] for each in part.violations]
        verdict = replace(verdict, parts=parts, violations=_costliest_first(violations))
        verdict = replace(verdict, passed=_has_passed(verdict))
        if verdict.status == "complete":
            notes = self._unused.notes() if verdict.matched else ["No key was there to check."]
            verdict = replace(verdict, notes=(*verdict.notes, *notes))
        if violations or verdict.passed:  # else a count of 0 would prove nothing
            journal.for_record["violations"] = len(violations)
        return verdict


def _has_passed(verdict: Verdict) -> bool:
    return verdict.status == "complete" and not verdict.violations


def _costliest_first(violations: list[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(violations, key=lambda each: (-each.cost_bytes, -each.keys)))


def _violation(requirement: Requirement, leaves: list[Leaf], commands: Commands) -> Finding | None:
    parts = largest_first(
        (s, usage.marked[requirement]) for s, usage in leaves if requirement in usage.marked
    )
    if not parts:
        return None
    operation, *options = requirement.fix
    command = commands.write(operation, requirement.keys, options, narrowed=requirement.conditions)
    fields = {"kind": requirement.kind, "title": requirement.title, "reason": requirement.reason}
    return finding(parts, severity="risk", command=command, **fields)


class _Unused:
    """The patterns that have matched no key: a typo in one would go unnoticed for ever."""

    def __init__(self, policy: Policy) -> None:
        patterns = [*(rule.match for rule in policy.rules), *policy.protected]
        self._left = {p.text: matcher([p]) for p in patterns}
        self._lock = threading.Lock()

    def see(self, key: bytes) -> None:
        # Replaced and not changed, since several servers are checked at once.
        if used := [text for text, takes in self._left.items() if takes(key)]:
            with self._lock:
                self._left = {text: takes for text, takes in self._left.items() if text not in used}

    def notes(self) -> list[str]:
        return [f"The policy's pattern {show(text)} matches no key." for text in self._left]
