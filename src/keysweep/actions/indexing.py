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
from keysweep.client.scripts import script
from keysweep.engine.channel import Channel
from keysweep.keys.slots import slot_of
from keysweep.storage.backup_format import entry_payload, read_entry
from keysweep.storage.backup_writer import BackupWriter

_EARLIEST_DEADLINE_MS = 1e12
_MEMBER_BYTES = 128


@dataclass(frozen=True)
class Index:
    key: bytes
    is_sorted: bool
    backup: BackupWriter | None

    def removal_if_absent(self, names: list[bytes], scores: list[bytes]) -> Command:
        removal = b"ZREM" if self.is_sorted else b"SREM"
        return (b"EVAL", script("unindex"), len(names) + 1, self.key, *names, removal, *scores)


def unindexing_at_once(index: Index) -> list[Action]:
    """On one server, these follow each batch of deletes."""
    actions: list[Action] = [_UnindexIfAbsent(index)]
    if index.backup:
        actions[:0] = [_ReadEntries(index), _SaveEntries(index)]
    for action in actions:
        action.is_aftercare = True
    return actions


def unindexing_in_cluster(index: Index, channel: Channel, importing: int) -> list[Action]:
    """`channel` leads to the index's node. `importing` are the slots on their way to this one."""
    return [
        _ReadEntries(index, channel),
        _KeepDoubtful(index, importing),
        _FindAbsent(index),
        *([_SaveEntries(index)] if index.backup else []),
        _Unindex(index, channel),
        _FindRecreated(index),
        _Reindex(index, channel),
    ]


class _OnIndex(Action):
    """A member carries its score as its payload, which is empty in a set."""

    writes = True
    names_are_keys = False

    def __init__(self, index: Index, channel: Channel | None = None) -> None:
        self._index = index
        self.channel = channel

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome()

    def _split(self, names: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Those in the index's own slot, and the others."""
        near: list[bytes] = []
        far: list[bytes] = []
        slot = slot_of(self._index.key)
        for name in names:
            (near if slot_of(name) == slot else far).append(name)
        return near, far


class _Removing(_OnIndex):
    def __init__(self, index: Index, channel: Channel | None = None) -> None:
        super().__init__(index, channel)
        self.gate = index.backup.sync if index.backup else None


class _ReadEntries(_OnIndex):
    writes = False

    def commands(self, names: list[bytes]) -> list[Command]:
        index = self._index
        if index.backup:
            reading = b"ZMSCORE" if index.is_sorted else b"SMISMEMBER"
            return [(b"EVAL", script("clock", "index_entries"), 1, index.key, reading, *names)]
        return [(b"ZMSCORE", index.key, *names)] if index.is_sorted else []

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        if not replies:
            return Outcome(onward=names)
        reply: list[Reply] = replies[0] if self._index.backup else [-1, *replies[0]]
        expires_at_ms, *answers = reply
        outcome = Outcome()
        for name, answer in zip(map(held, names), answers, strict=True):
            if answer:
                name.payload = answer if self._index.is_sorted else b""
                name.expires_at_ms = expires_at_ms
                outcome.onward.append(name)
        return outcome


class _Local(_OnIndex):
    writes = sends = False

    def commands(self, names: list[bytes]) -> list[Command]:
        return []


class _SaveEntries(_Local):
    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        index = self._index
        assert index.backup
        entries = [
            (name, entry_payload(index.key, name.payload), name.expires_at_ms, 0)
            for name in map(held, names)
        ]
        index.backup.add(entries)
        return Outcome(onward=names)


class _UnindexIfAbsent(_Removing):
    def commands(self, names: list[bytes]) -> list[Command]:
        scores = [held(name).payload for name in names] if self._index.backup else []
        return [self._index.removal_if_absent(names, scores)]


class _KeepDoubtful(_Local):
    def __init__(self, index: Index, importing: int) -> None:
        super().__init__(index)
        self._importing = importing

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        # The key of a half-moved slot may still be on the other node.
        near, far = self._split([n for n in names if not self._importing >> slot_of(n) & 1])
        return Outcome(onward=[*near, *(n for n in far if not _is_announced(held(n).payload))])


def _is_announced(score: bytes) -> bool:
    """`keysweep.app` enters a member before its key, and prunes it itself: see app/writing.py."""
    return bool(score) and float(score) > _EARLIEST_DEADLINE_MS and float(score) % 1 == 0.5


class _Find(_OnIndex):
    writes = False
    names_are_keys = True

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"EXISTS", name) for name in names]


class _FindAbsent(_Find):
    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[name for name, n in zip(names, replies, strict=True) if n == 0])


class _Unindex(_Removing):
    def commands(self, names: list[bytes]) -> list[Command]:
        index, (near, far) = self._index, self._split(names)
        scores = [held(name).payload for name in near]
        commands = [index.removal_if_absent(near, scores)] if near else []
        if far and index.is_sorted:
            commands.append((b"EVAL", script("unindex_unchanged"), 1, index.key, *_scored(far)))
        elif far:
            commands.append((b"SREM", index.key, *far))
        return commands

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=self._split(names)[1])


class _FindRecreated(_Find):
    is_aftercare = True

    def expects(self, error: ErrorReply) -> bool:
        return True  # its slot has moved, say: the key may exist

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[name for name, n in zip(names, replies, strict=True) if n != 0])


class _Reindex(_OnIndex):
    is_aftercare = True

    def commands(self, names: list[bytes]) -> list[Command]:
        if not self._index.is_sorted:
            return [(b"SADD", self._index.key, *names)]
        return [(b"ZADD", self._index.key, b"NX", *_scored(names))]


def _scored(names: list[bytes]) -> list[bytes]:
    return [each for name in map(held, names) for each in (name.payload, name)]


class RestoreEntries(Action):
    """Puts back the members that a backup holds. One that is there again keeps its newer score."""

    writes = True
    names_are_keys = False

    def __init__(self, index: bytes) -> None:
        self._index = index

    def commands(self, names: list[bytes]) -> list[Command]:
        scored = [each for n in map(held, names) for each in (read_entry(n.payload)[1], n)]
        return [(b"EVAL", script("reindex"), 1, self._index, held(names[0]).expires_at_ms, *scored)]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome()

    def growth_bytes(self, names: list[bytes]) -> int:
        return sum(len(name) + _MEMBER_BYTES for name in names)
