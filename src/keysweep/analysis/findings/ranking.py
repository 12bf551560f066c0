"""Runs every check, and sorts the findings by urgency and cost."""

from collections import Counter
from dataclasses import replace

from keysweep.analysis.findings import (
    eviction,
    generations,
    indexes,
    key_names,
    sizes,
    storms,
    ttls,
)
from keysweep.analysis.findings.context import AuditContext
from keysweep.analysis.report import Finding

MAX_OF_A_KIND = 20
_CHECKS = (
    ttls.lost_ttls,
    ttls.missing_ttls,
    indexes.indexes,
    storms.storms,
    sizes.big_keys,
    sizes.lazy_freeing_off,
    eviction.eviction,
    key_names.flawed_names,
)


def ranked_findings(context: AuditContext) -> tuple[list[Finding], int]:
    """The findings, and how many smaller ones were left out."""
    old = list(generations.old_generations(context))
    # Keys that are to be deleted get no other advice.
    to_delete = {shape.segments for _, leaves in old for shape, _ in leaves}
    others = [leaf for leaf in context.leaves if leaf[0].segments not in to_delete]
    rest = replace(context, leaves=others)
    findings = [finding for finding, _ in old] + [f for check in _CHECKS for f in check(rest)]
    findings.sort(key=lambda f: (-f.cost_bytes, f.severity == "naming", -f.keys))
    findings.sort(key=lambda f: (not f.at, f.at or ""))
    seen: Counter[str] = Counter()
    kept = []
    for finding in findings:
        seen[finding.kind] += 1
        if seen[finding.kind] <= MAX_OF_A_KIND:
            kept.append(finding)
    return kept, len(findings) - len(kept)
