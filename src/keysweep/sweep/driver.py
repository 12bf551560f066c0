"""The steps of every call, in their order. Each is taken in all databases before the next."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypeVar

from keysweep.engine.control import StoppedError
from keysweep.engine.events import DRY_RUN, Counts, Result, matches_in
from keysweep.engine.reporting import Ending
from keysweep.errors import FailedError, RefusedError
from keysweep.pace.settings import Quota
from keysweep.preview.estimate import Preview
from keysweep.spec import options as opt
from keysweep.storage.checkpoint import Checkpoint, id_of, remove_superseded
from keysweep.sweep import ids, planning
from keysweep.sweep.change import Change
from keysweep.sweep.databases import Database, find_databases, only_database, why_keys_moved
from keysweep.sweep.journal import Journal
from keysweep.sweep.missing_keys import refuse_ids_with_no_key, require_named_keys
from keysweep.sweep.operation import Operation, stopped_early
from keysweep.sweep.several import each, missing, test_again, usable, whole_preview, whole_result
from keysweep.sweep.snapshots import loaded
from keysweep.sweep.spec import Spec, require_consent

Part = TypeVar("Part", bound=Operation)


def sweep(spec: Spec) -> Result:
    with Journal(spec) as journal:
        return journal.finish(drive(spec.operation(spec), journal))


def drive(operation: Operation, journal: Journal) -> Result:
    ids.check_counts(operation.spec)
    try:
        with ExitStack() as stack:
            if operation.spec[opt.SNAPSHOT]:
                operation.spec = stack.enter_context(loaded(operation.spec, journal))
            if isinstance(operation, Change):
                result = _change(operation, journal, stack)
            else:
                parts = _resolve(operation, journal, stack)
                each(parts, _look)
                if result := _verified(parts):
                    ids.write_counts(parts)
    except StoppedError as error:
        fields = journal.judge(stopped_early(error))
        result = operation.result_type(**fields, dry_run=operation.spec.changes_nothing)
    return operation.report(result, journal)


def _change(change: Change, journal: Journal, stack: ExitStack) -> Result:
    """Whatever can refuse the change comes before its first key."""
    spec = change.spec
    change.read_policy()
    planning.require_plannable(spec)
    parts = _resolve(change, journal, stack)
    _lock(usable(parts), stack)
    previews = _open(parts)
    require_named_keys(usable(parts))
    if previews:
        journal.ask(spec.hooks.on_preview, whole_preview(parts, previews))
    _count_ids(parts)
    if spec[opt.DRY_RUN]:
        _dry_run(parts)
        return _verified(parts)
    previews = _count(parts, previews)
    if spec[opt.PLAN]:
        return whole_result(parts)
    if _consent(change, parts, previews):
        journal.begin_changing()
        each(sorted(parts, key=_last_run_at) if spec[opt.RESUME] else parts, _run)
    else:
        each(parts, Change.dry_run)
    test_again(usable(parts))
    _settle_checkpoints(parts)
    return _verified(parts)


def _look(part: Operation) -> None:
    part.open()
    part.run()


def _resolve(operation: Part, journal: Journal, stack: ExitStack) -> list[Part]:
    """A copy of the operation for each database."""
    parts: list[Part] = []
    earlier = None
    for database in _databases(operation, journal):
        part = stack.enter_context(closing(operation.in_database(database, journal, earlier)))
        parts.append(part)
        earlier = part if part.is_usable else earlier
    return parts


def _databases(operation: Operation, journal: Journal) -> list[Database]:
    """A lone server is not asked who it is, unless a plan needs to know."""
    spec = operation.spec
    if not operation.is_several:
        journal.covers(databases := [only_database(spec.target, spec.pace, journal.control)])
    if operation.is_several or spec.applied or spec[opt.PLAN]:
        found = find_databases(spec, journal.control, operation.on_connected)
        journal.covers(databases := operation.databases(found))
    if spec.applied:
        planning.require_same_databases(spec.applied, databases)
    if (problem := databases[0].problem) and all(database.problem for database in databases):
        raise problem
    return databases


def _lock(parts: list[Change], stack: ExitStack) -> None:
    """Several share one lock, and each has its own only during its turn: a lock is a file."""
    first, spec, journal = parts[0], parts[0].spec, parts[0].journal
    if first.folder and not spec.changes_nothing:
        first.folder.check(resume=spec[opt.RESUME])
        if spec[opt.RESUME]:
            first.folder.require_same_sources(part.database.fingerprint for part in parts)
    if first.is_several and journal.keeps_files:
        whole = Checkpoint(id_of("several", *sorted(_work_of(parts))))
        stack.callback(whole.unlock)
        whole.lock(resume=False)
    for part in parts:
        part.lock()
        if part.is_several:
            part.checkpoint.unlock()
    if spec.applied:
        planning.require_same_files(spec.applied, parts)
    journal.begin(is_resumed=any(part.checkpoint.scans for part in parts))


def _work_of(parts: list[Change]) -> set[str]:
    """With `all_dbs`, that includes the databases that happen to be empty."""
    all_dbs = parts[0].spec[opt.ALL_DBS]
    return {part.checkpoint.job_id if all_dbs else part.checkpoint.work_id for part in parts}


def _open(parts: list[Change]) -> dict[Change, Preview]:
    """A preview is made only if something will read it."""
    spec, hooks = parts[0].spec, parts[0].spec.hooks
    is_asked = hooks.confirm is not None and not spec.changes_nothing
    needs_preview = hooks.on_preview or is_asked or spec[opt.PLAN] or parts[0].needs_preview
    previews: dict[Change, Preview] = {}

    def open_one(part: Change) -> None:
        part.open()
        planning.note_other_process(part)
        if needs_preview:
            previews[part] = part.preview()

    each(parts, open_one, is_opening=True)
    parts[0].control.raise_if_stopped()
    if not usable(parts):
        raise FailedError("; ".join(missing(parts)))
    return {part: previews[part] for part in parts if part in previews}


def _dry_run(parts: list[Change]) -> None:
    spec = parts[0].spec
    strays = planning.watch_shapes(usable(parts), {}) if spec.applied else {}
    each(parts, Change.dry_run)
    unselected = sum(sum(part.source.unselected.values()) for part in usable(parts))
    require_few(sum(matches_in(part.counts) for part in parts) - unselected, spec)
    planning.require_same_shapes(spec.applied, strays)
    for part in parts:
        if part.is_done:
            part.conclude()


def _count_ids(parts: list[Change]) -> None:
    """A resumed run keeps the counts from before the first key went."""
    path, spec = parts[0].spec[opt.COUNTS], parts[0].spec
    if not path or spec[opt.PLAN] or (path.exists() and any(p.is_resumed for p in usable(parts))):
        return
    with parts[0].journal.counting():
        each(parts, Change.count_ids)
    parts[0].control.raise_if_stopped()
    if missing(parts):
        raise FailedError(
            f"no counts were written, and nothing changed: {'; '.join(missing(parts))}"
        )
    _require_a_match(
        parts, sum(len(part.selection.ids.found) for part in parts if part.selection.ids)
    )
    ids.write_counts(parts)


def _require_a_match(parts: list[Change], matches: int) -> None:
    if not matches and not parts[0].selection.conditions.has_filters:
        refuse_ids_with_no_key(parts)


class _CountingQuota(Quota):
    def set_limits(self, rate: float | None, max_keys: int | None) -> None:
        """Steering passes these on, but they are the run's. A count that they cut short fails."""
        super().set_limits(None, None)


