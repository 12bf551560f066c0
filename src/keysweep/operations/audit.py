"""`keysweep.audit`."""

import os
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

from keysweep.analysis.census import Census
from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.evidence import Evidence
from keysweep.analysis.findings.ranking import ranked_findings
from keysweep.analysis.growth import SavedAudit
from keysweep.analysis.measuring import SAMPLE_NAMES, Measurer
from keysweep.analysis.memory import memory_of_servers, read_counters
from keysweep.analysis.report import Audit, Expiries
from keysweep.analysis.suggestion import suggest_policy
from keysweep.analysis.tree_report import tree_report
from keysweep.client.access import AnyTarget, access_to
from keysweep.engine.events import Hooks
from keysweep.engine.opening import opened, stopped_early
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.stop import StoppedError
from keysweep.errors import RefusedError
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, as_selection, own_copy
from keysweep.keys.shapes import Shape, typed_words
from keysweep.pace.settings import Pace
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import scope_of

_SPANS_S = (60, 3600, 86_400, 30 * 86_400, 360 * 86_400)
_HINTS_S = 0.4


def audit(
    target: AnyTarget,
    selection: str | bytes | Selection = "*",
    *,
    full: bool = False,
    separator: str | bytes = ":",
    since: str | os.PathLike[str] | None = None,
    show_keys: bool = False,
    suggest_policy: bool = False,
    pace: Pace | None = None,
    hooks: Hooks | None = None,
) -> Audit:
    """What the selected keys are and cost. A sample of at most ten seconds, unless `full`.

    `suggest_policy` walks everything, as `check` will, and fills in `suggested_policy`.
    """
    selection, hooks = own_copy(as_selection(selection)), hooks or Hooks()
    separator = selection.text.encode(separator)
    selection.require_filled()
    if not separator:
        raise RefusedError("--separator is empty (an unset shell variable?); give it a value")
    access = access_to(target)
    saved = None if since is None else SavedAudit.read(since, str(selection), show(separator))
    if saved and saved.db != access.db:
        raise RefusedError(f"--since is an audit of db {saved.db}; choose that one with -n")
    scope = scope_of(selection) if selection.is_listed else Keyspace(selection, SAMPLE_NAMES)
    try:
        with (
            closing(scope),
            opened(access, scope, pace or Pace(), hooks, to_change=False) as session,
        ):
            report = _audit(
                session,
                scope,
                hooks,
                separator,
                full=full or suggest_policy,
                show_keys=show_keys,
                suggests=suggest_policy,
            )
    except StoppedError as error:
        return Audit(**vars(stopped_early(error)))
    if saved and report.tree and report.status == "complete":
        return replace(report, since=saved.taken_at, growth=saved.growth(report.tree))
    return report


def _audit(
    session: Session,
    scope: Scope,
    hooks: Hooks,
    separator: bytes,
    *,
    full: bool,
    show_keys: bool,
    suggests: bool,
) -> Audit:
    taken_at = time.time() - (time.monotonic() - session.started_at)
    words = typed_words((glob.prefix for glob in scope.selection.globs), separator)
    counters = read_counters(session)
    measurer = Measurer(session, scope, lambda: Census(separator, words), hooks.on_progress)
    if not measurer.has_sizes:
        session.note("MEMORY USAGE is not available, so memory and big keys are left out.")
    measured = measurer.everything() if full else measurer.fairly()
    census, result = measured.census, measured.result
    is_complete = result.status == "complete"
    evidence = Evidence(
        census,
        Shape.top(census.tree),
        memory_of_servers(session, counters),
        Commands(scope.selection),
        taken_at,
        is_everything=scope.selection.is_everything,
        is_exact=measured.is_exact,
        show_keys=show_keys,
    )
    findings, left_out = ranked_findings(evidence)
    if left_out:
        session.note(f"{left_out:,} lesser findings of the same kinds are left out.")
    if is_complete and not evidence.leaves:
        nothing = Sighting({}, is_whole=measured.is_exact)
        for hint in scope.why_nothing(session, nothing, time.monotonic() + _HINTS_S):
            session.note(hint)
    has_sizes = measurer.has_sizes
    policy = suggest_policy(evidence.top, has_sizes=has_sizes) if suggests and is_complete else None
    seconds = time.monotonic() - session.started_at
    return Audit(
        **vars(replace(result, notes=tuple(session.notes), seconds=seconds)),
        taken_at=f"{datetime.fromtimestamp(taken_at, UTC):%Y-%m-%dT%H:%M:%SZ}",
        db=session.topology.access.db,
        selection=str(scope.selection),
        separator=show(separator),
        exact=measured.is_exact and is_complete,
        has_sizes=has_sizes,
        keys_per_measured=round(census.usual_weight, 2),
        servers=evidence.servers,
        tree=tree_report(evidence.top, show_keys=show_keys),
        timeline=tuple(
            Expiries(span_seconds=span, keys=tuple(census.timeline.bins(span))) for span in _SPANS_S
        ),
        findings=tuple(findings),
        suggested_policy=policy,
    )
