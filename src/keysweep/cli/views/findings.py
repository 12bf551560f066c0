"""Findings and violations on the terminal."""

import re
import textwrap
from collections.abc import Iterable
from os.path import commonprefix

from rich.text import Text

from keysweep import Finding, Verdict, units
from keysweep.analysis import formatting
from keysweep.analysis.report import MEASURED
from keysweep.cli.views.result import show_parts
from keysweep.cli.views.terminal import cut, out, table

_COLOURS = {"risk": "red", "waste": "yellow", "naming": "blue"}
_MAX_SHAPES = 3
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


def show_findings(findings: Iterable[Finding], most: int | None = None) -> None:
    """Those of one title together, `most` of them at most, and what they share said once."""
    by_title: dict[str, list[Finding]] = {}
    for finding in findings:
        by_title.setdefault(finding.title, []).append(finding)
    said: set[tuple[str, str]] = set()

    def explain(kind: str, sentences: Iterable[str]) -> None:
        new = [sentence for sentence in sentences if (kind, sentence) not in said]
        said.update((kind, sentence) for sentence in new)
        width = max(40, min(out.width, 100)) - len(_INDENT)
        for line in textwrap.wrap(" ".join(new), width, break_on_hyphens=False):
            out.print(_INDENT + line)

    for title, group in by_title.items():
        shown, kind = group[:most], group[0].kind
        reasons = [re.split(r"(?<=\.) (?=[A-Z][a-z]|\d)", finding.reason) for finding in shown]
        out.print(f"\n{title}", style=f"bold {_COLOURS[group[0].severity]}")
        explain(kind, commonprefix(reasons))  # noqa: RUF071
        for finding, sentences in zip(shown, reasons, strict=True):
            out.print(Text.assemble("  - ", subject(finding, _MAX_SHAPES)))
            explain(kind, sentences)
            if finding.command:  # on one line, so that it can be copied
                out.print(Text.assemble(_INDENT, ("$ ", "dim"), (finding.command, "bold")))
        if len(group) > len(shown):
            out.print(f"  - {len(group) - len(shown)} smaller, in --json and --html", style="dim")


def subject(finding: Finding, most_shapes: int) -> Text:
    """What it costs, and where."""
    shapes = f"\n{_INDENT}".join(map(cut, finding.shapes[:most_shapes]))
    more = " and others" if len(finding.shapes) > most_shapes else ""
    cost = formatting.cost(finding)
    return Text.assemble(cost, " in " if cost and shapes else "", (shapes, "cyan"), more)
