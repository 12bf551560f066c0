"""Trimming streams, sorted sets and lists.

Every batch works out anew what is due, in the script that removes it. So the result is exact while
other clients append and pop, and a batch is safe to repeat.
"""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any

from keysweep.actions import Action, OnEntries, Outcome, Part, Scripted
from keysweep.actions.entries import CountEntries, Entries, EntryWork, answers, as_parts, weight_of
from keysweep.actions.saving import BYTES_PER_UNIT, KEPT_CHANGING, MAX_TRIES
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.scripts import script
from keysweep.keys.ages import OldScores
from keysweep.keys.conditions import LEFT_INDEX, Conditions
from keysweep.keys.shapes import shape_of
from keysweep.storage.backup_entries import END_ENTRIES, Entry, list_entries

NO_TIMES_IN_LISTS = "lists, whose entries have no time"
NO_TIMES_IN_IDS = "streams with ids that are no times"
HELD_BACK = "a consumer group has not read or not acknowledged them"
_FREED_BYTES_PER_UNIT = 2048
# Streams and lists are freed by the node, so beside their entries a key costs much.
_UNITS_PER_KEY = {b"stream": 400, b"list": 60, b"zset": 30}
_SLACK = 200  # so that a key's last batch also takes what was appended just before it
_LONG = 5000  # entries. A preview estimates those of a longer stream
_MOST_SAVED = 10_000  # units of one key, for one fsync

_Id = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Trimming:
    """An entry goes if it is too old, or if its key is too long."""

    max_length: int | None
    keep: str | None
    before: float | None  # a Unix time
    scores: OldScores | None
    include_unacked: bool
    refused: dict[bytes, str]  # the types that it must not touch, and why

    @property
    def first_new_id(self) -> _Id | None:
        return None if self.before is None else (max(1, int(self.before * 1000)), 0)

    @cached_property
    def arguments(self) -> Command:
        """As lua/trim_due.lua reads them."""
        scores, id = self.scores, self.first_new_id
        return (
            b"" if self.max_length is None else self.max_length,
            (self.keep or "").encode(),
            *((*scores.range, *(b"%r" % at for at in scores.plausible)) if scores else [b""] * 4),
            b"%d-%d" % id if id else b"",
            int(not self.include_unacked),
        )


class _Trimmed(Entries):
    is_saved = False  # any of it, by this worker
    is_last = False  # it holds all that was due
    # One fsync serves several batches, and twice as many each time that all of them could go.
    batches = 1
    unsaved: tuple[list[Entry], ...] = ()
    # For counting a stream's entries:
    start = b"-"
    excess = going = all_held = 0
    needed: dict[bytes, _Id]  # by group
    held: Counter[bytes]
    shortest = math.inf  # its length, when it was about to be cut


def trimming(work: EntryWork, rule: Trimming, conditions: Conditions) -> list[Action]:
    """The first action takes keys of any type."""
    measure = _Measure(work, rule, conditions)
    return [measure, *measure.others]


def _id(text: bytes) -> _Id:
    ms, _, sequence = text.partition(b"-")
    return int(ms), int(sequence)


class _Measure(Scripted):
    """It also decides where a key goes after each later batch."""

    needs_primary = True
    _to_go = 0  # of a key that takes several batches

    def __init__(self, work: EntryWork, rule: Trimming, conditions: Conditions) -> None:
        super().__init__(script("trim_measure"), conditions, *rule.arguments)
        self.work, self.rule, self.writes = work, rule, not work.is_dry
        # Trimming itself makes a key smaller.
        self.later_conditions = replace(conditions, larger_than=None)
        self.count, self.walk = CountEntries(work.watch), _CountStream(self)
        self._cutting: dict[bytes, OnEntries] = {}
        self.others: list[OnEntries] = [self.walk, self.count]
        for type in () if work.is_dry else (b"stream", b"zset", b"list"):
            if work.backup and type != b"stream":
                self._cutting[type] = read = _Read(self, type)
                self.others += [read, read.cut]
            else:
                self._cutting[type] = _Cut(self, type)
                self.others.append(self._cutting[type])

    @property
    def progress(self) -> str | None:
        return f"a big key has {self._to_go:,} entries to go" if self._to_go > _LONG else None

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        work, rule, outcome = self.work, self.rule, Outcome()
        for key, answer in answers(keys, replies, Part):
            if answer == b"i":
                outcome.skipped[LEFT_INDEX] += 1
            if isinstance(answer, bytes):
                continue
            state, size, edge = answer
            type, length, due = state[:3]
            if length:
                work.watch.measured([key], length)
            if type in rule.refused:
                work.pass_over(key, rule.refused[type], outcome.failed)
            elif type == b"list" and rule.max_length is None:
                work.pass_over(key, NO_TIMES_IN_LISTS, outcome.skipped)
            elif due:
                part = _Trimmed.of(key, type, due)
                is_read = work.backup or type == b"stream"
                per_unit = BYTES_PER_UNIT if is_read else _FREED_BYTES_PER_UNIT
                part.weight = weight_of(size, length, per_unit)
                if type == b"stream" and edge and work.may_estimate and length > _LONG:
                    self.walk.estimate(part, state, _id(edge), outcome)
                    continue
                if type == b"zset" and edge:
                    oldest = rule.scores.time_of(float(edge)) if rule.scores else float(edge)
                    work.watch.stays(oldest, is_time=bool(rule.scores))
                self.route(part, state, outcome)
        return outcome

    def route(self, part: _Trimmed, state: list[Any], outcome: Outcome, slack: int = 0) -> None:
        type, _, due, *of_stream = state
        part.due, self._to_go = due + slack, due if slack and type != b"stream" else 0
        if due < 0:
            scores = self.rule.scores if type == b"zset" else None
            why = scores.why_not_times if scores else NO_TIMES_IN_IDS
            self.work.pass_over(part.key, why, outcome.skipped)
        elif not due or type != part.type:
            return
        elif of_stream and (self.work.is_dry or of_stream[0] in (id for _, id in of_stream[1])):
            outcome.parts[self.walk].append(self.walk.begin(part, state))
        elif not self.work.is_dry:
            outcome.parts[self._cutting[type]].append(part)
        elif self.work.fresh([part]):
            outcome.parts[self.count].append(part)


