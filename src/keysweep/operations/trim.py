"""Remove old entries from streams, sorted sets and lists."""

import math
from datetime import timedelta
from typing import Literal, Unpack

from keysweep.actions import Action
from keysweep.actions.entries import EntryWork
from keysweep.actions.inspecting import inspecting
from keysweep.actions.membership import IsListed
from keysweep.actions.trimming import Trimming, trimming
from keysweep.client.node import Node
from keysweep.client.probes import stop_touching
from keysweep.engine.events import Result
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.ages import OldScores
from keysweep.keys.conditions import LARGER_THAN, NO_TTL, TTL_OVER, TYPE, Conditions
from keysweep.keys.selection import Selection
from keysweep.keys.shapes import shape_of
from keysweep.preview.sampling import first_keys
from keysweep.spec import options as opt
from keysweep.spec.kinds import Choice, Count, FilePath, Flag
from keysweep.sweep.change import Wording
from keysweep.sweep.driver import sweep
from keysweep.sweep.entries import EntryChange, Findings, require_pairs, server_now
from keysweep.sweep.filtered import FilteredChange
from keysweep.sweep.spec import ChangeOptions, Spec, Targets

# Not by idle time, which trimming resets, nor by contents, which are of other types.
_FILTERS = (TYPE, NO_TTL, TTL_OVER, LARGER_THAN)

MAX_LENGTH = Count[int | None](
    "max_length",
    "N",
    "Leave at most N entries in each key. A stream keeps its newest, and a sorted set its highest.",
)
KEEP = Choice(
    "keep",
    "head|tail",
    "The end of a list that stays: head if it is written with LPUSH, tail with RPUSH.",
    choices=("head", "tail"),
)
INCLUDE_UNACKED = Flag(
    "include_unacked",
    help="Also remove a stream's entries that a consumer group has not read or not acknowledged.",
)


def trim(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    older_than: float | timedelta | None = None,
    score_unit: Literal["seconds", "ms", "negative-seconds"] | None = None,
    max_length: int | None = None,
    keep: Literal["head", "tail"] | None = None,
    include_unacked: bool = False,
    backup: FilePath | None = None,
    missing_ok: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Remove the entries that are too old, or too many, from each selected key.

    The result counts entries, and its `in_keys` the keys that have lost any.
    """
    return sweep(Spec.of(Trim, locals()))


class Trim(EntryChange, FilteredChange):
    name = "trim"
    would = "entries would be removed"
    options = (
        *(opt.OLDER_THAN, opt.SCORE_UNIT, MAX_LENGTH, KEEP, INCLUDE_UNACKED),
        *(opt.BACKUP, opt.MISSING_OK, opt.ALL_DBS),
    )
    selects = (*opt.BY_NAME, *_FILTERS, *opt.BY_LIST, opt.INDEX, opt.INDEX_TEMPLATE)
    wording = Wording(
        label="Trim",
        action="remove",
        done="removed",
        without_backup="entries cannot be brought back into a stream, nor into other keys",
        unit="entry",
    )
    examples = {
        "Remove stream entries older than a week, if every group has acknowledged them": (
            "keysweep trim 'events:*' --older-than 7d -u redis://localhost"
        ),
        "The same for sorted sets whose scores are Unix times": (
            "keysweep trim 'seen:*' --older-than 7d --score-unit ms -u redis://localhost"
        ),
        "Keep the newest 1,000 entries of lists that are written with LPUSH": (
            "keysweep trim 'log:*' --max-length 1000 --keep head -u redis://localhost"
        ),
    }
    common = "--url --db --older-than --score-unit --max-length --keep --dry-run --yes"
    types = ("stream", "zset", "list")
    other_types = "not a stream, sorted set or list"
    entry_s = 0.4e-6
    compares_digests = False  # producers, and the trim itself, keep changing its keys
    trims_streams_unsaved = False  # else a backup leaves them alone

    @classmethod
    def check(cls, spec: Spec) -> None:
        age, most, type = spec[opt.OLDER_THAN], spec[MAX_LENGTH], spec.selection.conditions.type
        if age is None and most is None:
            raise RefusedError(f"say what to remove, with {opt.OLDER_THAN} or {MAX_LENGTH}")
        require_pairs(spec, (opt.SCORE_UNIT, opt.OLDER_THAN), (KEEP, MAX_LENGTH))
        if spec[opt.SCORE_UNIT] == "negative-seconds" and most is not None:
            raise RefusedError(
                f"{MAX_LENGTH} keeps the highest scores, and in negative-seconds those are the "
                f"oldest; trim such sets with {opt.OLDER_THAN} alone"
            )
        if type not in (None, *cls.types):
            raise TYPE.refusal(f"can be {', '.join(cls.types)}: no other type is trimmed")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.needs_preview = bool(self._refused) and not spec.selection.conditions.type

    @property
    def _refused(self) -> dict[bytes, str]:
        spec, refused = self.spec, {}
        if spec[opt.OLDER_THAN] and not spec[opt.SCORE_UNIT]:
            refused[b"zset"] = f"sorted sets, whose scores are times only with {opt.SCORE_UNIT}"
        if spec[MAX_LENGTH] is not None and not spec[KEEP]:
            refused[b"list"] = f"lists, which need {KEEP}, since nothing says which end is new"
        if self.backup_path and not self.trims_streams_unsaved:
            refused[b"stream"] = f"streams, into which {opt.BACKUP} could put no entry back"
        return refused

    def prepare(self) -> None:
        super().prepare()
        spec, age, unit = self.spec, self.spec[opt.OLDER_THAN], self.spec[opt.SCORE_UNIT]
        now = server_now(self.job)
        self.rule = Trimming(
            max_length=spec[MAX_LENGTH],
            keep=spec[KEEP],
            before=now - age if age else None,
            scores=OldScores.of(age, unit, now) if age and unit else None,
            include_unacked=spec[INCLUDE_UNACKED],
            refused=self._refused,
        )
        type = self.selection.conditions.type
        if why := type and self.rule.refused.get(type.encode()):
            raise RefusedError(f"this selects {why}. Nothing was changed")
        if b"stream" in self.rule.refused and not type:
            self._refuse_any_stream()

    def _refuse_any_stream(self) -> None:
        """A sample will not do, since the undo is promised before the first change."""
        streams = inspecting(Conditions(type="stream"), self.needs)
        checks = [*self.prechecks.protecting(), *streams]
        found = first_keys(self.job, self.control, math.inf, at_most=1, checks=lambda node: checks)
        self.control.raise_if_stopped()
        for key in found.weights:
            raise self._refusal(f"{self.rule.refused[b'stream']}, such as {shape_of(key)}")
        if not found.is_whole:
            raise FailedError("cannot reach every primary to look for streams; try again later")

    def review(self, found: Findings) -> None:
        for why in self.rule.refused.values():
            if why in found.passed_over:
                raise self._refusal(why)

    def _refusal(self, why: str) -> RefusedError:
        return RefusedError(
            f"this selects {why}. Nothing was changed. To leave them out, name another {TYPE}"
        )

    def entry_actions(self, node: Node, work: EntryWork) -> list[Action]:
        stop_touching(node.link)
        return trimming(work, self.rule, self.selection.conditions)

    def actions(self, node: Node) -> list[Action]:
        return FilteredChange.actions(self, node)

    def changing(self, node: Node, conditions: Conditions, is_listed: IsListed) -> list[Action]:
        stop_touching(node.link)
        return trimming(self.work(is_dry=False), self.rule, conditions)
