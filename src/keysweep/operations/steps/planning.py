"""Writing a plan from a preview, and holding a run to its plan."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection
from keysweep.operations.steps import planned_shapes
from keysweep.operations.steps.opening import Chosen
from keysweep.operations.steps.options import Mode
from keysweep.operations.steps.places import Place
from keysweep.operations.steps.planned_shapes import Strays
from keysweep.pace.settings import Pace
from keysweep.preview.report import Preview
from keysweep.sources import Source
from keysweep.sources.backup import Backup
from keysweep.sources.keyspace import WholeDatabase
from keysweep.sources.lists import UserList
from keysweep.storage.checkpoint import id_of
from keysweep.storage.files import FilePath
from keysweep.storage.fingerprint import Likeness, recognize
from keysweep.storage.key_lists import KeyList
from keysweep.storage.plan_file import PlanFile, PlannedTarget, check_plan_path, write_plan
from keysweep.storage.policy_file import policy_digest

# For the default max_matches. With 400 matches in a sample, a quarter is five standard errors.
_GROWTH, _GROWTH_KEYS = 1.25, 10
_ENOUGH_SAMPLED = 400
_MOST_SHAPES, _SHAPES_IN_FILE = 100, 10_000


def require_plannable(selection: Selection, path: Path) -> None:
    check_plan_path(path)
    if selection.where:
        raise RefusedError("a plan cannot hold the function in `where`; list the keys in a file")
    listed = selection.keys_from
    if listed is not None and not (
        isinstance(listed, str | os.PathLike) and os.path.isfile(listed)
    ):
        raise RefusedError(
            "a plan's list is read again when it is applied, so --keys-from must name a file"
        )


def is_sure(previews: list[Preview]) -> bool:
    """Whether the estimate is good enough to set a ceiling by."""
    sampled = sum(p.matches * p.examined / (p.total or math.inf) for p in previews)
    return sampled >= _ENOUGH_SAMPLED


def digests(policy: FilePath | None, chosen: Sequence[Chosen]) -> dict[str, str]:
    """`keys` is of a list's selected keys. `whole_list` lets a reviewer change that selection."""
    found = {"policy": policy_digest(policy)}
    listed = _list_of(chosen[0].source)
    of_selected = listed.spool.digest if listed else None
    of_all = _digest_of_all_rows(listed, chosen[0].selection) if listed else None
    for name, rows in {"keys": of_selected, "whole_list": of_all}.items():
        each = sorted({digest for one in chosen if (digest := _digest(one.source, rows))})
        if each and id_of(*each) != found.get("keys"):
            found[name] = id_of(*each)
    return found


def _list_of(source: Source) -> UserList | None:
    if isinstance(source, Backup):
        return source.listed
    return source if isinstance(source, UserList) else None


def _digest_of_all_rows(listed: UserList, selection: Selection) -> str:
    if listed.given == listed.spool.count:
        return listed.spool.digest
    with closing(UserList(KeyList(selection))) as whole:
        whole.read(Selection(all=True))
        return whole.spool.digest


def _digest(source: Source, rows: str | None) -> str | None:
    if isinstance(source, Backup):
        header = source.file.header
        return repr((header.run_id, header.created_s, header.durable_bytes, rows))
    return rows


def has_open_shapes(source: Source) -> bool:
    """A digest pins the keys of a list or backup, and a flush takes whatever is there."""
    return not isinstance(source, UserList | Backup | WholeDatabase)


def watch_shapes(
    plan: PlanFile | None, place: Place, found: Preview | None, chosen: Chosen
) -> Strays:
    """For the keys that the plan to be applied does not list, or else the preview."""
    if plan:
        listed = _target_at(plan, place).shapes
    else:
        assert found
        listed = dict(planned_shapes.shapes_in(found).most_common(_MOST_SHAPES))
    return Strays(listed, (glob.prefix for glob in chosen.selection.globs))


def require_same_shapes(plan: PlanFile, place: Place, strays: Strays) -> None:
    target = _target_at(plan, place)
    if (limit := target.max_unlisted) is None:
        limit = planned_shapes.assumed_limit(
            target.shapes, target.matches, estimated=target.estimated
        )
    planned_shapes.require_listed(strays, limit, str(place))


def _target_at(plan: PlanFile, place: Place) -> PlannedTarget:
    """With all_dbs, an empty server has a db 0 that the plan may lack."""
    same = (each for each in plan.targets if each.db == place.access.db and _is_on(each, place))
    return next(same, PlannedTarget(fingerprint=place.fingerprint, db=place.access.db))


