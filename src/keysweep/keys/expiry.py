"""Which keys get a deadline, and when. lua/deadlines.lua applies the same rules at a change."""

from dataclasses import dataclass
from zlib import crc32

from keysweep.errors import RefusedError

NO_EXPIRY = -1
# Expiry runs on the main thread, and no client can slow it. At this rate it is not felt.
EXPIRIES_PER_SECOND = 1000

_SPARED = {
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
        if self.flags not in _SPARED:
            raise RefusedError(
                "choose one of --nx, --xx, --gt, --lt and --always; "
                "only --xx goes with --gt or --lt"
            )

    @property
    def why_skipped(self) -> str:
        return _SPARED[self.flags]

    @property
    def adds_ttls(self) -> bool:
        return self.allows(NO_EXPIRY, 0)

    def allows(self, old: int, new: int) -> bool:
        if old == NO_EXPIRY:
            return self.flags in ("nx", "lt", "always")
        is_wrong_way = ("gt" in self.flags and new <= old) or ("lt" in self.flags and new >= old)
        return self.flags != "nx" and not is_wrong_way


def spread_ms(name: bytes, window_ms: int) -> int:
    """A key's place in the window. It looks random, yet a repeated step finds the same one."""
    return (crc32(name) * 0x9E3779B1 & 0xFFFFFFFF) * window_ms >> 32
