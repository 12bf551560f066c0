"""Actions that change nothing. None of their commands resets an idle time or reads a value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import filterfalse

from keysweep.actions import Action, Local, Outcome
from keysweep.client.link import Command, Reply, pack
from keysweep.client.probes import size_command
from keysweep.client.scripts import script
from keysweep.keys.conditions import Columns, Conditions, Fact, Facts
from keysweep.keys.policy import Protection

_ASKING_FOR: dict[Fact, Callable[[bytes], Command]] = {
    "type": lambda key: (b"TYPE", key),
    "ttl_ms": lambda key: (b"PTTL", key),
    "idle_s": lambda key: (b"OBJECT", b"IDLETIME", key),
    "size": size_command,
}
_ASKING_A_SNAPSHOT = _ASKING_FOR.copy()
_ASKING_A_SNAPSHOT["ttl_ms"] = lambda key: (b"PEXPIRETIME", key)
_USUAL = list(zip(_ASKING_FOR, Facts(), strict=True))
_GONE = {"type": b"none", "ttl_ms": -2, "idle_s": None, "size": None}
_EMPTY = b"$0\r\n\r\n"
_CACHED_LENGTHS = 1024
PROTECTED = "protected by the policy"

SOME_FIELDS = 0  # in place of a TTL: the hash also has fields that never expire
FieldTtls = Mapping[bytes, int]  # for each hash with field TTLs, the longest in ms, or SOME_FIELDS


@dataclass(frozen=True)
class Skip:
    """Why a selected key is left as it is."""

    why: str
    is_failure: bool = False

    def count_in(self, outcome: Outcome) -> None:
        (outcome.failed if self.is_failure else outcome.skipped)[self.why] += 1


Judge = Callable[[bytes, Facts], Skip | None]


class Deliver(Local):
    """The last action of a listing. `fresh` drops the keys that have been delivered before."""

    def __init__(
        self,
        deliver: Callable[[list[bytes]], None],
        fresh: Callable[[list[bytes]], list[bytes]] = list,
    ) -> None:
        self._fresh = fresh
        self._deliver = deliver

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if keys := self._fresh(keys):
            self._deliver(keys)
        return Outcome(listed=len(keys))


class Notice(Deliver):
    """Tells of the keys that pass by, some perhaps twice."""

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        self._deliver(keys)
        return Outcome(onward=keys)


class Protect(Local):
    """Holds back the keys that a policy protects."""

    def __init__(self, protection: Protection) -> None:
        self._covers = protection.covers

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        onward = list(filterfalse(self._covers, keys))
        return Outcome(skipped={PROTECTED: len(keys) - len(onward)}, onward=onward)


class Inspecting(Action):
    """Asks for some facts about each key."""

    def __init__(self, needs: frozenset[Fact], conditions: Conditions) -> None:
        self._needs = [fact for fact in _ASKING_FOR if fact in needs] or ["type"]
        asking_for = _ASKING_A_SNAPSHOT if conditions.as_of_ms else _ASKING_FOR
        self._asking = [asking_for[fact] for fact in self._needs]
        self.commands_per_key = len(self._asking)
        between = pack([asking(b"") for asking in self._asking]).split(_EMPTY)
        self._around = lru_cache(_CACHED_LENGTHS)(partial(_around_key, between))
        self._conditions = conditions
        self._has_conditions = bool(conditions.needs)
        self.needs_primary = "idle_s" in needs

    @property
    def kind(self) -> str:
        return " ".join(self._needs)

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [asking(key) for key in keys for asking in self._asking]

    def packed(self, keys: list[bytes]) -> bytes:
        return b"".join(map(bytes.join, keys, map(self._around, map(len, keys))))

    def read(self, keys: list[bytes], replies: list[Reply]) -> tuple[Columns, list[bytes]]:
        """The keys that exist and qualify, and those that do not exist."""
        stride = len(self._needs)
        asked = {fact: replies[at::stride] for at, fact in enumerate(self._needs)}
        is_any_gone = any(_GONE[fact] in column for fact, column in asked.items())
        if "type" in asked:
            asked["type"] = list(map(_type_name, asked["type"]))
        if (then := self._conditions.as_of_ms) and "ttl_ms" in asked:
            asked["ttl_ms"] = [at if at < 0 else max(0, at - then) for at in asked["ttl_ms"]]
        found = Columns(keys, *(asked.get(fact) or [usual] * len(keys) for fact, usual in _USUAL))
        if not (is_any_gone or self._has_conditions):
            return found, []
        gone = {at // stride for at, reply in enumerate(replies) if reply in _GONE.values()}
        passes = self._conditions.passes
        kept = [at for at, facts in enumerate(found.facts()) if at not in gone and passes(facts)]
        return found.only(kept), [keys[at] for at in gone]


class Inspect(Inspecting):
    """Passes on the keys that exist and qualify."""

    def __init__(
        self,
        needs: frozenset[Fact],
        conditions: Conditions,
        judge: Judge | None = None,
        *,
        gone: Callable[[bytes], None] = lambda key: None,
    ) -> None:
        super().__init__(needs, conditions)
        self._judge = judge
        self._gone = gone

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        found, gone = self.read(keys, replies)
        outcome = Outcome(gone=len(gone), ruled_out=len(keys) - len(gone) - len(found.keys))
        for key in gone:
            self._gone(key)
        for key, known in zip(found.keys, found.facts(), strict=True):
            if skip := self._judge and self._judge(key, known):
                skip.count_in(outcome)
            else:
                outcome.onward.append(key)
        return outcome


def inspecting(
    conditions: Conditions, needs: frozenset[Fact], judge: Judge | None = None
) -> list[Action]:
    """What it takes to learn those facts, and to apply the conditions and the judge to them."""
    if "type" not in needs:
        conditions = replace(conditions, type=None)  # the source has seen to it
    return [Inspect(needs, conditions, judge)] if needs else []


class Measure(Inspecting):
    """Hands over each qualifying key once, with its facts."""

    def __init__(
        self,
        needs: frozenset[Fact],
        conditions: Conditions,
        fresh: Callable[[list[bytes]], list[bytes]],
        deliver: Callable[[Columns], None],
    ) -> None:
        super().__init__(needs, conditions)
        self.asked = 0
        self._fresh = fresh
        self._deliver = deliver

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        self.asked += len(keys)
        found, gone = self.read(keys, replies)
        if len(fresh := self._fresh(found.keys)) < len(found.keys):
            rows = {key: at for at, key in enumerate(found.keys)}
            found = found.only([rows[key] for key in fresh])
        self._deliver(found)
        return Outcome(listed=len(fresh), gone=len(gone))


def _around_key(between: list[bytes], length: int) -> list[bytes]:
    """What is sent before, between and after the copies of a key of that length."""
    first, *others = between
    parts = [first, *(b"\r\n" + each for each in others)]
    return [*(b"%b$%d\r\n" % (part, length) for part in parts[:-1]), parts[-1]]


@lru_cache
def _type_name(reply: bytes) -> str:
    text = reply.decode("ascii", "replace").lower()
    return text if text.isprintable() else "?"


class MeasureWithFieldTtls(Measure):
    def __init__(
        self,
        needs: frozenset[Fact],
        conditions: Conditions,
        fresh: Callable[[list[bytes]], list[bytes]],
        deliver: Callable[[Columns, FieldTtls], None],
    ) -> None:
        super().__init__(needs, conditions, fresh, lambda found: deliver(found, self._of_batch))
        self.commands_per_key = 0  # a slot's keys share a script
        self._of_batch: FieldTtls = {}

    @property
    def kind(self) -> str:
        return f"{super().kind} field TTLs"

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [*self._asking_for_field_ttls(keys), *super().commands(keys)]

    def packed(self, keys: list[bytes]) -> bytes:
        return pack(self._asking_for_field_ttls(keys)) + super().packed(keys)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        """The keys of each slot have their own script, whose reply says how many they are."""
        ttls: list[int] = []
        others: list[Reply] = []
        at = 0
        while at < len(replies):
            of_slot = replies[at + 1]
            start, at = at + 2, at + 2 + len(of_slot) * len(self._needs)
            ttls += of_slot
            others += replies[start:at]
        self._of_batch = {key: ttl for key, ttl in zip(keys, ttls, strict=True) if ttl >= 0}
        return super().settle(keys, others)

    def _asking_for_field_ttls(self, keys: list[bytes]) -> list[Command]:
        as_of_ms = self._conditions.as_of_ms or b""
        looking = (b"EVAL_RO", script("field_ttls"), len(keys), *keys, as_of_ms)
        # NO-TOUCH goes with each batch, which may go to a replica or over a new connection.
        return [(b"CLIENT", b"NO-TOUCH", b"ON"), looking]
