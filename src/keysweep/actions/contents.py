"""Passing on only the keys that hold, or lack, the fields and texts that the selection names.

A script looks, so no value leaves the server. The script that changes a key looks once more.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

from keysweep.actions import Action, Outcome, all_held
from keysweep.actions.idle import GONE, PASSED, RULED_OUT, Verdicts, count_verdict
from keysweep.actions.saving import latency_setting
from keysweep.client.link import Command, Reply
from keysweep.client.node import Node
from keysweep.client.probes import may_script, stop_touching
from keysweep.client.scripts import script
from keysweep.errors import RefusedError
from keysweep.keys.conditions import IDLE_OVER, SEARCH_BYTES_PER_UNIT, Conditions
from keysweep.spec import options as opt

# For each text. Measured: 1 to 4 ns, and up to 10 ns in a run of the text's first byte.
_SEARCH_S_PER_BYTE = 8e-9
_SMALL_BYTES = 1024
_BY_LETTER = {b"f": RULED_OUT, b"g": GONE, b"z": "compressed, so it cannot be searched"}
_NO_TOUCH = "CLIENT NO-TOUCH (Redis 7.2 or later, and +client|no-touch)"


@dataclass(frozen=True)
class ContentChecks:
    """Those of one command."""

    conditions: Conditions
    max_latency_s: float
    note: Callable[[str], None]
    may_touch: bool  # it is a real change, and so may reset idle times where it must

    def actions(self, node: Node, verdicts: Verdicts | None) -> list[Action]:
        """It refuses a node that cannot look as it must. A sample gives `verdicts`."""
        if not (option := self.conditions.script_option):
            return []
        if not may_script(node.link):
            raise RefusedError(
                f"{option} needs a script, to look into a key on the server, and {node.address} "
                "allows this user none; allow it (+eval +evalsha)"
            )
        if not stop_touching(node.link):
            self._require_leave_to_touch(node, option)
            if verdicts is not None:
                return []  # the answer to the question may still be no
        return [CheckContents(self, verdicts)]

    def _require_leave_to_touch(self, node: Node, option: object) -> None:
        why = f"{option} reads each key, which resets its idle time without {_NO_TOUCH}"
        if self.conditions.idle_over is not None:
            raise RefusedError(f"{why}. {node.address} lacks that, so drop it or {IDLE_OVER}")
        if not self.may_touch:
            raise RefusedError(
                f"{why}. {node.address} lacks that, and looking or counting must change nothing. "
                f"Make the change with no {opt.DRY_RUN}, {opt.PLAN} or {opt.MAX_MATCHES}, and "
                f"with {opt.BACKUP}"
            )
        self.note(
            f"{why}. So the preview leaves that filter out, and counts too many keys. The change "
            "applies it, and resets the idle times of the keys that it keeps."
        )


class CheckContents(Action):
    """Short strings are searched at once. Others come again with their size, so room is made."""

    needs_primary = True  # that connection has had CLIENT NO-TOUCH
    bytes_per_unit = SEARCH_BYTES_PER_UNIT

    def __init__(self, checks: ContentChecks, verdicts: Verdicts | None) -> None:
        self._s_per_byte = _SEARCH_S_PER_BYTE * max(1, len(checks.conditions.texts))
        self._longest = round(checks.max_latency_s / self._s_per_byte)
        # The idle checks have come first.
        self._filters = replace(checks.conditions, idle_over=None).arguments_with(self._longest)
        self._note = checks.note
        self._verdicts = verdicts

    def commands(self, keys: list[bytes]) -> list[Command]:
        room = b"".join([b"1" if key.size else b"0" for key in all_held(keys)])
        return [(b"EVAL", script("contents"), len(keys), *keys, *self._filters, _SMALL_BYTES, room)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for key, answer in zip(all_held(keys), chain.from_iterable(replies), strict=True):
            if isinstance(answer, bytes):
                verdict = _BY_LETTER[answer]
            elif answer >= 0:
                verdict, key.longest_search = PASSED, self._longest
            elif -answer <= self._longest:
                key.size = -answer
                outcome.again.append(key)
                continue
            else:
                verdict = self._too_big(-answer)
            count_verdict(outcome, key, verdict)
            if self._verdicts is not None:
                self._verdicts[bytes(key)] = verdict
        return outcome

    def _too_big(self, length: int) -> str:
        self._note(
            f"Strings of over {self._longest:,} bytes are skipped, because searching one would "
            f"hold up the server for longer than {opt.MAX_LATENCY}. Raise that to include them."
        )
        setting = latency_setting(length * self._s_per_byte)
        return f"too big to search; {opt.MAX_LATENCY} {setting} would take them"
