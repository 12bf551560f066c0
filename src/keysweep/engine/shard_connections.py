"""The connections of one shard worker, and how they start."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from keysweep.actions import Action, InPieces
from keysweep.client.node import Node
from keysweep.engine.backlog import PAGE
from keysweep.engine.connection import PacedConnection
from keysweep.engine.control import Control
from keysweep.engine.job import Job
from keysweep.pace.allowance import SMALL_DATABASE_KEYS
from keysweep.sources import Reader
from keysweep.sources.keyspace import Keyspace, WholeDatabase

# In a small database. SCAN reads no values, so a few keys tell what the others will cost.
_FIRST_PAGE_KEYS, _PAGE_GROWTH = 100, 10
_FIRST_BATCH_KEYS, _BATCH_GROWTH = 10, 4
# What an earlier call has measured stands for this one's keys, with a margin, and unless the data
# has grown. Other keys may cost far more to change, so a first batch stays small.
_DEARER, _MORE_BYTES, _MOST_FIRST_BATCH_KEYS = 2, 1 << 20, 100
_MANY_TTLS, _DEFERRED_ONE_IN, _MOST_DEFERRED = 10_000, 1000, 30_000
_LITTLE_MEMORY_BYTES, _USUAL_KEY_BYTES = 8 << 20, 10_000


@dataclass(frozen=True)
class Connections:
    source: PacedConnection  # where the keys come from
    primary: PacedConnection  # where actions run; the same, unless a replica is scanned
    elsewhere: dict[int, PacedConnection]  # by the id() of an action that runs on another node

    def of(self, action: Action) -> PacedConnection:
        return self.elsewhere.get(id(action), self.primary)

    @property
    def is_one(self) -> bool:
        return self.source is self.primary and not self.elsewhere

    def fitting(self, action: Action) -> int:
        return self.elsewhere.get(id(action), self.primary).fitting(action.kind)

    def __iter__(self) -> Iterator[PacedConnection]:
        return iter((self.primary, self.source, *self.elsewhere.values()))


def connect_shard(
    job: Job, node: Node, offset: int, actions: list[Action], control: Control
) -> Connections:
    """A replica is scanned only once it has reached that replication offset."""
    target = job.target
    if job.pace.scan_on == "replica" and node.is_primary:
        source = primary = target.connection_to_replica(node, offset, control)
        if any(action.writes or action.needs_primary for action in actions):
            primary = target.connection(node)
    else:
        source = primary = target.connection(node)
    elsewhere: dict[int, PacedConnection] = {}
    by_link: dict[int, PacedConnection] = {}
    for action in actions:
        if other := action.runs_on:
            if id(other.link) not in by_link:
                by_link[id(other.link)] = target.side_connection(node, other)
            elsewhere[id(action)] = by_link[id(other.link)]
    for connection in (source, primary, *by_link.values()):
        is_only_scanned = connection is source is not primary
        connection.begin(changes=any(action.writes for action in actions) and not is_only_scanned)
    return Connections(source, primary, elsewhere)


def suit_to_size(job: Job, connections: Connections, reader: Reader, actions: list[Action]) -> None:
    """Only a scan that may be long is worth measuring the server for."""
    source, keys = connections.source, connections.source.node.keys
    is_small = keys is not None and keys <= SMALL_DATABASE_KEYS and not job.pace.rate
    if isinstance(job.source, WholeDatabase):
        source.hold_all_changes()  # its one item is no small work
    elif isinstance(job.source, Keyspace) and is_small:
        reader.is_pipelined = False  # a few pages hold them all
        if _may_have_huge_keys(source.node):
            return
        first = max(_FIRST_PAGE_KEYS, _fitting_before(job, source, PAGE))
        source.sizers[PAGE].start_quickly(_PAGE_GROWTH, first)
        for action in actions:
            if not (action.bytes_per_unit or isinstance(action, InPieces)):
                connection = connections.of(action)
                first = min(_MOST_FIRST_BATCH_KEYS, _fitting_before(job, connection, action.kind))
                first = max(_FIRST_BATCH_KEYS, first)
                connection.sizers[action.kind].start_quickly(_BATCH_GROWTH, first)
    elif reader.is_pipelined:
        source.calibrate()
        # Nearby a page is back in time, and those that are asked for ahead overlap.
        reader.is_pipelined = source.is_far


def defers_one_in(job: Job, node: Node) -> int:
    """Active expiry scans the keys with a TTL, in SCAN's order, until it finds one.

    In the buckets that the run has just emptied it finds none, and blocks the server for up to
    25 ms. A few keys that are left there until the end keep each cycle short.
    """
    if not (job.may_defer and job.is_repeatable and isinstance(job.source, Keyspace)):
        return 0
    expires = node.info.record(f"db{job.target.db}").get("expires", "")
    has_many = expires.isdigit() and int(expires) >= _MANY_TTLS
    return max(_DEFERRED_ONE_IN, (node.keys or 0) // _MOST_DEFERRED) if has_many else 0


def remember_costs(job: Job, connection: PacedConnection) -> None:
    """For the next call that gets the same link."""
    if connection.link.is_reusable and isinstance(job.source, Keyspace):
        data_bytes = connection.node.info.number("used_memory_dataset") or 0
        for kind, sizer in connection.sizers.items():
            if sizer.mean_unit_s:
                connection.link.costs[_work(job, kind)] = sizer.mean_unit_s, data_bytes


def _fitting_before(job: Job, connection: PacedConnection, kind: str) -> int:
    unit_s, data_bytes = connection.link.costs.get(_work(job, kind), (0.0, 0))
    now_bytes = connection.node.info.number("used_memory_dataset")
    if not unit_s or now_bytes is None or now_bytes > data_bytes + _MORE_BYTES:
        return 0
    return int(min(connection.budget_s / (unit_s * _DEARER), SMALL_DATABASE_KEYS))


def _work(job: Job, kind: str) -> Hashable:
    """Each star makes a pattern dearer to match."""
    return kind, job.selection.server_pattern.count(b"*"), job.selection.conditions.has_filters


def _may_have_huge_keys(node: Node) -> bool:
    """Then a first page of a hundred could stall the server, and fill our own memory."""
    used, keys = node.info.number("used_memory"), sum(node.keys_by_database.values())
    return used is None or used > _LITTLE_MEMORY_BYTES + keys * _USUAL_KEY_BYTES
