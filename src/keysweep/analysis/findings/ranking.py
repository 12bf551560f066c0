"""Runs every check, and sorts the findings by urgency and cost."""

from collections import Counter
from dataclasses import replace

from keysweep.analysis.findings import eviction, generations, key_names, sizes, storms, ttls
from keysweep.analysis.findings.context import AuditContext
from keysweep.analysis.report import Finding

MAX_OF_A_KIND = 20
_CHECKS = (
    ttls.lost_ttls,
    ttls.missing_ttls,
    ttls.indexes,
    storms.storms,
    sizes.big_keys,
    sizes.lazy_freeing_off,
    eviction.evictable,
    key_names.flawed_names,
)


def urgency(finding: Finding) -> tuple[bool, str, int, bool, int]:
    """A sort key: storms by their time, then the highest cost first."""
    is_naming = finding.severity == "naming"
    return not finding.at, finding.at or "", -finding.cost_bytes, is_naming, -finding.keys


def ranked_findings(context: AuditContext) -> tuple[list[Finding], int]:
    """The findings, and how many smaller ones were left out."""
    old = list(generations.old_generations(context))
    # Keys that are to be deleted get no other advice.
    to_delete = {shape.segments for _, leaves in old for shape, _ in leaves}
    others = [leaf for leaf in context.leaves if leaf[0].segments not in to_delete]
    rest = replace(context, leaves=others)
    findings = [finding for finding, _ in old] + [f for check in _CHECKS for f in check(rest)]
    findings += eviction.of_servers(context.servers)
    seen: Counter[str] = Counter()
    kept = []
    for finding in sorted(findings, key=urgency):
        seen[finding.kind] += 1
        if seen[finding.kind] <= MAX_OF_A_KIND:
            kept.append(finding)
    return kept, len(findings) - len(kept)
