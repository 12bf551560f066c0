"""The keys that a user lists, in a file or from Python."""

import re
from itertools import islice

from keysweep.errors import FailedError, RefusedError
from keysweep.journal.name_lists import read_names
from keysweep.keys.selection import Selection
from keysweep.sweep import looking
from keysweep.sweep.scope import Scope
from keysweep.sweep.scopes.index import IndexMembers
from keysweep.sweep.scopes.keyspace import Keyspace
from keysweep.sweep.scopes.listed import Listed
from keysweep.sweep.session import Session

_CHUNK = 10_000
_PROBES = 200


class NameFile(Listed):
    whole = "the list"

    def __init__(self, selection: Selection) -> None:
        """Reads all of it at once, so that a bad line stops the run before any change."""
        super().__init__(selection)
        assert selection.keys_from is not None
        names = read_names(selection.keys_from, selection.column)
        while chunk := list(islice(names, _CHUNK)):
            self._add(chunk)
        self._spool.seal()

    @property
    def identity(self) -> str:
        return repr((self.selection.identity, self._spool.digest))

    def open(self, session: Session) -> None:
        """Rows read as names would all be `already gone`, with exit 0 and every key still there."""
        sample = self._spool.sample(_PROBES)
        parts = {part.strip(b' "') for name in sample for part in re.split(b"[,;|]", name)}
        if not (parts := parts.difference(sample, [b""])):
            return
        try:
            facts = looking.facts_of(session, [*sample, *parts], frozenset(), 1.0)
        except FailedError:
            return
        if not any(map(facts.get, sample)) and any(map(facts.get, parts)):
            raise RefusedError(
                "the listed names do not exist, but parts of them do: if the file has columns, "
                "pick one with --column; else remove the spaces or delimiters round the names"
            )


def scope_of(selection: Selection) -> Scope:
    if selection.index is not None:
        return IndexMembers(selection)
    return Keyspace(selection) if selection.keys_from is None else NameFile(selection)