def _count(parts: list[Change], previews: dict[Change, Preview]) -> dict[Change, Preview]:
    """Exact counts, where --max-matches or a plan needs them. A plan is written here."""
    spec = parts[0].spec
    if spec[opt.PLAN] and missing(parts):
        raise FailedError(f"no plan was written: {'; '.join(missing(parts))}")
    if is_exact := bool(previews) and all(found.exact for found in previews.values()):
        require_few(sum(found.matches for found in previews.values()), spec)
    # A large sample is enough for a plan. An exact preview shows that a count is cheap.
    is_for_plan = spec[opt.PLAN] and (is_exact or not planning.is_sure(previews.values()))
    strays = {}
    if is_for_plan or spec[opt.MAX_MATCHES] is not None:
        strays = planning.watch_shapes(usable(parts), previews)
        counts = _count_each(usable(parts)) if strays or not is_exact else {}
        planning.require_same_shapes(spec.applied, strays)
        for part in () if is_exact else previews:
            matches, changes = matches_in(counts[part]), counts[part].skipped.get(DRY_RUN, 0)
            previews[part] = replace(previews[part], matches=matches, changes=changes, exact=True)
    if spec[opt.PLAN]:
        _require_a_match(parts, sum(found.matches for found in previews.values()))
        planning.write(previews, strays)
    return previews


