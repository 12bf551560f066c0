"""Taking deleted keys out of their index, without orphaning one that has been made again.

Where one script can reach the index and the key, it checks and removes. Across a cluster's slots
a name goes through five steps, and stays in the index wherever there is a doubt:

1. Its score is read.
2. Its key is seen to be absent.
3. It is removed, if its score is still the same.
4. Its key is looked for again,
5. and if that exists, the name is put back.

The first three are safe to cut short anywhere, if a write changes the score. The last two are for
a write that leaves no trace in the index, as in a plain set.
"""

from dataclasses import dataclass

from keysweep.keys.slots import slot_of
from keysweep.server.link import Command, ErrorReply, Reply
from keysweep.server.scripts import script
from keysweep.sweep.actions import Action, Outcome, held
from keysweep.sweep.channel import Channel

_EARLIEST_DEADLINE_MS = 1e12


@dataclass(frozen=True)
class Index:
    key: bytes
    is_sorted: bool

    @property
    def removal(self) -> bytes:
        return b"ZREM" if self.is_sorted else b"SREM"

    def removal_if_absent(self, names: list[bytes]) -> Command:
        return (b"EVAL", script("unindex"), len(names) + 1, self.key, *names, self.removal)


def unindexing(index: Index, channel: Channel | None, importing: int) -> list[Action]:
    """`channel` leads to the index's node in a cluster. `importing` are this node's new slots."""
    if channel is None:
        return [_UnindexIfAbsent(index, None)]
    return [
        _ReadScores(index, channel, importing),
        _FindAbsent(index, None),
        _Unindex(index, channel),
        _FindRecreated(index, None),
        _Reindex(index, channel),
    ]


def _is_announced(score: bytes) -> bool:
    """`keysweep.app` enters a name before its key, and prunes it itself: see app/writing.py."""
    return float(score) > _EARLIEST_DEADLINE_MS and float(score) % 1 == 0.5


class _OnIndex(Action):
    writes = True
    is_aftercare = True
    names_are_keys = False

    def __init__(self, index: Index, channel: Channel | None) -> None:
        self._index = index
        self.channel = channel

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome()


class _UnindexIfAbsent(_OnIndex):
    def commands(self, names: list[bytes]) -> list[Command]:
        return [self._index.removal_if_absent(names)]


class _ReadScores(_OnIndex):
    """Names in the index's own slot need no further step, and are removed here."""

    def __init__(self, index: Index, channel: Channel, importing: int) -> None:
        super().__init__(index, channel)
        self._slot = slot_of(index.key)
        self._importing = importing

    def _split(self, names: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        near: list[bytes] = []
        far: list[bytes] = []
        for name in names:
            slot = slot_of(name)
            if not self._importing >> slot & 1:  # else its key may be on the other node still
                (near if slot == self._slot else far).append(name)
        return near, far

    def commands(self, names: list[bytes]) -> list[Command]:
        near, far = self._split(names)
        commands = [self._index.removal_if_absent(near)] if near else []
        if far and self._index.is_sorted:
            commands.append((b"ZMSCORE", self._index.key, *far))
        return commands

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        _, far = self._split(names)
        if not self._index.is_sorted or not far:
            return Outcome(onward=far)
        outcome = Outcome()
        for name, score in zip(map(held, far), replies[-1], strict=True):
            if score is not None and not _is_announced(score):
                name.payload = score
                outcome.onward.append(name)
        return outcome


class _Find(_OnIndex):
    writes = False
    names_are_keys = True

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"EXISTS", name) for name in names]


class _FindAbsent(_Find):
    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[name for name, n in zip(names, replies, strict=True) if n == 0])


class _Unindex(_OnIndex):
    def commands(self, names: list[bytes]) -> list[Command]:
        if not self._index.is_sorted:
            return [(b"SREM", self._index.key, *names)]
        return [(b"EVAL", script("unindex_unchanged"), 1, self._index.key, *_scored(names))]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=names)


class _FindRecreated(_Find):
    def expects(self, error: ErrorReply) -> bool:
        return True  # its slot has moved, say: the key may exist

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[name for name, n in zip(names, replies, strict=True) if n != 0])


class _Reindex(_OnIndex):
    def commands(self, names: list[bytes]) -> list[Command]:
        if not self._index.is_sorted:
            return [(b"SADD", self._index.key, *names)]
        return [(b"ZADD", self._index.key, b"NX", *_scored(names))]


def _scored(names: list[bytes]) -> list[bytes]:
    return [each for name in map(held, names) for each in (name.payload, name)]