def planned_target(
    place: Place, found: Preview, source: Source, strays: Strays | None, databases: int
) -> PlannedTarget:
    """`strays` are the keys that a count has added to the preview, if there was one."""
    shapes = planned_shapes.shapes_in(found) | (strays.shapes() if strays else Counter())
    most = min(_MOST_SHAPES, _SHAPES_IN_FILE // databases)
    ranked = shapes.most_common()
    missed = strays.may_miss if strays else planned_shapes.missed_by_sample(found)
    left_out = (_grown(keys) + missed for _, keys in ranked[most:])
    return PlannedTarget(
        fingerprint=place.fingerprint,
        db=place.access.db,
        matches=found.matches,
        estimated=not found.exact,
        shapes=dict(ranked[:most]),
        max_unlisted=max(left_out, default=missed) if has_open_shapes(source) else None,
    )


def _grown(keys: int) -> int:
    return int(keys * _GROWTH) + _GROWTH_KEYS


def write(
    operation: str,
    selection: Selection,
    arguments: Mapping[str, Any],
    mode: Mode,
    targets: list[PlannedTarget],
    digests: Mapping[str, str],
) -> None:
    assert mode.plan is not None
    ceiling = _grown(sum(target.matches for target in targets))
    plan = PlanFile(
        path=Path(mode.plan),
        operation=operation,
        made_at=datetime.now(UTC).replace(microsecond=0),
        note=mode.note,
        selection=selection,
        options={**arguments, "policy": mode.policy},
        pace=mode.pace or Pace(),
        max_matches=ceiling if mode.max_matches is None else mode.max_matches,
        digests=digests,
        targets=tuple(targets),
    )
    write_plan(plan)


def require_same_files(plan: PlanFile, now: Mapping[str, str]) -> None:
    if (policy := now["policy"]) != plan.digests["policy"]:
        what = "the policy has changed since the plan was made"
        if policy == "none":
            what = "the plan was made under a policy, and KEYSWEEP_POLICY names none now"
        elif plan.digests["policy"] == "none":
            what = "the plan was made with no policy, and one applies now"
        raise RefusedError(f"{what}; use the same policy, or make a new plan")
    keys, planned = now.get("keys"), plan.digests.get("keys")
    if keys != planned and now.get("whole_list", keys) != plan.digests.get("whole_list", planned):
        what = "backup" if plan.selection.keys_from is None else "list"
        raise RefusedError(
            f"the {what} does not give the same keys as when the plan was made; "
            f"put back that {what}, or make a new plan"
        )


def require_same_places(plan: PlanFile, places: list[Place]) -> None:
    """With all_dbs, a database of the plan may have become empty."""
    for place in places:
        on_server = [target for target in plan.targets if _is_on(target, place)]
        if not on_server:
            raise RefusedError(_why_not_planned(plan, place))
        is_empty = place.access.is_one_of_all and not place.keys
        if place.access.db not in (target.db for target in on_server) and not is_empty:
            dbs = ", ".join(str(target.db) for target in on_server)
            advice = "make a new plan" if place.access.is_one_of_all else "choose that one with -n"
            raise RefusedError(f"the plan is for db {dbs}, and not for {place}; {advice}")
    for target in plan.targets:
        given = [place for place in places if _is_on(target, place)]
        if not any(p.access.is_one_of_all or p.access.db == target.db for p in given):
            raise RefusedError(
                f"the plan is also for db {target.db} of {target.fingerprint.server}; "
                "give all of its servers with --targets"
            )


def _is_on(target: PlannedTarget, place: Place) -> bool:
    """The address alone counts only if the plan has no ids, or the server cannot be used anyway."""
    likeness = recognize(target.fingerprint, place.fingerprint)
    needs_id = target.fingerprint.ids and not place.problem
    return likeness.is_proven or (likeness is Likeness.UNCHECKED and not needs_id)


def _why_not_planned(plan: PlanFile, place: Place) -> str:
    name = place.access.name
    likeness = max(recognize(target.fingerprint, place.fingerprint) for target in plan.targets)
    if likeness is Likeness.OTHER:
        servers = ", ".join(dict.fromkeys(target.fingerprint.server for target in plan.targets))
        return (
            f"the plan is for {servers}, and the server at {name} is not known to be that one or "
            "to have taken its place; give the plan's target, or make a new plan"
        )
    if likeness is Likeness.UNCHECKED:
        return (
            f"the server at {name} does not tell its run_id, so it may not be the one that the "
            "plan is for; allow this user INFO (+info), or make a new plan as this user"
        )
    return (
        f"the server at {name} has restarted since the plan was made, or that address now leads "
        "to another server, as a port forward can; make a new plan"
    )
