"""Save keys in a file for `restore`, and change nothing."""

from collections.abc import Iterator
from contextlib import closing
from typing import Unpack

from keysweep.actions import Action
from keysweep.actions.inspecting import Skip
from keysweep.actions.modules import COMPACTION_NOTE, compaction_checks, may_have_time_series
from keysweep.actions.saving import CountSaved, SaveValues, SizeLimits, SkipSaved, require_dumps
from keysweep.actions.saving_pieces import SaveInPieces
from keysweep.client.cursors import table_cursors
from keysweep.client.node import Node
from keysweep.client.probes import stop_touching
from keysweep.engine.events import Result
from keysweep.errors import RefusedError
from keysweep.keys.conditions import IDLE_OVER, Facts
from keysweep.keys.policy import Protection
from keysweep.keys.selection import SELECTION, Selection
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath, Flag
from keysweep.storage.backup_contents import Contents
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.files import size_of
from keysweep.sweep.change import Change, Wording, require_scripting
from keysweep.sweep.driver import sweep
from keysweep.sweep.spec import ChangeOptions, RunOptions, Spec, Targets

TOUCH_OK = Flag(
    "touch_ok",
    help="Go ahead on a server with no CLIENT NO-TOUCH (before Redis 7.2), where reading a key "
    "resets its idle time.",
)


class _Options(ChangeOptions, RunOptions):
    pass


def backup(
    target: Targets,
    selection: str | bytes | Selection = "*",
    *,
    output: FilePath | None = None,
    missing_ok: bool = False,
    touch_ok: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[_Options],
) -> Result:
    """Save the selected keys in the new file `output`. The result counts them as `changed`.

    Each value is as it was at one moment, but not all at the same moment.
    """
    return sweep(Spec.of(BackUp, locals()))


class BackUp(Change):
    name = "backup"
    would = "keys would be saved"
    options = (opt.OUTPUT, opt.MISSING_OK, TOUCH_OK, opt.ALL_DBS)
    shared_options = (*Change.shared_options, *opt.OF_SNAPSHOT)
    selects = SELECTION
    examples = {
        "Save one tenant's keys, while they stay in use": (
            "keysweep backup 'tenant:42:*' --output tenant.backup -u redis://localhost"
        ),
        "Save every database, in a folder": (
            "keysweep backup --all-dbs --output nightly -u redis://localhost"
        ),
    }
    common = "--url --db --output --dry-run --exclude"
    wording = Wording(label="Back up", action="save", done="saved")
    backup_option = opt.OUTPUT
    only_reads = True
    cost = 7

    @classmethod
    def needs_all_flag(cls, spec: Spec) -> bool:
        return False

    @classmethod
    def check(cls, spec: Spec) -> None:
        spec.selection.require_filled()
        if not (spec[opt.OUTPUT] or spec[opt.DRY_RUN]):
            raise RefusedError(f"name the file to save the keys in, with {opt.OUTPUT}")
        if str(spec[opt.OUTPUT]) == "-":
            raise RefusedError(f"a backup cannot go to standard output; give {opt.OUTPUT} a file")

    @property
    def identity(self) -> str:
        return self.name

    def read_policy(self) -> None:
        """A policy protects keys from changes. They are the last to leave out of a backup."""
        super().read_policy()
        self.protection, self.texts = Protection([]), []

    def prepare(self) -> None:
        nodes = self.job.target.nodes
        self._limits = SizeLimits(self.spec.pace.max_latency, restores=False)
        self._limit = self._limits.of(nodes[0])
        self.needs = self._limit.needs
        if self.spec[opt.SNAPSHOT]:
            self.note(
                "Keys keep their expiry times, so restore skips those that have expired since."
            )
        if any(map(may_have_time_series, nodes)):
            self.note(COMPACTION_NOTE)

    def admit(self, node: Node) -> None:
        require_scripting(node, "a backup")
        require_dumps(node)
        if stop_touching(node.link) or self.spec[opt.SNAPSHOT]:
            return
        why = (
            "saving a key resets its idle time without CLIENT NO-TOUCH (Redis 7.2 or later, and "
            f"+client|no-touch), which {node.address} lacks"
        )
        if self.selection.conditions.idle_over is not None:
            raise RefusedError(f"{why}; select the keys without {IDLE_OVER}")
        if not self.spec[TOUCH_OK]:
            raise RefusedError(
                f"{why}. Eviction and {IDLE_OVER} would take the saved keys for just used; "
                f"add {TOUCH_OK} if that does no harm"
            )

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        return self._limit.judge(key, facts)

    def dry_run_actions(self, node: Node) -> list[Action]:
        return [*compaction_checks(node, dry_run=True), *super().dry_run_actions(node)]

    def run(self) -> None:
        """A resumed scan wraps round, so it must pass over what the run has saved already."""
        self._saved = self.job.target.new_seen_keys()
        for keys in self._saved_earlier():
            self._saved.fresh(keys)
        self._saved.expect_repeats()
        super().run()

    def _saved_earlier(self) -> Iterator[list[bytes]]:
        assert self.backup_path
        size = size_of(self.backup_path)
        # What a run that has finished left in the file is too old to count.
        start = self.settled["backup_start"] = min(size, self.settled.get("backup_start", size))
        if start < size:
            with BackupFile.open(self.backup_path) as file, closing(Contents(file)) as contents:
                contents.read(0, lambda frame: None, self.control.raise_if_stopped)
                yield from (contents.records(at).keys for at in contents.offsets if at >= start)

    def actions(self, node: Node) -> list[Action]:
        assert self.backup
        settings = (self.selection.conditions, self._limits.of(node), self.backup)
        return [
            SkipSaved(self._saved),
            *compaction_checks(node, dry_run=False),
            SaveValues(*settings, is_compared_later=False),
            CountSaved(self.backup),
            SaveInPieces(*settings, table_cursors(node), unlinks=False),
        ]
