"""The databases that one call covers: finding them, and asking who they are."""

import queue
import re
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TypeVar

from keysweep.client.access import Access, access_to
from keysweep.client.address import Address
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.client.parallel import in_background
from keysweep.engine.control import Control, StoppedError, StopReason
from keysweep.engine.deployment import Deployment, connect
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.slots import ALL_SLOTS
from keysweep.pace.settings import Pace
from keysweep.spec import options as opt
from keysweep.storage.fingerprint import Fingerprint, short_ids
from keysweep.sweep.spec import Spec, Targets

T = TypeVar("T")
R = TypeVar("R")

MAX_DATABASES = 1000
SERVERS_AT_ONCE = 8
_TICK_S = 0.1
CHANGED_SINCE = (
    "a restart, failover or SWAPDB has moved keys during the run, so some may have been missed; "
    "run the command again"
)


@dataclass(frozen=True)
class Database:
    """One database of one server or cluster."""

    access: Access
    fingerprint: Fingerprint  # only a name, unless the server has been asked
    keys: int = 0
    problem: FailedError | None = None  # why the server cannot be used
    history: frozenset[tuple[str, str]] = frozenset()  # of its nodes, each with its run_id
    moves: frozenset[tuple[str, str, str]] = frozenset()  # a command, a run_id, and its calls there

    @property
    def server(self) -> str:
        """The same text for two names of one server."""
        return self.fingerprint.server

    @property
    def db(self) -> int | None:
        """None for a server whose databases could not be listed."""
        return None if self.problem and self.access.is_one_of_all else self.access.db

    def __str__(self) -> str:
        return self.access.name if self.db is None else f"db {self.db} of {self.access.name}"


def only_database(
    target: Targets | Access | StoppedError, pace: Pace, control: Control
) -> Database:
    if isinstance(target, StoppedError):  # the time ran out while an asyncio client was checked
        raise target
    try:
        access = access_to(target, pace)  # type: ignore[arg-type]  # it refuses a list
    except FailedError:
        control.raise_if_stopped()
        raise
    return Database(access, Fingerprint(server=access.name))


def find_databases(
    spec: Spec, control: Control, on_connected: Callable[[Deployment], None]
) -> list[Database]:
    """Asks each server who it is and, with `all_dbs`, which of its databases have keys."""
    target, all_dbs = spec.target, spec[opt.ALL_DBS]
    given = target if isinstance(target, list | tuple) else [target]
    if not given:
        raise RefusedError("the list of targets is empty; give at least one")
    _require_few(given)
    listed = [only_database(each, spec.pace, control) for each in given]
    named = {(each.server, 0 if all_dbs else each.access.db): each for each in listed}
    ask = partial(_ask, control=control, spec=spec, on_connected=on_connected)
    found = side_by_side(list(named.values()), str, ask, control)
    control.raise_if_stopped()
    databases = [database for each in found for database in each]
    _require_few(databases)
    for a, b in combinations(range(len(databases)), 2):
        first, second = databases[a], databases[b]
        if first.fingerprint.is_same_process_or_cluster(second.fingerprint):
            if first.access.db == second.access.db:
                raise RefusedError(
                    f"{first.access.name} and {second.access.name} are the same server or "
                    "cluster; keep one of them"
                )
            databases[b] = replace(second, fingerprint=first.fingerprint)
    if all(database.problem for database in databases):
        raise FailedError("; ".join(dict.fromkeys(str(database.problem) for database in databases)))
    return databases


def why_keys_moved(
    databases: list[Database], spec: Spec, control: Control, *, has_tested_each: bool
) -> str | None:
    """At the end of a command. MOVE and MIGRATE can put a key where the scan has already been.

    So can a restart or SWAPDB: in a database that was passed over as empty, or in one that is
    finished, unless the command `has_tested_each` of those again.
    """
    all_dbs = spec[opt.ALL_DBS]
    if len(databases) == 1 and not all_dbs:
        return None
    firsts = list({database.server: database for database in reversed(databases)}.values())
    try:
        found = side_by_side(firsts, str, partial(_ask, control=control, spec=spec), control)
    except StoppedError as error:
        return f"{error} before the databases could be listed again"
    for before, now in zip(firsts, found, strict=True):
        covered = {database.access.db for database in databases if database.server == before.server}
        has_new = any(database.access.db not in covered and database.keys for database in now)
        is_in_doubt = has_new or (len(covered) > 1 and not has_tested_each)
        if now[0].problem or (is_in_doubt and now[0].history != before.history):
            return str(now[0].problem or f"{before.access.name}: {CHANGED_SINCE}")
        used = {command for command, _, _ in before.moves ^ now[0].moves}
        matters = {"move": all_dbs or len(covered) > 1, "migrate": len(firsts) > 1}
        for command in sorted(used):
            if matters[command]:
                return (
                    f"{before.access.name}: a client has used {command.upper()} during the run, so "
                    "keys may have gone where the scan had already been; run the command again"
                )
    return None


