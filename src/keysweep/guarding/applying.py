"""Making one node's changes: check, change, read back, and at the end save."""

from dataclasses import replace

from keysweep.guarding.planning import Plan, change_of
from keysweep.guarding.reading import read_user
from keysweep.guarding.report import AclChange
from keysweep.guarding.rules import Edit, User
from keysweep.keys.quoting import to_bytes
from keysweep.server.link import ErrorReply, Link, UnavailableError


def make(link: Link, plan: Plan, user: User, edit: Edit) -> tuple[AclChange, User]:
    """The outcome, and the user as it was last seen."""
    change = replace(change_of(user, edit), outcome="failed")
    try:
        # SETUSER would bring a deleted user back, or overwrite selectors that are newer.
        if read_user(link, user.name) != user:
            return replace(change, problem="it was changed meanwhile; run this again"), user
        change = replace(change, outcome="unknown")
        (reply,) = link.ask((b"ACL", b"SETUSER", *map(to_bytes, (user.name, *edit.rules))))
        if isinstance(reply, ErrorReply):
            return replace(change, outcome="failed", problem=str(reply)), user
        after = read_user(link, user.name)
        if not after or _is_still_open(link, plan, after):
            return replace(change, problem="the server said OK, but the user is not closed"), user
    except UnavailableError as error:
        return replace(change, problem=str(error)), user
    return replace(change, outcome="made"), after


def save(link: Link, command: str | None) -> str | None:
    """Why the changes are not saved, if they are not."""
    if command is None:
        return "it has neither an ACL file nor a config file"
    try:
        (reply,) = link.ask(tuple(command.encode().split()))
    except UnavailableError as error:
        return f"{command} was not confirmed: {error}"
    return f"{command} failed: {reply}" if isinstance(reply, ErrorReply) else None


def _is_still_open(link: Link, plan: Plan, user: User) -> bool:
    """By its rules, and by the server's own word where it has ACL DRYRUN."""
    dry_run = (b"ACL", b"DRYRUN", to_bytes(user.name))
    replies = link.ask((*dry_run, b"KEYS", b"*"), (*dry_run, b"FLUSHDB"), (*dry_run, b"FLUSHALL"))
    return b"OK" in replies or bool(user.allowed(plan.forbidden(user), plan.acl.categories))
