"""Short, paced, read-only looks at the keyspace, each bounded in time."""

import threading
import time
from collections import Counter
from dataclasses import dataclass

from keysweep.errors import FailedError
from keysweep.journal.checkpoint import Walk
from keysweep.keys.selection import Selection
from keysweep.pace.quota import Quota
from keysweep.server.info import Info, info_commands
from keysweep.server.link import UnavailableError
from keysweep.sweep.actions import Listing, Measure
from keysweep.sweep.channel import Channel
from keysweep.sweep.listing import listing_job
from keysweep.sweep.run import Run
from keysweep.sweep.sampling import RandomPages
from keysweep.sweep.session import Session
from keysweep.sweep.shard import Job
from keysweep.sweep.sources import KnownNames, Source

_KEPT_NAMES = 5000
_KEPT_PER_KIND = 20
_FREEING_S = 1.0


@dataclass(frozen=True)
class Sighting:
    weights: dict[bytes, float]  # names, each with the number of keys that it stands for
    count: int  # of the matches that were really seen
    fraction: float  # of the keyspace that was walked
    is_whole: bool


def sample(session: Session, size: int, seconds: float) -> dict[bytes, float]:
    """About `size` names of any kind, each with the number of keys that it stands for."""
    samplers: list[RandomPages] = []
    per_node = max(size // len(session.survey.nodes), 500)

    def source(channel: Channel, walk: Walk) -> Source:
        sampler = RandomPages(channel.cursors, walk.slots, channel.node.keys, per_node)
        samplers.append(sampler)
        return sampler

    _glance(session, Job(source, lambda node: Listing(list, lambda names: None)), seconds)
    return {name: weight for sampler in samplers for name, weight in sampler.weights().items()}


def walk_briefly(
    session: Session, selection: Selection, seconds: float, *, at_most: int | None = None
) -> Sighting:
    """The start of a walk, or all of it if there is time."""
    # Past the first names, keep a few for each next byte after the pattern's literal start: that
    # is how one `sessions_index` stays visible among a million `session:` keys.
    depth = min(len(glob.prefix) for glob in selection.globs) + 1
    seen: Counter[bytes] = Counter()
    kept: dict[bytes, list[bytes]] = {}
    lock = threading.Lock()

    def keep(names: list[bytes]) -> None:
        with lock:
            has_room = seen.total() < _KEPT_NAMES
            for name in names:
                kind = name[:depth]
                if kind not in kept and len(kept) >= _KEPT_NAMES:
                    kind = b""
                seen[kind] += 1
                if len(members := kept.setdefault(kind, [])) < _KEPT_PER_KIND or has_room:
                    members.append(name)

    with listing_job(selection, keep) as job:
        run = _glance(session, job, seconds, at_most)
    fractions = [shard.report().fraction for shard in run.shards.values()]
    return Sighting(
        {name: seen[kind] / len(names) for kind, names in kept.items() for name in names},
        seen.total(),
        sum(fractions) / max(1, len(fractions)),
        run.is_complete,
    )


def measure(session: Session, names: list[bytes], seconds: float) -> dict[bytes, tuple[str, int]]:
    """The type and size of as many of the names as time and the server's ACL allow."""
    found: dict[bytes, tuple[str, int]] = {}
    job = Job(lambda channel, walk: KnownNames(names), lambda node: Measure(found))
    try:
        _glance(session, job, seconds)
    except FailedError:
        session.note("TYPE or MEMORY USAGE is not available, so big keys cannot be pointed out.")
    return found


def settled_memory(session: Session) -> dict[str, int | None]:
    """Used memory by server process, once big values have had a moment to be freed."""
    used: dict[str, int | None] = {}
    deadline = time.monotonic() + _FREEING_S
    for channel in session.channels:
        while channel.node.is_primary and channel.node.info:
            try:
                info = Info(channel.link.ask_until(session.stop.reason, info_commands("memory")))
            except UnavailableError:
                break
            used[channel.node.process] = info.number("used_memory")
            is_settled = not info.number("lazyfree_pending_objects")
            if is_settled or time.monotonic() > deadline or session.stop.reason():
                break
            time.sleep(_FREEING_S / 20)
    return used


def _glance(session: Session, job: Job, seconds: float, at_most: int | None = None) -> Run:
    run = Run(session, job, Quota(None, at_most, time.monotonic()), session.stop.within(seconds))
    run.glance()
    if run.failure:
        raise run.failure
    return run
