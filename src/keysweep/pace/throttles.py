"""Throttles: when a run must pause because replicas, disk, subscribers or memory fall behind."""

import math
from collections import deque
from dataclasses import dataclass

from keysweep.spec import options as opt

MB = 1 << 20
# Replicas acknowledge once a second, so only what was written before that is overdue.
_ACK_S = 1.5
_MAX_OVERDUE_BYTES = 4 * MB
_MAX_LAZYFREE_OBJECTS = 200  # each is a big value; small ones are freed inline
_FSYNC_PAUSE_S = 3.0
# Small keys share pages, which all become empty at the end of a large delete. jemalloc's thread
# returns them while holding a lock that the main thread needs: the more pages, the longer.
_EMPTIED_BYTES_PER_S = 120 * MB
_MAX_EMPTIED_BYTES = 250 * MB
_TABLE_GROWTH_BYTES = 20  # for each key with a TTL: their table doubles in one allocation
# The share of a hard limit that may be sent before INFO shows the effect. A short key's keyspace
# events are up to ten times its length.
_UNSEEN_SHARE = 1 / 16
_MANY_EXPIRING_KEYS = 1000
# Shares of maxmemory.
_NEARLY_FULL_FREE = 0.25
_MIN_RISE, _MAX_RISE = 0.02, 0.05
_NEW_PEAK = 0.0005
_STABLE_S = 10.0  # memory with no new peak for this long is stable


@dataclass(frozen=True)
class Metrics:
    """Server metrics at one moment. None means that the server does not report that one."""

    cpu_s: float | None = None
    written_bytes: int | None = None  # of the replication stream
    acknowledged_bytes: int | None = None  # by the replica that is furthest behind
    replica_buffer_bytes: int | None = None
    lazyfree_objects: int | None = None
    forking: bool | None = None
    delayed_fsyncs: int | None = None
    subscriber_buffer_bytes: int | None = None
    slack_bytes: int | None = None  # unused room in the allocator's pages that are in use
    free_bytes: int | None = None  # below maxmemory, if there is one
    maxmemory_bytes: int = 0
    keys_with_ttl: int = 0
    has_tracking_clients: bool = False  # their buffers then count as subscribers'
    # Above 0 when the subscribers' figure is INFO's, which is this late and may be any client's.
    subscriber_delay_s: float = 0.0


@dataclass(frozen=True)
class BufferLimits:
    """The output buffer at which the server drops a client; the defaults are Redis's own."""

    replica_bytes: int = 64 * MB
    subscriber_bytes: int = 8 * MB
    subscriber_hard_bytes: int = 32 * MB


_SIGNALS = {
    "cpu_s": "server load",
    "written_bytes": "replica lag",
    "lazyfree_objects": "lazy-free backlog",
    "forking": "forks",
    "delayed_fsyncs": "AOF fsync",
    "subscriber_buffer_bytes": "subscriber buffers",
}


def unseen_signals(metrics: Metrics) -> list[str]:
    return [label for field, label in _SIGNALS.items() if getattr(metrics, field) is None]


def room_bytes(metrics: Metrics) -> float:
    """How much a run may add before it would cause evictions, or make others' writes fail."""
    if metrics.free_bytes is None:
        return math.inf
    reserve = max(metrics.maxmemory_bytes / 100, MB / 8)
    return metrics.free_bytes - reserve - metrics.keys_with_ttl * _TABLE_GROWTH_BYTES


