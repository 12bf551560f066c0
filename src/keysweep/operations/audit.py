"""Show which keys there are, how much memory they use, and what to fix."""

import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Unpack, cast

from keysweep import units
from keysweep.analysis.commands import Commands
from keysweep.analysis.findings.context import AuditContext
from keysweep.analysis.findings.eviction import of_servers
from keysweep.analysis.findings.ranking import ranked_findings, urgency
from keysweep.analysis.growth import compared
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.measuring import Measurer, can_measure_sizes
from keysweep.analysis.memory import (
    ServerMemory,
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
from keysweep.client.probes import READING_RULES, hashes_with_field_ttls, may_read_field_ttls
from keysweep.engine.deployment import Deployment
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.keys.selection import Selection
from keysweep.keys.shapes import Shape, typed_words
from keysweep.preview import sampling
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath, Flag, Pattern
from keysweep.spec.spelling import spelt
from keysweep.storage.fingerprint import Fingerprint
from keysweep.sweep.databases import Database
from keysweep.sweep.driver import sweep
from keysweep.sweep.journal import Journal
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import RunOptions, Spec, Targets
from keysweep.sweep.verdict import StatusFields
from keysweep.text import show
from keysweep.units import first_few, utc_text

_SPANS_S = (60, 3600, 86_400, 30 * 86_400, 360 * 86_400)
_HINTS_S = 0.4
_MOST_PREFIXES = 20

SEPARATOR = Pattern(
    "separator",
    "TEXT",
    "Split keys into segments at this text, to group similar keys.",
    default=":",
)
SHOW_KEYS = Flag(
    "show_keys", help="Show the largest keys in full. By default their ids are masked."
)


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
    return cast(Audit, sweep(Spec.of(Auditing, locals())))


class Auditing(Operation):
    name = "audit"
    options = (opt.FULL, opt.SINCE, SEPARATOR, opt.SUGGEST_POLICY, SHOW_KEYS, opt.ALL_DBS)
    result_type = Audit
    examples = {
        "Audit a sample of the database, in about ten seconds at most": (
            "keysweep audit -u redis://localhost"
        ),
        "Inspect every session key in an RDB file, and also write a web page": (
            "keysweep audit 'session:*' --snapshot dump.rdb --html audit.html"
        ),
        "See what has grown since an audit that was saved with --json": (
            "keysweep audit --since last-week.json -u redis://localhost"
        ),
    }
    common = "--url --db --full --html --json"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.selection.require_filled()
        if spec[opt.SUGGEST_POLICY] and self.is_several:
            raise opt.SUGGEST_POLICY.refusal(
                f"writes the policy of one database; choose one with {opt.URL} and {opt.DB}"
            )
        self._separator, since = spec[SEPARATOR] or b":", spec[opt.SINCE]
        selected, separator = str(spec.selection), show(self._separator)
        self._saved = SavedAudit.read(since, selected, separator) if since else []
        self._earlier: SavedAudit | None = None
        self._reached: dict[str, tuple[ServerMemory, ...]] = {}  # by the target's name

    def on_connected(self, target: Deployment) -> None:
        self._reached[target.topology.access.name] = memory_on_connecting(target)

    def _nodes_of(self, name: str) -> tuple[Fingerprint, ...]:
        return fingerprints(name, map(vars, self._reached.get(name, ())))

    def databases(self, found: list[Database]) -> list[Database]:
        """With `all_dbs`, also those of the saved audit that are empty now."""
        if not self.spec[opt.ALL_DBS]:
            return found
        by_server: dict[str, dict[int, Database]] = {}
        for database in found:
            by_server.setdefault(database.access.name, {})[database.access.db] = database
        for name, by_db in by_server.items():
            first = next(iter(by_db.values()))
            for saved in () if first.problem else audits_of(self._saved, self._nodes_of(name)):
                access = first.access.in_database(saved.db)
                by_db.setdefault(saved.db, replace(first, access=access, keys=0))
        return [by_db[db] for by_db in by_server.values() for db in sorted(by_db)]

    def run(self) -> None:
        job, control, separator, spec = self.job, self.control, self._separator, self.spec
        show_keys, suggests = spec[SHOW_KEYS], spec[opt.SUGGEST_POLICY]
        nodes, is_only = self._nodes_of(self.database.access.name), not self.is_several
        self._earlier = earlier_audit(self._saved, nodes, job.target.db, is_only=is_only)
        if self._saved and not self._earlier:
            self.note(f"The audit of {opt.SINCE} did not cover {self.database}.")
        words = typed_words((glob.prefix for glob in job.selection.globs), separator)
        before = read_servers(job.target.nodes)
        has_sizes = can_measure_sizes(job)
        has_field_ttls = hashes_with_field_ttls(job.target.nodes, job.target.db) > 0
        reads_field_ttls = has_field_ttls and _may_read_field_ttls(job)
        measurer = Measurer(
            job,
            control,
            lambda: KeyStats(separator, words, None if show_keys else job.selection.ids),
            self.on_progress,
            has_sizes=has_sizes,
            reads_field_ttls=reads_field_ttls,
        )
        if not has_sizes:
            self.note("MEMORY USAGE is not available, so memory and big keys are left out.")
        measured = measurer.everything() if spec[opt.FULL] or suggests else measurer.fairly()
        stats, is_complete = measured.stats, measured.ending.is_complete
        top, is_exact = Shape.top(stats.tree), measured.is_exact and is_complete
        leaves = top.leaves()
        for shape, usage in leaves:
            if not shape.has_ids:
                usage.count_as_one()
        if other := other_separator(top, stats.examples):
            self.note(_separator_hint(separator, other))
        context = AuditContext(
            stats,
            top,
            leaves,
            memory_of_servers(job.target, before),
            Commands(job.selection, leaves, saw_all=is_exact),
            measurer.origin,
            is_everything=job.selection.is_everything,
            is_exact=is_exact,
            show_keys=show_keys,
            misses_field_ttls=has_field_ttls and not reads_field_ttls,
            other_separator=other.text if other else None,
        )
        findings, left_out = ranked_findings(context)
        if left_out:
            self.note(
                f"The report leaves out {units.keys(left_out, 'lesser finding')} of the same kinds."
            )
        if is_complete and not context.leaves:
            for hint in sampling.why_nothing(job, control, [], time.monotonic() + _HINTS_S):
                if hint not in sampling.other_databases(job):  # the report itself names them
                    self.note(hint)
        policy = suggest_policy(top, has_sizes=has_sizes) if suggests and is_complete else None
        is_one_of_all = job.target.topology.access.is_one_of_all
        self.ended(measured.ending)
        self.fields.update(
            db=job.target.db,
            selection=str(job.selection),
            taken_at=utc_text(datetime.fromtimestamp(measurer.started_at, UTC)),
            separator=show(separator),
            exact=context.is_exact,
            unjudged=unjudged_in(self.counts.skipped),
            has_sizes=has_sizes,
            keys_per_measured=round(stats.sample_weight, 2),
            servers=context.servers,
            other_databases=() if is_one_of_all else other_databases(before, job.target.db),
            tree=tree_report(context.top, show_keys=show_keys),
            timeline=tuple(
                Expiries(span_seconds=span, keys=tuple(stats.timeline.bins(span)))
                for span in _SPANS_S
            ),
            findings=tuple(findings),
            suggested_separator=show(other.text) if other else None,
            suggested_policy=policy,
        )

    def result(self, status: StatusFields) -> Result:
        report = cast(Audit, super().result(status))
        return compared(report, self._earlier) if self._earlier and report.tree else report

    def report(self, result: Result, journal: Journal) -> Result:
        report = self._with_servers(cast(Audit, result))
        if report.status == "complete":  # else the figures would seem to have fallen
            journal.for_record["by_prefix"] = _by_prefix(report.parts or [report], self._separator)
        notes = (*report.notes, *self._not_compared(report.parts))
        return replace(report, notes=notes, separator=show(self._separator))

    def _with_servers(self, audit: Audit) -> Audit:
        """One that was stopped before its scan still shows the servers that it has reached."""
        if audit.parts:
            return replace(audit, parts=tuple(map(self._with_servers, audit.parts)))
        names = [audit.target] if audit.target else self._reached  # only a part has a target by now
        servers = tuple(server for name in names for server in self._reached.get(name, ()))
        if audit.tree or audit.status != "incomplete" or not servers:
            return audit
        return replace(
            audit,
            selection=str(self.spec.selection),
            taken_at=utc_text(datetime.now(UTC)),
            servers=servers,
            tree=tree_report(Shape.top(KeyStats(b":", []).tree), show_keys=False),
            findings=tuple(sorted(of_servers(servers), key=urgency)),
        )

    def _not_compared(self, parts: Sequence[Result]) -> list[str]:
        """A note on the databases of the saved audit that an audit of several has left out."""
        names = {part.target for part in parts}
        by_name = {name: audits_of(self._saved, self._nodes_of(name)) for name in names}
        covered = {id(e) for p in parts for e in by_name[p.target] if p.db in (e.db, None)}
        missing = first_few(
            f"db {each.db} of {each.target}" if each.target else f"db {each.db}"
            for each in self._saved
            if id(each) not in covered
        )
        note = f"The audit of {opt.SINCE} also covers {missing}, which this audit does not."
        return [note] if parts and missing else []


def _by_prefix(audits: Sequence[Audit], separator: bytes) -> dict[str, Counter[str]]:
    """For metrics. A name with no separator, or that only one key has, may be an id."""
    between, rows = show(separator), defaultdict[str, Counter[str]](Counter)
    for audit in audits:
        for leaf in audit.tree.leaves() if audit.tree else ():
            text = leaf.shape.removeprefix('"')
            end = text.find(between, 1)  # Django's keys start with the separator
            row = rows[text[:end] + between if end > 0 else "other"]
            row.update(keys=leaf.keys, no_ttl_bytes=leaf.no_ttl_bytes, bytes=leaf.memory_bytes)
    other = rows.pop("other", Counter(keys=0, bytes=0, no_ttl_bytes=0))
    ranked = sorted(rows, key=lambda text: (-rows[text]["bytes"], -rows[text]["keys"]))
    kept = {text: rows.pop(text) for text in ranked[:_MOST_PREFIXES] if rows[text]["keys"] > 1}
    for row in rows.values():
        other.update(row)
    return {**kept, "other": other}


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
        f"'{show(other.text)}'. To see their shapes, add "
        f"{SEPARATOR.set_to(spelt(shlex.quote(show(other.text)), show(other.text)))}."
    )
