"""Show which users can run KEYS, FLUSHDB and FLUSHALL, and block them."""

import difflib
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing

from keysweep.acl.node_guard import NodeGuard
from keysweep.acl.planning import UserChoice
from keysweep.acl.report import GuardResult
from keysweep.acl.rules import shown
from keysweep.client.access import AnyTarget, access_to
from keysweep.client.all_servers import list_servers
from keysweep.client.discovery import discover
from keysweep.client.parallel import for_each
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.slots import ALL_SLOTS
from keysweep.spec.kinds import Texts
from keysweep.spec.spelling import call
from keysweep.sweep.spec import require_consent
from keysweep.sweep.verdict import Evidence, verdict

USERS = Texts("users", "USER", "Check and change only this user. Can be repeated.", flags="--for")
ADMINS = Texts(
    "admins",
    "USER",
    "Let this user keep the right to change ACLs, as the user that you log in as does. Can be "
    "repeated.",
    flags="--admin",
)


def guard(
    target: AnyTarget,
    *,
    apply: bool = False,
    users: str | Iterable[str] | None = None,
    admins: str | Iterable[str] = (),
    confirm: Callable[[GuardResult], bool] | None = None,
    cancel: threading.Event | None = None,
) -> GuardResult:
    """Find who can run KEYS or a flush command, or grant them back; with `apply`, stop them.

    `users` limits the changes and the result to those users. `admins` and the current user keep
    the right to change ACLs. `confirm` sees the planned changes first; only True allows them.
    """
    if not isinstance(apply, bool):
        raise RefusedError(f"apply takes True or False, not a value of type {type(apply).__name__}")
    choice = UserChoice(_names(() if users is None else users), _names(admins))
    if users is not None and not choice.users:
        raise RefusedError("the list of users is empty; name a user, or leave it out to guard all")
    is_cancelled = (cancel or threading.Event()).is_set
    topology, snapshot = discover(access_to(target), ALL_SLOTS)
    with closing(topology):
        guards = [NodeGuard(topology, node) for node in list_servers(topology, snapshot)]
        for_each(lambda node: node.read(choice), guards)
        _refuse_unknown_users(choice, guards)
        found = _result(guards)
        if not apply:
            return found
        _refuse_later_flushes(guards)
        has_writes = found.matched or any(node.plan and node.plan.saves for node in guards)
        if has_writes and confirm is not None:
            require_consent(confirm(found))
        primaries = [node for node in guards if node.report.role == "primary"]
        for node in guards:  # the primaries come first
            node.apply(is_cancelled, primaries)
        return _result(guards, is_cancelled=is_cancelled())


def _names(given: str | Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _refuse_unknown_users(choice: UserChoice, guards: list[NodeGuard]) -> None:
    known = {user.name for node in guards if node.plan for user in node.plan.acl.users}
    if known and (unknown := (choice.users | choice.admins) - known):
        name = min(unknown)
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {shown(close[0])}?" if close else f"{call('guard')} lists them"
        raise RefusedError(f"no node that was read has a user {shown(name)}; {hint}")


def _refuse_later_flushes(guards: list[NodeGuard]) -> None:
    """A rewrite of the AOF does not help against a flush that is still to come."""
    addresses = [
        node.report.address for node in guards if node.plan and node.plan.affects_aof_replay
    ]
    others = sorted(
        {user.name for node in guards for user in node.users_who_can_flush if not user.selected}
    )
    if addresses and others:
        raise RefusedError(
            f"{addresses[0]} replays its AOF with the rights of the user default, so with default "
            f"closed, a restart could bring back keys that {', '.join(others)} had flushed; "
            f"nothing was changed. Name those users with {USERS} too, or leave default out"
        )


def _result(guards: list[NodeGuard], *, is_cancelled: bool = False) -> GuardResult:
    nodes = tuple(node.report for node in guards)
    changes = [change for node in nodes for change in node.changes]
    outcomes = Counter(change.outcome for change in changes)
    unsaved = [node.address for node in nodes if node.saved is False]
    is_cancelled = is_cancelled and bool(unsaved or outcomes["made"] < len(changes))
    error = left = None
    if unsure := outcomes["failed"] + outcomes["unknown"]:
        error = FailedError(f"{unsure} of {len(changes)} changes failed or are unconfirmed")
    elif is_cancelled:
        left = f"cancelled with {outcomes['planned']} of {len(changes)} changes left"
    elif unread := [node.address for node in nodes if node.problem]:
        left = f"the ACL of {', '.join(unread)} could not be read, so its users are not known"
    elif unsaved:
        left = f"the ACL of {', '.join(unsaved)} is not saved, so a restart may undo the changes"
    judgement = verdict(Evidence(is_covered=not left, left=left, error=error))
    notes = (note for node in guards if node.plan for note in node.plan.notes())
    return GuardResult(
        status=judgement.status,
        reason=judgement.reason,
        open=any(user.open and user.selected for node in nodes for user in node.users),
        nodes=nodes,
        matched=len(changes),
        changed=outcomes["made"],
        skipped={"not applied": outcomes["planned"]} if outcomes["planned"] else {},
        failed=dict(Counter(str(c.problem) for c in changes if c.outcome == "failed")),
        unknown=outcomes["unknown"],
        cancelled=is_cancelled,
        notes=tuple(dict.fromkeys(notes)),
    )
