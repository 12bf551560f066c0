"""The members of one hash, set or sorted set."""

import time
from dataclasses import dataclass

from keysweep.client.cursors import table_cursors
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import clock_offset_s, stop_touching
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.ages import OldScores
from keysweep.keys.hints import near_misses
from keysweep.keys.selection import Selection
from keysweep.keys.slots import slot_of
from keysweep.sources import ListReader, Look, Reader, Source
from keysweep.sources.keyspace import ScanReader
from keysweep.spec import options as opt
from keysweep.text import show


@dataclass(frozen=True)
class Collection:
    """The commands for one type."""

    type: bytes
    scan: bytes
    remove: bytes
    size: bytes
    stride: int  # a hash's values and a sorted set's scores come between the members


_COLLECTIONS = {
    b"hash": Collection(b"hash", b"HSCAN", b"HDEL", b"HLEN", 2),
    b"set": Collection(b"set", b"SSCAN", b"SREM", b"SCARD", 1),
    b"zset": Collection(b"zset", b"ZSCAN", b"ZREM", b"ZCARD", 2),
}


class Members(Source):
    whole = "the key"
    has_keys = False
    can_grow = True
    needs_settled_slots = True

    def __init__(self, key: bytes, types: tuple[bytes, ...] = tuple(_COLLECTIONS)) -> None:
        self.key = key
        self.collection: Collection | None = None  # None: there is no such key
        self.size = 0
        self.scores: tuple[float, float] | None = None  # only members between these are taken
        self._types = types

    def slots(self, selection: Selection) -> int:
        return 1 << slot_of(self.key)

    def identity(self, selection: Selection) -> str:
        return repr((self.key, selection.identity))

    def describe(self, selection: Selection) -> str:
        return f"{selection}, in {show(self.key)}"

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        return near_misses(selection, look(b"*", 2000))

    def find(self, nodes: list[Node], selection: Selection | None = None) -> bool:
        """Ask for the key's type and size. False if there is no such key."""
        holders = [node for node in nodes if node.held_slots >> slot_of(self.key) & 1]
        if not holders:
            raise FailedError(
                f"the primary that holds {show(self.key)} cannot be reached; try again later"
            )
        try:
            for node in holders:
                stop_touching(node.link)
                asking: list[Command] = [(b"ASKING",)] if node.open_slots else []
                kind = node.link.ask(*asking, (b"TYPE", self.key))[-1]
                if kind != b"none" and not (isinstance(kind, ErrorReply) and kind.code == "ASK"):
                    self.collection = self._collection(kind)
                    size = node.link.ask(*asking, (self.collection.size, self.key))[-1]
                    self.size = size if isinstance(size, int) else None
                    if selection and selection.older_than:
                        self._find_old(node, asking, selection.older_than, selection.score_unit)
                    return True
        except UnavailableError as error:
            raise FailedError(f"cannot inspect {show(self.key)}: {error}") from None
        return False

    def _find_old(self, node: Node, asking: list[Command], older_than: float, unit: str) -> None:
        if self.collection is not _COLLECTIONS[b"zset"]:
            raise opt.OLDER_THAN.refusal(f"goes by scores, and {show(self.key)} is no sorted set")
        old = OldScores.of(older_than, unit, time.time() + clock_offset_s(node.link))
        ends: list[float] = []
        for at in (0, -1):
            end = node.link.ask(*asking, (b"ZRANGE", self.key, at, at, b"WITHSCORES"))[-1]
            if isinstance(end, ErrorReply):
                raise FailedError(f"cannot read the scores of {show(self.key)}: {end}")
            ends += map(float, end[1:])
        if ends and not old.are_times(min(ends), max(ends)):
            raise RefusedError(
                f"the scores of {show(self.key)}, from {min(ends):.16g} to {max(ends):.16g}, are "
                f"not all Unix times in {unit}; check the key and {opt.SCORE_UNIT}"
            )
        least, most = old.plausible
        self.scores = (old.limit, most + 1) if old.are_highest else (least - 1, old.limit)

    def _collection(self, kind: Reply) -> Collection:
        if isinstance(kind, ErrorReply):
            raise FailedError(f"cannot inspect {show(self.key)}: {kind}")
        if kind not in self._types:
            fitting = " or ".join(map(bytes.decode, self._types))
            raise RefusedError(f"{show(self.key)} is a {show(kind)}; this takes a {fitting}")
        return _COLLECTIONS[kind]

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        if not self.collection or not slots:
            return ListReader([])
        start, stride = (self.collection.scan, self.key), self.collection.stride
        options: Command = (b"MATCH", selection.server_pattern)
        stop_touching(node.link)
        if self.collection.scan == b"HSCAN":
            (probe,) = node.link.ask((*start, 0, b"COUNT", 1, b"MATCH", b"", b"NOVALUES"))
            if isinstance(probe, list):
                stride, options = 1, (*options, b"NOVALUES")
        return ScanReader(start, options, table_cursors(node), stride)
