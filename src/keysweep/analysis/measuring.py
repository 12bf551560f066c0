"""Getting the type, TTL and size of the selected keys into KeyStats, through the engine."""

import math
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from keysweep.actions import Action
from keysweep.actions.idle import Verdicts
from keysweep.actions.inspecting import FieldTtls, Measure, MeasureWithFieldTtls
from keysweep.analysis.key_stats import KeyStats
from keysweep.analysis.report import MEASURED
from keysweep.client.node import Node
from keysweep.client.probes import may_run
from keysweep.engine.control import Control
from keysweep.engine.events import OnProgress
from keysweep.engine.job import Job
from keysweep.engine.reporting import Ending
from keysweep.engine.run import run
from keysweep.keys.conditions import Columns, Fact
from keysweep.keys.selection import Selection
from keysweep.preview.sampling import sample_of
from keysweep.sources import KnownKeys
from keysweep.spec import options as opt

_SAMPLE_KEYS = 200_000
_SAMPLING_S = 8.0  # of the ten seconds; the rest is for start-up and the report
_FINDING_SHARE = 0.5  # of that, at most, to find keys
_LEAST_S = 1.0
_TRIAL_KEYS = 2000
_COUNTING_S_PER_KEY = 4e-6  # once its shape is known


@dataclass(frozen=True)
class Measured:
    stats: KeyStats
    ending: Ending
    is_exact: bool


@dataclass
class _NodeSample:
    measure: Measure
    pages: list[tuple[Columns, FieldTtls, int]]
    keys: list[bytes]  # in the order in which they are measured
    verdicts: Verdicts = field(default_factory=dict)  # of --idle-over, which comes first

    @property
    def asked(self) -> int:
        return max(self.measure.asked, len(self.verdicts))


def can_measure_sizes(job: Job) -> bool:
    """Kvrocks answers MEMORY USAGE with nil for some types, as if there were no such key."""
    return all(
        node.is_redis_or_valkey and may_run(node.link, b"MEMORY USAGE") for node in job.target.nodes
    )


