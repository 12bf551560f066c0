"""`keysweep.audit`."""

import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Unpack

from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.context import AuditContext
from keysweep.analysis.findings.ranking import ranked_findings
from keysweep.analysis.growth import compared
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.measuring import Measurer, can_measure_sizes
from keysweep.analysis.memory import (
    memory_of_servers,
    memory_on_connecting,
    other_databases,
    read_servers,
)
from keysweep.analysis.report import Audit, Expiries, unjudged_in
from keysweep.analysis.saved import SavedAudit, audits_of, earlier_audit, fingerprints
from keysweep.analysis.separators import OtherSeparator, other_separator
from keysweep.analysis.suggestion import suggest_policy
from keysweep.analysis.tree_report import tree_report
from keysweep.analysis.unscanned import Reached, with_servers
from keysweep.client.field_ttls import READING_RULES, hashes_with_field_ttls, may_read_field_ttls
from keysweep.engine.control import Control
from keysweep.engine.deployment import Deployment
from keysweep.engine.events import OnProgress, utc_text
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys import units
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, as_selection, own_copy
from keysweep.keys.shapes import Shape, typed_words
from keysweep.operations.hooks import require_flags
from keysweep.operations.steps.inspection import inspect_each
from keysweep.operations.steps.invocation import invoked
from keysweep.operations.steps.opening import Choices, Chosen, open_job
from keysweep.operations.steps.options import Mode, RunOptions
from keysweep.operations.steps.places import Place, Targets, given_targets, is_several
from keysweep.preview import sources
from keysweep.storage.files import FilePath
from keysweep.storage.fingerprint import Fingerprint

_SPANS_S = (60, 3600, 86_400, 30 * 86_400, 360 * 86_400)
_HINTS_S = 0.4
_MAX_NAMED = 5


def audit(
    target: Targets,
    selection: str | bytes | Selection = "*",
    *,
    full: bool = False,
    separator: str | bytes = ":",
    since: FilePath | None = None,
    show_keys: bool = False,
    suggest_policy: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[RunOptions],
) -> Audit:
    """What the selected keys are and cost. A sample of at most ten seconds, unless `full`.

    `suggest_policy` scans everything, as `check` will, and fills in `suggested_policy`. With
    several databases, each has its own audit in `parts`.
    """
    target, selection = given_targets(target, targets), own_copy(as_selection(selection))
    split_at, has_parts = selection.text.encode(separator), is_several(target, all_dbs)
    saved: list[SavedAudit] = []
    reached: Reached = {}

    def on_connected(server: Deployment) -> None:
        reached[server.topology.access.name] = memory_on_connecting(server)

    def nodes_of(name: str) -> tuple[Fingerprint, ...]:
        return fingerprints(name, map(vars, reached.get(name, ())))

    def audit_one(place: Place, chosen: Chosen, on_progress: OnProgress) -> Audit:
        access, control = place.access, invocation.control
        with open_job(
            access,
            chosen,
            invocation.pace,
            control,
            quota=invocation.quota,
            on_connected=on_connected,
        ) as job:
            earlier = earlier_audit(saved, nodes_of(access.name), access.db, is_only=not has_parts)
            if saved and not earlier:
                job.target.note(f"The audit of --since did not cover {place}.")
            report = _audit(
                job,
                control,
                on_progress,
                split_at,
                full=full or suggest_policy,
                show_keys=show_keys,
                suggests=suggest_policy,
            )
        return compared(report, earlier) if earlier else report

    with invoked("audit", selection, Mode.for_looking(options)) as invocation:
        require_flags(full=full, show_keys=show_keys, suggest_policy=suggest_policy)
        selection.require_filled()
        if not split_at:
            raise RefusedError("--separator is empty (an unset shell variable?); give it a value")
        if suggest_policy and has_parts:
            raise RefusedError(
                "--suggest-policy writes the policy of one database; choose one with -u and -n"
            )
        if since is not None:
            saved += SavedAudit.read(since, str(selection), show(split_at))
        report = inspect_each(
            Audit,
            target,
            all_dbs,
            Choices(selection),
            invocation,
            audit_one,
            on_connected=on_connected,
            also_dbs=lambda name: [each.db for each in audits_of(saved, nodes_of(name))],
        )
        report = with_servers(report, reached, selection)
        report = replace(report, notes=(*report.notes, *_not_compared(saved, report, nodes_of)))
        return invocation.finish(replace(report, separator=show(split_at)))


