"""The keys that are the members of a set or sorted set."""

import time

from keysweep.errors import FailedError
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.pace.quota import Quota
from keysweep.server.node import Node
from keysweep.sweep.actions import Action
from keysweep.sweep.actions.indexing import Index, unindexing
from keysweep.sweep.actions.looking import Listing
from keysweep.sweep.reporting import Reporter
from keysweep.sweep.run import Run
from keysweep.sweep.scopes.listed import Listed
from keysweep.sweep.scopes.members import Members
from keysweep.sweep.session import Session


class IndexMembers(Listed):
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
