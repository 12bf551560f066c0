"""The members of one hash, set or sorted set."""

import time
from dataclasses import dataclass, replace

from keysweep.client.cursors import Cursors
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.probes import stop_touching
from keysweep.engine import looking
from keysweep.engine.channel import Channel
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.sources import KnownNames, Source, read_page
from keysweep.errors import FailedError, RefusedError
from keysweep.keys import hints
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.keys.slots import slot_of
from keysweep.storage.checkpoint import Walk


@dataclass(frozen=True)
class Collection:
    scan: bytes
    remove: bytes
    size: bytes
    stride: int  # a hash's values and a sorted set's scores come between the names


_COLLECTIONS = {
    b"hash": Collection(b"HSCAN", b"HDEL", b"HLEN", 2),
    b"set": Collection(b"SSCAN", b"SREM", b"SCARD", 1),
    b"zset": Collection(b"ZSCAN", b"ZREM", b"ZCARD", 2),
}


class MemberWalk(Source):
    scans = True

    def __init__(
        self, scope: "Members", collection: Collection, channel: Channel, cursor: int
    ) -> None:
        self.cursor = cursor
        self._cursors = Cursors(by_slot=False, is_ordered=channel.node.is_redis_or_valkey)
        self._selection = scope.selection
        self._start = (collection.scan, scope.key)
        self._stride = collection.stride
        self._options: Command = (b"MATCH", scope.selection.server_pattern)
        stop_touching(channel.link)
        if collection.scan == b"HSCAN":
            (probe,) = channel.link.ask((*self._start, 0, b"COUNT", 1, b"MATCH", b"", b"NOVALUES"))
            if isinstance(probe, list):
                self._stride, self._options = 1, (*self._options, b"NOVALUES")

    def request(self, count: int) -> list[Command]:
        return [(*self._start, self.cursor, b"COUNT", count, *self._options)]

    def accept(self, replies: list[Reply]) -> list[bytes]:
        self.cursor, names = read_page(replies[0], self._start[0].decode())
        self.is_done = self.cursor == 0
        return names[:: self._stride]

    def select(self, names: list[bytes]) -> list[bytes]:
        return self._selection.pick(names)

    def fraction_at(self, cursor: int) -> float:
        return self._cursors.fraction(cursor, [])

    def order(self, cursor: int) -> int | None:
        return self._cursors.order(cursor)


class Members(Scope):
    unit = "member"
    whole = "the key"
    is_on_server = False
    can_grow = True
    needs_settled_slots = True

    def __init__(self, key: bytes, selection: Selection, types: tuple[bytes, ...] = ()) -> None:
        super().__init__(selection)
        self.key = key
        self.slots = 1 << slot_of(key)
        self.collection: Collection | None = None  # None: there is no such key
        self._types = types or tuple(_COLLECTIONS)
        self._size: int | None = 0

    @property
    def identity(self) -> str:
        return repr((self.key, self.selection.identity))

    @property
    def container(self) -> bytes:
        return self.key

    def open(self, session: Session) -> None:
        holders = [node for node in session.snapshot.nodes if node.held_slots & self.slots]
        try:
            for node in holders:
                stop_touching(node.link)
                asking: list[Command] = [(b"ASKING",)] * bool(node.open_slots)
                kind = node.link.ask(*asking, (b"TYPE", self.key))[-1]
                if kind != b"none" and not (isinstance(kind, ErrorReply) and kind.code == "ASK"):
                    self.collection = self._collection(kind)
                    size = node.link.ask(*asking, (self.collection.size, self.key))[-1]
                    self._size = size if isinstance(size, int) else None
                    return
        except UnavailableError as error:
            raise FailedError(f"cannot look at {show(self.key)}: {error}") from None
        if not holders:
            raise FailedError(f"the primary that holds {show(self.key)} cannot be reached")
        session.note(f"There is no key {show(self.key)} in db {session.topology.access.db}.")

    def _collection(self, kind: Reply) -> Collection:
        if isinstance(kind, ErrorReply):
            raise FailedError(f"cannot look at {show(self.key)}: {kind}")
        if kind not in self._types:
            fitting = " or ".join(map(bytes.decode, self._types))
            raise RefusedError(f"{show(self.key)} is a {show(kind)}; this takes a {fitting}")
        return _COLLECTIONS[kind]

    def source(self, channel: Channel, walk: Walk) -> Source:
        if not self.collection or not walk.slots:
            return KnownNames([])
        return MemberWalk(self, self.collection, channel, walk.cursor)

    def sight(self, session: Session, deadline: float) -> Sighting:
        walked = looking.walk_briefly(session, self, (deadline - time.monotonic()) * 0.4)
        return replace(walked, examined=int(walked.fraction * (self._size or 0)), total=self._size)

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        everything = Members(self.key, Selection())
        everything.collection = self.collection
        sample = looking.walk_briefly(session, everything, 0.3, at_most=2000).weights
        return hints.near_misses(self.selection, list(sample))

    def __str__(self) -> str:
        return f"{self.selection}, in {show(self.key)}"
