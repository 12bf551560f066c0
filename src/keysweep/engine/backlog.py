"""The keys that a worker holds, by the action that each waits for, and cutting them into batches.

A key counts against --rate and --max-keys from when it enters the first action until it leaves the
last. Where the work is inside keys, their entries count instead, while they are in a batch.
This file sends nothing and reads no clock.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import cast

from keysweep.actions import Action, Branch, InPieces, OnEntries, Outcome, Part, sizes_of
from keysweep.client.link import Command, Reply
from keysweep.pace.batch_size import MAX_SIZE
from keysweep.pace.settings import Quota

PAGE = "page"  # the kind of a batch that fetches keys
_SINGLY_UNITS = 4  # a command for each key costs about this many times more
_LEAST_ENTRIES = 16
_SYNC_EVERY_S = 0.1  # one fsync serves all that was saved in this time


@dataclass(slots=True)
class Batch:
    """Keys on their way through one action, or a request for the source's next page."""

    # From the backlog:
    action: Action | None  # None for a page
    kind: str  # batches of one kind are sized from each other's cost
    units: int  # its size, in ordinary keys
    keys: list[bytes] = field(default_factory=list)
    is_singly: bool = False  # each key has its own command, since they were refused together
    is_repeat: bool = False  # its keys have all been counted before
    growth_bytes: int = 0
    granted: int = 0  # the entries that it has taken from the quota
    # From the router:
    commands: list[Command] = field(default_factory=list)
    packed: bytes = b""
    replies_due: int = 0
    groups: list[tuple[list[bytes], slice]] = field(default_factory=list)  # keys, their commands
    # From the connection:
    replies: list[Reply] = field(default_factory=list)
    # From the router again, for the keys that got no answer:
    retry_singly: list[bytes] = field(default_factory=list)
    turned_away: list[bytes] = field(default_factory=list)  # before anything was done to them
    failed: Counter[str] | None = None
    moved_slots: int = 0
    error: Exception | None = None  # to be raised once the rest is counted


@dataclass
class _Queue:
    action: Action
    keys: list[bytes] = field(default_factory=list)
    singly: list[bytes] = field(default_factory=list)
    unsynced: list[bytes] = field(default_factory=list)  # until `action.sync` has been called
    unsynced_since: float = 0.0
    # The big key in hand stays first in the queue of an InPieces while its pieces are in flight.
    pieces_out: int = 0
    are_pieces_stale: bool = False  # their key has left the queue

    def __len__(self) -> int:
        return len(self.keys) + len(self.singly) + len(self.unsynced)

    def add(self, keys: Sequence[bytes], now: float) -> None:
        if not self.unsynced:
            self.unsynced_since = now
        (self.unsynced if self.action.sync else self.keys).extend(keys)

    def end_piece(self, batch: Batch, *, has_left: bool) -> None:
        self.pieces_out, self.are_pieces_stale = self.pieces_out - 1, has_left
        if has_left:
            del self.keys[: len(batch.keys)]

    def take_all(self) -> list[bytes]:
        keys = [*self.keys, *self.singly, *self.unsynced]
        self.keys, self.singly, self.unsynced = [], [], []
        return keys


def _keep_together(id_of: Callable[[bytes], bytes], keys: list[bytes], outcome: Outcome) -> None:
    """A key that starts again takes the other keys of its id along, in their order."""
    ids = set(map(id_of, outcome.again))
    staying = {key: key for key in (*outcome.again, *outcome.onward) if id_of(key) in ids}
    outcome.again = [staying[key] for key in keys if key in staying]
    outcome.onward = [key for key in outcome.onward if key not in staying]


