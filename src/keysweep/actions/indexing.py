"""Taking deleted keys out of their index, without orphaning one that has been made again.

Where one script can reach the index and the key, it checks and removes. Across a cluster's slots
a member goes through five steps, and stays in the index wherever there is a doubt:

1. Its score is read.
2. Its key is seen to be absent.
3. It is removed, if its score is still the same.
4. Its key is looked for again,
5. and if that exists, the member is put back.

The first three are safe to cut short anywhere, if a write changes the score. The last two are for
a write that leaves no trace in the index, as in a plain set. With a backup, a member and its score
are on disk before it is removed.
"""

from dataclasses import dataclass

from keysweep.actions import Action, Outcome, held
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.client.scripts import script
from keysweep.keys.key_template import APP_MARK, KeyTemplate
from keysweep.keys.slots import slot_of
from keysweep.storage.backup_format import entry_payload, read_entry
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.key_sets import SeenKeys

_MEMBER_BYTES = 128


@dataclass(frozen=True)
class Index:
    key: bytes
    is_sorted: bool
    template: KeyTemplate  # the actions get keys, and this gives their members
    backup: BackupWriter | None = None
    removed: SeenKeys | None = None  # in a cluster, it notes the keys whose members go

    def removal_if_absent(self, keys: list[bytes], scores: list[bytes]) -> Command:
        removal = b"ZREM" if self.is_sorted else b"SREM"
        settings = (removal, len(self.template.before), len(self.template.after))
        return (b"EVAL", script("unindex"), len(keys) + 1, self.key, *keys, *settings, *scores)

    def scored_members(self, keys: list[bytes]) -> list[bytes]:
        pairs = zip(map(held, keys), self.template.ids_of(keys), strict=True)
        return [each for key, member in pairs for each in (key.payload, member)]


def unindexing_at_once(index: Index) -> list[Action]:
    """On one server, these follow each batch of deletes."""
    actions: list[Action] = [_UnindexIfAbsent(index)]
    if index.backup:
        actions[:0] = [_ReadEntries(index), _SaveEntries(index)]
    for action in actions:
        action.is_follow_up = True
    return actions


def unindexing_in_cluster(index: Index, runs_on: Node, importing: int) -> list[Action]:
    """`runs_on` is the index's node. `importing` are the slots on their way to this one."""
    return [
        _ReadEntries(index, runs_on),
        _KeepDoubtful(index, importing),
        _FindAbsent(index),
        *([_SaveEntries(index)] if index.backup else []),
        _Unindex(index, runs_on),
        _FindRecreated(index),
        _Reindex(index, runs_on),
    ]


