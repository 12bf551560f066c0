"""Which scores of a sorted set are older than a moment, and whether they are times at all."""

from dataclasses import dataclass
from typing import Self

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.kinds import MAX_SECONDS

_PER_SECOND = {"seconds": 1, "ms": 1000, "negative-seconds": -1}
# From 2000 until 100 years from now, so that no score is a time in two of the units.
_EARLIEST_S = 946_684_800


@dataclass(frozen=True)
class OldScores:
    unit: str
    before: float  # a Unix time. A score of exactly that time is not old
    now: float

    @classmethod
    def of(cls, older_than: float, unit: str | None, now: float) -> Self:
        if unit is None:
            raise RefusedError(
                f"{opt.OLDER_THAN} reads a sorted set's scores as times, so it needs "
                f"{opt.SCORE_UNIT}: {', '.join(_PER_SECOND)}"
            )
        return cls(unit, now - older_than, now)

    @property
    def are_highest(self) -> bool:
        """Whether the old members are at the end of the set, and not at its start."""
        return _PER_SECOND[self.unit] < 0

    @property
    def limit(self) -> float:
        return self.before * _PER_SECOND[self.unit]

    @property
    def range(self) -> tuple[bytes, bytes]:
        """The min and max for ZCOUNT and ZRANGEBYSCORE."""
        limit = b"(%r" % self.limit
        return (limit, b"+inf") if self.are_highest else (b"-inf", limit)

    def is_old(self, score: float) -> bool:
        return score > self.limit if self.are_highest else score < self.limit

    def time_of(self, score: float) -> float:
        return score / _PER_SECOND[self.unit]

    @property
    def plausible(self) -> list[float]:
        """The lowest and the highest score that can be a time."""
        return sorted(at * _PER_SECOND[self.unit] for at in (_EARLIEST_S, self.now + MAX_SECONDS))

    @property
    def why_not_times(self) -> str:
        return f"sorted sets with scores that are no times in {self.unit}"

    def are_times(self, lowest: float, highest: float) -> bool:
        """Of a set with these scores at its ends. One that is no time puts all of them in doubt."""
        least, most = self.plausible
        return least <= lowest and highest <= most
