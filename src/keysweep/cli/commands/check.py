import os
from dataclasses import replace
from typing import Any

import keysweep
from keysweep.cli.commands import command
from keysweep.cli.exits import VIOLATIONS, exit_code
from keysweep.cli.options import JSON, Option
from keysweep.cli.options.monitoring import MONITORING
from keysweep.cli.options.pace import PACE, read_pace
from keysweep.cli.options.selection import PATTERNS, SELECTION, read_selection
from keysweep.cli.options.several import SEVERAL, read_targets
from keysweep.cli.options.target import TARGET
from keysweep.cli.pasting import part_words, target_words, with_server
from keysweep.cli.runs import run_inspection
from keysweep.cli.views.findings import show_verdict
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.result import show_notes


@command(
    examples={
        "Write a first policy file from the keys that exist now": (
            "keysweep audit --suggest-policy -u redis://localhost > policy.toml"
        ),
        "Check every key against it": ("keysweep check --policy policy.toml -u redis://localhost"),
    },
    arguments=[PATTERNS],
    options=[
        Option(
            "--policy",
            "FILE",
            help="Check the keys against this policy file. By default it is KEYSWEEP_POLICY.",
        ),
        JSON,
    ],
    groups=[SELECTION, TARGET, SEVERAL, PACE, MONITORING],
    common="--policy --url --db --json",
)
def check(policy: str | None, as_json: bool, **given: Any) -> int:
    selection, target, pace = read_selection(given), read_targets(given), read_pace(given)
    path = _policy_path(policy)
    verdict = run_inspection(
        lambda hooks: keysweep.check(
            target,
            path,
            selection,
            all_dbs=given["all_dbs"],
            pace=pace,
            hooks=hooks,
            metrics_file=given["metrics_file"],
        )
    )
    if verdict.parts:
        parts = [_with_commands(part, part_words(given, part), path) for part in verdict.parts]
        violations = tuple(each for part in parts for each in part.violations)
        verdict = replace(verdict, parts=tuple(parts), violations=violations)
    else:
        verdict = _with_commands(verdict, target_words(given, target), path)
    outcome.keep(verdict)
    if not as_json:
        show_verdict(verdict)
    show_notes(verdict)
    if verdict.violations and not verdict.cancelled:
        return VIOLATIONS
    return exit_code(verdict)


def _with_commands(verdict: keysweep.Verdict, server: list[str], policy: str) -> keysweep.Verdict:
    return replace(verdict, violations=with_server(verdict.violations, server, policy=policy))


def _policy_path(given: str | None) -> str:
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
    return path
