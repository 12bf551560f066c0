"""Keeping the keys that a backup could not bring back whole, since DUMP leaves a part out."""

from keysweep.actions import Action, Outcome
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.client.probes import fields_of, has_module, may_run, stop_touching
from keysweep.errors import RefusedError
from keysweep.spec import options as opt

COMPACTION_NOTE = (
    "A backup cannot hold compaction rules. Any selected time series that is the source or the "
    "destination of one will be left where it is, unsaved, and the run will then exit 3."
)
RULES_UNKNOWN = (
    "time series that may have compaction rules, which a backup cannot hold; "
    "allow this user TS.INFO (+ts.info)"
)
_SERIES_TYPE = b"TSDB-TYPE"


class KeepCompactedSeries(Action):
    """Passes on every key but a time series at either end of a compaction rule.

    A time series comes round a second time for TS.INFO, which would reset any key's idle time.
    """

    needs_primary = True

    def __init__(self) -> None:
        self._series: set[bytes] = set()

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"TS.INFO" if key in self._series else b"TYPE", key) for key in keys]

    def expects(self, error: ErrorReply) -> bool:
        return _is_no_series(error) or "ts.info" in str(error).lower() or "TSDB:" in str(error)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for key, reply in zip(keys, replies, strict=True):
            if reply == _SERIES_TYPE:
                self._series.add(key)
                outcome.again.append(key)
                continue
            self._series.discard(key)
            fields = fields_of(reply)
            if fields.get(b"rules") or fields.get(b"sourceKey") is not None:
                why = (
                    "time series with compaction rules, which a backup cannot hold; "
                    f"remove the rules with TS.DELETERULE, or delete them without {opt.BACKUP}"
                )
                outcome.failed[why] += 1
            elif isinstance(reply, ErrorReply) and not _is_no_series(reply):
                outcome.failed[RULES_UNKNOWN] += 1
            else:
                outcome.onward.append(key)
        return outcome


def _is_no_series(error: ErrorReply) -> bool:
    """The key was deleted or replaced after TYPE."""
    return "key does not exist" in str(error) or "WRONGTYPE" in str(error)


def may_have_time_series(node: Node) -> bool:
    return has_module(node.link, "timeseries") is not False


def compaction_checks(node: Node, *, dry_run: bool) -> list[Action]:
    """What a key must get through before it is saved: nothing, on a server without the module."""
    if not may_have_time_series(node):
        return []
    may_ask = may_run(node.link, b"TYPE")
    if dry_run and not (may_ask and stop_touching(node.link)):
        return []  # a dry run must reset no idle time; COMPACTION_NOTE says what it leaves out
    if not may_ask:
        raise RefusedError(
            f"{node.address} may hold time series, whose compaction rules a backup would "
            "lose; allow this user TYPE and TS.INFO (+type +ts.info), so that such keys are kept"
        )
    return [KeepCompactedSeries()]
