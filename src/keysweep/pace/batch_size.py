"""How many keys fit in a batch.

Another client waits for at most the one batch that the server is running, so the batch size sets
the latency that we add. Sleeping between batches changes only the load.
"""

_FIRST_SIZE = 10
MAX_SIZE = 10_000  # bounds our own memory, however generous the budget
# Each batch moves the cost estimate this fraction of the way towards what it measured.
_GAIN_IF_CHEAPER = 0.06
_FIRST_GAIN_IF_CHEAPER = 0.3  # until a batch has used half of its time budget
_GAIN_IF_MORE_EXPENSIVE = 0.35
_OVERRUN = 1.5  # a batch this many times over its budget replaces the estimate outright
_LOST_CPU_RISE = 1.3  # what remains of that, if the next batch costs as little as before
_FIXED_S = 20e-6  # about what any batch costs, whatever its size
# Emptied parts of a hash table cost almost nothing to scan, and do not predict what follows.
_CHEAPEST_UNIT_S = 0.2e-6
_SHRINK = 0.15  # after each batch that took too long
_TOLERATED_SHARE = 0.005  # of the batches may take too long
_MIN_SCALE = 0.25  # smaller batches are mostly overhead, and cannot split an expensive key anyway


class BatchSizer:
    """Estimates the server time for one unit of one kind of work, erring on the high side."""

    def __init__(self, budget_s: float) -> None:
        self._budget_s = budget_s
        self.unit_s = budget_s / _FIRST_SIZE
        self._gain_if_cheaper = _FIRST_GAIN_IF_CHEAPER
        self._quick_growth = 0
        self._before_s = 0.0  # the estimate before the last batch, if that one overran
        self._units = 0
        self._spent_s = 0.0

    def start_quickly(self, growth: int, first_size: int = _FIRST_SIZE) -> None:
        """For so little work that it would be over before its batches had reached their size.

        Until one uses half of its budget, each may be `growth` times as large as the last.
        """
        if not self._units:
            self._quick_growth, self.unit_s = growth, self._budget_s / first_size

    @property
    def mean_unit_s(self) -> float:
        return self._spent_s / max(1, self._units)

    def fitting(self, seconds: float) -> int:
        return min(int(seconds / self.unit_s), MAX_SIZE)

    def record(self, units: int, cost_s: float) -> None:
        self._units += units
        self._spent_s += cost_s
        measured_s = cost_s / units
        if cost_s > self._budget_s / 2:
            self._gain_if_cheaper, self._quick_growth = _GAIN_IF_CHEAPER, 0
        if self._quick_growth:
            grown_s = self._budget_s / (units * self._quick_growth)
            if (unit_s := max(measured_s, grown_s, _CHEAPEST_UNIT_S)) < self.unit_s:
                self.unit_s = unit_s
                return
        before_s, self._before_s = self._before_s, 0.0
        if cost_s < units * before_s * _LOST_CPU_RISE + _FIXED_S and before_s:
            # So the last batch was slow alone, mostly because the server had lost its CPU.
            self.unit_s = min(self.unit_s, before_s * _LOST_CPU_RISE)
            return
        if cost_s > _OVERRUN * self._budget_s:
            gain, self._before_s = 1.0, 0.0 if before_s else self.unit_s
        else:
            # A small batch is mostly fixed overhead, so it counts for less.
            weight = min(1.0, units * self.unit_s / self._budget_s)
            gain = weight * (
                _GAIN_IF_MORE_EXPENSIVE if measured_s > self.unit_s else self._gain_if_cheaper
            )
        unit_s = self.unit_s + gain * (measured_s - self.unit_s)
        self.unit_s = min(max(unit_s, _CHEAPEST_UNIT_S), self._budget_s)


class Margin:
    """When a few keys are far more expensive than the rest, a batch of the right average size
    often takes too long. This shrinks all batches until only about one in 200 does.
    """

    def __init__(self, too_long_s: float) -> None:
        self._too_long_s = too_long_s
        self.scale = 1.0

    def record(self, cost_s: float) -> None:
        if cost_s > self._too_long_s:
            self.scale = max(_MIN_SCALE, self.scale * (1 - _SHRINK))
        else:
            self.scale = min(1.0, self.scale * (1 + _SHRINK * _TOLERATED_SHARE))
