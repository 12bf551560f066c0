"""Making one change: check, change, read back."""

from collections.abc import Callable
from dataclasses import replace

from keysweep.acl.aof import read_aof, rewrite_aof
from keysweep.acl.planning import Plan, change_of
from keysweep.acl.reading import read_user
from keysweep.acl.report import AclChange
from keysweep.acl.rules import Edit, Rules, User
from keysweep.client.link import Command, ErrorReply, Link, UnavailableError
from keysweep.keys.quoting import to_bytes


def make(link: Link, plan: Plan, user: User, edit: Edit) -> tuple[AclChange, User]:
    """The outcome, and the user as it was last seen."""
    change = replace(change_of(user, edit), outcome="failed")
    try:
        # SETUSER would bring a deleted user back, or overwrite selectors that are newer.
        if read_user(link, user.name) != user:
            return replace(change, problem="it was changed meanwhile; run this again"), user
        change = replace(change, outcome="unknown")
        (reply,) = link.ask(_setuser(user, edit.rules))
        if isinstance(reply, ErrorReply):
            return replace(change, outcome="failed", problem=str(reply)), user
        after = read_user(link, user.name)
        if not after or _is_still_open(link, plan, after):
            return replace(change, problem="the server said OK, but the user is not closed"), user
    except UnavailableError as error:
        return replace(change, problem=str(error)), user
    return replace(change, outcome="made"), after


def make_with_clean_aof(
    link: Link, plan: Plan, user: User, edit: Edit, is_cancelled: Callable[[], bool]
) -> tuple[AclChange, User]:
    """The same, but the change stands only if the AOF holds no flush once it is made."""
    change = replace(change_of(user, edit), outcome="failed")
    try:
        clean = rewrite_aof(link, is_cancelled) if plan.rewrites_aof else plan.acl.aof
        assert clean
        change, after = make(link, plan, user, edit)
        if change.outcome != "made":
            return change, after
        change = replace(change, outcome="unknown")
        if read_aof(link).flushes == clean.flushes:
            return replace(change, outcome="made"), after
        if link.ask(_setuser(user, edit.revert)) == [b"OK"]:
            change = replace(change, outcome="failed")
        why = "a flush reached its AOF meanwhile; find the caller, and run this again"
    except UnavailableError as error:
        why = str(error)
    return replace(change, problem=why), user


def _setuser(user: User, rules: Rules) -> Command:
    return (b"ACL", b"SETUSER", *map(to_bytes, (user.name, *rules)))


def _is_still_open(link: Link, plan: Plan, user: User) -> bool:
    """By its rules, and by the server's own word where it has ACL DRYRUN."""
    dry_run = (b"ACL", b"DRYRUN", to_bytes(user.name))
    replies = link.ask((*dry_run, b"KEYS", b"*"), (*dry_run, b"FLUSHDB"), (*dry_run, b"FLUSHALL"))
    return b"OK" in replies or bool(user.allowed(plan.forbidden(user), plan.acl.categories))
