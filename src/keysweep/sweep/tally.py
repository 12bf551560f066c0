"""One node's running counts."""

from collections import Counter

from keysweep.journal.checkpoint import Walk
from keysweep.sweep.actions import Outcome


class Tally:
    def __init__(self, in_doubt: dict[bytes, "Tally"]) -> None:
        self.changed = self.gone = self.listed = self.unknown = 0
        self._in_doubt = in_doubt  # shared by the run: a name may turn up on another node
        self.roll_back()

    def add(self, outcome: Outcome, refused: dict[str, int]) -> None:
        self.changed += outcome.changed
        self.gone += outcome.gone
        self.listed += outcome.listed
        if outcome.skipped or outcome.failed or refused:
            self.skipped.update(outcome.skipped)
            self.failed.update(outcome.failed)
            self.failed.update(refused)

    def commit(self, walk: Walk) -> None:
        """The cursor is about to move past the keys that stayed."""
        walk.skipped.update(self.skipped)
        walk.failed.update(self.failed)
        self.roll_back()

    def roll_back(self) -> None:
        """Keys that stayed since the cursor last moved will be met, and counted, again."""
        self.skipped: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()

    def lose(self, names: list[bytes]) -> None:
        """Their change was sent, and no reply came."""
        self.meet(names)
        self._in_doubt.update(dict.fromkeys(names, self))
        self.unknown += len(names)

    def meet(self, names: list[bytes]) -> None:
        """A name that turns up again is no longer in doubt, and must not count twice."""
        if self._in_doubt:
            for name in names:
                if doubter := self._in_doubt.pop(name, None):
                    doubter.unknown -= 1
