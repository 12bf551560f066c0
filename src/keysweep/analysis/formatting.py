"""An audit's numbers as text, the same on the terminal and on the page."""

import math
from collections.abc import Mapping

from keysweep.analysis.memory import ServerMemory
from keysweep.analysis.report import Audit, Finding, ShapeReport
from keysweep.keys import units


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
    share = percent(shape.no_ttl, shape.keys)
    if not shape.keys_error:
        return share
    part = min(1.0, shape.no_ttl / shape.keys)
    points = math.ceil(100 * shape.keys_error / shape.keys * math.sqrt(part * (1 - part)))
    return f"~{share} ±{points}" if points else f"~{share}"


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


def server(memory: ServerMemory) -> str:
    text = f"{memory.address}  {memory.product}, {memory.role}"
    if memory.used_bytes is None:
        return text
    limit = "no maxmemory"
    if memory.max_bytes:
        limit = f"maxmemory {units.size(memory.max_bytes)}, {memory.policy}"
    return f"{text}; {units.size(memory.used_bytes)} used, {limit}"


def accuracy(audit: Audit) -> str:
    measured = units.keys(sum(audit.skipped.values()))
    if audit.status != "complete":
        return f"The audit is incomplete: these figures come from only {measured}."
    if audit.exact:
        return f"Every key was counted, in {units.duration(audit.seconds)}."
    return (
        f"Estimated from {measured}; ± is a 95% interval. A sample can miss rare shapes "
        "and single big keys; use --full to count every key."
    )


def change(before: int, now: int, *, is_memory: bool = False) -> str:
    amount = units.size(abs(now - before)) if is_memory else f"{abs(now - before):,}"
    return f"{'+' if now >= before else '-'}{amount}"
