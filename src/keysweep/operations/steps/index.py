"""Reading an index, and making sure that its members stand for the keys that it was taken to."""

import math
from collections import Counter
from functools import partial
from zlib import crc32

from keysweep.actions.inspecting import Inspect
from keysweep.engine.control import Control
from keysweep.engine.job import Job, no_actions
from keysweep.engine.run import run
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import Conditions
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.operations.steps.ids import template_hint
from keysweep.operations.steps.list_check import WRAPPED, describe, is_wrapped, look_for_rows
from keysweep.operations.steps.operation import Plan
from keysweep.preview.sampling import facts_of, first_keys
from keysweep.sources.dangling import MemberKeys
from keysweep.sources.lists import IndexedKeys

_ENOUGH_KEYS = 50
_MOST = 0.5
_NEARLY_ALL = 0.95
_DANGLING_SAMPLE = 1000
_LONGEST_S = 30.0  # only a server that throttles keysweep reaches this


def read_index(job: Job, control: Control, index: IndexedKeys, plan: Plan) -> None:
    reading = job.side_job(index.members, Selection(), no_actions)
    ending = run(reading.listing(partial(index.add_members, selection=job.selection)), control)
    if ending.result.status != "complete":
        if not ending.failure:
            control.raise_if_stopped()
        raise FailedError(
            f"cannot read the index {show(index.members.key)}: {ending.result.reason}"
        )
    index.finish()
    look_for_rows(job, control, index.grouped)
    if not index.spool.count:
        return
    if not isinstance(index, MemberKeys):
        index.holds_keys = _holds_keys(job, control, index, plan)
    elif not index.may_all_dangle:
        _refuse_if_nearly_all_dangle(job, control, index)


def _refuse_if_nearly_all_dangle(job: Job, control: Control, index: MemberKeys) -> None:
    """With a wrong template every member would, and the whole key would go."""
    key, given, sample = index.members.key, index.template, index.spool.sample(_DANGLING_SAMPLE)
    facts = facts_of(job, control, sample, frozenset(), _LONGEST_S)
    control.raise_if_stopped()
    dangling = sum(known is None for known in facts.values())
    if not facts:
        raise FailedError(
            f"cannot look for the keys {given.shown('<member>')}; make sure that their primaries "
            "are up, and that this user's ACL covers them"
        )
    if dangling <= _MOST * len(facts):
        return
    hint, missing = template_hint(job, control, index, "--dangling"), given.shown("<member>")
    if dangling < _NEARLY_ALL * len(facts):
        if hint:
            job.target.note(f"Most members have no key {missing}.{hint}")
        return
    if wrapped := [group for group in index.grouped.groups if is_wrapped(group)]:
        raise RefusedError(f"{describe(index, wrapped[0])}. Nothing was changed. {WRAPPED}")
    raise RefusedError(
        f"{dangling:,} of the {len(facts):,} members of {show(key)} that were checked have no key "
        f"{missing}, so the template may be wrong. Nothing was changed.{hint} Check the template. "
        "If those keys really are gone, add --all, and --backup when you delete"
    )


def _holds_keys(job: Job, control: Control, index: IndexedKeys, plan: Plan) -> bool:
    """Members that have no key are removed only from a set that has proved to be an index."""
    # A run that was stopped may have deleted all the keys, and not yet their members.
    if plan.get("index_prefix") in _prefixes(index.spool.sample(_ENOUGH_KEYS)):
        return True
    keys, index.key_share = _members_that_are_keys(job, control)
    if index.key_share < _MOST and not any(map(is_wrapped, index.grouped.groups)):
        index.hint = template_hint(job, control, index, "--index-template")
        if index.hint:
            job.target.note(f"Most members of the index have no key.{index.hint}")
    if prefixes := _prefixes(keys):
        plan["index_prefix"] = prefixes.most_common(1)[0][0]
    return bool(prefixes) or any(group.has_keys for group in index.grouped.groups)


def _prefixes(keys: list[bytes]) -> Counter[int]:
    """As checksums, since a checkpoint holds no part of a key. A bare id has no prefix."""
    return Counter(crc32(key.partition(b":")[0]) for key in keys if b":" in key)


def _members_that_are_keys(job: Job, control: Control) -> tuple[list[bytes], float]:
    """Some of them, and their share. It reads on until it has enough, which is mostly at once."""
    is_key: Counter[bool] = Counter()
    inspect = Inspect(
        frozenset(),
        Conditions(),
        lambda key, facts: is_key.update([True]),
        gone=lambda key: is_key.update([False]),
    )
    found = first_keys(job, control, math.inf, at_most=_ENOUGH_KEYS, checks=lambda node: [inspect])
    return list(found.weights), is_key[True] / max(1, is_key.total())
