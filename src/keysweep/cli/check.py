import os
from dataclasses import replace

import typer

import keysweep
from keysweep.cli import result_view, terminal
from keysweep.cli.exits import VIOLATIONS
from keysweep.cli.findings_view import show_findings
from keysweep.cli.looking import aimed, with_progress
from keysweep.cli.options import Json, PaceOptions, PolicyOption, SelectionOptions, only_one
from keysweep.cli.outcome import outcome
from keysweep.cli.pasting import target_words
from keysweep.cli.target_options import TargetOptions
from keysweep.keys import units


def check(
    context: typer.Context,
    selection: SelectionOptions,
    target: TargetOptions,
    pace: PaceOptions,
    policy: PolicyOption = None,
    as_json: Json = False,
) -> int:
    given = only_one("--policy", policy)
    inherited = os.environ.get("KEYSWEEP_POLICY")
    if inherited == "":
        raise keysweep.RefusedError(
            "KEYSWEEP_POLICY is set but empty (an unset shell variable?); "
            "set it to a policy file, or unset it"
        )
    path = given or inherited
    if path is None:
        raise keysweep.RefusedError(
            "give a policy with --policy FILE; `keysweep audit --suggest-policy` writes a first one"
        )
    verdict = with_progress(
        lambda hooks: keysweep.check(target, path, selection, pace=pace, hooks=hooks)
    )
    violations = aimed(verdict.violations, target_words(context, target), policy=path)
    verdict = replace(verdict, violations=violations)
    outcome.keep(verdict)
    if not as_json:
        _show(verdict)
    result_view.show_aftermath(verdict)
    if verdict.violations and not verdict.cancelled:
        return VIOLATIONS
    return result_view.exit_code(verdict)


def _show(verdict: keysweep.Verdict) -> None:
    checked = units.keys(verdict.matched - verdict.gone - sum(verdict.failed.values()))
    if verdict.passed:
        terminal.out.print(
            f"Passed: {checked} checked, none against the policy.", style="bold green"
        )
        return
    broken = units.keys(len(verdict.violations), "violation")
    part = "" if verdict.status == "complete" else ", which is not all of them"
    terminal.out.print(f"Not passed: {broken} in {checked}{part}.", style="bold red")
    show_findings(verdict.violations)
