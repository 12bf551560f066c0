"""What delete, expire and persist share: a key changes only while it is still selected."""

from keysweep.actions import Action
from keysweep.actions.membership import Change, Membership, no_need_to_ask
from keysweep.client.node import Node
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Listing
from keysweep.keys.quoting import show
from keysweep.operations.steps import idle_time
from keysweep.sources.lists import IndexedKeys

_PROBED_KEYS = 20
_PROBED_BYTES = 10_000


class StillSelected:
    def __init__(self, job: Job) -> None:
        self._conditions = job.selection.conditions
        self.membership = _membership(job)
        if self._conditions.idle_over is not None:
            job.target.note(idle_time.NOTE)

    def admit(self, node: Node) -> None:
        if self.membership:
            self.membership.admit(node)

    def actions(self, node: Node, change: Change) -> list[Action]:
        if self.membership:
            return self.membership.guarded(node, self._conditions, change)
        return change(self._conditions, no_need_to_ask)


def _membership(job: Job) -> Membership | None:
    source = job.source
    if not (isinstance(source, IndexedKeys) and source.members.collection and source.spool.count):
        return None
    key, type = source.members.key, source.members.collection.type.decode()
    if key in source.spool and job.selection.conditions.type in (None, type):
        raise RefusedError(
            f"the index {show(key)} lists itself, and if it went before its keys, they would no "
            "longer be selected. Nothing was changed. Leave it out with --exclude, and change it "
            "afterwards"
        )
    index = Listing(key, type == "zset", source.template)
    some_keys = source.spool.sample(_PROBED_KEYS, _PROBED_BYTES)
    return Membership(index, job.target.topology, some_keys, job.target.new_seen_keys())
