"""How far apart to send batches that travel to a distant server together.

They leave on a clock. A network that delays one and not the next delivers them in a bunch, which
the server runs before it answers anyone else. The times at which each began and ended there show
this, and the clock then slows down.
"""

from keysweep.pace.load import MIN_SHARE

_SAME_READ_S = 8e-6  # with a shorter gap, the server has served nobody between two batches
_WAITING_S = 150e-6  # with a shorter gap, the second batch was there before the first had ended
_TOLERATED_SHARE = 0.003  # of the time, a request that arrives may have to wait too long
_SLOWING = 0.03  # for each `too_long_s` of such time
_WORST_BUNCH = 2  # in `too_long_s`: one hiccup must not slow the run for long
_FIRST_SHARE = 0.5
_EARLY = 0.25  # of a gap: sleeps overshoot, and so much of that may be made up
_CATCH_UP = 1.15  # after a delay, the clock may run this much faster than the load allows


class Spacing:
    def __init__(self, too_long_s: float) -> None:
        self._too_long_s = too_long_s
        self.share = (
            _FIRST_SHARE  # of the server's time that batches may take without harmful bunches
        )
        self.next_at = 0.0
        self._ended_at = 0.0  # on the server's clock
        self._run_s = 0.0  # of the batches that it has last run without a break
        self._run_before_s = 0.0  # the same, if the last run was waiting behind them
        self._is_bunch = False

    def sent(self, now: float, cost_s: float, load_share: float) -> None:
        gap_s = cost_s / min(self.share, load_share * _CATCH_UP)
        self.next_at = max(self.next_at, now - gap_s * _EARLY) + gap_s

    def record(self, began_at: float, ended_at: float) -> None:
        """When a batch began and ended, on the server's clock."""
        gap_s, cost_s = began_at - self._ended_at, ended_at - began_at
        self._ended_at = ended_at
        if 0 <= gap_s < _SAME_READ_S:
            self._run_s, self._is_bunch = self._run_s + cost_s, True
            return
        self._judge(min(max(0.0, gap_s), self._too_long_s * 100) + self._run_s)
        self._is_bunch = 0 <= gap_s < _WAITING_S
        self._run_before_s, self._run_s = self._run_s + gap_s if self._is_bunch else 0.0, cost_s

    def _judge(self, elapsed_s: float) -> None:
        """A request waits for the rest of one run, and for all of a run that is waiting too."""
        limit_s, run_s, before_s = self._too_long_s, self._run_s, self._run_before_s
        late_s = max(0.0, run_s - limit_s) + min(before_s, max(0.0, before_s + run_s - limit_s))
        late_s = min(late_s, _WORST_BUNCH * limit_s) if self._is_bunch else 0.0
        self.share *= 1 + _SLOWING * (elapsed_s * _TOLERATED_SHARE - late_s) / limit_s
        self.share = min(1.0, max(MIN_SHARE, self.share))
