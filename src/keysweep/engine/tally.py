"""The running counts. A key counts once, although a reconnect or a new scan meets it again."""

from collections import Counter
from dataclasses import dataclass, field

from keysweep.actions import Outcome
from keysweep.storage.checkpoint import Walk
from keysweep.storage.seen_keys import SeenKeys


@dataclass
class Counted:
    """What the nodes of a run share, since a key can turn up on another node."""

    # False if the keys that the run changes or lists cannot come to be counted again. The main
    # case is a scan that deletes, and noting millions of keys would only slow it down.
    notes_all: bool
    keys: SeenKeys = field(default_factory=SeenKeys)
    in_doubt: dict[bytes, "Tally"] = field(default_factory=dict)


class Tally:
    """One node's counts."""

    def __init__(self, counted: Counted) -> None:
        self.changed = self.gone = self.listed = self.unknown = self.ruled_out = 0
        self.skipped: Counter[str] = Counter()
        self.repeats = counted.keys.repeats
        self._counted = counted
        self.roll_back()

    def add(
        self, names: list[bytes], outcome: Outcome, refused: dict[str, int], *, is_repeat: bool
    ) -> None:
        """`names` got this outcome. Either all of them have been counted before, or none."""
        self._meet(names)
        self.listed += outcome.listed
        if outcome.failed or refused:
            self.failed.update(outcome.failed)
            self.failed.update(refused)
        notes_all = self._counted.notes_all
        if is_repeat:
            self.changed += 0 if notes_all else outcome.changed
            return
        self.changed += outcome.changed
        self.gone += outcome.gone
        self.ruled_out += outcome.ruled_out
        if outcome.skipped:
            self.skipped.update(outcome.skipped)
        if notes_all or any(outcome.skipped.values()):
            self._note(names, outcome)

    def _note(self, names: list[bytes], outcome: Outcome) -> None:
        if len(outcome.onward) == len(names):
            return
        if unsettled := {*outcome.onward, *outcome.again}:
            names = [name for name in names if name not in unsettled]
        # Both nodes of a half-moved slot can have had a listed key in hand at the same time.
        twice = len(names) - len(self._counted.keys.fresh(names))
        self.gone -= min(twice, outcome.gone)

    def commit(self, walk: Walk) -> None:
        """The cursor is about to move past the keys that failed."""
        walk.failed.update(self.failed)
        self.roll_back()

    def roll_back(self) -> None:
        """Keys that failed since the cursor last moved will be tried, and counted, again."""
        self.failed: Counter[str] = Counter()

    def lose(self, names: list[bytes]) -> None:
        """Their change was sent, and no reply came."""
        self._meet(names)
        self._counted.in_doubt.update(dict.fromkeys(names, self))
        self.unknown += len(names)

    def _meet(self, names: list[bytes]) -> None:
        """A key that turns up again is no longer in doubt, and must not count twice."""
        if in_doubt := self._counted.in_doubt:
            for name in names:
                if doubter := in_doubt.pop(name, None):
                    doubter.unknown -= 1
