"""The course of every command that changes keys: lock, connect, preview, count, consent, run."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from keysweep.client.access import Access
from keysweep.engine.control import Control, StoppedError
from keysweep.engine.events import Result
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.selection import Selection
from keysweep.operations.hooks import require_consent
from keysweep.operations.steps import planning
from keysweep.operations.steps.combining import (
    matches_in,
)
from keysweep.operations.steps.database_change import DRY_RUN, DatabaseChange
from keysweep.operations.steps.databases import Databases
from keysweep.operations.steps.existence import require_named_keys
from keysweep.operations.steps.idle_time import require_undo_or_trust
from keysweep.operations.steps.invocation import Invocation, invoked
from keysweep.operations.steps.opening import Choices, Chosen, stopped_early
from keysweep.operations.steps.operation import Operation
from keysweep.operations.steps.options import Mode
from keysweep.operations.steps.places import (
    Place,
    Targets,
    find_places,
    is_several,
    only_place,
)
from keysweep.operations.steps.planned_shapes import Strays
from keysweep.pace.quota import Quota
from keysweep.preview.report import Preview
from keysweep.storage.backup_folder import BackupFolder
from keysweep.storage.files import FilePath
from keysweep.storage.policy_file import protection_in_force


@dataclass(frozen=True, kw_only=True)
class Request:
    """A call that changes keys. Its name and arguments go into plans and records."""

    name: str
    selection: Selection
    # For each database, given what is chosen there and the file that its backup goes into.
    operation: Callable[[Chosen, Path | None], Operation]
    choose: Callable[[Place], Chosen] | None = None  # unless the selection names the source
    needs_all_flag: bool = True  # a selection of everything must say `all`
    arguments: Mapping[str, Any] = field(default_factory=dict)
    backup: FilePath | None = None  # a folder, if there are several databases
    all_dbs: bool = False
    # Chooses the databases, given those of the targets.
    narrow: Callable[[list[Place]], list[Place]] | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The arguments that are set."""
        every = {"backup": self.backup, **self.arguments, "all_dbs": self.all_dbs}
        return {n: value for n, value in every.items() if value is not None and value is not False}


def change(request: Request, target: Targets | Access, mode: Mode) -> Result:
    require_undo_or_trust(request.selection.conditions, mode, has_backup=request.backup is not None)
    request = replace(request, arguments={**request.arguments, **mode.waivers})
    with invoked(request.name, request.selection, mode, request.given) as invocation:
        try:
            with ExitStack() as stack:
                databases = _lock(request, target, invocation, stack)
                result = _take_steps(request, target, databases, invocation)
        except StoppedError as error:
            result = replace(stopped_early(error), dry_run=mode.changes_nothing)
        return invocation.finish(result)


def _take_steps(
    request: Request, target: Targets | Access, databases: Databases, invocation: Invocation
) -> Result:
    mode, hooks, control = invocation.mode, invocation.hooks, invocation.control
    confirm = None if mode.changes_nothing else hooks.confirm
    invocation.for_record["first_pace"] = vars(control.steered(invocation.pace))
    invocation.for_record["plan_sha256"] = mode.applied and mode.applied.sha256
    if mode.resume:  # the result says so too, but a run that is killed has none
        invocation.for_record["resumed"] = any(part.checkpoints.scans for part in databases.parts)
    if invocation.keeps_files:
        invocation.watcher.begin_record(is_required=bool(mode.note or mode.applied))
    is_shown = bool(hooks.on_preview) or confirm is not None or mode.plan is not None
    previews = databases.open(previews=is_shown or databases.parts[0].operation.needs_preview)
    require_named_keys(databases.parts, invocation)
    if previews:
        _ask(hooks.on_preview, databases.whole_preview(previews), control)
    strays = _watch_shapes(databases, previews, mode)
    if mode.dry_run:
        results = databases.each(DatabaseChange.dry_run)
        unselected = sum(sum(part.job.source.unselected.values()) for part in databases.parts)
        _require_few(sum(map(matches_in, results)) - unselected, mode)
        _require_same_shapes(strays, mode)
        return databases.ended(results)
    previews = _counted(databases, previews, invocation, needs_keys=bool(strays))
    _require_same_shapes(strays, mode)
    if mode.plan is not None:
        return _plan(request, databases, previews, strays, mode)
    if confirm is not None:
        found = databases.whole_preview(previews)
        has_index = any(part.operation.changes_index for part in databases.parts)
        if found.exact and not (found.changes or has_index):
            return databases.ended(databases.each(DatabaseChange.dry_run))
        require_consent(_ask(confirm, found, control))
        if mode.applied:  # a port forward may have been moved while the question was open
            _places(request, target, invocation, several=True)
    control.raise_if_stopped()
    invocation.is_changing = True
    return databases.run()


def _ask(hook: Callable[[Preview], object] | None, found: Preview, control: Control) -> object:
    asked_at = time.monotonic()
    answer = None if hook is None else hook(found)
    control.leave_out(time.monotonic() - asked_at)
    return answer