class Measurer:
    def __init__(
        self,
        job: Job,
        control: Control,
        new_stats: Callable[[], KeyStats],
        on_progress: OnProgress | None,
        *,
        has_sizes: bool,
        reads_field_ttls: bool = False,
    ) -> None:
        self._job = replace(job, listed_as=MEASURED)
        self._control = control
        self._new_stats = new_stats
        self._on_progress = on_progress
        self._reads_field_ttls = reads_field_ttls
        # Expiry times are counted in seconds from here, in Unix time. Many fall on a whole second,
        # so it is a half: the delay of a reply then does not move them into the next one.
        self._conditions = job.selection.conditions
        as_of_ms = self._conditions.as_of_ms
        self.started_at = as_of_ms / 1000 if as_of_ms else time.time() - control.elapsed_s
        self.origin = math.floor(self.started_at - 0.5) + 0.5
        self._needs: frozenset[Fact] = self._conditions.needs | {"type", "ttl_ms"}
        if has_sizes:
            self._needs |= {"size"}

    def everything(self, seconds: float | None = None) -> Measured:
        stats, listed = self._new_stats(), self._job.target.new_seen_keys()

        def actions(node: Node) -> list[Action]:
            def deliver(found: Columns, field_ttls: FieldTtls) -> None:
                stats.add(found, field_ttls, self._now_ms())

            return [self._measure(listed.fresh, deliver)]

        job = replace(self._job, actions=actions, listed=listed)
        ending = run(job, self._control.child(seconds), on_progress=self._on_progress)
        return Measured(stats, ending, is_exact=True)

    def fairly(self) -> Measured:
        """A sample; or everything, where that turns out to fit in the time."""
        if self._conditions.as_of_ms:  # nobody is disturbed, and loading took longer
            return self.everything()
        job, control = self._job, self._control
        seconds = min(_SAMPLING_S, (job.pace.max_time or _SAMPLING_S) * 0.8)
        until = time.monotonic() - control.elapsed_s + seconds
        sample = sample_of(job, control, time.monotonic() + seconds * _FINDING_SHARE, _SAMPLE_KEYS)
        sampled = self._sample(sample.weights, until)
        if not sample.is_whole:
            if not sample.weights and sample.total and sample.examined:
                sampled.stats.sample_weight = max(1.0, sample.total / sample.examined)
            ending = sampled.ending
            if sample.is_biased and ending.is_covered:
                left = f"a node was too slow to be sampled; run it again, or use {opt.FULL}"
                ending = replace(ending, is_covered=False, left=left)
            return Measured(sampled.stats, ending, is_exact=False)
        if not sampled.is_exact and not job.pace.max_keys:
            whole = self.everything(until - time.monotonic())
            if whole.ending.is_complete or whole.ending.counts.failed:
                return whole
        return sampled

    def _sample(self, weights: dict[bytes, float], until: float) -> Measured:
        """In random order, so that it is fair wherever time runs out."""
        shuffled = random.sample(list(weights), len(weights))
        left_s = max(_LEAST_S, until - time.monotonic())
        # The keys are added up afterwards, and odd ones take many times as long as plain ones.
        each_s = self._seconds_to_add(shuffled[:_TRIAL_KEYS])
        del shuffled[max(_TRIAL_KEYS, int(left_s / 2 / each_s)) :]
        control = self._control.child(left_s - min(left_s / 2, len(shuffled) * each_s))
        source, prechecks = KnownKeys(shuffled), self._job.prechecks
        samples: list[_NodeSample] = []

        def actions(node: Node) -> list[Action]:
            assert prechecks
            pages: list[tuple[Columns, FieldTtls, int]] = []
            measure = self._measure(
                list, lambda found, field_ttls: pages.append((found, field_ttls, self._now_ms()))
            )
            sample = _NodeSample(measure, pages, source.in_slots(node.held_slots & job.slots))
            samples.append(sample)
            return [*prechecks.filter_checks(node, sample.verdicts), measure]

        job = replace(
            self._job,
            source=source,
            selection=Selection(),
            actions=actions,
            prechecks=None,
            retries=False,
        )
        ending = run(job, control, on_progress=self._on_progress)
        stats = self._new_stats()
        kept_share = sum(map(weights.__getitem__, shuffled)) / (sum(weights.values()) or 1)
        for sample in samples:
            _add_sample(stats, sample, weights, kept_share)
        is_all = len(shuffled) == len(weights) and all(weight == 1 for weight in weights.values())
        is_unseen = any(sample.keys and not sample.asked for sample in samples)
        is_cut_short = self._control.stop_reason() or ending.failure or ending.has_trouble
        is_exact = ending.is_covered and is_all
        if not (is_cut_short or ending.counts.failed or is_unseen):
            ending = replace(ending, is_covered=True, left=None)  # a sample may end anywhere
        return Measured(stats, ending, is_exact)

    def _measure(
        self,
        fresh: Callable[[list[bytes]], list[bytes]],
        deliver: Callable[[Columns, FieldTtls], None],
    ) -> Measure:
        if self._reads_field_ttls:
            return MeasureWithFieldTtls(self._needs, self._conditions, fresh, deliver)
        return Measure(self._needs, self._conditions, fresh, lambda found: deliver(found, {}))

    def _seconds_to_add(self, keys: list[bytes]) -> float:
        """For each key."""
        started_at = time.monotonic()
        deque(self._new_stats().tree.place(keys), maxlen=0)
        return _COUNTING_S_PER_KEY + (time.monotonic() - started_at) / (len(keys) or 1)

    def _now_ms(self) -> int:
        elapsed_s = 0 if self._conditions.as_of_ms else self._control.elapsed_s
        return int((self.started_at - self.origin + elapsed_s) * 1000)


def _add_sample(
    stats: KeyStats, sample: _NodeSample, weights: dict[bytes, float], kept_share: float
) -> None:
    """Each node is scaled by itself, since a busy one gets through fewer of its keys."""
    if not (asked := sample.asked):
        return
    stood_for = sum(map(weights.__getitem__, sample.keys)) / kept_share
    scale = stood_for / sum(map(weights.__getitem__, sample.keys[:asked]))
    stats.sample_weight = max(stats.sample_weight, stood_for / asked)
    for found, field_ttls, at_ms in sample.pages:
        stats.add(found, field_ttls, at_ms, [weights[key] * scale for key in found.keys])
