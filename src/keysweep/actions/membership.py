"""A key of an index changes only while the index lists it.

Where one script can reach both, lua/conditions.lua checks that. Elsewhere the index is asked just
before each batch of changes, and after the wait for its backup. A key can still leave the index in
that last round trip. So its digest is taken first, and the change requires the same digest.
That goes for all the keys of its id, selected or not: the application may write any of them.

A big value has no digest, and reading a hash table can alter its DUMP, by a step of its rehashing.
So where digests do not agree, WATCH decides. That is exact, but takes one id at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, groupby, islice
from operator import itemgetter

from keysweep.actions import Action, Held, InPieces, Outcome, Scripted, all_held, digests_of, held
from keysweep.actions.saving import (
    BYTES_PER_UNIT,
    DUMP_S_PER_BYTE,
    MAX_TRIES,
    UnlinkSaved,
    latency_setting,
    may_dump,
)
from keysweep.actions.saving_pieces import transaction_answer, transaction_refused
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import may_run, stop_touching
from keysweep.client.scripts import script
from keysweep.client.topology import Topology
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import LEFT_INDEX, Conditions, Listing
from keysweep.keys.key_template import Templates
from keysweep.keys.slots import slot_of
from keysweep.spec import options as opt
from keysweep.spec.spelling import call
from keysweep.storage.key_sets import SeenKeys
from keysweep.text import show

# A digest takes up to 25 ns for each byte, and shares --max-latency with the rest of its batch.
_DIGEST_S_PER_BYTE = 100e-9
_IN_USE = (
    f"still in the index, but another client wrote them during each of {MAX_TRIES} tries; "
    "run it again once those writes have stopped"
)
_CANNOT_WATCH = (
    "big or just written, so their change needs WATCH, MULTI and EXEC; "
    "allow them (+watch +multi +exec)"
)

IsListed = Callable[[bytes], bool]
# The actions of a change. A big value goes its own way, and must ask for itself.
Changing = Callable[[Conditions, IsListed], list[Action]]


def no_need_to_ask(key: bytes) -> bool:
    return True


@dataclass
class Membership:
    """That of one command, in one database."""

    index: Listing
    topology: Topology
    some_keys: list[bytes]
    # Members that this run has taken out. A restart can bring back their keys, which must go.
    removed: SeenKeys
    slots: set[int]  # those of all the keys, if that is known
    max_latency_s: float
    compares: bool  # whether a change that cannot reach the index is given each key's digest

    def admit(self, node: Node) -> None:
        if not may_run(node.link, self.index.lookup, b"member"):
            name = self.index.lookup.decode()
            raise RefusedError(
                f"{opt.INDEX} needs {name}, to see that a key is still listed when it changes, and "
                f"{node.address} denies it; allow it (+{name.lower()})"
            )
        if self.compares and not self._is_within_reach(node) and not may_dump(node):
            raise RefusedError(
                f"across slots, or if the user may only read the index, {opt.INDEX} needs DUMP and "
                "MEMORY USAGE, to see that a key has not been written since the index was read. "
                f"{node.address} denies or lacks them; allow them (+dump +memory|usage). If no key "
                f"can leave the index, you can also list the keys with {call('scan')}, and give "
                f"that list to {opt.KEYS_FROM}"
            )

    def require_writable(self, node: Node) -> None:
        (reply,) = node.link.ask((b"EVAL", b"return 1", 1, self.index.key))
        if isinstance(reply, ErrorReply) and reply.denies_key:
            raise RefusedError(
                f"a delete takes each key's member out of the index, but {node.address} does not "
                f"let this user write to {show(self.index.key)}. Nothing was changed. Allow that, "
                f"or use {opt.ID_PATTERN}, which leaves the index as it is"
            )

    def guarded(self, node: Node, conditions: Conditions, change: Changing) -> list[Action]:
        if self._is_within_reach(node):
            return change(replace(conditions, listed_in=self.index), no_need_to_ask)
        is_listed = partial(self._is_listed, node)
        actions = change(replace(conditions, is_compared=self.compares), is_listed)
        at = next(at for at, action in enumerate(actions) if action.writes)
        if self.compares:
            changing = actions[at]
            assert isinstance(changing, Scripted)
            actions[at : at + 1] = _IfUnwritten(self, changing), _UnderWatch(changing, is_listed)
        digests = _TakeDigests(self, conditions)
        # A backup compares the keys that it has saved, but an id may have others.
        is_saved = isinstance(actions[at], UnlinkSaved) and conditions.idle_over is None
        takes_digests = self.compares or (is_saved and digests.templates)
        actions.insert(at, _StillListed(self, self._holder(node, "members"), actions[at]))
        return [digests, *actions] if takes_digests else actions

    def _is_within_reach(self, node: Node) -> bool:
        """Not across slots or in a migration, nor for a user who may only read the index."""
        index, keys, slot = self.index.key, self.some_keys, slot_of(self.index.key)
        if node.myself and (self.slots != {slot} or node.open_slots >> slot & 1):
            return False
        alone, together = node.link.ask(
            (b"EVAL", b"return 1", 1, index), (b"EVAL", b"return 1", len(keys) + 1, index, *keys)
        )
        is_denied = isinstance(alone, ErrorReply) and alone.denies_key
        return not (
            is_denied or (isinstance(together, ErrorReply) and together.code == "CROSSSLOT")
        )

    def _holder(self, node: Node, purpose: str) -> Node:
        name = f"{node.id} index {purpose}"
        holder = self.topology.inspect_owner(name, slot_of(self.index.key), node)
        stop_touching(holder.link)
        return holder

    def _is_listed(self, node: Node, key: bytes) -> bool:
        """On a connection of its own, since the others may have replies due."""
        holder = self._holder(node, "big values")
        (reply,) = holder.link.ask(self.lookup([key]))
        if isinstance(reply, ErrorReply):
            kind = UnavailableError if reply.is_temporary or reply.is_redirect else FailedError
            raise kind(f"{holder.address} does not show the members of the index: {reply}")
        return not self.missing([key], reply)

    def lookup(self, keys: list[bytes]) -> Command:
        return (self.index.lookup, self.index.key, *self.index.naming.ids_of(keys))

    def missing(self, keys: list[bytes], answers: list[Reply]) -> set[bytes]:
        left = [key for key, each in zip(keys, answers, strict=True) if not self.index.has(each)]
        if not left:
            return set()
        self.removed.expect_repeats()
        return set(left) - self.removed.repeats(left)


class WithinScores(Action):
    """Takes members of the index, and passes on those whose scores select them."""

    goes_by_slot = False

    def __init__(self, index: Listing) -> None:
        self._index = index

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(self._index.lookup, self._index.key, *keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=list(compress(keys, map(self._index.has, chain(*replies)))))


def _too_big_to_compare(size: int) -> str:
    return (
        "of ids with a value that is too big to check for writes during a backup; "
        f"{opt.MAX_LATENCY} {latency_setting(1.5 * size * DUMP_S_PER_BYTE)} would take them"
    )


class _TakeDigests(Scripted):
    """A value over its key's `room` is tried again with its size known, in a smaller batch."""

    bytes_per_unit = BYTES_PER_UNIT
    needs_primary = is_perishable = True

    def __init__(self, membership: Membership, conditions: Conditions) -> None:
        naming = membership.index.naming
        self.templates = naming if isinstance(naming, Templates) and naming.each[1:] else None
        super().__init__(script("digest"), Conditions() if self.templates else conditions)
        self._can_watch = membership.compares
        s_per_byte = _DIGEST_S_PER_BYTE if self._can_watch else DUMP_S_PER_BYTE
        self._largest = int(membership.max_latency_s / s_per_byte)

    def _by_id(self, keys: list[bytes]) -> Iterator[tuple[list[Held], list[bytes], int]]:
        """An id's keys among these, all its keys in their slot, and their room."""
        if not self.templates:
            yield from (([key], [bytes(key)], key.room) for key in all_held(keys))
            return
        id_of = self.templates.id_of
        for (id, slot), group in groupby(all_held(keys), lambda key: (id_of(key), slot_of(key))):
            own = list(group)
            every = [key for key in self.templates.keys_of([id]) if slot_of(key) == slot]
            yield own, every, max(key.room for key in own)

    def commands(self, keys: list[bytes]) -> list[Command]:
        rooms = [(key, room) for _, every, room in self._by_id(keys) for key in every]
        return [(*self.evaluation([key for key, _ in rooms]), *(room for _, room in rooms))]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, answers = Outcome(), chain.from_iterable(replies)
        for own, every, room in self._by_id(keys):
            found = dict(zip(map(bytes, every), islice(answers, len(every)), strict=True))
            sizes = [size for _, size, _ in found.values() if room < size <= self._largest]
            present = {key: size for key, (sha, size, _) in found.items() if sha != b"g"}
            biggest = max(present.values(), default=0)
            if biggest > self._largest and len(present) > 1 and not self._can_watch:
                staying = sum(key in present for key in own)
                outcome.failed[_too_big_to_compare(biggest)] += staying
                outcome.gone += len(own) - staying
                continue
            digests = {key: b"%d %b %d" % (room, sha, ttl) for key, (sha, _, ttl) in found.items()}
            for key in own:
                key.digests = digests
                if sizes:
                    key.size, key.room = sum(sizes) // len(own), min(2 * max(sizes), self._largest)
            (outcome.again if sizes else outcome.onward).extend(own)
        return outcome


