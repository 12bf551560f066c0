"""What a command would change, found in about two seconds at any size. It writes nothing."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, zip_longest

from keysweep.actions import Action
from keysweep.actions.idle import GONE, PASSED, RULED_OUT, Verdicts
from keysweep.actions.inspecting import PROTECTED, Judge, inspecting
from keysweep.actions.saving import DUMP_S_PER_BYTE
from keysweep.client.cursors import table_cursors
from keysweep.client.node import Node
from keysweep.client.snapshot import SnapshotAddress
from keysweep.engine.backlog import PAGE
from keysweep.engine.connection import PacedConnection
from keysweep.engine.control import Control
from keysweep.engine.job import Job
from keysweep.errors import FailedError
from keysweep.keys import hints
from keysweep.keys.conditions import BIG_KEY_BYTES, Fact, Facts
from keysweep.keys.folding import ID, KINDS
from keysweep.keys.shapes import Group, group_by_shape
from keysweep.keys.slots import SLOT_COUNT, slot_of, slot_ranges
from keysweep.preview.sampling import facts_of, first_keys, sample_of, try_checks, why_nothing
from keysweep.sources import Sample
from keysweep.sources.backup import Backup

_USUAL_SCAN_S = 0.7e-6  # for each key, where the preview has not measured it
# keysweep's own CPU time: for each key, and for each unit of a change's cost beyond a bare command.
_OWN_SCAN_S, _OWN_CHANGE_S, _PLAIN_COST = 0.3e-6, 1.3e-6, 0.8
_SMALL_BYTES = 128  # of a value, which a change's cost includes
_OVERHEAD = 1.3  # the server's reading of commands and writing of replies
_VALUE_S_PER_BYTE = 25e-9  # strings cost less, and collections of small elements more
_ROUND_TRIPS = 20  # of any run: for batches to grow to their size, and for the checks at its end
_BIG_VALUE_ROUND_TRIPS = 5

PREVIEW_S = 1.7
_EXAMPLES = 2
_LEAST_S = 0.15  # for each part of the preview, however late it is
_BIG_KEY_NAMES_BYTES = 4 << 20  # a key can be big because of its name alone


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
    exact: bool
    masked_examples: tuple[str, ...]
    examples: tuple[bytes, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class BigKey:
    masked_name: str
    name: bytes = field(repr=False)
    type: str
    bytes_used: int


@dataclass(frozen=True, kw_only=True)
class Expiry:
    """When the keys will expire."""

    first_seconds: float  # from now
    window_seconds: float  # over which the expiry times are spread
    drift_seconds: float  # a TTL counts from each key's change, so the run's length adds to it
    peak_per_second: float  # on the busiest node


@dataclass(frozen=True, kw_only=True)
class Preview:
    servers: tuple[ServerSummary, ...]
    unreachable: tuple[str, ...]  # parts of the topology that the preview leaves out
    is_cluster: bool
    db: int
    selection: str
    keys: int | None  # in the database, on these servers
    unit: str  # what is counted: "key", "member" or "entry"
    whole: str  # what `total` counts, such as "the database" or "the list"
    total: int | None
    matches: int
    changes: int  # the matches that would change
    spared: Mapping[str, int]  # the others, by reason
    busiest_node_changes: int
    exact: bool  # else the counts are estimates
    examined: int  # keys that the estimate rests on
    shapes: tuple[ShapeSummary, ...]  # largest first
    big_keys: tuple[BigKey, ...]
    measured: int  # matches whose size was looked at
    expected_seconds: float | None
    hints: tuple[str, ...]  # about the selection
    notes: tuple[str, ...]  # about the servers
    max_keys: int | None  # the limits that may end the run early
    max_time: float | None
    expiry: Expiry | None = None
    rules: Mapping[str, int] = field(default_factory=dict)  # the keys that each would change
    # Where the work is inside many keys:
    in_keys: int | None = None  # that would change
    spared_keys: Mapping[str, int] = field(default_factory=dict)  # passed over whole, by reason
    oldest_kept: float | None = None  # the Unix time of the oldest entry that a trimmed key keeps
    lowest_kept: float | None = None  # its score, where that is no time
    overwrites: int = 0  # newer keys that a restore would replace
    until_memory: str | None = None
    bytes_to_free: int = 0  # to get there
    target: str = ""  # the server as it was named
    parts: tuple["Preview", ...] = ()  # one for each database, with all_dbs or several targets


@dataclass(frozen=True)
class Values:
    """Those that go to or come from a backup."""

    total_bytes: float = 0
    in_pieces: float = 0  # how many of them

    def share(self, share: float) -> "Values":
        return Values(self.total_bytes * share, self.in_pieces * share)


@dataclass
class Sizes:
    """Of the keys that a preview has measured, some perhaps twice."""

    largest_whole: float  # a backup takes anything larger in pieces
    measured: int = 0  # different keys
    count: int = 0
    total_bytes: int = 0
    in_pieces: int = 0

    def add(self, size: int) -> None:
        self.count += 1
        self.total_bytes += size
        self.in_pieces += size > self.largest_whole

    def of_all(self, keys: int) -> Values:
        return Values(self.total_bytes, self.in_pieces).share(keys / max(1, self.count))


def expected_seconds(
    job: Job, sample: Sample, changes: int, cost: float, values: Values
) -> float | None:
    """`cost` is that of changing a key, in units of scanning one."""
    pace, target = job.pace, job.target
    if not sample.total or not target.connections:
        return None
    part = min(1.0, (pace.max_keys or changes) / changes) if changes else 1.0
    scanned = sample.total if job.source.can_grow else 0
    selected, nodes = sum(sample.weights.values()), len(target.nodes)
    units = (scanned + cost * selected) * part / nodes
    values = replace(values, total_bytes=max(0.0, values.total_bytes - selected * _SMALL_BYTES))
    values = values.share(part / nodes)
    # One core serves all shards, and in a cluster it sorts each batch by slot.
    own_s = (scanned * _OWN_SCAN_S + (cost - _PLAIN_COST) * selected * _OWN_CHANGE_S) * part
    slowest = own_s if nodes > 1 else 0.0
    for connection in target.connections:
        unit_s = connection.sizers[PAGE].mean_unit_s if sample.examined > 10_000 else 0.0
        server_s = units * (unit_s or _USUAL_SCAN_S) + values.total_bytes * _VALUE_S_PER_BYTE
        working_s = server_s * _OVERHEAD / connection.share
        round_trips = _ROUND_TRIPS + values.in_pieces * _BIG_VALUE_ROUND_TRIPS
        if _waits_for_each_reply(connection, scans=bool(scanned)):
            round_trips += server_s / connection.budget_s
        working_s = max(working_s, changes * part / pace.rate if pace.rate else 0.0)
        slowest = max(slowest, working_s + round_trips * connection.load.baseline_s)
    return slowest


def _waits_for_each_reply(connection: PacedConnection, *, scans: bool) -> bool:
    return not connection.is_timed or (scans and not table_cursors(connection.node).may_be_guessed)


@dataclass(frozen=True)
class Effect:
    """What an operation does to a selected key, as far as an estimate needs to know."""

    needs: frozenset[Fact]  # for the judge
    judge: Judge  # says why a key would be left as it is
    cost: float  # of changing a key, in units of scanning one
    saves_values: bool = False  # to a backup, so their sizes matter too
    # Tries keys for so many seconds, and says which rules would change each. None is no match.
    rules_for: Callable[[list[bytes], float], Mapping[bytes, Collection[str]]] | None = None


def preview(job: Job, control: Control, effect: Effect) -> Preview:
    source, selection, target = job.source, job.selection, job.target
    until = time.monotonic() + min(PREVIEW_S, (job.pace.max_time or float("inf")) / 5)
    sample = sample_of(job, control, until)
    typed = [glob.prefix for glob in selection.named_globs]
    hidden: Callable[[bytes], bytes] = selection.ids.hidden if selection.ids else bytes
    if isinstance(source, Backup) and source.file.header.has_ids:
        hidden = _wholly_hidden  # the file does not say where in a key they are
    groups = group_by_shape(sample.weights, typed, hidden)
    rules = effect.rules_for(_fairly(groups), _left_s(until) * 0.7) if effect.rules_for else {}
    found, skipped, checked_share = _checked(job, control, effect, sample, groups, until)
    if rules:
        found = _with_rules(sample, groups, rules)
        checked_share = _checked_share(sample, len(rules))
    if len(found) < len(sample.weights):
        groups = [
            replace(g, keys=keys) for g in groups if (keys := [k for k in g.keys if k in found])
        ]
    exact = sample.is_whole and checked_share == 1
    if job.prechecks:
        skipped |= dict.fromkeys(filter(job.prechecks.protection.covers, found), PROTECTED)
    # With rules, the sample is of every key, and not of the matches.
    big, sizes = _sizes(
        job, control, Sample(found, is_whole=False) if rules else sample, groups, until
    )
    if rules:
        advice = []
    elif not found:
        advice = why_nothing(job, control, sample.others, until)
    else:
        advice = hints.too_wide(selection, found, exact=exact)
        if isinstance(selection, hints.RecordingSelection):
            advice += selection.unmatched_warnings(exact=sample.is_whole)
    changing = {key: weight for key, weight in found.items() if key not in skipped}
    reasons: dict[str, float] = defaultdict(float)
    for key, why in skipped.items():
        reasons[why] += found[key]
    by_rule: dict[str, float] = defaultdict(float)
    for key in changing if rules else ():
        for rule in rules[key]:
            by_rule[rule] += changing[key]
    around_big = group_by_shape({*islice(found, 500), *big}, typed, hidden) if big else []
    nodes = target.nodes
    examined = (sample.total or 0) if sample.is_whole else sample.examined
    changes = round(sum(changing.values()))
    values = sizes.of_all(changes) if effect.saves_values else Values()
    if isinstance(source, Backup) and source.file.header.kind != "ttls":
        values = Values(source.value_bytes, source.big_values).share(changes / max(1, source.saved))
    return Preview(
        servers=tuple(map(_summary, nodes)),
        unreachable=tuple(map(target.describe, target.snapshot.gaps)),
        is_cluster=target.topology.is_cluster,
        db=target.db,
        selection=source.describe(selection),
        keys=None if any(n.keys is None for n in nodes) else sum(n.keys or 0 for n in nodes),
        unit=source.unit,
        whole=source.whole,
        total=sample.total,
        matches=round(sum(found.values())),
        changes=changes,
        spared={why: round(keys) for why, keys in reasons.items()},
        rules={rule: round(keys) for rule, keys in by_rule.items()},
        busiest_node_changes=_busiest(job, changing),
        exact=exact,
        examined=int(examined * checked_share),
        shapes=shapes_of(groups, found, exact=exact),
        big_keys=_big_keys(around_big, big),
        measured=sizes.measured,
        expected_seconds=expected_seconds(job, sample, changes, effect.cost, values),
        max_keys=job.pace.max_keys,
        max_time=job.pace.max_time,
        hints=tuple(advice),
        notes=target.notes,
    )


def _wholly_hidden(key: bytes) -> bytes:
    return KINDS[ID][1]


def _summary(node: Node) -> ServerSummary:
    role = "primary" if node.is_primary else "replica"
    if isinstance(node.address, SnapshotAddress):
        role = "snapshot"
    return ServerSummary(address=str(node.address), product=node.product, role=role, keys=node.keys)


def _fairly(groups: list[Group]) -> list[bytes]:
    """In an order that is fair to every shape and every page, wherever time runs out."""
    rounds = zip_longest(*(random.sample(group.keys, len(group.keys)) for group in groups))
    return [key for key in chain.from_iterable(rounds) if key is not None]


def _left_s(until: float) -> float:
    return max(_LEAST_S, until - time.monotonic())


def _checked(
    job: Job, control: Control, effect: Effect, sample: Sample, groups: list[Group], until: float
) -> tuple[dict[bytes, float], dict[bytes, str], float]:
    """The keys that pass the conditions, why some would be skipped, and the share checked."""
    weights, conditions = sample.weights, job.selection.conditions
    needs = sample.unchecked | effect.needs
    if not (needs or conditions.has_prechecks):
        return weights, {}, 1.0
    needs |= conditions.needs
    verdicts: Verdicts = {}
    share = 0.3 if conditions.has_prechecks else 0.7
    try:
        facts = facts_of(job, control, _fairly(groups), needs, _left_s(until) * share)
        if job.prechecks and conditions.has_prechecks:
            checks = partial(job.prechecks.filter_checks, verdicts=verdicts)
            try_checks(job, control, list(facts), checks, _left_s(until) * 0.7)
            facts = {key: facts[key] for key in verdicts} or facts  # those that it had time for
    except FailedError as error:
        job.target.note(f"The preview counts keys by their names only, since {error}.")
        facts = {}
    checked = len(verdicts) if conditions.has_prechecks else len(facts)
    if PASSED in verdicts.values() and RULED_OUT not in verdicts.values():
        for warning in hints.lacked_by_all(conditions):
            job.target.note(warning)
    found, skipped = {}, {}
    for group in groups:
        asked = [key for key in group.keys if key in facts] or group.keys
        for key, weight in _standing_for(group, asked, weights).items():
            known, verdict = facts.get(key), verdicts.get(key, PASSED)
            if verdict in (GONE, RULED_OUT):
                continue
            if verdict != PASSED:
                found[key], skipped[key] = weight, verdict
            elif key not in facts or (known and conditions.passes(known)):
                found[key] = weight
                if known and (skip := effect.judge(key, known)):
                    skipped[key] = skip.why
    return found, skipped, _checked_share(sample, checked)


def _with_rules(
    sample: Sample, groups: list[Group], rules: Mapping[bytes, Collection[str]]
) -> dict[bytes, float]:
    """The keys that a rule would change."""
    found: dict[bytes, float] = {}
    for group in groups:
        if asked := [key for key in group.keys if key in rules]:
            found |= _standing_for(group, asked, sample.weights)
    return {key: weight for key, weight in found.items() if rules[key]}


def _standing_for(
    group: Group, asked: list[bytes], weights: dict[bytes, float]
) -> dict[bytes, float]:
    """The keys that there was time for, weighted to stand for their whole group."""
    scale = sum(map(weights.__getitem__, group.keys)) / sum(map(weights.__getitem__, asked))
    return {key: weights[key] * scale for key in asked}


def _checked_share(sample: Sample, checked: int) -> float:
    stood_for = round(sum(sample.weights.values())) if sample.is_whole else len(sample.weights)
    return min(1.0, checked / stood_for) if stood_for else 1.0


def _sizes(
    job: Job, control: Control, sample: Sample, groups: list[Group], until: float
) -> tuple[dict[bytes, Facts], Sizes]:
    """The big keys among the matches, and the sizes of all that were measured."""
    big: dict[bytes, Facts] = {}
    seen = Sizes(job.pace.max_latency / DUMP_S_PER_BYTE)
    room = _BIG_KEY_NAMES_BYTES

    def notice(key: bytes, facts: Facts | None) -> None:
        nonlocal room
        seen.add(facts.size if facts else 0)
        if facts and facts.size >= BIG_KEY_BYTES and room > 0:
            room -= len(key)
            big[key] = facts

    def measuring(node: Node) -> list[Action]:
        needs: frozenset[Fact] = job.source.unchecked(job.selection) | {"size"}
        return inspecting(job.selection.conditions, needs, notice)

    if job.source.unit != "key" or not job.source.is_on_server:
        return big, seen
    try:
        measured = 0
        is_by_facts = not job.selection.conditions.script_option
        if sample.is_whole and sample.seen > len(sample.weights) and is_by_facts:
            # The scan was quick, and kept only some keys: go again, and measure all.
            measured = first_keys(job, control, _left_s(until), checks=measuring).seen
        if measured < sample.seen or not measured:
            sizes = facts_of(job, control, _fairly(groups), frozenset({"size"}), _left_s(until))
            measured = max(measured, len(sizes))
            for key, facts in sizes.items():
                notice(key, facts)
        typed = facts_of(job, control, list(big), frozenset({"type", "size"}), _left_s(until))
        seen.measured = measured
        return big | {key: facts for key, facts in typed.items() if facts}, seen
    except FailedError:
        job.target.note("TYPE or MEMORY USAGE is not available, so big keys cannot be pointed out.")
        return {}, seen


def _busiest(job: Job, weights: dict[bytes, float]) -> int:
    if not job.target.topology.is_cluster:
        return round(sum(weights.values()))
    by_slot = [0.0] * SLOT_COUNT
    for key, weight in weights.items():
        by_slot[slot_of(key)] += weight
    held = [slot_ranges(node.held_slots) for node in job.target.nodes]
    return round(max(sum(sum(by_slot[a : b + 1]) for a, b in own) for own in held))


def shapes_of(
    groups: list[Group], weights: dict[bytes, float], *, exact: bool
) -> tuple[ShapeSummary, ...]:
    shapes = [
        ShapeSummary(
            shape=str(group),
            keys=max(1, round(sum(map(weights.__getitem__, group.keys)))) if has_ids else 1,
            exact=not has_ids
            or (exact and (len(groups) == 1 or all(weights[key] == 1 for key in group.keys))),
            masked_examples=tuple(map(group.masked, group.keys[:_EXAMPLES])),
            examples=tuple(group.keys[:_EXAMPLES]),
        )
        for group in groups
        for has_ids in [group.shape.has_ids]  # else it is one key
    ]
    return tuple(sorted(shapes, key=lambda shape: -shape.keys))


def _big_keys(groups: list[Group], big: dict[bytes, Facts]) -> tuple[BigKey, ...]:
    found = [
        BigKey(masked_name=group.masked(key), name=key, type=facts.type, bytes_used=facts.size)
        for group in groups
        for key in group.keys
        if (facts := big.get(key))
    ]
    return tuple(sorted(found, key=lambda each: -each.bytes_used))
