"""The backup of several databases: a folder with a backup file for each, and a list of them."""

import json
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.storage.backup_writer import require_same_source
from keysweep.storage.checkpoint import id_of
from keysweep.storage.files import replace_file, require_creatable, sync_folder
from keysweep.storage.fingerprint import Fingerprint

VERSION = 1
_CONTENTS = "contents.json"
_OF_SOURCE = ("server", "cluster", "nodes", "ids")


@dataclass(frozen=True)
class SavedDatabase:
    file: Path
    db: int
    source: Fingerprint


class BackupFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()

    def file_for(self, server: str, db: int) -> Path:
        name = re.sub(r"[^\w.]+", "-", server, flags=re.ASCII).strip("-.")[:80]
        return self.path / f"{name}-{id_of(server)[:6]}-db{db}.ksb"

    def check(self, *, resume: bool) -> None:
        """Refuse early, and without making anything."""
        if not os.path.lexists(self.path):
            require_creatable(self.path)
        elif not (resume and self.path.is_dir()):
            advice = (
                f", or continue its unfinished run with {opt.RESUME}" if self.path.is_dir() else ""
            )
            raise RefusedError(
                f"{self.path} exists, and a backup is never overwritten; "
                f"move it, or name another folder{advice}"
            )
        elif any(self.path.glob("*.ksb")) and (self.path / _CONTENTS).exists():
            self.read()

    def require_same_sources(self, servers: Iterable[Fingerprint]) -> None:
        """Before a run is resumed."""
        by_name = {now.server: now for now in servers}
        for saved in self.read() if (self.path / _CONTENTS).exists() else ():
            if now := by_name.get(saved.source.server):
                require_same_source(self.path, saved.source, now)

    def make(self) -> None:
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            sync_folder(self.path.parent)
        except OSError as error:
            raise RefusedError(f"cannot make {self.path}: {error.strerror}") from None

    def add(self, saved: SavedDatabase) -> None:
        """Before any key of that database changes. The list lets a restore notice a lost file."""
        with self._lock:
            earlier = self.read() if (self.path / _CONTENTS).exists() else []
            rows = [
                {"file": each.file.name, "db": each.db}
                | {name: getattr(each.source.shortened(), name) for name in _OF_SOURCE}
                for each in {each.file: each for each in (*earlier, saved)}.values()
            ]
            try:
                contents = json.dumps({"version": VERSION, "backups": rows}, indent=1)
                replace_file(self.path / _CONTENTS, contents)
                sync_folder(self.path)
            except OSError as error:
                raise RefusedError(f"cannot write in {self.path}: {error.strerror}") from None

    def read(self) -> list[SavedDatabase]:
        try:
            contents = json.loads((self.path / _CONTENTS).read_bytes())
            if contents["version"] > VERSION:
                raise RefusedError(f"{self.path} is from a newer keysweep; upgrade to read it")
            return [self._saved(**row) for row in contents["backups"]]
        except (OSError, ValueError, TypeError, KeyError):
            raise RefusedError(
                f"{self.path} is a folder with no readable {_CONTENTS}, which says where each "
                "backup came from; give one of its backup files instead"
            ) from None

    def _saved(
        self, file: str, db: int, server: str, cluster: bool, nodes: list[str], ids: list[str]
    ) -> SavedDatabase:
        source = Fingerprint(server=str(server), cluster=cluster, nodes=(*nodes,), ids=(*ids,))
        return SavedDatabase(self.path / Path(file).name, int(db), source)
