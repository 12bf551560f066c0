"""Writing a plan from a preview, and holding a run to its plan."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from keysweep.engine.events import DRY_RUN, Counts
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection
from keysweep.preview.estimate import Preview
from keysweep.sources import Source
from keysweep.sources.backup import Backup
from keysweep.sources.containers import Containers
from keysweep.sources.lists import UserList
from keysweep.spec import options as opt
from keysweep.storage.checkpoint import id_of
from keysweep.storage.fingerprint import Likeness, is_still, recognize
from keysweep.storage.policy_file import policy_digest
from keysweep.sweep.change import Change
from keysweep.sweep.databases import Database
from keysweep.sweep.ids import ids_summary
from keysweep.sweep.plan_file import Plan, PlannedTarget, check_plan_path, write_plan
from keysweep.sweep.planned_shapes import (
    Strays,
    assumed_limit,
    is_one_key,
    missed_by_sample,
    sampled_matches,
    shapes_in,
)
from keysweep.sweep.spec import Spec
from keysweep.sweep.verdict import Evidence

# For the default max_matches. With 400 matches in a sample, a quarter is five standard errors.
_GROWTH, _GROWTH_KEYS = 1.25, 10
_ENOUGH_SAMPLED = 400
_MOST_SHAPES, _SHAPES_IN_FILE = 100, 10_000


def require_plannable(spec: Spec) -> None:
    if not (path := spec[opt.PLAN]):
        return
    selection = spec.selection
    check_plan_path(path)
    if selection.where:
        raise RefusedError("a plan cannot hold the function in `where`; list the keys in a file")
    listed = selection.keys_from
    is_file = isinstance(listed, str | os.PathLike) and os.path.isfile(listed)
    if listed is not None and not is_file:
        raise RefusedError(
            f"a plan's list is read again when it is applied, so {opt.KEYS_FROM} must name a file"
        )


def is_sure(previews: Iterable[Preview]) -> bool:
    """Whether the estimate is good enough to set a ceiling by."""
    return sum(map(sampled_matches, previews)) >= _ENOUGH_SAMPLED


def _digests(parts: Sequence[Change]) -> dict[str, str]:
    """`keys` is of a list's selected keys. `whole_list` lets a reviewer change that selection."""
    found = {"policy": policy_digest(parts[0].spec[opt.POLICY])}
    if ids := ids_summary(parts):
        found["ids"] = ids
    listed = _list_of(parts[0].source)
    of_selected = listed.spool.digest if listed else None
    of_all = _digest_of_all_rows(listed, parts[0].selection) if listed else None
    for name, rows in {"keys": of_selected, "whole_list": of_all}.items():
        each = sorted({digest for one in parts if (digest := _digest(one.source, rows))})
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
    with closing(UserList.read(selection, Selection(all=True))) as whole:
        return whole.spool.digest


def _digest(source: Source, rows: str | None) -> str | None:
    if isinstance(source, Backup):
        header = source.file.header
        return repr((header.run_id, header.created_s, header.durable_bytes, rows))
    return source.digest if isinstance(source, Containers) else rows


def watch_shapes(
    parts: Sequence[Change], previews: Mapping[Change, Preview]
) -> dict[Change, Strays]:
    """For the keys that a count finds and the plan does not list, or else the preview."""
    strays: dict[Change, Strays] = {}
    for part in parts:
        plan = part.spec.applied
        if (plan or part.spec[opt.PLAN]) and not part.source.is_pinned:
            if plan:
                listed = _target_at(plan, part.database).shapes
            else:
                listed = dict(shapes_in(previews[part]).most_common(_MOST_SHAPES))
            strays[part] = Strays(listed, (glob.prefix for glob in part.selection.named_globs))
            part.on_counted = strays[part].add
    return strays


def require_same_shapes(plan: Plan | None, strays: Mapping[Change, Strays]) -> None:
    if not plan:
        return
    for part, found in strays.items():
        target = _target_at(plan, part.database)
        if (limit := target.max_unlisted) is None:
            limit = assumed_limit(target.shapes, target.matches, estimated=target.estimated)
        part.admits = found.allowance(limit, str(part.database)).admits


def note_other_process(part: Change) -> None:
    """Only the plan's address could tell more, and the login must not go where a file says."""
    if plan := part.spec.applied:
        known, now = _target_at(plan, part.database).fingerprint, part.database.fingerprint
        if recognize(known, now) is Likeness.SERVICE and not now.by_sentinel:
            part.note(
                f"The server at {now.server} is another process than the one that the plan was "
                f"made on, at {known.server}. They have replicated the same data, so this may be "
                "a failover, but a replica that was detached to be a copy looks the same."
            )


