"""Actions that change nothing. None of their commands resets an idle time or reads a value."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse

from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.policy import Protection
from keysweep.server.link import Command, Reply
from keysweep.sweep.actions import Action, Outcome

_ASKING_FOR: dict[Fact, Command] = {
    "type": (b"TYPE",),
    "ttl_ms": (b"PTTL",),
    "idle_s": (b"OBJECT", b"IDLETIME"),
    "size": (b"MEMORY", b"USAGE"),
}
_GONE = frozenset((b"none", -2, None))
PROTECTED = "protected by the policy"


@dataclass(frozen=True)
class Spared:
    """Why a selected key is left as it is."""

    why: str
    is_failure: bool = False


Judge = Callable[[bytes, Facts], Spared | None]


class Listing(Action):
    """Passes each name on once."""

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


class Protect(Action):
    """Holds back the keys that a policy protects."""

    sends = False

    def __init__(self, protection: Protection) -> None:
        self._covers = protection.covers

    def commands(self, names: list[bytes]) -> list[Command]:
        return []

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        onward = list(filterfalse(self._covers, names))
        return Outcome(skipped={PROTECTED: len(names) - len(onward)}, onward=onward)


class _Asking(Action):
    """Asks for some facts about each key."""

    def __init__(self, needs: frozenset[Fact], conditions: Conditions) -> None:
        self._needs = [fact for fact in _ASKING_FOR if fact in needs] or ["type"]
        self._asking = [_ASKING_FOR[fact] for fact in self._needs]
        self._conditions = conditions
        self.needs_primary = "idle_s" in needs

    @property
    def kind(self) -> str:
        return " ".join(self._needs)

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(*asking, name) for name in names for asking in self._asking]

    def read(
        self, names: list[bytes], replies: list[Reply]
    ) -> tuple[list[bytes], list[Facts], list[bytes]]:
        """The names that exist and qualify, their facts, and the names that are no keys."""
        step = len(self._needs)
        columns = {fact: replies[at::step] for at, fact in enumerate(self._needs)}
        if "type" in columns:
            columns["type"] = list(map(_type_name, columns["type"]))
        facts = list(map(Facts, *(columns.get(f) or [usual] * len(names) for f, usual in _USUAL)))
        if _GONE.isdisjoint(replies) and not self._conditions.needs:
            return names, facts, []
        missing = {at // step for at, reply in enumerate(replies) if reply in _GONE}
        passes = self._conditions.passes
        kept = [at for at, known in enumerate(facts) if at not in missing and passes(known)]
        return [names[at] for at in kept], [facts[at] for at in kept], [names[at] for at in missing]


class Inspect(_Asking):
    """Passes on the keys that exist and qualify."""

    def __init__(
        self,
        needs: frozenset[Fact],
        conditions: Conditions,
        judge: Judge | None = None,
        *,
        gone: Callable[[bytes], None] = lambda name: None,
    ) -> None:
        super().__init__(needs, conditions)
        self._judge = judge
        self._gone = gone

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        names, facts, gone = self.read(names, replies)
        outcome = Outcome(gone=len(gone), skipped=Counter(), failed=Counter())
        for name in gone:
            self._gone(name)
        for name, known in zip(names, facts, strict=True):
            if spared := self._judge and self._judge(name, known):
                (outcome.failed if spared.is_failure else outcome.skipped)[spared.why] += 1
            else:
                outcome.onward.append(name)
        return outcome


class Measure(_Asking):
    """Hands over each qualifying key once, with its facts."""

    def __init__(
        self,
        needs: frozenset[Fact],
        conditions: Conditions,
        fresh: Callable[[list[bytes]], list[bytes]],
        deliver: Callable[[list[bytes], list[Facts]], None],
    ) -> None:
        super().__init__(needs, conditions)
        self.asked = 0
        self._fresh = fresh
        self._deliver = deliver

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        self.asked += len(names)
        names, facts, gone = self.read(names, replies)
        if len(fresh := self._fresh(names)) < len(names):
            facts = list(map(dict(zip(names, facts, strict=True)).__getitem__, fresh))
        self._deliver(fresh, facts)
        return Outcome(listed=len(fresh), gone=len(gone))


@lru_cache
def _type_name(reply: bytes) -> str:
    name = reply.decode("ascii", "replace").lower()
    return name if name.isprintable() else "?"


_USUAL = list(zip(_ASKING_FOR, Facts(), strict=True))
