"""From a caller's arguments to a job: connect, refuse what would be wrong, and load the source."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from keysweep.actions.contents import ContentChecks
from keysweep.actions.prechecks import Prechecks
from keysweep.client.access import Access
from keysweep.client.link import UnavailableError
from keysweep.engine.control import Control, StoppedError, StopReason
from keysweep.engine.deployment import Deployment, connect
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.hints import RecordingSelection
from keysweep.keys.policy import Protection
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection, own_copy
from keysweep.keys.slots import ALL_SLOTS
from keysweep.keys.text import KeyText
from keysweep.operations.steps.index import read_index
from keysweep.operations.steps.list_check import check_list, note_missing, refuse_pattern_as_key
from keysweep.operations.steps.operation import Plan
from keysweep.operations.steps.places import Place
from keysweep.pace.quota import Quota
from keysweep.pace.settings import Pace
from keysweep.sources import Source
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import IndexedKeys, UserList
from keysweep.sources.members import Members
from keysweep.storage.key_lists import KeyList


@dataclass(frozen=True)
class Chosen:
    """A source, and the selection of it that one command uses."""

    source: Source
    selection: Selection
    protection: Protection = field(default_factory=lambda: Protection([]))
    checking: threading.Lock = field(default_factory=threading.Lock)  # databases share a list

    def close(self) -> None:
        self.source.close()


def choose(selection: Selection, source: Source | None = None) -> Chosen:
    """Unless it is given, the source is the one that the selection names. A list is read now."""
    selection = RecordingSelection(own_copy(selection))
    if source is None and selection.keys_from is not None:
        source = UserList(KeyList(selection))
        try:
            source.read(selection)
        except BaseException:
            source.close()
            raise
    elif source is None and selection.index is not None:
        source = IndexedKeys(selection.index, selection.index_template)
    return Chosen(source or Keyspace(), selection)


class Choices:
    """What is chosen in each database of one command. They share a list, which is read once."""

    def __init__(self, selection: Selection, own: Callable[[Place], Chosen] | None = None) -> None:
        """`own` is for an operation whose source the selection does not name."""
        self._choose = own or (lambda place: choose(selection))
        self._chosen: list[Chosen] = []

    def of(self, place: Place) -> Chosen:
        if not (self._chosen and isinstance(self._chosen[0].source, UserList)):
            self._chosen.append(self._choose(place))
        return self._chosen[-1]

    def close(self) -> None:
        for chosen in self._chosen:
            chosen.close()


@contextmanager
def open_job(
    access: Access,
    chosen: Chosen,
    pace: Pace,
    control: Control,
    *,
    to_change: bool = False,
    every_node: bool = False,
    may_touch: bool = False,
    policy_texts: Iterable[KeyText] = (),
    plan: Plan | None = None,
    quota: Quota | None = None,
    on_connected: Callable[[Deployment], None] = lambda target: None,
) -> Iterator[Job]:
    """A job with no actions yet. Raises StoppedError if the command is stopped before its run.

    Only a real change `may_touch`, that is, reset idle times where a filter cannot avoid it.
    """
    source, selection = chosen.source, chosen.selection
    encoding = access.dialer.settings.get("encoding", "utf-8")
    selection.text.require_same_in(encoding, "give keys and patterns as bytes")
    for text in policy_texts:
        text.require_same_in(encoding, "use ? or * for such text in the policy's patterns")
    slots = ALL_SLOTS if every_node else source.reach(selection)
    with connect(access, slots, pace, control) as target:
        on_connected(target)
        contents = ContentChecks(selection.conditions, pace.max_latency, target.note, may_touch)
        prechecks = Prechecks(target.topology, contents, chosen.protection, pace.max_stall)
        job = Job(
            target=target,
            source=source,
            selection=selection,
            pace=pace,
            quota=quota,
            prechecks=prechecks,
        )
        try:
            for node in target.nodes:
                if to_change and not node.is_primary:
                    raise RefusedError(
                        f"{node.address} is a replica; make changes on {node.primary_address}"
                    )
                if isinstance(source, Keyspace) and node.info.get("storage_provider") == "flash":
                    raise RefusedError(
                        f"{node.address} keeps keys on FLASH, where SCAN does not find them; "
                        "name the keys with --keys-from"
                    )
                prechecks.filter_checks(node)  # it may refuse
            _require_sizes(job)
            with chosen.checking:
                _load(job, control, {} if plan is None else plan)
                if not (to_change or access.is_one_of_all):  # a change judges all its databases
                    refuse_pattern_as_key([source])
                    note_missing(job)
            control.raise_if_stopped()
            yield job
        except UnavailableError as error:  # before the run, which knows how to wait
            control.raise_if_stopped()
            raise lost_before_the_run(error) from None


def lost_before_the_run(error: UnavailableError) -> FailedError:
    return FailedError(f"a server was lost before the run began, and nothing was changed: {error}")


def _require_sizes(job: Job) -> None:
    others = [node for node in job.target.nodes if not node.is_redis_or_valkey]
    if others and job.selection.conditions.larger_than is not None:
        raise RefusedError(
            f"{others[0].address} is not known to be Redis or Valkey, and may report no size for "
            "some types of key, which --larger-than would miss; select the keys in another way"
        )


def _load(job: Job, control: Control, plan: Plan) -> None:
    source = job.source
    members = source.members if isinstance(source, IndexedKeys) else source
    if isinstance(members, Members) and not members.find(job.target.nodes):
        job.target.note(f"There is no key {show(members.key)} in db {job.target.db}.")
    if isinstance(source, IndexedKeys):
        read_index(job, control, source, plan)
    elif isinstance(source, UserList):
        check_list(job, control, source)


def stopped_early(error: StoppedError) -> Result:
    return Result(
        status="incomplete",
        reason=f"{error} before the scan began",
        cancelled=error.reason is StopReason.INTERRUPTED,
    )
