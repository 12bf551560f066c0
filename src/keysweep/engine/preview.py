"""What a command would take, found in about two seconds at any size. It writes nothing."""

import random
import time
from collections import defaultdict
from functools import partial
from itertools import chain, islice, zip_longest

from keysweep.actions import Action
from keysweep.actions.idle import GONE, PASSED, RULED_OUT, Verdicts
from keysweep.actions.looking import PROTECTED
from keysweep.client.node import Node
from keysweep.engine import looking
from keysweep.engine.events import BigKey, Preview, ServerSummary, ShapeSummary
from keysweep.engine.idle import idle_checks
from keysweep.engine.listing import inspecting
from keysweep.engine.loop import FETCH
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.verb import Verb
from keysweep.errors import FailedError
from keysweep.keys import hints
from keysweep.keys.conditions import BIG_KEY_BYTES, Facts
from keysweep.keys.shapes import Group, group_by_shape
from keysweep.keys.slots import slot_of

PREVIEW_S = 1.7
_EXAMPLES = 2
_LEAST_LOOK_S = 0.15
_USUAL_SCAN_S = 0.7e-6  # for each key, where the preview has not measured it
_CLIENT_STEP_S = 0.0001


def preview(session: Session, verb: Verb) -> Preview:
    scope = verb.scope
    deadline = time.monotonic() + min(PREVIEW_S, (session.pace.max_time or float("inf")) / 5)
    sighting = scope.sight(session, deadline)
    typed = [glob.prefix for glob in scope.selection.globs]
    groups = group_by_shape(sighting.weights, typed)
    found, spared, checked_share = _checked(session, verb, sighting, groups, deadline)
    if len(found) < len(sighting.weights):
        groups = [
            Group(g.shape, names) for g in groups if (names := [n for n in g.names if n in found])
        ]
    exact = sighting.is_whole and checked_share == 1
    spared |= dict.fromkeys(filter(verb.protection.covers, found), PROTECTED)
    big, measured = _sizes(session, scope, sighting, groups, deadline)
    if found:
        advice = hints.too_wide(scope.selection, found, exact=exact)
        advice += scope.selection.idle_parts(exact=sighting.is_whole)
    else:
        advice = scope.why_nothing(session, sighting, deadline)
    changing = {name: keys for name, keys in found.items() if name not in spared}
    reasons: dict[str, float] = defaultdict(float)
    for name, why in spared.items():
        reasons[why] += found[name]
    nodes = session.snapshot.nodes
    looked_at = (sighting.total or 0) if sighting.is_whole else sighting.examined
    changes = round(sum(changing.values()))
    return Preview(
        servers=tuple(
            ServerSummary(
                address=str(node.address),
                product=node.product,
                role="primary" if node.is_primary else "replica",
                keys=node.keys,
            )
            for node in nodes
        ),
        unreachable=tuple(map(session.describe, session.snapshot.gaps)),
        is_cluster=session.topology.is_cluster,
        db=session.topology.access.db,
        selection=str(scope),
        keys=None if any(n.keys is None for n in nodes) else sum(n.keys or 0 for n in nodes),
        unit=scope.unit,
        whole=scope.whole,
        total=sighting.total,
        matches=round(sum(found.values())),
        changes=changes,
        spared={why: round(keys) for why, keys in reasons.items()},
        busiest_node_changes=_busiest(session, changing),
        exact=exact,
        examined=int(looked_at * checked_share),
        shapes=_shapes(groups, found, exact=exact),
        big_keys=_big_keys(group_by_shape({*islice(found, 500), *big}, typed), big) if big else (),
        measured=measured,
        expected_seconds=_expected_seconds(session, verb, sighting, changes),
        max_keys=session.pace.max_keys,
        max_time=session.pace.max_time,
        hints=tuple(advice),
        notes=tuple(session.notes),
    )


def _fairly(groups: list[Group]) -> list[bytes]:
    """In an order that is fair to every shape and every page, wherever time runs out."""
    rounds = zip_longest(*(random.sample(group.names, len(group.names)) for group in groups))
    return [name for name in chain.from_iterable(rounds) if name is not None]


def _left_s(deadline: float) -> float:
    return max(_LEAST_LOOK_S, deadline - time.monotonic())


