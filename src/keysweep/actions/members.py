"""Listing and removing the members of hashes, sets and sorted sets, a page at a time.

Usually one script checks a page and removes it. With a backup, a member is read, saved, and removed
only if it is still as it was read. Across a cluster's slots no script can see a member's key, so
there the steps are those of indexing.py: the key is looked for before the removal and after it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Self

from keysweep.actions import Action, OnEntries, Outcome, Part
from keysweep.actions.entries import CountEntries, EntryWork, answers, as_parts
from keysweep.actions.indexing import is_announced
from keysweep.actions.restoring_entries import PutEntries, Restored
from keysweep.actions.saving import COPY_S_PER_BYTE, KEPT_CHANGING, MAX_TRIES, latency_setting
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import stop_touching
from keysweep.client.scripts import script
from keysweep.client.topology import Topology
from keysweep.keys.ages import OldScores
from keysweep.keys.key_template import APP_MARK, WHOLE_KEYS, KeyTemplate
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS, each_slot, slot_of, slots_of
from keysweep.spec import options as opt
from keysweep.storage.backup_entries import Entry

ANNOUNCED = "keysweep.app may be about to write its key, and prunes it itself"
UNCHECKED = "put back, because their key's slot moved just as they were removed; run it again"
NO_SCORES = "hashes and sets, whose members have no time"
UNPLANNED = "their shape is not in the plan; make a new one"
_PUT_BACK = (
    "A key was created again just as its member was removed, so the member was put back. "
    "It is still counted as deleted."
)
_SCANS = {b"hash": b"HSCAN", b"set": b"SSCAN", b"zset": b"ZSCAN"}
_PREVIEWED = 20_000  # members of one key
_RECENT = 30_000  # within one scan, only members just behind the cursor repeat

OnMembers = Callable[[bytes, list[bytes]], None]


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """A member is taken if it passes all of these."""

    selection: Selection
    template: KeyTemplate | None = None  # its key must not exist
    scores: OldScores | None = None
    is_listed: Callable[[bytes], bool] | None = None
    admits: Callable[[bytes], bool] | None = None  # its key, or itself with no template


class _Page(Restored):
    members: list[bytes]
    # Of the part that scans the key:
    cursor = b"0"
    looked_at = 0
    unread = math.inf  # until a preview has enough
    recent: tuple[set[bytes], set[bytes]] | None = None

    def with_members(self, members: list[bytes]) -> Self:
        return self.copy(0).take(members)

    def take(self, members: list[bytes]) -> Self:
        self.members, self.due, self.entries, self.weight = members, len(members), [], 1
        return self

    def with_entries(self, entries: list[Entry]) -> Self:
        page = self.holding(entries)
        page.members = [entry.member for entry in entries]
        return page

    def only(self, wanted: Iterable[object]) -> Self:
        if self.entries:
            return self.with_entries(list(compress(self.entries, wanted)))
        return self.with_members(list(compress(self.members, wanted)))

    def between(self, start: int, end: int) -> Self:
        page = self.copy(end - start)
        page.members, page.entries = self.members[start:end], self.entries[start:end]
        return page


@dataclass(frozen=True, kw_only=True)
class MemberWork:
    """What one worker's actions share."""

    entries: EntryWork
    rule: Pruning
    node: Node
    has_ttls: bool  # that server has TTLs on fields
    topology: Topology
    max_latency_s: float
    note: Callable[[str], None]
    deliver: OnMembers  # in a dry run, it gets each key's selected members
    lists_once: bool

    def keys_of(self, page: _Page) -> list[bytes]:
        return (self.rule.template or WHOLE_KEYS).keys_of(page.members)

    def are_near(self, page: _Page) -> list[bool]:
        """For each member, whether a script on its set can look for its key."""
        if self.rule.template is None or not self.node.myself:
            return [self.rule.template is not None] * page.due
        return list(map(slot_of(page).__eq__, slots_of(self.keys_of(page))))

    def list_page(self, page: _Page) -> int:
        members, page.members = page.members[: page.allowed], page.members[page.allowed :]
        if self.lists_once:
            start = b"%d %b" % (len(page), page)
            fresh = self.entries.fresh([start + member for member in members])
            if len(fresh) < len(members):
                members = [each[len(start) :] for each in fresh]
        self.deliver(page.key, members)
        return len(members)


