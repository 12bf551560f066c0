"""Short, paced, read-only runs, each bounded in time."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from keysweep.actions.inspecting import Deliver, Inspect
from keysweep.engine.control import Control
from keysweep.engine.job import Actions, Job, no_actions
from keysweep.engine.reporting import Ending
from keysweep.engine.run import run
from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.selection import Selection
from keysweep.sources.random_pages import RandomPages

_KEPT_BYTES = 4 << 20
_LEAST_KEY_BYTES = _KEPT_BYTES // 10_000  # so at most 10,000 keys are kept, however short
_KEPT_KINDS = 500
_LONG_KEY_BYTES = _KEPT_BYTES // _KEPT_KINDS  # these share one kind, since each kind keeps a key
_LEAST_KEYS_PER_NODE = 500
_ROUND_TRIPS = 4  # for the server's metrics, the first pages, and the checks on their keys
_OPENING_ROUND_TRIPS = 5  # to measure a new connection


@dataclass(frozen=True)
class Sample:
    """Some of the keys that a job's patterns select."""

    weights: dict[bytes, float]  # keys, each with the number that it stands for
    is_whole: bool  # the weights add up to the exact count
    seen: int = 0  # matches that were really seen
    fraction: float = 1.0  # of the source that was read
    examined: int = 0  # keys of any kind
    total: int | None = None  # keys in the source, selected or not
    unchecked: frozenset[Fact] = frozenset()  # facts that may yet rule these keys out
    others: list[bytes] = field(default_factory=list)  # some keys that exist, selected or not


def run_briefly(job: Job, control: Control, seconds: float) -> Ending:
    """A distant server gets its round trips on top of that time."""
    round_trips = _ROUND_TRIPS if job.target.connections else _ROUND_TRIPS + _OPENING_ROUND_TRIPS
    seconds += round_trips * max((node.link.round_trip_s for node in job.target.nodes), default=0)
    ending = run(replace(job, retries=False), control.child(seconds))
    if ending.failure:
        raise ending.failure
    return ending


def random_keys(job: Job, control: Control, size: int, seconds: float) -> dict[bytes, float]:
    """About `size` keys of any kind, each with the number of keys that it stands for."""
    pages = RandomPages(max(size // len(job.target.nodes), _LEAST_KEYS_PER_NODE))
    nothing = Deliver(lambda keys: None)
    run_briefly(job.side_job(pages, Selection(), lambda node: [nothing]), control, seconds)
    return pages.weights()


def first_keys(
    job: Job,
    control: Control,
    seconds: float,
    *,
    at_most: int | None = None,
    checks: Actions = no_actions,
) -> Sample:
    """The start of the job's source, or all of it if there is time."""
    kept = _KeptKeys(min(len(glob.prefix) for glob in job.selection.globs) + 1)
    listing = job.side_job(job.source, job.selection, checks).listing(kept.add)
    ending = run_briefly(
        replace(listing, pace=replace(listing.pace, max_keys=at_most)), control, seconds
    )
    fractions = [node.fraction for node in ending.result.nodes]
    fraction = sum(fractions) / max(1, len(fractions))
    weights = kept.weights(1 / fraction if fraction and not at_most else 1)
    return Sample(weights, is_whole=ending.is_covered, seen=kept.seen.total(), fraction=fraction)


def facts_of(
    job: Job, control: Control, keys: list[bytes], needs: frozenset[Fact], seconds: float
) -> dict[bytes, Facts | None]:
    """For as many of the keys as there is time for. None: there is no such key."""
    found: dict[bytes, Facts | None] = {}

    def gone(key: bytes) -> None:
        found.setdefault(key, None)  # both nodes of a half-moved slot answer, and one has the key

    inspect = Inspect(needs, Conditions(), found.__setitem__, gone=gone)
    if keys:
        run_briefly(job.on_keys(keys, lambda node: [inspect]), control, seconds)
    return found


def try_checks(
    job: Job, control: Control, keys: list[bytes], checks: Actions, seconds: float
) -> Ending:
    """What the checks make of as many of the keys as there is time for."""
    return run_briefly(job.on_keys(keys, checks).listing(lambda keys: None), control, seconds)


class _KeptKeys:
    """Every n-th key of each kind, since the first ones are those that an earlier run has changed.

    A kind is the next byte after the pattern's literal start. Keeping some of each kind is how one
    `sessions_index` stays visible among a million `session:` keys.
    """

    def __init__(self, depth: int) -> None:
        self.seen: Counter[bytes] = Counter()
        self._depth = depth
        self._kept: dict[bytes, list[bytes]] = defaultdict(list)
        self._strides: dict[bytes, int] = {}
        self._bytes: Counter[bytes] = Counter()  # of the kept keys, by kind
        self._lock = threading.Lock()

    def add(self, keys: list[bytes]) -> None:
        seen, kept, strides = self.seen, self._kept, self._strides
        with self._lock:
            for key in keys:
                kind = key[: self._depth]
                if len(key) > _LONG_KEY_BYTES or (kind not in kept and len(kept) >= _KEPT_KINDS):
                    kind = b""
                if seen[kind] % strides.setdefault(kind, 1) == 0:
                    kept[kind].append(key)
                    self._bytes[kind] += max(len(key), _LEAST_KEY_BYTES)
                seen[kind] += 1
            while self._bytes.total() > _KEPT_BYTES and self._halve_the_largest_kind():
                pass

    def _halve_the_largest_kind(self) -> bool:
        kind = next((k for k, _ in self._bytes.most_common() if len(self._kept[k]) > 1), None)
        if kind is None:
            return False
        del self._kept[kind][1::2]
        self._strides[kind] *= 2
        self._bytes[kind] = sum(max(len(key), _LEAST_KEY_BYTES) for key in self._kept[kind])
        return True

    def weights(self, scale: float) -> dict[bytes, float]:
        kinds = self._kept.items()
        return {key: scale * self.seen[kind] / len(keys) for kind, keys in kinds for key in keys}