def _count_each(parts: list[Change]) -> dict[Change, Counts]:
    spec, journal, cap = parts[0].spec, parts[0].journal, parts[0].spec[opt.MAX_MATCHES]
    quota = _CountingQuota(None, None, time.monotonic(), None if cap is None else cap + 1)
    endings: dict[Change, Ending] = {}
    with journal.counting():
        each(parts, lambda part: endings.update({part: part.count(quota)}))
    require_few(sum(matches_in(ending.counts) for ending in endings.values()), spec)
    journal.control.raise_if_stopped()
    for part in parts:
        if part not in endings or not endings[part].is_covered:
            why = endings[part].problem if part in endings else part.evidence.error
            raise FailedError(
                f"cannot count the matches in {part.database}, so nothing was changed: {why}"
            )
    return {part: ending.counts for part, ending in endings.items()}


def require_few(matches: int, spec: Spec) -> None:
    if (cap := spec[opt.MAX_MATCHES]) is None or matches <= cap:
        return
    limit, advice = str(opt.MAX_MATCHES), "Check the selection, and raise the limit if it is right"
    if plan := spec.applied:
        planned = sum(target.matches for target in plan.targets)
        limit, advice = "the plan's max_matches", f"It had counted {planned:,}; make a new plan"
    raise RefusedError(
        f"more than {cap:,} keys match, which is {limit}, so nothing was changed. {advice}"
    )


def _consent(change: Change, parts: list[Change], previews: dict[Change, Preview]) -> bool:
    """False if the preview has counted nothing to ask about. A no raises RefusedError."""
    journal = parts[0].journal
    if (confirm := change.spec.hooks.confirm) is not None:
        found = whole_preview(parts, previews)
        if found.exact and not (found.changes or any(part.changes_index for part in parts)):
            return False
        require_consent(journal.ask(confirm, found))
        each(parts, Change.require_previewed_server, is_opening=True)
        if not usable(parts):
            raise FailedError("; ".join(missing(parts)))
    journal.control.raise_if_stopped()
    return True


def _last_run_at(part: Change) -> float:
    """So that resumed runs with a limit reach every database in turn."""
    return part.checkpoint.saved_at if part.is_usable else 0.0


def _run(part: Change) -> None:
    part.run()
    if part.is_several:  # also if it is done: --resume must not extend its TTLs again
        part.save_checkpoint()


def _settle_checkpoints(parts: list[Change]) -> None:
    is_done = all(part.is_done for part in parts)
    for part in parts:
        if not part.database.problem:
            if part.is_done:
                part.conclude()
            if is_done:
                part.checkpoint.remove()
            elif not part.journal.leaves_files:
                if part.checkpoint.is_new:
                    part.checkpoint.remove()
            elif part.journal.is_changing and not part.is_several:
                part.save_checkpoint()
            part.fields["resumable"] = part.checkpoint.is_kept
            if part.checkpoint.trouble and part.is_usable:
                part.note(part.checkpoint.trouble)
    if is_done:
        remove_superseded({part.checkpoint.work_id for part in parts} | _work_of(parts))


def _verified(parts: list[Part]) -> Result:
    """Last of all, ask whether keys have moved between the databases."""
    first, result = parts[0], whole_result(parts)
    if result.status != "complete" or not first.source.is_on_server:
        return result
    has_tested_each = first.writes and not first.spec[opt.DRY_RUN]
    databases = [part.database for part in parts]
    moved = why_keys_moved(databases, first.spec, first.control, has_tested_each=has_tested_each)
    if moved:
        return whole_result(parts, moved)
    unselected = sum(sum(part.source.unselected.values()) for part in parts)
    changes: list[Change] = [part for part in parts if isinstance(part, Change)]
    if changes and result.matched == result.gone + unselected and not first.spec[opt.UNTIL_MEMORY]:
        refuse_ids_with_no_key(changes)
    return ids.with_ids(result, parts)
