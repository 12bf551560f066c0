"""`keysweep.guard`."""

import difflib
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

from keysweep.acl.planning import Wish
from keysweep.acl.post import Post
from keysweep.acl.report import GuardResult
from keysweep.acl.rules import shown
from keysweep.client.access import AnyTarget, access_to
from keysweep.client.discovery import discover
from keysweep.client.parallel import in_background
from keysweep.client.roster import roster
from keysweep.engine.events import Status
from keysweep.errors import RefusedError
from keysweep.keys.slots import ALL_SLOTS
from keysweep.operations.hooks import require_consent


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

    `users` narrows the changes and the verdict. `admins`, and the user that is logged in, keep
    the power to grant. `confirm` sees the planned changes first; only True allows them.
    """
    if not isinstance(apply, bool):
        raise RefusedError(f"apply takes True or False, not a value of type {type(apply).__name__}")
    wish = Wish(_names(() if users is None else users), _names(admins))
    if users is not None and not wish.users:
        raise RefusedError("the list of users is empty; leave it out to mean all of them")
    is_cancelled = (cancel or threading.Event()).is_set
    topology, snapshot = discover(access_to(target), ALL_SLOTS)
    with closing(topology):
        nodes = roster(topology, snapshot)
        reads = [in_background(partial(Post, topology, node, wish)) for node in nodes]
        posts = [read.result() for read in reads]
        _refuse_strangers(wish, posts)
        found = _result(posts)
        if not apply:
            return found
        _refuse_later_flushes(posts)
        has_writes = found.matched or any(post.plan and post.plan.saves for post in posts)
        if has_writes and confirm is not None:
            require_consent(confirm(found))
        primaries = [post for post in posts if post.report.role == "primary"]
        for post in posts:  # the primaries come first
            post.apply(is_cancelled, primaries)
        return _result(posts, is_cancelled=is_cancelled())


def _names(given: str | Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _refuse_strangers(wish: Wish, posts: list[Post]) -> None:
    known = {user.name for post in posts if post.plan for user in post.plan.acl.users}
    if known and (strangers := (wish.users | wish.admins) - known):
        name = min(strangers)
        close = difflib.get_close_matches(name, known, 1)
        way_out = f"did you mean {shown(close[0])}?" if close else "`keysweep guard` lists them"
        raise RefusedError(f"no node that was read has a user {shown(name)}; {way_out}")


def _refuse_later_flushes(posts: list[Post]) -> None:
    """A rewrite of the AOF does not help against a flush that is still to come."""
    places = [post.report.address for post in posts if post.plan and post.plan.affects_aof_replay]
    others = sorted({user.name for post in posts for user in post.flushers if not user.selected})
    if places and others:
        raise RefusedError(
            f"{places[0]} replays its AOF with the rights of the user default, so with default "
            f"closed, a restart could bring back keys that {', '.join(others)} had flushed; "
            "nothing was changed. Name those users with --for too, or leave default out"
        )


def _result(posts: list[Post], *, is_cancelled: bool = False) -> GuardResult:
    nodes = tuple(post.report for post in posts)
    changes = [change for node in nodes for change in node.changes]
    outcomes = Counter(change.outcome for change in changes)
    unsaved = [node.address for node in nodes if node.saved is False]
    is_cancelled = is_cancelled and bool(unsaved or outcomes["made"] < len(changes))
    status: Status = "incomplete"
    if unsure := outcomes["failed"] + outcomes["unknown"]:
        status, reason = "failed", f"{unsure} of {len(changes)} changes failed or are unconfirmed"
    elif is_cancelled:
        reason = f"cancelled with {outcomes['planned']} of {len(changes)} changes left"
    elif unread := [node.address for node in nodes if node.problem]:
        reason = f"the users of {', '.join(unread)} are not known"
    elif unsaved:
        reason = f"the users of {', '.join(unsaved)} are not saved, so a restart may open it again"
    else:
        status, reason = "complete", ""
    notes = (note for post in posts if post.plan for note in post.plan.notes())
    return GuardResult(
        status=status,
        reason=reason or None,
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
