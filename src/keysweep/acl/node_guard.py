"""The guard's work on one node: read its ACL, then change, verify and save it."""

from collections.abc import Callable
from dataclasses import replace

from keysweep.acl.planning import Plan, UserChoice, change_of
from keysweep.acl.reading import command_counts, missing_commands, read_acl, read_user, who_am_i
from keysweep.acl.report import AclChange, GuardNode, GuardUser
from keysweep.acl.restarts import SAVE, read_aof, rewrite_aof, save
from keysweep.acl.rules import FLUSHING, GUARDED, Edit, Rules, User
from keysweep.client.all_servers import Absent, inspect_again
from keysweep.client.link import Command, ErrorReply, Link, UnavailableError
from keysweep.client.node import Node
from keysweep.client.topology import Topology
from keysweep.errors import RefusedError
from keysweep.text import to_bytes


class NodeGuard:
    def __init__(self, topology: Topology, node: Node | Absent) -> None:
        self._topology, self._node = topology, node
        self.plan: Plan | None = None  # None until the node's ACL has been read
        if isinstance(node, Absent):
            self.report = GuardNode(address=node.place, problem=node.why)
        else:
            self.report = GuardNode(
                address=str(node.address),
                role="primary" if node.is_primary else "replica",
                calls=command_counts(node, "calls"),
                rejected_calls=command_counts(node, "rejected_calls"),
            )

    def read(self, choice: UserChoice) -> None:
        """Reads the ACL and plans the changes. A failure goes into the report."""
        if isinstance(self._node, Node):
            try:
                self._read(self._node, choice)
            except UnavailableError as error:
                self.report = replace(self.report, problem=str(error))

    def _read(self, node: Node, choice: UserChoice) -> None:
        self.report = replace(self.report, renamed=missing_commands(node.link, GUARDED))
        acl = read_acl(node)
        if (current_user := who_am_i(node.link)) is None:  # a guess could lock this user out
            raise UnavailableError("ACL WHOAMI failed, so the current user is unknown; allow it")
        plan = self.plan = Plan(acl, choice, current_user, self.report.renamed)
        self.report = replace(
            self.report,
            users=tuple(map(plan.report_user, acl.users)),
            changeable=plan.is_changeable,
            changes=tuple(change_of(*each) for each in plan.edits()),
            rewrites_aof=plan.rewrites_aof,
            needs_saving=plan.needs_saving,
            save_with=None if acl.save_state.why_unsavable else SAVE,
        )

    @property
    def users_who_can_flush(self) -> list[GuardUser]:
        users = self.report.users
        return [user for user in users if user.active and user.can_run.keys() & FLUSHING]

    def apply(self, is_cancelled: Callable[[], bool], primaries: "list[NodeGuard]") -> None:
        """Call it for `primaries` first, because their flushes reach a replica's AOF too."""
        plan = self.plan
        if not (plan and plan.needs_saving and isinstance(self._node, Node)):
            return
        why: str | None = "the run was cancelled"
        try:
            if not is_cancelled():
                link = inspect_again(self._topology, self._node).link
                self._change(link, plan, is_cancelled, primaries)
                why = self._save(link, plan, is_cancelled) if self._has_unsaved_changes else None
        except (UnavailableError, RefusedError) as error:
            why = str(error)
            failed = (_failed(c, why) if c.outcome == "planned" else c for c in self.report.changes)
            self.report = replace(self.report, changes=tuple(failed))
        if self._has_unsaved_changes:
            self.report = replace(self.report, saved=why is None, why_unsaved=why)

    @property
    def _has_unsaved_changes(self) -> bool:
        """Whether there is something to save: a change of this run, or perhaps an earlier one."""
        outcomes = {change.outcome for change in self.report.changes}
        return not outcomes or bool(outcomes & {"made", "unknown"})

    def _change(
        self, link: Link, plan: Plan, is_cancelled: Callable[[], bool], primaries: "list[NodeGuard]"
    ) -> None:
        changes, users = list(self.report.changes), {user.name: user for user in plan.acl.users}
        for at, (user, edit) in enumerate(plan.edits()):
            if is_cancelled():
                break
            if not plan.needs_clean_aof(user):
                changes[at], user = _set_user(link, plan, user, edit)
            elif self._may_get_flush(primaries):
                why = "another user can still put a flush into its AOF; close that user first"
                changes[at] = _failed(changes[at], why)
            else:
                changes[at], user = _set_user_with_clean_aof(link, plan, user, edit, is_cancelled)
            users[user.name] = user
            self.report = replace(
                self.report,
                users=tuple(map(plan.report_user, users.values())),
                changes=tuple(changes),
            )
        # A change that waits for the AOF must not be offered for making by hand.
        is_refused = {change.outcome for change in changes} == {"failed"}
        if changes and not plan.affects_aof_replay:
            self.report = replace(self.report, changeable=not is_refused)

    def _may_get_flush(self, primaries: "list[NodeGuard]") -> bool:
        if any(user.name != "default" for user in self.users_who_can_flush):
            return True
        is_primary_open = not primaries or any(
            p.report.problem or p.users_who_can_flush for p in primaries
        )
        return self.report.role == "replica" and is_primary_open

    def _save(self, link: Link, plan: Plan, is_cancelled: Callable[[], bool]) -> str | None:
        if plan.rewrites_aof and not plan.affects_aof_replay:
            rewrite_aof(link, is_cancelled)
        return plan.acl.save_state.why_unsavable or save(link)


