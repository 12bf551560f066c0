"""The connected servers, and what the runs of one command share: pace, and notes for the user."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.discovery import discover
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node, is_following
from keysweep.client.parallel import for_each, in_background
from keysweep.client.patience import Patience
from keysweep.client.probes import setting
from keysweep.client.topology import Gap, Snapshot, Topology
from keysweep.client.turns import Call
from keysweep.engine.connection import PacedConnection
from keysweep.engine.control import Control
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.slots import show_slots
from keysweep.pace.load import FIRST_SHARE
from keysweep.pace.settings import Pace, with_default_stall
from keysweep.spec import options as opt
from keysweep.spec.spelling import reader
from keysweep.storage.key_sets import SeenKeys

T = TypeVar("T")

_POLL_S = 0.05


@contextmanager
def connect(
    access: Access, slots: int, pace: Pace, control: Control, *, keeps: bool = False
) -> Iterator["Deployment"]:
    """To the primaries that hold any of these slots. `keeps` shares connections between calls."""
    pace = with_default_stall(pace, access.timeout_s)
    patience = Patience(
        control.stop_reason, lambda: control.steered(pace).max_stall, control.time_left_s
    )
    access = access.for_call(patience, keeps=keeps)
    dialer, first = access.sentinels[0] if access.sentinels else (access.dialer, access.seeds[0])
    call = Call(min(FIRST_SHARE, pace.max_load / 100))
    try:
        # At a shell, it would be minutes with nothing to show.
        work = partial(discover, access, slots, call, awaits_failover=not reader.is_at_shell)
        is_direct = not control.expects_stop or dialer.is_ready(first)
        topology, snapshot = work() if is_direct else _stoppably(work, control)
    except (FailedError, RefusedError):
        control.raise_if_stopped()  # a stop, not the server, may have ended it
        raise
    with ExitStack() as cleanup, closing(topology):
        if pace.scan_on == "replica":
            _require_replicas(topology, snapshot)
        target = Deployment(topology, snapshot, slots, pace, cleanup)
        del snapshot  # this frame would keep it as long as the command lasts
        yield target
        if not (target.is_taking_snapshot or control.stop_reason()):
            topology.release()


def _stoppably(work: Callable[[], T], control: Control) -> T:
    """Connecting can block for seconds. A thread costs as much as it usually takes, though."""
    working = in_background(work)
    while not wait([working], _POLL_S).done:
        control.raise_if_stopped()
    return working.result()


def _require_replicas(topology: Topology, snapshot: Snapshot) -> None:
    for node in (each for each in snapshot.nodes if each.is_primary):
        if "master_replid" not in node.info:
            raise RefusedError(
                f"{opt.SCAN_ON.set_to('replica')} needs INFO, to know that a replica is in sync; "
                "allow it (+info)"
            )
        if not (replicas := topology.replicas_of(node)):
            raise RefusedError(
                f"{node.address} has no replica; drop {opt.SCAN_ON.set_to('replica')}"
            )
        if all(whys := [_why_unfit(topology, each) for each in replicas]):
            raise RefusedError(f"{node.address} cannot be scanned on a replica: {whys[0]}")


def _why_unfit(topology: Topology, address: Address) -> str | None:
    try:
        return _why_keys_may_differ(topology.inspect(f"replica {address}", address))
    except (UnavailableError, RefusedError):
        return None  # the run waits for a replica that is away


def _why_keys_may_differ(replica: Node) -> str | None:
    if replica.info.number("slave_read_only") == 0:
        cause = "it accepts writes of its own (replica-read-only no)"
    elif replica.info.number("maxmemory") and (
        setting(replica.link, "replica-ignore-maxmemory") == "no"
    ):
        cause = "it evicts keys by itself (replica-ignore-maxmemory no)"
    else:
        return None
    option = opt.SCAN_ON.set_to("replica")
    return f"its replica {replica.address} may lack keys, because {cause}; drop {option}"


class Deployment:
    """A node's connection is lent to one worker at a time. Any thread may add a note."""

    def __init__(
        self, topology: Topology, snapshot: Snapshot, slots: int, pace: Pace, cleanup: ExitStack
    ) -> None:
        self.topology = topology
        self.snapshot = snapshot  # the latest
        self.slots = slots
        self.db = topology.access.db
        self.shard_count = len(snapshot.nodes)
        self._pace = pace
        self._cleanup = cleanup
        self._notes: dict[str, None] = {}  # in order, each once
        self._taking: Future[Snapshot] | None = None
        self._has_reconnected = self._holds_all_changes = False
        self._connections: dict[tuple[str, str | None], PacedConnection] = {}

    @property
    def nodes(self) -> list[Node]:
        return self.snapshot.nodes

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._notes)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def note_missing_throttles(self, *, holds_all_changes: bool) -> None:
        """This starts the throttles. They may hold back even the first change for a fork."""
        self._holds_all_changes = holds_all_changes

        def start_throttles(node: Node) -> None:
            with suppress(UnavailableError):  # the run itself will meet it, and knows what to do
                connection = self.connection(node)
                if holds_all_changes:
                    connection.hold_all_changes()
                connection.calibrate().note_unseen_signals()

        for_each(start_throttles, self.nodes)

    def describe(self, gap: Gap) -> str:
        slots = f" (slots {show_slots(gap.slots)})" if self.topology.is_cluster else ""
        return f"{gap.place}{slots}: {gap.why}"

    def new_seen_keys(self) -> SeenKeys:
        """Its temporary file goes when the command ends, or the database is set aside."""
        return self._cleanup.enter_context(closing(SeenKeys()))

    def set_aside(self) -> None:
        """Between runs, while other databases have their turn."""
        # With no id, only its connection shows that a server is still the same one.
        if all(node.myself or "run_id" in node.info for node in self.nodes):
            self.topology.set_aside()
        self._cleanup.close()
        self._has_reconnected |= bool(self._connections)
        self._connections.clear()
        for node in self.nodes:  # or each of a thousand databases would list all the others
            node.info.forget_other_databases(self.db)

    def start_snapshot(self, busy: Mapping[str, Node]) -> Future[Snapshot]:
        """On another thread, since a dead node takes seconds to fail."""
        earlier = [self._taking] if self._taking else []  # a stopped run may have left one going

        def take() -> Snapshot:
            wait(earlier)
            return self.topology.take_snapshot(busy)

        self._taking = in_background(take)
        return self._taking

    @property
    def is_taking_snapshot(self) -> bool:
        return bool(self._taking and not self._taking.done())

    @property
    def connections(self) -> list[PacedConnection]:
        return list(self._connections.values())

    @property
    def has_done_little(self) -> bool:
        """So far, on every node. Checks that cost more than the work are then not worth making."""
        is_little = all(connection.has_done_little for connection in self.connections)
        return is_little and not self._has_reconnected

    def connection(self, node: Node, follows: str | None = None) -> PacedConnection:
        """What has been learnt of the node's pace lasts as long as its connection."""
        connection = self._connections.get((node.id, follows))
        if connection is None or connection.link is not node.link:
            self._has_reconnected |= connection is not None
            connection = self._open(node, follows)
            self._connections[node.id, follows] = connection
            if not connection.is_timed:
                self.note(
                    "TIME is not available, so batches are sized by their round trips, which is "
                    "slower. Allow it (+time) for full speed."
                )
        connection.node = node
        return connection

    def side_connection(self, node: Node, other: Node) -> PacedConnection:
        """For the worker of `node`: to one of its replicas, or to a primary that all share."""
        if not other.is_primary:
            return self._open(other, node.info.get("master_replid"))
        return self._open(other, None, self.shard_count)

    def _open(self, node: Node, follows: str | None, sharers: int = 1) -> PacedConnection:
        connection = PacedConnection(node, self._pace, self.note, follows, sharers)
        if self._holds_all_changes:
            connection.hold_all_changes()
        elif any(each.has_throttle for each in self.connections) or not connection.is_timed:
            connection.calibrate()
        return connection

    def connection_to_replica(
        self, primary: Node, offset: int, control: Control
    ) -> PacedConnection:
        """To one that has applied the primary's replication stream up to that offset."""
        replication_id = primary.info.get("master_replid")
        problem = "it has no replica"
        for address in self.topology.replicas_of(primary):
            control.raise_if_stopped()
            try:
                replica = self.topology.inspect(f"replica {address}", address)
            except (UnavailableError, RefusedError) as error:
                problem = f"its replica {address} cannot be used: {error}"
                continue
            if not is_following(replica.info, replication_id):
                problem = f"its replica {address} is out of sync"
            elif why := _why_keys_may_differ(replica):
                problem = why
            elif (replica.info.number("slave_repl_offset") or 0) < offset:
                problem = f"its replica {address} has not caught up yet"
            else:
                if replica.myself:
                    replica.link.ask((b"READONLY",))
                return self.connection(replica, replication_id)
        raise UnavailableError(problem)
