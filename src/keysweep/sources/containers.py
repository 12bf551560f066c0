"""For `members`: the keys whose members are worked on, and a sample of those members."""

import threading
from collections import Counter
from itertools import compress

from keysweep.keys.key_template import APP_MARK, KeyTemplate
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS, slot_of
from keysweep.sources import KnownKeys, Sample, Source
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import IndexedKeys

_SAMPLE = 2000
_MOST_FORMS = 10_000
_HEX = b"0123456789abcdef"


class Member(bytes):
    """What a listing of many keys yields."""

    key: bytes


class Containers(Source):
    work = ""  # which members are selected, as part of a checkpoint's name
    words = ""  # the same for the user
    digest: str | None = None  # of the list that they must be in

    def identity(self, selection: Selection) -> str:
        return self.work

    def describe(self, selection: Selection) -> str:
        return self.words

    def reach(self, selection: Selection) -> int:
        return ALL_SLOTS  # a member's key can be anywhere


class ManyKeys(Containers, Keyspace):
    pass


class OneKey(Containers, KnownKeys):
    needs_settled_slots = True

    @property
    def unit(self) -> str:
        return "member"

    def slots(self, selection: Selection) -> int:
        return 1 << slot_of(self._keys[0])

    def sample(self, selection: Selection) -> Sample:
        return Sample(dict.fromkeys(self._keys, 1), is_whole=True, total=1)


class MemberKeys(IndexedKeys):
    """The keys that members stand for: a fair sample, and enough of every shape to judge it."""

    def __init__(self, key: bytes, template: KeyTemplate, selection: Selection) -> None:
        super().__init__(key, [template])
        self.holds_keys = True
        self._pick = selection.pick
        self._forms: Counter[bytes] = Counter()
        self._waiting: list[bytes] = []  # those of small sets are taken in together
        self._sample: list[bytes] = []
        self._stride, self._next = 1, 0
        self._lock = threading.Lock()

    def see(self, members: list[bytes]) -> None:
        with self._lock:
            self._waiting += members
            if len(self._waiting) > _SAMPLE:
                self._take_in()

    def _take_in(self) -> None:
        members, self._waiting = list(filter(APP_MARK.__ne__, self._waiting)), []
        picked = self._pick(members)
        self._sample += picked[self._next :: self._stride]
        self._next = (self._next - len(picked)) % self._stride
        if len(self._sample) > 2 * _SAMPLE:
            self._sample, self._stride = self._sample[::2], 2 * self._stride
        if rows := self._rare(members):
            selected = set(self.template.keys_of(self._pick(rows)))
            self.grouped.add([(0, row) for row in rows], selected)

    def _rare(self, members: list[bytes]) -> list[bytes]:
        """Grouping is slow, so it is spared those that differ only in digits from many before."""
        forms, seen = b"\n".join(members).translate(None, _HEX).split(b"\n"), self._forms
        if len(forms) != len(members):
            return members
        if not (rare := {form for form in set(forms) if seen[form] < _SAMPLE}):
            return []
        seen.update(form for form in forms if form in seen or len(seen) < _MOST_FORMS)
        return list(compress(members, map(rare.__contains__, forms)))

    def finish(self) -> None:
        self._take_in()
        self.spool.add(self.template.keys_of(self._sample))
        super().finish()
