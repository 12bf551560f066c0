"""Getting the type, TTL and size of the selected keys into a census, through the one loop."""

import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from keysweep.actions import Action
from keysweep.actions.idle import Verdicts
from keysweep.actions.looking import Measure
from keysweep.analysis.census import Census
from keysweep.client.node import Node
from keysweep.client.probes import may_run
from keysweep.engine import looking
from keysweep.engine.channel import Channel
from keysweep.engine.events import OnProgress, Result
from keysweep.engine.idle import idle_checks
from keysweep.engine.reporting import Reporter
from keysweep.engine.run import Run
from keysweep.engine.scope import Scope
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.engine.sources import Source
from keysweep.engine.stop import Stop
from keysweep.keys.conditions import Columns, Fact
from keysweep.pace.quota import Quota
from keysweep.storage.checkpoint import Walk
from keysweep.storage.seen_keys import SeenKeys

SAMPLE_NAMES = 200_000
_SAMPLING_S = 8.0  # of the ten seconds; the rest is for start-up and the report
_NAMING_SHARE = 0.5  # of that, at most, to find names
_LEAST_S = 1.0
_TRIAL_NAMES = 2000
_COUNTING_S_PER_NAME = 4e-6  # once its shape is known
_MEASURED = "measured"


@dataclass(frozen=True)
class Measured:
    census: Census
    result: Result
    is_exact: bool


@dataclass
class _NodeSample:
    measure: Measure
    pages: list[tuple[Columns, int]]
    names: list[bytes] = field(default_factory=list)  # in the order in which they are measured
    verdicts: Verdicts = field(default_factory=dict)  # of --idle-over, which comes first

    @property
    def asked(self) -> int:
        return max(self.measure.asked, len(self.verdicts))


class Measurer:
    def __init__(
        self,
        session: Session,
        scope: Scope,
        new_census: Callable[[], Census],
        on_progress: OnProgress | None,
    ) -> None:
        self._session = session
        self._scope = scope
        self._new_census = new_census
        self._on_progress = on_progress
        self.has_sizes = all(may_run(node.link, b"MEMORY USAGE") for node in session.snapshot.nodes)
        self._needs: frozenset[Fact] = scope.selection.conditions.needs | {"type", "ttl_ms"}
        if self.has_sizes:
            self._needs |= {"size"}

    def everything(self, stop: Stop | None = None) -> Measured:
        census = self._new_census()

        def deliver(found: Columns) -> None:
            census.add(found, self._now_ms())

        with closing(SeenKeys()) as once:
            job = self._scope.job(
                lambda node: self._after_checks(node, self._measure(once.fresh, deliver))
            )
            job = replace(job, before_repeats=once.expect_repeats)
            result = self._follow(job, stop or self._session.stop, Run.drive)[1]
        return Measured(census, result, is_exact=True)

    def fairly(self) -> Measured:
        """A sample; or everything, where that turns out to fit in the time."""
        session = self._session
        seconds = min(_SAMPLING_S, (session.pace.max_time or _SAMPLING_S) * 0.8)
        deadline = session.started_at + seconds
        sighting = self._scope.sight(session, time.monotonic() + seconds * _NAMING_SHARE)
        sampled = self._sample(sighting.weights, deadline)
        if not sighting.is_whole:
            return replace(sampled, is_exact=False)
        if not sampled.is_exact and not session.pace.max_keys:
            whole = self.everything(session.stop.within(deadline - time.monotonic()))
            if whole.result.status == "complete" or whole.result.failed:
                return whole
        return sampled

    def _sample(self, weights: dict[bytes, float], deadline: float) -> Measured:
        """In random order, so that it is fair wherever time runs out."""
        session = self._session
        shuffled = random.sample(list(weights), len(weights))
        left_s = max(_LEAST_S, deadline - time.monotonic())
        # The keys are added up afterwards, and odd names take many times as long as plain ones.
        each_s = self._seconds_to_add(shuffled[:_TRIAL_NAMES])
        del shuffled[max(_TRIAL_NAMES, int(left_s / 2 / each_s)) :]
        stop = session.stop.within(left_s - min(left_s / 2, len(shuffled) * each_s))
        of_own_slots = looking.of_own_slots(shuffled)
        samples: dict[int, _NodeSample] = {}  # by the node's slots

        def source(channel: Channel, walk: Walk) -> Source:
            names = of_own_slots(channel, walk)
            samples[walk.slots].names = names.names
            return names

        def actions(node: Node) -> list[Action]:
            pages: list[tuple[Columns, int]] = []
            measure = self._measure(list, lambda found: pages.append((found, self._now_ms())))
            sample = samples[node.held_slots & session.slots] = _NodeSample(measure, pages)
            return [*idle_checks(session, self._scope, node, sample.verdicts), measure]

        run, result = self._follow(Job(source, actions, session.slots), stop, Run.glance)
        census = self._new_census()
        kept_share = sum(map(weights.__getitem__, shuffled)) / (sum(weights.values()) or 1)
        for sample in samples.values():
            _add_sample(census, sample, weights, kept_share)
        is_all = len(shuffled) == len(weights) and all(weight == 1 for weight in weights.values())
        is_exact = run.is_complete and is_all
        is_unseen = any(sample.names and not sample.asked for sample in samples.values())
        is_troubled = run.gaps or any(shard.problem for shard in run.shards.values())
        if not (run.failure or result.failed or is_unseen or is_troubled or session.stop.reason()):
            result = replace(result, status="complete", reason=None)  # a sample may end anywhere
        return Measured(census, result, is_exact)

    def _seconds_to_add(self, names: list[bytes]) -> float:
        """For each name."""
        started_at = time.monotonic()
        deque(self._new_census().tree.place(names), maxlen=0)
        return _COUNTING_S_PER_NAME + (time.monotonic() - started_at) / (len(names) or 1)

    def _measure(
        self, fresh: Callable[[list[bytes]], list[bytes]], deliver: Callable[[Columns], None]
    ) -> Measure:
        return Measure(self._needs, self._scope.selection.conditions, fresh, deliver)

    def _after_checks(self, node: Node, measure: Measure) -> list[Action]:
        return [*idle_checks(self._session, self._scope, node), measure]

    def _follow(self, job: Job, stop: Stop, way: Callable[[Run], None]) -> tuple[Run, Result]:
        session, pace = self._session, self._session.pace
        quota = Quota(pace.rate, pace.max_keys, time.monotonic())
        run = Run(session, replace(job, listed_as=_MEASURED), quota, stop)
        reporter = Reporter(session, run, self._on_progress)
        run.on_tick = reporter.tick
        way(run)
        return run, reporter.result()

    def _now_ms(self) -> int:
        return int((time.monotonic() - self._session.started_at) * 1000)


def _add_sample(
    census: Census, sample: _NodeSample, weights: dict[bytes, float], kept_share: float
) -> None:
    """Each node is scaled by itself, since a busy one gets through less of its names."""
    if not (asked := sample.asked):
        return
    stood_for = sum(map(weights.__getitem__, sample.names)) / kept_share
    scale = stood_for / sum(map(weights.__getitem__, sample.names[:asked]))
    census.usual_weight = max(census.usual_weight, stood_for / asked)
    for found, at_ms in sample.pages:
        census.add(found, at_ms, [weights[name] * scale for name in found.names])
