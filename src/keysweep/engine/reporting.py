"""Turning a run's state into progress events and its result."""

import time
from collections import deque

from keysweep.client.topology import Gap
from keysweep.engine.events import NodeReport, OnProgress, Progress, Result, Status, total
from keysweep.engine.run import Run
from keysweep.engine.session import Session
from keysweep.engine.stop import CANCELLED

_EVERY_S = 0.1
_WINDOW_S = 5.0  # rate and time left follow the recent past


class Reporter:
    def __init__(self, session: Session, run: Run, on_progress: OnProgress | None) -> None:
        self._session = session
        self._run = run
        self._on_progress = on_progress
        self._recent: deque[tuple[float, float, int]] = deque()  # time, fraction, matched

    def tick(self, *, is_last: bool = False) -> None:
        now = time.monotonic()
        is_due = is_last or not self._recent or now - self._recent[-1][0] >= _EVERY_S
        if not (self._on_progress and is_due):
            return
        nodes = self._nodes()
        counts, fraction = total(nodes), self._fraction()
        while self._recent and (
            now - self._recent[0][0] > _WINDOW_S or self._recent[0][1] > fraction
        ):
            self._recent.popleft()
        self._recent.append((now, fraction, counts["matched"]))
        then, fraction_then, matched_then = self._recent[0]
        gained = fraction - fraction_then
        self._on_progress(
            Progress(
                **counts,
                fraction=fraction,
                seconds=now - self._session.started_at,
                seconds_left=(1 - fraction) * (now - then) / gained if gained > 0 else None,
                keys_per_second=max(0, counts["matched"] - matched_then) / (now - then or 1),
                pass_number=self._run.passes,
                nodes=nodes,
                waiting_for=tuple(map(self._session.describe, self._run.gaps)),
            )
        )

    def result(self) -> Result:
        nodes = self._nodes()
        counts = total(nodes)
        status: Status = "incomplete"
        if self._run.failure:
            status, reason = "failed", str(self._run.failure)
        elif not self._run.is_complete:
            reason = self._what_is_left()
        elif counts["failed"]:
            reason = "keys are left: " + ", ".join(
                f"{n:,} ({why})" for why, n in counts["failed"].items()
            )
        else:
            status, reason = "complete", None
        return Result(
            **counts,
            status=status,
            reason=reason,
            nodes=nodes,
            seconds=time.monotonic() - self._session.started_at,
            worst_step_seconds=max((node.worst_step_seconds for node in nodes), default=0.0),
            passes=self._run.passes,
            cancelled=status == "incomplete" and self._run.stop.reason() == CANCELLED,
            notes=tuple(self._session.notes),
        )

    def _nodes(self) -> tuple[NodeReport, ...]:
        return tuple(shard.report() for shard in self._run.shards.values())

    def _fraction(self) -> float:
        shards = [shard for shard in self._run.shards.values() if shard.walk]
        done = sum(s.walk.slots.bit_count() * s.report().fraction for s in shards if s.walk)
        return min(1.0, done / self._run.slots.bit_count())

    def _what_is_left(self) -> str:
        run = self._run
        lost = {gap.place for gap in run.gaps}
        stuck = [
            Gap(place, shard.node.held_slots & run.slots, shard.problem)
            for shard in run.unfinished()
            if shard.problem and (place := str(shard.node.address)) not in lost
        ]
        parts = [
            f"keys may be left on {self._session.describe(gap)}" for gap in [*run.gaps, *stuck]
        ]
        if stopped := self._run.stop.reason():
            walked = min(self._fraction(), 0.99)
            parts.insert(0, f"{stopped} with about {walked:.0%} scanned")
        return run.why_unfinished or "; ".join(parts)
