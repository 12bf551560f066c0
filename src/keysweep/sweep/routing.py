"""Packing names into commands that a node accepts, and sorting out what it refuses."""

from collections import defaultdict
from dataclasses import dataclass, field

from keysweep.errors import FailedError
from keysweep.keys.slots import each_slot, slot_of
from keysweep.server.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.server.node import HIDDEN_CLUSTER, Node
from keysweep.sweep.actions import Action
from keysweep.sweep.once import Recent

_ASKING: Command = (b"ASKING",)
DENIED = "denied by the ACL"


@dataclass
class Batch:
    """The commands of one step, and which of them belong to which names."""

    commands: list[Command] = field(default_factory=list)
    groups: list[tuple[list[bytes], slice]] = field(default_factory=list)
    has_asking: bool = False


@dataclass
class Answers:
    names: list[bytes] = field(default_factory=list)  # answered without an error
    replies: list[Reply] = field(default_factory=list)
    one_by_one: list[bytes] = field(default_factory=list)  # to be tried again alone
    failed: dict[str, int] = field(default_factory=dict)
    lost_slots: int = 0
    trouble: Exception | None = None  # to be raised once the rest is accounted for


class Router:
    def __init__(self, node: Node, slots: int) -> None:
        self._node = node
        self._is_new = Recent().fresh
        self._by_slot = node.myself is not None
        # Names of other slots have just arrived, and get a walk of their own.
        self._slots = frozenset(each_slot(slots)) if node.myself else None
        self._importing = frozenset(each_slot(node.myself.importing if node.myself else 0))

    def pack(self, action: Action, names: list[bytes], *, one_by_one: bool) -> Batch:
        batch = Batch()
        for slot, group in self._grouped(names, one_by_one):
            commands = action.commands(group)
            start, stride = len(batch.commands), 1
            if slot in self._importing:
                commands = [each for command in commands for each in (_ASKING, command)]
                start, stride, batch.has_asking = start + 1, 2, True
            batch.commands += commands
            batch.groups.append((group, slice(start, len(batch.commands), stride)))
        return batch

    def _grouped(self, names: list[bytes], one_by_one: bool) -> list[tuple[int, list[bytes]]]:
        if not self._by_slot:
            return [(-1, [name]) for name in names] if one_by_one else [(-1, names)]
        groups: dict[int, list[bytes]] = defaultdict(list)
        for name in names:
            groups[slot_of(name)].append(name)
        ours = [item for item in groups.items() if self._slots is None or item[0] in self._slots]
        return [(slot, [name]) for slot, group in ours for name in group] if one_by_one else ours

    def unpack(self, batch: Batch, replies: list[Reply]) -> Answers:
        answers = Answers()
        if not batch.has_asking and ErrorReply not in map(type, replies):
            answers.replies = replies
            for group, _ in batch.groups:
                answers.names += group
            return answers
        for group, where in batch.groups:
            errors = [reply for reply in replies[where] if isinstance(reply, ErrorReply)]
            if errors:
                self._refused(group, errors[0], batch.commands[where][0], answers)
            else:
                answers.names += group
                answers.replies += replies[where]
        return answers

    def _refused(
        self, group: list[bytes], error: ErrorReply, command: Command, answers: Answers
    ) -> None:
        node = self._node
        is_redirect = error.code in ("MOVED", "ASK")
        if not node.myself and (is_redirect or (error.code == "CROSSSLOT" and node.mode is None)):
            answers.trouble = FailedError(f"{node.link.address} {HIDDEN_CLUSTER}")
        elif error.code == "MOVED":
            answers.lost_slots |= 1 << slot_of(group[0])
        elif len(group) > 1 and (
            error.code in ("ASK", "TRYAGAIN", "CROSSSLOT") or error.denies_key
        ):
            self._by_slot |= error.code == "CROSSSLOT"  # a proxy in front of shards
            answers.one_by_one += group
        elif error.code == "ASK":
            pass  # the key is not here: the node that imports its slot is walked too
        elif error.denies_key:
            if self._is_new(group):  # it stays, so SCAN may bring it again
                answers.failed[DENIED] = answers.failed.get(DENIED, 0) + 1
        elif error.is_passing or error.code == "TRYAGAIN":
            answers.trouble = answers.trouble or UnavailableError(f"it says {error}")
        else:
            name = bytes(command[0]).decode()
            answers.trouble = FailedError(f"{node.link.address} refuses {name}: {error}")
