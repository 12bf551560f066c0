"""The keys of the ids in a list or an index. Their patterns say whether that takes a scan."""

import re
from contextlib import closing

from keysweep.errors import RefusedError
from keysweep.keys.ids import Ids
from keysweep.keys.selection import Selection
from keysweep.keys.unusual import INVISIBLE, PADDING, unusual_in
from keysweep.sources import Look, Source
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import Listed
from keysweep.sources.members import Members
from keysweep.storage.checkpoint import id_of
from keysweep.storage.key_lists import KeyList
from keysweep.text import show

_CHUNK_IDS = 10_000
_ROUNDED = re.compile(rb"\d(?:[.,]\d+)?E\+\d+")  # what a spreadsheet makes of a long number


class ById(Source):
    """It gives its ids to the selection, which is one call's own copy."""

    is_pinned = True

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self.ids = selection.ids = Ids(selection.id_patterns)
        self.members = Members(selection.index, (b"set", b"zset")) if selection.index else None
        self.rows = KeyList(selection)
        self.text = self.rows.text
        if not self.members:
            with closing(self.rows.rows()) as rows:
                for line, id in rows:
                    if not id:
                        raise RefusedError(f"the id in line {line:,} of the list is empty")
                    self.ids.lines.setdefault(id, line)
            self.finish_ids(selection)

    def add_members(self, members: list[bytes], selection: Selection) -> None:
        self.ids.lines |= dict.fromkeys(filter(None, members), 0)

    def finish_ids(self, selection: Selection) -> None:
        self.ids.finish()
        self.digest = id_of(self.identity(selection))

    @property
    def misread(self) -> str | None:
        """Such an id would pass for one with no key, and leave the intended one's keys."""
        for id, line in self.ids.lines.items() if self.rows.is_file else ():
            if flaws := [kind for kind in unusual_in(id) if kind in (PADDING, INVISIBLE)]:
                return f"the id in line {line:,} of the list holds {flaws[0]}"
            if _ROUNDED.fullmatch(id):
                return f"the id in line {line:,} of the list is a rounded number, such as 1.2E+11"
        return None

    @property
    def ambiguity(self) -> str | None:
        """Beside a wildcard, only a separator that every id holds equally often bounds an id."""
        for pattern in self.ids.patterns:
            for side, separator in zip(
                (pattern.before, pattern.after), pattern.around, strict=True
            ):
                if not side.is_literal and len({id.count(separator) for id in self.ids.lines}) > 1:
                    return (
                        f"some ids hold {show(separator)} more often than others, so with "
                        f"{show(pattern.text)} a short id also takes the keys of any longer id "
                        "that it is a part of"
                    )
        return None

    def reach(self, selection: Selection) -> int:
        return self.slots(selection) | (self.members.slots(selection) if self.members else 0)

    def identity(self, selection: Selection) -> str:
        return repr((selection.identity, not self.members and self.ids.summary))

    def describe(self, selection: Selection) -> str:
        return str(selection).replace(" for the ids in ", f" for the {self.ids.summary} in ", 1)

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        return elsewhere


class ScanForIds(ById, Keyspace):
    pass


class KeysOfIds(ById, Listed):
    """With no wildcard, each key can be named."""

    whole = "the possible keys"

    def finish_ids(self, selection: Selection) -> None:
        super().finish_ids(selection)
        ids = sorted(self.ids.lines)
        for template in sorted({pattern.around for pattern in self.ids.patterns}):
            for at in range(0, len(ids), _CHUNK_IDS):
                self.add(template.keys_of(ids[at : at + _CHUNK_IDS]), selection, [])
        self.finish()


def by_id(selection: Selection) -> ById:
    is_literal = all(pattern.is_literal for pattern in selection.id_patterns)
    return KeysOfIds(selection) if is_literal else ScanForIds(selection)
