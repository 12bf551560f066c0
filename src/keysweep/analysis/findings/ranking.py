"""All findings, the dearest first."""

from collections import Counter

from keysweep.analysis.findings import eviction, generations, lifetimes, names, sizes
from keysweep.analysis.findings.evidence import Evidence
from keysweep.analysis.report import Finding

MAX_OF_A_KIND = 20
_JUDGES = (
    lifetimes.lost_ttls,
    lifetimes.missing_ttls,
    generations.old_generations,
    lifetimes.storms,
    sizes.big_keys,
    sizes.eager_freeing,
    eviction.eviction,
    names.flawed_names,
)


def ranked_findings(evidence: Evidence) -> tuple[list[Finding], int]:
    """With the number of lesser ones that are left out."""
    findings = [finding for judge in _JUDGES for finding in judge(evidence)]
    findings.sort(key=lambda f: (-f.cost_bytes, f.severity == "naming", -f.keys))
    seen: Counter[str] = Counter()
    kept = []
    for finding in findings:
        seen[finding.kind] += 1
        if seen[finding.kind] <= MAX_OF_A_KIND:
            kept.append(finding)
    return kept, len(findings) - len(kept)
