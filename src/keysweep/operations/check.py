"""`keysweep.check`."""

from collections.abc import Hashable
from contextlib import closing
from dataclasses import replace

from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.context import Leaf, finding, largest_first
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.measuring import Measurer, can_measure_sizes
from keysweep.analysis.report import Finding, Verdict
from keysweep.analysis.requirements import Requirement, marker_for, requirements_of
from keysweep.client.access import AnyTarget, access_to
from keysweep.engine.control import Control, StoppedError
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Facts
from keysweep.keys.policy import Policy, matcher
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, as_selection
from keysweep.keys.shapes import Shape
from keysweep.operations.hooks import Hooks
from keysweep.operations.steps.opening import choose, open_job, stopped_early
from keysweep.pace.settings import Pace
from keysweep.preview.sources import other_databases
from keysweep.storage.policy_file import FilePath, read_policy


def check(
    target: AnyTarget,
    policy: FilePath,
    selection: str | bytes | Selection = "*",
    *,
    pace: Pace | None = None,
    hooks: Hooks | None = None,
) -> Verdict:
    """Hold every selected key against the policy file. A scan that is cut short never passes."""
    selection, hooks, rules = as_selection(selection), hooks or Hooks(), read_policy(policy)
    selection.require_filled()
    if not (requirements := requirements_of(rules)):
        raise RefusedError(
            "the policy has nothing to check; add namespaces, max_size or a [[rule]]"
        )
    unused, broken_by = _Unused(rules), marker_for(requirements)

    def marker(key: bytes, facts: Facts) -> list[Hashable]:
        unused.see(key)
        return [*broken_by(key, facts)]

    access, pace, texts = access_to(target), pace or Pace(), [rules.text]
    chosen, control = choose(selection), Control(hooks.cancel, pace.max_time)
    try:
        with closing(chosen), open_job(access, chosen, pace, control, policy_texts=texts) as job:
            stats, has_sizes = KeyStats(rules.separator, [], marker), can_measure_sizes(job)
            measurer = Measurer(job, control, lambda: stats, hooks.on_progress, has_sizes=has_sizes)
            if not has_sizes and any(d.conditions.larger_than for d in requirements):
                raise RefusedError(
                    "max_size needs Redis's or Valkey's MEMORY USAGE, which this server denies or "
                    "lacks; allow it (+memory|usage), or take max_size out of the policy"
                )
            result = measurer.everything().result
            notes = [] if result.matched else ["No key was there to check."]
            notes += unused.notes() if result.matched else other_databases(job)
    except StoppedError as error:
        return Verdict(**vars(stopped_early(error)))
    leaves, commands = Shape.top(stats.tree).leaves(), Commands(selection)
    violations = [
        v for requirement in requirements if (v := _violation(requirement, leaves, commands))
    ]
    is_complete = result.status == "complete"
    return Verdict(
        **vars(replace(result, notes=(*result.notes, *(notes if is_complete else ())))),
        passed=is_complete and not violations,
        violations=tuple(sorted(violations, key=lambda v: (-v.cost_bytes, -v.keys))),
    )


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

    def see(self, key: bytes) -> None:
        for text in [text for text, takes in self._left.items() if takes(key)]:
            del self._left[text]

    def notes(self) -> list[str]:
        return [f"The policy's pattern {show(text)} matches no key." for text in self._left]
