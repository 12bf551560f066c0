"""A key of an index changes only while the index lists it.

Where one script can reach both, lua/conditions.lua checks that. Elsewhere the index is asked just
before each batch of changes, and after the wait for its backup.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress

from keysweep.actions import Action, Outcome
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import may_run, stop_touching
from keysweep.client.topology import Topology
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import LEFT_INDEX, Conditions, Listing
from keysweep.keys.slots import slot_of
from keysweep.spec import options as opt
from keysweep.storage.key_sets import SeenKeys

IsListed = Callable[[bytes], bool]
# The actions of a change. A big value goes its own way, and must ask for itself.
Changing = Callable[[Conditions, IsListed], list[Action]]


def no_need_to_ask(key: bytes) -> bool:
    return True


@dataclass
class Membership:
    """That of one command, in one database."""

    index: Listing
    topology: Topology
    some_keys: list[bytes]
    # Members that this run has taken out. A restart can bring back their keys, which must go.
    removed: SeenKeys
    slots: set[int]  # those of all the keys, if that is known

    def admit(self, node: Node) -> None:
        if not may_run(node.link, self.index.lookup, b"member"):
            name = self.index.lookup.decode()
            raise RefusedError(
                f"{opt.INDEX} needs {name}, to see that a key is still listed when it changes, and "
                f"{node.address} denies it; allow it (+{name.lower()})"
            )

    def guarded(self, node: Node, conditions: Conditions, change: Changing) -> list[Action]:
        if self._is_within_reach(node):
            return change(replace(conditions, listed_in=self.index), no_need_to_ask)
        actions = change(conditions, partial(self._is_listed, node))
        at = next(at for at, action in enumerate(actions) if action.writes)
        actions.insert(at, _StillListed(self, self._holder(node, "members"), actions[at]))
        return actions

    def _is_within_reach(self, node: Node) -> bool:
        """Not across slots or in a migration, nor for a user who may only read the index."""
        index, keys, slot = self.index.key, self.some_keys, slot_of(self.index.key)
        if node.myself and (self.slots != {slot} or node.open_slots >> slot & 1):
            return False
        alone, together = node.link.ask(
            (b"EVAL", b"return 1", 1, index), (b"EVAL", b"return 1", len(keys) + 1, index, *keys)
        )
        is_denied = isinstance(alone, ErrorReply) and alone.denies_key
        return not (
            is_denied or (isinstance(together, ErrorReply) and together.code == "CROSSSLOT")
        )

    def _holder(self, node: Node, purpose: str) -> Node:
        name = f"{node.id} index {purpose}"
        holder = self.topology.inspect_owner(name, slot_of(self.index.key), node)
        stop_touching(holder.link)
        return holder

    def _is_listed(self, node: Node, key: bytes) -> bool:
        """On a connection of its own, since the others may have replies due."""
        holder = self._holder(node, "big values")
        (reply,) = holder.link.ask(self.lookup([key]))
        if isinstance(reply, ErrorReply):
            kind = UnavailableError if reply.is_temporary or reply.is_redirect else FailedError
            raise kind(f"{holder.address} does not show the members of the index: {reply}")
        return not self.missing([key], reply)

    def lookup(self, keys: list[bytes]) -> Command:
        return (self.index.lookup, self.index.key, *self.index.naming.ids_of(keys))

    def missing(self, keys: list[bytes], answers: list[Reply]) -> set[bytes]:
        left = [key for key, each in zip(keys, answers, strict=True) if not self.index.has(each)]
        if not left:
            return set()
        self.removed.expect_repeats()
        return set(left) - self.removed.repeats(left)


class WithinScores(Action):
    """Takes members of the index, and passes on those whose scores select them."""

    goes_by_slot = False

    def __init__(self, index: Listing) -> None:
        self._index = index

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(self._index.lookup, self._index.key, *keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=list(compress(keys, map(self._index.has, chain(*replies)))))


class _StillListed(Action):
    goes_by_slot = False
    is_perishable = True

    def __init__(self, membership: Membership, holder: Node, change: Action) -> None:
        self._membership = membership
        self._change = change
        self.runs_on = holder
        self.sync, change.sync = change.sync, None

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [self._membership.lookup(keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        missing = self._membership.missing(keys, replies[0] if replies else [])
        if not missing:
            return Outcome(onward=keys)
        self.release([key for key in keys if key in missing])
        onward = [key for key in keys if key not in missing]
        return Outcome(skipped={LEFT_INDEX: len(missing)}, onward=onward)

    def release(self, keys: list[bytes]) -> None:
        self._change.release(keys)
