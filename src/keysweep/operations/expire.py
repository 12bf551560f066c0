"""Set a TTL on keys, spread out so that they do not all expire at once."""

import math
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Literal, Unpack

from keysweep import units
from keysweep.actions.expiring import TTL_BYTES, TtlChange
from keysweep.client.probes import setting
from keysweep.engine.events import Result
from keysweep.errors import RefusedError
from keysweep.keys.conditions import TTL_OVER
from keysweep.keys.expiry import EXPIRIES_PER_SECOND, SKIP_REASONS, Rule, capped_windows
from keysweep.keys.selection import Selection
from keysweep.operations.persist import Persist
from keysweep.preview.estimate import Expiry, Preview
from keysweep.spec import options as opt
from keysweep.spec.kinds import MAX_SECONDS, Duration, FilePath, Switches, Time
from keysweep.sweep.driver import sweep
from keysweep.sweep.spec import ChangeOptions, Spec, Targets
from keysweep.text import KeyText

_UNASKED_SHARE = 0.1  # of the TTL: a window this short needs no consent
_UNASKED_AT_S = 5.0


class _Ttl(Duration[float | None]):
    def check(self, value: Any, text: KeyText) -> float | None:
        if value in (0, timedelta()) or (isinstance(value, int | float) and value < 0):
            raise self.refusal(
                "must be more than zero, or the keys would be deleted at once; "
                "use delete if you mean that"
            )
        return super().check(value, text)


class _Spread(Duration[float | str | None]):
    def parse(self, text: str) -> Any:
        return text if text == "auto" else super().parse(text)

    def check(self, value: Any, text: KeyText) -> float | str | None:
        return "auto" if value == "auto" else super().check(value, text)

    def as_text(self, value: Any) -> str:
        return "auto" if value == "auto" else super().as_text(value)


TTL = _Ttl(
    "ttl", "DURATION", "Set this TTL, such as 90s, 8h or 30d. It starts when each key is changed."
)
AT = Time(
    "at", "TIME", "Let the keys expire at this time: ISO 8601 with a time zone, or Unix time."
)
SPREAD = _Spread(
    "spread",
    "DURATION",
    "Delay each key's expiry by up to this long, so that the keys do not expire together. Use "
    "auto to let keysweep choose, or 0 for no delay.",
    within=(0, MAX_SECONDS),
)
WHEN = Switches(
    "when",
    default="nx",
    choices=list(SKIP_REASONS),
    switches={
        "nx": "Change only keys that have no TTL. This is the default.",
        "xx": "Change only keys that already have a TTL.",
        "gt": "Change a key only if it would then expire later.",
        "lt": "Change a key only if it would then expire sooner, or has no TTL.",
        "always": "Change every selected key, whatever TTL it has.",
    },
)