class Backlog:
    def __init__(
        self,
        actions: list[Action],
        quota: Quota,
        fitting: Callable[[Action], int],
        counted_before: Callable[[list[bytes]], set[bytes]],
        id_of: Callable[[bytes], bytes] | None = None,
    ) -> None:
        """`fitting` says how many units the action's next batch may have.

        Neighbours with the same `id_of` stay in one batch.
        """
        self._id_of = id_of
        self.selected: list[bytes] = []  # waiting for the quota
        self.is_held_by_rate = False
        self._queues = [_Queue(action) for action in actions]
        self._last_first = self._queues[::-1]
        self._queue_of = {id(queue.action): queue for queue in self._queues}
        self._next_of: dict[int, _Queue] = {}
        self._first: dict[Branch | None, _Queue] = {}
        self._in_pieces: dict[Branch | None, _Queue] = {}
        self._follow_up: dict[Branch | None, _Queue] = {}
        after: dict[Branch | None, _Queue] = {}
        for queue in self._last_first:
            action, branch = queue.action, queue.action.branch
            if isinstance(action, OnEntries):
                continue
            self._first[branch] = queue
            if action.is_follow_up:
                self._follow_up[branch] = queue
            if isinstance(action, InPieces):
                self._in_pieces[branch] = queue
                continue
            if branch in after:
                self._next_of[id(action)] = after[branch]
            after[branch] = queue
        self._synced = [queue for queue in self._queues if queue.action.sync]
        self._first_sending = next((action for action in actions if action.sends), None)
        self._quota = quota
        self._fitting = fitting
        self._counted_before = counted_before
        self._charged = 0

    @property
    def is_empty(self) -> bool:
        return not self.selected and not any(self._queues)

    @property
    def count(self) -> int:
        """Of the keys that have yet to leave the last action, those in a batch included."""
        in_parts = (q.keys for q in self._queues if isinstance(q.action, OnEntries))
        return len(self.selected) + self._charged + sum(map(len, in_parts))

    def waiting(self, *, with_follow_ups: bool = False) -> Iterator[bytes]:
        """The keys whose change has yet to be made, apart from those in a batch."""
        queues = [q for q in self._queues if with_follow_ups or not q.action.is_follow_up]
        return chain(self.selected, *(chain(q.keys, q.singly, q.unsynced) for q in queues))

    def full_batch(self) -> int:
        """How many new keys are worth a batch."""
        return self._fitting(self._first_sending) if self._first_sending else 1

    def is_sync_due(self, now: float) -> bool:
        return any(q.unsynced and now > q.unsynced_since + _SYNC_EVERY_S for q in self._synced)

    def next_batch(self, now: float, *, admits: bool, is_stopping: bool = False) -> Batch | None:
        """Work that is further along goes first, so that little is ever held.

        `admits` lets new keys in. While stopping, only follow-ups go on.
        """
        is_held_back = False  # then only keys go on, since they hold some of the quota
        for queue in self._last_first:
            if is_stopping and not queue.action.is_follow_up:
                continue
            if queue.unsynced and (is_stopping or now > queue.unsynced_since + _SYNC_EVERY_S):
                self.sync()
            if queue is self._in_pieces.get(queue.action.branch):
                if queue.keys and (batch := self._cut_piece(queue)):
                    return batch
            elif isinstance(queue.action, OnEntries):
                if (queue.singly or queue.keys) and not is_held_back:
                    if batch := self._cut_entries(queue, queue.action, now):
                        return batch
                    is_held_back, admits = True, False
            elif queue.singly or queue.keys:
                is_held = queue.keys and not queue.action.passable(queue.keys)
                return None if is_held else self._cut(queue)
        return (
            self._cut(self._queues[0]) if admits and not is_stopping and self._admit(now) else None
        )

    def sync(self) -> bool:
        """Release the keys that wait for their backup to be on disk. Says if there were any."""
        waiting = [queue for queue in self._queues if queue.unsynced]
        for queue in waiting:
            assert queue.action.sync
            queue.action.sync()
            queue.keys += queue.unsynced
            queue.unsynced = []
        return bool(waiting)

    def _admit(self, now: float) -> bool:
        first, wanted = self._queues[0], len(self.selected)
        if first.action.sends:
            wanted = min(wanted, self._fitting(first.action))
        granted = self._quota.take(wanted, now, partial(self._round_up, self.selected))
        self.is_held_by_rate = granted < wanted
        self._charged += granted
        first.keys += self.selected[:granted]
        del self.selected[:granted]
        return granted > 0

    def _round_up(self, keys: list[bytes], count: int) -> int:
        id_of = self._id_of
        while id_of and 0 < count < len(keys) and id_of(keys[count]) == id_of(keys[count - 1]):
            count += 1
        return count

    def _cut(self, queue: _Queue) -> Batch:
        action, is_singly = queue.action, bool(queue.singly)
        waiting, each = (queue.singly, _SINGLY_UNITS) if is_singly else (queue.keys, 1)
        fitting = self._fitting(action) if action.sends else action.passable(waiting) * each
        if (
            action.sends
            and action.is_perishable
            and (after := self._next_of.get(id(action))) is not None
        ):
            fitting = min(fitting, self._fitting(after.action))  # so that no answer waits for long
        keys = waiting[: self._round_up(waiting, max(1, fitting // each))]
        repeats = set() if action.is_follow_up else self._counted_before(keys)
        if repeats:  # they go in a batch of their own, since its reply may be only a sum
            waiting[: len(keys)] = sorted(keys, key=lambda key: key not in repeats)
            keys = [key for key in keys if key in repeats]
        units = len(keys) * each
        if (per_unit := action.bytes_per_unit) and (sizes := sizes_of(keys)):
            totals = list(accumulate([each + size // per_unit for size in sizes]))
            del keys[self._round_up(keys, max(1, bisect_right(totals, fitting))) :]
            units = totals[len(keys) - 1]
        del waiting[: len(keys)]
        growth_bytes = action.growth_bytes(keys)
        return Batch(action, action.kind, units, keys, is_singly, bool(repeats), growth_bytes)

    def _cut_entries(self, queue: _Queue, action: OnEntries, now: float) -> Batch | None:
        is_singly, waiting = bool(queue.singly), queue.singly or queue.keys
        # A batch that is nearly all overhead would make entries look expensive, and stay as small.
        least = 2 * action.units_per_key + _LEAST_ENTRIES
        entries = fitting = max(self._fitting(action), least) if action.sends else MAX_SIZE**2
        granted = 0
        if action.is_limited:
            entries = granted = self._quota.take(fitting, now)
            self._charged, self.is_held_by_rate = self._charged + granted, granted < fitting
            if not granted:
                return None
        count, units = action.plan(cast(list[Part], waiting), fitting, entries)
        keys, waiting[:count] = waiting[:count], []
        growth_bytes = action.growth_bytes(keys)
        return Batch(action, action.kind, units, keys, is_singly, False, growth_bytes, granted)

    def _cut_piece(self, queue: _Queue) -> Batch | None:
        action = queue.action
        assert isinstance(action, InPieces)
        keys = queue.keys[: self._round_up(queue.keys, 1) if action.takes_whole_ids else 1]
        if queue.pieces_out and (queue.are_pieces_stale or not action.can_plan_ahead):
            return None
        queue.pieces_out, queue.are_pieces_stale = queue.pieces_out + 1, False
        units = action.plan(keys[0], self._fitting(action))
        is_repeat, growth_bytes = bool(self._counted_before(keys)), action.growth_bytes(keys)
        return Batch(action, action.kind, units, keys, False, is_repeat, growth_bytes)

    def drop_if_stale(self, batch: Batch) -> bool:
        """Whether this is a piece of a key that has since failed or started again."""
        queue = self._queue_of[id(batch.action)]
        queue.pieces_out -= queue.are_pieces_stale
        return queue.are_pieces_stale

    def lose(self, batch: Batch) -> None:
        """Its reply will never come, so its keys count against the limits."""
        if isinstance(batch.action, InPieces):
            self._queue_of[id(batch.action)].end_piece(batch, has_left=True)
        charged = batch.granted if isinstance(batch.action, OnEntries) else len(batch.keys)
        self.discharge(charged, charged)

    def pass_on(self, batch: Batch, outcome: Outcome, now: float) -> None:
        assert batch.action
        queue, branch = self._queue_of[id(batch.action)], batch.action.branch
        queue.singly += batch.retry_singly
        for action, parts in outcome.parts.items():
            self._queue_of[id(action)].add(parts, now)
        if isinstance(batch.action, OnEntries):
            self.discharge(batch.granted, outcome.changed + outcome.listed if batch.granted else 0)
            return
        if self._id_of and outcome.again and outcome.onward:
            _keep_together(self._id_of, batch.keys, outcome)
        self._first[branch].keys += outcome.again
        staying = len(batch.retry_singly) + len(outcome.again) + len(outcome.in_pieces)
        if isinstance(batch.action, InPieces):
            queue.end_piece(batch, has_left=not outcome.in_pieces)
        elif branch in self._in_pieces:
            self._in_pieces[branch].keys += outcome.in_pieces
        if branch in self._follow_up:
            self._follow_up[branch].keys += outcome.absent
        for other, keys in outcome.branched.items():
            self._first[other].add(keys, now)
            staying += len(keys)
        following = self._next_of.get(id(batch.action))
        if following is not None and outcome.onward:
            following.add(outcome.onward, now)
            if not following.action.is_follow_up:
                staying += len(outcome.onward)
        if not batch.action.is_follow_up:
            skipped = 0 if batch.is_repeat else sum(outcome.skipped.values())
            self.discharge(len(batch.keys) - staying, outcome.changed + outcome.listed, skipped)

    def put_back(self, batch: Batch) -> None:
        """It was not sent after all."""
        if isinstance(batch.action, InPieces):
            self._queue_of[id(batch.action)].pieces_out -= 1
        else:
            self._queue_of[id(batch.action)].keys[:0] = batch.keys
            self.discharge(batch.granted, 0)

    def discharge(self, keys: int, used: int, skipped: int = 0) -> None:
        """That many keys have left, and `used` of them count against the limits."""
        self._charged -= keys
        self._quota.settle(keys, used, skipped)

    def start_again(self) -> None:
        """Every key that has not been changed yet goes back to the first action."""
        for queue in self._queues[1:]:
            if not (queue.action.is_follow_up or isinstance(queue.action, OnEntries)):
                keys = queue.take_all()
                queue.action.release(keys)
                self._queues[0].keys += keys

    def abandon(self) -> None:
        """What is still held lies after the cursor, and will be fetched again."""
        self.discharge(self._charged, 0)
        for queue in self._queues:
            queue.action.release(queue.take_all())
