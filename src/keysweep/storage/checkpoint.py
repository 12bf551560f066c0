"""Where an unfinished run stands. It holds cursors and counts: no password, pattern or name."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from keysweep.errors import RefusedError
from keysweep.keys.slots import SLOT_COUNT, from_ranges, slot_ranges

VERSION = 2


@dataclass
class Walk:
    """One pass over one node, and the state of the node that it is good for."""

    run_id: str
    history: str
    slots: int
    cursor: int = 0  # all that came before it has been handled
    cursor_of: str = ""  # the process that issued it: this node's, or a replica's
    handled: frozenset[str] = frozenset()  # digests of names past the cursor that are done too
    finished: bool = False
    # A scan that starts over meets these keys again, and may succeed, so they are counted here.
    failed: Counter[str] = field(default_factory=Counter)
    # For each invocation, oldest first: its Unix time, and the share of the node that it covered.
    covered: tuple[tuple[int, float], ...] = ()


def digest(name: bytes) -> str:
    return hashlib.blake2b(name, digest_size=10).hexdigest()


def id_of(*identity: str) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]


class Checkpoint:
    """The file of one run, and the lock that keeps a second copy of that run out."""

    def __init__(self, run_id: str, work_id: str = "") -> None:
        """Runs share a `work_id` if they differ only in their backup file."""
        folder = os.environ.get("KEYSWEEP_STATE_DIR") or platformdirs.user_state_dir("keysweep")
        self.run_id = run_id
        self.path = Path(folder, f"{run_id}.json")
        self._work_id = work_id
        self._lock = filelock.FileLock(self.path.with_suffix(".lock"), mode=0o600)

    def lock(self) -> None:
        """Raises OSError where the state folder cannot be written."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RefusedError(
                "the same run is going on in another process; wait for it, or stop it first"
            ) from None

    def unlock(self) -> None:
        if self._lock.is_locked:
            if os.name == "posix":  # filelock notices a file that was unlinked under it
                Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()

    def load(self) -> tuple[dict[str, Walk], dict[str, int]]:
        """The walks by node, and what the run had settled on; none if there is no such run."""
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["version"] not in range(1, VERSION + 1):
                raise RefusedError(
                    f"the checkpoint {self.path} is from a newer keysweep; "
                    "upgrade, or start over without --resume"
                )
            walks = {node: _read_walk(walk) for node, walk in saved["walks"].items()}
            return walks, {name: int(value) for name, value in saved["plan"].items()}
        except FileNotFoundError:
            return {}, {}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise RefusedError(
                f"the checkpoint {self.path} cannot be read; start over without --resume"
            ) from None

    def save(self, walks: Mapping[str, Walk], plan: Mapping[str, int]) -> None:
        written = {node: _write_walk(walk) for node, walk in walks.items()}
        saved = {"version": VERSION, "work": self._work_id, "plan": plan, "walks": written}
        draft = self.path.with_suffix(".draft")
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(saved, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def remove(self) -> None:
        for path in (self.path, self.path.with_suffix(".draft")):
            path.unlink(missing_ok=True)

    def remove_superseded(self) -> None:
        """Those of stopped runs that this one has done the work of."""
        for path in self.path.parent.glob("*.json"):
            with suppress(OSError, ValueError, TypeError, KeyError, RefusedError):
                if json.loads(path.read_bytes())["work"] == self._work_id:
                    other = Checkpoint(path.stem)
                    other.lock()
                    try:
                        other.remove()
                    finally:
                        other.unlock()


def _write_walk(walk: Walk) -> dict[str, object]:
    # The walk goes on meanwhile. In this order, what is read later is never the older.
    return {
        "finished": walk.finished,
        "cursor_of": walk.cursor_of,
        "cursor": str(walk.cursor),  # 64 bits are more than many JSON readers keep
        "handled": sorted(walk.handled),
        "process": walk.run_id,
        "history": walk.history,
        "slots": slot_ranges(walk.slots),
        "failed": dict(walk.failed),
        "covered": walk.covered,
    }


def _read_walk(saved: dict[str, Any]) -> Walk:
    cursor = int(saved["cursor"])
    if not 0 <= cursor < 2**64 or not all(0 <= a <= b < SLOT_COUNT for a, b in saved["slots"]):
        raise ValueError
    return Walk(
        run_id=str(saved["process"]),
        history=str(saved["history"]),
        slots=from_ranges(saved["slots"]),
        cursor=cursor,
        cursor_of=str(saved["cursor_of"]),
        handled=frozenset(map(str, saved["handled"])),
        finished=saved["finished"] is True,
        covered=tuple((int(at), float(share)) for at, share in saved.get("covered", ())),
        failed=Counter({why: int(count) for why, count in saved["failed"].items()}),
    )
