"""Where an unfinished run stands. It holds cursors and counts: no password, pattern or key."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from keysweep.errors import RefusedError
from keysweep.keys.slots import SLOT_COUNT, from_ranges, slot_ranges
from keysweep.storage.files import replace_file, state_folder
from keysweep.storage.locks import lock_file

VERSION = 2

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
    """The file of one run, and the lock that keeps a second copy of that run out."""

    def __init__(self, run_id: str, work_id: str = "", job_id: str = "") -> None:
        """Runs share a `work_id` if they differ only in their backup file, and a `job_id` if they
        differ only in that and their database.
        """
        self.run_id = run_id
        self.path = state_folder() / f"{run_id}.json"
        self._work_id, self._job_id = work_id, job_id

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises OSError where the state folder cannot be written."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_file(self.path.with_suffix(".lock")) as is_ours:
            if not is_ours:
                raise RefusedError(
                    "the same run is going on in another process; wait for it, or stop it first"
                )
            yield

    def load(self) -> tuple[dict[str, SavedScan], dict[str, int]]:
        """The scans by node, and what the run had settled on; none if there is no such run."""
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["version"] not in range(1, VERSION + 1):
                raise RefusedError(
                    f"the checkpoint {self.path} is from a newer keysweep; "
                    "upgrade, or start over without --resume"
                )
            scans = {node: _read_scan(scan) for node, scan in saved["walks"].items()}
            return scans, {name: int(value) for name, value in saved["plan"].items()}
        except FileNotFoundError:
            return {}, {}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise RefusedError(
                f"the checkpoint {self.path} cannot be read; start over without --resume"
            ) from None

    def save(self, scans: Mapping[str, SavedScan], plan: Mapping[str, int]) -> None:
        written = {node: _write_scan(scan) for node, scan in scans.items()}
        about = {"version": VERSION, "work": self._work_id, "job": self._job_id}
        replace_file(self.path, json.dumps({**about, "plan": plan, "walks": written}))

    def remove(self) -> None:
        for path in (self.path, self.path.with_suffix(".json.draft")):
            path.unlink(missing_ok=True)

    def of_same_work(self) -> Iterator["Checkpoint"]:
        """Those that differ only in their backup file, newest first."""
        return _checkpoints_of({self._work_id})


def remove_superseded(ids: Set[str]) -> None:
    """The checkpoints of stopped runs, once another has done their work or their whole job."""
    for other in _checkpoints_of(ids):
        with suppress(OSError, RefusedError), other.locked():
            other.remove()


def _checkpoints_of(ids: Set[str]) -> Iterator[Checkpoint]:
    found = []
    with suppress(OSError):
        for path in state_folder().glob("*.json"):
            with suppress(OSError, ValueError, TypeError, KeyError):
                saved = json.loads(path.read_bytes())
                if saved["work"] in ids or saved["job"] in ids:
                    found.append((path.stat().st_mtime, path.stem))
    return (Checkpoint(run_id) for _, run_id in sorted(found, reverse=True))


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
