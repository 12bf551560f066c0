"""How many keys fit in a step.

Another client waits for at most the one step that the server is busy with, so a step's size
sets the latency that we add. Resting between steps changes only the load.
"""

_FIRST_SIZE = 10
MAX_SIZE = 10_000  # bounds our own memory, however generous the budget
_GROWTH = 0.06  # of the gap to a cheaper measurement, closed by each full step
_FIRST_GROWTH = 0.3  # the same, until a step has filled half of its budget
_CAUTION = 0.35  # of the gap to a dearer one
_OVERRUN = 1.5  # a step this far past its budget is believed at once
# Emptied stretches of a table cost next to nothing, and say nothing of what comes after them.
_CHEAPEST_UNIT_S = 0.2e-6
_CUT = 0.15  # after each step that was too long
_TOLERATED = 0.005
_LEAST_SCALE = 0.25  # smaller steps are mostly overhead, and cannot split a dear key anyway


class BatchSizer:
    """Learns what one unit of one kind of work costs the server, leaning to the dear side."""

    def __init__(self, budget_s: float) -> None:
        self._budget_s = budget_s
        self.unit_s = budget_s / _FIRST_SIZE
        self._growth = _FIRST_GROWTH
        self._units = 0
        self._spent_s = 0.0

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
            self._growth = _GROWTH
        if cost_s > _OVERRUN * self._budget_s:
            gain = 1.0
        else:
            # A small batch is mostly fixed overhead, so it counts for less.
            weight = min(1.0, units * self.unit_s / self._budget_s)
            gain = weight * (_CAUTION if measured_s > self.unit_s else self._growth)
        unit_s = self.unit_s + gain * (measured_s - self.unit_s)
        self.unit_s = min(max(unit_s, _CHEAPEST_UNIT_S), self._budget_s)


class Margin:
    """Where a few keys cost far more than the rest, a step of the right mean size is often too
    long. This shrinks every step until about one in two hundred is.
    """

    def __init__(self, too_long_s: float) -> None:
        self._too_long_s = too_long_s
        self.scale = 1.0

    def record(self, cost_s: float) -> None:
        if cost_s > self._too_long_s:
            self.scale = max(_LEAST_SCALE, self.scale * (1 - _CUT))
        else:
            self.scale = min(1.0, self.scale * (1 + _CUT * _TOLERATED))
