"""The only place that decides a status. Everything else gathers evidence, and has no say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypedDict

from keysweep import units
from keysweep.engine.events import Status
from keysweep.errors import IncompleteError, KeysweepError, RefusedError
from keysweep.units import first_few

EXIT_CODES: dict[Status, int] = {"complete": 0, "failed": 1, "refused": 2, "incomplete": 3}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known at the end. With none at all, a run is incomplete."""

    is_covered: bool = False  # every selected key was reached, as tested after all other work
    left: str | None = None  # if not, what was not reached, and why
    is_stopped: bool = False  # by its caller, or by a limit
    is_interrupted: bool = False  # by a signal, or by `cancel`
    error: BaseException | None = None
    has_changed_keys: bool = False
    failed: Mapping[str, int] = field(default_factory=dict)  # keys, by reason
    unjudged: Mapping[str, int] = field(default_factory=dict)  # keys that may be selected
    appeared: int = 0  # keys that a preview had not shown, and that were left alone
    moved: str | None = None  # how keys may have gone where the scan had already been
    damage: str | None = None  # why the source does not hold all that it should
    has_goal: bool = False  # it was to free memory, and not to take every key
    above_goal: str | None = None
    parts: tuple[tuple[str, "Evidence"], ...] = ()  # several databases, by name


class Cause(Enum):
    """Why a run is not complete."""

    REFUSED = auto()
    ERROR = auto()
    STOPPED = auto()
    NOT_REACHED = auto()
    KEYS_MOVED = auto()
    KEYS_APPEARED = auto()
    KEYS_FAILED = auto()
    KEYS_UNJUDGED = auto()
    ABOVE_GOAL = auto()
    DAMAGED_SOURCE = auto()


class StatusFields(TypedDict):
    status: Status
    reason: str | None
    cancelled: bool


class Judgement(NamedTuple):
    status: Status
    cause: Cause | None = None
    reason: str | None = None
    cancelled: bool = False

    @property
    def fields(self) -> StatusFields:
        """Those of a Result."""
        return StatusFields(status=self.status, reason=self.reason, cancelled=self.cancelled)


def verdict(evidence: Evidence) -> Judgement:
    if evidence.error is not None:
        judgement = _of_error(evidence.error, has_changed_keys=evidence.has_changed_keys)
    elif short := [(name, verdict(part)) for name, part in evidence.parts if _falls_short(part)]:
        return _of_parts(short)
    elif shortfall := _shortfall(evidence):
        judgement = Judgement("incomplete", *shortfall)
    else:
        return Judgement("complete")
    is_cancelled = evidence.is_interrupted and judgement.status == "incomplete"
    return judgement._replace(cancelled=is_cancelled)


def _falls_short(evidence: Evidence) -> bool:
    return verdict(evidence).cause is not None


def _of_error(error: BaseException, *, has_changed_keys: bool) -> Judgement:
    # The text of another's error may hold a password or a key.
    is_ours = isinstance(error, KeysweepError)
    reason = str(error) if is_ours else f"it was ended by {type(error).__name__}"
    if isinstance(error, RefusedError) and not has_changed_keys:
        return Judgement("refused", Cause.REFUSED, reason)
    is_cut_short = isinstance(error, IncompleteError) or not isinstance(error, Exception)
    return Judgement("incomplete" if is_cut_short else "failed", Cause.ERROR, reason)


def _shortfall(evidence: Evidence) -> tuple[Cause, str] | None:
    if evidence.appeared and not evidence.is_interrupted:
        return Cause.KEYS_APPEARED, "matching keys have appeared since the preview; run it again"
    if not (evidence.is_covered or evidence.parts) or evidence.appeared:
        cause = Cause.STOPPED if evidence.is_stopped else Cause.NOT_REACHED
        return cause, evidence.left or "the run did not reach every key; run it again"
    if evidence.moved:
        return Cause.KEYS_MOVED, evidence.moved
    if evidence.above_goal:
        return Cause.ABOVE_GOAL, evidence.above_goal
    if evidence.failed and not evidence.has_goal:  # with the goal met, they were not needed
        left = (f"{count:,} ({why})" for why, count in evidence.failed.items())
        return Cause.KEYS_FAILED, f"keys are left: {', '.join(left)}"
    if evidence.unjudged:
        keys = (f"{units.keys(count)} ({why})" for why, count in evidence.unjudged.items())
        return Cause.KEYS_UNJUDGED, f"a filter could not judge {', '.join(keys)}"
    if evidence.damage:
        return Cause.DAMAGED_SOURCE, evidence.damage
    return None


def _of_parts(short: list[tuple[str, Judgement]]) -> Judgement:
    """One that has failed fails the whole. None is merely refused: others may have been changed."""
    names: dict[str, list[str]] = {}
    for name, part in short:
        names.setdefault(str(part.reason), []).append(name)
    reason = first_few((located(first_few(each), why) for why, each in names.items()), "; ")
    worst = min((part for _, part in short), key=_gravity)
    status: Status = "incomplete" if worst.status == "incomplete" else "failed"
    return Judgement(status, worst.cause, reason, any(part.cancelled for _, part in short))


def _gravity(part: Judgement) -> tuple[bool, bool]:
    """A stop is the least: it is the cause only if nothing else has gone wrong."""
    return part.status == "incomplete", part.cause is Cause.STOPPED


def located(where: str, why: str) -> str:
    """Unless the reason names that server already."""
    is_named = why.startswith(f"cannot use {where.rpartition(' of ')[2]}:")
    return why if is_named else f"{where}: {why}"
