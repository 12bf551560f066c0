"""Where an unfinished run stands. It holds cursors and counts: no password, pattern or key."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from keysweep.errors import RefusedError
from keysweep.keys.slots import SLOT_COUNT, from_ranges, slot_ranges
from keysweep.spec import options as opt
from keysweep.storage.files import lock_file, open_private, replace_file, state_folder

VERSION = 2
_LISTS = ".lists1"  # with the version of its format
_KEPT_DAYS = 30  # since it was last written

# For each invocation, oldest first: its Unix time, and the share of a node that it covered.
Covered = tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class SavedScan:
    """One scan of one node, and the state of the node that it is good for."""

    run_id: str
    history: str
    slots: int
    cursor: int = 0  # all that came before it has been handled
    cursor_of: str = ""  # the run_id of the server that issued it: this node, or a replica
    handled: frozenset[str] = frozenset()  # digests of keys past the cursor that are done too
    finished: bool = False
    # A scan that starts over meets these keys again, and may succeed, so they are counted here.
    failed: Mapping[str, int] = field(default_factory=dict)
    covered: Covered = ()


def covered_since(covered: Covered) -> int | None:
    """The time since which invocations have covered all of a node between them, if they have."""
    total = 0.0
    for started_at, share in reversed(covered):
        total += share
        if total >= 1 - 1e-9:
            return started_at
    return None


def with_invocation(covered: Covered, started_at: int, share: float) -> Covered:
    """One more invocation, and only those before it whose parts have not been covered again."""
    covered = (*covered, (started_at, share)) if share else covered
    since = covered_since(covered) or 0
    return tuple(each for each in covered if each[0] >= since)


def digest(key: bytes) -> str:
    return hashlib.blake2b(key, digest_size=10).hexdigest()


def id_of(*identity: str) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]


class Checkpoint:
    """The file of one run, and the lock that keeps a second copy of that run out.

    A disk that fails must not stop the run itself, so that only gives `trouble`.
    """

    def __init__(
        self, run_id: str, *, work_id: str = "", job_id: str = "", is_in_use: bool = True
    ) -> None:
        """Runs share a `work_id` if they differ only in their backup file, and a `job_id` if they
        differ only in that and their database. That of a dry run is not in use.
        """
        self.run_id, self.work_id, self.job_id = run_id, work_id, job_id
        self.scans: dict[str, SavedScan] = {}  # as the last invocation left them
        self.settled: dict[str, int] = {}  # what the run has decided
        self.is_kept = False
        self.is_new = False  # this run has made the file
        self.trouble: str | None = None  # a note for the user
        self._folder = state_folder()
        self._is_in_use = is_in_use
        self._lock: ExitStack | None = None

    @property
    def _path(self) -> Path:
        return self._folder / f"{self.run_id}.json"

    @property
    def saved_at(self) -> float:
        """0 if there is no checkpoint."""
        if self._is_in_use:
            with suppress(OSError):
                return os.path.getmtime(self._path)
        return 0.0

    @property
    def has_earlier(self) -> bool:
        return os.path.exists(self._path) or bool(_paths_of({self.work_id}))

    def lock(self, *, resume: bool) -> None:
        """Without this, the lock is taken only when needed, and a second copy has no checkpoint."""
        if self._lock or not self._is_in_use:
            return
        self._is_in_use, lock = False, ExitStack()
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            is_ours = lock.enter_context(lock_file(self._path.with_suffix(".lock")))
        except OSError as error:
            if resume:
                raise opt.RESUME.refusal(self._explain(error)) from None
            self.trouble = f"This run will not be resumable: it {self._explain(error)}."
            return
        if not is_ours:
            lock.close()
            raise RefusedError(
                "the same run is going on in another process; wait for it, or stop it first"
            )
        self._is_in_use, self._lock = True, lock
        if resume:
            for path in [self._path] if self._path.exists() else _paths_of({self.work_id})[:1]:
                self.scans, self.settled = _load(path)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def save(self, scans: Mapping[str, SavedScan], *, even_empty: bool = False) -> None:
        if (scans or even_empty) and self._try_to_lock():
            written = {node: _write_scan(scan) for node, scan in scans.items()}
            about = {"version": VERSION, "work": self.work_id, "job": self.job_id}
            with self._tolerating():
                if not self.is_kept:
                    self.is_new = not self._path.exists()
                    _prune()
                replace_file(
                    self._path, json.dumps({**about, "plan": self.settled, "walks": written})
                )
                self.is_kept = True

    def remove(self) -> None:
        if (self._lock or self.saved_at) and self._try_to_lock():
            with self._tolerating():
                for path in (self._path, self._path.with_suffix(".json.draft")):
                    path.unlink(missing_ok=True)
                self.is_kept = False
        self.unlock()

    def _try_to_lock(self) -> bool:
        with suppress(RefusedError):
            self.lock(resume=False)
        return self._is_in_use

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.trouble = f"{opt.RESUME} may repeat work: this run {self._explain(error)}."

    def _explain(self, error: OSError) -> str:
        return (
            f"cannot write to {self._path.parent} ({error.strerror}); "
            "set KEYSWEEP_STATE_DIR to a folder that it can"
        )


class BegunLists:
    """The digests of the lists that restores of one backup have pushed to, in one database.

    It outlasts the run, so that a restore can be repeated. If it is lost, a later one refuses more.
    """

    def __init__(self, *identity: str) -> None:
        self._path = state_folder() / f"{id_of(*identity)}{_LISTS}"

    def __iter__(self) -> Iterator[str]:
        with suppress(OSError), open(self._path, encoding="latin-1") as file:
            yield from map(str.strip, file)

    def add(self, keys: list[bytes]) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._path, "a", encoding="ascii", opener=open_private) as file:
                if not file.tell():
                    _prune()
                file.write("".join(f"\n{digest(key)}" for key in keys))


def remove_superseded(ids: Set[str]) -> None:
    """The checkpoints of stopped runs, once another has done their work or their whole job."""
    for path in _paths_of(ids):
        Checkpoint(path.stem).remove()


def _prune() -> None:
    oldest = time.time() - _KEPT_DAYS * 86_400
    for path in state_folder().glob("[0-9a-f]" * 24 + ".*"):
        with suppress(OSError):
            if path.stat().st_mtime >= oldest:
                continue
            if path.suffix == ".json":
                Checkpoint(path.stem).remove()
            elif path.suffix == _LISTS:
                path.unlink()


def _paths_of(ids: Set[str]) -> list[Path]:
    """Newest first."""
    if not os.access(folder := state_folder(), os.F_OK):  # most applications never make it
        return []
    found = []
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if file.name.endswith(".json"):
                with suppress(OSError, ValueError, TypeError, KeyError):
                    written_at = file.stat().st_mtime_ns
                    if not ids.isdisjoint(_ids_in(file.path, written_at)):
                        found.append((written_at, Path(file)))
    return [path for _, path in sorted(found, reverse=True)]


@lru_cache(4096)
def _ids_in(path: str, _written_at: int) -> tuple[str, str | None]:
    """Every call that completes asks this of every checkpoint."""
    saved = json.loads(Path(path).read_bytes())
    return saved["work"], saved.get("job")


def _load(path: Path) -> tuple[dict[str, SavedScan], dict[str, int]]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] not in range(1, VERSION + 1):
            raise RefusedError(
                f"the checkpoint {path} is from a newer keysweep; "
                f"upgrade, or start over without {opt.RESUME}"
            )
        scans = {node: _read_scan(scan) for node, scan in saved["walks"].items()}
        return scans, {name: int(value) for name, value in saved["plan"].items()}
    except FileNotFoundError:
        return {}, {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise RefusedError(
            f"the checkpoint {path} cannot be read; start over without {opt.RESUME}"
        ) from None


def _write_scan(scan: SavedScan) -> dict[str, object]:
    return {
        "finished": scan.finished,
        "cursor_of": scan.cursor_of,
        "cursor": str(scan.cursor),  # 64 bits are more than many JSON readers keep
        "handled": sorted(scan.handled),
        "process": scan.run_id,
        "history": scan.history,
        "slots": slot_ranges(scan.slots),
        "failed": dict(scan.failed),
        "covered": scan.covered,
    }


def _read_scan(saved: dict[str, Any]) -> SavedScan:
    cursor = int(saved["cursor"])
    if not 0 <= cursor < 2**64 or not all(0 <= a <= b < SLOT_COUNT for a, b in saved["slots"]):
        raise ValueError
    return SavedScan(
        run_id=str(saved["process"]),
        history=str(saved["history"]),
        slots=from_ranges(saved["slots"]),
        cursor=cursor,
        cursor_of=str(saved["cursor_of"]),
        handled=frozenset(map(str, saved["handled"])),
        finished=saved["finished"] is True,
        covered=tuple((int(at), float(share)) for at, share in saved.get("covered", ())),
        failed={why: int(count) for why, count in saved["failed"].items()},
    )
