"""Where keys come from. A source says what to ask and reads the answer; the engine sends it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Node
from keysweep.errors import FailedError
from keysweep.keys.conditions import Fact
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS, each_slot, slots_of
from keysweep.text import KeyText

Look = Callable[[bytes, int], list[bytes]]  # finds up to so many keys of a source that match

_KNOWN_PAGE_KEYS = 1000


@dataclass(frozen=True)
class Sample:
    """Some of the keys that a job's patterns select."""

    weights: dict[bytes, float]  # keys, each with the number that it stands for
    is_whole: bool  # the weights add up to the exact count
    seen: int = 0  # matches that were really seen
    fraction: float = 1.0  # of the source that was read
    is_biased: bool = False  # time ran out before some node had given its share
    examined: int = 0  # keys of any kind
    total: int | None = None  # keys in the source, selected or not
    unchecked: frozenset[Fact] = frozenset()  # facts that may yet rule these keys out
    others: list[bytes] = field(default_factory=list)  # some keys that exist, selected or not


class Reader(ABC):
    """One shard's part of a source, read page by page."""

    cursor = 0  # after the last page that was accepted
    is_done = False
    sends = True  # False if its keys are on this machine
    is_exact = False  # it yields only selected keys, and each once
    scans = False  # it is SCAN or one of its kin, and so only as complete as the server makes it
    # It can ask for a page while others are on their way. Before `seek`, that may be turned off.
    is_pipelined = False

    def seek(self, cursor: int) -> None:
        """Go on from there. No request is on its way."""
        self.cursor, self.is_done = cursor, False

    @property
    def can_request(self) -> bool:
        """False while it must wait for the replies to earlier requests."""
        return True

    def request(self, count: int) -> list[Command]:
        """The commands that look at about `count` more keys."""
        return []

    @abstractmethod
    def accept(self, replies: list[Reply]) -> list[bytes]:
        """Take the replies to the oldest request, and return the keys of the next page."""

    @property
    def has_page(self) -> bool:
        """Whether `accept` has another page to give, with no more replies."""
        return False

    def fraction_at(self, cursor: int) -> float:
        """About how much of the part lies before that cursor."""
        return 0.0

    def order(self, cursor: int) -> int | None:
        """A number that rises as the part is read. None if its cursors cannot be compared."""
        return cursor


class Source(ABC):
    whole = "the database"  # all that it holds, in a sentence
    has_keys = True  # False if it yields members of one key, whose slots mean nothing
    can_grow = False  # the application may add to it while it is read
    # A scan finds a half-moved slot's keys on both of its nodes. Work on a given key must wait.
    needs_settled_slots = False
    is_on_server = True  # its keys are, and so can move between databases
    is_pinned = False  # a plan knows its keys by a digest, or takes them all; else by their shapes
    size: int | None = None  # of what it holds, where that is not the database
    text = KeyText()  # of any keys that it was given as text
    id_of: Callable[[bytes], bytes] | None = None  # if it yields an id's keys side by side

    @property
    def unit(self) -> str:
        """What a command on it lists or changes."""
        return "key" if self.has_keys else "member"

    @abstractmethod
    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        """For those slots. It may yield keys that are not selected."""

    def slots(self, selection: Selection) -> int:
        """Where its selected keys can live."""
        return selection.slots

    def reach(self, selection: Selection) -> int:
        """The slots whose nodes a command needs."""
        return self.slots(selection)

    def unchecked(self, selection: Selection) -> frozenset[Fact]:
        """What must still be asked about a key from here, to know that it is selected."""
        return selection.conditions.needs

    @property
    def unselected(self) -> dict[str, int]:
        """The rows that were given and are passed over before the run, by reason."""
        return {}

    def identity(self, selection: Selection) -> str:
        """The same text for the same run. It is part of a checkpoint's file name."""
        return selection.identity

    def describe(self, selection: Selection) -> str:
        return str(selection)

    def sample(self, selection: Selection) -> Sample | None:
        """None unless its keys are on this machine."""
        return None

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        """Hints for a selection that matches nothing. `elsewhere` is about the other databases."""
        return []

    def set_aside(self) -> None:  # noqa: B027
        """Let go of files and memory, while other databases have their turn."""

    def take_up(self, check: Callable[[], None]) -> None:  # noqa: B027
        """Before it is read again. `check` is called often, and may raise."""

    def close(self) -> None:  # noqa: B027
        pass


class KnownKeys(Source):
    """A few keys that are in memory."""

    def __init__(self, keys: list[bytes]) -> None:
        self._keys = keys

    @cached_property
    def _slots(self) -> list[int]:
        return slots_of(self._keys)

    def in_slots(self, slots: int) -> list[bytes]:
        if slots == ALL_SLOTS:
            return self._keys
        wanted = frozenset(each_slot(slots))
        return list(compress(self._keys, map(wanted.__contains__, self._slots)))

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        return ListReader(self.in_slots(slots))


class ListReader(Reader):
    sends = False

    def __init__(self, keys: list[bytes]) -> None:
        self._keys = keys

    def accept(self, replies: list[Reply]) -> list[bytes]:
        page = self._keys[self.cursor : self.cursor + _KNOWN_PAGE_KEYS]
        self.cursor += len(page)
        self.is_done = self.cursor >= len(self._keys)
        return page

    def fraction_at(self, cursor: int) -> float:
        return cursor / max(1, len(self._keys))


def read_page(reply: Reply, command: str = "SCAN") -> tuple[int, list[bytes]]:
    """The cursor and the keys in a reply to SCAN or one of its kin."""
    match reply:
        case [bytes(cursor), list(keys)] if cursor.isdigit():
            return int(cursor), keys
        case ErrorReply(is_temporary=True) | ErrorReply(is_redirect=True):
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
    raise FailedError(
        f"the server's answer to {command} is not a cursor and a list of keys; "
        "if it is a proxy, connect to the servers behind it"
    )
