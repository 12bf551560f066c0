"""An audit's numbers as text, the same on the terminal and on the page."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from keysweep import units
from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import MEASURED, Audit, Finding, Growth, ShapeReport
from keysweep.spec import options as opt

_MAX_DATABASES = 8
_MOST = 0.9  # a prefix with this share of everything says nothing
_TO_DO = {
    "lost-ttl": "Check the keys that may have lost their TTL",
    "no-ttl": "Give these keys a TTL, if they are temporary",
    "old-generation": "Delete the old cache, if nothing reads it",
    "index-without-ttl": "Look for dead members in these indexes",
    "big-keys": "Split or trim the big keys",
    "lazy-freeing-off": "Turn lazy freeing on",
    "volatile-few-ttls": "Set more TTLs, or change the eviction policy",
    "allkeys-permanent": "Keep permanent keys safe from eviction",
    "noeviction-near-limit": "Free memory, or raise maxmemory",
    "evicting": "Free memory, or raise maxmemory",
}


def _error(value: float, error: float) -> str:
    return f" ±{math.ceil(100 * error / value)}%" if error and value else ""


def count(keys: int, error: int) -> str:
    return f"~{int(float(f'{keys:.3g}')):,}{_error(keys, error)}" if error else f"{keys:,}"


def memory(size: int, error: int) -> str:
    return f"~{units.size(size)}{_error(size, error)}" if error else units.size(size)


def percent(part: int, whole: int) -> str:
    """Never rounded to 0% or 100%, because even one key without a TTL matters."""
    share = 100 * part / whole if whole else 0
    return "<1%" if 0 < share < 1 else ">99%" if 99 < share < 100 else f"{share:.0f}%"


def no_ttl(shape: ShapeReport) -> str:
    return _share(shape.no_ttl, shape.no_ttl_error, shape.keys, shape.keys_error)


def no_ttl_memory(shape: ShapeReport) -> str:
    return _share(
        shape.no_ttl_bytes, shape.no_ttl_bytes_error, shape.memory_bytes, shape.memory_error
    )


def _share(part: int, part_error: int, whole: int, whole_error: int) -> str:
    """An estimate's error is in percentage points."""
    if not (whole_error and whole):
        return percent(part, whole)
    share = min(1.0, part / whole)
    rest_error = math.sqrt(max(0, whole_error**2 - part_error**2))
    points = math.ceil(100 * math.hypot((1 - share) * part_error, share * rest_error) / whole)
    return f"~{percent(part, whole)}" + (f" ±{points}" if points else "")


def never_expiring(audit: Audit) -> str:
    assert audit.tree
    tree = audit.tree
    if not tree.no_ttl:
        is_all = audit.exact and not audit.unjudged
        return "Every key expires." if is_all else "Every key that was measured expires."
    about = "about " if tree.keys_error else ""
    text = f"{about.capitalize()}{percent(tree.no_ttl, tree.keys)} of the keys never expire."
    if audit.has_sizes:
        share, size = percent(tree.no_ttl_bytes, tree.memory_bytes), units.size(tree.no_ttl_bytes)
        text += f" They hold {about}{share} of the keys' memory, or {size}."
    return text


def field_ttls(shape: ShapeReport) -> str:
    return f"field TTLs in {percent(shape.field_ttls, shape.keys)}" if shape.field_ttls else ""


def shares(counts: Mapping[str, int], whole: int) -> str:
    """The three largest, in their given order."""
    largest = sorted(filter(counts.get, counts), key=lambda label: -counts[label])[:3]
    if len(largest) == 1 and counts[largest[0]] >= whole - 1:
        return largest[0]
    return ", ".join(f"{k} {percent(counts[k], whole)}" for k in counts if k in largest)


def ttl_bins(shape: ShapeReport) -> dict[str, int]:
    *bounded, (_, more) = shape.ttls.items()
    return {**{f"≤{label}": keys for label, keys in bounded}, f">{bounded[-1][0]}": more}


