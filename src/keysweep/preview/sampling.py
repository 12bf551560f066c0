"""Samples of a job's keys, from short, paced, read-only runs."""

import threading
import time
from collections import Counter, defaultdict
from dataclasses import replace

from keysweep.actions.inspecting import Deliver, Inspect
from keysweep.engine.control import Control
from keysweep.engine.job import Actions, Job, no_actions
from keysweep.engine.reporting import Ending
from keysweep.engine.run import run
from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.selection import Selection
from keysweep.keys.where import asking
from keysweep.sources import Sample
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.random_pages import RandomPages
from keysweep.spec import options as opt

_KEPT_BYTES = 4 << 20
_LEAST_KEY_BYTES = _KEPT_BYTES // 10_000  # so at most 10,000 keys are kept, however short
_KEPT_KINDS = 500
_LONG_KEY_BYTES = _KEPT_BYTES // _KEPT_KINDS  # these share one kind, since each kind keeps a key
_LEAST_KEYS_PER_NODE = 500
_ROUND_TRIPS = 4  # for the server's metrics, the first pages, and the checks on their keys
_OPENING_ROUND_TRIPS = 5  # to measure a new connection

_KEYSPACE_SAMPLE = 16_000
_ENOUGH_HITS_SHARE = 1 / 160  # of the sample
_SCANNABLE_KEYS = 300_000  # a database this small is usually scanned whole in the time there is


def run_briefly(job: Job, control: Control, seconds: float) -> Ending:
    """A distant server gets its round trips on top of that time."""
    round_trips = _ROUND_TRIPS if job.target.connections else _ROUND_TRIPS + _OPENING_ROUND_TRIPS
    seconds += round_trips * max((node.link.round_trip_s for node in job.target.nodes), default=0)
    ending = run(replace(job, retries=False), control.child(seconds))
    if ending.failure:
        raise ending.failure
    return ending


def random_keys(job: Job, control: Control, size: int, seconds: float) -> Sample:
    """About `size` keys of any kind. The nodes that answer in time stand in for the others."""
    pages = RandomPages(max(size // len(job.target.nodes), _LEAST_KEYS_PER_NODE))
    nothing = Deliver(lambda keys: None)
    ending = run_briefly(job.side_job(pages, Selection(), lambda node: [nothing]), control, seconds)
    nodes, sampled = len(ending.nodes), pages.nodes_sampled
    weights = {key: weight * nodes / sampled for key, weight in pages.weights().items()}
    return Sample(weights, is_whole=False, is_biased=nodes > 1 and sampled < nodes)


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
    fractions = [node.fraction for node in ending.nodes]
    fraction = sum(fractions) / max(1, len(fractions))
    weights = kept.weights(1 / fraction if fraction and not at_most else 1)
    is_biased = len(fractions) > 1 and not all(fractions)
    return Sample(weights, ending.is_covered, kept.seen.total(), fraction, is_biased)


def facts_of(
    job: Job, control: Control, keys: list[bytes], needs: frozenset[Fact], seconds: float
) -> dict[bytes, Facts | None]:
    """For as many of the keys as there is time for. None: there is no such key."""
    found: dict[bytes, Facts | None] = {}

    def gone(key: bytes) -> None:
        found.setdefault(key, None)  # both nodes of a half-moved slot answer, and one has the key

    unfiltered = Conditions(as_of_ms=job.selection.conditions.as_of_ms)
    inspect = Inspect(needs, unfiltered, found.__setitem__, gone=gone)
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


def sample_of(job: Job, control: Control, until: float, size: int = _KEYSPACE_SAMPLE) -> Sample:
    """`until` is a monotonic time. `size` is for the keyspace."""
    if local := job.source.sample(job.selection):
        return local
    if not job.source.has_keys:
        found, members = first_keys(job, control, (until - time.monotonic()) * 0.4), job.source.size
        return replace(found, examined=int(found.fraction * (members or 0)), total=members)
    return _of_keyspace(replace(job, source=Keyspace()), control, until, size)


def _of_keyspace(job: Job, control: Control, until: float, size: int) -> Sample:
    """Random pages; or a scan, where the database is small or those have too few hits."""
    sizes = [node.keys for node in job.target.nodes]
    total = None if None in sizes else sum(filter(None, sizes))
    drawn = Sample({}, is_whole=False)
    if total is None or total > _KEYSPACE_SAMPLE:
        wanted = max(_KEYSPACE_SAMPLE, min(size, (total or size) // 2))
        drawn = random_keys(job, control, wanted, (until - time.monotonic()) * 0.35)
    with asking(control):
        hits = {key: drawn.weights[key] for key in job.selection.pick(drawn.weights)}
    sample = replace(
        drawn,
        weights=hits,
        examined=len(drawn.weights),
        total=total,
        unchecked=job.selection.conditions.needs,
        others=list(drawn.weights),
    )
    has_enough = len(hits) >= size * _ENOUGH_HITS_SHARE
    if total is not None and total > _SCANNABLE_KEYS and has_enough:
        return sample
    scanned = first_keys(job, control, (until - time.monotonic()) * 0.65)
    if not scanned.is_whole and (has_enough or len(hits) > scanned.seen):
        return sample
    # A cluster is scanned slot by slot, so its first keys have all of a hash tag or none.
    has_tags = drawn.is_biased and not scanned.is_whole and any(b"{" in k for k in scanned.weights)
    return replace(
        scanned,
        is_biased=scanned.is_biased or has_tags,
        examined=max(sample.examined, int(scanned.fraction * (total or 0))),
        total=total,
        unchecked=job.source.unchecked(job.selection),
        others=sample.others,
    )


def why_nothing(job: Job, control: Control, others: list[bytes], until: float) -> list[str]:
    """`others` are keys that exist, if some have been seen."""

    def look(pattern: bytes, count: int) -> list[bytes]:
        if others and pattern == b"*" and job.source.has_keys:
            return others
        wider = replace(job, selection=Selection(pattern))
        seconds = max(0.05, (until - time.monotonic()) * 0.6)
        return list(first_keys(wider, control, seconds, at_most=count).weights)

    return job.source.why_nothing(job.selection, look, other_databases(job))


def other_databases(job: Job) -> list[str]:
    if job.target.topology.access.is_one_of_all:
        return []
    counts: Counter[int] = Counter()
    for node in job.target.nodes:
        counts.update(node.keys_by_database)
    counts.pop(job.target.db, None)
    listed = ", ".join(f"db {db} has {keys:,}" for db, keys in sorted(counts.items())[:8])
    return [f"Other databases hold keys: {listed}. Choose one with {opt.DB}."] if counts else []
