"""For each kind of source: how it is sampled, and why nothing in it may have matched."""

import time
from dataclasses import replace

from keysweep.engine.control import Control
from keysweep.engine.job import Job
from keysweep.keys import hints
from keysweep.keys.glob import escape
from keysweep.keys.selection import Selection
from keysweep.keys.where import asking
from keysweep.preview.sampling import Sample, first_keys, random_keys
from keysweep.sources.backup import Backup
from keysweep.sources.dangling import MemberKeys
from keysweep.sources.keyspace import Keyspace, WholeDatabase
from keysweep.sources.lists import IndexedKeys, Listed
from keysweep.sources.members import Members

_KEYSPACE_SAMPLE = 16_000
_LIST_SAMPLE = 5000
_ENOUGH_HITS_SHARE = 1 / 160  # of the sample
_SCANNABLE_KEYS = 300_000  # a database this small is usually scanned whole in the time there is


def sample_of(job: Job, control: Control, until: float, size: int = _KEYSPACE_SAMPLE) -> Sample:
    """`until` is a monotonic time. `size` is for the keyspace."""
    match job.source:
        case Listed(spool=spool):
            keys = spool.sample(_LIST_SAMPLE)
            return Sample(
                dict.fromkeys(keys, spool.count / max(1, len(keys))),
                is_whole=True,
                examined=len(keys),
                total=spool.count,
                unchecked=job.source.unchecked(job.selection),
            )
        case Backup() as backup:
            distinct = set(backup.sample) if backup.selected else set()
            weights = dict.fromkeys(distinct, backup.selected / max(1, len(distinct)))
            return Sample(weights, is_whole=True, total=backup.saved)
        case Members(size=members):
            found = first_keys(job, control, (until - time.monotonic()) * 0.4)
            return replace(found, examined=int(found.fraction * (members or 0)), total=members)
    return _of_keyspace(replace(job, source=Keyspace()), control, until, size)


def _of_keyspace(job: Job, control: Control, until: float, size: int) -> Sample:
    """Random pages; or a scan, where the database is small or those have too few hits."""
    sizes = [node.keys for node in job.target.nodes]
    total = None if None in sizes else sum(filter(None, sizes))
    drawn = {}
    if total is None or total > _KEYSPACE_SAMPLE:
        wanted = max(_KEYSPACE_SAMPLE, min(size, (total or size) // 2))
        drawn = random_keys(job, control, wanted, (until - time.monotonic()) * 0.35)
    with asking(control):
        hits = {key: drawn[key] for key in job.selection.pick(drawn)}
    sample = Sample(
        hits,
        is_whole=False,
        examined=len(drawn),
        total=total,
        unchecked=job.selection.conditions.needs,
        others=list(drawn),
    )
    has_enough = len(hits) >= size * _ENOUGH_HITS_SHARE
    if total is not None and total > _SCANNABLE_KEYS and has_enough:
        return sample
    scanned = first_keys(job, control, (until - time.monotonic()) * 0.65)
    if not scanned.is_whole and (has_enough or len(hits) > scanned.seen):
        return sample
    return replace(
        scanned,
        examined=max(len(drawn), int(scanned.fraction * (total or 0))),
        total=total,
        unchecked=job.source.unchecked(job.selection),
        others=sample.others,
    )


def why_nothing(job: Job, control: Control, others: list[bytes], until: float) -> list[str]:
    """`others` are keys that exist, if some have been seen."""

    def some(pattern: bytes, count: int, seconds: float) -> list[bytes]:
        wider = replace(job, selection=Selection(pattern))
        return list(first_keys(wider, control, max(0.05, seconds), at_most=count).weights)

    selection = job.selection
    match job.source:
        case WholeDatabase():
            return other_databases(job)
        case MemberKeys():
            return []  # an index in which nothing dangles is as it should be
        case Listed() as listed if listed.spool.count:
            filters = " and passes the filters" if selection.conditions.needs else ""
            return [f"None of the keys that were sampled exists{filters}.", *other_databases(job)]
        case IndexedKeys() as index if not index.members.collection:
            return []  # a note says that there is no such key
        case Listed(given=0):
            return [f"{job.source.whole.capitalize()} is empty."]
        case Listed():
            return [f"No key in {job.source.whole} matches the patterns, which only narrow it."]
        case Backup() as backup:
            return hints.near_misses(selection, backup.first_keys) if backup.saved else []
        case Members():
            return hints.near_misses(selection, some(b"*", 2000, 0.3))
    keys = others or some(b"*", _KEYSPACE_SAMPLE, (until - time.monotonic()) * 0.6)
    if start := selection.globs[0].prefix[:200]:  # such keys may be too rare for the sample
        keys = keys + some(b"*" + escape(start) + b"*", 200, (until - time.monotonic()) * 0.6)
    return hints.near_misses(selection, keys) + other_databases(job)


def other_databases(job: Job) -> list[str]:
    if job.target.topology.access.is_one_of_all:
        return []
    counts: dict[int, int] = {}
    for node in job.target.nodes:
        for db, keys in node.keys_by_database.items():
            counts[db] = counts.get(db, 0) + keys
    counts.pop(job.target.db, None)
    listed = ", ".join(f"db {db} has {keys:,}" for db, keys in sorted(counts.items())[:8])
    return [f"Other databases hold keys: {listed}. Choose one with -n."] if counts else []
