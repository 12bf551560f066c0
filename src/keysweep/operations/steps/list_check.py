"""Asking one database which groups of a list's rows or an index's members have a key.

A row that is misread counts as already gone, so the run would exit 0 with its key still there.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from keysweep.actions.inspecting import Deliver
from keysweep.engine.control import Control
from keysweep.engine.job import Job
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.keys.unusual import BINARY, JAVA_HEADER, QUOTES, masked_row
from keysweep.preview.sampling import facts_of, run_briefly
from keysweep.sources import Source
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import IndexedKeys, Listed, UserList
from keysweep.sources.members import Members
from keysweep.storage.row_groups import MANY_ROWS, Group, RowGroups

WRAPPED = (
    "The application seems to serialise its ids, and no template can undo that, so their keys may "
    "well exist. Decode the members with the application's own code, and list the keys in a file"
)
_LONGEST_S = 30.0  # only a server that throttles keysweep reaches this


def check_list(job: Job, control: Control, source: UserList) -> None:
    source.rows.require_database(job.target.db)
    if (server := source.rows.server) not in (None, here := job.target.topology.access.name):
        job.target.note(f"The list was made by a scan of {server}, and the target is {here}.")
    # `scan` prints a key such as `["a"]` as it is, and the list then seems to name `a`.
    line = source.rows.json_line
    if line and line.startswith(b"[") and _exist(job, control, [line]).get(line):
        raise RefusedError(
            "the list is a JSON array, but its one line is also a key; write that key in the "
            "quoted form if you mean it, or else put the array's keys on lines of their own"
        )
    look_for_rows(job, control, source.grouped)


def look_for_rows(job: Job, control: Control, grouped: RowGroups) -> None:
    answered = set()
    for batch in grouped.unsettled():
        for key, exists in _exist(job, control, list(batch)).items():
            answered.add(batch[key])
            batch[key].checked += 1
            batch[key].found += exists
    unchecked = [group for group in grouped.groups if not (group.has_keys or group in answered)]
    if any(group.unusual for group in unchecked):  # a user may have only +scan and +unlink
        seeing = job.side_job(Keyspace(), Selection(), lambda node: [Deliver(grouped.see)])
        with suppress(FailedError):
            if run_briefly(seeing, control, math.inf).is_covered:
                job.target.note(
                    "TYPE is denied, so checking the list took a scan; allow it (+type)."
                )
                for group in unchecked:
                    group.checked = group.sampled
        control.raise_if_stopped()
    elif unchecked:
        job.target.note(
            "keysweep could not check that the listed keys exist. "
            "That needs TYPE (+type), and an answer from their primaries."
        )


def _exist(job: Job, control: Control, keys: list[bytes]) -> dict[bytes, bool]:
    """Keys that the server would not answer for are left out."""
    try:
        facts = facts_of(job, control, keys, frozenset(), _LONGEST_S)
    except FailedError:
        facts = {}
    control.raise_if_stopped()
    return {key: known is not None for key, known in facts.items()}


def missing_groups(sources: Sequence[Listed]) -> list[tuple[Listed, Group]]:
    """Those that refuse a change, the unusual ones first. A key in any one database will do."""
    every = [(source, group) for source in sources for group in source.grouped.groups]
    settled = {(group.unusual, group.shape) for _, group in every if group.has_keys}
    missing = [
        (source, group)
        for source, group in every
        if (group.unusual, group.shape) not in settled
        and (group.unusual or (group.checked and (group.selected >= MANY_ROWS or not settled)))
    ]
    return sorted(missing, key=lambda each: not each[1].unusual)


def is_wrapped(group: Group) -> bool:
    """Such members never have a key, so advice to go ahead would remove the live ones."""
    return not group.found and not {JAVA_HEADER, BINARY, QUOTES}.isdisjoint(group.unusual)


def describe(source: Listed, group: Group, key: str = "a key") -> str:
    line, row = group.first
    named, relation = f"line {line:,} of the list, {masked_row(row)},", "is"
    if isinstance(source, IndexedKeys):
        named = f"the member {masked_row(row)} of {show(source.members.key)}"
        if any(source.template):
            relation, key = "has", f"a key {source.template.shown('<member>')}"
    if group.unusual:
        named += f" holds {' and '.join(group.unusual)}, and"
    if group.found:
        return (
            f"{named} may be an id: of {group.checked:,} like it that were checked, the "
            f"{group.found:,} with {key} can be chance"
        )
    lacks = f"is not {key}" if relation == "is" else f"does not have {key}"
    others = min(group.rows, group.checked or group.sampled) - 1
    if not others:
        return f"{named} {lacks}"
    return f"{named} {lacks}; the same goes for {others:,} more like it"


def note_missing(job: Job) -> None:
    """A command that only looks is not refused: it may be the check that the keys have gone."""
    if isinstance(job.source, Listed) and job.source.unit == "key":
        for source, group in missing_groups([job.source])[:1]:
            job.target.note(
                f"Check that the keys are as you meant them: {describe(source, group)}."
            )


def refuse_pattern_as_key(sources: Sequence[Source], advice: str = "") -> None:
    named = [each.members if isinstance(each, IndexedKeys) else each for each in sources]
    absent = [each.key for each in named if isinstance(each, Members) and not each.collection]
    if len(absent) == len(named) and re.search(rb"[*?\[]", absent[0]):
        raise RefusedError(
            f"there is no key {show(absent[0])}, and this takes the name of one key, not a "
            f"pattern. Find the keys with `keysweep scan`, and name each in turn{advice}"
        )
