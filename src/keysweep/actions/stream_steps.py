"""A big stream as the steps that build it again. lua/big_write.lua runs them.

XCLAIM makes only an entry that exists pending. So the steps go in the order of the ids, and an id
that is pending, although its entry has been deleted, has an entry for a moment.
"""

from collections import defaultdict
from collections.abc import Iterator

from keysweep.client.link import Reply
from keysweep.client.probes import fields_of
from keysweep.storage.backup_format import encode_piece

MOST_FIELDS = 3500  # Lua cannot give XADD 8,000 arguments
_ID_COUNT = 1 << 128


def id_text(number: int) -> bytes:
    return b"%d-%d" % divmod(number, 1 << 64)


def _id_number(text: bytes) -> int:
    ms, sequence = text.split(b"-")
    return int(ms) << 64 | int(sequence)


class StreamSteps:
    def __init__(self, info: Reply) -> None:
        """`info` is the reply to XINFO STREAM FULL."""
        self._stream = fields_of(info)
        self._groups = {each[b"name"]: each for each in map(fields_of, self._stream[b"groups"])}
        self.pending_groups = [name for name, each in self._groups.items() if each[b"pel-count"]]
        self.pending = sum(each[b"pel-count"] for each in self._groups.values())
        self.has_idempotent_ids = bool(self._stream.get(b"iids-tracked"))  # only DUMP shows them

    def of_page(self, start: int, reply: Reply) -> tuple[int, list[bytes]]:
        """The id to go on from, or 0 at the end, and the steps for a reply of lua/big_read.lua."""
        last, entries, pending, now_ms = reply
        end = _ID_COUNT if last == b"+" else _id_number(last) + 1
        steps = [] if start else list(self._opening())
        steps += _merged(entries, dict(zip(self.pending_groups, pending, strict=True)), end, now_ms)
        steps += self._closing() if end == _ID_COUNT else ()
        return end % _ID_COUNT, list(map(encode_piece, steps))

    def _opening(self) -> Iterator[list[bytes]]:
        for name, group in self._groups.items():
            yield [b"g", name]
            yield from ([b"c", name, fields_of(each)[b"name"]] for each in group[b"consumers"])

    def _closing(self) -> Iterator[list[bytes]]:
        """Redis 6.2 has no counters. A group's comes last, since it cannot exceed the stream's."""
        stream = self._stream
        added, deleted = stream.get(b"entries-added", 0), stream.get(b"max-deleted-entry-id")
        yield [b"s", stream[b"last-generated-id"], *((b"%d" % added, deleted) if deleted else ())]
        for name, group in self._groups.items():
            read = -1 if group.get(b"entries-read") is None else group[b"entries-read"]
            yield [b"r", name, group[b"last-delivered-id"], b"%d" % read]


def _merged(
    entries: Reply, pending: dict[bytes, Reply], end: int, now_ms: int
) -> list[list[bytes]]:
    added = {id: [b"e", id, *fields] for id, fields in entries}
    claims: dict[bytes, list[list[bytes]]] = defaultdict(list)
    for group, rows in pending.items():
        for id, consumer, idle_ms, deliveries in rows:
            since = b"" if idle_ms < 0 and not consumer else b"%d" % (now_ms - idle_ms)  # by XNACK
            if _id_number(id) < end:
                claims[id].append([b"p", id, group, consumer, since, b"%d" % deliveries])
    if not claims:
        return list(added.values())
    steps = []
    for id in sorted(added.keys() | claims.keys(), key=_id_number):
        if id in added:
            steps += [added[id], *claims[id]]
        else:
            steps += [[b"e", id, b"", b""], *claims[id], [b"d", id]]
    return steps
