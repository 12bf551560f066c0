"""Packing a batch's keys into commands that a node accepts, and sorting out what it refuses."""

from collections import Counter, defaultdict

from keysweep.actions import Action
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError, pack
from keysweep.client.node import HIDDEN_CLUSTER, Node
from keysweep.client.scripts import as_evalsha
from keysweep.engine.backlog import Batch
from keysweep.errors import FailedError
from keysweep.keys.slots import each_slot, slot_of, slots_of
from keysweep.sources import Source

_ASKING: Command = (b"ASKING",)
_ANY_SLOT = -1
DENIED = "denied by the ACL"
STRAY = "stranded on a node that does not serve their slot, where no command reaches them"


class Router:
    def __init__(self, node: Node, slots: int, source: Source) -> None:
        self._node = node
        self._source = source
        self._by_slot = node.myself is not None
        # Keys of other slots have just arrived, which voids this scan and its failures; or else
        # a broken migration has stranded them.
        self._slots = frozenset(each_slot(slots)) if node.myself else None
        self._importing = frozenset(each_slot(node.myself.importing) if node.myself else ())

    def pack(self, action: Action, batch: Batch) -> None:
        """Fill in what the batch sends."""
        keys, is_routed = batch.keys, self._is_routed(action)
        slots = slots_of(keys) if is_routed and self._by_slot else []
        is_at_home = not self._importing and (self._slots is None or self._slots.issuperset(slots))
        if action.commands_per_key and is_at_home:  # only an error makes its commands worth keeping
            batch.groups = [(keys, slice(None))]
            batch.packed = action.packed(keys) or pack(action.commands(keys))
            batch.replies_due = len(keys) * action.commands_per_key
            return
        groups = self._by_slots(batch, slots) if slots else [(_ANY_SLOT, keys)]
        if batch.is_singly:
            groups = [(slot, [key]) for slot, keys in groups for key in keys]
        for slot, keys in groups:
            commands = action.commands(keys)
            start, stride = len(batch.commands), 1
            if start and commands[0][0] == b"EVAL":
                commands = [as_evalsha(commands[0])]
            if slot in self._importing:
                commands = [each for command in commands for each in (_ASKING, command)]
                start, stride = start + 1, 2
            batch.commands += commands
            batch.groups.append((keys, slice(start, len(batch.commands), stride)))
        is_plain = len(groups) == 1 and groups[0][0] not in self._importing
        batch.packed = (is_plain and action.packed(groups[0][1])) or pack(batch.commands)
        batch.replies_due = len(batch.commands)

    def _is_routed(self, action: Action) -> bool:
        return self._source.has_keys and action.goes_by_slot

    def _by_slots(self, batch: Batch, slots: list[int]) -> list[tuple[int, list[bytes]]]:
        groups: dict[int, list[bytes]] = defaultdict(list)
        for slot, key in zip(slots, batch.keys, strict=True):
            groups[slot].append(key)
        if self._slots is not None:
            for slot in [slot for slot in groups if slot not in self._slots]:
                keys = groups.pop(slot)
                # Those of a half-moved slot are scanned again once it has settled.
                if not (self._source.needs_settled_slots and self._node.open_slots >> slot & 1):
                    _fail(batch, STRAY, len(keys))
        return list(groups.items())

    def unpack(self, action: Action, batch: Batch) -> tuple[list[bytes], list[Reply]]:
        """The keys that were answered, and their replies. The batch notes the others."""
        if not self._importing and ErrorReply not in map(type, batch.replies):
            if len(batch.groups) == 1:
                return batch.groups[0][0], batch.replies
            return [key for keys, _ in batch.groups for key in keys], batch.replies
        answered: list[bytes] = []
        replies: list[Reply] = []
        for keys, where in _one_by_one(action, batch) if action.commands_per_key else batch.groups:
            for command, reply in zip(batch.commands[where], batch.replies[where], strict=True):
                if isinstance(reply, ErrorReply) and not action.expects(reply):
                    if self._is_routed(action):
                        self._refused(batch, keys, reply, command)
                    else:
                        batch.error = self._error(reply, command)
                    break
            else:
                answered += keys
                replies += batch.replies[where]
        return answered, replies

    def _refused(self, batch: Batch, keys: list[bytes], error: ErrorReply, sent: Command) -> None:
        node, code = self._node, error.code
        is_about_one_key = code in ("ASK", "TRYAGAIN", "CROSSSLOT") or error.denies_key
        if not node.myself and (error.is_redirect or (code == "CROSSSLOT" and node.mode is None)):
            batch.error = FailedError(f"{node.address} {HIDDEN_CLUSTER}")
        elif code == "MOVED" or (error.is_redirect and self._source.needs_settled_slots):
            batch.moved_slots |= 1 << slot_of(keys[0])
        elif (len(keys) > 1 and is_about_one_key) or code == "NOSCRIPT":
            # NOSCRIPT: the batch's first command, which had the script's source, was refused.
            self._by_slot |= code == "CROSSSLOT"  # a proxy in front of shards
            batch.retry_singly += keys
            return
        elif code == "ASK":
            pass  # the key is not here: the node that imports its slot is scanned too
        elif error.denies_key:
            _fail(batch, DENIED, 1)
        elif not isinstance(batch.error, FailedError):
            batch.error = self._error(error, sent)
        # After any other error, a script may have changed some of the keys.
        if error.is_redirect or error.is_temporary or error.denies_key:
            batch.turned_away += keys

    def _error(self, error: ErrorReply, sent: Command) -> Exception:
        if error.is_temporary or error.is_redirect:
            return UnavailableError(f"it says {error}")
        advice = (
            "; allow this user that command, or log in as another" if error.code == "NOPERM" else ""
        )
        command = bytes(sent[0]).decode()
        return FailedError(f"{self._node.address} refuses {command}: {error}{advice}")


def _one_by_one(action: Action, batch: Batch) -> list[tuple[list[bytes], slice]]:
    """A group for each key and its commands. Most batches have no error, and never need them."""
    batch.commands = batch.commands or action.commands(batch.keys)
    groups, each = [], action.commands_per_key
    for keys, where in batch.groups:
        places = range(len(batch.commands))[where]
        for at, key in enumerate(keys):
            own = places[at * each : (at + 1) * each]
            groups.append(([key], slice(own.start, own.stop, own.step)))
    return groups


def _fail(batch: Batch, why: str, count: int) -> None:
    batch.failed = batch.failed or Counter()
    batch.failed[why] += count
