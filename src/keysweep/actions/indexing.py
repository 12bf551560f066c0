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
are on disk before it is removed. A member with several keys is first left out if any of them is
found, on whichever shard.
"""

from dataclasses import dataclass

from keysweep.actions import Action, Outcome, all_held, held
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.client.scripts import script
from keysweep.keys.conditions import Listing
from keysweep.keys.key_template import APP_MARK, Templates
from keysweep.keys.slots import slot_of, slots_of
from keysweep.storage.backup_format import entry_payload, read_entry
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.key_sets import SeenKeys

_MEMBER_BYTES = 128


@dataclass(frozen=True)
class Index:
    listing: Listing
    templates: Templates  # the actions get keys, and these give their members
    backup: BackupWriter | None = None
    # In a cluster:
    removed: SeenKeys | None = None  # it notes the keys whose members go
    kept: SeenKeys | None = None  # members that have several keys, of which one was found

    @property
    def key(self) -> bytes:
        return self.listing.key

    @property
    def is_sorted(self) -> bool:
        return self.listing.is_sorted

    @property
    def removal(self) -> bytes:
        return b"ZREM" if self.is_sorted else b"SREM"

    def removal_if_absent(self, keys: list[bytes], *, has_scores: bool) -> Command:
        """Of the members of those keys. The script must be able to reach all their other keys."""
        members = dict(zip(self.templates.ids_of(keys), keys, strict=True))
        scores = [held(key).payload for key in members.values()] if has_scores else []
        declared = [self.key, *self.templates.keys_of(list(members))]
        settings = (self.removal, len(self.templates.each), len(members))
        return (b"EVAL", script("unindex"), len(declared), *declared, *settings, *members, *scores)

    def scored_members(self, keys: list[bytes]) -> list[bytes]:
        pairs = zip(all_held(keys), self.templates.ids_of(keys), strict=True)
        return [each for key, member in pairs for each in (key.payload, member)]


def unindexing_at_once(index: Index) -> list[Action]:
    """On one server, these follow each batch of deletes."""
    actions: list[Action] = [_UnindexIfAbsent(index)]
    if index.backup:
        actions.insert(0, _SaveEntries(index))
    if index.backup or index.listing.scores:
        actions.insert(0, _ReadEntries(index))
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
        """Those whose members have all their keys in the index's own slot, and the others."""
        near: list[bytes] = []
        far: list[bytes] = []
        home, templates = slot_of(self._index.key), self._index.templates
        if home not in (slots := slots_of(keys)):
            return near, keys
        for key, slot in zip(keys, slots, strict=True):
            all_keys = templates.keys_of(templates.ids_of([key])) if slot == home else []
            (near if all_keys and set(slots_of(all_keys)) == {home} else far).append(key)
        return near, far


class _Removing(_OnIndex):
    def __init__(self, index: Index, runs_on: Node | None = None) -> None:
        super().__init__(index, runs_on)
        self.sync = index.backup.sync if index.backup else None


class _ReadEntries(_OnIndex):
    writes = False

    def commands(self, keys: list[bytes]) -> list[Command]:
        index, members = self._index, [APP_MARK, *self._index.templates.ids_of(keys)]
        if index.backup:
            reading = b"ZMSCORE" if index.is_sorted else b"SMISMEMBER"
            return [(b"EVAL", script("index_entries"), 1, index.key, reading, *members)]
        return [(b"ZMSCORE", index.key, *members)] if index.is_sorted else []

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if not replies:
            return Outcome(onward=keys)
        reply: list[Reply] = replies[0] if self._index.backup else [-1, *replies[0]]
        expires_at_ms, mark, *answers = reply
        outcome = Outcome()
        for key, answer in zip(all_held(keys), answers, strict=True):
            is_far = mark and self.runs_on and slot_of(key) != slot_of(self._index.key)
            is_left_to_app = is_far and self._index.is_sorted and is_announced(answer or b"0", mark)
            if self._index.listing.has(answer) and not is_left_to_app:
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
        index, template_of = self._index, self._index.templates.template_of
        assert index.backup
        entries = [
            (key, entry_payload(index.key, key.payload, template_of(key)), key.expires_at_ms, 0)
            for key in map(held, keys)
        ]
        index.backup.add(entries)
        return Outcome(onward=keys)


class _UnindexIfAbsent(_Removing):
    def commands(self, keys: list[bytes]) -> list[Command]:
        index = self._index
        return [
            index.removal_if_absent(keys, has_scores=bool(index.backup or index.listing.scores))
        ]


class _KeepDoubtful(_Local):
    def __init__(self, index: Index, importing: int) -> None:
        super().__init__(index)
        self._importing = importing

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if self._importing:  # the key of a half-moved slot may still be on the other node
            keys = [key for key in keys if not self._importing >> slot_of(key) & 1]
        if self._index.kept:
            members = self._index.templates.ids_of(keys)
            kept = self._index.kept.repeats(members)
            keys = [key for key, member in zip(keys, members, strict=True) if member not in kept]
        return Outcome(onward=keys)


def is_announced(score: bytes, mark: bytes | None) -> bool:
    """`keysweep.app` enters a member before its key, and prunes it itself: see app/writing.py.

    `mark` is the score of APP_MARK in the same sorted set, read at the same moment.
    """
    return mark is not None and float(score) % 1 == 0.5


class _Find(_OnIndex):
    writes = False
    goes_by_slot = True
    commands_per_key = 1

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"EXISTS", key) for key in keys]

    def packed(self, keys: list[bytes]) -> bytes:
        return b"".join([b"*2\r\n$6\r\nEXISTS\r\n$%d\r\n%b\r\n" % (len(key), key) for key in keys])


class _FindAbsent(_Find):
    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=[key for key, n in zip(keys, replies, strict=True) if n == 0])


class _Unindex(_Removing):
    def commands(self, keys: list[bytes]) -> list[Command]:
        index, (near, far) = self._index, self._split(keys)
        if index.removed:
            index.removed.fresh(index.templates.keys_of(index.templates.ids_of(keys)))
        commands = [index.removal_if_absent(near, has_scores=True)] if near else []
        if far and index.is_sorted:
            scored = index.scored_members(far)
            commands.append((b"EVAL", script("unindex_unchanged"), 1, index.key, *scored))
        elif far:
            commands.append((b"SREM", index.key, *index.templates.ids_of(far)))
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
            return [(b"SADD", self._index.key, *self._index.templates.ids_of(keys))]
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