def cost(finding: Finding) -> str:
    parts = []
    if finding.keys:
        noun = "key" if finding.keys == 1 else "keys"
        parts.append(f"{count(finding.keys, finding.keys_error)} {noun}")
    if finding.cost_bytes:
        parts.append(memory(finding.cost_bytes, finding.cost_error))
    return ", ".join(parts)


def to_do(finding: Finding) -> str:
    if finding.kind == "big-keys" and not finding.shapes:
        return f"Find the big keys that the sample missed, with {opt.FULL}"
    return _TO_DO.get(finding.kind, finding.title)


def first_to_do(findings: Iterable[Finding]) -> list[Finding]:
    """The most costly of each kind. The next storm cannot wait, and a flawed name can."""
    now = units.utc_text(datetime.now(UTC))

    def rank(each: Finding) -> tuple[bool, str, bool, bool]:
        due = each.at if each.at and each.at >= now else ""  # a snapshot's may be over
        return not due, due, each.severity == "naming", not (each.command and each.cost_bytes)

    by_kind: dict[str, Finding] = {}
    for each in sorted(findings, key=lambda each: (rank(each), -each.cost_bytes)):
        by_kind.setdefault(each.kind, each)
    return list(by_kind.values())


def prefixes(tree: ShapeReport) -> list[ShapeReport]:
    """They hold every key once, the largest first. One that holds nearly all is opened."""

    def size(shape: ShapeReport) -> int:
        return shape.memory_bytes if tree.memory_bytes else shape.keys

    found = [tree]
    while found[0].children and size(found[0]) >= _MOST * size(tree):
        found = sorted([*found[0].children, *found[1:]], key=size, reverse=True)
    return found


def fullness(memory: ServerMemory) -> str:
    if memory.used_bytes is None:
        return "The server does not say how much it uses."
    used = units.size(memory.used_bytes)
    if not memory.max_bytes:
        return f"{used} used{', with no maxmemory' * (memory.role != 'snapshot')}."
    evicted = f" It has evicted {units.keys(memory.evicted_keys)}." if memory.evicted_keys else ""
    share = f"{memory.fullness:.0%} full: {used} of {units.size(memory.max_bytes)}."
    return f"{share} {when_full(memory)}".rstrip() + evicted


def server(memory: ServerMemory) -> str:
    text = f"{memory.address}  {memory.product}, {memory.role}"
    if memory.used_bytes is None:
        return text
    limit = "once loaded" if memory.role == "snapshot" else "no maxmemory"
    if memory.max_bytes:
        limit = f"maxmemory {units.size(memory.max_bytes)}, {memory.policy}"
    return f"{text}; {units.size(memory.used_bytes)} used, {limit}"


def when_full(memory: ServerMemory) -> str:
    policy = memory.policy or ""
    if policy.startswith("allkeys"):
        return f"When it is full, any key can be evicted ({policy})."
    if policy.startswith("volatile"):
        return f"When it is full, keys that would expire are evicted early ({policy})."
    return "When it is full, writes fail (noeviction)." if policy == "noeviction" else ""


def moment(iso: str) -> str:
    """A time as an audit saves it."""
    return re.sub(r"^([\d-]+)T([\d:]+)Z$", r"\1 \2 UTC", iso)


def database(audit: Audit) -> str:
    return "several databases" if audit.db is None else f"db {audit.db}"


def measured(audit: Audit) -> int:
    return audit.skipped.get(MEASURED, 0)


