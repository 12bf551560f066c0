"""For `members --dangling`: the keys that the members of one key stand for.

The keys, and not the members, go through the engine, so that each is looked for on its own shard.
"""

from collections.abc import Iterable
from dataclasses import replace

from keysweep.keys.conditions import Fact
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS
from keysweep.sources import Look
from keysweep.sources.lists import IndexedKeys
from keysweep.sources.members import Members
from keysweep.text import show


class DanglingSelection(Selection):
    """The keys that do not exist, of the members that a selection picks."""

    def __init__(self, members: Selection, template: KeyTemplate) -> None:
        self.__dict__.update(members.__dict__)
        self.conditions = replace(members.conditions, is_absent=True)
        self._template = template

    def pick(self, keys: Iterable[bytes]) -> list[bytes]:
        return self._template.keys_of(super().pick(self._template.ids_of(list(keys))))


class MemberKeys(IndexedKeys):
    whole = "the key"
    needs_settled_slots = True  # a key of a half-moved slot is absent from one of its nodes

    def __init__(self, key: bytes, template: KeyTemplate, *, may_all_dangle: bool) -> None:
        super().__init__(key, template)
        self.may_all_dangle = may_all_dangle
        self.members = Members(key)  # a hash too

    @property
    def unit(self) -> str:
        return "member"

    def slots(self, selection: Selection) -> int:
        return ALL_SLOTS  # the patterns are for the members

    def unchecked(self, selection: Selection) -> frozenset[Fact]:
        return frozenset()

    @property
    def unselected(self) -> dict[str, int]:
        return {}

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        return []  # an index in which nothing dangles is as it should be

    def identity(self, selection: Selection) -> str:
        return repr((self.members.identity(selection), self.template.text))

    def describe(self, selection: Selection) -> str:
        which = "the members" if selection.is_everything else str(selection)
        return f"{which} in {show(self.members.key)} with no key {self.template.shown('<member>')}"
