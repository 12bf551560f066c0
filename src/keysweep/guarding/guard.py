"""`keysweep.guard`."""

import difflib
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

from keysweep.errors import RefusedError
from keysweep.guarding.planning import Wish, shown
from keysweep.guarding.post import Post
from keysweep.guarding.report import GuardResult
from keysweep.keys.slots import ALL_SLOTS
from keysweep.server.access import AnyTarget, access_to
from keysweep.server.discovery import discover
from keysweep.server.parallel import in_background
from keysweep.server.roster import roster
from keysweep.sweep.events import Status


def guard(
    target: AnyTarget,
    *,
    apply: bool = False,
    users: str | Iterable[str] | None = None,
    admins: str | Iterable[str] = (),
    confirm: Callable[[GuardResult], bool] | None = None,
    cancel: threading.Event | None = None,
) -> GuardResult:
    """Find who can run KEYS, FLUSHDB or FLUSHALL, or grant them back; with `apply`, stop them.

    `users` narrows the changes and the verdict. `admins`, and the user that is logged in, keep
    the power to grant. `confirm` sees the planned changes before any is made; False refuses them.
    """
    wish = Wish(_names(() if users is None else users), _names(admins))
    if users is not None and not wish.users:
        raise RefusedError("the list of users is empty; leave it out to mean all of them")
    is_cancelled = (cancel or threading.Event()).is_set
    topology, survey = discover(access_to(target), ALL_SLOTS)
    with closing(topology):
        nodes = roster(topology, survey)
        reads = [in_background(partial(Post, topology, node, wish)) for node in nodes]
        posts = [read.result() for read in reads]
        _refuse_strangers(wish, posts)
        found = _result(posts)
        if not (apply and found.matched):
            return found
        if confirm and not confirm(found):
            raise RefusedError("not confirmed; nothing was changed")
        for post in posts:
            post.apply(is_cancelled)
        return _result(posts, is_applied=True)


def _names(given: str | Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _refuse_strangers(wish: Wish, posts: list[Post]) -> None:
    known = {user.name for post in posts if post.plan for user in post.plan.acl.users}
    if known and (strangers := (wish.users | wish.admins) - known):
        name = min(strangers)
        close = difflib.get_close_matches(name, known, 1)
        way_out = f"did you mean {shown(close[0])}?" if close else "`keysweep guard` lists them"
        raise RefusedError(f"no node that was read has a user {shown(name)}; {way_out}")


def _result(posts: list[Post], *, is_applied: bool = False) -> GuardResult:
    nodes = tuple(post.report for post in posts)
    changes = [change for node in nodes for change in node.changes]
    outcomes = Counter(change.outcome for change in changes)
    is_cancelled = is_applied and outcomes["planned"] > 0
    status: Status = "incomplete"
    if unsure := outcomes["failed"] + outcomes["unknown"]:
        status, reason = "failed", f"{unsure} of {len(changes)} changes failed or are unconfirmed"
    elif is_cancelled:
        reason = f"cancelled with {outcomes['planned']} of {len(changes)} changes left"
    elif unread := [node.address for node in nodes if node.problem]:
        reason = f"the users of {', '.join(unread)} are not known"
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
