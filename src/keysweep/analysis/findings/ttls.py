"""Keys that lack a TTL, and expiry storms: many keys that expire at the same time."""

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from keysweep.analysis.commands import patterns_for
from keysweep.analysis.findings.context import (
    AuditContext,
    Leaf,
    finding,
    largest_first,
    looks_disposable,
    words_of,
)
from keysweep.analysis.key_stats import Storm
from keysweep.analysis.report import Finding
from keysweep.analysis.usage import Amount, total
from keysweep.keys import units
from keysweep.keys.conditions import Conditions
from keysweep.keys.expiry import EXPIRIES_PER_SECOND

_STORM_PER_SECOND = 3 * EXPIRIES_PER_SECOND  # on one node; from here on other clients notice
_STORM_SAMPLES = 10  # fewer sampled keys in one second can be chance
_STORM_MARGIN_MS = 2000
_NAMED_KEYS = 12


def lost_ttls(context: AuditContext) -> Iterator[Finding]:
    for shape, usage in filter(_has_lost_ttls, context.leaves):
        wiped, kept = (usage.amount(type="string", has_ttl=has) for has in (False, True))
        only = Conditions(type="string" if len(usage.types) > 1 else None, no_ttl=True)
        advice, command = _backfill(context, [(shape, usage)], only)
        yield finding(
            [(shape, wiped)],
            kind="lost-ttl",
            severity="waste",
            title="Some keys have lost their TTL",
            reason=f"{context.count(kept.keys).capitalize()} strings of this shape have a TTL and "
            "these have none. The usual cause is a plain SET, which removes the TTL. Make the "
            f"application write with SET ... EX, and update with KEEPTTL. {advice}",
            command=command,
        )


def _has_lost_ttls(leaf: Leaf) -> bool:
    wiped, kept = (leaf[1].amount(type="string", has_ttl=has).keys for has in (False, True))
    return 0 < wiped < kept


def missing_ttls(context: AuditContext) -> Iterator[Finding]:
    groups: dict[tuple[bytes, ...], list[Leaf]] = defaultdict(list)
    for leaf in context.leaves:
        shape, usage = leaf
        if not usage.amount(has_ttl=False).keys or _has_lost_ttls(leaf):
            continue
        if looks_disposable(shape) and shape.has_ids:
            groups[shape.segments].append(leaf)
        elif looks_disposable(shape) and len(shape.segments) > 1:
            groups[(*shape.segments[:-1], b"*")].append(leaf)
    for leaves in groups.values():
        # One or two keys such as `cache:hits` may well be counters.
        if len(leaves) > 2 or leaves[0][0].has_ids:
            advice, command = _backfill(context, leaves, Conditions(no_ttl=True))
            yield finding(
                largest_first((shape, usage.amount(has_ttl=False)) for shape, usage in leaves),
                kind="no-ttl",
                severity="waste",
                title="Keys that look temporary have no TTL",
                reason="Their name suggests that they are temporary, but nothing will ever remove "
                f"them. If so, make the application set a TTL with each value. {advice}",
                command=command,
            )


def _backfill(
    context: AuditContext, leaves: list[Leaf], only: Conditions
) -> tuple[str, str | None]:
    """Advice on the suggested command, and the command."""
    shape, keys = leaves[0][0], patterns_for([shape for shape, _ in leaves])
    write = partial(context.commands.write, keys=keys, narrowed=only)
    longest_s = max(usage.longest_ttl_ms for _, usage in leaves) / 1000
    is_few = leaves[0][1].amount(has_ttl=False).keys <= _NAMED_KEYS * context.stats.sample_weight
    if longest_s and is_few and shape.branches[-1].has_words:
        advice = "These few may be special keys, such as a counter, so the command only lists them."
        return advice, write("scan")
    ttl = units.round_ttl(longest_s)
    advice = "The command gives them the longest TTL that the others have."
    if not longest_s:
        ttl = "30d" if b"sess" in words_of(shape) else "7d"
        advice = f"The command's {ttl} is a guess: replace it with the TTL that you need."
    return advice, write("expire", options=("--ttl", ttl, "--spread", "auto"))


def storms(context: AuditContext) -> Iterator[Finding]:
    nodes = max(1, len(context.servers))
    least = max(_STORM_PER_SECOND * nodes, _STORM_SAMPLES * context.stats.sample_weight)
    for storm in context.stats.timeline.storms(least):
        yield _storm(context, storm, nodes)


def _storm(context: AuditContext, storm: Storm, nodes: int) -> Finding:
    first_ms = storm.first_s * 1000 - _STORM_MARGIN_MS
    last_ms = (storm.last_s + 1) * 1000 + _STORM_MARGIN_MS
    near = [(s, u) for s, u in context.leaves if u.first_ms <= last_ms and first_ms <= u.last_ms]
    parts = largest_first(
        (shape, usage.amount(has_ttl=True))
        for shape, usage in near
        if first_ms <= usage.first_ms and usage.last_ms <= last_ms
    )
    fields = {
        "kind": "expiry-storm",
        "severity": "risk",
        "title": f"An expiry storm is coming in {units.duration(max(1, storm.first_s))}",
        "reason": f"Up to {units.rounded(round(storm.peak_per_second / nodes))} keys a second "
        "will expire on a node. The server then spends up to 25 ms at a time on them, and "
        "every client waits. Make the application add a random part to each TTL.",
    }
    if sum(amount.keys for _, amount in parts) >= 0.9 * storm.keys:
        moment = datetime.fromtimestamp(math.ceil(context.taken_at + last_ms / 1000), UTC)
        options = ("--at", f"{moment:%Y-%m-%dT%H:%M:%SZ}", "--gt", "--spread", "auto")
        keys = patterns_for([shape for shape, _ in parts])
        # Keys that are written later with a much shorter TTL must not be kept until the storm.
        narrowed = Conditions(ttl_over=max(0, storm.first_s // 2))
        command = context.commands.write("expire", keys, options, narrowed=narrowed)
        fields["reason"] += " To spread these keys out, run the command "
        fields["reason"] += f"within {units.duration(max(1, storm.first_s // 2))}."
        return finding(parts, **fields, command=command)
    # These shapes have other expiry times too, and no filter selects a period, so no command.
    suspects = largest_first((shape, usage.amount(has_ttl=True)) for shape, usage in near)
    suspects = [part for part in suspects if part[1].keys >= storm.keys / 10]
    among = total(*(amount for _, amount in suspects))
    weight = context.stats.sample_weight
    keys_variance = storm.keys * (weight - 1)
    size = among.memory / (among.keys or 1)
    share = Amount(storm.keys, storm.keys * size, keys_variance, keys_variance * size * size)
    shapes = tuple(str(shape) for shape, _ in suspects)
    return finding([(context.top, share)], shapes=shapes, **fields)
