"""Where a command's names come from: the keyspace, a list, one big key, or a backup."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from keysweep.actions import Action
from keysweep.client.node import Node
from keysweep.engine.channel import Channel
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.engine.sources import Source
from keysweep.keys.conditions import Fact
from keysweep.keys.hints import Watched
from keysweep.keys.selection import Selection
from keysweep.storage.checkpoint import Walk


@dataclass(frozen=True)
class Sighting:
    """What a short look found of the names that a scope's patterns select."""

    weights: dict[bytes, float]  # names, each with the number that it stands for
    is_whole: bool  # the weights add up to the exact count
    seen: int = 0  # matches that were really seen
    fraction: float = 1.0  # of the scope that was walked
    examined: int = 0  # names of any kind
    total: int | None = None  # names in the scope, selected or not
    unchecked: frozenset[Fact] = frozenset()  # facts that may yet rule these names out
    others: list[bytes] = field(default_factory=list)  # a sample of names that do exist


class Scope(ABC):
    unit = "key"
    whole = "the database"  # what `total` counts
    is_on_server = True  # its names are keys that the server can be asked about
    can_grow = False  # the application may add names while it is walked
    needs_settled_slots = False

    def __init__(self, selection: Selection) -> None:
        self.selection = Watched(selection)
        self.slots = selection.slots  # where its names can live

    @property
    def identity(self) -> str:
        return self.selection.identity

    @property
    def names_are_keys(self) -> bool:
        return self.unit == "key"

    @property
    def container(self) -> bytes | None:
        """The key whose members the names are."""
        return self.selection.index

    @property
    def reach(self) -> int:
        """The slots whose nodes it needs."""
        return self.slots

    @property
    def unchecked(self) -> frozenset[Fact]:
        """What must still be asked of a name from the source, to know that it is selected."""
        return self.selection.conditions.needs

    def open(self, session: Session) -> None:  # noqa: B027
        """Called once, when the servers are known."""

    def before_change(self) -> None:  # noqa: B027
        """Called once before the first key changes, and never in a dry run."""

    def close(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def source(self, channel: Channel, walk: Walk) -> Source: ...

    @abstractmethod
    def sight(self, session: Session, deadline: float) -> Sighting: ...

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        return []

    @property
    def unselected(self) -> dict[str, int]:
        """The rows that were given and are passed over before the run, by reason."""
        return {}

    def job(self, actions: Callable[[Node], list[Action]]) -> Job:
        return Job(
            self.source,
            actions,
            self.slots,
            needs_settled_slots=self.needs_settled_slots,
            names_are_keys=self.names_are_keys,
            meets_again=not self.can_grow,
        )

    def __str__(self) -> str:
        return str(self.selection)
