"""The report of an audit that was stopped after it reached a server, but before its scan."""

from dataclasses import replace
from datetime import UTC, datetime

from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.context import AuditContext
from keysweep.analysis.findings.ranking import ranked_findings
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import Audit
from keysweep.analysis.tree_report import tree_report
from keysweep.keys.selection import Selection
from keysweep.keys.shapes import Shape
from keysweep.units import utc_text

Reached = dict[str, tuple[ServerMemory, ...]]  # the nodes of each target, by its name


def with_servers(audit: Audit, reached: Reached, selection: Selection) -> Audit:
    """Each audit in it that has no report gets its servers, and the findings about them."""
    if audit.parts:
        parts = tuple(with_servers(part, reached, selection) for part in audit.parts)
        return replace(audit, parts=parts)
    names = [audit.target] if audit.target else list(reached)  # only a part has a target by now
    servers = tuple(server for name in names for server in reached.get(name, ()))
    if audit.tree or audit.status != "incomplete" or not servers:
        return audit
    stats, now = KeyStats(b":", []), datetime.now(UTC)
    context = AuditContext(
        stats,
        Shape.top(stats.tree),
        [],
        servers,
        Commands(selection),
        now.timestamp(),
        is_everything=False,  # or it would report what "the sample" has missed
        is_exact=False,
        show_keys=False,
        misses_field_ttls=False,
        other_separator=None,
    )
    return replace(
        audit,
        selection=str(selection),
        taken_at=utc_text(now),
        servers=servers,
        tree=tree_report(context.top, show_keys=False),
        findings=tuple(ranked_findings(context)[0]),
    )
