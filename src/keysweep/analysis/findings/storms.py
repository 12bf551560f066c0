"""Expiry storms: many keys that expire at the same time."""

import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from keysweep import units
from keysweep.analysis.commands import patterns_for
from keysweep.analysis.findings.context import AuditContext, finding, parts_of
from keysweep.analysis.formatting import moment
from keysweep.analysis.key_stats import ALL_FIELDS_EXPIRE, Amount, total
from keysweep.analysis.report import Finding
from keysweep.analysis.timeline import Storm
from keysweep.keys.conditions import Conditions
from keysweep.keys.expiry import EXPIRIES_PER_SECOND

_STORM_PER_SECOND = 3 * EXPIRIES_PER_SECOND  # on one node; from here on other clients notice
_STORM_SAMPLES = 10  # fewer sampled keys in one second can be chance
_STORM_MARGIN_MS = 2000


def storms(context: AuditContext) -> Iterator[Finding]:
    nodes = max(1, len(context.servers))
    least = max(_STORM_PER_SECOND * nodes, _STORM_SAMPLES * context.stats.sample_weight)
    for storm in context.stats.timeline.storms(least, context.stats.sample_weight):
        yield _storm(context, storm)


def _storm(context: AuditContext, storm: Storm) -> Finding:
    first_ms = storm.first_s * 1000 - _STORM_MARGIN_MS
    last_ms = (storm.last_s + 1) * 1000 + _STORM_MARGIN_MS
    # `expire` can spread a shape only if all of it is due, and only by the keys' own TTLs.
    due = [
        (shape, usage)
        for shape, usage in context.leaves
        if first_ms <= usage.first_ms <= usage.last_ms <= last_ms
        and ALL_FIELDS_EXPIRE not in usage.marked
    ]
    parts = parts_of(due, has_ttl=True)

    def time_of(second: float) -> str:
        return units.utc_text(datetime.fromtimestamp(math.ceil(context.origin + second), UTC))

    # Only a snapshot's times count from long ago.
    is_snapshot = any(server.role == "snapshot" for server in context.servers)
    age_s = time.time() - context.origin if is_snapshot else -math.inf
    will = "were due to" if storm.first_s < age_s else "will"
    fields = {
        "kind": "expiry-storm",
        "severity": "risk",
        "title": f"An expiry storm at {moment(time_of(storm.first_s))}",
        "at": time_of(storm.first_s),
        "reason": f"About {units.rounded(round(storm.keys))} keys {will} expire within "
        f"{storm.last_s + 1 - storm.first_s:,} s. The server then spends up to 25 ms "
        "at a time on them, and every client waits. Make the application add a random part to "
        "each TTL.",
    }
    if sum(amount.keys for _, amount in parts) >= 0.9 * storm.keys:
        options = ("--at", time_of(last_ms / 1000), "--gt", "--spread", "auto")
        keys = patterns_for([shape for shape, _ in parts])
        # Keys that are written later with a much shorter TTL must not be kept until the storm.
        half_s = math.prod(units.whole_units(max(0, storm.first_s // 2), least=2))
        narrowed, deadline = Conditions(ttl_over=half_s), time_of(storm.first_s - half_s - 1)
        advice, command = context.commands.advise("expire", keys, options, narrowed, doubt=None)
        if age_s >= storm.first_s - half_s - 1:
            command = None
            advice = " To spread such keys out, audit the server itself or a newer file."
        elif command and not advice:
            advice = (
                " Unless they must end at exactly that time, spread them out: run the command "
                f"before {moment(deadline)}."
            )
        fields["reason"] += advice
        return finding(parts, **fields, command=command, run_before=command and deadline)
    # These shapes have other expiry times too, and no filter selects a period, so no command.
    overlapping = (
        (shape, usage)
        for shape, usage in context.top.leaves()
        if usage.first_ms <= last_ms and first_ms <= usage.last_ms
    )
    suspects = [p for p in parts_of(overlapping, has_ttl=True) if p[1].keys >= storm.keys / 10]
    among = total(*(amount for _, amount in suspects))
    weight = context.stats.sample_weight
    keys_variance = storm.keys * (weight - 1)
    size = among.memory / (among.keys or 1)
    share = Amount(storm.keys, storm.keys * size, keys_variance, keys_variance * size * size)
    shapes = tuple(str(shape) for shape, _ in suspects)
    return finding([(context.top, share)], shapes=shapes, **fields)
