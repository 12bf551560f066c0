"""The keys that a user lists, in a file or from Python."""

from contextlib import closing

from keysweep.engine.scope import Scope
from keysweep.engine.session import Session
from keysweep.keys.selection import Selection
from keysweep.sources.index import IndexMembers
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.list_check import ListCheck
from keysweep.sources.listed import Listed
from keysweep.storage import known_lists
from keysweep.storage.key_lists import KeyList

_CHUNK_KEYS = 10_000
_CHUNK_BYTES = 1 << 20
_DATABASE_PROBES = 100
_DATABASE_PROBE_BYTES = 64 << 10


class NameFile(Listed):
    whole = "the list"

    def __init__(self, selection: Selection) -> None:
        """Reads all of it at once, so that a bad line stops the run before any change."""
        super().__init__(selection)
        self._unwatched = selection
        self._list = KeyList(self.selection)
        self._proven: list[str] = []
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        chunk: list[bytes] = []
        size = 0
        with closing(self._list.keys()) as keys:
            for key in keys:
                chunk.append(key)
                size += len(key)
                if len(chunk) == _CHUNK_KEYS or size >= _CHUNK_BYTES:
                    self._add(chunk)
                    chunk, size = [], 0
        self._add(chunk)
        self._spool.seal()

    @property
    def identity(self) -> str:
        return repr((self.selection.identity, self._spool.digest))

    def open(self, session: Session) -> None:
        self._list.require_database(session.topology.access.db)
        check = ListCheck(session, self._unwatched, self._spool)
        check.forms(self._list.doubtful)
        if not self._list.names_database:
            sample = self._spool.sample(_DATABASE_PROBES, _DATABASE_PROBE_BYTES)
            check.database(sample, self._spool.digest)
        self._proven = check.proven

    def before_change(self) -> None:
        for identity in self._proven:
            known_lists.remember(identity)

    def close(self) -> None:
        self._list.doubtful.close()
        super().close()


def scope_of(selection: Selection) -> Scope:
    if selection.index is not None:
        return IndexMembers(selection)
    return Keyspace(selection) if selection.keys_from is None else NameFile(selection)