def _target_at(plan: Plan, database: Database) -> PlannedTarget:
    """With all_dbs, an empty server has a db 0 that the plan may lack."""
    same = (t for t in plan.targets if t.db == database.access.db and _is_on(t, database))
    return next(same, PlannedTarget(fingerprint=database.fingerprint, db=database.access.db))


def _planned_target(
    part: Change, found: Preview, strays: Strays | None, databases: int
) -> PlannedTarget:
    """`strays` are the keys that a count has added to the preview, if there was one."""
    shapes = shapes_in(found) | (strays.shapes() if strays else Counter())
    ranked = shapes.most_common()
    # Single keys cost the count nothing, and leaving one out would make room for any other.
    single_keys = sum(map(is_one_key, shapes))
    most = min(_MOST_SHAPES + single_keys, _SHAPES_IN_FILE // databases)
    missed = strays.may_miss if strays else missed_by_sample(found)
    left_out = (_grown(keys) + missed for _, keys in ranked[most:])
    return PlannedTarget(
        fingerprint=part.database.fingerprint,
        db=part.database.access.db,
        matches=found.matches,
        estimated=not found.exact,
        shapes=dict(ranked[:most]),
        max_unlisted=None if part.source.is_pinned else max(left_out, default=missed),
    )


def _grown(keys: int) -> int:
    return int(keys * _GROWTH) + _GROWTH_KEYS


def write(previews: Mapping[Change, Preview], strays: Mapping[Change, Strays]) -> None:
    parts = list(previews)
    spec, count = parts[0].spec, len(parts)
    targets = [_planned_target(part, previews[part], strays.get(part), count) for part in parts]
    path, cap = spec[opt.PLAN], spec[opt.MAX_MATCHES]
    assert path
    plan = Plan(
        path=path,
        spec=spec,
        note=parts[0].journal.about["note"],
        max_matches=_grown(sum(target.matches for target in targets)) if cap is None else cap,
        digests=_digests(parts),
        targets=tuple(targets),
    )
    write_plan(plan)
    for part, found in previews.items():
        changes = found.changes
        part.evidence, part.counts = Evidence(is_covered=True), Counts(skipped={DRY_RUN: changes})
        part.fields = {"dry_run": True, "would_change": changes, "seconds": part.control.elapsed_s}


def require_same_files(plan: Plan, parts: Sequence[Change]) -> None:
    now = _digests(parts)
    if (policy := now["policy"]) != plan.digests["policy"]:
        what = "the policy has changed since the plan was made"
        if policy == "none":
            what = "the plan was made under a policy, and KEYSWEEP_POLICY names none now"
        elif plan.digests["policy"] == "none":
            what = "the plan was made with no policy, and one applies now"
        raise RefusedError(f"{what}; use the same policy, or make a new plan")
    keys, planned = now.get("keys"), plan.digests.get("keys")
    if keys != planned and now.get("whole_list", keys) != plan.digests.get("whole_list", planned):
        source = parts[0].source
        what = "backup" if isinstance(source, Backup) and not source.listed else "list"
        raise RefusedError(
            f"the {what} does not give the same keys as when the plan was made; "
            f"put back that {what}, or make a new plan"
        )


def require_same_databases(plan: Plan, databases: list[Database]) -> None:
    """With all_dbs, a database of the plan may have become empty."""
    for database in databases:
        on_server = [target for target in plan.targets if _is_on(target, database)]
        if not on_server:
            raise RefusedError(_why_not_planned(plan, database))
        access = database.access
        is_empty = access.is_one_of_all and not database.keys
        if access.db not in (target.db for target in on_server) and not is_empty:
            dbs = ", ".join(str(target.db) for target in on_server)
            advice = "make a new plan" if access.is_one_of_all else f"choose that one with {opt.DB}"
            raise RefusedError(f"the plan is for db {dbs}, and not for {database}; {advice}")
    for target in plan.targets:
        given = [database for database in databases if _is_on(target, database)]
        if not any(p.access.is_one_of_all or p.access.db == target.db for p in given):
            raise RefusedError(
                f"the plan is also for db {target.db} of {target.fingerprint.server}; "
                f"give all of its servers with {opt.TARGETS}"
            )


def _is_on(target: PlannedTarget, database: Database) -> bool:
    """The address is enough for a server that cannot be used anyway."""
    known, now = target.fingerprint, database.fingerprint
    return is_still(known, now) or bool(
        database.problem and recognize(known, now) is Likeness.UNCHECKED
    )


def _why_not_planned(plan: Plan, database: Database) -> str:
    name = database.access.name
    likeness = max(recognize(target.fingerprint, database.fingerprint) for target in plan.targets)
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
