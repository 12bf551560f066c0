"""Giving keys TTLs, and taking them away."""

from dataclasses import dataclass

from keysweep.actions import Outcome, Scripted
from keysweep.client.link import Reply
from keysweep.client.scripts import script
from keysweep.keys.conditions import Conditions
from keysweep.keys.expiry import CappedWindow, Rule, spread_ms

TOO_LATE = "their expiry time had passed by the time they were reached"
UNCHANGED = "already has that expiry time"
TTL_BYTES = 64  # measured: 17 to 34, and the table that holds them has slack


@dataclass(frozen=True)
class TtlChange:
    rule: Rule
    amount_ms: int  # from now; or, if not relative, a Unix time or NO_EXPIRY
    is_relative: bool = False
    window_ms: int = 0
    capped: tuple[CappedWindow, ...] = ()  # the first that covers a key takes the window's place

    @property
    def is_repeatable(self) -> bool:
        """Counted from now, a TTL ends later each time, which only NX and LT turn down."""
        return not self.is_relative or self.rule.flags == "nx" or "lt" in self.rule.flags

    def amount_for(self, key: bytes) -> int:
        for window in self.capped:
            if window.covers(key):
                return self.amount_ms - window.early_ms + spread_ms(key, window.length_ms)
        return self.amount_ms + spread_ms(key, self.window_ms)

    def growth_bytes(self, keys: int) -> int:
        return keys * TTL_BYTES if self.rule.adds_ttls else 0

    def outcome(self, letters: str) -> Outcome:
        skipped = {"s": self.rule.why_skipped, "u": UNCHANGED}
        return Outcome.of_letters(letters, skipped=skipped, failed={"l": TOO_LATE})


class TtlScript(Scripted):
    def __init__(self, ending: str, conditions: Conditions, change: TtlChange) -> None:
        counting = b"in" if change.is_relative else b"at"
        super().__init__(script(ending), conditions, change.rule.flags.encode(), counting)
        self.change = change

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return list(map(self.change.amount_for, keys))


class SetTtl(TtlScript):
    writes = True

    def __init__(self, conditions: Conditions, change: TtlChange) -> None:
        super().__init__("set_expiry", conditions, change)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return self.change.outcome(b"".join(replies).decode())

    def growth_bytes(self, keys: list[bytes]) -> int:
        return self.change.growth_bytes(len(keys))
