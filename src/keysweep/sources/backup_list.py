"""Matching `keys_from` against a backup. Here the file, not a server, shows what a row meant."""

from keysweep.errors import RefusedError
from keysweep.sources.lists import UserList


class BackupList:
    """A row that was misread would restore nothing, and the run would exit 0."""

    def __init__(self, listed: UserList) -> None:
        self.listed = listed
        self._has_unusual = any(group.unusual for group in listed.grouped.groups)

    def pick(self, keys: list[bytes]) -> list[bytes]:
        return [key for key in keys if key in self.listed.spool]

    def see(self, saved: list[bytes]) -> None:
        if self._has_unusual:
            self.listed.grouped.see(saved)

    def check(self, selected: int) -> None:
        """Once the whole backup has been seen, and that many of its keys were selected."""
        if self.listed.spool.count and not selected:
            raise RefusedError(
                "none of the listed keys is in the backup; put a whole key on each line, and "
                "compare them with what `keysweep restore FILE --list` prints"
            )

    def close(self) -> None:
        self.listed.close()