def _failed(change: AclChange, why: str) -> AclChange:
    return replace(change, outcome="failed", problem=why)


def _set_user(link: Link, plan: Plan, user: User, edit: Edit) -> tuple[AclChange, User]:
    """Checks, changes and reads back one user. Returns the outcome and the user as last seen."""
    change = replace(change_of(user, edit), outcome="failed")
    try:
        # SETUSER would bring a deleted user back, or overwrite selectors that are newer.
        if read_user(link, user.name) != user:
            return replace(change, problem="it was changed meanwhile; run this again"), user
        change = replace(change, outcome="unknown")
        (reply,) = link.ask(_setuser_command(user, edit.rules))
        if isinstance(reply, ErrorReply):
            return replace(change, outcome="failed", problem=str(reply)), user
        after = read_user(link, user.name)
        if not after or _is_still_open(link, plan, after):
            return replace(change, problem="the server said OK, but the user is not closed"), user
    except UnavailableError as error:
        return replace(change, problem=str(error)), user
    return replace(change, outcome="made"), after


def _set_user_with_clean_aof(
    link: Link, plan: Plan, user: User, edit: Edit, is_cancelled: Callable[[], bool]
) -> tuple[AclChange, User]:
    """The same, but the change stands only if the AOF holds no flush once it is made."""
    change = replace(change_of(user, edit), outcome="failed")
    try:
        clean = rewrite_aof(link, is_cancelled) if plan.rewrites_aof else plan.acl.aof
        assert clean
        change, after = _set_user(link, plan, user, edit)
        if change.outcome != "made":
            return change, after
        change = replace(change, outcome="unknown")
        if read_aof(link).flushes == clean.flushes:
            return replace(change, outcome="made"), after
        if link.ask(_setuser_command(user, edit.revert)) == [b"OK"]:
            change = replace(change, outcome="failed")
        why = "a flush reached its AOF meanwhile; find the caller, and run this again"
    except UnavailableError as error:
        why = str(error)
    return replace(change, problem=why), user


def _setuser_command(user: User, rules: Rules) -> Command:
    return (b"ACL", b"SETUSER", *map(to_bytes, (user.name, *rules)))


def _is_still_open(link: Link, plan: Plan, user: User) -> bool:
    """Judged by the user's rules, and also by ACL DRYRUN where the server has it."""
    dry_run = (b"ACL", b"DRYRUN", to_bytes(user.name))
    replies = link.ask((*dry_run, b"KEYS", b"*"), (*dry_run, b"FLUSHDB"), (*dry_run, b"FLUSHALL"))
    return b"OK" in replies or bool(user.allowed(plan.forbidden(user), plan.acl.categories))
