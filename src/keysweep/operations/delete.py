"""Delete keys, at a pace that other clients do not notice."""

from collections import Counter
from dataclasses import replace
from typing import Unpack

from keysweep import units
from keysweep.actions import Action
from keysweep.actions.deleting import Unlink, UnlinkIf
from keysweep.actions.indexing import Index, unindexing_at_once, unindexing_in_cluster
from keysweep.actions.inspecting import Deliver, Inspect, Skip, inspecting
from keysweep.actions.membership import IsListed
from keysweep.actions.memory_goal import MemoryGoal, UntilMemory
from keysweep.actions.modules import COMPACTION_NOTE, compaction_checks, may_have_time_series
from keysweep.actions.saving import SaveValues, SizeLimits, UnlinkSaved, WouldSaveIds, require_dumps
from keysweep.actions.saving_pieces import SaveInPieces
from keysweep.client.cursors import table_cursors
from keysweep.client.node import Info, Node, info_commands
from keysweep.client.probes import is_removed, may_run, stop_touching
from keysweep.engine.events import Result
from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.conditions import IDLE_OVER, Conditions, Facts, Listing
from keysweep.keys.selection import Selection
from keysweep.keys.slots import slot_of
from keysweep.preview.estimate import Preview
from keysweep.preview.shrinking import shrink_hints
from keysweep.sources.lists import IndexedKeys
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.spec.spelling import call, reader, spelt
from keysweep.sweep.change import Wording, require_scripting
from keysweep.sweep.driver import sweep
from keysweep.sweep.filtered import FilteredChange
from keysweep.sweep.spec import ChangeOptions, Spec, Targets

_RSS_STAYS = (
    "RSS has fallen much less than used memory, because the freed keys shared their pages with "
    "others. The server will use that room for new keys. If the machine needs it back, run "
    "MEMORY PURGE, then turn on activedefrag; failing that, fail over to a replica and restart."
)
_NOT_KEYS = {
    "used_memory_startup": "the empty server",
    "mem_clients_normal": "client buffers",
    "mem_replication_backlog": "the replication backlog",
    "used_memory_scripts": "scripts",
    "mem_cluster_links": "cluster links",
    "latencystats": "latency histograms",
    "other": "what INFO does not list",
}
_HISTOGRAM_BYTES = 24 << 10  # one for each command that has been used; INFO memory calls it data
_UNLISTED_BYTES = 256 << 10  # an emptied server was found to use up to 70 kB more than the rest
DELETING = Wording(
    label="Delete",
    action="delete",
    done="deleted",
    without_backup="deleted keys cannot be brought back",
)


