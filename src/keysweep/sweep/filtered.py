"""A change that takes any selection. A key changes only while it is still selected."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from keysweep.actions import Action
from keysweep.actions.membership import IsListed, Membership, no_need_to_ask
from keysweep.client.node import Node
from keysweep.errors import RefusedError
from keysweep.keys.conditions import IDLE_OVER, Conditions
from keysweep.keys.selection import SELECTION
from keysweep.sources.ids import ById
from keysweep.sources.lists import IndexedKeys
from keysweep.spec import options as opt
from keysweep.spec.kinds import Option
from keysweep.spec.spelling import call
from keysweep.sweep.change import Change
from keysweep.sweep.lists import listing_of
from keysweep.sweep.spec import Spec
from keysweep.text import show

_PROBED_KEYS = 20
_PROBED_BYTES = 10_000
_UNSEEN = (
    "does not record every use of a key: EXISTS, TYPE and TTL leave its idle time as it is, and "
    "so does any read or write during a BGSAVE or an AOF rewrite"
)


class FilteredChange(Change):
    selects = SELECTION
    options: ClassVar[Sequence[Option[Any]]] = (
        opt.MISSING_OK,
        opt.TRUST_IDLE_TIME,
        opt.ALL_DBS,
    )
    can_be_undone = True  # by its backup, if it lists that option, however much later
    compares_digests = True  # where no script can reach both an index and its keys

    @abstractmethod
    def changing(self, node: Node, conditions: Conditions, is_listed: IsListed) -> list[Action]:
        """Actions whose script checks the conditions. A big value must ask `is_listed` itself."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        # No client can see every use of a key, so a change by idle time needs an undo or consent.
        if spec.selection.conditions.idle_over is None:
            if spec[opt.TRUST_IDLE_TIME]:
                raise RefusedError(
                    f"{opt.TRUST_IDLE_TIME} is for {IDLE_OVER}, which was not given, so keys in "
                    f"use would be selected too. Add {IDLE_OVER}, or leave out "
                    f"{opt.TRUST_IDLE_TIME}"
                )
        elif not (spec[opt.TRUST_IDLE_TIME] or spec[opt.DRY_RUN]):
            if self.can_be_undone and spec[opt.BACKUP]:
                return
            start = "Make a new plan with" if spec.applied else "Add"
            advice = start
            if opt.BACKUP in self.options:
                advice = f"A backup of TTLs cannot bring back keys that have expired. {start}"
                if self.can_be_undone:
                    advice = f"{start} {opt.BACKUP}, so that the change can be undone, or"
            raise RefusedError(
                f"{IDLE_OVER} can select keys that are in use, because the server {_UNSEEN}. "
                f"Nothing was changed. {advice} {opt.TRUST_IDLE_TIME} if such keys may be changed "
                "for good"
            )

    def prepare(self) -> None:
        self.membership = self._membership()
        if self.selection.conditions.idle_over is not None:
            self.note(f"Keys that are in use can look idle. The server {_UNSEEN}.")

    def _membership(self) -> Membership | None:
        source, target = self.source, self.job.target
        if not (index := listing_of(source)):
            return None
        if isinstance(source, IndexedKeys):
            some_keys = source.spool.sample(_PROBED_KEYS, _PROBED_BYTES)
            lists_itself = source.lists_itself
            if source.is_split:
                raise RefusedError(
                    "the keys of one id are in different slots, so they cannot change in one step, "
                    "and a job that is requeued meanwhile could lose some of them. Nothing was "
                    f"changed. If no id can leave the index, list the keys with {call('scan')}, "
                    f"and give that list to {opt.KEYS_FROM}"
                )
        else:
            assert isinstance(source, ById)
            some_ids = list(islice(source.ids.lines, _PROBED_KEYS))
            some_keys = source.ids.patterns[0].around.keys_of(some_ids)
            lists_itself = bool(self.selection.pick([index.key]))
        if lists_itself and self.selection.conditions.type in (
            None,
            "zset" if index.is_sorted else "set",
        ):
            raise RefusedError(
                f"the index {show(index.key)} lists itself, and if it went before its keys, they "
                "would no longer be selected. Nothing was changed. Leave it out with "
                f"{opt.EXCLUDE}, and change it afterwards"
            )
        if not some_keys:
            return None
        slots = set(+source.spool.keys_by_slot) if isinstance(source, IndexedKeys) else set()
        removed, max_latency = target.new_seen_keys(), self.spec.pace.max_latency
        # DUMP would reset an idle time, which shows a write by itself.
        compares = self.compares_digests and self.selection.conditions.idle_over is None
        return Membership(index, target.topology, some_keys, removed, slots, max_latency, compares)

    def admit(self, node: Node) -> None:
        if self.membership:
            self.membership.admit(node)

    def actions(self, node: Node) -> list[Action]:
        conditions, changing = self.selection.conditions, partial(self.changing, node)
        if self.membership:
            return self.membership.guarded(node, conditions, changing)
        return changing(conditions, no_need_to_ask)
