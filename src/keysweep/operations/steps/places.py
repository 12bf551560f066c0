"""The databases that one command covers, and working through them."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TypeVar

from keysweep.client.access import Access, AnyTarget, access_to
from keysweep.client.parallel import in_background
from keysweep.client.target import Target
from keysweep.engine.control import Control, StoppedError, StopReason
from keysweep.engine.deployment import Deployment, connect
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.slots import ALL_SLOTS
from keysweep.operations.hooks import require_flags
from keysweep.operations.steps.identity import fingerprint_of
from keysweep.pace.settings import Pace
from keysweep.storage.files import FilePath
from keysweep.storage.fingerprint import Fingerprint
from keysweep.storage.targets_file import read_targets_file

T = TypeVar("T")
R = TypeVar("R")
Targets = AnyTarget | Sequence[AnyTarget] | None  # None goes with `targets`

MAX_PLACES = 1000
SERVERS_AT_ONCE = 8
_TICK_S = 0.1
CHANGED_SINCE = (
    "a restart, failover or SWAPDB has moved keys during the run, so some may have been missed; "
    "run the command again"
)


@dataclass(frozen=True)
class Place:
    """One database of one server or cluster."""

    access: Access
    fingerprint: Fingerprint  # only a name, unless the server has been asked
    keys: int = 0
    problem: str | None = None  # why the server cannot be used
    history: frozenset[tuple[str, str]] = frozenset()  # of its nodes, each with its run_id
    moves: frozenset[tuple[str, str, str]] = frozenset()  # a command, a run_id, and its calls there

    @property
    def server(self) -> str:
        """The same text for two names of one server."""
        return self.fingerprint.server

    def __str__(self) -> str:
        is_unlisted = self.problem and self.access.is_one_of_all
        return self.access.name if is_unlisted else f"db {self.access.db} of {self.access.name}"


def given_targets(target: Targets, file: FilePath | None) -> Targets:
    """`file` is the call's `targets`."""
    if file is None:
        return target
    if target is not None:
        raise RefusedError("--targets names the servers, so give None as the target")
    return read_targets_file(file, Target.from_url)


def is_several(target: object, all_dbs: bool) -> bool:
    require_flags(all_dbs=all_dbs)
    return all_dbs or isinstance(target, list | tuple)


def only_place(target: Targets | Access) -> Place:
    access = access_to(target)  # type: ignore[arg-type]  # it refuses a list
    return Place(access, Fingerprint(server=access.name))


def find_places(
    target: Targets | Access,
    control: Control,
    *,
    all_dbs: bool = False,
    on_connected: Callable[[Deployment], None] = lambda target: None,
) -> list[Place]:
    """Asks each server who it is and, with `all_dbs`, which of its databases have keys."""
    given = target if isinstance(target, list | tuple) else [target]
    if not given:
        raise RefusedError("the list of targets is empty; give at least one")
    _require_few(given)
    named = {(p.server, 0 if all_dbs else p.access.db): p for p in map(only_place, given)}
    ask = partial(_ask, control=control, all_dbs=all_dbs, on_connected=on_connected)
    found = side_by_side(list(named.values()), str, ask, control)
    control.raise_if_stopped()
    places = [place for each in found for place in each]
    _require_few(places)
    for a, b in combinations(range(len(places)), 2):
        first, second = places[a], places[b]
        if first.fingerprint.is_same_process_or_cluster(second.fingerprint):
            if first.access.db == second.access.db:
                raise RefusedError(
                    f"{first.access.name} and {second.access.name} are the same server or "
                    "cluster; keep one of them"
                )
            places[b] = replace(second, fingerprint=first.fingerprint)
    if all(place.problem for place in places):
        raise FailedError("; ".join(dict.fromkeys(str(place.problem) for place in places)))
    return places


def why_fell_short(
    places: list[Place], control: Control, *, all_dbs: bool, has_tested_each: bool
) -> str | None:
    """At the end of a command. MOVE and MIGRATE can put a key where the scan has already been.

    So can a restart or SWAPDB: in a database that was passed over as empty, or in one that is
    finished, unless the command `has_tested_each` of those again.
    """
    if len(places) == 1 and not all_dbs:
        return None
    firsts = list({place.server: place for place in reversed(places)}.values())
    try:
        found = side_by_side(firsts, str, partial(_ask, control=control, all_dbs=all_dbs), control)
    except StoppedError as error:
        return f"{error} before the databases could be listed again"
    for before, now in zip(firsts, found, strict=True):
        covered = {place.access.db for place in places if place.server == before.server}
        has_new = any(place.access.db not in covered and place.keys for place in now)
        is_in_doubt = has_new or (len(covered) > 1 and not has_tested_each)
        if now[0].problem or (is_in_doubt and now[0].history != before.history):
            return now[0].problem or f"{before.access.name}: {CHANGED_SINCE}"
        used = {command for command, _, _ in before.moves ^ now[0].moves}
        matters = {"move": all_dbs or len(covered) > 1, "migrate": len(firsts) > 1}
        for command in sorted(used):
            if matters[command]:
                return (
                    f"{before.access.name}: a client has used {command.upper()} during the run, so "
                    "keys may have gone where the scan had already been; run the command again"
                )
    return None


def _require_few(places: Sequence[object]) -> None:
    if len(places) > MAX_PLACES:
        raise RefusedError(
            f"one command covers {MAX_PLACES:,} databases at most, and this has {len(places):,}; "
            "split it into several"
        )


def _ask(
    place: Place,
    control: Control,
    all_dbs: bool,
    on_connected: Callable[[Deployment], None] = lambda target: None,
) -> list[Place]:
    access = place.access.in_database(0) if all_dbs else place.access
    try:
        with connect(access, ALL_SLOTS, Pace(), control) as target:
            on_connected(target)
            keys = sum(node.keys or 0 for node in target.nodes)
            history = frozenset((node.run_id, node.history) for node in target.nodes)
            place = Place(
                access, fingerprint_of(target), keys, history=history, moves=_moves(target)
            )
            if not all_dbs:
                return [place]
            return [
                replace(place, access=access.in_database(db), keys=keys)
                for db, keys in _databases(target).items()
            ]
    except FailedError as error:
        return [replace(place, access=access, problem=error.args[0])]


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
                f"--all-dbs needs INFO keyspace to find the databases, and {node.address} does "
                "not give it; allow it (+info), or choose each database with -n"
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