def pruning(work: MemberWork) -> list[Action]:
    """The first action takes keys of any type."""
    stop_touching(work.node.link)
    entries, rule = work.entries, work.rule
    is_across_slots = bool(rule.template and work.node.myself)
    homes = _homes(work) if rule.template else []
    finding: list[_OnPages] = [_FindDangling(work, home) for home in homes]
    last: list[OnEntries] = []
    if entries.is_dry:
        steps, last = finding, [CountEntries(entries.watch, work.list_page)]
    elif not (entries.backup or is_across_slots or rule.admits):
        steps = [_Prune(work)]
    else:
        read = _Read(work)
        steps = [*finding, read, _Remove(work, read)]
        if is_across_slots:
            last = [_PutBack(work)]
            last[:0] = checks = [_FindRecreated(work, home, last[0]) for home in homes]
            for check, after in pairwise(checks):
                check.then = after
    scan = _Scan(work)
    for step, after_it in zip([scan, *steps], [*steps, *last], strict=False):
        step.then = after_it
    return [_Measure(work, scan), scan, *steps, *last]


def _homes(work: MemberWork) -> list[Node | None]:
    """Each primary of a cluster, or else just the worker's own server."""
    node, slots = work.node, ALL_SLOTS
    homes: list[Node | None] = []
    while node.myself and slots:
        slot = (slots & -slots).bit_length() - 1
        home = work.topology.inspect_owner(f"{node.id} members {len(homes)}", slot, node)
        if not (home.myself and home.myself.slots >> slot & 1):
            raise UnavailableError(f"slot {slot} is moving")
        homes.append(home)
        slots &= ~home.myself.slots
    return homes or [None]


class _Measure(Action):
    needs_primary = True

    def __init__(self, work: MemberWork, scan: OnEntries) -> None:
        self._work, self._scores, self._scan = work.entries, work.rule.scores, scan

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"EVAL", script("members_measure"), len(keys), *keys, int(bool(self._scores)))]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        work, scores, outcome = self._work, self._scores, Outcome()
        found: list[bytes] = []
        total = 0
        for key, (type, size, *ends) in answers(keys, replies, Part):
            if not size:
                continue
            found.append(key)
            if scores and not (ends and scores.are_times(*map(float, ends))):
                work.pass_over(key, scores.why_not_times if ends else NO_SCORES, outcome.skipped)
                continue
            page, total = _Page.of(key, type, size), total + size
            if work.may_estimate and size > _PREVIEWED:
                page.unread, page.scale = _PREVIEWED, size / _PREVIEWED
                work.watch.estimated()
            outcome.parts[self._scan].append(page)
        work.watch.measured(found, total)
        return outcome


class _Step(OnEntries):
    needs_primary = True
    then: OnEntries | None = None

    def __init__(self, work: MemberWork) -> None:
        self._work, self._rule = work, work.rule

    def _pass(self, page: _Page, outcome: Outcome, to: OnEntries | None = None) -> None:
        if (to := to or self.then) and page.due:
            outcome.parts[to].append(page)


class _Scan(_Step):
    commands_per_key = 1

    def __init__(self, work: MemberWork) -> None:
        super().__init__(work)
        self._drops_repeats = work.entries.is_dry and work.lists_once
        self._takes_all, self._fraction = work.rule.selection.is_everything, 0.0
        self.may_block = bool(work.rule.selection.where)
        pattern = work.rule.selection.server_pattern
        is_filtered = pattern != b"*" and not work.entries.may_estimate  # that counts all it reads
        match: Command = (b"MATCH", pattern) if is_filtered else ()
        self._options = dict.fromkeys(_SCANS, match)
        self._paired = (b"zset",) if work.has_ttls else (b"zset", b"hash")
        if work.has_ttls:  # NOVALUES came with them, or earlier
            self._options[b"hash"] = (*match, b"NOVALUES")

    @property
    def fraction(self) -> float:
        return self._fraction if self._work.entries.is_of_one_key else 0.0

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [
            (_SCANS[p.type], bytes(p), p.cursor, b"COUNT", p.allowed, *self._options[p.type])
            for p in as_parts(keys, _Page)
        ]

    def expects(self, error: ErrorReply) -> bool:
        return error.code == "WRONGTYPE"  # it has been replaced

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        rule, outcome, read = self._rule, Outcome(), 0.0
        for scan, reply in zip(as_parts(keys, _Page), replies, strict=True):
            if isinstance(reply, ErrorReply):
                continue
            scan.cursor, items = reply
            members = items[::2] if scan.type in self._paired else items
            read, scan.unread = read + len(members) * scan.scale, scan.unread - len(members)
            if rule.scores:
                members = list(compress(members, map(rule.scores.is_old, map(float, items[1::2]))))
            if rule.template and APP_MARK in members:
                members = [member for member in members if member != APP_MARK]
            if rule.is_listed:
                members = list(filter(rule.is_listed, members))
            if self._drops_repeats and (scan.recent or scan.cursor != b"0"):
                members = _not_recent(scan, members)
            if not self._takes_all:
                members = rule.selection.pick(members)
            if scan.cursor != b"0" and scan.unread > 0:
                self._pass(scan.with_members(members), outcome)
                scan.looked_at += scan.allowed
                outcome.parts[self].append(scan)
                self._fraction = min(0.99, scan.looked_at / scan.due)
            else:
                self._pass(scan.take(members), outcome)
        self._work.entries.watch.read(read)
        return outcome


