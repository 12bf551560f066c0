"""What a call has found of its ids, in all its databases. No message names an id."""

import csv
import io
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from keysweep import units
from keysweep.engine.events import Result
from keysweep.errors import FailedError
from keysweep.keys.ids import summary
from keysweep.keys.unusual import unusual_in
from keysweep.sources.ids import ById
from keysweep.spec import options as opt
from keysweep.storage.files import replace_file, require_creatable
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import Spec
from keysweep.text import show, show_path

_HEADER = "id,keys\n"


def _sources(parts: Sequence[Operation]) -> list[ById]:
    usable = dict.fromkeys(part.source for part in parts if part.is_usable)
    return [source for source in usable if isinstance(source, ById)]


def _keys_by_id(parts: Sequence[Operation]) -> Counter[bytes]:
    keys: Counter[bytes] = Counter()
    for source in _sources(parts):
        keys.update(dict.fromkeys(source.ids.lines, 0))
        keys.update(source.ids.found)
    return keys


def ids_summary(parts: Sequence[Operation]) -> str | None:
    return summary(_keys_by_id(parts), "id") if _sources(parts) else None


def check_counts(spec: Spec) -> None:
    """Earlier counts are replaced, and any other file is left alone."""
    if not (path := spec[opt.COUNTS]):
        return
    if not spec.selection.id_patterns:
        raise opt.COUNTS.refusal(f"counts the keys of each id, so it needs {opt.ID_PATTERN}")
    require_creatable(path)
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(_HEADER)) in (b"", _HEADER.encode()):
                return
    if os.path.lexists(path):
        name = show_path(path)
        raise opt.COUNTS.refusal(f"would replace {name}, which holds no counts; give a new name")


def write_counts(parts: Sequence[Operation]) -> None:
    if not (path := parts[0].spec[opt.COUNTS]):
        return
    text = io.StringIO()
    rows = ((show(id), keys) for id, keys in _keys_by_id(parts).items())
    csv.writer(text, lineterminator="\n").writerows(rows)
    try:
        replace_file(path, _HEADER + text.getvalue())
    except OSError as error:
        raise FailedError(f"cannot write {show_path(path)}: {error.strerror}") from None


def with_ids(result: Result, parts: Sequence[Operation]) -> Result:
    """Of a complete run. Only one that has met every key can tell that an id has none."""
    is_partial = result.resumed or parts[0].spec[opt.UNTIL_MEMORY] or not parts[0].counts_ids
    if is_partial or not (sources := _sources(parts)):
        return result
    if not (keys := _keys_by_id(parts)) and parts[0].spec[opt.EXPECT_NONE]:
        raise opt.EXPECT_NONE.refusal("would prove nothing with no ids; check the list or index")
    without = [id for id, count in keys.items() if not count]
    notes = [f"Found keys for {len(keys) - len(without):,} of {units.keys(len(keys), 'id')}."]
    if odd := [id for id in without if unusual_in(id)]:
        line = sources[0].ids.lines.get(odd[0])
        notes.append(
            f"Unusual characters are in {units.keys(len(odd), 'id')} with no key, so check how "
            f"those are written. The first{f', in line {line:,},' if line else ''} holds "
            f"{' and '.join(unusual_in(odd[0]))}."
        )
    return replace(result, ids_without_keys=len(without), notes=(*result.notes, *notes))
