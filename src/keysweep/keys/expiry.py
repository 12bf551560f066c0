"""Which keys get an expiry time, and which one. A Lua script applies the same rules."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from zlib import crc32

from keysweep.keys import policy
from keysweep.text import show
from keysweep.units import duration, exact_duration

NO_EXPIRY = -1
# Expiry runs on the main thread, and no client can slow it. At this rate clients do not notice.
EXPIRIES_PER_SECOND = 1000

SKIP_REASONS = {
    "nx": "already has a TTL",
    "xx": "has no TTL",
    "gt": "would not live longer",
    "lt": "would not expire sooner",
    "xx gt": "has no TTL, or would not live longer",
    "xx lt": "has no TTL, or would not expire sooner",
    "always": "",
}


@dataclass(frozen=True)
class Rule:
    """EXPIRE's flags. To GT and LT, a key with no TTL lives for ever."""

    flags: str

    @property
    def why_skipped(self) -> str:
        return SKIP_REASONS[self.flags]

    @property
    def adds_ttls(self) -> bool:
        return self.allows(NO_EXPIRY, 0)

    def allows(self, old: int, new: int) -> bool:
        if old == NO_EXPIRY:
            return self.flags in ("nx", "lt", "always")
        is_wrong_way = ("gt" in self.flags and new <= old) or ("lt" in self.flags and new >= old)
        return self.flags != "nx" and not is_wrong_way


@dataclass(frozen=True)
class CappedWindow:
    """The spread of the keys for which the usual window would pass a policy's max_ttl."""

    covers: Callable[[bytes], object]
    early_ms: int  # how long before the time that was asked for it starts
    length_ms: int
    note: str


def capped_windows(
    rules: Iterable[policy.Rule], ttl_ms: int, window_ms: int, most_early_ms: int
) -> tuple[CappedWindow, ...]:
    """The strictest first. Each ends at its limit, and moves forward before it gets narrower."""
    windows = []
    for rule in sorted(rules, key=lambda rule: rule.max_ttl_s or 0):
        if rule.max_ttl_s is None:
            continue
        # A TTL that is over the limit by itself is what the user asked for.
        if not 0 <= (room_ms := int(rule.max_ttl_s * 1000) - ttl_ms) < window_ms:
            continue
        early_ms = min(window_ms - room_ms, most_early_ms)
        note = (
            f"The policy's max_ttl for {show(rule.match.text)} is "
            f"{exact_duration(rule.max_ttl_s)}. Such keys are spread over the "
            f"{duration((early_ms + room_ms) / 1000)} before that, "
            f"so some expire up to {duration(early_ms / 1000)} earlier than asked."
        )
        windows.append(CappedWindow(rule.matcher(), early_ms, early_ms + room_ms, note))
    return tuple(windows)


def spread_ms(key: bytes, window_ms: int) -> int:
    """A key's offset in the window. It looks random, but a retried batch gets the same one."""
    return (crc32(key) * 0x9E3779B1 & 0xFFFFFFFF) * window_ms >> 32