def by_reason(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{units.keys(keys)} ({why})" for why, keys in counts.items())


def unjudged(audit: Audit) -> str:
    where = " in the sample" if audit.keys_per_measured > 1 else ""
    return f"Skipped{where}, because a filter could not judge them: {by_reason(audit.unjudged)}."


def accuracy(audit: Audit) -> str:
    keys = units.keys(measured(audit))
    if audit.status != "complete":
        basis = f": these figures come from only {keys}" if measured(audit) else ""
        return f"The audit is incomplete{basis}."
    if audit.exact:
        which = "key that the filters could judge" if audit.unjudged else "key"
        return f"Every {which} was counted, in {units.duration(audit.seconds)}."
    if not measured(audit):
        return f"This is a sample, which can miss rare shapes; use {opt.FULL} to count every key."
    return (
        f"Estimated from {keys}; ± is a 95% interval. A sample can miss rare shapes "
        f"and single big keys; use {opt.FULL} to count every key."
    )


def nothing_found(audit: Audit) -> str:
    if audit.status != "complete":
        return "The audit ended before it had measured any key."
    if audit.unjudged:
        return "None of the keys that the filters could judge matches."
    if not audit.exact:
        return "No key in the sample matches."
    return f"Database {audit.db} is empty." if audit.selection == "*" else "No key matches."


def other_databases(audit: Audit) -> str:
    named, rest = audit.other_databases[:_MAX_DATABASES], audit.other_databases[_MAX_DATABASES:]
    parts = [f"db {other.db} has {units.keys(other.keys)}" for other in named]
    if rest:
        parts.append(f"and {len(rest)} more with {units.keys(sum(other.keys for other in rest))}")
    advice = f"Choose one with {opt.DB}, or audit all with {opt.ALL_DBS}"
    return f"Not audited: {', '.join(parts)}. {advice}."


def summary(part: Audit) -> list[str]:
    """One of several databases: its server, db, keys, memory, findings and status."""
    keys = memory = ""
    is_partial = part.status != "complete" or bool(part.unjudged)
    if (tree := part.tree) and (tree.keys or not is_partial):
        is_estimate = bool(tree.keys_error) or not (part.exact or is_partial)
        mark = ("at least " if is_partial else "") + ("~" if is_estimate else "")
        keys = mark + (units.rounded(tree.keys) if is_estimate else f"{tree.keys:,}")
        memory = mark + units.size(tree.memory_bytes) if part.has_sizes else ""
    db = "?" if part.db is None else str(part.db)
    return [part.target, db, keys, memory, str(len(part.findings)), part.status]


def since(audit: Audit) -> str:
    then = moment(audit.since or "")
    if audit.since_server:
        return f"Compared with another server, {audit.since_server}, as of {then}"
    return f"Since {then}"


def keys_change(growth: Growth) -> str:
    difference = growth.keys - growth.keys_before
    return _signed(difference, count(abs(difference), growth.keys_error))


def memory_change(growth: Growth) -> str:
    difference = growth.memory_bytes - growth.memory_bytes_before
    return _signed(difference, memory(abs(difference), growth.memory_error))


def change(growth: Growth) -> str:
    keys = keys_change(growth)
    memory = (
        f"{memory_change(growth)}, " if growth.memory_bytes + growth.memory_bytes_before else ""
    )
    return f"{memory}{keys} {'key' if keys in ('+1', '-1') else 'keys'}"


def _signed(difference: int, amount: str) -> str:
    sign = "-" if difference < 0 else "+"
    return amount.replace("~", f"~ {sign}") if "~" in amount else sign + amount


def state(growth: Growth) -> str:
    if growth.state != "changed":
        return growth.state
    if not growth.keys:
        return "none in this sample" if growth.keys_error else "none counted now"
    if growth.keys_before:
        return ""
    return "none in the earlier sample" if growth.keys_error else "none counted before"


def unjudged_changes(audit: Audit) -> str:
    now, before = sum(audit.unjudged.values()), audit.since_unjudged
    if not (now or before):
        return ""
    return (
        f"This audit skipped {units.keys(now) if now else 'no key'}, and the earlier one "
        f"{f'{before:,}' if before else 'none'}. Skipped keys are not in the figures, and a "
        "change that they could explain is left out."
    )


def no_growth(audit: Audit) -> str:
    if audit.unjudged or audit.since_unjudged:
        return "No change can be proved."
    if audit.since_exact and audit.exact:
        return "No shape has changed."
    return "No shape has changed by more than sampling can explain."
