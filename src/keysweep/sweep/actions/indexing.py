"""Taking deleted keys out of their index, without orphaning one that has been made again."""

from dataclasses import dataclass

from keysweep.server.link import Command, Reply
from keysweep.server.scripts import script
from keysweep.sweep.actions import Action, Outcome, held
from keysweep.sweep.channel import Channel


@dataclass(frozen=True)
class Index:
    key: bytes
    is_sorted: bool

    @property
    def removal(self) -> bytes:
        return b"ZREM" if self.is_sorted else b"SREM"


def unindexing(index: Index, channel: Channel | None) -> list[Action]:
    """`channel` leads to the index's node in a cluster, where no script can span the slots."""
    if channel is None:
        return [_UnindexIfAbsent(index, None)]
    return [_Unindex(index, channel), _FindRecreated(index, None), _Reindex(index, channel)]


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
        keys = (self._index.key, *names)
        return [(b"EVAL", script("unindex"), len(keys), *keys, self._index.removal)]


class _Unindex(_OnIndex):
    def commands(self, names: list[bytes]) -> list[Command]:
        scores: list[Command] = [(b"ZMSCORE", self._index.key, *names)] * self._index.is_sorted
        return [*scores, (self._index.removal, self._index.key, *names)]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        if not self._index.is_sorted or not names:
            return Outcome(onward=names)
        outcome = Outcome()
        for name, score in zip(map(held, names), replies[0], strict=True):
            if score is not None:
                name.payload = score
                outcome.onward.append(name)
        return outcome


class _FindRecreated(_OnIndex):
    writes = False
    names_are_keys = True

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"EXISTS", name) for name in names]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[name for name, exists in zip(names, replies, strict=True) if exists])


class _Reindex(_OnIndex):
    def commands(self, names: list[bytes]) -> list[Command]:
        if not self._index.is_sorted:
            return [(b"SADD", self._index.key, *names)]
        scored = (each for name in map(held, names) for each in (name.payload, name))
        return [(b"ZADD", self._index.key, b"NX", *scored)]