def expire(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    ttl: float | timedelta | None = None,
    at: datetime | float | None = None,
    when: Literal["nx", "xx", "gt", "lt", "xx gt", "xx lt", "always"] = "nx",
    spread: float | timedelta | Literal["auto"] | None = None,
    backup: FilePath | None = None,
    counts: FilePath | None = None,
    missing_ok: bool = False,
    trust_idle_time: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Give the selected keys a TTL, or an expiry time.

    By default, only those with none.
    """
    return sweep(Spec.of(Expire, locals()))


class Expire(Persist):
    name = "expire"
    would = "keys would get a TTL"
    options = (TTL, AT, WHEN, SPREAD, *Persist.options)
    examples = {
        "Set a TTL of 8 hours on the sessions that have none": (
            "keysweep expire 'session:*' --ttl 8h -u redis://localhost"
        ),
        "Shorten longer TTLs to a day, spread over the hour after that": (
            "keysweep expire 'cache:*' --ttl 1d --lt --spread 1h -u redis://localhost"
        ),
        "Let keys expire at a fixed time": (
            "keysweep expire 'sale:*' --at 2040-01-31T23:00:00Z -u redis://localhost"
        ),
    }
    common = "--ttl --at --spread --url --db --dry-run --backup --yes"
    needs_preview = True
    can_be_undone = ends_ttls = False
    about_field_ttls = (
        "Those TTLs stay as they are, and do not count as the key's. Once a hash has a TTL itself, "
        "all of its fields go then at the latest."
    )

    @classmethod
    def check(cls, spec: Spec) -> None:
        if (spec[TTL] is None) == (spec[AT] is None):
            raise RefusedError(f"say when the keys expire, with either {TTL} or {AT}")
        if spec[WHEN] == "nx" and spec.selection.conditions.ttl_over is not None:
            lt = WHEN.set_to("lt")
            raise RefusedError(
                f"by default only keys with no TTL change; with {TTL_OVER}, add {lt}"
            )

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        ttl, at, self._spread = spec[TTL] or 0, spec[AT], spec[SPREAD]
        amount_ms = math.ceil((at.timestamp() if at else ttl) * 1000)
        self.ttl_change = TtlChange(Rule(spec[WHEN]), amount_ms, is_relative=not at)
        self.converges, self.is_repeatable = spec[WHEN] == "nx", self.ttl_change.is_repeatable
        what = f"the expiry time {units.utc_text(at)}" if at else f"a TTL of {TTL.as_text(ttl)}"
        self.wording = replace(Persist.wording, label="Expire", action=f"set {what} on")
        if spec[opt.RESUME] and spec.selection.where and not self.is_repeatable:
            raise opt.RESUME.refusal(
                "would pass over the keys that an earlier run covered, and keysweep cannot tell "
                f"whether `where` chose the same ones then; give the expiry time with {AT}"
            )

    @property
    def _first_s(self) -> float:
        return self.from_now_ms(self.ttl_change.amount_ms) / 1000

    def prepare(self) -> None:
        super().prepare()
        self._frees_lazily = setting(self.job.target.nodes[0].link, "lazyfree-lazy-expire") == "yes"
        if self._first_s <= 0:
            raise RefusedError(
                f"{AT} is in the past by the server's clock, so the keys would be deleted at once; "
                "use delete if you mean that"
            )
        if self._first_s > MAX_SECONDS:
            raise RefusedError("that is over 100 years away; a Unix time is in seconds")

    def complete_preview(self, preview: Preview) -> Preview:
        keys = max(preview.busiest_node_changes, unseen_keys(preview))
        drift_s = (preview.expected_seconds or 0) if self.ttl_change.is_relative else 0
        is_slow_enough = drift_s and (self.job.pace.rate or math.inf) <= EXPIRIES_PER_SECOND
        needed_s = 0 if is_slow_enough else keys / EXPIRIES_PER_SECOND
        # A resumed run sees only the keys that are left, but all of them share the window.
        window_s = self._window_s(max(needed_s, self.settled.get("window_ms", 0) / 1000), keys)
        window_ms = self.settled["window_ms"] = int(window_s * 1000)
        first_ms = round(self._first_s * 1000)
        most_early_ms = int(min(self._unasked_s, self._first_s * _UNASKED_SHARE) * 1000)
        capped = capped_windows(self.protection.rules, first_ms, window_ms, most_early_ms)
        self.ttl_change = replace(self.ttl_change, window_ms=window_ms, capped=capped)
        for window in capped:
            self.note(window.note)
        self._warn(preview)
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
                f"Choose: {SPREAD.set_to('auto')} does that, {SPREAD} with a duration sets the "
                f"window, {SPREAD.set_to('0')} accepts the stall"
            )
        return needed_s

    def _warn(self, preview: Preview) -> None:
        node = self.job.target.nodes[0]
        policy, limit = node.info.get("maxmemory_policy", ""), node.info.number("maxmemory")
        if limit and self.ttl_change.rule.adds_ttls:
            if policy.startswith("volatile"):
                self.note(f"Under {policy}, a key can be evicted as soon as it has a TTL.")
            free = limit - (node.info.number("used_memory") or 0)
            if preview.busiest_node_changes * TTL_BYTES > free:
                self.note("The TTLs may not fit in maxmemory; the run stops before it is full.")
        if preview.big_keys and not self._frees_lazily:
            self.note(
                "Unless lazyfree-lazy-expire is on, the big keys will be freed on the main thread "
                "when they expire, and stall the server. `delete` frees them in the background."
            )


def unseen_keys(preview: Preview) -> int:
    """A sample that saw none does not show that there are none. There may be this many."""
    return 0 if preview.exact else (preview.total or 0) * 3 // max(3, preview.examined)
