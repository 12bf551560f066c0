"""Writing a plan from a preview, and holding a run to its plan."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from keysweep.errors import RefusedError
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.operations.steps.options import Mode
from keysweep.operations.steps.places import Place
from keysweep.pace.settings import Pace
from keysweep.preview.report import Preview
from keysweep.sources import Source
from keysweep.sources.backup import Backup
from keysweep.sources.lists import UserList
from keysweep.storage.checkpoint import id_of
from keysweep.storage.files import FilePath
from keysweep.storage.fingerprint import Likeness, recognize
from keysweep.storage.plan_file import PlanFile, PlannedTarget, check_plan_path, write_plan
from keysweep.storage.policy_file import policy_digest

# For the default max_matches. With 400 matches in a sample, a quarter is five standard errors.
_GROWTH, _GROWTH_KEYS = 1.25, 10
_ENOUGH_SAMPLED = 400
_MOST_SHAPES = 10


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


def digests(policy: FilePath | None, sources: Iterable[Source]) -> dict[str, str]:
    of_keys = sorted({digest for source in sources if (digest := _digest(source))})
    return {"policy": policy_digest(policy), **({"keys": id_of(*of_keys)} if of_keys else {})}


def _digest(source: Source) -> str | None:
    match source:
        case UserList():
            return source.spool.digest
        case Backup():
            header, listed = source.file.header, source.listed and source.listed.spool.digest
            return repr((header.run_id, header.created_s, header.durable_bytes, listed))
    return None


def write(
    operation: str,
    selection: Selection,
    arguments: Mapping[str, Any],
    mode: Mode,
    previews: list[tuple[Place, Preview]],
    digests: Mapping[str, str],
) -> None:
    assert mode.plan is not None
    ceiling = int(sum(found.matches for _, found in previews) * _GROWTH) + _GROWTH_KEYS
    targets = [
        PlannedTarget(
            fingerprint=place.fingerprint,
            db=place.access.db,
            matches=found.matches,
            estimated=not found.exact,
            shapes=_shapes(found),
        )
        for place, found in previews
    ]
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


def _shapes(found: Preview) -> dict[str, int]:
    """A shape with no placeholder is a whole key, and a plan is passed round."""
    shapes: Counter[str] = Counter()
    for shape in found.shapes:
        if shape.examples and shape.shape == show(key := shape.examples[0]):
            namespace, colon, _ = key.partition(b":")
            shapes[show(namespace + b":<id>") if colon else "<id>"] += shape.keys
        else:
            shapes[shape.shape] += shape.keys
    return dict(shapes.most_common(_MOST_SHAPES))


def require_same_files(plan: PlanFile, now: Mapping[str, str]) -> None:
    if (policy := now["policy"]) != plan.digests["policy"]:
        what = "the policy has changed since the plan was made"
        if policy == "none":
            what = "the plan was made under a policy, and KEYSWEEP_POLICY names none now"
        elif plan.digests["policy"] == "none":
            what = "the plan was made with no policy, and one applies now"
        raise RefusedError(f"{what}; use the same policy, or make a new plan")
    if now.get("keys") != plan.digests.get("keys"):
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
