"""What a selection would take, found in about two seconds at any size. It writes nothing."""

import time
from dataclasses import dataclass, field

from keysweep.keys import hints
from keysweep.keys.glob import escape
from keysweep.keys.selection import Selection
from keysweep.keys.shapes import Group, group_by_shape
from keysweep.sweep import looking
from keysweep.sweep.loop import FETCH
from keysweep.sweep.session import Session

PREVIEW_S = 1.7
BIG_KEY_BYTES = 1 << 20
_SAMPLE_NAMES = 16_000
_ENOUGH_HITS = 100
_WALKABLE_KEYS = 300_000  # a database this small is usually walked whole in the time there is
_EXAMPLES = 2
_CHANGE_COST = 1.5  # of changing a key, in units of scanning one; only for the expected time
_CLIENT_STEP_S = 0.0001


@dataclass(frozen=True, kw_only=True)
class ServerSummary:
    address: str
    product: str
    role: str
    keys: int | None


@dataclass(frozen=True, kw_only=True)
class ShapeSummary:
    shape: str
    keys: int
    masked_examples: tuple[str, ...]
    examples: tuple[bytes, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class BigKey:
    masked_name: str
    name: bytes = field(repr=False)
    type: str
    bytes_used: int


@dataclass(frozen=True, kw_only=True)
class Preview:
    servers: tuple[ServerSummary, ...]
    is_cluster: bool
    db: int
    selection: str
    keys: int | None  # in the database, on these servers
    matches: int
    exact: bool  # else `matches` and the shapes' counts are estimates
    examined: int  # keys that the estimate rests on
    shapes: tuple[ShapeSummary, ...]  # largest first
    big_keys: tuple[BigKey, ...]
    measured: int  # matches whose size was looked at
    expected_seconds: float | None
    hints: tuple[str, ...]  # about the selection
    notes: tuple[str, ...]  # about the servers


def preview(session: Session, selection: Selection) -> Preview:
    seconds = min(PREVIEW_S, (session.pace.max_time or float("inf")) / 5)
    deadline = time.monotonic() + seconds
    nodes = session.survey.nodes
    keys = None if any(n.keys is None for n in nodes) else sum(n.keys or 0 for n in nodes)

    sample = {}
    if keys is None or keys > _SAMPLE_NAMES:
        sample = looking.sample(session, _SAMPLE_NAMES, seconds * 0.35)
    found = {name: sample[name] for name in selection.pick(sample)}
    examined, exact, least, is_sampled = len(sample), False, 0, True
    if keys is None or keys <= _WALKABLE_KEYS or len(found) < _ENOUGH_HITS:
        walked = looking.walk_briefly(session, selection, (deadline - time.monotonic()) * 0.7)
        exact, least = walked.is_whole, walked.count
        if exact or len(found) < _ENOUGH_HITS:
            scale = 1 / walked.fraction if walked.fraction else 1
            if exact or walked.count >= len(found):
                found = {name: weight * scale for name, weight in walked.weights.items()}
                examined, is_sampled = max(examined, int(walked.fraction * (keys or 0))), False

    groups = group_by_shape(found)
    rarest_first = [name for group in reversed(groups) for name in group.names]
    sizes = looking.measure(session, rarest_first, deadline - time.monotonic()) if found else {}
    if selection.type and is_sampled:
        found = _of_type(found, sizes, selection.type)
        groups = group_by_shape(found)
    matches = max(round(sum(found.values())), least)
    if found:
        advice = hints.too_wide(selection, found, exact=exact)
    else:
        advice = _why_nothing(session, selection, list(sample), deadline)

    return Preview(
        servers=tuple(
            ServerSummary(
                address=str(node.link.address),
                product=node.product,
                role="primary" if node.is_primary else "replica",
                keys=node.keys,
            )
            for node in nodes
        ),
        is_cluster=session.topology.is_cluster,
        db=session.topology.access.db,
        selection=str(selection),
        keys=keys,
        matches=matches,
        exact=exact,
        examined=examined,
        shapes=_shapes(groups, found),
        big_keys=_big_keys(groups, sizes),
        measured=len(sizes.keys() & found.keys()),
        expected_seconds=_expected_seconds(session, matches, keys),
        hints=tuple(advice),
        notes=tuple(session.notes),
    )


def _of_type(
    found: dict[bytes, float], sizes: dict[bytes, tuple[str, int]], type: str
) -> dict[bytes, float]:
    if not sizes:
        return found
    scale = sum(found.values()) / sum(found[name] for name in sizes)
    return {name: found[name] * scale for name, (kind, _) in sizes.items() if kind == type}


def _why_nothing(
    session: Session, selection: Selection, sample: list[bytes], deadline: float
) -> list[str]:
    def some(selection: Selection, count: int) -> list[bytes]:
        seconds = max(0.05, (deadline - time.monotonic()) * 0.6)
        return list(looking.walk_briefly(session, selection, seconds, at_most=count).weights)

    sample = sample or some(Selection(), _SAMPLE_NAMES)
    if start := selection.globs[0].prefix[:200]:
        sample += some(Selection(b"*" + escape(start) + b"*"), 200)  # too rare for the sample
    return hints.near_misses(selection, sample) + other_databases(session)


def other_databases(session: Session) -> list[str]:
    counts: dict[int, int] = {}
    for node in session.survey.nodes:
        for db, keys in node.keys_by_database.items():
            counts[db] = counts.get(db, 0) + keys
    counts.pop(session.topology.access.db, None)
    listed = ", ".join(f"db {db} has {keys:,}" for db, keys in sorted(counts.items())[:8])
    return [f"Other databases hold keys: {listed}. Choose one with -n."] if counts else []


def _shapes(groups: list[Group], weights: dict[bytes, float]) -> tuple[ShapeSummary, ...]:
    shapes = [
        ShapeSummary(
            shape=str(group),
            keys=max(1, round(sum(map(weights.__getitem__, group.names)))),
            masked_examples=tuple(map(group.masked, group.names[:_EXAMPLES])),
            examples=tuple(group.names[:_EXAMPLES]),
        )
        for group in groups
    ]
    return tuple(sorted(shapes, key=lambda shape: -shape.keys))


def _big_keys(groups: list[Group], sizes: dict[bytes, tuple[str, int]]) -> tuple[BigKey, ...]:
    big = [
        BigKey(masked_name=group.masked(name), name=name, type=size[0], bytes_used=size[1])
        for group in groups
        for name in group.names
        if (size := sizes.get(name)) and size[1] >= BIG_KEY_BYTES
    ]
    return tuple(sorted(big, key=lambda key: -key.bytes_used))


def _expected_seconds(session: Session, matches: int, keys: int | None) -> float | None:
    if not keys or not session.channels:
        return None
    pace = session.pace
    changes = min(matches, pace.max_keys or matches)
    part = changes / matches if matches else 1
    slowest = 0.0
    for channel in session.channels:
        units = (channel.node.keys or 0) * part * (1 + _CHANGE_COST * matches / keys)
        server_s = units * channel.sizers[FETCH].mean_unit_s
        waiting_s = server_s / channel.budget_s * (channel.governor.baseline_s + _CLIENT_STEP_S)
        slowest = max(slowest, server_s / channel.governor.allowed, server_s + waiting_s)
    return max(slowest, changes / pace.rate if pace.rate else 0)