def _require_few(databases: Sequence[object]) -> None:
    if len(databases) > MAX_DATABASES:
        raise RefusedError(
            f"one command covers {MAX_DATABASES:,} databases at most, and this has "
            f"{len(databases):,}; split it into several"
        )


def _ask(
    database: Database,
    control: Control,
    spec: Spec,
    on_connected: Callable[[Deployment], None] = lambda target: None,
) -> list[Database]:
    all_dbs, pace = spec[opt.ALL_DBS], Pace(max_stall=spec.pace.max_stall)
    access = database.access.in_database(0) if all_dbs else database.access
    try:
        with connect(access, ALL_SLOTS, pace, control) as target:
            on_connected(target)
            keys = sum(node.keys or 0 for node in target.nodes)
            history = frozenset((node.run_id, node.history) for node in target.nodes)
            database = Database(
                access, fingerprint_of(target), keys, history=history, moves=_moves(target)
            )
            if not all_dbs:
                return [database]
            return [
                replace(database, access=access.in_database(db), keys=keys)
                for db, keys in _databases(target).items()
            ]
    except FailedError as error:
        return [replace(database, access=access, problem=FailedError(str(error)))]


def _moves(target: Deployment) -> frozenset[tuple[str, str, str]]:
    """In a cluster MIGRATE is resharding, which the run itself follows."""
    return frozenset(
        (command, node.run_id, calls)
        for node in target.nodes
        for command in (("move",) if node.myself else ("move", "migrate"))
        if (calls := node.info.record(f"cmdstat_{command}").get("calls", "0")) != "0"
    )


def _databases(target: Deployment) -> dict[int, int]:
    """Those that have keys, each with their number. An empty server has database 0."""
    if gaps := target.snapshot.gaps:
        raise FailedError(f"cannot list the databases of {target.describe(gaps[0])}")
    keys: dict[int, int] = {}
    for node in target.nodes:
        if "used_memory" not in node.info or (node.keys and not node.keys_by_database):
            raise RefusedError(
                f"{opt.ALL_DBS} needs INFO keyspace to find the databases, and {node.address} does "
                f"not give it; allow it (+info), or choose each database with {opt.DB}"
            )
        for db, count in node.keys_by_database.items():
            keys[db] = keys.get(db, 0) + count
    return {db: count for db, count in sorted(keys.items()) if count} or {0: 0}


def side_by_side(
    items: Sequence[T],
    server_of: Callable[[T], str],
    work: Callable[[T], R],
    control: Control,
    tick: Callable[[], None] = lambda: None,
) -> list[R]:
    """The items of one server go one after another, and so share its pace.

    `tick` is called on this thread meanwhile. The first exception stops the command.
    """
    if len(items) == 1:
        return [work(items[0])]
    control.expects_stop = True  # Ctrl-C does not reach the other threads
    by_server: dict[str, list[int]] = {}
    for at, item in enumerate(items):
        by_server.setdefault(server_of(item), []).append(at)
    waiting: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for group in by_server.values():
        waiting.put(group)
    answers: dict[int, R] = {}
    errors: list[BaseException] = []

    def take_servers() -> None:
        try:
            with suppress(queue.Empty):
                while True:
                    answers.update((at, work(items[at])) for at in waiting.get_nowait())
        except BaseException as error:
            errors.append(error)
            control.stop(StopReason.FAILED)

    threads = []
    try:
        for _ in range(min(SERVERS_AT_ONCE, len(by_server))):
            threads.append(in_background(take_servers))
        while wait(threads, _TICK_S).not_done:
            tick()
    except BaseException:
        control.stop(StopReason.ABANDONED)
        wait(threads)
        raise
    if errors:
        raise errors[0]
    return [answers[at] for at in range(len(items))]


def fingerprint_of(target: Deployment) -> Fingerprint:
    node, access = target.nodes[0], target.topology.access
    if node.myself:
        members = sorted(node.members, key=lambda member: not member.slots)
        return Fingerprint(server=access.name, cluster=True, ids=short_ids(m.id for m in members))
    ids = short_ids(map(node.info.get, ("run_id", "master_replid", "master_replid2")))
    return Fingerprint(
        server=access.name,
        nodes=tuple(map(str, (node.address, *target.topology.replicas_of(node)))),
        ids=ids,
        by_sentinel=access.sentinel_name is not None,
        is_forwarded=_is_forwarded(node, access),
        own_address=_own_address(node, access) if ids[2:] else None,
    )


def _is_forwarded(node: Node, access: Access) -> bool:
    """Unless Sentinel or --map-address says that the address leads to this port."""
    address, port = node.address, node.info.number("tcp_port")
    if access.sentinel_name or not (port and address.port) or port == address.port:
        return False
    return access.reach(Address(address.host, port)) != address


def _own_address(node: Node, access: Access) -> str | None:
    """Its end of the connection, since one name or proxy may follow the primary around."""
    with suppress(UnavailableError, RefusedError):
        (reply,) = node.link.ask((b"CLIENT", b"INFO"))
        if isinstance(reply, bytes) and (found := re.search(rb"\bladdr=([!-~]+)", reply)):
            return str(access.reach(Address.parse(found[1].decode())))
    return None
