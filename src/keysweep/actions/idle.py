"""Passing on only the keys that every server of a shard is known to have left idle."""

from collections.abc import Callable

from keysweep.actions import Action, Local, Outcome
from keysweep.client.idleness import CLOCK_RANGE_S, IdleClock
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Info, Node, info_commands
from keysweep.client.probes import size_command
from keysweep.errors import FailedError
from keysweep.keys.conditions import Conditions, Facts

SHARED = "idle time unknown: a small integer shares it with all keys of the same value"
SCRIPTED = "idle time unknown: before Redis 7.2, a script can write a short string with an old one"
LFU = "idle time unknown: it may be a counter left by an LFU policy"
SET_BACK = "idle time unknown: the server's clock was set back after the last access"
DENIED = "idle time unknown: a replica's ACL denies the key"
RULED_OUT = "ruled out by a filter"
GONE = "gone"
PASSED = "passed"

Verdicts = dict[bytes, str]  # for each key: PASSED, RULED_OUT, GONE, or why it is skipped

_IDLETIME: Command = (b"OBJECT", b"IDLETIME")
_REFCOUNT: Command = (b"OBJECT", b"REFCOUNT")
_TYPE: Command = (b"TYPE",)
_PTTL: Command = (b"PTTL",)
_USAGE: Command = (b"MEMORY", b"USAGE")
_FUTURE_S = CLOCK_RANGE_S - 86_400  # as in lua/conditions.lua
# STRLEN would reset the idle time. A reused argument has room for up to 76 bytes, so with the
# headers and the table's entry it takes less than this, besides the key.
_SHORT_STRING_BYTES = 176
_KEY_ROUNDING = 1.25  # the allocator's size classes are at most this far apart
_CLOCK_SLACK_S = 2


def count_verdict(outcome: Outcome, key: bytes, verdict: str) -> None:
    if verdict == PASSED:
        outcome.onward.append(key)
    elif verdict == GONE:
        outcome.gone += 1
        outcome.absent.append(key)
    elif verdict == RULED_OUT:
        outcome.ruled_out += 1
    else:
        outcome.skipped[verdict] += 1


class _IdleCheck(Action):
    def __init__(self, clock: IdleClock, period_s: float, verdicts: Verdicts | None) -> None:
        self._clock = clock
        self._period_s = period_s
        self._verdicts = verdicts
        self._may_have_run_lfu = clock.may_have_run_lfu

    def _doubt(self, idle_s: int) -> str | None:
        """Why a key that looks idle may not be."""
        if self._may_have_run_lfu and self._clock.could_be_recent_lfu_counter(
            idle_s, self._period_s
        ):
            return LFU
        return SET_BACK if idle_s > _FUTURE_S else None

    def _enter(self, outcome: Outcome, key: bytes, verdict: str) -> None:
        count_verdict(outcome, key, verdict)
        if self._verdicts is not None and verdict != PASSED:
            self._verdicts[bytes(key)] = verdict