def delete(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    backup: FilePath | None = None,
    until_clean: bool = False,
    until_memory: int | str | None = None,
    counts: FilePath | None = None,
    missing_ok: bool = False,
    trust_idle_time: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """UNLINK the selected keys from a live server.

    Raises RefusedError or FailedError if the run cannot begin. Once it has begun there is always a
    result, and only the status `complete` means that no selected key is left, apart from
    those that it counts as skipped. With `until_memory`, such as "80%" or a number of bytes, it
    means that used memory is down to that.
    """
    return sweep(Spec.of(Delete, locals()))


class Delete(FilteredChange):
    name = "delete"
    options = (opt.UNTIL_CLEAN, opt.UNTIL_MEMORY, opt.BACKUP, opt.COUNTS, *FilteredChange.options)
    would = "keys would be deleted"
    examples = {
        "Show a preview, ask, then delete the keys that match": (
            "keysweep delete 'session:*' -u redis://localhost"
        ),
        "Save the keys in a file first, so that the delete can be undone": (
            "keysweep delete 'cart:*' --backup carts.backup -u redis://localhost"
        ),
        "Count the keys that have not been used for 30 days, and delete nothing": (
            "keysweep delete 'cache:*' --idle-over 30d --dry-run -u redis://localhost"
        ),
    }
    common = "--url --db --dry-run --backup --exclude --yes"
    wording = DELETING
    removes = ends_ttls = True

    @classmethod
    def check(cls, spec: Spec) -> None:
        if spec[opt.UNTIL_CLEAN] and spec.selection.is_listed:
            raise opt.UNTIL_CLEAN.refusal(
                "scans the keyspace again, but a list or index is read only once; drop it"
            )
        if spec[opt.UNTIL_CLEAN] and spec[opt.UNTIL_MEMORY] is not None:
            raise opt.UNTIL_CLEAN.refusal(f"and {opt.UNTIL_MEMORY} are different goals; keep one")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        goal, dry_run = spec[opt.UNTIL_MEMORY], spec[opt.DRY_RUN]
        self._goal = None if goal is None else MemoryGoal.parse(goal, dry_run=dry_run)
        self.converges, self.needs_every_node = goal is None, goal is not None
        self._index: Index | None = None  # if deleted keys are to be taken out of it

    def prepare(self) -> None:
        if not self.selection.id_patterns:
            self.refuse_if_protected(self.selection.index)
        if self._goal:
            self._prepare_goal(self._goal)
        self.compares_digests = not self.backup_path  # a backup compares the saved value
        super().prepare()
        if self.membership and isinstance(self.source, IndexedKeys):
            self._prepare_index(self.source, self.membership.index)
        elif self.membership:
            self.note(
                "The ids stay in the index, so that a scan can show that their keys are gone."
            )
        if self.backup_path:
            self._prepare_backup()

    def _prepare_goal(self, goal: MemoryGoal) -> None:
        if goal.is_dry_run:
            self.note(
                "This count rests on MEMORY USAGE, which is an estimate and can be far out for big "
                "keys. The real run goes by the server's used memory, so it may need more or fewer."
            )
        for node in self.job.target.nodes:
            goal.bytes_on(node)  # it may refuse
            if not (node.is_redis_or_valkey and may_run(node.link, b"MEMORY USAGE")):
                raise RefusedError(
                    f"{opt.UNTIL_MEMORY} needs Redis's or Valkey's MEMORY USAGE, to delete no "
                    f"more than it must, and {node.address} denies or lacks it; allow it "
                    "(+memory|usage)"
                )
            _require_reachable(goal, node)

    def _prepare_index(self, source: IndexedKeys, listing: Listing) -> None:
        if source.holds_keys:
            self._index = Index(listing, source.templates)
            self.changes_index = True
            if source.key_share < 1:
                self.note(
                    f"About {max(0.01, 1 - source.key_share):.0%} of the members that were checked "
                    "have no key. The delete removes those from the index as well."
                )
        else:
            self.note(
                "The index is left as it is, because hardly any of its members are keys in this "
                "database. Their keys may be gone already. If they are ids, say how to make keys "
                f"of them, as in {opt.INDEX_TEMPLATE} 'job:{{}}', or check the template that you "
                "gave."
            )

    def _prepare_backup(self) -> None:
        nodes = self.job.target.nodes
        self._limits = SizeLimits(self.spec.pace.max_latency, restores=True)
        self._limit = self._limits.of(nodes[0])
        self.needs, self.cost = self._limit.needs, 11
        if any(map(may_have_time_series, nodes)):
            self.note(COMPACTION_NOTE)

    def admit(self, node: Node) -> None:
        if self.backup_path:
            require_scripting(node, opt.BACKUP)
        elif self.selection.conditions.has_filters or self.selection.index is not None:
            require_scripting(node, "a filter" if self.selection.index is None else opt.INDEX)
        if self._index and self.membership:
            self.membership.require_writable(node)
        super().admit(node)
        if self.backup_path:
            self._admit_backup(node)

    def _admit_backup(self, node: Node) -> None:
        if not may_run(node.link, b"RESTORE", 0, b"not a payload"):
            raise RefusedError(
                f"{node.address} would not let this user restore the backup; "
                "allow it RESTORE (+restore)"
            )
        require_dumps(node)
        if not stop_touching(node.link) and self.selection.conditions.idle_over is not None:
            raise RefusedError(
                f"saving a key would reset the idle time that {IDLE_OVER} must check again; "
                "together they need CLIENT NO-TOUCH (Redis 7.2). To delete the keys with no undo, "
                f"use {opt.TRUST_IDLE_TIME} in place of {opt.BACKUP}"
            )

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        return self._limit.judge(key, facts) if self.backup_path else None

    def complete_preview(self, preview: Preview) -> Preview:
        job, nodes = self.job, self.job.target.nodes
        if goal := self._goal:
            to_free = sum(max(0, goal.above_on(node)) for node in nodes)
            limit = f"{goal} of maxmemory" if goal.is_percent else str(goal)
            return replace(preview, until_memory=limit, bytes_to_free=to_free)
        hints = [*preview.hints, *shrink_hints(job, preview)]
        is_all = self.selection.is_everything and not (self.protection.patterns or self.is_several)
        if is_all and not is_removed(nodes[0].link, b"FLUSHDB"):
            flush = spelt(f"`keysweep flush {reader.target_flags}`", "`keysweep.flush`")
            hints.append(f"That is the whole database: {flush} empties it at once.")
        return replace(preview, hints=tuple(hints))

    def dry_run_actions(self, node: Node) -> list[Action]:
        checks = compaction_checks(node, dry_run=True) if self.backup_path else []
        if self.backup_path and (id_of := self.source.id_of):
            checks = [*checks, WouldSaveIds(self.selection.conditions, self._limit, id_of)]
        # --max-matches counts every match.
        gate = self._until_memory(node) if self.spec[opt.DRY_RUN] else []
        return [*checks, *super().dry_run_actions(node), *gate]

    def _until_memory(self, node: Node) -> list[Action]:
        if not self._goal:
            return []
        conditions, gate = self.selection.conditions, UntilMemory(self._goal, node)
        return [*inspecting(conditions, conditions.needs | {"size"}, gate.measured), gate]

    def actions(self, node: Node) -> list[Action]:
        actions = [*self._until_memory(node), *super().actions(node)]
        is_done_at_once = isinstance(actions[-1], UnlinkIf) and actions[-1].unindexes
        if self._index and not (node.myself or is_done_at_once):
            actions += unindexing_at_once(replace(self._index, backup=self.backup))
        return actions

    def changing(self, node: Node, conditions: Conditions, is_listed: IsListed) -> list[Action]:
        if not self.backup:
            index = None if node.myself else self._index
            if index and conditions.listed_in and len(index.templates.each) == 1:
                return [UnlinkIf(conditions, index.removal)]
            return [UnlinkIf(conditions) if conditions.has_filters else Unlink()]
        settings = (conditions, self._limits.of(node), self.backup)
        checks = compaction_checks(node, dry_run=False)
        in_pieces = SaveInPieces(*settings, table_cursors(node), is_listed)
        id_of = self.source.id_of
        return [*checks, SaveValues(*settings, id_of), UnlinkSaved(*settings, id_of), in_pieces]

    def index_jobs(self) -> list[Job]:
        """In a cluster, a restart can bring back keys and not their members. So those go last."""
        topology, source, jobs = self.job.target.topology, self.source, []
        if not (self._index and self.membership and topology.is_cluster):
            return []
        index = replace(self._index, backup=self.backup, removed=self.membership.removed)
        if isinstance(source, IndexedKeys) and source.id_of:
            index = replace(index, kept=(kept := self.job.target.new_seen_keys()))
            kept.expect_repeats()

            def keep(keys: list[bytes]) -> None:
                kept.fresh(index.templates.ids_of(keys))

            finding = [Inspect(frozenset(), Conditions()), Deliver(keep)]
            for keys in (source, source.passed_over):
                jobs.append(self.job.side_job(keys, Selection(), lambda node: finding))

        def actions(node: Node) -> list[Action]:
            assert node.myself
            holder = topology.inspect_owner(f"{node.id} index", slot_of(index.key), node)
            unindexing = unindexing_in_cluster(index, holder, node.myself.importing)
            return [*self.prechecks.protecting(), *unindexing]

        return [*jobs, self.job.side_job(source, self.selection, actions)]

    def conclude(self) -> None:
        if not (goal := self._goal):
            return
        used, rss = (self.fields.get(name) or 0 for name in ("freed_bytes", "rss_freed_bytes"))
        if self.counts.changed and rss < used / 2:
            self.note(_RSS_STAYS)
        above = " and ".join(
            f"{node.address} {'would still be' if goal.is_dry_run else 'is still'} "
            f"{units.size(left)}"
            for node in self.job.target.nodes
            if (left := goal.left.get(node.id, goal.above_on(node))) > 0
        )
        why = (
            f"the matching keys ran out, and {above} above {goal}; "
            f"select more keys, or see what uses the memory with {call('audit')}"
        )
        self.add_evidence(has_goal=True, above_goal=why if above else None)


def _require_reachable(goal: MemoryGoal, node: Node) -> None:
    """INFO does not give the keyspace's overhead, so this adds up what is surely not keys."""
    held = Counter({field: node.info.number(field) or 0 for field in _NOT_KEYS})
    histograms = Info(node.link.ask(*info_commands("latencystats")))
    held["latencystats"] = len(histograms) * _HISTOGRAM_BYTES
    held["other"] = _UNLISTED_BYTES
    if goal.above_on(node) > 0 and held.total() > goal.bytes_on(node):
        holders = ", ".join(
            f"{units.size(size)} for {_NOT_KEYS[field]} ({field})"
            for field, size in held.most_common()
            if size >= held.total() / 20
        )
        raise RefusedError(
            f"even with no keys, {node.address} may use more than the goal of "
            f"{units.size(goal.bytes_on(node))}: {holders}. Nothing was changed. Free that memory "
            f"in another way, or raise {opt.UNTIL_MEMORY}"
        )
