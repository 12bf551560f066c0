"""How long a run will take, roughly. The network's bandwidth is not known, and so is left out."""

from dataclasses import dataclass

from keysweep.client.cursors import table_cursors
from keysweep.engine.connection import PAGE, PacedConnection
from keysweep.engine.job import Job
from keysweep.preview.sampling import Sample

_USUAL_SCAN_S = 0.7e-6  # for each key, where the preview has not measured it
_OVERHEAD = 1.3  # the server's reading of commands and writing of replies
_VALUE_S_PER_BYTE = 25e-9  # strings cost less, and collections of small elements more
_ROUND_TRIPS = 20  # of any run: for batches to grow to their size, and for the checks at its end
_BIG_VALUE_ROUND_TRIPS = 5


@dataclass(frozen=True)
class Values:
    """Those that go to or come from a backup."""

    total_bytes: float = 0
    in_pieces: float = 0  # how many of them

    def share(self, share: float) -> "Values":
        return Values(self.total_bytes * share, self.in_pieces * share)


@dataclass
class Sizes:
    """Of the keys that a preview has measured, some perhaps twice."""

    largest_whole: float  # a backup takes anything larger in pieces
    measured: int = 0  # different keys
    count: int = 0
    total_bytes: int = 0
    in_pieces: int = 0

    def add(self, size: int) -> None:
        self.count += 1
        self.total_bytes += size
        self.in_pieces += size > self.largest_whole

    def of_all(self, keys: int) -> Values:
        return Values(self.total_bytes, self.in_pieces).share(keys / max(1, self.count))


def expected_seconds(
    job: Job, sample: Sample, changes: int, cost: float, values: Values
) -> float | None:
    """`cost` is that of changing a key, in units of scanning one."""
    pace, target = job.pace, job.target
    if not sample.total or not target.connections:
        return None
    part = min(1.0, (pace.max_keys or changes) / changes) if changes else 1.0
    scanned = sample.total if job.source.can_grow else 0
    units = (scanned + cost * sum(sample.weights.values())) * part / len(target.nodes)
    values = values.share(part / len(target.nodes))
    slowest = 0.0
    for connection in target.connections:
        unit_s = connection.sizers[PAGE].mean_unit_s if sample.examined > 10_000 else 0.0
        server_s = units * (unit_s or _USUAL_SCAN_S) + values.total_bytes * _VALUE_S_PER_BYTE
        working_s = server_s * _OVERHEAD / connection.share
        round_trips = _ROUND_TRIPS + values.in_pieces * _BIG_VALUE_ROUND_TRIPS
        if _waits_for_each_reply(connection, scans=bool(scanned)):
            round_trips += server_s / connection.budget_s
        working_s = max(working_s, changes * part / pace.rate if pace.rate else 0.0)
        slowest = max(slowest, working_s + round_trips * connection.load.baseline_s)
    return slowest


def _waits_for_each_reply(connection: PacedConnection, *, scans: bool) -> bool:
    return not connection.is_timed or (scans and not table_cursors(connection.node).may_be_guessed)
