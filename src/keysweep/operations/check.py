"""`keysweep.check`."""

import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Unpack

from keysweep.analysis import formatting
from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.context import Leaf, finding, largest_first
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.measuring import Measurer, can_measure_sizes
from keysweep.analysis.report import Finding, Verdict, unjudged_in
from keysweep.analysis.requirements import Requirement, marker_for, requirements_of
from keysweep.engine.events import OnProgress
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Facts
from keysweep.keys.policy import Policy, matcher
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, as_selection
from keysweep.keys.shapes import Shape
from keysweep.operations.steps.inspection import inspect_each
from keysweep.operations.steps.invocation import Invocation, invoked
from keysweep.operations.steps.opening import Choices, Chosen, open_job
from keysweep.operations.steps.options import Mode, RunOptions
from keysweep.operations.steps.places import Place, Targets, given_targets
from keysweep.preview.sources import other_databases
from keysweep.storage.files import FilePath
from keysweep.storage.policy_file import read_policy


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
    target = given_targets(target, targets)
    selection = as_selection(selection)
    with invoked("check", selection, Mode.for_looking(options)) as invocation:
        selection.require_filled()
        checker = _Checker(read_policy(policy), selection, invocation)
        verdict = inspect_each(
            Verdict, target, all_dbs, Choices(selection), invocation, checker.check
        )
        if verdict.parts:
            violations = [each for part in verdict.parts for each in part.violations]
            passed = verdict.status == "complete" and not violations
            verdict = replace(verdict, passed=passed, violations=_costliest_first(violations))
        if verdict.status == "complete":
            notes = checker.unused.notes() if verdict.matched else ["No key was there to check."]
            verdict = replace(verdict, notes=(*verdict.notes, *notes))
        if verdict.violations or verdict.passed:  # else a count of 0 would prove nothing
            invocation.for_record["violations"] = len(verdict.violations)
        return invocation.finish(verdict)


class _Checker:
    def __init__(self, rules: Policy, selection: Selection, invocation: Invocation) -> None:
        self.unused = _Unused(rules)
        self._rules, self._selection, self._invocation = rules, selection, invocation
        self._requirements = requirements_of(rules)
        if not self._requirements:
            raise RefusedError(
                "the policy has nothing to check; add namespaces, max_size or a [[rule]]"
            )

    def check(self, place: Place, chosen: Chosen, on_progress: OnProgress) -> Verdict:
        invocation, requirements = self._invocation, self._requirements
        control, broken_by = invocation.control, marker_for(requirements)

        def marker(key: bytes, facts: Facts) -> list[Hashable]:
            self.unused.see(key)
            return [*broken_by(key, facts)]

        with open_job(
            place.access,
            chosen,
            invocation.pace,
            control,
            policy_texts=[self._rules.text],
            quota=invocation.quota,
        ) as job:
            stats, has_sizes = KeyStats(self._rules.separator, [], marker), can_measure_sizes(job)
            measurer = Measurer(job, control, lambda: stats, on_progress, has_sizes=has_sizes)
            if not has_sizes and any(d.conditions.larger_than for d in requirements):
                raise RefusedError(
                    "max_size needs Redis's or Valkey's MEMORY USAGE, which this server denies or "
                    "lacks; allow it (+memory|usage), or take max_size out of the policy"
                )
            result = measurer.everything().result
            if result.status == "complete" and (unjudged := unjudged_in(result.skipped)):
                reason = f"a filter could not judge {formatting.by_reason(unjudged)}"
                result = replace(result, status="incomplete", reason=reason)
            is_complete = result.status == "complete"
            notes = other_databases(job) if is_complete and not result.matched else []
        leaves, commands = Shape.top(stats.tree).leaves(), Commands(self._selection)
        violations = [v for each in requirements if (v := _violation(each, leaves, commands))]
        return Verdict(
            **vars(replace(result, notes=(*result.notes, *notes))),
            passed=is_complete and not violations,
            violations=_costliest_first(violations),
        )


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
