"""`keysweep.expire` and `keysweep.persist`."""

import math
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, Unpack

from keysweep.actions import Action
from keysweep.actions.expiring import TTL_BYTES, SetTtl, TtlChange
from keysweep.actions.inspecting import Skip
from keysweep.actions.membership import IsListed
from keysweep.actions.saving import SaveTtls, SetSavedTtl
from keysweep.client.node import Node
from keysweep.client.probes import clock_offset_s, may_run, setting, stop_touching
from keysweep.engine.control import Control
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.expiry import EXPIRIES_PER_SECOND, NO_EXPIRY, Rule, capped_windows
from keysweep.keys.policy import Protection
from keysweep.keys.selection import Selection, as_selection
from keysweep.keys.units import seconds_of
from keysweep.operations.steps import field_ttls
from keysweep.operations.steps.change import Request, change
from keysweep.operations.steps.operation import (
    Operation,
    Plan,
    require_memory_metrics,
    require_scripting,
)
from keysweep.operations.steps.options import ChangeOptions, Mode
from keysweep.operations.steps.places import Targets, given_targets
from keysweep.operations.steps.selected import StillSelected
from keysweep.preview.report import Expiry, Preview
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.files import FilePath

Spread = float | timedelta | Literal["auto"] | None
Backup = FilePath | None

MAX_SECONDS = 100 * 365 * 86_400
_UNASKED_SHARE = 0.1  # of the TTL: a window this short needs no consent
_UNASKED_AT_S = 5.0
_TOO_FAR = "that is over 100 years away; a Unix time is in seconds"


