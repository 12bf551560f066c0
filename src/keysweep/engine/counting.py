"""Counting each key once, although a reconnect or a new scan meets it again."""

from collections import Counter
from collections.abc import Mapping

from keysweep.actions import Outcome
from keysweep.engine.events import RULED_OUT, Counts
from keysweep.storage.key_sets import SeenKeys


class CountedKeys:
    """The workers of a run share this, since a key can turn up on another node. Thread-safe."""

    def __init__(self, keys: SeenKeys, *, notes_all: bool) -> None:
        """Without `notes_all`, the keys that are changed or listed cannot be counted again. The
        main case is a scan that deletes, and noting millions of keys would only slow it down.
        """
        self.keys = keys
        self.notes_all = notes_all
        self._in_doubt: dict[bytes, str] = {}  # each with the id of its node
        self.lost_entries: Counter[str] = Counter()  # by node. No later batch can tell their fate

    def lose(self, keys: list[bytes], node_id: str) -> None:
        """Their change was sent, and no reply came."""
        self._in_doubt.update(dict.fromkeys(keys, node_id))

    def meet(self, keys: list[bytes]) -> None:
        """A key that turns up again is no longer in doubt."""
        if self._in_doubt:
            for key in keys:
                self._in_doubt.pop(key, None)

    def unknown_by_node(self) -> Mapping[str, int]:
        if not (self._in_doubt or self.lost_entries):
            return {}
        return Counter(list(self._in_doubt.values())) + self.lost_entries.copy()


class Tally:
    """One worker's counts, on top of those of the workers before it. Its cursor counts failures."""

    def __init__(
        self, start: Counts, counted: CountedKeys, listed_as: str, *, accounts_for_rows: bool
    ) -> None:
        self.changed, self.gone = start.changed, start.gone
        self._skipped = Counter(start.skipped)
        self.counted = counted
        self._listed_as = listed_as
        self._accounts_for_rows = accounts_for_rows

    def add(self, keys: list[bytes], outcome: Outcome, *, is_repeat: bool) -> None:
        """Either all of these keys have been counted before, or none."""
        self.counted.meet(keys if outcome.ends_doubt else [])
        if outcome.listed:
            self._skipped[self._listed_as] += outcome.listed
        if is_repeat:
            if not self.counted.notes_all:  # it was skipped before, and has been deleted now
                self.changed += outcome.changed
            return
        self.changed += outcome.changed
        self.gone += outcome.gone
        if outcome.skipped:
            self._skipped.update(outcome.skipped)
        if self._accounts_for_rows:
            self._skipped[RULED_OUT] += outcome.ruled_out
        if self.counted.notes_all or any(outcome.skipped.values()):
            self._note(keys, outcome)

    def _note(self, keys: list[bytes], outcome: Outcome) -> None:
        if len(outcome.onward) == len(keys):
            return
        if unsettled := set[bytes]().union(*outcome.unsettled):
            keys = [key for key in keys if key not in unsettled]
        # Both nodes of a half-moved slot can have had a listed key in hand at the same time.
        twice = len(keys) - len(self.counted.keys.fresh(keys))
        self.gone -= min(twice, outcome.gone)

    def counts(self, failed: dict[str, int]) -> Counts:
        skipped = dict(self._skipped)
        return Counts(changed=self.changed, gone=self.gone, skipped=skipped, failed=failed)
