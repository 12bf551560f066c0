"""Packing names into commands that a node accepts, and sorting out what it refuses."""

from collections import defaultdict
from dataclasses import dataclass, field

from keysweep.actions import Action
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError, pack
from keysweep.client.node import HIDDEN_CLUSTER, Node
from keysweep.client.scripts import by_digest
from keysweep.errors import FailedError
from keysweep.keys.slots import each_slot, slot_of

_ASKING: Command = (b"ASKING",)
DENIED = "denied by the ACL"
STRAY = "stranded on a node that does not serve their slot, where no command reaches them"


@dataclass
class Batch:
    """The commands of one step, and which of them belong to which names."""

    commands: list[Command] = field(default_factory=list)
    groups: list[tuple[list[bytes], slice]] = field(default_factory=list)
    packed: bytes = b""
    has_asking: bool = False
    strays: list[bytes] = field(default_factory=list)


@dataclass
class Answers:
    names: list[bytes] = field(default_factory=list)  # answered without an error
    replies: list[Reply] = field(default_factory=list)
    one_by_one: list[bytes] = field(default_factory=list)  # to be tried again alone
    failed: dict[str, int] = field(default_factory=dict)
    untouched: list[bytes] = field(default_factory=list)  # refused before anything was done
    lost_slots: int = 0
    trouble: Exception | None = None  # to be raised once the rest is accounted for


class Router:
    def __init__(
        self, node: Node, slots: int, *, needs_settled_slots: bool, names_are_keys: bool
    ) -> None:
        self._names_are_keys = names_are_keys
        self._needs_settled_slots = needs_settled_slots
        self._node = node
        self._by_slot = node.myself is not None
        # Names of other slots have just arrived, which voids this walk and its counts; or else
        # a broken migration has stranded them.
        self._slots = frozenset(each_slot(slots)) if node.myself else None
        self._importing = frozenset(each_slot(node.myself.importing if node.myself else 0))

    def pack(self, action: Action, names: list[bytes], *, one_by_one: bool) -> Batch:
        batch = Batch()
        groups = self._grouped(names, batch) if self._is_routed(action) else [(-1, names)]
        if one_by_one or action.one_by_one:
            groups = [(slot, [name]) for slot, group in groups for name in group]
        for slot, group in groups:
            commands = action.commands(group)
            start, stride = len(batch.commands), 1
            if start and commands[0][0] == b"EVAL":
                commands = [by_digest(commands[0])]
            if slot in self._importing:
                commands = [each for command in commands for each in (_ASKING, command)]
                start, stride, batch.has_asking = start + 1, 2, bool(commands)
            batch.commands += commands
            batch.groups.append((group, slice(start, len(batch.commands), stride)))
        is_plain = len(groups) == 1 and not batch.has_asking
        batch.packed = (is_plain and action.packed(groups[0][1])) or pack(batch.commands)
        return batch

    def _is_routed(self, action: Action) -> bool:
        return self._names_are_keys and action.names_are_keys

    def _grouped(self, names: list[bytes], batch: Batch) -> list[tuple[int, list[bytes]]]:
        if not self._by_slot:
            return [(-1, names)]
        groups: dict[int, list[bytes]] = defaultdict(list)
        for name in names:
            groups[slot_of(name)].append(name)
        for slot in set(groups).difference(self._slots) if self._slots is not None else ():
            batch.strays += groups.pop(slot)
        return list(groups.items())

    def unpack(self, action: Action, batch: Batch, replies: list[Reply]) -> Answers:
        answers = Answers()
        if batch.strays:
            answers.failed[STRAY] = len(batch.strays)
        if not batch.has_asking and ErrorReply not in map(type, replies):
            answers.replies = replies
            for group, _ in batch.groups:
                answers.names += group
            return answers
        for group, where in batch.groups:
            for command, reply in zip(batch.commands[where], replies[where], strict=True):
                if isinstance(reply, ErrorReply) and not action.expects(reply):
                    if self._is_routed(action):
                        retried = len(answers.one_by_one)
                        self._refused(group, reply, command, answers)
                        # After any other error, a script may have changed some of the keys.
                        is_turned_away = reply.is_redirect or reply.is_passing or reply.denies_key
                        if is_turned_away and len(answers.one_by_one) == retried:
                            answers.untouched += group
                    else:
                        answers.trouble = self._trouble(reply, command)
                    break
            else:
                answers.names += group
                answers.replies += replies[where]
        return answers

    def _refused(
        self, group: list[bytes], error: ErrorReply, command: Command, answers: Answers
    ) -> None:
        node = self._node
        if not node.myself and (
            error.is_redirect or (error.code == "CROSSSLOT" and node.mode is None)
        ):
            answers.trouble = FailedError(f"{node.address} {HIDDEN_CLUSTER}")
        elif error.code == "MOVED" or (error.is_redirect and self._needs_settled_slots):
            answers.lost_slots |= 1 << slot_of(group[0])
        elif len(group) > 1 and (
            error.code in ("ASK", "TRYAGAIN", "CROSSSLOT") or error.denies_key
        ):
            self._by_slot |= error.code == "CROSSSLOT"  # a proxy in front of shards
            answers.one_by_one += group
        elif error.code == "ASK":
            pass  # the key is not here: the node that imports its slot is walked too
        elif error.denies_key:
            answers.failed[DENIED] = answers.failed.get(DENIED, 0) + 1
        elif error.code == "NOSCRIPT":  # the batch's first command, with the source, was refused
            answers.one_by_one += group
        elif not isinstance(answers.trouble, FailedError):
            answers.trouble = self._trouble(error, command)

    def _trouble(self, error: ErrorReply, command: Command) -> Exception:
        if error.is_passing or error.is_redirect:
            return UnavailableError(f"it says {error}")
        return FailedError(
            f"{self._node.link.address} refuses {bytes(command[0]).decode()}: {error}"
        )
