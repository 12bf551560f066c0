"""A change inside keys: the engine selects the keys, and the counts are of their entries."""

import threading
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from keysweep import units
from keysweep.actions import Action
from keysweep.actions.entries import EntryWork, Watch
from keysweep.actions.inspecting import Skip
from keysweep.client.node import Node
from keysweep.client.probes import clock_offset_s
from keysweep.engine.events import DRY_RUN
from keysweep.engine.job import Job
from keysweep.engine.reporting import Ending
from keysweep.keys.conditions import Fact, Facts
from keysweep.keys.shapes import shape_of
from keysweep.preview.estimate import Preview
from keysweep.preview.sampling import run_briefly
from keysweep.spec.kinds import Option
from keysweep.storage.backup_format import Kind
from keysweep.sweep.change import Change, require_scripting
from keysweep.sweep.databases import Database
from keysweep.sweep.journal import Journal
from keysweep.sweep.spec import Spec
from keysweep.units import first_few

_PREVIEW_S = 1.0
_MOST_NAMED = 100
_RECENT_KEYS = 10_000


def server_now(job: Job) -> float:
    """A stream's ids are by the server's clock. Of several, the slowest makes the fewest old."""
    return time.time() + min(clock_offset_s(node.link) for node in job.target.nodes)


def require_pairs(spec: Spec, *pairs: tuple[Option[Any], Option[Any]]) -> None:
    """The first of each would be ignored without the second."""
    given = dict(spec.arguments)
    for option, needed in pairs:
        if option in given and needed not in given:
            raise option.refusal(f"is for {needed}; add that, or leave it out")


class Findings(Watch):
    def __init__(self, on_keys: Callable[[list[bytes]], None] = lambda keys: None) -> None:
        self.keys = self.entries = 0  # that are taken
        self.keys_seen = self.entries_seen = 0
        self.entries_read = 0.0
        self.passed_over: Counter[str] = Counter()  # keys, by reason
        self.held: Counter[str] = Counter()  # entries, by who holds them where
        self.oldest: dict[bool, float] = {}  # by whether it is a time
        self.is_exact = True
        self._on_keys = on_keys
        self._shapes: dict[str, dict[str, None]] = {}
        self._recent: dict[bytes, bool] = {}
        self._lock = threading.Lock()

    def measured(self, keys: list[bytes], entries: int) -> None:
        self._on_keys(keys)
        with self._lock:
            self.keys_seen += len(keys)
            self.entries_seen += entries

    def read(self, entries: float) -> None:
        with self._lock:
            self.entries_read += entries

    def took(self, key: bytes, entries: int) -> None:
        if entries:
            with self._lock:
                self.keys += self._recent.pop(key, True)
                self.entries, self._recent[key] = self.entries + entries, False
                if len(self._recent) > 2 * _RECENT_KEYS:
                    self._recent = dict.fromkeys(list(self._recent)[_RECENT_KEYS:], False)

    def left(self, key: bytes, why: str, entries: int) -> None:
        with self._lock:
            if entries:
                name = f"{why} of {shape_of(key)}"
                is_named = name in self.held or len(self.held) < _MOST_NAMED
                self.held[name if is_named else "the rest"] += entries
            else:
                self.passed_over[why] += 1
                if self.passed_over[why] <= _MOST_NAMED:
                    self._shapes.setdefault(why, {})[shape_of(key)] = None

    def stays(self, oldest: float, *, is_time: bool) -> None:
        with self._lock:
            self.oldest[is_time] = min(oldest, self.oldest.get(is_time, oldest))

    def estimated(self) -> None:
        self.is_exact = False

    def notes(self) -> list[str]:
        notes = [
            f"Left alone: {units.keys(self.passed_over[why])} ({why}): {first_few(shapes)}."
            for why, shapes in self._shapes.items()
        ]
        held = [f"{who} holds back {units.keys(n, 'entry')}" for who, n in self.held.most_common()]
        return notes + ([f"Not read or not acknowledged: {first_few(held, '; ')}."] if held else [])


