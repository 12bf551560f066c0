"""One node under guard: what was read there, and what has been done about it."""

from collections.abc import Callable
from dataclasses import replace

from keysweep.errors import RefusedError
from keysweep.guarding.applying import make, save
from keysweep.guarding.planning import Plan, Wish, change_of
from keysweep.guarding.reading import counted, read_acl, renamed_commands, who_am_i
from keysweep.guarding.report import GuardNode
from keysweep.server.link import UnavailableError
from keysweep.server.node import Node
from keysweep.server.roster import Absent, look_again
from keysweep.server.topology import Topology


class Post:
    def __init__(self, topology: Topology, node: Node | Absent, wish: Wish) -> None:
        self._topology, self._node = topology, node
        self.plan: Plan | None = None
        if isinstance(node, Absent):
            self.report = GuardNode(address=node.place, problem=node.why)
            return
        self.report = GuardNode(
            address=str(node.link.address),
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
            save_with=acl.save_with,
        )

    def apply(self, is_cancelled: Callable[[], bool]) -> None:
        plan, changes = self.plan, list(self.report.changes)
        if not (plan and changes and isinstance(self._node, Node)) or is_cancelled():
            return
        try:
            link = look_again(self._topology, self._node).link
        except (UnavailableError, RefusedError) as error:
            failed = (replace(each, outcome="failed", problem=str(error)) for each in changes)
            self.report = replace(self.report, changes=tuple(failed))
            return
        users = {user.name: user for user in plan.acl.users}
        for at, (user, edit) in enumerate(plan.edits()):
            if not is_cancelled():
                changes[at], users[user.name] = make(link, plan, user, edit)
        outcomes = {change.outcome for change in changes}
        self.report = replace(
            self.report,
            users=tuple(map(plan.verdict, users.values())),
            changes=tuple(changes),
            changeable=outcomes != {"failed"},
        )
        if outcomes & {"made", "unknown"}:
            why = save(link, plan.acl.save_with)
            self.report = replace(self.report, saved=why is None, why_unsaved=why)