class Throttles:
    """The throttles for a run that changes keys."""

    def __init__(self, limits: BufferLimits, first: Metrics) -> None:
        self._limits = limits
        self._never_seen = unseen_signals(first)
        self._written: deque[tuple[float, int]] = deque()
        self._delayed_fsyncs = first.delayed_fsyncs or 0
        self._fsync_pause_until = 0.0
        self._slack: tuple[float, int] | None = None
        self._emptied_bytes = 0.0

    def seconds_to_send(self, sent_bytes: int, metrics: Metrics) -> float:
        """The least time that these may take, so that no buffer overflows before INFO shows it."""
        unseen_bytes = self._limits.subscriber_hard_bytes * _UNSEEN_SHARE
        return metrics.subscriber_delay_s * sent_bytes / unseen_bytes

    def judge(self, metrics: Metrics, now: float, *, is_little: bool = False) -> str | None:
        """The reason to pause, if there is one. A few changes add nothing to a save or a lag."""
        if lost := [s for s in unseen_signals(metrics) if s not in self._never_seen]:
            return f"the server stopped reporting {lost[0]}"
        replicas, fsync = self._replicas(metrics, now), self._fsync(metrics, now)
        reasons = (
            None if is_little else replicas,
            None if is_little else fsync,
            self._subscribers(metrics),
            self._lazyfree(metrics),
            self._allocator(metrics, now),
            None if is_little else self._fork(metrics),
        )
        return next(filter(None, reasons), None)

    def _replicas(self, metrics: Metrics, now: float) -> str | None:
        limit = self._limits.replica_bytes
        if metrics.written_bytes is not None and metrics.acknowledged_bytes is not None:
            self._written.append((now, metrics.written_bytes))
            while len(self._written) > 1 and self._written[1][0] <= now - _ACK_S:
                self._written.popleft()
            then, written_then = self._written[0]
            lag = metrics.written_bytes - metrics.acknowledged_bytes
            is_old = then <= now - _ACK_S
            overdue = min(lag, written_then - metrics.acknowledged_bytes) if is_old else 0
            # The lag bounds the replica's buffer, which Redis 7 and later do not report alone.
            if lag > limit / 2 or overdue > min(_MAX_OVERDUE_BYTES, limit / 8):
                return f"a replica is {lag / MB:.1f} MB behind"
        if (buffered := metrics.replica_buffer_bytes or 0) > limit / 2:
            return f"replication buffers hold {buffered / MB:.1f} MB"
        return None

    def _fsync(self, metrics: Metrics, now: float) -> str | None:
        delayed = metrics.delayed_fsyncs or 0
        if delayed > self._delayed_fsyncs:
            self._fsync_pause_until = now + _FSYNC_PAUSE_S
        self._delayed_fsyncs = delayed
        return "the disk is delaying AOF fsyncs" if now < self._fsync_pause_until else None

    def _subscribers(self, metrics: Metrics) -> str | None:
        buffered = metrics.subscriber_buffer_bytes or 0
        if buffered <= self._limits.subscriber_bytes / 4:
            return None
        who = "a keyspace-event subscriber"
        if metrics.has_tracking_clients:
            who = "a subscriber or a client that tracks keys"
        if metrics.subscriber_delay_s:
            return f"a client has {buffered / MB:.1f} MB of unread output, and may be {who}"
        return f"{who} is {buffered / MB:.1f} MB behind"

    def _fork(self, metrics: Metrics) -> str | None:
        if metrics.forking:
            return "a fork is saving the data, and changes would copy its pages"
        return None

    def _lazyfree(self, metrics: Metrics) -> str | None:
        if (pending := metrics.lazyfree_objects or 0) > _MAX_LAZYFREE_OBJECTS:
            return f"{pending:,} big values are waiting to be freed"
        return None

    def _allocator(self, metrics: Metrics, now: float) -> str | None:
        """Slack falls when shared pages become empty. Large values have their own pages."""
        if metrics.slack_bytes is None:
            return None
        then, before = self._slack or (now, metrics.slack_bytes)
        self._slack = now, metrics.slack_bytes
        gain = before - metrics.slack_bytes - (now - then) * _EMPTIED_BYTES_PER_S
        self._emptied_bytes = max(0.0, self._emptied_bytes + gain)
        if self._emptied_bytes > _MAX_EMPTIED_BYTES:
            return "the allocator is giving emptied pages back to the system"
        return None


class MemoryThrottle:
    """For a read-only scan of a primary, which can keep it from reclaiming expired keys.

    SCAN removes the expired keys that it passes. Active expiry goes through the keys in the same
    order, so behind a scan it finds few and slows down, while they pile up everywhere else:
    https://github.com/redis/redis/issues/15411. Only a rise counts, since a cache is always full.
    """

    def __init__(self, first: Metrics) -> None:
        self._usual_free_bytes = first.free_bytes
        self._peak: tuple[float, int] | None = None  # when the least was free during this pause

    def judge(self, metrics: Metrics, now: float) -> str | None:
        """The reason to pause, if there is one."""
        free, limit = metrics.free_bytes, metrics.maxmemory_bytes
        if self._usual_free_bytes is None:
            self._usual_free_bytes = free
        if free is None or not self._has_risen(free, metrics):
            self._peak = None
            return None
        if self._peak is None or free < self._peak[1] - limit * _NEW_PEAK:
            self._peak = now, free
        if now - self._peak[0] > _STABLE_S:
            # It neither rises nor falls without the scan, so this is what the data needs now.
            self._usual_free_bytes, self._peak = free, None
            return None
        return (
            f"memory has climbed to {1 - free / limit:.0%} of maxmemory, and a long scan can keep "
            "a primary from reclaiming expired keys; scan a replica instead "
            f"({opt.SCAN_ON.set_to('replica')})"
        )

    def _has_risen(self, free: int, metrics: Metrics) -> bool:
        limit = metrics.maxmemory_bytes
        rise = (self._usual_free_bytes or 0) - free
        return (
            metrics.keys_with_ttl >= _MANY_EXPIRING_KEYS
            and free < limit * _NEARLY_FULL_FREE
            and rise > min(max(free, limit * _MIN_RISE), limit * _MAX_RISE)
        )