class _OnType(OnEntries):
    """Each type has its own, since an entry of one costs many times more than one of another."""

    needs_primary = True

    def __init__(self, measure: _Measure, type: bytes) -> None:
        self._measure, self._work, self._type = measure, measure.work, type

    @property
    def kind(self) -> str:
        return f"{super().kind} {self._type.decode()}"

    def _call(self, name: str, keys: list[bytes], *arguments: bytes | int) -> list[Command]:
        start = self._measure.later_conditions.keys_and_filters(keys, 0)
        settings = (*self._measure.rule.arguments, self._type)
        return [(b"EVAL", script(name), *start, *settings, *arguments)]


class _Cut(_OnType):
    writes = is_limited = True

    def __init__(self, measure: _Measure, type: bytes) -> None:
        super().__init__(measure, type)
        self.units_per_key = _UNITS_PER_KEY[type]

    def commands(self, keys: list[bytes]) -> list[Command]:
        allowed = [part.allowed for part in as_parts(keys, Part)]
        return self._call("trim_cut", keys, *allowed)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for part, (removed, state) in answers(keys, replies, _Trimmed):
            outcome.changed += removed
            self._work.watch.took(part.key, removed)
            self._measure.route(part, state, outcome, _SLACK)
        return outcome


class _Read(_OnType):
    def __init__(self, measure: _Measure, type: bytes) -> None:
        super().__init__(measure, type)
        self.cut = _CutSaved(measure, type, self)

    def commands(self, keys: list[bytes]) -> list[Command]:
        more = END_ENTRIES if self._type == b"list" else 0
        ranges: list[int] = []
        for part in as_parts(keys, _Trimmed):
            ranges += (sum(map(len, part.unsaved)), part.allowed + more)
        return self._call("trim_saved", keys, b"read", *ranges)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, from_head = Outcome(), self._measure.rule.keep == "tail"
        for part, (state, (expires_at_ms, read)) in answers(keys, replies, _Trimmed):
            (_, length, due), part.expires_at_ms = state, expires_at_ms
            earlier, part.unsaved = part.unsaved, ()
            start = sum(map(len, earlier))
            if due <= start:
                self._measure.route(part, state, outcome)
                continue
            length -= start
            count = min(length, part.allowed)  # with the slack, some that will soon be due
            if self._type == b"list":
                is_first = not (part.is_saved or earlier)
                entries = list_entries(read, count, length, from_head=from_head, is_first=is_first)
            else:
                entries = list(map(Entry, read[: 2 * count : 2], read[1::2]))
            batches, count = (*earlier, entries), start + count
            if count < due and len(batches) < part.batches and count * part.weight < _MOST_SAVED:
                part.unsaved, part.due = batches, due - count
                outcome.parts[self].append(part)
                continue
            part.is_saved, part.is_last = True, count >= due
            saved = part.holding([*chain.from_iterable(batches)])
            self._work.save(saved)
            outcome.parts[self.cut].append(saved)
        return outcome


