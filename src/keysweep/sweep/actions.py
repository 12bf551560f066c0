"""What is done with selected names. An action builds commands and reads their replies.

It never scans, sleeps, retries or prints.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from keysweep.server.link import Command, Reply
from keysweep.server.scripts import script


@dataclass
class Outcome:
    changed: int = 0
    gone: int = 0
    listed: int = 0  # taken by a command that only looks
    skipped: dict[str, int] = field(default_factory=dict)
    failed: dict[str, int] = field(default_factory=dict)


class Action(ABC):
    writes = False
    sends = True  # False if it has no commands, and so costs the server nothing

    @property
    def kind(self) -> str:
        """Work of one kind is sized from the cost of the same kind."""
        return type(self).__name__

    @abstractmethod
    def commands(self, names: list[bytes]) -> list[Command]:
        """The commands for names that share a slot. They must be safe to repeat."""

    @abstractmethod
    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        """Account for names whose commands all succeeded; the replies are in their order."""


class Unlink(Action):
    writes = True

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"UNLINK", *names)]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        changed = sum(replies)
        return Outcome(changed=changed, gone=len(names) - changed)


class UnlinkIfType(Action):
    """SCAN has checked the type already, but the key may have been replaced since."""

    writes = True

    def __init__(self, type: str) -> None:
        self._type = type.encode()

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"EVAL", script("unlink_if_type"), len(names), *names, self._type)]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        changed, other = (sum(reply[at] for reply in replies) for at in (0, 1))
        skipped = {"another type by then": other}
        return Outcome(changed=changed, gone=len(names) - changed - other, skipped=skipped)


class Listing(Action):
    """Changes nothing, and passes each name on once."""

    sends = False

    def __init__(
        self, fresh: Callable[[list[bytes]], list[bytes]], deliver: Callable[[list[bytes]], None]
    ) -> None:
        self._fresh = fresh
        self._deliver = deliver

    def commands(self, names: list[bytes]) -> list[Command]:
        return []

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        if names := self._fresh(names):
            self._deliver(names)
        return Outcome(listed=len(names))


class Measure(Action):
    """Notes each key's type and size. Neither command touches an idle time or a whole value."""

    def __init__(self, found: dict[bytes, tuple[str, int]]) -> None:
        self._found = found

    def commands(self, names: list[bytes]) -> list[Command]:
        return [c for name in names for c in ((b"TYPE", name), (b"MEMORY", b"USAGE", name))]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        for name, kind, size in zip(names, replies[::2], replies[1::2], strict=True):
            self._found[name] = (kind.decode("ascii", "replace").lower(), size or 0)
        return Outcome(listed=len(names))