class EntryChange(Change):
    """A new one needs `entry_actions`, which also serve its preview and its dry run."""

    removes = True
    needs: frozenset[Fact] = frozenset({"type"})
    backup_kind: Kind = "entries"
    types: tuple[str, ...]  # that it works in
    other_types: str  # why the others are skipped
    entry_s: float  # of the server's time; only for the expected time
    watch: Watch
    _sampled: dict[bytes, None] | None = None  # during the preview
    _of_run: Watch | None = None  # a look beyond --max-matches has its own

    @abstractmethod
    def entry_actions(self, node: Node, work: EntryWork) -> list[Action]:
        """The first takes keys of any type."""

    def in_database(self, database: Database, journal: Journal, earlier: Self | None) -> Self:
        part = super().in_database(database, journal, earlier)
        part.watch = Findings()
        return part

    def admit(self, node: Node) -> None:
        require_scripting(node, "work on the entries of a key")
        super().admit(node)

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        if facts.type not in self.types:
            return Skip(self.other_types)
        if self._sampled is not None and not self.prechecks.protection.covers(key):
            self._sampled[key] = None
        return None

    def work(self, *, is_dry: bool) -> EntryWork:
        return EntryWork(
            watch=self.watch,
            fresh=self.job.listed.fresh if self.job.listed else list,
            is_dry=is_dry,
            backup=None if is_dry else self.backup,
        )

    def dry_run_actions(self, node: Node) -> list[Action]:
        return self.entry_actions(node, self.work(is_dry=True))

    def actions(self, node: Node) -> list[Action]:
        return self.entry_actions(node, self.work(is_dry=False))

    def keys_counted(self, keys: list[bytes]) -> None:
        self.on_counted(keys)

    def _count_anew(self, watch: Watch) -> None:
        self.watch, self.job = watch, replace(self.job, listed=self.job.target.new_seen_keys())

    def _dry_job(self) -> Job:
        self._count_anew(Findings(self.keys_counted))
        return replace(self.job, actions=self.dry_run_actions, listed_as=DRY_RUN)

    def run(self) -> None:
        self._count_anew(Findings())
        self._of_run = self.watch
        super().run()

    def ended(self, ending: Ending) -> None:
        super().ended(ending)
        found = self._of_run or self.watch
        assert isinstance(found, Findings)
        self.fields["in_keys"] = found.keys
        for note in found.notes():
            self.note(note)

    def preview(self) -> Preview:
        self._sampled = {}
        try:
            return super().preview()
        finally:
            self._sampled = None

    def complete_preview(self, keys: Preview) -> Preview:
        """A short dry run on the keys that were sampled turns it into a preview of entries."""
        found, sampled = Findings(), list(self._sampled or ())
        work = EntryWork(watch=found, fresh=list, is_dry=True, may_estimate=True)
        job = self.job.on_keys(sampled, lambda node: self.entry_actions(node, work))
        ending = run_briefly(replace(job, listed_as=DRY_RUN), self.control, _PREVIEW_S)
        self.control.raise_if_stopped()
        self.review(found)
        per_key = keys.changes / max(1, found.keys_seen)
        is_exact = keys.exact and ending.is_covered and found.is_exact
        is_exact &= len(sampled) == keys.changes
        per_entry = found.entries_seen / found.entries_read if found.entries_read else 1
        scale = 1 if is_exact else per_key * per_entry
        changes, total = round(found.entries * scale), round(found.entries_seen * per_key)
        skipped = ending.counts.skipped.items()
        held = {
            why: round(n * scale) for why, n in skipped if why not in (DRY_RUN, *found.passed_over)
        }
        passed_over = {why: round(n * per_key) for why, n in found.passed_over.items()}
        pace, seconds = self.job.pace, keys.expected_seconds or 0
        seconds += (total if found.entries_read else changes) * self.entry_s * 100 / pace.max_load
        return replace(
            keys,
            unit=self.wording.unit,
            whole="the selected keys",
            total=total,
            matches=changes + sum(held.values()),
            changes=changes,
            in_keys=round(found.keys * per_key),
            spared=held,
            spared_keys={**keys.spared, **passed_over},
            oldest_kept=found.oldest.get(True),
            lowest_kept=found.oldest.get(False),
            exact=is_exact,
            examined=0,  # entries are no independent sample, so a plan counts them
            big_keys=(),
            measured=0,
            expected_seconds=max(seconds, changes / pace.rate if pace.rate else 0),
        )

    def review(self, found: Findings) -> None:
        """What the preview has found may refuse the change."""