def _not_compared(
    saved: list[SavedAudit], report: Audit, nodes_of: Callable[[str], tuple[Fingerprint, ...]]
) -> list[str]:
    """A note on the databases of the saved audit that an audit of several has left out."""
    by_name = {name: audits_of(saved, nodes_of(name)) for name in {p.target for p in report.parts}}
    covered = {id(e) for p in report.parts for e in by_name[p.target] if p.db in (e.db, None)}
    missing = [
        f"db {each.db} of {each.target}" if each.target else f"db {each.db}"
        for each in saved
        if id(each) not in covered
    ]
    if not (report.parts and missing):
        return []
    more = f" and {len(missing) - _MAX_NAMED:,} more" if missing[_MAX_NAMED:] else ""
    named = ", ".join(missing[:_MAX_NAMED]) + more
    return [f"The audit of --since also covers {named}, which this audit does not."]


def _audit(
    job: Job,
    control: Control,
    on_progress: OnProgress,
    separator: bytes,
    *,
    full: bool,
    show_keys: bool,
    suggests: bool,
) -> Audit:
    words = typed_words((glob.prefix for glob in job.selection.globs), separator)
    before = read_servers(job.target.nodes)
    has_sizes = can_measure_sizes(job)
    has_field_ttls = hashes_with_field_ttls(job.target.nodes, job.target.db) > 0
    reads_field_ttls = has_field_ttls and _may_read_field_ttls(job)
    measurer = Measurer(
        job,
        control,
        lambda: KeyStats(separator, words),
        on_progress,
        has_sizes=has_sizes,
        reads_field_ttls=reads_field_ttls,
    )
    if not has_sizes:
        job.target.note("MEMORY USAGE is not available, so memory and big keys are left out.")
    measured = measurer.everything() if full else measurer.fairly()
    stats, result = measured.stats, measured.result
    is_complete = result.status == "complete"
    top = Shape.top(stats.tree)
    if other := other_separator(top, stats.examples):
        job.target.note(_separator_hint(separator, other))
    context = AuditContext(
        stats,
        top,
        memory_of_servers(job.target, before),
        Commands(job.selection),
        measurer.origin,
        is_everything=job.selection.is_everything,
        is_exact=measured.is_exact and is_complete,
        show_keys=show_keys,
        misses_field_ttls=has_field_ttls and not reads_field_ttls,
        other_separator=other.text if other else None,
    )
    findings, left_out = ranked_findings(context)
    if left_out:
        job.target.note(
            f"The report leaves out {units.keys(left_out, 'lesser finding')} of the same kinds."
        )
    if is_complete and not context.leaves:
        for hint in sources.why_nothing(job, control, [], time.monotonic() + _HINTS_S):
            if hint not in sources.other_databases(job):  # the report itself names them
                job.target.note(hint)
    policy = suggest_policy(context.top, has_sizes=has_sizes) if suggests and is_complete else None
    result = replace(result, notes=job.target.notes, seconds=control.elapsed_s)
    is_one_of_all = job.target.topology.access.is_one_of_all
    return Audit(
        **vars(replace(result, db=job.target.db, selection=str(job.selection))),
        taken_at=utc_text(datetime.fromtimestamp(measurer.started_at, UTC)),
        separator=show(separator),
        exact=context.is_exact,
        unjudged=unjudged_in(result.skipped),
        has_sizes=has_sizes,
        keys_per_measured=round(stats.sample_weight, 2),
        servers=context.servers,
        other_databases=() if is_one_of_all else other_databases(before, job.target.db),
        tree=tree_report(context.top, show_keys=show_keys),
        timeline=tuple(
            Expiries(span_seconds=span, keys=tuple(stats.timeline.bins(span))) for span in _SPANS_S
        ),
        findings=tuple(findings),
        suggested_separator=show(other.text) if other else None,
        suggested_policy=policy,
    )


def _may_read_field_ttls(job: Job) -> bool:
    if all(may_read_field_ttls(node.link) for node in job.target.nodes):
        return True
    job.target.note(
        "Some hashes here have TTLs on their fields, which this user may not read, so they are "
        f"counted as never expiring. To count them properly, allow {READING_RULES}."
    )
    return False


def _separator_hint(separator: bytes, other: OtherSeparator) -> str:
    return (
        f"About {other.share:.0%} of the keys have no '{show(separator)}', and seem to be split at "
        f"'{show(other.text)}'. To see their shapes, add --separator "
        f"{shlex.quote(show(other.text))}."
    )
