"""Which keys get an expiry time, and which one. A Lua script applies the same rules."""

from dataclasses import dataclass
from zlib import crc32

from keysweep.errors import RefusedError

NO_EXPIRY = -1
# Expiry runs on the main thread, and no client can slow it. At this rate clients do not notice.
EXPIRIES_PER_SECOND = 1000

_SKIP_REASONS = {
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

    def __post_init__(self) -> None:
        if self.flags not in _SKIP_REASONS:
            raise RefusedError(
                "choose one of --nx, --xx, --gt, --lt and --always; "
                "only --xx goes with --gt or --lt"
            )

    @property
    def why_skipped(self) -> str:
        return _SKIP_REASONS[self.flags]

    @property
    def adds_ttls(self) -> bool:
        return self.allows(NO_EXPIRY, 0)

    def allows(self, old: int, new: int) -> bool:
        if old == NO_EXPIRY:
            return self.flags in ("nx", "lt", "always")
        is_wrong_way = ("gt" in self.flags and new <= old) or ("lt" in self.flags and new >= old)
        return self.flags != "nx" and not is_wrong_way


def spread_ms(key: bytes, window_ms: int) -> int:
    """A key's offset in the window. It looks random, but a retried batch gets the same one."""
    return (crc32(key) * 0x9E3779B1 & 0xFFFFFFFF) * window_ms >> 32