class IdleOnPrimary(_IdleCheck):
    """It applies the other filters too: a key that they rule out must not count as skipped."""

    needs_primary = True

    def __init__(
        self,
        conditions: Conditions,
        clock: IdleClock,
        verdicts: Verdicts | None,
        *,
        scripts_may_backdate: bool,
    ) -> None:
        assert conditions.idle_over is not None
        super().__init__(clock, conditions.idle_over, verdicts)
        self._conditions = conditions
        self._scripts_may_backdate = scripts_may_backdate
        needs = conditions.needs | ({"type", "size"} if scripts_may_backdate else set())
        others = {"type": _TYPE, "ttl_ms": _PTTL, "size": _USAGE}
        self._asking = [_IDLETIME, _REFCOUNT, *(others[fact] for fact in others if fact in needs)]

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [
            size_command(key) if asking is _USAGE else (*asking, key)
            for key in keys
            for asking in self._asking
        ]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, stride = Outcome(), len(self._asking)
        for at, key in enumerate(keys):
            row = replies[at * stride : (at + 1) * stride]
            if any(reply in (None, b"none", -2) for reply in row):
                self._enter(outcome, key, GONE)
            else:
                answers = dict(zip(self._asking, row, strict=True))
                self._enter(outcome, key, self._judge(key, answers))
        return outcome

    def _judge(self, key: bytes, answers: dict[Command, Reply]) -> str:
        facts = Facts(
            type=answers.get(_TYPE, b"").decode("ascii", "replace").lower(),
            ttl_ms=answers.get(_PTTL, -1),
            idle_s=answers[_IDLETIME],
            size=answers.get(_USAGE, 0),
        )
        if answers[_REFCOUNT] > 1:
            passes_the_rest = self._conditions.passes(facts._replace(idle_s=CLOCK_RANGE_S))
            return SHARED if passes_the_rest else RULED_OUT
        if not self._conditions.passes(facts):
            return RULED_OUT
        if (
            self._scripts_may_backdate
            and facts.type == "string"
            and facts.size <= _SHORT_STRING_BYTES + len(key) * _KEY_ROUNDING
            and facts.idle_s <= self._clock.uptime_s + _CLOCK_SLACK_S  # no argument is older
        ):
            return SCRIPTED
        return self._doubt(facts.idle_s) or PASSED


class IdleOnReplica(_IdleCheck):
    """A replica's first sync resets its idle times. A key not read since then was never read."""

    goes_by_slot = False  # all go to this replica, and a redirect makes the shard try again
    runs_on: Node

    def __init__(
        self,
        runs_on: Node,
        clock: IdleClock,
        period_s: float,
        synced_at_s: int,
        verdicts: Verdicts | None,
    ) -> None:
        super().__init__(clock, period_s, verdicts)
        self.runs_on = runs_on
        self._synced_at_s = synced_at_s

    def commands(self, keys: list[bytes]) -> list[Command]:
        asking = [(*each, key) for key in keys for each in (_IDLETIME, _REFCOUNT)]
        return [*info_commands("server"), *asking]  # its lru_clock can lag behind TIME

    def expects(self, error: ErrorReply) -> bool:
        return True  # the router would blame the primary

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        if not replies:
            return outcome
        for reply in replies:
            if isinstance(reply, ErrorReply) and not reply.denies_key:
                is_temporary = reply.is_temporary or reply.is_redirect
                raise (UnavailableError if is_temporary else FailedError)(
                    f"the replica {self.runs_on.address} gives no idle times: {reply}"
                )
        clock_s = Info(replies[:1]).number("lru_clock") or 0
        since_sync_s = (clock_s - self._synced_at_s) % CLOCK_RANGE_S
        for key, idle_s, refcount in zip(keys, replies[1::2], replies[2::2], strict=True):
            self._enter(outcome, key, self._judge(idle_s, refcount, since_sync_s))
        return outcome

    def _judge(self, idle_s: Reply, refcount: Reply, since_sync_s: int) -> str:
        if isinstance(idle_s, ErrorReply) or isinstance(refcount, ErrorReply):
            return DENIED
        if idle_s is None or refcount is None:
            return PASSED  # it has not arrived here, or has just been deleted
        if idle_s > self._period_s or idle_s >= since_sync_s:
            return self._doubt(idle_s) or PASSED
        return SHARED if refcount > 1 else RULED_OUT


class Confirm(Local):
    """The last check: `confirm` raises if the ones before it no longer stand."""

    is_perishable = True
    may_block = True

    def __init__(self, confirm: Callable[[], None], verdicts: Verdicts | None) -> None:
        self._confirm = confirm
        self._verdicts = verdicts

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if keys:
            self._confirm()
        if self._verdicts is not None:
            self._verdicts.update(dict.fromkeys(map(bytes, keys), PASSED))
        return Outcome(onward=keys)
