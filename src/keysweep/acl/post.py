"""One node under guard: what was read there, and what has been done about it."""

from collections.abc import Callable
from dataclasses import replace

from keysweep.acl.aof import rewrite_aof
from keysweep.acl.applying import make, make_with_clean_aof
from keysweep.acl.planning import Plan, Wish, change_of
from keysweep.acl.reading import counted, read_acl, renamed_commands, who_am_i
from keysweep.acl.report import AclChange, GuardNode, GuardUser
from keysweep.acl.rules import FLUSHING
from keysweep.acl.saving import SAVE, save
from keysweep.client.link import Link, UnavailableError
from keysweep.client.node import Node
from keysweep.client.roster import Absent, look_again
from keysweep.client.topology import Topology
from keysweep.errors import RefusedError


class Post:
    def __init__(self, topology: Topology, node: Node | Absent, wish: Wish) -> None:
        self._topology, self._node = topology, node
        self.plan: Plan | None = None
        if isinstance(node, Absent):
            self.report = GuardNode(address=node.place, problem=node.why)
            return
        self.report = GuardNode(
            address=str(node.address),
            role="primary" if node.is_primary else "replica",
            calls=counted(node, "calls"),
            rejected_calls=counted(node, "rejected_calls"),
        )
        try:
            self._read(node, wish)
        except UnavailableError as error:
            self.report = replace(self.report, problem=str(error))

    def _read(self, node: Node, wish: Wish) -> None:
        self.report = replace(self.report, renamed=renamed_commands(node.link))
        acl = read_acl(node)
        if (operator := who_am_i(node.link)) is None:  # a guess could lock the operator out
            raise UnavailableError("it does not say who is logged in; allow ACL WHOAMI")
        plan = self.plan = Plan(acl, wish, operator, self.report.renamed)
        self.report = replace(
            self.report,
            users=tuple(map(plan.verdict, acl.users)),
            changeable=plan.is_changeable,
            changes=tuple(change_of(*each) for each in plan.edits()),
            rewrites_aof=plan.rewrites_aof,
            needs_saving=plan.needs_saving,
            save_with=None if acl.storage.obstacle else SAVE,
        )

    @property
    def flushers(self) -> list[GuardUser]:
        users = self.report.users
        return [user for user in users if user.active and user.can_run.keys() & FLUSHING]

    def apply(self, is_cancelled: Callable[[], bool], primaries: "list[Post]") -> None:
        """`primaries` have had their turn. Their flushes reach the AOF of a replica too."""
        plan = self.plan
        if not (plan and plan.needs_saving and isinstance(self._node, Node)):
            return
        why: str | None = "the run was cancelled"
        try:
            if not is_cancelled():
                link = look_again(self._topology, self._node).link
                self._change(link, plan, is_cancelled, primaries)
                why = self._save(link, plan, is_cancelled) if self._has_news else None
        except (UnavailableError, RefusedError) as error:
            why = str(error)
            failed = (_failed(c, why) if c.outcome == "planned" else c for c in self.report.changes)
            self.report = replace(self.report, changes=tuple(failed))
        if self._has_news:
            self.report = replace(self.report, saved=why is None, why_unsaved=why)

    @property
    def _has_news(self) -> bool:
        """Whether there is something to save: a change of this run, or perhaps an earlier one."""
        outcomes = {change.outcome for change in self.report.changes}
        return not outcomes or bool(outcomes & {"made", "unknown"})

    def _change(
        self, link: Link, plan: Plan, is_cancelled: Callable[[], bool], primaries: "list[Post]"
    ) -> None:
        changes, users = list(self.report.changes), {user.name: user for user in plan.acl.users}
        for at, (user, edit) in enumerate(plan.edits()):
            if is_cancelled():
                break
            if not plan.needs_clean_aof(user):
                changes[at], user = make(link, plan, user, edit)
            elif self._may_get_flush(primaries):
                why = "another user can still put a flush into its AOF; close that user first"
                changes[at] = _failed(changes[at], why)
            else:
                changes[at], user = make_with_clean_aof(link, plan, user, edit, is_cancelled)
            users[user.name] = user
            self.report = replace(
                self.report,
                users=tuple(map(plan.verdict, users.values())),
                changes=tuple(changes),
            )
        # A change that waits for the AOF must not be offered for making by hand.
        is_refused = {change.outcome for change in changes} == {"failed"}
        if changes and not plan.affects_aof_replay:
            self.report = replace(self.report, changeable=not is_refused)

    def _may_get_flush(self, primaries: "list[Post]") -> bool:
        if any(user.name != "default" for user in self.flushers):
            return True
        is_primary_open = not primaries or any(p.report.problem or p.flushers for p in primaries)
        return self.report.role == "replica" and is_primary_open

    def _save(self, link: Link, plan: Plan, is_cancelled: Callable[[], bool]) -> str | None:
        if plan.rewrites_aof and not plan.affects_aof_replay:
            rewrite_aof(link, is_cancelled)
        return plan.acl.storage.obstacle or save(link)


def _failed(change: AclChange, why: str) -> AclChange:
    return replace(change, outcome="failed", problem=why)
