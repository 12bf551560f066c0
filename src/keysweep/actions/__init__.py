"""What is done with a batch of keys. An action builds commands and reads their replies.

It never scans, sleeps, retries or prints. A job has a sequence of actions, and each passes keys on
to the next. CONTRIBUTING.md shows how to add one.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self, cast

from keysweep.client.link import Command, ErrorReply, GiveUp, Reply
from keysweep.client.node import Node
from keysweep.keys.conditions import LEFT_INDEX, SEARCH_BYTES_PER_UNIT, Conditions


class Held(bytes):
    """A key that carries what earlier actions have learnt about it."""

    size = 0
    payload = b""
    expires_at_ms = -1
    record_id = 0
    tries = 0
    is_dump = False  # as opposed to a string's value, in a backup that is being made
    is_table = False  # its dump is that of a hash table, in the table's order
    spoilt_readings = 0  # how often it has changed while it was being saved in pieces
    checked_at = 0.0  # when it was found too big to dump, by the monotonic clock
    digests: Mapping[bytes, bytes] = {}  # of its id's keys, from before the index was read
    room = 2048  # the largest value that its digest may cover
    longest_search = 0  # the length up to which it may be searched again, should it have grown


class Part(Held):
    """Some of the entries of a key. It equals that key, so it goes to the key's slot."""

    key: bytes  # as it came from the source
    due = 0  # how many entries wait
    allowed = 0  # how many of them the batch that it is in may take
    weight = 1  # the units that each entry costs


def held(key: bytes) -> Held:
    return key if isinstance(key, Held) else Held(key)


def all_held(keys: list[bytes]) -> list[Held]:
    """`held` for each, and quick if all or none are."""
    types = set(map(type, keys))
    if types == {Held}:
        return cast(list[Held], keys)
    return list(map(held if Held in types else Held, keys))


def digests_of(keys: Iterable[bytes]) -> dict[bytes, bytes]:
    return {name: digest for key in keys for name, digest in held(key).digests.items()}


def sizes_of(keys: list[bytes]) -> list[int]:
    """Empty if none has a size."""
    sizes = [key.size for key in all_held(keys)] if Held in map(type, keys) else []
    return sizes if any(sizes) else []


