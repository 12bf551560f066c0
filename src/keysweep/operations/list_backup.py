"""`keysweep.list_backup`."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

from keysweep.engine.control import Control, StoppedError
from keysweep.engine.events import Result
from keysweep.errors import IncompleteError, RefusedError
from keysweep.keys.selection import Selection, as_selection
from keysweep.operations.hooks import Hooks, require_instance
from keysweep.operations.steps.backups import choose_backup
from keysweep.sources.backup import Backup
from keysweep.storage.backup_format import Kind


@dataclass(frozen=True, kw_only=True)
class BackupSummary:
    kind: Kind  # "values" from delete, "ttls" from expire or persist, or "members"
    server: str  # its product, version and address
    db: int
    created: datetime
    saved: int  # keys or members, selected or not
    selected: int
    members_of: bytes | None  # the key that members were taken out of, or the keys' index


def list_backup(
    backup: str | os.PathLike[str],
    selection: str | bytes | Selection = "*",
    *,
    hooks: Hooks | None = None,
) -> "BackupListing":
    """The selected keys or members that a backup holds, each once. It needs no server."""
    require_instance("hooks", hooks, Hooks)
    if hooks:
        hooks.require_only("cancel")
    return BackupListing(backup, as_selection(selection), hooks or Hooks())


class BackupListing:
    """Nothing is opened until it is read, and each reading checks the whole file anew."""

    def __init__(self, path: str | os.PathLike[str], selection: Selection, hooks: Hooks) -> None:
        self.summary: BackupSummary | None = None  # from the first page on
        self.result: Result | None = None  # of the last reading that ran to its end
        self._path = path
        self._selection = selection
        self._hooks = hooks

    def __iter__(self) -> Iterator[bytes]:
        """After the last key that is intact, it raises IncompleteError if the file is damaged."""
        for page in self.pages():
            yield from page
        assert self.result is not None
        if self.result.status != "complete" and not self.result.cancelled:
            raise IncompleteError(self.result.reason)

    def pages(self) -> Generator[list[bytes], None, None]:
        """The keys in lists. The first is empty, and comes when `summary` is known."""
        self.summary = self.result = None
        if os.path.isdir(self._path):
            raise RefusedError(
                f"{self._path} holds a backup for each database; give one of its files"
            )
        control, listed = Control(self._hooks.cancel), 0
        chosen, backup = choose_backup(self._path, self._selection)
        with closing(chosen):
            try:
                backup.read(chosen.selection, 0, control.raise_if_stopped)
                self.summary = _summary(backup)
                yield []
                for page in backup.selected_keys(chosen.selection):
                    control.raise_if_stopped()
                    listed += len(page)
                    yield page
                reason, cancelled = backup.damage, False
            except StoppedError as error:
                reason, cancelled = str(error), True
        self.result = Result(
            status="incomplete" if reason else "complete",
            reason=reason,
            cancelled=cancelled,
            matched=listed,
            skipped={"listed": listed} if listed else {},
            seconds=control.elapsed_s,
        )


def _summary(backup: Backup) -> BackupSummary:
    header = backup.file.header
    return BackupSummary(
        kind=header.kind,
        server=header.server,
        db=header.db,
        created=backup.created,
        saved=backup.saved,
        selected=backup.selected,
        members_of=backup.container.key if backup.container else backup.index,
    )