class _IfUnwritten(Action):
    """A change whose script answers with a letter for each key, and x if its digest differs."""

    writes = True
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, membership: Membership, change: Scripted) -> None:
        self._naming, self._change = membership.index.naming, change
        self.sync = change.sync

    def commands(self, keys: list[bytes]) -> list[Command]:
        ids = groupby(zip(self._naming.ids_of(keys), keys, strict=True), itemgetter(0))
        return [
            self._change.evaluation(keys, [digests_of(key for _, key in own) for _, own in ids])
        ]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies)
        differ = [letter == ord("x") for letter in letters]
        same = [key for key, differs in zip(keys, differ, strict=True) if not differs]
        outcome = self._change.settle(same, [letters.replace(b"x", b"")])
        outcome.in_pieces += compress(keys, differ)
        return outcome

    def release(self, keys: list[bytes]) -> None:
        self._change.release(keys)

    def growth_bytes(self, keys: list[bytes]) -> int:
        return self._change.growth_bytes(keys)


class _UnderWatch(InPieces):
    """WATCH an id's keys, read the index, and change them in a transaction."""

    writes = needs_primary = may_block = takes_whole_ids = True

    def __init__(self, change: Scripted, is_listed: IsListed) -> None:
        self._change, self._is_listed = change, is_listed
        self._watched: list[bytes] = []
        self._count = 0  # of the keys in the last batch

    def plan(self, key: bytes, units: int) -> int:
        return 1

    def commands(self, keys: list[bytes]) -> list[Command]:
        self._count = len(keys)
        if keys == self._watched:
            return [(b"MULTI",), self._change.evaluation(keys), (b"EXEC",)]
        self._watched = []
        # The empty transaction ends any earlier WATCH, and shows that one is allowed.
        return [(b"MULTI",), (b"EXEC",), (b"WATCH", *{*keys, *digests_of(keys)})]

    def expects(self, error: ErrorReply) -> bool:
        """The router would try several keys one by one, but they must stay together."""
        return self._count > 1 or not (error.is_redirect or error.denies_key)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        was_watched, self._watched = self._watched, []
        if not keys:
            return Outcome()
        if not was_watched:
            outcome = self._after_watch(keys, replies)
        elif (answer := transaction_answer(replies)) is None:
            held(keys[0]).tries += 1
            outcome = Outcome(in_pieces=keys)
        elif isinstance(answer, ErrorReply):
            outcome = transaction_refused(answer, len(keys))
        else:
            return self._change.settle(keys, [answer])
        if not outcome.in_pieces:
            self.release(keys)
        return outcome

    def _after_watch(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        errors = [reply for reply in replies if isinstance(reply, ErrorReply)]
        for error in errors:
            if error.is_temporary or error.is_redirect or error.code == "OOM":
                return transaction_refused(error, len(keys))
        if not self._is_listed(keys[0]):
            return Outcome(skipped={LEFT_INDEX: len(keys)})
        if errors or held(keys[0]).tries >= MAX_TRIES:
            return Outcome(failed={_CANNOT_WATCH if errors else _IN_USE: len(keys)})
        self._watched = keys
        return Outcome(in_pieces=keys)

    def clean_up(self) -> list[Command]:
        """A WATCH must not outlast the run, since the connection may be the caller's."""
        return [(b"MULTI",), (b"EXEC",)] if self._count else []

    def release(self, keys: list[bytes]) -> None:
        self._watched = []
        self._change.release(keys)


class _StillListed(Action):
    goes_by_slot = False
    is_perishable = True

    def __init__(self, membership: Membership, holder: Node, change: Action) -> None:
        self._membership = membership
        self._change = change
        self.runs_on = holder
        self.sync, change.sync = change.sync, None

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [self._membership.lookup(keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        missing = self._membership.missing(keys, replies[0] if replies else [])
        if not missing:
            return Outcome(onward=keys)
        self.release([key for key in keys if key in missing])
        onward = [key for key in keys if key not in missing]
        return Outcome(skipped={LEFT_INDEX: len(missing)}, onward=onward)

    def release(self, keys: list[bytes]) -> None:
        self._change.release(keys)
