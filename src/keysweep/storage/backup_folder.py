"""The backup of several databases: a folder with a backup file for each, and a list of them."""

import json
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.storage.backup_writer import require_same_source
from keysweep.storage.checkpoint import id_of
from keysweep.storage.files import replace_file, require_creatable, sync_folder
from keysweep.storage.fingerprint import Fingerprint

VERSION = 1
_CONTENTS = "contents.json"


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
            advice = f", or continue its unfinished run with {opt.RESUME}"
            raise RefusedError(
                f"{self.path} exists, and a backup is never overwritten; "
                f"move it, or name another folder{advice if self.path.is_dir() else ''}"
            )
        elif any(self.path.glob("*.ksb")):
            self._so_far()  # it may refuse

    def require_same_sources(self, servers: Iterable[Fingerprint]) -> None:
        """Before a run is resumed."""
        by_name = {now.server: now for now in servers}
        for saved in self._so_far():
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
            by_file = {each.file: each for each in (*self._so_far(), saved)}.values()
            rows = [{"file": s.file.name, "db": s.db, **s.source.stored()} for s in by_file]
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
            return list(map(self._saved, contents["backups"]))
        except (OSError, ValueError, TypeError, KeyError):
            raise RefusedError(
                f"{self.path} is a folder with no readable {_CONTENTS}, which says where each "
                "backup came from; give one of its backup files instead"
            ) from None

    def _so_far(self) -> list[SavedDatabase]:
        return self.read() if (self.path / _CONTENTS).exists() else []

    def _saved(self, row: dict[str, Any]) -> SavedDatabase:
        file = self.path / Path(row["file"]).name
        return SavedDatabase(file, int(row["db"]), Fingerprint.from_stored(row))
