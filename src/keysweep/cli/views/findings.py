"""Findings and violations on the terminal."""

import textwrap
from collections.abc import Iterable

from rich.text import Text

from keysweep import Finding, Verdict, units
from keysweep.analysis import formatting
from keysweep.analysis.report import MEASURED
from keysweep.cli.views.result import show_parts
from keysweep.cli.views.terminal import cut, out, table

_COLOURS = {"risk": "red", "waste": "yellow", "naming": "blue"}
_MAX_SHAPES = 5
_INDENT = " " * 4


def show_verdict(verdict: Verdict) -> None:
    checked = units.keys(_checked(verdict))
    if verdict.passed:
        out.print(f"Passed: {checked} checked, and none breaks the policy.", style="bold green")
        show_parts(verdict.parts, "checked", _checked)
        return
    broken = units.keys(len(verdict.violations), "violation")
    part = "" if verdict.status == "complete" else ", which is not all of them"
    out.print(f"Not passed: {broken} in {checked}{part}.", style="bold red")
    show_parts(verdict.parts, "violations", lambda part: len(part.violations))
    _show_violations(verdict)


def show_rules(verdict: Verdict) -> None:
    """What `enforce` has done for each rule, and what it could not mend."""
    heading = "to change" if verdict.dry_run else "changed"
    rows = [["rule", "line", f"keys {heading}", "entries", "violations left"]]
    for each in verdict.rules:
        counts = (each.changed, each.entries, each.violations)
        rows.append([cut(each.rule), str(each.line or ""), *(f"{count:,}" for count in counts)])
    if verdict.rules:
        out.print()
        table(out, rows, 2, right=range(1, 5))
    if verdict.violations:
        broken = units.keys(len(verdict.violations), "violation")
        out.print(f"\nNot passed: {broken} that keysweep cannot mend.", style="bold red")
    _show_violations(verdict)


def _show_violations(verdict: Verdict) -> None:
    for each in verdict.parts or [verdict]:
        if verdict.parts and each.violations:
            out.print(f"\nIn db {each.db} of {each.target}:", style="bold")
        show_findings(each.violations)


def _checked(verdict: Verdict) -> int:
    return verdict.skipped.get(MEASURED, 0)


def show_findings(findings: Iterable[Finding]) -> None:
    for number, finding in enumerate(findings, 1):
        title = (finding.title, f"bold {_COLOURS[finding.severity]}")
        out.print(Text.assemble(f"\n{number:>2}. ", title, "  ", (formatting.cost(finding), "dim")))
        for shape in finding.shapes[:_MAX_SHAPES]:
            out.print(_INDENT + cut(shape), style="cyan")
        if len(finding.shapes) > _MAX_SHAPES:
            out.print(f"{_INDENT}and more", style="cyan")
        width = max(40, min(out.width, 100))
        reason = textwrap.fill(finding.reason, width - len(_INDENT), break_on_hyphens=False)
        out.print(textwrap.indent(reason, _INDENT))
        if finding.command:  # on one line, so that it can be copied
            out.print(Text.assemble(_INDENT, ("$ ", "dim"), (finding.command, "bold")))
