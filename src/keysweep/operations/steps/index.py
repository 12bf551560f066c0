"""Reading an index, and making sure that its members are keys and not ids."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from keysweep.actions.inspecting import Inspect
from keysweep.engine.control import Control
from keysweep.engine.job import Job, no_actions
from keysweep.engine.run import run
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import Conditions
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.preview.sampling import facts_of, first_keys, random_keys
from keysweep.sources.lists import IndexedKeys

_ENOUGH_KEYS = 50
_FEW = 0.05  # of the members; so few can be keys by chance, as `1` or `admin` might
_MANY = 0.2
_TRIED_MEMBERS = 40
_TRIED_FORMS = 40
_SAMPLE_KEYS = 2000
_SAMPLE_S = 0.5
_SEGMENT = re.compile(rb"[^:/|]+")

_Form = tuple[bytes, bytes]  # what stands before and after an id in its key


def read_index(job: Job, control: Control, index: IndexedKeys) -> None:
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
        index.holds_keys = _holds_keys(job, control)
        if not index.holds_keys:
            _refuse_ids(job, control, index)


def _holds_keys(job: Job, control: Control) -> bool:
    """It reads on until it has found enough keys, which for most indexes is at once."""
    is_key: Counter[bool] = Counter()
    inspect = Inspect(
        frozenset(),
        Conditions(),
        lambda key, facts: is_key.update([True]),
        gone=lambda key: is_key.update([False]),
    )
    found = first_keys(job, control, math.inf, at_most=_ENOUGH_KEYS, checks=lambda node: [inspect])
    return any(b":" in key for key in found.weights) or is_key[True] > _FEW * is_key.total()


def _refuse_ids(job: Job, control: Control, index: IndexedKeys) -> None:
    members = index.spool.sample(_TRIED_MEMBERS)
    forms = list(dict.fromkeys(_forms(job, control, index.members.key)))[:_TRIED_FORMS]
    tried = {form: [member.join(form) for member in members] for form in forms}
    keys = [key for each in tried.values() for key in each]
    facts = facts_of(job, control, keys, frozenset(), 4 * _SAMPLE_S)
    for (before, after), each in tried.items():
        if sum(bool(facts.get(key)) for key in each) > _MANY * len(members):
            raise RefusedError(
                f"the members of {show(index.members.key)} are not keys, but keys such as "
                f"{show(before + b'<member>' + after)} exist, so they look like ids. Nothing "
                "was changed. List them with `keysweep members`, make whole keys of them, "
                "and give those to --keys-from"
            )


def _forms(job: Job, control: Control, index: bytes) -> Iterator[_Form]:
    """From the index's own key, and then from the commonest keys on the server."""
    for segment in _SEGMENT.finditer(index + b":_"):
        if segment.start():
            yield (index + b":")[: segment.start()], b""
    forms: Counter[_Form] = Counter()
    try:
        for key in random_keys(job, control, _SAMPLE_KEYS, _SAMPLE_S):
            for segment in _SEGMENT.finditer(key[:1000]):
                before, after = key[: segment.start()], key[segment.end() :]
                forms.update({(before, b""), (before, after)})
    except FailedError:
        return  # the user may not SCAN
    yield from (form for form, _ in forms.most_common(_TRIED_FORMS) if any(form))