def _not_recent(scan: _Page, members: list[bytes]) -> list[bytes]:
    newer, older = scan.recent or (set(), set())
    fresh = [each for each in dict.fromkeys(members) if each not in newer and each not in older]
    newer.update(fresh)
    scan.recent = (set(), newer) if len(newer) > _RECENT else (newer, older)
    return fresh


class _OnPages(_Step):
    """A page that does not fit is cut in two, so a batch holds whole pages."""

    def plan(self, waiting: list[Part], units: int, entries: int) -> tuple[int, int]:
        planned, page = super().plan(waiting, units, entries), waiting[0]
        assert isinstance(page, _Page)
        if page.allowed < page.due:
            waiting[:1] = page.between(0, page.allowed), page.between(page.allowed, page.due)
            return 1, self.units_per_key + page.allowed * page.weight
        return planned


class _Prune(_OnPages):
    writes = is_limited = True

    def __init__(self, work: MemberWork) -> None:
        super().__init__(work)
        template, scores = work.rule.template, work.rule.scores
        lengths = map(len, template) if template else (b"", b"")
        limits = (limit.lstrip(b"(") for limit in scores.range) if scores else (b"", b"")
        self._settings: Command = (*lengths, *limits)

    def commands(self, keys: list[bytes]) -> list[Command]:
        declared = keys.copy()
        arguments: list[bytes | int] = [len(keys), *self._settings]
        for page in as_parts(keys, _Page):
            arguments += (page.type, page.due)
            if self._rule.template:
                declared += self._rule.template.keys_of(page.members)
            else:
                arguments += page.members
        return [(b"EVAL", script("members_prune"), len(declared), *declared, *arguments)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        counts = [count for reply in replies for count in reply]
        for page, removed in zip(as_parts(keys, _Page), counts[1::2], strict=True):
            self._work.entries.watch.took(page.key, removed)
        changed = sum(counts[1::2])
        return Outcome(changed=changed, gone=sum(counts[::2]) - changed)


class _FindDangling(_OnPages):
    """Drops the members whose key is on this primary and exists.

    A key of a half-moved slot is answered with a redirection, which makes the worker wait.
    """

    goes_by_slot = False
    units_per_key = 1

    def __init__(self, work: MemberWork, home: Node | None) -> None:
        super().__init__(work)
        self.runs_on = home
        self._slots = frozenset(each_slot(home.myself.slots)) if home and home.myself else None

    def _are_here(self, keys: list[bytes]) -> list[bool]:
        if self._slots is None:
            return [True] * len(keys)
        return list(map(self._slots.__contains__, slots_of(keys)))

    def commands(self, keys: list[bytes]) -> list[Command]:
        every = [key for page in as_parts(keys, _Page) for key in self._work.keys_of(page)]
        return [(b"EXISTS", key) for key in compress(every, self._are_here(every))]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, counts = Outcome(), iter(replies)
        for page in as_parts(keys, _Page):
            found = [here and next(counts) for here in self._are_here(self._work.keys_of(page))]
            self._sort(page, found, outcome)
        return outcome

    def _sort(self, page: _Page, found: list[Reply], outcome: Outcome) -> None:
        self._pass(page.only([count == 0 for count in found]), outcome)


class _FindRecreated(_FindDangling):
    is_follow_up = True

    def __init__(self, work: MemberWork, home: Node | None, put_back: OnEntries) -> None:
        super().__init__(work, home)
        self._put_back = put_back

    def expects(self, error: ErrorReply) -> bool:
        return True  # the key may exist

    def _sort(self, page: _Page, found: list[Reply], outcome: Outcome) -> None:
        if 1 in found:
            self._work.note(_PUT_BACK)
        if doubts := sum(isinstance(reply, ErrorReply) for reply in found):
            outcome.failed[UNCHECKED] += doubts
        super()._sort(page, found, outcome)
        self._pass(page.only([count != 0 for count in found]), outcome, self._put_back)


class _PutBack(PutEntries):
    is_follow_up, is_limited = True, False

    def __init__(self, work: MemberWork) -> None:
        super().__init__(has_field_ttls=work.has_ttls, replace=False)
        self._work = work.entries

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        for page in as_parts(keys, _Page):
            self._work.cancel(page, page.entries[: page.allowed])
        return super().settle(keys, replies)


class _Read(_OnPages):
    """It also saves what it has read."""

    def _marks(self, page: _Page) -> list[bytes]:
        return [APP_MARK] if page.type == b"zset" and self._rule.template else []

    def commands(self, keys: list[bytes]) -> list[Command]:
        longest = int(self._work.max_latency_s / (2 * COPY_S_PER_BYTE))  # a removal copies twice
        arguments: list[bytes | int] = [int(self._work.has_ttls), longest]
        for page in as_parts(keys, _Page):
            members = self._marks(page) + page.members
            arguments += (page.type, len(members), *members)
        return [(b"EVAL", script("members_read"), len(keys), *keys, *arguments)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        work, rule, outcome = self._work, self._rule, Outcome()
        for page, (expires_at_ms, values, times) in answers(keys, replies, _Page):
            page.expires_at_ms, mark, entries = expires_at_ms, None, []
            if self._marks(page):
                (mark, *values), times = values, times[1:]
            found, names = map(Entry, page.members, values, times), work.keys_of(page)
            for entry, key, is_near in zip(found, names, work.are_near(page), strict=False):
                if entry.value is None:
                    outcome.gone += 1
                elif isinstance(entry.value, int):
                    outcome.failed[_too_long(entry.value)] += 1
                elif rule.admits and not rule.admits(key):
                    outcome.failed[UNPLANNED] += 1
                elif is_announced(entry.value, mark) and not is_near:
                    outcome.skipped[ANNOUNCED] += 1
                elif not rule.scores or rule.scores.is_old(float(entry.value)):
                    entries.append(entry)
            work.entries.save(read := page.with_entries(entries))
            self._pass(read, outcome)
            self._pass(page.between(len(values), page.due), outcome, self)
        return outcome


def _too_long(length: int) -> str:
    setting = latency_setting(2 * length * COPY_S_PER_BYTE)
    return f"too big to back up; {opt.MAX_LATENCY} {setting} would take them"


class _Remove(_OnPages):
    writes = is_limited = True

    def __init__(self, work: MemberWork, read: _Read) -> None:
        super().__init__(work)
        self._read = read
        self.sync = work.entries.backup.sync if work.entries.backup else None

    def commands(self, keys: list[bytes]) -> list[Command]:
        declared = keys.copy()
        arguments: list[bytes | int] = [int(self._work.has_ttls), len(keys)]
        for page in as_parts(keys, _Page):
            are_near = self._work.are_near(page)
            declared += compress(self._work.keys_of(page), are_near)
            arguments += (page.type, page.due)
            for entry, is_near in zip(page.entries, are_near, strict=True):
                arguments += (*entry[:3], int(is_near))
        return [(b"EVAL", script("members_remove"), len(declared), *declared, *arguments)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        work, outcome = self._work, Outcome()
        for page, reply in answers(keys, replies, _Page):
            letters = reply.decode()
            outcome.changed += letters.count("c")
            outcome.gone += letters.count("g")
            work.entries.watch.took(page.key, letters.count("c"))
            self.release([page.only([letter != "c" for letter in letters])])
            if self.then:
                pairs = zip(letters, work.are_near(page), strict=True)
                self._pass(page.only([each == "c" and not near for each, near in pairs]), outcome)
            again = page.with_members(list(compress(page.members, map("x".__eq__, letters))))
            again.tries += 1
            if again.tries < MAX_TRIES:
                self._pass(again, outcome, self._read)
            elif again.due:
                outcome.failed[KEPT_CHANGING] += again.due
        return outcome

    def release(self, keys: list[bytes]) -> None:
        for page in as_parts(keys, _Page):
            self._work.entries.cancel(page, page.entries)
