"""The course of every command that only looks, over one database or several."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from keysweep.engine.control import StoppedError
from keysweep.engine.deployment import Deployment
from keysweep.engine.events import OnProgress, Result
from keysweep.errors import FailedError, RefusedError
from keysweep.operations.steps.combining import combined_result, run_each
from keysweep.operations.steps.invocation import Invocation
from keysweep.operations.steps.opening import Choices, Chosen, stopped_early
from keysweep.operations.steps.places import (
    Place,
    Targets,
    find_places,
    is_several,
    only_place,
    why_fell_short,
)

R = TypeVar("R", bound=Result)


def inspect_each(
    kind: type[R],
    target: Targets,
    all_dbs: bool,
    choices: Choices,
    invocation: Invocation,
    inspect: Callable[[Place, Chosen, OnProgress], R],
    on_progress: OnProgress | None = None,
    *,
    on_connected: Callable[[Deployment], None] = lambda target: None,
    also_dbs: Callable[[str], Iterable[int]] = lambda server: (),
) -> R:
    """The result has `parts` if the command covers several databases.

    `on_connected` is told of each server as its databases are listed. `also_dbs` gives, for a
    server's name, those that `all_dbs` covers even if they are empty.
    """
    control, has_parts = invocation.control, is_several(target, all_dbs)

    def inspect_one(each: tuple[Place, Chosen], on_progress: OnProgress) -> R:
        place, chosen = each
        try:
            if place.problem:
                raise FailedError(place.problem)
            if has_parts:  # a lone server gets a moment to answer, so that it can be described
                control.raise_if_stopped()
            return inspect(place, chosen, on_progress)
        except StoppedError as error:
            return kind(**vars(stopped_early(error)))
        except RefusedError as error:
            raise RefusedError(f"{place}: {error.args[0]}") if has_parts else error from None
        except FailedError as error:
            if not has_parts:
                raise
            return kind(status="failed", reason=error.args[0])

    with closing(choices):
        try:
            places = (
                find_places(target, control, all_dbs=all_dbs, on_connected=on_connected)
                if has_parts
                else [only_place(target)]
            )
        except StoppedError as error:
            return kind(**vars(stopped_early(error)))
        if all_dbs:
            places = _with_empty_databases(places, also_dbs)
        invocation.covers(places)
        work = [(place, choices.of(place)) for place in places]
        on_progress = on_progress or invocation.on_progress
        parts = run_each(work, lambda each: each[0], inspect_one, control, on_progress)
    if not has_parts:
        return parts[0]
    whole = combined_result(kind, places, parts)
    whole = replace(whole, seconds=control.elapsed_s, notes=_located_notes(places, parts))
    if whole.status == "complete":
        why = why_fell_short(places, control, all_dbs=all_dbs, has_tested_each=False)
        return replace(whole, status="incomplete", reason=why) if why else whole
    return whole


def _with_empty_databases(
    places: list[Place], also_dbs: Callable[[str], Iterable[int]]
) -> list[Place]:
    by_server: dict[str, dict[int, Place]] = {}
    for place in places:
        by_server.setdefault(place.access.name, {})[place.access.db] = place
    for name, by_db in by_server.items():
        first = next(iter(by_db.values()))
        for db in () if first.problem else also_dbs(name):
            by_db.setdefault(db, replace(first, access=first.access.in_database(db), keys=0))
    return [by_db[db] for by_db in by_server.values() for db in sorted(by_db)]


def _located_notes(places: list[Place], parts: Sequence[Result]) -> tuple[str, ...]:
    """A note names its database, unless it holds for all of them."""
    common = set(parts[0].notes).intersection(*(part.notes for part in parts))
    notes = (
        note if note in common or str(place) in note else f"{place}: {note}"
        for place, part in zip(places, parts, strict=True)
        for note in part.notes
    )
    return tuple(dict.fromkeys(notes))