def _lock(
    request: Request, target: Targets | Access, invocation: Invocation, stack: ExitStack
) -> Databases:
    """All that can refuse the run before its keys are looked at."""
    mode, several = invocation.mode, is_several(target, request.all_dbs) or bool(request.narrow)
    if request.needs_all_flag:
        request.selection.require_narrow()
    protection = protection_in_force(mode.policy)
    if mode.plan is not None:
        planning.require_plannable(request.selection, Path(mode.plan))
    backup = None if request.backup is None else Path(request.backup)
    folder = BackupFolder(backup) if backup and several else None
    if folder and not mode.changes_nothing:
        folder.check(resume=mode.resume)
    choices = stack.enter_context(closing(Choices(request.selection, request.choose)))
    places, parts = _places(request, target, invocation, several=several), []
    if folder and mode.resume:
        folder.require_same_sources(place.fingerprint for place in places)
    for place in (place for place in places if not place.problem):
        file = folder.file_for(place.access.name, place.access.db) if folder else backup
        operation = request.operation(chosen := choices.of(place), file)
        if chosen.selection.conditions.needs and not operation.applies_filters:
            raise RefusedError(
                "this operation selects by name only: patterns, --prefix, --exclude, --regex"
            )
        operation.respect(protection)
        part = DatabaseChange(place, operation, chosen, protection, invocation, folder)
        parts.append(stack.enter_context(closing(part)))
    databases = Databases(places, parts, invocation, is_several=several, all_dbs=request.all_dbs)
    stack.enter_context(databases.locked())
    if mode.applied:
        planning.require_same_files(mode.applied, _digests(mode, parts))
    return databases


def _places(
    request: Request, target: Targets | Access, invocation: Invocation, *, several: bool
) -> list[Place]:
    mode = invocation.mode
    if not several:
        invocation.covers(places := [only_place(target)])
    if several or mode.applied or mode.plan is not None:
        places = find_places(target, invocation.control, all_dbs=request.all_dbs)
        invocation.covers(places := request.narrow(places) if request.narrow else places)
    if mode.applied:
        planning.require_same_places(mode.applied, places)
    if all(place.problem for place in places):
        raise FailedError(places[0].problem)
    return places


def _watch_shapes(
    databases: Databases, previews: list[Preview], mode: Mode
) -> dict[DatabaseChange, Strays]:
    """Wherever a plan's keys are counted, each is looked at. A preview keeps only some."""
    is_counted = mode.applied or (mode.plan is not None and _needs_count(previews, mode))
    strays = {}
    for part, found in zip_longest(databases.parts, previews) if is_counted else ():
        if planning.has_open_shapes(part.chosen.source):
            strays[part] = planning.watch_shapes(mode.applied, part.place, found, part.chosen)
            part.on_counted = strays[part].add
    return strays


def _require_same_shapes(strays: dict[DatabaseChange, Strays], mode: Mode) -> None:
    for part, found in strays.items():
        if mode.applied:
            planning.require_same_shapes(mode.applied, part.place, found)


def _needs_count(previews: list[Preview], mode: Mode) -> bool:
    """A large sample is enough for a plan. An exact preview shows that a count is cheap."""
    if mode.max_matches is not None or mode.plan is None:
        return mode.max_matches is not None
    return all(found.exact for found in previews) or not planning.is_sure(previews)


class _CountingQuota(Quota):
    def set_limits(self, rate: float | None, max_keys: int | None) -> None:
        """Steering passes these on, but they are the run's. A count that they cut short fails."""
        super().set_limits(None, None)


def _counted(
    databases: Databases, previews: list[Preview], invocation: Invocation, *, needs_keys: bool
) -> list[Preview]:
    """With exact counts, where --max-matches or a plan needs them."""
    mode, cap = invocation.mode, invocation.mode.max_matches
    if mode.plan is not None and databases.missing:
        raise FailedError(f"no plan was written: {'; '.join(databases.missing)}")
    if is_exact := bool(previews) and all(found.exact for found in previews):
        _require_few(sum(found.matches for found in previews), mode)
    if (is_exact and not needs_keys) or not _needs_count(previews, mode):
        return previews
    quota = _CountingQuota(None, None, time.monotonic(), None if cap is None else cap + 1)
    with invocation.counting():
        counts = databases.each(lambda part, on_progress: part.count(quota, on_progress))
    _require_few(sum(map(matches_in, counts)), mode)
    invocation.control.raise_if_stopped()
    for part, count in zip(databases.parts, counts, strict=True):
        if not part.is_counted:
            raise FailedError(
                f"cannot count the matches in {part.place}, so nothing was changed: {count.reason}"
            )
    if is_exact:
        return previews
    return [
        replace(found, matches=matches_in(count), changes=count.skipped.get(DRY_RUN, 0), exact=True)
        for found, count in zip(previews, counts, strict=False)
    ]


def _require_few(matches: int, mode: Mode) -> None:
    if (cap := mode.max_matches) is None or matches <= cap:
        return
    limit, advice = "--max-matches", "Check the selection, and raise the limit if it is right"
    if plan := mode.applied:
        planned = sum(target.matches for target in plan.targets)
        limit, advice = "the plan's max_matches", f"It had counted {planned:,}; make a new plan"
    raise RefusedError(
        f"more than {cap:,} keys match, which is {limit}, so nothing was changed. {advice}"
    )


def _plan(
    request: Request,
    databases: Databases,
    previews: list[Preview],
    strays: dict[DatabaseChange, Strays],
    mode: Mode,
) -> Result:
    parts = databases.parts
    targets = [
        planning.planned_target(part.place, found, part.chosen.source, strays.get(part), len(parts))
        for part, found in zip(parts, previews, strict=True)
    ]
    digests = _digests(mode, parts)
    planning.write(request.name, request.selection, request.given, mode, targets, digests)
    results = [
        Result(
            status="complete",
            matched=found.changes,
            skipped={DRY_RUN: found.changes} if found.changes else {},
            dry_run=True,
            would_change=found.changes,
            seconds=part.control.elapsed_s,
            notes=part.job.target.notes,
        )
        for part, found in zip(databases.parts, previews, strict=True)
    ]
    return databases.whole_result(results)


def _digests(mode: Mode, parts: list[DatabaseChange]) -> dict[str, str]:
    return planning.digests(mode.policy, [part.chosen for part in parts])
