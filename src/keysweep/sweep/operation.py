"""An operation: what a call takes, and its work in one database."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar, Self

from keysweep.actions.prechecks import Prechecks
from keysweep.client.node import Node
from keysweep.engine.control import Control, StoppedError, StopReason
from keysweep.engine.deployment import Deployment, connect
from keysweep.engine.events import Counts, OnProgress, Result, total
from keysweep.engine.job import Job
from keysweep.engine.reporting import Ending
from keysweep.errors import RefusedError
from keysweep.keys.conditions import LARGER_THAN
from keysweep.keys.hints import RecordingSelection
from keysweep.keys.policy import Protection
from keysweep.keys.selection import SELECTION, Selection
from keysweep.keys.slots import ALL_SLOTS
from keysweep.pace.settings import with_default_stall
from keysweep.sources import Source
from keysweep.sources.ids import ById, by_id
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import IndexedKeys, UserList
from keysweep.spec import options as opt
from keysweep.spec.kinds import Option
from keysweep.sweep import lists
from keysweep.sweep.databases import Database
from keysweep.sweep.journal import Journal
from keysweep.sweep.spec import Spec
from keysweep.sweep.verdict import Evidence, StatusFields
from keysweep.text import KeyText

OPERATIONS: dict[str, type["Operation"]] = {}  # those whose modules have been imported
# They may differ between a run and its --resume. A checkpoint's name has the backup's path anyway.
_NOT_THE_WORK = (
    opt.ALL_DBS,
    opt.BACKUP,
    opt.COUNTS,
    opt.MISSING_OK,
    opt.TRUST_IDLE_TIME,
    opt.UNTIL_CLEAN,
    opt.UNTIL_MEMORY,
)


class Operation(ABC):
    """The driver makes one for a call, and then a copy of it for each database.

    So the copies share what `__init__` has set, and each has to itself what is set later.
    """

    name: ClassVar[str]  # of its public call
    options: ClassVar[Sequence[Option[Any]]] = ()  # its own, as that call's signature has them
    shared_options: ClassVar[Sequence[Option[Any]]] = (*opt.METRICS, *opt.OF_SNAPSHOT)
    selects: ClassVar[Sequence[Option[Any]]] = SELECTION
    writes: ClassVar[bool] = False
    result_type: ClassVar[type[Result]] = Result
    # For its command's help: examples by what they do, and the flags to list first.
    examples: ClassVar[Mapping[str, str]] = {}
    common: ClassVar[str] = ""
    would: ClassVar[str] = "keys would change"  # what --dry-run counts

    only_reads = False  # although it `writes`: what it changes is a file
    needs_every_node = False  # also those that can hold no selected key
    counts_ids = False  # its run tells the selection's `ids` of every key
    may_touch = False  # it may reset idle times, where a filter cannot avoid that

    # In one database:
    journal: Journal
    control: Control
    database: Database
    selection: Selection
    source: Source
    job: Job  # once it is open
    on_progress: OnProgress
    settled: dict[str, int]  # what a run has decided, and its checkpoint keeps
    evidence: Evidence
    counts: Counts
    fields: dict[str, Any]  # the others of its result

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPERATIONS[cls.name] = cls

    def __init__(self, spec: Spec) -> None:
        """It refuses arguments that do not go together."""
        self.spec = spec
        self.is_several = spec[opt.ALL_DBS] or isinstance(spec.target, list | tuple)
        self.protection = Protection([])
        self.texts: list[KeyText] = []  # of a policy, if it must name the same keys as a client

    @property
    def own_arguments(self) -> list[str]:
        """Those that say what is done to a key."""
        return sorted(
            f"{option.name}={option.to_json(value)!r}"
            for option, value in self.spec.arguments
            if option in self.options and option not in _NOT_THE_WORK
        )

    def on_connected(self, target: Deployment) -> None:  # noqa: B027
        """Called whenever a server has been reached, also just to list its databases."""

    def databases(self, found: list[Database]) -> list[Database]:
        """Those to work in, given those of the targets."""
        return found

    def in_database(self, database: Database, journal: Journal, earlier: Self | None) -> Self:
        """`earlier` is the copy for another database, whose list serves this one too."""
        part = copy.copy(self)
        part.database, part.journal, part.control = database, journal, journal.control
        part.on_progress, part.settled, part._opened = journal.on_progress, {}, ExitStack()
        part.evidence, part.counts, part.fields = Evidence(), Counts(), {}
        if database.problem:
            part.evidence = Evidence(error=database.problem)
        elif (
            earlier
            and earlier.selection.keys_from is not None
            and isinstance(earlier.source, UserList | ById)
        ):
            part.source, part.selection = earlier.source, earlier.selection
        else:
            part.selection = RecordingSelection(self.spec.selection)
            part.source = part.choose_source()
            part._opened.callback(part.source.close)
        return part

    _opened: ExitStack

    def choose_source(self) -> Source:
        """By default the one that the selection names. A list is read now."""
        if self.selection.id_patterns:
            return by_id(self.selection)
        if self.selection.keys_from is not None:
            return UserList.read(self.selection)
        if self.selection.index is not None:
            return IndexedKeys(self.selection.index, self.selection.index_templates)
        return Keyspace()

    @property
    def is_usable(self) -> bool:
        return self.evidence.error is None

    def open(self) -> None:
        """Connect, refuse what would be wrong, and load the source."""
        spec, access, selection = self.spec, self.database.access, self.selection
        pace = with_default_stall(spec.pace, access.timeout_s)
        encoding = access.dialer.settings.get("encoding", "utf-8")
        for text in (selection.text, self.spec.arguments.text, self.source.text):
            text.require_same_in(encoding, "give keys and patterns as bytes")
        for text in self.texts:
            text.require_same_in(encoding, "use ? or * for such text in the policy's patterns")
        slots = ALL_SLOTS if self.needs_every_node else self.source.reach(selection)
        # Not where a server is identified beforehand: that must be the one to work on.
        keeps = not (self.journal.is_watched or self.is_several or spec.applied or spec[opt.PLAN])
        connecting = connect(access, slots, pace, self.control, keeps=keeps)
        target = self._opened.enter_context(connecting)
        self.on_connected(target)
        protection = self.protection if self.source.unit == "key" else Protection([])
        may_touch = self.may_touch or bool(spec[opt.SNAPSHOT])
        self.prechecks = Prechecks(
            target.topology, selection.conditions, protection, pace, target.note, may_touch
        )
        self.job = Job(
            target=target,
            source=self.source,
            selection=selection,
            pace=pace,
            quota=self.journal.quota,
            prechecks=self.prechecks,
        )
        for node in target.nodes:
            self._require_fit(node)
        lists.load(self.job, self.control, self.settled)
        if isinstance(self.source, ById) and not (self.is_several and self.source.members):
            self.journal.about["selection"] = self.source.describe(selection)
        if not (self.writes or access.is_one_of_all):  # a change judges all its databases
            lists.refuse_pattern_as_key([self.source])
            lists.note_missing(self.job)
        self.control.raise_if_stopped()

    def _require_fit(self, node: Node) -> None:
        if self.writes and not (self.only_reads or node.is_primary):
            raise RefusedError(
                f"{node.address} is a replica; make changes on {node.primary_address}"
            )
        if isinstance(self.source, Keyspace) and node.info.get("storage_provider") == "flash":
            raise RefusedError(
                f"{node.address} keeps keys on FLASH, where SCAN does not find them; "
                f"name the keys with {opt.KEYS_FROM}"
            )
        self.prechecks.filter_checks(node)  # it may refuse
        if self.selection.conditions.larger_than is not None and not node.is_redis_or_valkey:
            raise RefusedError(
                f"{node.address} is not known to be Redis or Valkey, and may report no size for "
                f"some types of key, which {LARGER_THAN} would miss; select the keys in another way"
            )

    def note(self, text: str) -> None:
        self.job.target.note(text)

    @abstractmethod
    def run(self) -> None:
        """Do the work, and pass the engine's ending to `ended`."""

    def ended(self, ending: Ending) -> None:
        self.evidence, self.counts = evidence_of(ending), ending.counts
        worst_s = max((node.worst_step_seconds for node in ending.nodes), default=0.0)
        self.fields |= {
            "nodes": ending.nodes,
            "passes": ending.passes,
            "worst_step_seconds": worst_s,
            "seconds": self.control.elapsed_s,
        }

    def add_evidence(self, **facts: Any) -> None:
        self.evidence = replace(self.evidence, **facts)

    def result(self, status: StatusFields) -> Result:
        notes = self.job.target.notes if hasattr(self, "job") else ()
        fields = {**total([self.counts]), "notes": notes, **self.fields}
        return self.result_type(**fields, **status)

    def report(self, result: Result, journal: Journal) -> Result:
        """What only the whole call can add to its result."""
        return result

    def take_up(self) -> None:
        """Its turn has come, among several databases. A run connects again by itself."""
        self.source.take_up(self.control.raise_if_stopped)

    def set_aside(self) -> None:
        """Until its next turn, one of many databases holds no socket, file or keys."""
        self.source.set_aside()
        if hasattr(self, "job"):
            self.job.target.set_aside()

    def close(self) -> None:
        self._opened.close()


def evidence_of(ending: Ending) -> Evidence:
    return Evidence(
        is_covered=ending.is_covered,
        left=ending.left,
        is_stopped=ending.stop_reason is not None,
        is_interrupted=ending.stop_reason is StopReason.INTERRUPTED,
        error=ending.error,
        has_changed_keys=bool(ending.counts.changed or ending.counts.unknown),
        failed=ending.counts.failed,
    )


def stopped_early(error: StoppedError) -> Evidence:
    is_interrupted = error.reason is StopReason.INTERRUPTED
    left = f"{error} before the scan began"
    return Evidence(left=left, is_stopped=True, is_interrupted=is_interrupted)
