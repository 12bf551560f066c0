"""What a key must pass before a command's own actions: the policy, `--idle-over`, and the
filters on what it holds.

A key is idle if neither the primary nor any replica has seen an access in the period. So each of
them is asked, and each must have been able to record accesses. If something changes in mid-run,
the shard worker ends with UnavailableError, and the next one judges the servers afresh.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from keysweep.actions import Action
from keysweep.actions.contents import ContentChecks
from keysweep.actions.idle import Confirm, IdleOnPrimary, IdleOnReplica, Verdicts
from keysweep.actions.inspecting import Protect
from keysweep.client.address import Address
from keysweep.client.idleness import (
    IdleClock,
    ages_s,
    client_list_command,
    primary_flaw,
    scripts_may_backdate,
    untrusted,
)
from keysweep.client.link import Link, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import may_run
from keysweep.client.replicas import MissingReplicaError, all_replicas
from keysweep.client.topology import Topology
from keysweep.keys.conditions import IDLE_OVER, Conditions
from keysweep.keys.policy import Protection
from keysweep.pace.settings import Pace

_READING_S = 0.25
_TRIES = 3  # to read a connection's age and the time within one second
_AFTER_SYNC_S = 2  # until then, a read cannot be told from the sync
_WATCHED = ("run_id", "role", "master_replid", "connected_slaves", "total_forks", "sync_full")


@dataclass
class _History:
    """What this command has learnt about one primary, and the server may no longer show."""

    was_fit: bool = False
    replicas: set[Address] = field(default_factory=set)
    scripts_may_backdate: bool = False


class Prechecks:
    """Those of one command. Each worker gets its own actions."""

    def __init__(
        self,
        topology: Topology,
        conditions: Conditions,
        protection: Protection,
        pace: Pace,
        note: Callable[[str], None],
        may_touch: bool,
    ) -> None:
        self.protection = protection
        self._topology = topology
        self._contents = ContentChecks(conditions, pace.max_latency, note, may_touch)
        self._conditions = conditions
        self._max_stall_s = pace.max_stall
        self._histories: dict[str, _History] = {}  # by node

    def actions(self, node: Node) -> list[Action]:
        return [*self.protecting(), *self.filter_checks(node)]

    def protecting(self) -> list[Action]:
        return [Protect(self.protection)] if self.protection.patterns else []

    def filter_checks(self, node: Node, verdicts: Verdicts | None = None) -> list[Action]:
        """It refuses a node whose idle times cannot be trusted, or would be reset.

        `verdicts` is for samples: it gets an entry for each key that the actions have judged.
        """
        contents = self._contents.actions(node, verdicts)
        if self._conditions.idle_over is None:
            return contents
        idle, confirm = self._idle_checks(node, verdicts)
        # Only the last check may say that a key has passed.
        return [*idle, Confirm(confirm, None if contents else verdicts), *contents]

    def _idle_checks(
        self, node: Node, verdicts: Verdicts | None
    ) -> tuple[list[Action], Callable[[], None]]:
        """The checks, and the call that raises once they no longer stand."""
        topology, period_s = self._topology, self._conditions.idle_over or 0
        history = self._histories.setdefault(node.id, _History())
        if not node.is_primary:
            raise untrusted(
                node.link, f"a replica does not see its primary's reads; use {node.primary_address}"
            )
        # The watch has its own connections, since those of the actions may have replies due.
        primary = topology.inspect(f"{node.id} idle", node.address)
        if not primary.is_primary:
            raise UnavailableError("it has become a replica")
        clock = _fit_clock(primary)
        if why := primary_flaw(primary, clock, period_s):
            raise untrusted(primary.link, why)
        replicas = _replicas(topology, primary, clock, history)
        clocks = {primary.link: clock} | {each.link: _fit_clock(each) for each in replicas}
        if sum(each.count("connected_slaves") for each in clocks.values()) > len(replicas):
            raise UnavailableError("a replica has just been attached")
        synced_at = {each.link: _synced_at_s(each.link) for each in replicas}
        sync_ages = {link: clocks[link].now_s - at_s for link, at_s in synced_at.items()}
        _require_whole_history(clocks, sync_ages, period_s)
        holdup = _holdup(clocks, sync_ages, period_s, self._max_stall_s)
        history.was_fit = True
        history.scripts_may_backdate |= scripts_may_backdate(primary.link, clock)
        backdated = history.scripts_may_backdate
        checks: list[Action] = [
            IdleOnPrimary(self._conditions, clock, verdicts, scripts_may_backdate=backdated)
        ]
        for link, at_s in synced_at.items():
            replica = _own_connection(topology, primary, link)
            checks.append(IdleOnReplica(replica, clocks[link], period_s, at_s, verdicts))
        return checks, _Watch(clocks, holdup, None if backdated else primary.link).confirm


def _fit_clock(node: Node) -> IdleClock:
    clock = IdleClock.read(node.link)
    why = clock.flaw
    if not why and not all(may_run(node.link, b"OBJECT " + c) for c in (b"IDLETIME", b"REFCOUNT")):
        why = "it does not let this user read idle times. Allow +object|idletime +object|refcount"
    if why:
        role = "" if node.is_primary else "this replica may serve reads, and "
        raise untrusted(node.link, role + why)
    if not node.is_primary and node.myself and node.link.ask((b"READONLY",)) != [b"OK"]:
        raise untrusted(node.link, "this replica may serve reads. Allow +readonly, to ask it")
    return clock


def _replicas(topology: Topology, primary: Node, clock: IdleClock, history: _History) -> list[Node]:
    try:
        replicas = all_replicas(topology, primary, history.replicas)
    except MissingReplicaError as error:
        if history.was_fit:
            raise  # the run has begun, and waits for it
        raise untrusted(primary.link, str(error)) from None
    if not replicas and clock.count("repl_backlog_active") and clock.calls("psync"):
        raise untrusted(
            primary.link,
            "it has lost a replica, which may still serve reads. Bring it back, or wait until "
            "repl-backlog-ttl has passed since it left",
        )
    history.replicas |= {replica.address for replica in replicas}
    return replicas


def _synced_at_s(replica: Link) -> int:
    """The Unix time of its last full sync or restart. A partial resync keeps the age."""
    for _ in range(_TRIES):
        before, listing, after = replica.ask((b"TIME",), client_list_command(b"master"), (b"TIME",))
        if not (isinstance(before, list) and isinstance(listing, bytes)):
            why = "this replica does not show when it was synced. Allow +time +client|list"
            raise untrusted(replica, why)
        if before[0] == after[0] and (ages := ages_s(listing)):
            return int(after[0]) - ages[0]
    raise UnavailableError(f"its replica {replica.address} has just lost its connection")


def _require_whole_history(
    clocks: dict[Link, IdleClock], sync_ages: dict[Link, int], period_s: float
) -> None:
    """A new replica has served no reads yet. One that was restarted or replaced has lost them."""
    # SYNC is how `redis-cli --rdb` takes a backup.
    syncs = sum(
        clock.count("sync_full") - clock.calls("sync") + clock.count("sync_partial_ok")
        for clock in clocks.values()
    )
    for link, age_s in sync_ages.items():
        if age_s < period_s and syncs > len(sync_ages):
            raise untrusted(
                link,
                f"this replica loaded its data {age_s:,} s ago, and the reads that it or an "
                "earlier replica served before that are not known. Wait, or use a shorter period",
            )


def _holdup(
    clocks: dict[Link, IdleClock], sync_ages: dict[Link, int], period_s: float, max_stall_s: float
) -> str | None:
    """What must pass before any key can be taken. It refuses what would take too long."""
    last_sync_s = min(sync_ages.values(), default=math.inf)
    for link, clock in clocks.items():
        if clock.is_forking:
            return f"{link.address} records no reads while a fork saves its data"
        if wait_s := clock.fork_wait_s(period_s, last_sync_s):
            took_s = clock.longest_fork_s
            why = f"recorded no reads for {took_s:,} s while a fork saved its data"
            if wait_s > max_stall_s:
                raise untrusted(link, f"it {why}. Use a period of more than {10 * took_s:,} s")
            return f"{link.address} has just {why}"
    return "a replica has only just been synced" if last_sync_s < _AFTER_SYNC_S else None


def _own_connection(topology: Topology, primary: Node, replica: Link) -> Node:
    node = topology.inspect(f"{primary.id} idle on {replica.address}", replica.address)
    if node.myself:
        node.link.ask((b"READONLY",))
    return node


class _Watch:
    """Looks at the servers again every so often, for as long as keys pass the checks."""

    def __init__(
        self, clocks: dict[Link, IdleClock], holdup: str | None, unscripted: Link | None
    ) -> None:
        self._states = {link: _state(clock) for link, clock in clocks.items()}
        self._holdup = holdup
        self._unscripted = unscripted  # a primary on which scripts have backdated nothing so far
        self._due_at = 0.0

    def confirm(self) -> None:
        if self._holdup:
            raise UnavailableError(f"{IDLE_OVER} must wait: {self._holdup}")
        if time.monotonic() < self._due_at:
            return
        for link, state in self._states.items():
            clock = IdleClock.read(link)
            has_scripts = link is self._unscripted and scripts_may_backdate(link, clock)
            if has_scripts or _state(clock) != state:
                raise UnavailableError(f"{IDLE_OVER} must check {link.address} again")
        self._due_at = time.monotonic() + _READING_S


def _state(clock: IdleClock) -> tuple[object, ...]:
    replicas = [(r.get("ip"), r.get("port")) for r in clock.info.numbered("slave").values()]
    watched = map(clock.info.get, _WATCHED)
    return (*watched, replicas, clock.flaw, clock.is_forking, clock.may_have_run_lfu)
