import os
from dataclasses import replace
from typing import cast

import keysweep
from keysweep.cli.runs import VIOLATIONS, command_of, exit_code, read_spec, run_inspection
from keysweep.cli.target import part_words, target_words, with_server
from keysweep.cli.views.findings import show_verdict
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.result import show_notes
from keysweep.errors import RefusedError
from keysweep.operations.check import POLICY, Check
from keysweep.spec.kinds import Given


def _run(given: Given) -> int:
    if (inherited := os.environ.get("KEYSWEEP_POLICY")) == "":
        raise RefusedError(
            "KEYSWEEP_POLICY is set but empty (an unset shell variable?); "
            "set it to a policy file, or unset it"
        )
    spec = read_spec(Check, {**given, "policy": given["policy"] or inherited})
    path, as_json = str(spec[POLICY]), given["json"]
    verdict, target = cast(keysweep.Verdict, run_inspection(spec)), spec.target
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


command = command_of(Check, _run)