class _OnIndex(Action):
    """A member carries its score as its payload, which is empty in a set."""

    writes = True
    goes_by_slot = False

    def __init__(self, index: Index, runs_on: Node | None = None) -> None:
        self._index = index
        self.runs_on = runs_on

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome()

    def _split(self, keys: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Those in the index's own slot, and the others."""
        near: list[bytes] = []
        far: list[bytes] = []
        slot = slot_of(self._index.key)
        for key in keys:
            (near if slot_of(key) == slot else far).append(key)
        return near, far


class _Removing(_OnIndex):
    def __init__(self, index: Index, runs_on: Node | None = None) -> None:
        super().__init__(index, runs_on)
        self.sync = index.backup.sync if index.backup else None


class _ReadEntries(_OnIndex):
    writes = False

    def commands(self, keys: list[bytes]) -> list[Command]:
        index, members = self._index, [APP_MARK, *self._index.template.ids_of(keys)]
        if index.backup:
            reading = b"ZMSCORE" if index.is_sorted else b"SMISMEMBER"
            return [(b"EVAL", script("clock", "index_entries"), 1, index.key, reading, *members)]
        return [(b"ZMSCORE", index.key, *members)] if index.is_sorted else []

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if not replies:
            return Outcome(onward=keys)
        reply: list[Reply] = replies[0] if self._index.backup else [-1, *replies[0]]
        expires_at_ms, mark, *answers = reply
        outcome = Outcome()
        for key, answer in zip(map(held, keys), answers, strict=True):
            is_far = self.runs_on and slot_of(key) != slot_of(self._index.key)
            if answer and not (is_far and self._index.is_sorted and is_announced(answer, mark)):
                key.payload = answer if self._index.is_sorted else b""
                key.expires_at_ms = expires_at_ms
                outcome.onward.append(key)
        return outcome


class _Local(_OnIndex):
    writes = sends = False

    def commands(self, keys: list[bytes]) -> list[Command]:
        return []


class _SaveEntries(_Local):
    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        index = self._index
        assert index.backup
        entries = [
            (key, entry_payload(index.key, key.payload, index.template), key.expires_at_ms, 0)
            for key in map(held, keys)
        ]
        index.backup.add(entries)
        return Outcome(onward=keys)


class _UnindexIfAbsent(_Removing):
    def commands(self, keys: list[bytes]) -> list[Command]:
        scores = [held(key).payload for key in keys] if self._index.backup else []
        return [self._index.removal_if_absent(keys, scores)]


class _KeepDoubtful(_Local):
    def __init__(self, index: Index, importing: int) -> None:
        super().__init__(index)
        self._importing = importing

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        # The key of a half-moved slot may still be on the other node.
        return Outcome(onward=[key for key in keys if not self._importing >> slot_of(key) & 1])


def is_announced(score: bytes, mark: bytes | None) -> bool:
    """`keysweep.app` enters a member before its key, and prunes it itself: see app/writing.py.

    `mark` is the score of APP_MARK in the same sorted set, read at the same moment.
    """
    return mark is not None and float(score) % 1 == 0.5


class _Find(_OnIndex):
    writes = False
    goes_by_slot = True

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"EXISTS", key) for key in keys]


class _FindAbsent(_Find):
    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[key for key, n in zip(keys, replies, strict=True) if n == 0])


class _Unindex(_Removing):
    def commands(self, keys: list[bytes]) -> list[Command]:
        index, (near, far) = self._index, self._split(keys)
        if index.removed:
            index.removed.fresh(keys)
        scores = [held(key).payload for key in near]
        commands = [index.removal_if_absent(near, scores)] if near else []
        if far and index.is_sorted:
            scored = index.scored_members(far)
            commands.append((b"EVAL", script("unindex_unchanged"), 1, index.key, *scored))
        elif far:
            commands.append((b"SREM", index.key, *index.template.ids_of(far)))
        return commands

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=self._split(keys)[1])


class _FindRecreated(_Find):
    is_follow_up = True

    def expects(self, error: ErrorReply) -> bool:
        return True  # its slot has moved, say: the key may exist

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[key for key, n in zip(keys, replies, strict=True) if n != 0])


class _Reindex(_OnIndex):
    is_follow_up = True

    def commands(self, keys: list[bytes]) -> list[Command]:
        if not self._index.is_sorted:
            return [(b"SADD", self._index.key, *self._index.template.ids_of(keys))]
        return [(b"ZADD", self._index.key, b"NX", *self._index.scored_members(keys))]


class RestoreEntries(Action):
    """Puts back the members that a backup holds. One that is there again keeps its newer score."""

    writes = True
    goes_by_slot = False

    def __init__(self, index: bytes) -> None:
        self._index = index

    def commands(self, keys: list[bytes]) -> list[Command]:
        entries = [read_entry(key, key.payload) for key in map(held, keys)]
        scored = [each for entry in entries for each in (entry.score, entry.member)]
        return [(b"EVAL", script("reindex"), 1, self._index, held(keys[0]).expires_at_ms, *scored)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome()

    def growth_bytes(self, keys: list[bytes]) -> int:
        return sum(len(key) + _MEMBER_BYTES for key in keys)
