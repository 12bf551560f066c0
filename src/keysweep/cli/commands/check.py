import os
from dataclasses import replace
from typing import cast

import keysweep
from keysweep.cli.runs import VIOLATIONS, command_of, exit_code, read_spec, run_inspection
from keysweep.cli.target import part_words, target_words, what_commands_lack, with_server
from keysweep.cli.views.findings import show_rules, show_verdict
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.result import show_notes
from keysweep.cli.views.terminal import note
from keysweep.errors import RefusedError
from keysweep.operations.check import Check
from keysweep.spec.kinds import Given
from keysweep.sweep.spec import Spec


def with_policy(given: Given) -> Given:
    if (inherited := os.environ.get("KEYSWEEP_POLICY")) == "":
        raise RefusedError(
            "KEYSWEEP_POLICY is set but empty (an unset shell variable?); "
            "set it to a policy file, or unset it"
        )
    return {**given, "policy": inherited if given["policy"] is None else given["policy"]}


def _run(given: Given) -> int:
    spec = read_spec(Check, with_policy(given))
    return conclude(spec, given, run_inspection(spec))


def conclude(spec: Spec, given: Given, result: keysweep.Result) -> int:
    """Show the violations, of `enforce` too. Returns the exit code."""
    path, as_json = str(spec.arguments.by_name()["policy"]), given["json"]
    verdict, target = cast(keysweep.Verdict, result), spec.target
    if verdict.parts:
        parts = [_with_commands(part, part_words(given, part), path) for part in verdict.parts]
        violations = tuple(each for part in parts for each in part.violations)
        verdict = replace(verdict, parts=tuple(parts), violations=violations)
    else:
        verdict = _with_commands(verdict, target_words(given, target), path)
    outcome.keep(verdict)
    if not as_json:
        (show_rules if spec.operation.writes else show_verdict)(verdict)
        missing = what_commands_lack(given, target)
        if missing and any(each.command for each in verdict.violations):
            note(missing)
    show_notes(verdict)
    # That a change has been left half done matters more than what it could not have mended.
    is_cut_short = verdict.status != "complete" if spec.operation.writes else verdict.cancelled
    if verdict.violations and not is_cut_short:
        return VIOLATIONS
    return exit_code(verdict)


def _with_commands(verdict: keysweep.Verdict, server: list[str], policy: str) -> keysweep.Verdict:
    return replace(verdict, violations=with_server(verdict.violations, server, policy=policy))


command = command_of(Check, _run)
