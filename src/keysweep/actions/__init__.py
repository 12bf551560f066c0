"""What is done with selected names. An action builds commands and reads their replies.

It never scans, sleeps, retries or prints. A command is a row of actions: each passes names on
to the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.engine.channel import Channel
from keysweep.keys.conditions import Conditions


class Held(bytes):
    """A name that carries what earlier actions have learnt about its key."""

    size = 0
    payload = b""
    expires_at_ms = -1
    record_id = 0
    tries = 0


def held(name: bytes) -> Held:
    return name if isinstance(name, Held) else Held(name)


def size_of(name: bytes) -> int:
    return getattr(name, "size", 0)


@dataclass
class Outcome:
    changed: int = 0
    gone: int = 0
    listed: int = 0  # taken by a command that only looks
    skipped: dict[str, int] = field(default_factory=dict)
    failed: dict[str, int] = field(default_factory=dict)
    onward: list[bytes] = field(default_factory=list)  # for the next action, if there is one
    again: list[bytes] = field(default_factory=list)  # back to the first
    absent: list[bytes] = field(default_factory=list)  # deleted or gone: for the aftercare
    ruled_out: int = 0  # by a filter


class Action(ABC):
    writes = False
    sends = True  # False if it has no commands, and so costs the server nothing
    needs_primary = False  # although it only reads
    names_are_keys = True  # False if its commands go to one place, whatever the names
    one_by_one = False  # each name's command can fail alone
    is_perishable = False  # what it has found must be checked again after a long wait
    is_aftercare = False  # its names are counted already, and a stop waits for it
    channel: Channel | None = None  # where it runs, if not on the lane's own node
    # For names that are dear in proportion to their `size`: the bytes that cost as much as a key.
    bytes_per_unit: int | None = None
    # Called between names being passed to this action and its first command for them.
    gate: Callable[[], None] | None = None

    @property
    def kind(self) -> str:
        """Work of one kind is sized from the cost of the same kind."""
        return type(self).__name__

    @abstractmethod
    def commands(self, names: list[bytes]) -> list[Command]:
        """The commands for names that share a slot. They must be safe to repeat."""

    def packed(self, names: list[bytes]) -> bytes | None:
        """The same commands as they travel, if the action has a quick way to write them."""
        return None

    @abstractmethod
    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        """Account for names whose commands all got answers; the replies are in their order."""

    def release(self, names: list[bytes]) -> None:  # noqa: B027
        """These keys were passed to this action, and its commands have surely not run for them."""

    def expects(self, error: ErrorReply) -> bool:
        """Whether this error is an answer for `settle`."""
        return False

    def growth_bytes(self, names: list[bytes]) -> int:
        """How much memory these names may come to take on the server."""
        return 0


class Scripted(Action):
    """Runs a script that checks the conditions in the same step as it acts."""

    def __init__(self, script: bytes, conditions: Conditions, *settings: bytes | int) -> None:
        self._script = script
        self._settings = (*conditions.script_arguments, *settings)

    def commands(self, names: list[bytes]) -> list[Command]:
        return [
            (b"EVAL", self._script, len(names), *names, *self._settings, *self.arguments(names))
        ]

    def arguments(self, names: list[bytes]) -> list[bytes | int]:
        return []
