"""Where names come from. A source says what to ask and reads the answer; the loop does the I/O."""

from abc import ABC, abstractmethod

from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.errors import FailedError

_KNOWN_PAGE = 1000


class Source(ABC):
    cursor = 0  # a source made with this cursor goes on after the last page that was accepted
    is_done = False
    sends = True  # False if its names are on this machine
    scans = False  # it is SCAN or one of its kin, and so only as complete as the server makes it

    def request(self, count: int) -> list[Command]:
        """The commands that look at about `count` more keys."""
        return []

    @abstractmethod
    def accept(self, replies: list[Reply]) -> list[bytes]:
        """The names in the replies."""

    def select(self, names: list[bytes]) -> list[bytes]:
        return names

    def fraction_at(self, cursor: int) -> float:
        """About how much of the source lies before that cursor."""
        return 0.0

    def fraction(self) -> float:
        return 1.0 if self.is_done else self.fraction_at(self.cursor)

    def order(self, cursor: int) -> int | None:
        """A number that rises as the source is read. None if its cursors cannot be compared."""
        return cursor


class KnownNames(Source):
    sends = False

    def __init__(self, names: list[bytes]) -> None:
        self.names = names

    def accept(self, replies: list[Reply]) -> list[bytes]:
        page = self.names[self.cursor : self.cursor + _KNOWN_PAGE]
        self.cursor += len(page)
        self.is_done = self.cursor == len(self.names)
        return page

    def fraction_at(self, cursor: int) -> float:
        return cursor / max(1, len(self.names))


def read_page(reply: Reply, command: str = "SCAN") -> tuple[int, list[bytes]]:
    match reply:
        case [bytes(cursor), list(names)] if cursor.isdigit():
            return int(cursor), names
        case ErrorReply(is_passing=True) | ErrorReply(is_redirect=True):
            raise UnavailableError(f"it says {reply}")
        case ErrorReply(code="NOPERM", denies_key=False):
            raise FailedError(f"this user may not run {command}; allow it (+{command.lower()})")
        case ErrorReply() if command != "SCAN":
            raise FailedError(f"the server refuses {command}: {reply}")
        case ErrorReply():
            raise FailedError(
                f"the server refuses {command} ({reply}); "
                "if it is a proxy, connect to the servers behind it"
            )
    raise FailedError(f"the server's answer to {command} is not a page of names")
