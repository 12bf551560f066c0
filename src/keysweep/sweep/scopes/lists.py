"""Names that are given: in a file, or as the members of an index. No keyspace is walked."""

import re
import time
from bisect import bisect_left
from itertools import islice

from keysweep.errors import FailedError, RefusedError
from keysweep.journal.checkpoint import Walk
from keysweep.journal.name_lists import read_names
from keysweep.journal.spool import SLOT_SHIFT, Spool
from keysweep.keys.conditions import Fact
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.keys.slots import each_slot, slot_ranges
from keysweep.pace.quota import Quota
from keysweep.server.link import Command, Reply
from keysweep.server.node import Node
from keysweep.sweep import looking
from keysweep.sweep.actions import Action
from keysweep.sweep.actions.indexing import Index, unindexing
from keysweep.sweep.actions.looking import Listing
from keysweep.sweep.channel import Channel
from keysweep.sweep.reporting import Reporter
from keysweep.sweep.run import Run
from keysweep.sweep.scope import Scope, Sighting
from keysweep.sweep.scopes.keyspace import Keyspace, other_databases
from keysweep.sweep.scopes.members import Members
from keysweep.sweep.session import Session
from keysweep.sweep.sources import Source

_SAMPLE_NAMES = 5000
_CHUNK = 10_000
_PROBES = 200


class SpoolPages(Source):
    sends = False

    def __init__(self, spool: Spool, walk: Walk) -> None:
        self.cursor = walk.cursor
        self._spool = spool
        self._slots = each_slot(walk.slots)
        self._spans = [(a << SLOT_SHIFT, b + 1 << SLOT_SHIFT) for a, b in slot_ranges(walk.slots)]
        self._count = 0

    def request(self, count: int) -> list[Command]:
        self._count = count
        return []

    def accept(self, replies: list[Reply]) -> list[bytes]:
        for start, end in self._spans:
            if self.cursor < end:
                self.cursor, names = self._spool.page(max(start, self.cursor), end, self._count)
                return names
        self.is_done = True
        return []

    def fraction(self) -> float:
        return bisect_left(self._slots, self.cursor >> SLOT_SHIFT) / max(1, len(self._slots))


class _Listed(Scope):
    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        self._spool = Spool()
        self._given = 0

    @property
    def unchecked(self) -> frozenset[Fact]:
        return self.selection.conditions.needs or frozenset({"type"})  # the key may not exist

    def _add(self, names: list[bytes]) -> None:
        self._given += len(names)
        self._spool.add(self.selection.pick(names))

    def close(self) -> None:
        self._spool.close()

    def source(self, channel: Channel, walk: Walk) -> Source:
        return SpoolPages(self._spool, walk)

    def sight(self, session: Session, deadline: float) -> Sighting:
        sample, count = self._spool.sample(_SAMPLE_NAMES), self._spool.count
        return Sighting(
            dict.fromkeys(sample, count / max(1, len(sample))),
            is_whole=True,
            examined=len(sample),
            total=count,
            unchecked=self.unchecked,
        )

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        if not self._spool.count:
            return [
                f"The patterns rule out all of {self.whole}."
                if self._given
                else f"{self.whole.capitalize()} is empty."
            ]
        filters = " and passes the filters" * bool(self.selection.conditions.needs)
        return [f"None of the names looked at exists{filters}.", *other_databases(session)]


class NameFile(_Listed):
    whole = "the list"

    def __init__(self, selection: Selection) -> None:
        """Reads all of it at once, so that a bad line stops the run before any change."""
        super().__init__(selection)
        assert selection.keys_from is not None
        names = read_names(selection.keys_from, selection.column)
        while chunk := list(islice(names, _CHUNK)):
            self._add(chunk)
        self._spool.seal()

    @property
    def identity(self) -> str:
        return repr((self.selection.identity, self._spool.digest))

    def open(self, session: Session) -> None:
        """Rows read as names would all be `already gone`, with exit 0 and every key still there."""
        sample = self._spool.sample(_PROBES)
        parts = {part.strip(b' "') for name in sample for part in re.split(b"[,;|]", name)}
        if not (parts := parts.difference(sample, [b""])):
            return
        try:
            facts = looking.facts_of(session, [*sample, *parts], frozenset(), 1.0)
        except FailedError:
            return
        if not any(map(facts.get, sample)) and any(map(facts.get, parts)):
            raise RefusedError(
                "the listed names do not exist, but parts of them do: if the file has columns, "
                "pick one with --column; else remove the spaces or delimiters round the names"
            )


class IndexMembers(_Listed):
    whole = "the index"

    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        assert selection.index is not None
        self._members = Members(selection.index, Selection(), (b"set", b"zset"))

    @property
    def reach(self) -> int:
        return self.slots | self._members.slots

    def open(self, session: Session) -> None:
        self._members.open(session)
        job = self._members.job(lambda node: [Listing(list, self._add)])
        run = Run(session, job, Quota(None, None, time.monotonic()), session.stop)
        run.drive()
        result = Reporter(session, run, None).result()
        if result.status != "complete":
            if not run.failure:
                session.stop.sleep_until(0)
            raise FailedError(f"cannot read the index {show(self._members.key)}: {result.reason}")
        self._spool.seal()

    def after_deleting(self, session: Session, node: Node) -> list[Action]:
        collection = self._members.collection
        if not collection:
            return []
        slot = self._members.slots.bit_length() - 1
        channel = session.side_channel(node, slot) if node.myself else None
        index = Index(self._members.key, collection.remove == b"ZREM")
        return unindexing(index, channel, node.myself.importing if node.myself else 0)


def scope_of(selection: Selection) -> Scope:
    if selection.index is not None:
        return IndexMembers(selection)
    return Keyspace(selection) if selection.keys_from is None else NameFile(selection)