class _CutSaved(_OnType):
    writes = is_limited = True

    def __init__(self, measure: _Measure, type: bytes, read: _Read) -> None:
        super().__init__(measure, type)
        assert measure.work.backup
        self._read, self.sync = read, measure.work.backup.sync

    def commands(self, keys: list[bytes]) -> list[Command]:
        arguments: list[bytes | int] = []
        for part in as_parts(keys, _Trimmed):
            arguments.append(part.allowed)
            for entry in part.entries[: part.allowed]:
                arguments += (entry.member, entry.value if self._type == b"zset" else b"")
        return self._call("trim_saved", keys, b"cut", *arguments)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for part, ((type, length, due), letters) in answers(keys, replies, _Trimmed):
            removed, rest = letters.count(b"c"), part.entries[part.allowed :]
            outcome.changed += removed
            self._work.watch.took(part.key, removed)
            if removed and self._type == b"list":
                self._work.confirm(part, part.entries[letters.rindex(b"c")])
            # Another rule or a consumer may be taking the same entries, which is progress too.
            has_moved_on = removed or length < part.shortest
            part.tries = 0 if has_moved_on else part.tries + 1
            part.shortest, due = min(length, part.shortest), due - removed
            if removed == part.allowed and rest and due:
                part.entries, part.due = rest, len(rest)
                outcome.parts[self].append(part)
                continue
            left = [*compress(part.entries, (letter != ord("c") for letter in letters)), *rest]
            self._work.cancel(part, left)
            part.batches = 1 if left else min(2 * part.batches, _MOST_SAVED)
            if due > 0 and part.tries == MAX_TRIES:
                self._work.pass_over(part.key, KEPT_CHANGING, outcome.failed)
            elif left or not part.is_last:
                self._measure.route(part, [type, length, due], outcome, _SLACK << part.tries // 4)
        return outcome

    def release(self, keys: list[bytes]) -> None:
        for part in as_parts(keys, _Trimmed):
            self._work.cancel(part, part.entries)


class _CountStream(_OnType):
    """Reads the entries that are due, to say how many would go, and which groups hold the rest."""

    commands_per_key = 1

    def __init__(self, measure: _Measure) -> None:
        super().__init__(measure, b"stream")
        self._rule = measure.rule

    def begin(self, part: _Trimmed, state: list[Any]) -> _Trimmed:
        _, length, due, _, needed = state
        most, part.needed, part.held = self._rule.max_length, {}, Counter()
        part.due, part.excess = due + 1, 0 if most is None else length - most
        for group, id in needed:
            part.needed[group] = min(_id(id), part.needed.get(group, _id(id)))
        return part

    def commands(self, keys: list[bytes]) -> list[Command]:
        parts = as_parts(keys, _Trimmed)
        return [(b"XRANGE", bytes(p), p.start, b"+", b"COUNT", p.allowed) for p in parts]

    def expects(self, error: ErrorReply) -> bool:
        return error.code == "WRONGTYPE"

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for part, reply in zip(as_parts(keys, _Trimmed), replies, strict=True):
            ids = [] if isinstance(reply, ErrorReply) else [entry[0] for entry in reply]
            due, going = self._add(part, len(ids), lambda id: bisect_left(ids, id, key=_id))  # noqa: B023
            if going < len(ids):
                self._work.watch.stays(_id(ids[going])[0] / 1000, is_time=True)
            if due == part.allowed:
                part.start, part.due = b"(" + ids[-1], max(_SLACK, part.due - due)
                outcome.parts[self].append(part)
            else:
                self._finish(part, outcome)
        return outcome

    def estimate(self, part: _Trimmed, state: list[Any], last: _Id, outcome: Outcome) -> None:
        """As if its entries had come at an even rate."""
        length, first_ms = state[1], _id(state[3])[0]
        each_ms = (last[0] - first_ms + 1) / length
        _, going = self._add(
            self.begin(part, state),
            length,
            lambda id: min(length, max(0, round((id[0] - first_ms) / each_ms))),
        )
        self._work.watch.estimated()
        if going < length:
            self._work.watch.stays((first_ms + going * each_ms) / 1000, is_time=True)
        self._finish(part, outcome)

    def _add(self, part: _Trimmed, count: int, rank_of: Any) -> tuple[int, int]:
        """Of its next `count` entries, how many are due, and how many of those would go."""
        new = self._rule.first_new_id
        due = max(min(count, part.excess), rank_of(new) if new else 0, 0)
        held = {group: max(0, due - rank_of(id)) for group, id in part.needed.items()}
        going = due - max(held.values(), default=0)
        part.held.update(held)
        part.all_held += due - going
        part.excess, part.going = part.excess - count, part.going + going
        return due, going

    def _finish(self, part: _Trimmed, outcome: Outcome) -> None:
        if not self._work.fresh([part]):
            return
        outcome.skipped[HELD_BACK] += part.all_held
        for group, entries in (+part.held).items():
            self._work.watch.left(part.key, f"the group {shape_of(group)}", entries)
        if part.going and self._work.is_dry:
            outcome.parts[self._measure.count].append(part.copy(part.going))