def expire(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    ttl: float | timedelta | None = None,
    at: datetime | float | None = None,
    when: Literal["nx", "xx", "gt", "lt", "xx gt", "xx lt", "always"] = "nx",
    spread: Spread = None,
    backup: Backup = None,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Give the selected keys a TTL, or an expiry time.

    By default, only those with none.
    """
    target = given_targets(target, targets)
    mode, ttl = Mode(**options), seconds_of(ttl)
    window = seconds_of(spread) if isinstance(spread, timedelta) else spread
    if isinstance(at, datetime):
        if at.tzinfo is None:
            raise RefusedError("--at needs a time zone, as in 2030-01-31T23:00:00Z")
        at = at.timestamp()
    if (ttl is None) == (at is None):
        raise RefusedError("say when the keys expire, with either --ttl or --at")
    seconds = ttl if at is None else at
    if not isinstance(seconds, int | float):
        raise RefusedError("give the TTL or time as a number of seconds")
    if not 0 < seconds < math.inf:
        raise RefusedError(
            "the TTL or time must be more than zero, or the keys would be deleted at once; "
            "use delete if you mean that"
        )
    if window not in (None, "auto") and not (
        isinstance(window, int | float) and 0 <= window <= MAX_SECONDS
    ):
        raise RefusedError("--spread takes a duration, 0 or auto")
    ttl_change = TtlChange(Rule(when), math.ceil(seconds * 1000), is_relative=at is None)
    selection = as_selection(selection)
    if when == "nx" and selection.conditions.ttl_over is not None:
        raise RefusedError("by default only keys with no TTL change; with --ttl-over, add --lt")
    if mode.resume and selection.where and not ttl_change.is_repeatable:
        raise RefusedError(
            "--resume would pass over the keys that an earlier run covered, and keysweep cannot "
            "tell whether `where` chose the same ones then; give the expiry time with --at"
        )
    if at is not None and at > time.time() + 2 * MAX_SECONDS:
        raise RefusedError(_TOO_FAR)
    moment = None if at is None else datetime.fromtimestamp(at, UTC)
    request = Request(
        name="expire",
        selection=selection,
        operation=lambda chosen, file: _Expire(ttl_change, file, window),
        arguments={"ttl": ttl, "at": moment, "when": ttl_change.rule.flags, "spread": window},
        backup=backup,
        all_dbs=all_dbs,
    )
    return change(request, target, mode)


def persist(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    backup: Backup = None,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Take away the selected keys' TTLs."""
    target = given_targets(target, targets)
    request = Request(
        name="persist",
        selection=as_selection(selection),
        operation=lambda chosen, file: _SetTtl(TtlChange.persist(), file),
        backup=backup,
        all_dbs=all_dbs,
    )
    return change(request, target, Mode(**options))


class _SetTtl(Operation):
    needs: frozenset[Fact] = frozenset({"ttl_ms"})
    applies_filters = True
    backup_kind = "ttls"
    cost = 5
    about_field_ttls = field_ttls.PERSIST

    def __init__(self, ttl_change: TtlChange, backup: Backup) -> None:
        self.name = repr((ttl_change.rule.flags, ttl_change.amount_ms, ttl_change.is_relative))
        self.ttl_change = ttl_change
        self.converges = ttl_change.rule.flags == "nx" or ttl_change.amount_ms == NO_EXPIRY
        self.is_repeatable = ttl_change.is_repeatable
        self.backup_path = None if backup is None else Path(backup)
        self.cost *= 3 if self.backup_path else 1
        self._clock_offset_s = 0.0

    def prepare(self, job: Job, control: Control, plan: Plan) -> None:
        self._selected = StillSelected(job)
        self._clock_offset_s = clock_offset_s(job.target.nodes[0].link)
        field_ttls.note_field_ttls(job, self.about_field_ttls)

    @property
    def now_ms(self) -> int:
        return int((time.time() + self._clock_offset_s) * 1000)

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        ttl_change = self.ttl_change
        new_ttl_ms = ttl_change.amount_for(key) - (0 if ttl_change.is_relative else self.now_ms)
        rule = ttl_change.rule
        return None if rule.allows(facts.ttl_ms, new_ttl_ms) else Skip(rule.why_skipped)

    def admit(self, job: Job, node: Node) -> None:
        require_scripting(node, "a change of TTL")
        self._selected.admit(node)
        if self.ttl_change.rule.adds_ttls:
            require_memory_metrics(node, "a new TTL")
        stop_touching(node.link)
        if self.backup_path and not (
            may_run(node.link, b"PERSIST") and may_run(node.link, b"PEXPIREAT", b"never")
        ):
            raise RefusedError(
                f"{node.address} would not let this user restore the backup; "
                "allow it +persist +pexpireat"
            )

    def actions(self, job: Job, node: Node, backup: BackupWriter | None) -> list[Action]:
        def setting_ttls(conditions: Conditions, is_listed: IsListed) -> list[Action]:
            if not backup:
                return [SetTtl(conditions, self.ttl_change)]
            settings = (conditions, self.ttl_change, backup)
            return [SaveTtls(*settings), SetSavedTtl(*settings)]

        return self._selected.actions(node, setting_ttls)


class _Expire(_SetTtl):
    needs_preview = True
    about_field_ttls = field_ttls.EXPIRE

    def __init__(self, ttl_change: TtlChange, backup: Backup, spread: float | str | None) -> None:
        super().__init__(ttl_change, backup)
        self._spread = spread

    def respect(self, protection: Protection) -> None:
        self._rules = protection.rules

    @property
    def _first_s(self) -> float:
        return (
            self.ttl_change.amount_ms - (0 if self.ttl_change.is_relative else self.now_ms)
        ) / 1000

    def prepare(self, job: Job, control: Control, plan: Plan) -> None:
        super().prepare(job, control, plan)
        self._frees_lazily = setting(job.target.nodes[0].link, "lazyfree-lazy-expire") == "yes"
        if self._first_s <= 0:
            raise RefusedError(
                "--at is in the past by the server's clock, so the keys would be deleted at once; "
                "use delete if you mean that"
            )
        if self._first_s > MAX_SECONDS:
            raise RefusedError(_TOO_FAR)

    def complete_preview(self, job: Job, control: Control, preview: Preview, plan: Plan) -> Preview:
        # A sample that saw none does not show that there are none.
        unseen = 0 if preview.exact else (preview.total or 0) * 3 // max(3, preview.examined)
        keys = max(preview.busiest_node_changes, unseen)
        drift_s = (preview.expected_seconds or 0) if self.ttl_change.is_relative else 0
        is_slow_enough = drift_s and (job.pace.rate or math.inf) <= EXPIRIES_PER_SECOND
        needed_s = 0 if is_slow_enough else keys / EXPIRIES_PER_SECOND
        # A resumed run sees only the keys that are left, but all of them share the window.
        window_s = self._window_s(max(needed_s, plan.get("window_ms", 0) / 1000), keys)
        plan["window_ms"] = int(window_s * 1000)
        first_ms, most_early_ms = (
            round(self._first_s * 1000),
            int(min(self._unasked_s, self._first_s * _UNASKED_SHARE) * 1000),
        )
        capped = capped_windows(self._rules, first_ms, plan["window_ms"], most_early_ms)
        self.ttl_change = replace(self.ttl_change, window_ms=plan["window_ms"], capped=capped)
        for window in capped:
            job.target.note(window.note)
        self._warn(job, preview)
        expiry = Expiry(
            first_seconds=self._first_s,
            window_seconds=window_s,
            drift_seconds=drift_s,
            peak_per_second=keys / max(window_s, drift_s, 1),
        )
        return replace(preview, expiry=expiry)

    @property
    def _unasked_s(self) -> float:
        return self._first_s * _UNASKED_SHARE if self.ttl_change.is_relative else _UNASKED_AT_S

    def _window_s(self, needed_s: float, keys: int) -> float:
        if isinstance(self._spread, int | float):
            return self._spread
        if self._spread is None and needed_s > self._unasked_s:
            raise RefusedError(
                f"about {keys:,} keys would expire together on one node, which stalls it; "
                f"spreading them makes some live {math.ceil(needed_s):,} s longer than asked. "
                "Choose: --spread auto does that, --spread D sets the window, "
                "--spread 0 accepts the stall"
            )
        return needed_s

    def _warn(self, job: Job, preview: Preview) -> None:
        node = job.target.nodes[0]
        policy, limit = node.info.get("maxmemory_policy", ""), node.info.number("maxmemory")
        if limit and self.ttl_change.rule.adds_ttls:
            if policy.startswith("volatile"):
                job.target.note(f"Under {policy}, a key can be evicted as soon as it has a TTL.")
            free = limit - (node.info.number("used_memory") or 0)
            if preview.busiest_node_changes * TTL_BYTES > free:
                job.target.note(
                    "The TTLs may not fit in maxmemory; the run stops before it is full."
                )
        if preview.big_keys and not self._frees_lazily:
            job.target.note(
                "Unless lazyfree-lazy-expire is on, the big keys will be freed on the main thread "
                "when they expire, and stall the server. `delete` frees them in the background."
            )
