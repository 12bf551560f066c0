"""Keys that live too long, or end together: missing TTLs, old generations, expiry storms."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from keysweep.auditing.commands import keys_of
from keysweep.auditing.findings.evidence import (
    Evidence,
    dearest,
    finding,
    looks_disposable,
    words_of,
)
from keysweep.auditing.report import Finding
from keysweep.auditing.timeline import Storm
from keysweep.auditing.usage import Amount, Usage, total
from keysweep.keys import units
from keysweep.keys.conditions import Conditions
from keysweep.keys.deadlines import EXPIRIES_PER_SECOND
from keysweep.keys.quoting import show
from keysweep.keys.shapes import Shape

_STORM_PER_SECOND = 3 * EXPIRIES_PER_SECOND  # on one node; from here on other clients notice
_STORM_SAMPLES = 10  # fewer sampled keys in one second can be chance
_STORM_MARGIN_MS = 2000
_GENERATION = re.compile(rb"((?:.*[^a-zA-Z0-9])?v)(\d+)|()(\d)", re.DOTALL)  # or Django's `:1:`


def missing_ttls(evidence: Evidence) -> Iterator[Finding]:
    for shape, usage in evidence.leaves:
        permanent = usage.amount(has_ttl=False)
        if not permanent.keys:
            continue
        wiped, kept = (usage.amount(type="string", has_ttl=has) for has in (False, True))
        ttl = units.round_ttl(usage.longest_ttl_ms / 1000)
        if 0 < wiped.keys < kept.keys:
            only = Conditions(type="string" if len(usage.types) > 1 else None, no_ttl=True)
            yield finding(
                [(shape, wiped)],
                kind="lost-ttl",
                severity="waste",
                title="Some keys have lost their TTL",
                reason=f"{evidence.count(kept.keys).capitalize()} strings of this shape have a "
                "TTL and these have none: the mark of a plain SET, which wipes it. Mend the "
                "writer with SET ... EX, or with KEEPTTL where it updates.",
                command=_backfill(evidence, shape, ttl, only),
            )
        elif looks_disposable(shape) and (shape.has_ids or _is_one_of_many(shape)):
            advice = "The command gives them the longest TTL that the others have."
            if not usage.longest_ttl_ms:
                ttl = "30d" if b"sess" in words_of(shape) else "7d"
                advice = f"The command's {ttl} is a guess: put in what the application needs."
            yield finding(
                [(shape, permanent)],
                kind="no-ttl",
                severity="waste",
                title="Disposable keys have no TTL",
                reason="The name says that they are temporary, but nothing will ever remove "
                f"them. Have the writer set a TTL with the value. {advice}",
                command=_backfill(evidence, shape, ttl, Conditions(no_ttl=True)),
            )


def _is_one_of_many(shape: Shape[Usage]) -> bool:
    """Like `cache:home`; `sessions` or `cache:hits` may well be a registry or a counter."""
    return len(shape.segments) > 1 and len(shape.branches[-2].children) > 3


def _backfill(evidence: Evidence, shape: Shape[Usage], ttl: str, only: Conditions) -> str | None:
    options = ("--ttl", ttl, "--spread", "auto")
    return evidence.commands.write("expire", keys_of([shape]), *options, narrowed=only)


def old_generations(evidence: Evidence) -> Iterator[Finding]:
    for parent in evidence.top.walk():
        families: dict[bytes, list[tuple[int, Shape[Usage]]]] = defaultdict(list)
        for shape in parent.children():
            found = _GENERATION.fullmatch(shape.segments[-1])
            if found and (found[1] or parent.segments == (b"",)) and shape.branches[-1].children:
                families[found[1] or b""].append((int(found[2] or found[4]), shape))
        for family in families.values():
            *old, newest = (shape for _, shape in sorted(family, key=lambda pair: pair[0]))
            if old and _is_cache(newest):
                yield _old_generation(evidence, old, newest)


def _under(shape: Shape[Usage]) -> list[tuple[Shape[Usage], Usage]]:
    return [leaf for child in shape.children() for leaf in child.leaves()]


def _is_cache(generation: Shape[Usage]) -> bool:
    """Two versions of permanent data may both be in use."""
    leaves = _under(generation)
    expiring, permanent = (
        sum(usage.amount(has_ttl=has).keys for _, usage in leaves) for has in (True, False)
    )
    return looks_disposable(generation) or expiring > permanent


def _old_generation(evidence: Evidence, old: list[Shape[Usage]], newest: Shape[Usage]) -> Finding:
    def text(shape: Shape[Usage]) -> str:
        return show(shape.text + shape.separator + b"*")

    parts = [(shape, total(*(usage.amount() for _, usage in _under(shape)))) for shape in old]
    return finding(
        parts,
        shapes=tuple(map(text, old)),
        kind="old-generation",
        severity="waste",
        title="An old generation of a cache is still here",
        reason=f"{text(newest)} is newer. If no running release reads the old keys any more, "
        "they only hold memory.",
        command=evidence.commands.write("delete", keys_of(old, below=True)),
    )


def storms(evidence: Evidence) -> Iterator[Finding]:
    nodes = max(1, len(evidence.servers))
    least = max(_STORM_PER_SECOND * nodes, _STORM_SAMPLES * evidence.census.usual_weight)
    for storm in evidence.census.timeline.storms(least):
        yield _storm(evidence, storm, nodes)


def _storm(evidence: Evidence, storm: Storm, nodes: int) -> Finding:
    first_ms = storm.first_s * 1000 - _STORM_MARGIN_MS
    last_ms = (storm.last_s + 1) * 1000 + _STORM_MARGIN_MS
    near = [(s, u) for s, u in evidence.leaves if u.first_ms <= last_ms and first_ms <= u.last_ms]
    parts = dearest(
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
        "every client waits. Have the writer add a random part to each TTL.",
    }
    if sum(amount.keys for _, amount in parts) >= 0.9 * storm.keys:
        moment = datetime.fromtimestamp(math.ceil(evidence.taken_at + last_ms / 1000), UTC)
        options = ("--at", f"{moment:%Y-%m-%dT%H:%M:%SZ}", "--gt", "--spread", "auto")
        keys = keys_of([shape for shape, _ in parts])
        command = evidence.commands.write("expire", keys, *options, narrowed=Conditions(ttl_over=0))
        return finding(parts, **fields, command=command)
    # Its shapes hold other deadlines too, and no selection takes a stretch of time.
    suspects = dearest((shape, usage.amount(has_ttl=True)) for shape, usage in near)
    suspects = [part for part in suspects if part[1].keys >= storm.keys / 10]
    among = total(*(amount for _, amount in suspects))
    weight = evidence.census.usual_weight
    keys_variance = storm.keys * (weight - 1)
    size = among.memory / (among.keys or 1)
    share = Amount(storm.keys, storm.keys * size, keys_variance, keys_variance * size * size)
    shapes = tuple(str(shape) for shape, _ in suspects)
    return finding([(evidence.top, share)], shapes=shapes, **fields)