def _checked(
    session: Session, verb: Verb, sighting: Sighting, groups: list[Group], deadline: float
) -> tuple[dict[bytes, float], dict[bytes, str], float]:
    """The names that pass the conditions, why some would be spared, and the share checked."""
    weights = sighting.weights
    if not (needs := sighting.unchecked | verb.needs):
        return weights, {}, 1.0
    conditions = verb.scope.selection.conditions
    needs |= conditions.needs
    verdicts: Verdicts = {}
    share = 0.7 if conditions.idle_over is None else 0.3
    try:
        facts = looking.facts_of(session, _fairly(groups), needs, _left_s(deadline) * share)
        if conditions.idle_over is not None:
            checks = partial(idle_checks, session, verb.scope, verdicts=verdicts)
            looking.rehearse(session, list(facts), checks, _left_s(deadline) * 0.7)
    except FailedError as error:
        session.note(f"The preview counts names only, since {error}.")
        facts = {}
    checked = len(facts) if conditions.idle_over is None else len(verdicts)
    found, spared = {}, {}
    for group in groups:
        asked = [name for name in group.names if name in facts] or group.names
        scale = sum(map(weights.__getitem__, group.names)) / sum(map(weights.__getitem__, asked))
        for name in asked:
            known, verdict = facts.get(name), verdicts.get(name, PASSED)
            if verdict in (GONE, RULED_OUT):
                continue
            if verdict != PASSED:
                found[name], spared[name] = weights[name] * scale, verdict
            elif name not in facts or (known and conditions.passes(known)):
                found[name] = weights[name] * scale
                if known and (reason := verb.spares(name, known)):
                    spared[name] = reason.why
    stood_for = round(sum(weights.values())) if sighting.is_whole else len(weights)
    return found, spared, min(1.0, checked / stood_for) if stood_for else 1.0


def _sizes(
    session: Session, scope: Scope, sighting: Sighting, groups: list[Group], deadline: float
) -> tuple[dict[bytes, Facts], int]:
    """The big keys among the matches, and how many matches were measured."""
    big: dict[bytes, Facts] = {}

    def notice(name: bytes, facts: Facts | None) -> None:
        if facts and facts.size >= BIG_KEY_BYTES:
            big[name] = facts

    def measuring(node: Node) -> list[Action]:
        return inspecting(scope, frozenset({"size"}), notice)

    if not scope.is_on_server:
        return big, 0
    try:
        names = _fairly(groups)
        measured = 0
        if sighting.is_whole and sighting.seen > len(sighting.weights):
            # The walk was quick, and kept only some names: go again, and measure all.
            measured = looking.walk_briefly(
                session, scope, _left_s(deadline), checks=measuring
            ).seen
        if measured < sighting.seen or not measured:
            sizes = looking.facts_of(session, names, frozenset({"size"}), _left_s(deadline))
            measured = max(measured, len(sizes))
            for name, facts in sizes.items():
                notice(name, facts)
        typed = looking.facts_of(session, list(big), frozenset({"type", "size"}), _left_s(deadline))
        return big | {name: facts for name, facts in typed.items() if facts}, measured
    except FailedError:
        session.note("TYPE or MEMORY USAGE is not available, so big keys cannot be pointed out.")
        return {}, 0


def _busiest(session: Session, weights: dict[bytes, float]) -> int:
    if not session.topology.is_cluster:
        return round(sum(weights.values()))
    slots = [(1 << slot_of(name), keys) for name, keys in weights.items()]
    held = [node.held_slots for node in session.snapshot.nodes]
    return round(max(sum(keys for slot, keys in slots if slot & own) for own in held))


def _shapes(
    groups: list[Group], weights: dict[bytes, float], *, exact: bool
) -> tuple[ShapeSummary, ...]:
    shapes = [
        ShapeSummary(
            shape=str(group),
            keys=max(1, round(sum(map(weights.__getitem__, group.names)))),
            exact=exact and (len(groups) == 1 or all(weights[name] == 1 for name in group.names)),
            masked_examples=tuple(map(group.masked, group.names[:_EXAMPLES])),
            examples=tuple(group.names[:_EXAMPLES]),
        )
        for group in groups
    ]
    return tuple(sorted(shapes, key=lambda shape: -shape.keys))


def _big_keys(groups: list[Group], big: dict[bytes, Facts]) -> tuple[BigKey, ...]:
    keys = [
        BigKey(masked_name=group.masked(name), name=name, type=facts.type, bytes_used=facts.size)
        for group in groups
        for name in group.names
        if (facts := big.get(name))
    ]
    return tuple(sorted(keys, key=lambda key: -key.bytes_used))


def _expected_seconds(
    session: Session, verb: Verb, sighting: Sighting, changes: int
) -> float | None:
    if not sighting.total or not session.channels:
        return None
    pace = session.pace
    part = min(1.0, (pace.max_keys or changes) / changes) if changes else 1.0
    work = sighting.total * verb.scope.can_grow + verb.cost * sum(sighting.weights.values())
    units = work * part / len(session.snapshot.nodes)
    slowest = changes * part / pace.rate if pace.rate else 0.0
    for channel in session.channels:
        is_measured = sighting.examined > 10_000 and channel.sizers[FETCH].mean_unit_s
        server_s = units * (channel.sizers[FETCH].mean_unit_s if is_measured else _USUAL_SCAN_S)
        waiting_s = server_s / channel.budget_s * (channel.governor.baseline_s + _CLIENT_STEP_S)
        slowest = max(slowest, server_s / channel.governor.allowed, server_s + waiting_s)
    return slowest
