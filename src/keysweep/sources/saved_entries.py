"""The keys in a backup of entries. Each stands for all that was taken out of it."""

import random
from collections.abc import Callable, Iterator

from keysweep.client.node import Node
from keysweep.keys.selection import Selection
from keysweep.sources import Reader, Sample
from keysweep.sources.backup import Backup
from keysweep.sources.lists import Listed, UserList
from keysweep.storage.backup_entries import SavedEntries
from keysweep.storage.backup_reader import BackupFile

_SAMPLE_KEYS = 5000


class EntriesBackup(Backup):
    """The selection is of its keys, and the counts are of their entries."""

    def __init__(self, file: BackupFile, listed: UserList | None) -> None:
        super().__init__(file, listed, None)
        self.entries, self._keys = SavedEntries(), Listed()
        self._counts: dict[bytes, int] = {}  # of the sampled keys
        self._selected_keys = 0

    @property
    def unselected(self) -> dict[str, int]:
        if not (listed := self.listed):
            return {}
        return listed.unselected | {"not in the backup": listed.spool.count - self._selected_keys}

    def read(self, selection: Selection, slack_ms: int, check: Callable[[], None]) -> None:
        self.file.reopen()
        for _, frame in self.file.frames():
            check()
            self.entries.add(frame)
        self.entries.finish()
        for counts in self.entries.keys():  # noqa: SIM118
            check()
            self.first_keys = self.first_keys or list(counts)
            picked = self._pick(list(counts), selection)
            self._keys.spool.add(picked)
            if self.listed:
                self.listed.grouped.see(list(counts))
            self.saved += sum(counts.values())
            self.selected += sum(map(counts.__getitem__, picked))
            self._selected_keys += len(picked)
            for key in picked:  # about as many from each later page, so the sample grows slowly
                if random.random() * self._selected_keys < _SAMPLE_KEYS:
                    self._counts[key] = counts[key]
        self._keys.spool.sort()
        self.sampled = list(self._counts)
        self._require_listed()

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        return self._keys.reader(node, slots, selection)

    def sample(self, selection: Selection) -> Sample:
        scale = self.selected / max(1, sum(self._counts.values()))
        weights = {key: count * scale for key, count in self._counts.items()}
        return Sample(weights, is_whole=True, total=self.saved)

    def selected_keys(self, selection: Selection) -> Iterator[list[bytes]]:
        return (self._pick(list(counts), selection) for counts in self.entries.keys())  # noqa: SIM118

    def close(self) -> None:
        super().close()
        self.entries.close()
        self._keys.close()
