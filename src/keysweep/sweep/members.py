"""Reading the members of many keys, and the checks that a template or a list is what it seems."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keysweep.actions import Action
from keysweep.actions.entries import EntryWork, Watch
from keysweep.actions.members import MemberWork, OnMembers, Pruning, pruning
from keysweep.client.node import Node
from keysweep.client.probes import has_field_ttls
from keysweep.engine.control import Control, StopReason
from keysweep.engine.job import Job
from keysweep.engine.run import run
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.selection import Selection
from keysweep.preview.sampling import facts_of
from keysweep.sources.containers import MemberKeys
from keysweep.sources.lists import UserList
from keysweep.spec import options as opt
from keysweep.spec.kinds import Option
from keysweep.sweep.lists import WRAPPED, describe, is_wrapped, missing_groups
from keysweep.sweep.templates import LONGEST_S, template_hint
from keysweep.text import show

_MOST, _NEARLY_ALL = 0.5, 0.95
_SAMPLE = 1000
_IN_MEMORY = 200_000  # listed members


def member_actions(
    job: Job,
    node: Node,
    work: EntryWork,
    rule: Pruning,
    deliver: OnMembers,
    *,
    lists_once: bool = True,
) -> list[Action]:
    return pruning(
        MemberWork(
            entries=work,
            rule=rule,
            node=node,
            has_ttls=has_field_ttls(node.link),
            topology=job.target.topology,
            max_latency_s=job.pace.max_latency,
            note=job.target.note,
            deliver=deliver,
            lists_once=lists_once,
        )
    )


def listed_among(listed: UserList) -> Callable[[bytes], bool]:
    spool = listed.spool
    is_few = spool.count <= _IN_MEMORY
    return (set(spool.sample(spool.count, 1 << 62)) if is_few else spool).__contains__


def read_members(
    job: Job, control: Control, rule: Pruning, see: OnMembers, at_most: int | None = None
) -> None:
    """Those of all the job's keys together. A member may come twice."""
    work = EntryWork(watch=Watch(), fresh=list, is_dry=True)
    reading = job.side_job(
        job.source,
        job.selection,
        lambda node: [
            *(job.prechecks.protecting() if job.prechecks else ()),
            *member_actions(job, node, work, rule, see, lists_once=False),
        ],
    )
    ending = run(replace(reading, pace=replace(reading.pace, max_keys=at_most)), control)
    if ending.failure or not (ending.is_covered or ending.stop_reason):
        raise FailedError(f"cannot read the members: {ending.problem}")


def require_fitting_template(
    job: Job, control: Control, sample: MemberKeys, waiver: Option[Any]
) -> None:
    """With a wrong template every member would dangle, and the whole of each key would go."""
    key, missing = show(sample.members.key), sample.template.shown("<member>")
    facts = facts_of(job, control, sample.spool.sample(_SAMPLE), frozenset(), LONGEST_S)
    control.raise_if_stopped()
    dangling = sum(known is None for known in facts.values())
    if not facts:
        raise FailedError(
            f"cannot look for the keys {missing}; make sure that their primaries are up, and that "
            "this user's ACL covers them"
        )
    if dangling <= _MOST * len(facts):
        return
    hint = template_hint(job, control, sample, opt.DANGLING)
    if dangling < _NEARLY_ALL * len(facts):
        if hint:
            job.target.note(f"Most members have no key {missing}.{hint}")
        return
    if wrapped := [group for group in sample.grouped.groups if is_wrapped(group)]:
        raise RefusedError(f"{describe(sample, wrapped[0])}. Nothing was changed. {WRAPPED}")
    raise RefusedError(
        f"{dangling:,} of the {len(facts):,} members of {key} that were checked have no key "
        f"{missing}, so the template may be wrong. Nothing was changed.{hint} Check the template. "
        f"If those keys really are gone, add {waiver}, and {opt.BACKUP} when you delete"
    )


def require_listed_members(
    job: Job, control: Control, listed: UserList, rule: Pruning, waive: str
) -> None:
    """A row that is misread would be passed over, and the run would exit 0 with its member left."""
    grouped, reading = listed.grouped, control.child()

    def see(key: bytes, members: list[bytes]) -> None:
        grouped.see(members)
        if all(group.found for group in grouped.groups):
            reading.stop(StopReason.ABANDONED)

    read_members(job, reading, Pruning(selection=Selection(), is_listed=rule.is_listed), see)
    control.raise_if_stopped()
    for group in grouped.groups:
        group.checked, group.bare = group.sampled, 0  # no member is there by chance
    for _, group in missing_groups([listed]):
        raise RefusedError(
            f"{describe(listed, group, 'a member')}. Nothing was changed. Each row must be one "
            f"whole member. If the rows are right and those members are gone, {waive}"
        )
