"""Where names come from. A source says what to ask and reads the answer; the loop does the I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from keysweep.errors import FailedError
from keysweep.journal.checkpoint import Walk
from keysweep.keys.selection import Selection
from keysweep.keys.slots import each_slot
from keysweep.server.cursors import Cursors
from keysweep.server.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.sweep.channel import Channel


class Source(ABC):
    cursor = 0  # a source made with this cursor goes on after the last page that was accepted
    is_done = False

    @abstractmethod
    def request(self, count: int) -> list[Command]:
        """The commands that look at about `count` more keys."""

    @abstractmethod
    def accept(self, replies: list[Reply]) -> list[bytes]:
        """The names in the replies."""

    def select(self, names: list[bytes]) -> list[bytes]:
        return names

    def fraction(self) -> float:
        return float(self.is_done)


class KeyspaceWalk(Source):
    """SCAN until cursor 0. Empty pages and repeated names are normal."""

    def __init__(self, selection: Selection, cursors: Cursors, slots: int, cursor: int) -> None:
        self.cursor = cursor
        self._selection = selection
        self._cursors = cursors
        self._slots = each_slot(slots) if cursors.by_slot else []
        self._filters: Command = (b"MATCH", selection.server_pattern)
        if selection.type:
            self._filters += (b"TYPE", selection.type.encode())

    def request(self, count: int) -> list[Command]:
        return [(b"SCAN", self.cursor, b"COUNT", count, *self._filters)]

    def accept(self, replies: list[Reply]) -> list[bytes]:
        self.cursor, names = read_page(replies[0])
        self.is_done = self.cursor == 0
        return names

    def select(self, names: list[bytes]) -> list[bytes]:
        return self._selection.pick(names)

    def fraction(self) -> float:
        return 1.0 if self.is_done else self._cursors.fraction(self.cursor, self._slots)


def walk_of(selection: Selection) -> Callable[[Channel, Walk], Source]:
    return lambda channel, walk: KeyspaceWalk(selection, channel.cursors, walk.slots, walk.cursor)


class KnownNames(Source):
    def __init__(self, names: list[bytes]) -> None:
        self._names = names

    def request(self, count: int) -> list[Command]:
        return []

    def accept(self, replies: list[Reply]) -> list[bytes]:
        self.is_done = True
        return self._names


def read_page(reply: Reply, command: str = "SCAN") -> tuple[int, list[bytes]]:
    match reply:
        case [bytes(cursor), list(names)] if cursor.isdigit():
            return int(cursor), names
        case ErrorReply(is_passing=True):
            raise UnavailableError(f"it says {reply}")
        case ErrorReply(code="NOPERM"):
            raise FailedError(f"this user may not run {command}; allow it (+{command.lower()})")
        case ErrorReply():
            raise FailedError(
                f"the server refuses {command} ({reply}); "
                "if it is a proxy, connect to the servers behind it"
            )
    raise FailedError(f"the server's answer to {command} is not a page of names")
