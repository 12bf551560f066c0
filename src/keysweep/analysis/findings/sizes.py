"""Keys so large that one command on them blocks the server."""

import math
from collections.abc import Iterator

from keysweep import units
from keysweep.analysis.commands import patterns_for
from keysweep.analysis.findings.context import AuditContext, finding, largest_first
from keysweep.analysis.key_stats import BIG, Amount
from keysweep.analysis.report import Finding
from keysweep.analysis.tree_report import largest_of
from keysweep.keys.conditions import BIG_KEY_BYTES, Conditions

_WHY = "Reading, copying or migrating such a key blocks the server for as long as that takes."
# Thousands of members. Lists and streams are freed by the block, of several kB each.
_SLOW_TO_FREE_BYTES = {
    "hash": 100_000,
    "set": 100_000,
    "zset": 100_000,
    "list": 10**7,
    "stream": 10**7,
}
_TRIMS = {
    "stream": "--older-than 30d",
    "zset": "--older-than 30d --score-unit seconds",
    "list": "--max-length 1000 --keep head",
}


def _advice(type: str) -> str:
    if type in _TRIMS:
        return (
            "To see what its old entries come to, run the command with `trim` in place of `scan`, "
            f"and add options such as `--type {type} {_TRIMS[type]} --dry-run`."
        )
    if type in ("hash", "set"):
        return "`keysweep members KEY PATTERN --delete` removes members in small batches."
    return "Split it up."


def big_keys(context: AuditContext) -> Iterator[Finding]:
    big = [(shape, usage) for shape, usage in context.leaves if BIG in usage.marked]
    for shape, usage in big:
        largest = largest_of(shape, usage, show_keys=context.show_keys)
        only = Conditions(larger_than=BIG_KEY_BYTES)
        yield finding(
            [(shape, usage.marked[BIG])],
            kind="big-keys",
            severity="risk",
            title="Big keys",
            reason=f"The largest is {largest.name}, a {largest.type} of "
            f"{units.size(largest.memory_bytes)}. {_WHY} {_advice(largest.type)}",
            command=context.commands.write("scan", patterns_for([shape]), narrowed=only),
        )
    counted = sum(server.big_keys or 0 for server in context.servers)
    if counted and not big and context.is_everything and not context.is_exact:
        yield Finding(
            kind="big-keys",
            severity="risk",
            title="Big keys that the sample missed",
            reason="The server itself counts this many strings of 1 MB or more and collections "
            f"of 65,536 members or more. {_WHY} Run the audit with --full to find them.",
            keys=counted,
            cost_bytes=counted * BIG_KEY_BYTES,
        )


def lazy_freeing_off(context: AuditContext) -> Iterator[Finding]:
    """Redis's default, and harmless while every value is small."""
    settings = sorted({name for server in context.servers for name in server.lazy_freeing_off})
    slow = largest_first(
        (shape, Amount(1, usage.largest.size))
        for shape, usage in context.leaves
        if usage.largest.size >= _SLOW_TO_FREE_BYTES.get(usage.largest.type, math.inf)
    )
    if settings and slow:
        yield finding(
            slow,
            keys=0,
            cost_bytes=round(slow[0][1].memory),
            kind="lazy-freeing-off",
            severity="risk",
            title="Lazy freeing is off",
            reason=f"These shapes hold collections of up to {units.size(slow[0][1].memory)}. When "
            "one expires, is evicted or is removed with DEL, every client waits while it is freed. "
            f"Set {', '.join(settings)} to yes.",
        )