@dataclass
class Outcome:
    changed: int = 0
    gone: int = 0
    listed: int = 0  # taken by a command that only looks
    skipped: dict[str, int] = field(default_factory=Counter)
    failed: dict[str, int] = field(default_factory=Counter)
    onward: list[bytes] = field(default_factory=list)  # for the next action, if there is one
    again: list[bytes] = field(default_factory=list)  # back to the first
    in_pieces: list[bytes] = field(default_factory=list)  # to, or back to, the job's InPieces
    absent: list[bytes] = field(default_factory=list)  # deleted or gone: for the follow-up
    ruled_out: int = 0  # by a filter
    ends_doubt: bool = True  # False if it does not count a key whose change had no reply
    # For each of these actions, and to the start of each of these branches:
    parts: dict["OnEntries", list[Part]] = field(default_factory=lambda: defaultdict(list))
    branched: dict["Branch | None", list[bytes]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of_letters(
        cls, letters: str, *, skipped: Mapping[str, str], failed: Mapping[str, str]
    ) -> Self:
        """From a letter for each key: c, g, f or i, as in any script, or one with a reason here."""
        changed, gone, ruled_out = map(letters.count, "cgf")
        outcome = cls(changed, gone, ruled_out=ruled_out)
        for letter, why in {"i": LEFT_INDEX, **skipped}.items():
            outcome.skipped[why] = letters.count(letter)
        for letter, why in failed.items():
            outcome.failed[why] = letters.count(letter)
        return outcome

    @property
    def unsettled(self) -> list[list[bytes]]:
        """The keys that have yet to be counted."""
        return [self.onward, self.again, self.in_pieces, *self.branched.values()]


class Branch:
    """A sequence of actions beside the job's own, which is the branch None.

    Keys reach it through `Outcome.branched`. Within it, "the next", "the first", the InPieces and
    the follow-up are its own.
    """

    def __init__(self, actions: "list[Action]") -> None:
        self.actions = actions
        for action in actions:
            action.branch = self
        # Few keys of a page may come here, so they wait for others as they would for an fsync.
        actions[0].sync = actions[0].sync or (lambda: None)

    def settled(self, action: "Action", keys: list[bytes], outcome: Outcome) -> Outcome:
        """What the engine is to make of an outcome of one of its actions."""
        return outcome


class Action(ABC):
    writes = False
    sends = True  # False if it has no commands, and so costs the server nothing
    needs_primary = False  # although it only reads
    goes_by_slot = True  # False if its commands go to one place, whatever the keys
    commands_per_key = 0  # if each key has its own, so that it can fail alone, in any slot
    is_perishable = False  # what it has found must be checked again after a long wait
    is_follow_up = False  # its keys are counted already, and a stop waits for it
    may_block = False  # its `settle` may wait for a disk, or ask a server by itself
    runs_on: Node | None = None  # if not on the shard's own node
    branch: Branch | None = None
    # For keys that are expensive in proportion to their `size`: the bytes that cost as one key.
    bytes_per_unit: int | None = None
    # Called after keys are passed to this action, and before its first command for them.
    sync: Callable[[], None] | None = None

    @property
    def kind(self) -> str:
        """Batches of one kind are sized from the cost of earlier ones."""
        return type(self).__name__

    @abstractmethod
    def commands(self, keys: list[bytes]) -> list[Command]:
        """The commands for keys that share a slot. They must be safe to repeat."""

    def packed(self, keys: list[bytes]) -> bytes | None:
        """The same commands as they travel, if the action has a quick way to write them."""
        return None

    @abstractmethod
    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        """Account for keys whose commands all got answers; the replies are in their order."""

    def passable(self, keys: list[bytes]) -> int:
        """How many of the keys that wait for it may be taken now."""
        return len(keys)

    def release(self, keys: list[bytes]) -> None:  # noqa: B027
        """These keys were passed to this action, and its commands have surely not run for them."""

    def expects(self, error: ErrorReply) -> bool:
        """Whether this error is an answer for `settle`."""
        return False

    def growth_bytes(self, keys: list[bytes]) -> int:
        """How much memory these keys may come to take on the server."""
        return 0

    @property
    def progress(self) -> str | None:
        """How far it has got with a key that takes long, for the user."""
        return None

    @property
    def fraction(self) -> float:
        """Of the shard's work that is done, if the action can end it before the source does."""
        return 0.0

    def awaits_review(self, *, is_at_end: bool) -> bool:
        """Whether to call `review`, now that nothing is on its way."""
        return False

    def review(self, sleep_until: Callable[[float], None], give_up: GiveUp) -> bool:
        """It may ask the shard's server. True ends the shard's work."""
        return False

    def clean_up(self) -> list[Command]:
        """The commands that remove what an unfinished key has left on the server."""
        return []


class Local(Action):
    """It decides on this machine, and sends nothing."""

    sends = False

    def commands(self, keys: list[bytes]) -> list[Command]:
        return []


class InPieces(Action):
    """Takes one big key at a time through as many batches as it needs.

    It stands beside the sequence of actions: keys reach it through `Outcome.in_pieces`, and stay
    with it for as long as its own outcomes name them there. After one that does not, the replies
    to the key's other batches are dropped.
    """

    takes_whole_ids = False  # in place of one key, the neighbours that belong to one id

    @property
    def can_plan_ahead(self) -> bool:
        """Whether the key's next batch may leave while earlier ones are on their way."""
        return False

    @abstractmethod
    def plan(self, key: bytes, units: int) -> int:
        """Choose the key's next piece, of at most that many units, and return its units."""


class OnEntries(Action):
    """Works inside keys: a batch holds the entries of many small keys, or some of a big one's.

    It stands beside the sequence of actions. Work reaches it, and comes back to it, only through
    `Outcome.parts`. Its units and its counts are entries.
    """

    is_limited = False  # its entries count against --rate and --max-keys
    units_per_key = 8

    def plan(self, waiting: list[Part], units: int, entries: int) -> tuple[int, int]:
        """Share these out among the first parts. Returns how many it takes, and their units."""
        taken = spent = 0
        for part in waiting:
            room = min(entries, (units - spent - self.units_per_key) // part.weight)
            if taken and room < part.due:
                break
            part.allowed = max(1, min(room, part.due))
            taken, entries = taken + 1, entries - part.allowed
            spent += self.units_per_key + part.allowed * part.weight
        return taken, spent


class Scripted(Action):
    """Runs a script that checks the conditions and acts, atomically."""

    def __init__(self, script: bytes, conditions: Conditions, *settings: bytes | int) -> None:
        self._script = script
        self._conditions = conditions
        self._settings = settings
        if conditions.texts and not self.bytes_per_unit:
            self.bytes_per_unit = SEARCH_BYTES_PER_UNIT

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [self.evaluation(keys)]

    def evaluation(
        self, keys: list[bytes], compared: Sequence[Mapping[bytes, bytes]] = ()
    ) -> Command:
        """`compared` has, for each id, the digests that its keys must still have."""
        digests = b"= " + b",".join(b" ".join(id.values()) for id in compared) if compared else b""
        others = list(chain.from_iterable(compared))
        named = keys if others == keys else keys + others
        start = self._conditions.keys_and_filters(named, held(keys[0]).longest_search, digests)
        return (b"EVAL", self._script, *start, *self._settings, *self.arguments(keys))

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return []
