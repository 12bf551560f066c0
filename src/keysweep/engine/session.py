"""What the phases of one command share: the topology, each node's pace, and notes for the user."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from keysweep.client.access import Access
from keysweep.client.discovery import discover
from keysweep.client.info import is_following
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.client.parallel import in_background
from keysweep.client.topology import Gap, Snapshot
from keysweep.engine.channel import Channel
from keysweep.engine.stop import Stop
from keysweep.errors import RefusedError
from keysweep.keys.slots import show_slots
from keysweep.pace.settings import MIN_LATENCY_S, Pace

_POLL_S = 0.05


class Session:
    def __init__(
        self, access: Access, slots: int, pace: Pace, cancel: threading.Event | None
    ) -> None:
        self.started_at = time.monotonic()
        self.pace = pace
        self.slots = slots
        self.stop = Stop(cancel, pace.max_time)
        self.notes: dict[str, None] = {}  # in order, each once
        access = replace(access, dialer=replace(access.dialer, give_up=self.stop.reason))
        discovering = in_background(lambda: discover(access, slots))
        while not wait([discovering], _POLL_S).done:
            self.stop.sleep_until(0)
        if discovering.exception():
            self.stop.sleep_until(0)  # a stop, not the server, may have ended it
        self.topology, self.snapshot = discovering.result()
        self.shard_count = len(self.snapshot.nodes)
        self._surveying: Future[Snapshot] | None = None
        self._channels: dict[str, Channel] = {}
        self._closing = ExitStack()
        self.on_exit = self._closing.callback

    def __enter__(self) -> Self:
        try:
            if self.pace.scan_on == "replica":
                self._require_replicas()
        except RefusedError:
            self.topology.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.topology.close()
        self._closing.close()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def note_missing_brakes(self) -> None:
        for node in self.snapshot.nodes:
            with suppress(UnavailableError):  # the run itself will meet it, and knows what to do
                if unseen := self.channel(node).clearance.unseen_signals:
                    self.note(
                        f"INFO does not show this user: {', '.join(unseen)}. There are no brakes "
                        "for these, and the pace is more cautious where the load is unknown."
                    )

    def describe(self, gap: Gap) -> str:
        slots = f" (slots {show_slots(gap.slots)})" if self.topology.is_cluster else ""
        return f"{gap.place}{slots}: {gap.why}"

    def leave_out(self, seconds: float) -> None:
        """Time spent waiting for a person counts neither as the run's nor against --max-time."""
        self.started_at += seconds
        self.stop.deadline += seconds

    def start_survey(self, busy: Mapping[str, Node]) -> Future[Snapshot]:
        """Look at the topology on another thread, since a dead node takes seconds to fail."""
        if self._surveying is None or self._surveying.done():
            self._surveying = in_background(lambda: self.topology.take_snapshot(busy))
        return self._surveying

    def channel(self, node: Node, *, follows: str | None = None) -> Channel:
        """The node's pace carries over from phase to phase, for as long as its connection."""
        name = f"{node.id} {follows}"
        channel = self._channels.get(name)
        if channel is None or channel.link is not node.link:
            channel = Channel(node, self.pace, follows=follows, note=self.note)
            self._channels[name] = channel
            if not channel.is_timed:
                self.note("TIME is not available: steps are sized by round trips, cautiously.")
        channel.node = node
        return channel

    def side_channel(self, node: Node, slot: int) -> Channel:
        """A connection of this node's lane to whichever node serves the slot."""
        name = f"{node.id} to {slot}"
        other = self.topology.inspect_owner(name, slot, node)
        # Every lane has one to that node, and a request there can sit through a step of each.
        share_s = max(MIN_LATENCY_S, self.pace.max_latency / self.shard_count)
        return Channel(other, replace(self.pace, max_latency=share_s))

    @property
    def channels(self) -> list[Channel]:
        return list(self._channels.values())

    def _require_replicas(self) -> None:
        for node in self.snapshot.nodes:
            if not node.is_primary:
                continue
            if "master_replid" not in node.info:
                raise RefusedError("--scan-on replica needs INFO, to know that one is in sync")
            if not self.topology.replicas_of(node):
                raise RefusedError(f"{node.address} has no replica; drop --scan-on replica")

    def replica_channel(self, primary: Node, goal: int, stop: Stop) -> Channel:
        """A replica that has applied the primary's stream up to the offset `goal`."""
        lineage = primary.info.get("master_replid")
        problem = "it has no replica"
        for address in self.topology.replicas_of(primary):
            stop.sleep_until(0)
            try:
                replica = self.topology.inspect(f"replica {address}", address)
            except (UnavailableError, RefusedError) as error:
                problem = f"its replica {address} cannot be used: {error}"
                continue
            info = replica.info
            if not is_following(info, lineage):
                problem = f"its replica {address} is out of sync"
            elif (info.number("slave_repl_offset") or 0) < goal:
                problem = f"its replica {address} has not caught up yet"
            else:
                if replica.myself:
                    replica.link.ask((b"READONLY",))
                return self.channel(replica, follows=lineage)
        raise UnavailableError(problem)
