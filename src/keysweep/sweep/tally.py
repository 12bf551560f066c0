"""One node's running counts."""

from keysweep.journal.checkpoint import Walk
from keysweep.sweep.actions import Outcome


class Tally:
    def __init__(self, in_doubt: dict[bytes, "Tally"]) -> None:
        self.changed = self.gone = self.listed = self.unknown = 0
        self._in_doubt = in_doubt  # shared by the run: a name may turn up on another node

    def add(self, outcome: Outcome, walk: Walk) -> None:
        self.changed += outcome.changed
        self.gone += outcome.gone
        self.listed += outcome.listed
        if outcome.skipped or outcome.failed:
            walk.skipped.update(outcome.skipped)
            walk.failed.update(outcome.failed)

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
