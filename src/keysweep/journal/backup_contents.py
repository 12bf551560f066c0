"""What a backup says about each key, once its repeated and withdrawn records are resolved."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing

from keysweep.journal.backup_format import Record
from keysweep.journal.backup_reader import BackupFile
from keysweep.journal.scratch import scratch_database, scratch_errors


class Contents:
    """Reads the whole file once. It keeps only the names that occur twice, and few do."""

    def __init__(self, file: BackupFile, on_frame: Callable[[list[Record]], None]) -> None:
        self._file = file
        self.offsets = array("Q")
        with scratch_errors(), closing(scratch_database()) as database:
            database.execute("CREATE TABLE hashes (hash INTEGER)")
            for offset, records in file.frames():
                self.offsets.append(offset)
                hashes = [(hash(record.name),) for record in records]
                database.executemany("INSERT INTO hashes VALUES (?)", hashes)
                on_frame(records)
            twice = database.execute("SELECT hash FROM hashes GROUP BY hash HAVING count(*) > 1")
            self._repeated = {hash for (hash,) in twice}
        self._winners: dict[int, Record] = {}  # by ticket; without the payload, for values
        self.overruled: list[bytes] = []  # the name of each record that is not to be restored
        if self._repeated:
            self._resolve()

    def records(self, offset: int) -> list[Record]:
        """Those of one frame that are to be restored."""
        records = self._file.frame(offset)
        if not self._repeated:
            return [record for record in records if record.payload]
        kept = []
        for record in records:
            if hash(record.name) not in self._repeated:
                kept.append(record)
            elif winner := self._winners.get(record.ticket):
                kept.append(winner if self._is_of_deadlines and record.payload else record)
        return [record for record in kept if record.payload]

    @property
    def _is_of_deadlines(self) -> bool:
        return self._file.header.kind == "deadlines"

    def _resolve(self) -> None:
        standing: dict[bytes, dict[int, Record]] = defaultdict(dict)
        for offset in self.offsets:
            for record in self._file.frame(offset):
                if hash(record.name) not in self._repeated:
                    continue
                if record.payload:
                    light = record if self._is_of_deadlines else record._replace(payload=b"")
                    standing[record.name][record.ticket] = light
                elif standing[record.name].pop(record.ticket, None):
                    self.overruled.append(record.name)
        for name, by_ticket in standing.items():
            if records := list(by_ticket.values()):
                self.overruled += [name] * (len(records) - 1)
                winner = _chained(records) if self._is_of_deadlines else records[-1]
                self._winners[winner.ticket] = winner


def _chained(records: list[Record]) -> Record:
    """A repeated step saves the deadline that the run itself had set. Go back before all those."""
    first = records[0]
    for record in records[1:]:
        if b"%d" % record.deadline_ms in first.payload.split(b","):
            first = first._replace(payload=first.payload + b"," + record.payload)
        else:
            first = record
    return first
