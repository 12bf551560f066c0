"""Actions that change nothing. None of their commands resets an idle time or reads a value."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.server.link import Command, Reply
from keysweep.sweep.actions import Action, Outcome

_ASKING_FOR: dict[Fact, Command] = {
    "type": (b"TYPE",),
    "ttl_ms": (b"PTTL",),
    "idle_s": (b"OBJECT", b"IDLETIME"),
    "size": (b"MEMORY", b"USAGE"),
}
_GONE = (b"none", -2, None)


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


class Inspect(Action):
    """Asks for some facts about each key, and passes on those that exist and qualify."""

    def __init__(
        self,
        needs: frozenset[Fact],
        conditions: Conditions,
        judge: Judge | None = None,
        *,
        gone: Callable[[bytes], None] = lambda name: None,
    ) -> None:
        self._needs = [fact for fact in _ASKING_FOR if fact in needs] or ["type"]
        self._asking = [_ASKING_FOR[fact] for fact in self._needs]
        self._conditions = conditions
        self._judge = judge
        self._gone = gone
        self.needs_primary = "idle_s" in needs

    @property
    def kind(self) -> str:
        return " ".join(self._needs)

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(*asking, name) for name in names for asking in self._asking]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome(skipped=Counter(), failed=Counter())
        step = len(self._needs)
        columns = {fact: replies[at::step] for at, fact in enumerate(self._needs)}
        missing = {at // step for at, reply in enumerate(replies) if reply in _GONE}
        if "type" in columns:
            columns["type"] = [kind.decode("ascii", "replace").lower() for kind in columns["type"]]
        rows = (columns.get(fact) or [usual] * len(names) for fact, usual in _USUAL)
        for at, (name, facts) in enumerate(zip(names, map(Facts, *rows), strict=True)):
            if at in missing:
                outcome.gone += 1
                self._gone(name)
            elif not self._conditions.passes(facts):
                continue
            elif spared := self._judge and self._judge(name, facts):
                (outcome.failed if spared.is_failure else outcome.skipped)[spared.why] += 1
            else:
                outcome.onward.append(name)
        return outcome


_USUAL = list(zip(_ASKING_FOR, Facts(), strict=True))
