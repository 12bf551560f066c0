"""The names that a lane holds, by the action that each is waiting for.

A name is charged to the quota when it enters the first action, and until it leaves the last.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from keysweep.actions import Action, Outcome, size_of
from keysweep.pace.quota import Quota

_ALONE_UNITS = 4  # a command for each key costs about this many times more
_GATE_EVERY_S = 0.1  # one fsync serves all that was saved in this time


@dataclass
class Stage:
    action: Action
    names: list[bytes] = field(default_factory=list)
    alone: list[bytes] = field(default_factory=list)  # refused in a group, to be sent singly
    gated: list[bytes] = field(default_factory=list)
    gated_since: float = 0.0
    following: "Stage | None" = None


@dataclass
class Portion:
    stage: Stage
    names: list[bytes]
    units: int
    is_alone: bool
    is_repeat: bool  # its keys have all been counted before


class Backlog:
    def __init__(
        self,
        actions: list[Action],
        quota: Quota,
        fitting: Callable[[Action], int],
        repeats: Callable[[list[bytes]], set[bytes]],
    ) -> None:
        self._repeats = repeats
        self.selected: list[bytes] = []
        self.is_held_by_rate = False
        self._stages = [Stage(action) for action in actions]
        for stage, following in zip(self._stages, self._stages[1:], strict=False):
            stage.following = following
        self._last_first = self._stages[::-1]
        self._aftercare = next((s for s in self._stages if s.action.is_aftercare), None)
        self._quota = quota
        self._fitting = fitting
        self._charged = 0

    @property
    def is_empty(self) -> bool:
        return not self.selected and not any(s.names or s.alone or s.gated for s in self._stages)

    def waiting(self) -> Iterator[bytes]:
        """The names whose change has yet to be made."""
        yield from self.selected
        for stage in self._stages:
            if not stage.action.is_aftercare:
                yield from (*stage.names, *stage.alone, *stage.gated)

    def next_portion(self, *, admits: bool, only_aftercare: bool = False) -> Portion | None:
        """Work that is further along goes first, so that little is ever held."""
        for stage in self._last_first:
            if only_aftercare and not stage.action.is_aftercare:
                return None
            if stage.gated and (
                only_aftercare or time.monotonic() > stage.gated_since + _GATE_EVERY_S
            ):
                self.open_gates()
            if stage.alone or stage.names:
                return self._cut(stage)
        return self._cut(self._stages[0]) if admits and self._admit() else None

    def open_gates(self) -> bool:
        waiting = [stage for stage in self._stages if stage.gated]
        for stage in waiting:
            assert stage.action.gate
            stage.action.gate()
            stage.names += stage.gated
            stage.gated = []
        return bool(waiting)

    def _admit(self) -> bool:
        first = self._stages[0]
        wanted = len(self.selected)
        if first.action.sends:
            wanted = min(wanted, self._fitting(first.action))
        granted = self._quota.take(wanted, time.monotonic())
        self.is_held_by_rate = granted < wanted
        self._charged += granted
        first.names += self.selected[:granted]
        del self.selected[:granted]
        return granted > 0

    def _cut(self, stage: Stage) -> Portion:
        action = stage.action
        queue, each = (stage.alone, _ALONE_UNITS) if stage.alone else (stage.names, 1)
        fitting = self._fitting(action) if action.sends else len(queue) * each
        names = queue[: max(1, fitting // each)]
        repeats = set() if action.is_aftercare else self._repeats(names)
        if repeats:  # they go in a batch of their own, since its reply may be only a sum
            queue[: len(names)] = sorted(names, key=lambda name: name not in repeats)
            names = [name for name in names if name in repeats]
        units = len(names) * each
        if per_unit := action.bytes_per_unit:
            totals = list(accumulate([each + size_of(name) // per_unit for name in names]))
            del names[max(1, bisect_right(totals, fitting)) :]
            units = totals[len(names) - 1]
        del queue[: len(names)]
        return Portion(stage, names, units, queue is stage.alone, bool(repeats))

    def pass_on(self, portion: Portion, outcome: Outcome, one_by_one: list[bytes]) -> None:
        stage, following = portion.stage, portion.stage.following
        stage.alone += one_by_one
        self._stages[0].names += outcome.again
        staying = len(one_by_one) + len(outcome.again)
        if self._aftercare:
            self._aftercare.names += outcome.absent
        if following and outcome.onward:
            if not following.gated:
                following.gated_since = time.monotonic()
            (following.gated if following.action.gate else following.names).extend(outcome.onward)
            staying += len(outcome.onward)
        if not stage.action.is_aftercare:
            self.discharge(len(portion.names) - staying, outcome.changed + outcome.listed)

    def discharge(self, names: int, used: int) -> None:
        self._charged -= names
        self._quota.settle(names, used)

    def send_back(self) -> None:
        """Every key that has not been changed yet starts again at the first action."""
        for stage in self._stages[1:]:
            if not stage.action.is_aftercare:
                names = [*stage.names, *stage.alone, *stage.gated]
                stage.action.release(names)
                self._stages[0].names += names
                stage.names, stage.alone, stage.gated = [], [], []

    def abandon(self) -> None:
        """What is still held lies after the cursor, and will be fetched again."""
        self.discharge(self._charged, 0)
        for stage in self._stages:
            stage.action.release([*stage.names, *stage.alone, *stage.gated])
