"""Short, paced, read-only looks at the keyspace, each bounded in time."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from keysweep.actions.looking import Inspect, Listing
from keysweep.client.info import Info, info_commands
from keysweep.client.link import UnavailableError
from keysweep.engine.channel import Channel
from keysweep.engine.events import CountFields, total
from keysweep.engine.listing import Checks, listing_job, no_checks
from keysweep.engine.run import Run
from keysweep.engine.sampling import RandomPages
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.engine.sources import KnownNames, Source
from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.slots import ALL_SLOTS, each_slot, slot_of
from keysweep.pace.quota import Quota
from keysweep.storage.checkpoint import Walk

_KEPT_NAMES = 10_000
_KEPT_BYTES = 4 << 20
_KEPT_PER_KIND = 20
_FREEING_S = 1.0


def sample(session: Session, size: int, seconds: float) -> dict[bytes, float]:
    """About `size` names of any kind, each with the number of keys that it stands for."""
    samplers: list[RandomPages] = []
    per_node = max(size // len(session.snapshot.nodes), 500)

    def source(channel: Channel, walk: Walk) -> Source:
        sampler = RandomPages(channel.cursors, walk.slots, channel.node.keys, per_node)
        samplers.append(sampler)
        return sampler

    _glance(
        session,
        Job(source, lambda node: [Listing(list, lambda names: None)], session.slots),
        seconds,
    )
    return {name: weight for sampler in samplers for name, weight in sampler.weights().items()}


def walk_briefly(
    session: Session,
    scope: Scope,
    seconds: float,
    *,
    at_most: int | None = None,
    checks: Checks = no_checks,
) -> Sighting:
    """The start of a walk, or all of it if there is time."""
    # A kind is the next byte after the pattern's literal start. Keeping some of each kind is
    # how one `sessions_index` stays visible among a million `session:` keys.
    depth = min(len(glob.prefix) for glob in scope.selection.globs) + 1
    seen: Counter[bytes] = Counter()
    kept: dict[bytes, list[bytes]] = defaultdict(list)
    strides: dict[bytes, int] = {}
    lock = threading.Lock()
    seen_bytes = 0

    def keep(names: list[bytes]) -> None:
        """Every n-th of each kind: the first ones are those that an earlier run has changed."""
        nonlocal seen_bytes
        with lock:
            seen_bytes += sum(map(len, names))
            room = min(
                _KEPT_NAMES, 1 + _KEPT_BYTES * (seen.total() + len(names)) // (seen_bytes or 1)
            )
            most = max(min(room, _KEPT_PER_KIND), room // max(1, len(kept)))
            for name in names:
                kind = name[:depth]
                if kind not in kept and len(kept) >= room // _KEPT_PER_KIND:
                    kind = b""
                if seen[kind] % strides.setdefault(kind, 1) == 0:
                    kept[kind].append(name)
                seen[kind] += 1
            for kind, members in kept.items() if seen.total() > room else ():
                while len(members) > most:
                    del members[1::2]
                    strides[kind] *= 2

    with listing_job(scope, checks, keep) as job:
        run = _glance(session, job, seconds, at_most)
    fractions = [shard.report().fraction for shard in run.shards.values()]
    fraction = sum(fractions) / max(1, len(fractions))
    scale = 1 / fraction if fraction and not at_most else 1
    return Sighting(
        {name: scale * seen[kind] / len(names) for kind, names in kept.items() for name in names},
        is_whole=run.is_complete,
        seen=seen.total(),
        fraction=fraction,
    )


def facts_of(
    session: Session, names: list[bytes], needs: frozenset[Fact], seconds: float
) -> dict[bytes, Facts | None]:
    """For as many of the names as there is time for. None: there is no such key."""
    found: dict[bytes, Facts | None] = {}
    inspect = Inspect(
        needs, Conditions(), found.__setitem__, gone=lambda n: found.update({n: None})
    )
    if names:
        job = Job(of_own_slots(names), lambda node: [inspect], session.slots)
        _glance(session, job, seconds)
    return found


def rehearse(session: Session, names: list[bytes], checks: Checks, seconds: float) -> CountFields:
    """What the checks make of as many of the names as there is time for."""
    job = Job(
        of_own_slots(names),
        lambda node: [*checks(node), Listing(list, lambda names: None)],
        session.slots,
    )
    return total(shard.report() for shard in _glance(session, job, seconds).shards.values())


def settled_memory(session: Session) -> dict[str, Info]:
    """INFO memory by server process, once big values have had a moment to be freed."""
    used: dict[str, Info] = {}
    deadline = time.monotonic() + _FREEING_S
    for channel in session.channels:
        while channel.node.is_primary and channel.node.info:
            try:
                info = Info(channel.link.ask(*info_commands("memory")))
            except UnavailableError:
                break
            used[channel.node.run_id] = info
            is_settled = not info.number("lazyfree_pending_objects")
            if is_settled or time.monotonic() > deadline or session.stop.reason():
                break
            time.sleep(_FREEING_S / 20)
    return used


def of_own_slots(names: list[bytes]) -> Callable[[Channel, Walk], KnownNames]:
    def source(channel: Channel, walk: Walk) -> KnownNames:
        if walk.slots == ALL_SLOTS:
            return KnownNames(names)
        slots = frozenset(each_slot(walk.slots))
        return KnownNames([name for name in names if slot_of(name) in slots])

    return source


def _glance(session: Session, job: Job, seconds: float, at_most: int | None = None) -> Run:
    run = Run(session, job, Quota(None, at_most, time.monotonic()), session.stop.within(seconds))
    run.glance()
    if run.failure:
        raise run.failure
    return run
