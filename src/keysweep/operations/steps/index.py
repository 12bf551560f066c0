"""Reading an index, and making sure that its members are keys and not ids."""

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
from keysweep.operations.steps.ids import find_ids, sample_of
from keysweep.operations.steps.operation import Plan
from keysweep.preview.sampling import first_keys
from keysweep.sources.lists import IndexedKeys

_ENOUGH_KEYS = 50
_FEW = 0.05  # of the members; so few can be keys by chance, as `1` or `admin` might
_MOST = 0.5


def read_index(job: Job, control: Control, index: IndexedKeys, plan: Plan) -> None:
    reading = job.side_job(index.members, Selection(), no_actions)
    ending = run(reading.listing(partial(index.add, selection=job.selection)), control)
    if ending.result.status != "complete":
        if not ending.failure:
            control.raise_if_stopped()
        raise FailedError(
            f"cannot read the index {show(index.members.key)}: {ending.result.reason}"
        )
    index.spool.sort()
    if index.spool.count:
        index.holds_keys = _holds_keys(job, control, index, plan)


def _holds_keys(job: Job, control: Control, index: IndexedKeys, plan: Plan) -> bool:
    sample = sample_of(index.spool)
    # A run that was stopped may have deleted all the keys, and not yet their members.
    if plan.get("index_prefix") in _prefixes(sample):
        return True
    keys, share = _members_that_are_keys(job, control)
    if share < _MOST and (ids := find_ids(job, control, sample, index.members.key)):
        raise RefusedError(
            f"the members of {show(index.members.key)} look like ids: few of them are keys, but "
            f"keys such as {ids.shown('<member>')} exist. Nothing was changed. List them with "
            "`keysweep members`, make whole keys of them, and give those to --keys-from"
        )
    if prefixes := _prefixes(keys):
        plan["index_prefix"] = prefixes.most_common(1)[0][0]
    return bool(prefixes) or share > _FEW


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
