"""`--until-memory`: letting through only as many keys as must go.

Keys pass in rounds, and after each the server's own figure is read again. MEMORY USAGE is only an
estimate, so a round takes no more keys than all earlier ones have, starting with one. And it takes
at most half of what is still to be freed, going by what the earlier ones really freed.
"""

import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from keysweep import units
from keysweep.actions import Local, Outcome
from keysweep.client.link import GiveUp, Reply, UnavailableError
from keysweep.client.node import Info, Node, counted_memory, info_commands
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Facts
from keysweep.spec import options as opt

_ROUND_SHARE = 0.5
_MARGIN_BYTES = 64 << 10  # or the next client to connect would be enough to pass the goal again
_LONGEST_ROUND_S = 0.5  # the application frees memory too
_FREEING_POLL_S = 0.005


@dataclass
class MemoryGoal:
    """For each primary: a number of bytes, or a percentage of its maxmemory."""

    amount: float
    is_percent: bool
    is_dry_run: bool
    left: dict[str, int] = field(default_factory=dict)  # the bytes above it, by node, as last read

    @classmethod
    def parse(cls, goal: int | str, *, dry_run: bool) -> "MemoryGoal":
        text = str(goal).strip()
        if text.endswith("%"):
            percent = units.parse_percent(str(opt.UNTIL_MEMORY), text)
            return cls(percent, is_percent=True, is_dry_run=dry_run)
        # Read as bytes, `80` would delete every match.
        if isinstance(goal, str) and text.replace(".", "", 1).isdigit():
            raise RefusedError(f"{opt.UNTIL_MEMORY} {text} needs a unit, as in {text}% or {text}MB")
        if not isinstance(goal, str) and type(goal) is not int:
            raise RefusedError(
                'until_memory takes a number of bytes, or text such as "80%" or "2GB"'
            )
        size = units.parse_size(str(opt.UNTIL_MEMORY), text)
        return cls(size, is_percent=False, is_dry_run=dry_run)

    def bytes_on(self, node: Node) -> int:
        if counted_memory(node.info) is None:
            raise RefusedError(
                f"{opt.UNTIL_MEMORY} needs INFO memory, which {node.address} denies; allow it "
                "(+info)"
            )
        if not self.is_percent:
            return int(self.amount)
        if not (limit := node.info.number("maxmemory")):
            raise RefusedError(
                f"{node.address} has no maxmemory to take {self} of; "
                f"give {opt.UNTIL_MEMORY} a size, such as 2GB"
            )
        return int(limit * self.amount / 100)

    def above_on(self, node: Node) -> int:
        return (counted_memory(node.info) or 0) - self.bytes_on(node)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.is_percent else units.size(self.amount)


@dataclass
class _Passed:
    """The keys that have been let through since a reading."""

    left_bytes: int  # at that reading
    keys: int = 0
    estimated_bytes: int = 0

    def freed_per_estimated(self, left_bytes: int) -> float:
        return (self.left_bytes - left_bytes) / self.estimated_bytes if self.keys else 1.0


class UntilMemory(Local):
    """It follows an inspection that calls `measured`."""

    def __init__(self, goal: MemoryGoal, node: Node) -> None:
        self.is_met = False
        self._goal = goal
        self._goal_bytes = goal.bytes_on(node)
        self._node = node
        self._sizes: dict[bytes, int] = {}  # of the keys that wait here
        self._first_bytes = self._left_bytes = 0  # to free
        self._run, self._round = _Passed(0), _Passed(0)
        self._allowed_bytes = 0.0  # by the estimates
        self._allowed_keys = 0
        self._ends_at = 0.0

    def measured(self, key: bytes, facts: Facts) -> None:
        self._sizes[key] = max(facts.size, 1)

    @property
    def fraction(self) -> float:
        return min(1.0, 1 - self._left_bytes / self._first_bytes) if self._first_bytes else 0.0

    @property
    def is_due_for_review(self) -> bool:
        is_spent = self._allowed_bytes <= 0 or self._allowed_keys <= 0
        return is_spent or time.monotonic() > self._ends_at

    def awaits_review(self, *, is_at_end: bool) -> bool:
        return not self.is_met if is_at_end else self.is_due_for_review

    def passable(self, keys: list[bytes]) -> int:
        if self.is_due_for_review:
            return 0
        totals = list(accumulate(self._sizes.get(key, 1) for key in keys[: self._allowed_keys]))
        return min(len(totals), bisect_right(totals, self._allowed_bytes) + 1)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        size = sum(self._sizes.pop(key, 1) for key in keys)
        for passed in (self._run, self._round):
            passed.keys += len(keys)
            passed.estimated_bytes += size
        self._allowed_keys -= len(keys)
        self._allowed_bytes -= size
        self._left_bytes -= size
        if self._goal.is_dry_run:
            self._goal.left[self._node.id] -= size
        return Outcome(onward=keys)

    def release(self, keys: list[bytes]) -> None:
        for key in keys:
            self._sizes.pop(key, None)

    def review(self, sleep_until: Callable[[float], None], give_up: GiveUp) -> bool:
        """Once the keys that have passed are deleted: begin a round, or say that the goal is met.

        A dry run frees nothing, so it reads the server once and then goes by the estimates.
        """
        left, id = self._goal.left, self._node.id
        if not (self._goal.is_dry_run and id in left):
            left[id] = self._settled_bytes(sleep_until, give_up) - self._goal_bytes
        self._left_bytes = left[id] + (_MARGIN_BYTES if self._first_bytes or left[id] > 0 else 0)
        self._first_bytes = max(self._first_bytes, self._left_bytes)
        self.is_met = self._left_bytes <= 0
        # The application's writes hide what was freed, so the estimates are only ever scaled up.
        scale = max(1.0, *(p.freed_per_estimated(left[id]) for p in (self._run, self._round)))
        self._allowed_bytes = self._left_bytes * _ROUND_SHARE / scale
        self._allowed_keys = max(1, self._run.keys)
        self._round = _Passed(left[id])
        if not self._run.keys:
            self._run = _Passed(left[id])
        self._ends_at = time.monotonic() + _LONGEST_ROUND_S + 8 * self._node.link.round_trip_s
        return self.is_met

    def _settled_bytes(self, sleep_until: Callable[[float], None], give_up: GiveUp) -> int:
        """Big values are freed in the background, in order. Later ones are not ours to wait for."""
        awaited = None
        while True:
            info = Info(self._node.link.ask_until(give_up, info_commands("memory")))
            if (used := counted_memory(info)) is None:
                raise UnavailableError("it has stopped reporting its used memory")
            pending = info.number("lazyfree_pending_objects") or 0
            freed = info.number("lazyfreed_objects") or 0
            awaited = awaited or freed + pending
            if not pending or freed >= awaited:
                return used
            sleep_until(time.monotonic() + _FREEING_POLL_S)
